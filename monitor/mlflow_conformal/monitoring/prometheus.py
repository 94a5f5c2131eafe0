"""The fleet's status in Prometheus' text format.

Samples have no time and no label named ``job`` or ``instance``, as the textfile collector and the
Pushgateway require.
"""

from collections import Counter
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from mlflow_conformal import names
from mlflow_conformal.monitoring.fleet import Overview
from mlflow_conformal.pages.health import STATUSES
from mlflow_conformal.series.controls import is_muted

_LABELS = ("model", "version", "stream")
# By the name that each has among a monitor's figures.
_FIGURES = {
    "coverage": "The share of labelled rows that were covered, in the period that the report judges.",
    "coverage_low": "The low end of the 95% interval of coverage.",
    "coverage_high": "The high end of the 95% interval of coverage.",
    "coverage_target": "The coverage that the model promises.",
    "labelled_rows": "The labelled rows of that period.",
    "provisional": "1 if that period still waits for labels.",
    "width": "The mean width of the predictions of that period.",
    "brier_score": "The Brier score of that period.",
    "alerts_firing": "The alerts that are firing.",
    "last_job_age_seconds": "The time since the monitor's last job finished.",
    "evidence_age_seconds": "The time since the last settled window ended.",
}


def exposition(overview: Overview, now: datetime) -> bytes:
    """Return a gauge for each figure. One that is unknown has no sample, nor has a replaced version."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="conformal", registry=registry)

    status = gauge(
        "status", "1 for the status that the monitor has, and 0 for the others.", *_LABELS, "status"
    )
    alerts = gauge("alerts", "The alerts that are firing, by kind.", *_LABELS, "kind", "severity", "silenced")
    figures = {name: gauge(name, meaning, *_LABELS) for name, meaning in _FIGURES.items()}
    gauge("status_timestamp_seconds", "When these figures were read.").set(now.timestamp())
    for each in (*overview.unmonitored, *overview.monitors):
        if each.status == "replaced":
            continue
        labels = (each.name, each.version or "", each.stream)
        for word in (word for word in STATUSES if word not in ("replaced", "retired")):
            status.labels(*labels, word).set(word == each.status)
        kinds = Counter((one.kind, one.severity, is_muted(one, each.silences)) for one in each.alerts)
        for (kind, severity, silenced), count in kinds.items():
            alerts.labels(*labels, kind, severity, str(silenced).lower()).set(count)
        # Without a history, not even "no alerts" is known.
        for name, value in vars(each.figures).items() if each.run_id and each.status != "missing" else ():
            own = (
                "act_share" if name == "width" and each.rate != "coverage" else names.of_rate(name, each.rate)
            )
            if value is not None and own not in figures:
                figures[own] = gauge(own, f"As conformal_{name}, for a model that acts on rows.", *_LABELS)
            if value is not None:
                figures[own].labels(*labels).set(value)
    return generate_latest(registry)
