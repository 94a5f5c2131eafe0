"""Agreement with other libraries. There are 500 calibration rows, so no rank falls on a whole number."""

import numpy as np
import pytest
from crepes import WrapClassifier, WrapRegressor
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.datasets import make_classification, make_regression
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss

from mlflow_conformal import calibrate
from mlflow_conformal.model.conformal import evaluate
from tests.support.echo_models import outcomes_of

FIT, HELD, FRESH = slice(0, 300), slice(300, 800), slice(800, None)


@pytest.fixture(params=[2, 4])
def classifier(request):
    X, y = make_classification(1300, n_informative=6, n_classes=request.param, random_state=0)
    return LogisticRegression().fit(X[FIT], y[FIT]), X, y


def test_sets_agree_with_mapie(classifier):
    base, X, y = classifier
    model = calibrate(base, X[HELD], y[HELD])
    peer = SplitConformalClassifier(base, confidence_level=0.9).conformalize(X[HELD], y[HELD])
    expected = [np.flatnonzero(row).tolist() for row in peer.predict_set(X[FRESH])[1][:, :, 0]]
    assert model.predict(X[FRESH])["set"].tolist() == expected


def test_class_conditional_sets_agree_with_crepes(classifier):
    base, X, y = classifier
    peer = WrapClassifier(base)
    peer.calibrate(X[HELD], y[HELD], class_cond=True)
    expected = peer.predict_p(X[FRESH], smoothing=False) > 0.1
    sets = outcomes_of(calibrate(base, X[HELD], y[HELD], method="mondrian"), X[FRESH]).forecast.sets
    np.testing.assert_array_equal(sets, expected)


def test_brier_score_agrees_with_scikit_learn(classifier):
    base, X, y = classifier
    probabilities = base.predict_proba(X[FRESH])
    expected = sum(brier_score_loss(y[FRESH] == each, probabilities[:, each]) for each in base.classes_)
    metrics = evaluate(calibrate(base, X[HELD], y[HELD]), X[FRESH], y[FRESH]).metrics
    assert metrics["calibration/brier"] == pytest.approx(
        expected / 2 if len(base.classes_) == 2 else expected
    )


def test_intervals_agree_with_mapie_and_crepes():
    X, y = make_regression(1300, 5, noise=10, random_state=0)
    base = LinearRegression().fit(X[FIT], y[FIT])
    ours = calibrate(base, X[HELD], y[HELD]).predict(X[FRESH])[["lower", "upper"]]
    mapie = SplitConformalRegressor(base, confidence_level=0.9).conformalize(X[HELD], y[HELD])
    np.testing.assert_allclose(ours, mapie.predict_interval(X[FRESH])[1][:, :, 0])
    crepes = WrapRegressor(base)
    crepes.calibrate(X[HELD], y[HELD])
    np.testing.assert_allclose(ours, crepes.predict_int(X[FRESH], confidence=0.9))
