"""All that a series remembers between jobs, what one job changes, and what it needs of a store."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Protocol, TypeAlias

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert, gravity
from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.diagnosis.sample import Slice
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.log_layout import Reading
from mlflow_conformal.model.thresholds import Schedule
from mlflow_conformal.series.controls import Exclusion, Outbox
from mlflow_conformal.series.window_summary import Difference, WindowSummary
from mlflow_conformal.stats.alarms.alarm_state import AlarmState
from mlflow_conformal.stats.alarms.budget import AlarmSettings
from mlflow_conformal.stats.alarms.coverage import ModelDrift, RecentCoverage, Shortfall, shortfall
from mlflow_conformal.stats.conformal.adaptive import AdaptiveState
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.text import Plain

BEGINNING = datetime(1, 1, 1, tzinfo=UTC)
_EXCLUSIONS_ON_TOP = 2
_LATELY = timedelta(days=7)

TimeSpan: TypeAlias = tuple[datetime, datetime]
WindowState: TypeAlias = Literal["ok", "under", "over", "pending", "insufficient", "excluded"]
Status: TypeAlias = Literal["ok", "below_target", "alert", "pending", "insufficient"]


@dataclass(frozen=True)
class Window:
    """The rows in ``[start, end)``. Both are None for rows without a time.

    ``at`` is the time that its metrics are stamped with. While the state is ``pending`` the figures that
    need labels are provisional, and have not been logged. ``verdict`` says whether the model was over- or
    under-confident. An ``excluded`` window touches a day in ``exclude``, and settles in that state.
    """

    step: int
    start: datetime | None
    end: datetime | None
    at: datetime
    state: WindowState
    metrics: dict[str, float]
    verdict: str | None = None
    excluded: bool = False

    @property
    def settled(self) -> bool:
        return self.state != "pending"

    @property
    def figures(self) -> dict[str, float]:
        """The metrics under the names of coverage and width, whatever the model promises."""
        return names.as_coverage(self.metrics)

    @property
    def rate(self) -> str:
        """The name of the promise's rate, which the metrics show."""
        return next((name.partition("/")[0] for name in self.metrics if name in names.TARGETS), "coverage")

    @property
    def counted(self) -> int:
        """The labelled rows that the promise is about."""
        return int(self.metrics.get(names.ROWS_COUNTED, self.metrics.get(names.ROWS_LABELLED, 0)))

    def to_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "start": self.start and self.start.isoformat(),
            "end": self.end and self.end.isoformat(),
            "state": self.state,
            "provisional": not self.settled,
            "excluded": self.excluded,
            "verdict": self.verdict,
            "metrics": dict(self.metrics),
        }


@dataclass(frozen=True)
class SeriesDefinition:
    """What decides a stream's windows and their meaning, and so cannot change within a series."""

    window: str
    timezone: str
    timed: bool
    alpha: float
    weighted: bool = False

    def require_same(self, wanted: "SeriesDefinition", stream: str) -> None:
        for setting, was, now in (
            ("window", self.window, wanted.window),
            ("timezone", self.timezone, wanted.timezone),
            ("time", *("given" if each.timed else "not given" for each in (self, wanted))),
            ("alpha", self.alpha, wanted.alpha),
            ("weight", *("given" if each.weighted else "not given" for each in (self, wanted))),
        ):
            if was != now:
                raise InputError(
                    f"The stream {stream!r} was recorded with {setting} {was}, got {now}. Keep it as it "
                    "was, rebuild the series with --restate, or start another with --stream NAME."
                )


@dataclass(frozen=True)
class WindowRecord:
    """A window and what is needed to go on with it.

    ``digest`` and ``rows`` say which rows it holds. ``logged`` names the metrics that were logged at
    closing, until the window settles. A backfill, or a near copy of another window, is no news of the
    present: like an excluded window it is logged, but ``excluded_from_alarms``. Under correction,
    ``thresholds`` are those in force at its start (none for calibration's), and ``broken`` are inputs that
    keep it from moving them. It is ``replayed`` if it had ended before they were worked out. ``revisions``
    counts how often logged figures were logged anew. ``actions`` are the rows acted on, if only they count.
    """

    key: str
    window: Window
    closed: bool
    digest: str
    rows: int
    last_row: datetime | None
    logged: tuple[str, ...] = ()
    excluded_from_alarms: bool = False
    thresholds: tuple[float, ...] = ()
    replayed: bool = False
    broken: tuple[BrokenInput, ...] = ()
    revisions: int = 0
    actions: int | None = None

    @property
    def labelled(self) -> int:
        return int(self.window.metrics[names.ROWS_LABELLED])

    @property
    def awaited(self) -> Tally:
        """The rows whose labels the promise needs, and how many of them have one."""
        if self.actions is None:
            return Tally(self.rows, self.labelled)
        return Tally(self.actions, self.window.counted)


