"""Tasks in a few processes, with their results in order.

Processes and not threads, since MLflow keeps its settings in the environment, as Python does its warnings
filters, and since only a process can be ended when it stalls.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

from mlflow_conformal import watchdog

T = TypeVar("T")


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
