"""Thresholds: the conformal quantile in exact arithmetic, and those for precision and accuracy.

The latter use Learn then Test (Angelopoulos et al., 2021). A threshold that acts on k calibration rows, e of
them wrongly, is shown to keep ``1 - alpha`` if ``P(Binomial(k, alpha) <= e)`` is within the risk that it
holds. Thresholds are tested from the strictest on. A few starts share the risk; one that passes hands its
risk to the next, and one that fails loses it (the fallback procedure of Wiens, 2003).
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from numbers import Real

import numpy as np
from scipy.special import bdtr, bdtrin

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints

# A score that is worked out again from served bounds must still tie with its equals.
_SAME_SCORE = 1e-9
RISK = 0.1
# Where the starts lie, on a log scale of rows. Early ones serve few rows, and late ones a narrow margin.
_STARTS = np.array([0.0, 0.2, 0.5])
_THRESHOLDS = 100
_ALPHAS = np.r_[1:10, 10:1000:5] / 1000


def check_alpha(alpha: object) -> float:
    """Return alpha as the float that its decimal text names, so that a float32 0.1 is 0.1."""
    if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 < float(alpha) < 1:
        raise InputError(f"alpha must be a number between 0 and 1, got {alpha!r}. Use 0.1 for 90% coverage.")
    return float(str(alpha)) if isinstance(alpha, np.floating) else float(alpha)


@lru_cache(maxsize=4096, typed=True)
def conformal_rank(n: int, alpha: float) -> int:
    """Return ``ceil((n + 1)(1 - alpha))``, which exceeds n when the rows are too few.

    >>> conformal_rank(149, 0.18)
    123
    """
    return math.ceil((n + 1) * (1 - Fraction(str(alpha))))


@lru_cache(typed=True)
def rows_needed(alpha: float) -> int:
    """Return the fewest scores that have a conformal quantile: ``ceil(1 / alpha) - 1``."""
    return math.ceil(1 / Fraction(str(alpha))) - 1


def require_rows(n: int, alpha: float) -> None:
    if n < (needed := rows_needed(alpha)):
        raise InputError(
            f"alpha={alpha} needs at least {needed} calibration rows, got {n}. "
            "Hold out more rows or raise alpha."
        )


def conformal_quantile(scores: Floats, *, alpha: float) -> float:
    """Return the score that a new case stays within, with probability 1 - alpha or more.

    It is the ``ceil((n + 1)(1 - alpha))``-th smallest of n (Vovk, Gammerman and Shafer, 2005). That holds on
    average over calibration sets, while new cases are exchangeable with them.

    Args:
        scores: The nonconformity scores of the calibration rows.
        alpha: The share of new cases that may exceed it.

    >>> conformal_quantile(np.arange(1.0, 20.0), alpha=0.2)
    16.0
    """
    scores = np.asarray(scores, dtype=np.float64)
    if scores.ndim != 1:
        raise InputError(f"scores must have one dimension, got the shape {scores.shape}.")
    if (blank := np.isnan(scores)).any():
        raise InputError(f"scores must be numbers, got NaN at position {blank.argmax()}. Drop that row.")
    return sorted_quantile(np.sort(scores), check_alpha(alpha))


def sorted_quantile(scores: Floats, alpha: float, weights: Floats | None = None) -> float:
    """Return the conformal quantile of ascending scores."""
    require_rows(len(scores), alpha)
    if not are_enough(len(scores), alpha, weights):
        assert weights is not None
        raise InputError(
            f"alpha={alpha} needs calibration weights that sum to {1 / alpha - 1:.4g} times the largest, got "
            f"{weights.sum() / weights.max():.4g}. Hold out more rows, cap the weights or raise alpha."
        )
    return float(scores[_rank(len(scores), alpha, weights) - 1])


def are_enough(n: int, alpha: float, weights: Floats | None = None) -> bool:
    return _rank(n, alpha, weights) <= n


def _rank(n: int, alpha: float, weights: Floats | None) -> int:
    """The new row's weight is unknown, so it counts as the largest (Tibshirani et al., 2019)."""
    if weights is None or not n:
        return conformal_rank(n, alpha)
    reached = np.cumsum(weights / weights.max())
    return int(np.searchsorted(reached, float((Fraction(reached[-1]) + 1) * (1 - Fraction(str(alpha)))))) + 1


def in_order(scores: Floats, weights: Floats | None) -> tuple[Floats, Floats | None]:
    """Return the scores ascending, and their weights."""
    return np.sort(scores), None if weights is None else weights[np.lexsort((weights, scores))]


def tied_beyond_rank(scores: Floats, alpha: float) -> int:
    """Count the ascending scores that are covered only because they tie with the quantile."""
    covered = int(np.searchsorted(scores, sorted_quantile(scores, alpha), side="right"))
    return covered - conformal_rank(len(scores), alpha)


def count_below(scores: Floats, own: Floats) -> Ints:
    """Count the ascending scores that are below each of ``own``."""
    return np.searchsorted(scores + _SAME_SCORE * np.abs(scores), own)


