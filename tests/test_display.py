"""What each result shows at a prompt and in a notebook."""

import json
from html import escape

import pandas as pd
import pytest

import mlflow_conformal as mc
from tests.support.fitted import FEATURES, boosted, table

NAME = "<i>late&co"


@pytest.mark.parametrize("target", ["late", "minutes"])
def test_a_model_and_its_report_show_their_figures_and_a_picture(target):
    held, fresh = table(400, seed=1), table(500, seed=2)
    conformal = mc.calibrate(boosted(target), held[FEATURES], held[target])
    assert "at alpha 0.1, by split" in repr(conformal)
    assert 'src="data:image/png;base64,iVBOR' in conformal._repr_html_()
    report = mc.evaluate(conformal, fresh[FEATURES], fresh[target])
    assert f"{report.metrics['coverage/empirical']:.1%}" in repr(report)
    assert len(repr(report)) < 150
    assert report.verdict in report._repr_html_()
    assert "<svg" in report._repr_html_()
    unlabelled = mc.evaluate(conformal, fresh[FEATURES], [None] * 500)
    assert "is unknown" in repr(unlabelled)
    assert "No labelled rows yet" in unlabelled._repr_html_()


def test_every_job_shows_its_verdict_and_names_stay_text(store):
    held, fresh = table(400, seed=1), table(3_000, seed=2)
    mc.log_model(mc.calibrate(boosted("minutes"), held[FEATURES], held.minutes), registered_model_name=NAME)
    uri, dated = f"models:/{NAME}/1", fresh.assign(ts=pd.date_range("2025-06-01", periods=3_000, freq="5min"))
    refreshed = mc.recalibrate(uri, table(400, seed=3))
    mc.gate(uri, fresh, override="The first.")
    decision = mc.gate(refreshed.model, fresh, override="The second.")
    monitored = mc.monitor(uri, dated, time="ts")
    shown = [
        (refreshed, "is registered", "<svg"),
        (decision, "holds the alias", "<td"),
        (monitored, monitored.verdict.sentence[:40], "Healthy band"),
        (mc.status(), f"1 {monitored.status}", "<td"),
        (mc.rollback(NAME), f"{uri} holds the alias", ""),
        (mc.silence(NAME, until="1h", reason="A test."), NAME, ""),
        (mc.retire(NAME), NAME, ""),
    ]
    for result, words, picture in shown:
        page = result._repr_html_()
        assert words in repr(result)
        assert len(repr(result)) < 330
        assert escape(words) in page
        assert picture in page
        assert "<i>" not in page
    json.dumps(monitored.to_dict())
