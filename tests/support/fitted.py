"""Small tables and fitted models for the tests of logging, training and serving."""

import numpy as np
import pandas as pd

FEATURES = ["x", "count", "colour", "member"]


def table(rows, seed):
    """Rows with a float, a nullable integer, a category and a boolean, and a target for each task."""
    rng = np.random.default_rng(seed)
    x, count, colour = rng.normal(size=rows), rng.integers(0, 5, rows), rng.integers(0, 3, rows)
    signal = x + 0.3 * count + (colour == 1)
    noisy = signal + rng.normal(size=rows)
    return pd.DataFrame(
        {
            "x": x,
            "count": pd.Series(count, dtype="Int64").mask(rng.random(rows) < 0.05),
            "colour": pd.Categorical.from_codes(colour, ["red", "green", "blue"]),
            "member": rng.random(rows) < 0.5,
            "late": (noisy > 1.5).astype(int),
            "grade": np.array(["low", "mid", "high"])[np.digitize(noisy, [0.3, 1.6])],
            "minutes": signal + rng.normal(size=rows) * (0.2 + np.abs(x)),
        }
    )


def boosted(target, **settings):
    """An XGBoost model of ``late`` or ``minutes``."""
    import xgboost

    rows = table(400, seed=0)
    kind = xgboost.XGBRegressor if target == "minutes" else xgboost.XGBClassifier
    return kind(n_estimators=8, max_depth=3, enable_categorical=True, **settings).fit(
        rows[FEATURES], rows[target]
    )


def encoded(estimator, target):
    """A fitted Pipeline that one-hot encodes and imputes before ``estimator``."""
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rows = table(400, seed=0)
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["colour"]), (SimpleImputer(), ["x", "count"])
    )
    return make_pipeline(columns, estimator).fit(rows[FEATURES], rows[target])
