"""All the alarms of a series as a fold over its windows, the same for bare counts, and their sensitivity."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Integral
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from mlflow_conformal.alerts import AlertKind
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.alarms import budget, drift
from mlflow_conformal.stats.alarms.belief import (
    MOVED,
    decode,
    log_likelihood,
    swing_over,
    update,
    window_span,
)
from mlflow_conformal.stats.alarms.calm import CalmRule, departures, starting_belief
from mlflow_conformal.stats.alarms.coverage import (
    CoverageWatch,
    FiringAlarm,
    coverage_rule,
    firing_coverage,
    watch_coverage,
)
from mlflow_conformal.stats.alarms.segments import (
    SegmentWatch,
    SegmentWindow,
    Unjudged,
    calibrated_tally,
    firing_segments,
    pool_for,
    pool_labels,
    pool_widths,
    segment_tallies,
    watch_segments,
)
from mlflow_conformal.stats.conformal.quantile import check_alpha, require_rows
from mlflow_conformal.stats.metrics.summary import DailyFigures, Reference, Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Floats

_LARGEST_COUNT = 2.0**53
_HORIZON = 30
_STEPS = 1000


def coverage_alarm(
    covered: ArrayLike,
    labelled: ArrayLike,
    *,
    alpha: float,
    n_calibration: int,
    tolerance: float | None = None,
    false_alarm: float = 0.05,
    tie_share: float = 0.0,
    calibration_counts: tuple[ArrayLike, ArrayLike] | None = None,
) -> list[Literal["ok", "under", "over"]]:
    """Return the alarm's state after each window, from its counts of covered and of labelled rows.

    These are the states that ``monitor`` gives to daily windows: ``under`` while the calm alarm fires or
    the last 28 windows are past the coverage budget, and ``over`` while coverage has risen for good. The calm
    alarm is a Bayes filter on beta-binomial days. With ``u = sqrt(alpha (1 - alpha))``, the budget allows a
    shortfall of ``u * max(1/6, 2.5 * sqrt(1/rows + 1/n_calibration))``, or the tolerance if that is more.

    Args:
        covered, labelled: Each window's counts. One without labels keeps the state before it.
        alpha: The target is ``1 - alpha``.
        n_calibration: The number of calibration rows.
        tolerance: A departure within this is let pass; by default ``alpha / 5``.
        false_alarm: The chance that a healthy year sets off the calm alarm.
        tie_share: The share of calibration rows covered only because they tie at the threshold.
        calibration_counts: Where the calm alarm starts from: the covered and the labelled calibration rows,
            in time order, for periods as long as the windows.

    >>> coverage_alarm([451, 448, 390, 395], [500] * 4, alpha=0.1, n_calibration=2000)
    ['ok', 'ok', 'under', 'under']
    """
    settings = budget.AlarmSettings(tolerance=tolerance, false_alarm=false_alarm)
    reference = replace(_promise(alpha, n_calibration, tie_share), by_day=_by_day(calibration_counts))
    watch = CoverageWatch()
    states: list[Literal["ok", "under", "over"]] = []
    for step, tally in enumerate(_tallies(covered, labelled)):
        watch = watch_coverage(watch, tally, reference, settings, step=step, days=1.0)
        states.append(watch.direction or "ok")
    return states


def _promise(alpha: float, n_calibration: object, tie_share: float) -> Reference:
    alpha = check_alpha(alpha)
    tie_share = budget.checked_number("tie_share", tie_share, below=1, zero=True, example=0)
    if not isinstance(n_calibration, Integral) or isinstance(n_calibration, bool):
        raise InputError(f"n_calibration must be a whole number, got {n_calibration!r}. Give the row count.")
    require_rows(int(n_calibration), alpha)
    return Reference("regression", alpha, int(n_calibration), Summary(), tie_share=tie_share)


def _by_day(counts: tuple[ArrayLike, ArrayLike] | None) -> DailyFigures | None:
    if counts is None:
        return None
    try:
        covered, labelled = counts
        days = [each for each in _tallies(covered, labelled) if each.labelled]
    except (TypeError, ValueError) as error:
        raise InputError(f"calibration_counts must be a pair, (covered, labelled): {error}") from error
    rows, hits = tuple(each.labelled for each in days), tuple(each.covered for each in days)
    return DailyFigures(rows, hits) if days else None


def _tallies(covered: ArrayLike, labelled: ArrayLike) -> list[Tally]:
    hits, rows = _counts("covered", covered), _counts("labelled", labelled)
    if len(hits) != len(rows):
        raise InputError(
            f"covered and labelled must be equally long, got {len(hits)} and {len(rows)}. "
            "Give one count of each per window."
        )
    tallies = [Tally(total, total, hit) for hit, total in zip(hits, rows, strict=True)]
    for window, tally in enumerate(tallies):
        if tally.covered > tally.labelled:
            raise InputError(
                f"covered cannot exceed labelled, got {tally.covered} of {tally.labelled} at index {window}. "
                "Check the order of the arguments."
            )
    return tallies


def _counts(name: str, values: ArrayLike) -> list[int]:
    rule, remedy = f"{name} must be a sequence of whole numbers from 0 up", "Give one row count per window."
    try:
        counts = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{rule}, got values that are not numbers. {remedy}") from error
    if counts.ndim != 1:
        raise InputError(f"{rule}, got shape {counts.shape}. {remedy}")
    wrong = np.flatnonzero(~((counts >= 0) & (counts <= _LARGEST_COUNT) & (counts == np.floor(counts))))
    if len(wrong):
        raise InputError(f"{rule}, got {counts[wrong[0]]:g} at index {wrong[0]}. {remedy}")
    return [int(count) for count in counts.tolist()]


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
    settings: budget.AlarmSettings,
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
    rows, steps = float(rows_per_window), budget.steps_in(budget.DAYS, length)
    learnt = (watch.calm.belief, watch.calm.usual) if watch and watch.calm else None
    firing = bool(watch and (watch.under.firing or watch.over.firing))
    calm = _calm_sensitivity(reference, settings, learnt, firing, rows, window_span(reference, rows, days))

    def smallest(least: float) -> tuple[float, int] | None:
        allowed = budget.allowed_shortfall(least, rows * steps, reference, settings)
        fall = math.floor(_STEPS * allowed + 1.001) / _STEPS
        by_budget = (fall, steps) if fall < budget.expected_coverage(reference) else None
        return min(filter(None, [calm, by_budget]), default=None)

    seen = smallest(budget.WARNING)
    return seen and Sensitivity(*seen, *(smallest(budget.CRITICAL) or (None, None)))


# A job asks twice: for its pages, and for its result.
@lru_cache(maxsize=64)
def _calm_sensitivity(
    reference: Reference,
    settings: budget.AlarmSettings,
    learnt: tuple[str, float] | None,
    firing: bool,
    rows: float,
    days: float,
) -> tuple[float, int] | None:
    """``learnt`` is the alarm's belief and its usual level."""
    rule = coverage_rule(reference, settings)
    if not rule.doubt[0, 1]:
        return None
    grid, per_day = rule.scale.grid, max(round(1 / days), 1) if days else 1
    belief = decode(grid, [learnt[0]]) if learnt else starting_belief(rule, [(False, False)])
    swings = belief.sum(axis=(0, 1, 3))[:, None]
    if firing:
        # A fall is measured from health, so only what is known of the swings is kept.
        belief = starting_belief(replace(rule, swings=swings), [(False, False)])
    correlation, carry = swing_over(grid, days)
    swing = float(np.exp((swings * np.log(correlation)).sum())), float((swings * carry).sum())
    too_high = departures(rule.scale, np.array([learnt[1]]) if learnt else rule.scale.centre)[0, 1]
    expected = budget.expected_coverage(reference)

    def delay(steps: int) -> int | None:
        coverage = expected - steps / _STEPS
        now, fit = belief, _expected_fit(rule, 1 - coverage, rows * per_day, days, *swing)
        for day in range(_HORIZON):
            now = update(grid, now, fit, too_high[None, None], days)
            if 1 - now[0, MOVED].sum(axis=0) @ too_high < rule.doubt[0, 1]:
                return (day + 1) * per_day
        return None

    falls = range(int(expected * _STEPS) + 1)
    steps = bisect_left(falls, True, key=lambda each: delay(each) is not None)
    return (steps / _STEPS, windows) if steps in falls and (windows := delay(steps)) else None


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


