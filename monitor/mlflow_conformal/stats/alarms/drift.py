"""The alarms on mean width and on a classifier's probabilities, and the days from which alarms start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from mlflow_conformal.stats.alarms import belief
from mlflow_conformal.stats.alarms.budget import AlarmSettings
from mlflow_conformal.stats.alarms.calm import (
    UNWATCHED,
    CalmRule,
    CalmState,
    Detector,
    HealthyMean,
    advance_calmly,
    advance_one,
)
from mlflow_conformal.stats.alarms.coverage import Direction, FiringAlarm, Measure
from mlflow_conformal.stats.metrics.evaluation import width_quantile
from mlflow_conformal.stats.metrics.margins import row_figures
from mlflow_conformal.stats.metrics.summary import DailyFigures, Reference, Summary
from mlflow_conformal.stats.metrics.tally import EDGE_NUDGE, Histogram, Moments
from mlflow_conformal.stats.outcomes import Floats, Outcomes

_CAP_IN_MEDIANS = 10
_WIDTH_BATCH_ROWS = 50
_DAYS_KEPT = 365
_BINS = 10
_BATCH_ROWS = 500
_BASE_RATE_ROWS = 200
# Doubling a model's log-odds adds under a tenth to its Brier score, so miscalibration is allowed less.
_MISCALIBRATION_SHARE = 0.25
# The largest standard deviation that a yes-or-no outcome can have.
_DEVIATION = 0.5
_PATTERN_KEPT = 0.95
# Shocks that outlast a day line up with the pattern a little, so miscalibration needs to be surer.
_GAP_DOUBT = 0.1


@dataclass(frozen=True)
class WidthWatch:
    """``batch`` holds the capped widths that are still too few to judge."""

    narrower: Detector = field(default_factory=Detector)
    wider: Detector = field(default_factory=Detector)
    calm: CalmState | None = None
    batch: Moments | None = None


@dataclass(frozen=True)
class _WidthBaseline:
    """Widths are capped, so that neither a heavy tail nor infinity swamps their mean."""

    capped: HealthyMean
    heavy_tailed: bool
    rule: CalmRule


def watch_widths(
    watch: WidthWatch,
    summary: Summary,
    reference: Reference,
    settings: AlarmSettings,
    *,
    step: int,
    days: float | None,
) -> WidthWatch:
    """Return the state after one more window."""
    baseline = _width_baseline(reference, settings)
    if baseline is None or not (capped := _capped(summary, baseline.capped.cap)).count:
        return watch
    # Where it can be set against calibration's, the mean to report is the plain one that the charts show.
    shown = capped if baseline.heavy_tailed else summary.width + _unbounded(summary, baseline.capped.cap)
    batch = capped + (watch.batch or Moments())
    if batch.count < _WIDTH_BATCH_ROWS:
        return replace(watch, batch=batch)
    [now] = advance_calmly(
        baseline.rule,
        [watch.calm],
        [(watch.narrower, watch.wider)],
        baseline.capped.counts(batch.mean, batch.count),
        [(batch, shown + (watch.batch or Moments()))],
        step=step,
        days=belief.window_span(reference, capped.count, days),
    )
    return WidthWatch(now.low, now.high, now.state)


def firing_width(watch: WidthWatch, reference: Reference, settings: AlarmSettings) -> list[FiringAlarm]:
    direction: Direction = "over" if watch.wider.firing else "under"
    detector = watch.wider if watch.wider.firing else watch.narrower
    baseline = _width_baseline(reference, settings)
    if detector.fired_step is None or baseline is None:
        return []
    facts = detector.fired_step, detector.onset_step, detector.seen.mean, baseline.capped.values.mean
    return [FiringAlarm("width_drift", "warning", direction, None, "width", *facts, detector.seen.count)]


@lru_cache(maxsize=64)
def _width_baseline(reference: Reference, settings: AlarmSettings) -> _WidthBaseline | None:
    before = reference.summary
    if reference.constant_width or not len(before.widths):
        return None
    cap, largest = width_cap(before), width_quantile(before.widths, 1.0)
    capped, daily = HealthyMean(_capped(before, cap), cap), reference.by_day.width if reference.by_day else ()
    limits = capped.limits(settings.width_tolerance, settings.drift_tail)
    rule = capped.rule(limits, [settings.calm_doubt] * 2, daily, reference)
    return _WidthBaseline(capped, largest > cap, rule)


def width_cap(before: Summary) -> float:
    """Return the most that one width counts for, given calibration's, of which some must be finite."""
    cap = max(width_quantile(before.widths, 0.99), _CAP_IN_MEDIANS * width_quantile(before.widths, 0.5))
    return cap or width_quantile(before.widths, 1.0)


