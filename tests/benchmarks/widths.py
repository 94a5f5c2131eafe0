"""Whole jobs with ten times the usual labels, classes, columns and groups."""

from functools import partial

import mlflow
import numpy as np
import pandas as pd
import xgboost
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from tests.benchmarks.measuring import cost_ratio, process
from tests.benchmarks.volume import median_costs
from tests.benchmarks.workload import COMMAND, FEATURES, START, base_model, draw, traffic


def _register(workload, name, model):
    """Return the URI of a new version, in the store that the workload sets up."""
    assert workload.model_uri
    info = mc.log_model(model, name="model", registered_model_name=name, pip_requirements=["scikit-learn"])
    return f"models:/{name}/{info.registered_model_version}"


def _saved(workload, name, X, y):
    """Return a Parquet file of labelled rows, which span two days."""
    times = pd.date_range(START, START + pd.Timedelta(days=2), len(y) + 1, unit="us")[:-1]
    X.assign(y=y, time=times).to_parquet(path := workload.folder / f"{name}.parquet", use_dictionary=False)
    return path


def _monitor(workload, uri, path):
    return process(COMMAND, "monitor", uri, path, "--time", "time", "--stream", workload.new_stream())


def labels(workload):
    """The whole process, on 3,000 rows whose labels are among others in a CSV file, with ids such as
    `request-17`. `monitor` is the median of 3, and `gate` runs once.
    """
    few, many, rows = workload.sized(200_000), workload.sized(2_000_000), traffic(0, 3_000, 1_000)
    served = rows.drop(columns="y").assign(id="request-" + rows["id"].astype(str))
    served.to_parquet(path := workload.folder / "unlabelled.parquet")

    def flags(count):
        ids = np.random.default_rng(0).permutation(count)
        given = pd.DataFrame(
            {"id": "request-" + pd.Series(ids).astype(str), "y": rows["y"].values[ids % 3_000]}
        )
        given.to_csv(file := workload.folder / f"{count}-labels.csv", index=False)
        return "--labels", file, "--id", "id"

    both, gate = (flags(many), flags(few)), partial(process, COMMAND, "gate", workload.model_uri)
    for name, job, runs in (
        ("monitor", partial(workload.monitor, path), 3),
        ("gate", partial(gate, path, "--dry-run"), 1),
    ):
        large, small = median_costs([partial(job, *each) for each in both], runs)
        yield cost_ratio(f"`{name}`, 3,000 rows beside {many:,} labels", large, f"{few:,} labels", small)


def _with_classes(workload, count):
    """Return a candidate with an incumbent, and a function that saves some of its rows."""
    rng = np.random.default_rng(count)
    centres = rng.standard_normal((count, len(FEATURES))) * 0.7

    def drawn(rows):
        y = rng.permutation(rows) % count
        return pd.DataFrame(centres[y] + rng.standard_normal((rows, len(FEATURES))), columns=FEATURES), y

    model = mc.calibrate(LogisticRegression(max_iter=5).fit(*drawn(5_000)), *drawn(5_000), target="y")
    _register(workload, name := f"classes{count}", model)
    mlflow.MlflowClient().set_registered_model_alias(name, "champion", "1")
    return _register(workload, name, model), lambda rows: _saved(workload, f"{name}-{rows}", *drawn(rows))


def classes(workload):
    """The whole process, with a logistic regression. The gate measures a candidate and an incumbent, and
    `predict` writes Parquet. One run each.
    """
    (uri, saved), rows = _with_classes(workload, 1_000), workload.sized(250_000)
    paths, output, costs = (saved(rows), saved(rows // 10)), workload.folder / "predicted.parquet", {}
    for name, job in {
        "monitor": partial(_monitor, workload, uri),
        "gate": lambda path: process(COMMAND, "gate", uri, path, "--dry-run"),
        "predict --output": lambda path: process(COMMAND, "predict", uri, path, "--output", output),
    }.items():
        costs[name], small = map(job, paths)
        yield cost_ratio(
            f"`{name}`, 1,000 classes, {rows:,} rows", costs[name], f"{rows // 10:,} rows", small
        )
    output.unlink()
    uri, saved = _with_classes(workload, 100)
    fewer = _monitor(workload, uri, saved(rows))
    yield cost_ratio(f"`monitor`, 1,000 classes, {rows:,} rows", costs["monitor"], "100 classes", fewer)


def columns(workload):
    """The whole process. The further columns are noise, and XGBoost is fitted on them too. One run each."""

    def cost(count):
        def drawn(rows, seed):
            X, targets = draw(rows, seed)
            noise = np.random.default_rng([seed, 1]).standard_normal((rows, count - len(FEATURES)))
            return X.join(pd.DataFrame(noise).add_prefix("noise")), targets["binary"]

        model = mc.calibrate(xgboost.XGBClassifier().fit(*drawn(2_000, 0)), *drawn(10_000, 1), target="y")
        name = f"columns{count}"
        return _monitor(workload, _register(workload, name, model), _saved(workload, name, *drawn(rows, 2)))

    rows = workload.sized(250_000)
    yield cost_ratio(f"`monitor`, 260 columns, {rows:,} rows", cost(260), "26 columns", cost(26))


def groups(workload):
    """The whole process, under `mondrian` with a threshold for each store, calibrated on 50,000 rows. One
    run each.
    """

    def cost(count):
        def drawn(rows, seed):
            X, targets = draw(rows, seed)
            return X.assign(store=[f"store{each % count}" for each in range(rows)]), targets["binary"]

        model = mc.calibrate(
            base_model("binary"), *drawn(50_000, 1), target="y", method="mondrian", by="store"
        )
        name = f"groups{count}"
        return _monitor(workload, _register(workload, name, model), _saved(workload, name, *drawn(rows, 2)))

    rows = workload.sized(250_000)
    yield cost_ratio(f"`monitor`, 1,000 groups, {rows:,} rows", cost(1_000), "100 groups", cost(100))


ROWS = {"labels": labels, "classes": classes, "columns": columns, "groups": groups}
