import numpy as np
import pytest
from scipy.special import expit, ndtr
from sklearn.calibration import calibration_curve

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.metrics.reliability import (
    calibration_error,
    calibration_p_value,
    probability_curve,
)
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.stats.metrics.tally import Histogram
from tests.support.stated import binary_draw, classified, multiclass_draw, regressed, report_of


def histogram(probability, truth):
    return summarise(classified(probability, truth)).confidence


def test_the_last_bin_holds_a_probability_of_one():
    curve = probability_curve(histogram([0, 0.9, 1], [1, 1, 0]), bins=2)
    assert [point.count for point in curve] == [1, 2]
    assert calibration_error(curve) == pytest.approx(0.6333, abs=5e-5)


def test_equal_probabilities_collapse_to_one_quantile_bin():
    curve = probability_curve(histogram([0.25] * 4, [1] * 4), binning="quantile")
    assert [point.count for point in curve] == [4]
    assert calibration_error(curve) == 0.75


@pytest.mark.parametrize("bins", [10, 20, 200])
def test_a_probability_on_an_edge_opens_its_bin(bins):
    edges = 1 - np.arange(1, bins + 1) / bins
    curve = probability_curve(histogram(np.repeat(edges, 3), [0, 0, 1] * bins), bins=bins)
    assert [point.count for point in curve] == [3] * bins


@pytest.mark.parametrize(("binning", "tolerance"), [("uniform", 1e-12), ("quantile", 0.01)])
def test_curves_agree_with_scikit_learn(binning, tolerance):
    log_odds, truth = binary_draw(np.random.default_rng(0), 20_000)
    observed, stated = calibration_curve(truth, expit(2 * log_odds), n_bins=10, strategy=binning)
    curve = probability_curve(histogram(expit(2 * log_odds), truth), binning=binning)
    assert [point.stated for point in curve] == pytest.approx(stated, abs=tolerance)
    assert [point.observed for point in curve] == pytest.approx(observed, abs=tolerance)


@pytest.mark.parametrize(
    "settings", [{"bins": 0}, {"bins": 7}, {"binning": "even"}, {"bins": 10**12, "binning": "quantile"}]
)
def test_bad_bins_are_refused(settings):
    with pytest.raises(InputError, match="must be"):
        probability_curve(histogram([0.5], [1]), **settings)


def test_no_rows_give_no_curve_and_no_evidence():
    assert probability_curve(Histogram()) == ()
    assert calibration_p_value(Histogram()) == 1


@pytest.mark.parametrize(("truth", "p_value"), [([0, 1], 1), ([1, 1], 0), ([1, 0], 0)])
def test_one_wrong_certainty_refutes_calibration(truth, p_value):
    assert calibration_p_value(histogram([0.0, 1.0], truth)) == p_value


def rejections(rows, distort, *, trials, **shape):
    rng = np.random.default_rng(0)
    draws = (binary_draw(rng, rows, **shape) for _ in range(trials))
    return np.mean([calibration_p_value(histogram(distort(odds), truth)) < 0.05 for odds, truth in draws])


@pytest.mark.parametrize("rows", [30, 1000])
@pytest.mark.parametrize("shape", [{}, {"centre": -6}, {"spread": 6}, {"centre": 2, "spread": 0}], ids=str)
def test_calibrated_probabilities_are_rejected_at_most_one_time_in_twenty(rows, shape):
    # 5%, and two standard errors of the simulation.
    assert rejections(rows, expit, trials=300, **shape) <= 0.075


@pytest.mark.parametrize(
    "distort",
    [lambda odds: expit(1.4 * odds), lambda odds: expit(0.7 * odds), lambda odds: expit(odds + 0.4)],
    ids=["over-confident", "under-confident", "shifted"],
)
def test_miscalibration_is_caught_in_a_thousand_rows(distort):
    assert rejections(1000, distort, trials=100) >= 0.9


@pytest.mark.parametrize(
    ("confidence", "verdict"), [(0.85, "under-confident"), (0.98, "over-confident"), (0.91, "about right")]
)
def test_the_verdict_at_ninety_percent_accuracy(confidence, verdict):
    right, said = np.arange(1000) % 10 > 0, np.arange(1000) >= 500
    binary = classified(np.where(said, confidence, 1 - confidence), said == right)
    three = classified(np.tile([confidence, 1 - confidence, 0], (1000, 1)), ~right)
    assert report_of(binary).verdict == report_of(three).verdict == verdict


def test_a_shift_is_neither_over_nor_under_confidence():
    log_odds, truth = binary_draw(np.random.default_rng(0), 5000, centre=-0.5)
    assert report_of(classified(expit(log_odds + 0.7), truth)).verdict == "miscalibrated"


@pytest.mark.parametrize(("stated", "verdict"), [(0.001, "over-confident"), (0.015, "about right")])
def test_a_rare_event_is_judged_on_its_own_scale(stated, verdict):
    assert report_of(classified(np.full(4000, stated), np.arange(4000) < 60)).verdict == verdict


def test_a_few_rows_get_no_verdict():
    assert report_of(classified([0.99] * 10, [0] * 10)).verdict == "undecided"


@pytest.mark.parametrize("classes", [4, 150])
def test_each_class_has_its_own_curve(classes):
    probabilities, truth = multiclass_draw(np.random.default_rng(0), 1000, classes)
    observed, stated = calibration_curve(truth == 2, probabilities[:, 2], n_bins=10)
    curve = report_of(classified(probabilities, truth)).reliability(label="c2")
    assert [point.stated for point in curve] == pytest.approx(stated)
    assert [point.observed for point in curve] == pytest.approx(observed)


@pytest.mark.parametrize(
    ("spread", "verdict"), [(1, "about right"), (1.4, "over-confident"), (0.7, "under-confident")]
)
def test_a_regressor_is_judged_by_achieved_against_nominal_coverage(spread, verdict):
    error = np.random.default_rng(0).normal(0, spread, 4000)
    report = report_of(regressed(np.zeros(4000), error, levels=2 * ndtr(np.abs(error)) - 1))
    at_ninety = next(point for point in report.reliability() if point.stated == 0.9)
    assert at_ninety.observed == pytest.approx(np.mean(np.abs(error) < 1.6448536))
    assert report.verdict == verdict
