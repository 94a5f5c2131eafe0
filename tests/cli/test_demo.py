import os
import signal
import subprocess
import sys

import mlflow
import numpy as np
import pytest
import requests

import mlflow_conformal as mc
from tests.support.components import free_port
from tests.support.monitored import command

pytestmark = pytest.mark.slow


def test_the_demo_tells_its_story_and_can_run_twice(store, capsys):
    code, out, _ = command(capsys, "demo")
    assert code == 0
    story = ["demo-air-time/1 passed", "[critical]", "demo-air-time/2 was refused", "[resolved]"]
    places = [out.index(each) for each in (*story, "demo-air-time v3 now holds", "demo-air-time v3 is")]
    assert (places, out.count("[critical]")) == (sorted(places), 1)

    names = ("demo-air-time", "demo-air-time-corrected", "demo-late-arrival")
    before = {name: mc.history(f"models:/{name}/1").dropna(subset="coverage/empirical") for name in names}
    static, corrected, late = (
        np.average(each["coverage/empirical"], weights=each["rows/labelled"]) for each in before.values()
    )
    assert static < 0.83
    assert (corrected, late) == pytest.approx((0.9, 0.9), abs=0.015)
    assert before["demo-late-arrival"]["width/mean"].mean() < 0.4

    repaired = mc.history("models:/demo-air-time/3").dropna(subset="coverage/empirical")
    assert repaired["coverage/empirical"].mean() > 0.85 and repaired["start"].min().month >= 7

    assert command(capsys, "demo")[0] == 0
    for name, history in before.items():
        assert mc.history(f"models:/{name}/1").dropna(subset="coverage/empirical").equals(history)
    assert len(mlflow.MlflowClient().search_model_versions()) == 5


def test_ui_serves_the_store_and_stops_with_its_server(store):
    port = free_port()
    script = "from mlflow_conformal.cli.app import main; main()"
    arguments = [sys.executable, "-c", script, "ui", "--port", str(port)]
    experiment = mlflow.create_experiment("only here")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=os.environ) as process:
        try:
            link = process.stdout.readline().split()[-1]
            address = f"http://127.0.0.1:{port}"
            found = requests.get(
                f"{address}/api/2.0/mlflow/experiments/get?experiment_id={experiment}", timeout=120
            )
        finally:
            process.send_signal(signal.SIGTERM)
    assert link == f"{address}/#/models?workflowType=machine_learning"
    assert (found.json()["experiment"]["name"], process.returncode) == ("only here", 0)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{address}/health", timeout=5)


def test_ui_without_a_store_says_what_to_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    code, _, err = command(capsys, "ui")
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert "mlflow-conformal demo" in err
