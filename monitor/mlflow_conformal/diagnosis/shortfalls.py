"""Classes and segments that a model leaves far short from the start, since its target holds on average."""

from collections.abc import Iterable

from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally

_FAR_SHORT = 0.05
_NAMED_CLASSES = 5
_ROWS_TO_NAME_A_SEGMENT = 50


def shortfall_notes(report: Report) -> list[str]:
    """Point to ``mondrian`` for a report's short classes, and for a segment that was short at calibration."""
    notes, calibration = _class_notes(report), report.reference.summary
    if report.reference.promise.decides:
        return []
    if short := short_segment(calibration, report.reference.alpha, calibration.by_segment):
        notes.append(
            f"{short} at calibration. To cover each of a column's values, use --method mondrian --by COL."
        )
    return notes


def _class_notes(report: Report) -> list[str]:
    """Name the classes that are surely covered less than promised, and by five points or more."""
    target = 1 - report.reference.alpha
    short = sorted(
        (tally.coverage, label, tally.labelled)
        for label, tally in report.summary.by_class.items()
        if tally.coverage is not None and tally.coverage <= target - _FAR_SHORT and tally.interval[1] < target
    )
    if not short or report.reference.owed_by_class:
        return []
    listed = ", ".join(
        f"{share:.0%} for class {label!r} ({rows:,} rows)" for share, label, rows in short[:_NAMED_CLASSES]
    )
    return [
        f"Coverage is only {listed}: the target of {target:.0%} holds on average. To cover each class, use "
        f"--method mondrian."
    ]


def short_segment(summary: Summary, alpha: float, columns: Iterable[str]) -> str | None:
    """Name the value that is covered least, if it is surely five points short, and ten as measured."""
    short = (
        (tally.interval[1], f"{column}={value}", tally)
        for column in columns
        for value, tally in summary.by_segment[column].items()
        if tally.labelled >= _ROWS_TO_NAME_A_SEGMENT and (tally.coverage or 0.0) <= 1 - alpha - 2 * _FAR_SHORT
    )
    high, name, tally = min(short, default=(1.0, "", Tally()), key=lambda each: each[0])
    if high >= 1 - alpha - _FAR_SHORT:
        return None
    return f"Coverage is only {tally.coverage:.0%} for {name} ({tally.labelled:,} rows)"
