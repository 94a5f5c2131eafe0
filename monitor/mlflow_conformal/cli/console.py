"""What every command shares: flags made from the options, and its text, JSON and progress."""

import functools
import inspect
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import declared, is_required
from mlflow_conformal.spellings import parse_duration
from mlflow_conformal.text import counted

if TYPE_CHECKING:
    import pandas as pd

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[-+]?[\d.,]+[%x]?|-?")
_COLOURS = {
    **dict.fromkeys(("ok", "pass", "resolved"), "green"),
    **dict.fromkeys(("alert", "under", "low", "fail", "critical", "stopped"), "red"),
    **dict.fromkeys(("over", "high", "pending", "insufficient", "warning"), "yellow"),
}
_SECONDS_BETWEEN_PIPED_UPDATES = 10
_SHOW_CURSOR = "\x1b[?25h"
Command = Callable[..., None]
Name = Annotated[str, Argument(help="The registered model's name.")]
ModelUri = Annotated[str, Argument(help="A model, such as models:/churn@champion or models:/churn/3.")]
Output = Annotated[
    Path | None, Option(help="A .csv, .tsv, .jsonl or .parquet file. Default: print CSV.", metavar="FILE")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Timeout = Annotated[str, Option(help="Give up after this long without progress.", metavar="SPAN")]
TIMEOUT = "10min"
# What most people need of each command that has many flags.
COMMON_FLAGS = {
    "train": ("target", "name", "time", "alpha", "promise", "positive", "drop"),
    "calibrate": ("target", "name", "time", "since", "alpha", "promise", "positive"),
    "monitor": ("time", "window", "labels", "id", "segment", "slack", "webhook", "repair", "dry_run"),
    "gate": ("alias", "target", "time", "policy", "dry_run", "override"),
    "predict": ("output", "keep", "alpha"),
}


def _inert(text: str) -> str:
    """Spell out control characters, with which a name in the data could drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str = "") -> None:
    typer.echo(_inert(text))


def complain(text: str) -> None:
    typer.echo(_inert(text), err=True)


def print_json(document: Mapping[str, object]) -> None:
    typer.echo(json.dumps(document, indent=2, allow_nan=False))


def print_error(text: str, code: int, *, json: bool) -> None:
    complain(f"Error: {text}")
    if json:
        print_json({"error": text, "exit_code": code})


def give_up(reason: str, *, json: bool) -> None:
    """End this process with an error, whatever its other threads are stuck in."""
    # What they are stuck in may be the output itself.
    threading.Timer(2, os._exit, [1]).start()
    if sys.__stderr__ and sys.__stderr__.isatty():
        print(_SHOW_CURSOR, file=sys.__stderr__)
    print_error(reason, 1, json=json)
    os._exit(1)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"Note: {note}")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, one line per row. States are coloured on a terminal and plain when piped."""
    from rich.cells import cell_len

    lines = [[" ".join(_inert(str(cell)).split()) for cell in row] for row in (headers, *rows)]
    columns = list(zip(*lines, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    numeric = [all(_NUMBER.fullmatch(cell) for cell in column[1:]) for column in columns]
    for number, line in enumerate(lines):
        cells = []
        for cell, width, right in zip(line, widths, numeric, strict=True):
            gap = " " * (width - cell_len(cell))
            if number == 0 or cell in _COLOURS:
                cell = typer.style(cell, fg=_COLOURS.get(cell), bold=number == 0)
            cells.append(gap + cell if right else cell + gap)
        typer.echo("  ".join(cells).rstrip())


def print_rows(
    frames: Iterable["pd.DataFrame"], noun: str, output: Path | None, about: Mapping[str, str], *, json: bool
) -> None:
    """Write rows to ``output``, or else print them: as CSV, or in one JSON document with ``about``."""
    from mlflow_conformal.sources import write_csv, write_table

    if output is not None:
        rows = write_table(frames, output)
        if json:
            print_json({**about, "rows": rows, "output": str(output)})
        else:
            say(f"Wrote {counted(rows, noun)} to {output}.")
    elif json:
        records = [record for frame in frames for record in _records(frame)]
        print_json({**about, "rows": len(records), f"{noun}s": records})
    else:
        write_csv(frames, sys.stdout)


def _records(frame: "pd.DataFrame") -> Any:
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    text = json.dumps(records, default=lambda cell: cell.isoformat() if isinstance(cell, date) else str(cell))
    # JSON has no infinity, so a bound that does not exist is null.
    return json.loads(text, parse_constant=lambda name: None)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Give a function that shows what is going on: a spinner, or a line now and then when piped."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("Starting") as status:

            def spin(text: str) -> None:
                watchdog.progressed(text)
                status.update(Text(_inert(text)))

            yield spin
        return
    shown = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown
        watchdog.progressed(text)
        if time.monotonic() - shown >= _SECONDS_BETWEEN_PIPED_UPDATES:
            shown = time.monotonic()
            complain(text)

    yield show


class CommonFlagsFirst(TyperCommand):
    """A command whose help leads with its ``COMMON_FLAGS``."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        given = self.get_params(ctx)
        flags = {each.name: each for each in given if each.param_type_name == "option"}
        common = [flags.pop(name) for name in COMMON_FLAGS.get(self.name or "", ()) if name in flags]
        sections = {
            "Arguments": [each for each in given if each.param_type_name == "argument"],
            "Common options": common,
            "Other options" if common else "Options": list(flags.values()),
        }
        for title, parameters in sections.items():
            if records := [record for each in parameters if (record := each.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


def with_timeout(command: Command) -> Command:
    """Run a command under the watchdog, unless it takes ``timeout`` and applies that itself."""
    own = inspect.signature(command).parameters
    if "timeout" in own:
        return command

    @functools.wraps(command)
    def run(*, timeout: str, **values: Any) -> None:
        on_stall = functools.partial(give_up, json=bool(values.get("json")))
        with watchdog.watching(span_of_a_second_or_more(timeout, "timeout"), on_stall):
            command(**values)

    flag = inspect.Parameter("timeout", inspect.Parameter.KEYWORD_ONLY, default=TIMEOUT, annotation=Timeout)
    return _taking(run, [*own.values(), flag])


def span_of_a_second_or_more(text: str, setting: str) -> timedelta:
    if (span := parse_duration(text, setting)) < timedelta(seconds=1):
        raise InputError(f"{setting} must be a second or more, got {text!r}. Try 1h.")
    return span


def with_flags(*groups: type, unfilled: type | None = None) -> Callable[[Command], Command]:
    """Give a command a flag for each option of the groups. Those that were given reach it as ``**flags``.

    The defaults of the group ``unfilled`` are left out, where the command takes them from a file or a model.
    """
    options = {each.name: each for group in groups for each in declared(group)}

    def with_these(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            flags = {name: values.pop(name) for name in options}
            given = {name: _value(options[name], each) for name, each in flags.items() if each is not None}
            command(**values, **given)

        own = list(inspect.signature(command).parameters.values())[:-1]
        first = sum(each.kind is not each.KEYWORD_ONLY for each in own)
        made = [_parameter(each, group is not unfilled) for group in groups for each in declared(group)]
        return _taking(run, [*own[:first], *made, *own[first:]])

    return with_these


def _taking(command: Command, parameters: list[inspect.Parameter]) -> Command:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameter(option: Field[Any], defaults: bool) -> inspect.Parameter:
    """Every value stays text, so that a bad one gets the same message as in Python and YAML."""
    flag, about = f"--{option.name.replace('_', '-')}", option.metadata
    kinds = {get_origin(each) or each for each in (option.type, *get_args(option.type))}
    kind: Any = bool if bool in kinds else list[str] if kinds & {tuple, Mapping} else str
    default = option.default if defaults and isinstance(option.default, str | int | float) else None
    if kind is bool and default is not False:
        flag = f"{flag}/--no-{flag[2:]}"
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if is_required(option) else default,
        annotation=Annotated[kind | None, Option(flag, help=about["help"], metavar=about["metavar"])],
    )


def _value(option: Field[Any], value: Any) -> Any:
    if get_origin(option.type) is not Mapping:
        return value
    for each in value:
        if "=" not in each:
            flag = option.name.replace("_", "-")
            raise InputError(f"--{flag} takes NAME=VALUE, got {each!r}. {option.metadata['remedy']}")
    return dict(each.split("=", 1) for each in value)
