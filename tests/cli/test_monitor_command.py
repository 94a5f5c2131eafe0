import json
import os
import re
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import typer

from mlflow_conformal.cli.app import app
from mlflow_conformal.cli.console import COMMON_FLAGS
from tests.support.components import real_data
from tests.support.monitored import command, register, rows
from tests.support.receiver import receiving

pytestmark = pytest.mark.usefixtures("store")


def test_the_exit_code_and_the_text_say_whether_an_alert_fires(capsys):
    uri = register()
    rows(20, each=50).to_csv("good.csv")
    rows(2, first=20, noise=2).to_csv("bad.csv")
    code, out, _ = command(capsys, "monitor", uri, "good.csv", "--time", "ts")
    assert (code, out.splitlines()[0]) == (0, "models:/m/1: 20 windows, 20 new. Status: ok.")
    assert "m v1 is healthy up to the end of 22 March 2025. Coverage is " in out
    assert "\x1b" not in out

    code, out, _ = command(capsys, "monitor", uri, "bad.csv", "--time", "ts")
    assert code == 3
    assert "FIRING coverage_under (critical): m v1: coverage is" in out
    code, out, _ = command(capsys, "monitor", uri, "bad.csv", "--time", "ts", "--json", "--fail-on", "none")
    assert (code, json.loads(out)["status"]) == (0, "alert")


def test_an_undelivered_alert_exits_1_without_showing_the_url(capsys):
    rows(2, noise=2).to_parquet("bad.parquet")
    with receiving(403) as receiver:
        arguments = ("monitor", register(), "bad.parquet", "--webhook", f"{receiver.url}/s3cret", "--json")
        code, out, err = command(capsys, *arguments)
        assert (code, len(json.loads(out)["undelivered"])) == (1, 1)
        assert "s3cret" not in out + err
        assert command(capsys, *arguments)[0] == 3


@pytest.mark.parametrize(
    "arguments",
    [["nothing.csv"], ["a.csv", "--window", "5h"], ["a.csv", "--column", "lower"], ["a.csv", "--what"]],
)
def test_bad_input_exits_2_without_a_traceback(capsys, arguments):
    code, out, err = command(capsys, "monitor", "models:/m/1", *arguments)
    assert (code, out) == (2, "")
    assert "Error: " in err
    assert "Traceback" not in err


def test_a_test_message_is_sent_or_its_failure_named(capsys):
    with receiving(200, 404) as receiver:
        assert command(capsys, "test-alert", "--webhook", receiver.url)[0] == 0
        assert command(capsys, "test-alert", "--webhook", receiver.url)[0] == 1
    assert "test" in receiver.documents[0]["alert"]["message"].lower()
    assert command(capsys, "test-alert")[0] == 2


def test_an_old_file_store_is_not_hidden_behind_a_new_database(capsys):
    # Not by monkeypatch, which would put the value back after the store's fixture has cleared it.
    del os.environ["MLFLOW_TRACKING_URI"]
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").touch()
    code, _, err = command(capsys, "status")
    assert (code, Path("mlruns/mlflow.db").exists()) == (2, False)
    assert "file store" in err


def test_help_imports_nothing_heavy():
    script = "import sys, mlflow_conformal.cli.app as a; a.run(['monitor', '--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--label-delay" in loaded
    assert not {"mlflow", "numpy", "pandas"} & set(loaded.split())


@pytest.mark.parametrize("name", COMMON_FLAGS)
def test_help_leads_with_the_common_flags_and_still_lists_every_flag_once(capsys, name):
    common, others = (
        re.findall(r"^  (?:-h, )?(--[\w-]+)", part, re.MULTILINE)
        for part in command(capsys, name, "--help")[1].partition("Common options:")[2].split("Other options:")
    )
    flags = {each.name: max(each.opts, key=len) for each in typer.main.get_command(app).commands[name].params}
    assert common == [flags[each] for each in COMMON_FLAGS[name] if each in flags]
    assert sorted(common + others) == sorted(["--help", *(each for each in flags.values() if each[0] == "-")])


def train_then_monitor(capsys, early, late, training, monitoring):
    early.to_csv("early.csv", index=False)
    late.to_csv("late.csv", index=False)
    assert command(capsys, "train", "early.csv", "--name", "real", *training.split())[0] == 0
    code, out, _ = command(capsys, "monitor", "models:/real/1", "late.csv", "--json", *monitoring.split())
    result = json.loads(out)
    assert mlflow.MlflowClient().get_model_version("real", "1").tags["conformal.status"] == result["status"]
    return code, result


def test_the_bike_data_alerts(capsys):
    data = pd.read_csv(real_data("hour.csv"))
    training = "--target cnt --time dteday --drop casual --drop registered --drop instant --drop yr"
    code, result = train_then_monitor(
        capsys, data[:5_200], data[5_200:], training, "--time dteday --window 1mo"
    )
    assert (code, result["alerts"][0]["kind"], result["windows"][-1]["state"]) == (
        3,
        "coverage_under",
        "under",
    )


def test_a_random_part_of_the_shoppers_data_does_not(capsys):
    data = pd.read_csv(real_data("online_shoppers_intention.csv")).sample(frac=1, random_state=0)
    code, result = train_then_monitor(capsys, data[:8_000], data[8_000:], "--target Revenue", "--window 400")
    assert (code, result["status"], result["alerts"], len(result["windows"])) == (0, "ok", [], 10)


def test_the_occupancy_data_is_monitored_through_days_of_one_class(capsys):
    data = pd.read_csv(real_data("Occupancy_Estimation.csv"))
    training = "--target Room_Occupancy_Count --time Date --drop Time --split random"
    _, result = train_then_monitor(capsys, data[:3_000], data[3_000:], training, "--time Date")
    assert sum(window["metrics"]["rows/labelled"] for window in result["windows"]) == len(data) - 3_000
    assert all(0 <= window["metrics"]["calibration/brier"] <= 2 for window in result["windows"])
    # Two of its six days fall far short, and the other four cover nearly every row.
    assert result["status"] == "below_target"
