"""Monitoring jobs in real processes, to be killed or raced.

Starting Python and MLflow takes seconds, so one worker process does so once and forks a child for each
job. The worker has no threads, and closes its database connections before it forks.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sqlite3
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import mlflow
import sqlalchemy

from mlflow_conformal import flavor
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.notify import Channel
from mlflow_conformal.pages import showing
from mlflow_conformal.store.catalog import PREFIX_VARIABLE
from tests.support.histories import Watched, calibrated, days

WRITES = (
    "create_experiment",
    "create_run",
    "set_terminated",
    "delete_run",
    "log_param",
    "log_artifacts",
    "log_batch",
    "set_tag",
    "set_experiment_tag",
    "set_model_version_tag",
    "delete_model_version_tag",
    "update_model_version",
    "set_registered_model_tag",
    "update_registered_model",
)
_OTHER_WRITES = ((Channel, "send"), (Ledger, "put"), (Ledger, "delete"))
_ENGINES = set()


@dataclass(frozen=True)
class Task:
    """A job on the first ``days`` of the stream."""

    model: Watched
    days: int
    keywords: dict = field(default_factory=dict)

    def run(self):
        return self.model.monitor(days(self.days), **self.keywords)


@contextlib.contextmanager
def without_pictures():
    """Log figures in place of the two PNGs, which take a quarter of a job's time and have their own tests."""
    with mock.patch.multiple(
        showing,
        coverage_png=lambda view: ascii([each.state for each in view.windows]),
        reliability_png=lambda recent: ascii(recent.summary.total),
    ):
        yield


@contextlib.contextmanager
def lightened():
    """Spare a job most of its time: it gets the model from memory, and draws no pictures."""
    with (
        mock.patch.object(flavor, "load_spec", return_value=calibrated().spec),
        mock.patch.object(flavor, "load_model", return_value=calibrated()),
        without_pictures(),
    ):
        yield


@contextlib.contextmanager
def before_each_write(hook):
    """Call ``hook`` with the name of each write to the store, a ledger or a webhook, just before it."""

    def hooked(name, write):
        def call(*arguments, **keywords):
            hook(name)
            return write(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in (*((mlflow.MlflowClient, name) for name in WRITES), *_OTHER_WRITES):
            stack.enter_context(mock.patch.object(owner, name, hooked(name, getattr(owner, name))))
        yield


class Worker:
    """Runs the functions below, against the store and prefix that the test is using."""

    def __init__(self):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _watch_databases)

    def __call__(self, function, *arguments):
        place = mlflow.get_tracking_uri(), os.environ.get(PREFIX_VARIABLE, "conformal"), Path.cwd()
        return self.pool.submit(_in_place, *place, function, arguments).result(timeout=600)


def _watch_databases():
    sqlalchemy.event.listen(sqlalchemy.Engine, "engine_connect", lambda used: _ENGINES.add(used.engine))
    sqlalchemy.event.listen(sqlalchemy.Engine, "connect", _skip_syncs)


def _skip_syncs(connection, record):
    """They are slow, and guard against the death of a machine, not of a process."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


def _in_place(store, prefix, folder, function, arguments):
    os.chdir(folder)
    os.environ[PREFIX_VARIABLE] = prefix
    mlflow.set_tracking_uri(store)
    mlflow.set_registry_uri(store)
    with lightened():
        return function(*arguments)


def undisturbed(task):
    """Run a job to its end, and return the names of its writes."""
    writes = []
    with before_each_write(writes.append):
        task.run()
    return writes


def killed(task, write, delay=None):
    """SIGKILL a job just before one of its writes, or ``delay`` seconds into it. Returns the exit code."""

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        writes, timer = [], threading.Timer(delay, die)

        def count(name):
            if len(writes) == write:
                die() if delay is None else timer.start()
            writes.append(name)

        with before_each_write(count):
            task.run()
        timer.join()

    return _wait(_fork(doomed))


def together(tasks):
    """Run jobs that all wait for each other just before their first write. Returns their exit codes."""
    barrier = multiprocessing.get_context("fork").Barrier(len(tasks))

    def race(task):
        waiting = [barrier]
        try:
            with before_each_write(lambda name: waiting and waiting.pop().wait(timeout=240)):
                task.run()
        finally:
            if waiting:
                barrier.abort()

    return [_wait(child) for child in [_fork(race, task) for task in tasks]]


def _fork(function, *arguments):
    for engine in _ENGINES:
        engine.dispose()
    # Or each child's garbage collector would copy all of the worker's memory.
    gc.freeze()
    if child := os.fork():
        return child
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
