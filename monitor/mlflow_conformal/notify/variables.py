"""The environment variables that hold the channels' secrets and settings."""

import os

from mlflow_conformal.errors import InputError

WEBHOOK_SECRET = "MLFLOW_CONFORMAL_WEBHOOK_SECRET"
SLACK_URL = "MLFLOW_CONFORMAL_SLACK_URL"
PAGERDUTY_KEY = "MLFLOW_CONFORMAL_PAGERDUTY_KEY"
PAGERDUTY_URL = "MLFLOW_CONFORMAL_PAGERDUTY_URL"
SMTP_HOST = "MLFLOW_CONFORMAL_SMTP_HOST"
SMTP_PORT = "MLFLOW_CONFORMAL_SMTP_PORT"
SMTP_SECURITY = "MLFLOW_CONFORMAL_SMTP_SECURITY"
SMTP_USER = "MLFLOW_CONFORMAL_SMTP_USER"
SMTP_PASSWORD = "MLFLOW_CONFORMAL_SMTP_PASSWORD"
SMTP_FROM = "MLFLOW_CONFORMAL_SMTP_FROM"


def optional(name: str) -> str:
    """The value, or "" when unset. A secret pasted from a file often ends in a newline, which is dropped."""
    return os.environ.get(name, "").strip()


def required(name: str, what: str) -> str:
    value = optional(name)
    if not value:
        raise InputError(f"{name} is unset or empty. Set this environment variable to {what}.")
    return value
