"""How large a change must be to matter, the healthy band, and the budget of the last 28 days.

The calm alarm asks whether the level has moved for good, and where days swing it may take months to be
sure. The budget asks only what happened. With ``u = sqrt(alpha (1 - alpha))``, it warns when coverage is
short by more than ``u * max(1/6, 2.5 * sqrt(1/rows + 1/n_calibration))`` and than the tolerance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from numbers import Real
from typing import TypeAlias

from scipy.special import betaincinv

from mlflow_conformal.alerts import Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.conformal.quantile import conformal_rank
from mlflow_conformal.stats.metrics.summary import Reference

_WIDEST_TOLERANCE = 0.5
DAYS = 28
# In units of one row's standard deviation: 5 and 10 points at alpha 0.1.
WARNING, CRITICAL = 1 / 6, 1 / 3
_STANDARD_ERRORS = 2.5

# A window's step, its labelled rows, and those of them that were covered.
Counts: TypeAlias = tuple[int, int, int]


def checked_number(name: str, value: object, *, below: float, zero: bool, example: float) -> float:
    """Return ``value`` as a float if it is positive, or an allowed ``zero``, and ``below`` its limit."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        rule = ("at least 0" if zero else "above 0") + (f" and below {below:g}" if below < math.inf else "")
        raise InputError(f"{name} must be a number {rule}, got {value!r}. Try {example}.")
    return number


@dataclass(frozen=True)
class AlarmSettings:
    """``tolerance`` is in coverage (None: ``alpha / 5``); the other two are shares of calibration's value."""

    tolerance: float | None = None
    width_tolerance: float = 0.1
    brier_tolerance: float = 0.1
    false_alarm: float = 0.05

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            tolerance = checked_number("tolerance", self.tolerance, below=1, zero=True, example=0.02)
            # Taken for a floor, such a value would leave the alarm unable to fire.
            if tolerance > _WIDEST_TOLERANCE:
                raise InputError(
                    f"tolerance must be {_WIDEST_TOLERANCE} or less, got {tolerance}. It is a change in "
                    "coverage, not a level: with a target of 90%, 0.05 lets 85% pass."
                )
        checked_number("width_tolerance", self.width_tolerance, below=math.inf, zero=True, example=0.1)
        checked_number("brier_tolerance", self.brier_tolerance, below=math.inf, zero=True, example=0.1)
        checked_number("false_alarm", self.false_alarm, below=1, zero=False, example=0.05)

    def coverage_tolerance(self, alpha: float) -> float:
        return alpha / 5 if self.tolerance is None else self.tolerance

    @property
    def calm_doubt(self) -> float:
        """The doubt at which a calm alarm fires, if it is not the one on under-coverage."""
        return self.false_alarm / 20

    @property
    def drift_tail(self) -> float:
        """The chance allowed to each way in which a width or calibration alarm can be wrong."""
        return self.false_alarm / 8


def expected_coverage(reference: Reference) -> float:
    """Return ``1 - alpha``, or the measured coverage of a method that has no guarantee."""
    measured = reference.summary.total.coverage
    return reference.target if reference.guaranteed or measured is None else measured


@lru_cache(maxsize=64)
def healthy_band(reference: Reference, settings: AlarmSettings) -> tuple[float, float]:
    """Return the wider of the tolerance and the range that the luck of the calibration set allows.

    Given its calibration set, a model's coverage is Beta(k, n + 1 - k). It lies outside the band with
    probability ``false_alarm / 2`` at most. Ties at the threshold raise the top by their share. A decision
    has no top, since to keep it better than promised shows in its cost.
    """
    centre, tolerance = expected_coverage(reference), settings.coverage_tolerance(reference.alpha)
    tail, total = settings.false_alarm / 4, reference.summary.total
    if reference.guaranteed or not total.labelled:
        rows = reference.size
        rank = min(conformal_rank(rows, reference.alpha), rows)
        lowest = highest = (rank, rows + 1 - rank)
        ties = reference.tie_share
        if total.coverage and (reference.owed_by_class or reference.owed_by_column):
            # Each group rounds its own rank up, which adds up where groups are small.
            ties = max(ties, total.coverage - rank / rows)
    else:
        missed = total.labelled - total.covered
        lowest, highest = (total.covered, missed + 1), (total.covered + 1, missed)
        ties = 0.0  # They are part of the measured coverage.
    low = float(betaincinv(*lowest, tail)) if all(lowest) else 0.0
    high = float(betaincinv(*highest, 1 - tail)) if all(highest) else 1.0
    low, high = min(low, centre - tolerance), max(high, centre + tolerance) + ties + reference.promise.decides
    return round(max(low, 0.0), 12), round(min(high, 1.0), 12)


