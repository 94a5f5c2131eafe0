"""Notices for tests of the channels."""

from dataclasses import replace

from mlflow_conformal.alerts import Alert, Notice

ALERT = Alert(
    id="3f9a1c07d2b4",
    kind="coverage_under",
    severity="critical",
    state="firing",
    message="churn v3: coverage is 84.1% against a target of 90%. Ranking is intact, so recalibrate.",
    since="2025-06-03T00:00:00+00:00",
)
RUN_URL = "http://mlflow.example/#/experiments/1/runs/abc?workflowType=machine_learning"


def notice(*, model="models:/churn/3", stream="default", url=RUN_URL, **changes):
    return Notice(replace(ALERT, **changes), model, stream, url)


def naming(name):
    """A notice with ``name`` in every place that a user's text can reach."""
    return notice(model=f"models:/{name}/3", stream=name, segment=(name, name), message=f"Worst: {name}.")
