"""The calm rule: fire when the lasting level of a rate or a mean has very probably moved."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaincinv

from mlflow_conformal.stats.alarms.belief import (
    FINE,
    MOVED,
    OWN,
    Scale,
    calibration_days,
    decode,
    encode,
    first_belief,
    log_likelihood,
    measured_swings,
    scale_of,
    update,
)
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.metrics.tally import Moments
from mlflow_conformal.stats.outcomes import Floats

_HEALTHY_RATE = 0.1
# Unlike a rate of misses, a mean is as likely to start too low as too high.
_MOVED_AT_START = (0.15, 0.15)
# One row, however wild, moves a window's mean by this many standard errors at most.
_WILDEST_ROW = 3.0


@dataclass(frozen=True)
class Detector:
    """One side of a figure's healthy range. ``seen`` holds the rows since the ``onset_step``.

    While it is quiet, ``run`` is a CUSUM of the excess, whose last zero is that onset.
    """

    run: float = 0.0
    onset_step: int = 0
    fired_step: int | None = None
    seen: Moments = field(default_factory=Moments)

    @property
    def firing(self) -> bool:
        return self.fired_step is not None


# The detectors of a rate that is too low, and of one that is too high.
Pair: TypeAlias = tuple[Detector, Detector]

# Stands for a side that can never fire, and costs no work.
UNWATCHED = Detector()

_MOVED_IF_FIRING = 0.75
_DOUBT_TO_RESOLVE, _DAYS_TO_RESOLVE = 0.1, 3.0
_CHANCE_TO_LEARN = 0.7
# The units in which a run of excess events is stored.
_RUN_PER_EVENT = 0.45
_LONGEST_RUN = 7.0


@dataclass(frozen=True)
class CalmState:
    """What the calm rule has learnt of one rate, up to the window ``step``.

    ``belief`` is as of the ``last`` whole day, given as events and rows. Shorter windows add up in ``today``,
    which spans ``elapsed`` days so far. ``usual`` is the model's own level. A firing alarm has
    looked recovered for ``recovered`` days; -1 marks the window in which it resolved.
    """

    belief: str
    usual: float
    step: int
    last: tuple[float, float] = (0.0, 0.0)
    today: tuple[float, float] = (0.0, 0.0)
    elapsed: float = 0.0
    recovered: float = 0.0


@dataclass(frozen=True, eq=False)
class CalmRule:
    """How k rates are judged.

    Each fires once the chance that it has not moved is under ``doubt`` (k, 2: below and above; 0 for never).
    Calibration had ``rows`` over ``days``, and left ``swings`` as the chances of the grid's swings.
    ``moved`` are the chances that a rate is too low, and too high, from its first window.
    """

    scale: Scale
    doubt: Floats
    swings: Floats
    rows: Floats
    days: float
    moved: tuple[float, float] = (0.02, 0.15)


@dataclass(frozen=True)
class Verdict:
    """One rate after a window. ``sure`` says that the window would have fired on the high side by itself."""

    state: CalmState
    low: Detector
    high: Detector
    sure: bool


class _Signs(NamedTuple):
    """For each side of a rate: whether a move is ``sure`` or it is ``back``, and its excess events."""

    sure: list[bool]
    back: list[bool]
    excess: list[float]
    limit: float


def starting_belief(rule: CalmRule, firing: Sequence[Sequence[bool]]) -> Floats:
    """An alarm that is stored as firing, with no belief, starts as probably right and ends on evidence."""
    moved = np.where(firing, _MOVED_IF_FIRING, rule.moved)
    return first_belief(rule.scale, rule.swings, rows=rule.rows, days=rule.days, moved=moved)


def departures(scale: Scale, usual: Floats) -> Floats:
    """Return (k, 2, levels): 1 for each level that counts as too low, and as too high.

    Those lie beyond the healthy range, and clear of the usual level, which luck may have put beyond it too.
    """
    below = scale.ends[:, 1:] <= (usual - (scale.centre - scale.low) / 2)[:, None]
    above = scale.ends[:, :-1] >= (usual + (scale.high - scale.centre) / 2)[:, None]
    return np.array([below & (scale.grid.side < 0), above & (scale.grid.side > 0)], float).swapaxes(0, 1)


def advance_calmly(
    rule: CalmRule,
    states: Sequence[CalmState | None],
    detectors: Sequence[Pair],
    counts: Floats,
    seen: Sequence[tuple[Moments, Moments]],
    *,
    step: int,
    days: float,
) -> list[Verdict]:
    """Take in one window's events and rows (k, 2). ``seen`` are the figures that each detector reports."""
    scale, known = rule.scale, _started(rule, states, detectors, counts, step, days)
    table = np.array([(*each.last, *each.today, each.usual, each.elapsed, each.step) for each in known])
    last, today, usual = table[:, :2], table[:, 2:4] + counts, table[:, 4]
    elapsed = table[:, 5] + days * np.maximum(step - table[:, 6], 1)
    whole = elapsed + days / 2 >= 1
    # The rest of a day is taken to be as usual, so that a rush hour does not pass for a change.
    to_come = np.maximum(last[:, 1] - today[:, 1], 0.0) * ~whole
    fit = log_likelihood(scale, today + np.array([to_come * usual, to_come]).T, last, days)
    away = departures(scale, usual)
    quiet = np.array([[not (low.firing or high.firing)] for low, high in detectors])
    held = away * ((rule.doubt > 0) & quiet)[:, :, None]
    belief = update(scale.grid, decode(scale.grid, [each.belief for each in known]), fit, held, days)

    by_level = belief.sum(axis=2)
    own = by_level[:, OWN].sum(axis=1)
    own_level = (by_level[:, OWN] * scale.levels).sum(axis=1) / np.maximum(own, _CHANCE_TO_LEARN)
    levels = np.where(own > _CHANCE_TO_LEARN, own_level, usual)
    days_ended = zip(encode(belief), levels.tolist(), today.tolist(), strict=True)
    after = [
        CalmState(text, level, step, tuple(day))
        if ended
        else CalmState(state.belief, state.usual, step, state.last, tuple(day), passed)
        for state, (text, level, day), ended, passed in zip(
            known, days_ended, whole, elapsed.tolist(), strict=True
        )
    ]
    volume = np.maximum(last[:, 1], today[:, 1])
    signs = _signs(rule, by_level @ away.transpose(0, 2, 1), usual, counts, volume)
    return [_decide(*each, days) for each in zip(known, after, detectors, signs, seen, strict=True)]


