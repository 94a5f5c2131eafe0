"""The alarm on mean width, which needs no labels."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from mlflow_conformal.stats.alarms.bets import Edge, mean_edges, mean_evidence
from mlflow_conformal.stats.alarms.departure import Departure, Direction, mean_figures
from mlflow_conformal.stats.alarms.detector import Detector, advance, exclusive
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.moments import Moments
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.stats.summary import Summary
from mlflow_conformal.stats.widths import width_quantile

_CAP_IN_MEDIANS = 10


@dataclass(frozen=True)
class WidthWatch:
    narrower: Detector = field(default_factory=Detector)
    wider: Detector = field(default_factory=Detector)


@dataclass(frozen=True)
class _Yardstick:
    """Widths count as ``cap`` at most, so that neither a heavy tail nor infinity swamps their mean."""

    cap: float
    mean: float
    heavy_tailed: bool
    low: Edge
    high: Edge


def watch_widths(
    watch: WidthWatch, summary: Summary, reference: Reference, settings: AlarmSettings, *, step: int
) -> WidthWatch:
    """Return the state after one more window."""
    yardstick = _yardstick(reference, settings)
    if yardstick is None or not (capped := _capped(summary, yardstick.cap)).count:
        return watch
    # Where it can be set against calibration's, the mean to report is the plain one that the charts show.
    shown = capped if yardstick.heavy_tailed else summary.width + _unbounded(summary, yardstick.cap)
    level = settings.drift_tail
    [narrower] = advance(
        [watch.narrower], mean_evidence(capped, yardstick.low), [capped], level=level, step=step
    )
    [wider] = advance([watch.wider], mean_evidence(capped, yardstick.high), [shown], level=level, step=step)
    return WidthWatch(*exclusive(narrower, wider, step))


def width_departures(watch: WidthWatch, reference: Reference, settings: AlarmSettings) -> list[Departure]:
    direction: Direction = "over" if watch.wider.firing else "under"
    detector = watch.wider if watch.wider.firing else watch.narrower
    yardstick = _yardstick(reference, settings)
    if detector.fired_step is None or yardstick is None:
        return []
    value, low, high = mean_figures(detector.seen)
    facts = detector.fired_step, detector.onset_step, value, low, high, yardstick.mean, detector.seen.count
    return [Departure("width_drift", "warning", direction, None, "width", *facts)]


@lru_cache(maxsize=64)
def _yardstick(reference: Reference, settings: AlarmSettings) -> _Yardstick | None:
    before = reference.summary
    if reference.constant_width or not len(before.widths):
        return None
    cap = max(width_quantile(before.widths, 0.99), _CAP_IN_MEDIANS * width_quantile(before.widths, 0.5))
    largest = width_quantile(before.widths, 1.0)
    cap = cap or largest
    capped = _capped(before, cap)
    edges = mean_edges(capped, tolerance=settings.width_tolerance, tail=settings.drift_tail)
    return _Yardstick(cap, capped.mean, largest > cap, *edges)


def _capped(summary: Summary, cap: float) -> Moments:
    if not len(summary.widths):
        return _unbounded(summary, cap)
    count, total = summary.widths.sums.T[:2]
    width, rows = np.minimum(total / count, cap), float(count.sum())
    mean = float(count @ width) / rows
    return Moments(round(rows), mean, float(count @ (width - mean) ** 2)) + _unbounded(summary, cap)


def _unbounded(summary: Summary, cap: float) -> Moments:
    return Moments(summary.counts.get("unbounded", 0), cap)
