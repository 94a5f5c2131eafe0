"""The names of our experiments, and making one. A name counts only until a model's catalog exists."""

import os
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.store.connection import ReadOnce, client, sqlite_file
from mlflow_conformal.store.databricks import experiment_path, in_unity_catalog, on_databricks
from mlflow_conformal.store.links import workspace
from mlflow_conformal.text import shorten

PREFIX_VARIABLE = "MLFLOW_CONFORMAL_EXPERIMENT_PREFIX"
_LONGEST_NAME = 256


def prefix() -> str:
    given = os.environ.get(PREFIX_VARIABLE, "conformal")
    return experiment_path(given) if on_databricks() else given


def experiment_title(start: str, name: str) -> str:
    """A model's name may be as long as an experiment's, which has a prefix too."""
    return shorten(title_under(start, name), _LONGEST_NAME)


def title_under(start: str, name: str) -> str:
    # Unity Catalog ignores a name's case. On Databricks a slash would need a folder, which we cannot make.
    return f"{start}{'.' if on_databricks() else '/'}{name.lower() if in_unity_catalog() else name}"


def records_title(start: str) -> str:
    return f"{start}-records"


@ReadOnce
def experiment_named(title: str) -> Any:
    return client().get_experiment_by_name(title)


def create_experiment(title: str, tags: dict[str, str]) -> Any:
    """Create an experiment unless another job has, and return the one that stands."""
    tags = {**tags, "mlflow.experimentKind": "custom_model_development"}
    try:
        client().create_experiment(title, _artifact_location(title), tags)
    except MlflowException:
        if client().get_experiment_by_name(title) is None:
            raise
    return client().get_experiment_by_name(title)


def _artifact_location(title: str) -> str | None:
    """Keep artifacts beside a SQLite file; MLflow would put them wherever the job happened to start."""
    path = sqlite_file(mlflow.get_tracking_uri())
    return (path.parent / "artifacts" / names.slug(title)).as_uri() if path and not workspace() else None
