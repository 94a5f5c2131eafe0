"""A store that is down or silent, and a loop that is told to stop."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from mlflow_conformal import names
from mlflow_conformal.cli.app import run
from mlflow_conformal.store import connection as connection
from tests.support.histories import days, watched
from tests.support.monitored import points
from tests.support.stores import using_store

STORES = [
    "http://me:hunter2@127.0.0.1:{}",
    "postgresql+psycopg2://me:hunter2@127.0.0.1:{}/mlflow",
    "postgresql+pg8000://me:hunter2@127.0.0.1:{}/mlflow",
]


@pytest.fixture
def complaint(tmp_path, capsys):
    """Monitor against a store that cannot be used, and return the one line that the command prints."""

    def monitor(uri):
        days(1).to_csv(tmp_path / "rows.csv", index=False)
        with using_store(uri):
            code = run(["monitor", "models:/churn/1", str(tmp_path / "rows.csv")])
        printed = capsys.readouterr()
        assert (code, printed.out) == (1, "")
        (line,) = printed.err.splitlines()
        assert line.startswith("Error: Cannot use the MLflow store at ") and "hunter2" not in line
        return line

    return monitor


@pytest.mark.parametrize("uri", STORES)
def test_a_store_that_is_down_ends_the_job_in_one_line(complaint, uri):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "it refused the connection" in complaint(uri.format(closed.getsockname()[1]))


@pytest.mark.parametrize("uri", STORES)
@pytest.mark.slow
def test_a_store_that_says_nothing_ends_the_job_in_one_line(complaint, monkeypatch, uri):
    monkeypatch.setattr(connection, "_CONTACT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "it did not answer in time" in complaint(uri.format(silent.getsockname()[1]))


def test_a_damaged_sqlite_file_ends_the_job_in_one_line(complaint, tmp_path):
    (tmp_path / "mlflow.db").write_text("not a database " * 100)
    assert "file is not a database" in complaint(f"sqlite:///{tmp_path}/mlflow.db")


@pytest.mark.slow
def test_a_loop_ends_cleanly_on_sigterm(sqlite, tmp_path):
    model = watched()
    days(2, bad=()).to_csv(tmp_path / "rows.csv", index=False)
    monitor = {"model": model.uri, "data": "rows.csv", "time": "at", "as_of": "2026-03-03"}
    (tmp_path / "monitors.yaml").write_text(yaml.safe_dump({"monitors": [monitor]}))
    command = [Path(sys.executable).with_name("mlflow-conformal"), "run", "monitors.yaml", "--every", "1h"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as loop:
        try:
            first = loop.stdout.readline()
            loop.send_signal(signal.SIGTERM)
            _, errors = loop.communicate(timeout=120)
        finally:
            loop.kill()

    assert f"{model.uri}: ok, 2 new windows" in first
    assert loop.returncode == 0 and "Error" not in errors and "Traceback" not in errors
    assert len(points(model.series.run_id)[names.COVERAGE]) == 2
