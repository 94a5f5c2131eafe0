"""Sending what channels are owed. One job at a time does so, and what fails stays owed."""

import hashlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert, Notice
from mlflow_conformal.errors import JobError
from mlflow_conformal.history import outbox
from mlflow_conformal.history.state import Lease, State
from mlflow_conformal.notify import Channel
from mlflow_conformal.tracking import series as runs
from mlflow_conformal.tracking.ledger import Ledger
from mlflow_conformal.tracking.series import Series
from mlflow_conformal.workflows.monitoring.job import Job

# A send ends within 20 s, and a channel is not tried again after it fails.
_LEASE_PER_CHANNEL = timedelta(seconds=30)
_POLL_SECONDS = 0.5


@dataclass
class Delivery:
    """One line for each notice that was ``sent``, and for each channel that ``failed``."""

    sent: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


def deliver_all(job: Job, series: Series, ledger: Ledger, channels: Sequence[Channel]) -> Delivery:
    """Send this series' changes, and end the alerts of versions that the job's alias has left."""
    delivery = Delivery()
    _deliver(series, ledger, channels, lambda state: state.alerts, delivery)
    message = f"{job.uri} now means {job.ref.title}, so this alert's version is no longer monitored."
    now = job.rules.as_of.isoformat()
    for old in runs.predecessors(series, job.uri):
        _deliver(
            old,
            Ledger(old.ledger_id),
            channels,
            lambda state: outbox.farewells(state.alerts, state.told, message, now),
            delivery,
        )
        if not delivery.failed:
            runs.set_run_tags(old, {names.TAG_FOLLOWS: ""})
    return delivery


def _deliver(
    series: Series,
    ledger: Ledger,
    channels: Sequence[Channel],
    alerts_of: Callable[[State], Sequence[Alert]],
    delivery: Delivery,
) -> None:
    if not (due := _claim(ledger, channels, alerts_of)):
        return
    assert ledger.head is not None
    lease, done = ledger.head.state.lease, []
    try:
        for channel in channels:
            try:
                for alert in (alert for key, alert in due if key == channel.key):
                    channel.send(Notice(alert, series.model, series.stream, series.url))
                    done.append((channel.key, alert))
                    delivery.sent.append(f"{alert.kind} ({alert.state}) to {channel.name}")
            except JobError as error:
                delivery.failed.append(str(error))
    finally:
        while True:
            state = ledger.head.state
            held = None if state.lease == lease else state.lease
            if ledger.commit(replace(state, told=outbox.delivered(state.told, done), lease=held)):
                break


def _claim(
    ledger: Ledger, channels: Sequence[Channel], alerts_of: Callable[[State], Sequence[Alert]]
) -> list[tuple[str, Alert]]:
    """Return what is owed, once this job alone may send it."""
    while ledger.head is not None:
        state = ledger.head.state
        due = [
            (channel.key, alert)
            for channel in channels
            for alert in outbox.owed(alerts_of(state), state.told, channel.key, channel.min_severity)
        ]
        if not due:
            break
        if state.lease and _is_live(state.lease):
            time.sleep(_POLL_SECONDS)
            ledger.refresh()
            continue
        lease = Lease(_host(), os.getpid(), datetime.now(UTC) + _LEASE_PER_CHANNEL * len(channels))
        if ledger.commit(replace(state, told=outbox.attempted(state.told, due), lease=lease)):
            return due
    return []


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]


def _is_live(lease: Lease) -> bool:
    """Whether a lease still binds: one whose process died on this machine need not be waited out."""
    if datetime.now(UTC) >= lease.until:
        return False
    if lease.host == _host() and os.name == "posix":
        try:
            os.kill(lease.process, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            return True
    return True
