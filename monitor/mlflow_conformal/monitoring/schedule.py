"""Many monitors from one file, once or on a schedule."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.monitoring.workers import Task, in_parallel
from mlflow_conformal.options.declaring import declared
from mlflow_conformal.options.monitoring import MonitorEntry
from mlflow_conformal.settings_file import settings_in
from mlflow_conformal.store.faults import without_secrets
from mlflow_conformal.validation import parse_options, shown, unknown_keys

if TYPE_CHECKING:
    from mlflow_conformal.measure.chunks import Progress
    from mlflow_conformal.monitoring.result import MonitorResult

_MONITORS_PER_WORKER = 4
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Outcome:
    """How one monitor's pass ended: with a ``result``, or with an ``error``."""

    model: str
    stream: str
    exit_code: int
    result: "MonitorResult | None" = None
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        if self.result is not None:
            return self.result.to_dict()
        return {
            "model": self.model,
            "stream": self.stream,
            "status": "error",
            "exit_code": self.exit_code,
            "error": self.error,
        }


def load_monitors(path: Path) -> list[MonitorEntry]:
    """Return each of a file's ``monitors``, with the ``defaults`` that it does not set itself."""
    with settings_in(path) as document:
        defaults, monitors = _mapping(document.get("defaults", {}), "defaults"), document.get("monitors")
        keys = [each.name for each in declared(MonitorEntry)]
        faults = unknown_keys(document, ["defaults", "monitors"])
        if faults := faults or [f"defaults.{each}" for each in unknown_keys(defaults, keys)]:
            raise InputError(faults[0])
        if not (isinstance(monitors, list) and monitors):
            raise InputError("monitors must list one monitor or more. Give each a model and its data.")
        entries: dict[tuple[str, str], MonitorEntry] = {}
        for number, each in enumerate(monitors):
            where = f"monitors[{number}]"
            entry = parse_options(MonitorEntry, defaults | _mapping(each, where), where)
            if (series := (entry.model, entry.options.windows.stream)) in entries:
                raise InputError(
                    f"monitors[{list(entries).index(series)}] and {where} would write to one series. "
                    "Give each its own stream."
                )
            entries[series] = entry
    return list(entries.values())


def _mapping(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} must be keys with values, got {shown(value)}. Check its indents.")
    return value


def run_pass(
    entries: list[MonitorEntry],
    folder: Path,
    every: timedelta | None,
    progress: "Progress",
    *,
    workers: int | None,
    timeout: timedelta,
    stop: threading.Event,
    preload: Sequence[str],
) -> Iterator[Outcome]:
    """Run each monitor once, ``workers`` at a time, and yield the outcomes in order, until told to ``stop``.

    Paths are relative to ``folder``. A monitor that fails, or stalls for ``timeout``, stops no other.
    """
    # The monitors of one model write to the same pages, and may even mean the same series.
    keys = [re.split("[/@]", entry.model.removeprefix("models:/"))[0].lower() for entry in entries]
    workers = workers or _default_workers(entries)
    tasks = [
        Task(key, partial(_run, entry, folder, every), partial(_failed, entry, 1))
        for key, entry in zip(keys, entries, strict=True)
    ]
    for number, outcome in enumerate(in_parallel(tasks, workers, stop, preload, timeout), 1):
        progress(f"{number:,} of {len(entries):,} monitors are done")
        yield outcome


def _default_workers(entries: list[MonitorEntry]) -> int:
    """Each worker takes the memory of a job, and would start a Spark of its own."""
    if any(entry.data.startswith("spark:") for entry in entries):
        return 1
    return min(max(len(entries) // _MONITORS_PER_WORKER, 1), _MOST_WORKERS)


def _run(entry: MonitorEntry, folder: Path, every: timedelta | None) -> Outcome:
    # Imported late, so that the workers can start while this process still has MLflow to load.
    from mlflow_conformal.monitoring.job import run_monitor

    options = entry.options
    try:
        if ledger := options.ledger.ledger:
            options = replace(options, ledger=replace(options.ledger, ledger=_located(ledger, folder)))
        if labels := options.labels.labels:
            options = replace(options, labels=replace(options.labels, labels=_located(labels, folder)))
        data = _located(entry.data, folder)
        result = run_monitor(entry.model, data, options, every=every, progress=watchdog.progressed)
    except InputError as error:
        return _failed(entry, 2, str(error))
    except Exception as error:
        cause = str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {error}"
        return _failed(entry, 1, without_secrets(cause))
    return Outcome(entry.model, options.windows.stream, result.exit_code, result)


def _failed(entry: MonitorEntry, exit_code: int, error: str) -> Outcome:
    return Outcome(entry.model, entry.options.windows.stream, exit_code, error=error)


def _located(data: str, folder: Path) -> str:
    if data.startswith("env:"):
        if not (value := os.environ.get(data.removeprefix("env:"))):
            raise InputError(f"{data} names a variable that is not set. Set it to the data's path or URL.")
        return value
    return data if "://" in data or data.startswith("spark:") else str(folder / Path(data).expanduser())


def worst_exit_code(outcomes: list[Outcome]) -> int:
    """A job that was not done outranks an alert, which a scheduler may rightly take as success."""
    return min((each.exit_code for each in outcomes if each.exit_code), default=0)
