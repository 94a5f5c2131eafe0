"""The log under MLflow's own server, and the guide that leads from there to an alert."""

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import mlflow_conformal as mc
from tests.support.components import free_port
from tests.support.fitted import table
from tests.support.stores import wait_until_healthy
from tests.test_guides import GUIDES, ROOT, run_commands

pytestmark = pytest.mark.slow

REQUESTS = int(os.environ.get("CONFORMAL_TEST_REQUESTS", "600"))


@contextlib.contextmanager
def serving(arguments, port, **variables):
    """Yield a function that signals the server's processes, and waits for the last of them to end."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments), "--host", "127.0.0.1"],
        env={**os.environ, "PATH": path, **variables},
        start_new_session=True,
    )

    def stop(number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        process.wait()
        while is_running(process.pid):
            time.sleep(0.1)

    try:
        wait_until_healthy(f"http://127.0.0.1:{port}", process)
        yield stop
    finally:
        stop(signal.SIGKILL)


def is_running(group):
    listed = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True)
    return re.search(rf"^ *{group} +[^Z ]", listed.stdout, re.MULTILINE)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_two_workers_log_each_answered_row_once(tmp_path, ending):
    held, port, period = table(300, seed=1), free_port(), 60 if ending == signal.SIGTERM else 1
    conformal = mc.calibrate(LinearRegression().fit(held[["x"]], held.minutes), held[["x"]], held.minutes)
    mc.save_model(conformal, tmp_path / "model", id="request_id")
    command = f"mlflow models serve --env-manager local --workers 2 --port {port} -m".split()
    settings = {
        "MLFLOW_CONFORMAL_LOG": str(tmp_path / "log"),
        "MLFLOW_CONFORMAL_REFRESH_SECONDS": str(period),
    }
    answered = {}

    def ask(number):
        body = {"dataframe_records": [{"x": number / 1_000, "request_id": str(number)}]}
        link = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(link):
            link.request("POST", "/invocations", json.dumps(body), {"Content-Type": "application/json"})
            answered[json.load(link.getresponse())["predictions"][0]["request_id"]] = time.monotonic()

    with serving([*command, tmp_path / "model"], port, **settings) as stop, ThreadPoolExecutor(16) as clients:
        asked = [clients.submit(ask, number) for number in range(REQUESTS + 200)]
        # The signal comes with requests in flight.
        wait(asked[: REQUESTS + 1])
        stopped = time.monotonic()
        stop(ending)
    assert not any(each.exception() for each in asked)
    logged = pd.read_parquet(tmp_path / "log").request_id
    assert logged.is_unique
    assert len(answered) > REQUESTS
    lost = [stopped - answered[each] for each in answered.keys() - set(logged)]
    print(f"{len(answered)} answered, {len(logged)} logged, lost for up to {max(lost, default=0):.2f} s")
    if ending == signal.SIGTERM:
        assert set(logged) == set(answered)
    else:
        assert len(lost) < len(answered)


@pytest.mark.sample
def test_the_guide_leads_from_a_registered_model_to_an_alert(store, capsys):
    shutil.copy(ROOT / "monitor" / "mlflow_conformal" / "data" / "flights.parquet", ".")
    port, printed = free_port(), ""
    text = (GUIDES / "served-model.md").read_text(encoding="utf-8").replace("5001", str(port))
    with contextlib.ExitStack() as server:
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "python":
                exec(block, {})
                printed = capsys.readouterr().out
            elif language == "text":
                for excerpt in block.split("...\n"):
                    assert " ".join(excerpt.split()) in " ".join(printed.split()), printed
            elif "models serve" in block:
                variable, *arguments = shlex.split(block)
                stop = server.enter_context(serving(arguments, port, **dict([variable.split("=")])))
            elif not block.startswith("export MLFLOW_TRACKING_URI"):
                if " monitor " in block:
                    stop(signal.SIGINT)
                printed = run_commands(block, capsys)
