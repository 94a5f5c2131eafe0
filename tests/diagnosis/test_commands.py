"""Each suggested command is pasted into a real shell, and what the shell would run is run."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.diagnosis.commands import JobSource, Split, with_commands
from mlflow_conformal.monitoring import preparing
from mlflow_conformal.monitoring.job_source import job_source
from mlflow_conformal.series.read_plan import plan_read
from tests.support.in_memory import REF, Monitor
from tests.support.monitored import FEATURES, command, conformal, day, register, rows

AWKWARD = "it's $(touch run) `touch run` !! *"
# Stands in for the program, so that its arguments reach this process, which has loaded MLflow already.
RECORDER = r"""mlflow-conformal() { printf '%s\0' "$@"; printf '\1'; }"""
SHIFTED = rows(6, each=1000).assign(y=lambda each: each.y + 1.5 * (each.ts >= day(1)))


def pasted(advice, **variables):
    """Return the arguments of each command that the shell runs."""
    shell = subprocess.run(
        ["bash", "-c", f"{RECORDER}\n{advice.script}"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert not Path("run").exists()
    return [each.split("\0")[:-1] for each in shell.stdout.split("\1")[:-1]]


def follow(advice, capsys, **variables):
    """Run both commands, and return the new version's calibration once the gate has promoted it."""
    make, check = pasted(advice, **variables)
    code, _, errors = command(capsys, *make)
    assert code == 0, errors
    code, printed, errors = command(capsys, *check, "--json")
    decision = json.loads(printed)
    assert code == 0, errors or [each["message"] for each in decision["checks"] if each["decision"] != "pass"]
    assert decision["promoted"] and decision["incumbent"] == decision["model"][:-1] + "1"
    return mc.load_model(decision["model"]).spec


def served(model=None, name="m", alias="champion"):
    register(model, name)
    mlflow.MlflowClient().set_registered_model_alias(name, alias, "1")
    return f"models:/{name}@{alias}"


def test_a_refresh_has_the_jobs_source_labels_reading_options_and_dates(store, capsys):
    path, local = f"-{AWKWARD.rstrip('*')}.csv", SHIFTED.ts.dt.tz_convert("Asia/Tokyo")
    written = SHIFTED.drop(columns=["y", "ts"]).assign(**{AWKWARD: local.dt.strftime("%d/%m/%Y %H:%M:%S")})
    written.to_csv(path, sep="\t", decimal=",", index=False)
    SHIFTED[["id", "y"]].to_parquet("labels.parquet")
    reading = {"delimiter": "\t", "decimal": ",", "time_format": "day-first", "timezone": "Asia/Tokyo"}
    uri = served(name="o'brien; x", alias="live")
    advice = mc.monitor(uri, path, time=AWKWARD, labels=Path("labels.parquet"), id="id", **reading).advice
    make, check = pasted(advice)
    assert make[make.index("--until") + 1] == check[check.index("--since") + 1]
    assert pd.Timestamp(make[make.index("--since") + 1], tz="Asia/Tokyo") >= day(1)
    assert 1500 <= follow(advice, capsys).reference.n_calibration <= 3000
    assert mlflow.MlflowClient().get_registered_model("o'brien; x").aliases == {"live": 2}


def test_a_databases_secrets_are_asked_for_and_never_kept(store, capsys, tmp_path):
    with closing(sqlite3.connect("rows.db")) as database:
        SHIFTED.to_sql("served", database)
    url, query = "sqlite:///rows.db?timeout=48151623", "SELECT * FROM served WHERE region <> 'hunter2'"
    result = mc.monitor(served(), url, query=query, time="ts")
    kept = [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()]
    assert any(b"${DATA:?}" in each for each in kept)
    for text in (json.dumps(result.to_dict()).encode(), *kept):
        assert b"48151623" not in text and b"hunter2" not in text
    assert "Set DATA to the whole address of sqlite:///rows.db" in result.advice.note
    assert pasted(result.advice) == []
    follow(result.advice, capsys, DATA=url, QUERY=query)


def test_a_frame_is_to_be_saved_and_a_fallen_segment_gets_its_own_threshold(store, capsys):
    frame = rows(6, each=1500)
    frame["y"] += (frame.region == "EU") * np.random.default_rng(0).normal(0, 1.5, len(frame))
    advice = mc.monitor(served(), frame, time="ts", segment=["region"]).advice
    assert "saved the rows that were passed in Python" in advice.note
    frame.to_parquet("saved.parquet")
    assert follow(advice, capsys, DATA="saved.parquet").by == ("region",)


@pytest.mark.parametrize("ledger", [False, True])
def test_a_log_or_a_ledger_refreshes_the_probabilities(store, capsys, ledger):
    model, frame = conformal("binary"), rows(6, each=1500, task="binary", noise=1.0)
    frame["y"] = 2 * (frame.x - frame.z) + 2 + np.random.default_rng(0).logistic(size=len(frame)) > 0
    log = frame[["id", "ts", "y"]].assign(score=model.predict(frame[FEATURES])["probability"])
    log.to_csv("log.csv", index=False)
    kept = {"ledger": "kept", "id": "id", "ledger_retention": "36500d"} if ledger else {}
    advice = mc.monitor(served(model), "log.csv", time="ts", column={"probability": "score"}, **kept).advice
    assert ("--ledger kept" in advice.command, "log.csv" in advice.command) == (ledger, not ledger)
    assert follow(advice, capsys).recalibration is not None


