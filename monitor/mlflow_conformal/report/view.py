"""All that the pages of one series show, and what they call its states and windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from mlflow_conformal.alerts import Alert, AlertKind
from mlflow_conformal.series.state import Status, Window
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.text import when

if TYPE_CHECKING:
    from mlflow_conformal.diagnosis.advice import Advice
    from mlflow_conformal.diagnosis.drift import Drift
    from mlflow_conformal.diagnosis.inputs import BrokenInput
    from mlflow_conformal.diagnosis.slices import Slice

_STATUS: dict[Status, str] = {
    "ok": "Healthy",
    "alert": "Alert",
    "pending": "Waiting for labels",
    "insufficient": "Too little evidence",
}
ALERT_KIND: dict[AlertKind, str] = {
    "coverage_under": "Coverage too low",
    "coverage_over": "Coverage too high",
    "width_drift": "Width drifted",
    "calibration_drift": "Calibration drifted",
    "stale_data": "No fresh data",
    "labels_overdue": "Labels overdue",
}


@dataclass(frozen=True)
class SeriesView:
    """One model version's stream, as of one job.

    ``title`` is as in ``churn v3``, ``model`` is its URI, and ``headline`` is the verdict in a sentence.
    ``band`` is the healthy range of coverage. ``windows`` are the latest of ``total_windows``, in time
    order. ``alerts`` are both firing and past. ``recent`` is the sum of the latest ``recent_windows``
    settled windows. Times are shown in ``timezone``. ``below_target`` marks a shortfall that has no alert.
    """

    title: str
    model: str
    stream: str
    status: Status
    headline: str
    as_of: datetime
    timezone: str
    target_name: str
    reference: Reference
    band: tuple[float, float]
    windows: Sequence[Window] = ()
    total_windows: int = 0
    alerts: Sequence[Alert] = ()
    below_target: bool = False
    recent: Summary = field(default_factory=Summary)
    recent_windows: int = 0
    advice: "Advice | None" = None
    worst_slice: "Slice | None" = None
    broken: "Sequence[BrokenInput]" = ()
    drift: "Drift | None" = None
    sensitivity: str | None = None
    notes: Sequence[str] = ()
    controls: Sequence[str] = ()

    @property
    def firing(self) -> list[Alert]:
        """The alerts that are firing: critical first, then those about all rows, then the oldest."""
        firing = [alert for alert in self.alerts if alert.state == "firing"]
        return sorted(firing, key=lambda each: (each.severity != "critical", bool(each.segment), each.since))

    @property
    def status_text(self) -> str:
        """The status in a word or three. It is never "Healthy" without labelled rows to show it."""
        if firing := self.firing:
            return f"Alert ({firing[0].severity})"
        if self.below_target and self.status == "ok":
            return "Below target"
        unproven = self.status == "ok" and not self.recent.total.labelled
        return _STATUS["insufficient" if unproven else self.status]


def window_name(window: Window, zone: str) -> str:
    """Return the days or times that a window covers, or its step if its rows have no time."""
    if window.start is None or window.end is None:
        return f"Window {window.step}"
    moment = partial(when, zone=zone, short=True)
    start, end = window.start.astimezone(ZoneInfo(zone)), window.end.astimezone(ZoneInfo(zone))
    if start.hour or start.minute or end.hour or end.minute or start == end:
        last = f"{end.hour:02}:{end.minute:02}" if start.date() == end.date() else moment(end, clock=True)
        return f"{moment(start, clock=True)} to {last}"
    first, last = moment(start), moment(end - timedelta(days=1))
    return first if last == first else f"{first} to {last}"
