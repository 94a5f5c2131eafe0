"""A version's corrected thresholds in its tags, and a thread that follows them for a served model."""

import contextvars
import hashlib
import logging
import math
import os
import threading
import time
import weakref
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.models import Model
from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat, ValidationError

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import fetching
from mlflow_conformal.model.thresholds import Schedule, Threshold, in_force
from mlflow_conformal.names import TAGS_THRESHOLD

VERSION_VARIABLE = "MLFLOW_CONFORMAL_ADAPT"
_PERIOD_VARIABLE = "MLFLOW_CONFORMAL_REFRESH_SECONDS"
_PERIOD = 60.0
_log = logging.getLogger(__name__)
_VERSION = 1
# The most that a version's tag holds in MLflow 3.0.
TAG_LENGTH = 5_000


class _Head(BaseModel):
    """What a tag holds in place of a text that is too long for it. The parts are in ``TAG.1`` and on."""

    format_version: int = _VERSION
    parts: int = Field(0, le=10_000)
    sha256: str = ""


class _StoredThreshold(BaseModel):
    since: AwareDatetime
    values: tuple[FiniteFloat, ...]


class Published(BaseModel):
    """``owner`` tells the version that it was written for from a copy, which gets its tags too."""

    format_version: int = _VERSION
    owner: str
    sequence: int
    thresholds: tuple[_StoredThreshold, ...]

    @classmethod
    def of(cls, version: Any, schedule: Schedule, sequence: int) -> "Published":
        stored = (_StoredThreshold(since=each.since.astimezone(UTC), values=each.values) for each in schedule)
        return cls(owner=_owner(version), sequence=sequence, thresholds=tuple(stored))

    @property
    def schedule(self) -> Schedule:
        return tuple(Threshold(each.since.astimezone(UTC), each.values) for each in self.thresholds)

    def as_tags(self, key: str, length: int = TAG_LENGTH) -> dict[str, str]:
        """Return the tags of one copy, in the order to write them."""
        if len(text := self.model_dump_json()) <= length:
            return {key: text}
        starts = enumerate(range(0, len(text), length), 1)
        parts = {f"{key}.{number}": text[start : start + length] for number, start in starts}
        return {**parts, key: _Head(parts=len(parts), sha256=_digest(text)).model_dump_json()}


def read_copies(version: Any) -> dict[str, Published | None]:
    """Return each copy that was published for a model version, by its tag; None for a damaged one."""
    copies = {key: _read_copy(version, key) for key in TAGS_THRESHOLD if _tag(version, key)}
    if any(each and each.owner != _owner(version) for each in copies.values()):
        # These tags came with the version, and so did any damage among them.
        return {key: each for key, each in copies.items() if each and each.owner == _owner(version)}
    return copies


def newest(copies: dict[str, Published | None]) -> Published | None:
    return max(filter(None, copies.values()), key=lambda each: each.sequence, default=None)


def schedule_of(version: Any) -> Schedule:
    """Return the thresholds that a model version is to be served with."""
    if published := newest(copies := read_copies(version)):
        return published.schedule
    if copies:
        raise InputError(
            f"The tag {next(iter(copies))} of {version.name} v{version.version} is damaged. "
            "Run `monitor --adapt`, which writes it again."
        )
    return ()


def _read_copy(version: Any, key: str) -> Published | None:
    try:
        head = _Head.model_validate_json(text := _tag(version, key))
        if head.format_version > _VERSION:
            raise InputError(
                f"The threshold of {version.name} v{version.version} has format version "
                f"{head.format_version}, and this release reads up to {_VERSION}. Upgrade mlflow-conformal."
            )
        if head.parts:
            text = "".join(_tag(version, f"{key}.{number + 1}") for number in range(head.parts))
        return None if head.parts and _digest(text) != head.sha256 else Published.model_validate_json(text)
    except ValidationError:
        return None


def _tag(version: Any, key: str) -> str:
    # Unity Catalog takes no dot in a key.
    return str(version.tags.get(key) or version.tags.get(key.replace(".", "_"), ""))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _owner(version: Any) -> str:
    # Without the name, since a model can be renamed.
    return f"{version.version}/{version.creation_timestamp}"


