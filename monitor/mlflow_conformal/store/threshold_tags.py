"""Publishing corrected thresholds beside a version, where a served model finds them."""

from datetime import UTC, datetime

from mlflow_conformal import limits, names
from mlflow_conformal.errors import JobError
from mlflow_conformal.flavor.following import TAG_LENGTH, Published, newest, read_copies, schedule_of
from mlflow_conformal.model.adaptation import Schedule, in_force
from mlflow_conformal.store.connection import client
from mlflow_conformal.store.databricks import (
    UNITY_ADAPTED_GROUPS,
    UNITY_TAG_LENGTH,
    in_unity_catalog,
    tag_key,
)
from mlflow_conformal.store.registry import ModelRef, known_version, tag_of, version_ref

_ATTEMPTS = 8


def require_room(groups: int) -> None:
    """Refuse, before a job writes anything, more groups than the registry can hold thresholds for."""
    if in_unity_catalog():
        remedy = "A version holds 50 tags there. Calibrate with fewer, or leave out --adapt."
        limits.enforce(groups, UNITY_ADAPTED_GROUPS, "groups under adapt in Unity Catalog", remedy)


def publish_thresholds(ref: ModelRef, schedule: Schedule, sequence: int) -> None:
    """Make ``schedule`` the version's, unless it already is, or one with a higher ``sequence`` is there.

    MLflow cannot set a tag on a condition, so a job that stalls before its write may replace a newer
    schedule. Hence there are two copies, with a fresh look before each: the stalled job spoils only one, and
    readers take the newer.
    """
    if ref.version is None or not (schedule or read_copies(known_version(ref))):
        return
    registry, now = client(), datetime.now(UTC)
    version = registry.get_model_version(ref.name, ref.version)
    if version_ref(version, ref.key).identity != ref.identity:
        # The version was deleted, and another has its number.
        return
    ours = Published.of(version, _still_needed(schedule, now), sequence)
    for _ in range(_ATTEMPTS):
        copies = read_copies(version)
        wanted = _to_keep(newest(copies), ours, now)
        if not (stale := [key for key in names.TAGS_THRESHOLD if copies.get(key) != wanted]):
            return
        # The worse copy goes first, so that readers always have a whole one.
        key = min(stale, key=lambda key: each.sequence if (each := copies.get(key)) else -1)
        for name, text in wanted.as_tags(key, UNITY_TAG_LENGTH if in_unity_catalog() else TAG_LENGTH).items():
            if tag_of(version, name) != text:
                registry.set_model_version_tag(ref.name, ref.version, tag_key(name), text)
        version = registry.get_model_version(ref.name, ref.version)
    raise JobError(f"The threshold of {ref.title} kept changing while this job published it. Run it again.")


def _to_keep(stored: Published | None, ours: Published, now: datetime) -> Published:
    if stored and (stored.sequence > ours.sequence or _still_needed(stored.schedule, now) == ours.schedule):
        return stored
    return ours


def published_thresholds(ref: ModelRef) -> Schedule:
    """Return the thresholds that a version is served with under ``adapt``."""
    return () if ref.version is None else schedule_of(client().get_model_version(ref.name, ref.version))


def _still_needed(schedule: Schedule, now: datetime) -> Schedule:
    current = in_force(schedule, now)
    return tuple(each for each in schedule if each is current or each.since > now)
