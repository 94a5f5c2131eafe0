"""Intervals that allow for days that swing, and whether a figure is shown to be within a limit.

A day's mean is the long-run mean, plus an AR(1) shock, plus its rows' own noise. A few days cannot fix the
shock's size or its carry-over, so each pair on a grid is weighed by its restricted likelihood (Patterson and
Thompson, 1971), and the interval is that of the mixture. A rate then gets Clopper and Pearson's interval on
the independent rows that would say as much (Korn and Graubard, 1998).
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import ndtr, ndtri, softmax, stdtrit

from mlflow_conformal.stats.metrics.summary import DailyFigures, Reference, Summary
from mlflow_conformal.stats.metrics.tally import Histogram, Moments, Tally, add_by_name, rate_interval
from mlflow_conformal.stats.outcomes import Floats, Outcomes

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
Ruling: TypeAlias = Literal["pass", "fail", "insufficient"]

# Below this, a sample's own spread is too unsure to build an interval or a plan on.
FEWEST_ROWS = 30
# Standard errors between a figure and its limit at which a 95% interval clears it four times in five.
_CLEARANCE = 1.96 + 0.84
# From this design effect on, more rows of the same days would help less than more days.
_SWINGING = 2.0
_UNDATED = -(2**62)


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
    return np.asarray((rates - hits / trials) / np.sqrt(smoothed * (1 - smoothed)))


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
    return np.asarray(nearest * _ANY_CARRY)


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
    return np.asarray(-(log_variances + np.log(precision) + squares - cross**2 / precision) / 2)


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. ``spread`` is one row's deviation, widened by the ``effect`` of swings.

    ``days`` is the span of the ``rows``, where those swings matter.
    """

    value: float
    low: float
    high: float
    rows: int
    spread: float
    effect: float = 1.0
    days: int | None = None

    def at_least(self, limit: float) -> Ruling:
        return "pass" if self.low >= limit else "fail" if self.high < limit else "insufficient"

    def at_most(self, limit: float) -> Ruling:
        return "pass" if self.high <= limit else "fail" if self.low > limit else "insufficient"

    def rows_to_settle(self, limit: float) -> int:
        """Return about how many rows would put the interval on one side of the limit, if the figure holds."""
        gap = max(abs(self.value - limit), (self.high - self.low) / 20)
        return round_up(max(rows_to_show(gap, self.spread), 1.2 * self.rows))


def rows_to_show(gap: float, spread: float) -> float:
    """Return the rows at which a 95% interval clears a gap four times in five: ``(2.8 spread / gap)^2``."""
    return (_CLEARANCE * spread / gap) ** 2 if gap > 0 else 0.0


def round_up(rows: float) -> int:
    """Return a count with two significant digits.

    >>> round_up(1234.5), round_up(7.2)
    (1300, 8)
    """
    step = 10 ** max(len(str(math.ceil(rows))) - 2, 0)
    return int(math.ceil(rows / step) * step)


@dataclass(frozen=True)
class Days:
    """The rows and the sum of some figures, by name and by day. Days add, and give the figures' intervals."""

    sums: Mapping[str, Histogram] = field(default_factory=dict)

    @classmethod
    def of(cls, days: Floats | None, figures: Iterable[tuple[str, Floats]], weights: Floats | None) -> "Days":
        """Take each row's day number and figures, which are not finite where it has none."""
        numbers = np.nan_to_num([np.nan] if days is None else days, nan=_UNDATED).astype(np.int64)
        keys, places = np.unique(numbers, return_inverse=True)
        sums = {}
        for name, values in figures:
            rows = np.flatnonzero(np.isfinite(values))
            slots = np.broadcast_to(places, values.shape)[rows]
            found = Histogram.of(slots, values[rows], weights=None if weights is None else weights[rows])
            sums[name] = Histogram(keys[found.keys], found.sums, found.unit)
        return cls(sums)

    @classmethod
    def of_one(cls, day: int | None, figures: Mapping[str, Moments]) -> "Days":
        key = np.array([_UNDATED if day is None else day])
        sums = {
            name: Histogram(key, each.count * np.array([[1.0, each.mean]]), each.unit)
            for name, each in figures.items()
            if each.count
        }
        return cls(sums)

    def __add__(self, other: "Days") -> "Days":
        return Days(add_by_name(self.sums, other.sums))

    def count(self, name: str) -> int:
        """Return on how many days rows have a figure."""
        return int(np.count_nonzero(self.sums.get(name, Histogram()).keys != _UNDATED))

    def rate(self, name: str, hits: float, trials: float, reference: Reference | None) -> Estimate | None:
        """Return a rate with its Clopper-Pearson interval; None without trials."""
        if not trials:
            return None
        smoothed = (hits + 2) / (trials + 4)
        effect, days = self._swings(name, variance := smoothed * (1 - smoothed), reference)
        low, high = rate_interval(hits / effect, trials / effect)
        return Estimate(hits / trials, low, high, round(trials), math.sqrt(variance * effect), effect, days)

    def mean(self, name: str, values: Moments, reference: Reference | None) -> Estimate | None:
        """Return a mean with Student's interval; None for too few values, or ones that overflow."""
        mean, rows = values.mean, values.count
        if rows < FEWEST_ROWS or not math.isfinite(mean + values.variance):
            return None
        # Calibration knows only how coverage swings, which stands in while the days are too few.
        stand_in = reference if self.count(name) < FEWEST_DAYS else None
        effect, days = self._swings(name, values.variance, stand_in)
        spread = math.sqrt(values.variance * effect)
        reach = float(stdtrit(rows - 1, 0.975)) * spread / math.sqrt(rows)
        return Estimate(mean, mean - reach, mean + reach, rows, spread, effect, days)

    def _swings(self, name: str, variance: float, reference: Reference | None) -> tuple[float, int | None]:
        if not (variance and (count := self.count(name))):
            return 1.0, None
        days, (rows, sums) = self.sums[name].keys[-count:], self.sums[name].sums[-count:].T
        errors = (sums / rows - sums.sum() / rows.sum()) / math.sqrt(variance)
        effect = design_effect(errors, rows, rows, reference)
        return effect, int(days[-1] - days[0]) + 1 if effect >= _SWINGING else None


