"""What goes into a caller's run: a newly calibrated version, and the evaluator's figures."""

import contextlib
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mlflow
from mlflow.models import EvaluationResult
from mlflow.models.evaluation.artifacts import ImageEvaluationArtifact

from mlflow_conformal import flavor, names
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.loading import StagedSets
from mlflow_conformal.flavor.saving import Staged
from mlflow_conformal.model.conformal import ConformalModel, FromModel, evaluate
from mlflow_conformal.plots import pictures
from mlflow_conformal.stats.metrics.evaluation import run_metrics
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.commit_log import upload
from mlflow_conformal.store.connection import client, store_errors, waiting_for_store
from mlflow_conformal.store.entries import version_identity
from mlflow_conformal.store.hosting import run_url, tag_key
from mlflow_conformal.store.migrations import same_version
from mlflow_conformal.store.registry import tag_of, tagged_versions

# ``mlflow.set_experiment`` sets the second.
_CHOSEN_BY = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID")
_FOLDER = "conformal"


@dataclass(frozen=True)
class Version:
    """A registry version, and the run that made it."""

    uri: str
    number: int
    run_id: str
    url: str


def record_version(
    model: Staged | StagedSets,
    *,
    name: str,
    job: str,
    params: Mapping[str, Any],
    metrics: Mapping[str, float],
    files: Mapping[str, bytes],
    tags: Mapping[str, str],
) -> Version:
    """Log everything, and register last: a job that dies leaves no version without its run's contents."""
    params = {key: str(value) for key, value in params.items() if value is not None}
    with store_errors(), waiting_for_store("take the new version"), _run(name, job, params) as run:
        run_id = run.info.run_id
        mlflow.log_params(params)
        info = model.log(name="model", run_id=run_id, tags=dict(tags))
        mlflow.log_metrics(dict(metrics), model_id=info.model_id)
        upload(run_id, files)
        marks = {tag_key(key): value for key, value in tags.items()}
        # MLflow prints what it registers, whatever its logging level. The job's result says the same.
        with contextlib.redirect_stderr(io.StringIO()):
            return _version(mlflow.register_model(info.model_uri, name, tags=marks), run_id)


def _run(name: str, job: str, params: Mapping[str, str]) -> Any:
    """Return the caller's run, or a new one in the caller's experiment, or in the model's own."""
    options = {"run_name": f"{job} {name}", "tags": {names.TAG_ROLE: job}}
    if active := mlflow.active_run():
        # A param is written once, so a run that already holds one of ours gets a child.
        if client().get_run(active.info.run_id).data.params.keys() & params.keys():
            return mlflow.start_run(experiment_id=active.info.experiment_id, nested=True, **options)
        return contextlib.nullcontext(active)
    if any(os.environ.get(variable) for variable in _CHOSEN_BY):
        return mlflow.start_run(**options)
    return mlflow.start_run(experiment_id=open_catalog(name).experiment_id, **options)


def _version(found: Any, run_id: str) -> Version:
    url = run_url(client().get_run(run_id).info.experiment_id, run_id)
    return Version(f"models:/{found.name}/{found.version}", int(found.version), run_id, url)


def earlier_version(name: str, tags: Mapping[str, str]) -> Version | None:
    """Return the first version that these rows and settings made from the source, if any, or that is it."""
    with store_errors():
        source = tags.get(names.TAG_SOURCE_ID)
        for found in tagged_versions(name, names.TAG_CALIBRATION, tags[names.TAG_CALIBRATION]):
            made_from = tag_of(found, names.TAG_SOURCE_ID)
            if same_version(source, made_from) or same_version(source, version_identity(name, found)):
                return _version(found, found.run_id)
    return None


def keep_first(name: str, made: Version, tags: Mapping[str, str]) -> Version:
    """Of versions that racing jobs made alike, return the first; ``made`` is withdrawn if it came later."""
    first = earlier_version(name, tags)
    if first is None or first.number >= made.number:
        return made
    with store_errors():
        client().delete_model_version(name, str(made.number))
    return first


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
