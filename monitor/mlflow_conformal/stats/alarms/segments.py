"""The alarms on under-coverage in one segment or class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_conformal.stats.alarms.band import expected_coverage
from mlflow_conformal.stats.alarms.baselines import (
    Baseline,
    Key,
    false_alarm_shares,
    first_baseline,
    learn,
)
from mlflow_conformal.stats.alarms.belief import COARSE, scale_of
from mlflow_conformal.stats.alarms.calm import UNWATCHED, CalmRule, CalmState, Detector, advance_calmly
from mlflow_conformal.stats.alarms.clustering import (
    calibration_days,
    unmeasured_swings,
    window_span,
)
from mlflow_conformal.stats.alarms.firing import FiringAlarm, describe_firing
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference

_ABSENCE_THAT_ENDS_A_SPELL = 30
# The part of ``false_alarm`` that the segments share, set by simulation.
_DOUBT = 0.25


@dataclass(frozen=True)
class Segment:
    """``absence`` counts the windows, or days if windows are shorter, that a firing segment has missed."""

    key: tuple[str, str]
    share: float
    baseline: Baseline
    under: Detector = field(default_factory=Detector)
    critical: bool = False
    absence: float = 0.0
    calm: CalmState | None = None


@dataclass(frozen=True)
class SegmentWatch:
    segments: tuple[Segment, ...] = ()
    latecomers: int = 0


@dataclass(frozen=True)
class SegmentWindow:
    """One window's labelled rows. ``overall_under`` says whether the overall alarm is firing after it.

    The tallies of a ``weighted`` one are effective sizes, which do not add up to the total.
    """

    tallies: Mapping[Key, Tally]
    total: Tally
    overall_under: bool
    step: int
    days: float | None
    weighted: bool = False


def watch_segments(
    watch: SegmentWatch, window: SegmentWindow, reference: Reference, settings: AlarmSettings
) -> SegmentWatch:
    """Return the state after one more window."""
    segments = {each.key: each for each in watch.segments}
    shares = false_alarm_shares(segments, window.tallies, reference, latecomers=watch.latecomers)
    latecomers = watch.latecomers + (len(shares) if segments else 0)
    segments |= {key: Segment(key, share, first_baseline(key, reference)) for key, share in shares.items()}
    judged = [each for key, each in segments.items() if each.baseline.ready and key in window.tallies]
    updated = {each.key: each for each in _judge(judged, window, reference, settings)} if judged else {}
    return SegmentWatch(
        tuple(updated.get(key) or _unjudged(each, window) for key, each in segments.items()),
        latecomers,
    )


def firing_segments(watch: SegmentWatch) -> list[FiringAlarm]:
    return [
        describe_firing(each.under, "under", each.baseline.expected, critical=each.critical, segment=each.key)
        for each in watch.segments
        if each.under.firing
    ]


def _unjudged(segment: Segment, window: SegmentWindow) -> Segment:
    if tally := window.tallies.get(segment.key):
        if window.overall_under:  # A baseline learnt during a fall would excuse the next one.
            return segment
        return replace(segment, baseline=learn(segment.baseline, tally))
    if not segment.under.firing:
        return segment
    absence = segment.absence + min(window.days or 1.0, 1.0)
    if absence >= _ABSENCE_THAT_ENDS_A_SPELL:
        return Segment(segment.key, segment.share, segment.baseline)
    return replace(segment, absence=absence)


def _judge(
    segments: Sequence[Segment], window: SegmentWindow, reference: Reference, settings: AlarmSettings
) -> list[Segment]:
    tallies, total = [window.tallies[each.key] for each in segments], window.total
    seen = [Moments(each.labelled, each.covered / each.labelled) for each in tallies]
    rows, missed = np.array([(each.labelled, each.labelled - each.covered) for each in tallies], float).T
    shares, expected, known = np.array(
        [(each.share, each.baseline.expected, each.baseline.rows) for each in segments]
    ).T
    centre = np.clip(1 - expected, 0.5 / known, 1 - 0.5 / known)
    tolerance = settings.coverage_tolerance(reference.alpha)
    doubt = _DOUBT * settings.false_alarm * shares * (centre + tolerance < 1)
    rule = CalmRule(
        scale_of(COARSE, centre - tolerance, centre, centre + tolerance),
        np.column_stack([np.zeros_like(doubt), doubt]),
        unmeasured_swings(COARSE, reference),
        known,
        calibration_days(reference),
    )
    # What a segment shares with the other rows, be it a bad day or a fall, is for the overall alarm to judge.
    if window.overall_under:
        shared = np.full_like(rows, 1 - total.covered / total.labelled)
    elif window.weighted:
        noise = np.sqrt(reference.alpha / total.labelled)
        shared = np.full_like(rows, 1 - total.covered / total.labelled - noise)
    else:
        others = np.maximum(total.labelled - rows, 1.0)
        shared = (total.labelled - total.covered - missed) / others - np.sqrt(reference.alpha / others)
    own_misses = missed * centre / _beyond_overall(centre, shared, reference)
    verdicts = advance_calmly(
        rule,
        [each.calm for each in segments],
        [(UNWATCHED, each.under) for each in segments],
        np.column_stack([own_misses, rows]),
        list(zip(seen, seen, strict=True)),
        step=window.step,
        days=window_span(reference, total.labelled, window.days),
    )
    return [
        Segment(
            each.key,
            each.share,
            each.baseline,
            now.high,
            critical=now.high.firing and (each.critical or now.sure),
            calm=now.state,
        )
        for each, now in zip(segments, verdicts, strict=True)
    ]


def _beyond_overall(edges: Floats, miss_rate: float | Floats, reference: Reference) -> Floats:
    """Raise the edges of miss rates by the window's overall fall: in points or in odds, whichever is more.

    A segment that only shares the overall fall then gathers no evidence, and has none to fire on later.
    """
    before = 1 - expected_coverage(reference)
    now = np.maximum(miss_rate, before)
    weight = edges * now * (1 - before)
    by_odds = weight / np.maximum(weight + (1 - edges) * before * (1 - now), 1e-300)
    raised: Floats = np.minimum(np.maximum(edges + now - before, by_odds), 1.0)
    return np.where(now > before, raised, edges)
