"""MLflow's Databricks and Unity Catalog clients, against a stand-in that enforces the documented rules."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import mlflow
import numpy as np
import pytest
import requests
from mlflow import MlflowClient
from mlflow.entities import Param
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.exceptions import MlflowException

import mlflow_conformal as mc
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.monitoring.status import status
from mlflow_conformal.store import schema
from mlflow_conformal.store.aliases import read_alias
from mlflow_conformal.store.catalog import PREFIX_VARIABLE, add_once, open_catalog, read_params
from mlflow_conformal.store.hosting import UNITY_ADAPTED_GROUPS
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import publish_thresholds, published_thresholds
from tests.support.crashing import without_pictures
from tests.support.lifecycle import holder, live_through
from tests.support.monitored import command, conformal, rows
from tests.support.paging import Paged
from tests.support.unity_catalog import QUOTAS, running_workspace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address(empty_database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    with running_workspace(shutil.copy(empty_database, folder), folder) as url, without_pictures():
        yield url


@pytest.fixture(autouse=True)
def _in_a_workspace(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def register(name, model=None):
    with mlflow.start_run(experiment_id=open_catalog(name).experiment_id):
        info = mc.log_model(model or conformal(), registered_model_name=name, pip_requirements=[])
    return f"models:/{name}/{info.registered_model_version}"


def fill(run_id, params):
    MlflowClient().log_batch(run_id, params=[Param(*each) for each in params.items()])


def test_the_stand_in_refuses_what_databricks_does():
    client = MlflowClient()
    register("main.ml.rules")
    for refused, why in (
        (lambda: client.create_experiment("conformal/churn"), "absolute path"),
        (lambda: client.create_experiment("/Shared/conformal/churn"), "Parent directory"),
        (lambda: client.create_registered_model("churn"), "three levels"),
        (lambda: client.set_model_version_tag("main.ml.rules", "1", "conformal.status", "ok"), "not valid"),
        (lambda: client.set_model_version_tag("main.ml.rules", "1", "long", "x" * 1_001), "too long"),
        (lambda: client.search_model_versions("tags.a = 'b'"), "by name"),
    ):
        with pytest.raises(MlflowException, match=why):
            refused()
    assert client.get_registered_model("main.ml.rules").latest_versions is None
    (listed,) = client.search_model_versions("name = 'main.ml.rules'")
    assert isinstance(listed, ModelVersionSearch) and callable(listed.tags)


def test_a_model_lives_its_whole_life_in_unity_catalog(address, capsys):
    mended = live_through("main.ml.churn", capsys)

    experiment = mlflow.get_experiment_by_name("/Shared/conformal.main.ml.churn").experiment_id
    run, version = f"/ml/experiments/{experiment}/runs/{mended.run_id}", "main/ml/churn/version/1"
    first, second = (MlflowClient().get_model_version("main.ml.churn", number) for number in "12")
    assert (first.tags["conformal_status"], first.tags["conformal_run_id"]) == ("ok", mended.run_id)
    assert "conformal_alerts" not in first.tags and "conformal_gate" in first.tags
    assert second.tags["conformal_source"] == "models:/main.ml.churn/1"
    assert mended.url == f"{address}{run}/artifacts/report.html"
    assert f"]({run}/model-metrics)" in first.description and "![" not in first.description
    note = mlflow.get_run(mended.run_id).data.tags["mlflow.note.content"]
    assert f"](/explore/data/models/{version})" in note
    assert "models:/main.ml.churn/1" in [each.model for each in status().monitors]
    assert [move.version for move in read_alias("Main.ML.Churn", "champion").moves] == ["1", "2", "1"]
    with pytest.raises(mc.InputError, match="newest version is 2, and its aliases are: champion"):
        resolve("models:/main.ml.churn/9")


def test_promotions_go_on_past_the_params_that_one_run_holds():
    name, holdout = "main.ml.busy", rows(20, seed=7)
    first, second, third = (register(name) for _ in range(3))
    run_id = open_catalog(name).run_id

    def repeat_until(count):
        """Record the last promotion again and again, as a year of real ones would take an hour."""
        state = read_alias(name, "champion")
        places = [f"{state.key}.{number}" for number in range(len(state.moves), count)]
        fill(run_id, dict.fromkeys(places, schema.MOVE.write(state.last)))
        fill(run_id, {f"{place}.done": "true" for place in places})

    assert mc.gate(first, holdout).promoted
    repeat_until(500)
    assert mc.gate(second, holdout, compare=False).promoted
    repeat_until(799)
    # This move takes the run's last param, and the mark that it is done goes to the next run.
    assert mc.gate(f"models:/{name}/latest", holdout, compare=False).model == third
    assert len(mlflow.get_run(run_id).data.params) == 1_600 and holder(name) == 3

    assert (mc.rollback(name).model, holder(name)) == (second, 2)
    assert mc.gate(register(name), holdout, compare=False).promoted and holder(name) == 4
    moves = read_alias(name, "champion").moves
    assert [move.version for move in moves[798:]] == ["2", "3", "2", "4"] and all(move.done for move in moves)
    assert [mc.monitor(first, rows(2), time="ts").new_windows for _ in range(2)] == [2, 0]


def test_jobs_that_race_for_a_runs_last_params_agree_on_every_key():
    run_id = open_catalog("main.ml.raced").run_id
    fill(run_id, {f"p{number}": "" for number in range(1_594)})
    keys = [f"key{number}" for number in range(8)]

    def claim(job):
        return {key: add_once(run_id, key, str(job)) for key in keys[job:] + keys[:job]}

    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(claim, range(3)))
    standing = read_params(run_id)
    assert outcomes == [{key: standing[key] for key in keys}] * 3
    assert len(mlflow.get_run(standing["successor"]).data.params) == 3
    with pytest.raises(MlflowException, match="Too many params"):
        MlflowClient().log_param(run_id, "another", "")


def test_a_run_that_is_full_of_metrics_still_alerts(address):
    uri, notices = register("main.ml.full"), []
    mc.monitor(uri, rows(2), time="ts", stream="EU-west")
    requests.post(f"{address}/quotas", json={"metrics": 10}, timeout=60)
    try:
        broken = rows(2, first=2, each=1000, noise=3)
        result = mc.monitor(uri, broken, time="ts", stream="EU-west", on_alert=notices.append)
    finally:
        requests.post(f"{address}/quotas", json=QUOTAS, timeout=60)
    assert "coverage_under" in [each.alert.kind for each in notices]
    assert sum("as many metric points" in note for note in result.notes) == 1
    assert MlflowClient().get_model_version("main.ml.full", "1").tags["conformal_status_EU__west"] == "alert"


def test_corrected_thresholds_fit_the_tags_and_reach_a_served_model(monkeypatch):
    ref, now = resolve(register("main.ml.adapting")), datetime.now(UTC)
    schedule = tuple(Threshold(now + timedelta(days=number - 0.5), (7.0 + number,)) for number in range(40))
    publish_thresholds(ref, schedule, 1)
    assert "conformal_threshold_2" in MlflowClient().get_model_version(ref.name, "1").tags
    assert published_thresholds(ref) == schedule

    served = mc.load_model(ref.uri, adapt=True).predict(rows(1))
    assert (served["upper"] - served["lower"]).to_numpy() == pytest.approx(14.0)


def test_adapt_works_up_to_its_limit_of_groups_and_is_refused_beyond():
    def grouped(name, groups):
        held = rows(1, each=25 * groups).assign(z=lambda frame: frame.index % groups)
        model = mc.calibrate(conformal().base, held[["x", "z"]], held["y"], method="mondrian", by="z")
        return register(name, model), held

    uri, held = grouped("main.ml.shops", 700)
    with pytest.raises(mc.InputError, match="300 groups under adapt in Unity Catalog"):
        mc.monitor(uri, held, time="ts", adapt=True)
    assert status("main.ml.shops").monitors == ()

    uri, held = grouped("main.ml.fewer", UNITY_ADAPTED_GROUPS)
    mc.monitor(uri, held, time="ts", adapt=True)
    values, now = np.random.default_rng(0).random((2, UNITY_ADAPTED_GROUPS + 1)) / 1e5, datetime.now(UTC)
    longest = tuple(
        Threshold(now + timedelta(days=day - 0.5), tuple(each)) for day, each in enumerate(values)
    )
    publish_thresholds(resolve(uri), longest, 10**15)
    assert published_thresholds(resolve(uri)) == longest
    assert len(MlflowClient().get_model_version("main.ml.fewer", "1").tags) <= 40


def test_status_works_beside_a_model_that_was_only_trained(capsys):
    register("main.ml.older")
    MlflowClient().create_registered_model("main.ml.strangers")
    MlflowClient().create_model_version("main.ml.strangers", "models:/main.ml.older/1")
    rows(2).to_csv("rows.csv", index=False)
    assert command(capsys, "train", "rows.csv", "--target", "y", "--name", "main.ml.fresh")[0] == 0
    mc.monitor("models:/main.ml.older/1", rows(2), time="ts")
    _, out, errors = command(capsys, "status")
    assert ("models:/main.ml.older/1" in out, errors) == (True, "")


def test_an_open_alert_on_a_version_without_an_alias_stops_no_other_job():
    first, second = register("main.ml.unaliased"), register("main.ml.unaliased")
    notices = []
    assert mc.monitor(first, rows(2, noise=3), time="ts", on_alert=notices.append).status == "alert"
    assert mc.monitor(second, rows(2), time="ts", on_alert=notices.append).status == "ok"
    assert {each.alert.state for each in notices} == {"firing"}
    MlflowClient().delete_model_version("main.ml.unaliased", "1")
    mc.monitor(second, rows(3), time="ts", on_alert=notices.append)
    assert notices[-1].alert.state == "resolved"


def test_the_prefix_names_a_folder_of_the_workspace(monkeypatch):
    monkeypatch.setenv(PREFIX_VARIABLE, "/Workspace/Users/ada/watch")
    catalog = open_catalog("main.ml.placed")
    assert mlflow.get_experiment(catalog.experiment_id).name == "/Users/ada/watch.main.ml.placed"
    uri = register("main.ml.placed")
    monkeypatch.setenv(PREFIX_VARIABLE, "/Users/nobody/watch")
    with pytest.raises(mc.JobError, match=f"Create the folder that {PREFIX_VARIABLE} names"):
        mc.monitor(uri, rows(2), time="ts")


def test_a_short_name_is_refused_before_any_training(capsys):
    rows(2).to_csv("rows.csv", index=False)
    code, _, errors = command(capsys, "train", "rows.csv", "--target", "y", "--name", "churn")
    assert code == 2 and "CATALOG.SCHEMA.NAME" in errors


def test_the_controls_work_in_unity_catalog():
    model = Paged(register("main.ml.controls"))
    mc.silence("main.ml.controls", until="1h", reason="Deploy")
    assert (model.job(noise=3).status, model.heard) == ("alert", [])
    assert mc.silence("Main.ML.Controls", end=True).notes == ()
    model.job()
    assert list(mc.history(model.uri)["state"]) == ["under", "under"]
    assert mc.retire("main.ml.controls", on_alert=model.notices.append).notes == ()
    assert [state for _, state in model.heard] == ["firing", "resolved"]
    assert status("main.ml.controls").monitors == ()
