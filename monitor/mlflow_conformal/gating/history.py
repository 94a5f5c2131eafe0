"""The gate's evidence from monitoring history, such as that of a shadow deployment."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import takewhile

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.gating import rules
from mlflow_conformal.gating.checks import Check, figures_of
from mlflow_conformal.gating.decision import Examination
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.log_layout import with_set_size_as_width
from mlflow_conformal.model.model_schema import SUMMARY
from mlflow_conformal.options.versions import Policy
from mlflow_conformal.series.state import latest_records
from mlflow_conformal.spellings import parse_duration
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.margins import Comparison, Days, compare_summaries
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.store.series_runs import generations, whole_series
from mlflow_conformal.text import counted, describe_duration


@dataclass(frozen=True)
class Evidence:
    """A stream's latest settled ``windows``, summed by the day that they start on (None without times).

    Enough of its labels are from ``until`` or later.
    ``reused`` counts the windows left out: the last that holds calibration rows, and those before it.
    ``excluded`` counts those that were passed over for being on excluded days.
    """

    by_day: Mapping[int | None, Summary]
    windows: int = 0
    until: datetime | None = None
    source: str = "monitoring history"
    reused: int = 0
    excluded: int = 0

    @cached_property
    def summary(self) -> Summary:
        return sum(self.by_day.values(), Summary())


def _evidence(ref: ModelRef, spec: Calibration, stream: str | None, policy: Policy) -> Evidence:
    """Return a stream's evidence, as old as its newest ``min_rows`` labels; empty if it has no history."""
    found = generations(ref, stream or names.DEFAULT_STREAM)
    if not found or (commits := CommitLog(found[-1])).head is None:
        return Evidence({})
    if commits.state and (alpha := commits.state.definition.alpha) != spec.alpha:
        raise InputError(f"The stream {stream!r} is at alpha={alpha:g}, not {ref.title}'s own. Name another.")
    records = latest_records(commits, policy.windows + commits.counts.pending)
    judged = [each.window for each in records if each.window.settled and not each.excluded_from_alarms]
    settled = judged[-policy.windows :]
    # Rows from before the calibration rows are likely to be training rows, which leave no trace.
    # An excluded or pending window may hold calibration rows too.
    steps = (each.window.step for each in reversed(records))
    unseen = set(takewhile(lambda step: not commits.summary(step).reuses(spec.rare_rows), steps))
    fresh = [each for each in reversed(settled) if each.step in unseen]
    until, labels = None, 0.0
    for window in fresh:
        if labels < policy.min_rows and window.counted:
            until, labels = window.at, labels + window.counted
    if until and (state := commits.state):
        # Labels that take a month are new when they are due. A replay of old rows must not make them so.
        due = until + timedelta(seconds=state.label_delay_seconds)
        until = max(until, min(due, state.changed_at))
    by_day: dict[int | None, Summary] = {}
    for window in reversed(fresh):
        day = window.start.toordinal() if window.start else None
        by_day[day] = by_day.get(day, Summary()) + commits.summary(window.step).summary
    excluded = sum(each.window.state == "excluded" for each in records)
    source = f"monitoring run {found[-1].run_id}"
    return Evidence(by_day, len(fresh), until, source, len(settled) - len(fresh), excluded)


def firing_alerts(ref: ModelRef) -> tuple[Alert, ...]:
    """Return the alerts that are firing on any stream of a version."""
    states = (CommitLog(series).state for series in whole_series(ref))
    return tuple(alert for state in states if state for alert in state.firing)


def examine_history(
    candidate: ModelRef, spec: Calibration, stream: str | None, policy: Policy, incumbent: ModelRef | None
) -> Examination:
    """Check a candidate on its latest settled windows."""
    ours, reference = _evidence(candidate, spec, stream, policy), spec.reference
    checks = [_history_check("history", "candidate", ours, policy)]
    days = sum((Days.of_one(day, figures_of(each, reference)) for day, each in ours.by_day.items()), Days())
    checks += rules.absolute_checks(ours.summary, days, spec, policy)
    if incumbent and (rival := load_spec(incumbent.uri)):
        theirs = _evidence(incumbent, rival, stream, policy)
        checks += _against(ours, reference, theirs, rival.reference, policy)
    elif incumbent:
        checks.append(rules.cannot_compare(not_conformal(incumbent)))
    return Examination(tuple(checks), ours.source, _digest(ours.summary), Report(ours.summary, reference))


def not_conformal(incumbent: ModelRef) -> str:
    return (
        f"The incumbent {incumbent.uri} is not a conformal model. Wrap it with `mlflow-conformal calibrate`, "
        "and gate that version first."
    )


def _digest(summary: Summary) -> str:
    content = SUMMARY.dump(summary) | {"format_version": 2}
    # Records hold this hash, so it keeps the number that it was first made with: none without weights.
    if summary.total.weights is None:
        del content["format_version"]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _against(
    ours: Evidence, reference: Reference, theirs: Evidence, incumbent: Reference, policy: Policy
) -> list[Check]:
    if reason := rules.mismatch(reference, incumbent):
        return [rules.cannot_compare(reason)]
    if reference.alpha != incumbent.alpha:
        reason = f"The histories are at alpha={reference.alpha:g} and {incumbent.alpha:g}. Gate on rows."
        return [*rules.target_checks(reference, incumbent, policy), rules.cannot_compare(reason)]
    history = _history_check("incumbent_history", "incumbent", theirs, policy)
    if history.decision != "pass":
        return [history]
    if not (shared := [day for day in ours.by_day if day in theirs.by_day]):
        message = "The two histories share no day. Monitor both versions on the same days, or gate on rows."
        return [Check(history.name, "insufficient", message)]
    both = sum((_compare(ours.by_day[day], theirs.by_day[day], day) for day in shared), Comparison())
    improvement = rules.improvement_check(both, reference, incumbent, policy)
    relative = rules.relative_checks(both, ours.summary, reference, policy, on_rows=False)
    return [history, improvement, *relative]


def _compare(ours: Summary, theirs: Summary, day: int | None) -> Comparison:
    """Compare one day's figures, and the size of the sets, which a binary model's width does not give."""
    size = compare_summaries(with_set_size_as_width(ours), with_set_size_as_width(theirs))["width"]
    sizes = Comparison({"set_size": size}, Days.of_one(day, {"set_size": size.difference}))
    return compare_summaries(ours, theirs, day) + sizes


def _history_check(name: str, who: str, evidence: Evidence, policy: Policy) -> Check:
    reused = evidence.reused
    apart = f", apart from {counted(reused, 'window')} up to its calibration rows" if reused else ""
    if evidence.until is None:
        message = f"The {who} has no settled labels{apart}. Monitor it, or gate on rows."
        return Check(name, "insufficient", message)
    allowed = parse_duration(policy.max_age, "max_age")
    age = datetime.now(UTC) - evidence.until
    windows = counted(evidence.windows, "window")
    windows += f"{apart}," if apart else ""
    message = f"The newest labels in the {who}'s {windows} date from {evidence.until:%Y-%m-%d}"
    if age > allowed:
        message += f", over {describe_duration(allowed)} ago. Monitor newer rows, or raise max_age"
    message += "."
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
