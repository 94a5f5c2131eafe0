"""Three months of daily exports, each given once, through late labels, promotions, kills and races."""

import random
import signal
from dataclasses import dataclass

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.series_runs import generations
from tests.support.crashing import killed, lightened, together, undisturbed
from tests.support.histories import START, days, watched
from tests.support.monitored import points

pytestmark = pytest.mark.slow
ROWS = 60


@dataclass(frozen=True)
class Daily:
    """The job on the morning after ``day``."""

    uri: str
    ledger: str
    day: int
    rows: pd.DataFrame | None
    labels: pd.DataFrame

    def run(self):
        as_of = START + pd.Timedelta(days=self.day + 1, hours=1)
        kept = {"ledger": self.ledger, "id": "id", "target": "y", "label_delay": "31d"}
        return mc.monitor(self.uri, self.rows, labels=self.labels, time="at", as_of=as_of, **kept)


def stream(count, trickling=1):
    """Return the finished table, and its labels by the day on which they come. One in ten is first wrong.

    Every ``trickling`` days has labels that take 1 to 30 days. Those of the others all take 28.
    """
    table = days(count, bad=range(40, 46), rows=ROWS).rename_axis("id").reset_index()
    table["day"] = table["id"] // ROWS
    delay = np.random.default_rng(0).choice(range(1, 31), len(table))
    delay[table["day"] % trickling > 0] = 28
    right = table[["id", "y"]].assign(comes=table["day"] + delay)
    return table, pd.concat([right, right.assign(y=99.0, comes=table["day"] + delay // 2)[::10]])


def figures(uri):
    return points(generations(resolve(uri), names.DEFAULT_STREAM)[-1].run_id)


def assert_as_one_job(uri, table, but=frozenset()):
    whole = mc.monitor(uri, table, target="y", time="at", stream="whole")
    ours, theirs = figures(uri), points(whole.run_id)
    assert len(ours[names.COVERAGE]) == table["day"].nunique()
    assert ours.keys() - but == theirs.keys() - but
    for name in theirs.keys() - but:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-12, atol=1e-9, err_msg=name)


@pytest.fixture(autouse=True)
def without_loading_or_drawing():
    with lightened():
        yield


@pytest.fixture(params=["folder", "s3"])
def ledger(request):
    if request.param == "folder":
        return "kept"
    client = request.getfixturevalue("s3")
    client.create_bucket(Bucket="ledger")
    return f"s3://dummy:dummy@ledger/kept?region=us-east-1&endpoint_override={client.meta.endpoint_url}"


def test_each_version_ends_with_the_metrics_of_one_job_over_the_finished_table(sqlite, worker, ledger):
    # Each delay is a write to each day, and the S3 server is slow to answer.
    table, labels = stream(90, trickling=1 if ledger == "kept" else 10)
    model, chance = watched(), random.Random(0)
    model.add_version(), model.add_version()
    alias = f"models:/{model.name}@champion"
    for day in range(90):
        if day % 30 == 0:
            mlflow.MlflowClient().set_registered_model_alias(model.name, "champion", str(day // 30 + 1))
        job = Daily(
            alias, ledger, day, table[table["day"] == day].drop(columns="y"), labels[labels["comes"] == day]
        )
        # Arrow's client of S3 does not outlive a fork, so the worker itself never uses one.
        if day % 10 == 1:
            assert worker(killed, job, chance.randrange(12)) == -signal.SIGKILL
        job.run()
    late = labels[labels["comes"] >= 90].sort_values("comes").drop_duplicates("id", keep="last")
    Daily(alias, ledger, 121, None, late).run()
    for version, rows in table.groupby(table["day"] // 30 + 1):
        assert_as_one_job(f"models:/{model.name}/{version}", rows)


def test_a_kill_before_each_write_to_the_ledger_loses_nothing(sqlite, worker):
    table, labels = stream(2)
    labels = labels[~labels["y"].eq(99)]

    def jobs():
        uri, rows = watched().uri, table.drop(columns="y")
        return [
            Daily(uri, "kept", 0, rows[:70], labels[50:100]),
            Daily(uri, "kept", 40, rows[70:], labels.drop(range(50, 100))),
        ]

    # The first job in a store has writes of its own.
    worker(undisturbed, jobs()[0])
    writes = [worker(undisturbed, job) for job in jobs()]
    for number, made in enumerate(writes):
        for write in (place for place, name in enumerate(made) if name in ("put", "delete")):
            for place, job in enumerate(both := jobs()):
                assert place != number or worker(killed, job, write) == -signal.SIGKILL
                worker(undisturbed, job)
            assert_as_one_job(both[0].uri, table)


@pytest.mark.parametrize("in_turn", [False, True])
def test_jobs_that_race_keep_each_others_rows_and_labels(sqlite, worker, in_turn):
    uri, (table, labels) = watched().uri, stream(2)
    labels, rows = labels[~labels["y"].eq(99)], table.drop(columns="y")
    racing = [Daily(uri, "kept", 0, rows[part::3], labels[(part + 1) % 3 :: 3]) for part in range(3)]
    for jobs in [[each] for each in racing] if in_turn else [racing]:
        assert worker(together, jobs) == [0] * len(jobs)
    Daily(uri, "kept", 40, None, labels[:1]).run()
    # The winner closes the first day with the rows kept by then. The others are late, and revise it.
    ours = figures(uri)
    closed_with = ours[names.ROWS][0][2]
    assert closed_with in ([20] if in_turn else [20, 40, 60])
    assert sum(value for *_, value in ours.get(names.ROWS_LATE, [])) == ROWS - closed_with
    assert {step: value for step, _, value in ours[names.ROWS]} == {0: ROWS, 1: ROWS}
    assert_as_one_job(uri, table, but={names.ROWS, names.ROWS_LATE})
