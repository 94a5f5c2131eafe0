"""When a window closes and settles, and what a series' status is."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from statistics import median

from mlflow_conformal import names
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.reading import Reading
from mlflow_conformal.series.calendar import Calendar
from mlflow_conformal.series.controls import Control
from mlflow_conformal.series.exclusions import Exclusion
from mlflow_conformal.series.state import SeriesDefinition, State, Status, Window, WindowRecord
from mlflow_conformal.stats.alarms.alarm_state import AlarmSettings
from mlflow_conformal.stats.alarms.sensitivity import Sensitivity, sensitivity
from mlflow_conformal.stats.conformal.adaptive import Adapter
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference

# Some labels never come.
NEARLY_ALL = 0.9
# Past this share of rows that cannot be used, the rest may no longer speak for all.
MOST_UNUSABLE = 0.05
_IDLE_WINDOWS = 3
_IDLE_WITHOUT_CALENDAR = timedelta(days=7)


@dataclass(frozen=True)
class WindowPolicy:
    """All that one job judges by. ``series`` seeds alert ids; ``title`` and ``target`` go in messages.

    A job that ``only_settles`` takes no rows after the series' newest, since its version has been replaced.
    One that ``waits_out_delay`` settles nothing early, since a ledger takes rows and labels in any order.
    A job's ``exclusions`` join the series' own, or replace them if it ``forgets_exclusions``.
    """

    series: str
    stream: str
    definition: SeriesDefinition
    title: str
    target: str
    reference: Reference
    as_of: datetime
    calendar: Calendar | None = None
    label_delay: timedelta | None = None
    max_silence: timedelta | None = None
    min_labels: int = 20
    min_label_share: float = 0.5
    watch_classes: bool = False
    alarms: AlarmSettings = field(default_factory=AlarmSettings)
    calibration: Calibration | None = None
    adapt: bool = False
    reset_threshold: bool = False
    only_settles: bool = False
    waits_out_delay: bool = False
    exclusions: tuple[Exclusion, ...] = ()
    forgets_exclusions: bool = False
    silences: tuple[Control, ...] = ()
    reading: Reading | None = None

    @property
    def timezone(self) -> str:
        return self.definition.timezone

    @property
    def adapter(self) -> Adapter:
        assert self.calibration is not None
        return self.calibration.adapter

    @cached_property
    def excluded_spans(self) -> list[tuple[datetime, datetime]]:
        return sorted(each.span(self.timezone) for each in self.exclusions)

    def excludes(self, start: datetime | None, end: datetime | None) -> bool:
        """Whether a window touches an excluded day. Off the calendar, ``end`` is its last row's time."""
        if start is None or end is None:
            return False
        return any(
            start < after and (first < end if self.calendar else first <= end)
            for first, after in self.excluded_spans
        )

    def has_closed(self, window: Window) -> bool:
        return self.calendar is None or window.at <= self.as_of

    def days(self, window: Window, previous: Window | None) -> float | None:
        """Return the days that a window stands for. A nightly batch is stamped within minutes, but is one."""
        if window.start is None or window.end is None:
            return None
        span = window.end - window.start
        if self.calendar is None:
            span = max(span, window.end - previous.end if previous and previous.end else timedelta(days=1))
        return span / timedelta(days=1)

    def is_due(self, window: Window) -> bool:
        """Whether the time allowed for a window's labels has run out."""
        return self.label_delay is not None and self.as_of - window.at >= self.label_delay

    def settles(self, window: Window, rows: int, labelled: int, *, in_input: bool) -> bool:
        """Whether a closed window has all the labels worth waiting for.

        Labels are joined to the input's rows. For a window outside the input they may exist unseen, so
        the delay alone does not settle it.
        """
        nearly_all = labelled >= NEARLY_ALL * rows
        if self.label_delay is None:
            return nearly_all
        if self.is_due(window):
            return in_input or nearly_all
        return labelled == rows and not self.waits_out_delay

    def changes_unseen(self, record: WindowRecord) -> bool:
        """Whether time alone closes or settles a window."""
        window = record.window
        if window.settled or not record.closed:
            return not window.settled and self.has_closed(window)
        return self.settles(window, record.rows, int(window.metrics[names.ROWS_LABELLED]), in_input=False)

    def awaits_a_class(self, window: Window, summary: Summary) -> bool:
        """Whether a window that could settle seems to lack the labels of one class, and so would mislead."""
        before, total = self.reference.summary, summary.total
        for name, tally in before.by_class.items():
            share = tally.labelled / before.total.labelled
            found = summary.by_class.get(name, Tally()).labelled
            if self.label_delay is None:
                # A class of under a tenth of the rows can be wholly absent from nine labels in ten.
                waits = _is_missing(found, share, total)
            elif not self.is_due(window):
                # Where rows appear only once they are labelled, a window is complete at every stage.
                still_growing = names.ROWS_LATE in window.metrics
                waits = _is_short(found, share, total.labelled, 0.05 if still_growing else 0.5)
            else:
                # Labels that were sampled at random keep their mix. An outage of one class's does not.
                grave = not found or total.labelled < self.min_label_share * total.rows
                skewed = _is_short(found, share, total.labelled, 0.5)
                waits = grave and skewed and _is_missing(found, share, total)
            if waits:
                return True
        return False

    def sensitivity(self, state: State, latest: Sequence[Window], total: int) -> Sensitivity | None:
        """Return the smallest fall that ``total`` windows like the ``latest`` can expect to see."""
        settled = [window for window in latest if window.settled and not window.excluded][-30:]
        counts = [
            each.metrics.get(names.ROWS_EFFECTIVE, each.metrics[names.ROWS_LABELLED]) for each in settled
        ] or [each.metrics[names.ROWS] for each in latest]
        if not counts:
            return None
        days = self.days(latest[-1], latest[-2] if len(latest) > 1 else None)
        return sensitivity(
            self.reference,
            state.alarm_settings,
            rows_per_window=median(counts),
            windows_seen=total,
            days=days,
            watch=state.alarm_state.coverage,
        )

    @property
    def idle_limit(self) -> timedelta:
        """How long a series may stand still before its last window stops speaking for the present."""
        usual = _IDLE_WINDOWS * self.calendar.length if self.calendar else _IDLE_WITHOUT_CALENDAR
        return usual if self.max_silence is None else max(self.max_silence, usual)


