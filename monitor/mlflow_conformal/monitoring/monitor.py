"""The public ``monitor``."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

from mlflow_conformal.alerts import Notice
from mlflow_conformal.errors import JobError
from mlflow_conformal.measure.chunks import Progress
from mlflow_conformal.monitoring.job import run_monitor
from mlflow_conformal.monitoring.result import MonitorResult
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.validation import parse_keywords

__all__ = ["MonitorResult", "monitor"]


def monitor(
    model_uri: str,
    data: Any = None,
    *,
    target: str | None = None,
    time: str | None = None,
    window: str | int | timedelta | None = None,
    as_of: str | datetime | None = None,
    since: str | datetime | None = None,
    stream: str = "default",
    version_column: str | None = None,
    weight: str | None = None,
    restate: bool = False,
    exclude: str | date | Sequence[str | date] = (),
    labels: Any = None,
    labels_table: str | None = None,
    labels_query: str | None = None,
    id: str | Sequence[str] | None = None,
    label_time: str | None = None,
    label_delay: str | timedelta | None = None,
    ledger: str | os.PathLike[str] | None = None,
    ledger_retention: str | timedelta = "180d",
    min_labels: int = 20,
    min_label_share: float = 0.5,
    max_silence: str | timedelta | None = None,
    segment: str | Sequence[str] = (),
    drift: bool = False,
    drift_pages: bool = False,
    predictions: bool = False,
    column: Mapping[str, str] | None = None,
    alpha: float | None = None,
    n_calibration: int | None = None,
    classes: Sequence[Any] | None = None,
    tolerance: float | None = None,
    width_tolerance: float = 0.1,
    brier_tolerance: float = 0.1,
    false_alarm: float = 0.05,
    fail_on: str | Sequence[str] = "all",
    adapt: bool = False,
    reset_threshold: bool = False,
    webhook: str | Sequence[str] = (),
    slack: bool = False,
    pagerduty: bool = False,
    email: str | Sequence[str] = (),
    min_severity: Mapping[str, str] | None = None,
    on_alert: Callable[[Notice], object] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    table: str | None = None,
    query: str | None = None,
    repair: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> MonitorResult:
    """Cut fresh rows into windows, log each once to the version's series run, and alert on what changed.

    Running it again on the same or overlapping rows records and sends nothing twice. A failing model is a
    result. Bad input raises ``InputError`` with nothing written. ``JobError`` means that the store could
    not be used, or that the windows were recorded but a notice was not delivered; the next job retries it.

    Example:
        status = mc.monitor("models:/churn@champion", "fresh.csv", time="ts").status

    Args:
        model_uri: The model, such as ``models:/churn@champion``.
        data: A pandas, Arrow or Spark frame; a file, folder, glob or object-store URL; or a database. It
            holds the model's features, or what the model served. With a ``ledger``, it may be None.
        target: The column of labels; by default the model's.
        time: The column that holds each row's time.
        window: ``1h``, ``1d``, ``1w``, ``1mo`` or a number of rows; by default ``1d`` with ``time``, and
            else the whole input.
        as_of: Act as if it were this time.
        since: Read from ``open`` windows on, ``all`` rows, or from a time.
        stream: Keep a separate series under this name.
        version_column: The column that says which version served each row.
        weight: The column that says how many rows each row stands for, or ``"none"``.
        restate: Replace the windows that this input holds, in a new run.
        exclude: Days to log but not judge, as in ``2025-12-24..2025-12-26=Holiday``. The series remembers
            them, until a job gives ``none``.
        labels: Where the labels are, if not in ``data``.
        labels_table, labels_query: The table or the SELECT, when ``labels`` is a database.
        id: The column or columns that tell rows apart, and join labels to them. ``time`` may be one.
        label_time: The column that says when each label was given. An id's latest label counts.
        label_delay: Settle a window this long after its end; by default once 90% of it is labelled.
        ledger: A folder or object-store URL that keeps predictions and labels, so each is given once.
        ledger_retention: How long the ledger keeps a row.
        min_labels: A window with fewer labels is insufficient.
        min_label_share: Labels are overdue below this share, after the delay.
        max_silence: Raise a critical alert when the newest row is older than this. By default, a running
            series gets a warning after 10 days without a new row.
        segment: Columns by whose values coverage is tracked and alerted on.
        drift: Measure feature drift with Evidently.
        drift_pages: Also keep Evidently's page for every window.
        predictions: Use the served predictions in ``data``, not its features.
        column: A log's own names for the outputs, as in ``{"lower": "y_lo"}``.
        alpha: Another level of the version, to watch on a ``stream`` of its own; or another library's alpha.
        n_calibration: The calibration size of another library's intervals.
        classes: The classes of another library's sets, the positive last.
        tolerance: The change in coverage that matters; by default ``alpha / 5``.
        width_tolerance: The relative change in width that matters.
        brier_tolerance: The relative rise in Brier score that matters.
        false_alarm: The chance that a healthy year sets off the calm alarm.
        fail_on: The alerts that set ``exit_code`` to 3: ``all``, ``none``, ``critical``, or kinds of alert.
        adapt: Move the threshold after each settled window, and publish it beside the version.
        reset_threshold: Return to calibration's threshold at the end of this job.
        webhook: URLs to POST alerts to as JSON; ``env:NAME`` takes one from the environment.
        slack, pagerduty: Send alerts there. The secrets come from the environment.
        email: Addresses to mail alerts to.
        min_severity: The least severity that a channel is sent, as in ``{"slack": "critical"}``.
        on_alert: Is called with a ``Notice`` when an alert changes.
        encoding, delimiter, decimal: Those of a text file; by default they are detected.
        time_format: A pattern such as ``%d/%m/%Y``, or ``day-first``, ``month-first``, ``epoch-s``,
            ``epoch-ms`` or ``excel``.
        timezone: The zone of times that name none, and of the windows' edges; by default UTC.
        table, query: The table or the SELECT, when ``data`` is a database.
        repair: When coverage alerts, calibrate a new version on the rows since the change, gate it on later
            ones, and move the alias. The result's ``repair`` says what was done, or why nothing was.
        dry_run: Replay ``data`` on an empty series, and write and send nothing. The result's ``timeline``
            says when each alert would have fired and ended.
        progress: Is called with a few words on each step.
    """
    options = parse_keywords(MonitorOptions, locals())
    result = run_monitor(model_uri, data, options, on_alert=on_alert, progress=progress)
    if result.undelivered:
        raise JobError(f"{result.message} This was recorded, but: {' '.join(result.undelivered)}")
    return result
