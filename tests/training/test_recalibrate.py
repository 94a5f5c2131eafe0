import inspect

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mlflow_conformal as mc
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.training import registering
from tests.support.fitted import FEATURES, boosted, encoded, table

FIT, HELD, RECENT = table(400, seed=0), table(300, seed=1), table(300, seed=2)
REGISTERED = {"name": "model", "registered_model_name": "m", "pip_requirements": []}


@pytest.fixture
def held(store, tmp_path):
    HELD.to_csv(tmp_path / "held.csv", index=False)
    return tmp_path / "held.csv"


def versions():
    return sorted(int(each.version) for each in mlflow.search_model_versions())


def light():
    renamed = FIT[FEATURES].rename(columns={"x": "x value"})
    return lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(renamed, FIT.grade)


@pytest.mark.parametrize(
    ("flavor", "fit", "target"),
    [
        ("sklearn", lambda: encoded(LogisticRegression(), "grade"), "grade"),
        ("xgboost", lambda: boosted("late"), "late"),
        ("xgboost", lambda: boosted("minutes").get_booster(), "minutes"),
        ("lightgbm", light, "grade"),
    ],
)
def test_wrapping_from_a_file_equals_calibrating_the_object(store, tmp_path, flavor, fit, target):
    base, data = fit(), HELD.rename(columns={"x": "x value"} if flavor == "lightgbm" else {})
    log_model = getattr(mlflow, flavor).log_model
    chooses = "serialization_format" in inspect.signature(log_model).parameters
    log_model(base, **REGISTERED, **({"serialization_format": "cloudpickle"} if chooses else {}))
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", "1")
    data.iloc[:, ::-1].to_csv(tmp_path / "held.csv", index=False)

    result = mc.recalibrate("models:/m@champion", tmp_path / "held.csv", target=target)
    assert (result.model, result.source) == ("models:/m/2", "models:/m/1")
    assert mlflow.MlflowClient().get_model_version("m", "2").tags["conformal.source"] == "models:/m/1"
    expected = mc.calibrate(base, data, data[target]).predict(data)
    pd.testing.assert_frame_equal(mc.load_model(result.model).predict(data), expected)
    pd.testing.assert_frame_equal(mc.calibrate("models:/m/1", data, data[target]).predict(data), expected)


def test_a_model_of_arrays_is_told_which_columns_it_gets(held):
    base = LinearRegression().fit(FIT[["x", "member"]].to_numpy(float), FIT.minutes)
    mlflow.sklearn.log_model(base, **REGISTERED)
    result = mc.recalibrate("models:/m/1", held, target="minutes", drop=["count", "colour", "late", "grade"])
    assert result.notes[0].endswith("in this order: x, member.")
    expected = base.predict(HELD[["x", "member"]].to_numpy(float))
    assert mc.load_model(result.model).predict(HELD).prediction.tolist() == pytest.approx(expected)


def test_a_refresh_keeps_the_types_of_a_signature_that_was_given(store):
    X = HELD[["x"]]
    model = mc.calibrate(LinearRegression().fit(FIT[["x"]], FIT.minutes), X, HELD.minutes)
    typed = mlflow.models.infer_signature(X)
    mc.log_model(model, signature=typed, **REGISTERED)
    refreshed = mlflow.pyfunc.load_model(mc.recalibrate("models:/m/1", RECENT, target="minutes").model)
    assert refreshed.metadata.get_input_schema() == typed.inputs
    assert len(refreshed.predict(X, params={"alpha": 0.2})) == len(X)


def test_calibrating_adds_nothing_to_an_autologged_run(store):
    base = boosted("minutes")
    mlflow.sklearn.autolog(silent=True)
    try:
        with mlflow.start_run() as run:
            mc.calibrate(base, HELD, HELD.minutes, score="normalized")
    finally:
        mlflow.sklearn.autolog(disable=True)
    assert mlflow.get_run(run.info.run_id).data.params == {}


@pytest.mark.slow
def test_a_refresh_and_its_retry_through_a_server(server):
    name = "o'brien's \"model\""
    first = mc.calibrate(boosted("late"), RECENT, RECENT.late)
    mc.log_model(first, registered_model_name=name)
    results = [mc.recalibrate(f"models:/{name}/1", HELD) for _ in range(2)]
    assert [(each.model, each.created) for each in results] == [
        (f"models:/{name}/2", True),
        (f"models:/{name}/2", False),
    ]
    assert load_spec(results[0].model).threshold() == mc.calibrate(first, HELD, HELD.late).spec.threshold()


def log_pyfunc(function):
    signature = mlflow.models.infer_signature(pd.DataFrame({"x": [0.5], "member": [True], "colour": ["red"]}))
    return mlflow.pyfunc.log_model(python_model=function, signature=signature, **REGISTERED)


@pytest.mark.parametrize(
    ("function", "target", "classes", "found"),
    [
        (lambda model_input: model_input.x + 0.5, "minutes", None, ()),
        (lambda model_input: 1 / (1 + np.exp(-model_input.x)), "late", None, (0, 1)),
        (
            lambda model_input: model_input[[]].assign(mid=0.5, low=0.3, high=0.2),
            "grade",
            None,
            ("mid", "low", "high"),
        ),
        (
            lambda model_input: np.tile([0.5, 0.3, 0.2], (len(model_input), 1)),
            "grade",
            ["low", "mid", "high"],
            ("low", "mid", "high"),
        ),
    ],
)
def test_a_plain_pyfunc_is_wrapped(held, function, target, classes, found):
    log_pyfunc(function)
    model = mc.load_model(mc.recalibrate("models:/m/1", held, target=target, classes=classes).model)
    assert (model.classes, list(model.spec.inputs)) == (found, ["x", "member", "colour"])
    assert mc.evaluate(model, RECENT, RECENT[target]).metrics["coverage/empirical"] > 0.85


