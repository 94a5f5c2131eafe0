"""The localized method: quantiles of the calibration scores, weighted for each new row by a kernel.

A calibration row at a distance d weighs ``exp(-d^2 / (2 bandwidth^2))``.

The scores are sorted once. Weights come from a matrix product in cache-sized tiles and are kept only as sums
over blocks of scores; the one block that holds a row's quantile is then opened. This runs in float32. A row
whose cumulative weight is within rounding of the level is done again in float64, and if still in doubt,
directly from the formula. So the answer is the formula's, whatever the batch or the BLAS.

The choice of a bandwidth and of the features' weights sees only the rows that the kernel keeps. The conformal
scores come from other rows, so the guarantee holds however well or badly it turns out.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from mlflow_conformal.stats.conformal.quantile import count_below
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints

_Reals: TypeAlias = NDArray[np.floating[Any]]

_BLOCK = 32
# Not a power of two, at which the rows of a tile would all fall on the same lines of the cache.
_TILE_ROWS = 264
_TILE_BLOCKS = 12
_PAIRS_WORTH_THREADS = 4_000_000
_ROWS_FOR_BANDWIDTH = 3_000
# Equal weights reach a level such as 9/10 exactly, which rounding must not undo.
_LEVEL_SLACK = 1e-12
_NO_WEIGHT = -1e30
_NARROWINGS = (1.0, 0.7, 0.5, 0.35, 0.25)
_TRIAL_ROWS = 1_000
_BINS = 8


def default_bandwidth(features: Floats, rng: np.random.Generator) -> float:
    """Return the 25th percentile of the distances among rows; of the positive ones, if that is 0."""
    from scipy.spatial.distance import pdist

    if len(features) > _ROWS_FOR_BANDWIDTH:
        features = features[rng.choice(len(features), _ROWS_FOR_BANDWIDTH, replace=False)]
    distances = pdist(features)
    if not distances.any():
        return 1.0
    return float(np.percentile(distances, 25) or np.percentile(distances[distances > 0], 25))


@cache
def _blas() -> Any:
    """Finding NumPy's BLAS among all the loaded libraries takes milliseconds, so it is done once."""
    return ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True, eq=False)
