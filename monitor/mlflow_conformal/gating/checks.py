"""One line of a decision, the policy that it applies, and the figures of each class and group."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.thresholds import Cutoffs, Mondrian
from mlflow_conformal.options.versions import Policy
from mlflow_conformal.stats.metrics import margins
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Moments, Tally
from mlflow_conformal.stats.outcomes import Floats, Groups, Outcomes
from mlflow_conformal.text import Plain, counted, number
from mlflow_conformal.validation import parse_options, settings_in

IMPROVEMENT = "improvement"
# The checks whose figures are the candidate's less the incumbent's.
DIFFERENCES = ("width", "set_size", "act_share", "brier", "interval_score", IMPROVEMENT)
_SHARES = (
    *("coverage", "recall", "precision", "accuracy", "min_coverage", "act_share", IMPROVEMENT),
    *("groups", "informative", "labels", "leakage", "target"),
)
# The chance of refusing a sound version, for all its groups together.
_FALSE_REFUSAL = 0.025


@dataclass(frozen=True)
class Check(Plain):
    """A figure with its 95% interval, the limit that it must keep to, and the reason for the ruling.

    ``rows_needed`` estimates the labelled rows, in all, with which an insufficient check would pass. It is
    None where more rows would not get the candidate through the gate. Where days swing, the rows must
    come from more of them, and ``days_needed`` says how many.
    """

    name: str
    decision: margins.Ruling
    message: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    limit: float | None = None
    bound: Literal["at least", "at most"] | None = None
    rows: int | None = None
    rows_needed: int | None = None
    days_needed: int | None = None


def overall(checks: Iterable[Check]) -> margins.Ruling:
    rulings = {check.decision for check in checks}
    return "fail" if "fail" in rulings else "pass" if rulings == {"pass"} else "insufficient"


def rule_on(
    name: str,
    estimate: margins.Estimate,
    bound: Literal["at least", "at most"],
    limit: float,
    finding: str,
    remedy: str = "",
    *,
    rows_if_sound: int | None = None,
) -> Check:
    """Return the check of one figure, which the sentence ``finding`` states.

    The ``remedy`` is for a figure that is itself past the limit. ``rows_if_sound`` takes the place of both it
    and the estimate's own need of rows, where the figure may be mere luck.
    """
    at_least, value = bound == "at least", estimate.value
    ruling = estimate.at_least(limit) if at_least else estimate.at_most(limit)
    side, end = ("low", estimate.low) if at_least == (ruling != "fail") else ("high", estimate.high)
    digits = next((n for n in range(4) if figure(name, end, n) != figure(name, limit, n)), 0)
    whose = "the difference's" if name in DIFFERENCES else "its"
    subject = f"{side} end of {whose} 95% interval, {figure(name, end, digits)},"
    past = f"{'below' if at_least else 'above'} the limit of {figure(name, limit, digits)}"
    is_inside = value > limit if at_least else value < limit
    needed = None
    if ruling == "pass":
        reason = f"The {subject} keeps to the limit of {figure(name, limit, digits)}."
    elif ruling == "fail":
        reason = f"Even the {subject} is {past}. {remedy}"
    elif rows_if_sound or estimate.rows < margins.FEWEST_ROWS or is_inside:
        reason, needed = f"The {subject} is {past}.", rows_if_sound or estimate.rows_to_settle(limit)
    else:
        reason = f"The {subject} is {past}, and more rows like these would not pass. {remedy}"
    message = f"{finding} {reason}".strip()
    days = margins.round_up(estimate.days * needed / estimate.rows) if needed and estimate.days else None
    return Check(
        name, ruling, message, value, estimate.low, estimate.high, limit, bound, estimate.rows, needed, days
    )


def blocks(check: Check) -> bool:
    """Whether a check has failed, or would with more rows like those that it had."""
    return check.decision == "fail" or (
        check.decision == "insufficient" and check.low is not None and check.rows_needed is None
    )


def with_rows_needed(checks: Sequence[Check]) -> tuple[Check, ...]:
    """Ask for more rows or days, unless the candidate would be refused with them too."""
    if any(map(blocks, checks)):
        return tuple(replace(check, rows_needed=None, days_needed=None) for check in checks)
    return tuple(replace(check, message=check.message + _request(check)) for check in checks)


def _request(check: Check) -> str:
    if check.days_needed:
        return f" The interval allows for days that swing, so about {check.days_needed:,} days are needed."
    return f" About {check.rows_needed:,} labelled rows are needed." if check.rows_needed else ""


def figure(name: str, value: float, more_digits: int = 0) -> str:
    """Return one of a check's figures in its own unit.

    >>> figure("coverage[class=a]", 0.8812), figure("width", 2.0), figure("brier", -1e-17)
    ('88.1%', '+2', '0')
    """
    if name.partition("[")[0] in _SHARES:
        return f"{value:{'+' * (name in DIFFERENCES)}.{1 + more_digits}%}"
    # Equal models differ by rounding, which is no figure.
    value = round(value, 14) + 0.0
    text = f"{value:.{3 + more_digits}g}" if more_digits else number(value)
    return f"+{text}" if name in DIFFERENCES and value > 0 else text


def to_accept(setting: str, value: float, *, below: float = math.inf, down: bool = False) -> str:
    """Name the value of a setting at which a check would pass, rounded to the side that does.

    >>> to_accept("coverage_margin", 0.0712)
    'To accept it as it is, set --coverage-margin 0.072.'
    """
    if not 0 < value < below:
        return ""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    rounded = (math.ceil(value / step) - 1 if down else math.floor(value / step) + 1) * step
    flag = f"--{setting.replace('_', '-')} {rounded:.6g}"
    return f"To accept it as it is, set {flag}." if rounded < below else ""


def read_policy(path: Path | None, given: Mapping[str, Any]) -> Policy:
    """Return the policy in a YAML file, if any, with each ``given`` value in place of its key."""
    stated = {}
    if path is not None:
        with settings_in(path) as document:
            stated = asdict(parse_options(Policy, document))
    return parse_options(Policy, {**stated, **given})


def for_candidate(policy: Policy, reference: Reference) -> Policy:
    """Return a policy with the defaults that depend on the candidate's alpha filled in."""
    if reference.task == "regression":
        for name in ("by_class", "max_brier"):
            if getattr(policy, name):
                raise InputError(f"{name} is for classifiers, got a regressor. Leave it out.")
    if policy.by_class and reference.promise.positive is not None:
        raise InputError(f"by_class needs a rate for each class, and {reference.promise.name} is of one.")
    margin = policy.coverage_margin or round(0.3 * reference.alpha, 12)
    for name, given in (("coverage_margin", margin), ("segment_margin", policy.segment_margin or 0)):
        if given >= 1 - reference.alpha:
            raise InputError(
                f"{name} must be below the target of {1 - reference.alpha:g}, got {given:g}. "
                "Set a smaller one."
            )
    return replace(
        policy,
        coverage_margin=margin,
        segment_margin=policy.segment_margin or 2 * margin,
        # A binary model that knows nothing gives both classes on a share 1 - 2 alpha of the rows.
        max_full_share=policy.max_full_share or max(0.5, round(1 - 2.5 * reference.alpha, 12)),
    )


