"""The alerts on what is missing: rows, labels, or rows that can be used.

An excluded day raises none of them, and excluding a day ends none.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime

from mlflow_conformal.series import alert_records
from mlflow_conformal.series.alert_records import AlertRecords
from mlflow_conformal.series.exclusions import excluded_time
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.state import WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy, label_share


def follow_missing_rows(alerts: AlertRecords, newest: datetime, policy: WindowPolicy) -> AlertRecords:
    quiet = policy.as_of - newest
    excused = excluded_time(policy.excluded_spans, newest, policy.as_of)
    if policy.max_silence is not None and quiet - excused <= policy.max_silence < quiet:
        # As in a job that does not watch for silence, only a new row then ends the alert.
        policy = replace(policy, max_silence=None)
    return alert_records.follow_silence(alerts, newest, policy)


def follow_missing_labels(
    alerts: AlertRecords, records: Collection[WindowRecord], policy: WindowPolicy
) -> AlertRecords:
    followed = alert_records.follow_labels(alerts, records, policy)
    due = (each for each in records if each.closed and (each.window.settled or policy.is_due(each.window)))
    latest = max(due, key=lambda each: each.window.step, default=None)
    is_lacking = latest and latest.window.excluded and label_share(latest) < policy.min_label_share
    return alerts if is_lacking and _firing(followed) < _firing(alerts) else followed


def follow_unusable_rows(
    alerts: AlertRecords, measured: Measurements, records: Mapping[int, WindowRecord], policy: WindowPolicy
) -> AlertRecords:
    """``records`` are those of the input's windows, by slot."""
    unpredictable, calendar = measured.left_out.unpredictable, policy.calendar
    excluded = {slot for slot, each in records.items() if each.window.excluded}
    if calendar:
        # A window with no usable row has no record.
        excluded |= {
            at for at in unpredictable if policy.excludes(calendar.start(at), calendar.start(at + 1))
        }
    if max((*records, *unpredictable)) in excluded:
        return alerts
    if excluded:
        counted = Counter({slot: rows for slot, rows in unpredictable.items() if slot not in excluded})
        measured = replace(
            measured.of_slots(records.keys() - excluded),
            left_out=replace(measured.left_out, unpredictable=counted),
        )
    return alert_records.follow_unusable(alerts, measured, policy)


def _firing(alerts: AlertRecords) -> int:
    return sum(each.alert.state == "firing" for each in alerts)
