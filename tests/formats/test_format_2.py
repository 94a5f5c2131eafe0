"""What commit 195f4e8 stored, in format 2, still loads, predicts the same and can be continued."""

import json
from pathlib import Path

import mlflow
import pytest

import mlflow_conformal as mc
from tests.formats.samples import assert_predicts_as_stored, restore_store, rows
from tests.formats.samples_2 import (
    CANARY,
    LATE,
    LEDGER,
    MODELS,
    MONITOR,
    STRICT,
    WEIGHTED,
    dated,
    far_from_zero,
    inputs,
    register_sets,
    sets,
    watched,
)
from tests.support.monitored import command, points

SAMPLES = Path(__file__).with_name("2")


@pytest.fixture
def restored(store):
    restore_store(SAMPLES / "store", store)
    return Path(store.removeprefix("sqlite:///")).parent


def figures(result):
    return [(state, pytest.approx(metrics, rel=1e-6, abs=1e-9)) for state, metrics in windows(result)]


def windows(result):
    """Windows that had settled before the upgrade count in the budget, but have logged none."""
    found = [(each.state, dict(each.metrics)) for each in result.windows]
    for _, metrics in found[:-1]:
        metrics.pop("budget/coverage", None), metrics.pop("budget/limit", None)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_the_same(name):
    assert_predicts_as_stored(SAMPLES / "models" / name, inputs(name, dated(800, 12, MODELS[name][0])))


def test_a_model_of_train_predicts_the_same(restored):
    expected = json.loads((restored / "artifacts" / "predictions.json").read_text())
    model = mc.load_model("models:/trained/1")
    found = model.predict(far_from_zero(rows(800, 12)))
    assert found["probability"].tolist() == pytest.approx(expected["probability"], rel=1e-6)
    assert len(set(expected["probability"])) > 1
    assert (found["set"].tolist(), model.spec.class_weight) == (expected["set"], "balanced")


def test_a_corrected_history_is_continued_with_its_alert_and_its_excluded_day(restored):
    run_id = mlflow.MlflowClient().get_model_version("sample", "2").tags["conformal.run_id"]
    stored = mlflow.artifacts.load_dict(f"runs:/{run_id}/alerts.json")["alerts"]
    before, notices = points(run_id), []
    later = {"as_of": "2025-04-26", **MONITOR}
    result = mc.monitor("models:/sample@champion", watched(10), on_alert=notices.append, **later)
    assert (result.run_id, result.new_windows, result.rows["late"], notices) == (run_id, 2, 0, [])
    assert stored and [each.id for each in result.alerts] == [each["id"] for each in stored]
    after = points(run_id)
    assert all(after[name][: len(logged)] == logged for name, logged in before.items())
    assert [each.state for each in result.windows].index("excluded") == 3


def test_a_published_threshold_is_served(restored):
    frozen, corrected = (
        mc.load_model("models:/sample/2", adapt=adapt).predict(rows(800, 1)) for adapt in (False, True)
    )
    tag = json.loads(mlflow.MlflowClient().get_model_version("sample", "2").tags["conformal.threshold"])
    assert corrected["threshold"].tolist() == tag["thresholds"][-1]["values"]
    assert corrected["width"][0] > frozen["width"][0]


def run_of(uri, stream):
    [run] = mlflow.search_runs(
        experiment_names=["conformal/sample"],
        filter_string=f"tags.`conformal.stream` = '{stream}' AND tags.`conformal.model` = '{uri}'",
        output_format="list",
    )
    return run.info.run_id


def test_pending_windows_settle_when_their_labels_come_after_the_upgrade(restored):
    assert len(points(run_of("models:/sample/2", "late"))["coverage/empirical"]) == 2
    result = mc.monitor("models:/sample/2", watched(5), as_of="2025-04-21", **LATE)
    afresh = mc.monitor("models:/sample/2", watched(5), as_of="2025-04-21", **LATE | {"stream": "afresh"})
    assert (result.run_id, result.rows["late"], result.rows["relabelled"]) == (
        run_of("models:/sample/2", "late"),
        0,
        0,
    )
    assert [each.metrics["rows/labelled"] for each in result.windows] == [40] * 5
    assert windows(result) == figures(afresh)


