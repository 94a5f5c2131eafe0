"""The runs of a version's stream: electing them once, their controls, and those that are lost.

Silences and retirements are numbered write-once params of the catalog. Whoever writes number n has seen the n
before it, so racing writers lose nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.series.state import Point
from mlflow_conformal.store import ownership, schema
from mlflow_conformal.store.catalog import (
    Catalog,
    add_once,
    find_catalog,
    finished_run,
    hidden_run,
    known_params,
    open_catalog,
    read_params,
    records_experiment,
)
from mlflow_conformal.store.commit_log import RESTATE
from mlflow_conformal.store.connection import (
    MissingHistoryError,
    ReadOnce,
    add_note,
    client,
    deleted_run,
    discard_run,
    is_active,
    is_refusal,
    known_run,
    read_everything_again,
    search_runs,
)
from mlflow_conformal.store.entries import Heartbeat, Series, digest, version_identity
from mlflow_conformal.store.hosting import PREFIX_VARIABLE, in_unity_catalog, prefix, tag_key
from mlflow_conformal.store.registry import ModelRef, resolve, under_name, version_ref

_METRICS_PER_CALL = 1_000
_OVER_QUOTA = ("QUOTA_EXCEEDED", "RESOURCE_LIMIT_EXCEEDED")


def series_key(ref: ModelRef, stream: str) -> str:
    return f"{digest(ref.identity)}-{digest(stream)}"


def all_series(catalog: Catalog | None) -> dict[str, list[Series]]:
    """Return the generations of each series of a model, oldest first, under the model's present name."""
    found: dict[str, list[Series]] = {}
    if catalog is None:
        return found
    for param, value in sorted(known_params(catalog).items()):
        if param.startswith("series."):
            series = _parsed(value, catalog)
            found.setdefault(series.key, []).append(series)
    return found


def current_series(catalog: Catalog | None, stream: str | None = None) -> list[Series]:
    """Return the latest generation of each series of a model, or of one ``stream``'s."""
    return [each[-1] for each in all_series(catalog).values() if stream in (None, each[-1].stream)]


def _parsed(value: str, catalog: Catalog) -> Series:
    series = schema.SERIES.read(value, "The catalog's entry for a series")
    return replace(series, model=under_name(series.model, catalog.name))


def generations(ref: ModelRef, stream: str) -> list[Series]:
    return all_series(find_catalog(ref.name)).get(series_key(ref, stream), [])


def version_series(ref: ModelRef, *, superseded: bool = False) -> list[Series]:
    """Return the current series of each of a version's streams, and if asked the ``superseded`` ones."""
    everything = all_series(find_catalog(ref.name))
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
    model = ref.uri if ref.version else ref.name
    tags = {
        names.TAG_ROLE: "series",
        names.TAG_SERIES: f"{key}.{generation}",
        names.TAG_MODEL: model,
        names.TAG_STREAM: stream,
    }
    run_id = finished_run(catalog.experiment_id, f"monitor {title}", tags)
    history_id = hidden_run(
        f"history of {title}",
        {names.TAG_ROLE: "history", names.TAG_ELECTION: tags[names.TAG_SERIES], names.TAG_HAS_COPIES: "true"},
        beside=catalog.run_id,
    )
    mine = Series(key, generation, model, stream, catalog.experiment_id, run_id, history_id, restated_from)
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


def controls_in(params: Mapping[str, str]) -> Controls:
    """Return the controls among a catalog's params."""
    log: list[Control] = []
    while (text := params.get(f"control.{len(log)}")) is not None:
        log.append(schema.CONTROL.read(text, "The record of a silence or a retirement"))
    return Controls(tuple(log))


def read_controls(name: str, *, afresh: bool = False) -> Controls:
    """Return a model's controls. Unless ``afresh``, they are as this job last read them, at no cost."""
    if (catalog := find_catalog(name)) is None:
        return Controls()
    return controls_in(read_params(catalog.run_id) if afresh else known_params(catalog))


def retirement_of(
    series: Series, controls: Controls, tags: Mapping[str, str] | None = None
) -> Control | None:
    """Return the act that keeps a series retired. That of one version lasts until its next job.

    ``tags`` are those of its run, if they have been read.
    """
    if act := controls.retirement(series.stream):
        return act
    if act := controls.version_retirement(series.version, series.stream):
        if tags is None:
            tags = run.data.tags if (run := series_run(series)) else {}
        heartbeat = read_heartbeat(tags)
        return None if heartbeat and heartbeat.ran_at > act.at else act
    return None


