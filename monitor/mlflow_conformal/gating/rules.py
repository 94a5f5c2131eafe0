"""The checks that a candidate faces, on its own and against the incumbent."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlflow_conformal.alerts import Alert
from mlflow_conformal.gating.checks import (
    IMPROVEMENT,
    Check,
    blocks,
    figure,
    group_name,
    promise_checks,
    rule_on,
    to_accept,
)
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.options.versions import Policy
from mlflow_conformal.spellings import fold
from mlflow_conformal.stats.metrics.margins import (
    FEWEST_DAYS,
    FEWEST_ROWS,
    Comparison,
    Days,
    Estimate,
    round_up,
    rows_to_show,
)
from mlflow_conformal.stats.metrics.overlap import COPIES_THAT_MATTER, Overlap
from mlflow_conformal.stats.metrics.summary import Reference, Summary, scarce_classes, unlabelled_classes
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Task
from mlflow_conformal.text import counted, number, percent

_RECALIBRATE = "Calibrate it on recent rows, and gate the new version on others."
_BY_GROUP = "To cover each group, calibrate it with --method mondrian"
_ROWS_BEYOND_LUCK = 100
_TOO_MANY_MORE = 5
_SIZES: dict[Task, dict[str, str]] = {
    "binary": {"width": "The mean width", "set_size": "The mean set size"},
    "multiclass": {"width": "The mean set size"},
    "regression": {"width": "The mean width"},
}
# As a share of the coverage margin. Of two nested intervals the wider always gains, if only by luck.
_LEAST_GAIN = 1 / 3
# A margin is a share of the incumbent's figure, or of these where that is smaller: near zero, the luck
# of calibration alone doubles a binary model's width, and a few rows double a Brier score.
_LEAST_BINARY_WIDTH = 0.5
_LEAST_SHARE_OF_BASE_BRIER = 0.1
_NEEDS_ROWS = "The incumbent is short of its target, and a history cannot show its cost there. Gate on rows."


def absolute_checks(summary: Summary, days: Days, spec: Calibration, policy: Policy) -> Iterator[Check]:
    """Yield the checks of coverage, of whole and informative evidence, and of the policy's own limits."""
    reference, total = spec.reference, summary.total
    overall = days.rate("coverage", *total.evidence, reference)
    limit, target = coverage_limit(reference, policy), reference.target
    yield _enough_rows(_coverage("coverage", overall, reference, limit, "coverage_margin"), policy)
    yield from _labels(summary, reference, policy)
    yield from _group_checks(summary, days, reference, policy)
    # An improvement is known to miss its target, so its groups are held to what it covers in all.
    owed = min(target, overall.value) if overall and policy.accept_improvement else target
    yield from promise_checks(days, spec, owed, policy)
    if reference.promise.is_quantile:
        yield _informative(summary, days, reference, policy)
    if policy.min_coverage is not None:
        yield _coverage("min_coverage", overall, reference, policy.min_coverage, "min_coverage")
    for figured, what in (("width", reference.promise.cost), ("brier", "Brier score")):
        name, values = f"max_{figured}", getattr(summary, figured)
        if (most := getattr(policy, name)) is None:
            continue
        if mean := days.mean(figured, values, reference):
            finding, accept = f"The {what} is {number(mean.value)}.", to_accept(name, mean.high)
            yield rule_on(name, mean, "at most", most, finding, f"It needs a better model. {accept}")
        else:
            yield replace(too_few(name, values.count, f"The {what}"), limit=most, bound="at most")


def coverage_limit(reference: Reference, policy: Policy) -> float:
    assert policy.coverage_margin is not None
    return round(1 - reference.alpha - policy.coverage_margin, 12)


def too_few(name: str, rows: int, what: str) -> Check:
    """Return the check of a mean that has no interval."""
    if rows >= FEWEST_ROWS:
        return Check(name, "fail", f"{what} is too large to compute. Check the model's output.", rows=rows)
    message = f"{what} rests on only {counted(rows, 'row')}."
    return Check(name, "insufficient", message, rows=rows, rows_needed=FEWEST_ROWS)


