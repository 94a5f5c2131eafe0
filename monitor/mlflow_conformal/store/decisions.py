"""One run for each decision about an alias, linked from the versions that it concerns.

A run is drafted first, and counts only once a write-once param names it. It is then finished and linked.
"""

import getpass
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate
from typing import Any

from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.report.style import escape, fit
from mlflow_conformal.store import schema
from mlflow_conformal.store.catalog import Catalog, add_once, read_params
from mlflow_conformal.store.commit_log import download
from mlflow_conformal.store.connection import active_run, client, discard_run, try_to_write
from mlflow_conformal.store.description import set_gate_block
from mlflow_conformal.store.hosting import run_link, run_url
from mlflow_conformal.store.registry import ModelRef, set_version_tags

_ACTORS = ("MLFLOW_CONFORMAL_USER", "GITHUB_ACTOR", "GITLAB_USER_LOGIN", "MLFLOW_TRACKING_USERNAME")
_USER = "mlflow.user"
_LISTED = 10
_EXPLAINED = 3
_KINDS = {"gate": schema.DECISION, "rollback": schema.ROLLBACK}
_OPENING_BYTES = 4_500


@dataclass(frozen=True)
class DecisionRecord:
    """What a decision's run holds. ``key`` is the same for every attempt at one decision.

    ``outcomes`` gives, for each version concerned, the word for what happened to it.
    """

    key: str
    role: str
    title: str
    alias: str
    user: str
    outcomes: Mapping[ModelRef, str]
    params: Mapping[str, object]
    metrics: Mapping[str, float]
    document: Mapping[str, Any]
    page: str


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def current_user() -> str:
    for variable in _ACTORS:
        if user := os.environ.get(variable):
            return user
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"


def current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def draft_record(catalog: Catalog, record: DecisionRecord) -> str:
    """Write a run that does not count yet, and return its id."""
    tags = {
        names.TAG_ROLE: record.role,
        names.TAG_DECISION: record.key,
        names.TAG_ALIAS: record.alias,
        _USER: record.user[:256],
        names.TAG_RUN_DESCRIPTION: _opening(record.page),
        **{outcome_tag(ref): outcome for ref, outcome in record.outcomes.items()},
    }
    info = client().create_run(catalog.experiment_id, tags=tags, run_name=record.title[:240]).info
    document = json.dumps(_KINDS[record.role].dump(dict(record.document)), indent=2, allow_nan=False)
    try:
        client().log_batch(
            info.run_id,
            [Metric(key, value, info.start_time, 0) for key, value in record.metrics.items()],
            [Param(key, str(value)[:1000]) for key, value in record.params.items() if value is not None],
            synchronous=True,
        )
        client().log_text(info.run_id, document, names.DECISION_FILE)
        client().log_text(info.run_id, record.page, names.DECISION_PAGE)
    except MlflowException:
        # A twin of this job that won the race has swept this draft away, and its claim will fail.
        if client().get_run(info.run_id).info.lifecycle_stage == "active":
            raise
    return str(info.run_id)


def _opening(page: str) -> str:
    """Return the paragraphs before a page's table, as many as a tag holds on every store."""
    paragraphs = page.partition("\n\n|")[0].split("\n\n")
    sizes = accumulate(len(each.encode()) + 2 for each in paragraphs)
    kept = [each for each, size in zip(paragraphs, sizes, strict=True) if size <= _OPENING_BYTES]
    return "\n\n".join([*kept, f"The whole record is {names.DECISION_PAGE}, under Artifacts."])


def record_once(catalog: Catalog, record: DecisionRecord) -> tuple[str, bool]:
    """Record a decision that moves nothing. Return the run that counts, and whether this call wrote it."""
    params, key = read_params(catalog.run_id), f"decision.{record.key}"
    while standing := params.get(key):
        if active_run(standing):
            return standing, False
        # Someone has deleted that record, so the decision gets a new one.
        key = f"decision.{record.key}.{standing}"
    draft = draft_record(catalog, record)
    standing = add_once(catalog.run_id, key, draft)
    if standing != draft:
        discard_run(draft)
    return standing, standing == draft


def publish_record(catalog: Catalog, run_id: str, versions: Sequence[ModelRef]) -> str:
    """Finish a run that counts, link it from its versions, and return its URL. Safe to repeat."""
    if run := active_run(run_id):
        if run.info.status != "FINISHED":
            client().set_terminated(run_id)
        attempts = f"tags.`{names.TAG_DECISION}` = '{run.data.tags[names.TAG_DECISION]}'"
        for draft in client().search_runs([catalog.experiment_id], f"{attempts} AND status = 'RUNNING'"):
            discard_run(draft.info.run_id)
    for ref in versions:
        _link(catalog, ref)
    return run_url(catalog.experiment_id, run_id, f"artifacts/{names.DECISION_PAGE}")


def read_record(run_id: str) -> dict[str, Any] | None:
    """Return a decision as it was recorded; None if its run was deleted."""
    if (run := active_run(run_id)) is None:
        return None
    kind = _KINDS[run.data.tags[names.TAG_ROLE]]
    return kind.read(download(run_id, names.DECISION_FILE), f"{names.DECISION_FILE} of run {run_id}")


def outcome_tag(ref: ModelRef) -> str:
    return f"{names.TAG_DECIDED}.{fingerprint(ref.identity)[:16]}"


def _as_sentence(text: str | None) -> str | None:
    return text and (text if text.endswith((".", "!", "?")) else f"{text}.")


def _link(catalog: Catalog, ref: ModelRef) -> None:
    tag = outcome_tag(ref)
    runs = client().search_runs(
        [catalog.experiment_id],
        f"tags.`{tag}` != '' AND status = 'FINISHED'",
        max_results=_LISTED,
        order_by=["start_time DESC"],
    )
    if not runs:
        return
    lines = ["**Gate decisions**", ""]
    for number, run in enumerate(runs):
        reasons = (run.data.params.get(each) for each in ("override", "reason", "why"))
        why = " ".join(filter(None, map(_as_sentence, reasons))) if number < _EXPLAINED else ""
        tags, when = run.data.tags, datetime.fromtimestamp(run.info.start_time / 1000, UTC)
        link = run_link(catalog.experiment_id, run.info.run_id, f"artifacts/{names.DECISION_PAGE}")
        lines.append(
            f"- [{escape(tags[names.TAG_ALIAS])}: {escape(tags[tag])}]({link}), "
            f"{when:%Y-%m-%d %H:%M} UTC, by {escape(tags[_USER])}{f'. {fit(why, 400)}' if why else ''}"
        )
    latest = {names.TAG_GATE: runs[0].data.tags[tag], names.TAG_GATE_RUN: runs[0].info.run_id}
    try_to_write(f"the tags of {ref.title}", partial(set_version_tags, ref, latest))
    try_to_write(f"the description of {ref.title}", partial(set_gate_block, ref, "\n".join(lines)))
