"""A monitoring job from end to end: prepare, record, publish, deliver."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

from mlflow_conformal.alerts import Notice
from mlflow_conformal.measure.chunks import Progress
from mlflow_conformal.monitoring import preparing
from mlflow_conformal.monitoring.control_pages import describe_silences, shows_other_silences
from mlflow_conformal.monitoring.delivery import deliver_all, silence_clock
from mlflow_conformal.monitoring.dry_run import dry_run
from mlflow_conformal.monitoring.earlier_holders import settle_earlier_holders
from mlflow_conformal.monitoring.exclusion_notes import other_exclusions
from mlflow_conformal.monitoring.heartbeat import beat
from mlflow_conformal.monitoring.notes import job_notes
from mlflow_conformal.monitoring.publishing import publish, publishes_thresholds
from mlflow_conformal.monitoring.recording import record
from mlflow_conformal.monitoring.result import MonitorResult, job_result
from mlflow_conformal.monitoring.retiring import retired_job, with_incidents_ended
from mlflow_conformal.notify import open_channels
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.store.alias_history import AliasHistory
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.control_log import known_controls
from mlflow_conformal.store.listings import registered_model
from mlflow_conformal.store.model_page import refresh_model
from mlflow_conformal.store.registry import UnknownModelError, name_in, registered_name


def run_monitor(
    uri: str,
    data: object,
    options: MonitorOptions,
    *,
    on_alert: Callable[[Notice], object] | None = None,
    every: timedelta | None = None,
    progress: Progress | None = None,
    replaced: bool = False,
) -> MonitorResult:
    """Run one job. ``every`` is its schedule, if known. A failed delivery is in the result, not raised.

    The job of a ``replaced`` version only settles its windows: it tells nobody, and shows no sign of life.
    """
    windows, say = options.windows, progress or (lambda text: None)
    if options.dry_run:
        with store_errors():
            return dry_run(uri, data, options, say)
    channels = open_channels(**vars(options.channels), on_alert=on_alert)
    registered = registered_name(uri)
    with store_errors(partial(registered_model, registered) if registered else None) as unwritten:
        controls = known_controls(name := name_in(uri))
        if controls.retirement(windows.stream):
            return retired_job(uri, name, windows.stream, controls, channels)
        try:
            job = preparing.prepare(uri, data, options, say)
        except UnknownModelError as unknown:
            raise with_incidents_ended(unknown, channels) from None
        ref, rows, drift, alias = job.ref, job.rows, job.drift, AliasHistory(uri, job.ref, windows.stream)
        policy = replace(
            job.policy,
            only_settles=replaced and not windows.version_column,
            silences=controls.silences(silence_clock(job.policy.as_of)),
        )

        restate = options.digest if windows.restate else None
        recorded = record(
            alias, rows, policy, job.diagnoser, restate=restate, files=drift.pages if drift else None
        )
        notes = job_notes(
            rows,
            recorded.measured,
            recorded.update,
            policy,
            drift=drift is not None,
            is_served=publishes_thresholds(ref, policy.stream),
        )
        drawn = before.silences if (before := recorded.update.before) else ()
        is_outdated = shows_other_silences(recorded.commits.series, drawn, controls, policy.silences)
        try:
            say("Publishing")
            publish(
                recorded.commits,
                ref,
                policy,
                (*notes, *other_exclusions(recorded.update.state)),
                redraw=is_outdated or bool(recorded.update.late),
                replaced=replaced,
            )
            if is_outdated:
                describe_silences(ref, policy.silences)
        finally:
            # A page that cannot be written must not keep an alert from its people.
            delivery = deliver_all(alias, recorded.commits, channels, policy.as_of)
        beat(recorded.commits, ref, policy, None if replaced else uri, every)
        if not replaced:
            # A ledger holds the rows of earlier holders, unless the input names its own.
            theirs = None if options.ledger.ledger and not windows.version_column else data
            settle = partial(
                run_monitor, data=theirs, options=options.of_replaced_version, progress=say, replaced=True
            )
            notes += tuple(
                settle_earlier_holders(alias, settle, policy, every_job=bool(windows.version_column))
            )
            refresh_model(ref.name)
            rows.finish()
    notes += tuple(each.line(policy.timezone) for each in policy.silences)
    return job_result(ref.uri, recorded, policy, (*notes, *unwritten), delivery, options.alarms.failing)
