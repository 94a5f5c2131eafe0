"""Where windows lie on the calendar, when they close and settle, and for how long they can be revised."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property
from statistics import median
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.log_layout import Reading
from mlflow_conformal.series.controls import Exclusion
from mlflow_conformal.series.state import SeriesDefinition, State, Window, WindowRecord
from mlflow_conformal.stats.alarms.alarm_state import Sensitivity, sensitivity
from mlflow_conformal.stats.alarms.budget import DAYS, AlarmSettings, steps_in
from mlflow_conformal.stats.alarms.coverage import CoverageJudge
from mlflow_conformal.stats.metrics.summary import (
    MIN_LABEL_SHARE,
    Reference,
    Summary,
    right_and_wrong,
    scarce_classes,
    unlabelled_classes,
)
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Ints

_SECONDS = {"min": 60, "h": 3_600, "d": 86_400, "w": 604_800, "mo": 2_629_800}
_FORM = re.compile(r"(\d{1,4})(min|h|d|w|mo)")
_EPOCH = datetime(1970, 1, 1)
_FIRST_MONDAY = timedelta(days=4)
_MICROSECOND = timedelta(microseconds=1)
# Some labels never come.
NEARLY_ALL = 0.9
# Past this share of rows that cannot be used, the rest may no longer speak for all.
MOST_UNUSABLE = 0.05
_IDLE_WINDOWS = 3
# Longer than a holiday, or than the wait for a weekly export.
_LONGEST_PAUSE = timedelta(days=10)
_IDLE_WITHOUT_CALENDAR = timedelta(days=7)


@dataclass(frozen=True)
class Calendar:
    """Windows ``[start, end)`` of ``count`` units in the time zone ``zone``. Weeks start on Monday."""

    count: int
    unit: str
    zone: str

    def __str__(self) -> str:
        return f"{self.count}{self.unit}"

    @property
    def length(self) -> timedelta:
        """The usual length: months and days with a clock change differ."""
        return timedelta(seconds=self.count * _SECONDS[self.unit])

    @property
    def _elapsed(self) -> bool:
        # Short windows follow elapsed time, so the hour that a clock change repeats is two windows.
        return self.length <= timedelta(hours=1)

    @property
    def _origin(self) -> datetime:
        if self._elapsed:
            # Some zones are half an hour off UTC. The date is fixed so that edges never move.
            return _EPOCH - (ZoneInfo(self.zone).utcoffset(datetime(2020, 1, 1)) or timedelta()) % self.length
        return _EPOCH + (_FIRST_MONDAY if self.unit == "w" else timedelta())

    def numbers(self, times: pd.Series) -> Ints:
        """Return the number of the window that each time, aware and not missing, falls in."""
        clock = times.dt.tz_convert("UTC" if self._elapsed else self.zone).dt.tz_localize(None)
        stamps = clock.to_numpy("datetime64[us]")
        if self.unit == "mo":
            months: Ints = stamps.astype("datetime64[M]").view(np.int64)
            return months // self.count
        elapsed: Ints = stamps.view(np.int64) - (self._origin - _EPOCH) // _MICROSECOND
        return elapsed // (self.length // _MICROSECOND)

    def number(self, time: datetime) -> int:
        clock = time.astimezone(UTC if self._elapsed else ZoneInfo(self.zone)).replace(tzinfo=None)
        if self.unit == "mo":
            return (12 * (clock.year - 1970) + clock.month - 1) // self.count
        return (clock - self._origin) // self.length

    def start(self, number: int) -> datetime:
        """Return when a window starts, with the zone's offset at that time."""
        try:
            if self.unit == "mo":
                years, month = divmod(number * self.count, 12)
                clock = datetime(1970 + years, month + 1, 1)
            else:
                clock = self._origin + number * self.length
            return in_zone(clock.replace(tzinfo=UTC if self._elapsed else ZoneInfo(self.zone)), self.zone)
        except (OverflowError, ValueError):
            year = 1 if number < 0 else 9999
            raise InputError(
                f"A window must lie within the years 1 to 9999, got a time at the edge of the year {year}. "
                "Blank that placeholder, or skip it with --since TIME."
            ) from None


