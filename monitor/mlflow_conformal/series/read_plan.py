"""What of a series' past decides how a job reads its input, such as when other versions served."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from mlflow_conformal.model.thresholds import Schedule
from mlflow_conformal.series.correction import served_schedule
from mlflow_conformal.series.state import BEGINNING, LedgerDay, SeriesStore, State, TimeSpan, WindowRecord
from mlflow_conformal.series.window_policy import Calendar, WindowPolicy

# Rows that end longer before a move are a replay, on which that move has no bearing.
_LONGEST_LAG = timedelta(days=7)
_TICK = timedelta(microseconds=1)
Since: TypeAlias = datetime | Literal["open", "all"]

# Settled windows that are read again, to notice late rows.
LOOK_BACK = 2
# Records that every job opens: enough to judge the status and find the latest evidence.
LATEST = 64


@dataclass(frozen=True)
class Takeover:
    """A recorded move of the alias to this version. ``last_ended`` is when it had lost it before, if ever.

    ``newest_row`` is the latest that jobs have seen of the versions on either side of the move.
    """

    began: datetime
    last_ended: datetime | None
    newest_row: datetime | None


@dataclass(frozen=True)
class Handovers:
    """What an alias's history shows. ``last_rows`` are the newest rows in the series of earlier holders.

    ``others_served`` is when other versions served, as far as this version's other series know.
    """

    takeovers: tuple[Takeover, ...] = ()
    last_rows: tuple[datetime, ...] = ()
    others_served: tuple[TimeSpan, ...] = ()


def when_others_served(state: State, handovers: Handovers, policy: WindowPolicy) -> tuple[TimeSpan, ...]:
    """Return the spans in which other versions are known to have served, in order and without overlaps."""
    found = [*state.others_served, *handovers.others_served]
    lag = max(_LONGEST_LAG, policy.idle_limit)
    for takeover in handovers.takeovers:
        began, newest = takeover.began, takeover.newest_row
        if began <= policy.as_of and newest and newest >= began - lag:
            found.append((takeover.last_ended or BEGINNING, _next_edge(began, policy)))
    # A move by hand has no time, but the rows that the last holder's jobs saw were not this version's.
    after_own = state.newest_row + _TICK if state.newest_row else BEGINNING
    return merged([*found, *((after_own, _next_edge(each, policy)) for each in handovers.last_rows)])


def _next_edge(time: datetime, policy: WindowPolicy) -> datetime:
    """Serving takes up a version some time after its alias moves, so the rest of that window is left out."""
    calendar = policy.calendar
    return calendar.start(calendar.number(time) + 1) if calendar else time + _TICK


def merged(given: Iterable[TimeSpan]) -> tuple[TimeSpan, ...]:
    spans: list[TimeSpan] = []
    for start, end in sorted(each for each in given if each[0] < each[1]):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return tuple(spans)


@dataclass(frozen=True)
class ReadPlan:
    """Rows outside ``read_from`` to ``until`` are passed over, as are those from when ``others_served``.

    On a calendar, ``seen_until`` has the time of the last row that earlier jobs saw in each recent or
    pending window, by its number. Otherwise ``keys`` are those of the recorded windows, to be found again.
    Under correction, ``served`` holds the thresholds as far as they are known before the job.
    """

    others_served: tuple[TimeSpan, ...] = ()
    read_from: datetime | None = None
    seen_until: Mapping[int, datetime] = field(default_factory=dict)
    keys: tuple[str, ...] = ()
    served: Schedule | None = None
    until: datetime | None = None
    ledger_days: Mapping[str, LedgerDay] = field(default_factory=dict)


def plan_read(
    store: SeriesStore, policy: WindowPolicy, since: Since = "all", handovers: Handovers | None = None
) -> ReadPlan:
    """Plan a job on a series. ``handovers`` are given for a log, whose rows may be another version's."""
    state, calendar = store.state or State(policy.definition, policy.as_of, policy.as_of), policy.calendar
    state.definition.require_same(policy.definition, policy.stream)
    others_served = when_others_served(state, handovers, policy) if handovers else state.others_served
    records, correction = open_records(store, policy), state.correction
    is_corrected = policy.adapt or correction or any(each.thresholds for each in records.values())
    served = served_schedule(correction, records) if is_corrected else None
    if calendar is None:
        return ReadPlan(others_served, keys=state.keys, served=served)
    origin = state.origin or 0
    seen_until = {
        origin + step: record.last_row
        for step, record in records.items()
        if record.last_row and not (policy.waits_out_delay and record.window.settled)
    }
    read_from = None
    if isinstance(since, datetime):
        read_from = _edge(since, calendar, is_log=handovers is not None)
    elif since == "open" and records:
        pending = store.counts.first_pending
        first_open = calendar.number(pending) if pending else origin + max(records) + 1
        first = first_open - LOOK_BACK
        if state.first_unlabelled is not None:
            first = min(first, origin + state.first_unlabelled)
        read_from = calendar.start(first)
    until = state.newest_row if policy.only_settles else None
    return ReadPlan(others_served, read_from, seen_until, (), served, until, state.ledger_days)


def open_records(store: SeriesStore, policy: WindowPolicy) -> dict[int, WindowRecord]:
    """Return the records that a job looks at whatever its input: the latest, and any that time may settle."""
    return store.records(latest=LATEST, pending=policy.label_delay is not None)


def _edge(time: datetime, calendar: Calendar, *, is_log: bool) -> datetime:
    """Reading starts at a window's edge, so that none is seen in part."""
    edge = calendar.start(number := calendar.number(time))
    # A log's earlier rows may be another version's.
    return calendar.start(number + 1) if is_log and edge < time else edge
