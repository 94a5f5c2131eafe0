"""What a refresh tells its user of the source model."""

from dataclasses import replace

import pandas as pd

from mlflow_conformal.columns.weights import sample_weights
from mlflow_conformal.flavor.foreign import Logged
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_refresh import Log
from mlflow_conformal.model.predictions import score
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.store.registry import ModelRef, registered_at
from mlflow_conformal.text import exact_percent, listed, with_interval
from mlflow_conformal.training.calibration_rows import feature_names


def source_notes(
    conformal: ConformalModel,
    logged: Logged,
    ref: ModelRef | None,
    log: Log | None,
    X: pd.DataFrame,
    y: pd.Series,
    weight: str | None,
) -> list[str]:
    """Say how the source model was taken, and how it did on these rows."""
    taken = listed(conformal.spec.schema.names[: conformal.spec.schema.n_features])
    if ref is None:
        return [f"The version holds no model. It makes sets or intervals from these columns: {taken}."]
    if (earlier := logged.conformal) is None:
        unnamed = f"The model does not name its features, so it is given these, in this order: {taken}."
        return [] if feature_names(logged) else [unnamed]
    outcomes = score((log or FromModel(earlier)).predict(X), y)
    total = summarise(replace(outcomes, weights=sample_weights(X, weight))).total
    promise = earlier.spec.promise
    before = (
        f"{ref.title} {promise.verb(past=True)} {with_interval(total.coverage or 0, total.interval)} "
        f"{'on' if promise.decides else 'of'} these rows, "
        f"against its target of {exact_percent(1 - earlier.alpha)}."
    )
    as_log = (
        f"The rows are taken as a log of what {ref.title} served, so leave out any that another version "
        "served. Whatever was fitted on features stays as it was, as do the rows kept for drift."
    )
    if log is None:
        return [before]
    time = conformal.spec.time_column
    return [before, as_log, *(_before_its_time(ref, X[time]) if time in X else ())]


def _before_its_time(ref: ModelRef, times: pd.Series) -> list[str]:
    """Warn of a log that spans a version's making. One that ends before it is a replay, and shows nothing."""
    if not isinstance(times.dtype, pd.DatetimeTZDtype) or (made := registered_at(ref)) is None:
        return []
    if not (early := int((times < made).sum())) or not (times >= made).any():
        return []
    return [
        f"{early:,} rows date from before {ref.title} was registered, so another version served them, which "
        f"can put the thresholds off. Run this again with --since {made:%Y-%m-%dT%H:%M:%SZ} or later."
    ]
