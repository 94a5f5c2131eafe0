"""The one run of windows that the figures of an alert, a page and a result describe."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from math import ceil

from mlflow_conformal.alerts import gravity
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.state import AlertRecord, Window, WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.text import time_span

RECENT_WINDOWS = 8
# Each window of a period may cost a job one download.
_MOST_WINDOWS = 48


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
    def of(
        cls,
        steps: Sequence[int],
        records: Mapping[int, WindowRecord],
        summary_of: Callable[[int], WindowSummary],
    ) -> "Period":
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
