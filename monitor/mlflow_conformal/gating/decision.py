"""What the gate found, and what it decided."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from mlflow_conformal.gating.checks import DIFFERENCES, IMPROVEMENT, Check, blocks, figure
from mlflow_conformal.report.style import escape
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.margins import Ruling
from mlflow_conformal.text import Displayed, clip, counted

HEADERS = ("Check", "Result", "Value", "95% interval", "Limit")
_REASONS_SHOWN = 4


@dataclass(frozen=True)
class Examination:
    """The checks on one body of evidence, with its name, its hash and the candidate's figures on it."""

    checks: tuple[Check, ...]
    data: str
    data_hash: str
    report: Report
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Decision(Displayed):
    """The gate's answer. ``promoted`` says whether this decision moved the alias.

    ``override`` is the reason given, when it overruled the checks; ``decision`` stays what they found.
    ``repeated`` marks a retry, which returns the first attempt's record. A dry run has no record, so no
    ``run_id`` or ``url``.
    """

    model: str
    alias: str
    incumbent: str | None
    decision: Ruling
    promoted: bool
    checks: tuple[Check, ...]
    metrics: Mapping[str, float]
    policy: Mapping[str, Any]
    data: str
    data_hash: str
    decided_at: str
    decided_by: str
    override: str | None = None
    notes: tuple[str, ...] = ()
    dry_run: bool = False
    repeated: bool = False
    run_id: str | None = None
    url: str | None = None

    def __bool__(self) -> bool:
        """Whether the candidate may go ahead, so that ``if gate(...)`` cannot fail open."""
        return self.exit_code == 0

    @property
    def passed(self) -> bool:
        return self.decision == "pass"

    @property
    def exit_code(self) -> int:
        """0 for a pass or an override, 3 for a refusal, 4 for too little evidence."""
        return 0 if self.passed or self.override else 3 if self.decision == "fail" else 4

    @property
    def why(self) -> str:
        """The gravest check that did not pass, with its reason and what would pass."""
        return reasons(self)[0]

    def _headline(self) -> str:
        return headline(self)

    def _remarks(self) -> list[str]:
        return [*reasons(self), *self.notes]

    def _rows(self) -> list[tuple[str, ...]]:
        return [HEADERS, *table(self)]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_jsonable_python(self)
        return document

    def to_markdown(self) -> str:
        """Return the decision as a page for a CI summary."""
        rows = [HEADERS, ["---"] * len(HEADERS), *([escape(cell) for cell in row] for row in table(self))]
        facts = [
            f"Incumbent: {self.incumbent or 'none'}",
            f"Evidence: {self.data} (hash {self.data_hash})",
            f"Decided at {self.decided_at} by {self.decided_by}",
            *self.notes,
        ]
        bullets = [f"- {escape(fact)}" for fact in facts]
        if self.url and self.url.startswith("http"):
            bullets.append(f"- [The record in MLflow](<{self.url}>)")
        lines = [f"| {' | '.join(row)} |" for row in rows]
        opening = [f"### {escape(headline(self))}", *map(escape, reasons(self))]
        # MLflow gives a table's columns equal widths, too narrow for sentences.
        messages = [f"- {escape(f'{each.name}: {each.message}')}" for each in _gravest_first(self.checks)]
        parts = (lines, ["#### Each check"], messages, ["#### About this decision"], bullets)
        return "\n\n".join([*opening, *map("\n".join, parts)]) + "\n"


def headline(decision: Decision) -> str:
    """Return the decision in one line."""
    said = {"pass": "passed", "fail": "was refused", "insufficient": "has too little evidence"}
    found = f"{decision.model} {said[decision.decision]}"
    if decision.passed and any(check.name == IMPROVEMENT for check in decision.checks):
        found += " as an improvement, without showing its target coverage"
    if decision.override:
        found = f"{decision.model} did not pass but has an override"
    if decision.dry_run:
        return f"{found}. This dry run left the alias {decision.alias} alone."
    if decision.promoted:
        return f"{found}, and now holds the alias {decision.alias}."
    return f"{found}. The alias {decision.alias} did not move."


def reasons(decision: Decision) -> list[str]:
    """Return a paragraph on each check that decided, the gravest first."""
    checks = _gravest_first(decision.checks)
    deciding = [each for each in checks if each.decision == "fail"]
    deciding = deciding or [each for each in checks if each.decision != "pass"]
    if not deciding:
        if waived := next((each for each in checks if each.low is not None and each.limit is None), None):
            return [f"The check {waived.name} was waived. {waived.message}", "Every other check passed."]
        return ["Every check passed."]
    said = {"fail": "failed", "insufficient": "is undecided"}
    found = [
        f"The check {clip(each.name, 120)} {said[each.decision]}. {clip(each.message)}"
        for each in deciding[:_REASONS_SHOWN]
    ]
    if others := sum(each.decision != "pass" for each in checks) - len(found):
        found.append(f"{counted(others, 'other check')} did not pass either.")
    return [*found, *([f"Reason for the override: {decision.override}"] if decision.override else [])]


def table(decision: Decision) -> list[tuple[str, ...]]:
    """Return a row of text under ``HEADERS`` for each check, the gravest first."""
    return [_row(check) for check in _gravest_first(decision.checks)]


def _gravest_first(checks: tuple[Check, ...]) -> list[Check]:
    """Of undecided checks, the one that needs most rows settles the others."""
    return sorted(
        checks,
        key=lambda each: (
            each.decision != "fail",
            not blocks(each),
            each.decision == "pass",
            -(each.rows_needed or math.inf) if each.decision != "pass" else 0,
        ),
    )


def _row(check: Check) -> tuple[str, ...]:
    name, value, interval, limit = check.name, "", "", ""
    if check.value is not None:
        unit = " vs incumbent" if name in DIFFERENCES else " days" if name.endswith("history") else ""
        value = figure(name, check.value) + unit
    if check.low is not None and check.high is not None:
        interval = f"{figure(name, check.low)} to {figure(name, check.high)}"
    if check.limit is not None:
        end, sign = ("low end", ">=") if check.bound == "at least" else ("high end", "<=")
        limit = f"{end if interval else ''} {sign} {figure(name, check.limit)}".strip()
    return name, check.decision, value, interval, limit
