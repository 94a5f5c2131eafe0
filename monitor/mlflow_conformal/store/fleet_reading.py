"""Reading the runs of many models at once, so that `status` need not ask for each."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from mlflow.entities import ViewType

from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import Catalog, MissingHistoryError, all_catalogs
from mlflow_conformal.store.connection import client, every_page, forget, known_run, remember
from mlflow_conformal.store.databricks import in_unity_catalog
from mlflow_conformal.store.last_job import read_last_job
from mlflow_conformal.store.listings import all_versions, versions_of
from mlflow_conformal.store.ownership import look_up
from mlflow_conformal.store.registry import resolve

# As many experiments as one search may name on Databricks.
_PER_SEARCH = 100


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
    if name is None:
        # Unity Catalog lists its models without their aliases.
        for each in catalogs:
            forget(("model", each.name))
    return [(each, versions_of(each.name) if each.created else []) for each in catalogs]


def _read_runs(wanted: Collection[tuple[str, str]]) -> None:
    """Read runs, each given by its experiment and its id. One that a search misses is asked for later."""
    listed = sorted(wanted)
    for start in range(0, len(listed), _PER_SEARCH):
        experiments, ids = zip(*listed[start : start + _PER_SEARCH], strict=True)
        condition = f"attributes.run_id IN ({', '.join(map(repr, ids))})"
        for run in every_page(client().search_runs, sorted(set(experiments)), condition, ViewType.ALL):
            remember(("run", run.info.run_id), run)
