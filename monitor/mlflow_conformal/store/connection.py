"""The connection to MLflow: quick failure, errors in one line, and reads that a job makes once."""

import re
import shlex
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
from mlflow_conformal.flavor.fetching import download, is_absent, unless_set

_AGAIN = "it is safe to run the job again"
_OUTAGE = f"Check that it is up, and MLFLOW_TRACKING_URI; {_AGAIN}"
_TIMED_OUT = "timed out|timeout expired"
_DOWN = "connection refused|actively refused"
_BUSY = r"too many 429 error|error code 429|429 Client Error|REQUEST_LIMIT_EXCEEDED"
_REFUSED = r"error code 403|403 Client Error|PERMISSION_DENIED"
# S3's words for a denial, and the bucket in an address or in boto3's "Failed to upload FILE to BUCKET/KEY".
_DENIED = r"Access ?Denied|Forbidden|\(403\)|InvalidAccessKeyId|SignatureDoesNotMatch|PERMISSION_DENIED"
_BUCKET = r"(?:s3://|Failed to upload .*? to )([\w.-]+)|when calling the \w+ operation(?!.*s3://)"
# What a server, a driver or the system says; what it means; and the remedy. The first to match counts.
_CAUSES = (
    (
        r"disk is full|disk full|no space left|quota exceeded|table \S+ is full",
        "its disk is full",
        f"Free some space; {_AGAIN}",
    ),
    (
        r"error code 401|401 Client Error|UNAUTHENTICATED",
        "it did not accept the credentials",
        "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
    ),
    (
        r"authentication failed|access denied for user|role \S+ does not exist",
        "the database did not accept the user and password",
        "Check them in MLFLOW_TRACKING_URI",
    ),
    (
        r"readonly database|read-only (file system|transaction)|permission denied for|command denied",
        "it refused this account the right to read or write there",
        f"Grant that right; {_AGAIN}",
    ),
    (
        r"parent directory .*does not exist",
        "the workspace has no folder for the experiments",
        "Create the folder that MLFLOW_CONFORMAL_EXPERIMENT_PREFIX names",
    ),
    (
        _BUSY,
        "it still limits this account's requests, after minutes of retries",
        f"Use fewer --workers; {_AGAIN}",
    ),
    (_DOWN, "it refused the connection", _OUTAGE),
    (_TIMED_OUT, "it did not answer in time", _OUTAGE),
    (r"too many 5\d\d error", "the server reports a fault of its own", f"Its log has the cause; {_AGAIN}"),
)
# The right that MLflow's authentication asks for, by the path of the request.
_RIGHTS = (
    (r"/(registered-models|model-versions)/(get|search)", "READ on the registered model"),
    (r"/model-versions/(set-tag|update)", "EDIT on the model's versions"),
    (r"/(registered-models|model-versions)/delete", "MANAGE on the registered model"),
    (r"/(registered-models|model-versions)/", "READ on the registered model, or EDIT to change it"),
    (r"/experiments/create", "the right to create experiments"),
    (r"/(experiments|runs|logged-models|mlflow-artifacts|artifacts)\b", "EDIT on the model's experiments"),
)
T = TypeVar("T")

_QUIET = {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_CONTACT_SECONDS = 6
_FAULTS = (MlflowException, requests.RequestException, sqlalchemy.exc.DBAPIError)
# Of two first writes of one tag, metric or alias MLflow fails one, and its database may break a deadlock.
_RACE_CODES = ("BAD_REQUEST", "TEMPORARILY_UNAVAILABLE")
_REPEATABLE = re.compile(r"set_(\w+_)?(tag|alias)|log_batch")
_RACE_PAUSES = (0.05, 0.2, 0.8)


def explain(error: BaseException) -> str:
    """Return the cause of a fault and its remedy, with no secret and no SQL."""
    text = _whole_text(error)
    if bucket := denied_bucket(error):
        return (
            f"S3 denied this account {bucket}. Check its AWS credentials and the bucket's policy; {_AGAIN}."
        )
    if is_refusal(error):
        right = next((right for path, right in _RIGHTS if re.search(path, text)), "a right")
        return f"it refused this account, which lacks {right}. Ask its administrator for that; {_AGAIN}."
    for sign, cause, remedy in _CAUSES:
        if re.search(sign, text, re.IGNORECASE):
            return f"{cause}. {remedy}."
    said = " ".join(str(error).partition("[SQL:")[0].split())
    return f"{without_secrets(said)[:300].rstrip('.')}. {_OUTAGE}."


def denied_bucket(error: BaseException) -> str | None:
    """Name the bucket of artifacts that this account may not use, if that is the fault."""
    text = _whole_text(error)
    # A tracking server's own refusal may quote a bucket's address too.
    if "API request" in text or not (re.search(_DENIED, text) and (found := re.search(_BUCKET, text))):
        return None
    return f"the bucket {found[1]!r}" if found[1] else "the bucket of MLflow's artifacts"


def is_refusal(error: BaseException) -> bool:
    """Whether a server knows the account, and denies it a right."""
    is_refused = re.search(_REFUSED, _whole_text(error)) and "error code 401" not in str(error)
    return bool(is_refused and not denied_bucket(error))


def is_busy(error: BaseException) -> bool:
    """Whether a server asks for fewer requests."""
    return bool(re.search(_BUSY, _whole_text(error)))


def is_unanswered(error: BaseException) -> bool:
    # An error with a code of its own is an answer, whatever name it quotes.
    answered = getattr(error, "error_code", "INTERNAL_ERROR") != "INTERNAL_ERROR"
    return not answered and bool(re.search(f"{_TIMED_OUT}|{_DOWN}", _whole_text(error), re.IGNORECASE))


def _whole_text(error: BaseException | None) -> str:
    """Return an error's code and text, and those of its causes. A statement's values are users' text."""
    texts = []
    while error is not None:
        texts.append(f"{getattr(error, 'error_code', '')} {str(error).partition('[SQL:')[0]}")
        error = error.__cause__
    return " ".join(texts)


def without_secrets(text: str) -> str:
    """Return text with the credentials and query strings of its URLs left out.

    >>> without_secrets("at https://me:p@ss@host/mlflow?token=1 failed")
    'at https://host/mlflow failed'
    """
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))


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


class MissingHistoryError(JobError):
    """History that should exist cannot be found. The text says how to get it back."""


def deleted_experiment(title: str, experiment_id: str) -> str:
    return (
        f"The experiment {title!r}, which holds history of mlflow-conformal, was deleted. Restore it with "
        f"`{_command(f'experiments restore -x {experiment_id}')}`."
    )


def deleted_run(what: str, run: Any, otherwise: str) -> str:
    """``run`` is None once it has been purged. ``otherwise`` is the way to go on without it."""
    if run is None:
        return f"{what} was deleted for good. {otherwise}"
    experiment = client().get_experiment(run.info.experiment_id)
    if experiment.lifecycle_stage != "active":
        return deleted_experiment(experiment.name, experiment.experiment_id)
    restore = _command(f"runs restore --run-id {run.info.run_id}")
    return f"{what} was deleted. Restore it with `{restore}`. {otherwise}"


def _command(arguments: str) -> str:
    """MLflow's own command has another default store than ours. An address with a secret is not printed."""
    if store_name() != mlflow.get_tracking_uri():
        return f"mlflow {arguments}"
    return f"MLFLOW_TRACKING_URI={shlex.quote(store_name())} mlflow {arguments}"