# Both are by step.
Records: TypeAlias = Mapping[int, WindowRecord]
SummaryOf: TypeAlias = Callable[[int], WindowSummary]


@dataclass(frozen=True)
class Point:
    """Metrics to log at one step. Fixed when committed, so that logging them again adds nothing."""

    step: int
    at: datetime
    metrics: dict[str, float]


@dataclass(frozen=True)
class AlertRecord:
    """An alert, with the steps at which its alarm fired and its trouble began, or when it was raised."""

    alert: Alert
    fired_step: int | None = None
    onset_step: int | None = None
    raised_at: datetime | None = None


@dataclass(frozen=True)
class AlertChange(Plain):
    """An alert as it was when it fired, changed severity or ended, and when that was seen."""

    at: datetime
    alert: Alert


def changes(before: Iterable[AlertRecord], after: Iterable[AlertRecord], at: datetime) -> list[AlertChange]:
    known = {(each.alert.id, each.alert.state, each.alert.severity) for each in before}
    alerts = (each.alert for each in after)
    return [AlertChange(at, each) for each in alerts if (each.id, each.state, each.severity) not in known]


@dataclass(frozen=True)
class Findings:
    """What the latest windows showed of where and why. ``steps`` are the settled ones among them."""

    steps: tuple[int, ...] = ()
    advice: Advice | None = None
    worst_slice: Slice | None = None
    broken: tuple[BrokenInput, ...] = ()
    drift: Drift | None = None
    drift_period: str | None = None
    slice_period: str | None = None


@dataclass(frozen=True)
class Correction:
    """The thresholds that serve now and next, and the recent scores behind them.

    ``waiting`` are settled steps that have yet to move the thresholds, since an earlier one comes first.
    """

    pools: AdaptiveState = field(default_factory=AdaptiveState)
    schedule: Schedule = ()
    waiting: tuple[int, ...] = ()
    model_drift: ModelDrift = field(default_factory=ModelDrift)


@dataclass(frozen=True)
class LedgerDay:
    """How many ``files`` a ledger held for a day when a job read it, and when its rows were ``written``."""

    files: int
    written: str


@dataclass(frozen=True)
class State:
    """A series after some job. Only ``advance`` makes one. But for ``keys``, it does not grow.

    On a calendar, a window's step is its number less ``origin``; otherwise it is its key's place in
    ``keys``. ``newest_row`` is the latest row's time, or without times, when it was first seen.
    ``changed_at`` is the ``as_of`` of the last job that changed a window, ``rows_came_at`` of the last that
    brought a newer row, and ``labels_came_at`` of the last that brought labels enough for a window. A log's
    rows in the spans ``[start, end)`` of ``others_served`` are another version's. ``inputs`` are digests
    of the latest inputs that were cut by count. ``first_unlabelled`` is the first step that has settled
    without all its labels, and can still be revised.
    """

    definition: SeriesDefinition
    started_at: datetime
    changed_at: datetime
    status: Status = "insufficient"
    newest_row: datetime | None = None
    held_back: int = 0
    inputs: tuple[str, ...] = ()
    origin: int | None = None
    keys: tuple[str, ...] = ()
    alarm_settings: AlarmSettings = field(default_factory=AlarmSettings)
    alarm_state: AlarmState = field(default_factory=AlarmState)
    alert_records: tuple[AlertRecord, ...] = ()
    findings: Findings = field(default_factory=Findings)
    others_served: tuple[TimeSpan, ...] = ()
    rows_came_at: datetime | None = None
    labels_came_at: datetime | None = None
    recent_coverage: RecentCoverage | None = None
    first_unlabelled: int | None = None
    correction: Correction | None = None
    ledger_days: Mapping[str, LedgerDay] = field(default_factory=dict)
    label_delay_seconds: float = 0.0
    exclusions: tuple[Exclusion, ...] = ()
    reading: Reading | None = None

    @property
    def came_on_several_days(self) -> bool:
        return (self.rows_came_at or self.started_at) - self.started_at >= timedelta(days=1)

    @property
    def alerts(self) -> tuple[Alert, ...]:
        return tuple(each.alert for each in self.alert_records)

    @property
    def firing(self) -> tuple[Alert, ...]:
        """The alerts that are firing, the gravest first."""
        firing = (alert for alert in self.alerts if alert.state == "firing")
        return tuple(sorted(firing, key=gravity))

    @property
    def current_exclusions(self) -> tuple[Exclusion, ...]:
        """The few that bear on the present or come next, and so go at the top of the pages."""
        since = (self.newest_row or self.changed_at).date() - _LATELY
        return tuple(each for each in self.exclusions if each.last >= since)[:_EXCLUSIONS_ON_TOP]

    @property
    def shortfall(self) -> Shortfall | None:
        return shortfall(self.alarm_state.coverage, self.definition.alpha, self.alarm_settings)