@dataclass(frozen=True)
class Contrast:
    """One figure under both models, and the candidate's less the incumbent's."""

    candidate: Moments = field(default_factory=Moments)
    incumbent: Moments = field(default_factory=Moments)
    difference: Moments = field(default_factory=Moments)

    def __add__(self, other: "Contrast") -> "Contrast":
        return Contrast(*(vars(self)[name] + each for name, each in vars(other).items()))


@dataclass(frozen=True)
class Comparison:
    """The contrast of each figure, and its difference by day. Comparisons add."""

    figures: Mapping[str, Contrast] = field(default_factory=dict)
    days: Days = field(default_factory=Days)

    def __add__(self, other: "Comparison") -> "Comparison":
        return Comparison(add_by_name(self.figures, other.figures), self.days + other.days)

    def __getitem__(self, name: str) -> Contrast:
        return self.figures.get(name, Contrast())


def compare_rows(candidate: Outcomes, incumbent: Outcomes, days: Floats | None = None) -> Comparison:
    """Compare two models' outcomes on the same rows, each figure over the rows where both have one."""
    ours, theirs, weights = row_figures(candidate), row_figures(incumbent), candidate.weights
    with np.errstate(invalid="ignore"):
        differences = {name: ours[name] - theirs[name] for name in ours}
    figures = {}
    for name, difference in differences.items():
        both = np.isfinite(difference)
        sides = (each[both] for each in (ours[name], theirs[name], difference))
        figures[name] = Contrast(*(Moments.of(x, None if weights is None else weights[both]) for x in sides))
    return Comparison(figures, Days.of(days, differences.items(), weights))


def compare_summaries(candidate: Summary, incumbent: Summary, day: int | None = None) -> Comparison:
    """Compare two models that each saw rows of their own on one day, counted in rows of the smaller."""
    theirs, figures = summary_figures(incumbent), {}
    for name, ours in summary_figures(candidate).items():
        if rows := min(ours.count, theirs[name].count):
            squares = sum(each.variance / each.count for each in (ours, theirs[name])) * rows * (rows - 1)
            difference = Moments(rows, ours.mean - theirs[name].mean, squares)
            figures[name] = Contrast(ours, theirs[name], difference)
    return Comparison(figures, Days.of_one(day, {name: each.difference for name, each in figures.items()}))


def row_figures(outcomes: Outcomes) -> dict[str, Floats]:
    """Return each row's figures, which are not finite where it has none."""
    forecast = outcomes.forecast
    figures = {"coverage": np.where(outcomes.counted, outcomes.covered, np.nan), "width": forecast.width}
    if forecast.promise.side:
        return figures | {"interval_score": outcomes.interval_scores}
    if forecast.probabilities is None:
        return figures
    events = outcomes.truth[:, None] == np.arange(forecast.probabilities.shape[1])
    brier = ((forecast.probabilities - events) ** 2).sum(axis=1) / (2 if forecast.task == "binary" else 1)
    return figures | {
        "set_size": forecast.set_size.astype(np.float64),
        "brier": np.where(outcomes.truth >= 0, brier, np.nan),
    }


def summary_figures(summary: Summary) -> dict[str, Moments]:
    scores = {"brier": summary.brier, "interval_score": summary.interval_score}
    return {"coverage": summary.total.moments, "width": summary.width, **scores}
