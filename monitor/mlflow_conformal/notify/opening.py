"""From the user's settings to channels."""

from collections.abc import Callable, Mapping, Sequence

from mlflow_conformal.alerts import SEVERITIES, Notice, Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.notify.callback import open_callback
from mlflow_conformal.notify.channel import Channel
from mlflow_conformal.notify.mail import open_email
from mlflow_conformal.notify.pagerduty import open_pagerduty
from mlflow_conformal.notify.slack import open_slack
from mlflow_conformal.notify.webhook import open_webhook

DEFAULT_SEVERITY: Mapping[str, Severity] = {
    "webhook": "warning",
    "slack": "warning",
    "pagerduty": "critical",
    "email": "warning",
    "on_alert": "warning",
}


def open_channels(
    *,
    webhook: Sequence[str] = (),
    slack: bool = False,
    pagerduty: bool = False,
    email: Sequence[str] = (),
    on_alert: Callable[[Notice], object] | None = None,
    min_severity: Mapping[str, str] | None = None,
) -> list[Channel]:
    """Check the settings and read the secrets; nothing is sent. A repeated destination counts once."""
    least = _severities(min_severity or {})
    channels: list[Channel] = [open_webhook(url, least["webhook"]) for url in _texts(webhook, "webhook")]
    if _switch(slack, "slack"):
        channels.append(open_slack(least["slack"]))
    if _switch(pagerduty, "pagerduty"):
        channels.append(open_pagerduty(least["pagerduty"]))
    channels += [open_email(address, least["email"]) for address in _texts(email, "email")]
    if on_alert is not None:
        channels.append(open_callback(on_alert, least["on_alert"]))
    return list({channel.key: channel for channel in channels}.values())


def _severities(chosen: Mapping[str, str]) -> dict[str, Severity]:
    if not isinstance(chosen, Mapping):
        raise InputError(
            f"min_severity maps a channel to a severity, as in {{'slack': 'critical'}}, got {chosen!r}."
        )
    least = dict(DEFAULT_SEVERITY)
    for kind, severity in chosen.items():
        if kind not in least:
            raise InputError(f"min_severity is set by channel ({', '.join(least)}), got {kind!r}.")
        if severity not in SEVERITIES:
            raise InputError(f"min_severity of {kind} must be warning or critical, got {severity!r}.")
        least[kind] = severity
    return least


def _texts(values: object, setting: str) -> list[str]:
    listed = [values] if isinstance(values, str) else values or []
    if not isinstance(listed, Sequence) or not all(isinstance(value, str) for value in listed):
        raise InputError(f"{setting} must be a string or a list of strings.")
    return list(listed)


def _switch(value: object, setting: str) -> bool:
    """A URL or key given here would be true, and the alert would go to the environment's destination."""
    if isinstance(value, str):
        raise InputError(f"{setting} must be true or false. Its secret comes from the environment.")
    return bool(value)
