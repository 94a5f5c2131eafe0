"""Predicting a chunk of which the model refuses some rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mlflow_conformal.columns.values import RowsError, TableError
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.predictions import Predictions, PredictionSource
from mlflow_conformal.stats.arrays import Bools, Ints

# Past this many calls for one chunk, the fault is in the input as a whole, and the job is refused.
_MOST_TRIALS = 400
_WITNESSES = 3


def predict_sound_rows(
    source: PredictionSource, chunk: pd.DataFrame
) -> tuple[Bools, Predictions | None, str]:
    """Return which rows can be predicted, their predictions if any, and why the first other row cannot."""
    sound = np.ones(len(chunk), bool)
    try:
        return sound, source.predict(chunk), ""
    except TableError:
        raise
    except InputError as error:
        refusal = error
    trials, causes = iter(range(_MOST_TRIALS)), {}

    def fault(rows: Ints) -> InputError | None:
        if next(trials, None) is None:
            raise refusal
        try:
            source.predict(chunk.iloc[rows])
        except InputError as error:
            causes[int(rows[0]), len(rows)] = str(error)
            return error
        return None

    parts = list(_alike(source, chunk))
    while parts:
        rows, is_odd = parts.pop()
        if not len(rows) or (found := fault(rows)) is None:
            continue
        if isinstance(found, RowsError) and found.bad.shape == rows.shape:
            sound[rows[found.bad]] = False
            causes[int(rows[found.bad][0]), 1] = str(found)
            parts.append((rows[~found.bad], is_odd))
            continue
        witnesses = np.unique(np.linspace(0, len(rows) - 1, _WITNESSES).astype(int))
        if len(rows) == 1 or (is_odd and all(fault(rows[[each]]) for each in witnesses)):
            sound[rows] = False
        else:
            parts += [(half, is_odd) for half in np.array_split(rows, 2)]
    # A fault that no single row shows is raised again here.
    predictions = source.predict(chunk[sound]) if sound.any() else None
    return sound, predictions, causes[min(each for each in causes if each[1] == 1)]


def _alike(source: PredictionSource, chunk: pd.DataFrame) -> Iterator[tuple[Ints, bool]]:
    """Yield the rows in groups that are odd in the same way, if at all, since those mostly fail together."""
    inputs = chunk[list(source.inputs)]
    marks = [inputs.isna().to_numpy(), np.isinf(inputs.select_dtypes("float").to_numpy(float, na_value=0))]
    if source.has_features and source.calibration:
        marks.append(source.calibration.schema.restore(chunk)[1][:, None])
    patterns, groups = np.unique(np.packbits(np.hstack(marks), axis=1), axis=0, return_inverse=True)
    for group, rows in pd.Series(groups.ravel()).groupby(groups.ravel()).indices.items():
        yield rows, bool(patterns[group].any())
