"""History that should exist. A version's tags name its series runs, and outlive the experiment."""

from collections.abc import Iterator
from contextlib import suppress

from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.connection import known_run, read_everything_again
from mlflow_conformal.store.databricks import in_unity_catalog, tag_key
from mlflow_conformal.store.documents import RESTATE
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.experiments import PREFIX_VARIABLE, prefix
from mlflow_conformal.store.faults import is_refusal
from mlflow_conformal.store.listings import all_versions, versions_of
from mlflow_conformal.store.ownership import look_up
from mlflow_conformal.store.registry import ModelRef, version_ref
from mlflow_conformal.store.remedies import MissingHistoryError, deleted_run


def whole_series(ref: ModelRef) -> list[Series]:
    """Return the series that each of a version's streams has now, or raise if any is missing."""
    read_everything_again()
    known = {series.run_id for series in runs.version_series(ref, superseded=True)}
    for run_id in ref.series_runs.values():
        if run_id not in known:
            raise MissingHistoryError(_lost(ref, run_id))
    current = runs.version_series(ref)
    for series in current:
        runs.require_run_tags(series)
    return current


def require_not_purged(ref: ModelRef, stream: str) -> None:
    """Refuse to begin a series that has been begun before, unless that one lives under another prefix."""
    run_id = ref.series_runs.get(tag_key(names.stream_tag(names.TAG_SERIES_RUN, stream)))
    if run_id and _is_purged(run_id):
        raise MissingHistoryError(_lost(ref, run_id))


def lost_histories(name: str | None = None) -> Iterator[tuple[ModelRef, str]]:
    """Yield each version, of one model or of all, whose history went with a purged experiment, and why."""
    for model, versions in (
        {name: versions_of(name)} if name and not in_unity_catalog() else all_versions()
    ).items():
        catalog, known = look_up(model), set[str]()
        # What is wrong with a catalog that exists is said where its series are read.
        with suppress(MissingHistoryError):
            if catalog:
                known = {series.run_id for each in runs.all_series(catalog).values() for series in each}
            for ref in (version_ref(each, catalog.key if catalog else model) for each in versions):
                lost = (each for each in ref.series_runs.values() if each not in known and _is_purged(each))
                yield from ((ref, _lost(ref, run_id)) for run_id in lost)


def _is_purged(run_id: str) -> bool:
    try:
        return known_run(run_id) is None
    except MlflowException as error:
        # Another team's.
        if is_refusal(error):
            return False
        raise


def _lost(ref: ModelRef, run_id: str) -> str:
    if known_run(run_id) is None:
        return deleted_run(f"The series run {run_id} of {ref.uri}", None, RESTATE)
    return (
        f"{ref.uri} is monitored in the run {run_id}, which is not under the prefix {prefix()!r}. "
        f"Set {PREFIX_VARIABLE} as its monitor does."
    )
