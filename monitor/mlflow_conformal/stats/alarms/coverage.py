"""The alarm on overall coverage: the calm rule and the budget, which raise one alert."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from mlflow_conformal.stats.alarms.band import expected_coverage, healthy_band
from mlflow_conformal.stats.alarms.belief import FINE, scale_of
from mlflow_conformal.stats.alarms.budget import Budget, watch_budget
from mlflow_conformal.stats.alarms.calm import CalmRule, CalmState, Detector, advance_calmly, extend_run
from mlflow_conformal.stats.alarms.clustering import (
    bounded_swings,
    calibration_days,
    measured_swings,
    window_span,
)
from mlflow_conformal.stats.alarms.firing import Direction, FiringAlarm, describe_firing
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.tally import Tally, rate_interval
from mlflow_conformal.stats.reference import Reference

# The calm rule's part of ``false_alarm`` for under-coverage. The rest is left to the other alarms.
_UNDER_SHARE = 0.7


@dataclass(frozen=True)
class CoverageWatch:
    """The calm rule's two sides and what it has learnt, and the ``budget``.

    ``short`` is the latest run of windows below the tolerance.
    """

    under: Detector = field(default_factory=Detector)
    over: Detector = field(default_factory=Detector)
    critical: bool = False
    calm: CalmState | None = None
    short: Detector | None = None
    budget: Budget = field(default_factory=Budget)

    @property
    def direction(self) -> Direction | None:
        """Which alert fires. A few days of too much coverage do not make up for a month of too little."""
        return "under" if self.under.firing or self.budget.severity else "over" if self.over.firing else None


@dataclass(frozen=True)
class Shortfall:
    """Coverage that is measurably below its ``target``, though no alert fires.

    ``coverage`` and its 95% interval, ``low`` to ``high``, are over the labelled ``rows`` from the window
    ``first_step`` on.
    """

    coverage: float
    low: float
    high: float
    target: float
    rows: int
    first_step: int


def watch_coverage(
    watch: CoverageWatch,
    tally: Tally,
    reference: Reference,
    settings: AlarmSettings,
    *,
    step: int,
    days: float | None,
    length: float = 1.0,
) -> CoverageWatch:
    """Return the state after one more window, whose rows span ``days``. A step is ``length`` days long."""
    if not (rows := tally.labelled):
        return watch
    budget = watch_budget(watch.budget, (step, rows, tally.covered), reference, settings, length)
    seen = Moments(rows, tally.covered / rows)
    [now] = advance_calmly(
        coverage_rule(reference, settings),
        [watch.calm],
        [(watch.over, watch.under)],
        np.array([[rows - tally.covered, rows]], float),
        [(seen, seen)],
        step=step,
        days=window_span(reference, rows, days),
    )
    if now.high.firing:
        return CoverageWatch(now.high, now.low, watch.critical or now.sure, now.state, budget=budget)
    lacking = rows * _floor(reference.alpha, settings) - tally.covered
    limit = 2 * reference.alpha * max(rows, now.state.last[1])
    run = watch.short or (Detector() if watch.under.firing else watch.under)
    short = extend_run(run, lacking, limit, seen, step)
    return CoverageWatch(now.high, now.low, False, now.state, short, budget)


@lru_cache(maxsize=64)
def coverage_rule(reference: Reference, settings: AlarmSettings) -> CalmRule:
    """Return the calm rule for the rate of misses."""
    low, high = healthy_band(reference, settings)
    expected = expected_coverage(reference) + reference.tie_share * reference.guaranteed
    scale = scale_of(FINE, 1 - high, max(1 - expected, 0.5 / reference.size), 1 - low)
    if daily := reference.by_day:
        misses = np.column_stack([np.subtract(daily.rows, daily.covered), daily.rows])
        swings = measured_swings(scale, reference, misses.astype(float))
    else:
        swings = bounded_swings(FINE, reference)
    doubt = np.array([[settings.calm_doubt * (high < 1), _UNDER_SHARE * settings.false_alarm * (low > 0)]])
    return CalmRule(scale, doubt, swings, np.array([reference.size]), calibration_days(reference))


def _floor(alpha: float, settings: AlarmSettings) -> float:
    return round(1 - alpha - settings.coverage_tolerance(alpha), 12)


def shortfall(watch: CoverageWatch, alpha: float, settings: AlarmSettings) -> Shortfall | None:
    """Return the latest run of windows, if it is measurably short while no alert on overall coverage fires.

    Its coverage is more than the tolerance below ``1 - alpha``, and its whole interval is below that target.
    """
    run = watch.short or watch.under
    if watch.direction or run.run <= 0:
        return None
    rows, target = run.seen.count, round(1 - alpha, 12)
    covered = round(run.seen.mean * rows)
    low, high = rate_interval(covered, rows)
    if covered / rows >= _floor(alpha, settings) or high >= target:
        return None
    return Shortfall(covered / rows, low, high, target, rows, run.onset_step)


def firing_coverage(watch: CoverageWatch, reference: Reference) -> list[FiringAlarm]:
    expected, budget = expected_coverage(reference), watch.budget
    if watch.direction != "under":
        return [describe_firing(watch.over, "over", expected)] if watch.direction else []
    under = watch.under
    if not under.firing:
        under = Detector(
            0.0, budget.onset(expected), budget.windows[-1][0], Moments(budget.rows, budget.coverage)
        )
    alarm = describe_firing(
        under, "under", expected, critical=watch.critical or budget.severity == "critical"
    )
    return [replace(alarm, budget=budget if budget.severity else None, only_budget=not watch.under.firing)]
