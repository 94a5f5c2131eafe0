"""One place per model on which racing jobs can agree.

MLflow has no locks. It has unique experiment names, and params that only the first writer can set.
A model's experiment is therefore created with a tag that names its catalog, a run kept out of sight,
and whatever must happen once is a param of that run. On Databricks a run fills up, so it names a successor.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.store.connection import (
    MissingHistoryError,
    active_run,
    client,
    deleted_experiment,
    deleted_run,
    discard_run,
    is_active,
    is_refusal,
    known_run,
    read_everything_again,
    try_to_write,
)
from mlflow_conformal.store.entries import digest
from mlflow_conformal.store.hosting import (
    PARAMS_PER_RUN,
    PREFIX_VARIABLE,
    create_experiment,
    experiment_named,
    experiment_title,
    on_databricks,
    prefix,
    records_title,
)
from mlflow_conformal.store.ownership import Catalog, lasting_name, look_up, marks, registered_model

__all__ = ["PREFIX_VARIABLE", "Catalog", "MissingHistoryError"]

_SUCCESSOR = "successor"


def find_catalog(name: str) -> Catalog | None:
    """Return a model's catalog without creating anything."""
    if (catalog := look_up(name)) is None:
        # A search does not show an experiment that this account may not use, or that was made just now.
        if (experiment := experiment_named(experiment_title(prefix(), key := lasting_name(name)))) is None:
            return None
        catalog = _just_made(experiment, name, key)
    return _undeleted(catalog)


def open_catalog(name: str) -> Catalog:
    """Return a model's catalog. Make it if there is none, and mark it as the model's if it is not."""
    if find_catalog(name) is None:
        read_everything_again()
    catalog = find_catalog(name) or _create(name)
    if not catalog.is_marked:
        try_to_write(f"the tags of the experiment {catalog.title}", partial(_mark, catalog))
    return _noted(name, replace(catalog, is_marked=True))


def _noted(name: str, catalog: Catalog) -> Catalog:
    look_up.note(catalog, name)
    return catalog


def _create(name: str) -> Catalog:
    key, model, records = lasting_name(name), registered_model(name), records_title(prefix())
    created = model and model.creation_timestamp
    try:
        candidate = _catalog_run(key, created, records)
    except MlflowException as error:
        if not is_refusal(error):
            raise
        # An experiment belongs to whoever made it, and that was another team.
        candidate = _catalog_run(key, created, experiment_title(records, key))
    tags = {
        names.TAG_CATALOG: candidate,
        names.TAG_NAME: key,
        **marks(model.name if model else name, created),
    }
    catalog = _just_made(create_experiment(experiment_title(prefix(), key), tags), name, key)
    if catalog.run_id != candidate:
        discard_run(candidate)
    return _undeleted(catalog)


def _just_made(experiment: Any, name: str, key: str) -> Catalog:
    if experiment.tags.get(names.TAG_NAME) != key or names.TAG_CATALOG not in experiment.tags:
        raise InputError(
            f"The experiment {experiment.name!r} must be created by mlflow-conformal, but was not. "
            f"Rename it, or set {PREFIX_VARIABLE} to another prefix."
        )
    catalog, model = Catalog.of(experiment), registered_model(name)
    return _noted(name, catalog.given_to(model) if model else catalog)


def _mark(catalog: Catalog) -> None:
    for key, value in marks(catalog.name, catalog.created).items():
        client().set_experiment_tag(catalog.experiment_id, key, value)
    if catalog.created:
        mark = _election(catalog.key, catalog.created)
        client().set_tag(catalog.run_id, names.TAG_ELECTION, mark)


def _election(key: str, created: int | None) -> str:
    return digest(key, str(created))


def _undeleted(catalog: Catalog) -> Catalog:
    if catalog.is_deleted:
        raise MissingHistoryError(deleted_experiment(catalog.title, catalog.experiment_id))
    return catalog


