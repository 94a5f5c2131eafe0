"""Real MLflow stores. Each fixture points both this process and its children at the store."""

import contextlib
import functools
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import pytest
import requests

from tests.support.components import free_port, new_database


@contextlib.contextmanager
def using_store(uri):
    import mlflow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        patch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
        mlflow.set_tracking_uri(uri)
        try:
            yield uri
        finally:
            while mlflow.active_run():
                mlflow.end_run()
            mlflow.set_tracking_uri(None)
            mlflow.set_registry_uri(None)
            os.environ.pop("MLFLOW_EXPERIMENT_ID", None)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """A migrated SQLite file to copy, since migrating takes seconds."""
    import mlflow
    import sqlalchemy
    from mlflow.store.db import utils

    # Each new store would load every migration script, only to learn which is the last.
    utils._get_latest_schema_revision = functools.cache(utils._get_latest_schema_revision)

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "do_connect")
    def without_waiting_for_the_disk(dialect, record, arguments, keywords):
        if dialect.name != "sqlite" or not arguments[0].endswith("/mlflow.db"):
            return None
        connection = dialect.connect(*arguments, **keywords)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    dialects, statements = {}, {}

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "engine_connect")
    def without_compiling_again(connection):
        """Each test's store has a new engine, and a compiled statement is kept for one dialect object."""
        if connection.dialect.name == "sqlite" and str(connection.engine.url).endswith("/mlflow.db"):
            connection.dialect = dialects.setdefault("sqlite", connection.dialect)
            connection.execution_options(compiled_cache=statements)

    path = tmp_path_factory.mktemp("empty") / "mlflow.db"
    with contextlib.chdir(path.parent):
        client = mlflow.MlflowClient(f"sqlite:///{path}", f"sqlite:///{path}")
        client.search_experiments()
        client.search_registered_models()
    with contextlib.closing(sqlite3.connect(path)) as database:
        enforce_lengths(database)
    return path


def enforce_lengths(database):
    """Make SQLite refuse text that is too long for its column, as PostgreSQL and MySQL do."""
    tables = "experiments experiment_tags runs tags params metrics model_versions model_version_tags"
    for table in (*tables.split(), "registered_models", "registered_model_tags"):
        limits = [
            f"length(NEW.`{column}`) > {size[1]}"
            for _, column, kind, *_ in database.execute(f"PRAGMA table_info({table})")
            # The length of a path depends on the machine's temporary folder.
            if (size := re.fullmatch(r"VARCHAR\((\d+)\)", kind)) and not column.startswith("artifact_")
        ]
        for event in ("INSERT", "UPDATE"):
            database.execute(
                f"CREATE TRIGGER {table}_{event} BEFORE {event} ON {table} WHEN {' OR '.join(limits)} "
                f"BEGIN SELECT RAISE(ABORT, 'value too long for {table}'); END"
            )


@pytest.fixture
def store(empty_database, tmp_path, monkeypatch):
    """The URI of an empty SQLite store. The working directory is the test's own."""
    path = tmp_path / "store" / "mlflow.db"
    path.parent.mkdir()
    shutil.copy(empty_database, path)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [str(path.parent / "0")])
    monkeypatch.chdir(tmp_path)
    with using_store(f"sqlite:///{path}") as uri:
        yield uri


@contextlib.contextmanager
def running_server(backend, folder, *flags, **variables):
    """Run a real MLflow server on a free local port, and give its URL."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", backend, "--workers", "1"]
    command += [
        "--artifacts-destination",
        str(folder / "artifacts"),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *flags,
    ]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **variables}
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield wait_until_healthy(f"http://127.0.0.1:{port}", process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_healthy(url, process):
    deadline = time.monotonic() + 240
    while time.monotonic() < deadline and process.poll() is None:
        with contextlib.suppress(requests.RequestException):
            if requests.get(f"{url}/health", timeout=5).ok:
                return url
        time.sleep(0.2)
    raise RuntimeError(f"The server at {url} did not start.")


@pytest.fixture(scope="session")
def shared_server_database(postgres_server):
    return new_database(postgres_server)


@pytest.fixture(scope="session")
def shared_server(shared_server_database, tmp_path_factory):
    with running_server(shared_server_database, tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.fixture(scope="session")
def mariadb_database(mariadb_server, tmp_path_factory):
    import mlflow

    uri = new_database(mariadb_server)
    with contextlib.chdir(tmp_path_factory.mktemp("mariadb")):
        client = mlflow.MlflowClient(uri, uri)
        client.search_experiments()
        client.search_registered_models()
    return uri


@pytest.fixture
def mariadb_store(mariadb_database, tmp_path, monkeypatch):
    """The URI of a store in MariaDB, which jobs reach with no server between. Tests share it."""
    monkeypatch.chdir(tmp_path)
    with using_store(mariadb_database) as uri:
        yield uri


@pytest.fixture
def server(shared_server, tmp_path, monkeypatch):
    """The URL of a real MLflow server over PostgreSQL. Tests share it, so each names its own models."""
    monkeypatch.chdir(tmp_path)
    with using_store(shared_server) as uri:
        yield uri
