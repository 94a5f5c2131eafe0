"""What a model looked like at calibration: the yardstick for all later rows."""

from dataclasses import dataclass

from mlflow_conformal.stats.arrays import Task
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.promise import COVERAGE, Promise


@dataclass(frozen=True)
class DailyFigures:
    """The calibration rows by day, in time order. The means of ``width`` and ``brier`` may be absent."""

    rows: tuple[int, ...]
    covered: tuple[int, ...]
    width: tuple[float, ...] = ()
    brier: tuple[float, ...] = ()


@dataclass(frozen=True)
class Reference:
    """A model's promise, and its out-of-sample figures on the calibration rows.

    ``summary`` is empty for intervals made by another library. ``guaranteed`` is False for a method with
    no finite-sample guarantee, whose healthy coverage is then the summary's. ``tie_share`` is the share of
    calibration rows that are covered beyond the rank's due, because their scores tie at the threshold.
    Under ``mondrian``, each class (``owed_by_class``) or each value of one column (``owed_by_column``) is
    owed ``1 - alpha``. ``day_correlation`` is an upper bound on the correlation of misses within a day,
    and ``rows_per_day`` the calibration rows' size-weighted mean; both are None without timestamps.
    So is ``by_day``, which models logged by earlier releases also lack.
    """

    task: Task
    alpha: float
    n_calibration: int
    summary: Summary
    classes: tuple[str, ...] = ()
    guaranteed: bool = True
    tie_share: float = 0.0
    owed_by_class: bool = False
    owed_by_column: str | None = None
    day_correlation: float | None = None
    rows_per_day: float | None = None
    by_day: DailyFigures | None = None
    promise: Promise = COVERAGE

    @property
    def size(self) -> int:
        """How many unweighted rows the calibration rows that count are worth."""
        total = self.summary.total
        if total.labelled and not self.promise.is_quantile:
            return total.labelled
        return self.n_calibration if total.weights is None else total.counted(total.clumping).labelled

    @property
    def target(self) -> float:
        return round(1 - self.alpha, 12)

    @property
    def constant_width(self) -> bool:
        width = self.summary.width
        return width.count > 0 and width.variance <= (1e-6 * width.mean) ** 2
