"""A series' history: a chain of commits that each happen once, and the documents that they name.

Each file costs a request. So a small commit holds its new documents inside itself, and one more file has
copies of those that the next job will want. A copy counts only if it has the right hash.

A commit's documents are uploaded first, and count only once a write-once param names them. A crash before
that leaves files that nothing refers to; of jobs that race, one wins and the others start over.
"""

import hashlib
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from posixpath import dirname
from typing import Any, TypeVar

from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.series.controls import Outbox
from mlflow_conformal.series.state import State, Update, WindowCounts, WindowRecord
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.store import connection, schema
from mlflow_conformal.store.catalog import hidden_run, write_once
from mlflow_conformal.store.entries import Commit, Contents, MetricsToLog, Page, PageEntry, Series
from mlflow_conformal.stored import Document, damaged

T = TypeVar("T")
_FOLDER = "history"
_COPIES = f"{_FOLDER}/recent.jsonl"
_HASH_LENGTH = 24
_COPIED_BYTES = 8 * 2**20
_ENCLOSED_BYTES = 2**19
RESTATE = "To rebuild the series from its data instead, use --restate."
# MLflow returns all of a run's params at once, so the chain moves on to a new run now and then.
COMMITS_PER_RUN = 200
_WINDOWS_PER_PAGE = 32
# A commit with more windows than this is a backfill, and keeps its documents in files of their own.
_ENCLOSED_WINDOWS = 16
# What the next job is likely to read: the windows that a report shows, and the summaries of the latest.
_COPIED_WINDOWS, _COPIED_SUMMARIES = 400, 16


class DamagedHistoryError(connection.MissingHistoryError):
    """Part of a series' history is lost or unreadable, and trying again will not help."""


def upload(run_id: str, files: Mapping[str, str | bytes]) -> None:
    """Log files by their artifact paths, in one call."""
    if not files:
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        try:
            connection.client().log_artifacts(run_id, folder)
        except OSError as error:
            raise JobError(
                f"Cannot write the artifacts of run {run_id}: {connection.explain(error)}"
            ) from None


