"""What the store's own documents hold. ``schema`` says how each is written."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from mlflow_conformal import names
from mlflow_conformal.series.controls import Outbox
from mlflow_conformal.series.state import Point, State, WindowRecord
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.store.hosting import run_link, run_url

_MISSED_RUNS = 2
_GRACE = timedelta(minutes=1)


def digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def version_identity(key: str, version: Any) -> str:
    """``key`` is that of the model's catalog, which a rename does not change."""
    return f"{key}/{version.version}/{version.creation_timestamp}"


@dataclass(frozen=True)
class Series:
    """``run_id`` is the run that people look at, and ``history_id`` the hidden one that holds the commits.

    Each restatement is a new ``generation``; ``restated_from`` is a digest of the input that it began with.
    """

    key: str
    generation: int
    model: str
    stream: str
    experiment_id: str
    run_id: str
    history_id: str
    restated_from: str = ""

    @property
    def version(self) -> str:
        """The version's number, if the model is a registered one."""
        return self.model.rpartition("/")[2]

    @property
    def url(self) -> str:
        return run_url(self.experiment_id, self.run_id, f"artifacts/{names.REPORT_PAGE}")

    def link(self, tab: str) -> str:
        return run_link(self.experiment_id, self.run_id, tab)


@dataclass(frozen=True)
class Heartbeat:
    """When a monitor last ran, by the clock, and after how many seconds its next run is expected.

    ``follows`` is the URI that it was given, which may hold an alias. ``gaps`` are the seconds between
    its latest runs.
    """

    ran_at: datetime
    interval: float
    follows: str
    gaps: tuple[float, ...] = ()

    def has_stopped(self, now: datetime) -> bool:
        return now - self.ran_at > _MISSED_RUNS * timedelta(seconds=self.interval) + _GRACE


@dataclass(frozen=True)
class Page:
    """The records of neighbouring steps, and the document that holds each one's summary."""

    records: dict[int, WindowRecord]
    summaries: dict[int, str]


@dataclass(frozen=True)
class PageEntry:
    """The document that holds a page, and whether a job need open it."""

    file: str
    windows: int
    pending: int
    first_pending: datetime | None


@dataclass(frozen=True)
class Contents:
    """All that a series holds as of one commit."""

    state: State
    outbox: Outbox = field(default_factory=Outbox)
    pages: Mapping[int, PageEntry] = field(default_factory=dict)


@dataclass(frozen=True)
class Commit:
    """``previous`` and ``metrics`` name documents. ``next_run`` is where the next commit's param goes.

    ``documents`` holds the text of those that are inside this commit, by their hashes.
    """

    number: int
    previous: str | None
    next_run: str
    contents: Contents
    metrics: str | None = None
    documents: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MetricsToLog:
    """What one commit adds to the series run: metric points, and the steps that settled."""

    points: tuple[Point, ...]
    settled: tuple[int, ...]


@dataclass(frozen=True)
class ReportFacts:
    """What a report needs beside the history, and only a job knows. With them any command can draw it."""

    title: str
    target: str
    reference: Reference
    sensitivity: str | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Move:
    """The alias goes from ``holder`` to ``version``. ``earlier`` are the versions to roll back to, in order.

    ``request`` is a hash of what was asked, by which a retry knows its own move. ``done`` is stored apart.
    """

    alias: str
    action: Literal["promote", "rollback"]
    version: str
    holder: str | None
    earlier: tuple[str, ...]
    request: str
    run_id: str
    done: bool = False


@dataclass(frozen=True)
class HandMove:
    """A job found that an alias had come to ``version``, or been removed, without the gate."""

    alias: str
    version: str | None
    noticed_at: datetime
