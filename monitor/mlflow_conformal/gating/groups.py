"""The candidate's figures for each class and group, and the promise that ``mondrian`` makes to them."""

from collections.abc import Iterator, Mapping

import numpy as np

from mlflow_conformal.gating.check import Check, to_accept
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.thresholds import Cutoffs, Mondrian
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.comparison import row_figures, summary_figures
from mlflow_conformal.stats.metrics.margins import Days
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Groups, Outcomes
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.text import counted

# The chance of refusing a sound version, for all its groups together.
_FALSE_REFUSAL = 0.025


def group_name(values: Mapping[str, str]) -> str:
    return f"coverage[{', '.join(f'{column}={value}' for column, value in values.items())}]"


def figures_by_row(
    said: Predictions, outcomes: Outcomes, spec: Calibration, segments: Mapping[str, Groups], by_class: bool
) -> Iterator[tuple[str, Floats]]:
    """Yield each figure that a check rests on, by name. It is NaN for the rows that it is not of."""
    yield from (figures := row_figures(outcomes)).items()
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
    return {
        **summary_figures(summary),
        "informative": Moments(summary.total.rows, full.weight / (summary.total.weight or 1)),
        **{name: tally.moments for name, tally in _tallies(summary).items()},
    }


def promise_checks(days: Days, spec: Calibration, target: float, policy: Policy) -> Iterator[Check]:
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
            chance = betabinom.cdf(
                round(found.value * worth), worth, target * (size + 1), (1 - target) * (size + 1)
            )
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
        yield Check(
            "groups", "pass", f"The promise is not shown to be broken in {counted(len(owed), 'group')}."
        )


def _tallies(summary: Summary) -> dict[str, Tally]:
    columns = {"class": summary.by_class, **summary.by_segment}
    return {group_name({by: name}): tally for by, each in columns.items() for name, tally in each.items()}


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
