"""Coverage in a period: of all its rows, of the group where it is worst, and of each window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mlflow_conformal import names
from mlflow_conformal.series.period import Period
from mlflow_conformal.series.state import Window
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.swings import swinging_interval
from mlflow_conformal.stats.metrics.tally import Tally

Segment: TypeAlias = tuple[str, str]
Mark: TypeAlias = Literal["ok", "unclear", "low", "high", "pending", "insufficient", "excluded"]

_LABELS_TO_NAME_A_GROUP = 20
# The worst of several groups has fallen further than the whole by chance alone.
_GAP_TO_NAME_A_GROUP = 0.02


@dataclass(frozen=True)
class Figure:
    """Coverage and its 95% interval over some labelled ``rows``: all, or those of a ``segment``.

    ``expected`` is the target, or what a segment that is not owed the target had at calibration.
    """

    coverage: float
    low: float
    high: float
    rows: int
    expected: float
    segment: Segment | None = None


def figure_of(
    days: Sequence[Summary], expected: float, segment: Segment | None, policy: WindowPolicy
) -> Figure | None:
    """Return the figure of some ``days``. Where rows have times, its interval allows for days that swing."""
    tallies = [tally_of(each, segment, policy) for each in days]
    if (total := sum(tallies, Tally())).coverage is None:
        return None
    interval = swinging_interval(tallies, policy.reference) if policy.definition.timed else total.interval
    return Figure(total.coverage, *interval, total.labelled, expected, segment)


def window_mark(window: Window, band: tuple[float, float]) -> Mark:
    """Return what a window's own rows show. Its ``state`` is that of the alarm, which weighs many windows."""
    if window.excluded:
        return "excluded"
    if window.state in ("pending", "insufficient"):
        return window.state
    if (coverage := window.figures.get(names.COVERAGE)) is None:
        return "insufficient"
    if band[0] <= coverage <= band[1]:
        return "ok"
    low, high = (window.figures.get(name, coverage) for name in (names.COVERAGE_LOW, names.COVERAGE_HIGH))
    return "low" if high < band[0] else "high" if low > band[1] else "unclear"


def tally_of(summary: Summary, segment: Segment | None, policy: WindowPolicy) -> Tally:
    if segment is None:
        return summary.total
    column, value = segment
    tallies = summary.by_segment.get(column, summary.by_class if column == policy.target else {})
    return tallies.get(value, Tally())


def worst_group(period: Period, alerted: Mapping[Segment, float], policy: WindowPolicy) -> Figure | None:
    """Return the group that fell furthest: of those ``alerted``, else of those surely worse than the whole.

    ``alerted`` gives the coverage that each is held to. A class is named only if no segment is.
    """
    summary = period.served
    overall = max(1 - policy.reference.alpha - (summary.total.coverage or 0.0), 0.0)

    def surely_worse(columns: Mapping[str, Mapping[str, Tally]]) -> dict[Segment, float]:
        return {
            (column, value): expected
            for column, tallies in columns.items()
            for value, tally in tallies.items()
            if tally.labelled >= _LABELS_TO_NAME_A_GROUP
            if (expected := _expected((column, value), policy)) - tally.interval[1]
            > overall + _GAP_TO_NAME_A_GROUP
        }

    held = {key: expected for key, expected in alerted.items() if tally_of(summary, key, policy).labelled}
    held = held or surely_worse(summary.by_segment) or surely_worse({policy.target: summary.by_class})
    worst = max(
        held, key=lambda key: held[key] - (tally_of(summary, key, policy).coverage or 0), default=None
    )
    return worst and figure_of(period.days, held[worst], worst, policy)


def _expected(segment: Segment, policy: WindowPolicy) -> float:
    reference = policy.reference
    owed = reference.owed_by_class if segment[0] == policy.target else segment[0] == reference.owed_by_column
    before = None if owed else tally_of(reference.summary, segment, policy).coverage
    return round(1 - reference.alpha, 12) if before is None else before


def expected_of_mix(summary: Summary, policy: WindowPolicy) -> float:
    """Return what a healthy model would cover of these labels, in which one class may have come first."""
    weights = {label: tally.labelled_weight for label, tally in summary.by_class.items()}
    target = 1 - policy.reference.alpha
    if not (whole := sum(weights.values())):
        return target
    mixed = sum(weight * _expected((policy.target, label), policy) for label, weight in weights.items())
    return min(mixed / whole, target)
