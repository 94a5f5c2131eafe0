"""From a job's rows to its series' next state, committed exactly once and then shown in MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median_low

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.monitoring.notes import job_notes, other_exclusions
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.pages.health import model_health
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.report.pictures import Trend, reliability_svg, versions_png
from mlflow_conformal.report.style import address
from mlflow_conformal.series import messages
from mlflow_conformal.series.advance import advance
from mlflow_conformal.series.findings import diagnose, faulty_inputs
from mlflow_conformal.series.measurements import Measurements, place
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import MemoryStore, SeriesStore, Update, latest_records, summed
from mlflow_conformal.series.verdict import series_verdict
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store import schema
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.commit_log import (
    CommitLog,
    DamagedHistoryError,
    newest_drift_page,
    undamaged,
    upload,
)
from mlflow_conformal.store.connection import read_everything_again, try_to_write
from mlflow_conformal.store.description import run_description
from mlflow_conformal.store.entries import Heartbeat, ReportFacts, Series
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.store.series_runs import require_not_purged
from mlflow_conformal.store.snapshot import LastJob, last_job_tag, read_last_job, take_snapshot
from mlflow_conformal.store.version_tags import disown_copy, publish_thresholds
from mlflow_conformal.text import counted, when

_ATTEMPTS = 25
_COMMITS_IN_A_GENERATION = 10**9
_GAPS_KEPT = 7
_WINDOWS_FOR_SENSITIVITY = 64


@dataclass(frozen=True)
class Observed:
    """An input by window, what it makes of its series, and what the user should know of it."""

    measured: Measurements
    update: Update
    notes: tuple[str, ...]


def observe(job: Job, past: SeriesStore, plan: ReadPlan, superseded: SeriesStore | None = None) -> Observed:
    """Summarise, advance and diagnose. ``superseded`` is the series that a new one restates."""
    rows, policy = job.input, job.policy
    measured = rows.measure(plan)
    placed = place(past, measured, policy, superseded)
    broken = faulty_inputs(past, measured, placed, policy)
    while True:
        update = advance(past, measured, placed, policy, broken, superseded)
        # Under correction, a backfill learns only here at which thresholds its later windows were served.
        served = {slot: update.records[update.steps[slot]].thresholds for slot in measured.thresholds}
        if served == measured.thresholds:
            break
        measured = rows.measure_at(measured, served)
    update = diagnose(update, past, measured, placed, policy, rows.reducer.source, job.drift)
    notes = job_notes(rows, measured, update, policy, is_served=job.publishes_thresholds)
    return Observed(measured, update, notes)


def record(job: Job) -> tuple[CommitLog, Observed]:
    """Commit a job's windows. One that loses a race starts over from what the winner committed."""
    alias, rows = job.alias, job.input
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
            return commits, _with_restatement(observed, commits, earlier if origin else [])
        _mark_superseded(replaced, commits.series)
        rows.progress("Recording the results in MLflow")
        # Only this job can make these, so they must be there before its commit.
        if job.drift:
            pages = job.drift.pages(observed.measured, update)
            try_to_write("the pages of drift", partial(upload, commits.series.run_id, pages))
        if commits.commit(update):
            return commits, _with_restatement(observed, commits, earlier if origin else [])
    raise JobError(f"Other jobs wrote to this series first, {_ATTEMPTS} times. Run fewer of them at once.")


def _with_restatement(observed: Observed, commits: CommitLog, generations: list[Series]) -> Observed:
    """Add the notes on a restatement. They come from the histories, so that its retry has them too."""
    if not (replaced := generations[: commits.series.generation]):
        return observed
    superseded = next((log for each in reversed(replaced) for log in undamaged([each])), None)
    return replace(observed, notes=(*_restated(observed.update, commits, superseded), *observed.notes))


def _restated(update: Update, commits: CommitLog, superseded: CommitLog | None) -> list[str]:
    """Say what a restatement kept, and whether it has less than the series had."""
    if superseded is None:
        return ["The old series could not be read, so the new one holds only this input."]
    kept, had = commits.counts.windows - len(update.steps), counted(superseded.counts.windows, "window")
    notes = [f"{counted(kept, 'window')} that the input lacks came over from the old series."] if kept else []
    try:
        before, now = (
            sum(x.rows for x in latest_records(log, log.counts.windows)) for log in (superseded, commits)
        )
    except DamagedHistoryError:
        return [f"The old series is damaged, so of its {had} only those in this input remain."]
    if now < before:
        notes.append(f"The restated series has {counted(now, 'row')}, and the old one had {before:,}.")
    return notes


def _required(measured: Measurements) -> Measurements:
    if not measured.windows:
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


