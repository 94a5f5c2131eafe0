"""Scores from out-of-fold predictions, for a model that is fitted on all of its few rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.model.fitting import CalibrationRows
from mlflow_conformal.model.scoring import BaseModel
from mlflow_conformal.stats.arrays import Floats, Ints


@dataclass(frozen=True)
class Folds:
    """``fit`` gives a new model, and any pair of quantile models, for the positions of some rows."""

    count: int
    fit: Callable[[Ints], tuple[Any, Any]]

    def __post_init__(self) -> None:
        if not isinstance(self.count, int | np.integer) or self.count < 2:
            raise InputError(f"cv must be a number of folds, 2 or more, got {self.count!r:.60}. Try 10.")

    def cross_fitted(
        self, base: BaseModel, frame: pd.DataFrame, rows: CalibrationRows, times: Floats | None, seed: int
    ) -> CalibrationRows:
        """Return the rows with the output of models that did not see them. Dated folds are blocks of time."""
        folds, output = self._assign(rows, times, bool(base.n_classes), seed), rows.output.copy()
        for fold in np.unique(folds):
            held = folds == fold
            if held.all() or (base.n_classes and len(np.unique(rows.truth[~held])) < base.n_classes):
                raise InputError(
                    "cv needs rows of every class outside each fold, but one fold holds all of a class, or "
                    "all the rows. Merge the rare classes, or give rows from more times."
                )
            model, pair = self.fit(rows.positions[~held])
            output[held] = (
                replace(base, model=model, pair=pair).answer(frame.iloc[rows.positions[held]]).output
            )
        return replace(rows, output=output)

    def _assign(self, rows: CalibrationRows, times: Floats | None, by_class: bool, seed: int) -> Ints:
        count = len(rows.truth)
        if times is not None:
            earlier = np.sort(times := times[rows.positions]).searchsorted(times)
            return np.asarray(earlier * self.count // count)
        order = np.random.default_rng(seed).permutation(count)
        order = order[np.argsort(rows.truth[order], kind="stable")] if by_class else order
        return np.asarray(np.argsort(order) % self.count)
