"""The life of alerts: each starts firing once, and is resolved once."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import count, filterfalse

from mlflow_conformal.alerts import UNDER, Alert, AlertKind, Severity
from mlflow_conformal.series import messages
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.outbox import Outbox
from mlflow_conformal.series.state import AlertRecord, WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.alarms.firing import FiringAlarm

_RESOLVED_KEPT = 100
AlertRecords = tuple[AlertRecord, ...]


def _alert_id(policy: WindowPolicy, *parts: object) -> str:
    return hashlib.sha256(ascii((policy.series, *parts)).encode()).hexdigest()[:20]


def _is_firing(held: AlertRecord) -> bool:
    return held.alert.state == "firing"


def _resolved(held: AlertRecord, time: datetime, policy: WindowPolicy, why: str | None = None) -> AlertRecord:
    until = in_zone(max(time, datetime.fromisoformat(held.alert.since)), policy.timezone).isoformat()
    message = messages.resolved_message(held.alert, until, policy, why)
    return replace(held, alert=replace(held.alert, state="resolved", until=until, message=message))


def follow_alarms(
    alerts: AlertRecords,
    firing: Iterable[FiringAlarm],
    record: WindowRecord,
    records: Mapping[int, WindowRecord],
    policy: WindowPolicy,
) -> AlertRecords:
    """Bring the alerts into line with the alarms, after these have taken in ``record``."""
    wanted = {(each.kind, segment_of(each, policy)): each for each in firing}
    merged = any((kind, None) in wanted for kind in UNDER)
    updated = []
    for held in alerts:
        if _is_firing(held) and held.fired_step is not None:
            kind, segment = held.alert.kind, held.alert.segment
            if (alarm := wanted.get((kind, segment))) is None:
                why = messages.unrecovered(segment, record.window, policy, merged=merged) if segment else None
                held = _resolved(held, record.window.at, policy, why)
            elif kind == "width_drift" and alarm.fired_step != held.fired_step:
                held = _resolved(held, record.window.at, policy, messages.width_crossed(alarm, policy))
            else:
                held = _renewed(held, wanted.pop((kind, segment)), policy)
        updated.append(held)
    for (kind, segment), alarm in wanted.items():
        onset, parts = records.get(alarm.onset_step, record).window, (kind, segment, record.key)
        # Revisions can end an alert and raise another with no new window in between.
        known = {each.alert.id for each in alerts}
        ids = (_alert_id(policy, *parts, *["again"] * times) for times in count())
        since = (onset.start or onset.at).isoformat()
        alert = Alert(next(filterfalse(known.__contains__, ids)), kind, alarm.severity, "firing", "", since)
        raised = AlertRecord(replace(alert, segment=segment), alarm.fired_step, alarm.onset_step)
        updated.append(_renewed(raised, alarm, policy))
    return tuple(updated)


def segment_of(alarm: FiringAlarm, policy: WindowPolicy) -> tuple[str, str] | None:
    return alarm.segment and (alarm.segment[0] or policy.target, alarm.segment[1])


def _renewed(held: AlertRecord, alarm: FiringAlarm, policy: WindowPolicy) -> AlertRecord:
    """Return an alert with its alarm's latest figures. Once it is critical, it stays so until it ends."""
    alert = held.alert
    severity = alarm.severity if alert.severity == "warning" else alert.severity
    message = messages.alarm_message(alarm, alert, policy)
    return replace(held, alert=replace(alert, severity=severity, message=message))


def firing_of(alerts: AlertRecords, kind: AlertKind) -> AlertRecord | None:
    return next((held for held in alerts if _is_firing(held) and held.alert.kind == kind), None)


def raise_once(
    alerts: AlertRecords, kind: AlertKind, severity: Severity, since: str, message: str, policy: WindowPolicy
) -> AlertRecords:
    if current := firing_of(alerts, kind):
        renewed = replace(current, alert=replace(current.alert, message=message))
        return tuple(renewed if held is current else held for held in alerts)
    earlier = sum(held.alert.kind == kind and held.alert.since == since for held in alerts)
    alert = Alert(_alert_id(policy, kind, since, earlier), kind, severity, "firing", message, since)
    return (*alerts, AlertRecord(alert, raised_at=policy.as_of))


def lift(alerts: AlertRecords, kind: AlertKind, policy: WindowPolicy) -> AlertRecords:
    current = firing_of(alerts, kind)
    why = "the threshold was reset to calibration's" if kind == "model_drift" else None
    return tuple(_resolved(held, policy.as_of, policy, why) if held is current else held for held in alerts)


def inherit(
    alerts: AlertRecords, superseded: AlertRecords, outbox: Outbox, policy: WindowPolicy
) -> AlertRecords:
    """Resolve the alerts that people heard of from a series that was restated, and that no longer hold."""
    gone = outbox.open_alerts - {each.alert.id for each in alerts}
    message = f"{policy.title}: the series was restated, and this alert is not part of the new one."
    ended = (_resolved(each, policy.as_of, policy) for each in superseded if each.alert.id in gone)
    return (*(replace(each, alert=replace(each.alert, message=message)) for each in ended), *alerts)


def trimmed(alerts: AlertRecords, outbox: Outbox) -> AlertRecords:
    """Drop the oldest resolved alerts, but none that a channel has yet to hear the end of."""
    heard = outbox.open_alerts
    done = [each.alert.id for each in alerts if not _is_firing(each) and each.alert.id not in heard]
    dropped = set(done[:-_RESOLVED_KEPT])
    return tuple(each for each in alerts if each.alert.id not in dropped)
