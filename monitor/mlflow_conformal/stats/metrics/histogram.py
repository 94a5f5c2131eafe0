"""Sparse histograms that add, and the fine grids that they are kept on."""

from dataclasses import dataclass, field

import numpy as np

from mlflow_conformal.stats.arrays import Bools, Floats, Ints

PROBABILITY_KEYS = 512
# Keeps 0.3 on the upper side of the edge at 0.3, whichever way it was rounded.
EDGE_NUDGE = 1e-9
_WIDTH_STEPS_PER_DOUBLING = 64
_SMALLEST_WIDTH = 2.0**-100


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
    keys: Ints = even + (log_odds * per_log_odds + 100.5).astype(np.int32)
    return keys


def width_keys(width: Floats) -> Ints:
    """Return keys that rise with the width, in steps of 1.1%."""
    fraction, doublings = np.frexp(np.maximum(width, _SMALLEST_WIDTH))
    steps = np.rint(np.log(fraction.astype(np.float32)) * float(_WIDTH_STEPS_PER_DOUBLING / np.log(2)))
    keys: Ints = (doublings * _WIDTH_STEPS_PER_DOUBLING + steps.astype(np.int32)).astype(np.int64)
    return keys
