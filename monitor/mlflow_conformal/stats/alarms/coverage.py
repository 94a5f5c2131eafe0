"""The alarms on overall coverage, as served and without correction, and what a firing alarm reports.

Under correction, the model itself is judged by its frozen misses: those that it would have had at
calibration's threshold. Days beyond a bar add to a tally, and days within it take away faster. So a stream
that swings must be further out than a steady one, and no single day can raise the warning.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from mlflow_conformal.alerts import AlertKind, Severity
from mlflow_conformal.stats.alarms import belief
from mlflow_conformal.stats.alarms.budget import (
    AlarmSettings,
    Budget,
    Counts,
    expected_coverage,
    healthy_band,
    hour_of,
    watch_budget,
    with_counts,
)
from mlflow_conformal.stats.alarms.calm import CalmRule, CalmState, Detector, advance_one, extend_run
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.metrics.tally import Moments, Tally, rate_interval

Direction: TypeAlias = Literal["under", "over"]
Measure: TypeAlias = Literal["coverage", "width", "brier", "miscalibration", "frozen_coverage"]
# The calm rule's part of ``false_alarm`` for under-coverage. The rest is left to the other alarms.
_UNDER_SHARE = 0.7
_FULL_TALLY = 21.0
# Windows are joined until they span a day and hold rows enough for this many misses.
_MISSES_A_DAY = 2
_MOST_DAYS_AT_ONCE = 4


@dataclass(frozen=True)
class FiringAlarm:
    """A figure that has left its healthy range.

    ``segment`` is ``(column, value)``, with the column "" for a class. ``onset_step`` is the trouble's
    estimated start. ``value`` is over some ``rows`` since then. ``budget`` is set
    while coverage is past it, and ``only_budget`` while the calm rule is quiet.
    """

    kind: AlertKind
    severity: Severity
    direction: Direction
    segment: tuple[str, str] | None
    measure: Measure
    fired_step: int
    onset_step: int
    value: float
    expected: float
    rows: int
    budget: Budget | None = None
    only_budget: bool = False


def describe_firing(
    detector: Detector,
    direction: Direction,
    expected: float,
    *,
    critical: bool = False,
    segment: tuple[str, str] | None = None,
) -> FiringAlarm:
    """Describe a firing detector of coverage."""
    assert detector.fired_step is not None
    rows = detector.seen.count
    covered = round(detector.seen.mean * rows)
    kind: AlertKind = "coverage_under" if direction == "under" else "coverage_over"
    facts = detector.fired_step, detector.onset_step, covered / rows, expected, rows
    return FiringAlarm(kind, "critical" if critical else "warning", direction, segment, "coverage", *facts)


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
    misses = np.array([[rows - tally.covered, rows]], float)
    rule, span = coverage_rule(reference, settings), belief.window_span(reference, rows, days)
    now = advance_one(rule, watch.calm, (watch.over, watch.under), misses, seen, step, span)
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
    scale = belief.scale_of(belief.FINE, 1 - high, max(1 - expected, 0.5 / reference.size), 1 - low)
    if daily := reference.by_day:
        misses = np.column_stack([np.subtract(daily.rows, daily.covered), daily.rows])
        swings = belief.measured_swings(scale, reference, misses.astype(float))
    else:
        swings = belief.bounded_swings(belief.FINE, reference)
    doubt = np.array([[settings.calm_doubt * (high < 1), _UNDER_SHARE * settings.false_alarm * (low > 0)]])
    return CalmRule(scale, doubt, swings, np.array([reference.size]), belief.calibration_days(reference))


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
        seen = Moments(budget.rows, budget.coverage)
        under = Detector(0.0, budget.onset(expected), budget.windows[-1][0], seen)
    critical = watch.critical or budget.severity == "critical"
    alarm = describe_firing(under, "under", expected, critical=critical)
    return [replace(alarm, budget=budget if budget.severity else None, only_budget=not watch.under.firing)]


@dataclass(frozen=True)
class RecentCoverage:
    """The counts of the ``windows`` that can still be revised, and the alarm as it stood ``before`` them."""

    before: CoverageWatch = field(default_factory=CoverageWatch)
    windows: tuple[Counts, ...] = ()

    @property
    def newest(self) -> int | None:
        """The step of the last window that the alarm has taken in."""
        windows = self.windows or self.before.budget.windows
        return windows[-1][0] if windows else None


@dataclass(frozen=True)
class CoverageJudge:
    """Keeps the last ``steps`` windows open to revision. Each is ``length`` days long, if it is ``dated``."""

    reference: Reference
    settings: AlarmSettings
    length: float
    dated: bool
    steps: int

    def after(self, recent: RecentCoverage, latest: Counts) -> RecentCoverage:
        """Note the ``latest`` counts of the budget, and let go of the windows that are now final."""
        before, windows = recent.before, recent.windows
        if windows and hour_of(windows[-1], self.length) == hour_of(latest, self.length):
            windows = windows[:-1]
        windows = (*windows, latest)
        while windows[0][0] < latest[0] - self.steps:
            before, windows = self._watch(before, windows[0]), windows[1:]
        return RecentCoverage(before, windows)

    def corrected(self, recent: RecentCoverage, change: Counts) -> RecentCoverage:
        """Add what a window has gained or lost. One that the calm alarm is done with moves the budget."""
        final = recent.before.budget
        if final.windows and change[0] <= final.windows[-1][0]:
            return self.spent(recent, change)
        return replace(recent, windows=with_counts(recent.windows, change, self.length))

    def spent(self, recent: RecentCoverage, counts: Counts) -> RecentCoverage:
        """Add counts from before the recent windows, to the budget alone."""
        budget = watch_budget(recent.before.budget, counts, self.reference, self.settings, self.length)
        return replace(recent, before=replace(recent.before, budget=budget))

    def replay(self, recent: RecentCoverage) -> Iterator[tuple[int, CoverageWatch]]:
        """Yield each step that the alarm can be known at, with the alarm after it."""
        watch = recent.before
        if watch.budget.windows:
            yield watch.budget.windows[-1][0], watch
        for counts in recent.windows:
            yield counts[0], (watch := self._watch(watch, counts))

    def _watch(self, watch: CoverageWatch, counts: Counts) -> CoverageWatch:
        step, labelled, covered = counts
        tally, days = Tally(labelled, labelled, covered), self.length if self.dated else None
        return watch_coverage(
            watch, tally, self.reference, self.settings, step=step, days=days, length=self.length
        )


@dataclass(frozen=True)
class ModelDrift:
    """One spell of frozen coverage ``under`` or ``over`` its target, which began at ``onset_step``.

    The warning fires while ``fired_step`` is set. ``missed`` and ``rows`` count from the onset, and
    ``waiting`` holds the misses, rows and days of windows that are too small to judge yet.
    """

    direction: Literal["under", "over"] = "under"
    tally: float = 0.0
    onset_step: int | None = None
    fired_step: int | None = None
    missed: int = 0
    rows: int = 0
    waiting: tuple[int, int, float] = (0, 0, 0.0)

    @property
    def firing(self) -> bool:
        return self.fired_step is not None

    @property
    def frozen_coverage(self) -> float:
        """The coverage since the onset, had nothing been corrected."""
        return 1 - self.missed / self.rows if self.rows else math.nan


def watch_model_drift(
    state: ModelDrift, missed: int, rows: int, *, step: int, alpha: float, expected: float, days: float = 1.0
) -> ModelDrift:
    """Take in the frozen misses of a window of so many ``days``.

    ``expected`` is the miss rate of the calibration rows, which ties can put far below alpha.
    """
    if not rows:
        return state
    onset = step if state.onset_step is None else state.onset_step
    state = replace(state, onset_step=onset, missed=state.missed + missed, rows=state.rows + rows)
    missed, rows, days = (state.waiting[0] + missed, state.waiting[1] + rows, state.waiting[2] + days)
    worth = min(days, rows * alpha / _MISSES_A_DAY, _MOST_DAYS_AT_ONCE)
    if worth < 1 - 1e-9:
        return replace(state, waiting=(missed, rows, days))
    direction = state.direction if state.tally else "under" if missed / rows > alpha else "over"
    tally = state.tally + worth * _vote(direction, missed / rows, alpha, expected, state.firing)
    if tally <= 0:
        return ModelDrift()
    fired = step if tally >= _FULL_TALLY and not state.firing else state.fired_step
    return ModelDrift(direction, round(min(tally, _FULL_TALLY), 6), onset, fired, state.missed, state.rows)


def _vote(direction: str, rate: float, alpha: float, expected: float, firing: bool) -> float:
    """Return what one day adds to the tally. To end a warning, days must be well within the bar."""
    if direction == "under":
        # At alpha 0.1, coverage under 80% raises the warning, and over 85% ends it.
        margin = math.sqrt(alpha * (1 - alpha)) / 3
        if firing:
            return 1 if rate > alpha + margin / 2 else -1
        return 1 if rate > alpha + margin else -2
    # A healthy day may well have no miss, so misses are counted: under an eighth of those due, then half.
    return max((expected - 2 * rate) / alpha, -2) if firing else (expected - 8 * rate) / alpha
