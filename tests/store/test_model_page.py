"""What the registry says of a model and its versions, as aliases move."""

import re
from datetime import UTC, datetime, timedelta
from unittest import mock

import mlflow
import pytest
from mlflow import MlflowClient

import mlflow_conformal as mc
from mlflow_conformal.monitoring import recording
from mlflow_conformal.monitoring.status import read_status, status
from tests.support.crashing import before_each_write, lightened
from tests.support.descriptions import without_blocks
from tests.support.fleet import days_ago, lineage

ALERT, HEALTHY = ("alert", "Alert (critical)"), ("ok", "Healthy")
UNMONITORED = ("unmonitored", "Not monitored")


@pytest.fixture(autouse=True)
def quick_jobs(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "ada")
    with lightened():
        yield


def story(model):
    """Return the alias, the version and the reason of each row, without the links."""
    text = re.sub(r"\[([^]]*)]\(\S+\)", r"\1", model.model.description)
    return re.findall(r"^- \*\*(\w+): (v\d)\*\*[^.]*\. (.*)", text, re.MULTILINE)


def test_the_model_shows_what_is_served_through_a_promotion_and_a_rollback():
    model = lineage(2)
    MlflowClient().update_registered_model(model.name, "Ours.")
    assert model.gate(1).promoted and model.shown == UNMONITORED
    model.monitor(noise=3)
    assert model.shown == ALERT
    found = MlflowClient().search_registered_models("tags.`conformal.status` = 'alert'")
    assert [each.name for each in found] == [model.name]

    assert model.gate(2).promoted and model.shown == UNMONITORED
    old = model.version(1)
    assert old.tags["conformal.status"] == "replaced" and "conformal.alerts" not in old.tags
    assert old.description.splitlines()[0] == "Replaced by v2" and "Alert" not in old.description
    assert re.search(r"as champion, \d+ \w+ \d{4}, \d\d:\d\d UTC\. \[Passed the gate]", old.description)
    assert "Replaced** · its last findings, as of" in old.description
    run_id = model.monitor().run_id
    assert model.shown == HEALTHY and f"path=versions.png&run_uuid={run_id}" in model.model.description
    assert "versions.png" in [each.path for each in MlflowClient().list_artifacts(run_id)]

    mc.rollback(model.name, reason="It is <b>slow</b> | costly")
    restored, undone = model.version(1), model.version(2)
    assert model.shown == ALERT and not re.search("Replaced|last findings", restored.description)
    assert (restored.tags["conformal.status"], restored.description.splitlines()[0]) == ALERT
    assert "coverage_under (critical)" in restored.tags["conformal.alerts"]
    reason = "It is &lt;b&gt;slow&lt;/b&gt; &#124; costly"
    assert undone.description.startswith("Replaced by v1") and reason in undone.description
    assert story(model) == [
        ("champion", "v1", f"Rolled back (ada): {reason}"),
        ("champion", "v2", "Passed the gate (ada)."),
        ("champion", "v1", "Passed the gate (ada)."),
    ]
    assert without_blocks(model.model.description) == "Ours."


def test_the_worst_stream_of_any_alias_counts_and_what_is_unmonitored_is_never_green():
    model = lineage(3)
    model.move_by_hand(1)
    model.monitor(stream="EU")
    model.monitor("/3", noise=3)
    assert model.shown == HEALTHY
    model.monitor(stream="US", noise=3)
    model.monitor(stream="EU")
    assert model.shown == ALERT and model.version(1).description.startswith(ALERT[1])

    model.move_by_hand(2)
    model.monitor(stream="EU")
    assert model.shown == UNMONITORED and "v2 (champion), stream US: Not monitored" in model.model.description
    mc.retire(model.name, stream="US")
    assert model.shown == HEALTHY
    model.move_by_hand(3, "canary")
    model.monitor(stream="EU")
    assert model.shown == ALERT
    mc.retire(model.name)
    assert model.shown == ("retired", "Retired")


