"""What format 1 stored still loads, predicts the same and can be continued."""

import json
import re
from pathlib import Path

import mlflow
import pytest

import mlflow_conformal as mc
from tests.formats.samples import FEATURES, assert_predicts_as_stored, restore_store, rows
from tests.formats.samples_1 import MODELS, MONITOR, watched
from tests.support.monitored import command, points

SAMPLES = Path(__file__).with_name("1")


@pytest.fixture
def restored(store):
    restore_store(SAMPLES / "store", store)
    return mlflow.MlflowClient().get_model_version("sample", "2")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_the_same(name):
    assert_predicts_as_stored(SAMPLES / "models" / name, rows(500, 12)[FEATURES])


def test_a_history_is_recognised_and_continued(restored):
    before, notices = points(restored.tags["conformal.run_id"]), []
    [stored] = mlflow.artifacts.load_dict(f"runs:/{restored.tags['conformal.run_id']}/alerts.json")["alerts"]
    assert [len(before[name]) for name in ("width/mean", "coverage/empirical")] == [4, 3]

    result = mc.monitor("models:/sample@champion", watched(6), on_alert=notices.append, **MONITOR)
    assert (result.run_id, result.new_windows) == (restored.tags["conformal.run_id"], 2)
    assert (result.rows["late"], result.rows["relabelled"], notices) == (0, 0, [])
    assert [(alert.id, alert.state) for alert in result.alerts] == [(stored["id"], "firing")]
    after = points(result.run_id)
    assert all(after[name][: len(logged)] == logged for name, logged in before.items())
    afresh = mc.monitor("models:/sample/2", watched(6), stream="afresh", **MONITOR)
    # The first three were judged by the alarm of their release.
    assert [each.state for each in result.windows[3:]] == [each.state for each in afresh.windows[3:]]
    assert after["coverage/empirical"] == points(afresh.run_id)["coverage/empirical"]


def test_windows_by_count_are_found_again(restored):
    result = mc.monitor("models:/sample/2", rows(5_000, 130), window=40, stream="counted")
    assert ([window.step for window in result.windows], result.new_windows) == ([0, 1, 2], 1)


def test_gate_records_open_and_roll_back(restored, capsys):
    record = mlflow.artifacts.load_dict(f"runs:/{restored.tags['conformal.gate_run_id']}/decision.json")
    assert (record["format_version"], record["incumbent"]) == (1, "models:/sample/1")
    assert json.loads(command(capsys, "status", "--json")[1])["bypassed"] == []
    assert mc.gate("models:/sample/1", rows(2_000, 1_500)).repeated
    assert mc.rollback("sample").model == "models:/sample/1"


def test_the_samples_name_no_machine():
    found = [path for path in SAMPLES.parent.glob("[0-9]/**/*") if path.is_file()]
    assert len(found) > len(MODELS)
    assert [path for path in found if re.search(rb"/(tmp|home|root|work|Users)/", path.read_bytes())] == []


@pytest.mark.parametrize("which", ["model", "experiment"])
def test_a_history_is_found_after_a_rename_that_came_before_the_upgrade(restored, which):
    client, name = mlflow.MlflowClient(), "sample"
    if which == "model":
        client.rename_registered_model("sample", name := "renamed")
    else:
        client.rename_experiment(client.get_experiment_by_name("conformal/sample").experiment_id, "Archive")
    notices = []
    result = mc.monitor(f"models:/{name}@champion", watched(6), on_alert=notices.append, **MONITOR)
    assert (result.run_id, result.status, notices) == (restored.tags["conformal.run_id"], "alert", [])
    assert mc.rollback(name).model == f"models:/{name}/1"
