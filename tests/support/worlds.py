"""A simulated business, real models fitted on it, and the ways in which it can go wrong."""

from functools import cache, partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mlflow_conformal import calibrate

TASKS = ("binary", "multiclass", "regression")
REGIONS = ["EU", "US", "ASIA", "OTHER"]


def inputs(rng, rows, *, months=(1, 2, 3)):
    return pd.DataFrame(
        {
            "usage": rng.normal(size=rows),
            "income": rng.lognormal(10, 0.5, rows),
            "temperature": rng.normal(15, 5, rows),
            "age": rng.integers(18, 80, rows).astype(float),
            "region": pd.Categorical(rng.choice(REGIONS, rows, p=[0.4, 0.3, 0.2, 0.1])),
            "flagged": (rng.random(rows) < 0.01).astype(float),
            "month": rng.choice(months, rows).astype(float),
        }
    )


def _drivers(X):
    standard = [X.usage, 2 * (np.log(X.income) - 10), (X.temperature - 15) / 5, (X.age - 49) / 18]
    return np.column_stack([*standard, 2 * (X.region == "EU") - 0.8])


def labels(task, rng, X, weights, *, offset=0.0, gain=1.0, noise=1.0, hidden=0.0, shuffled=0.0):
    """Draw labels. ``weights`` is (drivers, outputs); ``hidden`` is the weight of a driver outside X."""
    signal = gain * _drivers(X) @ weights + hidden * rng.normal(size=(len(X), weights.shape[1]))
    signal[:, 0] += offset
    if task == "regression":
        y = 100 + 10 * (signal[:, 0] + noise * rng.normal(size=len(X)))
    elif task == "binary":
        y = (signal[:, 0] - 1 + noise * rng.logistic(size=len(X)) > 0).astype(int)
    else:
        y = (signal + noise * rng.gumbel(size=signal.shape)).argmax(axis=1)
    return pd.Series(np.where(rng.random(len(X)) < shuffled, rng.permutation(y), y))


def _weights(task, rng):
    """Return weights of a fixed strength; for several classes, equally far from one another."""
    outputs = 4 if task == "multiclass" else 1
    return np.linalg.qr(rng.normal(size=(5, 5)))[0][:, :outputs] * (1.6 if outputs > 1 else 2.2)


@cache
def fitted(task, seed):
    """Return a world's weights and its calibrated model: linear for even seeds, boosted trees for odd."""
    rng = np.random.default_rng([TASKS.index(task), seed])
    weights, X = _weights(task, rng), inputs(rng, 4500)
    y = labels(task, rng, X, weights)
    if seed % 2:
        boosted = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
        model = boosted(max_iter=20, learning_rate=0.3, max_depth=3, random_state=0)
    else:
        numbers = make_pipeline(SimpleImputer(), StandardScaler())
        encode = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), ["region"]), remainder=numbers
        )
        model = make_pipeline(encode, Ridge() if task == "regression" else LogisticRegression())
    return weights, calibrate(model.fit(X[:3000], y[:3000]), X[3000:], y[3000:], alpha=0.1)


def _relabelled(task, rng, X, weights, **change):
    return X, labels(task, rng, X, weights, **change)


def _warmer(task, rng, X, weights, **change):
    return _relabelled(task, rng, X.assign(temperature=X.temperature + 4), weights, **change)


def _resampled(task, rng, X, weights):
    """The first class, or the lowest fifth of targets, is kept whole while other rows are thinned."""
    X = inputs(rng, 4 * len(X), months=[X.month[0]])
    y = labels(task, rng, X, weights)
    low, thinned = (y < y.quantile(0.2), 1 / 6) if task == "regression" else (y == 0, 1 / 3)
    kept = np.flatnonzero(low | (rng.random(len(X)) < thinned))[: len(X) // 4]
    return X.iloc[kept], y.iloc[kept]


def _turned(task, rng, X, weights, *, degrees):
    """Each output's weights turn by an angle, keeping their strength."""
    other = rng.normal(size=weights.shape)
    other -= weights * (other * weights).sum(axis=0) / (weights**2).sum(axis=0)
    other *= np.linalg.norm(weights, axis=0) / np.linalg.norm(other, axis=0)
    angle = np.radians(degrees)
    return _relabelled(task, rng, X, np.cos(angle) * weights + np.sin(angle) * other)


def _reversed(task, rng, X, weights):
    strongest = np.arange(5) == (weights**2).sum(axis=1).argmax()
    return _relabelled(task, rng, X, np.where(strongest[:, None], -weights, weights))


def _broken(**change):
    return lambda task, rng, X, weights: (X.assign(**change), labels(task, rng, X, weights))


# For each right answer, the ways to bring it about.
SCENARIOS = {
    "recalibrate": {
        "level rises": partial(_relabelled, offset=1.5),
        "level falls": partial(_relabelled, offset=-2.0),
        "level jumps": partial(_relabelled, offset=5.0),
        "effects grow": partial(_relabelled, gain=1.8),
        "noise halves": partial(_relabelled, noise=0.5),
        "warmer, and level rises": partial(_warmer, offset=1.5),
        "low labels are sampled more": _resampled,
    },
    "retrain": {
        "effects turn 50 degrees": partial(_turned, degrees=50),
        "effects turn 90 degrees": partial(_turned, degrees=90),
        "strongest effect reverses": _reversed,
        "a hidden driver appears": partial(_relabelled, hidden=3.0),
        "a third of labels are shuffled": partial(_relabelled, shuffled=1 / 3),
        "warmer, and effects fade": partial(_warmer, gain=0.3),
    },
    "fix_pipeline": {
        "all missing": _broken(usage=np.nan),
        "half missing": _broken(income=lambda X: X.income.where(X.index % 2 == 0)),
        "filled with zero": _broken(age=0.0),
        "filled with the mean": _broken(temperature=15.0),
        "cents for dollars": _broken(income=lambda X: X.income * 100),
        "months for years": _broken(age=lambda X: X.age * 12),
        "Fahrenheit for Celsius": _broken(temperature=lambda X: X.temperature * 1.8 + 32),
        "categories renamed": _broken(region=lambda X: X.region.cat.rename_categories("region {}".format)),
    },
    "undecided": {"nothing changes": _relabelled},
}
