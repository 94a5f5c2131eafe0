"""Sending the notices that are due. One job at a time does so, and what fails stays due."""

import hashlib
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeAlias

from mlflow_conformal.alerts import Alert, Notice
from mlflow_conformal.errors import JobError
from mlflow_conformal.notify import Channel
from mlflow_conformal.series.controls import Lease, Outbox, Send, is_muted
from mlflow_conformal.store.alias_timeline import AliasHistory
from mlflow_conformal.store.commit_log import CommitLog, DamagedHistoryError
from mlflow_conformal.store.series_runs import Orphan, of_deleted_models, of_deleted_versions, read_controls

LEASE = timedelta(seconds=45)
# A send ends within 25 s, unless a mail server is slow, and its end has then to be committed.
_LONGEST_SEND = timedelta(seconds=30)
_POLL_SECONDS = 0.5
# Chooses, of a series' alerts, those that channels are to hear of.
Select: TypeAlias = Callable[[Sequence[Alert]], Sequence[Alert]]


@dataclass
class Delivery:
    """The ``channels``, with a line for each notice that was ``sent``, and for each that ``failed``."""

    channels: Sequence[Channel]
    sent: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


def deliver_all(
    alias: AliasHistory, commits: CommitLog, channels: Sequence[Channel], now: datetime
) -> Delivery:
    """Send this series' changes, and end the alerts of versions that the job's alias has left."""
    delivery = Delivery(channels)

    def unmuted(alerts: Sequence[Alert]) -> Sequence[Alert]:
        """The controls are read at the last moment, since a long job may have begun before a silence."""
        if all(alert.state == "resolved" for _, alert in _due(commits.outbox, channels, alerts)):
            return alerts
        controls = read_controls(alias.ref.name, afresh=True)
        if controls.retirement(alias.stream):
            return _resolved(alerts)
        return [each for each in alerts if not is_muted(each, controls.silences(silence_clock(now)))]

    # Before anyone is told, so that the next version's job can end these alerts even if this one dies.
    alias.mark(commits.series, "yes")
    _deliver(commits, unmuted, delivery)
    for old in alias.replaced():
        is_over = True
        # Damage to an old version's history must not fail every job of the new one.
        with suppress(DamagedHistoryError):
            is_over = _resolve_replaced_version(alias, CommitLog(old), now, delivery)
        alias.mark(old, "settling" if is_over else "leaving")
    ref = alias.ref
    # A model that took over the name of another cannot have that name as its key.
    orphans = of_deleted_models(ref.name) if ref.key != ref.name else ()
    resolve_orphans([*orphans, *of_deleted_versions(ref.name, apart_from=commits.series)], now, delivery)
    return delivery


def owe_notice(alias: AliasHistory, commits: CommitLog, channels: Sequence[Channel], alert: Alert) -> None:
    """Have channels hear how an alert ends, though a repair may end it before they hear that it fired."""
    alias.mark(commits.series, "yes")
    # A later tenure means that a racing job has told them.
    tenure = commits.outbox.tenure
    while (outbox := commits.outbox).tenure == tenure:
        due = [(key, alert) for key in dict(_due(outbox, channels, [alert]))]
        if not due or commits.commit_outbox(outbox.claimed(outbox.lease, due)):
            return


def resolve_orphans(orphans: Iterable[Orphan], now: datetime, delivery: Delivery) -> None:
    """End the incidents of series that no job will write to again."""
    for orphan in orphans:
        message = f"{orphan.series.model} is no longer monitored, because {orphan.why}."
        with suppress(DamagedHistoryError):
            if resolve_all(CommitLog(orphan.series), message, now, delivery):
                orphan.close()


def silence_clock(as_of: datetime) -> datetime:
    """A replay of the past sends its notices today, so today's silences are the ones that hold."""
    return max(as_of, datetime.now(UTC))


