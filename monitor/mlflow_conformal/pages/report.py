"""A series' report and pictures, from its health, its history and the facts that its last job left."""

import html
import json
from dataclasses import replace

from mlflow_conformal import names
from mlflow_conformal.pages.descriptions import control_lines
from mlflow_conformal.pages.health import Health
from mlflow_conformal.report.page import render_page
from mlflow_conformal.report.png import coverage_png, reliability_png
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.series.period import Period
from mlflow_conformal.series.stores import latest_records
from mlflow_conformal.stats.alarms.alarm_state import firing_alarms
from mlflow_conformal.stats.alarms.band import healthy_band
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store import schema
from mlflow_conformal.store.alias_timeline import AliasTimeline
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import client
from mlflow_conformal.store.documents import download, upload
from mlflow_conformal.store.entries import ReportFacts, Series
from mlflow_conformal.text import showable

_WINDOWS_SHOWN = 400


def draw_report(health: Health, timeline: AliasTimeline, job: tuple[CommitLog, ReportFacts] | None) -> None:
    """Write a report. A ``job`` gives its own history and facts, and has new pictures drawn too."""
    series = health.series
    assert series is not None
    if job is None:
        present = {each.path for each in client().list_artifacts(series.run_id)}
        if names.REPORT_FACTS not in present:
            upload(series.run_id, _without_facts(health, series, present))
            return
    commits, facts = job or (CommitLog(series), _stored_facts(series))
    # Another job may have overtaken this one, and its verdict is of windows that this one has not seen.
    if health.last and commits.head and health.last.commit > commits.head.number:
        commits.refresh()
    view = _view(health, timeline, commits, facts)
    alerts = {
        "format_version": schema.ALERTS_FILE_VERSION,
        "alerts": [each.to_dict() for each in view.alerts],
    }
    files: dict[str, str | bytes] = {
        names.REPORT_PAGE: render_page(view),
        names.ALERTS_FILE: json.dumps(alerts, indent=2),
    }
    if job:
        files[names.REPORT_FACTS] = schema.REPORT_FACTS.write(facts)
        files[names.COVERAGE_PICTURE] = coverage_png(view)
        files[names.RELIABILITY_PICTURE] = reliability_png(Report(view.recent, view.reference))
    upload(series.run_id, files)


def _stored_facts(series: Series) -> ReportFacts:
    return schema.REPORT_FACTS.read(download(series.run_id, names.REPORT_FACTS), names.REPORT_FACTS)


def _view(health: Health, timeline: AliasTimeline, commits: CommitLog, facts: ReportFacts) -> SeriesView:
    state, verdict, last = commits.state, health.verdict, health.last
    assert state is not None and last is not None
    period = Period.of(verdict.steps, commits.records(verdict.steps), commits.summary)
    findings, as_of = state.findings, last.as_of or state.changed_at
    served_from = timeline.first_served(health.version) if health.version else None
    return SeriesView(
        title=facts.title,
        model=commits.series.model,
        stream=health.stream,
        verdict=verdict,
        as_of=as_of,
        timezone=last.timezone,
        target_name=facts.target,
        reference=facts.reference,
        band=healthy_band(facts.reference, state.alarm_settings),
        windows=[each.window for each in latest_records(commits, _WINDOWS_SHOWN)],
        total_windows=commits.counts.windows,
        alerts=[
            replace(each, state="resolved", until=as_of.isoformat(), message=health.why)
            if health.has_ended and each.state == "firing"
            else each
            for each in state.alerts
        ],
        recent=period.served,
        days=period.days if state.definition.timed else (),
        findings=replace(findings, advice=None) if health.has_ended else findings,
        drift_page=last.drift_page,
        sensitivity=facts.sensitivity,
        notes=facts.notes,
        alarms=firing_alarms(state.alarm_state, facts.reference, state.alarm_settings),
        controls=control_lines(health),
        # A replay of an earlier time knows nothing of that move.
        served_from=served_from if served_from and served_from <= as_of else None,
    )


def _without_facts(health: Health, series: Series, present: set[str]) -> dict[str, str | bytes]:
    """Return a page with the status alone, where no job of this release has run. The last one's is kept."""
    verdict, files = health.verdict, dict[str, str | bytes]()
    lines = [verdict.message, *control_lines(health), "The next job draws the charts."]
    if names.REPORT_PAGE in present:
        lines[-1] = f"The last job's own report is {names.EARLIER_REPORT}, beside this page."
        if names.EARLIER_REPORT not in present:
            files[names.EARLIER_REPORT] = download(series.run_id, names.REPORT_PAGE)
    body = "".join(f"<p>{html.escape(showable(each))}</p>" for each in lines)
    head = '<!doctype html><meta charset="utf-8"><body style="font-family:sans-serif">'
    return files | {names.REPORT_PAGE: f"{head}<h1>{verdict.word}</h1>{body}"}
