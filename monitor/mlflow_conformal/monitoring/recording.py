"""Committing what an input shows, exactly once."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.report.markdown import superseded_note
from mlflow_conformal.series.advising import Diagnoser
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.read_plan import ReadPlan, plan_read
from mlflow_conformal.series.state import Update
from mlflow_conformal.series.stores import MemoryStore, SeriesStore
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_history import AliasHistory
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.commit_log import CommitLog, undamaged
from mlflow_conformal.store.connection import decorate, forget
from mlflow_conformal.store.copies import disown_copy
from mlflow_conformal.store.description import run_description
from mlflow_conformal.store.documents import DamagedHistoryError, upload
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.lost_history import require_not_purged
from mlflow_conformal.text import counted

_ATTEMPTS = 25


@dataclass(frozen=True)
class Recorded:
    commits: CommitLog
    measured: Measurements
    update: Update
    notes: tuple[str, ...] = ()


def record(
    alias: AliasHistory,
    rows: JobInput,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
    *,
    restate: str | None,
    files: Callable[[Measurements, Update], Mapping[str, str]] | None,
) -> Recorded:
    """Commit a job's windows. One that loses a race starts over from what the winner committed.

    ``restate`` is a digest of the settings, if the series is to be rebuilt. ``files`` gives the artifacts
    that only this job can make, and which must therefore be there before its commit.
    """

    def plan(past: SeriesStore) -> ReadPlan:
        handovers = alias.handovers(is_new=past.state is None) if rows.may_mix_versions else None
        return plan_read(past, policy, rows.since, handovers)

    for attempt in range(_ATTEMPTS):
        if attempt:
            forget()
        if not ((earlier := alias.generations()) or restate):
            require_not_purged(alias.ref, alias.stream)
        origin = f"{_required(rows.measure(plan(MemoryStore()))).digest}-{restate}" if restate else ""
        commits = _to_continue(earlier, origin)
        past = commits or MemoryStore()
        replaced = [] if past.state else earlier[: commits.series.generation if commits else None]
        # Restating is the remedy for a damaged history, so that must not stop it.
        superseded = next((log for each in reversed(replaced) for log in undamaged([each])), None)
        try:
            measured, update = rows.update(past, plan(past), policy, diagnoser, superseded)
        except DamagedHistoryError:
            if superseded is None:
                raise
            without_windows = MemoryStore(superseded.state, superseded.outbox)
            measured, update = rows.update(past, plan(past), policy, diagnoser, without_windows)
        # Nothing has been written so far, so bad input leaves no trace.
        open_catalog(alias.ref.name)
        disown_copy(alias.ref)
        if commits is None:
            commits = CommitLog(runs.elect(alias.ref, alias.stream, len(earlier), origin))
            if commits.head:
                continue
        # Only now, as someone may have written a note in the run while the rows were read.
        runs.current_run_tags(commits.series)
        if update.changes_nothing:
            return Recorded(commits, measured, update)
        _mark_superseded(replaced, commits.series)
        rows.progress("Recording the results in MLflow")
        if files:
            decorate("the pages of drift", partial(upload, commits.series.run_id, files(measured, update)))
        if commits.commit(update):
            return Recorded(commits, measured, update, _restated(update, superseded) if replaced else ())
    raise JobError(f"Other jobs wrote to this series first, {_ATTEMPTS} times. Run fewer of them at once.")


def _restated(update: Update, superseded: CommitLog | None) -> tuple[str, ...]:
    """Say what a restatement kept, and whether it has less than the series had."""
    if superseded is None:
        return ("The old series could not be read, so the new one holds only this input.",)
    kept, had = len(update.records) - len(update.steps), superseded.counts.windows
    notes = [f"{counted(kept, 'window')} that the input lacks came over from the old series."] if kept else []
    with suppress(DamagedHistoryError):
        rows = [
            sum(each.rows for each in records.values())
            for records in (superseded.records(latest=had), update.records)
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
    note = superseded_note(by.link(f"artifacts/{names.REPORT_PAGE}"))
    for old in replaced:
        if (tags := runs.run_tags(old)) is not None and names.TAG_SUPERSEDED_BY not in tags:
            runs.set_run_tags(old, {**superseded, names.TAG_RUN_DESCRIPTION: run_description(tags, note)})
