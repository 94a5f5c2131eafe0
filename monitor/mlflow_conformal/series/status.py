"""The one status of a series, the windows that it rests on, and their figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from math import ceil
from typing import Literal, TypeAlias

from mlflow_conformal import names
from mlflow_conformal.alerts import UNDER, gravity
from mlflow_conformal.series.state import AlertRecord, Records, State, Status, SummaryOf, Window
from mlflow_conformal.series.window_policy import WindowPolicy, in_zone
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.metrics.margins import swinging_interval
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.text import time_span

RECENT_WINDOWS = 8
# Each window of a period may cost a job one download.
_MOST_WINDOWS = 48
Segment: TypeAlias = tuple[str, str]
Mark: TypeAlias = Literal["ok", "unclear", "low", "high", "pending", "insufficient", "excluded"]

_LABELS_TO_NAME_A_GROUP = 20
# The worst of several groups has fallen further than the whole by chance alone.
_GAP_TO_NAME_A_GROUP = 0.02


def alarming(alerts: Iterable[AlertRecord]) -> list[AlertRecord]:
    """Return the firing alerts that an alarm raised, the gravest first."""
    firing = (each for each in alerts if each.alert.state == "firing" and each.onset_step is not None)
    return sorted(firing, key=lambda each: gravity(each.alert))


def recent_steps(steps: Sequence[int], alerts: Iterable[AlertRecord], policy: WindowPolicy) -> list[int]:
    """Return the latest of some steps, less those from before the gravest alarm's trouble began."""
    if not (firing := alarming(alerts)):
        return list(steps[-RECENT_WINDOWS:])
    # A few quiet hours must not speak for a day that raised an alert.
    a_day = ceil(timedelta(days=1) / policy.calendar.length) if policy.calendar else 0
    latest = steps[-min(max(RECENT_WINDOWS, a_day), _MOST_WINDOWS) :]
    return [step for step in latest if step >= (firing[0].onset_step or 0)] or list(latest[-1:])


@dataclass(frozen=True)
class Period:
    """Some windows in time order, and their rows."""

    windows: tuple[Window, ...]
    parts: tuple[WindowSummary, ...]

    @classmethod
    def of(cls, steps: Sequence[int], records: Records, summary_of: SummaryOf) -> "Period":
        return cls(tuple(records[step].window for step in steps), tuple(map(summary_of, steps)))

    def dates(self, policy: WindowPolicy) -> str:
        """Spell the period. Its first week or month may start before its rows, and its last be open."""
        first, last, zone = self.parts[0].first, self.parts[-1].last, policy.timezone
        if not (first and last and policy.calendar and policy.calendar.length > timedelta(days=1)):
            return dates(self.windows, policy)
        start, end = (in_zone(each, zone).replace(hour=0, minute=0) for each in (first, last))
        return time_span(start, end, zone, inclusive=True)

    @cached_property
    def served(self) -> Summary:
        return sum((each.summary for each in self.parts), Summary())

    @cached_property
    def days(self) -> list[Summary]:
        """The served rows of each day, or of each window if that is longer."""
        return self._by_day(each.summary for each in self.parts)

    @cached_property
    def uncorrected_days(self) -> list[Summary]:
        return self._by_day(each.frozen for each in self.parts) if self.uncorrected else []

    def _by_day(self, summaries: Iterable[Summary]) -> list[Summary]:
        days: dict[date, Summary] = {}
        for window, summary in zip(self.windows, summaries, strict=True):
            day = (window.start or window.at).date()
            days[day] = days[day] + summary if day in days else summary
        return list(days.values())

    @cached_property
    def uncorrected(self) -> Summary | None:
        """The rows at calibration's threshold; None if no window was under correction."""
        if not any(each.scores for each in self.parts):
            return None
        return sum((each.frozen for each in self.parts), Summary())


def dates(windows: Sequence[Window], policy: WindowPolicy) -> str:
    """Return the days or times that some windows cover, or their steps if the rows have no time."""
    first, last = windows[0], windows[-1]
    if first.start and last.end:
        return time_span(first.start, last.end, policy.timezone, inclusive=policy.calendar is None)
    return f"step {first.step}" if first is last else f"steps {first.step} to {last.step}"


@dataclass(frozen=True)
class Figure:
    """Coverage and its 95% interval over some labelled ``rows``: all, or those of a ``segment``.

    ``expected`` is the target, or what a segment that is not owed the target had at calibration.
    """

    coverage: float
    low: float
    high: float
    rows: int
    expected: float
    segment: Segment | None = None


def figure_of(
    days: Sequence[Summary], expected: float, segment: Segment | None, policy: WindowPolicy
) -> Figure | None:
    """Return the figure of some ``days``. Where rows have times, its interval allows for days that swing."""
    tallies = [tally_of(each, segment, policy) for each in days]
    if (total := sum(tallies, Tally())).coverage is None:
        return None
    interval = swinging_interval(tallies, policy.reference) if policy.definition.timed else total.interval
    return Figure(total.coverage, *interval, total.labelled, expected, segment)


def window_mark(window: Window, band: tuple[float, float]) -> Mark:
    """Return what a window's own rows show. Its ``state`` is that of the alarm, which weighs many windows."""
    if window.excluded:
        return "excluded"
    if window.state in ("pending", "insufficient"):
        return window.state
    if (coverage := window.figures.get(names.COVERAGE)) is None:
        return "insufficient"
    if band[0] <= coverage <= band[1]:
        return "ok"
    low, high = (window.figures.get(name, coverage) for name in (names.COVERAGE_LOW, names.COVERAGE_HIGH))
    return "low" if high < band[0] else "high" if low > band[1] else "unclear"


