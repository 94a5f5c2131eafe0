"""The commands ``monitor``, ``run`` and ``test-alert``, and a monitor's result as text."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mlflow_conformal import names
from mlflow_conformal.cli import console
from mlflow_conformal.cli.operating import titled
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.monitoring import ChannelOptions, MonitorOptions
from mlflow_conformal.text import between, counted

if TYPE_CHECKING:
    from mlflow_conformal.monitoring.result import MonitorResult
    from mlflow_conformal.monitoring.schedule import Outcome
    from mlflow_conformal.series.state import Window

_ALERTS_SHOWN = 5
_COLUMNS = {
    "rows": (names.ROWS, "{:,.0f}"),
    "labelled": (names.ROWS_LABELLED, "{:,.0f}"),
    "counted": (names.ROWS_COUNTED, "{:,.0f}"),
    "uncorrected": (names.ADAPT_FROZEN_COVERAGE, "{:.1%}"),
    "widened": (names.ADAPT_WIDTH_RATIO, "{:.2f}x"),
    "threshold": (names.ADAPT_THRESHOLD, "{:.4g}"),
    "acts on": (names.ACT_SHARE, "{:.1%}"),
    "width": (names.WIDTH, "{:.3g}"),
    "ratio": (names.WIDTH_RATIO, "{:.2f}x"),
    "brier": (names.BRIER, "{:.3f}"),
    "ece": (names.ECE, "{:.3f}"),
}


@console.with_flags(MonitorOptions)
def monitor(
    model_uri: console.ModelUri,
    data: Annotated[
        str | None,
        Argument(
            help="A file, folder, glob, object-store or database URL, or spark:TABLE. "
            "With --ledger, a job may bring labels alone."
        ),
    ] = None,
    *,
    json: console.Json = False,
    **flags: Any,
) -> None:
    """Log coverage and calibration on fresh data, and alert when they depart."""
    from mlflow_conformal.monitoring.job import run_monitor
    from mlflow_conformal.validation import parse_options

    with console.progress() as show:
        result = run_monitor(model_uri, data, parse_options(MonitorOptions, flags), progress=show)
    if json:
        console.print_json(result.to_dict())
    else:
        print_result(result)
    for failure in result.undelivered:
        console.complain(f"Error: {failure} The next job will try again.")
    raise typer.Exit(result.exit_code)


@console.with_flags(ChannelOptions)
def send_test_alert(**flags: Any) -> None:
    """Send a test message to each channel."""
    from mlflow_conformal.notify import open_channels, send_test
    from mlflow_conformal.validation import parse_options

    channels = open_channels(**vars(parse_options(ChannelOptions, flags)))
    if not channels:
        raise InputError("No channel is named. Give --webhook URL, --slack, --pagerduty or --email ADDRESS.")
    failures = []
    for channel in channels:
        try:
            send_test(channel)
            console.say(f"Sent a test message to {channel.name}.")
        except JobError as error:
            failures.append(str(error))
    if failures:
        raise JobError(" ".join(failures))


def print_result(result: "MonitorResult", *, shown: int = 15) -> None:
    """Print the latest ``shown`` windows and the notes, and last the verdict and where to read more."""
    from mlflow_conformal.series.messages import sensitivity_sentence

    console.say(
        f"{result.model}: {counted(len(result.windows), 'window')}, {result.new_windows:,} new. "
        f"Status: {result.status}."
    )
    if (windows := result.windows[-shown:]) and result.band:
        if len(result.windows) > shown:
            console.say(f"The last {shown}:")
        rows = [_row(window, result.band) for window in windows]
        headers = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
        console.print_table(headers, ([row[name] for name in headers] for row in rows))
        if any(not window.settled and names.COVERAGE in window.figures for window in windows):
            console.say("Figures of pending windows are provisional.")
        console.say(sensitivity_sentence(result.sensitivity))
    console.print_notes(result.notes)
    print_alerts(result)
    if result.run_id:
        console.say(f"Report: {result.url or result.run_id}")


def print_alerts(result: "MonitorResult") -> None:
    if result.dry_run:
        _print_timeline(result)
    resolved = [alert for alert in result.alerts if alert.state == "resolved"]
    if earlier := resolved[:-_ALERTS_SHOWN]:
        console.say(f"The report also has {counted(len(earlier), 'earlier resolved alert')}.")
    for alert in resolved[-_ALERTS_SHOWN:]:
        console.say(f"resolved {alert.kind} ({alert.severity}): {alert.message}")
    firing = [alert for alert in result.alerts if alert.state == "firing"]
    lead = f"FIRING {firing[0].kind} ({firing[0].severity}): " if firing else ""
    console.say(lead + result.message)
    for alert in firing[1:_ALERTS_SHOWN]:
        console.say(f"FIRING {alert.kind} ({alert.severity}): {result.verdict.without_advice(alert)}")
    if len(firing) > _ALERTS_SHOWN:
        console.say(f"{counted(len(firing) - _ALERTS_SHOWN, 'more alert is', 'more alerts are')} firing.")
    if result.repair and result.repair.why != result.message:
        console.say(f"Repair: {result.repair.why}")
    for line in result.sent:
        console.say(f"Sent {line}.")


def _print_timeline(result: "MonitorResult") -> None:
    fired = len({each.alert.id for each in result.timeline})
    if not fired:
        console.say("No alert would have fired.")
        return
    console.say(f"{counted(fired, 'alert')} would have fired:")
    seen, rows = set[str](), []
    for each in result.timeline:
        alert = each.alert
        event = "ends" if alert.state == "resolved" else "changes" if alert.id in seen else "fires"
        where = "=".join(alert.segment) if alert.segment else "all rows"
        since = alert.since[:16].replace("T", " ")
        rows.append([f"{each.at:%Y-%m-%d %H:%M}", event, alert.kind, alert.severity, where, since])
        seen.add(alert.id)
    console.print_table(["when", "alert", "kind", "severity", "of", "trouble began"], rows)


def _row(window: "Window", band: tuple[float, float]) -> dict[str, str]:
    from mlflow_conformal.series.status import window_mark

    cells = {
        header: form.format(window.metrics[name]) if name in window.metrics else "-"
        for header, (name, form) in _COLUMNS.items()
    }
    figures, coverage, interval = window.figures, "-", "-"
    if names.COVERAGE in figures:
        coverage = f"{figures[names.COVERAGE]:.1%}"
        interval = between((figures[names.COVERAGE_LOW], figures[names.COVERAGE_HIGH]))
    counts = {header: cells.pop(header) for header in ("rows", "labelled", "counted")}
    return {
        "window": _name(window),
        "step": str(window.step),
        **counts,
        window.rate: coverage,
        "95% interval": interval,
        **cells,
        "mark": window_mark(window, band),
        "alert": window.state if window.state in ("under", "over") else "-",
    }


def _name(window: "Window") -> str:
    if window.start is None:
        return "-"
    whole_days = not any(time and (time.hour or time.minute) for time in (window.start, window.end))
    return f"{window.start:%Y-%m-%d}" if whole_days else f"{window.start:%Y-%m-%d %H:%M}"


def run(
    file: Annotated[Path, Argument(help="A YAML file that lists monitors.")],
    every: Annotated[
        str | None, Option(help="Repeat at this interval until stopped.", metavar="SPAN")
    ] = None,
    workers: Annotated[
        int | None,
        Option(help="How many models to monitor at once. Default: up to 8.", min=1, max=64, metavar="N"),
    ] = None,
    json: console.Json = False,
    timeout: console.Timeout = console.TIMEOUT,
) -> None:
    """Run every monitor in a file, once or on a schedule."""
    patience = console.span_of_a_second_or_more(timeout, "timeout")

    def one_pass(period: timedelta | None, stop: threading.Event) -> int:
        from mlflow_conformal.monitoring.schedule import load_monitors, run_pass, worst_exit_code

        outcomes = []
        folder, start = file.parent, [f"{__package__}.worker_start"]
        with console.progress() as show:
            entries = load_monitors(file)
            for outcome in run_pass(
                entries, folder, period, show, workers=workers, timeout=patience, stop=stop, preload=start
            ):
                outcomes.append(outcome)
                _print_outcome(outcome, json=json)
        code = worst_exit_code(outcomes)
        if json:
            console.print_json({"monitors": [each.to_dict() for each in outcomes], "exit_code": code})
        return code

    if every is None:
        raise typer.Exit(one_pass(None, threading.Event()))
    interval = console.span_of_a_second_or_more(every, "every")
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
                console.complain(f"Error: {error}")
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


def _print_outcome(outcome: "Outcome", *, json: bool) -> None:
    title, result = titled(outcome.model, outcome.stream), outcome.result
    if result and not json:
        console.say(
            f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {title}: {result.status}, "
            f"{counted(result.new_windows, 'new window')}. {result.url}"
        )
        print_alerts(result)
        console.print_notes(result.notes)
    for error in result.undelivered if result else (outcome.error,):
        console.complain(f"Error: {title}: {error}")
