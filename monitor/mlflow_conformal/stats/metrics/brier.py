"""The parts of the Brier score, and how well probabilities rank."""

from dataclasses import dataclass

import numpy as np

from mlflow_conformal.stats.metrics.histogram import PROBABILITY_KEYS, Histogram
from mlflow_conformal.stats.metrics.reliability import class_histogram
from mlflow_conformal.stats.metrics.summary import Summary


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
