"""When a version did not hold its alias, so that a log of what the alias served holds another's rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from mlflow_conformal.series.state import BEGINNING, Absence, State
from mlflow_conformal.series.window_policy import WindowPolicy

# Rows that end longer before a move are a replay, on which that move has no bearing.
_LONGEST_LAG = timedelta(days=7)
_TICK = timedelta(microseconds=1)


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

    ``absences`` are those that this version's other series know of.
    """

    takeovers: tuple[Takeover, ...] = ()
    last_rows: tuple[datetime, ...] = ()
    absences: tuple[Absence, ...] = ()


def find_absences(state: State | None, handovers: Handovers, policy: WindowPolicy) -> tuple[Absence, ...]:
    """Return all the absences that are known by now, in order and without overlaps."""
    found = [*(state.absences if state else ()), *handovers.absences]
    lag = max(_LONGEST_LAG, policy.idle_limit)
    for takeover in handovers.takeovers:
        if (
            takeover.began <= policy.as_of
            and takeover.newest_row
            and takeover.newest_row >= takeover.began - lag
        ):
            found.append((takeover.last_ended or BEGINNING, _next_edge(takeover.began, policy)))
    # A move by hand has no time, but the rows that the last holder's jobs saw were not this version's.
    after_own = state.newest_row + _TICK if state and state.newest_row else BEGINNING
    return merged([*found, *((after_own, _next_edge(each, policy)) for each in handovers.last_rows)])


def _next_edge(time: datetime, policy: WindowPolicy) -> datetime:
    """Serving takes up a version some time after its alias moves, so the rest of that window is left out."""
    calendar = policy.calendar
    return calendar.start(calendar.number(time) + 1) if calendar else time + _TICK


def merged(absences: Iterable[Absence]) -> tuple[Absence, ...]:
    spans: list[Absence] = []
    for start, end in sorted(each for each in absences if each[0] < each[1]):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return tuple(spans)
