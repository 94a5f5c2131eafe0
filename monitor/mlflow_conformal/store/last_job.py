"""How a series stood after its last job, in one tag of its run, so that a fleet is read in a few calls.

It is only a cache. Where it is absent, unreadable or behind the latest commit, the history is read instead.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache

import numpy as np
from pydantic import TypeAdapter

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.report.story_chart import Trend
from mlflow_conformal.series.state import Status, Window
from mlflow_conformal.series.stores import latest_records
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.stats.alarms.coverage import Shortfall
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import is_active, known_run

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


def read_last_job(tags: Mapping[str, str]) -> LastJob | None:
    try:
        return _adapter().validate_json(zlib.decompress(base64.b64decode(tags[names.TAG_LAST_JOB])))
    except (KeyError, ValueError, zlib.error):
        return None


def last_job_tag(last: LastJob) -> dict[str, str]:
    """Where the alerts do not fit, the tag passes for out of date, and readers find them in the history."""
    for each in (last, replace(last, commit=0, alerts=()), replace(last, commit=0, alerts=(), verdict=None)):
        if len(text := base64.b64encode(zlib.compress(_adapter().dump_json(each))).decode()) <= _LONGEST:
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
    same = all(getattr(found, each) == getattr(stale, each) for each in ("status", "trend", "pending"))
    if same and (found.alerts == stale.alerts or not stale.commit):
        return replace(
            found,
            verdict=stale.verdict,
            period_metrics=stale.period_metrics,
            as_of=stale.as_of or found.as_of,
        )
    return found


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


@cache
def _adapter() -> TypeAdapter[LastJob]:
    return TypeAdapter(LastJob)
