from fractions import Fraction

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from mlflow_conformal import calibrate
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import evaluate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "shop size": rng.normal(size=400),
            "plan": pd.Categorical(rng.choice(["c", "a", "b"], 400), categories=["c", "a", "b"]),
            "floor": pd.Categorical(rng.integers(1, 4, 400).astype("int32")),
        }
    )
    return X, X["shop size"] + X["plan"].cat.codes - X["floor"].cat.codes + rng.normal(size=400) / 2


def encoded_line():
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["plan", "floor"]), remainder="passthrough"
    )
    return make_pipeline(encoder, LinearRegression())


REGRESSORS = {
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=8, enable_categorical=True),
    "lightgbm": lambda: lightgbm.LGBMRegressor(n_estimators=8, verbose=-1),
    "histogram": lambda: HistGradientBoostingRegressor(max_iter=8),
    "pipeline": encoded_line,
}


@pytest.mark.parametrize("library", REGRESSORS)
@pytest.mark.parametrize("dtype", [None, str, object])
def test_categories_reach_the_model_as_it_was_fitted(table, library, dtype):
    X, y = table
    base = REGRESSORS[library]().fit(X, y)
    rows = (X["plan"] != "b").to_numpy()
    narrowed = X[rows].assign(plan=X["plan"][rows].cat.remove_unused_categories())
    held = narrowed.astype({"plan": dtype, "floor": dtype}) if dtype else narrowed
    model = calibrate(base, held.assign(extra=1).iloc[:, ::-1], y[rows])
    fresh = X.astype(str).rename(columns=str.upper)
    assert list(model.spec.inputs) == list(X.columns)
    np.testing.assert_allclose(model.predict(fresh)["prediction"], base.predict(X))
    only_b = (X["plan"] == "b").to_numpy()
    np.testing.assert_allclose(model.predict(fresh[only_b])["prediction"], base.predict(X)[only_b])

    unseen, blank = fresh[:5].assign(PLAN="z"), fresh[:5].assign(PLAN=None)
    pd.testing.assert_frame_equal(model.predict(unseen), model.predict(blank))
    assert evaluate(model, unseen, y[:5]).metrics["rows/unseen_category"] == 5
    assert "rows/unseen_category" not in evaluate(model, blank, y[:5]).metrics


def test_levels_that_xgboost_cannot_report_must_come_with_the_rows(table):
    X, y = table
    X = X.assign(plan=X["plan"].cat.rename_categories(["é", "zü", "b"]))
    base = REGRESSORS["xgboost"]().fit(X, y)
    np.testing.assert_array_equal(calibrate(base, X, y).predict(X.astype(str))["prediction"], base.predict(X))
    with pytest.raises(InputError, match="category dtype"):
        calibrate(base, X.astype({"plan": str}), y)


@pytest.mark.parametrize(("objective", "cuts"), [("binary:logistic", [0]), ("multi:softmax", [-1, 1])])
def test_a_booster_stops_where_its_wrapper_does(table, objective, cuts):
    X, y = table[0], np.digitize(table[1], cuts)
    base = xgboost.XGBClassifier(
        objective=objective, early_stopping_rounds=3, learning_rate=1, enable_categorical=True
    )
    base.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False)
    assert base.best_iteration + 1 < base.get_booster().num_boosted_rounds()
    names = ["x", "m", "a"][: len(cuts) + 1]
    said = calibrate(base.get_booster(), X, np.array(names)[y], classes=names).predict(X)
    np.testing.assert_allclose(
        said.filter(like="probability").iloc[:, -1], base.predict_proba(X)[:, -1], atol=1e-6
    )
    assert said["prediction"].tolist() == np.array(names)[base.predict(X)].tolist()


@pytest.mark.parametrize(
    ("objective", "cuts"), [("binary", [0]), ("multiclass", [-1, 1]), ("multiclassova", [-1, 1])]
)
def test_a_lightgbm_booster_is_a_classifier(table, objective, cuts):
    X, y = table[0], np.digitize(table[1], cuts)
    base = lightgbm.LGBMClassifier(objective=objective, n_estimators=8, verbose=-1).fit(X, y)
    booster = lightgbm.Booster(model_str=base.booster_.model_to_string())
    pd.testing.assert_frame_equal(calibrate(booster, X, y).predict(X), calibrate(base, X, y).predict(X))


def test_three_predicted_quantiles_give_cqr(table):
    X, y = table
    base = xgboost.XGBRegressor(
        objective="reg:quantileerror",
        quantile_alpha=[0.05, 0.5, 0.95],
        n_estimators=8,
        enable_categorical=True,
    ).fit(X, y)
    model, (low, middle, _) = calibrate(base, X, y), np.sort(base.predict(X)).T
    assert model.score == "cqr"
    np.testing.assert_array_equal(model.predict(X)["prediction"], middle)
    np.testing.assert_allclose(model.predict(X)["lower"], low - model.spec.threshold(), atol=1e-6)


