"""A job that replays its rows on an empty series in memory. It only reads, and it opens no channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory

from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.ledger_input import LedgerInput
from mlflow_conformal.ledger.scratch_copy import scratch_copy
from mlflow_conformal.measure.chunks import Progress, is_distributed
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.monitoring import preparing
from mlflow_conformal.monitoring.delivery import Delivery
from mlflow_conformal.monitoring.notes import job_notes
from mlflow_conformal.monitoring.recording import Recorded
from mlflow_conformal.monitoring.result import MonitorResult, job_result
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.series.read_plan import plan_read
from mlflow_conformal.series.stores import MemoryStore
from mlflow_conformal.series.timeline import timeline
from mlflow_conformal.store.alias_history import AliasHistory
from mlflow_conformal.store.entries import Series

_NOTE = "This was a dry run, on an empty series. Nothing was written or sent."


class _Unrecorded(MemoryStore):
    series = Series("", 0, "", "", "", "", "")


def dry_run(uri: str, data: object, options: MonitorOptions, say: Progress) -> MonitorResult:
    job, store = preparing.prepare(uri, data, options, say), _Unrecorded()
    policy = job.policy
    with _harmless(job.rows) as rows:
        alias = AliasHistory(uri, job.ref, policy.stream)
        handovers = alias.handovers(is_new=True) if rows.may_mix_versions else None
        plan = plan_read(store, policy, rows.since, handovers)
        measured, update = rows.update(store, plan, policy, job.diagnoser)
        notes = job_notes(rows, measured, update, policy, drift=job.drift is not None, is_served=True)
    store.commit(update)
    recorded = Recorded(store, measured, update)  # type: ignore[arg-type]
    result = job_result(job.ref.uri, recorded, policy, (*notes, _NOTE), Delivery(), options.alarms.failing)
    return replace(result, url="", dry_run=True, timeline=timeline(update, policy))


@contextmanager
def _harmless(rows: JobInput) -> Iterator[JobInput]:
    """A job keeps what it brings in its ledger before it reads any of it, so a dry run needs a copy."""
    if not isinstance(rows, LedgerInput):
        yield rows
        return
    if any(each and is_distributed(each) for each in (rows.source, rows.labels and rows.labels.source)):
        raise InputError(
            "A dry run copies the ledger to this machine, which Spark's workers cannot read. Leave out "
            "--ledger, and give the rows and labels to replay."
        )
    with TemporaryDirectory() as folder:
        rows.progress("Copying the ledger")
        yield replace(rows, ledger=scratch_copy(rows.ledger, folder))