def test_pending_windows_of_a_corrected_history_settle_under_the_thresholds_that_were_served(restored):
    before = points(run_of("models:/sample/1", "late"))
    result = mc.monitor("models:/sample/1", watched(9), as_of="2025-04-25", adapt=True, **LATE)
    assert [each.metrics["rows/labelled"] for each in result.windows] == [40] * 9
    served = [value for *_, value in before["adapt/threshold"]]
    assert len(served) == 8 and len(set(served)) > 1
    assert [each.metrics["adapt/threshold"] for each in result.windows[:8]] == pytest.approx(served)
    after = points(result.run_id)
    assert all(after[name][: len(logged)] == logged for name, logged in before.items())


def test_the_alert_of_a_strict_alarm_goes_on_unannounced_and_ends_when_coverage_returns(restored):
    run_id, notices = run_of("models:/sample/2", "strict"), []
    [stored] = mlflow.artifacts.load_dict(f"runs:/{run_id}/alerts.json")["alerts"]
    assert (stored["kind"], stored["state"]) == ("coverage_under", "firing")

    result = mc.monitor("models:/sample/2", watched(5), as_of="2025-04-21", on_alert=notices.append, **STRICT)
    assert (result.run_id, result.new_windows, result.status, notices) == (run_id, 1, "alert", [])
    assert [(each.id, each.state) for each in result.alerts] == [(stored["id"], "firing")]

    healthy = dated(4_200, 40 * 40)
    mc.monitor("models:/sample/2", healthy, as_of="2025-05-31", on_alert=notices.append, **STRICT)
    assert [(each.alert.id, each.alert.state) for each in notices] == [(stored["id"], "resolved")]


def test_decisions_are_known_again_and_their_alias_rolls_back(restored):
    records = [json.loads(path.read_text()) for path in restored.rglob("decision.json")]
    assert {each["decision"] for each in records} == {"pass", "fail", "rollback"}
    again = [
        mc.gate("models:/sample/2", alias="shadow", stream=stream, dry_run=True)
        for stream in ("late", "sampled")
    ]
    assert {each.data_hash for each in again} == {
        each["data_hash"] for each in records if each["alias"] == "shadow"
    }
    assert mc.gate("models:/sample/2", rows(6_000, 1_500), **CANARY).repeated
    assert mc.rollback("sample", alias="canary").model == "models:/sample/1"


def test_a_weighted_history_is_continued(restored):
    result = mc.monitor("models:/sample/2", watched(5), as_of="2025-04-21", **WEIGHTED)
    afresh = mc.monitor("models:/sample/2", watched(5), as_of="2025-04-21", **WEIGHTED | {"stream": "afresh"})
    assert (result.new_windows, windows(result)) == (2, figures(afresh))


def test_a_ledger_joins_its_rows_and_labels_with_those_that_come_after_the_upgrade(restored):
    given, end = watched(3), {"as_of": "2025-04-28", "ledger": str(restored / "ledger"), **LEDGER}
    unsent = given.drop(index=[*range(30), *range(100, 105)])[["id", "y"]]
    result = mc.monitor("models:/sample/2", given[80:].drop(columns="y"), labels=unsent, **end)
    afresh = mc.monitor("models:/sample/2", given, **end | {"stream": "afresh"})
    assert [each.metrics["rows/labelled"] for each in result.windows] == [40, 40, 40]
    assert windows(result) == figures(afresh)


def test_a_silence_a_retired_stream_and_a_move_by_hand_still_hold(restored, capsys):
    status = json.loads(command(capsys, "status", "sample", "--json", "--as-of", "2025-04-24")[1])
    streams = {each["stream"]: each for each in status["monitors"]}
    assert set(streams) == {"default", "sampled", "exports", "late", "strict"}
    assert [(each["kind"], each["reason"]) for each in streams["default"]["silences"]] == [
        ("width_drift", "Known")
    ]
    assert len(status["bypassed"]) == 1


def test_a_retry_after_the_upgrade_registers_no_second_version_of_sets(restored):
    register_sets()
    assert len(mlflow.MlflowClient().search_model_versions("name = 'tagger'")) == 1


def test_sets_alone_are_monitored(restored):
    [window] = mc.monitor("models:/tagger/1", sets(4_000, 40), time="ts", as_of="2025-04-17").windows
    held = sum(label in tags for label, tags in sets(4_000, 40)[["y", "tags"]].to_numpy())
    assert window.metrics["coverage/empirical"] == pytest.approx(held / 40)