def publish(job: Job, commits: CommitLog, observed: Observed, heartbeat: Heartbeat | None) -> None:
    """Bring the metrics, the pages and the published thresholds up to the latest commit."""
    ref, policy, series = job.ref, job.policy, commits.series
    life = {names.TAG_PULSE: schema.HEARTBEAT.write(heartbeat)} if heartbeat else {}
    notes = (*observed.notes, *other_exclusions(observed.update.state))
    job.input.progress("Publishing")
    runs.sweep(series)
    last = read_last_job(runs.require_run_tags(series))
    redraw = bool(observed.update.late) or not (last and last.verdict and last.as_of)
    if not (commits.head and (redraw or commits.head.number > commits.published)):
        runs.set_run_tags(series, life)
        show_model(ref.name)
    while commits.head and (redraw or commits.head.number > commits.published):
        number, shown = commits.head.number, True
        for metrics in commits.unpublished():
            runs.log_points(series, metrics.points)
            curves = _curves(commits, metrics.settled, policy)
            shown &= try_to_write("the windows' curves", partial(upload, series.run_id, curves))
        runs.set_run_tags(series, life | last_job_tag(_last_job(commits, ref, policy, draws=bool(heartbeat))))
        if not (show_model(ref.name, job=(commits, _facts(commits, ref, policy, notes))) and shown):
            # The next job draws again, from the last commit only, so a lasting fault costs no more each time.
            commits.mark_published(number - 1)
            break
        commits.mark_published(number)
        # If another job has committed meanwhile, these pages may have overwritten its newer ones.
        commits.refresh()
        redraw = commits.head.number > number
    if commits.head and commits.state and job.publishes_thresholds:
        correction = commits.state.correction
        sequence = series.generation * _COMMITS_IN_A_GENERATION + commits.head.number
        publish_thresholds(ref, correction.schedule if correction else (), sequence)


def next_heartbeat(job: Job, series: Series, every: timedelta | None) -> Heartbeat:
    """Note when the monitor is next expected: by its schedule, else by its usual gap."""
    now, before = datetime.now(UTC), runs.read_heartbeat(runs.require_run_tags(series))
    gaps = (*before.gaps, (now - before.ran_at).total_seconds())[-_GAPS_KEPT:] if before else ()
    if every is None:
        # The median, so that neither an outage nor a run by hand passes for the schedule.
        usual = timedelta(seconds=median_low(gaps or [0]))
        every = max(job.policy.calendar.length if job.policy.calendar else timedelta(days=1), usual)
    return Heartbeat(now, every.total_seconds(), job.uri if job.ref.version else series.model, gaps)


def note_deliveries(commits: CommitLog) -> None:
    """Notices add commits that change no page. Say so, or each ``status`` would read the history."""
    last = read_last_job(runs.require_run_tags(commits.series))
    if not (commits.head and last and 0 < last.commit < commits.head.number):
        return
    if (now := LastJob.of(commits)) and last.still_holds(now):
        current = replace(last, commit=now.commit, next_run=now.next_run)
        runs.set_run_tags(commits.series, last_job_tag(current))


def _curves(commits: CommitLog, steps: Sequence[int], policy: WindowPolicy) -> dict[str, str]:
    records, curves = commits.records(steps), {}
    for step in steps:
        report, window = Report(commits.summary(step).summary, policy.reference), records[step].window
        if report.summary.brier.count or len(report.summary.levels):
            title = f"From {when(window.start, policy.timezone)}" if window.start else f"Window {step}"
            curves[names.reliability_file(step)] = reliability_svg(report, title)
    return curves


def _facts(commits: CommitLog, ref: ModelRef, policy: WindowPolicy, notes: Sequence[str]) -> ReportFacts:
    assert commits.state is not None
    windows = [each.window for each in latest_records(commits, _WINDOWS_FOR_SENSITIVITY)]
    sensitivity = messages.sensitivity_sentence(policy.sensitivity(commits.state, windows))
    return ReportFacts(
        ref.title, policy.target, policy.reference, sensitivity if windows else None, tuple(notes)
    )


def _last_job(commits: CommitLog, ref: ModelRef, policy: WindowPolicy, *, draws: bool) -> LastJob:
    last, state, series = LastJob.of(commits), commits.state, commits.series
    assert last is not None and state is not None
    verdict = series_verdict(state, commits, policy)
    metrics = names.as_coverage(Report(summed(commits, verdict.steps), policy.reference).metrics)
    last = replace(
        last,
        verdict=verdict,
        period_metrics={name: metrics[name] for name in (names.WIDTH, names.BRIER) if name in metrics},
        as_of=policy.as_of,
        drift_page=newest_drift_page(series.run_id) if state.findings.drift else None,
    )
    if draws and ref.version and (trends := _other_trends(series, ref, last.rate)):
        trends[ref.version] = last.trend

        def draw() -> None:
            picture = versions_png(ref.name, series.stream, trends, last.target, policy.timezone, last.rate)
            upload(series.run_id, {names.VERSIONS_PICTURE: picture})

        if try_to_write("the picture of the versions", draw):
            return replace(last, picture=names.VERSIONS_PICTURE)
    return last


def _other_trends(series: Series, ref: ModelRef, rate: str) -> dict[str, Trend]:
    """Return coverage over time of the versions that have held an alias, or with no alias of all others."""
    snapshot = take_snapshot(open_catalog(ref.name))
    if all(each.model == series.model for each in snapshot.runs):
        return {}
    holders = {term.version for terms in snapshot.timeline.terms.values() for term in terms}
    return {
        str(each.version): each.last.trend
        for each in model_health(snapshot, datetime.now(UTC)).monitors
        if each.last and each.last.trend and each.stream == series.stream and each.version != ref.version
        if each.last.rate == rate
        if each.version in holders or each.left_for or not holders
    }
