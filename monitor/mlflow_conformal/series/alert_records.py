"""The life of alerts: each starts firing once, and is resolved once."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from mlflow_conformal.alerts import Alert, AlertKind, Severity
from mlflow_conformal.series import messages
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.outbox import Outbox
from mlflow_conformal.series.state import AlertRecord, WindowRecord
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, WindowPolicy, label_share
from mlflow_conformal.stats.alarms.alarm_state import FiringAlarm

_RESOLVED_KEPT = 100
_ROWS_TO_JUDGE_A_SHARE = 100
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
    wanted = {(each.kind, segment_of(each, policy), each.fired_step): each for each in firing}
    merged = any(key[:2] == ("coverage_under", None) for key in wanted)
    updated = []
    for held in alerts:
        if _is_firing(held) and held.fired_step is not None:
            alarm = wanted.pop((held.alert.kind, held.alert.segment, held.fired_step), None)
            if alarm is None:
                segment = held.alert.segment
                why = messages.unrecovered(segment, record.window, policy, merged=merged) if segment else None
                held = _resolved(held, record.window.at, policy, why)
            else:
                held = _from_alarm(alarm, held.alert.id, held.alert.since, policy)
        updated.append(held)
    for (kind, segment, _), alarm in wanted.items():
        onset = records.get(alarm.onset_step, record).window
        alert_id = _alert_id(policy, kind, segment, record.key)
        updated.append(_from_alarm(alarm, alert_id, (onset.start or onset.at).isoformat(), policy))
    return tuple(updated)


def segment_of(alarm: FiringAlarm, policy: WindowPolicy) -> tuple[str, str] | None:
    return alarm.segment and (alarm.segment[0] or policy.target, alarm.segment[1])


def _from_alarm(alarm: FiringAlarm, alert_id: str, since: str, policy: WindowPolicy) -> AlertRecord:
    segment = segment_of(alarm, policy)
    message = messages.alarm_message(alarm, segment, since, policy)
    alert = Alert(alert_id, alarm.kind, alarm.severity, "firing", message, since, segment=segment)
    return AlertRecord(alert, alarm.fired_step, alarm.onset_step)


def follow_silence(alerts: AlertRecords, newest: datetime, policy: WindowPolicy) -> AlertRecords:
    """Raise ``stale_data`` when the newest row is older than ``max_silence``."""
    since = in_zone(newest, policy.timezone).isoformat()
    if policy.max_silence is not None and policy.as_of - newest > policy.max_silence:
        return _raise(alerts, "stale_data", "critical", since, messages.stale_message(since, policy), policy)
    held = _firing_of(alerts, "stale_data")
    # A job that does not watch for silence, or that replays an earlier time, has no news of the same rows.
    if held and newest <= datetime.fromisoformat(held.alert.since) and _cannot_tell(held, policy):
        return alerts
    return lift(alerts, "stale_data", policy)


def _cannot_tell(held: AlertRecord, policy: WindowPolicy) -> bool:
    return policy.max_silence is None or policy.as_of < (held.raised_at or policy.as_of)


def follow_labels(
    alerts: AlertRecords, records: Iterable[WindowRecord], policy: WindowPolicy
) -> AlertRecords:
    """Raise ``labels_overdue`` while the latest windows past their delay have too small a share of labels."""
    closed = (each for each in records if each.closed and not each.excluded_from_alarms)
    due = [each for each in closed if each.window.settled or policy.is_due(each.window)]
    due.sort(key=lambda each: each.window.step, reverse=True)
    # Judged over enough rows that one unlabelled row in a quiet hour raises nothing.
    latest, rows = [], 0
    for record in due:
        latest.append(record)
        if (rows := rows + record.rows) >= policy.min_labels:
            break
    if not latest:
        return alerts
    if sum(label_share(each) * each.rows for each in latest) >= policy.min_label_share * rows:
        return lift(alerts, "labels_overdue", policy)
    if policy.label_delay is None:
        return alerts
    first = latest[-1]
    for record in due[len(latest) :]:
        if label_share(record) >= policy.min_label_share:
            break
        first = record
    message = messages.overdue_message(min(latest, key=label_share), policy)
    since = (first.window.start or first.window.at).isoformat()
    return _raise(alerts, "labels_overdue", "warning", since, message, policy)


def follow_unusable(alerts: AlertRecords, measured: Measurements, policy: WindowPolicy) -> AlertRecords:
    """Raise ``unusable_rows`` while many of the latest rows cannot be predicted, or have stray times."""
    left_out, unusable, rows = measured.left_out, 0, 0
    for slot in sorted({*measured.arrivals, *left_out.unpredictable}, reverse=True):
        unusable += left_out.unpredictable[slot]
        rows += left_out.unpredictable[slot] + (
            measured.arrivals[slot].whole.rows if slot in measured.arrivals else 0
        )
        if rows >= _ROWS_TO_JUDGE_A_SHARE:
            break
    if left_out.stray > MOST_UNUSABLE * (everything := measured.summary.total.rows + left_out.stray):
        unusable, rows = left_out.stray, everything
    if unusable <= max(MOST_UNUSABLE * rows, 1):
        return lift(alerts, "unusable_rows", policy)
    since = in_zone(policy.as_of, policy.timezone).isoformat()
    message = messages.unusable_message(unusable, rows, left_out, policy)
    return _raise(alerts, "unusable_rows", "warning", since, message, policy)


def _firing_of(alerts: AlertRecords, kind: AlertKind) -> AlertRecord | None:
    return next((held for held in alerts if _is_firing(held) and held.alert.kind == kind), None)


def _raise(
    alerts: AlertRecords, kind: AlertKind, severity: Severity, since: str, message: str, policy: WindowPolicy
) -> AlertRecords:
    if current := _firing_of(alerts, kind):
        renewed = replace(current, alert=replace(current.alert, message=message))
        return tuple(renewed if held is current else held for held in alerts)
    earlier = sum(held.alert.kind == kind and held.alert.since == since for held in alerts)
    alert = Alert(_alert_id(policy, kind, since, earlier), kind, severity, "firing", message, since)
    return (*alerts, AlertRecord(alert, raised_at=policy.as_of))


def lift(alerts: AlertRecords, kind: AlertKind, policy: WindowPolicy) -> AlertRecords:
    current = _firing_of(alerts, kind)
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
