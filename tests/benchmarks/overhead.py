"""What a conformal layer adds to the base model's own time. Each side has the same model and rows."""

import copy
import time
from functools import partial

import mlflow
import pandas as pd
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from mlflow.models import infer_signature
from mlflow.pyfunc.scoring_server import invocations

import mlflow_conformal as mc
from tests.benchmarks.measuring import medians, time_ratio, timed
from tests.benchmarks.workload import base_model, calibration_rows, conformal, draw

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


ROWS = {"added": added, "served": served}