def download(run_id: str, path: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # MLflow 3.0 answers None where later versions raise.
        if (fetched := connection.client().download_file(run_id, path, Path(folder))) is None:
            raise FileNotFoundError(f"MLflow could not fetch {path} of run {run_id}")
        return Path(fetched).read_bytes()


def located(name: str, commit: str) -> str:
    """Return the whole name of a document that ``commit`` names. ``HASH@`` is one that is inside it."""
    return name + commit if name.endswith("@") else name


def enclosing_commit(name: str) -> str:
    """Return the commit that a document is inside, or "" if it is a file."""
    return name.partition("@")[2]


@connection.ReadOnce
def known_copies(run_id: str) -> dict[str, bytes]:
    """Return a history's copies by their hashes, so that old ones can only be too few."""
    try:
        return {_digest(line): line for line in download(run_id, _COPIES).split(b"\n")}
    # Any job may be rewriting the file, and the documents themselves are still there.
    except (MlflowException, OSError):
        return {}


class Documents:
    """The documents of one run. ``stage`` names a document, and ``flush`` uploads those staged."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._staged: dict[str, bytes] = {}
        self._enclosed: dict[str, str] = {}
        # By hash, whichever name they came under.
        self._bytes: dict[str, bytes] = {}
        self._values: dict[str, Any] = {}

    def stage(self, kind: Document[T], value: T, *, inside: bool = False, always: bool = True) -> str:
        """With ``inside`` the document goes into the next commit: ``always``, or only if it is small."""
        data = kind.write(value).encode()
        digest = _digest(data)
        self._bytes[digest], self._values[digest] = data, value
        if inside and (always or len(data) <= _ENCLOSED_BYTES):
            self._enclosed[digest] = data.decode()
            return f"{digest}@"
        # The random part keeps a racing job from rewriting, and so for a moment truncating, a file in use.
        name = f"{digest}-{secrets.token_hex(4)}"
        self._staged[_path(name)] = data
        return name

    def take_enclosed(self) -> dict[str, str]:
        enclosed, self._enclosed = self._enclosed, {}
        return enclosed

    def stage_copies(self, names: Iterable[str]) -> None:
        """Stage copies of documents for the next job, as far as they are at hand and fit."""
        lines, room = [], _COPIED_BYTES
        for data in filter(None, map(self._bytes.get, dict.fromkeys(map(_digest_in, names)))):
            if len(data) <= room:
                lines.append(data)
                room -= len(data)
        self._staged[_COPIES] = b"\n".join(lines)

    def read_copies(self) -> None:
        self._bytes |= known_copies(self.run_id)

    def flush(self) -> None:
        upload(self.run_id, self._staged)
        self._staged.clear()

    def read(self, kind: Document[T], name: str) -> T:
        if (digest := _digest_in(name)) not in self._values:
            what = f"The monitoring record {_path(enclosing_commit(name) or name)} of run {self.run_id}"
            data = self._bytes.get(digest) or self._fetch(name, what)
            try:
                document = kind.read(data, what)
                if digest != _digest(data):
                    raise damaged(what, "its content does not match its name")
            except InputError as error:
                raise DamagedHistoryError(f"{error} {RESTATE}") from None
            self._bytes[digest], self._values[digest] = data, document
            if isinstance(document, Commit):
                self._bytes |= {each: text.encode() for each, text in document.documents.items()}
        value: T = self._values[digest]
        return value

    def _fetch(self, name: str, what: str) -> bytes:
        if enclosing_commit(name):
            return (
                self.read(schema.COMMIT, enclosing_commit(name)).documents.get(_digest_in(name), "").encode()
            )
        return self._download(_path(name), what)

    def _download(self, path: str, what: str) -> bytes:
        try:
            return download(self.run_id, path)
        except (MlflowException, OSError) as error:
            cause = " ".join(connection.without_secrets(str(error)).split())[:200].rstrip(".")
        # MLflow reports a missing file and a failing store alike.
        if any(each.path == path for each in connection.client().list_artifacts(self.run_id, _FOLDER)):
            raise JobError(f"{what} cannot be read: {cause}. It is safe to run the job again.")
        raise DamagedHistoryError(
            f"{what} is missing. Check that this machine reaches the run's artifacts, or restore them from "
            f"a backup. {RESTATE}"
        )


def _path(name: str) -> str:
    return f"{_FOLDER}/{name}.json"


def _digest_in(name: str) -> str:
    return name[:_HASH_LENGTH]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]


def newest_drift_page(run_id: str) -> str | None:
    pages = connection.client().list_artifacts(run_id, dirname(names.drift_page(0)))
    return max((str(each.path) for each in pages), default=None)


class CommitLog:
    """The ``SeriesStore`` of a series in MLflow, as of the last ``refresh`` or attempt to commit."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.head: Commit | None = None
        self.published = 0
        self._home = series.history_id
        self._head_name: str | None = None
        self._documents = Documents(self._home)
        self._has_copies = False
        self.refresh()

    def refresh(self) -> None:
        """Find the latest commit."""
        run_id, params = (
            (self.head.next_run, _run_data(self.head.next_run).params) if self.head else self._start()
        )
        while params:
            self._head_name = params[max(params)]
            self.head = self._commit(self._head_name)
            if self.head.next_run == run_id:
                return
            run_id = self.head.next_run
            params = _run_data(run_id).params

    def _start(self) -> tuple[str, Mapping[str, str]]:
        """Return the run from which to look for the latest commit, with its params. The tag is a hint."""
        home = _run_data(self._home)
        self.published = int(home.tags.get(names.TAG_PUBLISHED, 0))
        # A server may take seconds to say that a file is not there, so a tag says whether to ask.
        self._has_copies = names.TAG_HAS_COPIES in home.tags
        if self._has_copies and home.params:
            self._documents.read_copies()
        run_id = home.tags.get(names.TAG_HEAD, self._home)
        return run_id, home.params if run_id == self._home else _run_data(run_id).params

    @property
    def state(self) -> State | None:
        return self.head.contents.state if self.head else None

    @property
    def outbox(self) -> Outbox:
        return self.head.contents.outbox if self.head else Outbox()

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
        pages, contents = dict(self._index), Contents(update.state, update.outbox)
        inside = len(update.summaries) <= _ENCLOSED_WINDOWS
        for number, steps in groupby(sorted(update.summaries), _page_of):
            pages[number] = self._stage_page(number, list(steps), update, inside=inside)
        logged = MetricsToLog(update.points, update.settled)
        metrics = self._documents.stage(schema.METRICS, logged, inside=inside) if update.points else None
        return self._append(replace(contents, pages=pages), metrics, copies=True)

    def commit_outbox(self, outbox: Outbox) -> bool:
        assert self.head is not None
        return self._append(replace(self.head.contents, outbox=outbox), None, copies=False)

    def unpublished(self) -> list[MetricsToLog]:
        """Return the metrics of the commits that may not have reached the series run, oldest first."""
        found, commit = [], self.head
        while commit and commit.number > self.published:
            if commit.metrics:
                found.append(self._documents.read(schema.METRICS, commit.metrics))
            earlier = commit.previous if commit.number - 1 > self.published else None
            commit = self._commit(earlier) if earlier else None
        return found[::-1]

    def mark_published(self, number: int) -> None:
        connection.client().set_tag(self._home, names.TAG_PUBLISHED, str(number))
        self.published = number

    def check(self) -> None:
        """Read all that a job could need, and so raise ``DamagedHistoryError`` if any of it is damaged."""
        # Copies would hide the damage only for as long as they last.
        known_copies.drop(self._home)
        self._documents = Documents(self._home)
        if self._head_name:
            self._commit(self._head_name)
        self.unpublished()
        for step in self.records(latest=self.counts.windows):
            self.summary(step)

    @property
    def _index(self) -> Mapping[int, PageEntry]:
        return self.head.contents.pages if self.head else {}

    def _commit(self, name: str) -> Commit:
        """Return a commit, in which the documents inside it have their whole names."""
        commit = self._documents.read(schema.COMMIT, name)
        pages = {
            number: replace(entry, file=located(entry.file, name))
            for number, entry in commit.contents.pages.items()
        }
        metrics = commit.metrics and located(commit.metrics, name)
        return replace(commit, contents=replace(commit.contents, pages=pages), metrics=metrics)

    def _page(self, number: int) -> Page:
        return self._read_page(entry) if (entry := self._index.get(number)) else Page({}, {})

    def _read_page(self, entry: PageEntry) -> Page:
        page = self._documents.read(schema.PAGE, entry.file)
        return Page(
            page.records,
            {step: located(name, enclosing_commit(entry.file)) for step, name in page.summaries.items()},
        )

    def _wanted_next(self, pages: Mapping[int, PageEntry]) -> list[str]:
        """Return the pages and summaries that the next job will read, the newest first."""
        entries, windows = [], 0
        for _, entry in sorted(pages.items(), reverse=True):
            if windows < _COPIED_WINDOWS or entry.pending:
                entries.append(entry)
            windows += entry.windows
        summaries, settled = [], 0
        # A page that this job can do without must not fail its commit.
        with suppress(DamagedHistoryError):
            for page in map(self._read_page, entries):
                for step, record in sorted(page.records.items(), reverse=True):
                    settled += record.window.settled
                    if settled <= _COPIED_SUMMARIES or not record.window.settled:
                        summaries.append(page.summaries[step])
        return [*(entry.file for entry in entries), *summaries]

    def _stage_page(self, number: int, steps: list[int], update: Update, *, inside: bool) -> PageEntry:
        summaries, before = {"batches": {step: update.summaries[step] for step in steps}}, self._page(number)
        held = self._documents.stage(schema.SUMMARIES, summaries, inside=inside, always=False)
        records = dict(sorted({**before.records, **{step: update.records[step] for step in steps}}.items()))
        name = self._documents.stage(
            schema.PAGE, Page(records, before.summaries | dict.fromkeys(steps, held)), inside=inside
        )
        pending = [each.window for each in records.values() if not each.window.settled]
        return PageEntry(name, len(records), len(pending), pending[0].start if pending else None)

    def _append(self, contents: Contents, metrics: str | None, *, copies: bool) -> bool:
        number, run_id = (self.head.number + 1, self.head.next_run) if self.head else (1, self._home)
        next_run = run_id
        if number % COMMITS_PER_RUN == 0:
            next_run = hidden_run(
                f"commits from {number + 1} of {self._home}", {names.TAG_ROLE: "commits"}, beside=run_id
            )
        commit = Commit(number, self._head_name, next_run, contents, metrics, self._documents.take_enclosed())
        name = self._documents.stage(schema.COMMIT, commit)
        if copies:
            # Those inside the commit come with it.
            others = (each for each in self._wanted_next(contents.pages) if not each.endswith("@"))
            self._documents.stage_copies([name, *others])
        self._documents.flush()
        if copies and not self._has_copies:
            connection.client().set_tag(self._home, names.TAG_HAS_COPIES, "true")
            self._has_copies = True
        if write_once(run_id, f"commit.{number:09d}", name) != name:
            if next_run != run_id:
                connection.discard_run(next_run)
            self.refresh()
            return False
        self.head, self._head_name = self._commit(name), name
        if number % COMMITS_PER_RUN == 1 and number > 1:
            connection.client().set_tag(self._home, names.TAG_HEAD, run_id)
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
    if not connection.is_active(run := connection.known_run.afresh(run_id)):
        what = f"The run {run_id}, which holds this series' history,"
        raise DamagedHistoryError(connection.deleted_run(what, run, RESTATE))
    return run.data
