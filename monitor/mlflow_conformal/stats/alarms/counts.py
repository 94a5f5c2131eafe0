"""The coverage alarm for those who have only counts."""

from dataclasses import replace
from numbers import Integral
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.alarms.coverage import CoverageWatch, watch_coverage
from mlflow_conformal.stats.alarms.settings import AlarmSettings, checked_number
from mlflow_conformal.stats.conformal.quantile import check_alpha, require_rows
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import DailyFigures, Reference

_LARGEST_COUNT = 2.0**53


def coverage_alarm(
    covered: ArrayLike,
    labelled: ArrayLike,
    *,
    alpha: float,
    n_calibration: int,
    tolerance: float | None = None,
    false_alarm: float = 0.05,
    tie_share: float = 0.0,
    calibration_counts: tuple[ArrayLike, ArrayLike] | None = None,
) -> list[Literal["ok", "under", "over"]]:
    """Return the alarm's state after each window, from its counts of covered and of labelled rows.

    These are the states that ``monitor`` gives to daily windows: ``under`` while the calm alarm fires or
    the last 28 windows are past the coverage budget, and ``over`` while coverage has risen for good. The calm
    alarm is a Bayes filter on beta-binomial days. With ``u = sqrt(alpha (1 - alpha))``, the budget allows a
    shortfall of ``u * max(1/6, 2.5 * sqrt(1/rows + 1/n_calibration))``, or the tolerance if that is more.

    Args:
        covered, labelled: Each window's counts. One without labels keeps the state before it.
        alpha: The target is ``1 - alpha``.
        n_calibration: The number of calibration rows.
        tolerance: A departure within this is let pass; by default ``alpha / 5``.
        false_alarm: The chance that a healthy year sets off the calm alarm.
        tie_share: The share of calibration rows covered only because they tie at the threshold.
        calibration_counts: Where the calm alarm starts from: the covered and the labelled calibration rows,
            in time order, for periods as long as the windows.

    >>> coverage_alarm([451, 448, 390, 395], [500] * 4, alpha=0.1, n_calibration=2000)
    ['ok', 'ok', 'under', 'under']
    """
    settings = AlarmSettings(tolerance=tolerance, false_alarm=false_alarm)
    reference = replace(_promise(alpha, n_calibration, tie_share), by_day=_by_day(calibration_counts))
    watch = CoverageWatch()
    states: list[Literal["ok", "under", "over"]] = []
    for step, tally in enumerate(_tallies(covered, labelled)):
        watch = watch_coverage(watch, tally, reference, settings, step=step, days=1.0)
        states.append(watch.direction or "ok")
    return states


def _promise(alpha: float, n_calibration: object, tie_share: float) -> Reference:
    alpha = check_alpha(alpha)
    tie_share = checked_number("tie_share", tie_share, below=1, zero=True, example=0)
    if not isinstance(n_calibration, Integral) or isinstance(n_calibration, bool):
        raise InputError(f"n_calibration must be a whole number, got {n_calibration!r}. Give the row count.")
    require_rows(int(n_calibration), alpha)
    return Reference("regression", alpha, int(n_calibration), Summary(), tie_share=tie_share)


def _by_day(counts: tuple[ArrayLike, ArrayLike] | None) -> DailyFigures | None:
    if counts is None:
        return None
    try:
        covered, labelled = counts
        days = [each for each in _tallies(covered, labelled) if each.labelled]
    except (TypeError, ValueError) as error:
        raise InputError(f"calibration_counts must be a pair, (covered, labelled): {error}") from error
    rows, hits = tuple(each.labelled for each in days), tuple(each.covered for each in days)
    return DailyFigures(rows, hits) if days else None


def _tallies(covered: ArrayLike, labelled: ArrayLike) -> list[Tally]:
    hits, rows = _counts("covered", covered), _counts("labelled", labelled)
    if len(hits) != len(rows):
        raise InputError(
            f"covered and labelled must be equally long, got {len(hits)} and {len(rows)}. "
            "Give one count of each per window."
        )
    tallies = [Tally(total, total, hit) for hit, total in zip(hits, rows, strict=True)]
    for window, tally in enumerate(tallies):
        if tally.covered > tally.labelled:
            raise InputError(
                f"covered cannot exceed labelled, got {tally.covered} of {tally.labelled} at index {window}. "
                "Check the order of the arguments."
            )
    return tallies


def _counts(name: str, values: ArrayLike) -> list[int]:
    rule, remedy = f"{name} must be a sequence of whole numbers from 0 up", "Give one row count per window."
    try:
        counts = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{rule}, got values that are not numbers. {remedy}") from error
    if counts.ndim != 1:
        raise InputError(f"{rule}, got shape {counts.shape}. {remedy}")
    wrong = np.flatnonzero(~((counts >= 0) & (counts <= _LARGEST_COUNT) & (counts == np.floor(counts))))
    if len(wrong):
        raise InputError(f"{rule}, got {counts[wrong[0]]:g} at index {wrong[0]}. {remedy}")
    return [int(count) for count in counts.tolist()]
