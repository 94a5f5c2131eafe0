"""Fit a classifier, calibrate it and register it. Copy this, and put your own model in.

Usage: python jobs/train.py DATA.csv TARGET NAME
"""

import sys

import mlflow
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

import mlflow_conformal as mc


def main(path: str, target: str, name: str) -> None:
    X = pd.read_csv(path).dropna(subset=target)
    y = X.pop(target)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))
    X_fit, X_rest, y_fit, y_rest = train_test_split(X, y, test_size=0.3, random_state=0)
    X_cal, X_test, y_cal, y_test = train_test_split(X_rest, y_rest, test_size=0.5, random_state=0)

    model = HistGradientBoostingClassifier(random_state=0).fit(X_fit, y_fit)
    # The promise holds only if the model has never seen the calibration rows.
    conformal = mc.calibrate(model, X_cal, y_cal, alpha=0.1)
    metrics = mc.evaluate(conformal, X_test, y_test).metrics

    mlflow.set_experiment(f"conformal/{name}")
    with mlflow.start_run():
        info = mc.log_model(conformal, name="model", registered_model_name=name)
        mlflow.log_metrics(metrics, model_id=info.model_id)
    print(
        f"models:/{name}/{info.registered_model_version} covers {metrics['coverage/empirical']:.1%} of "
        f"test rows."
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
