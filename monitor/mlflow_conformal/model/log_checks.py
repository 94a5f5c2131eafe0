"""Columns of a prediction log that no figure needs, but that can show that it is being misread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.ids import version_numbers
from mlflow_conformal.columns.lookup import find_column
from mlflow_conformal.columns.values import TableError, as_numbers
from mlflow_conformal.stats.arrays import Floats

_VERSION_COLUMNS = ("model version", "modelversion", "model uri", "served by", "version")
# Fewer rows than this may contradict their probabilities by rounding or by a rule of the user's.
_ROWS_TO_SHOW = 10


@dataclass(frozen=True)
class LogChecks:
    """The log's columns of the predicted class, of a binary model's other class, and of the version."""

    prediction: str | None = None
    negative: str | None = None
    version: str | None = None
    _versions: set[str] = field(default_factory=set, compare=False)

    @property
    def inputs(self) -> dict[str, Kind]:
        kinds: Mapping[str | None, Kind] = {
            self.prediction: "text",
            self.negative: "number",
            self.version: "text",
        }
        return {name: kind for name, kind in kinds.items() if name}

    def check(
        self, frame: pd.DataFrame, classes: Vocabulary, probabilities: Floats | None, column: str
    ) -> None:
        """``column`` is the first of those that the ``probabilities`` were read from."""
        if self.version:
            self._versions.update(
                filter(str.isdecimal, version_numbers(find_column(frame, self.version)).names)
            )
            if len(self._versions) > 1:
                raise TableError(
                    f"A log must be of one version, but its column {self.version!r} names "
                    f"{' and '.join(sorted(self._versions)[:4])}. Give monitor --version-column "
                    f"{self.version}; give other commands the rows of one version."
                )
        if probabilities is None:
            return
        if self.negative:
            off = np.abs(as_numbers(find_column(frame, self.negative)) - probabilities[:, 0]) > 0.011
            if off.sum() > len(frame) / 2:
                raise TableError(
                    f"{self.negative!r} and {column!r} must sum to 1, and do not. Check --column."
                )
        if self.prediction and _contradicts(
            classes.match(find_column(frame, self.prediction))[0], probabilities
        ):
            what = (
                f"of {classes.names[1]!r}"
                if len(classes.values) == 2
                else f"in the order {classes.names[:8]}"
            )
            raise TableError(
                f"Column {column!r} must hold probabilities {what}, but the classes in {self.prediction!r} "
                "contradict that. If it is the score of the predicted class, log that of each class instead."
            )


def _contradicts(predicted: np.ndarray, probabilities: Floats) -> bool:
    if probabilities.shape[1] > 2:
        likeliest, named = probabilities.argmax(axis=1), predicted >= 0
        others = np.count_nonzero(named & (predicted != likeliest))
        # Where each row's probabilities are sorted, the first class is always the likeliest.
        return bool(others >= _ROWS_TO_SHOW and (others > named.sum() / 2 or not likeliest.any()))
    # A binary model may decide at any cut-off, but its negatives lie below its positives.
    negatives, positives = (probabilities[predicted == each, 1] for each in (0, 1))
    return bool(
        len(negatives) >= _ROWS_TO_SHOW
        and negatives.min() >= 0.5
        and (not len(positives) or negatives.max() > positives.min())
    )


def version_column(available: Sequence[str]) -> str | None:
    """Return the column that by its name may say which version served each row."""
    named = {spellings.loose(each): each for each in available}
    return next((named[each] for each in _VERSION_COLUMNS if each in named), None)
