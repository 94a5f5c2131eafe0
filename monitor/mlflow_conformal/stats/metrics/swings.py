"""Intervals for rows whose days swing: a day's shock hits all its rows, and carries over to the next days.

A day's mean is the long-run mean, plus an AR(1) shock, plus its rows' own noise. A few days cannot fix the
shock's size or its carry-over, so each pair on a grid is weighed by its restricted likelihood (Patterson and
Thompson, 1971), and the interval is that of the mixture. A rate then gets Clopper and Pearson's interval on
the independent rows that would say as much (Korn and Graubard, 1998).
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.tally import Tally, rate_interval
from mlflow_conformal.stats.reference import DailyFigures, Reference

FEWEST_DAYS = 4
# The variance of a day's shock, in units of one row's variance, and the part of it that the next day keeps.
_SHOCK = np.geomspace(1e-6, 2, 40)[:, None]
_CARRY = np.array([0.0, 0.2, 0.4, 0.6, 0.8, 0.95])
_NOISE = 1 / (1 + _SHOCK)
# A long memory is believed only where the days show it, or no week could ever prove anything.
_ANY_CARRY = np.array([0.245, 0.245, 0.245, 0.245, 0.015, 0.005])
_ANY = np.tile(_ANY_CARRY / len(_SHOCK), (len(_SHOCK), 1))
# The chance that these days are unlike what was known before them.
_DOUBT = 0.02


def swinging_interval(days: Iterable[Tally], reference: Reference | None = None) -> tuple[float, float]:
    """Return the 95% interval of the long-run rate behind some days' counts, which are in time order.

    The ``reference`` adds what calibration's days showed. It is never narrower than for independent rows.

    >>> week = [Tally(500, 500, covered) for covered in (480, 470, 455, 400, 410, 460, 475)]
    >>> [round(edge, 2) for edge in swinging_interval(week)]
    [0.76, 0.97]
    """
    days = list(days)
    effect = rate_effect(days, reference)
    hits, trials = sum(days, Tally()).evidence
    return rate_interval(hits / effect, trials / effect)


def rate_effect(days: Iterable[Tally], reference: Reference | None = None) -> float:
    """Return the design effect (Kish, 1965) of a rate: the rows that are worth one independent row."""
    days = [each for each in days if each.labelled]
    total = sum(days, Tally())
    if not days:
        return 1.0
    sizes = np.array([each.size for each in days]) / total.clumping
    errors = _rate_errors(np.array([each.coverage for each in days]), *total.evidence)
    return design_effect(errors, sizes, np.array([each.labelled_weight for each in days]), reference)


def _rate_errors(rates: Floats, hits: float, trials: float) -> Floats:
    smoothed = (hits + 0.5) / (trials + 1)
    errors: Floats = (rates - hits / trials) / np.sqrt(smoothed * (1 - smoothed))
    return errors


def design_effect(errors: Floats, sizes: Floats, weights: Floats, reference: Reference | None) -> float:
    """Return the same for any mean. ``errors`` are the days' less that of all, in one row's deviations."""
    from scipy.optimize import brentq

    prior = (1 - _DOUBT) * _known_before(reference, len(sizes)) + _DOUBT * _ANY
    chances = softmax(np.log(prior) + _log_likelihood(errors, sizes))
    shares = weights / weights.sum()
    pairs = np.correlate(shares, shares, "full")[len(shares) - 1 :]
    shared = 2 * _CARRY[:, None] ** np.arange(len(shares)) @ pairs - pairs[0]
    spreads = np.sqrt(np.maximum(_NOISE + _SHOCK * shared / (shares**2 / sizes).sum(), 1.0))
    reach = brentq(lambda x: (chances * ndtr(x / spreads)).sum() - 0.975, 1.0, 3 * spreads.max())
    return max(float(reach / ndtri(0.975)) ** 2, 1.0)


def _known_before(reference: Reference | None, days: int) -> Floats:
    """Return the chance of each shock and carry-over, before the days themselves are seen."""
    if reference and reference.by_day and len(reference.by_day.rows) >= FEWEST_DAYS:
        return _seen_at_calibration(reference.by_day)
    bound = reference.day_correlation if reference else None
    if bound is None and days >= FEWEST_DAYS:
        return _ANY
    # The first release kept only a bound. Without one, rows are independent until they show otherwise.
    nearest = np.arange(len(_SHOCK))[:, None] == np.abs(_SHOCK - (bound or 0.0)).argmin()
    chances: Floats = nearest * _ANY_CARRY
    return chances


@lru_cache(maxsize=8)
def _seen_at_calibration(days: DailyFigures) -> Floats:
    rows, covered = np.array([days.rows, days.covered], np.float64)
    errors = _rate_errors(covered / rows, covered.sum(), rows.sum())
    return np.asarray(softmax(np.log(_ANY) + _log_likelihood(errors, rows)))


def _log_likelihood(errors: Floats, sizes: Floats) -> Floats:
    """Run Kalman's filter over the grid, on the errors and on a constant for the unknown mean."""
    expected, doubt = np.zeros((2, *_ANY.shape)), _SHOCK * np.ones_like(_CARRY)
    products, log_variances = np.zeros((2, 2, *_ANY.shape)), np.zeros(_ANY.shape)
    for error, size in zip(errors, sizes, strict=True):
        surprise, variance = np.array([error, 1.0])[:, None, None] - expected, doubt + _NOISE / size
        products += surprise[:, None] * surprise / variance
        log_variances += np.log(variance)
        gain = doubt / variance
        expected = _CARRY * (expected + gain * surprise)
        doubt = _CARRY**2 * doubt * (1 - gain) + (1 - _CARRY**2) * _SHOCK
    (squares, cross), (_, precision) = products
    fit: Floats = -(log_variances + np.log(precision) + squares - cross**2 / precision) / 2
    return fit
