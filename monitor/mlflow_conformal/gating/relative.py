"""The checks of a candidate against the incumbent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mlflow_conformal.gating.absolute import coverage_limit, too_few
from mlflow_conformal.gating.check import IMPROVEMENT, Check, figure, overall, rule_on, to_accept
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.spellings import fold
from mlflow_conformal.stats.arrays import Task
from mlflow_conformal.stats.metrics.comparison import Comparison, Contrast, Loss
from mlflow_conformal.stats.metrics.margins import estimate_rate
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.text import number

_SIZES: dict[Task, dict[Loss, str]] = {
    "binary": {"width": "The mean width", "set_size": "The mean set size"},
    "multiclass": {"width": "The mean set size"},
    "regression": {"width": "The mean width"},
}
_NO_ROWS = Contrast(Moments(), Moments())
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
    return None


def target_checks(candidate: Reference, incumbent: Reference, policy: Policy) -> Iterator[Check]:
    """Refuse a weaker promise than the incumbent's, unless the policy states what coverage it wants."""
    if candidate.alpha > incumbent.alpha and policy.min_coverage is None:
        ours, theirs = (round(1 - each.alpha, 12) for each in (candidate, incumbent))
        message = (
            f"The candidate promises {ours:.1%} coverage and the incumbent {theirs:.1%}. Calibrate it at "
            f"alpha={incumbent.alpha:g}, or accept less by setting min_coverage."
        )
        yield Check("target", "fail", message, ours, limit=theirs, bound="at least")


def relative_checks(
    comparison: Comparison,
    summary: Summary,
    reference: Reference,
    policy: Policy,
    compare_at: Callable[[float], Comparison | None] | None = None,
) -> Iterator[Check]:
    """Yield the checks of width and Brier score. ``compare_at`` measures the incumbent at another alpha."""
    improvement = _improvement(summary.total, comparison.incumbent, reference, policy)
    if policy.accept_improvement:
        yield improvement
    elif improvement.decision == "pass" and (improvement.low or 0) < coverage_limit(reference, policy):
        hint = (
            f"It is surely better than the incumbent's {comparison.incumbent.coverage:.1%}, so "
            "--accept-improvement would also let this check pass."
        )
        yield replace(improvement, decision="insufficient", message=hint)
    yield from _width_checks(comparison, reference, policy, compare_at)
    if reference.task != "regression":
        least = _LEAST_SHARE_OF_BASE_BRIER * _base_rate_brier(summary, reference)
        contrast = comparison.losses.get("brier", _NO_ROWS)
        yield _no_worse("brier", "The Brier score", contrast, "brier_margin", policy, least)


def with_improvement(checks: Sequence[Check]) -> list[Check]:
    """Let a shown improvement stand in for the check of coverage. One that is not shown decides nothing."""
    named = {check.name: check for check in checks}
    coverage, improvement = named["coverage"], named.get(IMPROVEMENT)
    if improvement is None or coverage.decision == "pass":
        return [check for check in checks if check is not improvement]
    if improvement.decision == "pass":
        why = (
            f"The candidate covers {coverage.value:.1%}, and its 95% interval reaches below the limit of "
            f"{coverage.limit:.1%}, but --accept-improvement lets that pass."
        )
        changed = [_waived(coverage, why), improvement]
    else:
        changed = [replace(coverage, message=f"{coverage.message} {improvement.message}")]
    others = (check for check in checks if check is not improvement)
    return [each for check in others for each in (changed if check is coverage else [check])]


def _improvement(ours: Tally, theirs: Tally, reference: Reference, policy: Policy) -> Check:
    """Ask that the two 95% intervals lie apart. A paired test would count the least gain as sure."""
    estimate, rival = (estimate_rate(*each.evidence) for each in (ours, theirs))
    if estimate is None or rival is None or min(estimate.rows, rival.rows) < policy.min_rows:
        return Check(IMPROVEMENT, "insufficient", "So few rows cannot show an improvement.")
    found = f"The incumbent covers {rival.value:.1%}"
    if rival.at_least(coverage_limit(reference, policy)) != "fail":
        return Check(IMPROVEMENT, "fail", f"{found} and is not shown to fail, so no improvement can pass.")
    finding = f"{found}, and an improvement must lie wholly above the incumbent's 95% interval."
    return rule_on(IMPROVEMENT, estimate, "at least", rival.high, finding)


def _width_checks(
    comparison: Comparison,
    reference: Reference,
    policy: Policy,
    compare_at: Callable[[float], Comparison | None] | None,
) -> list[Check]:
    checks = _sizes(comparison, reference, policy)
    if comparison.unbounded:
        return [
            _waived(each, "This passes, since the incumbent gives infinite intervals.") for each in checks
        ]
    coverage = comparison.incumbent.coverage
    if coverage is None or comparison.incumbent.interval[1] >= 1 - reference.alpha:
        return checks
    if coverage < coverage_limit(reference, policy):
        why = (
            f"This passes, since the incumbent covers only {coverage:.1%}. Answers that miss so often are "
            "too narrow to compare with."
        )
        return [each if each.decision == "pass" else _waived(each, why) for each in checks]
    # Short, but within the margin: it is held to the width at which it would reach the target.
    alpha = round(reference.alpha**2 / (1 - coverage), 6)
    if overall(checks) == "pass" or not (widened := compare_at and compare_at(alpha)):
        return checks
    why = f"The incumbent covers {coverage:.1%}, so it was widened to alpha={alpha:.3g} first."
    return [replace(each, message=f"{why} {each.message}") for each in _sizes(widened, reference, policy)]


def _sizes(comparison: Comparison, reference: Reference, policy: Policy) -> list[Check]:
    least = _LEAST_BINARY_WIDTH if reference.task == "binary" else 0.0
    return [
        _no_worse(loss, what, comparison.losses.get(loss, _NO_ROWS), "width_margin", policy, least)
        for loss, what in _SIZES[reference.task].items()
    ]


def _waived(check: Check, why: str) -> Check:
    return replace(check, decision="pass", message=why, limit=None, bound=None, rows_needed=None)


def _no_worse(name: str, what: str, contrast: Contrast, setting: str, policy: Policy, least: float) -> Check:
    ours, theirs = contrast.candidate, contrast.incumbent
    if (excess := contrast.excess) is None:
        return too_few(name, min(ours.count, theirs.count), what)
    scale = max(theirs.mean, least)
    finding = (
        f"{what} is {number(ours.mean)} against the incumbent's {number(theirs.mean)}, "
        f"a difference of {figure(name, excess.value)}."
    )
    accept = to_accept(setting, excess.high / scale) if scale else ""
    # Equal models differ by rounding, which a margin of zero must not count against the candidate.
    allowed = max(getattr(policy, setting) * scale, 1e-9 * theirs.mean)
    return rule_on(name, excess, "at most", allowed, finding, f"It needs a better model. {accept}")


def _base_rate_brier(summary: Summary, reference: Reference) -> float:
    counts = [tally.labelled_weight for tally in summary.by_class.values()]
    impurity = 1 - sum(count**2 for count in counts) / sum(counts) ** 2 if sum(counts) else 0.0
    return impurity / 2 if reference.task == "binary" else impurity
