"""Record a decision once, and move the alias if it says so."""

from dataclasses import replace
from itertools import takewhile

import pydantic

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.gating.decision import Decision
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.store.aliases import AliasState, claim_move, finish_move
from mlflow_conformal.store.catalog import Catalog, open_catalog
from mlflow_conformal.store.connection import discard_run
from mlflow_conformal.store.decisions import (
    DecisionRecord,
    draft_record,
    fingerprint,
    publish_record,
    read_record,
    record_once,
)
from mlflow_conformal.store.entries import Move
from mlflow_conformal.store.registry import ModelRef, name_in, under_name


def enact(decision: Decision, candidate: ModelRef, state: AliasState, request: str) -> Decision | None:
    """Return the decision as recorded; None if the alias has changed since ``state``, which voids it."""
    if (recorded := _enact(decision, candidate, state, request)) is not None:
        show_model(state.name, afresh=True)
    return recorded


def _enact(decision: Decision, candidate: ModelRef, state: AliasState, request: str) -> Decision | None:
    """The alias is set last, so that an error at any step leaves it alone and a rerun can finish the job."""
    catalog = open_catalog(state.name)
    in_place = state.last is not None and state.last.version == state.holder == candidate.version
    if decision.exit_code == 0 and (own := own_move(state, request)):
        recorded = _first_attempt(own.run_id, replace(decision, promoted=True))
        if own is not state.last:
            note = "A later gate has moved the alias on, which a retry does not undo. Use rollback for that."
            superseded = replace(recorded, promoted=False, notes=(*recorded.notes, note))
            return _published(catalog, superseded, candidate)
    elif decision.exit_code == 0 and not in_place:
        if (claimed := _claim(catalog, decision, candidate, state, request)) is None:
            return None
        recorded = claimed
    else:
        run_id, is_new = record_once(catalog, _record(decision, candidate, state, request))
        recorded = replace(decision, run_id=run_id) if is_new else _first_attempt(run_id, decision)
        return _published(catalog, recorded, candidate)
    recorded = _published(catalog, recorded, candidate)
    finish_move(state)
    return recorded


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
    run_id = draft_record(catalog, _record(decision, candidate, state, request))
    earlier = (*state.earlier, holder) if holder and holder != version else state.earlier
    if claim_move(state, Move(state.alias, "promote", version, holder, earlier, request, run_id)):
        return replace(decision, run_id=run_id)
    discard_run(run_id)
    return None


def _published(catalog: Catalog, decision: Decision, candidate: ModelRef) -> Decision:
    return replace(decision, url=publish_record(catalog, str(decision.run_id), [candidate]))


def _record(decision: Decision, candidate: ModelRef, state: AliasState, request: str) -> DecisionRecord:
    outcome = "override" if decision.override else decision.decision
    rulings = [(check.name, check.decision) for check in decision.checks]
    document = {
        key: each
        for key, each in decision.to_dict().items()
        if key not in ("run_id", "url", "repeated", "dry_run")
    }
    facts = ("model", "incumbent", "alias", "decision", "promoted", "override", "data_hash")
    return DecisionRecord(
        key=fingerprint(request, len(state.moves), decision.incumbent, rulings),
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
    if (stored := read_record(run_id)) is None:
        return replace(fresh, repeated=True, run_id=run_id)
    try:
        first = pydantic.TypeAdapter(Decision).validate_python({**stored, "repeated": True, "run_id": run_id})
    except pydantic.ValidationError:
        raise InputError(f"{names.DECISION_FILE} of run {run_id} is damaged. Delete that run.") from None
    # The model may have been renamed since.
    incumbent = first.incumbent and under_name(first.incumbent, name_in(fresh.model))
    return replace(first, model=fresh.model, incumbent=incumbent)
