"""Coverage and width of each method on three public data sets, as in docs/measurements.md.

CONFORMAL_TEST_DATA=FOLDER python tests/benchmarks/methods.py
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

from mlflow_conformal import calibrate
from mlflow_conformal.model.conformal import evaluate

SPLITS = 5
TREES = {"n_estimators": 200, "max_depth": 5, "learning_rate": 0.05, "enable_categorical": True}
CLASS_SETUPS = [{"method": method} for method in ("split", "mondrian", "kernel", "localized")] + [
    {"score": "aps"}
]
REGRESSION_SETUPS = [
    {},
    {"method": "mondrian", "by": "hr"},
    {"method": "kernel"},
    {"method": "localized"},
    {"score": "normalized"},
    {"score": "cqr"},
]
RECALIBRATIONS = [{"recalibration": each} for each in (None, "platt", "isotonic", "venn_abers", "auto")]


def read(name, target, drop=()):
    table = pd.read_csv(Path(os.environ["CONFORMAL_TEST_DATA"], name)).drop(columns=list(drop))
    table = table.astype({column: "category" for column, dtype in table.dtypes.items() if dtype.kind == "O"})
    return table.drop(columns=target), table[target]


def fitted(X, y, regression, weighted):
    """Return the base model, and the quantile models that ``cqr`` needs."""
    if not regression:
        weight = {"scale_pos_weight": (~y).sum() / y.sum()} if weighted else {}
        return xgboost.XGBClassifier(**TREES, **weight).fit(X, y), None
    pair = [
        xgboost.XGBRegressor(**TREES, objective="reg:quantileerror", quantile_alpha=q).fit(X, y)
        for q in (0.05, 0.95)
    ]
    return xgboost.XGBRegressor(**TREES).fit(X, y), pair


def measure(X, y, setups, *, segment=None, weighted=False):
    """Return mean figures over random splits: 50% to fit, 25% to calibrate and 25% to test."""
    rows = []
    for seed in range(SPLITS):
        fit, held, test = np.split(
            np.random.default_rng(seed).permutation(len(X)), [len(X) // 2, len(X) * 3 // 4]
        )
        base, pair = fitted(X.iloc[fit], y.iloc[fit], segment is not None, weighted)
        for setup in setups:
            quantiles = pair if setup.get("score") == "cqr" else None
            model = calibrate(base, X.iloc[held], y.iloc[held], quantile_models=quantiles, **setup)
            report = evaluate(model, X.iloc[test], y.iloc[test], segment=segment)
            name = ", ".join(f"{key}={value}" for key, value in setup.items()) or "method=split"
            rows.append({"setup": name, **report.metrics})
    return pd.DataFrame(rows).fillna(0).groupby("setup", sort=False).mean()


def show(title, means, columns, groups=None):
    table = means[columns].copy()
    if groups:
        table.insert(1, "worst group", means.filter(like=groups).min(axis=1))
    print(f"\n{title}\n{table.round(3).to_string()}")


def main():
    if "CONFORMAL_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    sets = ["coverage/empirical", "sets/mean_size", "sets/empty_share"]
    shoppers = read("online_shoppers_intention.csv", "Revenue")
    show("Shoppers", measure(*shoppers, CLASS_SETUPS), [*sets, "width/mean"], "coverage_by_class")
    rooms = read("Occupancy_Estimation.csv", "Room_Occupancy_Count", ["Date", "Time"])
    show("Occupancy", measure(*rooms, CLASS_SETUPS), sets, "coverage_by_class")
    bikes = read("hour.csv", "cnt", ["casual", "registered", "instant", "yr", "dteday"])
    intervals = ["coverage/empirical", "width/mean", "scores/interval_score"]
    show("Bikes", measure(*bikes, REGRESSION_SETUPS, segment="hr"), intervals, "segment hr")
    scores = ["coverage/empirical", "calibration/brier", "calibration/ece", "scores/accuracy"]
    show("Shoppers, with class weights", measure(*shoppers, RECALIBRATIONS, weighted=True), scores)


if __name__ == "__main__":
    main()
