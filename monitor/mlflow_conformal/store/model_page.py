"""A registered model's tags and description, and the pages of the versions that lost an alias.

MLflow has no hook on an alias, so each job and gate works them out again, and writes only what differs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.alerts import kinds_of
from mlflow_conformal.report.story import InUse, Term, model_block, replaced_block, story_block, terms_shown
from mlflow_conformal.store.catalog import find_catalog, known_params
from mlflow_conformal.store.connection import (
    add_note,
    client,
    decorate,
    despite_races,
    forget,
    is_absent,
    is_active,
    known_run,
    store_errors,
)
from mlflow_conformal.store.databricks import tag_key
from mlflow_conformal.store.description import blocks_in, described, status_marker, with_verdict
from mlflow_conformal.store.entries import digest
from mlflow_conformal.store.faults import is_refusal
from mlflow_conformal.store.holders import Holding, Holdings, decided_at, holdings, notice_hand_moves
from mlflow_conformal.store.links import run_link, shows_pictures
from mlflow_conformal.store.listings import versions_of
from mlflow_conformal.store.model_status import WORDS, ModelStatus, Monitor, Served, model_status
from mlflow_conformal.store.registry import alias_in, set_version_tags, version_ref

_ROUNDS = 3


@dataclass(frozen=True)
class _Page:
    """What a model should show. ``stamp`` is a comment in the story, which changes whenever that must."""

    status: ModelStatus
    held: Holdings
    tags: Mapping[str, str]
    block: str
    stamp: str

    @property
    def story(self) -> str | None:
        """The story that the description has, if it is still true."""
        story = blocks_in(self.status.model.description or "").get("story", "")
        return story if story.endswith(self.stamp) else None

    @property
    def is_shown(self) -> bool:
        model = self.status.model
        tagged = all(model.tags.get(key) == value for key, value in self.tags.items())
        return (
            tagged
            and self.story is not None
            and blocks_in(model.description or "").get("model") == self.block
        )


def refresh_model(name: str, *, afresh: bool = False, in_full: bool = False) -> None:
    """Bring a model's tags and pages up to date. A failure is a note.

    It goes by what this job has read, unless ``afresh``, and checks the histories only ``in_full``.
    """
    with store_errors():
        if afresh:
            forget()
        decorate(f"the status of the model {name}", partial(_refresh, name, in_full=in_full))


def _refresh(name: str, *, in_full: bool) -> None:
    if (page := _page(name, in_full=in_full)) is None or page.is_shown:
        return
    written = None
    # A job on another stream may write at the same time. Whoever writes last has then read last.
    for _ in range(_ROUNDS):
        forget()
        page = _page(name, in_full=in_full)
        if page and notice_hand_moves(page.status.catalog, page.status.model, page.held):
            page = _page(name, in_full=in_full)
        if page is None or page.is_shown or written == (page.tags, page.block, page.stamp):
            return
        if not _write(page):
            return
        written = page.tags, page.block, page.stamp


def _page(name: str, *, in_full: bool) -> _Page | None:
    if (catalog := find_catalog(name)) is None or catalog.created is None:
        return None
    status = model_status(catalog, datetime.now(UTC), versions_of(name) if in_full else None)
    served, held = status.served(), holdings(status.model, known_params(catalog))
    if served:
        value, word = served[0].status, served[0].word
    elif status.retired or status.controls.retirement(names.DEFAULT_STREAM):
        value, word = "retired", "Retired"
    else:
        value, word = "unmonitored", WORDS["unmonitored"]
    left = [(each.series.run_id, each.last and each.last.commit) for each in status.monitors if each.left_for]
    return _Page(
        status,
        held,
        tags={tag_key(names.TAG_VERDICT): word, tag_key(names.TAG_STATUS): value},
        block=model_block(word, list(map(_in_use, served)), _picture(status, served)),
        stamp=f"<!-- {digest(repr(held), repr(left))} -->" if held or left else "",
    )


def _in_use(served: Served) -> InUse:
    monitor = served.monitor
    link = monitor.series.link(f"artifacts/{names.REPORT_PAGE}") if monitor and monitor.last else None
    return InUse(str(served.version), served.aliases, served.stream, served.word, link)


def _picture(status: ModelStatus, served: Sequence[Served]) -> tuple[str, str] | None:
    """Return the picture drawn by the latest job on the worst that is served, or on its alias before."""
    for each in served if shows_pictures() else ():
        drawn = [
            (one.heartbeat.ran_at, one.series.run_id, one.last.picture)
            for one in status.monitors
            if one.heartbeat and one.last and one.last.trend and one.series.stream == each.stream
            if one is each.monitor or alias_in(one.follows or "") in each.aliases
        ]
        if drawn:
            return max(drawn)[1:]
    return None


def _write(page: _Page) -> bool:
    """Write a page, and say whether this account may. The story goes last, as it vouches for the rest."""
    model, story = page.status.model, page.story
    if story is None:
        shown = terms_shown(len(page.held))
        terms = {alias: list(map(_term, held[-shown:])) for alias, held in page.held.items()}
        marked = decorate(f"the pages of the versions of {model.name}", partial(_mark_versions, page, terms))
        left_out = sum(each.how != "hand" for held in page.held.values() for each in held[:-shown])
        parts = [story_block(terms, left_out) if terms else "", page.stamp if marked else ""]
        story = "\n\n".join(filter(None, parts))
    try:
        for key, value in page.tags.items():
            if model.tags.get(key) != value:
                despite_races(partial(client().set_registered_model_tag, model.name, key, value))
        # Read at the last moment, since somebody may be editing it.
        current = client().get_registered_model(model.name).description or ""
        blocks = {"story": story, "model": page.block}
        if (updated := described(current, blocks, model.name, is_version=False)) != current:
            client().update_registered_model(model.name, updated)
    except MlflowException as error:
        if not is_refusal(error):
            raise
        add_note(
            f"This account may not edit the model {model.name}, so its tags and description are out of date. "
            "Run `mlflow-conformal status --update-tags` from one that may."
        )
        return False
    return True


def _term(holding: Holding) -> Term:
    if not (holding.run_id and is_active(run := known_run(holding.run_id))):
        return Term(holding.version, holding.how, holding.noticed)
    return Term(
        holding.version,
        holding.how,
        since=decided_at(run),
        by=run.data.tags.get("mlflow.user"),
        reason=run.data.params.get("override") or run.data.params.get("reason"),
        link=run_link(run.info.experiment_id, holding.run_id, f"artifacts/{names.DECISION_PAGE}"),
    )


def _mark_versions(page: _Page, terms: Mapping[str, Sequence[Term]]) -> None:
    """Say on each recent holder's page what took its alias, and unsay it on one that has it again."""
    lost: dict[str | None, dict[str, Term]] = {
        each.version: {} for each in page.status.monitors if each.left_for
    }
    for alias, held in terms.items():
        for version, successor in zip((each.version for each in held), [*held[1:], None], strict=True):
            lost.setdefault(version, {}).pop(alias, None)
            lost[version] |= {alias: successor} if successor else {}
    for number in filter(None, lost):
        try:
            version = client().get_model_version(page.status.model.name, number)
        except MlflowException as error:
            if not is_absent(error):
                raise
        else:
            _mark_version(version, page.status, lost[number])


