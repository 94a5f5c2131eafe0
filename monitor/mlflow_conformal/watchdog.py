"""The one limit on waiting: a command that makes no progress ends, and names what it waited for.

Progress is a wait that begins or ends, a step that is announced, or work on the processor. So a long
computation needs no call here, and neither a retry nor a server that drips bytes keeps a job alive.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")

# A process that computes for this share of the timeout is working. Retries and idle threads take far less.
_WORKING_SHARE = 0.02
_LOOKS_PER_TIMEOUT = 20


@dataclass
class _Activity:
    """What this process is doing, in any of its threads. A wait of None is one that is not watched."""

    moves: int = 0
    step: str = ""
    waits: list[str | None] = field(default_factory=list)


_activity = _Activity()


def progressed(step: str) -> None:
    """Count a step as progress. It is named if the job then stalls outside any ``waiting_for``."""
    _activity.moves += 1
    _activity.step = step


@contextmanager
def waiting_for(what: str | None) -> Iterator[None]:
    """Name what a block may wait for, such as ``the database at HOST``. It must hold no secret.

    None is for work elsewhere that cannot be seen from here, as on Spark. That is never cut.
    """
    _activity.moves += 1
    _activity.waits.append(what)
    try:
        yield
    finally:
        _activity.moves += 1
        _activity.waits.remove(what)


def awaited(items: Iterable[T], what: str) -> Iterator[T]:
    """Yield the items, each of which is waited for under the name ``what`` and counts as progress."""
    with waiting_for(what):
        remaining = iter(items)
    while True:
        try:
            with waiting_for(what):
                item = next(remaining)
        except StopIteration:
            return
        yield item


@contextmanager
def watching(timeout: timedelta, on_stall: Callable[[str], object]) -> Iterator[None]:
    """If the block makes no progress for ``timeout``, call ``on_stall`` with the reason, in another thread.

    It must end the process, since a call that is stuck in a database driver cannot be interrupted.
    """
    done, _activity.step = threading.Event(), ""
    thread = threading.Thread(target=_watch, args=(timeout, on_stall, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _watch(timeout: timedelta, on_stall: Callable[[str], object], done: threading.Event) -> None:
    seconds = timeout.total_seconds()
    moves, worked, idle_looks = _activity.moves, time.process_time(), 0
    # Looks are counted, not seconds, so that a process that was suspended is not cut as it wakes.
    while not done.wait(seconds / _LOOKS_PER_TIMEOUT):
        waits, idle_looks = list(_activity.waits), idle_looks + 1
        is_working = time.process_time() - worked >= _WORKING_SHARE * seconds
        if is_working or _activity.moves != moves or None in waits:
            moves, worked, idle_looks = _activity.moves, time.process_time(), 0
        elif idle_looks == _LOOKS_PER_TIMEOUT:
            on_stall(stalled(timeout, waits[-1] if waits else None))
            return


def stalled(timeout: timedelta, what: str | None) -> str:
    """Say that a job is given up, and why.

    >>> stalled(timedelta(minutes=10), "the database at db:5432")[:64]
    'No progress for 600 s while waiting for the database at db:5432.'
    """
    step = f" after the step {_activity.step!r}" if _activity.step else ""
    return (
        f"No progress for {timeout.total_seconds():,g} s{f' while waiting for {what}' if what else step}. "
        "It is safe to run the job again; if that is only slow, give a longer --timeout."
    )
