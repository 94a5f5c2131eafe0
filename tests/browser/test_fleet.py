"""What MLflow's own screens say of a dozen models, and of one model's past."""

import os
import re
from pathlib import Path

import pytest

import mlflow_conformal as mc
from mlflow_conformal.store.hosting import registry_url
from tests.support.browser import browsing, chromium, visit
from tests.support.components import unavailable
from tests.support.fleet import lineage
from tests.support.stores import using_store

pytestmark = pytest.mark.slow

# The server is shared, and its table shows its first page only.
PREFIX = "0-fleet"
HEALTHY = ("basket", "credit", "demand", "eta", "fraud", "leads", "pricing", "returns")
REASON = "Latency <doubled> | EU"


@pytest.fixture
def browser(table):
    with browsing(height=1300) as context:
        yield context


@pytest.fixture(scope="module")
def table(shared_server):
    """The address of the table of models, once it holds a dozen."""
    if not chromium():
        unavailable("Chromium is not installed (Debian: apt-get install chromium)")
    with using_store(shared_server), pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_CONFORMAL_USER", "ada")
        models = {name: lineage(name=f"{PREFIX}-{name}") for name in (*HEALTHY, "ranking", "shops", "tips")}
        for name, model in models.items():
            if name != "tips":
                model.move_by_hand(1)
                model.monitor(noise=3 if name == "ranking" else 0.95, days=1)
        models["shops"].monitor(stream="EU", noise=3, days=1)
        assert models["tips"].gate(1).promoted

        churn = lineage(3, name=f"{PREFIX}-churn")
        assert churn.gate(1).promoted
        churn.monitor(days=4)
        churn.monitor(noise=1.4, days=3)
        assert churn.gate(2).promoted
        churn.monitor(days=5)
        assert churn.gate(3, max_width=0.01, override="Agreed with risk").promoted
        churn.monitor(noise=1.6, days=3)
        mc.rollback(churn.name, reason=REASON)
        churn.monitor(days=4)
        return registry_url()


def keep_picture(page, name):
    if folder := os.environ.get("CONFORMAL_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"fleet-{name}.png"))


def rows_of(page, holding):
    rows = page.get_by_role("row").filter(has_text=holding)
    rows.first.wait_for()
    return [" ".join(text.replace("\u2060", "").split()) for text in rows.all_inner_texts()]


def opened(browser, url):
    """Open the table, and close what MLflow puts over it and beside it for a newcomer."""
    page = visit(browser, url)
    page.get_by_role("button", name="Try it now").click()
    page.get_by_role("dialog").wait_for(state="hidden")
    close_assistant = page.locator("[data-component-id='mlflow.assistant.chat_panel.close']")
    close_assistant.click()
    close_assistant.wait_for(state="hidden")
    page.get_by_role("link", name=f"{PREFIX}-churn", exact=True).wait_for()
    return page


# The text of a tag, as far as its cell does not cut it off.
LEGIBLE = """tag => {
    const edge = tag.closest("[role=cell]").getBoundingClientRect(), range = document.createRange();
    return [...tag.lastChild.data].filter((_, at) => {
        range.setStart(tag.lastChild, at), range.setEnd(tag.lastChild, at + 1);
        const letter = range.getBoundingClientRect();
        return letter.right <= edge.right && letter.bottom <= edge.bottom;
    }).join("");
}"""


def test_the_first_table_shows_which_models_are_unhealthy(browser, table):
    page = opened(browser, table)
    keep_picture(page, "models")
    unhealthy = {"ranking": "Alert", "shops": "Alert", "tips": "Not"}
    for name, start in (dict.fromkeys((*HEALTHY, "churn"), "Healthy") | unhealthy).items():
        tags = (
            page.get_by_role("row")
            .filter(has_text=f"{PREFIX}-{name}")
            .get_by_test_id("models-table-tag-entry")
        )
        assert tags.filter(has_text="conformal:").evaluate(LEGIBLE).startswith(start), name

    search = page.get_by_placeholder("Search registered models")
    search.fill("tags.`conformal.status` != 'ok'")
    search.press("Enter")
    page.get_by_role("link", name=f"{PREFIX}-churn").wait_for(state="detached")
    assert [row.split()[0] for row in rows_of(page, PREFIX)] == [f"{PREFIX}-{name}" for name in unhealthy]
    page.close()


def test_a_models_page_tells_of_three_promotions_and_a_rollback(browser, table):
    page = opened(browser, table)
    page.get_by_role("link", name=f"{PREFIX}-churn", exact=True).click()
    picture = page.locator("img[src*='versions.png']")
    picture.evaluate("image => image.decode()")
    story = page.get_by_role("listitem").filter(has_text="champion: ").all_inner_texts()
    versions = rows_of(page, re.compile(r"Version \d"))
    keep_picture(page, "model")
    assert picture.is_visible() and picture.evaluate("image => image.naturalWidth") > 500
    time = r"\d+ \w+ \d{4}, \d\d:\d\d"
    assert [re.sub(time, "TIME", row) for row in story] == [
        f"champion: v2 since TIME. Rolled back (ada): {REASON}",
        "champion: v3 from TIME until TIME. Promoted by override (ada): Agreed with risk",
        "champion: v2 from TIME until TIME. Passed the gate (ada).",
        "champion: v1 from TIME until TIME. Passed the gate (ada).",
    ]
    endings = ("Replaced by v2", "Healthy", "Replaced by v2")
    assert [ending in row for row, ending in zip(versions, endings, strict=True)] == [True] * 3
    assert not re.search(r"<!--|-->|\*\*|Alert", page.locator("body").inner_text())

    page.get_by_role("link", name="Version 3").click()
    page.locator("img[src*='coverage.png']").evaluate("image => image.decode()")
    keep_picture(page, "replaced-version")
    text = page.locator("body").inner_text()
    assert re.search(
        rf"Replaced by v2 as champion, {time} UTC\. Rolled back \(ada\): {re.escape(REASON)}", text
    )
    assert "Agreed with risk. The check" in text and "Alert" not in text
    page.close()
