"""Record a decision once, and move the alias if it says so."""

from dataclasses import replace

import pydantic

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.tracking.catalog import open_catalog
from mlflow_conformal.tracking.decisions import (
    Record,
    discard_draft,
    draft_record,
    fingerprint,
    publish_record,
    read_record,
    record_once,
)
from mlflow_conformal.tracking.promotions import AliasState, Move, claim_move, finish_move
from mlflow_conformal.tracking.registry import ModelRef
from mlflow_conformal.workflows.gating.decision import Decision


def enact(decision: Decision, candidate: ModelRef, state: AliasState, request: str) -> Decision | None:
    """Return the decision as recorded; None if the alias has changed since ``state``, which voids it.

    The alias is set last, so that an error at any step leaves it alone and a rerun can finish the job.
    """
    assert candidate.version is not None
    catalog, last = open_catalog(state.name), state.last
    allowed = decision.exit_code == 0
    in_place = last is not None and last.version == state.holder == candidate.version
    if allowed and last and last.request == request and (in_place or state.pending):
        run_id, decision = last.run_id, _first_attempt(last.run_id, replace(decision, promoted=True))
    elif allowed and not in_place:
        decision = replace(decision, promoted=state.holder != candidate.version)
        run_id = draft_record(catalog, _record(decision, candidate, state, request))
        displaced = () if state.holder in (None, candidate.version) else (str(state.holder),)
        move = Move(
            state.alias,
            "promote",
            candidate.version,
            state.holder,
            (*state.earlier, *displaced),
            request,
            run_id,
        )
        if not claim_move(state, move):
            discard_draft(run_id)
            return None
    else:
        run_id, is_new = record_once(catalog, _record(decision, candidate, state, request))
        url = publish_record(catalog, run_id, [candidate])
        return replace(decision if is_new else _first_attempt(run_id, decision), run_id=run_id, url=url)
    url = publish_record(catalog, run_id, [candidate])
    finish_move(state)
    return replace(decision, run_id=run_id, url=url)


def _record(decision: Decision, candidate: ModelRef, state: AliasState, request: str) -> Record:
    outcome = "override" if decision.override else decision.decision
    rulings = [(check.name, check.decision) for check in decision.checks]
    document = {
        key: each
        for key, each in decision.to_dict().items()
        if key not in ("run_id", "url", "repeated", "dry_run")
    }
    facts = ("model", "incumbent", "alias", "decision", "promoted", "override", "data_hash")
    return Record(
        key=fingerprint(request, len(state.moves), decision.incumbent, rulings),
        role="gate",
        title=f"gate v{candidate.version} for {state.alias}: {outcome}",
        alias=state.alias,
        user=decision.decided_by,
        outcomes={candidate: outcome},
        params={fact: document[fact] for fact in facts},
        metrics=decision.metrics,
        document=document,
        page=decision.to_markdown(),
    )


def _first_attempt(run_id: str, fresh: Decision) -> Decision:
    if (stored := read_record(run_id)) is None:
        return replace(fresh, repeated=True)
    try:
        return pydantic.TypeAdapter(Decision).validate_python({**stored, "repeated": True})
    except pydantic.ValidationError:
        raise InputError(f"{names.DECISION_FILE} of run {run_id} is damaged. Delete that run.") from None
