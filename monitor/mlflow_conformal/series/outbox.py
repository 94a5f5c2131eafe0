"""The notices that each channel is due: the difference between what is true now and what it last heard."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeAlias

from mlflow_conformal.alerts import SEVERITIES, Alert, Severity

# A channel's key, and an alert to send there.
Send: TypeAlias = tuple[str, Alert]


@dataclass(frozen=True)
class Lease:
    """One job's claim on sending notices. ``host`` is a hash."""

    host: str
    process: int
    until: datetime


@dataclass(frozen=True)
class Outbox:
    """``delivered`` maps a channel and an alert's id to the state and severity that it last got.

    That is "" if none has got through yet. ``tenure`` rises whenever an alert that was ended may fire
    again, as after a rollback or a restatement, so that its notice gets a new key.
    """

    delivered: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    lease: Lease | None = None
    tenure: int = 1

    @property
    def open_alerts(self) -> set[str]:
        """The ids of the alerts that some channel has yet to hear the end of."""
        return {alert_id for heard in self.delivered.values() for alert_id in heard}

    def pending_notices(self, alerts: Iterable[Alert], channel: str, min_severity: Severity) -> list[Alert]:
        """Return the alerts to send, ends first. One that came and went unheard is never sent."""
        heard, wanted = self.delivered.get(channel, {}), SEVERITIES[SEVERITIES.index(min_severity) :]
        due = [
            alert
            for alert in alerts
            if heard.get(alert.id) != _mark(alert)
            and (alert.id in heard or (alert.state == "firing" and alert.severity in wanted))
        ]
        return sorted(due, key=lambda alert: alert.state == "firing")

    def as_resolved(self, alerts: Iterable[Alert], message: str, now: str) -> list[Alert]:
        """Return, as resolved, every alert that some channel believes to be firing."""
        heard = self.open_alerts
        return [
            replace(alert, state="resolved", until=now, message=message) if alert.state == "firing" else alert
            for alert in alerts
            if alert.id in heard
        ]

    def claimed(self, lease: Lease | None, sends: Iterable[Send]) -> "Outbox":
        """Note sends before they are made, since one that seems to fail may have arrived and need an end."""
        delivered = {channel: dict(heard) for channel, heard in self.delivered.items()}
        for channel, alert in sends:
            delivered.setdefault(channel, {}).setdefault(alert.id, "")
        return replace(self, delivered=delivered, lease=lease)

    def released(self, lease: Lease, sent: Iterable[Send]) -> "Outbox":
        delivered = {channel: dict(heard) for channel, heard in self.delivered.items()}
        for channel, alert in sent:
            heard = delivered.setdefault(channel, {})
            heard[alert.id] = _mark(alert)
            if alert.state == "resolved":
                del heard[alert.id]
        kept = {channel: heard for channel, heard in delivered.items() if heard}
        return replace(self, delivered=kept, lease=None if self.lease == lease else self.lease)


def _mark(alert: Alert) -> str:
    return f"{alert.state}-{alert.severity}"
