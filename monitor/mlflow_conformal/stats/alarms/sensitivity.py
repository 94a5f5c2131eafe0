"""The smallest fall in coverage that a monitor can expect to see, and how soon."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mlflow_conformal.stats.alarms.band import expected_coverage
from mlflow_conformal.stats.alarms.belief import MOVED, decode, log_likelihood, swing_over, update
from mlflow_conformal.stats.alarms.budget import CRITICAL, DAYS, WARNING, allowed_shortfall, steps_in
from mlflow_conformal.stats.alarms.calm import CalmRule, departures, starting_belief
from mlflow_conformal.stats.alarms.clustering import window_span
from mlflow_conformal.stats.alarms.coverage import CoverageWatch, coverage_rule
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.reference import Reference

_HORIZON = 30
_STEPS = 1000


@dataclass(frozen=True)
class Sensitivity:
    """A lasting ``fall`` below the expected coverage fires in about ``windows``, half the time or more.

    The critical figures say the same of a critical alert, and are None where no fall would raise one.
    """

    fall: float
    windows: int
    critical_fall: float | None
    critical_windows: int | None


def sensitivity(
    reference: Reference,
    settings: AlarmSettings,
    *,
    rows_per_window: float,
    days: float | None,
    length: float = 1.0,
    watch: CoverageWatch | None = None,
) -> Sensitivity | None:
    """Return the smallest fall that the calm alarm sees in 30 days or windows, or the budget in 28 days.

    The calm alarm starts from what ``watch`` has learnt, and is followed along the path on which every
    window brings its expected evidence. None means that no fall would be seen.
    """
    if rows_per_window <= 0:
        return None
    rows, steps = float(rows_per_window), steps_in(DAYS, length)
    learnt = (watch.calm.belief, watch.calm.usual) if watch and watch.calm else None
    firing = bool(watch and (watch.under.firing or watch.over.firing))
    calm = _calm_sensitivity(reference, settings, learnt, firing, rows, window_span(reference, rows, days))

    def smallest(least: float) -> tuple[float, int] | None:
        fall = (
            math.floor(_STEPS * allowed_shortfall(least, rows * steps, reference, settings) + 1.001) / _STEPS
        )
        by_budget = (fall, steps) if fall < expected_coverage(reference) else None
        return min(filter(None, [calm, by_budget]), default=None)

    seen = smallest(WARNING)
    return seen and Sensitivity(*seen, *(smallest(CRITICAL) or (None, None)))


def _smallest_fall(expected: float, delay_at: Callable[[float], int | None]) -> tuple[float, int] | None:
    def delay(steps: int) -> int | None:
        return delay_at(expected - steps / _STEPS)

    falls = range(int(expected * _STEPS) + 1)
    steps = bisect_left(falls, True, key=lambda each: delay(each) is not None)
    return (steps / _STEPS, windows) if steps in falls and (windows := delay(steps)) else None


# A job asks twice: for its pages, and for its result.
@lru_cache(maxsize=64)
def _calm_sensitivity(
    reference: Reference,
    settings: AlarmSettings,
    learnt: tuple[str, float] | None,
    firing: bool,
    rows: float,
    days: float,
) -> tuple[float, int] | None:
    """``learnt`` is the alarm's belief and its usual level."""
    rule = coverage_rule(reference, settings)
    grid, per_day = rule.scale.grid, max(round(1 / days), 1) if days else 1
    belief = decode(grid, [learnt[0]]) if learnt else starting_belief(rule, [(False, False)])
    swings = belief.sum(axis=(0, 1, 3))[:, None]
    if firing:
        # A fall is measured from health, so only what is known of the swings is kept.
        belief = starting_belief(replace(rule, swings=swings), [(False, False)])
    correlation, carry = swing_over(grid, days)
    swing = float(np.exp((swings * np.log(correlation)).sum())), float((swings * carry).sum())
    too_high = departures(rule.scale, np.array([learnt[1]]) if learnt else rule.scale.centre)[0, 1]

    def delay(coverage: float) -> int | None:
        now, fit = belief, _expected_fit(rule, 1 - coverage, rows * per_day, days, *swing)
        for day in range(_HORIZON):
            now = update(grid, now, fit, too_high[None, None], days)
            if 1 - now[0, MOVED].sum(axis=0) @ too_high < rule.doubt[0, 1]:
                return (day + 1) * per_day
        return None

    return _smallest_fall(expected_coverage(reference), delay) if rule.doubt[0, 1] else None


def _expected_fit(
    rule: CalmRule, rate: float, rows: float, days: float, correlation: float, carry: float
) -> Floats:
    """Average the log likelihood over pairs of days that have the stream's mean, variance and carry-over."""
    rate, spread = min(max(rate, 1e-3), 1 - 1e-3), correlation + (1 - correlation) / max(rows, 1.0)
    variance, near = spread * rate * (1 - rate), min(rate, 1 - rate)
    # Two values, of which the one towards the nearer end of [0, 1] stays short of it.
    inward = min(math.sqrt(variance), near * (1 + math.sqrt(spread)) / 2)
    gaps = np.array([-inward, variance / inward]) * (1 if rate < 0.5 else -1)
    chances, kept = np.abs(gaps[::-1]) / np.abs(gaps).sum(), carry * correlation / spread
    pairs = chances[:, None] * ((1 - kept) * chances + kept * np.eye(2))
    counts = np.column_stack([np.clip(rate + gaps, 0, 1) * rows, [rows, rows]])
    fits = log_likelihood(rule.scale, np.tile(counts, (2, 1)), np.repeat(counts, 2, axis=0), days)
    return np.tensordot(pairs.ravel(), fits, 1)[None]
