"""All the alarms of one series, as a fold over its windows: the same windows give the same state."""

from dataclasses import dataclass, field, replace
from typing import cast

from mlflow_conformal.alerts import AlertKind
from mlflow_conformal.stats.alarms.baselines import calibrated_tally, segment_tallies
from mlflow_conformal.stats.alarms.coverage import CoverageWatch, firing_coverage, watch_coverage
from mlflow_conformal.stats.alarms.firing import FiringAlarm
from mlflow_conformal.stats.alarms.pooling import Unjudged, pool_for, pool_labels, pool_widths
from mlflow_conformal.stats.alarms.probabilities import (
    ProbabilityWatch,
    firing_probabilities,
    watch_probabilities,
)
from mlflow_conformal.stats.alarms.segments import (
    SegmentWatch,
    SegmentWindow,
    firing_segments,
    watch_segments,
)
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.alarms.width import WidthWatch, firing_width, watch_widths
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.reference import Reference


@dataclass(frozen=True)
class AlarmState:
    """The state of all alarms after some windows. Its size does not grow with their number."""

    coverage: CoverageWatch = field(default_factory=CoverageWatch)
    width: WidthWatch = field(default_factory=WidthWatch)
    probabilities: ProbabilityWatch = field(default_factory=ProbabilityWatch)
    segments: SegmentWatch = field(default_factory=SegmentWatch)
    width_pool: Unjudged | None = None
    label_pool: Unjudged | None = None


def watch_width(
    watch: AlarmState,
    summary: Summary,
    reference: Reference,
    settings: AlarmSettings,
    *,
    step: int,
    days: float | None = None,
) -> AlarmState:
    """Take in a window that has closed, whose rows span ``days`` (1/24 for an hour; None if unknown)."""
    if pool := pool_for(watch.width_pool, summary, reference):
        pool, summary = pool_widths(pool, summary)
        watch = replace(watch, width_pool=pool)
    return replace(watch, width=watch_widths(watch.width, summary, reference, settings, step=step, days=days))


def watch_labels(
    watch: AlarmState,
    summary: Summary,
    reference: Reference,
    settings: AlarmSettings,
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
    return AlarmState(
        coverage,
        watch.width,
        watch_probabilities(watch.probabilities, summary, reference, settings, step=step, days=days),
        watch_segments(watch.segments, window, reference, settings),
        watch.width_pool,
        pool,
    )


def firing_alarms(
    watch: AlarmState, reference: Reference, settings: AlarmSettings
) -> tuple[FiringAlarm, ...]:
    """Return what is firing now: at most one departure for each kind and segment."""
    broken = cast(AlertKind, f"{reference.promise.rate}_under")
    of_rates = (*firing_coverage(watch.coverage, reference), *firing_segments(watch.segments))
    return (
        *(replace(each, kind=broken) if each.direction == "under" else each for each in of_rates),
        *firing_probabilities(watch.probabilities, reference, settings),
        *firing_width(watch.width, reference, settings),
    )
