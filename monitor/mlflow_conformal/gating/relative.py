"""The checks of a candidate against the incumbent."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlflow_conformal.gating.absolute import coverage_limit, too_few
from mlflow_conformal.gating.check import IMPROVEMENT, Check, figure, rule_on, to_accept
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.spellings import fold
from mlflow_conformal.stats.arrays import Task
from mlflow_conformal.stats.metrics.comparison import Comparison
from mlflow_conformal.stats.metrics.margins import Estimate
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.text import number, percent

_SIZES: dict[Task, dict[str, str]] = {
    "binary": {"width": "The mean width", "set_size": "The mean set size"},
    "multiclass": {"width": "The mean set size"},
    "regression": {"width": "The mean width"},
}
_SCORED: dict[Task, dict[str, str]] = {"regression": {"interval_score": "The interval score"}}
# As a share of the coverage margin. Of two nested intervals the wider always gains, if only by luck.
_LEAST_GAIN = 1 / 3
# A margin is a share of the incumbent's figure, or of these where that is smaller: near zero, the luck
# of calibration alone doubles a binary model's width, and a few rows double a Brier score.
_LEAST_BINARY_WIDTH = 0.5
_LEAST_SHARE_OF_BASE_BRIER = 0.1
_WITHOUT = "Or gate on the absolute checks alone, with compare=False (--no-compare)."


def cannot_compare(reason: str) -> Check:
    return Check("incumbent", "fail", f"{reason} {_WITHOUT}")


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
    """Yield the checks of width and Brier score. On histories, a proper score takes the place of width."""
    promise, scored = reference.promise, _SCORED.get(reference.task, {})
    sizes = _SIZES[reference.task] if on_rows else scored
    least = _LEAST_BINARY_WIDTH if reference.task == "binary" and not promise.decides else 0.0
    if promise.side:
        # A prediction that leans towards its bound is near it, and no better for that.
        sizes = scored
    elif promise.decides:
        # A history cannot say what an incumbent that is short would have had to give up.
        is_sound = on_rows or comparison["coverage"].incumbent.mean >= reference.target
        sizes = {"act_share": f"The {promise.cost}"} if is_sound else {}
    for name, what in sizes.items():
        yield _no_worse(name, what, comparison, reference, "width_margin", policy, least)
    if reference.task != "regression":
        least = _LEAST_SHARE_OF_BASE_BRIER * _base_rate_brier(summary, reference)
        yield _no_worse("brier", "The Brier score", comparison, reference, "brier_margin", policy, least)


def fair_coverage(ours: Estimate, theirs: float, reference: Reference) -> float:
    """Return the coverage at which the incumbent's width counts: the target.

    On easy rows a sound candidate covers more, and would look wide. So the incumbent follows it up, as far as
    luck or the incumbent's own coverage explains that.
    """
    target = reference.target
    if not reference.promise.is_quantile:
        # Such a threshold lies above its target, so the candidate gets the benefit of the doubt.
        return theirs if theirs >= target else max(target, ours.high)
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
    if not policy.accept_improvement:
        if improvement.decision == "pass":
            hint = (
                "It is surely better than the incumbent, so --accept-improvement would let this check pass."
            )
            named["coverage"] = replace(coverage, message=f"{coverage.message} {hint}")
    elif improvement.decision == "pass":
        why = (
            f"The candidate {reference.promise.verb()} {coverage.value:.1%}, and its 95% interval reaches "
            f"below the limit of {coverage.limit:.1%}, but --accept-improvement lets that pass."
        )
        waived = Check(
            "coverage", "pass", why, coverage.value, coverage.low, coverage.high, rows=coverage.rows
        )
        named |= {"coverage": waived, IMPROVEMENT: improvement}
    else:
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
    allowed, remedy = (
        max(getattr(policy, setting) * scale, 1e-9 * theirs.mean),
        f"It needs a better model. {accept}",
    )
    if wants_more:
        return rule_on(name, excess, "at least", -allowed, finding, remedy)
    return rule_on(name, excess, "at most", allowed, finding, remedy)


def _base_rate_brier(summary: Summary, reference: Reference) -> float:
    counts = [tally.weight for tally in summary.by_class.values()]
    impurity = 1 - sum(count**2 for count in counts) / sum(counts) ** 2 if sum(counts) else 0.0
    return impurity / 2 if reference.task == "binary" else impurity
