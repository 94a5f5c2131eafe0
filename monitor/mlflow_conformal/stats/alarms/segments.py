"""The alarms on under-coverage in one segment or class, and what each is compared with.

The weighted mean of a few rows leans towards the light ones, however many such means are added up. So
small windows are pooled, and so is each small segment.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from mlflow_conformal import limits
from mlflow_conformal.stats.alarms import belief
from mlflow_conformal.stats.alarms.budget import AlarmSettings, expected_coverage
from mlflow_conformal.stats.alarms.calm import UNWATCHED, CalmRule, CalmState, Detector, advance_calmly
from mlflow_conformal.stats.alarms.coverage import FiringAlarm, describe_firing
from mlflow_conformal.stats.conformal.quantile import conformal_rank
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Histogram, Moments, Tally
from mlflow_conformal.stats.outcomes import Floats

Key: TypeAlias = tuple[str, str]

CLASS_COLUMN = ""
_LEAST_CALIBRATION_ROWS = 50
_ROWS_TO_LEARN = 200
_FOUNDERS_SHARE = 0.8
_PATIENCE = 30
_ABSENCE_THAT_ENDS_A_SPELL = 30
# The part of ``false_alarm`` that the segments share, set by simulation.
_DOUBT = 0.25
_LEAST_SIZE = 30
# Keeps the state bounded where a column brings new values for ever.
_WAITING_SEGMENTS = 1_000


@dataclass(frozen=True)
class Baseline:
    """A segment's ``expected`` coverage, and the rows behind it. It is learnt until it is ``ready``."""

    rows: int
    covered: int
    expected: float
    ready: bool


def segment_tallies(summary: Summary, *, classes: bool) -> dict[Key, Tally]:
    """Return the tally of each segment that has labels."""
    columns = {**summary.by_segment, CLASS_COLUMN: summary.by_class} if classes else summary.by_segment
    return {
        (column, value): tally
        for column, tallies in columns.items()
        for value, tally in tallies.items()
        if tally.labelled
    }


def calibrated_tally(key: Key, reference: Reference) -> Tally:
    (column, value), before = key, reference.summary
    tallies = before.by_class if column == CLASS_COLUMN else before.by_segment.get(column, {})
    return tallies.get(value, Tally())


def first_baseline(key: Key, reference: Reference) -> Baseline:
    """Return what calibration says of a segment."""
    column, tally = key[0], calibrated_tally(key, reference)
    coverage, tally = tally.coverage, tally.counted(tally.clumping)
    rows = tally.labelled
    owed = reference.owed_by_class if column == CLASS_COLUMN else column == reference.owed_by_column
    if owed and (rank := conformal_rank(rows, reference.alpha)) <= rows:
        return Baseline(rows, rank, reference.target, True)
    return Baseline(rows, tally.covered, coverage or 0.0, rows >= _LEAST_CALIBRATION_ROWS)


def learn(baseline: Baseline, tally: Tally) -> Baseline:
    """Return a baseline with one more window's rows in it."""
    rows, covered = baseline.rows + tally.labelled, baseline.covered + tally.covered
    return Baseline(rows, covered, covered / rows, rows >= _ROWS_TO_LEARN)


def false_alarm_shares(
    known: Mapping[Key, object], present: Iterable[Key], reference: Reference, *, latecomers: int
) -> dict[Key, float]:
    """Return a share for each segment not yet ``known``. All the shares ever given sum to under 1.

    The values of the first window, and of its columns at calibration, split most of it evenly. Each
    later one gets the next term of a series that sums to the rest.
    """
    new = {key for key in present if key not in known}
    if not new:
        return {}
    if known:
        admitted = enumerate(_admit(sorted(new), known), latecomers)
        return {key: (1 - _FOUNDERS_SHARE) * _term(order) for order, key in admitted}
    columns = {column for column, _ in new}
    calibrated = {key for key in segment_tallies(reference.summary, classes=True) if key[0] in columns}
    founders = _admit([*sorted(calibrated), *sorted(new - calibrated)], ())
    return dict.fromkeys(founders, _FOUNDERS_SHARE / len(founders))


