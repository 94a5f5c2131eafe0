"""The parts of the Brier score, and how well probabilities rank."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from mlflow_conformal.stats.histogram import PROBABILITY_KEYS, Histogram
from mlflow_conformal.stats.reliability import class_histogram
from mlflow_conformal.stats.summary import Summary


@dataclass(frozen=True)
class BrierSplit:
    """The CORP split (Dimitriadis, Gneiting and Jordan, 2021).

    Brier score = miscalibration - discrimination + uncertainty.
    """

    miscalibration: float
    discrimination: float
    uncertainty: float


def one_against_rest(summary: Summary) -> list[Histogram]:
    """Return the binary problems whose Brier scores sum to the model's."""
    if not len(summary.per_class):
        return [summary.confidence]
    columns = np.unique(summary.per_class.keys // PROBABILITY_KEYS)
    return [class_histogram(summary.per_class, column) for column in columns.tolist()]


def split_brier(summary: Summary) -> BrierSplit:
    """Split the Brier score of a summary that has one, by isotonic regression on its fine histogram."""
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
    areas = []
    for histogram in one_against_rest(summary):
        count, _, events = histogram.sums.T[:3]
        others = count - events
        if pairs := events.sum() * others.sum():
            areas.append(float(events @ (np.cumsum(others) - others / 2) / pairs))
    return sum(areas) / len(areas) if areas else None
