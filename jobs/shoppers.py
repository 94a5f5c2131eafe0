"""Rerun the published online shoppers experiment, and log it to MLflow.

Usage: python jobs/shoppers.py online_shoppers_intention.csv

The data is by Sakar and Kastro (2018), doi:10.24432/C5F88Q, CC BY 4.0.
"""

import sys

import mlflow
import pandas as pd
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

import mlflow_conformal as mc

ALPHA, MIN_PROBABILITY, LIMIT, SEED = 0.3, 0.7, 0.3, 42
RULES = ("relative_bounds", "absolute_width", "relative_width")
PUBLISHED = {"likely_buyers": 305, "relative_bounds": 174, "absolute_width": 129, "relative_width": 103}
Rows = tuple[pd.DataFrame, pd.Series]


def split(path: str) -> tuple[Rows, Rows, Rows]:
    """Return the fit, calibration and test rows: 70/15/15, stratified."""
    table = pd.read_csv(path)
    y = table.pop("Revenue").astype(int)
    X = pd.get_dummies(table, drop_first=True).astype(float)
    X_fit, X_rest, y_fit, y_rest = train_test_split(X, y, test_size=0.3, stratify=y, random_state=SEED)
    X_cal, X_test, y_cal, y_test = train_test_split(
        X_rest, y_rest, test_size=0.5, stratify=y_rest, random_state=SEED
    )
    return (X_fit, y_fit), (X_cal, y_cal), (X_test, y_test)


def fit(X: pd.DataFrame, y: pd.Series) -> XGBClassifier:
    return XGBClassifier(
        n_estimators=200,
        max_depth=5,
        learning_rate=0.05,
        subsample=0.8,
        colsample_bytree=0.8,
        scale_pos_weight=(y == 0).sum() / (y == 1).sum(),
        random_state=SEED,
    ).fit(X, y)


def count_reliable(predictions: pd.DataFrame) -> dict[str, int]:
    counts = {"likely_buyers": int((predictions["probability"] >= MIN_PROBABILITY).sum())}
    for rule in RULES:
        counts[rule] = int(
            mc.reliable(predictions, rule=rule, limit=LIMIT, min_probability=MIN_PROBABILITY).sum()
        )
    return counts


def main(path: str) -> None:
    fit_rows, calibration, test = split(path)
    model = fit(*fit_rows)
    kernel = mc.calibrate(model, *calibration, alpha=ALPHA, method="kernel", standardize=False)
    predictions, report = kernel.predict(test[0]), mc.evaluate(kernel, *test)
    counts = count_reliable(predictions)
    recalibrated = {
        method: mc.calibrate(model, *calibration, alpha=ALPHA, recalibration=method)
        for method in ("platt", "isotonic")
    }
    reports = {"none": report} | {method: mc.evaluate(each, *test) for method, each in recalibrated.items()}
    briers = {method: each.metrics["calibration/brier"] for method, each in reports.items()}
    figures = {
        "class_balance": mc.plots.class_balance(fit_rows[1]),
        "feature_importance": mc.plots.feature_importance(kernel),
        "scores": mc.plots.scores(kernel),
        "sorted_predictions": mc.plots.sorted_predictions(predictions),
        "width_against_probability": mc.plots.width_against_probability(predictions),
        "width_histogram": mc.plots.width_histogram(
            predictions, limit=LIMIT, min_probability=MIN_PROBABILITY
        ),
        **{
            f"reliability_{name}": mc.plots.reliability_before_after(each)
            for name, each in recalibrated.items()
        },
    }

    mlflow.set_experiment("conformal/shoppers")
    with mlflow.start_run(run_name="published experiment"):
        mc.log_model(kernel, name="model")
        mlflow.log_params({"alpha": ALPHA, "min_probability": MIN_PROBABILITY, "limit": LIMIT})
        mlflow.log_metrics(report.metrics)
        mlflow.log_metrics({f"counts/{name}": count for name, count in counts.items()})
        mlflow.log_metrics({f"brier/{method}": brier for method, brier in briers.items()})
        for name, figure in figures.items():
            mlflow.log_figure(figure, f"plots/{name}.png")

    print(pd.DataFrame({"published": PUBLISHED, "here": counts}))
    print(f"Coverage: {report.metrics['coverage/empirical']:.3f}")
    print(
        "Brier score by recalibration:",
        ", ".join(f"{method} {brier:.4f}" for method, brier in briers.items()),
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
