"""Versions that hold no model: made from outputs or from sets, or registered without any files."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.errors import InputError
from tests.support.candidates import conformal, draw, fit
from tests.support.monitored import command

JUNE = pd.Timestamp("2025-06-01")
DAILY = {"time": "ts"}


def traffic(task, days, start=0, noise=1.0):
    """Return 200 rows a day, from ``start`` days after 1 June."""
    rows = draw(task, 200 * days, [3, start], noise=noise)
    return rows.assign(ts=JUNE + pd.to_timedelta(start * 86400 + rows.index * 432, "s"))


def outputs(task, *period, **keywords):
    rows = traffic(task, *period, **keywords)
    X, log = rows[["a", "b"]], rows[["ts", "region", "y"]]
    if task == "regression":
        return log.assign(prediction=fit(task).predict(X))
    probabilities = fit(task).predict_proba(X)
    if task == "binary":
        return log.assign(probability=probabilities[:, 1])
    return log.assign(probabilities=[json.dumps(row) for row in probabilities.tolist()])


def register(task, **keywords):
    classes = ["x", "y", "z"] if task == "multiclass" else None
    rows = outputs(task, 15)
    return mc.recalibrate(
        None, rows, name="v", target="y", classes=classes, time="ts", segment=["region"], **keywords
    )


def firing(result):
    return {(each.kind, each.segment) for each in result.alerts if each.state == "firing"}


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_outputs_are_gated_watched_by_segment_and_refreshed(store, task):
    assert mc.gate(register(task).model, outputs(task, 15, 15)).promoted
    calm, wild = outputs(task, 21, 36), outputs(task, 21, 36, noise=3)
    log = pd.concat([calm[calm.region == "US"], wild[wild.region == "EU"]])
    result = mc.monitor("models:/v@champion", log, segment=["region"], **DAILY)
    assert ("coverage_under", None) in firing(result) and result.verdict.worst.segment == ("region", "EU")
    assert ("coverage_under", ("region", "US")) not in firing(result)
    assert task == "regression" or ("calibration_drift", None) in firing(result)
    assert result.advice.cause in ("retrain", "recalibrate") and len(result.advice.evidence) > 1
    assert not [note for note in result.notes if "Only coverage" in note or "another version" in note]
    second = mc.recalibrate("models:/v@champion", outputs(task, 15, 60, noise=1.3))
    assert mc.gate(second.model, outputs(task, 25, 75, noise=1.3)).promoted


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_outputs_correct_their_threshold(store, task):
    uri, log = register(task).model, outputs(task, 28, 15, noise=3)
    result = mc.monitor(uri, log, time="ts", adapt=True)
    late = pd.DataFrame(window.metrics for window in result.windows[-14:]).mean()
    # Correction makes up for the misses of the first days, and so lies a little over the target.
    assert 0.88 < late["coverage/empirical"] < 0.94 and late["adapt/frozen_coverage"] < 0.8
    assert ("model_drift", None) in firing(result)
    row = pd.DataFrame({"prediction": [0], "probability_x": 0.5, "probability_y": 0.4, "probability_z": 0.1})
    assert mc.load_model(uri, adapt=True).predict(row).threshold.item() > mc.load_model(uri).spec.threshold()


def test_outputs_raise_the_other_alarms(store):
    uri, log = register("binary").model, outputs("binary", 28, 15)
    timid = log.assign(probability=0.5 + 0.3 * (log.probability - 0.5))
    assert {("coverage_over", None), ("calibration_drift", None)} <= firing(
        found := mc.monitor(uri, timid, **DAILY)
    )
    assert (found.advice.cause, "--repair" in found.advice.sentence) == ("recalibrate", True)
    late = mc.monitor(uri, log.assign(y=np.nan), stream="late", label_delay="1d", max_silence="2d", **DAILY)
    assert {("labels_overdue", None), ("stale_data", None)} <= firing(late)


def test_bounds_raise_the_alarm_on_width(store):
    def bounds(log, reach):
        reach = reach * np.random.default_rng(0).uniform(0.9, 1.1, len(log))
        return log.assign(lower=log.prediction - reach, upper=log.prediction + reach)

    uri = mc.recalibrate(None, bounds(outputs("regression", 15), 1.6), name="v", target="y").model
    assert ("width_drift", None) in firing(mc.monitor(uri, bounds(outputs("regression", 28, 15), 4), **DAILY))


def their_sets(*period, alpha=0.1, **keywords):
    rows = traffic("multiclass", *period, **keywords)
    sets = conformal("multiclass", 0).predict(rows, alpha=alpha)["set"]
    return rows[["ts", "region", "y"]].assign(answer=sets.map(json.dumps))


def test_sets_alone_are_registered_once_and_watched(store, capsys):
    their_sets(15).to_csv("log.csv", index=False)
    line = "calibrate log.csv --name v --target y --column set=answer --classes x --classes y --classes z"
    assert "--n-calibration" in command(capsys, *line.split())[2]
    line += " --alpha 0.1 --n-calibration 2000 --time ts --segment region"
    _, out, err = command(capsys, *line.split())
    assert "Registered models:/v/1" in out, err
    assert "already made models:/v/1" in command(capsys, *line.split())[1]

    healthy = mc.monitor("models:/v/1", their_sets(21, 15), segment=["region"], **DAILY)
    assert healthy.status == "ok"
    assert "Only coverage and set size are watched, since v v1 is known by its sets alone." in healthy.notes
    worse = mc.monitor("models:/v/1", their_sets(21, 15, noise=3), stream="worse", **DAILY)
    assert ("coverage_under", None) in firing(worse)
    wider = mc.monitor("models:/v/1", their_sets(21, 15, alpha=0.01), stream="wider", **DAILY)
    assert ("width_drift", None) in firing(wider)
    for refused in (mc.gate, mc.recalibrate):
        with pytest.raises(InputError, match="can only be monitored"):
            refused("models:/v/1", "log.csv")
    with pytest.raises(InputError, match="adapt needs"):
        mc.monitor("models:/v/1", "log.csv", adapt=True, **DAILY)
    with pytest.raises(InputError, match=r"the version's own, 0\.1"):
        mc.monitor("models:/v/1", "log.csv", alpha=0.2)


@pytest.mark.parametrize("source", ["vendor://fraud/7", "{folder}/gone", "{folder}"])
def test_a_version_without_files_is_watched_for_coverage(store, tmp_path, source):
    registry = mlflow.MlflowClient()
    registry.create_registered_model("v")
    registry.create_model_version("v", source.format(folder=tmp_path))
    log = outputs("regression", 21).assign(
        lower=lambda log: log.prediction - 1, upper=lambda log: log.prediction + 1
    )
    with pytest.raises(InputError, match="--alpha and --n-calibration"):
        mc.monitor("models:/v/1", log, target="y", **DAILY)
    result = mc.monitor("models:/v/1", log, target="y", alpha=0.1, n_calibration=1000, **DAILY)
    assert firing(result) == {("coverage_under", None)}
    assert any(note.startswith("Only coverage is watched") for note in result.notes)
    assert registry.get_model_version("v", "1").tags["conformal.status"] == "alert"


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_log_of_another_version_is_flagged_and_a_rounded_one_is_not(store, task):
    first, second, rows = conformal(task, 0), conformal(task, 0, noise=1.5), traffic(task, 7)
    with mlflow.start_run():
        mc.log_model(second, registered_model_name="v", pip_requirements=[])
    for stream, model in (("theirs", first), ("own", second)):
        log = model.predict(rows).round(1 if task == "regression" else 2).assign(y=rows.y)
        notes = mc.monitor("models:/v/1", log, stream=stream).notes
        assert any("another version" in note for note in notes) == (model is first)
    if task != "regression":
        notes = mc.monitor("models:/v/1", log[["set", "y"]], stream="sets").notes
        assert any("The Brier score, reliability and ranking are not measured" in note for note in notes)


def test_a_ledger_takes_the_late_labels_of_sets(store, tmp_path):
    keywords = {"column": {"set": "answer"}, "classes": ["x", "y", "z"], "alpha": 0.1, "n_calibration": 2000}
    uri = mc.recalibrate(None, their_sets(5), name="v", target="y", **keywords).model
    log = their_sets(7, 8, noise=3).rename_axis("id").reset_index()
    kept = {"ledger": str(tmp_path / "ledger"), "id": "id", **DAILY}
    mc.monitor(uri, log.drop(columns="y"), **kept)
    assert ("coverage_under", None) in firing(mc.monitor(uri, None, labels=log[["id", "y"]], **kept))


def test_a_log_by_another_route_has_no_changed_rows(store):
    uri = register("regression").model
    outputs("regression", 3, 15).to_csv("log.csv", index=False)
    for stream, flags in (("outputs", {}), ("log", {"predictions": True})):
        notes = mc.monitor(uri, "log.csv", time="ts", stream=stream, **flags).notes
        assert mc.monitor(uri, pd.read_csv("log.csv"), time="ts", stream=stream, **flags).notes == notes
    changed = pd.read_csv("log.csv")
    changed.loc[0, "prediction"] += 1e-4
    assert "1 window was revised" in mc.monitor(uri, changed, time="ts", stream="outputs").notes[0]


@pytest.mark.parametrize(("count", "alerts"), [(1, False), (600, True)])
def test_rows_whose_top_classes_leave_their_set_open_are_counted_and_named(store, count, alerts):
    vectors = np.random.default_rng(0).dirichlet(np.full(4, 0.3), 1000)
    y = (np.random.default_rng(1).random((1000, 1)) > vectors.cumsum(axis=1)[:, :-1]).sum(axis=1)
    rows = pd.DataFrame({"probabilities": list(vectors), "y": y})
    uri = mc.recalibrate(None, rows, name="v", target="y", classes=[0, 1, 2, 3]).model
    cells = np.random.default_rng(2).permutation(['{"0": 0.99}'] * 1000 + ['{"0": 0.4}'] * count)
    result = mc.monitor(uri, pd.DataFrame({"top_probabilities": cells, "y": np.arange(len(cells)) % 10 // 9}))
    assert result.windows[0].metrics["rows/unpredictable"] == count
    assert (("unusable_rows", None) in firing(result)) == alerts
    assert any("every class that could be in the row's set" in note for note in result.notes)
    assert any("are not measured" in note for note in result.notes)