def leakage_check(overlap: Overlap, kind: str) -> Check:
    found = f"{overlap.share:.1%} of the rows equal a {kind} row"
    if overlap.leaked:
        message = f"{found}, which chance does not explain. Gate on rows that {kind} did not use."
        return Check("leakage", "fail", message, overlap.share)
    if overlap.share:
        return Check("leakage", "pass", f"{found}, as natural duplicates can.", overlap.share)
    return Check("leakage", "pass", f"No row equals a {kind} row.", 0.0)


def repeats_check(copies: float) -> list[Check]:
    if copies < COPIES_THAT_MATTER:
        return []
    message = f"Rows repeat about {copies:.1f} times, which makes every interval too narrow. Drop the copies."
    return [Check("repeats", "insufficient", message, copies, limit=COPIES_THAT_MATTER, bound="at most")]


def alerts_check(firing: Sequence[Alert]) -> Check:
    critical = [alert for alert in firing if alert.severity == "critical"]
    message = (
        f"A critical alert is firing on the candidate, and must end before it can pass. {critical[0].message}"
        if critical
        else "No critical alert is firing."
    )
    return Check("alerts", "fail" if critical else "pass", message, len(critical), limit=0, bound="at most")


def independence_notes(days: Days, reference: Reference) -> list[str]:
    """Say where the intervals cannot allow for days that swing."""
    known = max(days.count("coverage"), len(reference.by_day.rows) if reference.by_day else 0)
    if not days.count("coverage"):
        return ["The rows have no times, so the intervals take them for independent. Name any with --time."]
    few = f"Under {FEWEST_DAYS} days cannot show how far days swing, so the intervals may be too narrow."
    return [few] if known < FEWEST_DAYS and reference.day_correlation is None else []


def _labels(summary: Summary, reference: Reference, policy: Policy) -> Iterator[Check]:
    """Rows whose labels come first, or whose class is common, are often the easy ones."""
    before, least, promise = reference.summary, policy.min_label_share, reference.promise
    if not summary.labels.labelled:
        return
    # A decision's misses all lie on one side of its threshold, so that side needs its labels too.
    size, side = ("0", "rows not acted on") if promise.is_quantile else ("1", "rows acted on")
    parts = {"rows": summary.labels, side: summary.by_set_size.get(size) if promise.decides else None}
    shares = [(each.label_share, rows, each) for rows, each in parts.items() if each]
    (share, rows, total), skewed = min(shares), scarce_classes(before, summary, by=0.1)
    if share < least:
        message = (
            f"Only {total.labelled:,} of {total.rows:,} {rows} have a label, and they may be the easy ones. "
            "Wait for more labels, or end the rows earlier with --until. If they are a random sample, lower "
            "--min-label-share."
        )
        yield Check("labels", "insufficient", message, share, limit=least, bound="at least")
    elif lacking := sorted(scarce_classes(before, summary) | (unlabelled_classes(before, summary) & skewed)):
        message = (
            f"The labels hold far less of {', '.join(map(repr, lacking[:8]))} than calibration saw, so they "
            "cannot speak for the model. Wait for those labels, or gate on rows with every class. If the mix "
            "has changed for good, calibrate on recent rows."
        )
        yield Check("labels", "insufficient", message)