def test_moves_by_hand_are_in_the_story_whether_a_job_or_only_the_next_gate_saw_them():
    model = lineage(3)
    for version in (1, 2):
        model.move_by_hand(version)
        model.monitor(noise=3 if version == 1 else 0.95)
    assert model.shown == HEALTHY and re.match(r"Replaced by v2\n", model.version(1).description)
    model.move_by_hand(1)
    assert model.gate(3, max_width=0.01, override="Agreed with risk").promoted
    by_hand = "Set by hand, without the gate."
    assert story(model) == [
        ("champion", "v3", "Promoted by override (ada): Agreed with risk"),
        *(("champion", version, by_hand) for version in ("v1", "v2", "v1")),
    ]
    assert "v1** until " in model.model.description and "v2** from before " in model.model.description
    assert "Agreed with risk. The check " in model.version(3).description


def test_a_version_whose_alias_was_removed_says_so():
    model = lineage(2)
    assert model.gate(1).promoted
    model.monitor()
    MlflowClient().delete_registered_model_alias(model.name, "champion")
    assert model.gate(2, alias="staging").promoted
    assert re.search(r"Lost the alias\*\* champion, before .* Removed by hand", model.version(1).description)


def test_a_refused_version_says_which_check_failed_and_leaves_the_model_as_it_was():
    model = lineage(2)
    model.monitor("/1")
    decision = model.gate(2, max_width=0.01)
    description = model.version(2).description
    assert description.startswith("Gate decisions\n") and model.shown == HEALTHY
    (failed,) = [check.name for check in decision.checks if check.decision == "fail"]
    assert f"The check {failed} failed." in description


def test_a_version_that_keeps_another_alias_is_not_replaced():
    model = lineage(2)
    for alias in ("champion", "staging"):
        model.move_by_hand(1, alias)
        model.monitor(f"@{alias}", noise=3, first=0)
    assert model.gate(2, alias="staging").promoted
    model.monitor("@staging")
    assert (model.shown, model.version(1).tags["conformal.status"]) == (ALERT, "alert")
    assert [each.status for each in status(model.name).monitors] == ["alert", "ok"]


def test_a_version_monitored_by_its_number_is_replaced_until_a_job_speaks_of_it_again():
    model = lineage(2)
    assert model.gate(1).promoted
    model.monitor("/1", noise=3)
    assert model.gate(2).promoted and model.version(1).tags["conformal.status"] == "replaced"
    model.monitor("/1", noise=3)
    assert (model.version(1).tags["conformal.status"], model.shown) == ("alert", UNMONITORED)


def test_a_job_that_changes_no_status_writes_nothing_to_the_model():
    model, writes = lineage(2), []
    for version in (1, 2):
        assert model.gate(version).promoted
        model.monitor()
    with before_each_write(writes.append):
        assert model.monitor().new_windows == 2
    assert "log_batch" in writes and not [each for each in writes if "registered_model" in each]


def test_status_can_write_that_a_monitor_has_stopped():
    model = lineage()
    model.monitor("/1")
    with days_ago(3), mock.patch.object(recording, "show_model"):
        model.monitor("/1")
    assert (status().exit_code, model.shown) == (4, HEALTHY)
    read_status(None, datetime.now(UTC), update_tags=True)
    assert model.shown == ("stopped", "Monitor stopped")


def test_a_rollback_stops_no_monitor_whose_job_still_runs():
    model = lineage(2)
    model.gate(1)
    with days_ago(5):
        model.monitor()
    model.gate(2)
    model.monitor()
    mc.rollback(model.name)
    assert (status().exit_code, model.shown[0]) == (0, "ok")
    assert read_status(None, datetime.now(UTC) + timedelta(days=3)).exit_code == 4


def test_a_long_description_is_kept_whole_and_the_tags_are_still_written():
    model = lineage()
    MlflowClient().update_registered_model(model.name, "é" * 4_990)
    assert "has no room for story, model" in model.gate(1).notes[-1]
    assert (model.model.description, model.shown) == ("é" * 4_990, UNMONITORED)


def test_a_note_in_the_series_runs_description_outlasts_the_next_job():
    model = lineage()
    run_id = model.monitor("/1").run_id
    before = mlflow.get_run(run_id).data.tags["mlflow.note.content"]
    MlflowClient().set_tag(run_id, "mlflow.note.content", f"{before}\n\nAsk Ada.")
    model.monitor("/1", noise=3)
    after = mlflow.get_run(run_id).data.tags["mlflow.note.content"]
    assert (without_blocks(after), "Alert" in after, "Healthy" in after) == ("Ask Ada.", True, False)