def _is_short(found: int, share: float, rows: int, by: float) -> bool:
    """Whether a class falls short of its ``share`` of some rows by a part ``by``, and by more than chance."""
    expected = share * rows
    return expected - found > max(by * expected, 3 * math.sqrt(expected * (1 - share)))


def _is_missing(found: int, share: float, total: Tally) -> bool:
    """Whether a class is far short, and the rows without a label could make up for much of that."""
    lacking = share * total.rows - found
    return _is_short(found, share, total.rows, 0.5) and total.rows - total.labelled > lacking / 2


def label_share(record: WindowRecord) -> float:
    return record.window.metrics[names.ROWS_LABELLED] / record.rows


def idle_for(state: State, policy: WindowPolicy) -> timedelta:
    """Return how long jobs have found no new row. Labels go on arriving after a feed has died."""
    return policy.as_of - (state.only_labels_since or state.changed_at)


def is_idle(state: State, policy: WindowPolicy) -> bool:
    return idle_for(state, policy) > policy.idle_limit


def judge_status(
    state: State, records: Iterable[WindowRecord], policy: WindowPolicy, *, had_rows: bool
) -> Status:
    """Return ``ok`` only while the latest window that could be judged was healthy, and news keeps coming."""
    if state.firing:
        return "alert"
    if not had_rows:
        return "insufficient"
    closed = (
        each.window
        for each in records
        if each.closed and (each.window.excluded or not each.excluded_from_alarms)
    )
    newest_excluded = None
    for window in sorted(closed, key=lambda each: each.step, reverse=True):
        if window.state == "excluded" and window.metrics[names.ROWS_LABELLED] >= policy.min_labels:
            # Its rows and labels came, so the window before may speak for it, though not for long.
            newest_excluded = newest_excluded or window.at
        elif window.settled:
            is_current = (newest_excluded or window.at) - window.at <= policy.idle_limit
            return (
                "ok" if window.state == "ok" and is_current and not is_idle(state, policy) else "insufficient"
            )
        # Within a declared delay, pending is the normal state of the newest windows.
        elif policy.label_delay is None or policy.is_due(window):
            return "pending"
    return "insufficient" if newest_excluded else "pending"
