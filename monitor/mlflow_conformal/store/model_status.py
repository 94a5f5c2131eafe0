"""How each monitor of one model stands, and which of them watch what the model serves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_history import follows_tag
from mlflow_conformal.store.catalog import Catalog, known_params
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import decorate, is_active, known_run
from mlflow_conformal.store.control_log import controls_in, retirement_of
from mlflow_conformal.store.entries import Heartbeat, Series, digest, version_identity
from mlflow_conformal.store.last_job import LastJob, from_history, is_current, last_job_tag, read_last_job
from mlflow_conformal.store.listings import registered_model, versions_of
from mlflow_conformal.store.registry import alias_in
from mlflow_conformal.store.remedies import MissingHistoryError

# Each status that a served version can have, the worst first, and the words for it where no job gave any.
WORDS = {
    "alert": "Alert",
    "missing": "History missing",
    "stopped": "Monitor stopped",
    "below_target": "Below target",
    "unmonitored": "Not monitored",
    "insufficient": "Too little evidence",
    "pending": "Waiting for labels",
    "ok": "No alert",
}
_TONES = ("critical", "warning", "waiting", "ok")


@dataclass(frozen=True)
class Monitor:
    """One version's stream. ``status`` is its last job's, or ``stopped``, ``missing`` or ``replaced``.

    Its jobs were given the URI ``follows``. If that now means another version, it is ``left_for`` that one.
    ``fault`` says why its history cannot be read.
    """

    series: Series
    version: str | None
    status: str
    last: LastJob | None = None
    heartbeat: Heartbeat | None = None
    follows: str | None = None
    left_for: str | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Served:
    """A stream of a version that is in use, under some ``aliases``, and its ``monitor`` if it has one."""

    version: str | None
    aliases: tuple[str, ...]
    stream: str
    monitor: Monitor | None = None

    @property
    def status(self) -> str:
        if self.monitor is None:
            return "unmonitored"
        # An alert does not end because its monitor has stopped.
        return "alert" if (last := self.monitor.last) and last.status == "alert" else self.monitor.status

    @property
    def word(self) -> str:
        last = self.monitor and self.monitor.last
        return (
            last.verdict.word if last and last.verdict and last.status == self.status else WORDS[self.status]
        )

    @property
    def gravity(self) -> tuple[int, int]:
        verdict = self.monitor and self.monitor.last and self.monitor.last.verdict
        return list(WORDS).index(self.status), _TONES.index(verdict.tone if verdict else "waiting")


@dataclass(frozen=True)
class ModelStatus:
    """``model`` is the registered one, or None outside the registry. What is ``retired`` has no monitor."""

    catalog: Catalog
    model: Any
    monitors: tuple[Monitor, ...]
    retired: tuple[Control, ...]
    controls: Controls

    def served(self) -> list[Served]:
        """Return what is in use, the worst first: the aliases' holders, or with no alias what jobs watch."""
        current = [each for each in self.monitors if each.left_for is None]
        holders = _holders(self.model)
        if versions := set(holders.values()):
            current = [each for each in current if each.version in versions]
        elif running := {each.version for each in current if each.status != "stopped"}:
            # The jobs have gone on to another version.
            current = [each for each in current if each.version in running]
        found = {(each.version, each.series.stream): each for each in current}
        awaited = {(each.left_for, each.series.stream) for each in self.monitors if each.left_for}
        awaited = {each for each in awaited if each[0] in versions or not versions}
        known = {version for version, _ in (*found, *awaited)}
        if not self.controls.retirement(names.DEFAULT_STREAM):
            awaited |= {(version, names.DEFAULT_STREAM) for version in versions - known}
        served = [
            Served(version, _aliases_of(version, holders), stream, found.get((version, stream)))
            for version, stream in sorted({*found, *awaited}, key=str)
        ]
        return sorted(served, key=lambda each: each.gravity)


