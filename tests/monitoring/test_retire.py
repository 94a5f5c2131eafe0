"""Retiring a model ends its monitoring, and leaves no incident open."""

import json
from datetime import UTC, datetime
from itertools import count
from unittest import mock

import mlflow
import pytest

import mlflow_conformal as mc
from mlflow_conformal.monitoring import delivery
from mlflow_conformal.monitoring.status import read_status, status
from tests.support.crashing import before_each_write
from tests.support.fleet import lineage
from tests.support.monitored import command, points, register, rows
from tests.support.paging import Paged, report, version
from tests.support.receiver import receiving

pytestmark = pytest.mark.usefixtures("store")
FIRES, ENDS = ("coverage_under", "firing"), ("coverage_under", "resolved")


@pytest.fixture
def pagerduty(monkeypatch):
    with receiving(otherwise=202) as receiver:
        monkeypatch.setenv("MLFLOW_CONFORMAL_PAGERDUTY_URL", receiver.url)
        monkeypatch.setenv("MLFLOW_CONFORMAL_PAGERDUTY_KEY", "the key")
        yield receiver


def test_it_resolves_each_incident_once_and_shows_who_did_it_and_why(pagerduty, monkeypatch, capsys):
    model = Paged(register())
    run_id = model.job(noise=3, pagerduty=True, on_alert=None).run_id
    for user in ("ada", "bob"):
        monkeypatch.setenv("MLFLOW_CONFORMAL_USER", user)
        code, out, _ = command(capsys, "retire", "m", "--reason", "Replaced by rules", "--json")
        assert (code, json.loads(out)["retirement"]["by"]) == (0, "ada")
    trigger, resolve = pagerduty.documents
    assert (resolve["event_action"], resolve["dedup_key"]) == ("resolve", trigger["dedup_key"])
    assert (version().tags["conformal.status"], "conformal.alerts" in version().tags) == ("retired", False)
    note = mlflow.get_run(run_id).data.tags["mlflow.note.content"]
    for page in (report(run_id), version().description, note):
        assert "ada retired monitoring. Reason: Replaced by rules." in page
    assert "Alert" not in version().description + note
    assert (status().monitors, status().notes, status().exit_code) == ((), (), 0)
    assert "ada retired monitoring" in status("m").notes[0]
    assert mlflow.MlflowClient().get_registered_model("m").tags["conformal.status"] == "retired"


def test_a_channel_that_was_not_given_is_named_and_the_next_job_closes_it(pagerduty, monkeypatch, capsys):
    model = Paged(register())
    with receiving() as hook:
        first = model.job(noise=3, webhook=hook.url, pagerduty=True)
        logged = points(first.run_id)
        with monkeypatch.context() as laptop:
            laptop.setenv("MLFLOW_CONFORMAL_PAGERDUTY_KEY", "another team's key")
            code, _, error = command(capsys, "retire", "m")
        assert (code, error.count("1 incident is still open"), len(pagerduty.requests)) == (1, 3, 1)
        assert "--webhook" in error
        assert hook.url not in error
        for _ in range(2):
            result = model.job(noise=3, webhook=hook.url, pagerduty=True)
        assert [each["alert"]["state"] for each in hook.documents] == ["firing", "resolved"]
    assert (result.status, result.exit_code, result.windows) == ("retired", 0, ())
    assert (model.heard, len(pagerduty.requests), points(first.run_id)) == ([FIRES, ENDS], 2, logged)
    assert mc.retire("m").exit_code == 0


def test_a_job_on_a_retired_model_needs_neither_its_data_nor_its_alias(capsys):
    Paged(register()).job(noise=1)
    mc.retire("m")
    code, out, _ = command(capsys, "monitor", "models:/m@gone", "gone.csv")
    assert (code, "m is retired, so this job judged nothing" in out, "--undo" in out) == (0, True, True)


def test_a_channel_that_fails_is_an_error_and_a_repeat_mends_it():
    with receiving(200, 400) as hook:
        Paged(register()).job(noise=3, webhook=hook.url, on_alert=None)
        with pytest.raises(mc.JobError, match="This was recorded, but"):
            mc.retire("m", webhook=hook.url)
        assert len(mc.retire("m", webhook=hook.url).sent) == 1


def test_one_stream_retires_alone_and_undo_brings_its_alert_back():
    model = Paged(register())
    run_id = model.job(noise=3, stream="eu").run_id
    model.job(on_alert=None)
    with pytest.raises(mc.InputError, match="no stream 'ue'"):
        mc.retire("m", stream="ue")
    mc.retire("m", stream="eu", on_alert=model.notices.append)
    assert [each.stream for each in status().monitors] == ["default"]
    assert (model.job(stream="eu").status, model.job(on_alert=None).status) == ("retired", "alert")
    assert mc.retire("m", undo=True).retirement is None
    assert model.job(stream="eu").status == version().tags["conformal.status.eu"] == "alert"
    assert model.heard == [FIRES, ENDS, FIRES]
    assert len({each.key for each in model.notices}) == 3
    assert "retired" not in report(run_id)


