"""Simulated rows, and models of known quality for the gate to judge."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

from mlflow_conformal import calibrate
from mlflow_conformal.gating.checks import for_candidate, overall, read_policy, with_rows_needed
from mlflow_conformal.gating.rows import examine_rows
from mlflow_conformal.gating.rules import with_improvement
from mlflow_conformal.measure.chunks import LabelledRows
from mlflow_conformal.sources import open_source

BOTH, ONE = ("a", "b"), ("a",)


def draw(task, rows, seed, *, noise=1.0):
    """Return rows whose label ``y`` depends equally on ``a`` and ``b``. ``region`` is no feature."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows))
    if task == "regression":
        y = a + b + noise * rng.normal(size=rows)
    elif task == "binary":
        y = (rng.random(rows) < expit(1.5 * (a + b) / noise)).astype(int)
    else:
        odds = softmax(2 * np.column_stack([a, b, -a - b]) / noise, axis=1)
        y = np.array(["x", "y", "z"])[(rng.random((rows, 1)) > odds.cumsum(axis=1)[:, :2]).sum(axis=1)]
    return pd.DataFrame({"a": a, "b": b, "region": np.where(rng.random(rows) < 0.5, "EU", "US"), "y": y})


@cache
def fit(task, features=BOTH, seed=0, noise=1.0):
    rows = draw(task, 2000, [7, seed], noise=noise)
    learner = LinearRegression() if task == "regression" else LogisticRegression()
    return learner.fit(rows[list(features)], rows.y)


def conformal(task, seed, *, features=BOTH, noise=1.0, rows=2000, **keywords):
    """Return a model calibrated on ``draw(task, rows, seed, noise=noise)``."""
    held_out = draw(task, rows, seed, noise=noise)
    return calibrate(fit(task, features, seed % 8), held_out[list(features)], held_out.y, **keywords)


def examine(rows, candidate, incumbent=None, *, time=None, **policy):
    """Return the gate's ruling and its checks by name, without a registry."""
    settled = for_candidate(read_policy(None, policy), candidate.spec.reference)
    target = candidate.target or "y"
    source = open_source(rows)
    checks = examine_rows(
        LabelledRows(source, source), candidate, incumbent, target=target, policy=settled, time=time
    ).checks
    checks = with_rows_needed(with_improvement(checks, candidate.spec.reference, settled))
    return overall(checks), {check.name: check for check in checks}
