"""The rows, the models and the store that every benchmark shares."""

import os
import sys
from datetime import UTC, datetime
from functools import cache, cached_property
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

import mlflow_conformal as mc
from tests.benchmarks.measuring import process

COMMAND = Path(sys.executable).with_name("mlflow-conformal")
FEATURES = [f"x{number}" for number in range(26)]
START = datetime(2015, 1, 1, tzinfo=UTC)
CALIBRATION_ROWS = 10_000
_ROWS_PER_GROUP = 250_000


def draw(rows, seed):
    """Return the features, and a target for each task."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((len(FEATURES), rows))
    amount = x[:8].sum(axis=0) / 2 + x[8] * x[9] + rng.standard_normal(rows) * (0.5 + np.abs(x[0]))
    targets = {"binary": (amount > 0.5).astype(int), "multiclass": np.digitize(amount, [-1, 0, 1])}
    return pd.DataFrame(x.T, columns=FEATURES), {**targets, "regression": amount}


@cache
def base_model(task):
    """XGBoost's defaults: 100 rounds of depth 6."""
    X, targets = draw(20_000, 0)
    return (xgboost.XGBRegressor if task == "regression" else xgboost.XGBClassifier)().fit(X, targets[task])


def calibration_rows(task, rows=CALIBRATION_ROWS):
    X, targets = draw(rows, 1)
    return X, targets[task]


def conformal(task, rows=CALIBRATION_ROWS, **settings):
    return mc.calibrate(base_model(task), *calibration_rows(task, rows), target="y", **settings)


def traffic(first, rows, per_day):
    """Return labelled rows of the binary model from number ``first`` on, in time order."""
    X, targets = draw(rows, [2, first])
    numbers = first + np.arange(rows)
    times = pd.Timestamp(START) + pd.to_timedelta(numbers * 86_400 // per_day, "s")
    return X.assign(id=numbers, time=times.as_unit("us"), y=targets["binary"])


class Workload:
    """Files and a SQLite store in one folder, made when they are first needed."""

    def __init__(self, folder, scale):
        self.folder = folder
        self._scale = scale
        self._streams = count()

    def sized(self, number):
        return max(1, round(number * self._scale))

    def new_stream(self):
        """A stream that has no history, so that every window is new."""
        return f"run{next(self._streams)}"

    def monitor(self, data, *flags):
        """Return the cost of a whole ``monitor`` process, in daily windows of a new stream."""
        flags = ("--time", "time", "--window", "1d", "--stream", self.new_stream(), *flags)
        return process(COMMAND, "monitor", self.model_uri, data, *flags)

    @cached_property
    def model_uri(self):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{self.folder / 'mlflow.db'}"
        mc.log_model(conformal("binary"), name="model", registered_model_name="bench")
        return "models:/bench/1"

    @cached_property
    def model_file(self):
        base_model("binary").save_model(path := self.folder / "model.ubj")
        return path

    def parquet(self, rows, days):
        if not (path := self.folder / f"{rows}-in-{days}.parquet").exists():
            schema = pa.Table.from_pandas(traffic(0, 1, 1)).schema
            with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
                for first in range(0, rows, _ROWS_PER_GROUP):
                    part = traffic(first, min(_ROWS_PER_GROUP, rows - first), rows // days)
                    writer.write_table(pa.Table.from_pandas(part, schema))
        return path
