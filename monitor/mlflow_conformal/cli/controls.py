"""The commands ``silence``, ``retire`` and ``history``."""

from typing import Annotated, Any

import typer
from typer import Option

from mlflow_conformal import names
from mlflow_conformal.cli.flags import Json, ModelUri, Name, Output, with_flags
from mlflow_conformal.cli.output import complain, print_json, print_notes, print_rows, say
from mlflow_conformal.options.monitoring import RetireOptions, SilenceOptions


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
    model_uri: ModelUri,
    stream: Annotated[
        str, Option(help="The stream that the jobs were given.", metavar="NAME")
    ] = names.DEFAULT_STREAM,
    output: Output = None,
    json: Json = False,
) -> None:
    """Write the windows of a version, or of all that have held an alias, with every metric."""
    from mlflow_conformal.monitoring.window_history import history as read_history

    frame = read_history(model_uri, stream=stream)
    print_rows([frame], "window", output, {"model": model_uri, "stream": stream}, json=json)
