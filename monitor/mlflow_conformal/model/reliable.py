"""Which predictions are tight enough to act on."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mlflow_conformal.columns.values import as_numbers
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.arrays import Bools, Floats, Task
from mlflow_conformal.stats.outcomes import PredictionSets

if TYPE_CHECKING:
    from mlflow_conformal.options.calibration import RuleOptions

RULES = ("relative_bounds", "absolute_width", "relative_width")


@dataclass(frozen=True)
class Rule:
    """A test of an interval against its prediction, among rows of at least ``min_probability``."""

    name: str
    limit: float = 0.3
    min_probability: float | None = None

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise InputError(f"rule must be one of {', '.join(RULES)}, got {self.name!r}.")
        if not (isinstance(self.limit, Real) and 0 <= self.limit < math.inf):
            raise InputError(f"limit must be a number of 0 or more, got {self.limit!r}.")
        least = self.min_probability
        if least is not None and not (isinstance(least, Real) and 0 <= least <= 1):
            raise InputError(f"min_probability must be between 0 and 1, got {least!r}.")

    @classmethod
    def of(cls, options: "RuleOptions") -> "Rule | None":
        return None if options.rule is None else cls(options.rule, options.limit, options.min_probability)

    def check_task(self, task: Task) -> None:
        if task == "multiclass":
            raise InputError("A rule needs intervals, and a multiclass model gives sets. Use set_size == 1.")
        if task == "regression" and self.min_probability is not None:
            raise InputError("min_probability needs a binary classifier, got a regressor. Leave it out.")

    def judge(self, centre: Floats, lower: Floats, upper: Floats) -> tuple[Bools, Bools]:
        """Mark the likely rows, and the reliable ones among them."""
        likely = centre >= (-np.inf if self.min_probability is None else self.min_probability)
        if self.name == "relative_bounds":
            ends = centre * (1 - self.limit), centre * (1 + self.limit)
            tight = (lower >= np.minimum(*ends)) & (upper <= np.maximum(*ends))
        else:
            tight = upper - lower <= self.limit * (np.abs(centre) if self.name == "relative_width" else 1)
        return likely, likely & tight

    def mark(self, forecast: PredictionSets) -> PredictionSets:
        """Add the flags ``likely`` and ``reliable``, if the forecast has what the rule needs."""
        centre = forecast.point if forecast.probabilities is None else forecast.probabilities[:, 1]
        if centre is None or forecast.lower is None or forecast.upper is None:
            return forecast
        likely, trusted = self.judge(centre, forecast.lower, forecast.upper)
        return forecast.flagged({"likely": likely, "reliable": trusted})


def reliable(
    predictions: pd.DataFrame, *, rule: str, limit: float = 0.3, min_probability: float | None = None
) -> pd.Series:
    """Mark the predictions that are tight enough to act on.

    Args:
        predictions: The output of ``predict``.
        rule: ``relative_bounds`` asks that both bounds lie within ``limit * p`` of p; ``absolute_width``
            that the width is at most ``limit``; ``relative_width`` that it is at most ``limit * p``.
            Here p is the probability, or a regressor's prediction.
        limit: The rule's limit.
        min_probability: Only rows with at least this probability can be reliable.

    >>> served = pd.DataFrame({"probability": [0.9, 0.8], "lower": [0.7, 0.4], "upper": [1.0, 1.0]})
    >>> reliable(served, rule="relative_bounds").tolist()
    [True, False]
    """
    chosen = Rule(rule, limit, min_probability)
    columns = list(getattr(predictions, "columns", ()))
    centre = "probability" if "probability" in columns else "prediction"
    if not {centre, "lower", "upper"} <= set(columns):
        raise InputError(
            "predictions must have the columns lower, upper and probability or prediction, as a binary or "
            f"regression model's predict gives them, got {columns[:12]}."
        )
    chosen.check_task("binary" if centre == "probability" else "regression")
    _, trusted = chosen.judge(*(as_numbers(predictions[name]) for name in (centre, "lower", "upper")))
    return pd.Series(trusted, index=predictions.index, name="reliable")
