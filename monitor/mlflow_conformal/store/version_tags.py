"""A version's tags: the corrected thresholds that a served model reads, and those a copy must not keep."""

from datetime import UTC, datetime
from functools import partial

from mlflow_conformal import limits, names
from mlflow_conformal.errors import JobError
from mlflow_conformal.flavor.following import TAG_LENGTH, Published, newest, read_copies, schedule_of
from mlflow_conformal.model.thresholds import Schedule, in_force
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.connection import client, try_to_write
from mlflow_conformal.store.decisions import outcome_tag
from mlflow_conformal.store.description import GATE, composed, parted
from mlflow_conformal.store.hosting import UNITY_ADAPTED_GROUPS, UNITY_TAG_LENGTH, in_unity_catalog, tag_key
from mlflow_conformal.store.registry import (
    ModelRef,
    has_copied_tags,
    known_version,
    own_mark,
    set_version_tags,
    tag_of,
    version_ref,
)

_ATTEMPTS = 8
_OF_A_STREAM = (names.TAG_STATUS, names.TAG_ALERTS, names.TAG_SERIES_RUN)
_OF_THE_GATE = (names.TAG_GATE, names.TAG_GATE_RUN)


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


def disown_copy(ref: ModelRef) -> None:
    """Take from a copy what our jobs said of its original. What says how the model was made is still true."""
    if ref.is_copy:
        try_to_write(f"the page of the copy {ref.title}", partial(_disown, ref))


def _disown(ref: ModelRef) -> None:
    version = known_version.afresh(ref)
    if not has_copied_tags(version):
        return
    # Its own status is drawn again by this job. An earlier release may have gated the copy itself.
    catalog, decided = find_catalog(ref.name), f"tags.`{outcome_tag(ref)}` != ''"
    is_gated = catalog and client().search_runs([catalog.experiment_id], decided, max_results=1)
    before, blocks, after = parted(version.description or "")
    if (own := {GATE: blocks[GATE]} if is_gated and GATE in blocks else {}) != blocks:
        client().update_model_version(ref.name, ref.version, composed(before, own, after, leads=True)[0])
    starts = tuple(map(tag_key, (*_OF_A_STREAM, *(() if is_gated else _OF_THE_GATE))))
    theirs = [tag for tag in version.tags if tag.startswith(starts)]
    set_version_tags(ref, {**dict.fromkeys(theirs), names.TAG_OWNER: own_mark(version)})