class Kernel:
    """Calibration ``features`` (n, d) in the order of their ascending ``scores`` (n,)."""

    features: Floats
    scores: Floats
    bandwidth: float

    @classmethod
    def of(cls, features: Floats, scores: Floats, bandwidth: float) -> "Kernel":
        order = np.argsort(scores, kind="stable")
        return cls(features[order], scores[order], bandwidth)

    def quantiles(
        self,
        rows: Floats,
        alpha: float,
        *,
        own: Floats | None = None,
        left_out: Ints | None = None,
        workers: int = 1,
    ) -> tuple[Floats, Floats]:
        """Return, for each of ``rows`` (m, d), its threshold and the share of weight below its ``own`` score.

        The threshold is the smallest score whose cumulative weight reaches ``1 - alpha``. It carries no
        finite-sample guarantee. ``left_out`` gives each row a calibration row that it must not weigh.

        >>> kernel = Kernel(np.array([[20.0], [40.0], [60.0]]), np.array([0.1, 0.2, 0.4]), 10.0)
        >>> kernel.quantiles(np.array([[45.0]]), 0.3)[0].tolist()
        [0.2]
        """
        count = len(rows)
        below = np.zeros(count, np.int64) if own is None else count_below(self.scores, own)
        search = _Search(self, rows, 1 - alpha, below, left_out, np.zeros(count, np.int64), np.zeros(count))
        if count * len(self.scores) < _PAIRS_WORTH_THREADS or workers == 1:
            search.run(map)
        else:
            with _blas().limit(limits=1), ThreadPoolExecutor(workers) as pool:
                search.run(pool.map)
        return self.scores[search.positions], search.levels

    @cached_property
    def _centre(self) -> Floats:
        return np.asarray(np.median(self.features, axis=0))

    def _scaled(self, rows: Floats) -> Floats:
        return np.asarray((rows - self._centre) / (self.bandwidth * np.sqrt(2)))

    @cached_property
    def _factors(self) -> dict[type, _Reals]:
        """Rows (2b, -|b|^2, -1), whose product with (a, 1, |a|^2) is -|a - b|^2; in whole blocks."""
        scaled, n = self._scaled(self.features), len(self.scores)
        factors = np.zeros(((n // _BLOCK + 1) * _BLOCK, scaled.shape[1] + 2))
        factors[:n] = np.column_stack([2 * scaled, -(scaled * scaled).sum(axis=1), np.full(n, -1.0)])
        factors[n:, -2] = _NO_WEIGHT
        return {np.float32: factors.astype(np.float32), np.float64: factors}


@dataclass(frozen=True)
class _Search:
    """One call's rows, and the ``positions`` and ``levels`` that it fills in."""

    kernel: Kernel
    rows: Floats
    level: float
    below: Ints
    left_out: Ints | None
    positions: Ints
    levels: Floats

    def run(self, spread: Callable[..., Any]) -> None:
        doubtful = np.arange(len(self.rows))
        for precision in (np.float32, np.float64):
            tiles = [doubtful[start : start + _TILE_ROWS] for start in range(0, len(doubtful), _TILE_ROWS)]
            unsure = spread(self._by_blocks, tiles, [precision] * len(tiles))
            doubtful = np.concatenate([doubtful[:0], *unsure])
        list(spread(self._by_formula, doubtful))

    def _by_formula(self, row: int) -> None:
        offsets = (self.kernel.features - self.rows[row]) / self.kernel.bandwidth
        squared = (offsets * offsets).sum(axis=1)
        if self.left_out is not None:
            squared[self.left_out[row]] = np.inf
        # Measuring from the nearest row keeps a far-away row's weights from all being zero.
        cumulative = np.cumsum(np.append(0.0, np.exp((squared.min() - squared) / 2)))
        goal = self.level * (1 - _LEVEL_SLACK) * cumulative[-1]
        self.positions[row] = np.searchsorted(cumulative[1:], goal)
        self.levels[row] = cumulative[self.below[row]] / cumulative[-1]

    @np.errstate(all="ignore")
    def _by_blocks(self, tile: Ints, precision: type) -> Ints:
        """Answer the rows of one tile, and return those whose answer rounding may have changed."""
        scaled = self.kernel._scaled(self.rows[tile])
        norms = (scaled * scaled).sum(axis=1)
        queries: _Reals = np.column_stack([scaled, np.ones(len(tile)), norms]).astype(precision)
        left_out = None if self.left_out is None else self.left_out[tile]
        weights = _Weights(self.kernel._factors[precision], queries, left_out)
        nearest = weights.measure_from_nearest() if precision is np.float64 else 0.0
        edges, each = weights.block_edges(), np.arange(len(tile))
        total = edges[-1]
        goal = self.level * total

        blocks = (edges[1:-1] < goal).sum(axis=0)
        inside = weights.open_blocks(blocks) + edges[blocks, each][:, None]
        steps = (inside[:, 1:-1] < goal[:, None]).sum(axis=1)
        self.positions[tile] = blocks * _BLOCK + steps
        if (below := self.below[tile]).any():
            partial = weights.open_blocks(below // _BLOCK)[each, below % _BLOCK]
            self.levels[tile] = np.minimum((edges[below // _BLOCK, each] + partial) / total, 1.0)

        # The product's error grows with the squared lengths of the row and of those that it weighs.
        lighter_side = min(self.level, 1 - self.level) * total
        reach = np.sqrt(np.abs(nearest + np.log(len(self.kernel.scores) / lighter_side)))
        error = float(np.finfo(queries.dtype).eps) * (4 + (2 * np.sqrt(norms) + reach) ** 2)
        # An error in a weight moves the goal too, which offsets most of it. The open block was summed twice.
        exposed = 2 * self.level * (1 - self.level) * total + 2 * (inside[:, -1] - inside[:, 0])
        clearance = np.minimum(goal - inside[each, steps], inside[each, steps + 1] - goal)
        margin = error * np.minimum(exposed, total) + 2 * _LEVEL_SLACK * total
        sure: Bools = (clearance > margin) & (total > 1e-25)
        return tile[~sure]


@dataclass(frozen=True)
class _Weights:
    """The weights ``exp(factors @ queries.T)``, which are never held whole."""

    factors: _Reals
    queries: _Reals
    left_out: Ints | None

    def _logs(self, start: int, columns: _Reals, buffer: _Reals) -> _Reals:
        part = self.factors[start : start + len(buffer)]
        logs: _Reals = np.matmul(part, columns, out=buffer[: len(part)])
        if self.left_out is not None:
            here = np.flatnonzero((self.left_out >= start) & (self.left_out < start + len(part)))
            logs[self.left_out[here] - start, here] = _NO_WEIGHT
        return logs

    def _tiling(self) -> tuple[range, _Reals, _Reals]:
        height = _TILE_BLOCKS * _BLOCK * (_TILE_ROWS // len(self.queries))
        buffer = np.empty((height, len(self.queries)), self.queries.dtype)
        return range(0, len(self.factors), height), np.ascontiguousarray(self.queries.T), buffer

    def measure_from_nearest(self) -> _Reals:
        """Give each row's nearest neighbour the weight 1, and return its squared distance."""
        starts, columns, buffer = self._tiling()
        highest: _Reals = np.max([self._logs(start, columns, buffer).max(axis=0) for start in starts], axis=0)
        self.queries[:, -1] += highest
        return -highest

    def block_edges(self) -> Floats:
        """Return the cumulative weight (blocks + 1, rows) at the edges of the blocks."""
        starts, columns, buffer = self._tiling()
        edges = np.zeros((len(self.factors) // _BLOCK + 1, len(self.queries)))
        ones = np.ones(_BLOCK, buffer.dtype)
        for start in starts:
            logs = self._logs(start, columns, buffer)
            sums = ones @ np.exp(logs, out=logs).reshape(-1, _BLOCK, len(self.queries))
            edges[start // _BLOCK + 1 :][: len(sums)] = sums
        return np.cumsum(edges, axis=0, out=edges)

    def open_blocks(self, blocks: Ints) -> Floats:
        """Return the cumulative weight (rows, block + 1) inside one block for each row."""
        chosen = self.factors.reshape(-1, _BLOCK, self.factors.shape[1])[blocks]
        logs = (chosen @ self.queries[:, :, None])[:, :, 0]
        if self.left_out is not None:
            here = np.flatnonzero(self.left_out // _BLOCK == blocks)
            logs[here, self.left_out[here] % _BLOCK] = _NO_WEIGHT
        cumulative = np.zeros((len(blocks), _BLOCK + 1))
        np.cumsum(np.exp(logs), axis=1, dtype=np.float64, out=cumulative[:, 1:])
        return cumulative


def tune_kernel(
    features: Floats, scores: Floats, alpha: float, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Return the weights (d,) of the features and the bandwidth with the least leave-one-out pinball loss."""
    order = np.argsort(scores, kind="stable")
    features, scores = features[order], scores[order]
    trial = rng.permutation(len(scores))[:_TRIAL_ROWS]
    candidates = []
    for weights in (np.ones(features.shape[1]), _relevance(features, scores)):
        if not weights.any():
            continue
        weighted = features * weights
        widest = default_bandwidth(weighted[trial], rng)
        for bandwidth in (widest * narrowing for narrowing in _NARROWINGS):
            local, _ = Kernel(weighted, scores, bandwidth).quantiles(weighted[trial], alpha, left_out=trial)
            excess = scores[trial] - local
            candidates.append((np.maximum((1 - alpha) * excess, -alpha * excess).mean(), weights, bandwidth))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _relevance(features: Floats, scores: Floats) -> Floats:
    """Return each feature's correlation ratio with the scores' ranks, less what chance would give."""
    ranks = np.searchsorted(scores, scores).astype(np.float64)
    if not ranks.any():
        return np.zeros(features.shape[1])
    ranks = (ranks - ranks.mean()) / ranks.std()
    explained = []
    for column in features.T:
        edges = np.quantile(column, np.arange(1, _BINS) / _BINS)
        bins = np.searchsorted(edges, column) + np.searchsorted(edges, column, side="right")
        counts = np.bincount(bins)
        between = (np.bincount(bins, ranks) ** 2 / np.maximum(counts, 1)).sum()
        freedom = np.count_nonzero(counts) - 1
        explained.append(between - freedom - 3 * np.sqrt(2 * freedom) if freedom else 0.0)
    return np.sqrt(np.maximum(explained, 0) / len(scores))