def _catalog_run(key: str, created: int | None, records: str) -> str:
    note = "The monitoring history and gate records of mlflow-conformal. Do not edit or delete these runs."
    experiment = client().get_experiment_by_name(records) or create_experiment(
        records, {names.TAG_RUN_DESCRIPTION: note}
    )
    if experiment.lifecycle_stage != "active":
        raise MissingHistoryError(deleted_experiment(experiment.name, experiment.experiment_id))
    tags = {names.TAG_ROLE: "catalog", names.TAG_ELECTION: _election(key, created)}
    if created:
        # The records outlive a model's experiment that was purged.
        condition = f"tags.`{names.TAG_ELECTION}` = '{tags[names.TAG_ELECTION]}'"
        for run in client().search_runs([experiment.experiment_id], condition):
            if run.data.params:
                return str(run.info.run_id)
    return finished_run(experiment.experiment_id, f"catalog of {key}", tags)


def hidden_run(title: str, tags: Mapping[str, str], *, beside: str) -> str:
    """Create a run for bookkeeping, in the experiment that holds the run ``beside``."""
    return finished_run(records_experiment(beside), title, tags)


def finished_run(experiment_id: str, title: str, tags: Mapping[str, str]) -> str:
    """Create a run and end it at once: it can still be written to, and no later crash leaves it running."""
    run_id: str = client().create_run(experiment_id, tags=dict(tags), run_name=title[:240]).info.run_id
    try:
        client().set_terminated(run_id)
    except MlflowException:
        # The winner of an election sweeps away the other candidates, even one that is still being made.
        if active_run(run_id) is not None:
            raise
    return run_id


def records_experiment(run_id: str) -> str:
    """Return the id of the experiment that holds a hidden run."""
    return str(known_run(run_id).info.experiment_id)


def read_params(run_id: str) -> dict[str, str]:
    """Return all that a catalog holds now."""
    return _all_params(run_id, known_run.afresh)


def known_params(catalog: Catalog) -> dict[str, str]:
    """Return all that a catalog held when this job last read it."""
    return _all_params(_undeleted(catalog).run_id, known_run)


def _all_params(run_id: str, read: Callable[[str], Any]) -> dict[str, str]:
    params = _own_params(run_id, read)
    return params | _all_params(params[_SUCCESSOR], read) if _is_full(params) else params


def add_once(run_id: str, key: str, value: str) -> str:
    """Add to a catalog unless another job has, and return the value that stands.

    A successor takes a key only once the run before it can take none, so no key can be won in both.
    """
    if not on_databricks():
        return write_once(run_id, key, value)
    params = _own_params(run_id)
    if key not in params and not _is_full(params):
        # Long before the run is full, since naming a successor takes a param too.
        if _SUCCESSOR not in params and len(params) >= PARAMS_PER_RUN // 2:
            candidate = hidden_run(f"catalog after {run_id}", {names.TAG_ROLE: "catalog"}, beside=run_id)
            if write_once(run_id, _SUCCESSOR, candidate) != candidate:
                discard_run(candidate)
        try:
            return write_once(run_id, key, value)
        except MlflowException:
            if not _is_full(params := _own_params(run_id)):
                raise
    return params[key] if key in params else add_once(params[_SUCCESSOR], key, value)


def _is_full(params: Mapping[str, str]) -> bool:
    return _SUCCESSOR in params and len(params) >= PARAMS_PER_RUN


def _own_params(run_id: str, read: Callable[[str], Any] = known_run.afresh) -> dict[str, str]:
    if not is_active(run := read(run_id)):
        what = f"The run {run_id}, which holds records of mlflow-conformal,"
        raise MissingHistoryError(deleted_run(what, run, f"To start afresh, set another {PREFIX_VARIABLE}."))
    return dict(run.data.params)


def write_once(run_id: str, key: str, value: str) -> str:
    """Set a param unless another job has, and return the value that stands."""
    known_run.drop(run_id)
    try:
        client().log_param(run_id, key, value, synchronous=True)
    except MlflowException:
        if (winner := _own_params(run_id).get(key)) is None:
            raise
        return winner
    return value
