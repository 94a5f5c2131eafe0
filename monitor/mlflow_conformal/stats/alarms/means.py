"""The calm rule for a positive mean, such as width, which it reads as a rate that is just as precise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaincinv

from mlflow_conformal.stats.alarms.belief import FINE, scale_of
from mlflow_conformal.stats.alarms.calm import CalmRule
from mlflow_conformal.stats.alarms.clustering import calibration_days, measured_swings
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.reference import Reference

_HEALTHY_RATE = 0.1
# Unlike a rate of misses, a mean is as likely to start too low as too high.
_MOVED_AT_START = (0.15, 0.15)
# One row, however wild, moves a window's mean by this many standard errors at most.
_WILDEST_ROW = 3.0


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
        self,
        limits: tuple[float, float],
        doubt: Sequence[float],
        daily: Sequence[float],
        reference: Reference,
    ) -> CalmRule:
        """Return the rule for a healthy range, given the ``daily`` means at calibration, if any."""
        low, high = (_HEALTHY_RATE * each / self.values.mean for each in limits)
        scale = scale_of(FINE, low, _HEALTHY_RATE, high)
        days = self.counts(daily, reference.by_day.rows if reference.by_day and daily else ())
        rows = self.counts(self.values.mean, self.values.count)[:, 1]
        allowed = np.array([doubt]) * [low > 0, high < 1]
        return CalmRule(
            scale,
            allowed,
            measured_swings(scale, reference, days),
            rows,
            calibration_days(reference),
            _MOVED_AT_START,
        )
