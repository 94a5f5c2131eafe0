import json
import pickle
import shutil
import sys
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
import skops.io
import yaml
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import FunctionTransformer

import mlflow_conformal as mc
from mlflow_conformal import flavor
from mlflow_conformal.flavor.formats import is_trusted
from mlflow_conformal.flavor.loading import PyfuncAdapter
from tests.support.fitted import FEATURES, boosted, encoded, table

HELD = table(200, seed=1)
X = HELD[FEATURES]


@pytest.fixture(scope="module")
def conformal():
    return mc.calibrate(boosted("late"), X, HELD.late)


@pytest.fixture
def saved(conformal, tmp_path):
    mc.save_model(conformal, tmp_path / "saved")
    return tmp_path / "saved"


def homemade():
    class Doubler:
        def predict(self, X):
            return 2 * X["x"]

    return mc.calibrate(Doubler(), X, HELD.minutes)


def test_the_loader_name_never_changes(saved):
    described = yaml.safe_load((saved / "MLmodel").read_text())
    assert described["flavors"]["python_function"]["loader_module"] == "mlflow_conformal.flavor"
    assert described["flavors"]["conformal"]["format_version"] == 1


def test_requirements_are_pinned_and_never_name_this_package(conformal, saved, tmp_path):
    lines = (saved / "requirements.txt").read_text().split()
    assert f"mlflow=={mlflow.__version__}" in lines
    assert {"xgboost", "numpy", "pandas"} <= {line.partition("==")[0] for line in lines}
    mc.save_model(
        conformal, tmp_path / "extra", extra_pip_requirements=["MLflow_Conformal>=1", "numpy>=2", "six"]
    )
    extra = (tmp_path / "extra" / "requirements.txt").read_text().split()
    assert set(extra) - set(lines) == {"numpy>=2", "six"}
    assert len(extra) == len(lines) + 1
    assert "conformal" not in (tmp_path / "extra" / "conda.yaml").read_text().lower()


def test_logging_links_the_calibration_figures_and_registers(conformal, store):
    with mlflow.start_run() as run:
        mlflow.log_param("alpha", "the base model's own")
        info = mc.log_model(conformal, name="model", registered_model_name="churn", input_example=X.head(3))
    logged = mlflow.get_logged_model(info.model_id)
    metrics = {each.key: each.value for each in logged.metrics}
    assert metrics["reference/rows"] == 200
    assert metrics["reference/threshold"] == np.sort(conformal.spec.scores)[180]
    assert metrics["reference/brier"] == pytest.approx(
        mc.evaluate(conformal, X, HELD.late).metrics["calibration/brier"]
    )
    assert logged.params["conformal.alpha"] == "0.1"
    mlflow.MlflowClient().set_registered_model_alias("churn", "champion", "1")
    for uri in (
        "models:/churn/1",
        "models:/churn@champion",
        "models:/churn/latest",
        info.model_uri,
        f"runs:/{run.info.run_id}/model",
    ):
        assert flavor.load_spec(uri).threshold() == conformal.spec.threshold()
        pd.testing.assert_frame_equal(mc.load_model(uri).predict(X), conformal.predict(X))
    with pytest.raises(mc.InputError, match="No model was found"):
        mc.load_model("models:/churn/2")


@pytest.mark.parametrize("example", [X.head(3), X[["x"]].head(3).to_numpy()], ids=["table", "array"])
def test_an_input_example_is_stored_as_mlflow_stores_it(example, tmp_path):
    rows = X if isinstance(example, pd.DataFrame) else X[["x"]].to_numpy()
    base = encoded(LinearRegression(), "minutes") if rows is X else LinearRegression().fit(rows, HELD.minutes)
    model = mc.calibrate(base, rows, HELD.minutes)
    mc.save_model(model, tmp_path / "ours", input_example=example)
    mlflow.pyfunc.save_model(
        tmp_path / "theirs",
        python_model=lambda model_input: model_input,
        input_example=example,
        pip_requirements=[],
    )
    ours, theirs = (mlflow.models.Model.load(tmp_path / each) for each in ("ours", "theirs"))
    assert ours.saved_input_example_info == theirs.saved_input_example_info
    for name in ("input_example.json", "serving_input_example.json"):
        assert (tmp_path / "ours" / name).read_text() == (tmp_path / "theirs" / name).read_text()


def test_logging_without_a_run_leaves_none_open(conformal, store):
    info = mc.log_model(conformal)
    assert mlflow.active_run() is None
    assert mlflow.get_run(info.run_id).info.status == "FINISHED"


def test_the_spec_loads_without_the_base_model(conformal, saved):
    shutil.rmtree(saved / "base")
    assert flavor.load_spec(str(saved)).target == "late"
    with pytest.raises(mc.InputError, match="'base' is damaged"):
        mc.load_model(saved)


