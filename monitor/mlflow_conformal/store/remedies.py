"""What to say when a run or an experiment that holds a model's history is gone."""

import shlex
from typing import Any

import mlflow

from mlflow_conformal.errors import JobError
from mlflow_conformal.store.connection import client, store_name


class MissingHistoryError(JobError):
    """History that should exist cannot be found. The text says how to get it back."""


def deleted_experiment(title: str, experiment_id: str) -> str:
    return (
        f"The experiment {title!r}, which holds history of mlflow-conformal, was deleted. Restore it with "
        f"`{_command(f'experiments restore -x {experiment_id}')}`."
    )


def deleted_run(what: str, run: Any, otherwise: str) -> str:
    """``run`` is None once it has been purged. ``otherwise`` is the way to go on without it."""
    if run is None:
        return f"{what} was deleted for good. {otherwise}"
    experiment = client().get_experiment(run.info.experiment_id)
    if experiment.lifecycle_stage != "active":
        return deleted_experiment(experiment.name, experiment.experiment_id)
    restore = _command(f"runs restore --run-id {run.info.run_id}")
    return f"{what} was deleted. Restore it with `{restore}`. {otherwise}"


def _command(arguments: str) -> str:
    """MLflow's own command has another default store than ours. An address with a secret is not printed."""
    if store_name() != mlflow.get_tracking_uri():
        return f"mlflow {arguments}"
    return f"MLFLOW_TRACKING_URI={shlex.quote(store_name())} mlflow {arguments}"
