"""All that the pages of one series show, and what they call its states and windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from mlflow_conformal.alerts import UNDER, Alert, AlertKind, gravity
from mlflow_conformal.series.state import Findings, Window
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.stats.alarms.firing import FiringAlarm
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.swings import rate_effect, swinging_interval
from mlflow_conformal.stats.metrics.tally import Tally, rate_interval
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.text import time_span

ALERT_KIND: dict[AlertKind, str] = {
    **{kind: f"{kind.removesuffix('_under').title()} too low" for kind in UNDER},
    "coverage_over": "Coverage too high",
    "width_drift": "Width drifted",
    "calibration_drift": "Calibration drifted",
    "stale_data": "No fresh data",
    "labels_overdue": "Labels overdue",
    "model_drift": "Large correction",
    "unusable_rows": "Unusable rows",
}


@dataclass(frozen=True)
class SeriesView:
    """One model version's stream, as of one job.

    ``title`` is as in ``churn v3``, and ``model`` is its URI. ``band`` is the healthy range of coverage.
    ``windows`` are the latest of ``total_windows``, in time order. ``alerts`` are both firing and past.
    ``recent`` is the sum of the verdict's windows, and ``days`` holds its rows by day if they have times.
    Times are shown in ``timezone``. ``drift_page`` is the path of the newest of Evidently's pages.
    ``served_from`` is when the gate first gave the version an alias. ``alarms`` have the alerts' figures.
    """

    title: str
    model: str
    stream: str
    verdict: Verdict
    as_of: datetime
    timezone: str
    target_name: str
    reference: Reference
    band: tuple[float, float]
    windows: Sequence[Window] = ()
    total_windows: int = 0
    alerts: Sequence[Alert] = ()
    recent: Summary = field(default_factory=Summary)
    days: Sequence[Summary] = ()
    findings: Findings = field(default_factory=Findings)
    drift_page: str | None = None
    sensitivity: str | None = None
    notes: Sequence[str] = ()
    controls: Sequence[str] = ()
    served_from: datetime | None = None
    alarms: Sequence[FiringAlarm] = ()

    @property
    def firing(self) -> list[Alert]:
        """The alerts that are firing, the gravest first."""
        return sorted((alert for alert in self.alerts if alert.state == "firing"), key=gravity)

    def interval(self, tally_of: Callable[[Summary], Tally]) -> tuple[float, float]:
        """Return the 95% interval of some of the ``recent`` rows, allowing for days that swing."""
        if not self.days:
            return tally_of(self.recent).interval
        return swinging_interval(map(tally_of, self.days), self.reference)

    def shared_interval(self, hits: float, trials: float) -> tuple[float, float]:
        """Return the same for rows that are not known by day, and are taken to swing as all rows do."""
        effect = 1 + (self._effect - 1) * min(trials / (self.recent.total.size or 1), 1.0)
        return rate_interval(hits / effect, trials / effect)

    @cached_property
    def _effect(self) -> float:
        return rate_effect((each.total for each in self.days), self.reference)

    @property
    def cost(self) -> str:
        promise = self.reference.promise
        return (
            "mean set size" if self.reference.task == "multiclass" and not promise.decides else promise.cost
        )

    @property
    def other_alarm(self) -> FiringAlarm | None:
        """The alarm of the gravest alert, if that is about width or the probabilities."""
        kinds = {"width_drift", "calibration_drift"} & {each.kind for each in self.firing[:1]}
        return next((each for each in self.alarms if each.kind in kinds), None)

    @property
    def alerted_group(self) -> tuple[str, str] | None:
        """The segment or class that the gravest alert is about."""
        return next((alert.segment for alert in self.firing), None)


def window_name(window: Window, zone: str) -> str:
    """Return the days or times that a window covers, or its step if its rows have no time."""
    if window.start is None or window.end is None:
        return f"Step {window.step}"
    return time_span(window.start, window.end, zone, short=True)
