"""A silence holds notices back, and changes nothing else."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import mlflow
import pytest

import mlflow_conformal as mc
from mlflow_conformal.monitoring import job
from mlflow_conformal.monitoring.status import status
from mlflow_conformal.pages import showing
from mlflow_conformal.series.controls import is_muted
from mlflow_conformal.store import series_runs
from mlflow_conformal.store.connection import store_errors
from tests.support.fleet import shifted_clock
from tests.support.monitored import command, day, register
from tests.support.paging import Paged, report, version

pytestmark = pytest.mark.usefixtures("store")
FIRES, ENDS = ("coverage_under", "firing"), ("coverage_under", "resolved")


def job_in_three_hours(model):
    with shifted_clock(showing, timedelta(hours=3)):
        return model.job(as_of=datetime.now(UTC) + timedelta(hours=3), max_silence="9000d")


def test_the_status_stays_true_and_what_still_fires_is_sent_once_when_the_time_is_up():
    model = Paged(register())
    mc.silence("m", until="2h", reason="Holiday")
    result = model.job(noise=3)
    assert (result.status, result.exit_code, result.sent, model.heard) == ("alert", 3, (), [])
    assert version().tags["conformal.status"] == "alert"
    assert [each["reason"] for each in result.to_dict()["silences"]] == ["Holiday"]
    assert (status().exit_code, status().monitors[0].silences) == (3, result.silences)
    assert "Holiday" in report(result.run_id)
    assert "Holiday" in version().description
    for _ in range(2):
        result = job_in_three_hours(model)
    assert (model.heard, result.silences) == ([FIRES], ())
    assert "Holiday" not in report(result.run_id) + version().description


def test_a_silence_that_ran_out_between_two_jobs_leaves_the_pages():
    model = Paged(register())
    run_id = model.job(noise=1).run_id
    mc.silence("m", until="2h", reason="Deploy")
    assert "Deploy" in version().description
    job_in_three_hours(model)
    assert "Deploy" not in report(run_id) + version().description


def test_an_alert_that_comes_and_goes_inside_a_silence_is_never_sent():
    model = Paged(register())
    mc.silence("m", until="1d", reason="Holiday")
    assert (model.job(noise=3).status, model.job(noise=1, days=30).status) == ("alert", "ok")
    mc.silence("m", end=True)
    model.job()
    assert model.heard == []


def test_an_incident_from_before_is_closed_inside_a_silence_which_shows_at_once(monkeypatch):
    model = Paged(register())
    run_id = model.job(noise=3).run_id
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "ada")
    mc.silence("m", until="2099-01-02 08:00", timezone="Asia/Tokyo", reason="<b>On it</b>")
    said = "ada silenced all notices until 1 January 2099, 23:00 UTC. Reason: &lt;b&gt;On it&lt;/b&gt;."
    assert said in report(run_id)
    assert said in version().description
    model.job(noise=1, days=30)
    assert (model.heard, report(run_id).count(said)) == ([FIRES, ENDS], 1)
    mc.silence("m", end=True)
    assert "On it" not in report(run_id) + version().description


def test_a_silence_of_one_kind_lets_the_others_through_and_ends_alone():
    model = Paged(register())
    for kind in ("coverage_under", "width_drift"):
        mc.silence("m", until="1d", reason="Known", kind=kind)
    late = {"max_silence": "1d", "as_of": day(9)}
    model.job(noise=3, **late)
    assert model.heard == [("stale_data", "firing")]
    assert [each.kind for each in mc.silence("m", end=True, kind="coverage_under").silences] == [
        "width_drift"
    ]
    model.job(**late)
    assert model.heard[1:] == [FIRES]


def test_it_holds_for_later_versions_and_other_streams_but_not_for_a_copy():
    client, model = mlflow.MlflowClient(), Paged("models:/m@champion")
    client.set_registered_model_alias("m", "champion", register()[-1])
    model.job(noise=3)
    mc.silence("m", until="1d", reason="Migration")
    client.set_registered_model_alias("m", "champion", register()[-1])
    assert model.job().status == model.job(stream="eu").status == "alert"
    assert model.heard == [FIRES, ENDS]
    client.copy_model_version("models:/m/2", "production")
    client.rename_registered_model("m", "renamed")
    assert Paged("models:/renamed@champion").job(noise=3).silences
    copy = Paged("models:/production/1")
    assert (copy.job(noise=3).silences, copy.heard) == ((), [FIRES])


def test_a_silence_reaches_a_job_that_is_already_running():
    model, publish = Paged(register()), job.publish

    def silenced_meanwhile(*arguments, **keywords):
        mc.silence("m", until="1h", reason="Just in time")
        return publish(*arguments, **keywords)

    with mock.patch.object(job, "publish", silenced_meanwhile):
        assert (model.job(noise=3).status, model.heard) == ("alert", [])


def test_racing_writers_lose_nothing_and_a_retry_adds_nothing():
    register()
    add_once, rivals = series_runs.add_once, [{"until": "1h", "reason": "Theirs"}]

    def overtaken(*arguments):
        if rivals:
            mc.silence("m", **rivals.pop())
        return add_once(*arguments)

    with mock.patch.object(series_runs, "add_once", overtaken):
        for _ in range(2):
            result = mc.silence("m", until="2099-01-01", reason="Ours")
    assert [each.reason for each in result.silences] == ["Theirs", "Ours"]


def test_bad_input_is_refused_and_records_nothing(capsys):
    register(name="churn")
    good = {"name": "churn", "until": "1d", "reason": "Why"}
    for wrong, message in [
        ({"name": "chrun"}, "Did you mean 'churn'"),
        ({"name": "models:/churn/1"}, "Leave out models:/ "),
        ({"kind": "coverage"}, "kind must be one of coverage_under, "),
        ({"until": "2020-01-01"}, "must be in the future"),
        ({"until": "0s"}, "must be in the future"),
        ({"until": "soon"}, "a span such as 12h"),
        ({"until": 2030}, "a span such as 12h"),
        ({"until": "1M"}, "ambiguous"),
        ({"until": None}, "needs an end"),
        ({"reason": " \n"}, "needs a reason"),
        ({"reason": "x" * 301}, "300 characters"),
        ({"end": True}, "Both end and until"),
    ]:
        with pytest.raises(mc.InputError, match=message):
            mc.silence(**good | wrong)
    assert command(capsys, "silence", "churn", "--end")[:2] == (0, "churn has no silence to end.\n")
    with store_errors():
        assert series_runs.read_controls("churn").log == ()
    # The longest reason, in the characters that JSON spells longest.
    code, out, _ = command(capsys, "silence", "churn", "--until", "12h", "--reason", "🎄" * 300, "--json")
    assert (code, json.loads(out)["silences"][0]["reason"]) == (0, "🎄" * 300)
    code, _, error = command(capsys, "silence", "churn", "--end", "--kind", "stale_data")
    assert (code, "Leave out --kind" in error) == (2, True)


@pytest.mark.parametrize(("silenced", "muted"), [("coverage_under", True), ("precision_under", False)])
def test_a_silence_of_coverage_under_holds_back_any_broken_promise(silenced, muted):
    register()
    mc.silence("m", until="2h", kind=silenced, reason="Holiday")
    with store_errors():
        silences = series_runs.read_controls("m").silences(datetime.now(UTC))
    assert is_muted(SimpleNamespace(kind="recall_under", state="firing"), silences) == muted