def in_zone(time: datetime, zone: str) -> datetime:
    """Return a time at a zone's offset. Python compares times in one named zone by the clock alone."""
    local = time.astimezone(UTC).astimezone(ZoneInfo(zone))
    return local.astimezone(timezone(local.utcoffset() or timedelta()))


def _spelled(span: timedelta) -> str:
    """Return a span in the largest unit that divides it, or "" if none does."""
    parts = ((unit, *divmod(span, timedelta(seconds=_SECONDS[unit]))) for unit in ("w", "d", "h", "min"))
    return next((f"{count}{unit}" for unit, count, rest in parts if not rest), "")


def parse_window(window: str | int | timedelta, zone: str) -> Calendar | int:
    """Return a calendar, or a number of rows.

    >>> parse_window("500", "UTC"), parse_window("24h", "UTC")
    (500, Calendar(count=1, unit='d', zone='UTC'))
    >>> str(parse_window(timedelta(days=7), "UTC")), str(parse_window(timedelta(minutes=15), "UTC"))
    ('1w', '15min')
    """
    text = _spelled(window) if isinstance(window, timedelta) else str(window).strip().lower()
    if re.fullmatch(r"[0-9]{1,12}", text) and int(text) > 0:
        return int(text)
    if (match := _FORM.fullmatch(text)) and (count := int(match[1])):
        unit = match[2]
        for small, large, many in (("min", "h", 60), ("h", "d", 24)):
            if unit == small and count % many == 0:
                count, unit = count // many, large
        if {"min": 60, "h": 24}.get(unit, count) % count == 0:
            return Calendar(count, unit, zone)
    raise InputError(
        f"window must be a number of rows, or a span that fits the calendar, got {window!r}. "
        "Write it as in 15min, 1h, 6h, 1d, 1w, 1mo or 1000."
    )


