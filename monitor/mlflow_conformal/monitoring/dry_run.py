"""A job that replays its rows on an empty series in memory. It only reads, and it opens no channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory

from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.ledger_input import LedgerInput
from mlflow_conformal.ledger.scratch_copy import scratch_copy
from mlflow_conformal.measure.chunks import is_distributed
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.monitoring.observing import observe
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.monitoring.repair import repair
from mlflow_conformal.monitoring.result import MonitorResult, job_result
from mlflow_conformal.series.stores import MemoryStore
from mlflow_conformal.series.timeline import timeline

_NOTE = "This was a dry run, on an empty series. Nothing was written or sent."


def dry_run(job: Job) -> MonitorResult:
    with _harmless(job.rows) as rows:
        job, store = replace(job, rows=rows), MemoryStore()
        result = run_in_memory(job, store)
        if job.options.repair:
            result = replace(result, repair=repair(job, store))
    return replace(result, notes=(*result.notes, _NOTE), dry_run=True)


def run_in_memory(job: Job, store: MemoryStore) -> MonitorResult:
    """Run a job on a series that is kept nowhere, and say when each alert fired and ended."""
    observed = observe(job, store, job.plan(store))
    store.commit(observed.update)
    return replace(job_result(job, store, observed), timeline=timeline(observed.update, job.policy))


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
