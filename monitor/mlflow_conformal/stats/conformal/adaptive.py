"""Self-correcting coverage: thresholds that follow a stream's recent scores.

A threshold is a quantile of a pool of scores in which old windows fade. The pool follows a change quickly,
and feedback on the quantile's level (Gibbs and Candès, 2021) makes up for the misses that it was too late
for. Where that paper's threshold would be infinite, this one goes on rising past the pool's scores.

No step takes a power or a logarithm, whose last bit differs between machines.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_conformal.stats.conformal.quantile import sorted_quantile
from mlflow_conformal.stats.metrics.tally import Histogram
from mlflow_conformal.stats.outcomes import Floats, Ints

# Each group's ascending calibration scores and their weights, the pooled ones last.
ScoreGroups = Sequence[tuple[Floats, Floats | None]]

# Stored histograms and pools name bins by position, so these three must never change.
_BINS_PER_DOUBLING = 64
_DOUBLINGS = 30
_CALIBRATION_EDGES = 256
_WHOLE = 1_000_000

# However small its windows, a pool remembers rows enough for this many misses.
_MEMORY_MISSES = 15
# These are multiples of alpha. The level's range bounds how long a burst is made up for.
_LOWEST_LEVEL, _LOWEST_QUANTILE, _HIGHEST_LEVEL = -3, 0.2, 2
_KEPT_TAIL, _CELL, _TIE = 3, 1 / 16, 1 / 8


@dataclass(frozen=True, eq=False)
class ScoreGrid:
    """Bin i holds the scores above ``edges[i - 1]``, up to and with ``edges[i]``.

    The outer bins are open, and one more holds infinite scores. ``unit`` is the size of a large score at
    calibration, or None for scores that lie between 0 and 1.
    """

    edges: Floats
    unit: float | None

    @classmethod
    def of(cls, scores: Floats, score: str, *, localized: bool = False) -> "ScoreGrid":
        """Return edges about 1% apart, among them every value that many of the ascending ``scores`` share."""
        own = scores[np.arange(_CALIBRATION_EDGES + 1) * (len(scores) - 1) // _CALIBRATION_EDGES]
        steps = 1 + np.arange(_BINS_PER_DOUBLING) / _BINS_PER_DOUBLING
        sizes = np.ldexp(steps, np.arange(-_DOUBLINGS, _DOUBLINGS)[:, None]).ravel()
        if score in ("lac", "aps") and not localized:
            small = sizes[sizes <= 0.5]
            # Probabilities in single precision can add up to a little over 1.
            return cls(np.unique(np.concatenate([own, small, 1 - small, [0, 1, 1.0001]])), None)
        nonzero = np.sort(np.abs(own[own != 0]))
        unit = float(nonzero[len(nonzero) * 9 // 10]) if len(nonzero) else 1.0
        sizes = np.ldexp(sizes, math.frexp(unit)[1])
        return cls(np.unique(np.concatenate([own, sizes, -sizes, [0]])), unit)

    def bins(self, scores: Floats) -> Ints:
        return np.asarray(np.searchsorted(self.edges[:-1], scores) + (scores == np.inf))

    def histogram(self, scores: Floats, groups: Ints | int = -1, weights: Floats | None = None) -> Histogram:
        """Count rows by group and bin. The group -1 is the last, and a NaN score is a row with no label.

        ``weights`` must be above 0. A second column then sums their squares, for each group's effective size.
        """
        keys = (np.asarray(groups, np.int64) + 1) * (len(self.edges) + 1) + self.bins(scores)
        keys, places = np.unique(keys[labelled := ~np.isnan(scores)], return_inverse=True)
        if weights is None:
            return replace(Histogram.of(places), keys=keys)
        return replace(Histogram.of(places, weights[labelled], weights=weights[labelled]), keys=keys)


@dataclass(frozen=True)
class Pool:
    """One group's recent scores: ``shares`` in millionths, in ascending ``bins``, worth so many ``rows``.

    Only the upper tail is kept. ``level`` is the share that ``threshold`` is meant to leave above it, and may
    be negative. Weighted rows count as effective rows, each worth the weight ``unit``.
    """

    threshold: float
    level: float
    rows: float
    bins: tuple[int, ...]
    shares: tuple[int, ...]
    unit: float = 1.0


@dataclass(frozen=True)
class AdaptiveState:
    """The pool of each group that has been updated. The empty state gives calibration's thresholds."""

    pools: Mapping[int, Pool] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Adapter:
    """What correction takes from a model: its ``groups``, and their ``calibrated`` thresholds.

    A group with no scores shares the last group's threshold, and its rows steer that one, as ``owners`` says.
    """

    grid: ScoreGrid
    groups: ScoreGroups
    owners: Ints
    calibrated: Floats
    alpha: float

    @classmethod
    def of(cls, groups: ScoreGroups, alpha: float, score: str, *, localized: bool = False) -> "Adapter":
        owners = np.array([g if len(own) else len(groups) - 1 for g, (own, _) in enumerate(groups)])
        calibrated = np.array([sorted_quantile(groups[g][0], alpha, groups[g][1]) for g in owners])
        grid = ScoreGrid.of(groups[-1][0], score, localized=localized)
        # With every threshold on an edge, a histogram says exactly how many rows it misses.
        return cls(replace(grid, edges=np.union1d(grid.edges, calibrated)), groups, owners, calibrated, alpha)

    def thresholds(self, state: AdaptiveState) -> Floats:
        """Return each group's threshold."""
        own = self.calibrated.copy()
        own[list(state.pools)] = [pool.threshold for pool in state.pools.values()]
        return own[self.owners]

    def learn(
        self, state: AdaptiveState, histogram: Histogram, served: Sequence[float], delay: int
    ) -> AdaptiveState:
        """Take in a settled window and the thresholds that it was ``served`` with, if not calibration's.

        ``delay`` is the number of windows from this one to the first that it steers, so 1 or more.
        Infinite scores teach nothing, since no threshold would cover them.
        """
        groups, bins = np.divmod(histogram.keys, len(self.grid.edges) + 1)
        owners, finite = self.owners[groups - 1], bins < len(self.grid.edges)
        limits, pools = self.grid.bins(np.array(served) if served else self.calibrated), dict(state.pools)
        # Late labels say less of the present: more windows are remembered, and feedback is gentler.
        memory, gain = 3 + 2 * math.sqrt(delay), 1 / (12 + 2 * delay)
        for group in np.unique(owners[finite]).tolist():
            mine = finite & (owners == group)
            weights, squares = histogram.sums[mine][:, [0, -1]].T * histogram.unit
            unit = float(squares.sum() / weights.sum())
            window = Histogram(bins[mine], weights[:, None] / unit, unit)
            pool = pools.get(group) or self._first_pool(group, window, memory)
            pools[group] = self._moved(pool, window, limits[group], memory, gain)
        return AdaptiveState(pools)

    def _first_pool(self, group: int, window: Histogram, memory: float) -> Pool:
        """Return calibration's scores, worth no more rows than a full memory of such windows."""
        scores, weights = self.groups[group]
        own = self.grid.histogram(scores, weights=weights)
        size, full = float(own.sums[:, 0].sum()), memory * float(window.sums.sum())
        rows = round(min(size, max(full, _MEMORY_MISSES / self.alpha)), 2)
        tail = _tail(own.keys, own.sums[:, 0] / size, self.alpha)
        return Pool(float(self.calibrated[group]), self.alpha, rows, *tail, window.unit)

    def _aim(self, pool: Pool) -> float:
        """Return the miss rate to steer for: alpha, less what only a tie at the threshold covers.

        To steer for alpha itself would drop the whole tie in some windows, to make up for the others.
        """
        above = sum(pool.shares[bisect_right(pool.bins, self.grid.edges.searchsorted(pool.threshold)) :])
        return self.alpha - max(pool.level - above / _WHOLE - _TIE * self.alpha, 0)

    def _moved(self, pool: Pool, window: Histogram, served: int, memory: float, gain: float) -> Pool:
        """Return the pool after a window of its own rows, which were covered up to the bin ``served``."""
        alpha, enough = self.alpha, _MEMORY_MISSES / self.alpha
        size, usual = float(window.sums.sum()), max(pool.rows, enough) / memory
        shares = window.sums[:, 0] / size
        missed = float(shares[window.keys > served].sum())
        # A huge window counts as four usual ones, or as two if it is all missed, as a faulty load would be.
        rows = min(size * window.unit / pool.unit, 2 * usual / max(missed, 0.5))
        # Many rows fade by the window, and few by the row.
        total = max(pool.rows * (1 - 1 / memory) + rows, min(pool.rows + rows, enough))
        # The unit of weight moves slowly, or a window with a heavy row would count for less and not more.
        unit = pool.unit + (window.unit - pool.unit) / (1 + pool.rows / max(rows, size))

        level = pool.level + gain * (self._aim(pool) - missed) * rows / usual
        level = round(min(max(level, _LOWEST_LEVEL * alpha), _HIGHEST_LEVEL * alpha), 9)

        # A stray window must not set the threshold, so none moves over a quarter of alpha across it.
        surprise = abs(float(shares[self.grid.edges[window.keys] > pool.threshold].sum()) - alpha)
        rate = rows / max(total, rows * surprise * 4 / alpha)
        lowest, highest = self._limits(pool)
        tail = _tail(
            np.concatenate([pool.bins, np.minimum(window.keys, highest)]),
            np.concatenate([np.array(pool.shares) * ((1 - rate) / _WHOLE), shares * rate]),
            alpha,
        )
        moved = Pool(pool.threshold, level, round(total, 2), *tail, unit)
        found = min(max(self._wanted(moved), lowest), highest)
        return replace(moved, threshold=float(self.grid.edges[found]))

    def _wanted(self, pool: Pool) -> int:
        """Return the bin of the pool's quantile at its level, or one past it if the level is too low."""
        alpha, edges = self.alpha, self.grid.edges
        level = max(pool.level, _LOWEST_QUANTILE * alpha)
        # Half a row stands for the new one, as in the conformal rank. Half a cell rounds to the nearest.
        allowed = (level - 0.5 / pool.rows + _CELL * alpha / 2) * _WHOLE
        found = pool.bins[-1 - int(np.cumsum(pool.shares[:0:-1]).searchsorted(allowed, side="right"))]
        # Each further alpha adds half the tail's span. Near a classifier's highest score, it adds less.
        start, quantile, end = edges[[pool.bins[0], found, -1]]
        further = (quantile - start) * (level - pool.level) / alpha / 2
        if not further:
            return found
        return int(edges.searchsorted(quantile + further * (end - quantile) / (end - start + further)))

    def _limits(self, pool: Pool) -> tuple[int, int]:
        """Return the lowest and the highest bin that one window can move the threshold to."""
        edges, unit = self.grid.edges, self.grid.unit
        # A threshold of cqr may be near 0 among large scores, and that of exact predictions is 0.
        size = max(abs(pool.threshold), pool.threshold - edges[pool.bins[0]])
        if unit is not None and size < unit * 1e-6:
            size = unit
        lowest = edges[1:].searchsorted(pool.threshold - 0.3 * size, side="right")
        highest = edges[:-1].searchsorted(np.inf if unit is None else pool.threshold + size)
        return int(lowest), int(highest)


def _tail(bins: Ints, shares: Floats, alpha: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the highest bins and their millionths, with light neighbours merged into the heaviest."""
    falling, places = np.unique(-bins, return_inverse=True)
    ends = np.minimum(np.cumsum(np.bincount(places, shares)), _KEPT_TAIL * alpha)
    ends = np.floor(ends * _WHOLE + 1e-6)
    sizes = np.diff(ends, prepend=0)
    cells = (ends - sizes / 2) // (_CELL * alpha * _WHOLE)
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    heaviest, sums = np.lexsort((-sizes, cells))[starts], np.add.reduceat(sizes, starts).astype(np.int64)
    return tuple((-falling[heaviest][sums > 0])[::-1].tolist()), tuple(sums[sums > 0][::-1].tolist())
