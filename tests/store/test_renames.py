"""People rename, copy and delete things in MLflow, here while an incident is open."""

import re
import shlex
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

import mlflow_conformal as mc
from mlflow_conformal.monitoring.status import status
from mlflow_conformal.store.catalog import PREFIX_VARIABLE
from tests.support.fleet import Lineage, lineage

pytestmark = pytest.mark.slow
NOTE = "mlflow.note.content"
WORDS = "Ask Ada before you touch this."


@dataclass
class Incident:
    """Version 1 held the alias champion. Version 2 holds it, and has a critical alert."""

    model: Lineage
    prefix: str
    notices: list
    run_id: str = ""

    def job(self, where="@champion", noise=3, **keywords):
        return self.model.monitor(where, noise=noise, days=1, on_alert=self.notices.append, **keywords)

    def gate(self):
        """Try the alerting version for another alias, on rows that it would pass with."""
        return self.model.gate(2, alias="canary")

    def experiment(self, which):
        title = f"{self.prefix}-records" if which == "records" else f"{self.prefix}/{self.model.name}"
        return MlflowClient().get_experiment_by_name(title).experiment_id

    @property
    def heard(self):
        assert len({each.alert.id for each in self.notices}) == 1
        return [each.alert.state for each in self.notices]

    @property
    def texts(self):
        note = mlflow.get_run(self.run_id).data.tags[NOTE]
        return [self.model.model.description, self.model.version(2).description, note]


@pytest.fixture
def incident(server, monkeypatch):
    # With a prefix of their own, these tests may also take away the records that models share.
    monkeypatch.setenv(PREFIX_VARIABLE, prefix := f"p{uuid.uuid4().hex[:8]}")
    model, client = lineage(2), MlflowClient()
    assert model.gate(1).promoted and model.gate(2).promoted
    found = Incident(model, prefix, [])
    found.run_id = found.job().run_id
    of_model, of_version, of_run = (f"{text}\n\n{WORDS}" for text in found.texts)
    client.update_registered_model(model.name, of_model)
    client.update_model_version(model.name, "2", of_version)
    client.set_tag(found.run_id, NOTE, of_run)
    assert found.heard == ["firing"]
    return found


def carries_on(incident):
    """The alert is the same one, blocks the gate, and ends with a rollback."""
    model = incident.model
    assert incident.job().run_id == incident.run_id
    assert (status(model.name).exit_code, model.shown[0], incident.heard) == (3, "alert", ["firing"])
    assert incident.gate().decision == "fail" and "canary" not in model.model.aliases
    mc.rollback(model.name)
    assert incident.job(noise=0.95).status == "ok"
    assert (status(model.name).exit_code, incident.heard) == (0, ["firing", "resolved"])
    assert [text.count(WORDS) for text in incident.texts] == [1, 1, 1]


def stops_everything(incident):
    """Return the one remedy that the monitor, the gate and `status` give."""
    overview, told = status(), []
    for call in (incident.job, incident.gate):
        with pytest.raises(mc.JobError, match="was deleted") as refusal:
            call()
        told.append(str(refusal.value))
    assert overview.exit_code == status(incident.model.name).exit_code == 4
    assert told[0] == told[1] and told[0] in overview.notes
    assert "canary" not in incident.model.model.aliases and incident.heard == ["firing"]
    return told[0]


def follow(remedy):
    setting, program, *arguments = shlex.split(re.search("`(.+?)`", remedy)[1])
    subprocess.run(["env", setting, Path(sys.executable).with_name(program), *arguments], check=True)


@pytest.mark.parametrize("which", ["model", "records"])
def test_a_renamed_experiment_changes_nothing(incident, which):
    MlflowClient().rename_experiment(incident.experiment(which), f"Archive {incident.prefix}")
    carries_on(incident)


