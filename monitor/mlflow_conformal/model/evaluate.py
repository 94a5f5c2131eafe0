"""Measuring a conformal model on labelled rows, overall and by segment."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits
from mlflow_conformal.columns.categories import join_lookalikes
from mlflow_conformal.columns.labels import as_groups, as_series, check_labels_match
from mlflow_conformal.columns.lookup import as_frame, find_column
from mlflow_conformal.columns.weights import sample_weights, unless_equal
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.outcomes import Groups


def evaluate(
    conformal: ConformalModel,
    X: Any,
    y: Any,
    *,
    alpha: float | None = None,
    segment: Any = None,
    sample_weight: Any = None,
) -> Report:
    """Return coverage, width and calibration on rows that the model was neither fitted nor calibrated on.

    Example:
        coverage = mc.evaluate(conformal, X, y).metrics["coverage/empirical"]

    Args:
        conformal: The model to measure.
        X: The rows.
        y: Their labels, paired by position. Rows without one count towards width only.
        alpha: Replaces the model's own.
        segment: Columns of ``X``, or a table paired by position. Coverage is also given for each value.
        sample_weight: How many rows of the population each row stands for, or their column in ``X``.
    """
    if not isinstance(conformal, ConformalModel):
        raise InputError(
            f"conformal must be a ConformalModel, got a {type(conformal).__name__}. Calibrate it first."
        )
    frame, spec = conformal.spec.schema.table(X), conformal.spec
    if not len(frame):
        raise InputError("X must have rows to evaluate on, got none.")
    reference = spec.reference
    groups = read_segments(frame, segment, spec.schema, reference.summary.by_segment)
    outcomes = score(FromModel(conformal, alpha).predict(frame), y)
    if (weights := sample_weights(frame, sample_weight)) is not None:
        kept = np.flatnonzero(weights)
        outcomes = replace(outcomes.take(kept), weights=unless_equal(weights[kept]))
        groups = {name: each.take(kept) for name, each in groups.items()}
    summary = summarise(outcomes, groups)
    check_labels_match(summary, reference)
    return Report(summary, spec.at_alpha(outcomes.forecast.alpha).reference)


def segment_names(segments: Any) -> list[str]:
    """Return the columns of X that ``segments`` names; none if it is a table of its own."""
    if isinstance(segments, str):
        return [segments]
    return [str(name) for name in segments] if isinstance(segments, Sequence) else []


def read_segments(
    frame: pd.DataFrame, segments: Any, schema: Schema, known: Mapping[str, Mapping[str, object]]
) -> dict[str, Groups]:
    """Return each row's group in each segment column, spelled as in the schema or as ``known``."""
    if segments is None or isinstance(segments, str | Sequence):
        columns = {name: find_column(frame, name) for name in segment_names(segments)}
    else:
        table = segments.to_frame() if isinstance(segments, pd.Series) else as_frame(segments, "segment")
        columns = {str(name): as_series(values, len(frame), "segment") for name, values in table.items()}
    inputs = {
        column.name: column
        for column in schema.columns
        if column.levels or column.cells or column.kind == "boolean"
    }
    groups = {
        name: join_lookalikes(inputs[name].groups(values), inputs[name].vocabulary.names)
        if name in inputs
        else as_groups(values, known.get(name, ()))
        for name, values in columns.items()
    }
    for name, each in groups.items():
        present = len(pd.unique(each.codes[each.codes >= 0]))
        _check_size(name, present)
    return groups


def check_segment_sizes(summary: Summary) -> None:
    """Refuse a segment whose values, within the limit in each chunk, are past it together."""
    for column, values in summary.by_segment.items():
        _check_size(column, len(values))


def _check_size(column: str, values: int) -> None:
    limits.enforce(values, limits.SEGMENT_VALUES, "values in a segment", f"Merge those of {column!r}.")
