"""Series that no job will write to again, as their version or their model was deleted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from mlflow_conformal import names
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import add_once, known_params
from mlflow_conformal.store.connection import is_active
from mlflow_conformal.store.entries import Series, digest, version_identity
from mlflow_conformal.store.listings import registered_model, versions_of
from mlflow_conformal.store.ownership import Catalog, former_catalogs, look_up
from mlflow_conformal.store.remedies import MissingHistoryError


@dataclass(frozen=True)
class Orphan:
    """``why`` ends the sentence that tells a channel so."""

    catalog: Catalog
    series: Series
    why: str

    def close(self) -> None:
        """Note that every channel has heard the end of its alerts."""
        if is_active(runs.series_run(self.series)):
            runs.set_run_tags(self.series, {names.TAG_STATUS: "deleted", names.TAG_ALERTS: "none"})
        add_once(self.catalog.run_id, _closed(self.series), "true")


def of_deleted_models(name: str) -> Iterator[Orphan]:
    """Yield the series of the models that had a name when they were deleted."""
    for catalog in former_catalogs(name):
        if catalog.created is None:
            # The records are in another experiment, and outlive this one.
            catalog = replace(catalog, is_deleted=False)
            yield from (Orphan(catalog, each, "its model was deleted") for each in _not_closed(catalog))


def of_deleted_versions(name: str, *, apart_from: Series | None = None) -> Iterator[Orphan]:
    """Yield the series of a model's deleted versions that may have an incident open.

    A job's own series is left out. It also ends what its stream lost with a run that was purged, where
    that version holds no alias any more.
    """
    if (catalog := look_up(name)) is None or (model := registered_model(name)) is None:
        return
    held = {f"models:/{catalog.name}/{version}" for version in model.aliases.values()}
    for series in _not_closed(catalog):
        if (apart_from and series.key == apart_from.key) or series.model in held:
            continue
        if (run := runs.series_run(series)) and not _may_be_open(run.data.tags):
            continue
        existing = tuple(digest(version_identity(catalog.key, each)) for each in versions_of(name))
        if not series.key.startswith(existing):
            yield Orphan(catalog, series, "it was deleted")
        elif run is None and held and apart_from and series.stream == apart_from.stream:
            yield Orphan(catalog, series, "its series run was deleted")


def _may_be_open(tags: dict[str, str]) -> bool:
    """The job of an alias's next holder ends a version's incidents, and marks its run when it has."""
    marks = {value for tag, value in tags.items() if tag.startswith(names.TAG_FOLLOWS)}
    return tags.get(names.TAG_ALERTS) != "none" and not (marks and marks <= {"settling", "no"})


def _not_closed(catalog: Catalog) -> list[Series]:
    with suppress(MissingHistoryError):
        params, current = known_params(catalog), (each[-1] for each in runs.all_series(catalog).values())
        return [each for each in current if _closed(each) not in params]
    return []


def _closed(series: Series) -> str:
    return f"closed.{series.history_id}"