@dataclass(frozen=True)
class Update:
    """What one job makes of a series: all that is to be committed, and what to tell the job's caller.

    ``records`` holds every window that the job looked at, and ``summaries`` only those that changed.
    ``steps`` gives the step of each of the input's windows, by its slot and in time order; ``new`` are the
    steps that the series did not have. ``before`` is the state that the job began with. ``alarm_changes``
    are those that the windows made, one after another, to the alerts. The ``revised`` steps had settled, and
    have taken in more. ``late`` says how the input differs from windows that are final, and ``skewed`` are
    the steps that only a class's missing labels keep from settling.
    """

    state: State
    outbox: Outbox
    records: Mapping[int, WindowRecord]
    summaries: Mapping[int, WindowSummary]
    points: tuple[Point, ...]
    closed: tuple[int, ...]
    settled: tuple[int, ...]
    before: State | None
    steps: Mapping[int, int]
    new: frozenset[int]
    late: Mapping[int, Difference]
    revised: tuple[int, ...]
    skewed: tuple[int, ...]
    alarm_changes: tuple[AlertChange, ...] = ()

    @property
    def changes_nothing(self) -> bool:
        return not self.summaries and self.state == self.before

    @property
    def has_news(self) -> bool:
        """Whether it logs anything of a window that the alarms see."""
        return not all(self.records[point.step].excluded_from_alarms for point in self.points)

    @property
    def new_alerts(self) -> list[AlertRecord]:
        known = {alert.id for alert in self.before.alerts} if self.before else set()
        return [each for each in self.state.alert_records if each.alert.id not in known]


@dataclass(frozen=True)
class WindowCounts:
    """How many windows a series has, how many of them are pending, and when the first of those starts."""

    windows: int
    pending: int
    first_pending: datetime | None


class SeriesStore(Protocol):
    """One series as of some commit. What it answers changes only when it is asked to commit."""

    @property
    def state(self) -> State | None:
        """None before the first commit."""

    @property
    def outbox(self) -> Outbox: ...

    @property
    def counts(self) -> WindowCounts: ...

    def records(
        self, steps: Iterable[int] = (), *, latest: int = 0, pending: bool = False
    ) -> dict[int, WindowRecord]:
        """Return by step, in order, at least the ``steps``, the ``latest`` few and the ``pending``."""

    def summary(self, step: int) -> WindowSummary: ...

    def commit(self, update: Update) -> bool:
        """Keep an update. False if another job committed first: the store then answers with that job's."""


@dataclass
class MemoryStore:
    """A series that is kept nowhere. It is the past of a series that does not exist yet."""

    state: State | None = None
    outbox: Outbox = field(default_factory=Outbox)
    _records: dict[int, WindowRecord] = field(default_factory=dict)
    _summaries: dict[int, WindowSummary] = field(default_factory=dict)

    @property
    def counts(self) -> WindowCounts:
        pending = [each.window for each in self.records().values() if not each.window.settled]
        return WindowCounts(len(self._records), len(pending), pending[0].start if pending else None)

    def records(
        self, steps: Iterable[int] = (), *, latest: int = 0, pending: bool = False
    ) -> dict[int, WindowRecord]:
        return dict(sorted(self._records.items()))

    def summary(self, step: int) -> WindowSummary:
        return self._summaries[step]

    def commit(self, update: Update) -> bool:
        self.state, self.outbox = update.state, update.outbox
        self._records.update(update.records)
        self._summaries.update(update.summaries)
        return True


def latest_records(store: SeriesStore, count: int) -> list[WindowRecord]:
    """Return the last ``count`` records, or all if there are fewer."""
    return list(store.records(latest=count).values())[-count:]


def summed(store: SeriesStore, steps: Iterable[int]) -> Summary:
    return sum((store.summary(step).summary for step in steps), Summary())
