"""An alert: something that a person should know about a monitored model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mlflow_conformal.text import Plain

AlertKind = Literal[
    "coverage_under",
    "recall_under",
    "precision_under",
    "accuracy_under",
    "coverage_over",
    "width_drift",
    "calibration_drift",
    "stale_data",
    "labels_overdue",
    "model_drift",
    "unusable_rows",
]
Severity = Literal["warning", "critical"]

KINDS: tuple[AlertKind, ...] = get_args(AlertKind)
# The kinds that say that a model's promise is broken, whichever it is.
UNDER = tuple(kind for kind in KINDS if kind.endswith("_under"))
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@dataclass(frozen=True)
class Alert(Plain):
    """One spell of trouble. Its ``id`` stays the same from firing to resolved, and across retries.

    ``since`` and ``until`` are ISO 8601 times. ``segment`` is set when the alert is about part of the
    rows only, as ``(column, value)``; the column of a class is the target's name.
    """

    id: str
    kind: AlertKind
    severity: Severity
    state: Literal["firing", "resolved"]
    message: str
    since: str
    until: str | None = None
    segment: tuple[str, str] | None = None


def gravity(alert: Alert) -> tuple[bool, bool, bool]:
    """Sort critical alerts first, then those on a broken promise, then those about all rows."""
    return alert.severity != "critical", alert.kind not in UNDER, alert.segment is not None


@dataclass(frozen=True)
class Notice:
    """A change in an alert's state or severity, as handed to a channel.

    ``model`` is a URI such as ``models:/churn/3``; ``url`` opens the series run in the MLflow UI.
    ``tenure`` rises whenever an alert that was ended may fire again, as after a rollback.
    """

    alert: Alert
    model: str
    stream: str
    url: str
    tenure: int = 1

    @property
    def key(self) -> str:
        """The same for every attempt to deliver this change, so that a receiver can drop repeats."""
        change = f"{self.alert.id}-{self.alert.state}-{self.alert.severity}"
        return change if self.tenure == 1 else f"{change}-{self.tenure}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "model": self.model,
            "stream": self.stream,
            "url": self.url,
            "alert": self.alert.to_dict(),
        }


def kinds_of(alerts: Iterable[Alert]) -> str:
    """Return each kind and severity among some alerts once, as their tags list them."""
    return ", ".join(dict.fromkeys(f"{alert.kind} ({alert.severity})" for alert in alerts))