def _resolve_replaced_version(
    alias: AliasHistory, commits: CommitLog, now: datetime, delivery: Delivery
) -> bool:
    """Send an old version's alerts as resolved. False while a channel has yet to hear that."""
    if alias.is_followed(commits.series):
        # Its alerts still stand under another alias, so they end here only when they really do.
        _deliver(commits, _resolved, delivery)
        return not any(each.key in commits.outbox.delivered for each in delivery.channels)
    message = f"{alias.uri} now means {alias.ref.title}, so this alert's version is no longer monitored."
    if (state := commits.state) and (mended := [x for x in state.firing if x.id == alias.ref.repairs]):
        advice = state.findings.advice
        message = (
            f"{alias.uri} was repaired, and now means {alias.ref.title}, whose new scores passed the gate. "
            f"The alert said: {mended[0].message.removesuffix(f' {advice.sentence}' if advice else '')}"
        )
    return resolve_all(commits, message, now, delivery)


def resolve_all(commits: CommitLog, message: str, now: datetime, delivery: Delivery) -> bool:
    """Send a series' alerts as resolved, and leave its state. False while a channel has yet to hear that."""
    given = {each.key for each in delivery.channels}
    until = now.isoformat()
    was_owed = not given.isdisjoint(commits.outbox.delivered)
    while True:
        _deliver(commits, lambda alerts: commits.outbox.as_resolved(alerts, message, until), delivery)
        # A channel that jobs no longer have may never hear, and the others must not wait for it.
        left = commits.outbox.delivered
        has_ended = not left or (was_owed and given.isdisjoint(left))
        if not (has_ended and commits.state and commits.state.firing):
            return not left
        # After a rollback the same alerts fire again, and a receiver must not drop them as repeats. This
        # commit also makes a job that was about to send them look again.
        if commits.commit_outbox(replace(commits.outbox, tenure=commits.outbox.tenure + 1)):
            return not left


def _resolved(alerts: Sequence[Alert]) -> list[Alert]:
    return [each for each in alerts if each.state == "resolved"]


def _due(outbox: Outbox, channels: Iterable[Channel], alerts: Sequence[Alert]) -> list[Send]:
    return [
        (x.key, alert) for x in channels for alert in outbox.pending_notices(alerts, x.key, x.min_severity)
    ]


def _deliver(commits: CommitLog, select: Select, delivery: Delivery) -> None:
    """Send what is due, under as many leases as it takes. A channel that fails is not tried again."""
    working, series = {channel.key: channel for channel in delivery.channels}, commits.series
    while claim := _claim(commits, list(working.values()), select):
        (lease, due), done = claim, []
        try:
            while due:
                key, alert = due.pop(0)
                try:
                    working[key].send(
                        Notice(alert, series.model, series.stream, series.url, commits.outbox.tenure)
                    )
                except JobError as error:
                    delivery.failed.append(str(error))
                    del working[key]
                    due = [each for each in due if each[0] != key]
                else:
                    done.append((key, alert))
                    delivery.sent.append(
                        f"{alert.kind} ({alert.state}) of {series.model} to {working[key].name}"
                    )
                if datetime.now(UTC) + _LONGEST_SEND > lease.until:
                    break
        finally:
            while not commits.commit_outbox(commits.outbox.released(lease, done)):
                continue
        if not due:
            return


def _claim(
    commits: CommitLog, channels: Sequence[Channel], select: Select
) -> tuple[Lease, list[Send]] | None:
    """Return what is due, once this job alone may send it."""
    first_seen: dict[Lease, float] = {}
    while commits.state:
        outbox = commits.outbox
        if not (due := _due(outbox, channels, select(commits.state.alerts))):
            break
        if outbox.lease and _is_live(outbox.lease, first_seen.setdefault(outbox.lease, time.monotonic())):
            time.sleep(_POLL_SECONDS)
            commits.refresh()
            continue
        lease = Lease(_host(), os.getpid(), datetime.now(UTC) + LEASE)
        if commits.commit_outbox(outbox.claimed(lease, due)):
            return lease, due
    return None


def _host() -> str:
    """Name the place in which a process id means one process. Containers may share a host's name."""
    place = socket.gethostname()
    with suppress(OSError):
        place += str(Path("/proc/self/ns/pid").readlink())
    return hashlib.sha256(place.encode()).hexdigest()[:12]


def _is_live(lease: Lease, first_seen: float) -> bool:
    """Whether a lease still binds: one whose process died on this machine need not be waited out."""
    # Its holder's clock may be far ahead of ours.
    if datetime.now(UTC) >= lease.until or time.monotonic() - first_seen >= LEASE.total_seconds():
        return False
    if lease.host == _host() and os.name == "posix":
        try:
            os.kill(lease.process, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            return True
    return True
