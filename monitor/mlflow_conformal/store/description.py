"""Our blocks in the description of a model, a version or a run, in the room that people's text leaves."""

import re
from collections.abc import Mapping

from mlflow_conformal import names
from mlflow_conformal.store.connection import add_note, client
from mlflow_conformal.store.migrations.first_release import without_unmarked_note
from mlflow_conformal.store.registry import ModelRef, read_version

# MySQL and PostgreSQL refuse a longer one.
LONGEST = 5_000
_BLOCK = re.compile(r"<!-- conformal:(.+?) -->((?s:(?!<!-- conformal:).)*?)<!-- /conformal:\1 -->")
# A status's verdict, or the gate's heading with its latest decision.
_GIST = re.compile(r"\s*(.*(?:\s+- \[.*)?)")
_VERDICT = re.compile(r"^(\s*\*\*Conformal monitor[^*\n]*: )([^*:\n]+)(?=\*\*)")
_AS_OF, _LAST_FOUND = "** as of", "** · its last findings, as of"
_GRAVEST_FIRST = ("Alert (critical)", "Alert", "Below target", "", "Healthy", "Replaced")
# The marker repeats the line, so a line that somebody has edited is theirs, and stays.
_LEAD = re.compile(
    r"^(.+)\r?\n\r?\n<!-- conformal-lead: \1 -->\s*|\s*<!-- conformal-lead: .* -->", re.MULTILINE
)


def set_description_block(ref: ModelRef, marker: str, markdown: str) -> None:
    """Put a marked block into a version's description, or remove it if empty. People's text stays."""
    if ref.version is None:
        return
    current = read_version(ref).description or ""
    if (updated := described(current, {marker: markdown}, ref.title)) != current:
        client().update_model_version(ref.name, ref.version, updated)


def described(text: str, blocks: Mapping[str, str], title: str, *, is_version: bool = True) -> str:
    """Return the description of ``title`` with ``blocks`` in it: the gravest first, and within the limit."""
    text = _LEAD.sub("", text)
    for marker, markdown in blocks.items():
        text = with_block(text, marker, markdown)
    text, newest = _in_order(text), next(reversed(list(blocks)), "")
    text, left_out = fitted(text, newest, LONGEST - len(_lead(text)))
    if left_out:
        add_note(
            f"The description of {title} holds {LONGEST:,} characters, and has no room for "
            f"{', '.join(left_out)}. The tags and the runs are complete."
        )
    return (_lead(text) if is_version else "") + text


def run_description(tags: Mapping[str, str], markdown: str) -> str:
    """Return a series run's description with ``markdown`` as our part of it."""
    text = tags.get(names.TAG_RUN_DESCRIPTION, "")
    if "run" not in blocks_in(text):
        theirs = without_unmarked_note(text)
        # MLflow folds a run's description to four lines, and ours has the links.
        text = "\n\n".join(filter(None, [with_block("", "run", markdown), theirs]))
    return fitted(with_block(text, "run", markdown), "run")[0]


def blocks_in(text: str) -> dict[str, str]:
    return {block[1]: block[2].strip() for block in _BLOCK.finditer(text)}


def status_marker(stream: str) -> str:
    return f"status:{names.slug(stream)}"


def with_verdict(status: str, word: str) -> str:
    """Return a stream's status block with another word for how it stands."""
    status = _VERDICT.sub(lambda found: found[1] + word, status.replace(_LAST_FOUND, _AS_OF, 1))
    # The date is that of the last job, and must not pass for when the version was replaced.
    return status.replace(_AS_OF, _LAST_FOUND, 1) if word == "Replaced" else status


def with_block(text: str, marker: str, markdown: str) -> str:
    """Return text with the block named ``marker`` replaced, removed, or added after the owner's text."""
    opening, closing = f"<!-- conformal:{marker} -->", f"<!-- /conformal:{marker} -->"
    block = f"{opening}\n\n{markdown.strip()}\n\n{closing}" if markdown else ""
    # The last pair, so that an owner's text after a marker whose partner they deleted is never swallowed.
    end = text.rfind(closing)
    start = text.rfind(opening, 0, max(end, 0))
    if start < 0:
        return "\n\n".join(filter(None, [text, block]))
    before, after = text[:start], text[text.find(closing, start) + len(closing) :]
    if block:
        return before + block + after
    return before.removesuffix("\n\n") + after if before else after.removeprefix("\n\n")


def fitted(text: str, newest: str, limit: int = LONGEST) -> tuple[str, list[str]]:
    """Return text within the limit, and the markers of the blocks that had to go.

    Blocks are cut to their gist, and only then dropped. Alerts go last, and ``newest`` last of its kind.
    """
    blocks = sorted(
        _BLOCK.finditer(text),
        key=lambda block: (
            ": Alert" in _gist(block[2]),
            block[1] in ("gate", "replaced"),
            block[1] == newest,
        ),
    )
    for block in blocks:
        if len(text) > limit:
            text = with_block(text, block[1], _gist(block[2]))
    left_out = []
    for block in blocks:
        if len(text) > limit:
            text = with_block(text, block[1], "")
            left_out.append(block[1])
    return text, left_out


def _in_order(text: str) -> str:
    """Let the blocks change places, so that the person on call reads first what they came for."""
    ordered = iter(sorted(_BLOCK.finditer(text), key=_place))
    return _BLOCK.sub(lambda _: next(ordered)[0], text)


def _place(block: re.Match[str]) -> tuple[int, int]:
    if not (verdict := _VERDICT.match(block[2])):
        return {"replaced": 0, "gate": 3}.get(block[1], 2), 0
    word = verdict[2]
    named = (place for place, start in enumerate(_GRAVEST_FIRST) if start and word.startswith(start))
    return 1, next(named, _GRAVEST_FIRST.index(""))


def _lead(text: str) -> str:
    """Return a plain line to go before a block, as the table of versions shows the first line as it is."""
    if not (first := _BLOCK.match(text)):
        return ""
    found = _VERDICT.match(first[2]) or re.match(r"(\s*\*\*)([\w .]+)\*\*", first[2])
    line = found[2] if found else "Notes"
    return f"{line}\n\n<!-- conformal-lead: {line} -->\n\n"


def _gist(markdown: str) -> str:
    return str(_GIST.findall(markdown)[0]).strip()
