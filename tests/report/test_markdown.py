import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlflow_conformal.pages.descriptions import status_block
from mlflow_conformal.report.style import escape
from tests.support import views
from tests.support.markup import Parsed

RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = (
    "# x",
    "- x",
    "+ x",
    "1. x",
    "12) x",
    "> x",
    "---",
    "`x`",
    "~~x~~",
    "*x*",
    "a__b__ c",
    "&amp;",
    "x\\",
)


def block_of(view):
    return status_block(views.health_of(view))


def shown(markdown):
    page = Parsed(RENDERER.render(markdown))
    return page, page.text.replace("\u2060", "")


@pytest.mark.parametrize("name", [*views.AWKWARD_NAMES, *MARKUP])
def test_a_name_stays_text_in_a_paragraph_and_in_a_cell(name):
    page, text = shown(escape(name))
    assert (page.tags, text) == (["p"], name)
    page, _ = shown(f"| a | b |\n|---|---|\n| {escape(name)} | end |")
    assert [cell.replace("\u2060", "") for cell in page.rows[1]] == [name, "end"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("ab1 \n\\`*_[]()<>!#+-=.|~$&;:@/", min_size=1).filter(str.strip))
def test_any_text_stays_one_paragraph_of_itself(text):
    page, seen = shown(escape(text))
    assert (page.tags, seen) == (["p"], " ".join(text.split()))


@pytest.mark.parametrize(
    "text",
    [
        "www.example.com",
        "WWW.example.com",
        "https://example.com",
        "a@example.com",
        "@channel",
        "#12",
        ":smile:",
    ],
)
def test_nothing_is_left_for_github_to_link_after_decoding(text):
    decoded = Parsed(RENDERER.render(escape(text))).text
    assert not re.search(r"www\.|://|@\w|#\d|:\w+:", decoded, re.IGNORECASE)


def test_three_dots_are_not_left_for_mlflow_to_turn_into_an_ellipsis():
    assert escape("x...y") == "x.&#46;.y"


def test_ordinary_sentences_are_left_readable():
    sentence = "arr_delay v3: coverage is 84.1% (82.9-85.2), since 3 June, 14:00:30. Worst: region=EU."
    assert escape(sentence) == sentence


def test_the_block_has_the_dated_status_the_alerts_the_picture_and_links():
    view = views.troubled_view()
    page, text = shown(block_of(view))
    assert text.startswith("Conformal monitor: Alert (critical) as of 31 May 2025, 06:00 UTC")
    assert text.count(view.verdict.sentence) == 1
    assert "Warning: EU is at 76%." in text and "Coverage was 85.2%" not in text
    assert page.values("src") == [f"get-artifact?path=coverage.png&run_uuid={'f' * 32}"]
    ends = [each.partition("?")[0].rpartition("/")[2] for each in page.values("href")]
    assert ends == ["report.html", "model-metrics"]


@pytest.mark.parametrize("name", views.AWKWARD_NAMES)
def test_names_add_no_markup_to_the_block(name):
    page, text = shown(block_of(views.named_view(name)))
    assert page.tags == shown(block_of(views.named_view("plain")))[0].tags
    assert f"stream {name}:" in text and f"worst is {name}" in text


@pytest.mark.parametrize("filler", ["word ", "|", "@x", "東"])
def test_the_block_stays_short_and_keeps_its_links(filler):
    alerts = [views.alert_of(since=day, message=f"{day}{filler * 3000}") for day in range(400)]
    view = replace(
        views.saying(views.troubled_view(), sentence=filler * 3000), alerts=alerts, stream=filler * 500
    )
    view = replace(view, timezone="America/Argentina/ComodRivadavia")
    block = block_of(replace(view, drift_page="drift/window_000002.html"))
    assert len(block) < 2_500
    assert "and 396 more" in block and len(shown(block)[0].values("href")) == 3


def test_a_series_with_no_windows_is_not_called_healthy():
    block = block_of(views.empty_view())
    assert "Too little evidence" in block and "Healthy" not in block and "![" not in block
