"""Many monitors from one file, each in a process that can be ended when it stalls.

Processes and not threads, since MLflow keeps its settings in the environment, as Python does its warnings
filters, and since only a process can be ended when it stalls.
"""

import contextlib
import multiprocessing
import os
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.monitoring import MonitorEntry
from mlflow_conformal.options.rows import declared
from mlflow_conformal.store.connection import without_secrets
from mlflow_conformal.validation import parse_options, settings_in, shown, unknown_keys

if TYPE_CHECKING:
    from mlflow_conformal.measure.chunks import Progress
    from mlflow_conformal.monitoring.result import MonitorResult

T = TypeVar("T")
_MONITORS_PER_WORKER = 4
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Task(Generic[T]):
    """Tasks with one ``key`` run in turn. ``if_ended`` makes a result from why a process stalled or died."""

    key: str
    run: Callable[[], T]
    if_ended: Callable[[str], T]


def in_parallel(
    tasks: Sequence[Task[T]], workers: int, stop: threading.Event, preload: Sequence[str], timeout: timedelta
) -> Iterator[T]:
    """Yield the result of each task that began before ``stop``. All workers share the modules ``preload``."""
    context, waiting = _context(preload), dict(enumerate(tasks))
    idle: list[_Worker] = []
    busy: dict[Any, tuple[_Worker, int]] = {}
    done: dict[int, T] = {}
    try:
        while busy or (waiting and not stop.is_set()):
            taken = {tasks[number].key for _, number in busy.values()}
            for number, task in list(waiting.items()):
                if len(busy) < workers and task.key not in taken and not stop.is_set():
                    worker = idle.pop() if idle else _Worker(context, timeout)
                    busy[worker.pipe] = worker, number
                    # If it has died meanwhile, reading its answer will say so.
                    with contextlib.suppress(OSError):
                        worker.pipe.send(waiting.pop(number).run)
                taken.add(task.key)
            for pipe in wait(list(busy)) if busy else ():
                worker, number = busy.pop(pipe)
                done[number], why_ended = worker.answer()
                if why_ended:
                    done[number] = tasks[number].if_ended(why_ended)
                else:
                    idle.append(worker)
            unfinished = min([*waiting, *(number for _, number in busy.values())], default=len(tasks))
            yield from (done.pop(number) for number in sorted(done) if number < unfinished)
        yield from (done[number] for number in sorted(done))
    finally:
        for worker in (*idle, *(each for each, _ in busy.values())):
            worker.end()


def _context(preload: Sequence[str]) -> Any:
    """A fork of this process would inherit its connections and locks, so a fresh one does the forking."""
    # Idle OpenMP threads would spin on the cores that other workers need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if os.name == "nt":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    return context


class _Worker:
    def __init__(self, context: Any, timeout: timedelta) -> None:
        self.pipe, theirs = context.Pipe()
        # A process that is killed cannot remove its own temporary files.
        self._scratch = tempfile.TemporaryDirectory(prefix="conformal-", ignore_cleanup_errors=True)
        self._process = context.Process(
            target=_work, args=(theirs, dict(os.environ), self._scratch.name, timeout)
        )
        self._process.start()
        theirs.close()

    def answer(self) -> tuple[Any, str]:
        """Return a task's result, or else why this worker has ended."""
        try:
            result, stalled = self.pipe.recv()
        except (EOFError, OSError):
            return None, f"Its process ended with code {self.end()}. If memory ran out, use fewer --workers."
        if stalled:
            self.end()
        return result, stalled

    def end(self) -> int:
        self._process.kill()
        self._process.join()
        self.pipe.close()
        self._scratch.cleanup()
        return int(self._process.exitcode)


def _work(pipe: Any, environment: Mapping[str, str], scratch: str, timeout: timedelta) -> None:
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = scratch
    # A terminal or a service manager signals every process, and it is for the parent to decide.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            run = pipe.recv()
            with watchdog.watching(timeout, lambda reason: pipe.send((None, reason))):
                result = run()
            pipe.send((result, ""))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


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
