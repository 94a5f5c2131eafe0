"""From an examination to a decision, made again if another job moves the alias meanwhile."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.gating.absolute import alerts_check
from mlflow_conformal.gating.check import overall, with_rows_needed
from mlflow_conformal.gating.decision import Decision, Examination
from mlflow_conformal.gating.enacting import enact, own_move
from mlflow_conformal.gating.evidence import firing_alerts
from mlflow_conformal.gating.policy import stored_policy
from mlflow_conformal.gating.relative import with_improvement
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.stats.metrics.evaluation import run_metrics
from mlflow_conformal.store.aliases import AliasState, find_version, read_alias
from mlflow_conformal.store.copies import disown_copy
from mlflow_conformal.store.decisions import current_time, current_user, fingerprint
from mlflow_conformal.store.registry import ModelRef, made_from

Examine: TypeAlias = Callable[[ModelRef | None], Examination]
_ATTEMPTS = 8
_WRAPPED = "The candidate wraps the incumbent, which has no intervals, so only the absolute checks apply."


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
        request = fingerprint(
            candidate.identity, alias, stored_policy(policy), examination.data_hash, override
        )
        if (
            policy.accept_improvement
            and (own := own_move(state, request))
            and own.holder
            and not state.pending
        ):
            # A retry is an improvement on the version that it replaced, not on whatever holds the alias now.
            examination = examine(incumbent := find_version(state.name, own.holder))
        checks = with_rows_needed(
            (
                *with_improvement(examination.checks, examination.report.reference, policy),
                alerts_check(firing_alerts(candidate)),
            )
        )
        rate = examination.report.reference.promise.rate
        checks = tuple(replace(each, name=names.of_rate(each.name, rate)) for each in checks)
        ruling = overall(checks)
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
            decided_at=current_time(),
            decided_by=current_user(),
            override=override.strip() if override and ruling != "pass" else None,
            notes=(
                *([_WRAPPED] if wrapped else _standing(state, candidate, incumbent, policy)),
                *examination.notes,
            ),
            dry_run=dry_run,
        )
        if dry_run:
            return decision
        disown_copy(candidate)
        if (recorded := enact(decision, candidate, state, request)) is not None:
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
    found = (
        find_version(state.name, each) for each in versions if each not in (None, candidate.version) and each
    )
    return next(filter(None, found), None)


def _standing(
    state: AliasState, candidate: ModelRef, incumbent: ModelRef | None, policy: Policy
) -> list[str]:
    if incumbent:
        return [] if policy.compare else [f"The policy leaves out the comparison with {incumbent.uri}."]
    why = "The candidate already holds" if state.holder == candidate.version else "No version holds"
    return [f"{why} the alias, so only the absolute checks apply."]
