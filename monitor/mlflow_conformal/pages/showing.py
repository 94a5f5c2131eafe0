"""The one step that brings a model's pages, reports and tags up to date. Each command ends with it.

Only what differs is written. A series run's description goes last, and vouches for its other pages.
"""

import html
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.alerts import kinds_of
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.pages import descriptions
from mlflow_conformal.pages.descriptions import control_lines
from mlflow_conformal.pages.health import Health, ModelHealth, model_health
from mlflow_conformal.report.page import render_page
from mlflow_conformal.report.pictures import coverage_png, reliability_png
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.series.state import latest_records
from mlflow_conformal.series.status import Period
from mlflow_conformal.stats.alarms.alarm_state import firing_alarms
from mlflow_conformal.stats.alarms.budget import healthy_band
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store import connection, schema
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import notice_hand_moves
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.commit_log import CommitLog, download, upload
from mlflow_conformal.store.description import (
    describe_model,
    describe_version,
    is_described,
    run_description,
    status_marker,
)
from mlflow_conformal.store.entries import ReportFacts, Series
from mlflow_conformal.store.ownership import versions_of
from mlflow_conformal.store.snapshot import read_latest_decisions, snapshot_afresh, take_snapshot
from mlflow_conformal.text import showable

_WINDOWS_SHOWN = 400
_ROUNDS = 3


def draw_report(health: Health, job: tuple[CommitLog, ReportFacts] | None) -> None:
    """Write a report. A ``job`` gives its own history and facts, and has new pictures drawn too."""
    series = health.series
    assert series is not None
    if job is None:
        present = {each.path for each in connection.client().list_artifacts(series.run_id)}
        if names.REPORT_FACTS not in present:
            upload(series.run_id, _without_facts(health, series, present))
            return
        stored = download(series.run_id, names.REPORT_FACTS)
    commits, facts = job or (CommitLog(series), schema.REPORT_FACTS.read(stored, names.REPORT_FACTS))
    # Another job may have overtaken this one, and its verdict is of windows that this one has not seen.
    if health.last and commits.head and health.last.commit > commits.head.number:
        commits.refresh()
    view = _view(health, commits, facts)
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


def _view(health: Health, commits: CommitLog, facts: ReportFacts) -> SeriesView:
    state, verdict, last = commits.state, health.verdict, health.last
    assert state is not None and last is not None
    period = Period.of(verdict.steps, commits.records(verdict.steps), commits.summary)
    findings, as_of = state.findings, last.as_of or state.changed_at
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


@contextmanager
def showing_on_failure(name: str | None) -> Iterator[None]:
    """Draw the pages when a command fails too, since an alias may have moved or a series gone."""
    try:
        yield
    except (InputError, JobError):
        if name:
            with suppress(InputError, JobError):
                show_model(name, afresh=True)
        raise


def show_model(
    name: str,
    *,
    job: tuple[CommitLog, ReportFacts] | None = None,
    afresh: bool = False,
    in_full: bool = False,
) -> bool:
    """Draw a model's pages, and say whether the ``job``'s own were written. A failure is a note.

    It goes by what this command has read, unless ``afresh``. With ``in_full``, every version's page is
    drawn, after a check of its histories.
    """
    drawing = _Drawing(name, job, in_full)
    with connection.store_errors():
        if afresh:
            connection.read_everything_again()
        return connection.try_to_write(f"the pages of {name}", drawing.run) and drawing.is_whole


