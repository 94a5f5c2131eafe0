"""Counts of covered rows, and the interval that goes with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from scipy.special import betaincinv

from mlflow_conformal.stats.arrays import Bools, Floats
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.outcomes import Groups

_Key = TypeVar("_Key")
_Sum = TypeVar("_Sum", bound=Any)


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
