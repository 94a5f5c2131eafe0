"""The command ``status``."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mlflow_conformal import names
from mlflow_conformal.cli.flags import Json
from mlflow_conformal.cli.output import complain, print_json, print_notes, print_table, say
from mlflow_conformal.errors import InputError
from mlflow_conformal.text import between, describe_duration, percent

if TYPE_CHECKING:
    from mlflow_conformal.monitoring.fleet import MonitorStatus, Overview

_HEADERS = ("model", "status", "verdict", "coverage", "95% interval", "period", "last run", "firing")


def status(
    name: Annotated[str | None, Argument(help="A registered model. Default: all.")] = None,
    as_of: Annotated[str | None, Option(help="Act as if it were this time.", metavar="TIME")] = None,
    update_tags: Annotated[
        bool, Option("--update-tags", help="Also write what is found to the models' tags and pages.")
    ] = False,
    prometheus: Annotated[bool, Option("--prometheus", help="Print metrics for Prometheus.")] = False,
    json: Json = False,
) -> None:
    """Show each monitored model, and whether its monitor still runs."""
    if json and prometheus:
        raise InputError("--json and --prometheus are two forms of the output, got both. Give one.")
    if as_of and update_tags:
        raise InputError("--update-tags writes how things stand now, so it cannot go with --as-of.")
    from mlflow_conformal.monitoring.fleet import read_status
    from mlflow_conformal.sources import parse_time

    now = parse_time(as_of, timezone=None, setting="as_of") if as_of else datetime.now(UTC)
    overview = read_status(name, now, update_tags=update_tags)
    if prometheus:
        from mlflow_conformal.monitoring.prometheus import exposition

        # As bytes, since the format is UTF-8 with bare line feeds on every system.
        typer.echo(exposition(overview, now), nl=False)
        for note in overview.notes:
            complain(f"Note: {note}")
        # Judging is left to Prometheus' rules, so that an alert cannot keep a script from publishing it.
        raise typer.Exit(4 if any(each.status == "missing" for each in overview.monitors) else 0)
    if json:
        print_json(overview.to_dict())
    else:
        _print_overview(overview)
    raise typer.Exit(overview.exit_code)


def titled(model: str, stream: str) -> str:
    return model if stream == names.DEFAULT_STREAM else f"{model} ({stream})"


def _print_overview(overview: "Overview") -> None:
    from mlflow_conformal.store.connection import store_name

    if overview.monitors:
        print_table(_HEADERS, map(_row, overview.monitors))
    else:
        say(f"Nothing is monitored yet in {store_name()}. Start with `mlflow-conformal monitor`.")
    current = [each for each in overview.monitors if each.status != "replaced"]
    for each in current:
        # The table cannot explain a shortfall that has no alert, nor name a segment.
        is_short = each.verdict and each.verdict.tone == "warning" and not each.alerts
        if each.verdict and (is_short or (each.alerts and each.alerts[0].segment)):
            say(each.verdict.sentence)
    for name, silences in {each.name: each.silences for each in current}.items():
        for silence in silences:
            say(f"Silenced: {name}. {silence.sentence()}")
    print_notes(overview.notes)
    for sentence in overview.bypassed:
        say(f"Warning: {sentence}")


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
