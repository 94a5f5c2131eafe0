"""Streams of scores, replayed through the self-correcting threshold and its warning."""

import numpy as np

from mlflow_conformal.stats.alarms.coverage import ModelDrift, watch_model_drift
from mlflow_conformal.stats.conformal.adaptive import Adapter, AdaptiveState
from mlflow_conformal.stats.conformal.quantile import in_order

ALPHA = 0.1


def adapter_of(scores, alpha, score, *, weights=None, localized=False):
    """Return the adapter of groups whose calibration scores come in any order."""
    groups = list(map(in_order, scores, weights or [None] * len(scores)))
    return Adapter.of(groups, alpha, score, localized=localized)


def learn(adapter, state, scores, groups=-1, *, served=None, delay=1, weights=None):
    """Return the state after a window that was ``served`` with these thresholds, or else with the state's."""
    served = adapter.thresholds(state) if served is None else served
    histogram = adapter.grid.histogram(np.asarray(scores, float), groups, weights)
    return adapter.learn(state, histogram, tuple(served), delay)


def served_thresholds(calibration, windows, score="absolute", *, delay=1, alpha=ALPHA, localized=False):
    """Return the threshold that each window is served with, for a model with one group."""
    adapter = adapter_of([calibration], alpha, score, localized=localized)
    state, served = AdaptiveState(), []
    for now in range(len(windows)):
        if now >= delay:
            state = learn(adapter, state, windows[now - delay], served=served[now - delay], delay=delay)
        served.append(adapter.thresholds(state))
    return np.concatenate(served)


def coverage_figures(days, served, alpha=ALPHA):
    """Return the whole stream's coverage, and the mean gap of each run of 14 days, in points."""
    covered = [np.sum(day <= threshold) for day, threshold in zip(days, served, strict=True)]
    rows = [len(day) for day in days]
    runs = [np.convolve(each, np.ones(14), "valid") for each in (covered, rows)]
    return 100 * sum(covered) / sum(rows), 100 * np.abs(runs[0] / runs[1] - (1 - alpha)).mean()


def drift_states(missed, rows, *, alpha=ALPHA, expected=None, days=1.0):
    """Return the state of the warning after each window."""
    state, states = ModelDrift(), []
    figures = {"alpha": alpha, "expected": alpha if expected is None else expected, "days": days}
    for step, counts in enumerate(np.broadcast(missed, rows)):
        states.append(state := watch_model_drift(state, *map(int, counts), step=step, **figures))
    return states
