from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from scipy.special import softmax

from mlflow_conformal.stats.alarms.budget import AlarmSettings
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.stats.outcomes import Outcomes, PredictionSets
from tests.support import alarm_streams as sim
from tests.support.alarm_streams import Classifier, delay, follow, of_kind, promise, width_summary

WIDTHS = np.linspace(1, 3, 2000)
VARYING = promise(2000, width_summary(WIDTHS))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def doubled(summary, times):
    for _ in range(times):
        summary += summary
    return summary


def test_a_small_change_of_width_passes_however_many_rows_show_it():
    windows = [doubled(width_summary(WIDTHS * 1.09), 14)] * 20
    assert not any(follow(windows, VARYING))
    assert any(follow(windows, VARYING, AlarmSettings(width_tolerance=0.05)))


def test_a_small_reference_widens_the_limits_of_width():
    windows = [doubled(width_summary(WIDTHS * 1.2), 14)] * 5
    assert any(follow(windows, VARYING))
    assert not any(follow(windows, promise(10, width_summary(np.linspace(1, 3, 10)))))


@pytest.mark.parametrize("infinite", [100, 2000])
def test_infinite_widths_count_as_wider(infinite):
    widths = np.r_[np.full(infinite, np.inf), np.full(2000 - infinite, 2.0)]
    *_, [drift] = follow([width_summary(widths)] * 5, VARYING)
    assert drift.direction == "over"
    assert 2 < drift.value < np.inf


@pytest.mark.parametrize("rows", [1, 10, 500])
@pytest.mark.parametrize("wild", [1e12, np.inf])
def test_one_wild_width_is_no_drift(rows, wild):
    assert not any(follow([width_summary([wild] + [2.0] * (rows - 1))], VARYING))


def test_heavy_tailed_widths_still_show_a_change(rng):
    assert delay(sim.width_stream(rng, sim.pareto_widths, healthy=20, changed=9, factor=1.5), 20) <= 5


def test_mostly_empty_sets_still_give_a_yardstick():
    before = width_summary([0.0] * 1995 + [1.0] * 5)
    assert [bool(now) for now in follow([before, width_summary(np.ones(500))], promise(2000, before))] == [
        False,
        True,
    ]


@pytest.mark.parametrize("before", [[2.0] * 100, [np.inf] * 100, []])
def test_width_cannot_drift_from_a_constant_or_unknown_one(before):
    assert not any(follow([width_summary(WIDTHS * 9)] * 3, promise(100, width_summary(before))))


def drift_of(rng, before, after, **sizes):
    return list(of_kind(sim.classifier_stream(rng, before, after, **sizes), "calibration_drift"))


def test_lost_ranking_worsens_the_brier_score(rng):
    drifts = drift_of(rng, Classifier(), Classifier(centre=-0.7, spread=0.01), healthy=10, changed=10)
    last = drifts[-1]
    assert not any(drifts[:10])
    assert (last.measure, last.severity, last.direction, last.onset_step) == ("brier", "warning", "over", 10)
    assert (last.value, last.expected) == pytest.approx((0.222, 0.157), abs=0.01)


@pytest.mark.parametrize(("rows", "windows"), [(500, 20), (10, 1000)])
def test_overconfidence_shows_as_miscalibration_in_windows_of_any_size(rng, rows, windows):
    last = drift_of(rng, Classifier(), Classifier(slope=2), rows=rows, healthy=0, changed=windows)[-1]
    assert last.measure == "miscalibration"
    assert last.value == pytest.approx(0.012, abs=0.004)
    assert last.expected < 0.002


@pytest.mark.parametrize("rows", [1, 10])
def test_small_windows_are_not_taken_for_miscalibrated(rng, rows):
    assert not any(sim.classifier_stream(rng, Classifier(), rows=rows, healthy=600))


@pytest.mark.parametrize(("rows", "windows"), [(3, 500), (20_000, 10)])
def test_a_mere_change_of_base_rate_is_not_calibration_drift(rng, rows, windows):
    """The base rate goes from 10% to 33% and the Brier score doubles, but the probabilities stay right."""
    assert not any(drift_of(rng, Classifier(centre=-3), Classifier(), rows=rows, healthy=0, changed=windows))


def test_a_model_that_was_always_miscalibrated_has_not_drifted(rng):
    assert not any(drift_of(rng, Classifier(bias=1.5), None, rows=20_000, healthy=10))


def test_a_calibration_spell_keeps_its_start_when_the_measure_changes(rng):
    reference, q = Classifier().calibrate(rng)
    models = [Classifier(slope=2), Classifier(slope=-1), Classifier(slope=2), Classifier()]
    windows = [summary for model in models for summary in model.windows(rng, q, 15, 5000)]
    found = list(of_kind(follow(windows, reference), "calibration_drift"))
    drifts = [each for each in found if each]
    measures = [name for name, _ in groupby(each.measure for each in drifts)]
    assert measures == ["miscalibration", "brier", "miscalibration"]
    assert len({(each.fired_step, each.onset_step) for each in drifts}) == 1 and found[-1] is None


def test_multiclass_probabilities_are_watched(rng):
    def window(temperature):
        odds = rng.normal(0, 1.5, (2000, 4))
        truth = (odds + rng.gumbel(size=odds.shape)).argmax(axis=1)
        stated = softmax(odds / temperature, axis=1)
        forecast = PredictionSets("multiclass", 0.1, stated, stated > 0.1)
        covered = forecast.sets[np.arange(2000), truth]
        return summarise(Outcomes(forecast, truth.astype(float), covered, tuple("abcd")))

    reference = replace(promise(2000, window(1)), task="multiclass")
    drifts = of_kind(follow(map(window, [1] * 20 + [0.4] * 10), reference), "calibration_drift")
    assert 20 < delay(drifts) <= 27


def test_a_flawless_reference_forgives_one_blunder_but_not_many():
    truth = np.arange(500) % 2.0
    flawless = sim.binary_summary(truth, truth, 0.0)
    reference = replace(promise(500, flawless), task="binary")
    blunder = sim.binary_summary(np.r_[1.0, truth[1:]], truth, 0.0)
    backwards = sim.binary_summary(1 - truth, truth, 0.0)
    assert delay(of_kind(follow([blunder] * 9 + [backwards] * 3, reference), "calibration_drift")) in (
        10,
        11,
        12,
    )


def test_another_librarys_model_has_only_coverage_alarms(rng):
    firing = follow(Classifier(slope=-1).windows(rng, 0.5, 3), replace(promise(), task="binary"))
    assert {each.kind for now in firing for each in now} == {"coverage_under"}
