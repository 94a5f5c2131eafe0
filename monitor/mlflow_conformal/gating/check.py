"""One line of a decision."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mlflow_conformal.stats.metrics.margins import FEWEST_ROWS, Estimate, Ruling, round_up
from mlflow_conformal.text import Plain, number

IMPROVEMENT = "improvement"
_DIFFERENCES = ("width", "set_size", "act_share", "brier", "interval_score", IMPROVEMENT)
_SHARES = (
    *("coverage", "recall", "precision", "accuracy", "min_coverage", "act_share", IMPROVEMENT),
    *("groups", "informative", "labels", "leakage", "target"),
)


@dataclass(frozen=True)
class Check(Plain):
    """A figure with its 95% interval, the limit that it must keep to, and the reason for the ruling.

    ``rows_needed`` estimates the labelled rows, in all, with which an insufficient check would pass. It is
    None where more rows would not get the candidate through the gate. Where days swing, the rows must
    come from more of them, and ``days_needed`` says how many.
    """

    name: str
    decision: Ruling
    message: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    limit: float | None = None
    bound: Literal["at least", "at most"] | None = None
    rows: int | None = None
    rows_needed: int | None = None
    days_needed: int | None = None


def overall(checks: Iterable[Check]) -> Ruling:
    rulings = {check.decision for check in checks}
    return "fail" if "fail" in rulings else "pass" if rulings == {"pass"} else "insufficient"


def rule_on(
    name: str,
    estimate: Estimate,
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
    whose = "the difference's" if is_difference(name) else "its"
    subject = f"{side} end of {whose} 95% interval, {figure(name, end, digits)},"
    past = f"{'below' if at_least else 'above'} the limit of {figure(name, limit, digits)}"
    needed = None
    if ruling == "pass":
        reason = f"The {subject} keeps to the limit of {figure(name, limit, digits)}."
    elif ruling == "fail":
        reason = f"Even the {subject} is {past}. {remedy}"
    elif rows_if_sound or estimate.rows < FEWEST_ROWS or (value > limit if at_least else value < limit):
        reason, needed = f"The {subject} is {past}.", rows_if_sound or estimate.rows_to_settle(limit)
    else:
        reason = f"The {subject} is {past}, and more rows like these would not pass. {remedy}"
    message = f"{finding} {reason}".strip()
    days = round_up(estimate.days * needed / estimate.rows) if needed and estimate.days else None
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


def is_difference(name: str) -> bool:
    """Whether a check's figures are the candidate's less the incumbent's."""
    return name in _DIFFERENCES


def figure(name: str, value: float, more_digits: int = 0) -> str:
    """Return one of a check's figures in its own unit.

    >>> figure("coverage[class=a]", 0.8812), figure("width", 2.0), figure("brier", -1e-17)
    ('88.1%', '+2', '0')
    """
    if name.partition("[")[0] in _SHARES:
        return f"{value:{'+' * is_difference(name)}.{1 + more_digits}%}"
    # Equal models differ by rounding, which is no figure.
    value = round(value, 14) + 0.0
    text = f"{value:.{3 + more_digits}g}" if more_digits else number(value)
    return f"+{text}" if is_difference(name) and value > 0 else text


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
