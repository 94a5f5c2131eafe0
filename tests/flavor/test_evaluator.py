import subprocess
import sys

import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.models import MetricThreshold
from mlflow.models.evaluation.validation import ModelValidationFailedException

import mlflow_conformal as mc
from tests.support.fitted import FEATURES, boosted, table

HELD, FRESH = table(300, seed=1), table(300, seed=2)


@pytest.fixture(scope="module")
def conformal():
    return mc.calibrate(boosted("minutes"), HELD[FEATURES], HELD.minutes)


def evaluate(model, data=FRESH, **options):
    return mlflow.models.evaluate(model, data, targets="minutes", model_type="regressor", **options)


def test_it_logs_our_metrics_once_and_its_result_can_be_validated(conformal, store):
    uri = mc.log_model(conformal).model_uri
    with mlflow.start_run() as run:
        result = evaluate(uri, evaluators="conformal", evaluator_config={"alpha": 0.2, "segment": ["colour"]})
    assert (
        result.metrics == mc.evaluate(conformal, FRESH, FRESH.minutes, alpha=0.2, segment=["colour"]).metrics
    )
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "coverage/empirical")
    assert [point.value for point in history] == [result.metrics["coverage/empirical"]]
    assert result.artifacts["conformal_reliability"].content.format == "PNG"

    def validate(least):
        mlflow.validate_evaluation_results(
            {"coverage/low": MetricThreshold(least, greater_is_better=True)}, result
        )

    validate(0.7)
    with pytest.raises(ModelValidationFailedException):
        validate(0.9)


def test_it_runs_beside_the_default_evaluator(conformal, store):
    data = FRESH[[*FEATURES, "minutes"]].astype({"count": float, "colour": object})
    metrics = evaluate(mc.log_model(conformal).model_uri, data, predictions="prediction").metrics
    assert metrics["root_mean_squared_error"] == pytest.approx(metrics["scores/rmse"])


def test_it_logs_for_a_model_that_was_only_saved(conformal, store, tmp_path):
    mc.save_model(conformal, tmp_path / "saved")
    with mlflow.start_run() as run:
        result = evaluate(str(tmp_path / "saved"), evaluators="conformal")
    assert mlflow.get_run(run.info.run_id).data.metrics == result.metrics


def test_it_changes_nothing_for_other_models(store):
    def other(rows):
        return rows["x"]

    data = FRESH[["x", "minutes"]]
    assert evaluate(other, data).metrics == evaluate(other, data, evaluators="default").metrics
    with pytest.raises(MlflowException, match="could not be evaluated"):
        evaluate(other, evaluators="conformal")


def test_it_and_calibrate_load_without_mlflow():
    script = (
        "import sys, mlflow_conformal.evaluator; assert 'numpy' not in sys.modules;"
        "from mlflow_conformal import calibrate; assert 'mlflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
