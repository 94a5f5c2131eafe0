"""When alerts would have fired and ended, had a job run at the end of each of a backfill's windows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain

from mlflow_conformal.series import gaps
from mlflow_conformal.series.alert_records import AlertRecords
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.state import AlertChange, Update, WindowRecord, changes
from mlflow_conformal.series.window_policy import WindowPolicy

# As many as a job opens.
_LATEST = 64


def timeline(update: Update, policy: WindowPolicy) -> tuple[AlertChange, ...]:
    """Return the changes in the alerts of a series' first update, in time order."""
    records = [each for _, each in sorted(update.records.items())]
    # The alarms' own messages lack the cause, which is looked for only after the last window.
    firing = {each.id: each for each in update.state.firing}
    last = {each.alert.id: each for each in update.alarm_changes}
    found = chain(
        (
            replace(each, alert=firing.get(each.alert.id, each.alert))
            if each is last[each.alert.id]
            else each
            for each in update.alarm_changes
        ),
        _missing_rows(records, policy),
        _missing_labels(records, policy),
        (AlertChange(policy.as_of, each) for each in firing.values() if each.kind == "unusable_rows"),
    )
    zoned = (replace(each, at=in_zone(each.at, policy.timezone)) for each in found)
    return tuple(sorted(zoned, key=lambda each: each.at))


def _missing_rows(records: Sequence[WindowRecord], policy: WindowPolicy) -> Iterator[AlertChange]:
    if policy.max_silence is None:
        return
    alerts: AlertRecords = ()
    for place, record in enumerate(records):
        following = records[place + 1].window.at if place + 1 < len(records) else None
        for now in _jobs(record.window.at, following, policy):
            before = alerts
            alerts = gaps.follow_missing_rows(before, record.last_row or now, replace(policy, as_of=now))
            yield from changes(before, alerts, now)
            if alerts := tuple(each for each in alerts if each.alert.state == "firing"):
                break


def _jobs(first: datetime, before: datetime | None, policy: WindowPolicy) -> Iterator[datetime]:
    """Yield the times of the jobs from the end of one window with rows up to the end of the next."""
    calendar, now = policy.calendar, first
    while now < min(before or policy.as_of, policy.as_of):
        yield now
        if calendar is None:
            break
        now = calendar.start(calendar.number(now) + 1)
    if before is None:
        yield policy.as_of


def _missing_labels(records: Sequence[WindowRecord], policy: WindowPolicy) -> Iterator[AlertChange]:
    alerts: AlertRecords = ()
    for count, record in enumerate(records if policy.label_delay is not None else (), 1):
        now = record.window.at + (policy.label_delay or timedelta())
        if now > policy.as_of and count < len(records):
            continue
        # The last job is the present one, which also sees the windows that have settled early.
        now = min(now, policy.as_of)
        seen = records[max(count - _LATEST, 0) : count] if now < policy.as_of else records
        before, alerts = alerts, gaps.follow_missing_labels(alerts, seen, replace(policy, as_of=now))
        yield from changes(before, alerts, now)
        alerts = tuple(each for each in alerts if each.alert.state == "firing")
