"""The command ``run``."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mlflow_conformal.cli.flags import TIMEOUT, Json, Timeout, span_of_a_second_or_more
from mlflow_conformal.cli.fleet_status import titled
from mlflow_conformal.cli.monitoring import print_alerts
from mlflow_conformal.cli.output import complain, print_json, print_notes, progress, say
from mlflow_conformal.errors import InputError
from mlflow_conformal.text import counted

if TYPE_CHECKING:
    from mlflow_conformal.monitoring.schedule import Outcome


def run(
    file: Annotated[Path, Argument(help="A YAML file that lists monitors.")],
    every: Annotated[
        str | None, Option(help="Repeat at this interval until stopped.", metavar="SPAN")
    ] = None,
    workers: Annotated[
        int | None,
        Option(help="How many models to monitor at once. Default: up to 8.", min=1, max=64, metavar="N"),
    ] = None,
    json: Json = False,
    timeout: Timeout = TIMEOUT,
) -> None:
    """Run every monitor in a file, once or on a schedule."""
    one_pass = partial(_one_pass, file, workers, span_of_a_second_or_more(timeout, "timeout"), json=json)
    if every is None:
        raise typer.Exit(one_pass(None, threading.Event()))
    interval = span_of_a_second_or_more(every, "every")
    if json:
        raise InputError("--json prints one document, so it cannot go with --every. Use `status --json`.")
    with _stop_on_signals() as stop:
        first = True
        while not stop.is_set():
            began = time.monotonic()
            try:
                one_pass(interval, stop)
            except InputError as error:
                # The file is read on every pass, and a slip in editing it must not end the loop.
                if first:
                    raise
                complain(f"Error: {error}")
            first = False
            stop.wait(max(interval.total_seconds() - (time.monotonic() - began), 0))


@contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    """Let the monitors under way finish when asked to stop."""
    stop = threading.Event()
    before = {each: signal.signal(each, lambda *_: stop.set()) for each in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def _one_pass(
    file: Path,
    workers: int | None,
    timeout: timedelta,
    every: timedelta | None,
    stop: threading.Event,
    *,
    json: bool,
) -> int:
    from mlflow_conformal.monitoring.schedule import load_monitors, run_pass, worst_exit_code

    outcomes = []
    with progress() as show:
        entries, preload = load_monitors(file), [f"{__package__}.worker_start"]
        for outcome in run_pass(
            entries, file.parent, every, show, workers=workers, timeout=timeout, stop=stop, preload=preload
        ):
            outcomes.append(outcome)
            _print_outcome(outcome, json=json)
    if json:
        print_json(
            {"monitors": [each.to_dict() for each in outcomes], "exit_code": worst_exit_code(outcomes)}
        )
    return worst_exit_code(outcomes)


def _print_outcome(outcome: "Outcome", *, json: bool) -> None:
    title, result = titled(outcome.model, outcome.stream), outcome.result
    if result and not json:
        say(
            f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {title}: {result.status}, "
            f"{counted(result.new_windows, 'new window')}. {result.url}"
        )
        print_alerts(result)
        print_notes(result.notes)
    for error in result.undelivered if result else (outcome.error,):
        complain(f"Error: {title}: {error}")
