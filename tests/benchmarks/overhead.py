"""What a conformal layer adds to the base model's own time. Each side has the same model and rows."""

import copy
import gc
import os
import shutil
import time
from functools import partial
from itertools import product
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from mlflow.models import infer_signature
from mlflow.pyfunc.scoring_server import invocations
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import mlflow_conformal as mc
from tests.benchmarks.measuring import cost_ratio, medians, process, time_ratio, timed
from tests.benchmarks.workload import COMMAND, base_model, calibration_rows, conformal, draw

_ANSWERS = {"binary": "sets", "regression": "intervals"}


def _added(call, base):
    """Return the time of a call, less that of its first call of the base model."""
    name = "predict_proba" if hasattr(base, "predict_proba") else "predict"
    method, inside = getattr(base, name), []

    def clocked(*arguments, **keywords):
        start = time.perf_counter()
        answer = method(*arguments, **keywords)
        inside.append(time.perf_counter() - start)
        return answer

    setattr(base, name, clocked)
    try:
        return timed(call) - inside[0]
    finally:
        delattr(base, name)


def _mapie(task):
    """Return MAPIE's one call, and the base model that it holds."""
    base = copy.deepcopy(base_model(task))
    peer = SplitConformalClassifier if task == "binary" else SplitConformalRegressor
    fitted = peer(base, confidence_level=0.9).conformalize(*calibration_rows(task))
    return fitted.predict_set if task == "binary" else fitted.predict_interval, base


class _ServedMapie(mlflow.pyfunc.PythonModel):
    def __init__(self, task):
        self.task, (self.call, self.base) = task, _mapie(task)

    def predict(self, context, model_input, params=None):
        point, answer = self.call(model_input)
        names = ("has_0", "has_1") if self.task == "binary" else ("lower", "upper")
        return pd.DataFrame({"prediction": point, **dict(zip(names, answer[:, :, 0].T, strict=True))})


def added(workload):
    """The time of `predict`, and of MAPIE's one call, less the time inside XGBoost in that same call. We
    return a DataFrame and MAPIE returns arrays. Median of 7, and of 201 for one row.
    """
    for rows, repeats in ((workload.sized(1_000_000), 7), (1, 201)):
        new = draw(rows, 3)[0]
        for task, what in _ANSWERS.items():
            model = conformal(task)
            sides = (model.predict, model.base), _mapie(task)
            ours, theirs = medians(
                [partial(_added, partial(call, new), base) for call, base in sides], repeats
            )
            work = f"Added to the base model: {what}, {rows:,} row{'s' * (rows > 1)}"
            yield time_ratio(work, ours, "MAPIE", theirs)


def served(workload):
    """The handler of MLflow's scoring server, from JSON to JSON, less the time inside XGBoost. MAPIE is in a
    `PythonModel` with an inferred signature, and answers with three columns. Both figures include MLflow's
    own work. Median of 201.
    """
    row = draw(1, 3)[0]
    body = f'{{"dataframe_split": {row.to_json(orient="split", index=False)}}}'
    for task, what in _ANSWERS.items():
        folders = workload.folder / f"ours-{task}", workload.folder / f"mapie-{task}"
        mc.save_model(conformal(task), folders[0])
        peer = _ServedMapie(task)
        signature = infer_signature(row, peer.predict(None, row))
        mlflow.pyfunc.save_model(folders[1], python_model=peer, signature=signature, pip_requirements=[])
        models = [mlflow.pyfunc.load_model(str(each)) for each in folders]
        bases = models[0].get_raw_model().base, models[1].unwrap_python_model().base
        calls = [
            partial(invocations, body, "application/json", each, each.metadata.get_input_schema())
            for each in models
        ]
        assert all(call().status == 200 for call in calls)
        ours, theirs = medians([partial(_added, *each) for each in zip(calls, bases, strict=True)], 201)
        yield time_ratio(
            f"Added to the base model: {what}, one row in a served request", ours, "MAPIE", theirs
        )


