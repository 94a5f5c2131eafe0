"""A monitoring job from end to end: prepare, record, publish, deliver."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial

from mlflow_conformal.alerts import Notice
from mlflow_conformal.errors import InputError
from mlflow_conformal.measure.chunks import Progress
from mlflow_conformal.monitoring.delivery import deliver_all, owe_notice, silence_clock
from mlflow_conformal.monitoring.dry_run import dry_run
from mlflow_conformal.monitoring.preparing import Job, prepare
from mlflow_conformal.monitoring.publishing import next_heartbeat, note_deliveries, publish
from mlflow_conformal.monitoring.recording import record
from mlflow_conformal.monitoring.repair import repair
from mlflow_conformal.monitoring.result import MonitorResult, handed_over, job_result
from mlflow_conformal.monitoring.retiring import retired_job, with_incidents_ended
from mlflow_conformal.notify import open_channels
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.pages.showing import showing_on_failure
from mlflow_conformal.store.commit_log import CommitLog, undamaged
from mlflow_conformal.store.connection import read_everything_again, store_errors
from mlflow_conformal.store.control_log import known_controls
from mlflow_conformal.store.documents import DamagedHistoryError
from mlflow_conformal.store.listings import registered_model
from mlflow_conformal.store.registry import UnknownModelError, name_in, registered_name, resolve
from mlflow_conformal.text import counted

# Beyond the label delay, a replaced version's series that nothing has changed for this long is let go.
_GRACE = timedelta(days=30)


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
        controls = known_controls(name)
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
        job.rows.finish()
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
    job.rows.finish()
    read_everything_again()
    job = prepare(job.uri, data, job.options.without_resets, job.rows.progress)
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
                theirs = prepare(series.model, data, options, job.rows.progress)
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
