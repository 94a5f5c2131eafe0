"""Prediction logs, files as people save them, and settings that are refused."""

from datetime import timedelta
from pathlib import Path

import mlflow
import numpy as np
import pytest
import sqlalchemy
from mapie.regression import SplitConformalRegressor
from sklearn.linear_model import LinearRegression

import mlflow_conformal as mc
from mlflow_conformal.sources import write_table
from tests.support.monitored import FEATURES, conformal, firing, register, rows

pytestmark = pytest.mark.usefixtures("store")


def metrics(result):
    return [pytest.approx(window.metrics) for window in result.windows]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_prediction_log_gives_the_metrics_of_its_features_without_the_base_model(task, monkeypatch):
    model, data = conformal(task), rows(2, task=task)
    uri, options = register(model), {"time": "ts", "segment": "region"}
    expected = metrics(mc.monitor(uri, data, **options))
    write_table([model.predict(data).join(data[["ts", "region", "y"]])], "log.csv")
    monkeypatch.setattr("mlflow_conformal.flavor.load_model", None)
    assert [
        window.metrics for window in mc.monitor(uri, "log.csv", stream="log", **options).windows
    ] == expected


def test_another_librarys_intervals_are_monitored_for_any_version():
    base, held = conformal().base, rows(10, seed=3)
    with mlflow.start_run():
        mlflow.sklearn.log_model(base, name="model", registered_model_name="plain", pip_requirements=[])
    mapie = SplitConformalRegressor(base, confidence_level=0.9, prefit=True).conformalize(
        held[FEATURES], held["y"]
    )
    data = rows(3, noise=2)
    data["lo"], data["hi"] = mapie.predict_interval(data[FEATURES])[1][:, :, 0].T
    options = {"time": "ts", "target": "y", "column": {"lower": "lo", "upper": "hi"}}
    with pytest.raises(mc.InputError, match="--alpha and --n-calibration"):
        mc.monitor("models:/plain/1", data, **options)
    result = mc.monitor("models:/plain/1", data, alpha=0.1, n_calibration=2_000, **options)
    inside = data["y"].between(data["lo"], data["hi"]).to_numpy().reshape(3, -1).mean(axis=1)
    assert [window.metrics["coverage/empirical"] for window in result.windows] == pytest.approx(inside)
    assert firing(result) == ["coverage_under"]


def test_a_file_as_people_save_it_gives_the_clean_files_metrics_and_is_known_as_the_same_rows():
    uri, data = register(conformal("binary")), rows(2, first=12, task="binary").round({"x": 3, "z": 3})
    clean = mc.monitor(uri, data, time="ts", segment="region")
    saved = data.assign(
        ts=data["ts"].dt.strftime("%d/%m/%Y %H:%M:%S"),
        y=np.where(data["y"], " TRUE", "0"),
        region=data["region"].str.lower(),
    ).rename(columns={"x": " X ", "y": "Y", "ts": "TS"})
    text = "Daily export\r\n\r\n" + saved.to_csv(sep=";", decimal=",", lineterminator="\r\n")
    Path("saved.csv").write_bytes(text.encode("utf-16"))
    again = mc.monitor(uri, "saved.csv", time="ts", segment="region")
    assert (again.new_windows, again.rows["late"], again.rows["relabelled"]) == (0, 0, 0)
    fresh = mc.monitor(uri, "saved.csv", time="ts", segment="region", stream="saved")
    assert [window.metrics for window in fresh.windows] == metrics(clean)


def test_rows_and_labels_come_from_sql_tables(tmp_path):
    uri, data = register(), rows(2)
    url = f"sqlite:///{tmp_path}/warehouse.db"
    engine = sqlalchemy.create_engine(url)
    data.drop(columns="y").to_sql("served", engine, index=False)
    data[["id", "y"]].to_sql("outcomes", engine, index=False)
    engine.dispose()
    result = mc.monitor(uri, url, table="served", labels=url, labels_table="outcomes", id="id", time="ts")
    assert [window.metrics for window in result.windows] == metrics(
        mc.monitor(uri, data, time="ts", stream="b")
    )


