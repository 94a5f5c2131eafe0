"""The XGBoost models that ``train`` fits.

The booster sees a plain matrix, so column names may hold any character, and a category keeps its code
whatever else is in the batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal.stats.arrays import Floats

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class FeatureCoding:
    """The features in order, and the levels of those that are categories."""

    features: Sequence[str]
    levels: Mapping[str, Sequence[str]]

    @property
    def feature_types(self) -> list[str]:
        return ["c" if name in self.levels else "q" for name in self.features]

    def matrix(self, X: pd.DataFrame) -> NDArray[np.float32]:
        matrix = np.empty((len(X), len(self.features)), np.float32)
        for position, name in enumerate(self.features):
            matrix[:, position] = self._numbers(X[name], self.levels.get(name))
        return matrix

    @staticmethod
    def _numbers(column: pd.Series, levels: Sequence[str] | None) -> Any:
        if levels is None:
            # Trees need only the order of values, and XGBoost refuses what overflows float32.
            return np.clip(column.to_numpy(np.float64, na_value=np.nan), -_LARGEST, _LARGEST)
        given = column.astype("category").cat
        codes = np.append(pd.Index(levels).get_indexer(given.categories), -1)
        return np.where(codes < 0, np.nan, codes)[given.codes.to_numpy()]


@dataclass(frozen=True)
class Trees:
    booster: Any
    encoding: FeatureCoding

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        return np.array(self.encoding.features, dtype=object)

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's share of the total gain."""
        by_name = self.booster.get_score(importance_type="total_gain")
        gains = np.array([by_name.get(f"f{i}", 0.0) for i in range(len(self.encoding.features))])
        return gains / gains.sum() if gains.any() else gains

    def _output(self, X: pd.DataFrame) -> Floats:
        return np.asarray(self.booster.inplace_predict(self.encoding.matrix(X)), dtype=np.float64)


@dataclass(frozen=True)
class TreeClassifier(Trees):
    classes: Sequence[Any]

    @property
    def classes_(self) -> NDArray[np.object_]:
        return np.array(self.classes, dtype=object)

    def predict_proba(self, X: pd.DataFrame) -> Floats:
        output = self._output(X)
        if len(self.classes) == 2:
            return np.column_stack([1 - output, output])
        return output.reshape(len(X), len(self.classes))


@dataclass(frozen=True)
class TreeRegressor(Trees):
    """XGBoost works in float32, so it is fitted on the target less ``offset``, over ``scale``."""

    offset: float
    scale: float

    def predict(self, X: pd.DataFrame) -> Floats:
        return self._output(X) * self.scale + self.offset
