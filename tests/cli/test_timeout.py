"""``--timeout``, in real processes: whatever a command waits for, it ends and names it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy
import typer

from mlflow_conformal.cli.app import app
from tests.support.components import new_database
from tests.support.histories import days, watched
from tests.support.monitored import command
from tests.support.receiver import SILENCE, TRICKLE, receiving
from tests.support.stores import using_store


def stalled(*arguments):
    """Run a command that must give up, and return the reason, which is the same in its JSON."""
    program = Path(sys.executable).with_name("mlflow-conformal")
    ended = subprocess.run(
        [program, *arguments, "--timeout", "3s", "--json"], capture_output=True, text=True, timeout=300
    )
    reason = json.loads(ended.stdout)["error"]
    assert (ended.returncode, ended.stderr.splitlines()[-1]) == (1, f"Error: {reason}")
    assert reason.startswith("No progress for 3 s while waiting for ") and "hunter2" not in reason
    return reason


def test_every_command_takes_it_and_refuses_none_at_all(capsys, store):
    for each in typer.main.get_command(app).commands.values():
        assert [flag.default for flag in each.params if flag.name == "timeout"] == ["10min"]
    code, _, errors = command(capsys, "status", "--timeout", "0")
    assert code == 2 and "timeout must be a second or more" in errors


@pytest.mark.slow
def test_a_server_that_drips_bytes():
    with receiving(otherwise=TRICKLE) as server, using_store(server.url.replace("//", "//me:hunter2@")):
        assert f"the MLflow store at {server.url}" in stalled("status")


@pytest.mark.slow
def test_a_silent_databricks(monkeypatch, tmp_path):
    with receiving(404, otherwise=SILENCE) as server, using_store("databricks"):
        monkeypatch.setenv("DATABRICKS_HOST", server.url)
        monkeypatch.setenv("DATABRICKS_TOKEN", "hunter2")
        monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")
        monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "absent"))
        assert "the MLflow store at databricks" in stalled("status")


@pytest.mark.slow
def test_a_locked_table_in_mid_job_and_then_a_retry(postgres_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days(2, bad=()).to_csv("rows.csv")
    with using_store(new_database(postgres_server)) as uri:
        model, engine = watched(), sqlalchemy.create_engine(uri)
        with engine.begin() as holder:
            holder.exec_driver_sql("LOCK TABLE metrics IN EXCLUSIVE MODE")
            reason = stalled("monitor", model.uri, "rows.csv", "--time", "at", "--as-of", "2026-03-03")
        engine.dispose()
        assert "the MLflow store at postgresql" in reason and "log_batch" in reason
        assert [each.state for each in model.monitor(days(2, bad=())).windows] == ["ok", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize("data", ["s3://rows/today.csv", "{}/today.csv"])
def test_data_that_never_comes(data, store, s3, monkeypatch):
    with receiving(otherwise=SILENCE) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        assert data.format(server.url) in stalled("monitor", watched().uri, data.format(server.url))


@pytest.mark.slow
def test_under_run_only_the_monitor_that_stalls_fails(store, capsys):
    days(2, bad=()).to_csv("rows.csv")
    with receiving(otherwise=TRICKLE) as server:
        monitors = [{"model": watched().uri, "data": each} for each in (f"{server.url}/rows.csv", "rows.csv")]
        defaults = {"time": "at", "as_of": "2026-03-03"}
        Path("monitors.yaml").write_text(json.dumps({"defaults": defaults, "monitors": monitors}))
        code, out, _ = command(capsys, "run", "monitors.yaml", "--timeout", "3s", "--json")
    first, second = json.loads(out)["monitors"]
    assert (code, first["exit_code"], second["status"]) == (1, 1, "ok")
    assert first["error"].startswith(f"No progress for 3 s while waiting for {server.url}")
