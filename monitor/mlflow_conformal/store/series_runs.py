"""The runs of one model version's stream: electing them once, and finding them again."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.series.state import Point
from mlflow_conformal.store import schema
from mlflow_conformal.store.catalog import (
    Catalog,
    add_once,
    find_catalog,
    finished_run,
    hidden_run,
    known_params,
    open_catalog,
    records_experiment,
)
from mlflow_conformal.store.connection import (
    ReadOnce,
    add_note,
    client,
    discard_run,
    is_active,
    known_run,
    search_runs,
)
from mlflow_conformal.store.documents import RESTATE
from mlflow_conformal.store.entries import Heartbeat, Series, digest
from mlflow_conformal.store.registry import ModelRef, under_name
from mlflow_conformal.store.remedies import MissingHistoryError, deleted_run

__all__ = ["digest"]

_METRICS_PER_CALL = 1_000
_OVER_QUOTA = ("QUOTA_EXCEEDED", "RESOURCE_LIMIT_EXCEEDED")


def series_key(ref: ModelRef, stream: str) -> str:
    return f"{digest(ref.identity)}-{digest(stream)}"


def all_series(catalog: Catalog) -> dict[str, list[Series]]:
    """Return the generations of each series of a model, oldest first, under the model's present name."""
    found: dict[str, list[Series]] = {}
    for param, value in sorted(known_params(catalog).items()):
        if param.startswith("series."):
            series = _parsed(value, catalog)
            found.setdefault(series.key, []).append(series)
    return found


def _parsed(value: str, catalog: Catalog) -> Series:
    series = schema.SERIES.read(value, "The catalog's entry for a series")
    return replace(series, model=under_name(series.model, catalog.name))


def generations(ref: ModelRef, stream: str) -> list[Series]:
    catalog = find_catalog(ref.name)
    return all_series(catalog).get(series_key(ref, stream), []) if catalog else []


def version_series(ref: ModelRef, *, superseded: bool = False) -> list[Series]:
    """Return the current series of each of a version's streams, and if asked the ``superseded`` ones."""
    catalog = find_catalog(ref.name)
    everything = all_series(catalog) if catalog else {}
    own = (each for each in everything.values() if each[-1].key.startswith(digest(ref.identity)))
    return [series for each in own for series in (each if superseded else each[-1:])]


@ReadOnce
def series_runs_in(experiment_id: str) -> dict[str, Any]:
    """Return a model's series runs by their ids, with the deleted ones."""
    return {run.info.run_id: run for run in search_runs([experiment_id], f"tags.`{names.TAG_SERIES}` != ''")}


def series_run(series: Series) -> Any:
    """Return a series' run, deleted or not, as this job last read or wrote it. None if it was purged."""
    # A search may lag behind a run that was made just now.
    return series_runs_in(series.experiment_id).get(series.run_id) or known_run(series.run_id)


def elect(ref: ModelRef, stream: str, generation: int, restated_from: str = "") -> Series:
    """Create a generation of a series, unless another job has, and return the one that stands."""
    catalog, key = open_catalog(ref.name), series_key(ref, stream)
    title = ref.title if stream == names.DEFAULT_STREAM else f"{ref.title} ({stream})"
    tags = {
        names.TAG_ROLE: "series",
        names.TAG_SERIES: f"{key}.{generation}",
        names.TAG_MODEL: ref.uri if ref.version else ref.name,
        names.TAG_STREAM: stream,
    }
    run_id = finished_run(catalog.experiment_id, f"monitor {title}", tags)
    history_id = hidden_run(
        f"history of {title}",
        {names.TAG_ROLE: "history", names.TAG_ELECTION: tags[names.TAG_SERIES], names.TAG_HAS_COPIES: "true"},
        beside=catalog.run_id,
    )
    mine = Series(
        key,
        generation,
        tags[names.TAG_MODEL],
        stream,
        catalog.experiment_id,
        run_id,
        history_id,
        restated_from,
    )
    winner = _parsed(
        add_once(catalog.run_id, f"series.{key}.{generation:04d}", schema.SERIES.write(mine)), catalog
    )
    series_runs_in.drop(catalog.experiment_id)
    if winner.run_id != run_id:
        for loser in (history_id, run_id):
            discard_run(loser)
    return winner


def sweep(series: Series) -> None:
    """Delete the candidate runs of jobs that died before the election's end."""
    election = f"{series.key}.{series.generation}"
    rivals = [
        run_id
        for run_id, run in series_runs_in(series.experiment_id).items()
        if is_active(run) and run.data.tags[names.TAG_SERIES] == election and run_id != series.run_id
    ]
    if rivals:
        condition = f"tags.`{names.TAG_ELECTION}` = '{election}'"
        hidden = client().search_runs([records_experiment(series.history_id)], condition)
        # The hidden ones go first, as only the others show that any are left.
        for run_id in (*(run.info.run_id for run in hidden), *rivals):
            if run_id != series.history_id:
                discard_run(run_id)


def run_tags(series: Series) -> dict[str, str] | None:
    """Return the tags that a series run has now, or None if someone has deleted it."""
    return dict(run.data.tags) if is_active(run := known_run.afresh(series.run_id)) else None


def require_run_tags(series: Series) -> dict[str, str]:
    """Return the tags of a series run as this job last read or wrote them."""
    if not is_active(run := series_run(series)):
        raise missing_run(series, run)
    return dict(run.data.tags)


def missing_run(series: Series, run: Any) -> MissingHistoryError:
    return MissingHistoryError(deleted_run(f"The series run {series.run_id} of {series.model}", run, RESTATE))


def current_run_tags(series: Series) -> dict[str, str]:
    """Read a model's series runs again, and return the tags of one."""
    known_run.drop(series.run_id)
    series_runs_in.afresh(series.experiment_id)
    return require_run_tags(series)


def set_run_tags(series: Series, tags: Mapping[str, str]) -> None:
    if not tags:
        return
    batch = [RunTag(key, value) for key, value in tags.items()]
    client().log_batch(series.run_id, tags=batch, synchronous=True)
    series_run(series).data.tags.update(tags)


def read_heartbeat(tags: Mapping[str, str]) -> Heartbeat | None:
    stored = tags.get(names.TAG_PULSE)
    return schema.HEARTBEAT.read(stored, f"The tag {names.TAG_PULSE}") if stored else None


def follows(series: Series, heartbeat: Heartbeat) -> str:
    """Return the URI that a series' last job was given, under the model's present name."""
    return under_name(heartbeat.follows, series.model.removeprefix("models:/").rpartition("/")[0])


def heartbeat_tag(heartbeat: Heartbeat) -> dict[str, str]:
    return {names.TAG_PULSE: schema.HEARTBEAT.write(heartbeat)}


def log_points(series: Series, points: Iterable[Point]) -> None:
    """Log metrics. MLflow drops a point that it already holds, so this is safe to repeat."""
    # MLflow refuses times before 1970.
    metrics = [
        Metric(name, value, max(round(point.at.timestamp() * 1000), 0), point.step)
        for point in points
        for name, value in point.metrics.items()
    ]
    try:
        # Each call is progress, and a race repeats only one.
        for start in range(0, len(metrics), _METRICS_PER_CALL):
            client().log_batch(
                series.run_id, metrics=metrics[start : start + _METRICS_PER_CALL], synchronous=True
            )
    except MlflowException as error:
        if error.error_code not in _OVER_QUOTA:
            raise
        # A full run stays full, and must not hold up the alerts for good.
        add_note(
            f"The series run {series.run_id} holds as many metric points as the store allows, so its "
            "charts end here. The alerts, the status and the report go on. --restate starts a new run."
        )
