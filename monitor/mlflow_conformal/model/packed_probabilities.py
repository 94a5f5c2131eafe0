"""What a log's column of several probabilities can tell: all of them, or only the sets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.list_cells import read_probabilities
from mlflow_conformal.columns.values import refuse_rows
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.tabular.outputs import rounding
from mlflow_conformal.stats.arrays import Bools, Floats


def whole_vectors(
    cells: pd.Series, classes: Vocabulary, order: Sequence[int], named: pd.Series | None = None
) -> Floats:
    """Return (n, classes) numbers, from cells that each hold them all."""
    values = read_probabilities(cells, classes, order, named)
    refuse_rows(
        np.isnan(values.sum(axis=1)),
        cells,
        f"a probability for each of the {len(order)} classes",
        "If it holds only the likeliest, monitor it as top_probabilities.",
    )
    return values


def sets_from_top(known: Predictions, top: Floats, cells: pd.Series) -> Bools:
    """Return the sets that the ``known`` thresholds give, from probabilities that are NaN where unlisted.

    Each unlisted class is given the most that it could have. If that keeps it out, the set is certain.
    """
    unlisted, left = np.isnan(top), 1 - np.nansum(top, axis=1)
    least = np.where(unlisted, 1, top).min(axis=1)
    missing, slack = unlisted.sum(axis=1), rounding(top)
    # The unlisted classes must be able to hold the rest, or the listed ones are not the likeliest.
    sound = (missing < top.shape[1]) & (least >= 0) & (left >= -slack) & (left <= missing * least + slack)
    refuse_rows(
        ~sound,
        cells,
        "the largest of some probabilities that sum to 1",
        "Check that row, and that these are not scores or percentages.",
    )
    most = np.minimum(left, least).clip(0, 1)
    sets = replace(known, estimate=np.where(unlisted, most[:, None], top), rule=None).forecast().sets
    assert sets is not None
    refuse_rows(
        (sets & unlisted).any(axis=1) & (missing > 1),
        cells,
        "every class that could be in the row's set",
        "Log the set too, or more classes.",
    )
    return sets
