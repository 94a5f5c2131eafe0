"""Whether stated probabilities, or nominal coverage, match what happened; and the Brier score's parts."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import erfc

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.metrics.summary import LEVEL_STEPS, Summary
from mlflow_conformal.stats.metrics.tally import EDGE_NUDGE, PROBABILITY_KEYS, Histogram, rate_interval
from mlflow_conformal.stats.outcomes import Floats

Binning: TypeAlias = Literal["uniform", "quantile"]
Verdict: TypeAlias = Literal["over-confident", "under-confident", "miscalibrated", "about right", "undecided"]

_NOMINAL_PERCENTS = (*range(5, 100, 5), 99)
_GAP_THAT_MATTERS = 0.02
_ROWS_FOR_A_VERDICT = 30


@dataclass(frozen=True)
class CurvePoint:
    """What was stated for ``count`` rows, and the rate observed among them."""

    stated: float
    observed: float
    count: int

    @property
    def interval(self) -> tuple[float, float]:
        return rate_interval(round(self.observed * self.count), self.count)


Curve: TypeAlias = tuple[CurvePoint, ...]


def class_histogram(per_class: Histogram, column: int) -> Histogram:
    """Return one class's part of a multiclass histogram."""
    rows = slice(*per_class.keys.searchsorted([column * PROBABILITY_KEYS, (column + 1) * PROBABILITY_KEYS]))
    return Histogram(per_class.keys[rows] % PROBABILITY_KEYS, per_class.sums[rows])


def probability_curve(histogram: Histogram, *, bins: int = 10, binning: Binning = "uniform") -> Curve:
    """Return mean probability against observed rate for each bin that has rows.

    Uniform bins are ``[a, b)``, the last one closed. Quantile bins never part equal probabilities.
    """
    if binning not in ("uniform", "quantile"):
        raise InputError(f"binning must be 'uniform' or 'quantile', got {binning!r}.")
    if not 1 <= bins <= 200 or (binning == "uniform" and 200 % bins):
        raise InputError(f"bins must be from 1 to 200 and, if uniform, divide 200, got {bins}. Try 10 or 20.")
    if not len(histogram):
        return ()
    found = _bins(histogram, bins, binning)
    return tuple(CurvePoint(total / rows, hits / rows, max(round(rows), 1)) for rows, total, hits in found)


def probability_error(histogram: Histogram) -> float:
    """Return the ``calibration_error`` of ten uniform bins, whose weighted counts are not rounded."""
    found = _bins(histogram, 10, "uniform")
    gaps = sum(rows * abs(total / rows - hits / rows) for rows, total, hits in found)
    return gaps / sum(rows for rows, _, _ in found)


def _bins(histogram: Histogram, bins: int, binning: Binning) -> list[list[float]]:
    """Return each bin's rows, summed probability and events."""
    count, stated, events = histogram.sums.T[:3]
    position = stated / count if binning == "uniform" else (np.cumsum(count) - count / 2) / count.sum()
    slots = np.minimum(position * bins + EDGE_NUDGE * bins / 200, bins - 1).astype(np.int64)
    coarse: list[list[float]] = Histogram.of(slots, count, stated, events).sums[:, 1:].tolist()
    return coarse


def coverage_curve(levels: Histogram) -> Curve:
    """Return achieved against nominal coverage, from 5% to 99%."""
    if not len(levels):
        return ()
    count = levels.sums[:, 0]
    rows = float(count.sum())
    return tuple(
        CurvePoint(percent / LEVEL_STEPS, float(count[levels.keys < percent].sum()) / rows, round(rows))
        for percent in _NOMINAL_PERCENTS
    )


def calibration_error(curve: Curve) -> float:
    """Return the mean distance of a curve from the diagonal, weighted by count (ECE)."""
    gaps = sum(point.count * abs(point.stated - point.observed) for point in curve)
    return gaps / sum(point.count for point in curve)


def calibration_p_value(histogram: Histogram) -> float:
    """Return the p-value of "these probabilities are calibrated", for independent rows.

    Takes the smaller of two tests that need no choice of bins, and doubles it. Kuiper's, on the range of
    the cumulative residual, sees a shift anywhere; Spiegelhalter's is sharper on over- and
    under-confidence.
    """
    if not len(histogram):
        return 1.0
    count, stated, events, variance = histogram.sums.T
    residual = events - stated
    if variance.sum() <= 0:
        return float(not residual.any())
    path = np.concatenate([[0.0], np.cumsum(residual)])
    # One surprise among near-certain rows would swamp a normal approximation; one event is let pass.
    kuiper = _brownian_range_tail(max(float(np.ptp(path)) - 1, 0) / math.sqrt(variance.sum()))
    lean = 1 - 2 * stated / count
    spread = math.sqrt(float(lean**2 @ variance))
    excess = max(abs(float(lean @ residual)) - 1, 0)
    spiegelhalter = math.erfc(excess / spread / math.sqrt(2)) if spread else 1.0
    return min(1.0, 2 * min(kuiper, spiegelhalter))


