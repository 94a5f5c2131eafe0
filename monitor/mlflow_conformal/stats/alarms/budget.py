"""The coverage budget: did the last 28 days cover what was promised? A person can check it by hand.

The calm alarm asks whether the level has moved for good, and where days swing it may take months to be
sure. The budget asks only what happened. With ``u = sqrt(alpha (1 - alpha))``, it warns when coverage is
short by more than ``u * max(1/6, 2.5 * sqrt(1/rows + 1/n_calibration))`` and than the tolerance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from mlflow_conformal.alerts import Severity
from mlflow_conformal.stats.alarms.band import expected_coverage
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.reference import Reference

DAYS = 28
# In units of one row's standard deviation: 5 and 10 points at alpha 0.1.
WARNING, CRITICAL = 1 / 6, 1 / 3
_STANDARD_ERRORS = 2.5

# A window's step, its labelled rows, and those of them that were covered.
Counts: TypeAlias = tuple[int, int, int]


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
