import pytest

from mlflow_conformal.store.description import (
    described,
    fitted,
    run_description,
    with_block,
    with_verdict,
)
from tests.support.descriptions import without_blocks


def test_a_block_is_replaced_in_place_and_other_text_stays():
    text = with_block(with_block("Before.", "a", "one"), "b", "other") + "\nAfter."
    assert with_block(text, "a", "two") == text.replace("one", "two")


def test_a_status_goes_above_the_gates_decisions():
    text = described(with_block("Ours.", "gate", "decisions"), {"status:default": status("health")}, "m")
    assert text.index("Ours.") < text.index("health") < text.index("decisions")


def test_text_after_a_marker_that_lost_its_partner_is_kept():
    damaged = with_block("", "a", "one").replace("<!-- /conformal:a -->", "The owner's note.")
    mended = with_block(with_block(damaged, "a", "two"), "a", "three")
    assert mended.startswith(damaged)
    assert ("two" in mended, "three" in mended) == (False, True)


def status(stream, verdict="Healthy"):
    return (
        f"**Conformal monitor, stream {stream}: {verdict}** as of 3 Jun 2025, 06:00 UTC\n\n{'Details. ' * 60}"
    )


def written(text, *blocks):
    left_out = []
    for marker, markdown in blocks:
        text, gone = fitted(with_block(text, marker, markdown), marker)
        left_out += gone
    return text, left_out


def test_blocks_are_cut_to_their_verdict_before_any_is_dropped():
    gate = "**Gate decisions**\n\n- [champion: pass](a), today\n" + "- [champion: fail](b), earlier\n" * 9
    text, left_out = written("Ours.", ("gate", gate), *((f"status:{n}", status(n)) for n in range(20)))
    assert (left_out, text.count(": Healthy**")) == ([], 20) and len(text) <= 5_000
    assert text.startswith("Ours.\n\n") and status(19).strip() in text and "champion: pass" in text


def test_an_alert_keeps_its_place_whatever_comes_later():
    blocks = [(f"status:{n}", status(n, "Healthy" if n else "Alert (critical)")) for n in range(30)]
    text, left_out = written("x" * 4_600, *blocks)
    assert text.startswith("x" * 4_600) and len(text) <= 5_000 and len(left_out) == 28
    assert "stream 0: Alert (critical)" in text and "stream 29: Healthy" in text


@pytest.mark.parametrize(("before", "after"), [("x" * 4_990, ""), ("", "é" * 4_990), ("x" * 6_000, "y")])
def test_a_status_that_no_longer_fits_is_not_left_standing_and_the_owners_text_is_whole(before, after):
    stale = "\n\n".join(filter(None, [with_block(before, "status:a", status("a")), after]))
    text, left_out = written(stale, ("status:a", status("a", "Alert (critical)")))
    assert (text, left_out) == ("\n\n".join(filter(None, [before, after])), ["status:a"])


def test_the_gravest_stream_leads_and_text_between_the_blocks_stays_in_place():
    text = with_block("", "status:a", status("a")) + "\n\nBetween."
    later = {"b": "Waiting for labels", "c": "Alert (warning)", "d": "Alert (critical)", "e": "Below target"}
    for stream, verdict in later.items():
        text = described(text, {f"status:{stream}": status(stream, verdict)}, "m")
    assert sorted("abcde", key=lambda stream: text.index(f"stream {stream}:")) == list("dceba")
    assert (text.splitlines()[0], without_blocks(text)) == ("Alert (critical)", "Between.")
    mended = described(text, {"status:d": with_verdict(status("d", "Alert (critical)"), "Healthy")}, "m")
    assert mended.splitlines()[0] == "Alert (warning)" and "critical" not in mended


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
    text = described(edit(described("", {"status:a": status("a")}, "m")), {"gate": "**Gate decisions**"}, "m")
    assert (text.splitlines()[0], without_blocks(text)) == (theirs or "Healthy", theirs)
    assert described(text, {}, "m") == text
    assert described(text, {"status:a": "", "gate": ""}, "m") == theirs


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
