"""Text for the terminal: results on standard output, progress and errors on standard error."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from mlflow_conformal import watchdog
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
