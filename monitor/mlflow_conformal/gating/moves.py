"""Moving an alias once, with a record: on the gate's decision, or back to the version before."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import TypeAlias

import pydantic

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.gating.checks import overall, stored_policy, with_rows_needed
from mlflow_conformal.gating.decision import Decision, Examination
from mlflow_conformal.gating.history import firing_alerts
from mlflow_conformal.gating.rules import alerts_check, with_improvement
from mlflow_conformal.options.versions import Policy
from mlflow_conformal.pages.showing import show_model, showing_on_failure
from mlflow_conformal.report.style import escape
from mlflow_conformal.stats.metrics.evaluation import run_metrics
from mlflow_conformal.store import decisions
from mlflow_conformal.store.aliases import (
    AliasState,
    check_alias,
    claim_move,
    find_version,
    finish_move,
    read_alias,
)
from mlflow_conformal.store.catalog import Catalog, open_catalog
from mlflow_conformal.store.connection import discard_run, store_errors
from mlflow_conformal.store.entries import Move
from mlflow_conformal.store.registry import ModelRef, made_from, name_in, under_name
from mlflow_conformal.store.version_tags import disown_copy
from mlflow_conformal.text import Displayed, Plain

Examine: TypeAlias = Callable[[ModelRef | None], Examination]
_ATTEMPTS = 8
_WRAPPED = "The candidate wraps the incumbent, which has no intervals, so only the absolute checks apply."


def _enact(decision: Decision, candidate: ModelRef, state: AliasState, request: str) -> Decision | None:
    """Return the decision as recorded; None if the alias has changed since ``state``, which voids it.

    The alias is set last, so that an error at any step leaves it alone and a rerun can finish the job.
    """
    catalog = open_catalog(state.name)
    in_place = state.last is not None and state.last.version == state.holder == candidate.version
    if decision.exit_code == 0 and (own := own_move(state, request)):
        recorded = _first_attempt(own.run_id, replace(decision, promoted=True))
        if own is not state.last:
            note = "A later gate has moved the alias on, which a retry does not undo. Use rollback for that."
            recorded = replace(recorded, promoted=False, notes=(*recorded.notes, note))
        moves = own is state.last
    elif moves := decision.exit_code == 0 and not in_place:
        if (claimed := _claim(catalog, decision, candidate, state, request)) is None:
            return None
        recorded = claimed
    else:
        run_id, is_new = decisions.record_once(catalog, _record(decision, candidate, state, request))
        recorded = replace(decision, run_id=run_id) if is_new else _first_attempt(run_id, decision)
    url = decisions.publish_record(catalog, str(recorded.run_id), [candidate])
    if moves:
        finish_move(state)
    return replace(recorded, url=url)


def own_move(state: AliasState, request: str) -> Move | None:
    """Return the move that this request has already made, unless a rollback or a hand has since undone it."""
    if not (state.last and (state.pending or state.holder == state.last.version)):
        return None
    promotions = takewhile(lambda move: move.action == "promote", reversed(state.moves))
    return next((move for move in promotions if move.request == request), None)


def _claim(
    catalog: Catalog, decision: Decision, candidate: ModelRef, state: AliasState, request: str
) -> Decision | None:
    version, holder = str(candidate.version), state.holder
    decision = replace(decision, promoted=holder != version)
    run_id = decisions.draft_record(catalog, _record(decision, candidate, state, request))
    earlier = (*state.earlier, holder) if holder and holder != version else state.earlier
    if claim_move(state, Move(state.alias, "promote", version, holder, earlier, request, run_id)):
        return replace(decision, run_id=run_id)
    discard_run(run_id)
    return None


def _record(
    decision: Decision, candidate: ModelRef, state: AliasState, request: str
) -> decisions.DecisionRecord:
    outcome = "override" if decision.override else decision.decision
    rulings = [(check.name, check.decision) for check in decision.checks]
    of_this_call = ("run_id", "url", "repeated", "dry_run")
    document = {key: each for key, each in decision.to_dict().items() if key not in of_this_call}
    facts = ("model", "incumbent", "alias", "decision", "promoted", "override", "data_hash")
    return decisions.DecisionRecord(
        key=decisions.fingerprint(request, len(state.moves), decision.incumbent, rulings),
        role="gate",
        title=f"gate v{candidate.version} for {state.alias}: {outcome}",
        alias=state.alias,
        user=decision.decided_by,
        outcomes={candidate: outcome},
        params={fact: document[fact] for fact in facts} | {"why": None if decision.passed else decision.why},
        metrics=decision.metrics,
        document=document,
        page=decision.to_markdown(),
    )


def _first_attempt(run_id: str, fresh: Decision) -> Decision:
    if (stored := decisions.read_record(run_id)) is None:
        return replace(fresh, repeated=True, run_id=run_id)
    try:
        first = pydantic.TypeAdapter(Decision).validate_python({**stored, "repeated": True, "run_id": run_id})
    except pydantic.ValidationError:
        raise InputError(f"{names.DECISION_FILE} of run {run_id} is damaged. Delete that run.") from None
    # The model may have been renamed since.
    incumbent = first.incumbent and under_name(first.incumbent, name_in(fresh.model))
    return replace(first, model=fresh.model, incumbent=incumbent)


def is_plain(ref: ModelRef) -> bool:
    try:
        return load_spec(ref.uri) is None
    except InputError:
        return False


def decide(
    candidate: ModelRef, alias: str, examine: Examine, policy: Policy, override: str | None, *, dry_run: bool
) -> Decision:
    for _ in range(_ATTEMPTS):
        state = read_alias(candidate.name, alias)
        incumbent = _incumbent(state, candidate)
        wrapped = bool(incumbent and made_from(candidate, incumbent) and is_plain(incumbent))
        examination = examine(incumbent if policy.compare and not wrapped else None)
        request = decisions.fingerprint(
            candidate.identity, alias, stored_policy(policy), examination.data_hash, override
        )
        own = own_move(state, request)
        if policy.accept_improvement and own and own.holder and not state.pending:
            # A retry is an improvement on the version that it replaced, not on whatever holds the alias now.
            examination = examine(incumbent := find_version(state.name, own.holder))
        reference = examination.report.reference
        found = with_improvement(examination.checks, reference, policy)
        checks = with_rows_needed([*found, alerts_check(firing_alerts(candidate))])
        rate = reference.promise.rate
        checks = tuple(replace(each, name=names.of_rate(each.name, rate)) for each in checks)
        ruling = overall(checks)
        standing = [_WRAPPED] if wrapped else _standing(state, candidate, incumbent, policy)
        decision = Decision(
            model=candidate.uri,
            alias=alias,
            incumbent=incumbent.uri if incumbent else None,
            decision=ruling,
            promoted=False,
            checks=checks,
            metrics=run_metrics(examination.report),
            policy=stored_policy(policy),
            data=examination.data,
            data_hash=examination.data_hash,
            decided_at=decisions.current_time(),
            decided_by=decisions.current_user(),
            override=override.strip() if override and ruling != "pass" else None,
            notes=(*standing, *examination.notes),
            dry_run=dry_run,
        )
        if dry_run:
            return decision
        disown_copy(candidate)
        if (recorded := _enact(decision, candidate, state, request)) is not None:
            show_model(state.name, afresh=True)
            return recorded
    raise JobError(
        f"Other jobs moved {candidate.name}@{alias} {_ATTEMPTS} times during this gate. Run it again."
    )


def _incumbent(state: AliasState, candidate: ModelRef) -> ModelRef | None:
    """Return the version to beat: a winner on its way to the alias, or else the holder."""
    versions = [state.pending.version if state.pending else None, state.holder]
    if state.last and state.holder == candidate.version:
        # A candidate that was put there by hand still has to beat the gate's last choice.
        versions.append(state.last.version)
    found = (find_version(state.name, each) for each in versions if each and each != candidate.version)
    return next(filter(None, found), None)


def _standing(
    state: AliasState, candidate: ModelRef, incumbent: ModelRef | None, policy: Policy
) -> list[str]:
    if incumbent:
        return [] if policy.compare else [f"The policy leaves out the comparison with {incumbent.uri}."]
    why = "The candidate already holds" if state.holder == candidate.version else "No version holds"
    return [f"{why} the alias, so only the absolute checks apply."]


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
    with store_errors(), showing_on_failure(name):
        state = read_alias(name, alias)
        if (last := state.last) and last.action == "rollback" and _is_retry(state, last, wanted):
            return _finish(state, last, repeated=True)
        restored, earlier = _destination(state, wanted)
        request = decisions.fingerprint(state.key, len(state.moves), restored.identity)
        run_id = decisions.draft_record(
            open_catalog(name), _rollback_record(state, restored, reason, request)
        )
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
        is_wanted = version != state.holder and wanted in (None, version)
        if is_wanted and (ref := find_version(state.name, version)):
            return ref, earlier[:place]
    where = f"{state.name}@{state.alias}"
    remedy = "To choose a version, or to undo a rollback, gate it, with an override if need be."
    if wanted is None:
        raise InputError(f"The gate has recorded no earlier holder of {where} that still exists. {remedy}")
    raise InputError(
        f"to must be an earlier holder of {where} that still exists, got {wanted!r}. The way back leads "
        f"through: {', '.join(reversed(earlier[-8:])) or 'none'}. {remedy}"
    )


def _rollback_record(
    state: AliasState, restored: ModelRef, reason: str | None, key: str
) -> decisions.DecisionRecord:
    replaced = find_version(state.name, state.holder) if state.holder else None
    document = {
        "model": restored.uri,
        "alias": state.alias,
        "replaced": replaced.uri if replaced else None,
        "reason": reason,
        "decided_at": decisions.current_time(),
        "decided_by": decisions.current_user(),
    }
    facts = [
        f"Replaced: {document['replaced'] or 'none'}",
        f"Reason: {reason or 'none given'}",
        f"Decided at {document['decided_at']} by {document['decided_by']}",
    ]
    title = f"The alias {state.alias} was rolled back to {restored.uri}."
    return decisions.DecisionRecord(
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
        url = decisions.publish_record(open_catalog(state.name), move.run_id, found)
    stored = decisions.read_record(move.run_id) or {}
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
