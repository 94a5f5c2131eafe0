"""A stand-in for a model that cannot be loaded: its inputs are the real model's outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Label, Vocabulary
from mlflow_conformal.columns.lookup import find_column
from mlflow_conformal.columns.values import refuse_rows
from mlflow_conformal.model.tabular.estimators import checked_probabilities
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.conformal.scores import both_classes


@dataclass(frozen=True)
class Outputs:
    """``feature_names_in_`` are the columns that hold the outputs.

    Those are the probability of the last of two ``classes_``, or of each; or else a prediction, two bounds,
    or a prediction between two bounds. ``packed`` is the one column that calibration's rows hold those in.
    """

    feature_names_in_: tuple[str, ...]
    classes_: tuple[Label, ...] | None = None
    packed: str | None = None

    gives_quantiles = True

    @property
    def roles(self) -> tuple[str, ...]:
        """Our name for each of the columns."""
        count = len(self.feature_names_in_)
        if self.classes_:
            return ("probability",) if count == 1 else class_columns("probability", self.classes_)
        return (("prediction",), ("lower", "upper"), ("lower", "prediction", "upper"))[count - 1]

    def decision_function(self, X: Any) -> Floats:
        """Return the outputs as they are, for a table of logits."""
        return self._values(X)

    def predict(self, X: Any) -> Floats:
        values = self._values(X)
        return np.insert(values, 1, values.mean(axis=1), axis=1) if values.shape[1] == 2 else values

    def predict_proba(self, X: Any) -> Floats:
        values = self._values(X)
        values = both_classes(values[:, 0]) if values.shape[1] == 1 else values
        values = checked_probabilities(values, X.index, "The table", rounding(values))
        shares: Floats = values / values.sum(axis=1, keepdims=True)
        return shares

    def unpack(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with a column for each class in place of the ``packed`` one."""
        from mlflow_conformal.model.packed_probabilities import whole_vectors

        if self.packed is None or self.classes_ is None:
            return X
        cells = find_column(X, self.packed)
        values = whole_vectors(cells, Vocabulary(self.classes_), range(len(self.classes_)))
        if len(self.feature_names_in_) == 1:
            values = values[:, 1:]
        unpacked = pd.DataFrame(values, X.index, list(self.feature_names_in_))
        return pd.concat([unpacked, X.drop(columns=[cells.name, *unpacked], errors="ignore")], axis=1)

    def _values(self, X: pd.DataFrame) -> Floats:
        values: Floats = X.to_numpy(np.float64, na_value=np.nan)
        for at, name in enumerate(X):
            bad = ~np.isfinite(values[:, at])
            refuse_rows(bad, X[name], "a finite number in every row", "Leave out rows that have no output.")
        return values


def class_columns(kind: str, classes: tuple[Label, ...]) -> tuple[str, ...]:
    return tuple(f"{kind}_{name}" for name in Vocabulary(classes).names)


def rounding(probabilities: Floats) -> float:
    """Return how far a row's sum may be from 1, as logs often round each probability to two decimals."""
    return min(0.005 * int(probabilities.shape[1]), 0.05)
