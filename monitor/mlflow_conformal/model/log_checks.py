"""Columns of a prediction log that no figure needs, but that can show that it is being misread."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.ids import version_numbers
from mlflow_conformal.columns.values import TableError
from mlflow_conformal.stats.arrays import Floats

_VERSION_COLUMNS = ("model version", "modelversion", "model uri", "served by", "version")
# Fewer rows than this may contradict their probabilities by rounding or by a rule of the user's.
_ROWS_TO_SHOW = 10


def check_version(cells: pd.Series) -> None:
    if len(named := sorted(filter(str.isdecimal, version_numbers(cells).names))) > 1:
        raise TableError(
            f"A log must be of one version, but its column {cells.name!r} names {' and '.join(named[:4])}. "
            f"Give monitor --version-column {cells.name}; give other commands the rows of one version."
        )


def check_prediction(cells: pd.Series, classes: Vocabulary, probabilities: Floats, column: str) -> None:
    """``column`` is the first of those that the ``probabilities`` were read from."""
    if _contradicts(classes.match(cells)[0], probabilities):
        what = f"of {classes.names[1]!r}" if len(classes.values) == 2 else f"in the order {classes.names[:8]}"
        raise TableError(
            f"Column {column!r} must hold probabilities {what}, but the classes in {cells.name!r} "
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
