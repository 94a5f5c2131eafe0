"""A stored history that is long, damaged or deleted."""

import json
from collections import Counter
from pathlib import Path
from unittest import mock

import mlflow
import pytest
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.file_utils import local_file_uri_to_path

from mlflow_conformal import names
from mlflow_conformal.errors import JobError
from mlflow_conformal.pages import showing
from mlflow_conformal.store import commit_log, snapshot
from mlflow_conformal.store import commit_log as commit_logs
from mlflow_conformal.store.catalog import PREFIX_VARIABLE, find_catalog, records_experiment
from tests.support.histories import days, history, notices, watched
from tests.support.monitored import points


def steps(model):
    return [step for step, _, _ in points(model.series.run_id)[names.COVERAGE]]


def test_the_chain_of_commits_moves_on_to_new_runs_whatever_its_hint_says(sqlite, receiver, monkeypatch):
    plain, rolled, client, hints = watched(), watched(), mlflow.MlflowClient(), []
    for count in (2, 5):
        plain.monitor(days(count), webhook=receiver.url)
    monkeypatch.setattr(commit_logs, "COMMITS_PER_RUN", 2)
    for count in (2, 5):
        rolled.monitor(days(count), webhook=receiver.url)
        home, head = client.get_run(rolled.series.history_id), rolled.commits.head
        hints.append(home.data.tags[names.TAG_HEAD])
        client.set_tag(home.info.run_id, names.TAG_HEAD, home.info.run_id)
        assert rolled.commits.head == head

    assert len(home.data.params) == 2 and len({home.info.run_id, *hints}) == 3
    assert rolled.commits.head.number == plain.commits.head.number == 6
    assert history(rolled) == history(plain)
    assert [len(keys) for keys in notices(receiver, rolled).values()] == [1, 1]


def test_a_job_that_is_several_runs_behind_cannot_commit(sqlite, monkeypatch):
    monkeypatch.setattr(commit_logs, "COMMITS_PER_RUN", 2)
    model = watched()
    model.monitor(days(1))
    behind, ahead = model.commits, model.commits
    assert all(ahead.commit_outbox(ahead.outbox) for _ in range(5))

    assert not behind.commit_outbox(behind.outbox)
    assert behind.head == ahead.head and behind.head.number == 6


def stored_file(model, part):
    commits, home = model.commits, mlflow.get_run(model.series.history_id)
    folder = Path(local_file_uri_to_path(home.info.artifact_uri), "history")
    # The copies would stand in for it.
    (folder / "recent.jsonl").unlink()
    if part == "commit":
        return folder / f"{home.data.params[max(home.data.params)]}.json"
    page = folder / f"{commits.head.contents.pages[0].file}.json"
    return page if part == "page" else folder / f"{json.loads(page.read_text())['batches']['1']}.json"


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("part", "damage", "complaint"),
    [
        ("commit", lambda path: path.write_bytes(path.read_bytes()[:50]), "not valid JSON"),
        ("commit", replacing('"format_version":3', '"format_version":99'), "Upgrade mlflow-conformal"),
        ("page", replacing('"rows":1500', '"rows":1501'), "does not match its name"),
        ("batch", Path.unlink, "is missing"),
    ],
)
def test_a_damaged_file_is_named_and_restating_recovers(sqlite, monkeypatch, part, damage, complaint):
    model = watched()
    # As in a backfill, whose documents are files of their own.
    monkeypatch.setattr(commit_logs, "_ENCLOSED_WINDOWS", 0)
    # So that the restatement below is one that was made before, on the same rows.
    model.monitor(days(3), restate=True)
    path = stored_file(model, part)
    damage(path)

    with pytest.raises(JobError, match=f"{path.name}.*{complaint}.*--restate"):
        model.monitor(days(4))
    model.monitor(days(3), restate=True)
    assert model.monitor(days(4)).new_windows == 1
    assert (model.series.generation, steps(model)) == (1, [0, 1, 2, 3])


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:900]), replacing(":1500", ":1501")],
)
def test_the_copies_of_recent_documents_can_be_done_without(sqlite, damage):
    whole, damaged = watched(), watched()
    for count in (1, 2, 3):
        whole.monitor(days(count, bad=()))
        damaged.monitor(days(count, bad=()))
        home = mlflow.get_run(damaged.series.history_id)
        damage(Path(local_file_uri_to_path(home.info.artifact_uri), "history", "recent.jsonl"))
    assert history(damaged) == history(whole)


