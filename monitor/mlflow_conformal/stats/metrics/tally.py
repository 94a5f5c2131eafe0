"""What adds over rows: counts of covered rows, means with their spread, and sparse histograms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from scipy.special import betaincinv

from mlflow_conformal.stats.outcomes import Bools, Floats, Groups, Ints

_Key = TypeVar("_Key")
_Sum = TypeVar("_Sum", bound=Any)
PROBABILITY_KEYS = 512
# Keeps 0.3 on the upper side of the edge at 0.3, whichever way it was rounded.
EDGE_NUDGE = 1e-9
_WIDTH_STEPS_PER_DOUBLING = 64
_SMALLEST_WIDTH = 2.0**-100


@dataclass(frozen=True)
class Moments:
    """Count, mean and summed squared deviation. Centred, so that values near 1e9 keep their spread.

    Weighted values have a total ``weight``, and ``unit`` is the weight that is worth one row. ``count`` is
    then their effective size, and ``squares`` is scaled to it.
    """

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    weight: float | None = None
    unit: float = 1.0

    @classmethod
    def of(cls, values: Floats, weights: Floats | None = None) -> "Moments":
        if not len(values):
            return cls()
        if weights is not None:
            shares = weights / (weight := float(weights.sum()))
            mean = float(shares @ values)
            return cls.weighted(mean, float(shares @ (values - mean) ** 2), weight, float(shares @ weights))
        mean = float(values.mean())
        deviations = values - mean
        return cls(len(values), mean, float((deviations * deviations).sum()))

    @classmethod
    def weighted(cls, mean: float, variance: float, weight: float, unit: float) -> "Moments":
        count = max(round(weight / unit), 1)
        return cls(count, mean, variance * count, weight, unit)

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        if self.weight or other.weight:
            return self._with(other) if self.weight else other._with(self)
        count = self.count + other.count
        shift = other.mean - self.mean
        between = shift * shift * self.count * other.count / count
        return Moments(count, self.mean + shift * other.count / count, self.squares + other.squares + between)

    def _with(self, other: "Moments") -> "Moments":
        """Add to weighted values. Each of the others counts as one effective row if it has no weight."""
        assert self.weight
        added, unit = (other.weight, other.unit) if other.weight else (other.count * self.unit, self.unit)
        weight, shift = self.weight + added, other.mean - self.mean
        ours, theirs = self.weight / weight, added / weight
        within = ours * self.squares / self.count + theirs * other.squares / other.count
        variance = within + ours * theirs * shift * shift
        return self.weighted(self.mean + theirs * shift, variance, weight, ours * self.unit + theirs * unit)

    @property
    def variance(self) -> float:
        """The sample variance; 0 for fewer than two values."""
        return self.squares / (self.count - 1) if self.count > 1 else 0.0

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance / self.count) if self.count > 1 else math.inf


def rate_interval(hits: float, trials: float, confidence: float = 0.95) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of a rate. It assumes independent trials.

    >>> [round(edge, 4) for edge in rate_interval(9, 10)]
    [0.555, 0.9975]
    """
    tail = (1 - confidence) / 2
    low = float(betaincinv(hits, trials - hits + 1, tail)) if hits > 0 else 0.0
    high = float(betaincinv(hits + 1, trials - hits, 1 - tail)) if hits < trials else 1.0
    return low, high


@dataclass(frozen=True)
class Weights:
    """The summed weights, and the summed squares of them, of a tally's three counts."""

    sums: tuple[float, float, float]
    squares: tuple[float, float, float]

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(_added(self.sums, other.sums), _added(self.squares, other.squares))


