"""Calibration on out-of-fold predictions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor, Ridge
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from mlflow_conformal import InputError, calibrate, evaluate
from tests.support.candidates import BOTH, draw


def test_dated_folds_are_blocks_of_time_and_the_model_is_fitted_on_all_rows():
    rows, learner = draw("regression", 200, 0), DecisionTreeRegressor(random_state=0)
    X = rows[list(BOTH)].assign(ts=pd.date_range("2025-01-01", periods=200, freq="h"))
    expected = np.abs(rows.y - cross_val_predict(learner, rows[list(BOTH)], rows.y, cv=KFold(5)))
    model = calibrate(learner, X, rows.y, cv=5, time="ts")
    assert np.allclose(model.spec.scores, np.sort(expected)) and list(model.spec.inputs) == list(BOTH)
    assert np.allclose(model.predict(X).prediction, rows.y) and not hasattr(learner, "tree_")
    assert "no finite-sample proof" in model.spec.notes[-1]
    with pytest.raises(InputError, match="200 of 200 rows are ones that the model was fitted on"):
        calibrate(model, X, rows.y)


@pytest.mark.filterwarnings("ignore:.*have no label")
@pytest.mark.parametrize(
    ("task", "learner", "keywords"),
    [
        ("binary", LogisticRegression(), {"positive": 0, "method": "mondrian"}),
        ("multiclass", LogisticRegression(), {"recalibration": "temperature"}),
        (
            "regression",
            Ridge(),
            {"quantile_models": [QuantileRegressor(quantile=q, alpha=0) for q in (0.1, 0.9)]},
        ),
    ],
)
@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray, lambda X: X.to_numpy().tolist()])
def test_other_models_and_forms_of_rows(task, learner, keywords, form):
    rows, fresh = draw(task, 500, 0), draw(task, 3000, 1)
    model = calibrate(learner, form(rows[list(BOTH)]), rows.y.where(rows.index > 9), cv=4, **keywords)
    report = evaluate(model, form(fresh[list(BOTH)]), fresh.y)
    assert report.metrics["coverage/empirical"] == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(("twice", "dated"), [(300, False), (600, False), (600, True)])
def test_copies_of_a_row_share_a_fold(twice, dated):
    rows, fresh = draw("regression", 600, 0), draw("regression", 3000, 1)
    rows = pd.concat([rows, rows[:twice]])
    time = pd.date_range("2025-01-01", periods=len(rows), freq="h") if dated else None
    model = calibrate(DecisionTreeRegressor(random_state=0), rows[list(BOTH)], rows.y, cv=10, time=time)
    report = evaluate(model, fresh[list(BOTH)], fresh.y)
    assert report.metrics["coverage/empirical"] == pytest.approx(0.9, abs=0.04)


def test_rows_that_are_equal_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"store": rng.integers(30, size=3000)})
    y = rng.poisson(1 + X.store % 3)
    model = calibrate(DecisionTreeRegressor(), X[:1500], y[:1500], cv=10)
    held_out = calibrate(model.base, X[1500:], y[1500:])
    assert model.spec.threshold() == pytest.approx(held_out.spec.threshold(), rel=0.08)


def test_what_cannot_be_cross_fitted_is_refused():
    rows = draw("binary", 100, 0)
    X = rows[list(BOTH)]
    for cv in (1, 2.5, KFold(3)):
        with pytest.raises(InputError, match="cv must be a number of folds"):
            calibrate(LinearRegression(), X, rows.y, cv=cv)
    with pytest.raises(InputError, match="cv needs a scikit-learn estimator"):
        calibrate(calibrate(Ridge(), X, rows.y, cv=2), X, rows.y, cv=2)
    with pytest.raises(InputError, match=r"cv must fit the estimator.*contains NaN"):
        calibrate(Ridge(), X.where(X < 1), rows.y, cv=2)
    with pytest.raises(InputError, match="one fold holds all of a class"):
        calibrate(LogisticRegression(), X, rows.y.where(rows.index > 0, 2), cv=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [Ridge(), RandomForestRegressor(20, random_state=0), GradientBoostingRegressor(n_estimators=40)],
)
def test_300_rows_cover_near_the_target(learner):
    fresh = make_friedman1(2000, noise=1, random_state=99)
    models = (calibrate(learner, *make_friedman1(300, noise=1, random_state=n), cv=10) for n in range(20))
    covered = np.mean([evaluate(each, *fresh).metrics["coverage/empirical"] for each in models])
    print(f"\n{type(learner).__name__}: {covered:.1%}")
    assert 0.89 <= covered <= 0.92
