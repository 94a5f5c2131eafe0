import pytest

from mlflow_conformal.store.description import composed, parted, run_description
from tests.support.descriptions import without_blocks


def status(stream, verdict="Healthy"):
    return (
        f"**Conformal monitor, stream {stream}: {verdict}** as of 3 Jun 2025, 06:00 UTC\n\n{'Details. ' * 60}"
    )


def redrawn(text, blocks):
    before, _, after = parted(text)
    return composed(before, blocks, after, leads=True)


def described(text, blocks):
    return redrawn(text, blocks)[0]


def test_a_block_is_replaced_in_place_and_other_text_stays():
    text = described("Before.", {"a": "one", "b": "other"}) + "\n\nAfter."
    assert parted(described(text, {"a": "two", "b": "other"})) == (
        "Before.",
        {"a": "two", "b": "other"},
        "After.",
    )


@pytest.mark.parametrize("place", ["one\n", "two\n", "<!-- conformal:a -->\n", "<!-- /conformal:a -->\n"])
def test_a_note_is_kept_wherever_it_is_typed(place):
    text = described("", {"a": "one\n\ntwo", "b": "other"}).replace(place, f"{place}Ask Ada.\n")
    for _ in range(2):
        text = described(text, {"a": "three"})
        assert (without_blocks(text), parted(text)[1]) == ("Ask Ada.", {"a": "three"})


def test_a_line_of_ours_that_somebody_has_added_to_is_kept():
    text = described("", {"a": "one\n\ntwo"}).replace("two", "two, says Ada")
    assert without_blocks(described(text, {"a": "three"})) == "two, says Ada"


def test_text_after_a_marker_that_lost_its_partner_is_kept():
    damaged = described("", {"a": "one"}).replace("<!-- /conformal:a -->", "The owner's note.")
    mended = described(described(damaged, {"a": "two"}), {"a": "three"})
    assert mended.startswith(damaged)
    assert ("two" in mended, "three" in mended) == (False, True)


def test_blocks_are_cut_to_their_verdict_before_any_is_dropped():
    gate = "**Gate decisions**\n\n- [champion: pass](a), today\n" + "- [champion: fail](b), earlier\n" * 9
    text, left_out = redrawn("Ours.", {f"status:{n}": status(n) for n in range(20)} | {"gate": gate})
    assert (left_out, text.count(": Healthy**")) == ([], 20) and len(text) <= 5_000
    assert text.startswith("Ours.\n\n") and status(0).strip() in text and "champion: pass" in text


def test_the_first_block_keeps_its_place_whatever_comes_later():
    blocks = {f"status:{n}": status(n, "Healthy" if n else "Alert (critical)") for n in range(30)}
    text, left_out = redrawn("x" * 4_600, blocks)
    assert text.startswith("x" * 4_600) and len(text) <= 5_000 and len(left_out) == 28
    assert "stream 0: Alert (critical)" in text


@pytest.mark.parametrize(("before", "after"), [("x" * 4_990, ""), ("", "é" * 4_990), ("x" * 6_000, "y")])
def test_a_status_that_no_longer_fits_is_not_left_standing_and_the_owners_text_is_whole(before, after):
    stale = "\n\n".join(filter(None, [before, composed("", {"status:a": status("a")}, "")[0], after]))
    text, left_out = redrawn(stale, {"status:a": status("a", "Alert (critical)")})
    assert (text, left_out) == ("\n\n".join(filter(None, [before, after])), ["status:a"])


@pytest.mark.parametrize(
    ("edit", "theirs"),
    [
        (lambda text: text, ""),
        (lambda text: f"Mine.\n\n{text}", "Mine."),
        (lambda text: f"Not {text}", "Not Healthy"),
        (lambda text: text.replace("Healthy", "Healthy, I think", 1), "Healthy, I think"),
    ],
)
def test_the_first_line_is_never_a_marker_and_one_that_somebody_edited_is_kept(edit, theirs):
    blocks = {"status:a": status("a"), "gate": "**Gate decisions**"}
    text = described(edit(described("", {"status:a": status("a")})), blocks)
    assert (text.splitlines()[0], without_blocks(text)) == (theirs or "Healthy", theirs)
    assert described(text, blocks) == text
    assert described(text, {}) == theirs


OLD_NOTE = "**Healthy** · [Open the report](#/a?b=c) · [Model version: m v1](#/d)\n\nm v1 is healthy."


@pytest.mark.parametrize(
    ("before", "theirs"),
    [
        ("", ""),
        ("Ask Ada.", "Ask Ada."),
        (OLD_NOTE, ""),
        (f"{OLD_NOTE}\n\nAsk Ada.", "Ask Ada."),
        (f"Ask Ada.\n\n{OLD_NOTE}", "Ask Ada."),
        ("x" * 7_000, "x" * 7_000),
    ],
    ids=range(6),
)
def test_a_runs_description_keeps_peoples_text_and_replaces_ours(before, theirs):
    text = before
    for note in ("**First**", "**Second**"):
        text = run_description({"mlflow.note.content": text}, note)
    assert without_blocks(text) == theirs
    assert ("First" in text, "Second" in text) == (False, len(theirs) < 5_000)