def _added(a: tuple[float, float, float], b: tuple[float, float, float]) -> tuple[float, float, float]:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@dataclass(frozen=True)
class Tally:
    """How many rows there were, how many had a label, and how many of those were covered.

    The counts are of rows as they came. ``coverage`` and ``interval`` respect their ``weights``.
    """

    rows: int = 0
    labelled: int = 0
    covered: int = 0
    weights: Weights | None = None

    def __add__(self, other: "Tally") -> "Tally":
        weights = self.weighed + other.weighed if self.weights or other.weights else None
        return Tally(
            self.rows + other.rows, self.labelled + other.labelled, self.covered + other.covered, weights
        )

    @property
    def weighed(self) -> Weights:
        """The weights, which are 1 where none were given."""
        counts = self.rows, self.labelled, self.covered
        return self.weights or Weights(counts, counts)

    @property
    def weight(self) -> float:
        return self.weighed.sums[0]

    @property
    def labelled_weight(self) -> float:
        return self.weighed.sums[1]

    @property
    def label_share(self) -> float:
        return self.labelled_weight / self.weight if self.rows else 1.0

    @property
    def size(self) -> float:
        """The effective size of the labelled rows: ``sum(w)^2 / sum(w^2)``."""
        if self.weights is None or not self.labelled:
            return self.labelled
        return self.weights.sums[1] ** 2 / self.weights.squares[1]

    @property
    def clumping(self) -> float:
        """How much more coverage varies than ``size`` implies, because the misses fall on heavy rows."""
        if self.weights is None or (rate := self.coverage) is None or not 0 < rate < 1:
            return 1.0
        _, labelled, covered = self.weights.squares
        variance = covered * (1 - rate) ** 2 + (labelled - covered) * rate**2
        return max(variance / (labelled * rate * (1 - rate)), 1.0)

    @property
    def evidence(self) -> tuple[float, float]:
        """The covered and the labelled rows of an unweighted sample that would say as much."""
        if self.weights is None:
            return self.covered, self.labelled
        trials = self.size / self.clumping
        return (self.coverage or 0.0) * trials, trials

    def evidence_of_share(self, part: "Tally") -> tuple[float, float]:
        """Return the ``evidence`` on the share of all rows that are in a ``part`` of them."""
        if (whole := self.weights) is None:
            return part.rows, self.rows
        sums = whole.sums[0], whole.sums[0], part.weight
        squares = whole.squares[0], whole.squares[0], part.weighed.squares[0]
        return Tally(self.rows, self.rows, part.rows, Weights(sums, squares)).evidence

    def counted(self, clumping: float) -> "Tally":
        """Return the whole, unweighted rows that the labelled ones are worth."""
        if self.weights is None or self.coverage is None:
            return self
        rows = max(round(self.size / clumping), 1)
        return Tally(rows, rows, round(self.coverage * rows))

    def all_at(self, value: float) -> Moments:
        """Return the moments of a value that all the rows have."""
        if self.weights is None:
            return Moments(self.rows, value)
        return Moments.weighted(value, 0.0, self.weight, self.weights.squares[0] / self.weight)

    @property
    def moments(self) -> Moments:
        """Coverage as the mean of ones and zeros."""
        if (rate := self.coverage) is None:
            return Moments()
        weight = self.labelled_weight
        return Moments.weighted(rate, rate * (1 - rate), weight, weight / self.evidence[1])

    @property
    def coverage(self) -> float | None:
        _, labelled, covered = self.weighed.sums
        return min(covered / labelled, 1.0) if self.labelled else None

    @property
    def interval(self) -> tuple[float, float]:
        return rate_interval(*self.evidence)


def tally_rows(labelled: Bools, covered: Bools, weights: Floats | None = None) -> Tally:
    if weights is None or not len(weights):
        return Tally(len(covered), int(np.count_nonzero(labelled)), int(np.count_nonzero(covered)))
    return tally_groups(Groups(np.zeros(len(weights), np.int64), ("",)), labelled, covered, weights)[""]


