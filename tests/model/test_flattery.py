"""Calibration on rows that the model has seen."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from mlflow_conformal import InputError, calibrate
from tests.support.candidates import BOTH, conformal, draw, examine


@pytest.mark.parametrize(
    ("task", "learner", "seen"),
    [
        ("regression", DecisionTreeRegressor(), 1000),
        ("regression", DecisionTreeRegressor(), 700),
        ("regression", ExtraTreesRegressor(10), 1000),
        ("binary", DecisionTreeClassifier(), 1000),
        ("multiclass", KNeighborsClassifier(1), 1000),
    ],
)
def test_memorised_rows_are_refused_and_new_ones_are_not(task, learner, seen):
    rows, fresh = draw(task, 1000, 0), draw(task, 1000, 1)
    learner.fit(rows[list(BOTH)][:seen], rows.y[:seen])
    with pytest.raises(InputError, match=f"exact label of {seen:,} of these 1,000.*cv=10"):
        calibrate(learner, rows[list(BOTH)], rows.y)
    assert calibrate(learner, fresh[list(BOTH)], fresh.y).spec.threshold() > 0


def test_models_that_are_often_exact_for_a_reason_are_not_refused():
    rows = draw("regression", 1000, 0, noise=0)
    assert calibrate(LinearRegression().fit(rows[list(BOTH)], rows.y), rows[list(BOTH)], rows.y)
    sticky = rows.y.where(rows.a < 0.8, rows.y + 1)
    assert calibrate(None, pd.DataFrame({"prediction": rows.y}), sticky)


def test_rows_that_the_model_knows_are_left_out_by_calibrate_and_fail_the_gate():
    model, fitted, fresh = (
        conformal("regression", 1),
        draw("regression", 2000, 5),
        draw("regression", 2000, 6),
    )
    model = replace(
        model, spec=replace(model.spec, fitted_hashes=np.sort(model.spec.fitting_hashes(fitted, fitted.y)))
    )
    both = pd.concat([fitted, fresh])
    with pytest.warns(UserWarning, match="2,000 of 4,000 rows are ones that the model was fitted on"):
        refreshed = calibrate(model, both, both.y)
    assert np.array_equal(refreshed.spec.scores, calibrate(model, fresh, fresh.y).spec.scores)
    with pytest.raises(InputError, match="calibration needs others"):
        calibrate(model, fitted, fitted.y)
    assert examine(fresh, model)[0] == "pass"
    leakage = examine(both[1900:].round(6), model)[1]["leakage"]
    assert leakage.decision == "fail" and "equal a training row" in leakage.message
