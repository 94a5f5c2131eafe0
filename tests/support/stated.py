"""Outcomes, summaries and references made straight from stated probabilities or intervals."""

import numpy as np
from scipy.special import expit, softmax

from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import Reference, summarise
from mlflow_conformal.stats.outcomes import Outcomes, PredictionSets


def classified(probabilities, truth, *, q=0.7):
    """One-dimensional ``probabilities`` are the positive class's. ``truth`` is a column, NaN or -1."""
    probabilities, truth = np.asarray(probabilities, dtype=float), np.asarray(truth, dtype=float)
    task, bounds = "multiclass", {}
    if probabilities.ndim == 1:
        bounds = {"lower": np.clip(probabilities - q, 0, 1), "upper": np.clip(probabilities + q, 0, 1)}
        task, probabilities = "binary", np.column_stack([1 - probabilities, probabilities])
    sets = 1 - probabilities <= q
    known = truth >= 0
    covered = known & sets[np.arange(len(truth)), np.where(known, truth, 0).astype(int)]
    classes = tuple(f"c{column}" for column in range(sets.shape[1]))
    return Outcomes(PredictionSets(task, 0.1, probabilities, sets, **bounds), truth, covered, classes)


def regressed(point, truth, *, half_width=1.645, levels=None):
    point, truth = np.asarray(point, dtype=float), np.asarray(truth, dtype=float)
    lower, upper = point - half_width, point + half_width
    forecast = PredictionSets("regression", 0.1, point=point, lower=lower, upper=upper)
    return Outcomes(forecast, truth, (lower <= truth) & (truth <= upper), levels=levels)


def reference_of(outcomes, **settings):
    rows = max(len(outcomes.truth), 1)
    return Reference(outcomes.forecast.task, 0.1, rows, summarise(outcomes), outcomes.classes, **settings)


def report_of(outcomes):
    """Report on some rows, as their own reference."""
    reference = reference_of(outcomes)
    return Report(reference.summary, reference)


def binary_draw(rng, rows, *, centre=0.0, spread=1.5):
    """Return true log-odds, and labels drawn from them."""
    log_odds = rng.normal(centre, spread, rows)
    return log_odds, rng.random(rows) < expit(log_odds)


def multiclass_draw(rng, rows, classes, *, spread=2.0):
    """Return true probabilities, and labels drawn from them."""
    logits = rng.normal(0, spread, (rows, classes))
    return softmax(logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
