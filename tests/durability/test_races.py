"""Jobs that run at once on one series."""

import os
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import mlflow
import pytest

from mlflow_conformal import names
from mlflow_conformal.errors import JobError
from mlflow_conformal.flavor.fetching import fetch_model
from mlflow_conformal.monitoring import delivery
from mlflow_conformal.series.controls import Lease
from mlflow_conformal.store.catalog import PREFIX_VARIABLE, open_catalog
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import published_thresholds
from tests.support.crashing import Task, before_each_write, together, undisturbed
from tests.support.histories import days, history, notices, watched
from tests.support.monitored import points


@pytest.mark.slow
def test_four_jobs_started_together_leave_what_one_does(any_store, worker, receiver, monkeypatch):
    alone, raced = watched(), watched()
    monkeypatch.setenv(PREFIX_VARIABLE, raced.name)
    for count, keywords, changes in ((2, {}, 1), (5, {}, 2), (5, {"restate": True}, 2)):
        keywords = {"webhook": receiver.url, **keywords}
        with monkeypatch.context() as patch:
            patch.setenv(PREFIX_VARIABLE, alone.name)
            worker(undisturbed, Task(alone, count, keywords))
            expected = history(alone)

        assert worker(together, [Task(raced, count, keywords)] * 4) == [0] * 4

        assert history(raced) == expected
        assert [step for step, _, _ in points(raced.series.run_id)[names.COVERAGE]] == list(range(count))
        assert [len(keys) for keys in notices(receiver, raced).values()] == [1] * changes
        sent = [notice for notice in receiver.documents if notice["model"] == raced.uri]
        assert len({notice["alert"]["id"] for notice in sent}) == 1


@pytest.mark.slow
def test_racing_jobs_publish_the_thresholds_of_one(sqlite, worker):
    alone, raced = watched(), watched()
    for count in (3, 5):
        worker(undisturbed, Task(alone, count, {"adapt": True}))
        # One of them is a day behind, as a retry of yesterday's job would be.
        tasks = [Task(raced, each, {"adapt": True}) for each in (count, count - 1, count, count)]
        assert worker(together, tasks) == [0] * 4
        [published] = published_thresholds(resolve(alone.uri))
        assert published_thresholds(resolve(raced.uri)) == (published,)
        assert points(raced.series.run_id) == points(alone.series.run_id)


@pytest.mark.slow
def test_a_job_overtaken_by_one_with_newer_rows_adds_nothing(sqlite, receiver):
    alone, writes = watched(), []
    # So that its writes do not include the making of the records' experiment.
    open_catalog(watched().name)
    with before_each_write(writes.append):
        alone.monitor(days(2), webhook=receiver.url)
    alone.monitor(days(3, bad=(1, 2)), webhook=receiver.url)
    expected = history(alone)
    # Before a candidate run is finished, before each write-once param up to the claim, and before pages.
    params = [number for number, name in enumerate(writes) if name == "log_param"]
    pages = writes.index("set_model_version_tag")
    for write in (params[0] - 3, *params[:3], pages - 2, pages):
        model = watched()
        with before_each_write(overtaking(model, write, receiver.url)):
            model.monitor(days(2), webhook=receiver.url)

        got = history(model)
        for part in ("points", "told", "lease"):
            assert got[part] == expected[part], (part, write)
        assert got["version"]["tags"] == expected["version"]["tags"], write
        assert got["files"][names.COVERAGE_PICTURE] == expected["files"][names.COVERAGE_PICTURE], write
        assert [run["status"] for run in got["runs"]] == ["FINISHED"]
        assert [len(keys) for keys in notices(receiver, model).values()] == [1]


def overtaking(model, write, url):
    seen = []

    def hook(name):
        seen.append(name)
        if len(seen) == write + 1:
            model.monitor(days(3, bad=(1, 2)), webhook=url)

    return hook


def test_loading_a_model_again_leaves_the_copy_that_another_job_is_reading(sqlite):
    uri = watched().uri
    folder = fetch_model(uri)
    with (folder / "MLmodel").open() as reading:
        assert fetch_model(uri) == folder
        assert os.fstat(reading.fileno()).st_nlink == 1


def test_a_dead_lease_from_a_machine_whose_clock_is_ahead_is_waited_out(sqlite, receiver, monkeypatch):
    model = watched()
    model.monitor(days(2))
    commits, until = model.commits, datetime.now(UTC) + timedelta(days=1)
    assert commits.commit_outbox(replace(commits.outbox, lease=Lease("elsewhere", 1, until)))
    monkeypatch.setattr(delivery, "LEASE", timedelta(seconds=0.3))

    assert len(model.monitor(days(2), webhook=receiver.url).sent) == len(receiver.requests) == 1
    assert model.commits.outbox.lease is None


def test_sends_that_outlast_a_lease_go_on_under_another(sqlite, receiver, monkeypatch):
    model, leases = watched(), []
    monkeypatch.setattr(delivery, "LEASE", timedelta(seconds=1))
    with before_each_write(lambda name: name == "send" and leases.append(model.commits.outbox.lease)):
        model.monitor(days(2), webhook=[f"{receiver.url}/{path}" for path in "abc"])

    assert [request.path for request in receiver.requests] == ["/a", "/b", "/c"]
    assert len(set(leases)) == 3 and None not in leases


def test_an_alert_sent_by_a_job_that_then_failed_is_ended_when_its_alias_moves(sqlite, receiver):
    model, client = watched(), mlflow.MlflowClient()
    model.add_version()
    champion = f"models:/{model.name}@champion"

    def fail_once_sent(name):
        if receiver.requests:
            raise JobError("The store went away.")

    client.set_registered_model_alias(model.name, "champion", "1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delivery, "LEASE", timedelta())
        with before_each_write(fail_once_sent), pytest.raises(JobError, match="went away"):
            model.monitor(days(2), champion, webhook=receiver.url)
    client.set_registered_model_alias(model.name, "champion", "2")
    model.monitor(days(1), champion, webhook=receiver.url)

    assert [change[1] for change in notices(receiver, model)] == ["firing", "resolved"]
