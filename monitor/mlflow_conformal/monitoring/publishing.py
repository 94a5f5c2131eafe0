"""Showing committed history in MLflow. Every write here can be repeated, so a rerun repairs a crash."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median_low

from mlflow_conformal import names
from mlflow_conformal.monitoring.exclusion_notes import other_exclusions
from mlflow_conformal.monitoring.observing import Observed
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.pages.health import model_health
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.report.curves import reliability_svg
from mlflow_conformal.report.story_chart import Trend, versions_png
from mlflow_conformal.series import messages
from mlflow_conformal.series.stores import latest_records, summed
from mlflow_conformal.series.verdict import series_verdict
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import try_to_write
from mlflow_conformal.store.documents import upload
from mlflow_conformal.store.drift_pages import newest_drift_page
from mlflow_conformal.store.entries import Heartbeat, ReportFacts, Series
from mlflow_conformal.store.last_job import LastJob, last_job_tag, read_last_job
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.store.snapshot import take_snapshot
from mlflow_conformal.store.threshold_tags import publish_thresholds
from mlflow_conformal.text import when

_COMMITS_IN_A_GENERATION = 10**9
_GAPS_KEPT = 7
_WINDOWS_FOR_SENSITIVITY = 64


def publish(job: Job, commits: CommitLog, observed: Observed, heartbeat: Heartbeat | None) -> None:
    """Bring the metrics, the pages and the published thresholds up to the latest commit."""
    ref, policy, series = job.ref, job.policy, commits.series
    life = runs.heartbeat_tag(heartbeat) if heartbeat else {}
    notes = (*observed.notes, *other_exclusions(observed.update.state))
    job.rows.progress("Publishing")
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
    if commits.head and last and 0 < last.commit < commits.head.number:
        now = LastJob.of(commits)
        if now and all(
            getattr(now, each) == getattr(last, each) for each in ("status", "alerts", "trend", "pending")
        ):
            runs.set_run_tags(
                commits.series, last_job_tag(replace(last, commit=now.commit, next_run=now.next_run))
            )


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
