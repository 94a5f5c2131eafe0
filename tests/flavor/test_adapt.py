"""A loaded model that follows its version's published threshold."""

import pickle
import threading
import time
import weakref
from datetime import UTC, datetime, timedelta
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server

import mlflow_conformal as mc
from mlflow_conformal.flavor.following import ThresholdFollower
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import publish_thresholds
from tests.support.candidates import conformal, draw
from tests.support.waiting import eventually

ROWS = draw("regression", 20, 9)[["a", "b"]]
JUNE = datetime(2025, 6, 1, tzinfo=UTC)
URI, ADAPT = "models:/demand/1", {"adapt": True}


def log(model, name="demand"):
    return mc.log_model(model, registered_model_name=name, pip_requirements=["numpy"])


def publish(value, sequence=1, uri=URI):
    publish_thresholds(resolve(uri), (Threshold(JUNE, (value,)),), sequence)


def reach(model, **keywords):
    """Return the threshold that a model says it used, having checked that its bounds agree."""
    answer = model.predict(ROWS, **keywords)
    assert (answer.upper - answer.prediction).tolist() == pytest.approx(answer.threshold.tolist())
    return answer.threshold[0]


@pytest.fixture(autouse=True)
def _quick_followers(store, monkeypatch):
    """Followers read often, and none outlives its test's store."""
    monkeypatch.setenv("MLFLOW_CONFORMAL_REFRESH_SECONDS", "0.05")
    started, start = [], ThresholdFollower.start

    def recorded(self, *, wait):
        start(self, wait=wait)
        started.append((weakref.ref(self), self._thread))

    monkeypatch.setattr(ThresholdFollower, "start", recorded)
    yield
    for followed, thread in started:
        if follower := followed():
            follower.stop()
        thread.join()


@pytest.fixture
def plain():
    log(model := conformal("regression", 1))
    return model


@pytest.fixture
def reads(monkeypatch):
    """The threads that have asked the registry for a version. While ``reads.fault`` is set, they get that."""

    class Reads(list):
        fault = None

    found, real = Reads(), MlflowClient.get_model_version

    def read(self, *arguments):
        found.append(threading.current_thread())
        if found.fault:
            found.fault()
        return real(self, *arguments)

    monkeypatch.setattr(MlflowClient, "get_model_version", read)
    return found


def test_a_loaded_model_follows_the_threshold_of_the_version_it_was_loaded_as(plain):
    MlflowClient().set_registered_model_alias("demand", "champion", "1")
    model = mc.load_model("models:/demand@champion", adapt=True)
    before = model.predict(ROWS)
    pd.testing.assert_frame_equal(before.iloc[:, :-2], plain.predict(ROWS))
    assert (before.threshold == plain.spec.threshold()).all() and before.threshold_since.isna().all()
    log(conformal("regression", 2))
    MlflowClient().set_registered_model_alias("demand", "champion", "2")
    publish(9.0, uri="models:/demand/2")
    publish(3.0)
    eventually(lambda: reach(model) == 3.0)
    assert (model.predict(ROWS).threshold_since == JUNE).all()
    assert mc.evaluate(model, ROWS, ROWS.a).metrics["width/mean"] == pytest.approx(6.0)
    assert list(model.predict(ROWS[:0])) == list(before)
    publish_thresholds(resolve(URI), (), 2)
    eventually(lambda: model.predict(ROWS).equals(before))


def test_without_adapt_nothing_is_read_or_added(plain, reads):
    publish(3.0)
    models = mc.load_model(URI), mlflow.pyfunc.load_model(URI)
    reads.clear()
    for model in models:
        pd.testing.assert_frame_equal(model.predict(ROWS), plain.predict(ROWS))
    assert not reads


def test_a_scheduled_threshold_is_taken_up_during_an_outage(plain, reads, caplog, monkeypatch):
    def fail():
        raise MlflowException("https://me:secret@host is down")

    later = datetime.now(UTC) + timedelta(hours=1)
    publish_thresholds(resolve(URI), (Threshold(JUNE, (3.0,)), Threshold(later, (4.0,))), 1)
    model = mc.load_model(URI, adapt=True)
    reads.fault = fail
    reads.clear()
    eventually(lambda: len(reads) > 2)
    assert reach(model) == 3.0

    class Later(datetime):
        now = staticmethod(lambda zone: later)

    monkeypatch.setattr("mlflow_conformal.flavor.following.datetime", Later)
    assert reach(model) == 4.0
    assert threading.current_thread() not in reads
    assert "the last known stays" in caplog.text and "secret" not in caplog.text
    reads.fault = None
    publish(5.0, 2)
    eventually(lambda: reach(model) == 5.0)


def test_a_servers_request_does_not_wait_for_a_registry_that_hangs(plain, reads, monkeypatch):
    publish(3.0)
    monkeypatch.setenv(scoring_server._SERVER_MODEL_PATH, "anywhere")
    model, back = mlflow.pyfunc.load_model(URI), threading.Event()
    reads.fault = back.wait
    try:
        began = time.monotonic()
        assert reach(model, params=ADAPT) == plain.spec.threshold()
        assert time.monotonic() - began < 10
        assert model.predict(ROWS, params=ADAPT).threshold_since.tolist() == [None] * len(ROWS)
    finally:
        back.set()
    eventually(lambda: reach(model, params=ADAPT) == 3.0)