def _table(rows, seed, kind):
    """Return 30 columns of numbers, of which five may give way to categories or to text."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.standard_normal((rows, 30))).add_prefix("x")
    y = X.iloc[:, :8].sum(axis=1) + rng.standard_normal(rows)
    if kind != "numbers":
        for name in X.columns[-5:]:
            X[name] = pd.Categorical.from_codes(rng.integers(0, 20, rows), [f"v{n}" for n in range(20)])
    return X.astype(dict.fromkeys(X.columns[-5:], str)) if kind == "text" else X, y


def _pyfuncs(folder, task, kind):
    """Return the plain model's pyfunc; ours; ours with the same signature; and both of those with a log."""
    (X, y), (held, labels) = _table(5_000, 0, kind), _table(5_000, 1, kind)
    y, labels = ((each > 0).astype(int) if task == "binary" else each for each in (y, labels))
    base = (xgboost.XGBClassifier if task == "binary" else xgboost.XGBRegressor)(enable_categorical=True)
    if kind == "text":
        encoder = make_column_transformer((OrdinalEncoder(), list(X.columns[-5:])), remainder="passthrough")
        base = make_pipeline(encoder, base)
    # MLflow's types refuse categories, so that plain model has no signature.
    plain = {"signature": None if kind == "categories" else infer_signature(X), "pip_requirements": []}
    if kind == "text":
        mlflow.sklearn.save_model(
            base.fit(X, y), folder / "plain", serialization_format="cloudpickle", **plain
        )
    else:
        mlflow.xgboost.save_model(base.fit(X, y), folder / "plain", **plain)
    mc.save_model(conformal := mc.calibrate(base, held, labels), folder / "ours")
    mc.save_model(conformal, folder / "typed", signature=plain["signature"])
    loaded = [mlflow.pyfunc.load_model(folder / name) for name in ("plain", "ours", "typed")]
    with mock.patch.dict(os.environ, MLFLOW_CONFORMAL_LOG=str(folder / "log")):
        return *loaded, *(mlflow.pyfunc.load_model(folder / name) for name in ("ours", "typed"))


def _processor_time(model, rows, calls):
    """Return the time of one call, with its share of the writing of any log."""
    flush, start = getattr(model.get_raw_model(), "flush", None), time.process_time()
    for _ in range(calls):
        model.predict(rows)
    if flush:
        flush()
    return (time.process_time() - start) / calls


def pyfunc(workload):
    """`predict` of a pyfunc, on XGBoost with 30 columns, in processor time. That of a log includes the thread
    that writes it, after every 20 single rows or 2 batches. The plain model has an inferred signature, but
    none with categories, which MLflow's types refuse. Text goes through an encoder. Median of 5.
    """
    for kind, (task, what) in product(("numbers", "categories", "text"), _ANSWERS.items()):
        models = _pyfuncs(workload.folder / f"pyfunc-{kind}-{task}", task, kind)
        # A full collection costs as much as 20 calls, and would fall on one side.
        gc.freeze()
        for rows, calls in ((1, workload.sized(20)), (workload.sized(10_000), 2)):
            new = _table(rows, 2, kind)[0]
            sides = [partial(_processor_time, each, new, calls) for each in models]
            plain, ours, typed, logging, typed_logging = medians(sides, 5)
            work = f"Pyfunc on {kind}: {what}, {rows:,} row{'s' * (rows > 1)}"
            yield time_ratio(work, ours, "the plain model", plain)
            yield time_ratio("The same, with a log", logging, "without", ours)
            if kind != "categories":
                yield time_ratio("The same, with the plain signature", typed, "the plain model", plain)
                yield time_ratio("The same, with that and a log", typed_logging, "without", typed)


def year_of_log(workload):
    """A daily `monitor` process on a served model's log, of four workers that each write 10 rows a minute. It
    reads the three days that it needs. Beside it is the same job once 362 earlier days are there too, which
    are links to one of those.
    """
    log, uri = workload.folder / "served-log", workload.model_uri
    model, X = mc.load_model(uri, log=log), draw(10, 3)[0]
    answer = model.predict(X)
    model.flush()
    (file,) = log.glob("*/*/*.parquet")
    table, files, today = (
        pq.read_table(file, partitioning=None),
        workload.sized(5_760),
        pd.Timestamp.now("UTC"),
    )
    shutil.rmtree(file.parent)
    days = [today.floor("D") - pd.Timedelta(days=back) for back in range(1, 366)]
    folders, ids = [file.parents[1] / f"served_on={day.date()}" for day in days], []
    for day, folder in zip(days[:3], folders, strict=False):
        folder.mkdir()
        for number in range(files):
            ids.append([f"{day.date()}-{number}-{row}" for row in range(len(answer))])
            times = pa.repeat(
                pa.scalar(day + pd.Timedelta(days=1) * number / files, table[0].type), len(answer)
            )
            rows = table.set_column(0, "timestamp", times)
            rows = rows.set_column(2, "prediction_id", pa.array(ids[-1], table[2].type))
            pq.write_table(rows, folder / f"{number:06}.parquet", use_dictionary=False, compression="none")
    labels = pd.DataFrame({"prediction_id": np.ravel(ids), "y": np.resize(answer.prediction, np.size(ids))})
    labels.to_parquet(workload.folder / "served-labels.parquet")
    job = (COMMAND, "monitor", uri, log, "--labels", "served-labels.parquet", "--id", "prediction_id")
    first = process(*job)
    for folder in folders[3:]:
        folder.symlink_to(folders[0])
    yield cost_ratio(
        f"A daily job on a year of {files:,} files a day", process(*job), "three days alone", first
    )


ROWS = {"added": added, "served": served, "pyfunc": pyfunc, "year-of-log": year_of_log}
