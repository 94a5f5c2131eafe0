"""Where a saved model is: what its URI means, the names of its files, and getting them onto the disk."""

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
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow
import mlflow.artifacts
from mlflow.exceptions import MlflowException

from mlflow_conformal import limits, watchdog
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.base_models import lasting_folder

REGISTERED = re.compile(r"models:/(?P<name>[^/]+?)(?:/(?P<version>[^/]+)|@(?P<alias>[^/@]+))/?")
# A missing alias has a code of its own.
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")
# Of the flavor's entry in MLmodel.
VERSION = 1
FLAVOR = "conformal"
LOADER = "mlflow_conformal.flavor"
SETS_FLAVOR = "conformal_sets"

MLMODEL = "MLmodel"
SPEC = "conformal"
SETS = "sets.json"
CODE = "code"
BASE = "base"
QUANTILE_MODELS = ("lower", "upper")


def pin_version(uri: str) -> str | None:
    """Return the URI by number of the version that ``uri`` means now; None if it is not of a version."""
    if (parts := REGISTERED.fullmatch(uri)) is None:
        return None
    name, version = parts["name"], parts["version"]
    with refusing_absent(uri):
        if parts["alias"]:
            version = mlflow.MlflowClient().get_model_version_by_alias(name, parts["alias"]).version
        elif not version.isdecimal():
            newest = mlflow.MlflowClient().get_registered_model(name).latest_versions or ()
            staged = [each for each in newest if version.lower() in ("latest", each.current_stage.lower())]
            if not staged:
                raise InputError(f"No model was found at {uri!r}: {name!r} has no such version.")
            version = max(int(each.version) for each in staged)
    return f"models:/{name}/{version}"


def in_unity_catalog(registry: str | None = None) -> bool:
    return str(registry or mlflow.get_registry_uri()).partition(":")[0] == "databricks-uc"


def version_location(version: str) -> str:
    """Return the address of a version's files, given its URI by number."""
    # These registries hand out the keys to a version's storage only when it is asked for by name.
    if mlflow.get_registry_uri().startswith(("databricks", "uc:")):
        return version
    return str(mlflow.MlflowClient().get_model_version_download_uri(*version.split("/")[1:]))


def is_absent(error: MlflowException) -> bool:
    """Whether an error says that the thing asked for does not exist."""
    return error.error_code in _ABSENT


@contextlib.contextmanager
def refusing_absent(uri: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        # MLflow 3.0 gives a missing local file no code of its own.
        if not (is_absent(error) or "[Errno 2]" in error.message):
            raise
        raise InputError(f"No model was found at {uri!r}: {error.message}") from error


def on_disk(uri: str) -> Path | None:
    if (address := urlsplit(uri)).scheme == "file":
        return Path(url2pathname(address.path)).absolute()
    # One letter is a drive.
    return Path(uri).absolute() if len(address.scheme) < 2 else None


def read_mlmodel(path: Path, uri: str) -> Any:
    """Return MLflow's description of a model, from its ``MLmodel`` file."""
    if not path.is_file():
        raise InputError(
            f"No model was found at {uri!r}: it has no {MLMODEL} file. Give a URI like models:/name/1."
        )
    limits.enforce(path.stat().st_size, 16 * limits.YAML_BYTES, f"bytes in {MLMODEL}", "Log the model again.")
    try:
        return mlflow.models.Model.load(str(path))
    except Exception as error:
        raise InputError(f"The {MLMODEL} file of {uri!r} is damaged. Log the model again.") from error


def our_flavor(described: Any, uri: str) -> dict[str, Any] | None:
    """Return our part of a model's description, or None if the model is not ours."""
    if SETS_FLAVOR in described.flavors:
        raise InputError(
            f"{uri!r} holds only the figures of another library's sets, so it can only be monitored. To "
            "predict, refresh or gate, register a version from the probabilities: mlflow-conformal calibrate "
            "DATA --name NAME."
        )
    if FLAVOR not in described.flavors:
        return None
    flavor = described.flavors[FLAVOR]
    version = flavor.get("format_version") if isinstance(flavor, dict) else None
    parts = flavor.get("parts") if isinstance(version, int) else None
    if not (version and isinstance(parts, dict) and all(isinstance(each, dict) for each in parts.values())):
        raise InputError(f"The {MLMODEL} file of {uri!r} is damaged. Log the model again.")
    if version > VERSION:
        raise InputError(
            f"{uri!r} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade mlflow-conformal."
        )
    return dict(flavor)


@cache
def _downloads() -> Path:
    return lasting_folder().resolve()


def fetch_model(uri: str) -> Path:
    """Return a model's folder, which lasts as long as the process, since a loaded model may still read it.

    A job that loads one model again and again keeps one copy of it.
    """
    with tempfile.TemporaryDirectory(dir=_downloads()) as scratch:
        folder = ModelFiles(uri, Path(scratch)).whole()
        if not (folder.is_relative_to(scratch) and (folder / MLMODEL).is_file()):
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
        return read_mlmodel(files.get(MLMODEL), uri)
