"""JSON documents among a run's artifacts, each named by the hash of its content and never changed.

Each file costs a request. So a small commit holds its new documents inside itself, and one more file has
copies of those that the next job will want. A copy counts only if it has the right hash.
"""

import hashlib
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mlflow.exceptions import MlflowException

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.store import schema
from mlflow_conformal.store.connection import ReadOnce, client
from mlflow_conformal.store.entries import Commit
from mlflow_conformal.store.faults import explain, without_secrets
from mlflow_conformal.store.remedies import MissingHistoryError
from mlflow_conformal.stored import Document, damaged

T = TypeVar("T")
_FOLDER = "history"
_COPIES = f"{_FOLDER}/recent.jsonl"
_HASH_LENGTH = 24
_COPIED_BYTES = 8 * 2**20
_ENCLOSED_BYTES = 2**19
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
        if (fetched := client().download_file(run_id, path, Path(folder))) is None:
            raise FileNotFoundError(f"MLflow could not fetch {path} of run {run_id}")
        return Path(fetched).read_bytes()


def located(name: str, commit: str) -> str:
    """Return the whole name of a document that ``commit`` names. ``HASH@`` is one that is inside it."""
    return name + commit if name.endswith("@") else name


def enclosing_commit(name: str) -> str:
    """Return the commit that a document is inside, or "" if it is a file."""
    return name.partition("@")[2]


@ReadOnce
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
            cause = " ".join(without_secrets(str(error)).split())[:200].rstrip(".")
        # MLflow reports a missing file and a failing store alike.
        if any(each.path == path for each in client().list_artifacts(self.run_id, _FOLDER)):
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