@dataclass(frozen=True)
class Budget:
    """The counts of the latest ``windows``, and what they showed when the last one came.

    They span so many ``steps``, and raise no alert while their coverage is at ``limit`` or above. An alert
    that has a ``severity`` ends when coverage is back at ``recovery``.
    """

    windows: tuple[Counts, ...] = ()
    steps: int = 0
    limit: float = 0.0
    recovery: float = 0.0
    severity: Severity | None = None

    @property
    def rows(self) -> int:
        return sum(labelled for _, labelled, _ in self.windows)

    @property
    def covered(self) -> int:
        return sum(covered for *_, covered in self.windows)

    @property
    def coverage(self) -> float:
        return self.covered / self.rows

    def onset(self, expected: float) -> int:
        """Return the step from which the most misses are in excess."""
        latest_first = self.windows[::-1]
        excess = list(accumulate(expected * labelled - covered for _, labelled, covered in latest_first))
        return latest_first[excess.index(max(excess))][0]


def steps_in(days: float, length: float) -> int:
    """Return how many windows of ``length`` days overlap the last ``days``.

    >>> steps_in(28, 1 / 24), steps_in(28, 7), steps_in(28, 10), steps_in(28, 30.4)
    (672, 4, 3, 1)
    """
    return math.ceil(round(days / length, 6))


def hour_of(counts: Counts, length: float) -> int:
    """Return a number that the windows of one hour share. They are joined, which bounds the state."""
    return counts[0] // steps_in(1 / 24, length)


def with_counts(windows: Sequence[Counts], counts: Counts, length: float) -> tuple[Counts, ...]:
    """Add counts to those of some windows, in order. A correction may make them negative."""
    step, labelled, covered = counts
    place = len(windows)
    while place and hour_of(windows[place - 1], length) > hour_of(counts, length):
        place -= 1
    earlier, later = windows[:place], windows[place:]
    if earlier and hour_of(earlier[-1], length) == hour_of(counts, length):
        *earlier, known = earlier
        step, labelled, covered = max(step, known[0]), labelled + known[1], covered + known[2]
    own = [(step, labelled, min(max(covered, 0), labelled))] if labelled > 0 else []
    return (*earlier, *own, *later)


def allowed_shortfall(least: float, rows: float, reference: Reference, settings: AlarmSettings) -> float:
    """Return how far 28 days of so many ``rows`` may fall short. ``least`` is ``WARNING`` or ``CRITICAL``."""
    alpha = reference.alpha
    luck = _STANDARD_ERRORS * math.sqrt(1 / rows + 1 / reference.size)
    return max(math.sqrt(alpha * (1 - alpha)) * max(least, luck), settings.coverage_tolerance(alpha))


def watch_budget(
    budget: Budget, counts: Counts, reference: Reference, settings: AlarmSettings, length: float
) -> Budget:
    """Return the budget after one more window of ``length`` days, or after a correction of an earlier one."""
    if not (windows := with_counts(budget.windows, counts, length)):
        return Budget()
    newest, whole = windows[-1][0], steps_in(DAYS, length)
    now = Budget(tuple(each for each in windows if each[0] > newest - whole))
    steps = min(max(newest + 1, newest + 1 - now.windows[0][0]), whole)
    # In a series' first 28 days, those to come count as on target.
    stretch, expected, coverage = whole / steps, expected_coverage(reference), now.coverage
    warning, critical = (
        stretch * allowed_shortfall(least, stretch * now.rows, reference, settings)
        for least in (WARNING, CRITICAL)
    )
    limit, recovery, grave = (round(expected - each, 12) for each in (warning, warning / 2, critical))
    severity = budget.severity
    if coverage < grave:
        severity = "critical"
    elif coverage < limit:
        severity = severity or "warning"
    elif coverage >= recovery:
        severity = None
    return Budget(now.windows, steps, max(limit, 0.0), max(recovery, 0.0), severity)
