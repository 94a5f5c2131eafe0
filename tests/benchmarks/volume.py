"""Monitoring jobs whose cost is in their rows, on one machine and on Spark."""

import pickle
import statistics
import sys
from functools import partial

import mlflow_conformal as mc
from mlflow_conformal.monitoring.preparing import open_input
from mlflow_conformal.options import MonitorOptions
from mlflow_conformal.validation import parse_options
from tests.benchmarks.measuring import (
    Row,
    cost_ratio,
    medians,
    process,
    rate,
    seconds,
    time_ratio,
    timed,
)
from tests.benchmarks.workload import traffic

_FLOOR = """
import sys, pandas, xgboost
model = xgboost.XGBClassifier()
model.load_model(sys.argv[1])
model.predict_proba(pandas.read_parquet(sys.argv[2], columns=list(model.feature_names_in_)))
"""


def floor(workload):
    path = workload.parquet(rows := workload.sized(5_000_000), 10)
    ours, least = medians(
        [
            lambda: workload.monitor(path).seconds,
            lambda: process(sys.executable, "-c", _FLOOR, workload.model_file, path).seconds,
        ],
        3,
    )
    yield time_ratio(f"`monitor`, {rows:,} rows, 10 windows", ours, "the floor", least)


def _few_and_many(workload):
    return workload.sized(2_000_000), workload.sized(20_000_000)


def growth(workload):
    few, many = _few_and_many(workload)
    small, large = (workload.monitor(workload.parquet(rows, 10)) for rows in (few, many))
    yield cost_ratio(f"`monitor`, {many:,} rows", large, f"{few:,} rows", small)
    yield rate("One machine", many - few, large.seconds - small.seconds)


def ledger(workload):
    """Each job brings a day's rows, and the labels of 30 days before. Five jobs around each day are timed."""
    per_day, stream = workload.sized(1_000), workload.new_stream()

    def export(day):
        return traffic(day * per_day, per_day, per_day).assign(id=range(day * per_day, (day + 1) * per_day))

    def job(day):
        rows, labels = export(day), export(day - 30)[["id", "y"]] if day >= 30 else None
        kept = {"ledger": workload.folder / "ledger", "id": "id", "label_delay": "30d", "stream": stream}
        morning = rows["time"].max().ceil("D")
        work = partial(mc.monitor, workload.model_uri, rows.drop(columns="y"), labels=labels, time="time")
        return timed(partial(work, as_of=morning, **kept))

    costs = [job(day) for day in range(92)]
    late, early = statistics.median(costs[87:]), statistics.median(costs[32:37])
    yield time_ratio("The 90th daily job with a ledger, labels 30 days late", late, "the 35th", early)


def spark(workload):
    few, many = _few_and_many(workload)
    small, large = (workload.monitor(f"spark:{workload.parquet(rows, 10)}") for rows in (few, many))
    yield Row(f"Spark, {many:,} rows", seconds(large.seconds), f"{few:,} rows: {seconds(small.seconds)}")
    yield rate("Spark", many - few, large.seconds - small.seconds)

    rows = workload.sized(5_000_000)
    path = f"spark:{workload.parquet(rows, 10)}"
    joined = workload.monitor(path, "--labels", path, "--id", "id")
    yield Row(f"Spark, {rows:,} rows with labels joined by id", seconds(joined.seconds))

    day = traffic(0, 100_000, 100_000)
    options = parse_options(MonitorOptions, {"time": "time"})
    groups = options.windows, options.labels, options.reading, options.log, options.diagnosis, options.ledger
    scan = open_input(workload.model_uri, day, *groups, lambda text: None)[1].reducer(day)
    summary, sample = (len(pickle.dumps(each)) / 1e3 for each in (scan.arrivals, scan.samples))
    yield Row("What a partition returns for one window", f"{summary:.0f} kB, and a sample of {sample:.0f} kB")


ROWS = {"floor": floor, "growth": growth, "ledger": ledger, "spark": spark}
