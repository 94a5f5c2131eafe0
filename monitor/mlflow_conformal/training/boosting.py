"""Split labelled rows and fit the XGBoost models of ``train``."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.flavor.trees import FeatureCoding, TreeClassifier, TreeRegressor
from mlflow_conformal.stats.arrays import Floats, Ints

TREES = 200
PARAMETERS = {"max_depth": 5, "learning_rate": 0.05, "subsample": 0.8, "colsample_bytree": 0.8}
_FIT_SHARE, _CALIBRATION_SHARE = 0.7, 0.15


def split_rows(strata: Ints, seed: int) -> tuple[Ints, Ints, Ints]:
    """Return the positions of the fit, calibration and test rows: 70/15/15 of each stratum, at random.

    A stratum's first row is always among the fit rows.

    >>> [len(part) for part in split_rows(np.zeros(200, np.int64), seed=0)]
    [140, 30, 30]
    """
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    rank = pd.Series(shuffled).groupby(strata[shuffled]).cumcount().to_numpy()
    order = shuffled[np.argsort(rank / np.bincount(strata)[strata[shuffled]], kind="stable")]
    cuts = [round(len(order) * share) for share in (_FIT_SHARE, _FIT_SHARE + _CALIBRATION_SHARE)]
    fit, calibration, test = (np.sort(part) for part in np.split(order, cuts))
    return fit, calibration, test


def split_by_time(times: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the same parts, from the earliest rows to the latest. Rows of one time stay together.

    >>> [part.tolist() for part in split_by_time(np.array([9, 8, 7, 7, 1, 2, 3, 4, 5, 6]))]
    [[4, 5, 6, 7, 8, 9], [2, 3], [0, 1]]
    """
    edges = np.sort(times)[
        [int(len(times) * share) for share in (_FIT_SHARE, _FIT_SHARE + _CALIBRATION_SHARE)]
    ]
    parts = np.searchsorted(edges, times, side="right")
    fit, calibration, test = (np.flatnonzero(parts == each) for each in range(3))
    return fit, calibration, test


def fit_classifier(
    X: pd.DataFrame,
    codes: Ints,
    classes: Sequence[Any],
    *,
    balanced: bool,
    seed: int,
    weights: Floats | None = None,
) -> TreeClassifier:
    """Fit on ``codes``, which are positions in ``classes``. ``balanced`` gives all classes equal weight."""
    objective: dict[str, Any] = {"objective": "binary:logistic"}
    if len(classes) > 2:
        objective = {"objective": "multi:softprob", "num_class": len(classes)}
    if balanced:
        shares = len(codes) / (len(classes) * np.bincount(codes, weights)[codes])
        weights = shares if weights is None else shares * weights
    return TreeClassifier(*_boost(X, codes, objective, seed, weights), list(classes))


def fit_regressor(
    X: pd.DataFrame, y: Floats, *, seed: int, quantile: float | None = None, weights: Floats | None = None
) -> TreeRegressor:
    """Fit the mean of ``y``, or one of its quantiles."""
    objective: dict[str, Any] = {"objective": "reg:squarederror"}
    if quantile is not None:
        objective = {"objective": "reg:quantileerror", "quantile_alpha": quantile}
    offset, scale = float(np.median(y)), float(np.std(y)) or 1.0
    return TreeRegressor(*_boost(X, (y - offset) / scale, objective, seed, weights), offset, scale)


def _boost(
    X: pd.DataFrame, y: Ints | Floats, objective: Mapping[str, Any], seed: int, weights: Floats | None = None
) -> tuple[Any, FeatureCoding]:
    import xgboost

    # XGBoost samples columns and breaks ties by position, so it gets them in the order of their names.
    encoding, by_name = FeatureCoding.of(X), FeatureCoding.of(X[sorted(X.columns)])
    rows = xgboost.QuantileDMatrix(
        by_name.matrix(X), y, weight=weights, feature_types=by_name.feature_types, enable_categorical=True
    )
    model = json.loads(xgboost.train({**PARAMETERS, **objective, "seed": seed}, rows, TREES).save_raw("json"))
    places = X.columns.get_indexer(pd.Index(by_name.features))
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        tree["split_indices"] = places[tree["split_indices"]].tolist()
    model["learner"]["feature_types"] = encoding.feature_types
    return xgboost.Booster(model_file=bytearray(json.dumps(model).encode())), encoding
