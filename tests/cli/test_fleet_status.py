"""What `status` says, and how few calls it takes to say it."""

import json
from dataclasses import replace
from unittest import mock

import mlflow
import pytest
from mlflow import MlflowClient

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.monitoring import job, recording
from mlflow_conformal.monitoring.status import status
from mlflow_conformal.store import connection
from mlflow_conformal.store.snapshot import last_job_tag, read_last_job
from tests.support.crashing import lightened
from tests.support.fleet import lineage
from tests.support.histories import Watched, days
from tests.support.monitored import command


@pytest.fixture(autouse=True)
def quick_jobs(store):
    with lightened():
        yield


def as_json(capsys, *flags):
    code, out, _ = command(capsys, "status", "--json", *flags)
    return code, json.loads(out)


def test_status_gives_the_verdict_and_the_figures_of_the_report(capsys):
    model = lineage()
    model.monitor("/1", days=3)
    model.monitor("/1", noise=3, days=1)
    result = model.monitor("/1", noise=2, days=1)
    code, overview = as_json(capsys)
    (line,), verdict = overview["monitors"], result.to_dict()["verdict"]
    assert (code, line["verdict"], line["alerts"]) == (3, verdict, result.to_dict()["alerts"])
    figures, last = line["figures"], result.windows[-1].metrics
    assert figures["coverage"] == verdict["coverage"]["coverage"] < last[names.COVERAGE] - 0.03
    assert (figures["coverage_target"], figures["width"]) == (0.9, pytest.approx(last[names.WIDTH]))
    assert line["metrics"][names.COVERAGE] == last[names.COVERAGE]
    row = command(capsys, "status")[1].splitlines()[1]
    assert all(each in row for each in (verdict["word"], f"{figures['coverage']:.1%}", verdict["period"]))


def test_a_job_that_died_after_its_commit_does_not_leave_the_last_good_status():
    model = lineage()
    model.monitor("/1")
    with mock.patch.object(job, "publish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.monitor("/1", noise=3)
    (line,) = status().monitors
    assert (line.status, line.verdict, line.alerts[0].kind) == ("alert", None, "coverage_under")
    assert line.figures.coverage < 0.6


@pytest.mark.parametrize("tag", ["", "not ours", "too many alerts"])
def test_where_the_tag_will_not_do_the_history_is_read(tag):
    result = lineage().monitor("/1", noise=3)
    if tag == "too many alerts":
        last = read_last_job(mlflow.get_run(result.run_id).data.tags)
        many = tuple(replace(last.alerts[0], id=names.slug(f"{number}!")) for number in range(2_000))
        tag = last_job_tag(replace(last, alerts=many))[names.TAG_LAST_JOB]
        assert len(tag) <= 5_000
    MlflowClient().set_tag(result.run_id, names.TAG_LAST_JOB, tag)
    (line,) = status().monitors
    assert (line.status, line.alerts) == ("alert", result.alerts)


@pytest.mark.parametrize("deleted", ["run_id", "history_id", "experiment_id"])
def test_missing_history_is_never_exit_code_0(capsys, deleted):
    model, client = lineage(), MlflowClient()
    model.monitor("/1")
    gone = getattr(Watched(model.name).series, deleted)
    (client.delete_experiment if deleted == "experiment_id" else client.delete_run)(gone)
    for flags in ((), (model.name,)):
        code, overview = as_json(capsys, *flags)
        assert (code, [each["status"] for each in overview["monitors"]]) == (4, ["missing"])
        assert "deleted" in overview["notes"][0]
    code, out, _ = command(capsys, "status", "--prometheus")
    assert code == 4 and "conformal_alerts_firing{" not in out


def test_status_shows_a_silence_and_leaves_out_what_is_retired_or_deleted(capsys):
    model = lineage(2)
    model.monitor("/1", noise=3)
    model.monitor("/1", stream="EU")
    model.monitor("/2")
    mc.silence(model.name, until="2d", reason="Holiday")
    mc.retire(model.name, stream="EU")
    MlflowClient().delete_model_version(model.name, "2")
    code, overview = as_json(capsys)
    (line,) = overview["monitors"]
    assert (code, line["status"], line["silences"][0]["reason"]) == (3, "alert", "Holiday")
    out = command(capsys, "status")[1]
    assert "(critical, silenced)" in out and "Reason: Holiday." in out


def test_of_the_versions_that_an_alias_has_left_only_the_last_awaits_a_job():
    model = lineage(3)
    for version in (1, 2):
        model.move_by_hand(version)
        model.monitor()
    model.move_by_hand(3)
    overview = status()
    assert [each.status for each in overview.monitors] == ["replaced", "replaced"]
    assert [each.version for each in overview.unmonitored] == ["3"]


@pytest.mark.slow
def test_fifty_monitors_take_at_most_three_calls_each(monkeypatch):
    monkeypatch.setattr(recording, "show_model", lambda *_, **__: True)
    for number in range(50):
        model, uri = lineage(), "@champion" if number % 2 else "/1"
        model.move_by_hand(1)
        rows = days(1, bad=(0,) if number % 5 == 0 else (), rows=300)
        # A notice adds commits of its own, after the pages are drawn.
        Watched(model.name).monitor(rows, f"models:/{model.name}{uri}", on_alert=lambda notice: None)
    with mock.patch.object(connection._Client, "_call", wraps=connection._Client._call) as calls:
        monitors = status().monitors
    assert len(monitors) == 50 and all(each.verdict for each in monitors)
    assert sum(each.status == "alert" for each in monitors) == 10
    assert 0 < calls.call_count <= 3 * 50
