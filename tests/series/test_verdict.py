"""The verdict: its word follows from its figures, and those are of one period."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal.cli.monitoring import print_result
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.monitoring.recording import observe
from mlflow_conformal.series.state import MemoryStore
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, firing, rows, swinging


def covered(data, model=None):
    """The coverage of some rows, worked out from the model's own intervals."""
    bounds = (model or conformal()).predict(data[["x", "z"]])
    return data["y"].between(bounds["lower"].to_numpy(), bounds["upper"].to_numpy()).mean()


def harmed(data, where, by):
    signal = data["x"] - data["z"]
    return data.assign(y=signal + np.where(where, by, 1.0) * (data["y"] - signal))


def test_a_healthy_series_gives_the_figures_of_its_latest_eight_windows():
    data = rows(12)
    verdict = Monitor()(data, time="ts").verdict
    assert (verdict.word, verdict.tone, verdict.period) == ("Healthy", "ok", "7 to 14 March 2025")
    assert (verdict.start, verdict.end) == (day(4).isoformat(), day(12).isoformat())
    assert (verdict.coverage.coverage, verdict.coverage.rows) == (pytest.approx(covered(data[800:])), 1600)
    assert f"{verdict.coverage.coverage:.1%}" in verdict.sentence and verdict.period in verdict.sentence


def test_a_low_figure_on_few_rows_is_not_healthy():
    data = rows(1, each=30, noise=0.1)
    data.loc[:4, "y"] += 100
    result = Monitor()(data, time="ts")
    assert (result.status, result.shortfall, result.verdict.word) == (
        "insufficient",
        None,
        "Too little evidence",
    )
    assert "83.3%" in result.message and "healthy" not in result.message


def test_a_shortfall_is_given_from_where_it_began():
    bad = rows(2, first=45, noise=1.3)
    result = Monitor(swinging())(pd.concat([rows(5, first=40, noise=0.95), bad]), time="ts")
    assert (result.status, result.verdict.word, result.verdict.steps) == (
        "below_target",
        "Below target",
        (5, 6),
    )
    assert result.verdict.coverage.coverage == pytest.approx(covered(bad, swinging()))


def test_far_too_much_coverage_is_not_healthy_either():
    result = Monitor(swinging())(rows(1, first=40, noise=0.6), time="ts")
    assert (result.status, result.verdict.word) == ("ok", "Above target")


@pytest.mark.parametrize(
    ("noise", "word", "tone"), [(1, "Healthy", "ok"), (1.8, "Waiting for labels", "warning")]
)
def test_pending_windows_that_look_bad_take_the_place_of_healthy_ones(noise, word, tone):
    late = rows(6, first=8, noise=noise)
    data = pd.concat([rows(8), late.assign(y=late["y"].mask(late["id"] % 20 == 0))])
    result = Monitor()(data, time="ts", as_of=day(14), label_delay="7d")
    verdict = result.verdict
    assert (result.status, verdict.word, verdict.tone, verdict.provisional) == (
        "pending" if noise > 1 else "ok",
        word,
        tone,
        noise > 1,
    )
    if verdict.provisional:
        assert verdict.coverage.coverage == pytest.approx(covered(late[late["id"] % 20 > 0]))
        assert "Provisional coverage is" in verdict.sentence and verdict.period == "11 to 16 March 2025"


def test_a_hard_class_whose_labels_come_first_is_no_sign_of_trouble():
    model, late = conformal("multiclass", alpha=0.3), rows(4, first=8, task="multiclass", each=600)
    data = pd.concat(
        [rows(8, task="multiclass", each=600), late.assign(y=late["y"].where(late["y"] == "mid"))]
    )
    result = Monitor(model)(data, time="ts", as_of=day(12), label_delay="5d")
    pending = [each.metrics["coverage/empirical"] for each in result.windows[8:]]
    assert np.mean(pending) < 0.63 and result.verdict.word == "Healthy"


@pytest.mark.parametrize(("labels", "word"), [(False, "Waiting for labels"), (True, "Too little evidence")])
def test_without_evidence_there_is_no_figure(labels, word):
    verdict = Monitor()(rows(0 if labels else 3).assign(y=np.nan), time="ts").verdict
    assert (verdict.word, verdict.tone, verdict.coverage) == (word, "waiting", None)


