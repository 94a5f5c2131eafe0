"""Small monitoring jobs, whose cost is in their start, their windows and the store."""

import sys
from functools import partial
from pathlib import Path

import mlflow_conformal as mc
from tests.benchmarks.measuring import (
    faster,
    medians,
    process,
    time_ratio,
    timed,
)
from tests.benchmarks.workload import COMMAND, calibration_rows, traffic


def backfill(workload):
    days = workload.sized(100)
    path, (X, y) = workload.parquet(days * 1_000, days), calibration_rows("binary")
    X.assign(y=y).to_parquet(held_out := workload.folder / "calibration.parquet")
    (ours,) = medians([lambda: workload.monitor(path).seconds], 3)
    glued = process(sys.executable, Path(__file__).with_name("glued.py"), workload.model_file, held_out, path)
    work = f"Backfill, {days} daily windows of 1,000 rows"
    yield faster(work, ours, "glued from MAPIE, Evidently and others", glued.seconds)


def history(workload):
    def adding_a_day(recorded, per_day=200):
        job = partial(mc.monitor, workload.model_uri, time="time", stream=workload.new_stream())
        job(traffic(0, recorded * per_day, per_day))
        days = iter([traffic((recorded + day) * per_day, per_day, per_day) for day in range(7)])
        return lambda: timed(partial(job, next(days)))

    many = workload.sized(2_000)
    late, early = medians([adding_a_day(many), adding_a_day(10)], 7)
    yield time_ratio(f"One new window after {many:,}", late, "after 10", early)


def help_text(workload):
    commands = ((COMMAND, "--help"), (sys.executable, "-c", "import mlflow"))
    ours, theirs = medians([lambda each=each: process(*each).seconds for each in commands], 5)
    yield time_ratio("`--help`", ours, "`import mlflow`", theirs)


ROWS = {"backfill": backfill, "history": history, "help": help_text}