def model_status(catalog: Catalog, now: datetime, versions: Sequence[Any] | None = None) -> ModelStatus:
    """Read a model's monitors. A job leaves out the ``versions``, and so takes the runs' tags on trust.

    With them, each tag is checked against its history, and nothing is written.
    """
    model = registered_model(catalog.name) if catalog.created else None
    controls, is_job = controls_in(known_params(catalog)), versions is None
    current = [generations[-1] for generations in runs.all_series(catalog).values()]
    if model and is_job and not model.aliases and len({each.model for each in current}) > 1:
        versions = versions_of(model.name)
    if model and versions is not None:
        existing = tuple(digest(version_identity(catalog.key, each)) for each in versions)
        current = [each for each in current if each.key.startswith(existing)]
    current.sort(key=lambda each: (len(each.model), each.model, each.stream))
    retired = {each: act for each in current if (act := retirement_of(each, controls))}
    found = [
        _monitor(each, runs.series_run(each) if is_job else known_run(each.run_id), model, catalog, now)
        for each in current
        if each not in retired
    ]
    monitors = tuple(_completed(each, is_job=is_job) for each in _with_replaced(found))
    return ModelStatus(catalog, model, monitors, tuple(retired.values()), controls)


def _monitor(series: Series, run: Any, model: Any, catalog: Catalog, now: datetime) -> Monitor:
    version = series.version if model else None
    tags = run.data.tags if run else {}
    heartbeat = runs.read_heartbeat(tags)
    follows = runs.follows(series, heartbeat) if heartbeat else None
    meant = _meant(follows, model) if follows and follows != series.model else version
    uris = (f"models:/{catalog.name}@{alias}" for alias in _aliases_of(version, _holders(model)))
    if still := [uri for uri in uris if tags.get(follows_tag(uri, catalog.key, series.stream)) == "yes"]:
        # Another job may follow it through another alias.
        follows, meant = follows if meant == version else still[0], version
    monitor = Monitor(series, version, "", None, heartbeat, follows, meant if meant != version else None)
    if not is_active(run):
        return replace(monitor, status="missing", fault=str(runs.missing_run(series, run)))
    has_stopped = heartbeat is None or heartbeat.has_stopped(now) or (version is not None and meant is None)
    return replace(monitor, status="stopped" if has_stopped else "", last=read_last_job(tags))


def _with_replaced(monitors: Sequence[Monitor]) -> Iterator[Monitor]:
    """Until the new holder of an alias has a series, its last holder's line is all that shows a dead job."""
    for each in monitors:
        alike = [other for other in monitors if other.series.stream == each.series.stream]
        has_heir = each.left_for and any(
            other.version == each.left_for or (other.follows == each.follows and _ran(other) > _ran(each))
            for other in alike
        )
        # After a rollback, the job that will come back to this version last ran on another.
        is_awaited = any(
            other.left_for == each.version and not other.status for other in alike if other.left_for
        )
        if has_heir:
            yield replace(each, status="replaced", fault=None)
        else:
            yield replace(each, status="") if is_awaited and each.status == "stopped" else each


def _completed(monitor: Monitor, *, is_job: bool) -> Monitor:
    """Read the history where the tag will not do, and give the monitor its last job's status."""
    last, series, is_replaced = monitor.last, monitor.series, monitor.status == "replaced"
    if monitor.fault or (last and (is_job or is_replaced or is_current(last, series.history_id))):
        return replace(monitor, status=monitor.status or (last.status if last else "stopped"))
    try:
        last = from_history(CommitLog(series), last)
    except MissingHistoryError as error:
        return monitor if is_replaced else replace(monitor, status="missing", last=None, fault=str(error))
    if last and is_job and is_replaced and is_active(runs.series_run(series)):
        # No job of its own will come to write it.
        decorate("the tags of an earlier series run", partial(runs.set_run_tags, series, last_job_tag(last)))
    return replace(monitor, status=monitor.status or (last.status if last else "stopped"), last=last)


def _meant(uri: str, model: Any) -> str | None:
    """Return the version that a URI by alias, or by ``latest``, means now."""
    alias = alias_in(uri) or "latest"
    if model is None or alias.lower() != "latest":
        return _holders(model).get(alias)
    numbers = (int(each.version) for each in model.latest_versions or versions_of(model.name))
    return str(max(numbers, default="")) or None


def _holders(model: Any) -> dict[str, str]:
    return {alias: str(version) for alias, version in model.aliases.items()} if model else {}


def _aliases_of(version: str | None, holders: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(sorted(alias for alias, holder in holders.items() if holder == version))


def _ran(monitor: Monitor) -> float:
    return monitor.heartbeat.ran_at.timestamp() if monitor.heartbeat else 0
