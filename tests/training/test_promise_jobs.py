"""Promises other than coverage, and another level of a version, through the jobs on a real store."""

from datetime import UTC, datetime

import mlflow
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal import InputError
from mlflow_conformal.monitoring.status import exposition
from tests.support.monitored import FEATURES, command, conformal, day, rows


def registered(model):
    with mlflow.start_run():
        info = mc.log_model(model, name="model", registered_model_name="m", pip_requirements=[])
    return f"models:/m/{info.registered_model_version}"


def test_precision_is_served_watched_refreshed_and_gated(store, tmp_path):
    uri = registered(model := conformal("multiclass", promise="precision", positive="high"))
    data = rows(6, task="multiclass", each=600)
    served = mlflow.pyfunc.load_model(uri).predict(data[FEATURES])
    pd.testing.assert_frame_equal(served, model.predict(data))
    expected = (data.y[served.act] == "high").mean()

    log, labels = served.assign(id=data.id, ts=data.ts), data[["id", "y"]]
    shared = {"time": "ts", "id": "id", "label_delay": "1d", "ledger": tmp_path / "ledger"}
    mc.monitor(uri, log, as_of=day(6), **shared)
    result = mc.monitor(uri, None, labels=labels, as_of=day(8), **shared)
    assert (result.status, result.verdict.coverage.coverage) == ("ok", pytest.approx(expected))
    assert mc.history(uri).filter(like="/").columns[0] == "precision/empirical"
    gauges = exposition(mc.status("m"), datetime.now(UTC)).decode()
    assert f'conformal_precision{{model="m",stream="default",version="1"}} {expected}' in gauges
    assert "conformal_act_share{" in gauges and "conformal_coverage{" not in gauges
    page = mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")
    assert "Precision is the share of rows acted on that have y=high" in page and "Coverage" not in page

    refreshed = mc.recalibrate(uri, rows(6, first=6, task="multiclass", each=600).drop(columns="id"))
    assert "plots/trade.png" in [
        x.path for x in mlflow.MlflowClient().list_artifacts(refreshed.run_id, "plots")
    ]
    assert mc.gate(uri, data).promoted
    checks = {each.name: each for each in mc.gate(refreshed.model, data).checks}
    assert checks["precision"].decision == "pass" and checks["act_share"].bound == "at least"
    other = mc.recalibrate(uri, data.drop(columns="id"), promise="accuracy")
    assert list(mc.load_model(other.model).predict(data))[-2:] == ["probability_mid", "act"]


@pytest.mark.parametrize(("task", "promise"), [("binary", "recall"), ("regression", "upper")])
def test_a_served_models_own_log_and_mlflows_evaluator(store, tmp_path, task, promise):
    uri, data = registered(conformal(task, promise=promise)), rows(1, task=task, each=1000)
    model = mc.load_model(uri, log=tmp_path / "log")
    labels = model.predict(data[FEATURES])[["prediction_id"]].assign(y=data.y)
    model.flush()
    expected, name = mc.evaluate(model, data, data.y).metrics, f"{model.spec.promise.rate}/empirical"
    later = datetime.now(UTC) + pd.Timedelta(days=2)
    result = mc.monitor(uri, tmp_path / "log", labels=labels, id="prediction_id", as_of=later)
    assert result.windows[0].metrics[name] == expected[name]
    kind = "classifier" if task == "binary" else "regressor"
    with mlflow.start_run():
        found = mlflow.models.evaluate(
            uri, data[[*FEATURES, "y"]], targets="y", model_type=kind, evaluators="conformal"
        )
    assert found.metrics[name] == expected[name] and "conformal_trade" in found.artifacts


def test_histories_show_a_candidate_that_acts_on_far_fewer_rows(store):
    held, data = rows(20, task="binary", seed=102), rows(3, task="binary", each=2000)
    sound = conformal("binary", promise="precision")
    timid = mc.calibrate(sound.base, held[FEATURES][:300], held.y[:300], promise="precision")
    assert timid.predict(data).act.mean() < 0.8 * sound.predict(data).act.mean()
    for uri in (first := registered(sound), second := registered(timid)):
        mc.monitor(uri, data, time="ts", as_of=day(3))
    assert mc.gate(first, max_age="10000d").promoted
    checks = {each.name: each.decision for each in mc.gate(second, max_age="10000d").checks}
    assert (checks["precision"], checks["act_share"]) == ("pass", "fail")


def test_train_fits_the_quantile_of_one_side(store, capsys):
    rows(10).drop(columns=["id", "ts"]).to_csv("rows.csv", index=False)
    settings = ("--target", "y", "--name", "m", "--promise", "lower", "--score", "cqr")
    assert command(capsys, "train", "rows.csv", *settings)[0] == 0
    said = mc.load_model("models:/m/1").predict(data := rows(20, seed=3))
    assert list(said) == ["prediction", "lower"]
    assert (data.y >= said.lower).mean() == pytest.approx(0.9, abs=0.05)


def test_another_level_is_watched_on_a_stream_of_its_own(store):
    uri, data = registered(model := conformal()), rows(3, each=1000)
    expected = mc.evaluate(model, data, data.y, alpha=0.5).metrics["coverage/empirical"]
    # A log of the version's own level is cut anew.
    for stream, given in (("p50", data), ("log", model.predict(data).assign(ts=data.ts, y=data.y))):
        result = mc.monitor(uri, given, time="ts", as_of=day(3), alpha=0.5, stream=stream)
        figure = result.verdict.coverage
        assert (result.status, figure.expected, figure.coverage) == ("ok", 0.5, expected)
    for words, settings in (
        ("a stream of its own", {"alpha": 0.5}),
        ("recorded with alpha 0.5", {"stream": "p50"}),
        ("adapt corrects the version's own alpha", {"alpha": 0.5, "stream": "p50", "adapt": True}),
    ):
        with pytest.raises(InputError, match=words):
            mc.monitor(uri, data, time="ts", **settings)
    with pytest.raises(InputError, match=r"is at alpha=0\.5"):
        mc.gate(uri, stream="p50")
