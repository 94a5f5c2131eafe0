"""A series' history as a chain of commits, each of which happens exactly once.

A commit's documents are uploaded first, and count only once a write-once param names them. A crash before
that leaves files that nothing refers to; of jobs that race, one wins and the others start over.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.series.outbox import Outbox
from mlflow_conformal.series.state import State, Update, WindowRecord
from mlflow_conformal.series.stores import WindowCounts
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.store import schema
from mlflow_conformal.store.catalog import hidden_run, write_once
from mlflow_conformal.store.connection import any_run, client, despite_races, discard_run, is_active
from mlflow_conformal.store.documents import RESTATE, DamagedHistoryError, Documents
from mlflow_conformal.store.entries import Commit, MetricsToLog, Page, PageEntry, Series, Snapshot
from mlflow_conformal.store.remedies import deleted_run

# MLflow returns all of a run's params at once, so the chain moves on to a new run now and then.
COMMITS_PER_RUN = 200
_WINDOWS_PER_PAGE = 32


class CommitLog:
    """The ``SeriesStore`` of a series in MLflow, as of the last ``refresh`` or attempt to commit."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.head: Commit | None = None
        self.published = 0
        self._home = series.history_id
        self._head_name: str | None = None
        self._documents = Documents(self._home)
        self.refresh()

    def refresh(self) -> None:
        """Find the latest commit. The tag is only a hint of where to start looking."""
        home = _run_data(self._home)
        self.published = int(home.tags.get(names.TAG_PUBLISHED, 0))
        run_id = home.tags.get(names.TAG_HEAD, self._home)
        while params := home.params if run_id == self._home else _run_data(run_id).params:
            self._head_name = params[max(params)]
            self.head = self._documents.read(schema.COMMIT, self._head_name)
            if self.head.next_run == run_id:
                return
            run_id = self.head.next_run

    @property
    def state(self) -> State | None:
        return self.head.snapshot.state if self.head else None

    @property
    def outbox(self) -> Outbox:
        return self.head.snapshot.outbox if self.head else Outbox()

    @property
    def counts(self) -> WindowCounts:
        entries = self._index.values()
        first = min((each.first_pending for each in entries if each.first_pending), default=None)
        return WindowCounts(
            sum(each.windows for each in entries), sum(each.pending for each in entries), first
        )

    def records(
        self, steps: Iterable[int] = (), *, latest: int = 0, pending: bool = False
    ) -> dict[int, WindowRecord]:
        numbers = set(map(_page_of, steps))
        for number, entry in sorted(self._index.items(), reverse=True):
            if latest > 0 or (pending and entry.pending):
                numbers.add(number)
            latest -= entry.windows
        return {step: each for page in sorted(numbers) for step, each in self._page(page).records.items()}

    def summary(self, step: int) -> WindowSummary:
        name = self._page(_page_of(step)).summaries[step]
        return self._documents.read(schema.SUMMARIES, name)["batches"][step]

    def commit(self, update: Update) -> bool:
        pages = dict(self._index)
        for number, steps in groupby(sorted(update.summaries), _page_of):
            pages[number] = self._stage_page(number, list(steps), update)
        logged = MetricsToLog(update.points, update.settled)
        metrics = self._documents.stage(schema.METRICS, logged) if update.points else None
        return self._append(Snapshot(update.state, update.outbox, pages), metrics)

    def commit_outbox(self, outbox: Outbox) -> bool:
        assert self.head is not None
        return self._append(replace(self.head.snapshot, outbox=outbox), None)

    def unpublished(self) -> list[MetricsToLog]:
        """Return the metrics of the commits that may not have reached the series run, oldest first."""
        found, commit = [], self.head
        while commit and commit.number > self.published:
            if commit.metrics:
                found.append(self._documents.read(schema.METRICS, commit.metrics))
            earlier = commit.previous if commit.number - 1 > self.published else None
            commit = self._documents.read(schema.COMMIT, earlier) if earlier else None
        return found[::-1]

    def mark_published(self, number: int) -> None:
        despite_races(lambda: client().set_tag(self._home, names.TAG_PUBLISHED, str(number)))
        self.published = number

    def check(self) -> None:
        """Read all that a job could need, and so raise ``DamagedHistoryError`` if any of it is damaged."""
        self.unpublished()
        for step in self.records(latest=self.counts.windows):
            self.summary(step)

    @property
    def _index(self) -> Mapping[int, PageEntry]:
        return self.head.snapshot.pages if self.head else {}

    def _page(self, number: int) -> Page:
        entry = self._index.get(number)
        return self._documents.read(schema.PAGE, entry.file) if entry else Page({}, {})

    def _stage_page(self, number: int, steps: list[int], update: Update) -> PageEntry:
        summaries = {"batches": {step: update.summaries[step] for step in steps}}
        held, before = self._documents.stage(schema.SUMMARIES, summaries), self._page(number)
        records = dict(sorted({**before.records, **{step: update.records[step] for step in steps}}.items()))
        name = self._documents.stage(
            schema.PAGE, Page(records, before.summaries | dict.fromkeys(steps, held))
        )
        pending = [each.window for each in records.values() if not each.window.settled]
        return PageEntry(name, len(records), len(pending), pending[0].start if pending else None)

    def _append(self, snapshot: Snapshot, metrics: str | None) -> bool:
        number, run_id = (self.head.number + 1, self.head.next_run) if self.head else (1, self._home)
        next_run = run_id
        if number % COMMITS_PER_RUN == 0:
            next_run = hidden_run(
                f"commits from {number + 1} of {self._home}", {names.TAG_ROLE: "commits"}, beside=run_id
            )
        commit = Commit(number, self._head_name, next_run, snapshot, metrics)
        name = self._documents.stage(schema.COMMIT, commit)
        self._documents.flush()
        if write_once(run_id, f"commit.{number:09d}", name) != name:
            if next_run != run_id:
                discard_run(next_run)
            self.refresh()
            return False
        self.head, self._head_name = commit, name
        if number % COMMITS_PER_RUN == 1 and number > 1:
            despite_races(lambda: client().set_tag(self._home, names.TAG_HEAD, run_id))
        return True


def undamaged(series: Iterable[Series]) -> list[CommitLog]:
    """Open the histories that have a commit. Damage to another series must not fail this one's jobs."""
    logs = []
    for each in series:
        with suppress(DamagedHistoryError):
            logs.append(CommitLog(each))
    return [log for log in logs if log.head]


def _page_of(step: int) -> int:
    return step // _WINDOWS_PER_PAGE


def _run_data(run_id: str) -> Any:
    if not is_active(run := any_run(run_id)):
        what = f"The run {run_id}, which holds this series' history,"
        raise DamagedHistoryError(deleted_run(what, run, RESTATE))
    return run.data
