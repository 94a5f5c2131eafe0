"""What a firing alarm reports."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from mlflow_conformal.alerts import AlertKind, Severity
from mlflow_conformal.stats.alarms.budget import Budget
from mlflow_conformal.stats.alarms.calm import Detector

Direction: TypeAlias = Literal["under", "over"]
Measure: TypeAlias = Literal["coverage", "width", "brier", "miscalibration", "frozen_coverage"]


@dataclass(frozen=True)
class FiringAlarm:
    """A figure that has left its healthy range.

    ``segment`` is ``(column, value)``, with the column "" for a class. ``onset_step`` is the trouble's
    estimated start. ``value`` is over some ``rows`` since then. ``budget`` is set
    while coverage is past it, and ``only_budget`` while the calm rule is quiet.
    """

    kind: AlertKind
    severity: Severity
    direction: Direction
    segment: tuple[str, str] | None
    measure: Measure
    fired_step: int
    onset_step: int
    value: float
    expected: float
    rows: int
    budget: Budget | None = None
    only_budget: bool = False


def describe_firing(
    detector: Detector,
    direction: Direction,
    expected: float,
    *,
    critical: bool = False,
    segment: tuple[str, str] | None = None,
) -> FiringAlarm:
    """Describe a firing detector of coverage."""
    assert detector.fired_step is not None
    rows = detector.seen.count
    covered = round(detector.seen.mean * rows)
    return FiringAlarm(
        "coverage_under" if direction == "under" else "coverage_over",
        "critical" if critical else "warning",
        direction,
        segment,
        "coverage",
        detector.fired_step,
        detector.onset_step,
        covered / rows,
        expected,
        rows,
    )
