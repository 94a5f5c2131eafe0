"""What counts as progress, and what a stall is called."""

import threading
import time
from datetime import timedelta

from mlflow_conformal import watchdog

TIMEOUT = timedelta(seconds=0.5)


def reasons(job):
    """Run a job that is given an event, which a stall sets. Return what the watchdog said."""
    said, stall = [], threading.Event()
    with watchdog.watching(TIMEOUT, lambda reason: (said.append(reason), stall.set())):
        job(stall)
    return said


def test_a_stall_names_the_innermost_wait():
    def job(stall):
        with watchdog.waiting_for("the store"), watchdog.waiting_for("the bucket"):
            stall.wait(60)

    (reason,) = reasons(job)
    assert reason.startswith("No progress for 0.5 s while waiting for the bucket. ")


def test_a_stall_outside_any_wait_names_the_last_step():
    def job(stall):
        watchdog.progressed("Loading churn v1")
        with watchdog.waiting_for("the store"):
            pass
        stall.wait(60)

    (reason,) = reasons(job)
    assert "after the step 'Loading churn v1'" in reason


def test_slow_items_are_progress_until_one_does_not_come():
    def job(stall):
        def items():
            for number in range(12):
                yield stall.wait(0.1) or number
            stall.wait(60)

        assert list(watchdog.awaited(items(), "the table")) == list(range(12))

    (reason,) = reasons(job)
    assert "waiting for the table" in reason


def test_a_long_computation_and_work_elsewhere_are_never_cut():
    def job(stall):
        until = time.monotonic() + 1.2
        while time.monotonic() < until:
            sum(range(10_000))
        with watchdog.waiting_for(None):
            stall.wait(1.2)

    assert reasons(job) == []
