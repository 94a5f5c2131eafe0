"""Where one version's rows end and the next one's begin, in a log of what an alias served."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta

from mlflow_conformal.history.calendar import Calendar
from mlflow_conformal.history.state import State
from mlflow_conformal.tracking.documents import DamagedHistoryError
from mlflow_conformal.tracking.ledger import Ledger
from mlflow_conformal.tracking.promotions import moved_at
from mlflow_conformal.tracking.registry import alias_in
from mlflow_conformal.tracking.series import predecessors
from mlflow_conformal.workflows.monitoring.job import Job

# A series whose rows lag further behind its jobs is a replay, on which today's promotion has no bearing.
_LONGEST_LAG = timedelta(days=7)


def served_from(job: Job, calendar: Calendar, state: State) -> datetime | None:
    """Return the first edge after the last row that the alias's earlier holder can have served."""
    edges = [calendar.start(calendar.number(time) + 1) for time in _last_served(job)]
    return max(filter(None, (state.served_from, *edges)), default=None)


def _last_served(job: Job) -> Iterator[datetime]:
    alias = alias_in(job.uri)
    for old in predecessors(job.ref, job.uri, job.settings.stream) if job.subject.is_log else ():
        with suppress(DamagedHistoryError):
            head = Ledger(old.ledger_id).head
            if head is None or head.state.newest_row is None or not head.state.shape.timed:
                continue
            yield head.state.newest_row
            live = head.state.changed_at - head.state.newest_row <= max(_LONGEST_LAG, job.rules.patience)
            if live and alias and (moved := moved_at(job.ref, alias)) and moved <= job.rules.as_of:
                yield moved
