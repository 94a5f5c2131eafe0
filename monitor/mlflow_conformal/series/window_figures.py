"""A window's figures and its state, from its rows and from the alarm on coverage."""

from dataclasses import replace

from mlflow_conformal import names
from mlflow_conformal.series import correction
from mlflow_conformal.series.state import WindowRecord, WindowState
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.alarms.coverage import CoverageWatch
from mlflow_conformal.stats.metrics.evaluation import (
    Report,
    label_free_metrics,
    label_metrics,
    with_worst_classes,
)

# These do not follow from a window's summary.
_KEPT = (*names.DRIFT_PREFIXES, names.BUDGET_COVERAGE, names.BUDGET_LIMIT)


def holds(record: WindowRecord, rows: WindowSummary) -> bool:
    return (rows.rows, rows.fingerprint.digest) == (record.rows, record.digest)


def closing_figures(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> dict[str, float]:
    """Return the figures that need no labels."""
    corrected = correction.closing_metrics(record, rows, policy)
    return label_free_metrics(rows.summary, policy.reference) | corrected


def observed(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> WindowRecord:
    """Return a record with the figures of these rows."""
    before, reference = record.window.metrics, policy.reference
    metrics = closing_figures(record, rows, policy)
    metrics |= with_worst_classes(label_metrics(rows.summary, reference), rows.summary, reference)
    if rows.scores and (frozen := rows.scores.frozen.total.coverage) is not None:
        metrics[names.ADAPT_FROZEN_COVERAGE] = frozen
    metrics |= {name: value for name, value in before.items() if name.startswith(_KEPT)}
    if record.closed and (late := before.get(names.ROWS_LATE, 0) + rows.rows - before[names.ROWS]) > 0:
        metrics[names.ROWS_LATE] = late
    verdict = Report(rows.summary, reference).verdict if rows.labelled else None
    window = replace(record.window, metrics=metrics, verdict=verdict)
    return replace(record, window=window, digest=rows.fingerprint.digest, rows=rows.rows, last_row=rows.last)


def judged(record: WindowRecord, watch: CoverageWatch, policy: WindowPolicy) -> WindowRecord:
    """Return a settled record, given the alarm on coverage after it."""
    metrics, budget = record.window.metrics, watch.budget
    unusable = metrics.get(names.ROWS_UNPREDICTABLE, 0)
    is_whole = unusable <= max(MOST_UNUSABLE * (record.rows + unusable), 1)
    state: WindowState = "ok" if is_whole and record.window.counted >= policy.min_labels else "insufficient"
    if record.window.counted and budget.windows:
        state = watch.direction or state
        metrics = metrics | {names.BUDGET_COVERAGE: budget.coverage, names.BUDGET_LIMIT: budget.limit}
    return replace(record, window=replace(record.window, state=state, metrics=metrics))
