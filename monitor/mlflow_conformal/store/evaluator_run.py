"""The work of the ``conformal`` evaluator, once the model is known to be ours."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import mlflow
from mlflow.models import EvaluationResult
from mlflow.models.evaluation.artifacts import ImageEvaluationArtifact

from mlflow_conformal import flavor
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.evaluate import evaluate
from mlflow_conformal.plots import pictures
from mlflow_conformal.stats.metrics.evaluation import run_metrics
from mlflow_conformal.store.documents import upload

_FOLDER = "conformal"


def log_evaluation(
    model: Any, dataset: Any, *, run_id: str, config: Mapping[str, Any], model_id: str | None
) -> Any:
    """Measure a pyfunc model of ours on MLflow's dataset, and return an ``EvaluationResult``."""
    conformal, X, y = _conformal(model, model_id), dataset.features_data, dataset.labels_data
    alpha = config.get("alpha")
    # MLflow's own evaluators take their weights from this key.
    weights = config.get("sample_weights")
    report = evaluate(conformal, X, y, alpha=alpha, segment=config.get("segment"), sample_weight=weights)
    drawn = pictures(conformal, report, FromModel(conformal, alpha).predict(X), y)
    files = {f"{_FOLDER}/{name}.png": data for name, data in drawn.items()}
    upload(run_id, files)
    # Given a model's id, MLflow logs the result's metrics itself.
    if model_id is None:
        mlflow.log_metrics(run_metrics(report), run_id=run_id)
    artifacts = {path.removesuffix(".png").replace("/", "_"): mlflow.get_artifact_uri(path) for path in files}
    return EvaluationResult(
        run_metrics(report), {name: ImageEvaluationArtifact(uri) for name, uri in artifacts.items()}
    )


def _conformal(model: Any, model_id: str | None) -> ConformalModel:
    # A model that is served in another process has none to give.
    with suppress(NotImplementedError):
        if isinstance(conformal := model.get_raw_model(), ConformalModel):
            return conformal
    if model_id is None:
        raise InputError("The conformal evaluator needs the model in this process. Pass env_manager='local'.")
    return flavor.load_model(f"models:/{model_id}")
