"""The command ``ui``."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Option

from mlflow_conformal import watchdog
from mlflow_conformal.cli.flags import TIMEOUT, Timeout, span_of_a_second_or_more
from mlflow_conformal.cli.output import progress, say
from mlflow_conformal.errors import InputError, JobError

_HOST = "127.0.0.1"
# MLflow's default server starts 16 processes and calls home.
_LIGHT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def ui(
    port: Annotated[int, Option(help="The local port to serve on.", min=1, max=65_535)] = 5000,
    timeout: Timeout = TIMEOUT,
) -> None:
    """Open the store in MLflow's UI, on this machine only."""
    store, patience = os.environ["MLFLOW_TRACKING_URI"], span_of_a_second_or_more(timeout, "timeout")
    if store.startswith(("http://", "https://")):
        from mlflow_conformal.store.links import registry_url

        say(f"That store has its own UI. Open {registry_url() or 'it from the service that hosts it'}")
        return
    if store.startswith("sqlite:///") and not Path(store.removeprefix("sqlite:///")).is_file():
        raise InputError(
            f"No store is at {store}. Run `mlflow-conformal demo` first, or set MLFLOW_TRACKING_URI."
        )
    if _answers(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    command = [sys.executable, "-m", "mlflow", "server", f"--host={_HOST}", f"--port={port}", "--workers=1"]
    # In the environment, a database's password stays out of the list of processes.
    stores = {
        "MLFLOW_BACKEND_STORE_URI": store,
        "MLFLOW_REGISTRY_STORE_URI": os.environ.get("MLFLOW_REGISTRY_URI", store),
    }
    with subprocess.Popen(
        command,
        env={**_LIGHT, **os.environ, **stores},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as server:
        _serve(server, port, patience)


def _serve(server: subprocess.Popen[bytes], port: int, timeout: timedelta) -> None:
    from mlflow_conformal.store.links import registry_url

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress() as show:
            show("Starting MLflow")
            deadline = time.monotonic() + timeout.total_seconds()
            while server.poll() is None and not _answers(port):
                if time.monotonic() > deadline:
                    raise JobError(watchdog.stalled(timeout, "MLflow's server to start"))
                time.sleep(0.2)
        if server.poll() is None:
            say(f"Open {registry_url(f'http://{_HOST}:{port}')}")
            say("Choose a model, then a version, to see its status and report. Ctrl-C stops the server.")
        code = server.wait()
        raise JobError(
            f"MLflow's server ended with code {code}. Run `mlflow server` on this store to see why."
        )
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, before)
        with contextlib.suppress(ProcessLookupError):
            if sys.platform == "win32":
                server.terminate()
            else:
                os.killpg(server.pid, signal.SIGTERM)


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