def test_a_renamed_model_keeps_its_history_and_a_new_one_of_its_old_name_has_none(incident):
    old = incident.model.name
    MlflowClient().rename_registered_model(old, f"{old}-renamed")
    with pytest.raises(mc.InputError, match=f"It was renamed to '{old}-renamed'"):
        incident.job()
    newcomer = lineage(name=old)
    assert newcomer.gate(1).promoted
    assert newcomer.monitor(on_alert=incident.notices.append).status == "ok"

    incident.model.name = f"{old}-renamed"
    carries_on(incident)
    assert list(mc.history(f"models:/{old}@champion").state) == ["ok", "ok"]


@pytest.mark.parametrize("which", ["run", "model", "records"])
def test_a_deleted_run_or_experiment_gives_one_answer_and_a_remedy_that_works(incident, which):
    if which == "run":
        mlflow.delete_run(incident.run_id)
    else:
        MlflowClient().delete_experiment(incident.experiment(which))
    follow(stops_everything(incident))
    carries_on(incident)


@pytest.mark.parametrize("which", ["run", "model"])
def test_after_a_purge_a_restatement_takes_over_the_incident(incident, shared_server_database, which):
    database, experiment = SqlAlchemyStore(shared_server_database, "unused"), incident.experiment("model")
    runs = [each.info.run_id for each in MlflowClient().search_runs([experiment])]
    for run_id in [incident.run_id] if which == "run" else runs:
        mlflow.delete_run(run_id)
        database._hard_delete_run(run_id)
    if which == "model":
        database.delete_experiment(experiment)
        database._hard_delete_experiment(experiment)
    assert "--restate" in stops_everything(incident)

    assert incident.job(restate=True).status == "alert"
    assert incident.gate().decision == "fail"
    mc.rollback(incident.model.name)
    incident.job(noise=0.95)
    assert (status().exit_code, incident.heard) == (0, ["firing", "resolved"])


@pytest.mark.parametrize("which", ["model", "version"])
def test_the_job_of_something_deleted_ends_its_incident_once_and_fails(incident, which):
    name = incident.model.name
    if which == "model":
        MlflowClient().delete_registered_model(name)
    else:
        MlflowClient().delete_model_version(name, "2")
    assert [each for each in status().monitors if each.name == name] == []
    for _ in range(2):
        with pytest.raises(mc.InputError, match="No model is registered"):
            incident.job()
    assert incident.heard == ["firing", "resolved"] and "was deleted" in incident.notices[1].alert.message


@pytest.mark.parametrize("which", ["model", "version"])
def test_the_job_of_a_successor_ends_the_incident_of_something_deleted(incident, which):
    name = incident.model.name
    if which == "model":
        MlflowClient().delete_registered_model(name)
        incident.model = lineage(name=name)
    else:
        MlflowClient().delete_model_version(name, "2")
    for _ in range(2):
        assert incident.job("/1", noise=0.95).status == "ok"
    assert (status(name).exit_code, incident.heard) == (0, ["firing", "resolved"])


def test_a_refusal_whose_run_was_deleted_gets_a_new_record(incident):
    first = incident.gate()
    mlflow.delete_run(first.run_id)
    second = incident.gate()
    assert second.decision == "fail" and second.run_id not in (first.run_id, None)
    assert incident.gate().run_id == second.run_id
    assert mlflow.get_run(second.run_id).info.lifecycle_stage == "active"


def test_a_copy_is_judged_on_its_own_and_keeps_only_peoples_words(incident):
    name = f"{incident.model.name}-copy"
    MlflowClient().copy_model_version(f"models:/{incident.model.name}/2", name)
    copy = Lineage(name)
    assert copy.version(1).tags["conformal.gate"] == "pass"
    assert [each for each in status().monitors if each.name == name] == []

    assert copy.gate(1, max_width=0.01).decision == "fail"
    version = copy.version(1)
    assert (version.tags["conformal.gate"], "conformal.status" in version.tags) == ("fail", False)
    assert WORDS in version.description and "Alert" not in version.description
    assert copy.monitor("/1", on_alert=incident.notices.append).run_id != incident.run_id
    carries_on(incident)