def stored_policy(policy: Policy) -> dict[str, Any]:
    """Return a policy as a decision records it. Its hash tells a retry from a new request."""
    stored = {**asdict(policy), "segment": list(policy.segment)}
    # At their defaults, later settings must leave the hash what it was before they existed.
    later = {"accept_improvement": False, "min_label_share": Policy.min_label_share}
    return {key: value for key, value in stored.items() if key not in later or value != later[key]}


def group_name(values: Mapping[str, str]) -> str:
    return f"coverage[{', '.join(f'{column}={value}' for column, value in values.items())}]"


def figures_by_row(
    said: Predictions, outcomes: Outcomes, spec: Calibration, segments: Mapping[str, Groups], by_class: bool
) -> Iterator[tuple[str, Floats]]:
    """Yield each figure that a check rests on, by name. It is NaN for the rows that it is not of."""
    yield from (figures := margins.row_figures(outcomes)).items()
    if "set_size" in figures:
        yield "informative", 1.0 * (figures["set_size"] == len(outcomes.classes))
    parts = [(each.codes, [{column: name} for name in each.names]) for column, each in segments.items()]
    if by_class or spec.reference.owed_by_class:
        parts.append((np.nan_to_num(outcomes.truth, nan=-1), [{"class": name} for name in outcomes.classes]))
    if isinstance(said.cutoffs, Cutoffs) and said.cutoffs.by_row is not None:
        parts.append((said.cutoffs.by_row, _mondrian_groups(spec)))
    for codes, groups in parts:
        for code, values in enumerate(groups):
            yield group_name(values), np.where(codes == code, figures["coverage"], np.nan)


