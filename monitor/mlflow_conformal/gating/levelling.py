"""The incumbent at the threshold that would give it its target on the gate's rows.

One that misses too often is narrow for that reason alone, and one that covers too much is wide. So all its
thresholds move by one amount before widths are compared.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.thresholds import Cutoffs
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.outcomes import Outcomes
from mlflow_conformal.stats.promise import COVERAGE, Promise

_KEPT = 2**15


@dataclass(frozen=True, eq=False)
class Shortfalls:
    """How far the threshold must rise to cover each row, or act on it, ascending. They add, and stay small.

    ``sums`` has the weight of the rows up to each value, and of those among them that are right.
    """

    values: Floats = field(default_factory=lambda: np.empty(0))
    sums: Floats = field(default_factory=lambda: np.empty((0, 2)))

    @classmethod
    def of(cls, values: Floats, weights: Floats | None, right: Floats | float = 1.0) -> "Shortfalls":
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        weights = np.ones(len(values)) if weights is None else weights
        sums, kept = np.column_stack([weights, weights * right])[order].cumsum(axis=0), np.arange(len(order))
        if len(order) > _KEPT:
            kept = np.unique(sums[:, 0].searchsorted(np.linspace(0, sums[-1, 0], _KEPT)))
        return cls(values[order[kept]], sums[kept])

    def __add__(self, other: "Shortfalls") -> "Shortfalls":
        weights, right = np.vstack([np.diff(each.sums, axis=0, prepend=0.0) for each in (self, other)]).T
        return self.of(np.append(self.values, other.values), weights, right / weights)

    def shift_for(self, rate: float, promise: Promise = COVERAGE) -> float:
        """Return the rise that gives this rate, or comes as near to it as any threshold could."""
        (below, right), rows = self.sums.T, len(self.values)
        if not promise.is_quantile:
            ends_a_tie = np.diff(self.values, append=np.inf) > 0
            return float(self.values[ends_a_tie & (right >= rate * below)].max(initial=-2.0))
        # One row more, as in a conformal quantile, since a threshold lies between two scores.
        shift = self.values[min(below.searchsorted(rate * below[-1] * (rows + 1) / rows), rows - 1)]
        finite = self.values[np.isfinite(self.values)]
        return float(np.clip(shift, finite[0], finite[-1])) if len(finite) else 0.0


def shortfalls(said: Predictions, outcomes: Outcomes) -> Shortfalls:
    (thresholds, unit), estimate, truth = _thresholds(said), said.estimate, outcomes.truth
    assert estimate is not None
    labels = said.scorer.scored_classes(estimate, truth)
    own = thresholds[:, 0] if thresholds.shape[1] == 1 else thresholds[0, labels]
    needed = (said.scorer.least_thresholds(estimate, truth) - own) / unit
    counted = outcomes.counted if said.scorer.promise.is_quantile else outcomes.labelled
    return Shortfalls.of(np.where(counted, needed, np.nan), outcomes.weights, 1.0 * (labels == truth))


def shifted(said: Predictions, shift: float) -> Predictions:
    """Return the predictions with every threshold raised by ``shift``."""
    assert said.estimate is not None and said.cutoffs is not None
    (thresholds, unit), alpha = _thresholds(said), said.cutoffs.alpha
    # Rounding must not lose the rows that tie at the new threshold.
    moved = thresholds + np.reshape(unit, (-1, 1)) * (shift + 1e-12 * abs(shift)) + 1e-12 * np.abs(thresholds)
    if not (said.scorer.is_signed or said.scorer.promise.decides):
        moved = moved.clip(0)
    return replace(said, logged=said.scorer.forecast(said.estimate, moved, alpha), cutoffs=None)


def _thresholds(said: Predictions) -> tuple[Floats, Floats | float]:
    """Return the thresholds, with the largest score for an infinite one, and the unit that they move in."""
    cutoffs = said.cutoffs
    assert cutoffs is not None
    thresholds = np.nan_to_num(cutoffs.resolve()[0], posinf=cutoffs.method.scores[-1])
    return thresholds, cutoffs.scale if isinstance(cutoffs, Cutoffs) else 1.0
