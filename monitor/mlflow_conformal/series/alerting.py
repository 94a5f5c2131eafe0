"""The life of alerts: each starts firing once and is resolved once, for an alarm or for what is missing.

An excluded day raises no alert on what is missing, and excluding a day ends none.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import accumulate, chain, count, filterfalse, takewhile

from mlflow_conformal.alerts import UNDER, Alert, AlertKind, Severity
from mlflow_conformal.series import messages
from mlflow_conformal.series.controls import Outbox, excluded_time
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.read_plan import LATEST
from mlflow_conformal.series.state import AlertChange, AlertRecord, State, Update, WindowRecord, changes
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, WindowPolicy, in_zone
from mlflow_conformal.stats.alarms.coverage import FiringAlarm

_RESOLVED_KEPT = 100
AlertRecords = tuple[AlertRecord, ...]
_ROWS_TO_JUDGE_A_SHARE = 100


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


def _has_lasted(since: datetime, limit: timedelta, policy: WindowPolicy) -> bool:
    since = max(since, policy.regained or since)
    return policy.as_of - since - excluded_time(policy.excluded_spans, since, policy.as_of) > limit


def follow_missing_rows(alerts: AlertRecords, state: State, policy: WindowPolicy) -> AlertRecords:
    """Raise ``stale_data`` when the newest row is older than ``max_silence``, or else when a feed stops."""
    newest, limit = state.newest_row or state.started_at, policy.max_silence
    since = in_zone(newest, policy.timezone).isoformat()
    if limit is not None and _has_lasted(newest, limit, policy):
        message = messages.stale_message(since, limit, policy)
        return raise_once(alerts, "stale_data", "critical", since, message, policy)
    came = state.rows_came_at or newest
    if not state.came_on_several_days:
        # One batch of rows, and then their labels, is no feed that has stopped.
        came = max(came, state.labels_came_at or came)
    is_owed = policy.is_running(state)
    if state.origin is None and not (state.keys or state.held_back):
        # No job has found a row of this version's, as when servers were not reloaded after a promotion.
        is_owed, came, since = True, state.started_at, in_zone(state.started_at, policy.timezone).isoformat()
    if limit is None and is_owed and _has_lasted(came, policy.longest_pause, policy):
        message = messages.stale_message(since, policy.longest_pause, policy)
        return raise_once(alerts, "stale_data", "warning", since, message, policy)
    if (held := firing_of(alerts, "stale_data")) and newest <= datetime.fromisoformat(held.alert.since):
        # With no new row, only a job that allows a longer silence ends it, and not one that replays the past.
        is_allowed = limit is not None and policy.as_of - newest <= limit
        if not is_allowed or policy.as_of < (held.raised_at or policy.as_of):
            return alerts
    return lift(alerts, "stale_data", policy)


def follow_missing_labels(
    alerts: AlertRecords, state: State, records: Collection[WindowRecord], policy: WindowPolicy
) -> AlertRecords:
    """Raise ``labels_overdue`` while the latest windows that should have their labels lack too many."""
    closed = sorted((each for each in records if each.closed), key=lambda each: -each.window.step)
    due = [each for each in closed if each.window.settled or policy.is_due(each.window)]
    came = state.labels_came_at
    if policy.label_delay is None:
        # With no delay to go by, labels are overdue once they stop coming.
        if came and policy.is_running(state) and _has_lasted(came, policy.longest_pause, policy):
            due = [each for each in closed if policy.as_of - each.window.at >= policy.longest_pause]
        elif (held := firing_of(alerts, "labels_overdue")) and held.raised_at:
            return lift(alerts, "labels_overdue", policy) if came and came > held.raised_at else alerts
        else:
            return alerts
    judged = [each for each in due if each.awaited.rows and not each.excluded_from_alarms]
    if not (latest := _enough_rows(judged, policy.min_labels)):
        return alerts
    if policy.has_labels(*latest):
        is_unknown = due[0].window.excluded and not policy.has_labels(due[0])
        return alerts if is_unknown else lift(alerts, "labels_overdue", policy)
    earlier = takewhile(lambda each: not policy.has_labels(each), judged[len(latest) :])
    first = [*latest, *earlier][-1].window
    message = messages.overdue_message(min(latest, key=lambda each: each.awaited.label_share), policy)
    since = (first.start or first.at).isoformat()
    return raise_once(alerts, "labels_overdue", "warning", since, message, policy)


def _enough_rows(records: Sequence[WindowRecord], wanted: int) -> Sequence[WindowRecord]:
    """Return the first few records, so that one unlabelled row in a quiet hour raises nothing."""
    totals = accumulate(record.awaited.rows for record in records)
    return records[: 1 + sum(rows < wanted for rows in totals)]


def follow_unusable_rows(
    alerts: AlertRecords, measured: Measurements, records: Mapping[int, WindowRecord], policy: WindowPolicy
) -> AlertRecords:
    """Raise ``unusable_rows`` while many of the latest rows cannot be predicted, or have stray times.

    ``records`` are those of the input's windows, by slot.
    """
    left_out, calendar = measured.left_out, policy.calendar

    def is_excluded(slot: int) -> bool:
        if slot in records:
            return records[slot].window.excluded
        # A window with no usable row has no record.
        return bool(calendar and policy.excludes(calendar.start(slot), calendar.start(slot + 1)))

    slots, unusable, rows = sorted({*records, *left_out.unpredictable}, reverse=True), 0, 0
    if is_excluded(slots[0]):
        return alerts
    for slot in (each for each in slots if not is_excluded(each)):
        unusable += left_out.unpredictable[slot]
        rows += left_out.unpredictable[slot] + (measured.windows[slot].whole.rows if slot in records else 0)
        if rows >= _ROWS_TO_JUDGE_A_SHARE:
            break
    if left_out.stray > MOST_UNUSABLE * (everything := measured.summary.total.rows + left_out.stray):
        unusable, rows = left_out.stray, everything
    if unusable <= max(MOST_UNUSABLE * rows, 1):
        return lift(alerts, "unusable_rows", policy)
    since = in_zone(policy.as_of, policy.timezone).isoformat()
    message = messages.unusable_message(unusable, rows, left_out, policy)
    return raise_once(alerts, "unusable_rows", "warning", since, message, policy)


def timeline(update: Update, policy: WindowPolicy) -> tuple[AlertChange, ...]:
    """Return the changes in the alerts of a series' first update, in time order."""
    records = [each for _, each in sorted(update.records.items())]
    # The alarms' own messages lack the cause, which is looked for only after the last window.
    firing = {each.id: each for each in update.state.firing}
    last = {each.alert.id: each for each in update.alarm_changes}
    told = (
        replace(each, alert=firing.get(each.alert.id, each.alert)) if each is last[each.alert.id] else each
        for each in update.alarm_changes
    )
    unusable = (AlertChange(policy.as_of, each) for each in firing.values() if each.kind == "unusable_rows")
    found = chain(told, _missing(update.state, records, policy), unusable)
    zoned = (replace(each, at=in_zone(each.at, policy.timezone)) for each in found)
    return tuple(sorted(zoned, key=lambda each: each.at))