def is_retired(name: str) -> bool:
    """Whether a whole model is retired, even if the experiment of its series has since been deleted."""
    with suppress(MissingHistoryError):
        if catalog := ownership.look_up(name):
            return bool(controls_in(known_params(replace(catalog, is_deleted=False))).retirement(None))
    return False


def require_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip() or "/" in name:
        raise InputError(
            f"A registered model's name is needed, got {name!r}. Leave out models:/ and the version."
        )


def controlled_catalog(name: str) -> Catalog | None:
    """Return the catalog of the model that a person has named. None if it is registered, and has none yet."""
    require_name(name)
    if (catalog := find_catalog(name)) is None:
        # Refuses a name that the registry does not know.
        resolve(f"models:/{name}/latest")
    return catalog


def add_control(catalog: Catalog, control: Control, is_needed: Callable[[Controls], bool]) -> Controls:
    """Record a control if, after all those before it, it still ``is_needed``. Return them all."""
    text = schema.CONTROL.write(control)
    while is_needed(controls := controls_in(read_params(catalog.run_id))):
        if add_once(catalog.run_id, f"control.{len(controls.log)}", text) == text:
            return controls_in(read_params(catalog.run_id))
    return controls


def whole_series(ref: ModelRef) -> list[Series]:
    """Return the series that each of a version's streams has now, or raise if any is missing."""
    read_everything_again()
    known = {series.run_id for series in version_series(ref, superseded=True)}
    for run_id in ref.series_runs.values():
        if run_id not in known:
            raise MissingHistoryError(_lost(ref, run_id))
    current = version_series(ref)
    for series in current:
        require_run_tags(series)
    return current


def require_not_purged(ref: ModelRef, stream: str) -> None:
    """Refuse to begin a series that has been begun before, unless that one lives under another prefix."""
    run_id = ref.series_runs.get(tag_key(names.stream_tag(names.TAG_SERIES_RUN, stream)))
    if run_id and _is_purged(run_id):
        raise MissingHistoryError(_lost(ref, run_id))


def lost_histories(name: str | None = None) -> Iterator[tuple[ModelRef, str]]:
    """Yield each version, of one model or of all, whose history went with a purged experiment, and why."""
    for model, versions in (
        {name: ownership.versions_of(name)} if name and not in_unity_catalog() else ownership.all_versions()
    ).items():
        catalog = ownership.look_up(model)
        # What is wrong with a catalog that exists is said where its series are read.
        with suppress(MissingHistoryError):
            known = {series.run_id for each in all_series(catalog).values() for series in each}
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


@dataclass(frozen=True)
class Orphan:
    """``why`` ends the sentence that tells a channel so."""

    catalog: Catalog
    series: Series
    why: str

    def close(self) -> None:
        """Note that every channel has heard the end of its alerts."""
        if is_active(series_run(self.series)):
            set_run_tags(self.series, {names.TAG_STATUS: "deleted", names.TAG_ALERTS: "none"})
        add_once(self.catalog.run_id, _closed(self.series), "true")


def of_deleted_models(name: str) -> Iterator[Orphan]:
    """Yield the series of the models that had a name when they were deleted."""
    for catalog in ownership.former_catalogs(name):
        if catalog.created is None:
            # The records are in another experiment, and outlive this one.
            catalog = replace(catalog, is_deleted=False)
            yield from (Orphan(catalog, each, "its model was deleted") for each in _not_closed(catalog))


def of_deleted_versions(name: str, *, apart_from: Series | None = None) -> Iterator[Orphan]:
    """Yield the series of a model's deleted versions that may have an incident open.

    A job's own series is left out. It also ends what its stream lost with a run that was purged, where
    that version holds no alias any more.
    """
    if (catalog := ownership.look_up(name)) is None or (model := ownership.registered_model(name)) is None:
        return
    held = {f"models:/{catalog.name}/{version}" for version in model.aliases.values()}
    for series in _not_closed(catalog):
        if (apart_from and series.key == apart_from.key) or series.model in held:
            continue
        if (run := series_run(series)) and not _may_be_open(run.data.tags):
            continue
        existing = tuple(digest(version_identity(catalog.key, each)) for each in ownership.versions_of(name))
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
        return [each for each in current_series(catalog) if _closed(each) not in known_params(catalog)]
    return []


def _closed(series: Series) -> str:
    return f"closed.{series.history_id}"
