"""When a window closes and settles, and for how long it can be revised."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from statistics import median

from mlflow_conformal import names
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.reading import Reading
from mlflow_conformal.series.calendar import Calendar
from mlflow_conformal.series.exclusions import Exclusion
from mlflow_conformal.series.state import SeriesDefinition, State, Window, WindowRecord
from mlflow_conformal.stats.alarms.budget import DAYS, steps_in
from mlflow_conformal.stats.alarms.revisions import CoverageJudge
from mlflow_conformal.stats.alarms.sensitivity import Sensitivity, sensitivity
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.conformal.adaptive import Adapter
from mlflow_conformal.stats.metrics.labelling import MIN_LABEL_SHARE, scarce_classes, unlabelled_classes
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference

# Some labels never come.
NEARLY_ALL = 0.9
# Past this share of rows that cannot be used, the rest may no longer speak for all.
MOST_UNUSABLE = 0.05
_IDLE_WINDOWS = 3
# Longer than a holiday, or than the wait for a weekly export.
_LONGEST_PAUSE = timedelta(days=10)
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

    @property
    def timezone(self) -> str:
        return self.definition.timezone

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
        return self.settles(window, record.rows, record.labelled, in_input=False)

    def awaits_a_class(self, window: Window, summary: Summary) -> bool:
        """Whether a window that could settle seems to lack the labels of one class, and so would mislead."""
        before, total = self.reference.summary, summary.labels
        if self.label_delay is None:
            # A class of under a tenth of the rows can be wholly absent from nine labels in ten.
            return bool(unlabelled_classes(before, summary))
        if not self.is_due(window):
            # Where rows appear only once they are labelled, a window is complete at every stage.
            return bool(scarce_classes(before, summary, 0.05 if names.ROWS_LATE in window.metrics else 0.5))
        # Labels that were sampled at random keep their mix. An outage of one class's does not.
        lacking = unlabelled_classes(before, summary) & scarce_classes(before, summary, 0.5)
        if total.labelled < self.min_label_share * total.rows:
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


def label_share(record: WindowRecord) -> float:
    return record.labelled / record.rows
