"""The commands ``silence``, ``retire`` and ``history``, and a dry run's result as text."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mlflow_conformal import names
from mlflow_conformal.cli.flags import Json, with_flags
from mlflow_conformal.cli.output import complain, print_json, print_notes, print_table, say
from mlflow_conformal.options.monitoring import RetireOptions, SilenceOptions
from mlflow_conformal.text import counted

if TYPE_CHECKING:
    from mlflow_conformal.monitoring.result import MonitorResult

Name = Annotated[str, Argument(help="The registered model's name.")]


@with_flags(SilenceOptions)
def silence(name: Name, *, json: Json = False, **flags: Any) -> None:
    """Hold back a model's notices until a time. Its status and exit codes stay true."""
    from mlflow_conformal.monitoring.silencing import silence as run_silence

    result = run_silence(name, **flags)
    if json:
        print_json(result.to_dict())
        return
    say(result.message)
    for each in result.silences:
        if (sentence := each.sentence(flags.get("timezone", "UTC"))) not in result.message:
            say(f"In force: {sentence}")
    if result.silences:
        say("An alert that still fires is sent by the first job after its silence.")
    print_notes(result.notes)


@with_flags(RetireOptions)
def retire(name: Name, *, json: Json = False, **flags: Any) -> None:
    """End a model's monitoring, and resolve its open incidents."""
    from mlflow_conformal.monitoring.retiring import run_retire
    from mlflow_conformal.validation import parse_options

    result = run_retire(name, parse_options(RetireOptions, flags))
    if json:
        print_json(result.to_dict())
    else:
        say(result.message)
        for line in result.sent:
            say(f"Sent {line}.")
        print_notes(result.notes)
    for failure in (*result.undelivered, *result.still_open):
        complain(f"Error: {failure}")
    if result.exit_code:
        complain("The retirement is recorded. Repeat this command, or let one more scheduled job run.")
    raise typer.Exit(result.exit_code)


def history(
    model_uri: Annotated[str, Argument(help="Such as models:/churn@champion or models:/churn/3.")],
    stream: Annotated[
        str, Option(help="The stream that the jobs were given.", metavar="NAME")
    ] = names.DEFAULT_STREAM,
    output: Annotated[
        Path | None, Option(help="A .csv, .tsv, .jsonl or .parquet file. Default: print CSV.", metavar="FILE")
    ] = None,
    json: Json = False,
) -> None:
    """Write the windows of a version, or of all that have held an alias, with every metric."""
    from mlflow_conformal.monitoring.window_history import history as read_history
    from mlflow_conformal.sources import write_csv, write_table

    frame = read_history(model_uri, stream=stream)
    about = {"model": model_uri, "stream": stream, "rows": len(frame)}
    if output is not None:
        write_table([frame], output)
    if json and output is not None:
        print_json({**about, "output": str(output)})
    elif json:
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
        times = (
            {name: each[name] and each[name].isoformat() for name in ("start", "end")} for each in records
        )
        print_json({**about, "windows": [each | own for each, own in zip(records, times, strict=True)]})
    elif output is not None:
        say(f"Wrote {counted(len(frame), 'window')} to {output}.")
    else:
        write_csv([frame], sys.stdout)


def print_timeline(result: "MonitorResult") -> None:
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
