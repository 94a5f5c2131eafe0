"""Showing a silence or a retirement at once, on pages that only a job can draw whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.report.control_banner import with_banner
from mlflow_conformal.report.markdown import escape
from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import decorate, is_active
from mlflow_conformal.store.control_log import retirement_of
from mlflow_conformal.store.description import run_description, set_description_block, status_marker
from mlflow_conformal.store.documents import download, upload
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.model_page import refresh_model
from mlflow_conformal.store.registry import ModelRef, resolve, set_version_tags
from mlflow_conformal.text import clip

RETIRED = "retired"
_SILENCES_IN_A_DESCRIPTION = 3


def show_silences(name: str, silences: Sequence[Control]) -> None:
    """Put the silences on the pages of each series whose jobs still run."""
    for *_, series in runs.all_series(open_catalog(name)).values():
        tags = _tags(series) or {}
        heartbeat = runs.read_heartbeat(tags)
        if (
            heartbeat
            and not heartbeat.has_stopped(datetime.now(UTC))
            and tags.get(names.TAG_STATUS) != RETIRED
        ):
            decorate(f"the report of {series.model}", partial(_set_banner, series, silences))
            if ref := _version(series):
                describe_silences(ref, silences)


def describe_silences(ref: ModelRef, silences: Sequence[Control]) -> None:
    shown = silences[-_SILENCES_IN_A_DESCRIPTION:]
    text = "\n\n".join(f"**Silenced.** {escape(clip(each.sentence(), 300))}" for each in shown)
    decorate(f"the description of {ref.title}", partial(set_description_block, ref, "controls", text))


def shows_other_silences(
    series: Series, drawn: Sequence[Control], controls: Controls, now: Sequence[Control]
) -> bool:
    """Whether the pages are out of date. ``drawn`` are the last job's silences, and ``now`` this one's.

    A silence that began and ran out between the two is on the pages too, where its command put it.
    """
    heartbeat = runs.read_heartbeat(_tags(series) or {})
    return now != drawn or bool(heartbeat and controls.silences(heartbeat.ran_at) != now)


def shows_retired(series: Series) -> bool:
    return (_tags(series) or {}).get(names.TAG_STATUS) == RETIRED


def show_retired(name: str, series: Sequence[Series], controls: Controls) -> None:
    for each in series:
        if (retirement := retirement_of(each, controls)) and _tags(each) is not None:
            _show(each, RETIRED, retirement)
            if retirement.version:
                decorate(f"the report of {each.model}", partial(_have_drawn_again, each))
            if retirement.stream is None and (ref := _version(each)):
                describe_silences(ref, ())
    refresh_model(name, afresh=True)


def show_resumed(name: str, series: Sequence[Series], controls: Controls) -> None:
    for each in series:
        if shows_retired(each) and not retirement_of(each, controls):
            decorate(f"the report of {each.model}", partial(_have_drawn_again, each, tenures=1))
            _show(each, "stopped", next(act for act in reversed(controls.log) if act.action == "resume"))
    refresh_model(name, afresh=True)


def _show(series: Series, status: str, control: Control) -> None:
    """The run's tag goes last, since it tells a later try that these pages are done."""
    report = f"[The last job's report]({series.link(f'artifacts/{names.REPORT_PAGE}')})"
    stream = "" if series.stream == names.DEFAULT_STREAM else f", stream {escape(series.stream)}"
    note = f"**Conformal monitor{stream}: {status.capitalize()}**\n\n{escape(control.sentence())}\n\n{report}"
    decorate(f"the report of {series.model}", partial(_set_banner, series, [control]))
    if ref := _version(series):
        tags = {
            names.stream_tag(names.TAG_STATUS, series.stream): status,
            names.stream_tag(names.TAG_ALERTS, series.stream): None,
        }
        marker = status_marker(series.stream)
        decorate(f"the tags of {ref.title}", partial(set_version_tags, ref, tags))
        decorate(f"the description of {ref.title}", partial(set_description_block, ref, marker, note))
    run_tags = {
        names.TAG_STATUS: status,
        names.TAG_ALERTS: "none",
        names.TAG_RUN_DESCRIPTION: run_description(runs.run_tags(series) or {}, note),
    }
    decorate("the tags of the series run", partial(runs.set_run_tags, series, run_tags))


def _tags(series: Series) -> Mapping[str, str] | None:
    return run.data.tags if is_active(run := runs.series_run(series)) else None


def _version(series: Series) -> ModelRef | None:
    try:
        ref = resolve(series.model)
    except InputError:
        return None
    return ref if ref.version and runs.is_of(series, ref) else None


def _set_banner(series: Series, controls: Sequence[Control]) -> None:
    commits = CommitLog(series)
    if (state := commits.state) is None:
        return
    sentences = state.sentences(controls)
    if controls and controls[0].action == "retire":
        sentences[0] += " This page is as the last job left it."
    head, page = commits.head, download(series.run_id, names.REPORT_PAGE).decode()
    was_drawn = head and commits.published >= head.number
    if (changed := with_banner(page, sentences)) != page:
        upload(series.run_id, {names.REPORT_PAGE: changed})
        commits.refresh()
        if commits.head != head or not was_drawn:
            # A job's newer page may just have been overwritten.
            _have_drawn_again(series)


def _have_drawn_again(series: Series, tenures: int = 0) -> None:
    """A job draws the pages whenever it finds a commit that they do not show.

    In a new tenure, an alert that is sent again has a new key, so that no receiver drops it as a repeat.
    """
    commits = CommitLog(series)
    while commits.head and not commits.commit_outbox(
        replace(commits.outbox, tenure=commits.outbox.tenure + tenures)
    ):
        continue