def advance_one(
    rule: CalmRule, state: CalmState | None, pair: Pair, counts: Floats, seen: Moments, step: int, days: float
) -> Verdict:
    """Do the same for one rate, whose detectors report the same figure."""
    return advance_calmly(rule, [state], [pair], counts, [(seen, seen)], step=step, days=days)[0]


def _signs(rule: CalmRule, chances: Floats, usual: Floats, counts: Floats, volume: Floats) -> list[_Signs]:
    scale = rule.scale
    sure = (1 - chances[:, MOVED] < rule.doubt) & (rule.doubt > 0)
    back = chances.sum(axis=1) < _DOUBT_TO_RESOLVE
    (events, rows), offset = counts.T, usual - scale.centre
    lacking = rows * (scale.low + np.minimum(offset, 0.0)) - events
    surplus = events - rows * (scale.high + np.maximum(offset, 0.0))
    parts = sure, back, np.array([lacking, surplus]).T, 2 * scale.centre * volume
    return [_Signs(*each) for each in zip(*(part.tolist() for part in parts), strict=True)]


def _decide(
    before: CalmState, state: CalmState, pair: Pair, signs: _Signs, seen: tuple[Moments, Moments], days: float
) -> Verdict:
    sides = []
    for side, detector in enumerate(pair):
        if detector is UNWATCHED:
            sides.append(detector)
            continue
        if detector.firing:
            recovered = before.recovered + days if signs.back[side] else 0.0
            resolves = signs.back[side] and recovered + days / 2 > _DAYS_TO_RESOLVE
            state = replace(state, usual=before.usual, recovered=-1.0 if resolves else recovered)
            going_on = replace(detector, run=0.0, seen=detector.seen + seen[side])
            sides.append(Detector() if resolves else going_on)
            continue
        detector = extend_run(detector, signs.excess[side], signs.limit, seen[side], state.step)
        fires = signs.sure[side] and before.recovered >= 0
        sides.append(replace(detector, run=0.0, fired_step=state.step) if fires else detector)
    low, high = sides
    if low.firing and high.firing:
        # The spell on one side ends when the other side fires.
        state = replace(state, recovered=0.0)
        low, high = (low, Detector()) if low.fired_step == state.step else (Detector(), high)
    return Verdict(state, low, high, signs.sure[1])


