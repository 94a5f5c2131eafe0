"""Small monitoring jobs, whose cost is in their start, their windows and the store."""

import json
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median

import mlflow

import mlflow_conformal as mc
from tests.benchmarks.measuring import (
    Row,
    cost_ratio,
    faster,
    medians,
    process,
    rate,
    time_ratio,
    timed,
)
from tests.benchmarks.workload import COMMAND, START, calibration_rows, conformal, traffic
from tests.support.relay import requests_of
from tests.support.stores import running_server, using_store

_LIBRARIES_ALONE = """
import sys, mlflow, xgboost
mlflow.MlflowClient().get_model_version("bench", "1")
xgboost.XGBClassifier().load_model(sys.argv[1])
"""


def start(workload):
    """The whole process, beside one that only imports MLflow and XGBoost, asks the store for the version and
    loads the base model. Median of 3.
    """
    path = workload.parquet(1_000, 1)
    ours, least = medians(
        [
            lambda: workload.monitor(path).seconds,
            lambda: process(sys.executable, "-c", _LIBRARIES_ALONE, workload.model_file).seconds,
        ],
        3,
    )
    yield time_ratio("`monitor`, 1,000 rows", ours, "starting MLflow and XGBoost", least)


def backfill(workload):
    """The whole process. The [glued job](../tests/benchmarks/glued.py) predicts once, then logs metrics, a
    plot and Evidently's report for each window. We log a curve for each window and one report for all. Median
    of 3; the glued job and the long backfill run once.
    """
    days = workload.sized(100)
    path, (X, y) = workload.parquet(days * 1_000, days), calibration_rows("binary")
    X.assign(y=y).to_parquet(held_out := workload.folder / "calibration.parquet")
    ours = sorted((workload.monitor(path) for _ in range(3)), key=lambda cost: cost.seconds)[1]
    glued = process(sys.executable, Path(__file__).with_name("glued.py"), workload.model_file, held_out, path)
    work = f"Backfill, {days} daily windows of 1,000 rows"
    yield faster(work, ours.seconds, "glued from MAPIE, Evidently and others", glued.seconds)
    longer = workload.monitor(workload.parquet(days * 10_000, days * 10))
    yield cost_ratio(f"Backfill, {days * 10:,} windows", longer, f"{days} windows", ours)


def monitors(workload):
    """The whole `run` process, whose monitors each get a day of 1,000 rows. Memory is that of its largest
    process. One run each.
    """

    def run(count):
        job = {"model": workload.model_uri, "data": str(workload.parquet(1_000, 1)), "time": "time"}
        entries = [{**job, "window": "1d", "stream": workload.new_stream()} for _ in range(count)]
        (path := workload.folder / "monitors.yaml").write_text(json.dumps({"monitors": entries}))
        return process(COMMAND, "run", path)

    few = workload.sized(5)
    yield cost_ratio(f"`run`, {few * 10} monitors", run(few * 10), f"{few} monitors", run(few))


def history(workload):
    """`mc.monitor` on a day of 200 rows, with no start-up to hide the difference. Median of 7."""

    def adding_a_day(recorded, per_day=200):
        job = partial(mc.monitor, workload.model_uri, time="time", stream=workload.new_stream())
        job(traffic(0, recorded * per_day, per_day))
        days = iter([traffic((recorded + day) * per_day, per_day, per_day) for day in range(7)])
        return lambda: timed(partial(job, next(days)))

    many = workload.sized(2_000)
    late, early = medians([adding_a_day(many), adding_a_day(10)], 7)
    yield time_ratio(f"One new window after {many:,}", late, "after 10", early)


def calls(workload):
    """Every HTTP request, for artifacts too, that `mc.monitor` sends to a real MLflow server. It follows an
    alias and brings 1,000 labelled rows a day. A job that changes the model's verdict also rewrites the
    model's tag and description.
    """
    (folder := workload.folder / "server").mkdir()
    days, counts = max(workload.sized(100), 10), []
    with running_server(f"sqlite:///{folder / 'mlflow.db'}", folder) as server:
        with using_store(server):
            mc.log_model(conformal("binary"), name="model", registered_model_name="daily")
            mlflow.MlflowClient().set_registered_model_alias("daily", "champion", "1")
        for day in range(days):
            rows, morning = traffic(day * 1_000, 1_000, 1_000), START + timedelta(days=day + 1, hours=6)
            job = partial(mc.monitor, "models:/daily@champion", rows, time="time", as_of=morning)
            counts.append(len(requests_of(server, job)))
    work, late, early = "A daily job: calls to the store", median(counts[-9:]), median(counts[1:10])
    ratio = f"{late / early:.2f}x the calls"
    yield Row(f"{work}, the median of days {days - 8} to {days}", str(late), f"days 2 to 10: {early}", ratio)
    more = sum(each > early for each in counts[1:])
    yield Row(
        f"{work} on the {more} days with more", f"up to {max(counts[1:])}", f"the first job: {counts[0]}"
    )


def daily_ledger(workload):
    """`mc.monitor` with a ledger in a folder. It predicts and keeps a day's rows, and settles the day before
    from as many labels. Both come as Parquet. One run.
    """
    rows, ledger = workload.sized(1_000_000), workload.folder / "daily-ledger"
    kept = {"id": "id", "ledger": ledger, "label_delay": "1d", "stream": workload.new_stream()}

    def job(day, labels):
        served, path = traffic(day * rows, rows, rows), workload.folder / "day.parquet"
        served.drop(columns="y").to_parquet(path)
        served[["id", "y"]].to_parquet(workload.folder / f"labels-{day}.parquet")
        morning, begun = START + timedelta(days=day + 1, hours=6), time.perf_counter()
        result = mc.monitor(workload.model_uri, path, labels=labels, time="time", as_of=morning, **kept)
        return time.perf_counter() - begun, result, sum(each.stat().st_size for each in ledger.rglob("*.*"))

    *_, before = job(0, None)
    elapsed, result, after = job(1, workload.folder / "labels-0.parquet")
    assert result.windows[0].metrics["rows/labelled"] == rows, "The day before did not settle."
    yield rate("One machine, a daily job with a ledger and late labels", rows, elapsed)
    yield Row("The ledger: bytes for each row with its label", f"{(after - before) / rows:.0f}")


def help_text(workload):
    """The whole process. Median of 5."""
    commands = ((COMMAND, "--help"), (sys.executable, "-c", "import mlflow"))
    ours, theirs = medians([lambda each=each: process(*each).seconds for each in commands], 5)
    yield time_ratio("`--help`", ours, "`import mlflow`", theirs)


ROWS = {
    "help": help_text,
    "start": start,
    "backfill": backfill,
    "monitors": monitors,
    "history": history,
    "calls": calls,
    "daily-ledger": daily_ledger,
}
