"""What the registry and the runs say of one model at one time, or of all models in a few calls."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlflow.entities import ViewType

from mlflow_conformal import names
from mlflow_conformal.series.controls import Controls
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import AliasTimeline
from mlflow_conformal.store.catalog import Catalog, MissingHistoryError, all_catalogs, known_params
from mlflow_conformal.store.connection import (
    client,
    known_run,
    search_runs,
)
from mlflow_conformal.store.control_log import controls_in
from mlflow_conformal.store.databricks import in_unity_catalog
from mlflow_conformal.store.entries import Series, digest, version_identity
from mlflow_conformal.store.last_job import read_last_job
from mlflow_conformal.store.listings import all_versions, registered_model, versions_of
from mlflow_conformal.store.ownership import look_up
from mlflow_conformal.store.registry import resolve

# As many experiments as one search may name on Databricks.
_PER_SEARCH = 100
_LATEST_DECISIONS = 20


@dataclass(frozen=True)
class Snapshot:
    """``model`` is the registered one, or None outside the registry. ``latest`` is its newest version.

    ``runs`` has each current series with its run, which may have been deleted, or be None if purged.
    """

    catalog: Catalog
    model: Any
    latest: str | None
    runs: Mapping[Series, Any]
    timeline: AliasTimeline
    controls: Controls


def take_snapshot(catalog: Catalog, versions: Sequence[Any] | None = None) -> Snapshot:
    """With the model's ``versions``, the series of deleted ones are left out, and no runs are searched."""
    model, params = registered_model(catalog.name) if catalog.created else None, known_params(catalog)
    current = [generations[-1] for generations in runs.all_series(catalog).values()]
    found = {each: runs.series_run(each) if versions is None else known_run(each.run_id) for each in current}
    if model and versions is None and not model.aliases and len({each.model for each in current}) > 1:
        versions = versions_of(model.name)
    if model and versions is not None:
        existing = tuple(digest(version_identity(catalog.key, each)) for each in versions)
        current = [each for each in current if each.key.startswith(existing)]
    current.sort(key=lambda each: (len(each.model), each.model, each.stream))
    newest = (model.latest_versions or versions or versions_of(model.name)) if model and current else ()
    latest = max((int(each.version) for each in newest), default=None)
    return Snapshot(
        catalog,
        model,
        str(latest) if latest else None,
        {each: found[each] for each in current},
        AliasTimeline.of(model, params),
        controls_in(params),
    )


def snapshot_afresh(catalog: Catalog) -> Snapshot:
    """Read again what other jobs and people may have changed."""
    registered_model.drop(catalog.name)
    versions_of.drop(catalog.name)
    known_run.drop(catalog.run_id)
    runs.series_runs_in.drop(catalog.experiment_id)
    return take_snapshot(catalog)


def read_latest_decisions(catalog: Catalog) -> None:
    """Read in one call the gate's records that a model's page will name."""
    condition = f"tags.`{names.TAG_DECISION}` != ''"
    for run in client().search_runs(
        [catalog.experiment_id], condition, ViewType.ALL, _LATEST_DECISIONS, ["start_time DESC"]
    ):
        known_run.note(run, run.info.run_id)


def read_fleet(name: str | None) -> list[tuple[Catalog, Sequence[Any]]]:
    """Return one model's catalog or all, each with its versions. This job then knows their runs."""
    if name is None:
        catalogs = sorted(all_catalogs(), key=lambda each: each.name)
    elif not (catalogs := list(filter(None, [look_up(name)]))):
        # Refuses a name that the registry does not know.
        resolve(f"models:/{name}/latest")
    series, records = [], {}
    for catalog in catalogs:
        with suppress(MissingHistoryError):
            for generations in runs.all_series(catalog).values():
                series.append(generations[-1])
                records[generations[-1]] = known_run(catalog.run_id).info.experiment_id
    _read_runs([(each.experiment_id, each.run_id) for each in series])
    lasts = {each: read_last_job(run.data.tags) for each in series if (run := known_run(each.run_id))}
    _read_runs(
        {
            (records[each], run_id)
            for each, last in lasts.items()
            if last
            for run_id in (each.history_id, last.next_run)
        }
    )
    if name is None and not in_unity_catalog():
        versions = all_versions()
        return [(each, versions.get(each.name, [])) for each in catalogs]
    return [(each, versions_of(each.name) if each.created else []) for each in catalogs]


def _read_runs(wanted: Collection[tuple[str, str]]) -> None:
    """Read runs, each given by its experiment and its id. One that a search misses is asked for later."""
    listed = sorted(wanted)
    for start in range(0, len(listed), _PER_SEARCH):
        experiments, ids = zip(*listed[start : start + _PER_SEARCH], strict=True)
        condition = f"attributes.run_id IN ({', '.join(map(repr, ids))})"
        search_runs(sorted(set(experiments)), condition)