@dataclass
class _Drawing:
    name: str
    job: tuple[CommitLog, ReportFacts] | None
    in_full: bool
    is_whole: bool = True
    # The note that each report was last drawn with here, by its run.
    _drawn: dict[str, str] = field(default_factory=dict)

    def run(self) -> None:
        if (catalog := find_catalog(self.name)) is None:
            return
        snapshot = take_snapshot(
            catalog, versions_of(self.name) if self.in_full and catalog.created else None
        )
        if any(term.run_id for terms in snapshot.timeline.terms.values() for term in terms):
            read_latest_decisions(catalog)
        if notice_hand_moves(catalog, snapshot.model, snapshot.timeline):
            snapshot = snapshot_afresh(catalog)
        shown = None
        # Another command may write at the same time. Whoever writes last has then read last.
        for _ in range(_ROUNDS):
            model = model_health(snapshot, datetime.now(UTC), checks_history=self.in_full)
            found = model.monitors, model.unwatched, snapshot.timeline
            if found == shown or not self._draw(model):
                return
            shown, snapshot = found, snapshot_afresh(catalog)

    def _draw(self, model: ModelHealth) -> bool:
        """Write what differs, and say whether anything did."""
        snapshot, own = model.snapshot, self.job and self.job[0].series.run_id
        outdated: dict[str, tuple[Health, dict[str, str]]] = {}
        for health in model.monitors:
            assert health.series is not None
            if connection.is_active(run := snapshot.runs[health.series]):
                run_id, note = health.series.run_id, descriptions.run_note(health, self.name)
                tags = _run_tags(health, run_description(run.data.tags, note))
                is_due = self._drawn.get(run_id, "" if run_id == own else note) != note
                if is_due or not tags.items() <= run.data.tags.items():
                    outdated[run_id], self._drawn[run_id] = (health, tags), note
        written = {
            run_id: self._write(
                f"the report of {self.name}",
                partial(draw_report, health, self.job if run_id == own else None),
            )
            for run_id, (health, _) in outdated.items()
            if health.last
        }
        versions = {str(health.version) for health, _ in outdated.values()}
        has_written = bool(snapshot.model) and self._draw_registry(model, versions)
        for run_id, (health, tags) in outdated.items():
            assert health.series is not None
            if written.get(run_id, True):
                self._write("the tags of a series run", partial(runs.set_run_tags, health.series, tags))
        return has_written or bool(outdated)

    def _draw_registry(self, model: ModelHealth, versions: set[str]) -> bool:
        snapshot, (status, word) = model.snapshot, model.standing
        tags = {names.TAG_VERDICT: word, names.TAG_STATUS: status}
        blocks = {
            "model": descriptions.model_block(model),
            "story": descriptions.story_block(snapshot.timeline),
        }
        is_shown = is_described(snapshot.model, blocks, tags)
        if self.in_full or not is_described(snapshot.model, {"story": blocks["story"]}, tags):
            terms = descriptions.shown_terms(snapshot.timeline).values()
            versions |= {term.version for each in terms for term in each if term.version}
            versions |= {
                str(each.version)
                for each in (*model.monitors, *model.unwatched)
                if self.in_full or not each.has_ended
            }
        for version in sorted(versions):
            self._write(f"the page of {self.name} v{version}", partial(_draw_version, model, version))
        if not is_shown:
            self._write(
                f"the page of the model {self.name}", partial(describe_model, self.name, blocks, tags)
            )
        return bool(versions) or not is_shown

    def _write(self, what: str, write: Any) -> bool:
        worked = connection.try_to_write(what, write)
        self.is_whole &= worked
        return worked


def _run_tags(health: Health, description: str) -> dict[str, str]:
    return {
        names.TAG_STATUS: health.status,
        names.TAG_ALERTS: kinds_of(health.alerts) or "none",
        names.TAG_RUN_DESCRIPTION: description,
    }


def _draw_version(model: ModelHealth, version: str) -> None:
    own = sorted((each for each in model.monitors if each.version == version), key=lambda each: each.gravity)
    successors = model.snapshot.timeline.successors(version)
    statuses = {status_marker(each.stream): descriptions.status_block(each) for each in own}
    is_watched = any(not each.has_ended for each in own)
    lost = {"replaced": descriptions.replaced_block(successors)}
    silences = {"controls": descriptions.silences_block(model.silences if is_watched else ())}
    tags: dict[str, str | None] = {}
    for each in own:
        assert each.series is not None
        tags[names.stream_tag(names.TAG_STATUS, each.stream)] = each.status
        tags[names.stream_tag(names.TAG_ALERTS, each.stream)] = kinds_of(each.alerts) or None
        tags[names.stream_tag(names.TAG_SERIES_RUN, each.stream)] = each.series.run_id
    # What the person on call came for goes first.
    blocks: Mapping[str, str] = statuses | silences | lost if is_watched else lost | statuses
    describe_version(model.snapshot.catalog, version, blocks, tags)
