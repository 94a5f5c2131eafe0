"""What a job leaves for `status` and for the model's page: that it ran, and how its series stands."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median_low

from mlflow_conformal import names
from mlflow_conformal.report.story_chart import Trend, versions_png
from mlflow_conformal.series.stores import summed
from mlflow_conformal.series.verdict import series_verdict
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import known_params, open_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import decorate
from mlflow_conformal.store.documents import upload
from mlflow_conformal.store.entries import Heartbeat, Series
from mlflow_conformal.store.holders import holdings
from mlflow_conformal.store.last_job import LastJob, last_job_tag, read_last_job
from mlflow_conformal.store.model_status import model_status
from mlflow_conformal.store.registry import ModelRef

_GAPS_KEPT = 7
_OF_THE_PERIOD = (names.WIDTH, names.BRIER)


def beat(
    commits: CommitLog, ref: ModelRef, policy: WindowPolicy, uri: str | None, every: timedelta | None
) -> None:
    """Note how a series stands after its job's last commit. With no ``uri`` the job is no sign of life."""
    series, before = commits.series, runs.require_run_tags(commits.series)
    tags, last = {}, read_last_job(before)
    if commits.head and not (last and last.verdict and last.commit == commits.head.number):
        tags = last_job_tag(_last_job(commits, ref, policy, draws=uri is not None))
    if uri is not None:
        follows = uri if ref.version else series.model
        tags |= runs.heartbeat_tag(_heartbeat(runs.read_heartbeat(before), follows, policy, every))
    if tags:
        runs.set_run_tags(series, tags)


def _heartbeat(
    before: Heartbeat | None, uri: str, policy: WindowPolicy, every: timedelta | None
) -> Heartbeat:
    """Note when the monitor is next expected: by its schedule, else by its usual gap."""
    now = datetime.now(UTC)
    gaps = (*before.gaps, (now - before.ran_at).total_seconds())[-_GAPS_KEPT:] if before else ()
    if every is None:
        # The median, so that neither an outage nor a run by hand passes for the schedule.
        usual = timedelta(seconds=median_low(gaps or [0]))
        every = max(policy.calendar.length if policy.calendar else timedelta(days=1), usual)
    return Heartbeat(now, every.total_seconds(), uri, gaps)


def _last_job(commits: CommitLog, ref: ModelRef, policy: WindowPolicy, *, draws: bool) -> LastJob:
    last, state = LastJob.of(commits), commits.state
    assert last is not None and state is not None
    verdict = series_verdict(state, commits, policy)
    metrics = Report(summed(commits, verdict.steps), policy.reference).metrics
    period = {name: metrics[name] for name in _OF_THE_PERIOD if name in metrics}
    last, drawn = replace(last, verdict=verdict, period_metrics=period), list[str]()
    if draws and ref.version:
        decorate(
            "the picture of the versions", partial(_draw_versions, commits.series, ref, last, policy, drawn)
        )
    return replace(last, picture=drawn[0]) if drawn else last


def _draw_versions(
    series: Series, ref: ModelRef, last: LastJob, policy: WindowPolicy, drawn: list[str]
) -> None:
    """Draw this version beside those that have held an alias, or with no alias beside all others."""
    catalog = open_catalog(ref.name)
    if all(each[-1].model == series.model for each in runs.all_series(catalog).values()):
        return
    status = model_status(catalog, datetime.now(UTC))
    holders = {
        each.version for held in holdings(status.model, known_params(catalog)).values() for each in held
    }
    trends: dict[str, Trend] = {
        str(each.version): each.last.trend
        for each in status.monitors
        if each.last
        and each.last.trend
        and each.series.stream == series.stream
        and each.version != ref.version
        if each.version in holders or each.left_for or not holders
    }
    if trends:
        picture = versions_png(
            ref.name, series.stream, trends | {str(ref.version): last.trend}, last.target, policy.timezone
        )
        upload(series.run_id, {names.VERSIONS_PICTURE: picture})
        drawn.append(names.VERSIONS_PICTURE)