def _capped(summary: Summary, cap: float) -> Moments:
    if not len(summary.widths):
        return _unbounded(summary, cap)
    count, total = summary.widths.sums.T[:2]
    width, rows = np.minimum(total / count, cap), float(count.sum())
    mean = float(count @ width) / rows
    return Moments(round(rows), mean, float(count @ (width - mean) ** 2)) + _unbounded(summary, cap)


def _unbounded(summary: Summary, cap: float) -> Moments:
    return Moments(summary.counts.get("unbounded", 0), cap)


def daily_figures(outcomes: Outcomes, days: Floats, summary: Summary) -> DailyFigures | None:
    """Return the figures of the latest days. ``days`` numbers each row's day, or is NaN where it has none."""
    timed = np.flatnonzero(~np.isnan(days))
    if not len(timed):
        return None
    day = np.unique(days[timed], return_inverse=True)[1]
    worth = belief.effective_rows(None if outcomes.weights is None else outcomes.weights[timed], len(timed))
    sizes = np.bincount(day, worth)

    def means(values: Floats) -> tuple[float, ...]:
        return tuple((np.bincount(day, worth * values[timed]) / sizes)[-_DAYS_KEPT:].tolist())

    rows = np.maximum(np.rint(sizes / summary.total.clumping), 1).astype(np.int64)
    covered = np.rint(np.bincount(day, worth * outcomes.covered[timed]) / sizes * rows).astype(np.int64)
    forecast = outcomes.forecast
    counts = tuple(rows[-_DAYS_KEPT:].tolist()), tuple(covered[-_DAYS_KEPT:].tolist())
    if forecast.promise.decides:
        # Its cost and Brier score are means over other rows than those that count.
        return DailyFigures(*counts)
    figures = row_figures(outcomes)
    width = means(np.minimum(figures["width"], width_cap(summary))) if len(summary.widths) else ()
    return DailyFigures(*counts, width, means(figures["brier"]) if "brier" in figures else ())


@dataclass(frozen=True)
class ProbabilityWatch:
    """Two detectors that raise one alert, whose ``spell`` (fired and onset step) lasts while either fires.

    ``batch`` holds the binned rows that are still too few to judge, and ``classes`` the recent label counts.
    ``pattern`` is a running mean of the gap in each bin.
    """

    brier: Detector = field(default_factory=Detector)
    miscalibration: Detector = field(default_factory=Detector)
    spell: tuple[int, int] | None = None
    batch: tuple[float, ...] = ()
    classes: dict[str, float] = field(default_factory=dict)
    calm_brier: CalmState | None = None
    calm_miscalibration: CalmState | None = None
    pattern: tuple[float, ...] = ()


@dataclass(frozen=True)
class _Baseline:
    """The rules are for the Brier score, and for the root of miscalibration as a rate around a half."""

    scores: HealthyMean
    uncertainty: float
    miscalibration: float
    brier_rule: CalmRule
    gap_rule: CalmRule


def watch_probabilities(
    watch: ProbabilityWatch,
    summary: Summary,
    reference: Reference,
    settings: AlarmSettings,
    *,
    step: int,
    days: float | None,
) -> ProbabilityWatch:
    """Return the state after one more window."""
    if not (summary.brier.count and len(summary.confidence) and len(reference.summary.confidence)):
        return watch
    baseline, scores = _baseline(reference, settings), summary.brier
    span, classes = belief.window_span(reference, scores.count, days), _recent_classes(watch.classes, summary)
    # A more even base rate raises the score of a model whose skill is intact.
    harder = max(_uncertainty(classes) / baseline.uncertainty, 1.0) if baseline.uncertainty > 0 else 1.0
    counts = baseline.scores.counts(scores.mean / harder, scores.count)
    sides = UNWATCHED, watch.brier
    now = advance_one(baseline.brier_rule, watch.calm_brier, sides, counts, scores, step, span)
    watch = replace(watch, brier=now.high, calm_brier=now.state, classes=classes)
    bins = _binned(summary.confidence)
    if watch.batch:
        bins += np.reshape(watch.batch, bins.shape)
    if bins[0].sum() >= _BATCH_ROWS:
        watch = _judge_batch(watch, bins, baseline, reference, step, span)
    else:
        watch = replace(watch, batch=tuple(bins.ravel().tolist()))
    onsets = [each.onset_step for each in (watch.brier, watch.miscalibration) if each.firing]
    return replace(watch, spell=(watch.spell or (step, min(onsets))) if onsets else None)