def test_a_time_column_may_also_be_a_feature():
    data = rows(2)
    data["z"] = data["ts"].map(lambda time: time.timestamp())
    assert len(mc.monitor(register(), data, time="z").windows) == 2


def test_a_model_outside_the_registry_is_monitored_too(tmp_path):
    mc.save_model(conformal(), tmp_path / "saved")
    first, second = (mc.monitor(str(tmp_path / "saved"), rows(1)) for _ in range(2))
    assert (first.status, second.run_id) == ("ok", first.run_id)


def test_awkward_names_stay_distinct_in_metric_keys():
    awkward = ["<b>x</b>", "a|b", "a_b", "../x", "@channel", "o'brien"]
    data = rows(1, each=600).assign(**{"the [zone]": awkward * 100})
    result = mc.monitor(register(name="o'brien <b>"), data, segment="the [zone]", stream="../a|b")
    keys = [key for key in mlflow.get_run(result.run_id).data.metrics if key.startswith("segment ")]
    assert len(keys) == len(awkward)
    assert set(result.coverage_by["segment"]["the [zone]"]) == set(awkward)


def test_bad_input_names_its_cause_and_writes_nothing():
    uri, data = register(), rows(2)
    cases = [
        ({"time": "tss"}, "Did you mean 'ts'"),
        ({"target": "yy"}, "'yy'"),
        ({"target": "x"}, "must not be one of the model's inputs"),
        ({"window": "1d"}, "needs a time column"),
        ({"since": "open"}, "needs windows on the calendar"),
        ({"labels": data}, "--id"),
        ({"label_time": "given"}, "Add --labels"),
        ({"label_delay": "7"}, "with a unit"),
        ({"as_of": "soon"}, "as_of"),
        ({"timezone": "Mars/Olympus"}, "Mars/Olympus"),
        ({"fail_on": "coverage"}, "The kinds are coverage_under, .*coverage_over"),
        ({"tolerance": 0.85}, "a change in coverage, not a level"),
        ({"time": "ts", "window": timedelta(seconds=90)}, "fits the calendar"),
        ({"false_alarm": 5}, "false_alarm must be"),
        ({"min_labels": 0}, "min_labels must be"),
        ({"min_label_share": 50}, "min_label_share must be"),
        ({"stream": ""}, "stream must be"),
        ({"alpha": 0.2}, "its own alpha"),
        ({"segment": "id"}, "200 values in a segment"),
        ({"slack": True}, "MLFLOW_CONFORMAL_SLACK_URL"),
    ]
    for options, message in cases:
        with pytest.raises(mc.InputError, match=message):
            mc.monitor(uri, data, **options)
    for model, message in [
        ("models:/mm/1", "Did you mean 'm'"),
        ("models:/m@x", "aliases are: none"),
        ("m", "models:/"),
    ]:
        with pytest.raises(mc.InputError, match=message):
            mc.monitor(model, data)
    with pytest.raises(mc.InputError, match="'z'"):
        mc.monitor(uri, data.drop(columns="z"))
    assert [each.name for each in mlflow.search_experiments()] == ["Default"]


def test_traffic_that_lacks_one_feature_is_not_taken_for_this_versions_log():
    def with_third(data):
        return data.assign(w=data["x"] * data["z"])

    fit, held, columns = with_third(rows(5, seed=1)), with_third(rows(5, seed=2)), [*FEATURES, "w"]
    uri = register(mc.calibrate(LinearRegression().fit(fit[columns], fit["y"]), held[columns], held["y"]))
    traffic = rows(2).pipe(lambda data: data.join(conformal().predict(data)))
    with pytest.raises(mc.InputError, match=r"not \['w'\].*--predictions"):
        mc.monitor(uri, traffic)
    assert mc.monitor(uri, traffic, predictions=True).status == "ok"
    assert mc.monitor(uri, traffic.drop(columns="z"), stream="log").status == "ok"
