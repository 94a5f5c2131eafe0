"""Rows of one day share its shocks, and so hold less evidence than their number suggests."""

import numpy as np
from scipy.special import chdtri, logsumexp, softmax

from mlflow_conformal.stats.alarms.belief import Grid, Scale, log_likelihood
from mlflow_conformal.stats.arrays import Bools, Floats, Ints
from mlflow_conformal.stats.reference import Reference

_LEAST_DAYS = 7
_LEAST_ROWS_PER_DAY = 2
_CONFIDENCE = 0.9
_DAYS_IF_UNDATED = 20.0
# Without dates, rows are taken for independent until they show otherwise, so that one bad batch alerts.
_UNDATED_DOUBT = 0.001
# Calibration's days may have been unlike those to come.
_DATED_DOUBT = 0.002


def day_correlation(misses: Bools, days: Ints, weights: Floats | None = None) -> tuple[float, float] | None:
    """Return an upper bound on the correlation of misses within a day, and the size-weighted rows per day.

    The bound is the one-sided 90% limit from the chi-square statistic of the daily miss rates. It is None
    for under 7 days, under 2 rows a day, or rows that were all covered or all missed.
    """
    _, day, sizes = np.unique(days, return_inverse=True, return_counts=True)
    if len(sizes) < _LEAST_DAYS:
        return None
    worth = effective_rows(weights, len(misses))
    sizes, rows, freedom = np.bincount(day, worth), float(worth.sum()), len(sizes) - 1
    rate = float((worth * misses).sum()) / rows
    rows_per_day = float(sizes @ (sizes / rows))
    typical_size = (rows - rows_per_day) / freedom
    if typical_size < _LEAST_ROWS_PER_DAY or rate in (0, 1):
        return None
    daily = np.bincount(day, worth * misses) / sizes
    dispersion = float(sizes @ (daily - rate) ** 2) / (rate * (1 - rate))
    inflation = dispersion / float(chdtri(freedom, _CONFIDENCE))
    return min(max((inflation - 1) / (typical_size - 1), 0.0), 1.0), rows_per_day


def effective_rows(weights: Floats | None, rows: int) -> Floats:
    """Return each row's part of the effective size of all, ``sum(w)^2 / sum(w^2)`` (Kish, 1965)."""
    return np.ones(rows) if weights is None else weights * float(weights.sum() / (weights @ weights))


def window_span(reference: Reference, rows: float, days: float | None) -> float:
    """Return a window's days. Where they are unknown, it is a day or more at calibration's daily volume."""
    return max(rows / (reference.rows_per_day or rows), 1.0) if days is None else days


def calibration_days(reference: Reference) -> float:
    """Return how many equally large days the calibration rows amount to: ``sum(n)^2 / sum(n^2)``."""
    if reference.by_day:
        rows = np.array(reference.by_day.rows, float)
        return float(rows.sum() ** 2 / (rows @ rows))
    return reference.size / reference.rows_per_day if reference.rows_per_day else _DAYS_IF_UNDATED


def unmeasured_swings(grid: Grid, reference: Reference) -> Floats:
    """Return the chances of each swing, for a figure that calibration did not measure by day."""
    rows = reference.by_day.rows if reference.by_day else ()
    enough = len(rows) >= _LEAST_DAYS and sum(rows) >= _LEAST_ROWS_PER_DAY * len(rows)
    if enough or reference.day_correlation is not None:
        return grid.any_swing
    return (1 - _UNDATED_DOUBT) * grid.steady + _UNDATED_DOUBT * grid.any_swing


def measured_swings(scale: Scale, reference: Reference, daily: Floats) -> Floats:
    """Return the chances of each swing, given one rate's events and rows (days, 2) at calibration."""
    if not len(daily):
        return unmeasured_swings(scale.grid, reference)
    fit = log_likelihood(scale, daily, np.vstack([[0.0, 0.0], daily[:-1]])).sum(axis=0)
    return _weighed(scale.grid, reference, logsumexp(fit, axis=1, keepdims=True))


def bounded_swings(grid: Grid, reference: Reference) -> Floats:
    """Return the chances of each swing of coverage, for a model that kept only ``day_correlation``."""
    if reference.day_correlation is None:
        return unmeasured_swings(grid, reference)
    # Undo the bound to get back the chi-square statistic, whose scale is the design effect.
    freedom, others = max(calibration_days(reference) - 1, 1.0), (reference.rows_per_day or 1.0) - 1
    dispersion = (1 + reference.day_correlation * others) * float(chdtri(freedom, _CONFIDENCE))
    effect = 1 + grid.correlation * others
    return _weighed(grid, reference, -(freedom * np.log(effect) + dispersion / effect) / 2)


def _weighed(grid: Grid, reference: Reference, fit: Floats) -> Floats:
    prior = unmeasured_swings(grid, reference)
    return np.asarray((1 - _DATED_DOUBT) * softmax(np.log(prior) + fit) + _DATED_DOUBT * prior)
