"""What MLflow's databases refuse, and writes that a job can do without."""

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import mlflow_conformal as mc
from mlflow_conformal.model.thresholds import CALIBRATED
from mlflow_conformal.pages import showing
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import published_thresholds
from tests.support.crashing import lightened
from tests.support.histories import Watched, days, watched
from tests.support.mailbox import SILENCE, running_mailbox
from tests.support.monitored import points
from tests.support.registries import ROWS, register
from tests.support.stores import using_store

OWNERS = "Our own wörds. " * 326 + "Ends here."


def test_the_tests_store_refuses_what_postgresql_would(store):
    model = watched()
    MlflowClient().update_model_version(model.name, "1", "é" * 5_000)
    with pytest.raises(MlflowException, match="too long"):
        MlflowClient().update_model_version(model.name, "1", "é" * 5_001)


@pytest.mark.slow
def test_thirty_streams_a_gate_and_a_rollback_beside_a_long_description(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with using_store(postgres.replace("psycopg2", "pg8000")):
        model, rows = register("good", "equal"), days(1, rows=200)
        for version in "12":
            MlflowClient().update_model_version(model.name, version, OWNERS)
        with lightened():
            results = [Watched(model.name).monitor(rows, stream=f"shop {number}") for number in range(30)]
        assert model.gate(1).promoted and model.gate(2).promoted
        assert "has no room for gate" in mc.rollback(model.name).notes[0] and model.holder == "1"
        version = model.version(1)
    assert [result.new_windows for result in results] == [1] * 30
    assert "has no room for status:shop" in results[-1].notes[-1]
    assert (len(OWNERS), version.description) == (4_900, OWNERS)
    assert sum(tag.startswith("conformal.status.") for tag in version.tags) == 30


def test_the_longest_names_fit(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "u" * 300)
    model = register("good", name="n" * 256)
    assert mc.gate(model.uri(1), ROWS, alias="a" * 255).promoted
    result = Watched(model.name).monitor(days(1), stream="s" * 100)
    assert result.new_windows == 1 and not [note for note in result.notes if "Could not" in note]


def test_a_decoration_that_fails_does_not_hold_back_a_corrected_threshold(store, monkeypatch):
    model = watched()
    monkeypatch.setattr(showing, "render_page", lambda view: 1 / 0)
    result = model.monitor(days(2), adapt=True)
    assert any("Could not write the report" in note for note in result.notes)
    assert published_thresholds(resolve(model.uri))[-1] != CALIBRATED


@pytest.mark.parametrize(
    ("owner", "name", "what"),
    [
        (MlflowClient, "update_model_version", "the page of"),
        (MlflowClient, "set_model_version_tag", "the page of"),
        (showing, "coverage_png", "the report of"),
    ],
)
def test_a_decoration_that_fails_stops_no_commit_or_notice_and_the_next_job_writes_it(
    store, owner, name, what
):
    def broken(*arguments):
        raise MlflowException("no") if owner is MlflowClient else RuntimeError("no font")

    model, notices = watched(), []
    with lightened():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, broken)
            # The second job has nothing new to commit, and must still find the pages wanting.
            first, second = (model.monitor(days(2), on_alert=notices.append) for _ in range(2))
        logged, third = points(first.run_id), model.monitor(days(2), on_alert=notices.append)
    assert (first.new_windows, [notice.alert.kind for notice in notices]) == (2, ["coverage_under"])
    told = [sum(f"Could not write {what}" in note for note in each.notes) for each in (first, second, third)]
    assert told == [1, 1, 0] and points(third.run_id) == logged
    version = MlflowClient().get_model_version(model.name, "1")
    assert version.tags["conformal.status"] == "alert" and "Alert (critical)" in version.description
    assert "Alert (critical)" in mlflow.artifacts.load_text(f"runs:/{third.run_id}/report.html")


def test_a_mail_that_was_never_confirmed_is_sent_by_the_next_job_under_the_same_id(store, monkeypatch):
    monkeypatch.setattr("mlflow_conformal.notify.senders.REPLY_SECONDS", 2.0)
    monkeypatch.setattr("mlflow_conformal.notify.channel.RETRY_SECONDS", 1.0)
    monkeypatch.setattr("socket.getfqdn", lambda name="": "client.example")
    model = watched()
    with running_mailbox() as mailbox, lightened():
        for name, value in {
            "HOST": "127.0.0.1",
            "PORT": mailbox.port,
            "SECURITY": "none",
            "FROM": "m@example.com",
        }.items():
            monkeypatch.setenv(f"MLFLOW_CONFORMAL_SMTP_{name}", str(value))
        mailbox.script = [SILENCE]
        with pytest.raises(mc.JobError, match="did not answer in time"):
            model.monitor(days(2), email=["ml@example.com"])
        assert model.monitor(days(2), email=["ml@example.com"]).status == "alert"
    first, second = mailbox.offered
    assert first["Message-ID"] == second["Message-ID"] and len(mailbox.accepted) == 1