def test_a_pyfunc_that_gives_labels_does_not_pass_for_a_regressor(held):
    uri = log_pyfunc(lambda model_input: (model_input.x > 0).astype(int)).model_uri
    with pytest.raises(mc.InputError, match="must give probabilities"):
        mc.recalibrate("models:/m/1", held, target="late")
    with pytest.raises(mc.InputError, match="must give probabilities"):
        mc.calibrate(mlflow.pyfunc.load_model(uri), HELD, HELD.late)
    assert versions() == [1]


def test_a_refresh_keeps_the_settings_and_takes_new_scores(store):
    days = pd.date_range("2025-01-01", periods=300, freq="6h")
    before, after = (each.assign(ts=days, shop=np.arange(300) % 3) for each in (HELD, RECENT))
    after["minutes"] = after.minutes.where(after.index >= 4) * 3
    settings = {"alpha": 0.2, "method": "mondrian", "by": "member", "rule": "absolute_width", "limit": 4.0}
    first = mc.calibrate(boosted("minutes"), before, before.minutes, time="ts", segment=["shop"], **settings)
    mc.log_model(first, registered_model_name="m", extra_pip_requirements=["six"])

    result = mc.recalibrate("models:/m/1", after)
    second = mc.load_model(result.model)
    assert (second.spec.options, second.spec.schema) == (first.spec.options, first.spec.schema)
    assert second.spec.time_column == "ts" and "shop" in second.spec.reference.summary.by_segment
    assert second.predict(HELD).prediction.equals(first.predict(HELD).prediction)
    assert second.spec.threshold() > 2 * first.spec.threshold()
    covered = mc.evaluate(first, after, after.minutes).metrics["coverage/empirical"]
    assert result.notes[0] == "4 of 300 rows have no label and are left out."
    assert result.notes[1].startswith(f"m v1 covered {covered:.1%}")
    assert "six" in mlflow.artifacts.load_text("models:/m/2/requirements.txt").split()

    changed = mc.recalibrate("models:/m/2", RECENT, method="split", rule="none", name="other")
    third = mc.load_model(changed.model)
    assert (changed.model, third.alpha, third.method, third.spec.rule) == (
        "models:/other/1",
        0.2,
        "split",
        None,
    )
    assert "no column 'shop'" in changed.notes[0] and "no column 'ts'" in changed.notes[1]


def test_a_retry_returns_the_version_already_made(held, monkeypatch):
    mc.log_model(mc.calibrate(boosted("late"), RECENT, RECENT.late), registered_model_name="m")
    first = mc.recalibrate("models:/m/1", held)
    again = [mc.recalibrate("models:/m/1", HELD.iloc[::-1]), mc.recalibrate("models:/m/latest", held)]
    assert [(each.model, each.run_id, each.created) for each in again] == [
        ("models:/m/2", first.run_id, False)
    ] * 2
    with monkeypatch.context() as patch:
        # A racing job looks before the other has registered.
        patch.setattr(registering, "earlier_version", lambda name, tags: None)
        assert mc.recalibrate("models:/m/1", held).model == "models:/m/2"
    assert first.created and versions() == [1, 2]
    assert mc.recalibrate("models:/m/1", held, alpha=0.2).created
    assert mc.recalibrate("models:/m/1", HELD.iloc[1:]).created


def test_a_model_that_needs_pickle_is_wrapped_only_with_consent(held):
    base = make_pipeline(FunctionTransformer(lambda X: X.abs()), LinearRegression()).fit(
        FIT[["x"]], FIT.minutes
    )
    mlflow.sklearn.log_model(base, serialization_format="cloudpickle", **REGISTERED)
    with pytest.raises(mc.InputError, match="--allow-pickle"):
        mc.recalibrate("models:/m/1", held, target="minutes")
    assert versions() == [1] and len(mlflow.search_experiments()) == 1
    mc.recalibrate("models:/m/1", held, target="minutes", allow_pickle=True)
    assert mc.recalibrate("models:/m/2", RECENT).model == "models:/m/3"


def test_bad_input_registers_nothing(held):
    uri = mlflow.xgboost.log_model(boosted("late"), **REGISTERED).model_uri
    for model, data, settings, message in [
        ("models:/m/1", held, {}, "--target"),
        (uri, held, {"target": "late"}, "--name"),
        ("models:/m/7", held, {"target": "late"}, "No model is registered"),
        ("models:/m/1", held, {"target": "grade"}, "the model's classes"),
        ("models:/m/1", held, {"target": "member"}, "cannot also be a feature"),
        ("models:/m/1", HELD.drop(columns="x"), {"target": "late"}, "no column 'x'"),
        ("models:/m/1", HELD.head(5), {"target": "late"}, "at least 9 calibration rows"),
    ]:
        with pytest.raises(mc.InputError, match=message):
            mc.recalibrate(model, data, **settings)
    assert versions() == [1] and len(mlflow.search_experiments()) == 1


def test_a_text_pipeline_is_wrapped_from_a_file(store, tmp_path):
    rows = HELD[["late"]].assign(
        note=HELD.late.map({0: "on time", 1: "slow"}) + " " + HELD.colour.astype(str)
    )
    rows.assign(ts="2025-01-01").to_csv(tmp_path / "rows.csv", index=False)
    base = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(rows.note.fillna(""), rows.late)
    mlflow.sklearn.log_model(base, **REGISTERED)
    made = mc.recalibrate("models:/m/1", tmp_path / "rows.csv", target="late", time="ts")
    texts = ["very slow", ""]
    said = mlflow.pyfunc.load_model(made.model).predict(texts)
    np.testing.assert_allclose(said["probability"], base.predict_proba(texts)[:, 1])
