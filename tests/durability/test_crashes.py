"""A job is killed with SIGKILL, and the rerun must leave the history of a job that never was."""

import random
import signal
from dataclasses import dataclass

import mlflow
import pytest

from mlflow_conformal import names
from mlflow_conformal.store.catalog import PREFIX_VARIABLE, records_experiment
from tests.support.crashing import Task, killed, undisturbed
from tests.support.histories import history, notices, watched

pytestmark = pytest.mark.slow

# Each is the days in a job's input, and its keywords. The first job raises an alert and the second ends it.
NEW, CONTINUED, RESTATED = (2, {}), (5, {}), (1, {"restate": True, "window": "12h"})


@dataclass
class Life:
    """What each of a series' jobs wrote, what it left, and what had been sent by then."""

    writes: list
    histories: list
    changes: list


@pytest.fixture
def live(worker, receiver, monkeypatch):
    """Run jobs on a new model. Each that has a kill is first started, and killed then."""

    def run(jobs, kills=()):
        model, life = watched(), Life([], [], [])
        # With its own prefix, the first job has to create both experiments.
        monkeypatch.setenv(PREFIX_VARIABLE, model.name)
        for number, (count, keywords) in enumerate(jobs):
            task = Task(model, count, {"webhook": receiver.url, **keywords})
            if kill := dict(enumerate(kills)).get(number):
                assert worker(killed, task, *kill) == -signal.SIGKILL
            life.writes.append(worker(undisturbed, task))
            life.histories.append(history(model))
            sent = notices(receiver, model)
            assert all(len(set(keys)) == 1 for keys in sent.values()), sent
            life.changes.append(list(sent))
        hidden = mlflow.MlflowClient().search_runs(
            [records_experiment(model.series.history_id)], f"tags.`{names.TAG_ROLE}` = 'history'"
        )
        assert [run.info.status for run in hidden] == ["FINISHED"] * (model.series.generation + 1)
        return life

    return run


def assert_same(life, expected, moment):
    for got, wanted in zip(life.histories, expected.histories, strict=False):
        for part in wanted:
            assert got[part] == wanted[part], f"{part}, after kills at {moment}"
    assert life.changes == expected.changes[: len(life.changes)], moment


@pytest.mark.sample
def test_a_kill_before_each_write_is_repaired_by_the_rerun(any_store, live):
    expected = live([NEW, CONTINUED])
    first, second = expected.writes
    assert {"create_experiment", "create_run", "log_param", "update_model_version", "send"} <= set(first)
    assert {"log_param", "log_batch", "delete_model_version_tag", "send"} <= set(second)
    assert [change[:2] for change in expected.changes[1]] == [
        ("coverage_under", "firing"),
        ("coverage_under", "resolved"),
    ]
    assert [run["status"] for run in expected.histories[1]["runs"]] == ["FINISHED"]
    assert [step for step, _, _ in expected.histories[1]["points"][names.COVERAGE]] == [0, 1, 2, 3, 4]

    # The order of the writes is the same on every store, so a sample of them spares CI a minute.
    for write in range(0, len(first), 5 if any_store.startswith("mysql") else 1):
        jobs = [NEW, CONTINUED] if write < len(second) else [NEW]
        assert_same(live(jobs, [(write,), (write,)]), expected, f"write {write} of {expected.writes}")


def test_kills_at_twenty_random_moments_are_repaired_by_the_rerun(any_store, live):
    expected, chance = live([NEW, CONTINUED]), random.Random(3)
    for _ in range(10):
        kills = [(chance.randrange(len(writes)), chance.uniform(0, 0.02)) for writes in expected.writes]
        assert_same(live([NEW, CONTINUED], kills), expected, kills)


def test_a_killed_restatement_is_finished_by_its_rerun(sqlite, live):
    expected = live([NEW, RESTATED])
    old, new = expected.histories[1]["runs"]
    assert (old["tags"][names.TAG_STATUS], old["tags"][names.TAG_SUPERSEDED_BY]) == ("superseded", "RUN1")
    assert new["tags"][names.TAG_STATUS] == "ok"
    assert [change[1] for change in expected.changes[1]] == ["firing", "resolved"]

    # Around the election, the marking of the old run and the first commit, it differs from other jobs.
    writes = expected.writes[1]
    election, commit, *_ = (number for number, name in enumerate(writes) if name == "log_param")
    for write in (*range(election, commit + 2), writes.index("send")):
        assert_same(live([NEW, RESTATED], [None, (write,)]), expected, f"write {write} of {writes}")


def test_a_corrected_threshold_is_published_once_through_a_kill_at_each_late_write(sqlite, live):
    jobs = [(3, {"adapt": True}), (5, {"adapt": True})]
    expected = live(jobs)
    first, second = (each["version"]["tags"][names.TAGS_THRESHOLD[0]] for each in expected.histories)
    assert first and second and first != second
    assert len({value for *_, value in expected.histories[1]["points"][names.ADAPT_THRESHOLD]}) > 2
    writes = expected.writes[1]
    tags = [number for number, name in enumerate(writes) if name == "set_model_version_tag"]
    for write in (writes.index("log_param"), writes.index("log_param") + 1, *tags[-2:]):
        assert_same(live(jobs, [None, (write,)]), expected, f"write {write} of {writes}")
