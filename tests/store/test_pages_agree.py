"""After any command, the pages are those that would be drawn afresh, and they agree with ``status``."""

import contextlib
import random
import re
from datetime import UTC, datetime

import mlflow
import pytest
from mlflow import MlflowClient

import mlflow_conformal as mc
from mlflow_conformal.monitoring.status import read_status
from mlflow_conformal.store.description import GATE, composed, parted
from tests.support.crashing import lightened
from tests.support.descriptions import without_blocks
from tests.support.fleet import HOLDOUT, lineage
from tests.support.markup import Parsed

VERSIONS = (1, 2, 3)
NOTE = "mlflow.note.content"


@pytest.fixture(autouse=True)
def quick_jobs(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "ada")
    with lightened():
        yield


def series_runs(model):
    experiments = [each.experiment_id for each in MlflowClient().search_experiments()]
    runs = MlflowClient().search_runs(experiments, "tags.`conformal.status` != ''")
    return sorted((each for each in runs if model.name in each.info.run_name), key=lambda x: x.info.run_id)


def report_of(run_id):
    return mlflow.artifacts.load_text(f"runs:/{run_id}/report.html")


def pages(model):
    return {
        "model": (model.model.description, model.model.tags),
        **{each: (model.version(each).description, model.version(each).tags) for each in VERSIONS},
        **{each.info.run_id: (each.data.tags, report_of(each.info.run_id)) for each in series_runs(model)},
    }


def wipe(model):
    client = MlflowClient()
    client.update_registered_model(model.name, "")
    for key in model.model.tags.keys() & {"conformal", "conformal.status"}:
        client.delete_registered_model_tag(model.name, key)
    for number in VERSIONS:
        version = model.version(number)
        decisions = {GATE: parted(version.description)[1].get(GATE, "")}
        client.update_model_version(model.name, str(number), composed("", decisions, "", leads=True)[0])
        for key in [
            each for each in version.tags if each.startswith(("conformal.status", "conformal.alerts"))
        ]:
            client.delete_model_version_tag(model.name, str(number), key)
    for run in series_runs(model):
        for key in (NOTE, "conformal.status", "conformal.alerts"):
            client.set_tag(run.info.run_id, key, "wiped" if key != NOTE else "")
        client.log_text(run.info.run_id, "wiped", "report.html")


def fail(model, choose):
    uri = f"models:/{model.name}@champion"
    with pytest.raises(mc.InputError):
        choose([mc.monitor, mc.gate])(uri, HOLDOUT, target="no such column")


def steps(model, choose):
    def by_hand():
        model.move_by_hand(choose(VERSIONS))
        # MLflow has no hook, so the pages learn of it from the next command.
        fail(model, choose)

    def remove_alias():
        MlflowClient().delete_registered_model_alias(model.name, "champion")
        fail(model, choose)

    return [
        *[lambda: model.monitor(noise=choose([0.95, 3]), days=1)] * 3,
        lambda: model.monitor(noise=choose([0.95, 3]), days=1, stream="shadow"),
        lambda: model.monitor(f"/{choose(VERSIONS)}", days=1),
        *[lambda: model.gate(choose(VERSIONS))] * 2,
        lambda: mc.rollback(model.name),
        by_hand,
        remove_alias,
        lambda: mc.silence(model.name, until="1h", reason="Sale"),
        lambda: mc.silence(model.name, end=True),
        lambda: mc.retire(model.name, stream=choose([None, "shadow"])),
        lambda: mc.retire(model.name, undo=True),
    ]


@pytest.mark.parametrize("seed", [1, *(pytest.param(each, marks=pytest.mark.slow) for each in (2, 3, 4))])
def test_after_each_of_random_commands_the_pages_equal_fresh_ones_and_agree_with_status(seed):
    model, choose = lineage(len(VERSIONS)), random.Random(seed).choice
    model.gate(1)
    model.monitor(days=1)
    for _ in range(14):
        # Such as a rollback with nothing to go back to.
        with contextlib.suppress(mc.InputError):
            choose(steps(model, choose))()
        shown = pages(model)
        for line in mc.status(model.name).monitors:
            tag = "conformal.status" + ("" if line.stream == "default" else f".{line.stream}")
            tags, report = shown[line.run_id]
            assert line.status == tags["conformal.status"] == shown[int(line.version)][1][tag]
            assert all(
                line.verdict.word in each for each in (tags[NOTE], report, shown[int(line.version)][0])
            )
        wipe(model)
        read_status(model.name, datetime.now(UTC), update_tags=True)
        assert pages(model) == shown


def test_a_replaced_versions_report_and_run_say_when_and_by_what_and_show_no_live_alert():
    model = lineage(2)
    model.gate(1)
    run_id = model.monitor(noise=3).run_id
    model.gate(2)
    for page in (Parsed(report_of(run_id)).text, mlflow.get_run(run_id).data.tags[NOTE]):
        assert (
            re.search(r"replaced by v2 as champion, \d+ \w+ \d{4}", page) and "Alert (critical)" not in page
        )
    assert mlflow.get_run(run_id).data.tags["conformal.alerts"] == "none"


def test_a_silence_is_on_every_page_with_its_end_until_it_has_ended():
    model = lineage()
    model.gate(1)
    run_id = model.monitor(noise=3).run_id

    def mentions():
        texts = (model.model.description, model.version(1).description, report_of(run_id))
        return ["2099" in each and "Sale" in each for each in texts]

    mc.silence(model.name, until="2099-01-01", reason="Sale")
    assert mentions() == [True] * 3
    mc.silence(model.name, end=True)
    assert mentions() == [False] * 3


def test_an_unmonitored_challenger_is_named_beside_the_champions_health():
    model = lineage(2)
    model.gate(1)
    model.monitor()
    model.gate(2, alias="challenger")
    assert model.shown == ("ok", "Healthy") and "v2 (challenger): Not monitored" in model.model.description


def test_a_retired_shadow_leaves_the_champion_alone():
    model = lineage()
    model.gate(1)
    model.monitor()
    model.monitor(stream="shadow")
    mc.retire(model.name, stream="shadow")
    assert model.shown == ("ok", "Healthy") and model.version(1).description.startswith("Healthy")


def test_an_override_whose_record_is_deleted_is_not_called_a_pass():
    model = lineage()
    MlflowClient().delete_run(model.gate(1, max_width=0.01, override="Agreed").run_id)
    model.monitor()
    assert "The record of why has been deleted" in model.model.description
    assert "Passed the gate" not in model.model.description


def test_a_note_typed_inside_our_block_outlasts_the_next_job():
    model = lineage()
    model.monitor("/1")
    typed = model.version(1).description.replace("[Open the report]", "Ask Ada.\n\n[Open the report]")
    MlflowClient().update_model_version(model.name, "1", typed)
    model.monitor("/1", noise=3)
    assert without_blocks(model.version(1).description) == "Ask Ada."