def tally_groups(
    groups: Groups, labelled: Bools, covered: Bools, weights: Floats | None = None
) -> dict[str, Tally]:
    """Return a tally for each name that has rows."""
    cells = groups.codes * 3 + (3 + labelled.astype(np.uint8) + covered.astype(np.uint8))

    def summed(values: Floats | None) -> list[tuple[Any, Any, Any]]:
        sums = np.bincount(cells, values, 3 * len(groups.names) + 3).reshape(-1, 3)[1:].tolist()
        return [(blank + missed + hit, missed + hit, hit) for blank, missed, hit in sums]

    weighed = repeat(None) if weights is None else map(Weights, summed(weights), summed(weights**2))
    found = zip(groups.names, summed(None), weighed, strict=False)
    return {name: Tally(*counts, each) for name, counts, each in found if counts[0]}


def add_by_name(first: Mapping[_Key, _Sum], second: Mapping[_Key, _Sum]) -> dict[_Key, _Sum]:
    return {**first, **{name: first[name] + each if name in first else each for name, each in second.items()}}


@dataclass(frozen=True, eq=False)
class Histogram:
    """Ascending ``keys`` (m,) and ``sums`` (m, columns), of which column 0 counts the rows.

    The sums of weighted rows are in the ``unit`` of weight that is worth one row, so that column 0 adds up
    to their effective size.
    """

    keys: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    sums: Floats = field(default_factory=lambda: np.empty((0, 0)))
    unit: float = 1.0

    @classmethod
    def of(cls, keys: Ints, *values: Floats | Bools, weights: Floats | None = None) -> "Histogram":
        """Count rows by key, and sum each of ``values`` into a further column."""
        if not len(keys):
            return cls()
        first = keys.min()
        slots = keys - first
        counts = np.bincount(slots)
        used = np.flatnonzero(counts)
        if weights is not None:
            worth = weights / (unit := float(weights @ weights / weights.sum()))
            sums = [np.bincount(slots, worth * each)[used] for each in (1.0, *values)]
            return cls(used + first, np.column_stack(sums), unit)
        columns = [counts[used], *(np.bincount(slots, each)[used] for each in values)]
        return cls(used + first, np.column_stack(columns).astype(np.float64))

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: "Histogram") -> "Histogram":
        if not (len(self) and len(other)):
            return self if len(self) else other
        keys = np.union1d(self.keys, other.keys)
        # Unweighted scores have no column of squared weights: their counts broadcast into it.
        sums = np.zeros((len(keys), max(self.sums.shape[1], other.sums.shape[1])))
        unit = self.unit
        if other.unit != unit:
            ours, theirs = (float(part.sums[:, 0].sum()) * part.unit for part in (self, other))
            unit += (other.unit - unit) * theirs / (ours + theirs)
        for part in (self, other):
            sums[np.searchsorted(keys, part.keys)] += part.sums * (part.unit / unit)
        return Histogram(keys, sums, unit)


def probability_keys(probability: Floats, *, classes: int = 2) -> Ints:
    """Return keys that rise with the probability, in steps of 0.005 and finer towards 0 and 1.

    The steps in log-odds keep the ranking of a model whose events are rare. Many ``classes`` get a coarser
    grid, since a summary holds one histogram for each.
    """
    steps, per_log_odds = (200, 6) if classes <= 20 else (20, 3) if classes <= 100 else (10, 1)
    even = np.minimum(probability * steps + EDGE_NUDGE, steps - 1).astype(np.int64)
    inner = np.clip(probability, 1e-7, 1 - 1e-7)
    # Single precision is ample for choosing a step, and its logarithm is several times as fast.
    log_odds = np.log((inner / (1 - inner)).astype(np.float32))
    return np.asarray(even + (log_odds * per_log_odds + 100.5).astype(np.int32))


def width_keys(width: Floats) -> Ints:
    """Return keys that rise with the width, in steps of 1.1%."""
    fraction, doublings = np.frexp(np.maximum(width, _SMALLEST_WIDTH))
    steps = np.rint(np.log(fraction.astype(np.float32)) * float(_WIDTH_STEPS_PER_DOUBLING / np.log(2)))
    return np.asarray(doublings * _WIDTH_STEPS_PER_DOUBLING + steps.astype(np.int32), np.int64)
