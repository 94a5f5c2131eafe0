"""The public ``calibrate``, which takes a fitted object or the URI of a logged one."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.columns.labels import as_series
from mlflow_conformal.columns.values import as_frame, find_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import calibrate as objects
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.fitting import Folds
from mlflow_conformal.model.raw_outputs import find_outputs, named_by_labels
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.stats.outcomes import Ints
from mlflow_conformal.store.autologging import without_autologging
from mlflow_conformal.validation import parse_keywords


def calibrate(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    alpha: float = 0.1,
    promise: str = "coverage",
    method: str = "split",
    score: str | None = None,
    recalibration: str | None = None,
    bandwidth: float | None = None,
    standardize: bool = True,
    by: str | Sequence[str] | None = None,
    floor: float | None = None,
    ceiling: float | None = None,
    positive: Any = None,
    classes: Sequence[Any] | None = None,
    outputs: str | None = None,
    target: str | None = None,
    time: Any = None,
    segment: Any = None,
    rule: str | None = None,
    limit: float = 0.3,
    min_probability: float | None = None,
    quantile_models: tuple[Any, Any] | None = None,
    cv: int | None = None,
    reference_rows: int = 2000,
    seed: int = 0,
) -> ConformalModel:
    """Calibrate a fitted model on rows that it was not fitted on.

    New rows are then covered with probability ``1 - alpha`` or more, while they are exchangeable with these.

    Example:
        conformal = mc.calibrate(model, X_cal, y_cal, alpha=0.1)

    Args:
        model: A fitted object with ``predict_proba`` and ``classes_``, or with ``predict``; an XGBoost or
            LightGBM ``Booster``; or a model URI. Of a conformal model, the base model is taken. With None,
            ``X`` holds a model's outputs: ``probability``, ``probability_<class>``, ``prediction``, or
            ``lower`` and ``upper``. The result's ``predict`` then turns such outputs into sets or intervals.
        X: The calibration rows: a table, or the texts, vectors or tensors that the model takes.
        y: Their labels, paired by position.
        sample_weight: How many rows of the population each row stands for, or their column in ``X``.
        alpha: The share of rows that may be missed.
        promise: What holds at the rate ``1 - alpha``: ``coverage``; a regressor's ``upper`` or ``lower``
            bound; or a classifier's ``recall``, ``precision``, or ``accuracy`` among the rows that it acts
            on. The last two hold with 90% confidence, and the others on average.
        method: ``split``, ``mondrian``, ``localized``, or ``kernel``, which has no finite-sample guarantee.
        score: ``lac``, ``aps`` or ``raps`` for classifiers; ``absolute``, ``normalized`` or ``cqr`` for
            regressors.
        recalibration: ``temperature``, ``platt``, ``isotonic``, ``venn_abers`` or ``auto``.
        bandwidth: The kernel's sigma; by default the 25th percentile of distances among the rows.
        standardize: Whether the kernel scales the features first.
        by: The column or columns whose groups ``mondrian`` covers; by default a classifier's classes.
        floor, ceiling: The least and the most that a regressor's target can be. Bounds are clipped to them.
        positive: The class that recall and precision, and a binary model's ``probability``, are of.
        classes: The classes in the order of the model's probabilities, if it does not know them.
        outputs: ``logits``, for a classifier that gives those in place of probabilities.
        target: The label column's name, for later jobs; by default the name of ``y``.
        time: The rows' timestamps, or their column in ``X``.
        segment: Columns of ``X``, or a DataFrame, by whose values coverage is recorded.
        rule, limit, min_probability: A rule as in ``reliable``, which ``predict`` then applies.
        quantile_models: The fitted lower and upper quantile models of ``cqr``.
        cv: For small data, a number of folds. A copy of the scikit-learn estimator ``model`` is then fitted
            on all the rows, less the columns ``time`` and ``sample_weight``, and the scores come from
            out-of-fold predictions. That has no finite-sample proof.
        reference_rows: How many rows are kept for drift and diagnosis; 0 keeps none.
        seed: Fixes every random choice.
    """
    options = parse_keywords(CalibrationOptions, locals())
    if model is None:
        X = as_frame(X)
        base = find_outputs([str(each) for each in X], {}, classes, logits=outputs == "logits")
        X = base.unpack(X)
        model = named_by_labels(base, X, y, positive)
    model = _opened(model)
    was_weighted = isinstance(model, ConformalModel) and model.spec.reference.summary.is_weighted
    if was_weighted and sample_weight is None:
        warnings.warn(
            "The model was calibrated with weights, and each of these rows counts once. If they are "
            "sampled, pass sample_weight.",
            stacklevel=2,
        )
    with without_autologging():
        folds = None
        if cv is not None:
            folds, labelled = _folds(cv, model, quantile_models, X, y, (time, sample_weight))
            model, quantile_models = folds.fit(labelled)
        roles = objects.Roles(target, time, segment, sample_weight, classes, outputs)
        return objects.calibrate(model, X, y, options, roles, quantile_models, folds)


def _folds(cv: int, model: Any, pair: Any, X: Any, y: Any, others: Sequence[Any]) -> tuple[Folds, Ints]:
    """Return how to fit copies of an estimator, and the positions of the rows that have a label."""
    from sklearn.base import clone

    if not all(hasattr(each, "fit") and hasattr(each, "get_params") for each in (model, *(pair or ()))):
        raise InputError(
            f"cv needs a scikit-learn estimator to fit, got a {type(model).__name__}. Leave it out, and "
            "calibrate on rows that the model was not fitted on."
        )
    if isinstance(X, list | tuple):
        X = np.array(X)
    elif not isinstance(X, pd.Series | np.ndarray):
        X = as_frame(X)
        X = X.drop(columns=[find_column(X, each).name for each in others if isinstance(each, str)])
    labels = as_series(y, len(X), "y")

    def fit(rows: Ints) -> tuple[Any, Any]:
        part, truth = X[rows] if isinstance(X, np.ndarray) else X.iloc[rows], labels.iloc[rows]
        try:
            fitted = [clone(each).fit(part, truth.infer_objects()) for each in (model, *(pair or ()))]
        except Exception as error:
            remedy = "Mend the rows, or put the estimator in a Pipeline that prepares them."
            raise InputError(f"cv must fit the estimator, which raised {error!r:.300}. {remedy}") from error
        return fitted[0], fitted[1:] or None

    return Folds(cv, fit), np.flatnonzero(labels.notna())


def _opened(model: Any) -> Any:
    """Return the object behind a URI or a loaded pyfunc. Only then is MLflow imported."""
    if type(model).__module__ == "mlflow.pyfunc" and type(model).__name__ == "PyFuncModel":
        # A classifier's pyfunc gives labels, which would pass for a regressor's predictions.
        if not model.model_id:
            raise InputError("A pyfunc model must be one that was logged. Pass its URI or folder instead.")
        model = f"models:/{model.model_id}"
    if not isinstance(model, str | os.PathLike):
        return model
    from mlflow_conformal.flavor.loading import open_logged
    from mlflow_conformal.store.connection import store_errors

    with store_errors():
        logged = open_logged(os.fspath(model))
    return logged.conformal or logged.base