def figures_of(summary: Summary, reference: Reference) -> dict[str, Moments]:
    """Return the same figures of a summary."""
    full = summary.by_set_size.get(str(len(reference.classes)), Tally())
    columns = {"class": summary.by_class, **summary.by_segment}.items()
    return {
        **margins.summary_figures(summary),
        "informative": Moments(summary.total.rows, full.weight / (summary.total.weight or 1)),
        **{group_name({by: name}): tally.moments for by, each in columns for name, tally in each.items()},
    }


def promise_checks(days: margins.Days, spec: Calibration, target: float, policy: Policy) -> Iterator[Check]:
    """Fail a group that is past its margin, if the luck of neither calibration nor these rows explains it.

    The rows that a sound threshold covers are beta-binomial. Each group gets an equal part of the risk.
    """
    from scipy.stats import betabinom

    assert policy.segment_margin is not None
    limit, chances = round(target - policy.segment_margin, 12), []
    owed = {name: size for name, size in _calibration_sizes(spec).items() if len(days.sums.get(name, ()))}
    for name, size in owed.items():
        rows, hits = days.sums[name].sums.sum(axis=0).tolist()
        if hits < limit * rows and (found := days.rate(name, hits, rows, spec.reference)):
            worth = max(round(rows / found.effect), 1)
            shape = target * (size + 1), (1 - target) * (size + 1)
            chance = betabinom.cdf(round(found.value * worth), worth, *shape)
            chances.append((chance * len(owed), name, found))
    if chances and (worst := min(chances))[0] < _FALSE_REFUSAL:
        _, name, found = worst
        message = (
            f"Under mondrian each group is promised its coverage, and {name} is {found.value:.1%} of "
            f"{found.rows:,} rows, which chance does not explain. Calibrate it on recent rows. "
            + to_accept("segment_margin", target - found.value, below=target)
        )
        yield Check(
            "groups", "fail", message.strip(), found.value, limit=limit, bound="at least", rows=found.rows
        )
    elif owed:
        message = f"The promise is not shown to be broken in {counted(len(owed), 'group')}."
        yield Check("groups", "pass", message)


def _mondrian_groups(spec: Calibration) -> list[dict[str, str]]:
    assert isinstance(spec.thresholds, Mondrian)
    columns = spec.thresholds.columns or {"class": spec.reference.classes}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _calibration_sizes(spec: Calibration) -> dict[str, int]:
    """Return the calibration rows behind each promise. A group without a threshold of its own has none.

    A history holds only one of several columns, so its values are listed too.
    """
    sizes: dict[str, int] = {}
    if isinstance(spec.thresholds, Mondrian):
        for values, scores in zip(_mondrian_groups(spec), spec.score_groups, strict=False):
            watched = {key: value for key, value in values.items() if key == spec.reference.owed_by_column}
            for name in {group_name(values), group_name(watched or values)} if len(scores) else ():
                sizes[name] = sizes.get(name, 0) + len(scores)
    return sizes