def tally_of(summary: Summary, segment: Segment | None, policy: WindowPolicy) -> Tally:
    if segment is None:
        return summary.total
    column, value = segment
    tallies = summary.by_segment.get(column, summary.by_class if column == policy.target else {})
    return tallies.get(value, Tally())


def worst_group(period: Period, alerted: Mapping[Segment, float], policy: WindowPolicy) -> Figure | None:
    """Return the group that fell furthest: of those ``alerted``, else of those surely worse than the whole.

    ``alerted`` gives the coverage that each is held to. A class is named only if no segment is.
    """
    summary = period.served
    overall = max(1 - policy.reference.alpha - (summary.total.coverage or 0.0), 0.0)

    def surely_worse(columns: Mapping[str, Mapping[str, Tally]]) -> dict[Segment, float]:
        return {
            (column, value): expected
            for column, tallies in columns.items()
            for value, tally in tallies.items()
            if tally.labelled >= _LABELS_TO_NAME_A_GROUP
            if (expected := _expected((column, value), policy)) - tally.interval[1]
            > overall + _GAP_TO_NAME_A_GROUP
        }

    held = {key: expected for key, expected in alerted.items() if tally_of(summary, key, policy).labelled}
    held = held or surely_worse(summary.by_segment) or surely_worse({policy.target: summary.by_class})
    falls = {key: held[key] - (tally_of(summary, key, policy).coverage or 0) for key in held}
    worst = max(falls, key=falls.__getitem__, default=None)
    return worst and figure_of(period.days, held[worst], worst, policy)


def _expected(segment: Segment, policy: WindowPolicy) -> float:
    reference = policy.reference
    owed = reference.owed_by_class if segment[0] == policy.target else segment[0] == reference.owed_by_column
    before = None if owed else tally_of(reference.summary, segment, policy).coverage
    return reference.target if before is None else before


def expected_of_mix(summary: Summary, policy: WindowPolicy) -> float:
    """Return what a healthy model would cover of these labels, in which one class may have come first."""
    weights = {label: tally.labelled_weight for label, tally in summary.by_class.items()}
    target = 1 - policy.reference.alpha
    if not (whole := sum(weights.values())):
        return target
    mixed = sum(weight * _expected((policy.target, label), policy) for label, weight in weights.items())
    return min(mixed / whole, target)


def judge_status(
    state: State, records: Records, summary_of: SummaryOf, policy: WindowPolicy, *, had_rows: bool
) -> Status:
    """``ok`` needs recent figures that bear it out. That nothing fires is not enough."""
    if state.firing:
        return "alert"
    status = _evidence(state, records, policy) if had_rows else "insufficient"
    period = judged_period(replace(state, status=status), records, summary_of, policy)
    if period.windows and not period.windows[0].settled:
        return "pending" if status == "ok" else status
    if state.shortfall or is_low(period, state, policy, surely=True):
        return "below_target"
    is_unclear = not period.served.total.labelled or is_low(period, state, policy, surely=False)
    return "insufficient" if status == "ok" and is_unclear else status


def _evidence(state: State, records: Records, policy: WindowPolicy) -> Status:
    """Return ``ok`` while the latest window that could be judged had labels enough, and rows keep coming."""
    newest_excluded = None
    for _, record in sorted(records.items(), reverse=True):
        window = record.window
        if not record.closed or (record.excluded_from_alarms and not window.excluded):
            continue
        if window.state == "excluded" and record.labelled >= policy.min_labels:
            # Its rows and labels came, so the window before may speak for it, though not for long.
            newest_excluded = newest_excluded or window.at
        elif window.settled:
            age = max((newest_excluded or window.at) - window.at, policy.idle_for(state))
            return "ok" if window.state == "ok" and age <= policy.idle_limit else "insufficient"
        # Within a declared delay, pending is the normal state of the newest windows.
        elif policy.label_delay is None or policy.is_due(window):
            return "pending"
    return "insufficient" if newest_excluded else "pending"


def judged_period(state: State, records: Records, summary_of: SummaryOf, policy: WindowPolicy) -> Period:
    """Return the latest settled windows, unless pending ones are all there is, or show a fall."""
    steps = list(state.findings.steps)
    kinds = {each.alert.kind for each in alarming(state.alert_records)}
    if kinds & {*UNDER, "coverage_over", "model_drift"}:
        return Period.of(steps, records, summary_of)
    ended = (step + 1 for step in steps if records[step].window.state in ("under", "over"))
    first = state.shortfall.first_step if state.shortfall else max(ended, default=None)
    steps = [step for step in steps if first is None or step >= first] or steps[-1:]
    settled = Period.of(steps, records, summary_of)
    if state.shortfall or is_low(settled, state, policy, surely=True):
        return settled
    labels = {
        step: each.window.counted
        for step, each in sorted(records.items())
        if each.closed
        and not (each.window.settled or each.excluded_from_alarms)
        and step > min(steps or [step - 1])
    }
    waiting = [step for step, count in labels.items() if count >= policy.min_labels]
    waiting = waiting or [step for step, count in labels.items() if count]
    pending = Period.of(waiting[-RECENT_WINDOWS:], records, summary_of)
    is_news = state.status == "pending" or not settled.served.total.labelled
    return pending if waiting and (is_news or is_low(pending, state, policy, surely=True)) else settled


def is_low(period: Period, state: State, policy: WindowPolicy, *, surely: bool) -> bool:
    """Whether these very rows are short by more than the tolerance; if ``surely``, and than chance."""
    total, alpha = period.served.total, policy.reference.alpha
    if total.coverage is None:
        return False
    expected = 1 - alpha if period.windows[0].settled else expected_of_mix(period.served, policy)
    floor = round(expected - state.alarm_settings.coverage_tolerance(alpha), 12)
    return total.coverage < floor and (not surely or total.interval[1] < expected)
