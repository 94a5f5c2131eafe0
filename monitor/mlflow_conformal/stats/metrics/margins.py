"""Whether a figure is shown to be within a limit, shown to be past it, or neither."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import stdtrit

from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.histogram import Histogram
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.swings import FEWEST_DAYS, design_effect
from mlflow_conformal.stats.metrics.tally import add_by_name, rate_interval
from mlflow_conformal.stats.reference import Reference

Ruling: TypeAlias = Literal["pass", "fail", "insufficient"]

# Below this, a sample's own spread is too unsure to build an interval or a plan on.
FEWEST_ROWS = 30
# Standard errors between a figure and its limit at which a 95% interval clears it four times in five.
_CLEARANCE = 1.96 + 0.84
# From this design effect on, more rows of the same days would help less than more days.
_SWINGING = 2.0
_UNDATED = -(2**62)


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. ``spread`` is one row's deviation, widened by the ``effect`` of swings.

    ``days`` is the span of the ``rows``, where those swings matter.
    """

    value: float
    low: float
    high: float
    rows: int
    spread: float
    effect: float = 1.0
    days: int | None = None

    def at_least(self, limit: float) -> Ruling:
        return "pass" if self.low >= limit else "fail" if self.high < limit else "insufficient"

    def at_most(self, limit: float) -> Ruling:
        return "pass" if self.high <= limit else "fail" if self.low > limit else "insufficient"

    def rows_to_settle(self, limit: float) -> int:
        """Return about how many rows would put the interval on one side of the limit, if the figure holds."""
        gap = max(abs(self.value - limit), (self.high - self.low) / 20)
        return round_up(max(rows_to_show(gap, self.spread), 1.2 * self.rows))


def rows_to_show(gap: float, spread: float) -> float:
    """Return the rows at which a 95% interval clears a gap four times in five: ``(2.8 spread / gap)^2``."""
    return (_CLEARANCE * spread / gap) ** 2 if gap > 0 else 0.0


def round_up(rows: float) -> int:
    """Return a count with two significant digits.

    >>> round_up(1234.5), round_up(7.2)
    (1300, 8)
    """
    step = 10 ** max(len(str(math.ceil(rows))) - 2, 0)
    return int(math.ceil(rows / step) * step)


@dataclass(frozen=True)
class Days:
    """The rows and the sum of some figures, by name and by day. Days add, and give the figures' intervals."""

    sums: Mapping[str, Histogram] = field(default_factory=dict)

    @classmethod
    def of(cls, days: Floats | None, figures: Iterable[tuple[str, Floats]], weights: Floats | None) -> "Days":
        """Take each row's day number and figures, which are not finite where it has none."""
        numbers = np.nan_to_num([np.nan] if days is None else days, nan=_UNDATED).astype(np.int64)
        keys, places = np.unique(numbers, return_inverse=True)
        sums = {}
        for name, values in figures:
            rows = np.flatnonzero(np.isfinite(values))
            slots = np.broadcast_to(places, values.shape)[rows]
            found = Histogram.of(slots, values[rows], weights=None if weights is None else weights[rows])
            sums[name] = Histogram(keys[found.keys], found.sums, found.unit)
        return cls(sums)

    @classmethod
    def of_one(cls, day: int | None, figures: Mapping[str, Moments]) -> "Days":
        key = np.array([_UNDATED if day is None else day])
        return cls(
            {
                name: Histogram(key, each.count * np.array([[1.0, each.mean]]), each.unit)
                for name, each in figures.items()
                if each.count
            }
        )

    def __add__(self, other: "Days") -> "Days":
        return Days(add_by_name(self.sums, other.sums))

    def count(self, name: str) -> int:
        """Return on how many days rows have a figure."""
        return int(np.count_nonzero(self.sums.get(name, Histogram()).keys != _UNDATED))

    def rate(self, name: str, hits: float, trials: float, reference: Reference | None) -> Estimate | None:
        """Return a rate with its Clopper-Pearson interval; None without trials."""
        if not trials:
            return None
        smoothed = (hits + 2) / (trials + 4)
        effect, days = self._swings(name, variance := smoothed * (1 - smoothed), reference)
        low, high = rate_interval(hits / effect, trials / effect)
        return Estimate(hits / trials, low, high, round(trials), math.sqrt(variance * effect), effect, days)

    def mean(self, name: str, values: Moments, reference: Reference | None) -> Estimate | None:
        """Return a mean with Student's interval; None for too few values, or ones that overflow."""
        mean, rows = values.mean, values.count
        if rows < FEWEST_ROWS or not math.isfinite(mean + values.variance):
            return None
        # Calibration knows only how coverage swings, which stands in while the days are too few.
        effect, days = self._swings(
            name, values.variance, reference if self.count(name) < FEWEST_DAYS else None
        )
        spread = math.sqrt(values.variance * effect)
        reach = float(stdtrit(rows - 1, 0.975)) * spread / math.sqrt(rows)
        return Estimate(mean, mean - reach, mean + reach, rows, spread, effect, days)

    def _swings(self, name: str, variance: float, reference: Reference | None) -> tuple[float, int | None]:
        if not (variance and (count := self.count(name))):
            return 1.0, None
        days, (rows, sums) = self.sums[name].keys[-count:], self.sums[name].sums[-count:].T
        errors = (sums / rows - sums.sum() / rows.sum()) / math.sqrt(variance)
        effect = design_effect(errors, rows, rows, reference)
        return effect, int(days[-1] - days[0]) + 1 if effect >= _SWINGING else None
