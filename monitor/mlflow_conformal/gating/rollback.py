"""Return an alias to the version that held it before."""

from dataclasses import dataclass

from mlflow_conformal.display import Displayed
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.report.markdown import escape
from mlflow_conformal.store.aliases import (
    AliasState,
    check_alias,
    claim_move,
    find_version,
    finish_move,
    read_alias,
)
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.connection import discard_run, store_errors
from mlflow_conformal.store.copies import disown_copy
from mlflow_conformal.store.decisions import (
    DecisionRecord,
    current_time,
    current_user,
    draft_record,
    fingerprint,
    publish_record,
    read_record,
)
from mlflow_conformal.store.entries import Move
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.text import Plain


@dataclass(frozen=True, repr=False)
class Rollback(Displayed, Plain):
    """``model`` now holds the alias, in place of ``replaced``. ``repeated`` marks a retry of that move."""

    model: str
    alias: str
    replaced: str | None
    reason: str | None
    decided_at: str | None
    decided_by: str | None
    repeated: bool = False
    run_id: str | None = None
    url: str | None = None
    notes: tuple[str, ...] = ()

    def _headline(self) -> str:
        return f"{self.model} holds the alias {self.alias}, in place of {self.replaced or 'no version'}."


def rollback(
    name: str, *, alias: str = "champion", reason: str | None = None, to: int | str | None = None
) -> Rollback:
    """Return an alias to its previous holder, and record that. Each call goes one step further back.

    Example:
        mc.rollback("churn", reason="Feature store outage")

    Args:
        name: The registered model's name.
        alias: The alias to move.
        reason: Why, for the record.
        to: The earlier holder to return to, which makes the call safe to repeat. Without it, deleted
            versions are passed over.
    """
    check_alias(alias)
    if not isinstance(name, str) or name.startswith("models:/"):
        raise InputError(f"rollback takes a registered model's name, got {name!r}. Leave out models:/.")
    wanted = None if to is None else str(to)
    with store_errors():
        state = read_alias(name, alias)
        if (last := state.last) and last.action == "rollback" and _is_retry(state, last, wanted):
            return _finish(state, last, repeated=True)
        restored, earlier = _destination(state, wanted)
        request = fingerprint(state.key, len(state.moves), restored.identity)
        run_id = draft_record(open_catalog(name), _record(state, restored, reason, request))
        move = Move(alias, "rollback", str(restored.version), state.holder, earlier, request, run_id)
        if claim_move(state, move):
            return _finish(state, move, repeated=False)
        discard_run(run_id)
        # Two people who answer one incident mean one step back, not two.
        state = read_alias(name, alias)
        if state.last and state.last.request == request:
            return _finish(state, state.last, repeated=True)
    raise JobError(
        f"Another job moved {name}@{alias} during this rollback. See what holds it, then try again."
    )


def _is_retry(state: AliasState, last: Move, wanted: str | None) -> bool:
    if state.pending:
        return wanted in (None, last.version) and find_version(state.name, last.version) is not None
    return wanted == last.version == state.holder


def _destination(state: AliasState, wanted: str | None) -> tuple[ModelRef, tuple[str, ...]]:
    """Return the version to restore, and the holders before it."""
    earlier = state.earlier
    for place, version in reversed(list(enumerate(earlier))):
        if (
            version != state.holder
            and wanted in (None, version)
            and (ref := find_version(state.name, version))
        ):
            return ref, earlier[:place]
    where = f"{state.name}@{state.alias}"
    remedy = "To choose a version, or to undo a rollback, gate it, with an override if need be."
    if wanted is None:
        raise InputError(f"The gate has recorded no earlier holder of {where} that still exists. {remedy}")
    raise InputError(
        f"to must be an earlier holder of {where} that still exists, got {wanted!r}. The way back leads "
        f"through: {', '.join(reversed(earlier[-8:])) or 'none'}. {remedy}"
    )


def _record(state: AliasState, restored: ModelRef, reason: str | None, key: str) -> DecisionRecord:
    replaced = find_version(state.name, state.holder) if state.holder else None
    document = {
        "model": restored.uri,
        "alias": state.alias,
        "replaced": replaced.uri if replaced else None,
        "reason": reason,
        "decided_at": current_time(),
        "decided_by": current_user(),
    }
    facts = [
        f"Replaced: {document['replaced'] or 'none'}",
        f"Reason: {reason or 'none given'}",
        f"Decided at {document['decided_at']} by {document['decided_by']}",
    ]
    title = f"The alias {state.alias} was rolled back to {restored.uri}."
    return DecisionRecord(
        key=key,
        role="rollback",
        title=f"rollback of {state.alias} to v{restored.version}",
        alias=state.alias,
        user=str(document["decided_by"]),
        outcomes={restored: "restored", **({replaced: "rolled_back"} if replaced else {})},
        params={fact: document[fact] for fact in ("model", "replaced", "alias", "reason")},
        metrics={},
        document={"decision": "rollback", **document},
        page="\n".join([f"### {escape(title)}", "", *(f"- {escape(fact)}" for fact in facts), ""]),
    )


def _finish(state: AliasState, move: Move, *, repeated: bool) -> Rollback:
    versions = (find_version(state.name, version) for version in (move.version, move.holder) if version)
    found = list(filter(None, versions))
    with store_errors() as unwritten:
        for ref in found:
            disown_copy(ref)
        url = publish_record(open_catalog(state.name), move.run_id, found)
    stored = read_record(move.run_id) or {}
    finish_move(state)
    show_model(state.name, afresh=True)
    return Rollback(
        f"models:/{state.name}/{move.version}",
        state.alias,
        f"models:/{state.name}/{move.holder}" if move.holder else None,
        stored.get("reason"),
        stored.get("decided_at"),
        stored.get("decided_by"),
        repeated,
        move.run_id,
        url,
        tuple(unwritten),
    )