def _mark_version(version: Any, status: ModelStatus, successors: Mapping[str, Term]) -> None:
    ref, text = version_ref(version, status.catalog.key), version.description or ""
    present, tags = blocks_in(text), dict[str, str | None]()
    blocks = {"replaced": replaced_block(successors)} if successors or "replaced" in present else {}
    for monitor in (each for each in status.monitors if each.version == ref.version and each.last):
        assert monitor.last is not None
        stream, last = monitor.series.stream, monitor.last
        is_over, key = _is_over(monitor, status, successors), names.stream_tag(names.TAG_STATUS, stream)
        if is_over != (version.tags.get(tag_key(key)) == "replaced"):
            firing = None if is_over else kinds_of(last.alerts) or None
            tags |= {
                key: "replaced" if is_over else last.status,
                names.stream_tag(names.TAG_ALERTS, stream): firing,
            }
        if block := present.get(status_marker(stream)):
            if is_over:
                blocks[status_marker(stream)] = with_verdict(block, "Replaced")
            elif block == with_verdict(block, "Replaced"):
                word = last.verdict.word if last.verdict else WORDS[last.status]
                blocks[status_marker(stream)] = with_verdict(block, word)
    if blocks and (updated := described(text, blocks, ref.title)) != text:
        client().update_model_version(ref.name, ref.version, updated)
    if tags:
        set_version_tags(ref, tags)


def _is_over(monitor: Monitor, status: ModelStatus, successors: Mapping[str, Term]) -> bool:
    """Whether a monitor's last word is about a version that has since been replaced."""
    if monitor.left_for:
        return True
    if not successors or monitor.version in set(map(str, status.model.aliases.values())):
        return False
    # A job that names the version by its number may go on, and what it says then stands.
    ran_at = monitor.heartbeat and monitor.heartbeat.ran_at
    return all(not (ran_at and term.since) or ran_at < term.since for term in successors.values())