def test_another_flavor_has_no_spec(tmp_path):
    mlflow.xgboost.save_model(boosted("late"), tmp_path / "plain", pip_requirements=[])
    assert flavor.load_spec(str(tmp_path / "plain")) is None
    with pytest.raises(mc.InputError, match="not a conformal model"):
        mc.load_model(tmp_path / "plain")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("format_version: 1", "format_version: 2"), "Upgrade mlflow-conformal"),
        (lambda text: text.replace("parts:", "pieces:"), "damaged"),
        (lambda text: "[" + text, "damaged"),
    ],
)
def test_a_damaged_or_newer_description_is_named(saved, change, message):
    (saved / "MLmodel").write_text(change((saved / "MLmodel").read_text()))
    with pytest.raises(mc.InputError, match=message):
        mc.load_model(saved)


def test_pickle_needs_consent_and_a_refusal_writes_nothing(store, tmp_path, monkeypatch):
    model = homemade()
    with pytest.raises(mc.InputError, match=r"Doubler.*allow_pickle=True"):
        mc.log_model(model, registered_model_name="own")
    with pytest.raises(mc.InputError, match="allow_pickle=True"):
        mc.save_model(model, tmp_path / "own")
    assert not (tmp_path / "own").exists()
    assert not mlflow.search_registered_models()
    assert mlflow.search_runs(["0"]).empty and mlflow.search_logged_models(["0"]).empty

    mc.save_model(model, tmp_path / "own", allow_pickle=True)
    pd.testing.assert_frame_equal(mc.load_model(tmp_path / "own").predict(X), model.predict(X))
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    with pytest.raises(mc.InputError, match="MLFLOW_ALLOW_PICKLE_DESERIALIZATION forbids"):
        mc.load_model(tmp_path / "own")


def test_code_paths_travel_with_a_pickled_model(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "halving.py").write_text(
        "class Halver:\n    def predict(self, X):\n        return X['x'] / 2\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "src")
        model = mc.calibrate(__import__("halving").Halver(), X, HELD.minutes)
        mc.save_model(
            model, tmp_path / "own", allow_pickle=True, code_paths=[tmp_path / "src" / "halving.py"]
        )
    del sys.modules["halving"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert mc.load_model(tmp_path / "own").predict(X).prediction.tolist() == (X.x / 2).tolist()


def test_a_stored_file_cannot_widen_what_is_trusted(tmp_path):
    mc.save_model(mc.calibrate(encoded(LinearRegression(), "minutes"), X, HELD.minutes), tmp_path)
    skops.io.dump(FunctionTransformer(json.dumps), tmp_path / "base" / "model.skops")
    with pytest.raises(mc.InputError, match=r"holds json\.dumps"):
        mc.load_model(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "sklearn.datasets.fetch_openml",
        "sklearn.base.defaultdict",
        "sklearn.nothing.Here",
        "numpy.memmap",
        "sklearnish.Model",
    ],
)
def test_only_model_parts_of_known_libraries_are_trusted(name):
    assert not is_trusted(name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, folder: mc.save_model(model, folder), "new or empty folder"),
        (lambda model, folder: mc.save_model(model.base, folder / "new"), "Pass it to calibrate first"),
        (
            lambda model, folder: mc.save_model(model, folder / "new", input_example=X[["x"]]),
            "no column 'count'",
        ),
        (lambda model, folder: mc.log_model(model, registered_model_name="a/b"), "does not accept the name"),
        (lambda model, folder: mc.log_model(model, name="a.b"), "Invalid model name"),
    ],
)
def test_bad_arguments_are_refused(conformal, saved, store, call, message):
    with pytest.raises(mc.InputError, match=message):
        call(conformal, saved)


def test_an_infinite_bound_is_served_as_null():
    bounds = {"lower": np.array([-np.inf, 0.0]), "upper": np.array([1.0, np.inf])}
    unbounded = SimpleNamespace(_answer=lambda X, alpha: (bounds, pd.RangeIndex(2)), id=())
    answer = PyfuncAdapter(unbounded).predict(X).to_dict("list")
    assert json.dumps(answer, allow_nan=False) == '{"lower": [null, 0.0], "upper": [1.0, null]}'


def test_a_wrapped_pyfunc_is_copied_in_and_travels_between_processes(tmp_path):
    def triple(model_input):
        return 3 * model_input["x"]

    signature = mlflow.models.infer_signature(X[["x"]])
    mlflow.pyfunc.save_model(
        tmp_path / "plain", python_model=triple, signature=signature, pip_requirements=["six"]
    )
    mc.save_model(mc.calibrate(tmp_path / "plain", X, HELD.minutes), tmp_path / "ours")
    shutil.rmtree(tmp_path / "plain")
    assert "six" in (tmp_path / "ours" / "requirements.txt").read_text().split()
    sent = pickle.dumps(mc.load_model(tmp_path / "ours"))
    shutil.rmtree(tmp_path / "ours")
    assert pickle.loads(sent).predict(X).prediction.tolist() == (3 * X.x).tolist()
