"""A version made by "Promote model", which gets the tags and the description of its original."""

from functools import partial

from mlflow_conformal import names
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.connection import client, try_to_write
from mlflow_conformal.store.databricks import tag_key
from mlflow_conformal.store.decisions import outcome_tag
from mlflow_conformal.store.description import GATE, composed, parted
from mlflow_conformal.store.registry import (
    ModelRef,
    has_copied_tags,
    known_version,
    own_mark,
    set_version_tags,
)

_OF_A_STREAM = (names.TAG_STATUS, names.TAG_ALERTS, names.TAG_SERIES_RUN)
_OF_THE_GATE = (names.TAG_GATE, names.TAG_GATE_RUN)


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
