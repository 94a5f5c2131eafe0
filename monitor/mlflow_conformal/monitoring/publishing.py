"""Showing committed history in MLflow's UI. Every write here can be repeated, so a rerun repairs a crash."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import partial

from mlflow_conformal import names
from mlflow_conformal.alerts import kinds_of
from mlflow_conformal.report.control_banner import with_banner
from mlflow_conformal.report.curves import reliability_svg
from mlflow_conformal.report.markdown import run_note, status_block
from mlflow_conformal.report.page import render_page
from mlflow_conformal.report.png import coverage_png, reliability_png
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.series import messages
from mlflow_conformal.series.period import Period
from mlflow_conformal.series.stores import latest_records
from mlflow_conformal.series.verdict import series_verdict
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.alarms.alarm_state import healthy_band
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import known_params, open_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import decorate
from mlflow_conformal.store.description import (
    run_description,
    set_description_block,
    status_marker,
    with_verdict,
)
from mlflow_conformal.store.documents import upload
from mlflow_conformal.store.drift_pages import newest_drift_page
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.holders import first_served, holdings
from mlflow_conformal.store.links import shows_pictures, version_link
from mlflow_conformal.store.listings import registered_model
from mlflow_conformal.store.registry import ModelRef, known_version, set_version_tags
from mlflow_conformal.store.schema import ALERTS_FILE_VERSION
from mlflow_conformal.store.threshold_tags import publish_thresholds
from mlflow_conformal.text import when

_WINDOWS_SHOWN = 400
_COMMITS_IN_A_GENERATION = 10**9


def publish(
    commits: CommitLog,
    ref: ModelRef,
    policy: WindowPolicy,
    notes: Sequence[str],
    *,
    redraw: bool,
    replaced: bool,
) -> None:
    """Bring the series run and the model version up to the latest commit."""
    runs.sweep(commits.series)
    while commits.head and (redraw or commits.head.number > commits.published):
        number, shown = commits.head.number, True
        for metrics in commits.unpublished():
            runs.log_points(commits.series, metrics.points)
            curves = _curves(commits, metrics.settled, policy)
            shown &= decorate("the windows' curves", partial(upload, commits.series.run_id, curves))
        if not (_show(commits.series, ref, _view(commits, ref, policy, notes), replaced=replaced) and shown):
            # The next job draws again, from the last commit only, so a lasting fault costs no more each time.
            commits.mark_published(number - 1)
            break
        commits.mark_published(number)
        # If another job has committed meanwhile, these pages may have overwritten its newer ones.
        commits.refresh()
        redraw = commits.head.number > number
    _publish_thresholds(commits, ref)


def publishes_thresholds(ref: ModelRef, stream: str) -> bool:
    """A served model can follow one series only."""
    return ref.version is not None and stream == names.DEFAULT_STREAM


def _publish_thresholds(commits: CommitLog, ref: ModelRef) -> None:
    series, head = commits.series, commits.head
    if head and publishes_thresholds(ref, series.stream):
        correction = head.snapshot.state.correction
        sequence = series.generation * _COMMITS_IN_A_GENERATION + head.number
        publish_thresholds(ref, correction.schedule if correction else (), sequence)


def _curves(commits: CommitLog, steps: Sequence[int], policy: WindowPolicy) -> dict[str, str]:
    records, curves = commits.records(steps), {}
    for step in steps:
        report, window = Report(commits.summary(step).summary, policy.reference), records[step].window
        if report.summary.brier.count or len(report.summary.levels):
            title = f"From {when(window.start, policy.timezone)}" if window.start else f"Window {step}"
            curves[names.reliability_file(step)] = reliability_svg(report, title)
    return curves


def _view(commits: CommitLog, ref: ModelRef, policy: WindowPolicy, notes: Sequence[str]) -> SeriesView:
    state, total = commits.state, commits.counts.windows
    assert state is not None
    windows, findings = [each.window for each in latest_records(commits, _WINDOWS_SHOWN)], state.findings
    sensitivity = policy.sensitivity(state, windows)
    verdict = series_verdict(state, commits, policy)
    period = Period.of(verdict.steps, commits.records(verdict.steps), commits.summary)
    return SeriesView(
        title=ref.title,
        model=ref.uri if ref.version else ref.name,
        stream=policy.stream,
        status=state.status,
        verdict=verdict,
        as_of=policy.as_of,
        timezone=policy.timezone,
        target_name=policy.target,
        reference=policy.reference,
        band=healthy_band(policy.reference, state.alarm_settings),
        windows=windows,
        total_windows=total,
        alerts=state.alerts,
        recent=period.served,
        days=period.days if policy.definition.timed else (),
        advice=findings.advice,
        worst_slice=findings.worst_slice,
        broken=findings.broken,
        drift=findings.drift,
        drift_period=findings.drift_period,
        drift_page=newest_drift_page(commits.series.run_id) if findings.drift else None,
        sensitivity=messages.sensitivity_sentence(sensitivity) if windows else None,
        notes=notes,
        controls=state.sentences(state.silences),
        served_from=_served_from(ref, policy.as_of),
    )


def _served_from(ref: ModelRef, as_of: datetime) -> datetime | None:
    if ref.version is None:
        return None
    held = holdings(registered_model(ref.name), known_params(open_catalog(ref.name)))
    since = first_served(held, ref.version)
    # A replay of an earlier time knows nothing of that move.
    return since if since and since <= as_of else None


def _show(series: Series, ref: ModelRef, view: SeriesView, *, replaced: bool) -> bool:
    """Write each page, tag and description that can be written, and say whether all were."""
    firing = kinds_of(view.firing)
    report_link = series.link(f"artifacts/{names.REPORT_PAGE}")
    drift_link = view.drift_page and series.link(f"artifacts/{view.drift_page}")
    note = run_note(
        view,
        version_link=ref.version and version_link(ref.name, ref.version),
        report_link=report_link,
        drift_link=drift_link,
    )
    run_tags = {
        names.TAG_STATUS: view.status,
        names.TAG_ALERTS: firing or "none",
        names.TAG_RUN_DESCRIPTION: run_description(runs.require_run_tags(series), note),
    }
    tags = {
        names.stream_tag(names.TAG_STATUS, view.stream): "replaced" if replaced else view.status,
        names.stream_tag(names.TAG_ALERTS, view.stream): None if replaced else firing or None,
        names.stream_tag(names.TAG_SERIES_RUN, view.stream): series.run_id,
    }
    run_id = series.run_id if shows_pictures() else None
    block = status_block(
        view,
        run_id=run_id,
        run_link=series.link("model-metrics"),
        report_link=report_link,
        drift_link=drift_link,
    )
    block = with_verdict(block, "Replaced") if replaced else block
    marker = status_marker(view.stream)
    written = [
        decorate("the report and its pictures", lambda: upload(series.run_id, _pages(view))),
        decorate("the tags of the series run", partial(runs.set_run_tags, series, run_tags)),
        decorate(f"the description of {ref.title}", partial(set_description_block, ref, marker, block)),
        decorate(f"the tags of {ref.title}", partial(set_version_tags, ref, tags, known_version)),
    ]
    return all(written)


def _pages(view: SeriesView) -> dict[str, str | bytes]:
    alerts = {"format_version": ALERTS_FILE_VERSION, "alerts": [alert.to_dict() for alert in view.alerts]}
    return {
        names.REPORT_PAGE: with_banner(render_page(view), view.controls),
        names.COVERAGE_PICTURE: coverage_png(view),
        names.RELIABILITY_PICTURE: reliability_png(Report(view.recent, view.reference)),
        names.ALERTS_FILE: json.dumps(alerts, indent=2),
    }
