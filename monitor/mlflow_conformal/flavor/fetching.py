"""Get a logged model's files, or some of them, onto the local disk."""

import contextlib
import hashlib
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import mlflow.artifacts

from mlflow_conformal import watchdog
from mlflow_conformal.flavor import layout
from mlflow_conformal.flavor.addresses import (
    REGISTERED,
    on_disk,
    pin_version,
    refusing_absent,
    version_location,
)
from mlflow_conformal.flavor.pyfunc_base import lasting_folder


@cache
def _downloads() -> Path:
    return lasting_folder().resolve()


def fetch_model(uri: str) -> Path:
    """Return a model's folder, which lasts as long as the process, since a loaded model may still read it.

    A job that loads one model again and again keeps one copy of it.
    """
    with tempfile.TemporaryDirectory(dir=_downloads()) as scratch:
        folder = ModelFiles(uri, Path(scratch)).whole()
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


class ModelFiles:
    """A model's files and folders, each fetched once. Most of a whole model's files are its bundled code."""

    def __init__(self, uri: str, scratch: Path) -> None:
        self.uri, self._scratch = uri, scratch

    def get(self, part: str) -> Path:
        if folder := on_disk(self.uri):
            return folder / part
        if not (local := self._scratch / part).exists():
            with _fetching(self.uri), tempfile.TemporaryDirectory(dir=self._scratch) as aside:
                # Where in that folder it lands depends on the kind of address.
                if (fetched := download(self._location, part, Path(aside))).exists():
                    fetched.rename(local)
        return local

    def whole(self) -> Path:
        with _fetching(self.uri):
            # MLflow would take what follows an @ in a model's name for an alias.
            where = self._location if re.fullmatch("models:/.*@.*/.+", self.uri) else self.uri
            return on_disk(self.uri) or download(where, "", self._scratch)

    @cached_property
    def _location(self) -> str:
        """The address to which a part's name can be added. An alias is read once, as it may move."""
        if not self.uri.startswith("models:/"):
            return self.uri
        if (version := pin_version(self.uri)) is None:
            return str(mlflow.MlflowClient().get_logged_model(self.uri.split("/")[1]).artifact_location)
        return version_location(version)


def download(location: str, part: str, into: Path) -> Path:
    """Download a file or a folder from under an address of artifacts, and return its local path."""
    address, mark, query = location.partition("?")
    source = posixpath.join(address, part) + mark + query if part else location
    # MLflow's bar writes a line for each file into a job's log, so it is shown only when asked for.
    with unless_set({"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}):
        # MLflow 3.0 answers None where later versions raise.
        return Path(mlflow.artifacts.download_artifacts(source, dst_path=str(into)) or into / part)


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


@contextlib.contextmanager
def _fetching(uri: str) -> Iterator[None]:
    what = uri if REGISTERED.fullmatch(uri) else "a model"
    with watchdog.waiting_for(f"MLflow to hand over {what}"), refusing_absent(uri):
        yield


@contextlib.contextmanager
def unless_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Give MLflow settings for a while, but for those that the user has chosen."""
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def describe(uri: str) -> Any:
    """Return MLflow's description of a model, without fetching the rest of it."""
    with model_files(uri) as files:
        return layout.read_mlmodel(files.get(layout.MLMODEL), uri)
