"""Get a logged model's files, or some of them, onto the local disk."""

import atexit
import contextlib
import copy
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import mlflow.artifacts
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import layout

_PROGRESS_BAR = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")
_DOWNLOADS_AT_ONCE = 8


def lasting_folder() -> Path:
    """Return an empty folder that goes when the process ends, for files that a loaded model still reads."""
    folder = tempfile.mkdtemp(prefix="conformal-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def _downloads() -> Path:
    return lasting_folder().resolve()


def fetch_model(uri: str) -> Path:
    """Return a model's folder, which lasts as long as the process, since a loaded model may still read it.

    A job that loads one model again and again keeps one copy of it.
    """
    with tempfile.TemporaryDirectory(dir=_downloads()) as scratch:
        folder = fetch(uri, "", Path(scratch))
        if not (folder.is_relative_to(scratch) and (folder / layout.MLMODEL).is_file()):
            return folder
        kept = _downloads() / _content_digest(folder)
        try:
            folder.rename(kept)
        except OSError:
            # The copy that is there stays, as another thread or a forked process may be reading it.
            if not kept.is_dir():
                raise
        return kept


def _content_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(each for each in folder.rglob("*") if each.is_file()):
        with path.open("rb") as file:
            digest.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def fetch(uri: str, part: str, into: Path) -> Path:
    """Return the local path of one file or folder of a model, or of all of it if ``part`` is empty."""
    if is_local_uri(uri, is_tracking_or_registry_uri=False):
        return Path(local_file_uri_to_path(uri), part).absolute()
    with _fetching(uri):
        # This call would take what follows an @ in a model's name for an alias.
        if not (part or is_version(uri)):
            fetched = mlflow.artifacts.download_artifacts(uri, dst_path=str(into))
        else:
            fetched = _download(get_artifact_repository(uri), part, into)
    # For a run without that model, MLflow 3.0 answers None where later versions raise.
    return Path(fetched or into / part)


def is_version(uri: str) -> bool:
    return re.fullmatch(r"models:/[^/]+/\d+", uri) is not None


class ModelFiles:
    """Single files of a model, each fetched once. With its bundled code, a whole model is over a hundred."""

    def __init__(self, uri: str, scratch: Path) -> None:
        self.uri, self._scratch = uri, scratch

    def get(self, path: str) -> Path:
        if not is_version(self.uri):
            return fetch(self.uri, path, self._scratch)
        if not (local := self._scratch / path).exists():
            with _fetching(self.uri):
                download_file(self._repository, path, self._scratch)
        return local

    def folder(self, name: str, files: Iterable[str]) -> Path:
        """Return a folder with some of its files. Whoever reads it says which is missing."""
        if not is_version(self.uri):
            return self.get(name)
        for file in files:
            with contextlib.suppress(InputError):
                self.get(f"{name}/{file}")
        return self._scratch / name

    @cached_property
    def _repository(self) -> Any:
        if not mlflow.get_registry_uri().startswith("http"):
            return get_artifact_repository(self.uri).repo
        # The same on a server, less one request.
        return get_artifact_repository(
            models_client().get_model_version_download_uri(*self.uri.split("/")[1:])
        )


_open_files: ContextVar[ModelFiles | None] = ContextVar("files", default=None)


@contextlib.contextmanager
def model_files(uri: str) -> Iterator[ModelFiles]:
    """Give a model's files. Whatever asks for the same model meanwhile shares them."""
    if (files := _open_files.get()) and files.uri == uri:
        yield files
        return
    with tempfile.TemporaryDirectory() as scratch:
        token = _open_files.set(files := ModelFiles(uri, Path(scratch)))
        try:
            yield files
        finally:
            _open_files.reset(token)


def models_client() -> Any:
    """Return a client that does not spend a request, before each call, on asking if a model is a prompt."""
    client: Any = mlflow.MlflowClient()
    client._raise_if_prompt = lambda name: None
    return client


def download_file(repository: Any, path: str, into: Path) -> Any:
    """Download a file, without the request by which MLflow would ask if it is a folder."""
    repository = copy.copy(repository)
    repository._is_directory = lambda path: False
    # MLflow caches the repository with its threads, for which a forked process would wait for ever.
    with ThreadPoolExecutor(1) as repository.thread_pool:
        return repository.download_artifacts(path, str(into))


@contextlib.contextmanager
def _fetching(uri: str) -> Iterator[None]:
    try:
        with _without_progress_bar():
            yield
    except MlflowException as error:
        if not is_absent(error):
            raise
        raise InputError(f"No model was found at {uri!r}: {error.message}") from error


def is_absent(error: MlflowException) -> bool:
    # MLflow 3.0 gives a missing local file no code of its own.
    return error.error_code in _ABSENT or "[Errno 2]" in error.message


def describe(uri: str) -> Any:
    """Return MLflow's description of a model, without fetching the rest of it."""
    with model_files(uri) as files:
        return read_mlmodel(files.get(layout.MLMODEL), uri)


def _download(repository: Any, part: str, into: Path) -> Any:
    """MLflow would wait out a silent server once for each of a model's files, even after it has raised."""
    # The repository of a model or a run hands the work to that of its storage.
    storage = repository
    while hasattr(storage, "repo"):
        storage = storage.repo
    with _UntilFirstFailure(_DOWNLOADS_AT_ONCE) as storage.thread_pool:
        return repository.download_artifacts(part, str(into))


class _UntilFirstFailure(ThreadPoolExecutor):
    """Threads whose waiting tasks fail as soon as one task has."""

    failure: Exception | None = None

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        def run() -> Any:
            if self.failure:
                raise self.failure
            try:
                return task(*arguments, **keywords)
            except Exception as error:
                self.failure = error
                raise

        return super().submit(run)


@contextlib.contextmanager
def _without_progress_bar() -> Iterator[None]:
    """MLflow's bar writes a line for each file into a job's log, so it is shown only when asked for."""
    unset = _PROGRESS_BAR not in os.environ
    os.environ.setdefault(_PROGRESS_BAR, "false")
    try:
        yield
    finally:
        if unset:
            os.environ.pop(_PROGRESS_BAR, None)


def read_mlmodel(path: Path, uri: str) -> Any:
    """Return MLflow's description of a model, from its ``MLmodel`` file."""
    if not path.is_file():
        raise InputError(
            f"No model was found at {uri!r}: it has no {layout.MLMODEL} file. Give a URI like models:/name/1."
        )
    limits.enforce(
        path.stat().st_size, 16 * limits.YAML_BYTES, f"bytes in {layout.MLMODEL}", "Log the model again."
    )
    try:
        described = mlflow.models.Model.load(str(path))
    except Exception as error:
        raise InputError(f"The {layout.MLMODEL} file of {uri!r} is damaged. Log the model again.") from error
    return described


def our_flavor(described: Any, uri: str) -> dict[str, Any] | None:
    """Return our part of a model's description, or None if the model is not ours."""
    if layout.SETS_FLAVOR in described.flavors:
        raise InputError(
            f"{uri!r} holds only the figures of another library's sets, so it can only be monitored. To "
            "predict, refresh or gate, register a version from the probabilities: mlflow-conformal calibrate "
            "DATA --name NAME."
        )
    if layout.FLAVOR not in described.flavors:
        return None
    flavor = described.flavors[layout.FLAVOR]
    version = flavor.get("format_version") if isinstance(flavor, dict) else None
    if not isinstance(version, int) or not isinstance(flavor.get("parts"), dict):
        raise InputError(f"The {layout.MLMODEL} file of {uri!r} is damaged. Log the model again.")
    if version > layout.VERSION:
        raise InputError(
            f"{uri!r} has format version {version}, and this release reads up to {layout.VERSION}. "
            "Upgrade mlflow-conformal."
        )
    return dict(flavor)
