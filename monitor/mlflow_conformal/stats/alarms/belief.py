"""A Bayes filter on the lasting level of a rate, and on how far its days swing.

A day's events are beta-binomial. The belief is a weight for each swing (the correlation of rows within a
day, and the share of a shock that carries over to the next) and each level, in two layers: the level is
still the model's *own*, or it has *moved*. Every array holds k rates, which are filtered at once.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, chdtri, expit, gammaln, logit, logsumexp, softmax

from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints

OWN, MOVED = 0, 1
# The chances, for each day, of a move, of a return from one, and of a change in how far days swing.
_MOVE, _RETURN, _NEW_SWING = 0.01, 0.003, 1e-5
# A few days swing far more than the rest: storms, outages.
_MOST_WILD_DAYS, _WILD_CORRELATION = 0.02, 0.3
# Shocks can outlast a week, so a longer window is not trusted to average them out any further.
_LONGEST_SPAN = 7.0
# However days swing, calibration counts as 80 rows at least: luck does not excuse a gross error.
_MOST_LUCK = 1 / 80
# More rows add nothing beside the least correlation, and would cost the likelihood its precision.
_MOST_ROWS = 1e8
_STEPS_PER_LOG, _LEAST_WEIGHT = 1024, np.exp(-63.0)
_LEAST_DAYS = 7
_LEAST_ROWS_PER_DAY = 2
_CONFIDENCE = 0.9
_DAYS_IF_UNDATED = 20.0
# Without dates, rows are taken for independent until they show otherwise, so that one bad batch alerts.
_UNDATED_DOUBT = 0.001
# Calibration's days may have been unlike those to come.
_DATED_DOUBT = 0.002


@dataclass(frozen=True, eq=False)
class Grid:
    """The swings (s, 1) and levels that a belief tells apart. Stored beliefs depend on its shape.

    ``inside`` cells lie within the healthy range. ``below`` and ``above`` are the ends of the others, in
    log odds from that range.
    """

    correlation: Floats
    carry: Floats
    below: Floats
    inside: int
    above: Floats

    @cached_property
    def side(self) -> Floats:
        """For each level: -1 below the healthy range, 0 within it and 1 above."""
        return np.repeat([-1.0, 0.0, 1.0], [len(self.below), self.inside, len(self.above)])

    @cached_property
    def steady(self) -> Floats:
        """The distribution of swings for rows that are as good as independent."""
        least = self.correlation == self.correlation.min()
        return np.asarray(least / least.sum())

    @cached_property
    def any_swing(self) -> Floats:
        """The distribution of swings before anything is known of them."""
        return np.where(self.steady > 0, 0.3 * self.steady, 0.7 / np.count_nonzero(self.steady == 0))

    @cached_property
    def hazard(self) -> Floats:
        """The daily chance of a move. It is lower for wide swings, which evens out the false alarms."""
        return _MOVE * np.where(self.carry > 0, 0.1 * (1 - self.carry), 1.0) / (1 + self.correlation / 0.02)

    @cached_property
    def long_run(self) -> Floats:
        """The correlation that independent days would need, for their mean to vary as much."""
        return self.correlation * (1 + self.carry) / (1 - self.carry)


def _grid(correlations: Sequence[float], carries: Sequence[float], cells: tuple[int, int, int]) -> Grid:
    """The least correlation stands for independent rows, and so carries nothing over."""
    correlation, carry = np.array([(correlations[0], 0), *product(correlations[1:], carries)]).T[:, :, None]
    below = 0.5 * np.sinh(np.linspace(0, 3.6, cells[0] + 1)[1:])
    above = 0.5 * np.sinh(np.linspace(0, 3.1, cells[2] + 1)[1:])
    return Grid(correlation, carry, below, cells[1], above)


FINE = _grid(np.geomspace(1e-4, 0.25, 10).tolist(), (0, 0.45, 0.8), (9, 5, 14))
# For segments, of which there may be a thousand.
COARSE = _grid((5e-4, 0.005, 0.025, 0.12), (0, 0.6), (3, 3, 7))


@dataclass(frozen=True, eq=False)
class Scale:
    """The levels of k rates, each with an expected value and a healthy range around it."""

    grid: Grid
    low: Floats
    centre: Floats
    high: Floats

    @cached_property
    def ends(self) -> Floats:
        """The ends (k, levels + 1) of each level's cell."""
        low, centre, high = (logit(each)[:, None] for each in (self.low, self.centre, self.high))
        part = np.linspace(-1, 1, self.grid.inside + 1)
        inside = centre + part * np.where(part < 0, centre - low, high - centre)
        return np.asarray(expit(np.hstack([low - self.grid.below[::-1], inside, high + self.grid.above])))

    @cached_property
    def levels(self) -> Floats:
        odds = logit(self.ends)
        return np.asarray(expit((odds[:, 1:] + odds[:, :-1]) / 2))

    @cached_property
    def blur(self) -> Floats:
        """The correlation that spreads each level over its cell, so that a rate between two levels fits."""
        return np.asarray(np.diff(self.ends) ** 2 / (8 * self.levels * (1 - self.levels)))


def scale_of(grid: Grid, low: ArrayLike, centre: ArrayLike, high: ArrayLike) -> Scale:
    """Return a scale for any ranges. One that reaches 0 or 1 gets a stand-in for that end."""
    low, high = np.atleast_1d(low, high)
    middle = np.clip(np.atleast_1d(centre), 1e-6, 1 - 1e-6)
    low = np.where(low > 0, np.minimum(low, middle), middle / 2)
    return Scale(grid, low, middle, np.where(high < 1, np.maximum(high, middle), (1 + middle) / 2))


