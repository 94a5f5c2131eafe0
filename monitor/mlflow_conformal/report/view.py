"""All that the pages of one series show, with the figures of each class, segment value and width."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial

import numpy as np

from mlflow_conformal.alerts import UNDER, Alert, AlertKind, gravity
from mlflow_conformal.series.state import Findings, Window
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.stats.alarms.coverage import FiringAlarm
from mlflow_conformal.stats.metrics.evaluation import coverage_by_width, tally_of_steps
from mlflow_conformal.stats.metrics.margins import rate_effect, swinging_interval
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Histogram, Tally, rate_interval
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
FEW_ROWS = 30


@dataclass(frozen=True)
class SeriesView:
    """One model version's stream, as of one job.

    ``title`` is as in ``churn v3``, and ``model`` is its URI. ``band`` is the healthy range of coverage.
    ``windows`` are the latest of ``total_windows``, in time order. ``alerts`` are both firing and past.
    ``recent`` is the sum of the verdict's windows, and ``days`` holds its rows by day if they have times.
    Times are shown in ``timezone``. ``drift_page`` is the path of the newest of Evidently's pages.
    ``alarms`` have the alerts' figures.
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
        has_sets = self.reference.task == "multiclass" and not promise.decides
        return "mean set size" if has_sets else promise.cost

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


@dataclass(frozen=True)
class Group:
    """``expected`` is the target where the group is owed it, else its coverage at calibration, if known."""

    name: str
    tally: Tally
    interval: tuple[float, float]
    before: Tally
    expected: float | None
    firing: bool
    worst: bool

    @property
    def few(self) -> bool:
        return self.tally.size < FEW_ROWS

    @property
    def change(self) -> float | None:
        now = self.tally.coverage
        return None if now is None or self.expected is None else now - self.expected


@dataclass(frozen=True)
class Breakdown:
    """The groups of one column, worst first. Under ``owed``, each is promised the target.

    ``blank`` counts the labelled rows that have no value in a segment's column.
    """

    column: str
    kind: str
    groups: list[Group]
    owed: bool
    blank: int = 0

    @property
    def floor(self) -> float:
        """A round coverage that lies below that of every group, now and as expected."""
        shares = [share for each in self.groups for share in (each.tally.coverage, each.expected)]
        lowest = min((share for share in shares if share is not None), default=0.0)
        return max(math.floor(10 * lowest - 0.3), 0) / 10


def breakdowns(view: SeriesView) -> list[Breakdown]:
    """Return a table for each segment column and for the classes, worst first, and then one by width."""
    now, reference = view.recent, view.reference
    before, target = reference.summary, 1 - reference.alpha
    alerted = {alert.segment for alert in view.firing}
    worst = view.verdict.worst and view.verdict.worst.segment

    def table(
        column: str, kind: str, tallies: Mapping[str, Tally], earlier: Mapping[str, Tally], owed: bool = False
    ) -> Breakdown:
        groups = []
        for name, tally in tallies.items():
            then = earlier.get(name, Tally())
            firing = kind != "size" and (column, name) in alerted
            named = kind != "size" and (column, name) == worst
            if kind != "size" and tally.labelled:
                interval = view.interval(partial(_tally, column, kind, name))
            else:
                interval = view.shared_interval(*tally.evidence)
            expected = target if owed else then.coverage
            groups.append(Group(name, tally, interval, then, expected, firing, named))
        groups.sort(key=lambda group: _rank(group, target))
        blank = now.total.labelled - sum(each.labelled for each in tallies.values())
        return Breakdown(column, kind, groups, owed, max(blank, 0) * (kind == "segment"))

    classes = now.by_class if reference.promise.positive is None else {}
    tables = [table(view.target_name, "class", classes, before.by_class, reference.owed_by_class)]
    for column, tallies in now.by_segment.items():
        earlier = before.by_segment.get(column, {})
        tables.append(table(column, "segment", tallies, earlier, column == reference.owed_by_column))
    tables = sorted((each for each in tables if each.groups), key=lambda each: _rank(each.groups[0], target))
    if reference.promise.decides:
        return tables
    if now.by_set_size:
        tables.append(table("Set size", "size", now.by_set_size, before.by_set_size))
    elif len(quarters := coverage_by_width(now.widths)) > 1:
        tables.append(table("Width", "size", quarters, _same_widths(quarters, now.widths, before.widths)))
    return tables


def _tally(column: str, kind: str, name: str, summary: Summary) -> Tally:
    return (summary.by_class if kind == "class" else summary.by_segment.get(column, {})).get(name, Tally())


def _rank(group: Group, target: float) -> tuple[bool, bool, bool, float, str]:
    now = group.tally.coverage
    change = np.inf if now is None else now - (target if group.expected is None else group.expected)
    return not group.worst, not group.firing, group.few, change, group.name


def _same_widths(quarters: Mapping[str, Tally], now: Histogram, before: Histogram) -> dict[str, Tally]:
    """Return the calibration rows' tally for each range of widths that ``quarters`` cuts ``now`` into."""
    if not len(before):
        return {}
    weights = np.cumsum([each.weight for each in quarters.values()])
    ends = np.searchsorted(np.cumsum(now.sums[:, 0]), weights * (1 - 1e-12))
    tallies = {}
    for name, first, last in zip(quarters, [0, *(ends[:-1] + 1)], ends, strict=True):
        inside = (before.keys >= now.keys[first]) & (before.keys <= now.keys[last])
        tallies[name] = tally_of_steps(before, inside)
    return tallies
