"""A version made by "Promote model", which gets the tags and the description of its original."""

from functools import partial

from mlflow_conformal import names
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.connection import client, try_to_write
from mlflow_conformal.store.databricks import tag_key
from mlflow_conformal.store.decisions import outcome_tag
from mlflow_conformal.store.description import GATE, composed, parted, status_marker
from mlflow_conformal.store.registry import (
    ModelRef,
    has_copied_tags,
    known_version,
    own_mark,
    set_version_tags,
    tag_of,
)

_OF_A_STREAM = (names.TAG_STATUS, names.TAG_ALERTS, names.TAG_SERIES_RUN)
_OF_THE_GATE = (names.TAG_GATE, names.TAG_GATE_RUN)


def disown_copy(ref: ModelRef) -> None:
    """Take from a copy what our jobs said of its original. What says how the model was made is still true."""
    if ref.is_copy:
        try_to_write(f"the page of the copy {ref.title}", partial(_disown, ref))


def _disown(ref: ModelRef) -> None:
    streams, is_gated = _own_streams(ref), _is_gated(ref)
    version = known_version.afresh(ref)
    if not has_copied_tags(version):
        return
    # An earlier release, or a job on another stream, may have written the copy's own already.
    streams = {
        stream: run_id
        for stream, run_id in streams.items()
        if tag_of(version, names.stream_tag(names.TAG_SERIES_RUN, stream)) == run_id
    }
    own_tags = {tag_key(names.stream_tag(tag, stream)) for tag in _OF_A_STREAM for stream in streams}
    own_tags |= set(map(tag_key, _OF_THE_GATE if is_gated else ()))
    text = version.description or ""
    before, blocks, after = parted(text)
    own = {each: blocks[each] for each in blocks if each in (*map(status_marker, streams), GATE * is_gated)}
    if own != blocks:
        client().update_model_version(ref.name, ref.version, composed(before, own, after, leads=True)[0])
    starts = tuple(map(tag_key, (*_OF_A_STREAM, *_OF_THE_GATE)))
    theirs = [tag for tag in version.tags if tag.startswith(starts) and tag not in own_tags]
    set_version_tags(ref, {**dict.fromkeys(theirs), names.TAG_OWNER: own_mark(version)})


def _own_streams(ref: ModelRef) -> dict[str, str]:
    return {series.stream: series.run_id for series in runs.version_series(ref)}


def _is_gated(ref: ModelRef) -> bool:
    decided = f"tags.`{outcome_tag(ref)}` != ''"
    catalog = find_catalog(ref.name)
    return bool(catalog and client().search_runs([catalog.experiment_id], decided, max_results=1))
