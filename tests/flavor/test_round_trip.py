import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
import yaml
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeRegressor

import mlflow_conformal as mc
from tests.support.fitted import FEATURES, boosted, encoded, table

FIT, HELD, FRESH = table(400, seed=0), table(300, seed=1), table(60, seed=2)


def assert_survives(conformal, folder, X=FRESH[FEATURES]):
    mc.save_model(conformal, folder)
    expected = conformal.predict(X)
    pd.testing.assert_frame_equal(mc.load_model(folder).predict(X), expected, check_exact=True)
    served = mlflow.pyfunc.load_model(folder, suppress_warnings=True)
    pd.testing.assert_frame_equal(served.predict(X), expected, check_exact=True)
    assert served.metadata.get_output_schema().input_names() == list(expected.columns)
    parts = yaml.safe_load((folder / "MLmodel").read_text())["flavors"]["conformal"]["parts"]
    return parts["base"]


def quantile_pair():
    return tuple(boosted("minutes", objective="reg:quantileerror", quantile_alpha=q) for q in (0.05, 0.95))


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("late", {}),
        ("late", {"method": "mondrian", "recalibration": "platt"}),
        ("late", {"method": "kernel", "rule": "relative_bounds", "min_probability": 0.6}),
        ("late", {"method": "localized", "recalibration": "isotonic"}),
        ("late", {"recalibration": "venn_abers", "classes": ["on time", "late"]}),
        ("late", {"recalibration": "auto", "positive": 0, "reference_rows": 0}),
        ("grade", {"score": "aps"}),
        ("grade", {"score": "raps", "recalibration": "temperature"}),
        ("grade", {"method": "mondrian", "by": "colour", "recalibration": "platt"}),
        ("grade", {"method": "kernel"}),
        ("minutes", {}),
        ("minutes", {"score": "normalized"}),
        ("minutes", {"score": "cqr"}),
        ("minutes", {"method": "kernel", "standardize": False}),
        ("minutes", {"method": "localized"}),
        ("minutes", {"method": "mondrian", "by": "member"}),
    ],
    ids=str,
)
def test_every_method_gives_identical_output_after_loading(target, settings, tmp_path):
    base = encoded(LogisticRegression(), target) if target == "grade" else boosted(target)
    y = HELD[target].map(dict(enumerate(settings["classes"]))) if "classes" in settings else HELD[target]
    pair = quantile_pair() if settings.get("score") == "cqr" else None
    assert_survives(mc.calibrate(base, HELD[FEATURES], y, quantile_models=pair, **settings), tmp_path)


def stopped_early():
    model = xgboost.XGBClassifier(learning_rate=0.9, early_stopping_rounds=5, enable_categorical=True)
    model.fit(FIT[FEATURES], FIT.late, eval_set=[(HELD[FEATURES], HELD.late)], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model


def light_stopped_early():
    model = lightgbm.LGBMClassifier(learning_rate=0.6, verbose=-1, n_jobs=1)
    stop = [lightgbm.early_stopping(5, verbose=False)]
    return model.fit(FIT[FEATURES], FIT.grade, eval_set=[(HELD[FEATURES], HELD.grade)], callbacks=stop)


def light_booster():
    return lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(FIT[FEATURES], FIT.minutes), 5)


@pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
@pytest.mark.parametrize(
    ("fit", "target", "stored_as"),
    [
        (stopped_early, "late", "xgboost"),
        (lambda: stopped_early().get_booster(), "late", "xgboost"),
        (lambda: boosted("minutes", missing=0), "minutes", "xgboost"),
        (light_stopped_early, "grade", "lightgbm"),
        (light_booster, "minutes", "lightgbm"),
        (lambda: encoded(RandomForestClassifier(3, random_state=0), "grade"), "grade", "skops"),
        (lambda: HistGradientBoostingClassifier(max_iter=3).fit(FIT[FEATURES], FIT.late), "late", "skops"),
        (lambda: encoded(CalibratedClassifierCV(LogisticRegression(), cv=2), "late"), "late", "skops"),
        (lambda: encoded(xgboost.XGBClassifier(n_estimators=3), "late"), "late", "skops"),
    ],
)
def test_every_library_is_stored_without_pickle(fit, target, stored_as, tmp_path):
    base = fit()
    assert assert_survives(mc.calibrate(base, HELD[FEATURES], HELD[target]), tmp_path)["format"] == stored_as
    assert type(mc.load_model(tmp_path).base) is type(base)
    assert not list(tmp_path.rglob("*.pkl"))


def test_a_model_of_arrays_takes_arrays(tmp_path):
    X = np.random.default_rng(0).normal(size=(100, 2))
    assert_survives(
        mc.calibrate(DecisionTreeRegressor(max_depth=2).fit(X, X[:, 0] ** 2), X, X[:, 0] ** 2), tmp_path, X
    )


def test_the_signature_takes_the_same_rows_in_other_types(tmp_path):
    conformal = mc.calibrate(boosted("late"), HELD[FEATURES], HELD.late)
    mc.save_model(conformal, tmp_path)
    served = mlflow.pyfunc.load_model(tmp_path)
    X = FRESH[FEATURES].assign(x=FRESH.x.round())
    X.loc[0, "count"] = pd.NA
    retyped = X.astype({"x": "int64", "count": "float64", "colour": object})[FEATURES[::-1]]
    for given in (X, retyped):
        pd.testing.assert_frame_equal(served.predict(given), conformal.predict(X))
    pd.testing.assert_frame_equal(served.predict(X, params={"alpha": 0.4}), conformal.predict(X, alpha=0.4))
    with pytest.raises(mc.InputError, match="needs at least 999 calibration rows"):
        served.predict(X, params={"alpha": 0.001})


SHOPS = pd.DataFrame({"size": np.arange(240.0) % 17, "town": np.tile(["b", "c", "a"], 80)})
SALES = SHOPS["size"] + (SHOPS["town"] == "a") + np.random.default_rng(0).normal(size=240)


@pytest.mark.parametrize(
    "steps",
    [
        [(OneHotEncoder(), SHOPS.columns[1:]), ("passthrough", SHOPS.select_dtypes("number").columns)],
        [(OrdinalEncoder(categories=[SHOPS["town"].unique()]), ["town"])],
        [(OrdinalEncoder(categories=[SHOPS["town"].astype("category").unique()]), ["town"])],
        [(SimpleImputer(missing_values=pd.NA), SHOPS.dtypes == "float64")],
        [("passthrough", pd.RangeIndex(1))],
    ],
    ids=["columns", "unique", "categories", "mask and NA", "range"],
)
def test_pandas_objects_among_a_pipelines_settings_need_no_pickle(steps, tmp_path):
    base = make_pipeline(make_column_transformer(*steps), LinearRegression()).fit(SHOPS, SALES)
    assert assert_survives(mc.calibrate(base, SHOPS, SALES), tmp_path, SHOPS)["format"] == "skops"
    columns = mc.load_model(tmp_path).base[0].transformers[0][2]
    assert type(columns) in (type(steps[0][1]), pd.Index)
