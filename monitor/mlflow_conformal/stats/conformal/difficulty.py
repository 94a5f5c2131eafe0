"""How large a regressor's error is likely to be: a product of step functions, one for each useful feature."""

from dataclasses import dataclass

import numpy as np

from mlflow_conformal.stats.arrays import Floats, Ints

_STEPS = 16
_ROWS_FOR_EARLY_STOPPING = 200
# Keeps rows that the model fits exactly from getting a scale of zero.
_FLOOR = 0.02


@dataclass(frozen=True, eq=False)
class Difficulty:
    """For d features, the bins' ``edges`` (d, bins - 1) and their factors' logs, ``effects`` (d, bins)."""

    edges: Floats
    effects: Floats
    typical: float

    def scale(self, features: Floats) -> Floats:
        """Return the expected absolute error of each row of ``features`` (n, d)."""
        logs = np.zeros(len(features))
        for column, edges, effects in zip(features.T, self.edges, self.effects, strict=True):
            logs += effects[np.searchsorted(edges, column)]
        return self.typical * np.exp(logs)


def fit_difficulty(features: Floats, errors: Floats, seed: int) -> tuple[Difficulty, Ints]:
    """Boost stumps on absolute ``errors``. Return the model, and the columns that it reads.

    The last column, the prediction itself, is always among them.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor

    n, d = features.shape
    typical = float(errors.mean()) or 1.0
    edges = np.quantile(features, np.arange(1, _STEPS) / _STEPS, axis=0).T
    bins = np.column_stack([np.searchsorted(*pair) for pair in zip(edges, features.T, strict=True)])
    stumps = HistGradientBoostingRegressor(
        loss="gamma",
        max_depth=1,
        learning_rate=0.2,
        max_iter=150 if n >= _ROWS_FOR_EARLY_STOPPING else 15,
        min_samples_leaf=max(10, n // 100),
        early_stopping=n >= _ROWS_FOR_EARLY_STOPPING,
        validation_fraction=0.2,
        random_state=seed,
    ).fit(bins, errors / typical + _FLOOR)
    # Stumps add on the log scale, so moving one feature at a time reads off the whole model.
    logs = np.log([stumps.predict(np.outer(np.arange(_STEPS), np.arange(d) == j)) for j in range(d)])
    effects = logs - logs[0, 0]
    used = np.flatnonzero(effects.any(axis=1) | (np.arange(d) == d - 1))
    return Difficulty(edges[used], effects[used], typical * float(np.exp(logs[0, 0]))), used