def test_rows_without_times_are_gated_on_later_ones(store, capsys):
    for name, seed in (("now.csv", 1), ("later.csv", 2)):
        rows(1, each=3000, seed=seed).assign(y=lambda each: each.y + 1.5).drop(columns="ts").to_csv(
            name, index=False
        )
    advice = mc.monitor(served(), "now.csv").advice
    assert [each[0] for each in pasted(advice)] == ["calibrate"]
    follow(advice, capsys, LATER_DATA="later.csv")


def test_training_keeps_the_models_features_and_settings(store, capsys):
    def leaky(frame):
        return frame.assign(refund=frame.y * 2)

    leaky(rows(3, each=1000, seed=5)).to_csv("first.csv", index=False)
    settings = ["--alpha", "0.2", "--method", "mondrian", "--by", "region", "--floor", "-50", "--time", "ts"]
    dropped = ["--drop", "refund", "--drop", "id", "--drop", "region"]
    assert command(capsys, "train", "first.csv", "--target", "y", "--name", "m", *settings, *dropped)[0] == 0
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", "1")
    turned = leaky(rows(6, first=10, each=1500).assign(y=lambda each: each.y + 2 * each.z))
    turned.assign(invoiced=turned.y).to_csv("turned.csv", index=False)
    advice = mc.monitor("models:/m@champion", "turned.csv", time="ts").advice
    assert advice.cause == "retrain"
    new, old = follow(advice, capsys), mc.load_model("models:/m/1").spec
    assert (list(new.inputs), new.schema.n_features) == (["x", "z", "region"], 2)
    assert new.options == old.options


def test_training_keeps_class_weights_also_through_a_refresh(store, capsys):
    first, second, third = (rows(3, each=1000, task="binary", seed=n)[[*FEATURES, "y"]] for n in range(3))
    first.to_csv("first.csv", index=False)
    third.to_csv("third.csv", index=False)
    flags = ["--target", "y", "--name", "m", "--class-weight", "balanced"]
    assert command(capsys, "train", "first.csv", *flags)[0] == 0
    refreshed = mc.recalibrate("models:/m/1", second).model
    source = JobSource("m", data="third.csv", columns={"target": "y"})
    advice = with_commands(
        Advice("retrain", "", ()), refreshed, mc.load_model(refreshed).spec, source, Split()
    )
    assert command(capsys, *pasted(advice, LATER_DATA="later.csv")[0])[0] == 0
    assert mc.load_model("models:/m/3").spec.class_weight == "balanced"


def test_train_is_not_suggested_in_place_of_somebodys_own_model():
    advice = Monitor()(rows(3, each=500).assign(y=lambda each: each.y + 2 * each.z), time="ts").advice
    assert (advice.cause, advice.script) == ("retrain", "")
    assert advice.note.startswith("Retrain it with the code that made it, on rows from 4 March 2025 on")


def test_a_source_that_lacks_the_rows_or_their_features_is_not_named():
    spec = replace(conformal().spec, fitted_hashes=np.zeros(1, np.uint64))
    log = JobSource(
        "m", data="log.csv", flags={"labels": "y.csv"}, log={"predictions": True}, has_features=False
    )
    for cause, at_hand in (("retrain", True), ("recalibrate", False)):
        advice = with_commands(
            Advice(cause, "", ()), "models:/m/1", spec, log, Split(day(1), day(2), "UTC", at_hand)
        )
        assert ".csv" not in advice.script and ("--predictions" in advice.script) == (cause == "recalibrate")
        assert advice.note.startswith(
            "Set DATA to a file or folder of the model's labelled rows from 4 March"
        )


def test_one_window_is_split_after_the_change_in_it():
    frame = rows(1, each=4000).assign(y=lambda each: each.y + 6 * (each.ts.dt.hour >= 12))
    advice = Monitor()(frame, time="ts").advice
    assert advice.cause == "recalibrate"
    make, _ = pasted(advice, DATA="rows.csv")
    times = [pd.Timestamp(make[make.index(flag) + 1]) - day(0) for flag in ("--since", "--until")]
    assert [each / pd.Timedelta(hours=1) for each in times] == pytest.approx([12, 18], abs=0.1)


def test_a_fault_from_noon_is_dated_and_remembered_after_it_is_mended():
    frame = rows(3, each=1000)
    frame.loc[1500:1999, "x"] *= 100
    monitor = Monitor()
    advice = monitor(frame[:2000], time="ts").advice
    assert advice.evidence[0].startswith("In the rows from 4 March 2025, 12:00 to 4 March 2025, 23:58, x is")
    later = monitor(rows(1, first=2, each=1000, noise=1.5), time="ts").advice
    assert (advice.cause, later.cause, later.script) == ("fix_pipeline", "fix_pipeline", "")


def test_the_commands_start_after_an_excluded_day():
    advice = Monitor()(SHIFTED, time="ts", exclude=[str(day(3).date())]).advice
    assert f"--since {day(4).date()} --until {day(5).date()}" in advice.command


def test_the_commands_start_after_another_version_served_the_log():
    monitor = Monitor()
    options, job, policy = monitor.prepare(SHIFTED, time="ts")
    past, source = monitor.streams["default"], job_source(REF.uri, REF, "log.csv", job, options)
    plan = replace(plan_read(past, policy, job.since), absences=((day(3), day(4)),))
    update = job.update(past, plan, policy, preparing.diagnoser(REF, job.reducer, source=source))[1]
    assert f"--since {day(4).date()} --until {day(5).date()}" in update.state.findings.advice.command
