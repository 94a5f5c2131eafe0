"""False alarms on a healthy stream whose negatives are sampled 1 in 10."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.predictions import score
from mlflow_conformal.stats.metrics.summary import summarise
from tests.support.alarm_streams import follow
from tests.support.sampled import Risk, sampled

pytestmark = pytest.mark.slow

# The population's rows a day, the centre of its log-odds, and how far the model's are off.
STREAMS = {
    "misses on light rows": (1_000, -2.0, 0.0),
    "misses on heavy rows": (1_000, 0.0, np.log(10)),
    "few rows a day": (30, -2.0, 0.0),
}
YEARS_OF_EACH = 8


def alerts_of_a_year(seed, rows_a_day, centre, shift):
    """Return the kinds that fire in a year with a calibration set of its own. Every other one is dated."""
    held, rows = sampled(10_000, seed, centre=centre), sampled(365 * rows_a_day, seed + 10**6, centre=centre)
    times = pd.Series(pd.date_range("2025-01-01", "2025-01-31", len(held))) if seed % 2 else None
    model = mc.calibrate(Risk(shift), held[["x"]], held.y, sample_weight=held.w, time=times)
    outcomes = replace(score(FromModel(model).predict(rows), rows.y), weights=rows.w.to_numpy())
    days = [summarise(outcomes.take(day)) for day in np.array_split(np.arange(len(rows)), 365)]
    firing = follow(days, model.spec.reference, watch_classes=True)
    return {each.kind for now in firing for each in now}


def test_at_most_one_healthy_year_in_twenty_alerts():
    years = [
        alerts_of_a_year(100 * place + year, *stream)
        for place, stream in enumerate(STREAMS.values())
        for year in range(YEARS_OF_EACH)
    ]
    assert np.mean([bool(fired) for fired in years]) <= 0.05