def test_a_long_alert_gives_its_start_and_the_latest_figures():
    latest = rows(8, first=12, noise=3)
    latest = harmed(latest, latest["region"] == "EU", 3)
    result = Monitor()(
        pd.concat([rows(2), rows(10, first=2, noise=1.6), latest]), time="ts", segment="region"
    )
    verdict, alert = result.verdict, result.alerts[0]
    assert (verdict.word, verdict.since) == ("Alert (critical)", day(2).isoformat())
    assert verdict.coverage.coverage == pytest.approx(covered(latest))
    assert verdict.worst.segment == ("region", "EU")
    assert verdict.worst.coverage == pytest.approx(covered(latest[latest["region"] == "EU"]))
    assert alert.message == result.message == f"{verdict.sentence} {result.advice.sentence}"
    assert alert.message.startswith(f"m v1: coverage is {covered(latest):.1%} ")
    assert (
        "too low since 5 March 2025. The figures are from 1,600 labelled rows, 15 to 22 March"
        in alert.message
    )
    assert f"worst where region=EU: {verdict.worst.coverage:.1%}" in alert.message


def test_an_alert_on_hourly_windows_is_given_over_a_day():
    result = Monitor()(rows(3, each=960, noise=2), time="ts", window="1h")
    assert (firing(result), result.verdict.period) == (["coverage_under"], "5 March 2025")


def test_after_an_alert_the_figures_start_again():
    result = Monitor()(pd.concat([rows(3, noise=2), rows(7, first=3, each=1000)]), time="ts")
    assert (firing(result), result.verdict.word) == ([], "Healthy") and result.verdict.steps[0] >= 3


def test_correction_is_shown_beside_what_would_have_been():
    data = rows(16, noise=1.35, each=600)
    verdict = Monitor()(data, time="ts", adapt=True).verdict
    assert (verdict.word, verdict.uncorrected) == (
        "Healthy",
        pytest.approx(covered(data[-verdict.coverage.rows :])),
    )
    assert verdict.width_ratio == pytest.approx(1.35, abs=0.08)
    assert f"Without correction it would be {verdict.uncorrected:.1%}" in verdict.sentence


def test_a_warning_about_the_correction_does_not_hide_that_it_falls_short():
    data = pd.concat([rows(40, noise=1.6), rows(4, first=40, noise=2.1)])
    result = Monitor(swinging())(data, time="ts", adapt=True)
    verdict = result.verdict
    assert firing(result) == ["model_drift"] and verdict.coverage.coverage < 0.88
    assert f"Even corrected, it is only {verdict.coverage.coverage:.1%}" in verdict.sentence
    assert verdict.sentence.count(f"{verdict.uncorrected:.1%}") == 1


@pytest.mark.parametrize(
    ("each", "sampled", "period"), [(400, 1224, "5 to 8 March 2025"), (60, 324, "3 to 8 March 2025")]
)
def test_drift_is_judged_on_enough_rows_and_dated(each, sampled, period):
    monitor, data = Monitor(), pd.concat([rows(5, each=each), rows(1, first=5, each=24)])
    job = replace(monitor.job(data, time="ts"), drift=lambda sample: Drift(len(sample.rows), too_small=False))
    past = MemoryStore()
    update = observe(job, past, job.plan(past)).update
    assert (update.state.findings.drift.rows, update.state.findings.drift_period) == (sampled, period)


def test_the_terminal_marks_each_window_and_ends_with_the_verdict(capsys):
    result = Monitor(swinging())(pd.concat([rows(1, first=40), rows(1, first=41, noise=1.5)]), time="ts")
    print_result(result)
    first, header, _, bad, *_, verdict = capsys.readouterr().out.splitlines()
    cells = dict(zip(header.replace("95% ", "").split(), bad.split(), strict=True))
    assert (result.windows[-1].state, cells["step"], cells["mark"]) == ("ok", "1", "low")
    assert first.endswith("Status: below_target.")
    assert verdict == result.verdict.sentence
