"""Coverage of each class, segment value and width, beside what that group had at calibration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.stats.metrics.histogram import Histogram
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.metrics.widths import coverage_by_width, tally_of_steps

FEW_ROWS = 30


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
            interval = (
                view.interval(partial(_tally, column, kind, name))
                if kind != "size" and tally.labelled
                else view.shared_interval(*tally.evidence)
            )
            groups.append(
                Group(name, tally, interval, then, target if owed else then.coverage, firing, named)
            )
        blank = now.total.labelled - sum(each.labelled for each in tallies.values())
        return Breakdown(
            column,
            kind,
            sorted(groups, key=lambda group: _rank(group, target)),
            owed,
            max(blank, 0) * (kind == "segment"),
        )

    classes = now.by_class if reference.promise.positive is None else {}
    tables = [table(view.target_name, "class", classes, before.by_class, reference.owed_by_class)]
    tables += [
        table(
            column, "segment", tallies, before.by_segment.get(column, {}), column == reference.owed_by_column
        )
        for column, tallies in now.by_segment.items()
    ]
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
    ends = np.searchsorted(
        np.cumsum(now.sums[:, 0]), np.cumsum([each.weight for each in quarters.values()]) * (1 - 1e-12)
    )
    tallies = {}
    for name, first, last in zip(quarters, [0, *(ends[:-1] + 1)], ends, strict=True):
        inside = (before.keys >= now.keys[first]) & (before.keys <= now.keys[last])
        tallies[name] = tally_of_steps(before, inside)
    return tallies
