"""What the registry and the runs say of one model at one time, or of all models in a few calls.

A series' ``LastJob`` is kept in one tag of its run, which is only a cache. Where it is absent, unreadable or
behind the latest commit, the history is read instead.
"""

import base64
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
from mlflow.entities import ViewType
from pydantic import TypeAdapter

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.report.pictures import Trend
from mlflow_conformal.series.controls import Controls
from mlflow_conformal.series.state import Status, Window, latest_records
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.stats.alarms.coverage import Shortfall
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import AliasTimeline
from mlflow_conformal.store.catalog import Catalog, MissingHistoryError, known_params, records_experiment
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import client, is_active, known_run, search_runs
from mlflow_conformal.store.entries import Series, digest, version_identity
from mlflow_conformal.store.ownership import (
    all_catalogs,
    listed_versions,
    look_up,
    registered_model,
    versions_of,
)
from mlflow_conformal.store.registry import resolve

# What a run's tag holds on every store.
_LONGEST = 5_000
_TREND_POINTS = 90
_WINDOWS_READ = 400
_OF_LAST_WINDOW = (
    names.COVERAGE,
    names.COVERAGE_LOW,
    names.COVERAGE_HIGH,
    names.COVERAGE_TARGET,
    names.ROWS_LABELLED,
    names.ROWS_COUNTED,
)
# As many experiments as one search may name on Databricks.
_PER_SEARCH = 100
_LATEST_DECISIONS = 20


@dataclass(frozen=True)
class LastJob:
    """A series as of the commit numbered ``commit``. The next would be a param of ``next_run``.

    ``metrics`` are of the last settled window, and ``period_metrics`` of the verdict's windows. Only a job
    can give a ``verdict``. ``picture`` is the artifact to show on the model's page. ``exclusions`` are
    sentences on the excluded days that bear on the present.
    """

    commit: int
    next_run: str
    status: Status
    target: float
    pending: int
    alerts: tuple[Alert, ...]
    evidence_until: datetime | None
    metrics: dict[str, float]
    shortfall: Shortfall | None
    trend: Trend
    verdict: Verdict | None = None
    period_metrics: dict[str, float] = field(default_factory=dict)
    picture: str = names.COVERAGE_PICTURE
    as_of: datetime | None = None
    timezone: str = "UTC"
    exclusions: tuple[str, ...] = ()
    drift_page: str | None = None
    has_windows: bool = True
    rate: str = "coverage"

    @classmethod
    def of(cls, commits: CommitLog) -> "LastJob | None":
        """Return what a history shows by itself; None before its first commit."""
        if (head := commits.head) is None:
            return None
        state, pending = head.contents.state, commits.counts.pending
        windows = [each.window for each in latest_records(commits, _WINDOWS_READ)]
        settled = [each for each in windows if each.settled and not each.excluded]
        latest = settled[-1].metrics if settled else {}
        rate = windows[-1].rate if windows else "coverage"
        kept = [names.of_rate(name, rate) for name in _OF_LAST_WINDOW]
        return cls(
            commit=head.number,
            next_run=head.next_run,
            status=state.status,
            target=round(1 - state.definition.alpha, 12),
            pending=pending,
            alerts=state.firing,
            evidence_until=settled[-1].at if settled else None,
            metrics={name: latest[name] for name in kept if name in latest},
            shortfall=state.shortfall,
            trend=_trend(settled),
            has_windows=bool(windows),
            rate=rate,
            as_of=state.changed_at,
            timezone=(zone := state.definition.timezone),
            exclusions=tuple(each.line(zone) for each in state.current_exclusions),
        )

    def still_holds(self, later: "LastJob") -> bool:
        """Whether later commits changed nothing that pages show. A tag with no ``commit`` has no alerts."""
        is_same = (self.status, self.trend, self.pending) == (later.status, later.trend, later.pending)
        return is_same and (self.alerts == later.alerts or not self.commit)


_LAST_JOB = TypeAdapter(LastJob)


def read_last_job(tags: Mapping[str, str]) -> LastJob | None:
    try:
        return _LAST_JOB.validate_json(zlib.decompress(base64.b64decode(tags[names.TAG_LAST_JOB])))
    except (KeyError, ValueError, zlib.error):
        return None


def last_job_tag(last: LastJob) -> dict[str, str]:
    """Where the alerts do not fit, the tag passes for out of date, and readers find them in the history."""
    for each in (last, replace(last, commit=0, alerts=()), replace(last, commit=0, alerts=(), verdict=None)):
        if len(text := base64.b64encode(zlib.compress(_LAST_JOB.dump_json(each))).decode()) <= _LONGEST:
            break
    return {names.TAG_LAST_JOB: text}


def is_current(last: LastJob, history_id: str) -> bool:
    """Whether the history is there, and no job has committed since and died."""
    runs = [known_run(each) for each in (history_id, last.next_run)]
    if not (last.commit and all(map(is_active, runs))):
        return False
    return f"commit.{last.commit + 1:09d}" not in runs[1].data.params


def from_history(commits: CommitLog, stale: LastJob | None) -> LastJob | None:
    """Read a series in full. The verdict of a ``stale`` tag stands if later commits changed nothing of it."""
    if (found := LastJob.of(commits)) is None or stale is None:
        return found
    found = replace(found, picture=stale.picture, drift_page=stale.drift_page)
    if not stale.still_holds(found):
        return found
    as_of = stale.as_of or found.as_of
    return replace(found, verdict=stale.verdict, period_metrics=stale.period_metrics, as_of=as_of)


def _trend(settled: Sequence[Window]) -> Trend:
    """Return coverage over time, with neighbouring windows pooled where there are many."""
    figures = np.array(
        [
            (((each.start or each.at).timestamp() + each.at.timestamp()) / 2, coverage, rows)
            for each in settled
            if (coverage := each.figures.get(names.COVERAGE)) is not None
            and (rows := each.counted)
            and each.state != "insufficient"
        ]
    )
    parts = np.array_split(figures, min(len(figures), _TREND_POINTS)) if len(figures) else []
    means = (np.average(part[:, :2], axis=0, weights=part[:, 2]).tolist() for part in parts)
    return tuple((round(at), round(coverage, 3)) for at, coverage in means)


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
    current = runs.current_series(catalog)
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
        runs.controls_in(params),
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
    # The experiment that holds each series' history.
    records: dict[Series, str] = {}
    for catalog in catalogs:
        with suppress(MissingHistoryError):
            records |= {each: records_experiment(catalog.run_id) for each in runs.current_series(catalog)}
    _read_runs([(each.experiment_id, each.run_id) for each in records])
    hidden = set()
    for series, experiment in records.items():
        if (run := known_run(series.run_id)) and (last := read_last_job(run.data.tags)):
            hidden |= {(experiment, series.history_id), (experiment, last.next_run)}
    _read_runs(hidden)
    versions = listed_versions if name is None else versions_of
    return [(each, versions(each.name) if each.created else []) for each in catalogs]


def _read_runs(wanted: Collection[tuple[str, str]]) -> None:
    """Read runs, each given by its experiment and its id. One that a search misses is asked for later."""
    listed = sorted(wanted)
    for start in range(0, len(listed), _PER_SEARCH):
        experiments, ids = zip(*listed[start : start + _PER_SEARCH], strict=True)
        condition = f"attributes.run_id IN ({', '.join(map(repr, ids))})"
        search_runs(sorted(set(experiments)), condition)