@dataclass(frozen=True)
class WindowPolicy:
    """All that one job judges by. ``series`` seeds alert ids; ``title`` and ``target`` go in messages.

    A job that ``only_settles`` takes no rows after the series' newest, since its version has been replaced.
    One that ``waits_out_delay`` settles nothing early, since a ledger takes rows and labels in any order.
    A job's ``exclusions`` join the series' own, or replace them if it ``forgets_exclusions``.
    A version that has ``regained`` its alias owes no rows or labels for the time before.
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
    min_label_share: float = MIN_LABEL_SHARE
    watch_classes: bool = False
    alarms: AlarmSettings = field(default_factory=AlarmSettings)
    calibration: Calibration | None = None
    adapt: bool = False
    reset_threshold: bool = False
    only_settles: bool = False
    waits_out_delay: bool = False
    exclusions: tuple[Exclusion, ...] = ()
    forgets_exclusions: bool = False
    reading: Reading | None = None
    regained: datetime | None = None

    @property
    def timezone(self) -> str:
        return self.definition.timezone

    @property
    def awaited_row(self) -> str:
        return "row" if self.reference.promise.is_quantile else "action"

    @property
    def step_days(self) -> float:
        """The usual days from one step to the next. Off the calendar, a window counts as a day."""
        return self.calendar.length / timedelta(days=1) if self.calendar else 1.0

    @property
    def revisable_steps(self) -> int:
        """How far behind the newest window one can still take in rows and labels after it has settled."""
        delay = self.label_delay / timedelta(days=1) if self.label_delay and self.calendar else 0
        return steps_in(max(DAYS, delay), self.step_days)

    @property
    def coverage_judge(self) -> CoverageJudge:
        return CoverageJudge(
            self.reference, self.alarms, self.step_days, self.calendar is not None, self.revisable_steps
        )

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

    def settles(self, record: WindowRecord, *, in_input: bool) -> bool:
        """Whether a closed window has all the labels worth waiting for.

        Labels are joined to the input's rows. For a window outside the input they may exist unseen, so
        the delay alone does not settle it.
        """
        nearly_all = record.awaited.label_share >= NEARLY_ALL
        if self.label_delay is None:
            return nearly_all
        if self.is_due(record.window):
            return in_input or nearly_all
        return record.labelled == record.rows and not self.waits_out_delay

    def has_labels(self, *records: WindowRecord) -> bool:
        """Whether some windows together have labels enough not to be overdue."""
        return sum((each.awaited for each in records), Tally()).label_share >= self.min_label_share

    def changes_unseen(self, record: WindowRecord) -> bool:
        """Whether time alone closes or settles a window."""
        window = record.window
        if window.settled or not record.closed:
            return not window.settled and self.has_closed(window)
        return self.settles(record, in_input=False)

    def awaits_a_class(self, window: Window, summary: Summary) -> bool:
        """Whether a window that could settle seems to lack the labels of one class, and so would mislead."""
        before, promise = self.reference.summary, self.reference.promise
        if self.label_delay is not None and not self.is_due(window):
            # Where rows appear only once they are labelled, a window is complete at every stage.
            return bool(scarce_classes(before, summary, 0.05 if names.ROWS_LATE in window.metrics else 0.5))
        if not promise.is_quantile:
            before, summary = (right_and_wrong(each.awaited(promise)) for each in (before, summary))
        if self.label_delay is None:
            # A class of under a tenth of the rows can be wholly absent from nine labels in ten.
            return bool(unlabelled_classes(before, summary))
        # Labels that were sampled at random keep their mix. An outage of one class's does not.
        lacking = unlabelled_classes(before, summary) & scarce_classes(before, summary, 0.5)
        if summary.labels.labelled < self.min_label_share * summary.labels.rows:
            return bool(lacking)
        return any(not summary.by_class.get(name, Tally()).rows for name in lacking)

    def sensitivity(self, state: State, latest: Sequence[Window]) -> Sensitivity | None:
        """Return the smallest fall that windows like the ``latest`` can expect to see."""
        settled = [window for window in latest if window.settled and not window.excluded][-30:]
        counts = [each.metrics.get(names.ROWS_EFFECTIVE, each.counted) for each in settled]
        before = self.reference.summary.total
        share = before.labelled / before.rows if before.labelled else 1.0
        counts = counts or [share * each.metrics[names.ROWS] for each in latest]
        if not counts:
            return None
        days = self.days(latest[-1], latest[-2] if len(latest) > 1 else None)
        return sensitivity(
            self.reference,
            state.alarm_settings,
            rows_per_window=median(counts),
            days=days,
            length=self.step_days,
            watch=state.alarm_state.coverage,
        )

    @property
    def idle_limit(self) -> timedelta:
        """How long a series may stand still before its last window stops speaking for the present."""
        usual = _IDLE_WINDOWS * self.calendar.length if self.calendar else _IDLE_WITHOUT_CALENDAR
        return usual if self.max_silence is None else max(self.max_silence, usual)

    @property
    def longest_pause(self) -> timedelta:
        """How long a running series may go without new rows or labels, where no option says."""
        return max(_LONGEST_PAUSE, _IDLE_WINDOWS * self.calendar.length if self.calendar else timedelta())

    def is_running(self, state: State) -> bool:
        """Whether a series follows a feed: its rows were fresh when they came, or came on several days."""
        if self.only_settles or state.rows_came_at is None or state.newest_row is None:
            return False
        were_fresh = state.definition.timed and state.rows_came_at - state.newest_row <= self.idle_limit
        return were_fresh or state.came_on_several_days

    def idle_for(self, state: State) -> timedelta:
        """Return how long jobs have found no new row. Labels go on arriving after a feed has died."""
        came = state.rows_came_at if state.came_on_several_days else None
        return self.as_of - (came or state.changed_at)
