"""JSON documents among a run's artifacts, each named by the hash of its content and never changed."""

import hashlib
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from mlflow.exceptions import MlflowException

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.store.connection import client
from mlflow_conformal.store.faults import explain, without_secrets
from mlflow_conformal.store.remedies import MissingHistoryError
from mlflow_conformal.stored import Document, damaged

T = TypeVar("T")
_FOLDER = "history"
RESTATE = "To rebuild the series from its data instead, use --restate."


class DamagedHistoryError(MissingHistoryError):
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
            client().log_artifacts(run_id, folder)
        except OSError as error:
            raise JobError(f"Cannot write the artifacts of run {run_id}: {explain(error)}") from None


def download(run_id: str, path: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # MLflow 3.0 answers None where later versions raise.
        if (fetched := client().download_artifacts(run_id, path, folder)) is None:
            raise FileNotFoundError(f"MLflow could not fetch {path} of run {run_id}")
        return Path(fetched).read_bytes()


class Documents:
    """The documents of one run. ``stage`` names a document, and ``flush`` uploads those staged."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._staged: dict[str, bytes] = {}
        self._read: dict[str, Any] = {}

    def stage(self, kind: Document[T], value: T) -> str:
        data = kind.write(value).encode()
        # The random part keeps a racing job from rewriting, and so for a moment truncating, a file in use.
        name = f"{_digest(data)}-{secrets.token_hex(4)}"
        self._staged[f"{_FOLDER}/{name}.json"], self._read[name] = data, value
        return name

    def flush(self) -> None:
        upload(self.run_id, self._staged)
        self._staged.clear()

    def read(self, kind: Document[T], name: str) -> T:
        if name not in self._read:
            what = f"The monitoring record {_FOLDER}/{name}.json of run {self.run_id}"
            data = self._download(f"{_FOLDER}/{name}.json", what)
            try:
                document = kind.read(data, what)
                if not name.startswith(_digest(data)):
                    raise damaged(what, "its content does not match its name")
            except InputError as error:
                raise DamagedHistoryError(f"{error} {RESTATE}") from None
            self._read[name] = document
        value: T = self._read[name]
        return value

    def _download(self, path: str, what: str) -> bytes:
        try:
            return download(self.run_id, path)
        except (MlflowException, OSError) as error:
            cause = " ".join(without_secrets(str(error)).split())[:200].rstrip(".")
        # MLflow reports a missing file and a failing store alike.
        if any(each.path == path for each in client().list_artifacts(self.run_id, _FOLDER)):
            raise JobError(f"{what} cannot be read: {cause}. It is safe to run the job again.")
        raise DamagedHistoryError(
            f"{what} is missing. Check that this machine reaches the run's artifacts, or restore them from "
            f"a backup. {RESTATE}"
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