def _term(order: int) -> float:
    """Return a term, from 0 on, of a series that sums to 1 and falls slowly."""
    return _PATIENCE / ((order + _PATIENCE) * (order + _PATIENCE + 1))


def _admit(keys: Iterable[Key], known: Iterable[Key]) -> list[Key]:
    """Keep the state bounded where a column brings new values for ever."""
    values = Counter(column for column, _ in known)
    admitted = []
    for key in keys:
        values[key[0]] += 1
        if values[key[0]] <= limits.WATCHED_SEGMENT_VALUES:
            admitted.append(key)
    return admitted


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
    after = tuple(updated.get(key) or _unjudged(each, window) for key, each in segments.items())
    return SegmentWatch(after, latecomers)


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
        belief.scale_of(belief.COARSE, centre - tolerance, centre, centre + tolerance),
        np.column_stack([np.zeros_like(doubt), doubt]),
        belief.unmeasured_swings(belief.COARSE, reference),
        known,
        belief.calibration_days(reference),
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
        days=belief.window_span(reference, total.labelled, window.days),
    )
    judged = []
    for each, now in zip(segments, verdicts, strict=True):
        critical = now.high.firing and (each.critical or now.sure)
        judged.append(Segment(each.key, each.share, each.baseline, now.high, critical, calm=now.state))
    return judged


def _beyond_overall(edges: Floats, miss_rate: float | Floats, reference: Reference) -> Floats:
    """Raise the edges of miss rates by the window's overall fall: in points or in odds, whichever is more.

    A segment that only shares the overall fall then gathers no evidence, and has none to fire on later.
    """
    before = 1 - expected_coverage(reference)
    now = np.maximum(miss_rate, before)
    weight = edges * now * (1 - before)
    by_odds = weight / np.maximum(weight + (1 - edges) * before * (1 - now), 1e-300)
    raised = np.minimum(np.maximum(edges + now - before, by_odds), 1.0)
    return np.where(now > before, raised, edges)


@dataclass(frozen=True)
class Unjudged:
    """Rows not yet judged: those of ``windows``, and in ``segments`` those of each column's values."""

    windows: Summary = field(default_factory=Summary)
    segments: Mapping[str, Mapping[str, Tally]] = field(default_factory=dict)


def pool_for(pool: Unjudged | None, summary: Summary, reference: Reference) -> Unjudged | None:
    """Return the pool that a window goes through; None while no weights have differed."""
    if (weights := summary.total.weights) is None:
        return None
    uneven = weights.sums[0] ** 2 < summary.total.rows * weights.squares[0] * (1 - 1e-9)
    return pool or (Unjudged() if uneven or reference.summary.is_weighted else None)


def pool_widths(pool: Unjudged, summary: Summary) -> tuple[Unjudged, Summary]:
    """Return what waits after a window, and what is to be judged now, which may be nothing."""
    unbounded = {"unbounded": summary.counts.get("unbounded", 0)}
    rows = pool.windows + Summary(width=summary.width, widths=summary.widths, counts=unbounded)
    enough = rows.width.count + rows.counts["unbounded"] >= _LEAST_SIZE
    return (Unjudged(), rows) if enough else (Unjudged(rows), Summary())


def pool_labels(
    pool: Unjudged, summary: Summary, tallies: Mapping[Key, Tally]
) -> tuple[Unjudged, Summary, dict[Key, Tally]]:
    """Do the same for a window's labelled rows, and for the ``tallies`` of its segments."""
    rows = pool.windows + replace(summary, widths=Histogram(), per_class=Histogram(), by_segment={})
    found = {(column, name): each for column, held in pool.segments.items() for name, each in held.items()}
    for key, tally in tallies.items():
        found[key] = found.pop(key, Tally()) + tally
    enough = rows.total.size >= _LEAST_SIZE
    ripe = {key: each for key, each in found.items() if enough and each.size >= _LEAST_SIZE}
    waiting: dict[str, dict[str, Tally]] = {}
    for column, name in [key for key in found if key not in ripe][-_WAITING_SEGMENTS:]:
        waiting.setdefault(column, {})[name] = found[column, name]
    return (Unjudged(Summary(), waiting), rows, ripe) if enough else (Unjudged(rows, waiting), Summary(), {})
