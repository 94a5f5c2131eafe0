"""The alarm on mean width, which needs no labels."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from mlflow_conformal.stats.alarms.calm import CalmRule, CalmState, Detector, advance_calmly
from mlflow_conformal.stats.alarms.clustering import window_span
from mlflow_conformal.stats.alarms.firing import Direction, FiringAlarm
from mlflow_conformal.stats.alarms.means import HealthyMean
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.widths import width_quantile
from mlflow_conformal.stats.reference import Reference

_CAP_IN_MEDIANS = 10
_BATCH_ROWS = 50


@dataclass(frozen=True)
class WidthWatch:
    """``batch`` holds the capped widths that are still too few to judge."""

    narrower: Detector = field(default_factory=Detector)
    wider: Detector = field(default_factory=Detector)
    calm: CalmState | None = None
    batch: Moments | None = None


@dataclass(frozen=True)
class _Baseline:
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
    baseline = _baseline(reference, settings)
    if baseline is None or not (capped := _capped(summary, baseline.capped.cap)).count:
        return watch
    # Where it can be set against calibration's, the mean to report is the plain one that the charts show.
    shown = capped if baseline.heavy_tailed else summary.width + _unbounded(summary, baseline.capped.cap)
    batch = capped + (watch.batch or Moments())
    if batch.count < _BATCH_ROWS:
        return replace(watch, batch=batch)
    [now] = advance_calmly(
        baseline.rule,
        [watch.calm],
        [(watch.narrower, watch.wider)],
        baseline.capped.counts(batch.mean, batch.count),
        [(batch, shown + (watch.batch or Moments()))],
        step=step,
        days=window_span(reference, capped.count, days),
    )
    return WidthWatch(now.low, now.high, now.state)


def firing_width(watch: WidthWatch, reference: Reference, settings: AlarmSettings) -> list[FiringAlarm]:
    direction: Direction = "over" if watch.wider.firing else "under"
    detector = watch.wider if watch.wider.firing else watch.narrower
    baseline = _baseline(reference, settings)
    if detector.fired_step is None or baseline is None:
        return []
    facts = detector.fired_step, detector.onset_step, detector.seen.mean, baseline.capped.values.mean
    return [FiringAlarm("width_drift", "warning", direction, None, "width", *facts, detector.seen.count)]


@lru_cache(maxsize=64)
def _baseline(reference: Reference, settings: AlarmSettings) -> _Baseline | None:
    before = reference.summary
    if reference.constant_width or not len(before.widths):
        return None
    cap, largest = width_cap(before), width_quantile(before.widths, 1.0)
    capped, daily = HealthyMean(_capped(before, cap), cap), reference.by_day.width if reference.by_day else ()
    limits = capped.limits(settings.width_tolerance, settings.drift_tail)
    return _Baseline(capped, largest > cap, capped.rule(limits, [settings.calm_doubt] * 2, daily, reference))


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