def test_a_pyfunc_in_a_batch_has_the_threshold_from_its_first_call(plain):
    publish(3.0)
    model = mlflow.pyfunc.load_model(URI)
    assert reach(model, params=ADAPT) == 3.0
    assert model.predict(ROWS, params=ADAPT).threshold_since[0] == "2025-06-01T00:00:00+00:00"
    pd.testing.assert_frame_equal(model.predict(ROWS), plain.predict(ROWS))
    with pytest.raises(MlflowException, match=r"own alpha, 0\.1, got alpha=0\.2"):
        model.predict(ROWS, params={"adapt": True, "alpha": 0.2})


def test_another_model_of_the_same_run_is_told_apart(store):
    with mlflow.start_run():
        log(conformal("regression", 1))
        second = log(conformal("regression", 2))
    publish(3.0)
    publish(4.0, uri="models:/demand/2")
    assert reach(mc.load_model(second.model_uri, adapt=True)) == 4.0


@pytest.mark.parametrize("promoted", [True, False])
def test_a_second_version_of_one_model_never_takes_the_firsts_threshold(plain, promoted, monkeypatch):
    publish(3.0)
    if promoted:
        MlflowClient().copy_model_version(URI, "copy")
    else:
        MlflowClient().create_registered_model("copy")
        MlflowClient().create_model_version("copy", MlflowClient().get_model_version("demand", "1").source)
    assert reach(mc.load_model("models:/copy/1", adapt=True)) == plain.spec.threshold()
    with pytest.raises(MlflowException, match=r"copy v1, demand v1\. .*MLFLOW_CONFORMAL_ADAPT"):
        mlflow.pyfunc.load_model("models:/copy/1").predict(ROWS, params=ADAPT)
    for uri, wanted in ((URI, 3.0), ("models:/copy/1", plain.spec.threshold())):
        monkeypatch.setenv("MLFLOW_CONFORMAL_ADAPT", uri)
        assert reach(mlflow.pyfunc.load_model(uri)) == wanted


def test_a_model_logged_before_the_param_existed_adapts_by_the_variable(store, monkeypatch):
    folder = Path(__file__).parents[1] / "formats" / "1" / "models" / "split-cqr"
    MlflowClient().create_registered_model("demand")
    MlflowClient().create_model_version("demand", str(folder))
    publish(30.0)
    monkeypatch.setenv("MLFLOW_CONFORMAL_ADAPT", URI)
    model, old = mlflow.pyfunc.load_model(URI), mc.load_model(URI)
    assert [each.name for each in model.metadata.get_params_schema()] == ["alpha"]
    rows = old.spec.sample[:5]
    wider = 2 * (30 - old.spec.threshold())
    assert model.predict(rows).width.tolist() == pytest.approx((old.predict(rows).width + wider).tolist())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ADAPT", "true", "must name a version"),
        ("ADAPT", "models:/demand/2", "'models:/demand/2' is another"),
        ("ADAPT", "models:/demand/3", "No model was found"),
        ("REFRESH_SECONDS", "1m", "number of seconds"),
    ],
)
def test_a_wrong_variable_stops_the_model_from_loading(plain, variable, value, message, monkeypatch):
    log(conformal("regression", 2))
    monkeypatch.setenv("MLFLOW_CONFORMAL_ADAPT", URI)
    monkeypatch.setenv(f"MLFLOW_CONFORMAL_{variable}", value)
    with pytest.raises(mc.InputError, match=message):
        mlflow.pyfunc.load_model(URI)


def test_what_cannot_adapt_is_refused(plain, tmp_path):
    mc.save_model(plain, tmp_path / "saved")
    log(conformal("regression", 1, rows=50, method="kernel"), "kernel")
    for uri, adapt, message in (
        (tmp_path / "saved", True, "the registry has none"),
        ("models:/kernel/1", True, "'kernel' finds one for each row"),
        ("models:/demand@nobody", True, "No model was found"),
        (URI, "false", "True or False"),
    ):
        with pytest.raises(mc.InputError, match=message):
            mc.load_model(uri, adapt=adapt)
    with pytest.raises(mc.InputError, match="Leave out alpha"):
        mc.load_model(URI, adapt=True).predict(ROWS, alpha=0.2)


def test_a_version_that_takes_a_deleted_ones_number_is_not_followed(plain, caplog):
    publish(3.0)
    model = mc.load_model(URI, adapt=True)
    MlflowClient().delete_registered_model("demand")
    log(conformal("regression", 2))
    publish(9.0)
    eventually(lambda: "is now another model" in str(model.current_threshold.fault))
    assert reach(model) == 3.0


def test_each_class_is_cut_at_its_own_threshold(store):
    log(conformal("multiclass", 1, method="mondrian"))
    publish_thresholds(resolve(URI), (Threshold(JUNE, (0.0, 1.0, 0.5, 0.7)),), 1)
    answer = mc.load_model(URI, adapt=True).predict(ROWS)
    assert list(map(list, answer["set"])) == [["y", "z"] if z >= 0.5 else ["y"] for z in answer.probability_z]
    np.testing.assert_equal(
        answer.threshold.to_numpy(), answer.prediction.map({"x": 0, "y": 1, "z": 0.5}).to_numpy()
    )


def test_a_pickled_copy_follows_too_and_a_dropped_model_stops(plain):
    publish(3.0)
    model = mc.load_model(URI, adapt=True)
    copy, thread = pickle.loads(pickle.dumps(model)), model.current_threshold._thread
    del model
    assert reach(copy) == 3.0
    publish(4.0, 2)
    eventually(lambda: reach(copy) == 4.0 and not thread.is_alive())
