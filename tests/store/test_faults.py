"""A full disk, a store that only reads and a server that goes silent, each told from an outage."""

import errno
import os

import pytest
import sqlalchemy
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import mlflow_conformal as mc
from mlflow_conformal.store import connection
from tests.support.crashing import lightened
from tests.support.histories import days, watched
from tests.support.receiver import receiving
from tests.support.relay import going_silent
from tests.support.stores import using_store


@pytest.mark.parametrize(
    ("pragma", "cause"),
    [("max_page_count = 1", "its disk is full. Free some space"), ("query_only = 1", "refused this account")],
)
def test_a_database_that_takes_no_more_says_why(store, pragma, cause):
    def limit(database, record, proxy):
        database.execute(f"PRAGMA {pragma}")

    sqlalchemy.event.listen(sqlalchemy.pool.Pool, "checkout", limit)
    try:
        with pytest.raises(mc.JobError, match=cause) as raised, connection.store_errors():
            connection.client().create_registered_model("timed out", description="\N{SNOWMAN}" * 5_000)
    finally:
        sqlalchemy.event.remove(sqlalchemy.pool.Pool, "checkout", limit)
    assert "INSERT" not in str(raised.value) and "that it is up" not in str(raised.value)


def test_a_full_disk_of_artifacts_says_so(store, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = watched()
    monkeypatch.setattr(MlflowClient, "log_artifacts", full)
    with pytest.raises(mc.JobError, match="its disk is full"):
        model.monitor(days(1))


def test_a_name_is_not_taken_for_a_fault(store):
    with pytest.raises(mc.InputError, match="No model is registered"):
        mc.monitor("models:/timed out/1", days(1))


@pytest.mark.slow
def test_a_server_that_goes_silent_is_waited_for_once(server):
    models = [watched() for _ in range(6)]
    with lightened():
        with going_silent(server, 10**6) as relay:
            models.pop().monitor(days(2), on_alert=repr)
        calls = len(relay.seen)
        for place, model in enumerate(models):
            answers = calls * (2 * place + 1) // 10
            with going_silent(server, answers) as relay:
                try:
                    # The last requests are for the model's page, which a job can do without.
                    said = " ".join(model.monitor(days(2), on_alert=repr).notes)
                except mc.JobError as error:
                    said = str(error)
            assert "did not answer" in said and (place == 4 or said.startswith("Cannot use")), said
            # MLflow gives its own question about the server's features 3 s, and goes on without an answer.
            waited = [each for each in relay.seen[answers:] if not each.endswith("/server-info")]
            assert len(waited) == 1, waited


def test_a_server_that_limits_requests_is_waited_for(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    # The first contact is tried twice, and then a call gets through at its eighth try.
    with receiving(*[429] * 9, 404, otherwise=429) as server, using_store(server.url):
        with connection.store_errors(), pytest.raises(MlflowException, match="404"):
            connection.client().get_experiment("1")
        with pytest.raises(mc.JobError, match="still limits this account's"), connection.store_errors():
            connection.client().get_experiment("1")
        assert len(server.requests) == 20
