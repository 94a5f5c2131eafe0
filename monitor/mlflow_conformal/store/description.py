"""Our blocks in the description of a model, a version or a run, in the room that people's text leaves."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.store.catalog import Catalog
from mlflow_conformal.store.connection import add_note, client, is_refusal, unless_absent
from mlflow_conformal.store.hosting import tag_key
from mlflow_conformal.store.migrations import without_unmarked_note
from mlflow_conformal.store.registry import ModelRef, known_version, set_version_tags, version_ref

# MySQL and PostgreSQL refuse a longer one.
LONGEST = 5_000
GATE = "gate"
_BLOCK = re.compile(r"<!-- conformal:(.+?) -->((?s:(?!<!-- conformal:).)*?)<!-- /conformal:\1 -->")
# A block lists a hash of each line that we wrote, so any other line in it is somebody's.
_OUR_LINES = re.compile(r"<!-- conformal-lines:([ 0-9a-f]*) -->")
# A block's heading, with the gate's latest decision.
_GIST = re.compile(r"\s*(.*(?:\s+- \[.*)?)")
# The marker repeats the line, so a line that somebody has edited is theirs, and stays.
_LEAD = re.compile(
    r"^(.+)\r?\n\r?\n<!-- conformal-lead: \1 -->\s*|\s*<!-- conformal-lead: .* -->", re.MULTILINE
)
_HEADING = re.compile(r"\*\*(?:Conformal monitor[^*\n]*: )?([^*\n]+)\*\*")


def status_marker(stream: str) -> str:
    return f"status:{names.slug(stream)}"


def parted(text: str) -> tuple[str, dict[str, str], str]:
    """Return people's text from before our blocks, the blocks by marker, and people's other text."""
    before, *rest = _BLOCK.split(_LEAD.sub("", text))
    blocks, after = {}, []
    for marker, content, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        ours, theirs = [], []
        listed = _OUR_LINES.search(content)
        for line in _OUR_LINES.sub("", content).splitlines():
            is_ours = listed is None or _hash(line) in listed[1].split()
            if is_ours or not line.strip():
                ours.append(line)
            if not is_ours:
                theirs.append(line)
        blocks[marker] = re.sub(r"\n{3,}", "\n\n", "\n".join(ours)).strip()
        after += [re.sub(r"\n{3,}", "\n\n", "\n".join(theirs)).strip(), following.strip()]
    return before.rstrip() if rest else before, blocks, paragraphs(*after)


def composed(
    before: str, blocks: Mapping[str, str], after: str, *, leads: bool = False
) -> tuple[str, list[str]]:
    """Return a description within the limit, and the markers of the blocks that had to go.

    From the last one up, blocks are cut to their gist, and only then dropped. If it ``leads``, the first
    line is plain, as the table of versions shows that line as it is.
    """
    kept, left_out = {marker: markdown.strip() for marker, markdown in blocks.items() if markdown}, []

    def text() -> str:
        heading = _HEADING.match(next(iter(kept.values()))) if kept and leads and not before else None
        lead = f"{heading[1]}\n\n<!-- conformal-lead: {heading[1]} -->" if heading else ""
        return paragraphs(before, lead, *(_marked(*each) for each in kept.items()), after)

    for marker in reversed(kept):
        if len(text()) > LONGEST:
            kept[marker] = _GIST.findall(kept[marker])[0].strip()
    while kept and len(text()) > LONGEST:
        left_out.append(kept.popitem()[0])
    return text(), left_out


def _marked(marker: str, markdown: str) -> str:
    hashes = " ".join(_hash(line) for line in markdown.splitlines() if line.strip())
    ending = f"<!-- conformal-lines: {hashes} --><!-- /conformal:{marker} -->"
    return f"<!-- conformal:{marker} -->\n\n{markdown}\n\n{ending}"


def _hash(line: str) -> str:
    return hashlib.sha256(line.strip().encode(errors="replace")).hexdigest()[:5]


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _described(text: str, blocks: Mapping[str, str], title: str, *, leads: bool) -> str:
    before, _, after = parted(text)
    text, left_out = composed(before, blocks, after, leads=leads)
    if left_out:
        add_note(
            f"The description of {title} holds {LONGEST:,} characters, and has no room for "
            f"{', '.join(left_out)}. The tags and the runs are complete."
        )
    return text


def run_description(tags: Mapping[str, str], markdown: str) -> str:
    """Return a series run's description with ``markdown`` as our part of it."""
    before, blocks, after = parted(tags.get(names.TAG_RUN_DESCRIPTION, ""))
    if not blocks:
        # MLflow folds a run's description to four lines, and ours has the links.
        before, after = "", without_unmarked_note(before)
    return composed(before, {"run": markdown}, after)[0]


def describe_version(
    catalog: Catalog, number: str, blocks: Mapping[str, str], tags: Mapping[str, str | None]
) -> None:
    """Give a version these blocks and no others, but for the gate's, and these tags. It may be gone."""
    if (version := unless_absent(client().get_model_version, catalog.name, number)) is None:
        return
    ref, text = version_ref(version, catalog.key), version.description or ""
    _rewrite(ref, text, {**blocks, GATE: parted(text)[1].get(GATE, "")})
    set_version_tags(ref, tags, known_version.note(version, ref))


def set_gate_block(ref: ModelRef, markdown: str) -> None:
    text = known_version.afresh(ref).description or ""
    _rewrite(ref, text, parted(text)[1] | {GATE: markdown})


def _rewrite(ref: ModelRef, text: str, blocks: Mapping[str, str]) -> None:
    if (updated := _described(text, blocks, ref.title, leads=True)) != text:
        client().update_model_version(ref.name, ref.version, updated)


def is_described(model: Any, blocks: Mapping[str, str], tags: Mapping[str, str]) -> bool:
    """Whether a registered model has some tags, and some blocks or as much of them as there is room for."""
    text = model.description or ""
    before, present, after = parted(text)
    has_tags = all(model.tags.get(tag_key(key)) == value for key, value in tags.items())
    return has_tags and composed(before, {"model": "", **present, **blocks}, after)[0] == text


def describe_model(name: str, blocks: Mapping[str, str], tags: Mapping[str, str]) -> None:
    # Read at the last moment, since somebody may be editing it.
    model = client().get_registered_model(name)
    text = model.description or ""
    try:
        for key, value in zip(map(tag_key, tags), tags.values(), strict=True):
            if model.tags.get(key) != value:
                client().set_registered_model_tag(name, key, value)
        if (updated := _described(text, blocks, name, leads=False)) != text:
            client().update_registered_model(name, updated)
    except MlflowException as error:
        if not is_refusal(error):
            raise
        add_note(
            f"This account may not edit the model {name}, so its tags and description are out of date. "
            "Run `mlflow-conformal status --update-tags` from one that may."
        )
