"""What a person on call sees in MLflow's UI, starting from the link in an alert."""

import re

import mlflow
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal import names
from tests.support.browser import browsing, chromium, coverage_picture, follow, report_frame, visit
from tests.support.components import unavailable
from tests.support.receiver import receiving
from tests.support.stores import using_store

pytestmark = pytest.mark.slow

MODEL = "<b>o'brien a|b @channel"
CLASSES = ["<b>x</b>", "a|b", "a_b"]
COLUMN, FEATURES = "<i>team</i>", ["../x", "o'brien"]
TEAMS = ["<b>x</b>", "a|b", "../x", "@channel", "o'brien", "x"]
OWNERS_TEXT = "Owned by the *risk* team. Ask before you retrain it."
DAYS = 8


def draw(rows, seed, sharpness=3.0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows))
    odds = softmax(sharpness * np.column_stack([a, b, -a - b]), axis=1)
    labels = np.array(CLASSES)[(rng.random((rows, 1)) > odds.cumsum(axis=1)[:, :2]).sum(axis=1)]
    return pd.DataFrame({FEATURES[0]: a, FEATURES[1]: b, COLUMN: rng.choice(TEAMS, rows), "y": labels})


@pytest.fixture(scope="module")
def browser():
    if not chromium():
        unavailable("Chromium is not installed (Debian: apt-get install chromium)")
    with browsing() as opened:
        yield opened


@pytest.fixture(scope="module")
def notice(browser, shared_server):
    """The alert that a webhook got when the model's labels grew noisy, halfway through its days."""
    training, held_out = draw(2000, 1), draw(3000, 2)
    base = LogisticRegression().fit(training[FEATURES], training.y)
    model = mc.calibrate(base, held_out[FEATURES], held_out.y, segment=held_out[[COLUMN]])
    rows = pd.concat(
        draw(600, [3, day], 3.0 if day < DAYS / 2 else 1.0).assign(at=f"2026-03-{day + 1:02d}T12:00:00Z")
        for day in range(DAYS)
    )
    with using_store(shared_server), receiving() as receiver:
        with mlflow.start_run():
            mc.log_model(model, registered_model_name=MODEL, pip_requirements=[])
        mlflow.MlflowClient().update_model_version(MODEL, "1", OWNERS_TEXT)
        mc.monitor(
            f"models:/{MODEL}/1", rows, time="at", as_of="2026-03-09", segment=COLUMN, webhook=receiver.url
        )
    return next(
        each
        for each in receiver.documents
        if each["alert"]["kind"] == "coverage_under" and not each["alert"]["segment"]
    )


def test_the_link_in_an_alert_opens_the_report(browser, notice):
    page = visit(browser, notice["url"])
    report = report_frame(page)

    assert notice["alert"]["message"] in " ".join(
        report.locator("#verdict").inner_text().replace("What to do:", "").split()
    )
    assert report.locator("h1").inner_text() == f"{MODEL} v1"
    assert re.match(r"What to do: \w+", report.locator("#advice").inner_text())
    assert report.locator("#coverage ~ * circle, #coverage ~ * path").count() >= DAYS
    assert "firing" in report.locator("#alerts + table").inner_text()
    for heading, values in (("y", CLASSES), (COLUMN, TEAMS)):
        table = report.locator("#where ~ table").filter(
            has=report.locator("th.subject", has_text=re.compile(f"^{re.escape(heading)}"))
        )
        shown = table.locator("td:first-child").evaluate_all(
            "cells => cells.map(cell => cell.firstChild.data)"
        )
        assert sorted(text.strip() for text in shown) == sorted(values)
    assert report.locator("b, i").count() == 0
    page.close()


def test_the_run_leads_to_the_version_and_the_version_to_the_charts(browser, notice):
    page = visit(browser, notice["url"])
    page.get_by_role("tab", name="Overview").click()
    page = follow(page, "Model version: <b>o'brien a|b")

    assert coverage_picture(page).evaluate("image => image.naturalWidth") > 500
    text = page.locator("body").inner_text().replace("\u2060", "")
    assert OWNERS_TEXT.replace("*", "") in text and "conformal:status" not in text
    assert "Conformal monitor: Alert (critical)" in text and notice["alert"]["message"] in text
    tags = page.get_by_role("row").filter(has_text="conformal.")
    assert "alert" in tags.filter(has_text=names.TAG_STATUS).inner_text().split()
    assert "coverage_under (critical)" in tags.filter(has_text=names.TAG_ALERTS).inner_text()

    page = follow(page, "Charts of every metric")
    card = page.get_by_test_id("experiment-view-compare-runs-card").filter(has_text="empirical")
    # MLflow draws only the cards that are on the screen.
    section = page.get_by_test_id("experiment-view-compare-runs-section-header").nth(2)
    section.evaluate("header => header.scrollIntoView()")
    card.locator(".scatterlayer .js-line").first.wait_for(state="attached")
    drawn = card.locator(".js-plotly-plot").evaluate("plot => plot.data.at(-1).y")
    assert [coverage > 0.85 for coverage in drawn] == [day < DAYS / 2 for day in range(DAYS)]
    headers = page.get_by_test_id("experiment-view-compare-runs-section-header").all_inner_texts()
    groups = dict(header.split("\n")[:2] for header in headers)
    assert (
        list(groups)[:4] == ["budget", "calibration", "coverage", "coverage_by_class"] and len(groups) <= 11
    )
    assert groups["coverage_by_class"] == f"({len(CLASSES)})"
    assert groups[f"segment {names.slug(COLUMN)}"] == f"({len(TEAMS)})"