def score_levels(scores: Floats, own: Floats, weights: Floats | None = None) -> Floats:
    """Return, for each of ``own``, the nominal coverage above which it is covered."""
    if weights is not None:
        below = np.append(0.0, np.cumsum(weights / weights.max()))
        return np.asarray(below[count_below(scores, own)] / (below[-1] + 1))
    return count_below(scores, own) / (len(scores) + 1)


@dataclass(frozen=True, eq=False)
class GroupScores:
    """Ascending scores for each Mondrian group: group g has ``scores[starts[g]:starts[g + 1]]``."""

    scores: Floats
    starts: Ints
    weights: Floats | None = None

    @classmethod
    def of(cls, scores: Floats, codes: Ints, groups: int, weights: Floats | None = None) -> "GroupScores":
        """Sort scores into groups. Those with the code -1 belong to none."""
        order = np.lexsort((scores, codes) if weights is None else (weights, scores, codes))
        starts = np.searchsorted(codes[order], np.arange(groups + 1))
        order = order[starts[0] :]
        return cls(scores[order], starts - starts[0], None if weights is None else weights[order])

    def group(self, code: int) -> Floats:
        return self.scores[self.starts[code] : self.starts[code + 1]]

    def weights_of(self, code: int) -> Floats | None:
        return None if self.weights is None else self.weights[self.starts[code] : self.starts[code + 1]]

    def _ranks(self, alpha: float) -> Ints:
        sizes = np.diff(self.starts)
        if self.weights is not None:
            weighted = [_rank(n, alpha, self.weights_of(at)) for at, n in enumerate(sizes.tolist())]
            return np.array(weighted, np.int64)
        sizes, which = np.unique(sizes, return_inverse=True)
        ranks: Ints = np.array([conformal_rank(size, alpha) for size in sizes.tolist()], np.int64)[which]
        return ranks

    def too_small(self, alpha: float) -> Bools:
        """Mark the groups that fall back to the pooled scores. A last entry, always set, serves code -1."""
        needed = rows_needed(alpha) if self.weights is None else self._ranks(alpha)
        return np.append(np.diff(self.starts) < needed, True)

    def of_small_groups(self, alpha: float) -> tuple[Floats, Floats | None]:
        """Return the scores of all the groups that are too small, ascending, and their weights."""
        rows = np.repeat(self.too_small(alpha)[:-1], np.diff(self.starts))
        return in_order(self.scores[rows], None if self.weights is None else self.weights[rows])

    def quantiles(self, pooled: Floats, alpha: float, weights: Floats | None = None) -> Floats:
        """Return each group's threshold, and last the pooled one."""
        ranks, own = self._ranks(alpha), np.flatnonzero(~self.too_small(alpha))
        quantiles = np.full(len(self.starts), sorted_quantile(pooled, alpha, weights))
        quantiles[own] = self.scores[self.starts[own] + ranks[own] - 1]
        return quantiles

    def levels(
        self, pooled: Floats, alpha: float, own: Floats, codes: Ints, weights: Floats | None = None
    ) -> Floats:
        small, levels = self.too_small(alpha), np.empty(len(own))
        order = np.argsort(codes, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(own) else ():
            code = codes[rows[0]]
            scores, weighed = (pooled, weights) if small[code] else (self.group(code), self.weights_of(code))
            levels[rows] = score_levels(scores, own[rows], weighed)
        return levels


def threshold_ladder(scores: Floats, right: Bools, alpha: float) -> Floats:
    """Return (2, levels): ascending alphas with ``alpha`` among them, and the threshold of each, or NaN.

    ``scores`` lie between 0 and 1, and a row is acted on if its score is within the threshold. Among such
    rows, ``1 - alpha`` or more are ``right``, but for a chance of ``RISK`` over calibration sets.
    """
    order, alphas = np.argsort(scores), np.union1d(_ALPHAS, [alpha])
    scores, errors = scores[order], np.cumsum(~right[order]).astype(np.int64)
    return np.array([alphas, [_threshold(scores, errors, each) for each in alphas.tolist()]])


def _threshold(scores: Floats, errors: Ints, alpha: float) -> float:
    rows, share = len(scores), RISK / len(_STARTS)
    # Each test is at the fewest rows that can afford some number of errors. Tests in between only fail more.
    afforded = np.unique(np.geomspace(1, rows * alpha + 1, _THRESHOLDS).astype(np.int64)) - 1
    fewest = np.ceil(bdtrin(afforded, share, alpha)).clip(1, rows)
    places = np.unique(np.append(fewest, rows)).astype(np.int64)
    starts = places.searchsorted(places[0] * (rows / places[0]) ** _STARTS)
    risks = np.bincount(starts, minlength=len(places)) * share
    # No threshold can part rows that tie.
    counts = scores.searchsorted(scores[places - 1], side="right")
    chances, held, most = bdtr(errors[counts - 1], counts, alpha), 0.0, 0
    for count, chance, risk in zip(counts.tolist(), chances.tolist(), risks.tolist(), strict=True):
        held = held + risk if chance <= held + risk else 0.0
        most = count if held else most
    if not most:
        return math.nan
    if most == rows:
        return 1.0
    # Half-way, so that a log's rounding cannot move rows that tie across it.
    return float(min((scores[most - 1] + scores[most]) / 2, np.nextafter(scores[most], 0)))
