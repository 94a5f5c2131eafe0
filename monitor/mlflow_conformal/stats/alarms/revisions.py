"""Judging coverage again when a recent window gains labels, so that the alarm says what one job would."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mlflow_conformal.stats.alarms.budget import Counts, hour_of, watch_budget, with_counts
from mlflow_conformal.stats.alarms.coverage import CoverageWatch, watch_coverage
from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference


@dataclass(frozen=True)
class RecentCoverage:
    """The counts of the ``windows`` that can still be revised, and the alarm as it stood ``before`` them."""

    before: CoverageWatch = field(default_factory=CoverageWatch)
    windows: tuple[Counts, ...] = ()

    @property
    def newest(self) -> int | None:
        """The step of the last window that the alarm has taken in."""
        windows = self.windows or self.before.budget.windows
        return windows[-1][0] if windows else None


@dataclass(frozen=True)
class CoverageJudge:
    """Keeps the last ``steps`` windows open to revision. Each is ``length`` days long, if it is ``dated``."""

    reference: Reference
    settings: AlarmSettings
    length: float
    dated: bool
    steps: int

    def after(self, recent: RecentCoverage, latest: Counts) -> RecentCoverage:
        """Note the ``latest`` counts of the budget, and let go of the windows that are now final."""
        before, windows = recent.before, recent.windows
        if windows and hour_of(windows[-1], self.length) == hour_of(latest, self.length):
            windows = windows[:-1]
        windows = (*windows, latest)
        while windows[0][0] < latest[0] - self.steps:
            before, windows = self._watch(before, windows[0]), windows[1:]
        return RecentCoverage(before, windows)

    def corrected(self, recent: RecentCoverage, change: Counts) -> RecentCoverage:
        """Add what a window has gained or lost. One that the calm alarm is done with moves the budget."""
        final = recent.before.budget
        if final.windows and change[0] <= final.windows[-1][0]:
            return self.spent(recent, change)
        return replace(recent, windows=with_counts(recent.windows, change, self.length))

    def spent(self, recent: RecentCoverage, counts: Counts) -> RecentCoverage:
        """Add counts from before the recent windows, to the budget alone."""
        budget = watch_budget(recent.before.budget, counts, self.reference, self.settings, self.length)
        return replace(recent, before=replace(recent.before, budget=budget))

    def replay(self, recent: RecentCoverage) -> Iterator[tuple[int, CoverageWatch]]:
        """Yield each step that the alarm can be known at, with the alarm after it."""
        watch = recent.before
        if watch.budget.windows:
            yield watch.budget.windows[-1][0], watch
        for counts in recent.windows:
            yield counts[0], (watch := self._watch(watch, counts))

    def _watch(self, watch: CoverageWatch, counts: Counts) -> CoverageWatch:
        step, labelled, covered = counts
        return watch_coverage(
            watch,
            Tally(labelled, labelled, covered),
            self.reference,
            self.settings,
            step=step,
            days=self.length if self.dated else None,
            length=self.length,
        )
