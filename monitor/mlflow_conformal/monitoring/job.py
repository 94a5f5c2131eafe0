"""The public ``monitor``, and its job from end to end: prepare, record, publish, repair, deliver."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from mlflow_conformal.alerts import Notice
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.ledger.folder import scratch_copy
from mlflow_conformal.ledger.ledger_input import LedgerInput
from mlflow_conformal.measure.chunks import Progress, is_distributed
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.monitoring.controls import retired_job, with_incidents_ended
from mlflow_conformal.monitoring.delivery import deliver_all, owe_notice, silence_clock
from mlflow_conformal.monitoring.preparing import Job, prepare
from mlflow_conformal.monitoring.recording import next_heartbeat, note_deliveries, observe, publish, record
from mlflow_conformal.monitoring.repair import repair
from mlflow_conformal.monitoring.result import MonitorResult, handed_over, job_result
from mlflow_conformal.notify import open_channels
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.pages.showing import showing_on_failure
from mlflow_conformal.series.alerting import timeline
from mlflow_conformal.series.state import MemoryStore
from mlflow_conformal.store.commit_log import CommitLog, DamagedHistoryError, undamaged
from mlflow_conformal.store.connection import read_everything_again, store_errors
from mlflow_conformal.store.ownership import registered_model
from mlflow_conformal.store.registry import UnknownModelError, name_in, registered_name, resolve
from mlflow_conformal.store.series_runs import read_controls
from mlflow_conformal.text import counted
from mlflow_conformal.validation import parse_keywords

_NOTE = "This was a dry run, on an empty series. Nothing was written or sent."
# Beyond the label delay, a replaced version's series that nothing has changed for this long is let go.
_GRACE = timedelta(days=30)
__all__ = ["MonitorResult", "monitor"]


def dry_run(job: Job) -> MonitorResult:
    with _harmless(job.input) as rows:
        job, store = replace(job, input=rows), MemoryStore()
        result = run_in_memory(job, store)
        if job.options.repair:
            result = replace(result, repair=repair(job, store))
    return replace(result, notes=(*result.notes, _NOTE), dry_run=True)


def run_in_memory(job: Job, store: MemoryStore) -> MonitorResult:
    """Run a job on a series that is kept nowhere, and say when each alert fired and ended."""
    observed = observe(job, store, job.plan(store))
    store.commit(observed.update)
    return replace(job_result(job, store, observed), timeline=timeline(observed.update, job.policy))


@contextmanager
def _harmless(rows: JobInput) -> Iterator[JobInput]:
    """A job keeps what it brings in its ledger before it reads any of it, so a dry run needs a copy."""
    if not isinstance(rows, LedgerInput):
        yield rows
        return
    if any(each and is_distributed(each) for each in (rows.source, rows.labels and rows.labels.source)):
        raise InputError(
            "A dry run copies the ledger to this machine, which Spark's workers cannot read. Leave out "
            "--ledger, and give the rows and labels to replay."
        )
    with TemporaryDirectory() as folder:
        rows.progress("Copying the ledger")
        yield replace(rows, ledger=scratch_copy(rows.ledger, folder))


def run_monitor(
    uri: str,
    data: object,
    options: MonitorOptions,
    *,
    on_alert: Callable[[Notice], object] | None = None,
    every: timedelta | None = None,
    progress: Progress | None = None,
) -> MonitorResult:
    """Run one job. ``every`` is its schedule, if known. A failed delivery is in the result, not raised."""
    stream, say = options.windows.stream, progress or (lambda text: None)
    if options.dry_run:
        with store_errors():
            return dry_run(prepare(uri, data, options, say))
    channels = open_channels(**vars(options.channels), on_alert=on_alert)
    first_read = partial(registered_model, registered) if (registered := registered_name(uri)) else None
    with store_errors(first_read) as unwritten, showing_on_failure(name := name_in(uri)):
        controls = read_controls(name)
        if controls.retirement(stream):
            return retired_job(uri, name, stream, controls, channels)
        try:
            job = prepare(uri, data, options, say)
        except UnknownModelError as unknown:
            raise with_incidents_ended(unknown, channels) from None
        commits, observed = record(job)
        try:
            publish(job, commits, observed, next_heartbeat(job, commits.series, every))
            found = job_result(job, commits, observed)
            result = replace(found, run_id=commits.series.run_id, url=commits.series.url)
            if options.repair:
                owe = partial(owe_notice, job.alias, commits, channels)
                result = replace(result, repair=repair(job, commits, owe))
            if options.repair and resolve(uri) != job.ref:
                job, commits, serving = _follow_alias(job, data, every)
                result = handed_over(result, serving, job.policy.as_of)
        finally:
            # A page or a repair that fails must not keep an alert from its people.
            delivery = deliver_all(job.alias, commits, channels, job.policy.as_of)
        note_deliveries(commits)
        # A job that has just repaired a version has given it its labels already.
        settled = tuple(_settle_replaced_versions(job, data)) if job.ref.uri == result.model else ()
        job.input.finish()
    silences = controls.silences(silence_clock(job.policy.as_of))
    return replace(
        result,
        exit_code=1 if delivery.failed else result.exit_code,
        notes=(*result.notes, *settled, *(each.line(job.policy.timezone) for each in silences), *unwritten),
        sent=tuple(delivery.sent),
        undelivered=tuple(delivery.failed),
        silences=silences,
    )


def _follow_alias(job: Job, data: object, every: timedelta | None) -> tuple[Job, CommitLog, MonitorResult]:
    """Begin the series of the version that took the alias during a job, which has the last word."""
    job.input.finish()
    read_everything_again()
    job = prepare(job.uri, data, job.options.without_resets, job.input.progress)
    commits, observed = record(job)
    publish(job, commits, observed, next_heartbeat(job, commits.series, every))
    return job, commits, job_result(job, commits, observed)


def _settle_replaced_versions(job: Job, data: object) -> Iterator[str]:
    """Give the alias's earlier holders the labels that they wait for, and yield a note on each.

    This tells nobody, and is no sign of life of theirs.
    """
    options = job.options.of_replaced_version
    # An input that names each row's version may have new rows of theirs. Otherwise a ledger has them all.
    names_versions = bool(options.windows.version_column)
    data = None if options.ledger.ledger and not names_versions else data
    for series in job.alias.settling():
        past = next(iter(undamaged([series])), None)
        if past and _is_awaited(past, job) and (names_versions or past.counts.pending):
            try:
                theirs = prepare(series.model, data, options, job.input.progress)
                theirs = replace(theirs, policy=replace(theirs.policy, only_settles=not names_versions))
                commits, observed = record(theirs)
                publish(theirs, commits, observed, None)
            except (InputError, DamagedHistoryError) as error:
                yield f"{series.model} held the alias before, and its windows could not be settled: {error}"
                continue
            result, pending = job_result(theirs, commits, observed), commits.counts.pending
            if (settled := past.counts.pending + result.new_windows - pending) or pending:
                yield (
                    f"{series.model} held the alias before: {counted(settled, 'window')} of it settled, and "
                    f"{counted(pending, 'waits', 'wait')} for labels. {result.verdict.sentence}"
                )
            if pending or result.new_windows:
                continue
        job.alias.mark(series, "no")


def _is_awaited(past: CommitLog, job: Job) -> bool:
    """Only windows on the calendar can be told from the new holder's in one input."""
    if not (job.policy.calendar and past.state):
        return False
    return job.policy.as_of - past.state.changed_at <= (job.policy.label_delay or timedelta()) + _GRACE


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
