"""Many monitors at once."""

import json
import os
import re
import signal
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

from mlflow_conformal.monitoring.schedule import Task, in_parallel
from tests.support.histories import days, watched
from tests.support.monitored import command
from tests.support.receiver import receiving
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
PRELOAD = ["mlflow_conformal.cli.worker_start"]
LONG = timedelta(minutes=10)


def task(key, function, *arguments):
    return Task(key, partial(function, *arguments), lambda reason: reason.partition(".")[0])


def test_tasks_overlap_and_come_back_in_order_and_one_that_is_killed_stops_no_other(tmp_path):
    # The first task can end only once the last has begun.
    tasks = [
        task("a", eventually, (tmp_path / "last").exists),
        task("b", signal.raise_signal, signal.SIGKILL),
        task("a", (tmp_path / "last").exists),
        *(task(str(number), os.getpid) for number in range(6)),
        task("c", (tmp_path / "last").write_text, "done"),
    ]
    first, killed, in_turn, *processes, last = in_parallel(tasks, 2, threading.Event(), PRELOAD, LONG)
    assert (first, killed, in_turn, last) == (None, "Its process ended with code -9", True, 4)
    assert len(set(processes)) == 1
    with pytest.raises(ProcessLookupError):
        os.kill(processes[0], 0)


def test_after_a_stop_the_tasks_under_way_finish_and_no_other_begins():
    stop, results = threading.Event(), []
    tasks = [task("a", abs, -1), task("b", time.sleep, 2), *(task("b", abs, -2) for _ in range(3))]
    for result in in_parallel(tasks, 2, stop, PRELOAD, LONG):
        stop.set()
        results.append(result)
    assert results == [1, None]


def test_workers_change_no_result_no_order_and_no_notice(store, capsys, monkeypatch):
    days(2).to_csv("bad.csv")
    days(2, bad=()).to_csv("good.csv")
    monkeypatch.setenv("ROWS", "good.csv")

    def run(workers):
        first, second = watched(), watched()
        monitors = [
            {"model": first.uri, "data": "bad.csv"},
            {"model": first.uri, "data": "env:ROWS", "stream": "other"},
            {"model": "models:/absent/1", "data": "good.csv"},
            {"model": second.uri, "data": "bad.csv"},
        ]
        with receiving() as receiver:
            defaults = {"target": "y", "time": "at", "as_of": "2026-03-04", "webhook": receiver.url}
            Path("monitors.yaml").write_text(json.dumps({"defaults": defaults, "monitors": monitors}))
            code, out, _ = command(capsys, "run", "monitors.yaml", "--workers", workers, "--json")
        document = json.loads(out)
        document["monitors"][2]["error"] = document["monitors"][2]["error"].partition(".")[0]
        notices = sorted(receiver.documents, key=lambda each: each["model"] != first.uri)
        text = json.dumps([code, document, notices]).replace(first.name, "A").replace(second.name, "B")
        return json.loads(re.sub(r"(?<![.\d])[0-9a-f]{12,}|experiments/\d+|127\.0\.0\.1:\d+", "ID", text))

    code, document, notices = in_turn = run(1)
    assert (code, [each["exit_code"] for each in document["monitors"]], len(notices)) == (2, [3, 0, 2, 3], 2)
    assert run(3) == in_turn
