"""Calibration rows that the base model was fitted on, whose scores are too good."""

import numpy as np
import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.fitting import CalibrationRows
from mlflow_conformal.model.tabular.libraries import last_step
from mlflow_conformal.stats.arrays import Bools
from mlflow_conformal.stats.conformal.quantile import rows_needed
from mlflow_conformal.stats.metrics.overlap import RowSketch, copies_of, find_overlap

_MANY_LABELS = 20
# On fewer rows, a good model is often right every time.
_LEAST_ROWS = 30


def fresh_rows(spec: Calibration, X: pd.DataFrame, y: pd.Series) -> tuple[Bools, list[str]]:
    """Mark the rows that the model is not known to have been fitted on, and say how many are left out.

    Where chance explains the equal rows they stay, since only the rare kinds of row would be left.
    """
    known = spec.fitted_hashes
    if known is None or not find_overlap(RowSketch.of(hashes := spec.fitting_hashes(X, y)), known).leaked:
        return np.ones(len(X), bool), []
    fresh = ~copies_of(known, hashes)
    found = f"{len(X) - fresh.sum():,} of {len(X):,} rows are ones that the model was fitted on"
    if fresh.sum() < rows_needed(spec.alpha):
        raise InputError(f"{found}, and calibration needs others. Give newer rows.")
    return fresh, [f"{found}, and are left out."]


def check_not_memorised(model: object, rows: CalibrationRows, *, classifies: bool) -> None:
    """Refuse a model that gives the labels back exactly, as a deep tree does for rows that it has seen."""
    truth = rows.truth
    if len(truth) < _LEAST_ROWS or not np.ptp(truth):
        return
    # Fewer coefficients than rows cannot hold the labels, so such a fit is exact for a reason.
    if 0 < np.size(getattr(last_step(model), "coef_", ())) < len(truth):
        return
    if classifies:
        chances = rows.output[np.arange(len(truth)), truth.astype(np.int64)]
        # Equal rows with different labels share a leaf. On a new row, a tree's error has no chance at all.
        memorised = (exact := chances == 1).mean() >= 0.99 and chances.min() >= 0.1
    else:
        point = rows.output[:, rows.output.shape[1] // 2]
        exact = np.abs(point - truth) <= 1e-9 * truth.std()
        by_label = pd.Series(exact).groupby(truth).mean()
        # A forecast that repeats an input, such as yesterday's price, is often exact too.
        repeats = rows.inputs.select_dtypes("number").eq(point, axis=0).all().any()
        memorised = exact.all() or (len(by_label) >= _MANY_LABELS and by_label.mean() > 0.5 and not repeats)
    if memorised:
        raise InputError(
            f"Calibration needs rows that the model was not fitted on, but it gives the exact label of "
            f"{exact.sum():,} of these {len(truth):,}, so new rows would not be covered. Hold rows out; or, "
            "to fit and calibrate on the same rows, pass the estimator to calibrate with cv=10."
        )
