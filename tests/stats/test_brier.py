from dataclasses import astuple

import numpy as np
import pytest
from scipy.special import expit
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score

from mlflow_conformal.stats.metrics.reliability import area_under_curve, class_areas, split_brier
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from tests.support.stated import binary_draw, classified, multiclass_draw


@pytest.mark.parametrize(
    ("probabilities", "truth", "score"),
    [
        ([0.9], [1], 0.01),
        ([0.97], [0], 0.9409),
        pytest.param([0.1, 0.3], [0, 0], 0.05, id="one class in the window"),
        pytest.param([0.9, 0.2], [1, 0], 0.025, id="positive class"),
        pytest.param([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]], [0, 2], 0.06, id="class order"),
    ],
)
def test_worked_brier_scores(probabilities, truth, score):
    assert summarise(classified(probabilities, truth)).brier.mean == pytest.approx(score)


def isotonic_split(probability, event):
    fitted = IsotonicRegression().fit_transform(probability, event.astype(float))
    best, uncertainty = np.mean((fitted - event) ** 2), np.var(event)
    return np.array([np.mean((probability - event) ** 2) - best, uncertainty - best, uncertainty])


@pytest.mark.parametrize("centre", [0, -6, 6], ids=["balanced", "rare", "near certain"])
@pytest.mark.parametrize("sharpen", [1, 2])
def test_binary_split_and_area_agree_with_scikit_learn(centre, sharpen):
    log_odds, truth = binary_draw(np.random.default_rng(0), 50_000, centre=centre)
    probability = expit(centre + sharpen * (log_odds - centre))
    summary = summarise(classified(probability, truth))
    assert astuple(split_brier(summary)) == pytest.approx(
        isotonic_split(probability, truth), abs=0.005 * np.var(truth)
    )
    assert area_under_curve(summary) == pytest.approx(roc_auc_score(truth, probability), abs=0.001)


@pytest.mark.parametrize(("classes", "tolerance"), [(4, 0.003), (30, 0.015), (120, 0.04)])
def test_multiclass_split_and_area_agree_with_scikit_learn(classes, tolerance):
    probabilities, truth = multiclass_draw(np.random.default_rng(0), 6000, classes)
    summary = summarise(classified(probabilities, truth))
    split = split_brier(summary)
    exact = sum(isotonic_split(probabilities[:, column], truth == column) for column in range(classes))
    assert astuple(split) == pytest.approx(exact, abs=tolerance)
    assert split.miscalibration - split.discrimination + split.uncertainty == pytest.approx(
        summary.brier.mean
    )
    area = roc_auc_score(truth, probabilities, multi_class="ovr")
    assert area_under_curve(summary) == pytest.approx(area, abs=tolerance / 4)


def test_the_split_is_exact_for_a_few_distinct_probabilities():
    probability, truth = np.repeat([0.1, 0.4, 0.8], 4), np.array([0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 1, 0])
    summary = summarise(classified(probability, truth))
    assert astuple(split_brier(summary)) == pytest.approx(isotonic_split(probability, truth))
    assert area_under_curve(summary) == pytest.approx(roc_auc_score(truth, probability))


def test_one_class_has_no_area_and_only_miscalibration():
    summary = summarise(classified([0.1, 0.3], [0, 0]))
    assert area_under_curve(summary) is None
    assert astuple(split_brier(summary)) == pytest.approx((0.05, 0, 0))


def test_no_rows_have_no_area():
    assert area_under_curve(Summary()) is None


def test_an_absent_class_is_left_out_of_the_area():
    summary = summarise(classified([[0.7, 0.1, 0.2], [0.2, 0.1, 0.7]], [0, 2]))
    assert {column: each.area for column, each in class_areas(summary).items()} == {0: 1, 2: 1}


@pytest.mark.parametrize("centre", [0, -3])
def test_the_variance_of_the_area_matches_its_spread_over_samples(centre):
    rng = np.random.default_rng(0)
    draws = (binary_draw(rng, 1000, centre=centre) for _ in range(200))
    areas = [class_areas(summarise(classified(expit(odds), truth)))[0] for odds, truth in draws]
    stated = np.sqrt(np.mean([each.variance for each in areas]))
    assert stated == pytest.approx(np.std([each.area for each in areas]), rel=0.15)