def _coverage(
    name: str,
    estimate: Estimate | None,
    reference: Reference,
    limit: float,
    setting: str,
    remedy: str = _RECALIBRATE,
) -> Check:
    target, promise = reference.target, reference.promise
    spread = math.sqrt(target * (1 - target) * (estimate.effect if estimate else 1))
    if_sound = round_up(rows_to_show(abs(target - limit), spread)) or FEWEST_ROWS
    if estimate is None:
        none = f"There is no {promise.row}." if promise.decides else "No row has a label."
        unknown = Check(name, "insufficient", none, rows=0, rows_needed=if_sound)
        return replace(unknown, limit=limit, bound="at least")
    if setting == "min_coverage":
        remedy = f"Calibrate it on recent rows, at an alpha below {1 - limit:.6g}."
        accept = to_accept(setting, estimate.low, down=True)
    else:
        accept = to_accept(setting, target - estimate.low, below=target)
    # Very few rows or days say less about the true coverage than the model's promise does.
    may_be_sound = estimate.low <= target <= estimate.high and limit < target and estimate.rows < if_sound / 2
    may_be_luck = estimate.value > limit or bool(estimate.days) or estimate.rows < _ROWS_BEYOND_LUCK
    rows = f"on {counted(estimate.rows, promise.row)}" if promise.decides else f"of {estimate.rows:,} rows"
    finding = f"The candidate {promise.verb()} {estimate.value:.1%} {rows}."
    needed = if_sound if may_be_sound and may_be_luck else None
    check = rule_on(name, estimate, "at least", limit, finding, f"{remedy} {accept}", rows_if_sound=needed)
    if estimate.high < target and (check.rows_needed or 0) > _TOO_MANY_MORE * estimate.rows:
        quicker = "It is short of its target, and calibrating it on more or later rows may mend that."
        return replace(check, message=f"{check.message} {quicker}")
    return check


def _enough_rows(check: Check, policy: Policy) -> Check:
    if blocks(check) or (check.rows or 0) >= policy.min_rows:
        return check
    return replace(
        check,
        decision="insufficient",
        message=f"{check.message} The policy's min_rows asks for {policy.min_rows:,} rows.",
        rows_needed=max(check.rows_needed or 0, policy.min_rows),
    )


def _group_checks(summary: Summary, days: Days, reference: Reference, policy: Policy) -> Iterator[Check]:
    assert policy.segment_margin is not None
    groups: dict[str, tuple[Tally, str]] = {}
    for name in reference.classes if policy.by_class else ():
        groups[group_name({"class": name})] = summary.by_class.get(name, Tally()), ""
    for column in policy.segment:
        seen = summary.by_segment.get(column, {})
        # A value that calibration saw and these rows lack is untested, which is not a pass.
        values = sorted({*seen, *reference.summary.by_segment.get(column, {})})
        for value in values:
            groups[group_name({column: value})] = seen.get(value, Tally()), f" --by {shlex.quote(column)}"
        if not values:
            yield Check(f"coverage[{column}]", "insufficient", f"No row has a value of {column!r}.", rows=0)
    limit = round(reference.target - policy.segment_margin, 12)
    for name, (tally, by) in groups.items():
        estimate = days.rate(name, *tally.evidence, reference)
        remedy = f"{_BY_GROUP}{by}." if reference.promise.is_quantile else "It needs a model for each group."
        check = _coverage(name, estimate, reference, limit, "segment_margin", remedy)
        if check.rows_needed and tally.labelled:
            check = replace(check, rows_needed=round_up(check.rows_needed * summary.total.size / tally.size))
        yield check


def _informative(summary: Summary, days: Days, reference: Reference, policy: Policy) -> Check:
    """Refuse a promise that is kept by answers which cannot miss."""
    name, rows = "informative", summary.total.rows
    if reference.task == "regression" and rows:
        unbounded = summary.counts.get("unbounded", 0)
        message = "Every interval is finite."
        if unbounded:
            message = f"{unbounded:,} of {rows:,} intervals are infinite. Calibrate on more rows."
        ruled = Check(name, "fail" if unbounded else "pass", message, unbounded / rows, rows=rows)
        return replace(ruled, limit=0.0, bound="at most")
    if reference.promise.decides:
        # Where most rows are positive a good model acts on most, so only the others tell.
        acted, labels = summary.by_set_size.get("1", Tally()), summary.labels
        needless = acted.labelled_weight * (1 - (acted.coverage or 0.0))
        others, unit = labels.labelled_weight - summary.total.labelled_weight, labels.moments.unit
        estimate = days.rate("width", min(needless, others) / unit, others / unit, None)
        finding = "The candidate acts on {:.1%} of the rows that are not positive."
    else:
        full = summary.by_set_size.get(str(len(reference.classes)), Tally())
        estimate = days.rate(name, *summary.total.evidence_of_share(full), None)
        finding = "The candidate's set holds every class, and so says nothing, on {:.1%} of rows."
    if estimate is None:
        return too_few(name, 0, "The share of answers that say nothing")
    assert policy.max_full_share is not None
    accept = to_accept("max_full_share", estimate.high, below=1)
    remedy = f"It needs a better model, or a larger alpha. {accept}"
    return rule_on(name, estimate, "at most", policy.max_full_share, finding.format(estimate.value), remedy)


