"""Settling the windows of the versions that held a job's alias before, until their labels are in."""

from collections.abc import Callable, Iterator
from datetime import timedelta

from mlflow_conformal.errors import InputError
from mlflow_conformal.monitoring.result import MonitorResult
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.store.alias_history import AliasHistory
from mlflow_conformal.store.commit_log import CommitLog, undamaged
from mlflow_conformal.store.documents import DamagedHistoryError
from mlflow_conformal.text import counted

# Beyond the label delay, a series that nothing has changed for this long is waited for no more.
_GRACE = timedelta(days=30)


def settle_earlier_holders(
    alias: AliasHistory, job: Callable[[str], MonitorResult], policy: WindowPolicy, *, every_job: bool
) -> Iterator[str]:
    """Run ``job`` on each earlier holder that needs it, and yield a note on each.

    With ``every_job`` the input may hold new rows of such a version, so it needs no pending window.
    """
    for series in alias.settling():
        commits = next(iter(undamaged([series])), None)
        if commits and _is_awaited(commits, policy) and (every_job or commits.counts.pending):
            before = commits.counts
            try:
                result = job(series.model)
            except (InputError, DamagedHistoryError) as error:
                yield f"{series.model} held the alias before, and its windows could not be settled: {error}"
                continue
            commits.refresh()
            pending, added = commits.counts.pending, result.new_windows
            if (settled := before.pending + added - pending) or pending:
                yield (
                    f"{series.model} held the alias before: {counted(settled, 'window')} of it settled, and "
                    f"{counted(pending, 'waits', 'wait')} for labels. {result.verdict.sentence}"
                )
            if pending or added:
                continue
        alias.mark(series, "no")


def _is_awaited(commits: CommitLog, policy: WindowPolicy) -> bool:
    """Only windows on the calendar can be told from the new holder's in one input."""
    if not (policy.calendar and commits.state):
        return False
    return policy.as_of - commits.state.changed_at <= (policy.label_delay or timedelta()) + _GRACE