def _missing(last: State, records: Sequence[WindowRecord], policy: WindowPolicy) -> Iterator[AlertChange]:
    """Follow the alerts on missing rows and labels, as if each window's had come when it ended."""
    alerts: AlertRecords = ()
    state = replace(last, labels_came_at=None)
    for place, record in enumerate(records, 1):
        came, is_last = min(record.window.at, policy.as_of), place == len(records)
        state = replace(state, newest_row=record.last_row or came, rows_came_at=came)
        if policy.has_labels(record):
            state = replace(state, labels_came_at=came)
        # To the present job old rows are a replay, and their end is not that of a feed.
        known = last if is_last else state
        for now in _jobs(came, None if is_last else records[place].window.at, policy):
            job, seen = replace(policy, as_of=now), records[max(place - LATEST, 0) : place]
            if policy.label_delay is not None and now < policy.as_of:
                seen = [each for each in seen if job.is_due(each.window)]
            after = follow_missing_labels(follow_missing_rows(alerts, known, job), known, seen, job)
            yield from changes(alerts, after, now)
            alerts = tuple(each for each in after if each.alert.state == "firing")


def _jobs(first: datetime, before: datetime | None, policy: WindowPolicy) -> Iterator[datetime]:
    """Yield the times of the jobs from the end of one window with rows up to the end of the next."""
    calendar, now = policy.calendar, first
    # After this long nothing more falls due.
    wait = policy.longest_pause + (policy.max_silence or timedelta()) + (policy.label_delay or timedelta())
    while now < min(before or policy.as_of, policy.as_of, first + 2 * wait):
        yield now
        if calendar is None:
            break
        now = calendar.start(calendar.number(now) + 1)
    if before is None:
        yield policy.as_of
