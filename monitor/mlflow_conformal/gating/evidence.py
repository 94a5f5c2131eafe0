"""What a version's monitoring history says, for those who decide on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import takewhile

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.series.stores import latest_records
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.lost_history import whole_series
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.store.series_runs import generations


@dataclass(frozen=True)
class MonitoringEvidence:
    """A stream's latest settled ``windows``, summed by the day that they start on (None without times).

    Enough of its labels are from ``until`` or later.
    ``reused`` counts the windows left out: the last that holds calibration rows, and those before it.
    ``excluded`` counts those that were passed over for being on excluded days.
    """

    by_day: Mapping[int | None, Summary]
    windows: int
    until: datetime | None
    run_id: str
    reused: int
    excluded: int

    @cached_property
    def summary(self) -> Summary:
        return sum(self.by_day.values(), Summary())


def monitoring_evidence(
    ref: ModelRef, spec: Calibration, *, stream: str | None, windows: int, min_rows: int
) -> MonitoringEvidence | None:
    """Return a stream's evidence, as old as its newest ``min_rows`` labels; None if it has no history."""
    found = generations(ref, stream or names.DEFAULT_STREAM)
    if not found or (commits := CommitLog(found[-1])).head is None:
        return None
    if commits.state and (alpha := commits.state.definition.alpha) != spec.alpha:
        raise InputError(f"The stream {stream!r} is at alpha={alpha:g}, not {ref.title}'s own. Name another.")
    records = latest_records(commits, windows + commits.counts.pending)
    settled = [each.window for each in records if each.window.settled and not each.excluded_from_alarms][
        -windows:
    ]
    # Rows from before the calibration rows are likely to be training rows, which leave no trace.
    # An excluded or pending window may hold calibration rows too.
    steps = (each.window.step for each in reversed(records))
    unseen = set(takewhile(lambda step: not commits.summary(step).reuses(spec.rare_rows), steps))
    fresh = [each for each in reversed(settled) if each.step in unseen]
    until, labels = None, 0.0
    for window in fresh:
        if labels < min_rows and window.counted:
            until, labels = window.at, labels + window.counted
    if until and (state := commits.state):
        # Labels that take a month are new when they are due. A replay of old rows must not make them so.
        due = until + timedelta(seconds=state.label_delay_seconds)
        until = max(until, min(due, state.changed_at))
    by_day: dict[int | None, Summary] = {}
    for window in reversed(fresh):
        day = window.start.toordinal() if window.start else None
        by_day[day] = by_day.get(day, Summary()) + commits.summary(window.step).summary
    excluded = sum(each.window.state == "excluded" for each in records)
    return MonitoringEvidence(
        by_day, len(fresh), until, found[-1].run_id, len(settled) - len(fresh), excluded
    )


def firing_alerts(ref: ModelRef) -> tuple[Alert, ...]:
    """Return the alerts that are firing on any stream of a version."""
    states = (CommitLog(series).state for series in whole_series(ref))
    return tuple(alert for state in states if state for alert in state.firing)
