"""Monitoring jobs whose cost is in their rows, on one machine and on Spark."""

import statistics
import sys
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd

import mlflow_conformal as mc
from mlflow_conformal.ledger.folder import Ledger
from tests.benchmarks.measuring import Cost, Row, cost_ratio, process, rate, seconds, time_ratio, timed
from tests.benchmarks.workload import START, traffic

_FLOOR = """
import sys, pandas, xgboost
model = xgboost.XGBClassifier()
model.load_model(sys.argv[1])
model.predict_proba(pandas.read_parquet(sys.argv[2], columns=list(model.feature_names_in_)))
"""
_DELAY = 30


def median_costs(measures, repeats):
    """Take the measures in turns, so that a slow spell of the machine falls on all."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [
        Cost(statistics.median(x.seconds for x in each), statistics.median(x.megabytes for x in each))
        for each in zip(*rounds, strict=True)
    ]


def floor(workload):
    """The whole process, as the median of 3. The floor starts Python, loads the model, reads the features
    with pandas and calls XGBoost. Under `--adapt` the job works out the thresholds of all windows but the
    first. The ledger is a new one in a folder. The job on a tenth of the rows runs once.
    """
    path = workload.parquet(rows := workload.sized(5_000_000), 10)
    kept = ("--ledger", workload.folder / "whole", "--id", "id")
    least, plain, adapting, keeping = median_costs(
        [
            partial(process, sys.executable, "-c", _FLOOR, workload.model_file, path),
            *(partial(workload.monitor, path, *flags) for flags in ((), ("--adapt",), kept)),
        ],
        3,
    )
    for how, cost in (("", plain), (", `--adapt`", adapting), (", with a ledger", keeping)):
        yield cost_ratio(f"`monitor`, {rows:,} rows, 10 windows{how}", cost, "the floor", least)
    few = workload.monitor(workload.parquet(rows // 10, 10), *kept)
    yield cost_ratio(f"`monitor`, {rows:,} rows, with a ledger", keeping, f"{rows // 10:,} rows", few)


def _few_and_many(workload):
    return workload.sized(1_000_000), workload.sized(10_000_000)


def growth(workload):
    """The whole process and its peak resident memory, for 10 windows. One run each."""
    few, many = _few_and_many(workload)
    small, large = (workload.monitor(workload.parquet(rows, 10)) for rows in (few, many))
    yield cost_ratio(f"`monitor`, {many:,} rows", large, f"{few:,} rows", small)
    yield rate("One machine", many - few, large.seconds - small.seconds)


def trickle(workload):
    """`mc.monitor` with a ledger in a folder, on a day of 1,000 rows and the labels that came that day,
    which are of each of the 30 days before. One job brings the earlier days. Of the 8 daily jobs that follow,
    the last 4 are timed and their mean is taken, of which one merges files.
    """
    per_day = max(workload.sized(1_000), 300)

    def daily_jobs(last):
        rows = traffic(0, last * per_day, per_day)
        day = rows["id"] // per_day
        comes = day + np.random.default_rng(0).integers(1, _DELAY + 1, len(rows))
        kept = {"ledger": workload.folder / "trickle", "id": "id", "label_delay": f"{_DELAY + 1}d"}
        monitor = partial(mc.monitor, workload.model_uri, time="time", stream=workload.new_stream(), **kept)

        def job(first, end):
            new, labels = rows[day.between(first, end - 1)], rows[comes.between(first, end - 1)]
            given = {"labels": labels[["id", "y"]], "as_of": START + pd.Timedelta(days=end)}
            with mock.patch.object(Ledger, "opened", autospec=True, side_effect=Ledger.opened) as opened:
                elapsed = timed(partial(monitor, new.drop(columns="y"), **given))
            return elapsed, len({each.args[1] for each in opened.call_args_list})

        job(0, last - 8)
        costs = [job(today, today + 1) for today in range(last - 8, last)][4:]
        return [statistics.mean(each) for each in zip(*costs, strict=True)]

    (late, files), (early, _) = daily_jobs(180), daily_jobs(40)
    yield time_ratio("The 180th daily job with a ledger, labels over 30 days", late, "the 40th", early)
    yield Row("Files of the ledger that the 180th job reads", f"{files:.0f}")


def spark(workload):
    """The whole process, in local mode with Spark's default settings. One run each. The rate with labels is
    taken against the small job without them, so it includes the start-up of the join.
    """
    few, many = _few_and_many(workload)
    small, large = (workload.monitor(f"spark:{workload.parquet(rows, 10)}") for rows in (few, many))
    yield Row(f"Spark, {many:,} rows", seconds(large.seconds), f"{few:,} rows: {seconds(small.seconds)}")
    yield rate("Spark", many - few, large.seconds - small.seconds)

    path = f"spark:{workload.parquet(rows := workload.sized(5_000_000), 10)}"
    joined = workload.monitor(path, "--labels", path, "--id", "id")
    yield Row(f"Spark, {rows:,} rows with labels joined by id", seconds(joined.seconds))
    yield rate("Spark, with labels joined by id", rows - few, joined.seconds - small.seconds)


ROWS = {"floor": floor, "growth": growth, "trickle": trickle, "spark": spark}
