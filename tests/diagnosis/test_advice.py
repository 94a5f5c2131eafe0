import re
from dataclasses import replace

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy.special import expit, softmax

from mlflow_conformal.diagnosis.advice import (
    Advice,
    advise,
    compare_ranking,
    pipeline_advice,
)
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from tests.support.in_memory import Monitor
from tests.support.monitored import firing, rows
from tests.support.stated import binary_draw, classified, reference_of, regressed

pytestmark = pytest.mark.filterwarnings("error")


def binary(seed, rows=3000, *, shift=0.0, sign=1, q=0.69):
    log_odds, truth = binary_draw(np.random.default_rng(seed), rows)
    return classified(expit(sign * log_odds + shift), truth, q=q)


def regression(seed, *, offset=0.0, slope=1.0, rows=3000):
    rng = np.random.default_rng(seed)
    point = rng.normal(0, 3, rows)
    return regressed(1e9 + point, 1e9 + offset + slope * point + rng.normal(size=rows))


BINARY, REGRESSION = reference_of(binary(0)), reference_of(regression(0))


def advice_on(outcomes, reference=BINARY):
    advice = advise(summarise(outcomes), reference)
    stored = TypeAdapter(Advice)
    assert stored.validate_json(stored.dump_json(advice)) == advice
    assert ". " not in advice.sentence and advice.sentence.count(", so ") <= 1
    return advice


def figures(text):
    return [float(each) for each in re.findall(r"\d+\.?\d*", text)]


@pytest.mark.parametrize(
    ("outcomes", "reference", "miscalibrated"),
    [
        (binary(1, shift=1.5), BINARY, True),
        (binary(1, q=0.6), BINARY, False),
        (binary(1, q=0.85), BINARY, False),
        (regression(1, offset=2), REGRESSION, False),
    ],
    ids=["probabilities", "under", "over", "regression"],
)
def test_a_shift_that_keeps_the_ranking_calls_for_calibration(outcomes, reference, miscalibrated):
    advice = advice_on(outcomes, reference)
    assert advice.cause == "recalibrate" and "less well" not in advice.sentence
    assert advice.sentence.endswith("so recalibrate it with monitor --repair.")
    assert figures(advice.sentence)[-2:] == pytest.approx(figures(advice.evidence[0])[:2], abs=0.0056)
    by_hand = advise(summarise(outcomes), reference, step=None).sentence
    assert by_hand.endswith("--recalibration auto.") == miscalibrated


def test_a_segments_alert_is_not_answered_with_no_change():
    sound, segment = summarise(binary(1)), ("region", "EU")
    assert "in the rows with region=EU" in advise(sound, BINARY, segment=segment).sentence
    assert advise(sound, BINARY, segment=segment, segment_fell=True).cause == "recalibrate"


def test_repair_is_not_the_step_for_an_alert_that_it_leaves_alone():
    shifted = rows(40, each=500).assign(y=lambda each: each.y + 1)
    result = Monitor()(shifted, time="ts", adapt=True)
    assert firing(result) == ["model_drift"]
    assert result.advice.sentence.endswith("so recalibrate it on recent rows.")


def many_classes(seed, confused):
    """The true class always comes first or second of 300, so that AUC hardly moves."""
    rng, each = np.random.default_rng(seed), np.arange(6000)
    truth, logits = each % 300, rng.normal(size=(6000, 300))
    logits[each, truth] += 9
    logits[each, (truth + rng.integers(1, 300, 6000)) % 300] += 18 * (rng.random(6000) < confused)
    return classified(softmax(logits, axis=1), truth, q=0.9)


def test_a_collapse_of_accuracy_calls_for_training_though_auc_holds():
    now, before = summarise(many_classes(1, 0.59)), reference_of(many_classes(0, 0.24))
    assert compare_ranking(now, before.summary).intact
    advice = advise(now, before)
    assert advice.cause == "retrain" and figures(advice.sentence) == pytest.approx([76, 41], abs=1)


def test_a_binary_models_lost_accuracy_is_stated_though_calibration_mends_it():
    advice = advice_on(binary(1, shift=5))
    before, now = figures(advice.sentence)[:2]
    assert advice.cause == "recalibrate" and "as well" not in advice.sentence and now < 0.7 * before


def test_a_clear_fall_that_leaves_most_of_the_skill_is_not_called_as_well():
    rng = np.random.default_rng(1)
    point = rng.normal(0, 3, 3000)
    advice = advice_on(regressed(point, point + rng.normal(0, 2, 3000)), REGRESSION)
    assert figures(advice.sentence) == pytest.approx([0.95, 0.83], abs=0.011)
    assert advice.cause == "recalibrate" and "less well than it did" in advice.sentence


