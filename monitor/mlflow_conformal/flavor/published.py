"""A version's corrected thresholds, as its tags hold them for a served model to read."""

import hashlib
from datetime import UTC
from typing import Any

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat, ValidationError

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.layout import THRESHOLD_TAGS
from mlflow_conformal.model.adaptation import Schedule, Threshold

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
    held = (key for key in THRESHOLD_TAGS if _tag(version, key))
    copies = {key: _read_copy(version, key) for key in held}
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
