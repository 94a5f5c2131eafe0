"""The checks that a candidate faces on its own."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlflow_conformal.alerts import Alert
from mlflow_conformal.gating.check import Check, blocks, rule_on, to_accept
from mlflow_conformal.gating.groups import group_name, promise_checks
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.stats.metrics.labelling import scarce_classes, unlabelled_classes
from mlflow_conformal.stats.metrics.margins import FEWEST_ROWS, Days, Estimate, round_up, rows_to_show
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.overlap import COPIES_THAT_MATTER, Overlap
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.swings import FEWEST_DAYS
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.text import counted, number

_RECALIBRATE = "Calibrate it on recent rows, and gate the new version on others."
_BY_GROUP = "To cover each group, calibrate it with --method mondrian{by}."
_ROWS_BEYOND_LUCK = 100
_TOO_MANY_MORE = 5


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
    if not reference.promise.decides:
        yield _informative(summary, days, reference, policy)
    if policy.min_coverage is not None:
        yield _coverage("min_coverage", overall, reference, policy.min_coverage, "min_coverage")
    for name, what, most in (
        ("width", reference.promise.cost, policy.max_width),
        ("brier", "Brier score", policy.max_brier),
    ):
        if most is not None:
            values = getattr(summary, name)
            yield _mean_within(f"max_{name}", f"The {what}", days.mean(name, values, reference), values, most)


def coverage_limit(reference: Reference, policy: Policy) -> float:
    assert policy.coverage_margin is not None
    return round(1 - reference.alpha - policy.coverage_margin, 12)


def too_few(name: str, rows: int, what: str) -> Check:
    """Return the check of a mean that has no interval."""
    if rows >= FEWEST_ROWS:
        return Check(name, "fail", f"{what} is too large to compute. Check the model's output.", rows=rows)
    return Check(
        name,
        "insufficient",
        f"{what} rests on only {counted(rows, 'row')}.",
        rows=rows,
        rows_needed=FEWEST_ROWS,
    )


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
    total, before, least = summary.labels, reference.summary, policy.min_label_share
    if not total.labelled:
        return
    share, skewed = total.labelled_weight / total.weight, scarce_classes(before, summary, by=0.1)
    if share < least:
        found = f"Only {total.labelled:,} of {total.rows:,} rows have a label, and they may be the easy ones."
        remedy = (
            "Wait for more labels, or end the rows earlier with --until. If they are a random sample, lower"
        )
        message = f"{found} {remedy} --min-label-share."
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
    if policy.by_class:
        groups |= {
            group_name({"class": name}): (summary.by_class.get(name, Tally()), "")
            for name in reference.classes
        }
    for column in policy.segment:
        seen = summary.by_segment.get(column, {})
        # A value that calibration saw and these rows lack is untested, which is not a pass.
        values = sorted({*seen, *reference.summary.by_segment.get(column, {})})
        groups |= {
            group_name({column: value}): (seen.get(value, Tally()), f" --by {shlex.quote(column)}")
            for value in values
        }
        if not values:
            yield Check(f"coverage[{column}]", "insufficient", f"No row has a value of {column!r}.", rows=0)
    limit = round(reference.target - policy.segment_margin, 12)
    for name, (tally, by) in groups.items():
        estimate = days.rate(name, *tally.evidence, reference)
        remedy = (
            _BY_GROUP.format(by=by) if reference.promise.is_quantile else "It needs a model for each group."
        )
        check = _coverage(name, estimate, reference, limit, "segment_margin", remedy)
        if check.rows_needed and tally.labelled:
            check = replace(check, rows_needed=round_up(check.rows_needed * summary.total.size / tally.size))
        yield check


def _informative(summary: Summary, days: Days, reference: Reference, policy: Policy) -> Check:
    name, rows = "informative", summary.total.rows
    if not rows:
        return too_few(name, 0, "Width")
    if reference.task == "regression":
        unbounded = summary.counts.get("unbounded", 0)
        message = "Every interval is finite."
        if unbounded:
            message = f"{unbounded:,} of {rows:,} intervals are infinite. Calibrate on more rows."
        ruled = Check(name, "fail" if unbounded else "pass", message, unbounded / rows, rows=rows)
        return replace(ruled, limit=0.0, bound="at most")
    full, total = summary.by_set_size.get(str(len(reference.classes)), Tally()), summary.total
    estimate = days.rate(name, *total.evidence_of_share(full), None)
    assert estimate is not None and policy.max_full_share is not None
    finding = f"The candidate's set holds every class, and so says nothing, on {estimate.value:.1%} of rows."
    remedy = (
        f"It needs a better model, or a larger alpha. {to_accept('max_full_share', estimate.high, below=1)}"
    )
    return rule_on(name, estimate, "at most", policy.max_full_share, finding, remedy)


def _mean_within(name: str, what: str, estimate: Estimate | None, values: Moments, limit: float) -> Check:
    if estimate is None:
        return replace(too_few(name, values.count, what), limit=limit, bound="at most")
    finding, remedy = f"{what} is {number(estimate.value)}.", to_accept(name, estimate.high)
    return rule_on(name, estimate, "at most", limit, finding, f"It needs a better model. {remedy}")