def first_belief(scale: Scale, swings: Floats, *, rows: Floats, days: float, moved: Floats) -> Floats:
    """Return the belief (k, 2, swings, levels) after calibration on ``rows`` that span ``days``.

    The model's own level is as uncertain as those rows leave it. ``moved`` (k, 2) are the chances that the
    level is below and above the healthy range from the start, for another reason than that.
    """
    grid, centre = scale.grid, scale.centre[:, None, None]
    worth = 1 / (1 / rows[:, None, None] + np.minimum(grid.long_run / days, _MOST_LUCK))
    reached = betainc(centre * worth, (1 - centre) * worth, scale.ends[:, None, 1:-1])
    own = np.diff(reached, prepend=0.0, append=1.0) * (1 - moved.sum(axis=1))[:, None, None]
    away = moved @ np.array([(grid.side < 0) / len(grid.below), (grid.side > 0) / len(grid.above)])
    return np.stack([own * swings, np.broadcast_to(away[:, None] * swings, own.shape)], axis=1)


def _span(days: float) -> float:
    return min(max(days, 1.0), _LONGEST_SPAN)


def swing_over(grid: Grid, days: float) -> tuple[Floats, Floats]:
    """Return the correlation and the carry-over of windows that span some days."""
    span = _span(days)
    carry = grid.carry**span
    return np.maximum(grid.long_run * (1 - carry) / (1 + carry) / span, grid.correlation.min()), carry


def log_likelihood(scale: Scale, now: Floats, before: Floats, days: float = 1.0) -> Floats:
    """Return (k, swings, levels), from the events and rows (k, 2) of a window and of the one before it."""
    correlation, carry = swing_over(scale.grid, days)
    levels = scale.levels[:, None]
    events, rows = (now * np.minimum(_MOST_ROWS / now[:, 1:], 1.0)).T[:, :, None, None]
    last_events, last_rows = before.T[:, :, None, None]
    # The fewer rows the last window had, the less it says of its shock.
    trust = correlation / (1 + last_rows * correlation)
    mean = levels + carry * trust * (last_events - last_rows * levels)
    swing = correlation * (1 - carry**2 * trust * last_rows)
    # A blur below every swing has no effect, and one of 0 could not be divided by.
    blur = np.clip(scale.blur[:, None], swing.min(), 0.5)
    # The log-gammas take most of the time, so those that need only a swing or only a level are not repeated.
    all_ways = np.where(swing > blur, _all_ways(rows, swing), _all_ways(rows, blur))
    usual = _ways(events, rows, mean, np.maximum(swing, blur)) + all_ways
    wild = np.minimum(scale.grid.correlation, _MOST_WILD_DAYS)
    wild_swing = np.array(_WILD_CORRELATION / _span(days))
    unusual = np.log(wild) + (_ways(events, rows, levels, wild_swing) + _all_ways(rows, wild_swing))
    return np.asarray(np.logaddexp(np.log1p(-wild) + usual, unusual))


def _ways(events: Floats, rows: Floats, mean: Floats, correlation: Floats) -> Floats:
    """With ``_all_ways``, this adds up to the beta-binomial's log likelihood."""
    size = 1 / correlation - 1
    a, b = mean * size, (1 - mean) * size
    return np.asarray(gammaln(a + events) - gammaln(a) + gammaln(b + (rows - events)) - gammaln(b))


def _all_ways(rows: Floats, correlation: Floats) -> Floats:
    size = 1 / correlation - 1
    return np.asarray(gammaln(size) - gammaln(size + rows))


def update(grid: Grid, belief: Floats, fit: Floats, held: Floats, days: float) -> Floats:
    """Return the belief after a day, or a window of more ``days``, given its log likelihood.

    No move leads out of a set of levels that is ``held`` (k, sets, levels). Evidence for that set then adds
    up without limit, however little each day brings.
    """
    outside, free = grid.side != 0, 1 - held.sum(axis=1, keepdims=True)
    prior = belief + _NEW_SWING * grid.any_swing * belief.sum(axis=2, keepdims=True)
    moving = prior * (grid.hazard * _span(days))
    prior -= moving
    within = moving[:, MOVED] @ held.transpose(0, 2, 1)
    prior[:, MOVED] += within @ (held / np.maximum(held.sum(axis=2, keepdims=True), 1.0))
    moving[:, MOVED] *= free
    returning = _RETURN * outside * free * prior[:, MOVED]
    prior[:, MOVED] += returning.sum(axis=2, keepdims=True) * (~outside / grid.inside) - returning
    prior[:, MOVED] += moving.sum(axis=(1, 3))[:, :, None] / len(outside)
    prior *= np.exp(fit - fit.max(axis=(1, 2), keepdims=True))[:, None]
    return np.asarray(prior / prior.sum(axis=(1, 2, 3), keepdims=True))


def encode(belief: Floats) -> list[str]:
    """Return each belief as text, at two bytes a weight. It is rounded so after every day, stored or not."""
    steps = np.rint(-_STEPS_PER_LOG * np.log(np.maximum(belief, _LEAST_WEIGHT))).astype("<u2")
    return [b2a_base64(each.tobytes(), newline=False).decode() for each in steps]


def decode(grid: Grid, texts: Sequence[str]) -> Floats:
    steps = np.frombuffer(b"".join(map(a2b_base64, texts)), "<u2")
    return np.asarray(np.exp(steps / -_STEPS_PER_LOG)).reshape(len(texts), 2, len(grid.carry), len(grid.side))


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
