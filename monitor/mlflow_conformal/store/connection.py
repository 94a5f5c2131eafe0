"""The connection to MLflow: quick failure, errors in one line, and reads that a job makes only once."""

import re
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import mlflow
import requests
import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.flavor.addresses import is_absent
from mlflow_conformal.flavor.fetching import download, unless_set
from mlflow_conformal.store.faults import (
    denied_bucket,
    explain,
    is_busy,
    is_refusal,
    is_unanswered,
    without_secrets,
)

T = TypeVar("T")

_QUIET = {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_CONTACT_SECONDS = 6
_FAULTS = (MlflowException, requests.RequestException, sqlalchemy.exc.DBAPIError)
# Of two first writes of one tag, metric or alias MLflow fails one, and its database may break a deadlock.
_RACE_CODES = ("BAD_REQUEST", "TEMPORARILY_UNAVAILABLE")
_REPEATABLE = re.compile(r"set_(\w+_)?(tag|alias)|log_batch")
_RACE_PAUSES = (0.05, 0.2, 0.8)


@dataclass
class _Job:
    """What a job has learnt of its store: ``notes`` for its user, and the error of a call left unanswered.

    ``known`` holds what each ``ReadOnce`` has read, by its arguments.
    """

    notes: list[str] = field(default_factory=list)
    unanswered: Exception | None = None
    known: dict[Hashable, Any] = field(default_factory=dict)


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


class _Client:
    """MLflow's client, which repeats a write that lost a race where that is safe.

    After one unanswered call the job's other calls fail at once, or each would wait.
    """

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            # Making a client can wait for the store too.
            method = partial(getattr(MlflowClient(), name), *arguments, **keywords)
            for pause in _RACE_PAUSES if _REPEATABLE.fullmatch(name) else ():
                try:
                    return method()
                except MlflowException as error:
                    if error.error_code not in _RACE_CODES:
                        raise
                    time.sleep(pause)
            return method()

        return partial(self._call, name, call)

    def download_file(self, run_id: str, path: str, into: Path) -> Path:
        # Given only the run's id, MLflow would read the run again for each file.
        run = known_run(run_id) or self.get_run(run_id)
        return self._call("download_artifacts", download, run.info.artifact_uri, path, into)

    @staticmethod
    def _call(name: str, method: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        job = _job.get() or _Job()
        if job.unanswered:
            raise job.unanswered
        try:
            with waiting_for_store(f"answer {name}"):
                return method(*arguments, **keywords)
        except _FAULTS as error:
            job.unanswered = error if is_unanswered(error) else None
            raise


def client() -> Any:
    return _Client()


@dataclass(frozen=True)
class ReadOnce(Generic[T]):
    """A read that a job makes once for the same arguments. Outside a job, it is made each time.

    Whatever a race depends on is read ``afresh``.
    """

    read: Callable[..., T]

    def __call__(self, *arguments: Hashable) -> T:
        known: dict[Hashable, T] = _known()
        return known[self, arguments] if (self, arguments) in known else self.afresh(*arguments)

    def afresh(self, *arguments: Hashable) -> T:
        return self.note(self.read(*arguments), *arguments)

    def note(self, answer: T, *arguments: Hashable) -> T:
        """Keep an answer that came another way, as from a search."""
        _known()[self, arguments] = answer
        return answer

    def drop(self, *arguments: Hashable) -> None:
        _known().pop((self, arguments), None)


def read_everything_again() -> None:
    """Drop all that this job has read, as others have written since."""
    _known().clear()


def _known() -> dict[Hashable, Any]:
    return (_job.get() or _Job()).known


def unless_absent(read: Callable[..., T], *arguments: object) -> T | None:
    try:
        return read(*arguments)
    except MlflowException as error:
        if is_absent(error):
            return None
        raise


def every_page(search: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Any]:
    found = list(page := search(*arguments, **keywords))
    while page.token:
        found += (page := search(*arguments, **keywords, page_token=page.token))
    return found


@contextmanager
def store_errors(first_read: Callable[[], object] | None = None) -> Iterator[list[str]]:
    """Check that the store answers, then turn any fault of the store into a one-line ``JobError``.

    It gives the list that gathers a note for each ``try_to_write`` that failed. ``first_read``
    is a read of the registry that the job needs anyway, and that then serves as the check of its server.
    """
    if job := _job.get():
        yield job.notes
        return
    token = _job.set(job := _Job())
    try:
        brief = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": str(_CONTACT_SECONDS)}
        with unless_set(brief):
            for uri in {mlflow.get_tracking_uri(), mlflow.get_registry_uri()}:
                with waiting_for_store():
                    _make_contact(uri, first_read if uri == mlflow.get_registry_uri() else None)
        with unless_set(_QUIET):
            yield job.notes
    except Exception as error:
        # MLflow passes on some of boto3's errors as they are.
        if isinstance(error, _FAULTS) or (
            not isinstance(error, InputError | JobError) and denied_bucket(error)
        ):
            raise _store_failure(error) from None
        raise
    finally:
        _job.reset(token)


def try_to_write(what: str, write: Callable[[], object]) -> bool:
    """Write something that is only for show, and say whether that worked. A failure becomes a note."""
    try:
        write()
    except Exception as error:
        cause = error.__context__ if isinstance(error, JobError) and error.__context__ else error
        why = explain(cause) if isinstance(cause, (*_FAULTS, OSError)) else f"{type(cause).__name__}: {cause}"
        add_note(f"Could not write {what}, so what MLflow shows there may be out of date: {why}")
        return False
    return True


def add_note(text: str) -> None:
    if (job := _job.get()) and text not in job.notes:
        job.notes.append(text)


def _store_failure(error: Exception, uri: str | None = None) -> JobError:
    where = without_secrets(uri) if uri else store_name()
    return JobError(f"Cannot use the MLflow store at {where}: {explain(error)}")


def _make_contact(uri: str, read: Callable[[], object] | None) -> None:
    dialect, _, driver = uri.partition(":")[0].partition("+")
    try:
        if dialect in ("http", "https"):
            read() if read else MlflowClient(uri).get_experiment_by_name("Default")
        elif dialect in ("postgresql", "mysql"):
            limit = "timeout" if driver == "pg8000" else "connect_timeout"
            engine = sqlalchemy.create_engine(uri, connect_args={limit: _CONTACT_SECONDS})
            engine.connect().close()
            engine.dispose()
        elif (path := sqlite_file(uri)) and path.exists():
            with closing(sqlite3.connect(path, timeout=20)) as database:
                database.execute("PRAGMA schema_version")
    except Exception as error:
        # A server that refuses, or asks for patience, is up. Later calls wait for it as MLflow's own do.
        if not (is_refusal(error) or is_busy(error)):
            raise _store_failure(error, uri) from None


def store_name() -> str:
    return without_secrets(mlflow.get_tracking_uri())


def waiting_for_store(to: str = "answer") -> AbstractContextManager[None]:
    return watchdog.waiting_for(f"the MLflow store at {store_name()} to {to}")


def sqlite_file(uri: str) -> Path | None:
    scheme, _, path = uri.partition(":///")
    return Path(path.partition("?")[0]).resolve() if scheme == "sqlite" else None


@ReadOnce
def known_run(run_id: str) -> Any:
    """Return a run, deleted or not, or None if it was purged."""
    try:
        return client().get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def search_runs(experiment_ids: list[str], condition: str) -> list[Any]:
    """Return all the runs that match, deleted or not. This job then knows each."""
    found = every_page(client().search_runs, experiment_ids, condition, ViewType.ALL)
    return [known_run.note(run, run.info.run_id) for run in found]


def is_active(run: Any) -> bool:
    return run is not None and run.info.lifecycle_stage == "active"


def active_run(run_id: str) -> Any:
    """Return a run, or None if it was deleted or purged."""
    return run if is_active(run := known_run.afresh(run_id)) else None


def discard_run(run_id: str) -> None:
    """Delete a run that lost a race. Nothing refers to it, so where that fails it can stay."""
    with suppress(MlflowException):
        client().delete_run(run_id)