@dataclass(frozen=True)
class AlarmState:
    """The state of all alarms after some windows. Its size does not grow with their number."""

    coverage: CoverageWatch = field(default_factory=CoverageWatch)
    width: drift.WidthWatch = field(default_factory=drift.WidthWatch)
    probabilities: drift.ProbabilityWatch = field(default_factory=drift.ProbabilityWatch)
    segments: SegmentWatch = field(default_factory=SegmentWatch)
    width_pool: Unjudged | None = None
    label_pool: Unjudged | None = None


def watch_width(
    watch: AlarmState,
    summary: Summary,
    reference: Reference,
    settings: budget.AlarmSettings,
    *,
    step: int,
    days: float | None = None,
) -> AlarmState:
    """Take in a window that has closed, whose rows span ``days`` (1/24 for an hour; None if unknown)."""
    if pool := pool_for(watch.width_pool, summary, reference):
        pool, summary = pool_widths(pool, summary)
        watch = replace(watch, width_pool=pool)
    width = drift.watch_widths(watch.width, summary, reference, settings, step=step, days=days)
    return replace(watch, width=width)


def watch_labels(
    watch: AlarmState,
    summary: Summary,
    reference: Reference,
    settings: budget.AlarmSettings,
    *,
    step: int,
    days: float | None,
    length: float = 1.0,
    watch_classes: bool = False,
) -> AlarmState:
    """Take in a window that has settled, whose rows span ``days``. A step is ``length`` days long."""
    # Rows that the promise does not count still say how good the probabilities are.
    if not summary.labels.labelled:
        return watch
    tallies = segment_tallies(summary, classes=watch_classes or reference.owed_by_class)
    if pool := pool_for(watch.label_pool, summary, reference):
        pool, summary, tallies = pool_labels(pool, summary, tallies)
        if not summary.total.labelled:
            return replace(watch, label_pool=pool)
    total = summary.total
    if total.weights:
        # The window's own clumping would discount just those windows in which heavy rows are missed.
        total = total.counted(reference.summary.total.clumping)
        tallies = {
            key: each.counted(calibrated_tally(key, reference).clumping) for key, each in tallies.items()
        }
    coverage = watch_coverage(watch.coverage, total, reference, settings, step=step, days=days, length=length)
    window = SegmentWindow(tallies, total, coverage.under.firing, step, days, weighted=pool is not None)
    probabilities = drift.watch_probabilities(
        watch.probabilities, summary, reference, settings, step=step, days=days
    )
    segments = watch_segments(watch.segments, window, reference, settings)
    return replace(watch, coverage=coverage, probabilities=probabilities, segments=segments, label_pool=pool)


def firing_alarms(
    watch: AlarmState, reference: Reference, settings: budget.AlarmSettings
) -> tuple[FiringAlarm, ...]:
    """Return what is firing now: at most one departure for each kind and segment."""
    broken = cast(AlertKind, f"{reference.promise.rate}_under")
    of_rates = (*firing_coverage(watch.coverage, reference), *firing_segments(watch.segments))
    return (
        *(replace(each, kind=broken) if each.direction == "under" else each for each in of_rates),
        *drift.firing_probabilities(watch.probabilities, reference, settings),
        *drift.firing_width(watch.width, reference, settings),
    )
