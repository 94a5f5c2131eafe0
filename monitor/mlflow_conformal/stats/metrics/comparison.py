"""A candidate's figures beside an incumbent's, paired by row or else by day."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.metrics.margins import Days
from mlflow_conformal.stats.metrics.moments import Moments
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import add_by_name
from mlflow_conformal.stats.outcomes import Outcomes


@dataclass(frozen=True)
class Contrast:
    """One figure under both models, and the candidate's less the incumbent's."""

    candidate: Moments = field(default_factory=Moments)
    incumbent: Moments = field(default_factory=Moments)
    difference: Moments = field(default_factory=Moments)

    def __add__(self, other: "Contrast") -> "Contrast":
        return Contrast(*(vars(self)[name] + each for name, each in vars(other).items()))


@dataclass(frozen=True)
class Comparison:
    """The contrast of each figure, and its difference by day. Comparisons add."""

    figures: Mapping[str, Contrast] = field(default_factory=dict)
    days: Days = field(default_factory=Days)

    def __add__(self, other: "Comparison") -> "Comparison":
        return Comparison(add_by_name(self.figures, other.figures), self.days + other.days)

    def __getitem__(self, name: str) -> Contrast:
        return self.figures.get(name, Contrast())


def compare_rows(candidate: Outcomes, incumbent: Outcomes, days: Floats | None = None) -> Comparison:
    """Compare two models' outcomes on the same rows, each figure over the rows where both have one."""
    ours, theirs, weights = row_figures(candidate), row_figures(incumbent), candidate.weights
    with np.errstate(invalid="ignore"):
        differences = {name: ours[name] - theirs[name] for name in ours}
    figures = {}
    for name, difference in differences.items():
        both = np.isfinite(difference)
        sides = (each[both] for each in (ours[name], theirs[name], difference))
        figures[name] = Contrast(*(Moments.of(x, None if weights is None else weights[both]) for x in sides))
    return Comparison(figures, Days.of(days, differences.items(), weights))


def compare_summaries(candidate: Summary, incumbent: Summary, day: int | None = None) -> Comparison:
    """Compare two models that each saw rows of their own on one day, counted in rows of the smaller."""
    theirs, figures = summary_figures(incumbent), {}
    for name, ours in summary_figures(candidate).items():
        if rows := min(ours.count, theirs[name].count):
            squares = sum(each.variance / each.count for each in (ours, theirs[name])) * rows * (rows - 1)
            figures[name] = Contrast(
                ours, theirs[name], Moments(rows, ours.mean - theirs[name].mean, squares)
            )
    return Comparison(figures, Days.of_one(day, {name: each.difference for name, each in figures.items()}))


def row_figures(outcomes: Outcomes) -> dict[str, Floats]:
    """Return each row's figures, which are not finite where it has none."""
    forecast = outcomes.forecast
    figures = {"coverage": np.where(outcomes.counted, outcomes.covered, np.nan), "width": forecast.width}
    if forecast.promise.side:
        return figures | {"interval_score": outcomes.interval_scores}
    if forecast.probabilities is None:
        return figures
    events = outcomes.truth[:, None] == np.arange(forecast.probabilities.shape[1])
    brier = ((forecast.probabilities - events) ** 2).sum(axis=1) / (2 if forecast.task == "binary" else 1)
    return figures | {
        "set_size": forecast.set_size.astype(np.float64),
        "brier": np.where(outcomes.truth >= 0, brier, np.nan),
    }


def summary_figures(summary: Summary) -> dict[str, Moments]:
    scores = {"brier": summary.brier, "interval_score": summary.interval_score}
    return {"coverage": summary.total.moments, "width": summary.width, **scores}
