"""Committing what an input shows, exactly once."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.monitoring.observing import Observed, observe
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.report.markdown import address
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.state import Update
from mlflow_conformal.series.stores import MemoryStore
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.commit_log import CommitLog, undamaged
from mlflow_conformal.store.connection import read_everything_again, try_to_write
from mlflow_conformal.store.copies import disown_copy
from mlflow_conformal.store.description import run_description
from mlflow_conformal.store.documents import DamagedHistoryError, upload
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.lost_history import require_not_purged
from mlflow_conformal.text import counted

_ATTEMPTS = 25


def record(job: Job) -> tuple[CommitLog, Observed]:
    """Commit a job's windows. One that loses a race starts over from what the winner committed."""
    alias, rows = job.alias, job.rows
    # By this a retry knows a restatement that an earlier try began.
    restate = job.options.digest if job.options.windows.restate else None
    for attempt in range(_ATTEMPTS):
        if attempt:
            read_everything_again()
        if not ((earlier := alias.generations()) or restate):
            require_not_purged(alias.ref, alias.stream)
        origin = f"{_required(rows.measure(job.plan(MemoryStore()))).digest}-{restate}" if restate else ""
        commits = _to_continue(earlier, origin)
        past = commits or MemoryStore()
        replaced = [] if past.state else earlier[: commits.series.generation if commits else None]
        # Restating is the remedy for a damaged history, so that must not stop it.
        superseded = next((log for each in reversed(replaced) for log in undamaged([each])), None)
        try:
            observed = observe(job, past, job.plan(past), superseded)
        except DamagedHistoryError:
            if superseded is None:
                raise
            observed = observe(job, past, job.plan(past), MemoryStore(superseded.state, superseded.outbox))
        # Nothing has been written so far, so bad input leaves no trace.
        open_catalog(alias.ref.name)
        disown_copy(alias.ref)
        if commits is None:
            commits = CommitLog(runs.elect(alias.ref, alias.stream, len(earlier), origin))
            if commits.head:
                continue
        # Only now, as someone may have written a note in the run while the rows were read.
        runs.current_run_tags(commits.series)
        if (update := observed.update).changes_nothing:
            return commits, _with_restatement(observed, commits, earlier) if origin else observed
        _mark_superseded(replaced, commits.series)
        rows.progress("Recording the results in MLflow")
        # Only this job can make these, so they must be there before its commit.
        if job.drift:
            pages = job.drift.pages(observed.measured, update)
            try_to_write("the pages of drift", partial(upload, commits.series.run_id, pages))
        if commits.commit(update):
            return commits, _with_restatement(observed, commits, earlier) if origin else observed
    raise JobError(f"Other jobs wrote to this series first, {_ATTEMPTS} times. Run fewer of them at once.")


def _with_restatement(observed: Observed, commits: CommitLog, generations: list[Series]) -> Observed:
    """Add the notes on a restatement. They come from the histories, so that its retry has them too."""
    if not (replaced := generations[: commits.series.generation]):
        return observed
    superseded = next((log for each in reversed(replaced) for log in undamaged([each])), None)
    return replace(observed, notes=(*_restated(observed.update, commits, superseded), *observed.notes))


def _restated(update: Update, commits: CommitLog, superseded: CommitLog | None) -> tuple[str, ...]:
    """Say what a restatement kept, and whether it has less than the series had."""
    if superseded is None:
        return ("The old series could not be read, so the new one holds only this input.",)
    kept, had = commits.counts.windows - len(update.steps), superseded.counts.windows
    notes = [f"{counted(kept, 'window')} that the input lacks came over from the old series."] if kept else []
    with suppress(DamagedHistoryError):
        rows = [
            sum(each.rows for each in log.records(latest=log.counts.windows).values())
            for log in (superseded, commits)
        ]
        if rows[1] >= rows[0]:
            return tuple(notes)
        return (
            *notes,
            f"The restated series has {counted(rows[1], 'row')}, and the old one had {rows[0]:,}.",
        )
    return (
        f"The old series is damaged, so of its {counted(had, 'window')} only those in this input remain.",
    )


def _required(measured: Measurements) -> Measurements:
    if not measured.arrivals:
        raise InputError("restate needs the rows to rebuild the series from, got none. Check the input.")
    return measured


def _to_continue(generations: list[Series], origin: str) -> CommitLog | None:
    """Open the latest series. A restatement goes on only with one that an earlier try of it began."""
    if not generations:
        return None
    if not origin:
        return CommitLog(generations[-1])
    if generations[-1].restated_from != origin or runs.run_tags(generations[-1]) is None:
        return None
    try:
        (commits := CommitLog(generations[-1])).check()
    except DamagedHistoryError:
        return None
    return commits


def _mark_superseded(replaced: list[Series], by: Series) -> None:
    superseded = {
        names.TAG_SUPERSEDED_BY: by.run_id,
        names.TAG_STATUS: "superseded",
        names.TAG_ALERTS: "none",
    }
    link = address(by.link(f"artifacts/{names.REPORT_PAGE}"))
    note = f"**Superseded:** this series was restated. [Open the current report]({link})"
    for old in replaced:
        if (tags := runs.run_tags(old)) is not None and names.TAG_SUPERSEDED_BY not in tags:
            runs.set_run_tags(old, {**superseded, names.TAG_RUN_DESCRIPTION: run_description(tags, note)})
