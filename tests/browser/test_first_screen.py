"""The report's first screen gives one verdict, with the figures of ``monitor --json``."""

import json
import re

import mlflow
import numpy as np
import pandas as pd
import pytest

from tests.support.browser import browsing, chromium
from tests.support.components import unavailable
from tests.support.monitored import command, day, register, rows, swinging

pytestmark = pytest.mark.slow

SCREENS = {"desktop": (1280, 720), "phone": (390, 740), "narrow": (320, 900)}
# The smallest text of any chart as drawn, and the figures that a line's end has cut in two.
FLAWS = """() => {
    const texts = [...document.querySelectorAll("svg text")].filter(each => each.checkVisibility());
    const sizes = texts.map(each => parseFloat(getComputedStyle(each).fontSize) * Math.hypot(
        each.getScreenCTM().a, each.getScreenCTM().b));
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) {
        if (walker.currentNode.parentElement.closest("svg")) continue;
        for (const found of walker.currentNode.data.matchAll(/\\d[\\d.,]*[-\\u2013]?[\\d.]*[\\d%]/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, found.index);
            range.setEnd(walker.currentNode, found.index + found[0].length);
            if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(found[0]);
        }
    }
    return {smallest: Math.min(...sizes), broken, width: document.documentElement.scrollWidth};
}"""


def calm(days, **more):
    return rows(days, each=400, **more)


def pending():
    late = calm(6, first=8, noise=1.8)
    return pd.concat([calm(8), late.assign(y=late["y"].mask(late["id"] % 20 == 0))])


def one_segment():
    data = rows(16, each=900)
    signal, since = data["x"] - data["z"], data["ts"] >= day(5)
    noise = np.where(since, np.where(data["region"] == "EU", 1.45, 0.8), 1)
    return data.assign(y=signal + noise * (data["y"] - signal))


def broken_input():
    data = calm(10)
    return data.assign(x=data["x"].mask(data["ts"] >= day(7), 100 * data["x"]))


CASES = {
    "healthy": ("Healthy", lambda: calm(12), []),
    "short": ("Below target", lambda: pd.concat([calm(8, noise=0.97), calm(2, first=8, noise=1.3)]), []),
    "pending": ("Waiting for labels", pending, ["--label-delay", "7d", "--as-of", day(14).isoformat()]),
    "corrected": ("Healthy", lambda: pd.concat([calm(4), calm(14, first=4, noise=1.3)]), ["--adapt"]),
    "segment": ("Alert (critical)", one_segment, ["--segment", "region"]),
    "broken": ("Alert (critical)", broken_input, []),
}


@pytest.fixture(scope="module")
def page():
    if not chromium():
        unavailable("Chromium is not installed (Debian: apt-get install chromium)")
    with browsing() as browser:
        yield browser.new_page()


def spelled(figure):
    return f"{figure['coverage']:.1%} ({100 * figure['low']:.1f}\N{EN DASH}{100 * figure['high']:.1f})"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample
def test_the_first_screen_gives_one_verdict_with_the_figures_of_the_json(page, store, capsys, tmp_path, case):
    word, make, flags = CASES[case]
    make().to_parquet("rows.parquet")
    uri = register(swinging() if case == "short" else None)
    result = json.loads(command(capsys, "monitor", uri, "rows.parquet", "--time", "ts", "--json", *flags)[1])
    verdict = result["verdict"]
    assert (verdict["word"], verdict["provisional"]) == (word, case == "pending")
    assert (bool(verdict["worst"]), bool(verdict["uncorrected"])) == (case == "segment", case == "corrected")
    cards = [spelled(each) for each in (verdict["worst"], verdict["coverage"]) if each]
    cards += [f"{verdict['uncorrected']:.1%}"] if verdict["uncorrected"] else []
    shares = [
        each[name]
        for each in (verdict["worst"], verdict["coverage"])
        if each
        for name in ("coverage", "expected")
    ]
    shares += [result["windows"][-1]["metrics"].get(f"budget/{each}", 0) for each in ("coverage", "limit")]
    known = {f"{share:.1%}" for share in [*shares, verdict["uncorrected"] or shares[0]]}

    page.set_content(mlflow.artifacts.load_text(f"runs:/{result['run_id']}/report.html"))
    for screen, (width, height) in SCREENS.items():
        page.set_viewport_size({"width": width, "height": height})
        page.screenshot(path=tmp_path / f"{case}-{screen}.png")
        [status] = page.locator(".status").all_inner_texts()
        banner = page.locator("#verdict p").first.inner_text()
        assert status[2:] == word and banner == f"{status} {verdict['sentence']}"
        assert page.locator(".facts .figure").all_inner_texts()[: len(cards)] == cards
        assert set(re.findall(r"\d+\.\d%", banner + page.locator(".facts").inner_text())) <= known
        period = page.locator("#period")
        assert verdict["period"] in period.inner_text() and period.bounding_box()["y"] < height - 40
        flaws = page.evaluate(FLAWS)
        assert (flaws["broken"], flaws["width"]) == ([], width) and flaws["smallest"] >= 9.5 * min(
            width / 390, 1
        )
    if case == "segment":
        assert "--method mondrian --by" in page.locator("#advice").inner_text()
    if case == "broken":
        assert result["advice"]["cause"] == "fix_pipeline"
        assert result["advice"]["sentence"] in page.locator("#advice").inner_text()
    description = mlflow.MlflowClient().get_model_version("m", "1").description
    assert verdict["sentence"] in description and f": {word}**" in description