def _started(
    rule: CalmRule,
    states: Sequence[CalmState | None],
    detectors: Sequence[Pair],
    counts: Floats,
    step: int,
    days: float,
) -> list[CalmState]:
    if all(states):
        return [each for each in states if each]
    texts = encode(starting_belief(rule, [[each.firing for each in pair] for pair in detectors]))
    # A first window that is part of a day stands for the volume of the day before, at the expected rate.
    volumes = counts[:, 1] / max(days, 1 / 24) * (days < 1)
    return [
        state or CalmState(text, centre, step - 1, (centre * rows, rows))
        for state, text, centre, rows in zip(
            states, texts, rule.scale.centre.tolist(), volumes.tolist(), strict=True
        )
    ]


def extend_run(detector: Detector, excess: float, limit: float, seen: Moments, step: int) -> Detector:
    """Add a window's ``excess`` events to a CUSUM, whose last zero is the onset.

    It holds ``limit`` events at most, so that it soon returns to zero when the excess has ended.
    """
    onset = step
    if detector.run > 0:
        onset, seen = min(detector.onset_step, step), detector.seen + seen
    run = min(detector.run + _RUN_PER_EVENT * excess, max(_RUN_PER_EVENT * limit, _LONGEST_RUN))
    return Detector(run=max(run, 0.0), onset_step=onset, seen=seen)


@dataclass(frozen=True)
class HealthyMean:
    """The values at calibration, of which none can be larger than ``cap``."""

    values: Moments
    cap: float

    def counts(self, means: ArrayLike, rows: ArrayLike) -> Floats:
        """Return the events and trials (k, 2) that stand for means over some rows."""
        unit, count = _HEALTHY_RATE / self.values.mean, np.atleast_1d(rows).astype(float)
        variance = self.values.variance / count + (self.cap / (_WILDEST_ROW * count)) ** 2
        trials = _HEALTHY_RATE * (1 - _HEALTHY_RATE) / (variance * unit**2)
        return np.column_stack([np.minimum(np.multiply(means, unit), 1.0) * trials, trials])

    def limits(self, tolerance: float, tail: float) -> tuple[float, float]:
        """Return the healthy range: the wider of the tolerance and the sampling error at calibration.

        The error is that of a gamma variable, which allows for skew where a few rows make up the mean.
        """
        mean = self.values.mean
        shape = self.values.count * mean**2 / max(self.values.variance, (1e-4 * mean) ** 2)
        low = min(1 - tolerance, float(gammaincinv(shape, tail)) / shape)
        high = max(1 + tolerance, float(gammaincinv(shape + 1, 1 - tail)) / shape)
        return mean * low, mean * high

    def rule(
        self, limits: tuple[float, float], doubt: list[float], daily: Sequence[float], reference: Reference
    ) -> CalmRule:
        """Return the rule for a healthy range, given the ``daily`` means at calibration, if any."""
        low, high = (_HEALTHY_RATE * each / self.values.mean for each in limits)
        scale = scale_of(FINE, low, _HEALTHY_RATE, high)
        days = self.counts(daily, reference.by_day.rows if reference.by_day and daily else ())
        rows = self.counts(self.values.mean, self.values.count)[:, 1]
        allowed = np.array([doubt]) * [low > 0, high < 1]
        swings = measured_swings(scale, reference, days)
        return CalmRule(scale, allowed, swings, rows, calibration_days(reference), _MOVED_AT_START)
