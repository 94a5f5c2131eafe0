"""When alerts would have fired and ended, had a job run at the end of each of a backfill's windows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain

from mlflow_conformal.series import gaps
from mlflow_conformal.series.alert_records import AlertRecords
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.state import AlertChange, State, Update, WindowRecord, changes
from mlflow_conformal.series.window_policy import WindowPolicy, label_share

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
        _missing(update.state, records, policy),
        (AlertChange(policy.as_of, each) for each in firing.values() if each.kind == "unusable_rows"),
    )
    zoned = (replace(each, at=in_zone(each.at, policy.timezone)) for each in found)
    return tuple(sorted(zoned, key=lambda each: each.at))


def _missing(last: State, records: Sequence[WindowRecord], policy: WindowPolicy) -> Iterator[AlertChange]:
    """Follow the alerts on missing rows and labels, as if each window's had come when it ended."""
    alerts: AlertRecords = ()
    state = replace(last, labels_came_at=None)
    for count, record in enumerate(records, 1):
        came, is_last = min(record.window.at, policy.as_of), count == len(records)
        state = replace(state, newest_row=record.last_row or came, rows_came_at=came)
        if label_share(record) >= policy.min_label_share:
            state = replace(state, labels_came_at=came)
        # To the present job old rows are a replay, and their end is not that of a feed.
        known = last if is_last else state
        for now in _jobs(came, None if is_last else records[count].window.at, policy):
            job, seen = replace(policy, as_of=now), records[max(count - _LATEST, 0) : count]
            if policy.label_delay is not None and now < policy.as_of:
                seen = [each for each in seen if job.is_due(each.window)]
            after = gaps.follow_missing_labels(gaps.follow_missing_rows(alerts, known, job), known, seen, job)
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
