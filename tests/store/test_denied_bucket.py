"""MLflow's artifacts are on S3, which denies this account."""

import contextlib
import sqlite3

import mlflow
import pytest
from mlflow.version import VERSION

import mlflow_conformal as mc
from mlflow_conformal.store.commit_log import upload
from mlflow_conformal.store.connection import store_errors
from tests.support.histories import days, watched
from tests.support.receiver import receiving

DENIED = "S3 denied this account the bucket 'ml-files'. Check its AWS credentials"


@pytest.fixture
def denying(s3, monkeypatch):
    with receiving(otherwise=403) as receiver:
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", receiver.url)
        yield


def move_artifacts(store, table, column):
    with contextlib.closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database, database:
        database.execute(f"UPDATE {table} SET {column} = 's3://ml-files/1/artifacts'")


@pytest.mark.parametrize("place", [("model_versions", "storage_location"), ("runs", "artifact_uri")])
def test_a_denied_read_names_the_bucket_and_no_right_in_mlflow(place, store, denying):
    model = watched()
    model.monitor(days(1))
    move_artifacts(store, *place)
    # The error of a read in MLflow 3.0 does not say which bucket it was.
    said = DENIED.replace("'ml-files'", "of MLflow's artifacts") if VERSION.startswith("3.0.") else DENIED
    with pytest.raises(mc.JobError, match=said):
        model.monitor(days(2))


def test_a_denied_write_names_the_bucket(store, denying):
    run = mlflow.MlflowClient().create_run("0")
    move_artifacts(store, "runs", "artifact_uri")
    with pytest.raises(mc.JobError, match=DENIED), store_errors():
        upload(run.info.run_id, {"a.txt": "a"})