def cannot_compare(reason: str) -> Check:
    message = f"{reason} Or gate on the absolute checks alone, with compare=False (--no-compare)."
    return Check("incumbent", "fail", message)


def mismatch(candidate: Reference, incumbent: Reference) -> str | None:
    """Return why two models do not answer the same question, if they do not."""
    remedy = "Register the candidate under a name of its own."
    if candidate.task != incumbent.task:
        return f"The incumbent's task is {incumbent.task} and the candidate's {candidate.task}. {remedy}"
    if different := set(map(fold, candidate.classes)) ^ set(map(fold, incumbent.classes)):
        return f"Only one of the two models has the classes {sorted(different)[:8]}. {remedy}"
    if fold(ours := _promised(candidate)) != fold(theirs := _promised(incumbent)):
        return f"The incumbent's promise is {theirs} and the candidate's {ours}. {remedy}"
    return None


def _promised(reference: Reference) -> str:
    name, positive = reference.promise.name, reference.promise.positive
    return name if positive is None else f"{name} for {reference.classes[positive]!r}"


def target_checks(candidate: Reference, incumbent: Reference, policy: Policy) -> Iterator[Check]:
    """Refuse a weaker promise than the incumbent's, unless the policy states what coverage it wants."""
    if candidate.alpha > incumbent.alpha and policy.min_coverage is None:
        ours, theirs = candidate.target, incumbent.target
        message = (
            f"The candidate promises {ours:.1%} {candidate.promise.rate} and the incumbent {theirs:.1%}. "
            f"Calibrate it at alpha={incumbent.alpha:g}, or accept less by setting min_coverage."
        )
        yield Check("target", "fail", message, ours, limit=theirs, bound="at least")


def relative_checks(
    comparison: Comparison, summary: Summary, reference: Reference, policy: Policy, *, on_rows: bool
) -> Iterator[Check]:
    """Yield the checks of cost and of a proper score. A history has the incumbent only as it was served."""
    promise, covers = reference.promise, comparison["coverage"].incumbent.mean
    sizes = {"act_share": f"The {promise.cost}"} if promise.decides else _SIZES[reference.task]
    least = _LEAST_BINARY_WIDTH if reference.task == "binary" and not promise.decides else 0.0
    # A prediction that leans towards its bound is near it, and no better for that.
    for name, what in () if promise.side else sizes.items():
        check = _no_worse(name, what, comparison, reference, "width_margin", policy, least)
        # An incumbent that is short is cheap for that reason alone, so only a pass is sure.
        is_sure = on_rows or covers >= reference.target or check.decision == "pass"
        yield check if is_sure else Check(name, "insufficient", _NEEDS_ROWS, check.value)
    if reference.task != "regression":
        least = _LEAST_SHARE_OF_BASE_BRIER * _base_rate_brier(summary, reference)
        yield _no_worse("brier", "The Brier score", comparison, reference, "brier_margin", policy, least)
    elif promise.side and not on_rows and covers < coverage_limit(reference, policy):
        # Its misses spoil its score, which a bound that is far too loose would then beat.
        yield Check("interval_score", "insufficient", _NEEDS_ROWS)
    elif promise.side or not on_rows:
        what = "The interval score"
        yield _no_worse("interval_score", what, comparison, reference, "width_margin", policy, 0.0)


def fair_coverage(ours: Estimate, theirs: float, reference: Reference) -> float:
    """Return the coverage at which the incumbent's width counts: the target.

    On easy rows a sound candidate covers more, and would look wide. So the incumbent follows it up, as far as
    luck or the incumbent's own coverage explains that.
    """
    target = reference.target
    if not reference.promise.is_quantile:
        # A sound threshold lies above its target, but seldom by more than half of alpha.
        return theirs if theirs >= target else max(target, min(ours.high, 1 - reference.alpha / 2))
    return max(target, min(ours.value, max(theirs, target + ours.value - ours.low)))