@dataclass(eq=False)
class ThresholdFollower:
    """Called, it gives the threshold in force, from the schedule that it last read.

    ``described`` is the loaded model's ``MLmodel``. ``uri`` names its version; without one, the version is
    the only one that was registered from that model.
    """

    described: Model
    uri: str | None = None
    tracking: str = field(default_factory=mlflow.get_tracking_uri, repr=False)
    registry: str = field(default_factory=mlflow.get_registry_uri, repr=False)
    period: float = field(default_factory=lambda: refresh_period())
    schedule: Schedule | None = None
    fault: Exception | None = None
    _version: tuple[str, str, int] | None = None
    _thread: threading.Thread | None = None

    def __call__(self) -> Threshold:
        # A forked or unpickled copy has no thread yet.
        if not (self._thread and self._thread.is_alive()):
            self.start(wait=0)
        if self.schedule is None and isinstance(self.fault, InputError):
            raise InputError(str(self.fault))
        return in_force(self.schedule or (), datetime.now(UTC))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_thread": None, "fault": None}

    def start(self, *, wait: float | None) -> None:
        """Start to follow, and wait so many seconds at most for the first answer."""
        answered = threading.Event()
        arguments = (_follow, weakref.ref(self), self.period, answered)
        # The context holds MLflow's choice of workspace.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._thread.start()
        answered.wait(wait)

    def stop(self) -> None:
        """Let the thread end, which it does anyway once nothing refers to this follower."""
        self._thread = None

    def refresh(self) -> None:
        """Read the schedule again. Whatever goes wrong, the last one stays."""
        try:
            self.schedule, self.fault = schedule_of(self._own_version()), None
        except Exception as error:
            if self.fault is None:
                # Other errors can quote an address with its password.
                cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}."
                _log.error("The published threshold cannot be read, so the last known stays: %s", cause)
            self.fault = error

    def _own_version(self) -> Any:
        client = MlflowClient(self.tracking, self.registry)
        if self._version is None:
            found = self._named(client, self.uri) if self.uri else self._only_version(client)
            self._version = found.name, str(found.version), found.creation_timestamp
            return found
        name, number, created = self._version
        if (found := client.get_model_version(name, number)).creation_timestamp != created:
            raise InputError(f"{name} v{number} was deleted, and is now another model. Load it again.")
        return found

    def _named(self, client: MlflowClient, uri: str) -> Any:
        if (pinned := fetching.pin_version(uri)) is None:
            raise InputError(f"{VERSION_VARIABLE} must name a version, as models:/NAME/VERSION, got {uri!r}.")
        if not self._is_loaded(pinned):
            raise InputError(
                f"{VERSION_VARIABLE} must name the model that is loaded, and {uri!r} is another."
            )
        return client.get_model_version(*pinned.removeprefix("models:/").split("/"))

    def _is_loaded(self, version: str) -> bool:
        with fetching.refusing_absent(version):
            # MLflow takes a file's URL for its path here.
            where = fetching.on_disk(location := fetching.version_location(version)) or location
            return bool(Model.load(where).model_uuid == self.described.model_uuid)

    def _only_version(self, client: MlflowClient) -> Any:
        """MLflow hands a pyfunc its files, and not the name that they were asked for by."""
        if fetching.in_unity_catalog(self.registry):
            raise InputError(
                "adapt needs to know which registered version this model is, and Unity Catalog cannot be "
                f"searched for it. Set {VERSION_VARIABLE}=models:/NAME/VERSION."
            )
        model = self.described
        clues = [
            ("run_id", model.run_id),
            ("source_path", model.model_id and f"models:/{model.model_id}"),
            ("source_path", model.artifact_path),
        ]
        # A filter cannot escape a quote.
        filters = (f"{key} = '{value}'" for key, value in clues if value and "'" not in value)
        alike = {
            (each.name, str(each.version)) for text in filters for each in client.search_model_versions(text)
        }
        own = sorted(each for each in alike if self._is_loaded("models:/{}/{}".format(*each)))
        if len(own) != 1:
            listed = ", ".join(f"{name} v{number}" for name, number in own[:8])
            raise InputError(
                "adapt needs to know which registered version this model is, and the registry has "
                f"{listed or 'none'}. Check MLFLOW_TRACKING_URI, and name the version: set "
                f"{VERSION_VARIABLE}=models:/NAME/VERSION, or give that URI to mlflow_conformal.load_model."
            )
        # Some registries leave the tags out of a search's results.
        return client.get_model_version(*own[0])


def _follow(followed: "weakref.ref[ThresholdFollower]", period: float, answered: threading.Event) -> None:
    """Refresh for as long as the model is in use, and no other thread has taken over."""
    while (follower := followed()) and follower._thread is threading.current_thread():
        follower.refresh()
        del follower
        answered.set()
        time.sleep(period)


def refresh_period() -> float:
    """Return the seconds between a served model's reads of its threshold, and between writes of its log."""
    text = os.environ.get(_PERIOD_VARIABLE)
    try:
        if 0 < (seconds := float(text or _PERIOD)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InputError(f"{_PERIOD_VARIABLE} must be a number of seconds above 0, got {text!r}.")
