"""The backfill as a team would write it without this package: python glued.py MODEL CALIBRATION ROWS"""

import sys

import mlflow
import pandas as pd
import xgboost
from evidently import BinaryClassification, DataDefinition, Dataset, Report
from evidently.presets import ClassificationPreset
from mapie.classification import SplitConformalClassifier
from mapie.metrics.classification import classification_coverage_score, classification_mean_width_score
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, log_loss

COLUMNS = DataDefinition(classification=[BinaryClassification(target="y", prediction_probas="probability")])


def log_window(step, y, probability, sets):
    metrics = {
        "coverage": classification_coverage_score(y, sets)[0],
        "width": classification_mean_width_score(sets)[0],
        "brier": brier_score_loss(y, probability),
        "log_loss": log_loss(y, probability),
    }
    mlflow.log_metrics(metrics, step=step)
    figure = Figure()
    figure.subplots().plot(*calibration_curve(y, probability, n_bins=10)[::-1], marker="o")
    mlflow.log_figure(figure, f"reliability/{step}.png")
    scored = Dataset.from_pandas(pd.DataFrame({"y": y, "probability": probability}), COLUMNS)
    page = Report([ClassificationPreset()]).run(scored).get_html_str(as_iframe=False)
    mlflow.log_text(page, f"reports/{step}.html")


def main(model_file, calibration, path):
    model = xgboost.XGBClassifier()
    model.load_model(model_file)
    features, held_out, rows = list(model.feature_names_in_), *map(pd.read_parquet, (calibration, path))
    mapie = SplitConformalClassifier(model, confidence_level=0.9).conformalize(held_out[features], held_out.y)
    probability, sets = model.predict_proba(rows[features])[:, 1], mapie.predict_set(rows[features])[1]
    mlflow.set_experiment("glued")
    with mlflow.start_run():
        for step, day in enumerate(rows.groupby(rows.time.dt.floor("D")).indices.values()):
            log_window(step, rows.y.to_numpy()[day], probability[day], sets[day])


if __name__ == "__main__":
    main(*sys.argv[1:])