def _judge_batch(
    watch: ProbabilityWatch, bins: Floats, baseline: _Baseline, reference: Reference, step: int, span: float
) -> ProbabilityWatch:
    # A day's shock opens a gap too, but in any direction. Only the part along the earlier gaps is lasting.
    gaps, pattern = _gaps(bins), np.array(watch.pattern or _gaps(_binned(reference.summary.confidence)))
    lasting = gaps @ pattern / max(float(np.linalg.norm(pattern)), 1e-12)
    rows, squared_gap, noise = _squared_gap(bins)
    rate = min(max(0.5 + lasting - math.sqrt(baseline.miscalibration), 0.0), 1.0)
    seen = Moments(rows, max(squared_gap - noise, 0.0))
    sides, counts = (UNWATCHED, watch.miscalibration), np.array([[rate * rows, rows]])
    now = advance_one(baseline.gap_rule, watch.calm_miscalibration, sides, counts, seen, step, span)
    kept = tuple((_PATTERN_KEPT * pattern + (1 - _PATTERN_KEPT) * gaps).tolist())
    return replace(watch, batch=(), miscalibration=now.high, calm_miscalibration=now.state, pattern=kept)


def firing_probabilities(
    watch: ProbabilityWatch, reference: Reference, settings: AlarmSettings
) -> list[FiringAlarm]:
    if watch.spell is None:
        return []
    measure: Measure
    if watch.brier.firing:
        measure, seen, expected = "brier", watch.brier.seen, reference.summary.brier.mean
    else:
        measure, seen = "miscalibration", watch.miscalibration.seen
        expected = _baseline(reference, settings).miscalibration
    facts = *watch.spell, seen.mean, expected, seen.count
    return [FiringAlarm("calibration_drift", "warning", "over", None, measure, *facts)]


@lru_cache(maxsize=64)
def _baseline(reference: Reference, settings: AlarmSettings) -> _Baseline:
    before = reference.summary
    # One imagined blunder stands for those too rare to have shown at calibration.
    blunder = 1.0 if reference.task == "binary" else 2.0
    brier = HealthyMean(before.brier + Moments(1, blunder), blunder)
    _, edge = brier.limits(settings.brier_tolerance, settings.drift_tail)
    doubt, daily = [0.0, settings.calm_doubt], reference.by_day.brier if reference.by_day else ()
    brier_rule = brier.rule((brier.values.mean**2 / edge, edge), doubt, daily, reference)
    rows, squared_gap, noise = _squared_gap(_binned(before.confidence))
    miscalibration = max(squared_gap - noise, 0.0)
    error = -float(ndtri(settings.drift_tail)) * _DEVIATION / math.sqrt(rows)
    # A multiclass Brier score counts an error twice: for the class named, and for the true one.
    score = before.brier.mean / (1 if reference.task == "binary" else 2)
    matters = _MISCALIBRATION_SHARE * settings.brier_tolerance * score
    limit = max(miscalibration + matters, (math.sqrt(max(squared_gap, noise)) + error) ** 2 - noise)
    gap = math.sqrt(limit) - math.sqrt(miscalibration)
    gap_rule = CalmRule(
        belief.scale_of(belief.FINE, 0.5 - gap, 0.5, 0.5 + gap),
        _GAP_DOUBT * np.array([doubt]),
        belief.unmeasured_swings(belief.FINE, reference),
        np.array([brier.values.count]),
        belief.calibration_days(reference),
    )
    return _Baseline(brier, _uncertainty(before.class_sizes), miscalibration, brier_rule, gap_rule)


def _recent_classes(earlier: Mapping[str, float], summary: Summary) -> dict[str, float]:
    """Return the window's label counts, topped up from earlier windows if it is small."""
    counts = summary.class_sizes
    wanted = _BASE_RATE_ROWS - sum(counts.values())
    if wanted <= 0 or not earlier:
        return counts
    kept = min(wanted / sum(earlier.values()), 1.0)
    return {
        name: counts.get(name, 0.0) + kept * earlier.get(name, 0.0) for name in sorted({*earlier, *counts})
    }


def _uncertainty(classes: Mapping[str, float]) -> float:
    rows = sum(classes.values())
    return 1 - sum((count / rows) ** 2 for count in classes.values()) if rows else 0.0


def _binned(confidence: Histogram) -> Floats:
    """Return (3, bins): rows, summed probability and events."""
    count, stated, events = confidence.sums.T[:3]
    slots = np.minimum(stated / count * _BINS + EDGE_NUDGE, _BINS - 1).astype(np.int64)
    return np.array([np.bincount(slots, column, _BINS) for column in (count, stated, events)], np.float64)


def _gaps(bins: Floats) -> Floats:
    """Return each bin's observed less its stated rate, scaled so that the squares sum to the squared gap."""
    count, stated, events = bins
    return np.asarray((events - stated) / np.sqrt(np.maximum(count, 1) * count.sum()))


def _squared_gap(bins: Floats) -> tuple[int, float, float]:
    """Return the rows, the mean squared gap of stated and observed rates, and what chance adds to that."""
    count, stated, events = bins[:, bins[0] > 0]
    stated, observed, rows = stated / count, events / count, float(count.sum())
    variance = np.maximum(stated * (1 - stated), observed * (1 - observed))
    return round(rows), float(count @ (observed - stated) ** 2) / rows, float(variance.sum()) / rows
