"""The gate's evidence from a shadow deployment: what the monitor recorded of each version."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial

from mlflow_conformal.durations import parse_duration
from mlflow_conformal.gating.absolute import absolute_checks
from mlflow_conformal.gating.check import Check
from mlflow_conformal.gating.decision import Examination
from mlflow_conformal.gating.evidence import MonitoringEvidence, monitoring_evidence
from mlflow_conformal.gating.groups import figures_of
from mlflow_conformal.gating.relative import (
    cannot_compare,
    improvement_check,
    mismatch,
    relative_checks,
    target_checks,
)
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.model_schema import SUMMARY
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.stats.metrics.comparison import Comparison, compare_summaries
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.margins import Days
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.text import counted, describe_duration


def examine_history(
    candidate: tuple[ModelRef, Calibration],
    incumbent: tuple[ModelRef, Calibration] | str | None,
    *,
    stream: str | None,
    policy: Policy,
) -> Examination:
    """Check a candidate on its latest settled windows. ``incumbent`` may say why it cannot be loaded."""
    evidence_of = partial(
        monitoring_evidence, stream=stream, windows=policy.windows, min_rows=policy.min_rows
    )
    evidence, reference = evidence_of(*candidate), candidate[1].reference
    summary = evidence.summary if evidence else Summary()
    checks = [_history_check("history", "candidate", evidence, policy)]
    by_day = evidence.by_day if evidence else {}
    days = sum((Days.of_one(day, figures_of(each, reference)) for day, each in by_day.items()), Days())
    checks += absolute_checks(summary, days, candidate[1], policy)
    if isinstance(incumbent, str):
        checks.append(cannot_compare(incumbent))
    elif incumbent is not None:
        checks += _against(
            summary, by_day, reference, evidence_of(*incumbent), incumbent[1].reference, policy
        )
    source = f"monitoring run {evidence.run_id}" if evidence else "monitoring history"
    return Examination(tuple(checks), source, _digest(summary), Report(summary, reference))


def _digest(summary: Summary) -> str:
    content = SUMMARY.dump(summary) | {"format_version": 2}
    # Records hold this hash, so it keeps the number that it was first made with: none without weights.
    if summary.total.weights is None:
        del content["format_version"]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _against(
    summary: Summary,
    by_day: Mapping[int | None, Summary],
    reference: Reference,
    evidence: MonitoringEvidence | None,
    incumbent: Reference,
    policy: Policy,
) -> list[Check]:
    if reason := mismatch(reference, incumbent):
        return [cannot_compare(reason)]
    if reference.alpha != incumbent.alpha:
        reason = f"The histories are at alpha={reference.alpha:g} and {incumbent.alpha:g}. Gate on rows."
        return [*target_checks(reference, incumbent, policy), cannot_compare(reason)]
    history = _history_check("incumbent_history", "incumbent", evidence, policy)
    if evidence is None or history.decision != "pass":
        return [history]
    theirs = evidence.by_day
    if not (shared := [compare_summaries(by_day[day], theirs[day], day) for day in by_day if day in theirs]):
        message = "The two histories share no day. Monitor both versions on the same days, or gate on rows."
        return [Check(history.name, "insufficient", message)]
    both = sum(shared, Comparison())
    improvement = improvement_check(both, reference, incumbent, policy)
    return [history, improvement, *relative_checks(both, summary, reference, policy, on_rows=False)]


def _history_check(name: str, who: str, evidence: MonitoringEvidence | None, policy: Policy) -> Check:
    reused = evidence.reused if evidence else 0
    apart = f", apart from {counted(reused, 'window')} up to its calibration rows" if reused else ""
    if evidence is None or evidence.until is None:
        message = f"The {who} has no settled labels{apart}. Monitor it, or gate on rows."
        return Check(name, "insufficient", message)
    allowed = parse_duration(policy.max_age, "max_age")
    age = datetime.now(UTC) - evidence.until
    windows = counted(evidence.windows, "window")
    windows += f"{apart}," if apart else ""
    found = f"The newest labels in the {who}'s {windows} date from {evidence.until:%Y-%m-%d}"
    if age > allowed:
        message = f"{found}, over {describe_duration(allowed)} ago. Monitor newer rows, or raise max_age."
    else:
        message = f"{found}."
    if evidence.excluded:
        message += f" {counted(evidence.excluded, 'window')} on excluded days did not count."
    return Check(
        name,
        "insufficient" if age > allowed else "pass",
        message,
        round(age.total_seconds() / 86_400, 2),
        limit=allowed.total_seconds() / 86_400,
        bound="at most",
        rows=evidence.summary.total.labelled,
    )
