"""The calibration rows by day, from which the calm alarms first learn how far days swing."""

import numpy as np

from mlflow_conformal.stats.alarms.clustering import effective_rows
from mlflow_conformal.stats.alarms.width import width_cap
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.comparison import row_figures
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.outcomes import Outcomes
from mlflow_conformal.stats.reference import DailyFigures

_DAYS_KEPT = 365


def daily_figures(outcomes: Outcomes, days: Floats, summary: Summary) -> DailyFigures | None:
    """Return the figures of the latest days. ``days`` numbers each row's day, or is NaN where it has none."""
    timed = np.flatnonzero(~np.isnan(days))
    if not len(timed):
        return None
    day = np.unique(days[timed], return_inverse=True)[1]
    worth = effective_rows(None if outcomes.weights is None else outcomes.weights[timed], len(timed))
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