def improvement_check(
    served: Comparison, reference: Reference, incumbent: Reference, policy: Policy
) -> Check:
    """Ask that the candidate surely covers more than an incumbent that is past its margin."""
    assert policy.coverage_margin is not None
    contrast = served["coverage"]
    gain = served.days.mean("coverage", contrast.difference, reference)
    if gain is None or gain.rows < policy.min_rows:
        return Check(IMPROVEMENT, "insufficient", "So few rows cannot show an improvement.")
    found = f"The incumbent {reference.promise.verb()} {contrast.incumbent.mean:.1%}"
    if contrast.incumbent.mean >= min(coverage_limit(each, policy) for each in (reference, incumbent)):
        return Check(IMPROVEMENT, "fail", f"{found}, which is within its margin, so no improvement can pass.")
    finding = f"{found}, and the candidate differs by {figure(IMPROVEMENT, gain.value)}."
    return rule_on(IMPROVEMENT, gain, "at least", policy.coverage_margin * _LEAST_GAIN, finding)


def with_improvement(checks: Sequence[Check], reference: Reference, policy: Policy) -> list[Check]:
    """Let a shown improvement stand in for the check of coverage. One that is not shown decides nothing."""
    named = {check.name: check for check in checks}
    coverage, improvement = named["coverage"], named.pop(IMPROVEMENT, None)
    if improvement is None or coverage.decision == "pass":
        return list(named.values())
    is_shown = improvement.decision == "pass"
    if is_shown and policy.accept_improvement:
        why = (
            f"The candidate {reference.promise.verb()} {coverage.value:.1%}, and its 95% interval reaches "
            f"below the limit of {coverage.limit:.1%}, but --accept-improvement lets that pass."
        )
        waived = Check(
            "coverage", "pass", why, coverage.value, coverage.low, coverage.high, rows=coverage.rows
        )
        named |= {"coverage": waived, IMPROVEMENT: improvement}
    elif is_shown:
        hint = "It is surely better than the incumbent, so --accept-improvement would let this check pass."
        named["coverage"] = replace(coverage, message=f"{coverage.message} {hint}")
    elif policy.accept_improvement:
        named["coverage"] = replace(coverage, message=f"{coverage.message} {improvement.message}")
    return list(named.values())


def _no_worse(
    name: str, what: str, both: Comparison, reference: Reference, setting: str, policy: Policy, least: float
) -> Check:
    figured, spell = ("width", percent) if name == "act_share" else (name, number)
    ours, theirs = both[figured].candidate, both[figured].incumbent
    if (excess := both.days.mean(figured, both[figured].difference, reference)) is None:
        return too_few(name, min(ours.count, theirs.count), what)
    scale = max(theirs.mean, least)
    finding = (
        f"{what} is {spell(ours.mean)} against the incumbent's {spell(theirs.mean)}, "
        f"a difference of {figure(name, excess.value)}."
    )
    # Precision and accuracy are bought by acting on fewer rows.
    wants_more = name == "act_share" and not reference.promise.is_quantile
    accept = to_accept(setting, (-excess.low if wants_more else excess.high) / scale) if scale else ""
    # Equal models differ by rounding, which a margin of zero must not count against the candidate.
    allowed = max(getattr(policy, setting) * scale, 1e-9 * theirs.mean)
    remedy = f"It needs a better model. {accept}"
    if wants_more:
        return rule_on(name, excess, "at least", -allowed, finding, remedy)
    return rule_on(name, excess, "at most", allowed, finding, remedy)


def _base_rate_brier(summary: Summary, reference: Reference) -> float:
    counts = [tally.weight for tally in summary.by_class.values()]
    impurity = 1 - sum(count**2 for count in counts) / sum(counts) ** 2 if sum(counts) else 0.0
    return impurity / 2 if reference.task == "binary" else impurity