def test_a_model_fitted_on_an_array_takes_a_frame_with_columns_of_ours(table):
    X, y = table[0][["shop size"]].assign(ts=pd.Timestamp("2025-01-01"), plan=table[0]["plan"]), table[1] > 0
    base = LogisticRegression().fit(X[["shop size"]].to_numpy(), y)
    model = calibrate(base, X, y, method="mondrian", by="plan", time="ts")
    assert model.spec.inputs == {"shop size": "number", "plan": "text"}
    np.testing.assert_allclose(
        model.predict(X)["probability"], base.predict_proba(X[["shop size"]].to_numpy())[:, 1]
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda X, y: LogisticRegression(), "must be fitted"),
        (lambda X, y: xgboost.XGBClassifier(), "must be fitted"),
        (lambda X, y: RidgeClassifier().fit(X, y), "must have predict_proba"),
        (lambda X, y: LinearRegression().fit(X, np.column_stack([y, y])), "one value for each row"),
        (lambda X, y: LinearRegression().fit(X[:, :1], y), "takes 1 unnamed features, got 2"),
        (lambda X, y: object(), "must have predict"),
    ],
)
def test_unusable_models_are_refused(make, message):
    X, y = np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 2
    with pytest.raises(InputError, match=message):
        calibrate(make(X, y), X, y)


def test_a_blank_that_the_model_cannot_take_is_named():
    X = pd.DataFrame({"age": np.arange(20.0)})
    model = calibrate(LinearRegression().fit(X, X["age"]), X, X["age"])
    with pytest.raises(InputError, match=r"Column 'age' is missing.* in row 1"):
        model.predict(pd.DataFrame({"age": [1, None]}))


def test_three_targets_are_not_taken_for_quantiles():
    X = np.random.default_rng(0).normal(size=(30, 1))
    base = LinearRegression().fit(X, X + np.array([5, 500, 300]))
    with pytest.raises(InputError, match=r"one model for each target.*score='cqr'"):
        calibrate(base, X, X[:, 0])
    said = calibrate(base, X, X[:, 0] + 300, score="cqr")
    assert said.predict([[0]])["prediction"][0] == pytest.approx(300)
    assert calibrate(said, X, X[:, 0]).score == "cqr"


def test_only_labels_of_0_and_1_make_a_logistic_booster_a_classifier(table):
    X, share = table[0][["shop size"]], 1 / (1 + np.exp(-table[1]))
    booster = xgboost.train({"objective": "reg:logistic"}, xgboost.DMatrix(X, share), 2)
    assert calibrate(booster, X, share).task == "regression"
    assert calibrate(booster, X, share > 0.5).task == "binary"
    regressor = calibrate(booster, X, share.round(), score="absolute")
    assert "taken as a regressor" in regressor.spec.notes[0]
    assert calibrate(regressor, X, share.round()).task == "regression"


def test_a_decision_rule_gives_way_to_recalibration(table):
    X, y = table[0][["shop size"]], table[1] > 1
    base = FixedThresholdClassifier(LogisticRegression(), threshold=0.1).fit(X, y)
    own, new = (calibrate(base, X, y, recalibration=each).predict(X) for each in (None, "platt"))
    assert own["prediction"].tolist() == base.predict(X).tolist()
    assert (
        new["prediction"].equals(new["probability"] > 0.5)
        and new["prediction"].sum() < own["prediction"].sum()
    )


@pytest.mark.parametrize("dtype", [object, "category"])
def test_an_encoder_that_refuses_unseen_values_gets_a_blank(dtype):
    X = pd.DataFrame({"plan": ["a", "a", "b"] * 5}, dtype=dtype)
    steps = SimpleImputer(strategy="most_frequent"), OneHotEncoder(), LinearRegression()
    model = calibrate(make_pipeline(*steps).fit(X, y := [1, 1, 2] * 5), X, y)
    assert model.predict(pd.DataFrame({"plan": ["z", "b"]}))["prediction"].tolist() == pytest.approx([1, 2])


def test_a_category_is_blanked_only_once_the_model_refuses_it():
    class Coded:
        def predict(self, X):
            return np.array([10, 20, 0])[X["plan"].cat.codes.map({-1: 2, 0: 0, 1: 1})] + X["day"].str.len()

    X = pd.DataFrame({"plan": pd.Categorical(["a", "b"] * 6), "day": "Mon"})
    model, fresh = (
        calibrate(Coded(), X, np.arange(12)),
        pd.DataFrame({"plan": ["z", "b"], "day": ["Friday", "Mon"]}),
    )
    assert model.predict(fresh)["prediction"].tolist() == [6, 23]
    assert evaluate(model, fresh, [0, 0]).metrics["rows/unseen_category"] == 1


@pytest.mark.parametrize(
    ("cells", "read"),
    [
        ([Fraction(1, 2), Fraction(1, 3)], lambda cell: cell.denominator),
        ([1, 22], lambda cell: len(str(cell))),
    ],
)
def test_a_model_that_needs_a_type_which_no_request_keeps_is_refused(cells, read):
    class Typed:
        def predict(self, X):
            return X["part"].map(read)

    with pytest.raises(InputError, match="depends on the Python type of the cells of 'part'"):
        calibrate(Typed(), pd.DataFrame({"part": cells * 6}, dtype=object), np.arange(12))


def test_long_codes_keep_their_digits_beside_a_blank():
    X = pd.DataFrame({"code": pd.array([2**60 + 1, 2**60 + 2] * 6, "Int64")})

    class Last:
        def predict(self, X):
            return (X["code"] % 10).fillna(-1)

    fresh = pd.DataFrame({"code": [str(2**60 + 3), None, "7"]})
    assert calibrate(Last(), X, np.arange(12)).predict(fresh)["prediction"].tolist() == [9, -1, 7]