def test_a_version_that_is_left_behind_is_named_and_retires_alone_until_its_next_job(capsys):
    client, notices, data = mlflow.MlflowClient(), [], rows(2, noise=3)
    for alias in ("champion", "challenger"):
        client.set_registered_model_alias("m", alias, register()[-1])
    mc.monitor("models:/m@champion", rows(2), time="ts")
    mc.monitor("models:/m@challenger", data, time="ts", on_alert=notices.append)
    client.delete_registered_model_alias("m", "challenger")
    assert (status().exit_code, "retire m --version 2`" in status().notes[0]) == (3, True)
    with pytest.raises(mc.InputError, match="No job has monitored m v3"):
        mc.retire("m", version=3)
    assert command(capsys, "retire", "m", "--version", 2, "--undo")[0] == 2
    first, again = (mc.retire("m", version="2", on_alert=notices.append) for _ in range(2))
    assert (first.retirement, first.exit_code) == (again.retirement, 0)
    assert (status().exit_code, [each.version for each in status().monitors]) == (0, ["1"])
    assert client.get_model_version("m", "2").tags["conformal.status"] == "retired"
    assert mc.monitor("models:/m@champion", rows(2), time="ts").status == "ok"

    result = mc.monitor("models:/m/2", data, time="ts", on_alert=notices.append)
    resumed = client.get_model_version("m", "2")
    assert (result.status, resumed.tags["conformal.status"], status().exit_code) == (
        "alert",
        "alert",
        3,
    )
    assert [each.alert.state for each in notices if each.alert.kind == FIRES[0]] == [
        "firing",
        "resolved",
        "firing",
    ]
    assert len({each.key for each in notices}) == len(notices)
    assert "retired" not in report(result.run_id) + resumed.description


@pytest.mark.parametrize("part", [{"stream": "shadow"}, {"version": 1}])
def test_a_version_that_is_served_after_its_shadow_was_retired_is_unmonitored(part):
    model = lineage(name="m")
    model.monitor("/1", stream="shadow")
    mc.retire("m", **part)
    assert model.gate(1).promoted
    assert (model.shown[0], [each.version for each in status().unmonitored]) == ("unmonitored", ["1"])


def test_the_experiment_of_a_retired_model_can_be_deleted():
    run = mlflow.get_run(Paged(register()).job(noise=1).run_id)
    mc.retire("m")
    mlflow.delete_experiment(run.info.experiment_id)
    assert (
        status().monitors,
        status("m").exit_code,
        read_status(None, datetime.now(UTC), update_tags=True).notes,
    ) == ((), 0, ())


def test_a_job_that_was_about_to_page_does_not():
    model, read = Paged(register()), delivery.read_controls
    once = [lambda: mc.retire("m")]

    def retired_just_after(name, **how):
        controls = read(name, **how)
        if once:
            once.pop()()
        return controls

    with mock.patch.object(delivery, "read_controls", retired_just_after):
        model.job(noise=3)
    assert (once, model.heard) == ([], [])


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_repeat_finishes_a_retirement_that_died_at_any_write():
    for fatal in count():
        model, writes = Paged(register(name=(name := f"m{fatal}"))), count()
        run_id = model.job(noise=3).run_id

        def die(write, writes=writes, fatal=fatal):
            if next(writes) >= fatal:
                raise Killed

        try:
            with before_each_write(die), mock.patch.object(delivery, "_is_live", return_value=False):
                mc.retire(name, on_alert=model.notices.append)
            break
        except Killed:
            with mock.patch.object(delivery, "_is_live", return_value=False):
                assert mc.retire(name, on_alert=model.notices.append).exit_code == 0
        # A death between a send and its record repeats the notice, under the same key.
        assert (model.heard[-1], len({each.key for each in model.notices})) == (ENDS, 2)
        assert version(name).tags["conformal.status"] == "retired"
        assert "○ Retired" in report(run_id) and "retired monitoring" in report(run_id)
    assert fatal > 5


@pytest.mark.parametrize("name_is_taken", [False, True])
def test_the_incident_of_a_deleted_model_can_still_be_resolved(name_is_taken):
    model = Paged(register())
    model.job(noise=3)
    mlflow.MlflowClient().delete_registered_model("m")
    if name_is_taken:
        register()
    assert mc.retire("m").exit_code == 1
    for _ in range(2):
        assert mc.retire("m", on_alert=model.notices.append).exit_code == 0
    assert model.heard == [FIRES, ENDS]


def test_a_new_model_of_the_same_name_is_neither_retired_nor_silenced():
    Paged(register()).job(noise=1)
    mc.silence("m", until="1d", reason="Winding down")
    mc.retire("m")
    mlflow.MlflowClient().delete_registered_model("m")
    model = Paged(register())
    assert (model.job(noise=3).status, model.heard) == ("alert", [FIRES])


def test_only_a_monitored_model_can_be_retired():
    register(name="churn")
    with pytest.raises(mc.InputError, match="Did you mean 'churn'"):
        mc.retire("chrun")
    with pytest.raises(mc.InputError, match="No job has monitored churn"):
        mc.retire("churn")
