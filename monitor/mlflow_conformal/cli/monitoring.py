"""The commands ``monitor`` and ``test-alert``, and a monitor's result as text."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from mlflow_conformal import names
from mlflow_conformal.cli.flags import Json, ModelUri, with_flags
from mlflow_conformal.cli.output import complain, print_json, print_notes, print_table, progress, say
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.monitoring import ChannelOptions, MonitorOptions
from mlflow_conformal.text import between, counted

if TYPE_CHECKING:
    from mlflow_conformal.monitoring.result import MonitorResult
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


@with_flags(MonitorOptions)
def monitor(
    model_uri: ModelUri,
    data: Annotated[
        str | None,
        Argument(
            help="A file, folder, glob, object-store or database URL, or spark:TABLE. "
            "With --ledger, a job may bring labels alone."
        ),
    ] = None,
    *,
    json: Json = False,
    **flags: Any,
) -> None:
    """Log coverage and calibration on fresh data, and alert when they depart."""
    from mlflow_conformal.monitoring.job import run_monitor
    from mlflow_conformal.validation import parse_options

    with progress() as show:
        result = run_monitor(model_uri, data, parse_options(MonitorOptions, flags), progress=show)
    if json:
        print_json(result.to_dict())
    else:
        print_result(result)
    for failure in result.undelivered:
        complain(f"Error: {failure} The next job will try again.")
    raise typer.Exit(result.exit_code)


@with_flags(ChannelOptions)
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
            say(f"Sent a test message to {channel.name}.")
        except JobError as error:
            failures.append(str(error))
    if failures:
        raise JobError(" ".join(failures))


def print_result(result: "MonitorResult", *, shown: int = 15) -> None:
    """Print the latest ``shown`` windows and the notes, and last the verdict and where to read more."""
    from mlflow_conformal.series.messages import sensitivity_sentence

    say(
        f"{result.model}: {counted(len(result.windows), 'window')}, {result.new_windows:,} new. "
        f"Status: {result.status}."
    )
    if (windows := result.windows[-shown:]) and result.band:
        if len(result.windows) > shown:
            say(f"The last {shown}:")
        rows = [_row(window, result.band) for window in windows]
        headers = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
        print_table(headers, ([row[name] for name in headers] for row in rows))
        if any(not window.settled and names.COVERAGE in window.figures for window in windows):
            say("Figures of pending windows are provisional.")
        say(sensitivity_sentence(result.sensitivity))
    print_notes(result.notes)
    print_alerts(result)
    if result.run_id:
        say(f"Report: {result.url or result.run_id}")


def print_alerts(result: "MonitorResult") -> None:
    if result.dry_run:
        _print_timeline(result)
    resolved = [alert for alert in result.alerts if alert.state == "resolved"]
    if len(resolved) > _ALERTS_SHOWN:
        say(f"The report also has {counted(len(resolved) - _ALERTS_SHOWN, 'earlier resolved alert')}.")
    for alert in resolved[-_ALERTS_SHOWN:]:
        say(f"resolved {alert.kind} ({alert.severity}): {alert.message}")
    firing = [alert for alert in result.alerts if alert.state == "firing"]
    say(f"FIRING {firing[0].kind} ({firing[0].severity}): {result.message}" if firing else result.message)
    for alert in firing[1:_ALERTS_SHOWN]:
        say(f"FIRING {alert.kind} ({alert.severity}): {result.verdict.without_advice(alert)}")
    if len(firing) > _ALERTS_SHOWN:
        say(f"{counted(len(firing) - _ALERTS_SHOWN, 'more alert is', 'more alerts are')} firing.")
    if result.repair and result.repair.why != result.message:
        say(f"Repair: {result.repair.why}")
    for line in result.sent:
        say(f"Sent {line}.")


def _print_timeline(result: "MonitorResult") -> None:
    fired = len({each.alert.id for each in result.timeline})
    if not fired:
        say("No alert would have fired.")
        return
    say(f"{counted(fired, 'alert')} would have fired:")
    seen, rows = set[str](), []
    for each in result.timeline:
        alert = each.alert
        event = "ends" if alert.state == "resolved" else "changes" if alert.id in seen else "fires"
        where = "=".join(alert.segment) if alert.segment else "all rows"
        since = alert.since[:16].replace("T", " ")
        rows.append([f"{each.at:%Y-%m-%d %H:%M}", event, alert.kind, alert.severity, where, since])
        seen.add(alert.id)
    print_table(["when", "alert", "kind", "severity", "of", "trouble began"], rows)


def _row(window: "Window", band: tuple[float, float]) -> dict[str, str]:
    from mlflow_conformal.series.figures import window_mark

    cells = {
        header: form.format(window.metrics[name]) if name in window.metrics else "-"
        for header, (name, form) in _COLUMNS.items()
    }
    counts = {header: cells.pop(header) for header in ("rows", "labelled", "counted")}
    return {
        "window": _name(window),
        "step": str(window.step),
        **counts,
        window.rate: f"{window.figures[names.COVERAGE]:.1%}" if names.COVERAGE in window.figures else "-",
        "95% interval": _interval(window.figures),
        **cells,
        "mark": window_mark(window, band),
        "alert": window.state if window.state in ("under", "over") else "-",
    }


def _interval(metrics: Mapping[str, float]) -> str:
    if names.COVERAGE not in metrics:
        return "-"
    return between((metrics[names.COVERAGE_LOW], metrics[names.COVERAGE_HIGH]))


def _name(window: "Window") -> str:
    if window.start is None:
        return "-"
    whole_days = not any(time and (time.hour or time.minute) for time in (window.start, window.end))
    return f"{window.start:%Y-%m-%d}" if whole_days else f"{window.start:%Y-%m-%d %H:%M}"
