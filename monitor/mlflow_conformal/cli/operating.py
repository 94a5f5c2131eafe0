"""The commands ``status``, ``history``, ``silence``, ``retire`` and ``ui``."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mlflow_conformal import names, watchdog
from mlflow_conformal.cli import console
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.monitoring import RetireOptions, SilenceOptions
from mlflow_conformal.text import between, describe_duration, percent

if TYPE_CHECKING:
    from mlflow_conformal.monitoring.status import MonitorStatus, Overview

_HEADERS = ("model", "status", "verdict", "coverage", "95% interval", "period", "last run", "firing")
_HOST = "127.0.0.1"
# MLflow's default server starts 16 processes and calls home.
_LIGHT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def status(
    name: Annotated[str | None, Argument(help="A registered model. Default: all.")] = None,
    as_of: Annotated[str | None, Option(help="Act as if it were this time.", metavar="TIME")] = None,
    update_tags: Annotated[
        bool, Option("--update-tags", help="Also write what is found to the models' tags and pages.")
    ] = False,
    prometheus: Annotated[bool, Option("--prometheus", help="Print metrics for Prometheus.")] = False,
    json: console.Json = False,
) -> None:
    """Show each monitored model, and whether its monitor still runs."""
    if json and prometheus:
        raise InputError("--json and --prometheus are two forms of the output, got both. Give one.")
    if as_of and update_tags:
        raise InputError("--update-tags writes how things stand now, so it cannot go with --as-of.")
    from mlflow_conformal.monitoring.status import exposition, read_status
    from mlflow_conformal.sources import parse_time

    now = parse_time(as_of, timezone=None, setting="as_of") if as_of else datetime.now(UTC)
    overview = read_status(name, now, update_tags=update_tags)
    if prometheus:
        # As bytes, since the format is UTF-8 with bare line feeds on every system.
        typer.echo(exposition(overview, now), nl=False)
        for note in overview.notes:
            console.complain(f"Note: {note}")
        # Judging is left to Prometheus' rules, so that an alert cannot keep a script from publishing it.
        raise typer.Exit(4 if any(each.status == "missing" for each in overview.monitors) else 0)
    if json:
        console.print_json(overview.to_dict())
    else:
        _print_overview(overview)
    raise typer.Exit(overview.exit_code)


def titled(model: str, stream: str) -> str:
    return model if stream == names.DEFAULT_STREAM else f"{model} ({stream})"


def _print_overview(overview: "Overview") -> None:
    from mlflow_conformal.store.connection import store_name

    if overview.monitors:
        console.print_table(_HEADERS, map(_row, overview.monitors))
    else:
        console.say(f"Nothing is monitored in {store_name()}. Start with `mlflow-conformal monitor`.")
    current = [each for each in overview.monitors if each.status != "replaced"]
    for each in current:
        # The table cannot explain a shortfall that has no alert, nor name a segment.
        is_short = each.verdict and each.verdict.tone == "warning" and not each.alerts
        if each.verdict and (is_short or (each.alerts and each.alerts[0].segment)):
            console.say(each.verdict.sentence)
    for name, silences in {each.name: each.silences for each in current}.items():
        for silence in silences:
            console.say(f"Silenced: {name}. {silence.sentence()}")
    console.print_notes(overview.notes)
    for sentence in overview.bypassed:
        console.say(f"Warning: {sentence}")


def _row(monitor: "MonitorStatus") -> list[str]:
    from mlflow_conformal.series.controls import is_muted

    verdict, figures, age = monitor.verdict, monitor.figures, monitor.figures.last_job_age_seconds
    rate = "" if monitor.rate == "coverage" else f"{monitor.rate} "
    period = verdict and verdict.period
    firing = dict.fromkeys(
        f"{each.kind} ({each.severity}{', silenced' if is_muted(each, monitor.silences) else ''})"
        for each in monitor.alerts
    )
    return [
        titled(monitor.model, monitor.stream),
        monitor.status,
        verdict.word if verdict else "-",
        "-" if figures.coverage is None else f"{rate}{percent(figures.coverage)}",
        "-" if figures.coverage is None else between((figures.coverage_low or 0, figures.coverage_high or 0)),
        f"{period} (provisional)" if figures.provisional else period or "-",
        "never" if age is None else f"{describe_duration(timedelta(seconds=age))} ago",
        ", ".join(firing) or "-",
    ]


@console.with_flags(SilenceOptions)
def silence(name: console.Name, *, json: console.Json = False, **flags: Any) -> None:
    """Hold back a model's notices until a time. Its status and exit codes stay true."""
    from mlflow_conformal.monitoring.controls import silence as run_silence

    result = run_silence(name, **flags)
    if json:
        console.print_json(result.to_dict())
        return
    console.say(result.message)
    for each in result.silences:
        if (sentence := each.sentence(flags.get("timezone", "UTC"))) not in result.message:
            console.say(f"In force: {sentence}")
    if result.silences:
        console.say("An alert that still fires is sent by the first job after its silence.")
    console.print_notes(result.notes)


@console.with_flags(RetireOptions)
def retire(name: console.Name, *, json: console.Json = False, **flags: Any) -> None:
    """End a model's monitoring, and resolve its open incidents."""
    from mlflow_conformal.monitoring.controls import run_retire
    from mlflow_conformal.validation import parse_options

    result = run_retire(name, parse_options(RetireOptions, flags))
    if json:
        console.print_json(result.to_dict())
    else:
        console.say(result.message)
        for line in result.sent:
            console.say(f"Sent {line}.")
        console.print_notes(result.notes)
    for failure in (*result.undelivered, *result.still_open):
        console.complain(f"Error: {failure}")
    if result.exit_code:
        console.complain(
            "The retirement is recorded. Repeat this command, or let one more scheduled job run."
        )
    raise typer.Exit(result.exit_code)


def history(
    model_uri: console.ModelUri,
    stream: Annotated[
        str, Option(help="The stream that the jobs were given.", metavar="NAME")
    ] = names.DEFAULT_STREAM,
    output: console.Output = None,
    json: console.Json = False,
) -> None:
    """Write the windows of a version, or of all that have held an alias, with every metric."""
    from mlflow_conformal.monitoring.status import history as read_history

    frame = read_history(model_uri, stream=stream)
    console.print_rows([frame], "window", output, {"model": model_uri, "stream": stream}, json=json)


def ui(
    port: Annotated[int, Option(help="The local port to serve on.", min=1, max=65_535)] = 5000,
    timeout: console.Timeout = console.TIMEOUT,
) -> None:
    """Open the store in MLflow's UI, on this machine only."""
    store, patience = os.environ["MLFLOW_TRACKING_URI"], console.span_of_a_second_or_more(timeout, "timeout")
    if store.startswith(("http://", "https://")):
        from mlflow_conformal.store.hosting import registry_url

        where = registry_url() or "it from the service that hosts it"
        console.say(f"That store has its own UI. Open {where}")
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
    from mlflow_conformal.store.hosting import registry_url

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with console.progress() as show:
            show("Starting MLflow")
            deadline = time.monotonic() + timeout.total_seconds()
            while server.poll() is None and not _answers(port):
                if time.monotonic() > deadline:
                    raise JobError(watchdog.stalled(timeout, "MLflow's server to start"))
                time.sleep(0.2)
        if server.poll() is None:
            console.say(f"Open {registry_url(f'http://{_HOST}:{port}')}")
            console.say(
                "Choose a model, then a version, to see its status and report. Ctrl-C stops the server."
            )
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