def _brownian_range_tail(reach: float) -> float:
    """Feller's series for the chance that Brownian motion on [0, 1] spans more than ``reach``."""
    if reach < 0.4:
        return 1.0
    terms: Floats = np.arange(1.0, 41.0)
    return min(1.0, float(4 * ((-1) ** (terms - 1) * terms * erfc(terms * reach / math.sqrt(2))).sum()))


def probability_verdict(histogram: Histogram, *, binary: bool) -> Verdict:
    """Say how the probabilities err, if the error is both real and large enough to matter."""
    if not len(histogram) or histogram.sums[:, 0].sum() < _ROWS_FOR_A_VERDICT:
        return "undecided"
    count, stated, events = histogram.sums.T[:3]
    # A binary model that says 0.1 is 90% confident, of the other class.
    side = np.where(stated / count < 0.5, -1.0, 1.0) if binary else np.ones_like(count)
    overconfidence = float(side @ (stated - events) / count.sum())
    error = probability_error(histogram)
    # Two points is no small gap for an event that happens once in a hundred rows.
    rarity = max(min(rate, 1 - rate) for rate in (stated.sum() / count.sum(), events.sum() / count.sum()))
    matters = min(_GAP_THAT_MATTERS, rarity / 4) if binary else _GAP_THAT_MATTERS
    return _verdict(overconfidence, error, real=calibration_p_value(histogram) < 0.05, matters=matters)


def coverage_verdict(curve: Curve, n_calibration: int) -> Verdict:
    """Say how intervals err across nominal levels: too narrow is over-confident."""
    if not curve or curve[0].count < _ROWS_FOR_A_VERDICT:
        return "undecided"
    gaps = np.array([point.stated - point.observed for point in curve])
    # The two-sample Kolmogorov-Smirnov bound at 5%, since the calibration scores are a sample too.
    noise = 1.358 * math.sqrt(1 / curve[0].count + 1 / n_calibration)
    return _verdict(float(gaps.mean()), calibration_error(curve), real=bool(np.abs(gaps).max() > noise))


def _verdict(
    overconfidence: float, error: float, *, real: bool, matters: float = _GAP_THAT_MATTERS
) -> Verdict:
    if error <= matters:
        return "about right"
    if not real:
        return "about right" if error <= 2 * matters else "undecided"
    if abs(overconfidence) < error / 2:
        return "miscalibrated"
    return "over-confident" if overconfidence > 0 else "under-confident"


@dataclass(frozen=True)
class BrierSplit:
    """The CORP split (Dimitriadis, Gneiting and Jordan, 2021).

    Brier score = miscalibration - discrimination + uncertainty.
    """

    miscalibration: float
    discrimination: float
    uncertainty: float


@dataclass(frozen=True)
class ClassArea:
    """One class's ROC AUC against the rest, its sampling variance, and the rows on its smaller side."""

    area: float
    variance: float
    cases: int


def one_against_rest(summary: Summary) -> list[Histogram]:
    """Return the binary problems whose Brier scores sum to the model's, in class order."""
    if not len(summary.per_class):
        return [summary.confidence] if len(summary.confidence) else []
    columns = np.unique(summary.per_class.keys // PROBABILITY_KEYS)
    return [class_histogram(summary.per_class, column) for column in columns.tolist()]


def split_brier(summary: Summary) -> BrierSplit:
    """Split the Brier score of a summary that has one, by isotonic regression on its fine histogram."""
    from scipy.optimize import isotonic_regression

    recalibrated = uncertainty = 0.0
    for histogram in one_against_rest(summary):
        count, _, events = histogram.sums.T[:3]
        fitted = isotonic_regression(events / count, weights=count).x
        recalibrated += float(count @ (fitted * (1 - fitted)) / count.sum())
        base_rate = float(events.sum() / count.sum())
        uncertainty += base_rate * (1 - base_rate)
    # The histogram cannot see ranking inside one of its steps, which the score itself can.
    recalibrated = min(recalibrated, summary.brier.mean, uncertainty)
    return BrierSplit(summary.brier.mean - recalibrated, uncertainty - recalibrated, uncertainty)


def area_under_curve(summary: Summary) -> float | None:
    """Return the ROC AUC, averaged over the classes that both occur and fail to; None if none does."""
    areas = [each.area for each in class_areas(summary).values()]
    return sum(areas) / len(areas) if areas else None


def class_areas(summary: Summary) -> dict[int, ClassArea]:
    """Return the AUC of each binary problem that has both outcomes, with DeLong's variance."""
    areas = {}
    for column, histogram in enumerate(one_against_rest(summary)):
        count, _, events = histogram.sums.T[:3]
        others = count - events
        if not (cases := min(events.sum(), others.sum())):
            continue
        beats = (np.cumsum(others) - others / 2) / others.sum()
        beaten = 1 - (np.cumsum(events) - events / 2) / events.sum()
        area = float(events @ beats / events.sum())
        variance = events @ (beats - area) ** 2 / events.sum() ** 2
        variance += others @ (beaten - area) ** 2 / others.sum() ** 2
        # A few cases that all rank perfectly show no variance, though the next might not.
        areas[column] = ClassArea(area, float(variance + 0.25 / cases**2), round(cases))
    return areas
