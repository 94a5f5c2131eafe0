"""The alerts on what is missing: rows, labels, or rows that can be used.

An excluded day raises none of them, and excluding a day ends none.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from mlflow_conformal.series import messages
from mlflow_conformal.series.alert_records import AlertRecords, firing_of, lift, raise_once
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.exclusions import excluded_time
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.state import State, WindowRecord
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, WindowPolicy, label_share

_ROWS_TO_JUDGE_A_SHARE = 100


def _has_lasted(since: datetime, limit: timedelta, policy: WindowPolicy) -> bool:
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
    if limit is None and policy.is_running(state) and _has_lasted(came, policy.longest_pause, policy):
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
    judged = [each for each in due if not each.excluded_from_alarms]
    if not (latest := _enough_rows(judged, policy.min_labels)):
        return alerts
    if sum(each.labelled for each in latest) >= policy.min_label_share * sum(each.rows for each in latest):
        is_unknown = due[0].window.excluded and label_share(due[0]) < policy.min_label_share
        return alerts if is_unknown else lift(alerts, "labels_overdue", policy)
    earlier = takewhile(lambda each: label_share(each) < policy.min_label_share, judged[len(latest) :])
    first = [*latest, *earlier][-1].window
    message = messages.overdue_message(min(latest, key=label_share), policy)
    since = (first.start or first.at).isoformat()
    return raise_once(alerts, "labels_overdue", "warning", since, message, policy)


def _enough_rows(records: Sequence[WindowRecord], wanted: int) -> Sequence[WindowRecord]:
    """Return the first few records, so that one unlabelled row in a quiet hour raises nothing."""
    rows = 0
    for count, record in enumerate(records, 1):
        if (rows := rows + record.rows) >= wanted:
            return records[:count]
    return records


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
        rows += left_out.unpredictable[slot] + (measured.arrivals[slot].whole.rows if slot in records else 0)
        if rows >= _ROWS_TO_JUDGE_A_SHARE:
            break
    if left_out.stray > MOST_UNUSABLE * (everything := measured.summary.total.rows + left_out.stray):
        unusable, rows = left_out.stray, everything
    if unusable <= max(MOST_UNUSABLE * rows, 1):
        return lift(alerts, "unusable_rows", policy)
    since = in_zone(policy.as_of, policy.timezone).isoformat()
    message = messages.unusable_message(unusable, rows, left_out, policy)
    return raise_once(alerts, "unusable_rows", "warning", since, message, policy)
