"""The incumbent at the threshold that would give it its target on the gate's rows.

One that misses too often is narrow for that reason alone, and one that covers too much is wide. So all its
thresholds move by one amount before widths are compared.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.thresholds import Cutoffs
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.conformal.scores import Band, class_forecast, least_class_thresholds
from mlflow_conformal.stats.outcomes import Outcomes

_KEPT = 2**15


@dataclass(frozen=True, eq=False)
class Shortfalls:
    """How far the threshold must rise to cover each labelled row, ascending. They add, and stay small."""

    values: Floats = field(default_factory=lambda: np.empty(0))
    weights: Floats = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, values: Floats, weights: Floats | None) -> "Shortfalls":
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        below = np.arange(1.0, len(order) + 1) if weights is None else weights[order].cumsum()
        kept = np.arange(len(order))
        if len(order) > _KEPT:
            kept = np.unique(below.searchsorted(np.linspace(0, below[-1], _KEPT)))
        return cls(values[order[kept]], np.diff(below[kept], prepend=0.0))

    def __add__(self, other: "Shortfalls") -> "Shortfalls":
        return self.of(np.append(self.values, other.values), np.append(self.weights, other.weights))

    def shift_for(self, coverage: float) -> float:
        """Return the rise that covers this share of the rows, or all that any threshold could."""
        below, rows = self.weights.cumsum(), len(self.values)
        # One row more, as in a conformal quantile, since a threshold lies between two scores.
        shift = self.values[min(below.searchsorted(coverage * below[-1] * (rows + 1) / rows), rows - 1)]
        finite = self.values[np.isfinite(self.values)]
        return float(np.clip(shift, finite[0], finite[-1])) if len(finite) else 0.0


def shortfalls(said: Predictions, outcomes: Outcomes) -> Shortfalls:
    thresholds, unit = _thresholds(said)
    if isinstance(said.estimate, Band):
        needed = said.estimate.scores(outcomes.truth) - thresholds[:, 0]
    else:
        assert said.estimate is not None
        labels = np.nan_to_num(outcomes.truth).clip(0).astype(np.int64)
        needed = least_class_thresholds(said.estimate, str(said.score), labels, said.penalty)
        needed -= np.broadcast_to(thresholds, said.estimate.shape)[np.arange(len(labels)), labels]
        needed[outcomes.truth < 0] = np.inf
    return Shortfalls.of(np.where(outcomes.labelled, needed / unit, np.nan), outcomes.weights)


def shifted(said: Predictions, shift: float) -> Predictions:
    """Return the predictions with every threshold raised by ``shift``."""
    assert said.estimate is not None and said.cutoffs is not None
    (thresholds, unit), alpha = _thresholds(said), said.cutoffs.alpha
    # Rounding must not lose the rows that tie at the new threshold.
    moved = thresholds + np.reshape(unit, (-1, 1)) * (shift + 1e-12 * abs(shift)) + 1e-12 * np.abs(thresholds)
    if isinstance(said.estimate, Band):
        forecast = said.estimate.forecast(moved[:, 0], alpha)
    else:
        forecast = class_forecast(said.estimate, str(said.score), moved.clip(0), alpha, said.penalty)
    return replace(said, logged=forecast, cutoffs=None)


def _thresholds(said: Predictions) -> tuple[Floats, Floats | float]:
    """Return the thresholds, with the largest score for an infinite one, and the unit that they move in."""
    cutoffs = said.cutoffs
    assert cutoffs is not None
    thresholds = np.nan_to_num(cutoffs.resolve()[0], posinf=cutoffs.method.scores[-1])
    return thresholds, cutoffs.scale if isinstance(cutoffs, Cutoffs) else 1.0
