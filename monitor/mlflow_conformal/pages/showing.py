"""The one step that brings a model's pages and tags up to date. MLflow has no hook, so each command runs it.

Only what differs is written. A series run's description goes last, and vouches for its other pages.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.alerts import kinds_of
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.pages import descriptions
from mlflow_conformal.pages.health import Health, ModelHealth, model_health
from mlflow_conformal.pages.report import draw_report
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import notice_hand_moves
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import is_active, read_everything_again, store_errors, try_to_write
from mlflow_conformal.store.description import (
    describe_model,
    describe_version,
    is_described,
    run_description,
    status_marker,
)
from mlflow_conformal.store.entries import ReportFacts
from mlflow_conformal.store.listings import versions_of
from mlflow_conformal.store.snapshot import read_latest_decisions, snapshot_afresh, take_snapshot

_ROUNDS = 3


@contextmanager
def showing_on_failure(name: str) -> Iterator[None]:
    """Draw the pages when a command fails too, since an alias may have moved or a series gone."""
    try:
        yield
    except (InputError, JobError):
        with suppress(InputError, JobError):
            show_model(name, afresh=True)
        raise


def show_model(
    name: str,
    *,
    job: tuple[CommitLog, ReportFacts] | None = None,
    versions: Collection[str] = (),
    afresh: bool = False,
    in_full: bool = False,
) -> bool:
    """Draw a model's pages, and say whether the ``job``'s own were written. A failure is a note.

    It goes by what this command has read, unless ``afresh``. Some ``versions`` are drawn in any case, and
    ``in_full`` all are, after a check of their histories.
    """
    drawing = _Drawing(name, job, set(versions), in_full)
    with store_errors():
        if afresh:
            read_everything_again()
        return try_to_write(f"the pages of {name}", drawing.run) and drawing.is_whole


@dataclass
class _Drawing:
    name: str
    job: tuple[CommitLog, ReportFacts] | None
    versions: set[str]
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
            if shown == (shown := (model.monitors, model.unwatched, snapshot.timeline)) or not self._draw(
                model
            ):
                return
            snapshot = snapshot_afresh(catalog)

    def _draw(self, model: ModelHealth) -> bool:
        """Write what differs, and say whether anything did."""
        snapshot, own = model.snapshot, self.job and self.job[0].series.run_id
        outdated: dict[str, tuple[Health, dict[str, str]]] = {}
        for health in model.monitors:
            assert health.series is not None
            if is_active(run := snapshot.runs[health.series]):
                run_id, note = health.series.run_id, descriptions.run_note(health, self.name)
                tags = _run_tags(health, run_description(run.data.tags, note))
                is_due = self._drawn.get(run_id, "" if run_id == own else note) != note
                if is_due or not tags.items() <= run.data.tags.items():
                    outdated[run_id], self._drawn[run_id] = (health, tags), note
        written = {
            run_id: self._write(
                f"the report of {self.name}",
                partial(draw_report, health, snapshot.timeline, self.job if run_id == own else None),
            )
            for run_id, (health, _) in outdated.items()
            if health.last
        }
        versions = self.versions | {str(health.version) for health, _ in outdated.values()}
        self.versions, has_written = set(), bool(outdated)
        if snapshot.model:
            has_written |= self._draw_registry(model, versions)
        for run_id, (health, tags) in outdated.items():
            assert health.series is not None
            if written.get(run_id, True):
                self._write("the tags of a series run", partial(runs.set_run_tags, health.series, tags))
        return has_written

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
        worked = try_to_write(what, write)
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
