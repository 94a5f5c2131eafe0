"""The public ``silence`` and ``retire``, and what a job does once its stream is retired."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from mlflow_conformal.alerts import Notice
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.monitoring.delivery import Delivery, resolve_all, resolve_orphans
from mlflow_conformal.monitoring.result import MonitorResult
from mlflow_conformal.notify import Channel, from_environment, how_to_give, open_channels
from mlflow_conformal.options.monitoring import RetireOptions, SilenceOptions
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.sources import parse_time
from mlflow_conformal.spellings import is_duration, parse_duration, suggestion
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import Catalog, find_catalog, open_catalog
from mlflow_conformal.store.commit_log import CommitLog, DamagedHistoryError
from mlflow_conformal.store.connection import add_note, store_errors
from mlflow_conformal.store.decisions import current_user
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.ownership import former_catalogs, registered_model
from mlflow_conformal.store.registry import UnknownModelError
from mlflow_conformal.store.series_runs import (
    add_control,
    controlled_catalog,
    of_deleted_models,
    of_deleted_versions,
    require_name,
    retirement_of,
)
from mlflow_conformal.text import Displayed, Plain, counted, when
from mlflow_conformal.validation import parse_keywords, shown


@dataclass(frozen=True, repr=False)
class Silences(Displayed, Plain):
    """The ``silences`` that hold for a model after a call, and what the call did, as a ``message``."""

    name: str
    message: str
    silences: tuple[Control, ...]
    notes: tuple[str, ...]

    def _headline(self) -> str:
        return self.message


def silence(
    name: str,
    *,
    until: str | datetime | timedelta | None = None,
    reason: str | None = None,
    kind: str | None = None,
    end: bool = False,
    timezone: str | None = None,
) -> Silences:
    """Hold back a model's notices for a while, for all its versions and streams.

    The status and the exit codes stay true. An alert that still fires is sent by the first job after the
    silence, and the end of an alert that was sent before it is sent as usual.

    Example:
        mc.silence("churn", until="12h", reason="Upstream fix is on its way")

    Args:
        name: The registered model's name.
        until: A time, or a span from now such as ``12h``. A date means the start of that day.
        reason: Why, for the record. Only ``end`` can do without it.
        kind: Only this kind of alert, such as ``labels_overdue``.
        end: End the model's silences now, or only those of ``kind``.
        timezone: The zone of an ``until`` that names none; by default UTC.
    """
    options, now = parse_keywords(SilenceOptions, locals()), datetime.now(UTC)
    ends = None if options.end else _until(options, now)
    control = Control(
        "end_silence" if options.end else "silence",
        current_user(),
        now,
        options.reason or "",
        ends,
        options.kind,
    )

    def is_needed(controls: Controls) -> bool:
        held = controls.silences(now)
        if not options.end:
            return (ends, control.kind, control.reason) not in [(s.until, s.kind, s.reason) for s in held]
        if control.kind and {each.kind for each in held} & {None, control.kind} == {None}:
            raise InputError(
                f"{name} has no silence of {control.kind} alone, but one of all kinds. Leave out --kind to "
                "end that."
            )
        return any(control.kind in (None, each.kind) for each in held)

    with store_errors() as notes:
        catalog = controlled_catalog(name)
        if not (catalog or is_needed(Controls())):
            return Silences(name, f"{name} has no silence to end.", (), ())
        controls = add_control(catalog or open_catalog(name), control, is_needed)
        show_model(name, afresh=True)
    if control in controls.log:
        message = f"{name}: {control.sentence(options.timezone or 'UTC')}"
    else:
        message = (
            f"{name} has no such silence to end." if options.end else f"{name} has this silence already."
        )
    return Silences(name, message, controls.silences(now), tuple(notes))


def _until(options: SilenceOptions, now: datetime) -> datetime:
    given, zone = options.until, options.timezone or "UTC"
    if is_duration(given):
        until = now + parse_duration(given, "until")
    else:
        until = parse_time(given, timezone=zone, setting="until (a span such as 12h, or a time)")
    if until <= now:
        raise InputError(
            f"until must be in the future, got {shown(given)}, which is {when(until, zone, clock=True)} "
            f"{zone}. Give a later time, or a span such as 12h."
        )
    return until


@dataclass(frozen=True, repr=False)
class Retirement(Displayed, Plain):
    """What ``retire`` did. ``retirement`` says who, when and why; it is None after ``undo``, and
    for a model that was deleted.

    ``still_open`` has a sentence on each kind of channel that holds an incident and was not given.
    """

    name: str
    message: str
    retirement: Control | None
    sent: tuple[str, ...] = ()
    undelivered: tuple[str, ...] = ()
    still_open: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return 1 if self.undelivered or self.still_open else 0

    def _headline(self) -> str:
        return self.message

    def _remarks(self) -> tuple[str, ...]:
        return (*self.undelivered, *self.still_open, *self.notes)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "exit_code": self.exit_code}


def retire(
    name: str,
    *,
    stream: str | None = None,
    version: int | str | None = None,
    reason: str | None = None,
    undo: bool = False,
    webhook: str | Sequence[str] = (),
    slack: bool = False,
    pagerduty: bool = False,
    email: str | Sequence[str] = (),
    on_alert: Callable[[Notice], object] | None = None,
) -> Retirement:
    """End a model's monitoring, resolve its open incidents, and take it off ``status``. Its history stays.

    It is safe to repeat. An incident can be resolved only at a channel that is given here, or whose secret
    is in the environment: see ``still_open`` in the result. ``JobError`` means that the store could not be
    used, or that the model is retired but a channel failed.

    Example:
        mc.retire("churn", reason="Replaced by the rules engine")

    Args:
        name: The registered model's name.
        stream: Retire only this stream; by default all.
        version: Retire only this version, such as a refused candidate, until a job monitors it again.
        reason: Why, for the record.
        undo: Let jobs monitor it again.
        webhook, email, on_alert: The channels that its jobs were given.
        slack, pagerduty: Insist on these. Without them, they are used if their variables are set.
    """
    result = run_retire(name, parse_keywords(RetireOptions, locals()), on_alert)
    if result.undelivered:
        raise JobError(f"{result.message} This was recorded, but: {' '.join(result.undelivered)}")
    return result


def run_retire(
    name: str, options: RetireOptions, on_alert: Callable[[Notice], object] | None = None
) -> Retirement:
    require_name(name)
    stream, now = options.stream, datetime.now(UTC)
    channels = open_channels(**vars(options.channels), on_alert=on_alert)
    version = str(options.version) if options.version else None
    action: Literal["resume", "retire"] = "resume" if options.undo else "retire"
    control = Control(action, current_user(), now, options.reason or "", stream=stream, version=version)
    with store_errors() as notes:
        if not options.undo and (deleted := _of_deleted_model(name, stream, channels, now)):
            return replace(deleted, notes=tuple(notes))
        catalog = controlled_catalog(name)
        series = runs.current_series(catalog, stream)
        if not (catalog and series):
            raise InputError(_nothing_monitored(name, stream, catalog))
        if version and not (series := [each for each in series if each.version == version]):
            raise InputError(
                f"No job has monitored {name} v{version} there. Check the version with `status`."
            )
        streams = {stream, *(each.stream for each in series)}

        def is_needed(controls: Controls) -> bool:
            if version:
                return not all(retirement_of(each, controls) for each in series)
            return any(bool(controls.retirement(each)) == options.undo for each in streams)

        controls = add_control(catalog, control, is_needed)
        if options.undo:
            _renew_keys(
                [each for each in series if control in controls.log and not retirement_of(each, controls)]
            )
            show_model(name, afresh=True)
            did = control.sentence() if control in controls.log else "It is not retired."
            return Retirement(name, f"{name}: {did}", None, notes=tuple(notes))
        retirement = retirement_of(series[0], controls) if version else controls.retirement(stream)
        if retirement is None:
            raise JobError(f"Somebody has just undone the retirement of {name}. Ask them, then try again.")
        logs = _readable(series)
        delivery = _to_holders(logs, channels)
        _resolve(name, logs, controls, delivery)
        show_model(name, afresh=True)
    message, sent, failed = f"{name}: {retirement.sentence()}", tuple(delivery.sent), tuple(delivery.failed)
    return Retirement(name, message, retirement, sent, failed, _still_open(logs, delivery), tuple(notes))


def retired_job(
    uri: str, name: str, stream: str, controls: Controls, channels: Sequence[Channel]
) -> MonitorResult:
    """Finish what ``retire`` could not, since this job has the channels. It reads no rows."""
    retirement, delivery = controls.retirement(stream), Delivery(channels)
    assert retirement is not None
    with store_errors() as notes:
        owing = [
            each
            for each in _readable(runs.current_series(open_catalog(name), stream))
            if each.outbox.delivered
        ]
        _resolve(name, owing, controls, delivery)
        show_model(name)
    message = f"{name} is retired, so this job judged nothing. {retirement.sentence()}"
    remedy = "Take this job off its schedule, or monitor the model again with `retire --undo`."
    return MonitorResult(
        model=uri,
        stream=stream,
        status="retired",
        verdict=Verdict("Retired", "waiting", message),
        message=message,
        exit_code=1 if delivery.failed else 0,
        notes=(remedy, *_still_open(owing, delivery), *notes),
        sent=tuple(delivery.sent),
        undelivered=tuple(delivery.failed),
    )


def _of_deleted_model(
    name: str, stream: str | None, channels: list[Channel], now: datetime
) -> Retirement | None:
    """Resolve the incidents of a model that was deleted before it was retired. None if it was not."""
    if all(each.created for each in former_catalogs(name)):
        return None
    # The jobs of a new model of that name resolve them, once there are any.
    if (successor := registered_model(name)) and runs.current_series(find_catalog(name)):
        return None
    orphans = [each for each in of_deleted_models(name) if stream in (None, each.series.stream)]
    logs = _readable([each.series for each in orphans])
    delivery = _to_holders(logs, channels)
    resolve_orphans(orphans, now, delivery)
    message = f"{'The earlier ' if successor else ''}{name} was deleted, so it is no longer monitored."
    return Retirement(
        name, message, None, tuple(delivery.sent), tuple(delivery.failed), _still_open(logs, delivery)
    )


def with_incidents_ended(unknown: UnknownModelError, channels: Sequence[Channel]) -> InputError:
    """Resolve the incidents of a deleted model or version, whose job is the last to have their channels."""
    name, delivery = unknown.name, Delivery(channels)
    orphans = [*of_deleted_models(name), *of_deleted_versions(name)]
    resolve_orphans(orphans, datetime.now(UTC), delivery)
    sent = [f"Sent {each}." for each in delivery.sent]
    return InputError(" ".join([str(unknown), *sent, *delivery.failed]))


def _nothing_monitored(name: str, stream: str | None, catalog: Catalog | None) -> str:
    if stream and (known := sorted({each.stream for each in runs.current_series(catalog)})):
        return f"{name} has no stream {stream!r}. {suggestion(stream, known)}"
    return f"No job has monitored {name}, so there is nothing to retire. Check the name with `status`."


def _readable(series: Sequence[Series]) -> list[CommitLog]:
    logs = []
    for each in series:
        try:
            logs.append(CommitLog(each))
        except DamagedHistoryError:
            add_note(f"The history of {each.model} cannot be read, so close any incident of it by hand.")
    return logs


def _resolve(name: str, logs: Sequence[CommitLog], controls: Controls, delivery: Delivery) -> None:
    for commits in logs:
        if retirement := retirement_of(commits.series, controls):
            subject = f"{name} v{retirement.version}" if retirement.version else name
            message = f"{subject} is no longer monitored. {retirement.sentence()}"
            resolve_all(commits, message, retirement.at, delivery)


def _renew_keys(series: Sequence[Series]) -> None:
    """An alert that is sent again gets a new key, so that no receiver drops it as a repeat."""
    for commits in _readable(series):
        while commits.head and not commits.commit_outbox(
            replace(commits.outbox, tenure=commits.outbox.tenure + 1)
        ):
            continue


def _to_holders(logs: Sequence[CommitLog], channels: Sequence[Channel]) -> Delivery:
    """Add to some channels those that hold an incident, and that the environment can name."""
    holders = {key for each in logs for key in each.outbox.delivered}
    return Delivery([*channels, *from_environment(holders - {each.key for each in channels})])


def _still_open(logs: Sequence[CommitLog], delivery: Delivery) -> tuple[str, ...]:
    held = Counter(key for each in logs for key, told in each.outbox.delivered.items() for _ in told)
    return tuple(
        f"{counted(held[key], 'incident is', 'incidents are')} still open at {how_to_give(key)}"
        for key in sorted(held.keys() - {each.key for each in delivery.channels})
    )