def test_a_passing_fault_does_not_make_a_restatement_forget_who_was_told(sqlite, receiver):
    model, download = watched(), commit_log.download
    model.monitor(days(2), webhook=receiver.url)
    old = model.series.history_id

    def flaky(run_id, path):
        if run_id == old:
            raise OSError("Stale file handle")
        return download(run_id, path)

    with (
        mock.patch.object(commit_log, "download", flaky),
        pytest.raises(JobError, match=r"Stale file handle\. It is safe to run the job again"),
    ):
        model.monitor(days(1), restate=True, webhook=receiver.url)
    model.monitor(days(1), restate=True, webhook=receiver.url)

    assert [change[1] for change in notices(receiver, model)] == ["firing", "resolved"]


def test_damage_to_a_former_champions_history_does_not_stop_its_successor(sqlite):
    model, client = watched(), mlflow.MlflowClient()
    model.add_version()
    client.set_registered_model_alias(model.name, "champion", "1")
    model.monitor(days(2), f"models:/{model.name}@champion")
    stored_file(model, "commit").unlink()
    client.set_registered_model_alias(model.name, "champion", "2")

    assert model.monitor(days(1), f"models:/{model.name}@champion").status == "ok"


@pytest.mark.parametrize("which", ["run_id", "history_id"])
@pytest.mark.parametrize("purged", [False, True])
def test_a_deleted_run_is_named_and_restating_recovers(sqlite, tmp_path, which, purged):
    model = watched()
    model.monitor(days(1))
    run_id = getattr(model.series, which)
    mlflow.delete_run(run_id)
    if purged:
        SqlAlchemyStore(sqlite, str(tmp_path))._hard_delete_run(run_id)

    remedy = " for good" if purged else f".*mlflow runs restore --run-id {run_id}"
    with pytest.raises(JobError, match=f"was deleted{remedy}.*--restate"):
        model.monitor(days(2))
    model.monitor(days(2), restate=True)
    assert (model.series.generation, steps(model)) == (1, [0, 1])


@pytest.mark.parametrize("which", ["model", "records"])
def test_a_deleted_experiment_is_named_and_restoring_it_recovers(sqlite, monkeypatch, which):
    model, client = watched(), mlflow.MlflowClient()
    monkeypatch.setenv(PREFIX_VARIABLE, model.name)
    model.monitor(days(1))
    experiment = (
        find_catalog(model.name).experiment_id
        if which == "model"
        else records_experiment(model.series.history_id)
    )
    client.delete_experiment(experiment)

    with pytest.raises(JobError, match=f"was deleted.*mlflow experiments restore -x {experiment}"):
        model.monitor(days(2))
    client.restore_experiment(experiment)
    model.monitor(days(2))
    assert steps(model) == [0, 1]


def cost_of_next_window(model, rows):
    """Count a job's calls to the store, and the bytes of history that it reads."""
    cost = Counter()

    def counted(name, method):
        def call(*arguments, **keywords):
            answer = method(*arguments, **keywords)
            cost[name] += 1
            if name == "download":
                cost["bytes"] += len(answer)
            return answer

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name, method in vars(mlflow.MlflowClient).items():
            if callable(method) and not name.startswith("_"):
                patch.setattr(mlflow.MlflowClient, name, counted(name, method))
        patch.setattr(commit_log, "download", counted("download", commit_log.download))
        assert model.monitor(rows).new_windows == 1
    return cost


def test_one_new_window_costs_no_more_after_a_longer_history(sqlite, monkeypatch):
    # The report shows a fixed number of the latest windows, here fewer, to keep the histories short.
    monkeypatch.setattr(showing, "_WINDOWS_SHOWN", 64)
    monkeypatch.setattr(snapshot, "_WINDOWS_READ", 64)
    monkeypatch.setattr(commit_logs, "_COPIED_WINDOWS", 64)
    model, rows, costs = watched(), days(321, bad=(), rows=25), []
    for count in (96, 320):
        model.monitor(rows[: 25 * count])
        costs.append(cost_of_next_window(model, rows[25 * count : 25 * (count + 1)]))
    short, long = costs

    assert 0 < long.pop("bytes") < 1.05 * short.pop("bytes")
    assert long == short