def test_one_window_is_judged_after_the_change_in_it():
    frame = rows(1, each=4000).assign(y=lambda each: each.y + 6 * (each.ts.dt.hour >= 12))
    advice = Monitor()(frame, time="ts").advice
    assert advice.cause == "recalibrate" and "from 3 March 2025, 1" in advice.evidence[-1]


def test_a_fault_from_noon_is_dated_and_remembered_after_it_is_mended():
    frame = rows(3, each=1000)
    frame.loc[1500:1999, "x"] *= 100
    monitor = Monitor()
    advice = monitor(frame[:2000], time="ts").advice
    assert advice.evidence[0].startswith("In the rows from 4 March 2025, 12:00 to 4 March 2025, 23:58, x is")
    later = monitor(rows(1, first=2, each=1000, noise=1.5), time="ts").advice
    assert (advice.cause, later.cause) == ("fix_pipeline", "fix_pipeline")


def test_coverage_raised_by_ties_is_no_shift():
    assert advice_on(binary(1, q=0.8), replace(BINARY, tie_share=0.06)).cause == "undecided"


@pytest.mark.parametrize(
    ("outcomes", "reference"), [(binary(1, sign=-1), BINARY), (regression(1, slope=0.2), REGRESSION)]
)
def test_lost_ranking_calls_for_training(outcomes, reference):
    advice = advice_on(outcomes, reference)
    assert advice.cause == "retrain" and "less well than it did" in advice.sentence


def test_a_model_whose_errors_shrank_is_not_said_to_do_worse():
    rng = np.random.default_rng(0)
    point = rng.normal(0, 0.5, 3000)
    advice = advice_on(regressed(1e9 + point, 1e9 + point + rng.normal(0, 0.6, 3000)), REGRESSION)
    before, now = figures(advice.evidence[0])[:2]
    assert now < before - 0.2 and advice.cause == "undecided" and "narrower" in advice.sentence


def test_retraining_never_stands_beside_a_figure_that_improved():
    rng, seen = np.random.default_rng(0), 0
    for _ in range(60):
        log_odds = rng.normal(rng.uniform(-4, 1), rng.uniform(0.3, 3), 1000)
        truth = rng.random(1000) < expit(rng.uniform(0.2, 1.2) * log_odds + rng.uniform(-2, 2))
        if (advice := advice_on(classified(expit(log_odds), truth, q=0.69))).cause == "retrain":
            seen += 1
            for before, now in (figures(advice.evidence[0])[:2], figures(advice.evidence[1])[-2:]):
                assert now < before
    assert seen > 15


def test_broken_inputs_are_the_only_evidence_for_mending_them():
    broken = [BrokenInput("age", "missing", "age is gone."), BrokenInput("pay", "rescaled", "pay grew.")]
    advice = pipeline_advice(broken)
    assert (advice.cause, advice.evidence) == ("fix_pipeline", ("age is gone.", "pay grew."))
    assert advice.sentence.startswith("Input age has gone missing (2 inputs look broken), and a new version")


def without_probabilities(outcomes):
    return replace(outcomes, forecast=replace(outcomes.forecast, probabilities=None))


@pytest.mark.parametrize(
    ("outcomes", "reference", "reason"),
    [
        (binary(1), BINARY, "no clear change"),
        (regression(1), REGRESSION, "no clear change"),
        (binary(1, 0), BINARY, "no recent rows have labels"),
        (binary(1, 30, sign=-1), BINARY, "too few"),
        (binary(0, 50, shift=2), reference_of(binary(0, 50)), "do not show whether the model still"),
        (classified(np.linspace(0, 1, 500), np.zeros(500)), BINARY, "one class"),
        (classified(np.linspace(0, 1, 500), np.arange(500) < 4), BINARY, "one class"),
        (classified(np.linspace(0, 1, 500), np.arange(500) % 3 - 1), BINARY, "never knew"),
        (regressed(np.zeros(500), np.arange(500)), REGRESSION, "constant"),
        (binary(1, shift=2), replace(BINARY, summary=Summary()), "calibration left no"),
        (without_probabilities(binary(1, shift=2)), BINARY, "no probabilities"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_evidence_that_does_not_decide_is_said_not_to(outcomes, reference, reason):
    advice = advice_on(outcomes, reference)
    assert advice.cause == "undecided"
    assert reason in advice.sentence
