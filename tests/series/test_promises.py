"""Decisions and one-sided bounds through the monitor and the gate."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mlflow_conformal as mc
from mlflow_conformal import InputError
from tests.support import candidates
from tests.support.candidates import ONE, draw, examine
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, firing, rows, states


def payments(days, *, first=0, each=3600, false=0.0, seed=0):
    """About 250 rows a day are blocked. A share ``false`` of the frauds are none after all."""
    rng, count = np.random.default_rng([seed, first]), days * each
    probability = expit(-4 + 4 * rng.normal(size=count))
    times = day(first) + pd.to_timedelta(np.arange(count) * 86_400 // each, "s")
    fraud = rng.random(count) < probability * (1 - false)
    return pd.DataFrame({"ts": times, "probability": probability, "y": fraud.astype(int)})


def blocker(seed=1, alpha=0.05, **settings):
    held = payments(7, seed=seed, **settings)
    return mc.calibrate(None, held[["probability"]], held.y, promise="precision", alpha=alpha)


def test_a_fall_in_precision_alerts_within_a_week_in_its_own_words():
    monitor = Monitor(blocker())
    healthy = monitor(payments(14), time="ts", as_of=day(14))
    assert healthy.status == "ok" and "Precision is 9" in healthy.message
    assert 220 < np.mean(monitor.logged("rows/counted")) < 280
    result = monitor(payments(7, first=14, false=0.11), time="ts", as_of=day(21), fail_on="coverage_under")
    assert np.mean(monitor.logged("precision/empirical")[14:]) == pytest.approx(0.855, abs=0.015)
    assert (result.exit_code, result.alerts[0].kind) == (3, "precision_under")
    assert "precision is 8" in result.message and "overage" not in result.message
    assert monitor.logged("budget/coverage")[-1] < 0.94
    assert not [name for name in monitor.points() if name.startswith(("coverage", "width", "sets"))]


def test_a_rate_that_is_too_high_is_no_alert_but_a_change_of_cost_is():
    easy = payments(30).assign(probability=lambda x: x.probability.where(x.index % 2 == 0, 0.0))
    easy["y"] = (easy.probability > 0.5).astype(int)
    result = Monitor(blocker())(easy, time="ts", as_of=day(30))
    alerts = {each.kind: each.message for each in result.alerts}
    assert min(each.metrics["precision/empirical"] for each in result.windows) == 1
    assert alerts.keys() - {"calibration_drift"} == {"width_drift"}
    assert "the share of rows acted on is 3." in alerts["width_drift"]


def test_windows_settle_on_their_labels_and_are_judged_on_the_rows_that_count():
    result = Monitor(blocker())(payments(3, each=100), time="ts", as_of=day(3))
    assert [each.state for each in result.windows] == ["insufficient"] * 3
    assert "too few recent labelled actions" in result.message


def test_windows_without_a_row_that_counts_still_speak_for_the_probabilities():
    held = payments(7)
    model = mc.calibrate(None, held[["probability"]], held.y, promise="recall")
    monitor = Monitor(model)
    monitor(payments(2, each=100).assign(y=0), time="ts", as_of=day(2))
    assert monitor.streams["default"].state.alarm_state.probabilities.classes == {"0": 200}


def test_a_segment_alerts_on_its_own_recall():
    data = rows(21, task="binary", each=900)
    data["y"] |= (data.region == "EU") & (data.id % 3 == 0)
    result = Monitor(conformal("binary", promise="recall"))(data, time="ts", as_of=day(21), segment="region")
    assert (result.alerts[0].kind, result.verdict.worst.segment) == ("recall_under", ("region", "EU"))


@pytest.mark.parametrize(
    ("task", "promise"), [("binary", "recall"), ("regression", "upper"), ("regression", "lower")]
)
def test_correction_restores_a_quantile_promise(task, promise):
    data = rows(40, task=task, each=400, noise=2)
    result = Monitor(conformal(task, promise=promise))(data, time="ts", as_of=day(40), adapt=True)
    late = pd.DataFrame([each.figures for each in result.windows[20:]]).mean()
    assert late["coverage/empirical"] == pytest.approx(0.9, abs=0.02) and late["adapt/frozen_coverage"] < 0.83


def test_the_gate_refuses_a_broken_promise_and_passes_its_repair():
    fallen, old = payments(7, false=0.11, seed=5), blocker(alpha=0.15)
    assert examine(payments(7, seed=5), blocker(2), blocker())[0] == "pass"
    ruling, checks = examine(fallen, blocker())
    assert ruling == "fail" and "has a precision of 8" in checks["coverage"].message
    # The repair acts on far fewer rows than the incumbent, which is why it keeps the promise.
    repaired, later = blocker(alpha=0.15, false=0.08), payments(14, false=0.08, seed=5)
    assert repaired.predict(later).act.mean() < 0.85 * old.predict(later).act.mean()
    assert examine(later, repaired, old)[0] == "pass"


@pytest.mark.parametrize(
    ("task", "promise", "cost"),
    [
        ("binary", "precision", "act_share"),
        ("binary", "recall", "act_share"),
        ("multiclass", "accuracy", "act_share"),
        ("regression", "upper", "interval_score"),
    ],
)
def test_the_gate_refuses_a_promise_that_is_kept_at_a_worse_cost(task, promise, cost):
    def model(seed, **settings):
        return candidates.conformal(task, seed, rows=20_000, promise=promise, alpha=0.15, **settings)

    data, incumbent = draw(task, 20_000, 0), model(1)
    assert examine(data, model(2), incumbent)[0] == "pass"
    checks = examine(data, model(2, features=ONE), incumbent)[1]
    assert (checks["coverage"].decision, checks[cost].decision) == ("pass", "fail")


def test_an_incumbent_with_another_promise_cannot_be_compared():
    data, candidate = draw("binary", 4000, 0), candidates.conformal("binary", 1, promise="recall")
    for other in ({}, {"promise": "precision"}, {"promise": "recall", "positive": 0}):
        ruling, checks = examine(data, candidate, candidates.conformal("binary", 2, **other))
        assert ruling == "fail" and "the candidate's recall for '1'" in checks["incumbent"].message
    with pytest.raises(InputError, match="by_class needs a rate for each class"):
        examine(data, candidate, by_class=True)


def test_correction_of_precision_is_refused():
    with pytest.raises(InputError, match="precision is none"):
        Monitor(blocker())(payments(1), time="ts", adapt=True)


def acted_on(data, model):
    return model.predict(data[["probability"]])["act"].astype(bool)


@pytest.mark.parametrize("delay", [None, "1d"])
def test_a_window_waits_for_the_labels_of_its_wrong_actions(delay):
    model, data = blocker(alpha=0.1), payments(4, false=0.3)
    job = partial(Monitor(model), time="ts", as_of=day(6), label_delay=delay)
    early = job(data.assign(y=data.y.mask(acted_on(data, model) & (data.y == 0))))
    assert (early.status, states(early)) == ("pending", ["pending"] * 4)
    assert "precision_under" in firing(job(data))


def test_the_verdict_gives_the_share_of_actions_without_a_label():
    model, data = blocker(), payments(4)
    acts = acted_on(data, model)
    data["y"] = data.y.mask(acts & (data.index % 3 == 0))
    result = Monitor(model)(data, time="ts", as_of=day(5), label_delay="1d")
    assert f"the {data.y[acts].isna().mean():.1%} of those actions that have no label" in result.message


@pytest.mark.parametrize("delay", [None, "1d"])
def test_labels_are_overdue_when_those_of_the_actions_stop(delay):
    model, data = blocker(), payments(16)
    data["y"] = data.y.mask(acted_on(data, model) & (data.ts >= day(2)))
    job = partial(Monitor(model), time="ts", label_delay=delay)
    for today in (2, 8, 16):
        result = job(data[data.ts < day(today)], as_of=day(today))
    assert firing(result) == ["labels_overdue"] and result.alerts[0].since == day(2).isoformat()
    assert "0% of the 2" in result.message and "actions from" in result.message


@pytest.mark.parametrize("delay", [None, "1d"])
def test_the_labels_of_the_actions_alone_are_enough(delay):
    model, data = blocker(), payments(20)
    job = partial(Monitor(model), time="ts", as_of=day(21), label_delay=delay)
    result = job(data.assign(y=data.y.where(acted_on(data, model))))
    assert (result.status, result.alerts) == ("ok", ())
    assert result.message == job(data, stream="all").message.replace(" (all)", "")


@pytest.mark.parametrize(
    ("promise", "effect"),
    [("coverage", "a miss."), ("recall", "no part in recall."), ("precision", "a miss if acted on.")],
)
def test_the_note_on_unknown_labels_says_how_the_promise_counts_them(promise, effect):
    data = rows(1, task="binary")
    data["y"] = data.y.astype(object).mask(data.index < 9, "chargeback")
    notes = Monitor(conformal("binary", promise=promise))(data).notes
    assert f"9 rows have a label that the model never knew ('chargeback'), so {effect}" in notes
