"""Reading the rows on which a logged model is calibrated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mlflow_conformal.columns.lookup import find_columns
from mlflow_conformal.columns.weights import check_own_column, without_weightless
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.foreign import Logged
from mlflow_conformal.flavor.pyfunc_base import PyfuncBase, as_signature_type
from mlflow_conformal.measure.labelled_rows import LabelledRows
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.log_refresh import Log
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.tabular.fitted_inputs import fitted_inputs
from mlflow_conformal.model.tabular.libraries import own_classes
from mlflow_conformal.model.tabular.outputs import Outputs
from mlflow_conformal.options.training import ColumnOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.training.training_rows import as_spelled, column_of, label_kind

_KINDS: dict[str, Kind] = {"string": "text", "boolean": "boolean", "datetime": "time"}
_KINDS |= dict.fromkeys(("double", "float", "long", "integer"), "number")


def grouping_columns(
    source: Source, spec: Calibration | None, columns: ColumnOptions
) -> tuple[ColumnOptions, list[str]]:
    """Return the columns with the source model's own time and segments, and notes on absent ones."""
    columns = as_spelled(source, columns, was_weighted=bool(spec and spec.reference.summary.is_weighted))
    if spec is None:
        return columns, []
    time = columns.time
    earlier = spec.named_segments
    notes = [
        f"The rows have no column {each!r}, so the new version has no figures for that segment."
        for each in earlier
        if not source.find(each)
    ]
    if time is None and spec.time_column is not None:
        time = source.find(spec.time_column)
        if time is None:
            notes.append(
                f"The rows have no column {spec.time_column!r}, so alarms cannot allow for daily swings. "
                f"Name the time column with --time."
            )
    segments = dict.fromkeys([*filter(None, map(source.find, earlier)), *columns.segment])
    return replace(columns, time=time, segment=tuple(segments)), notes


def read_rows(
    rows: LabelledRows,
    logged: Logged,
    log: Log | None,
    columns: ColumnOptions,
    *,
    target: str,
    by: Sequence[str],
    has_classes: bool,
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the model's features or else its ``log``, with the time and groups; and the labels."""
    source, target, time = rows.source, column_of(rows.labels, target, "target"), columns.time
    for name in by:
        column_of(source, name, "by")
    groups = [*columns.segment, *by]
    features: Mapping[str, Kind]
    if logged.conformal is None:
        others = [
            source.find(target),
            time,
            columns.weight,
            *map(source.find, rows.options.id),
            *columns.drop,
        ]
        features = _feature_kinds(logged, source, others)
    elif log is None:
        features = logged.conformal.spec.inputs
    else:
        # A group that is also a feature keeps its type, and so the spelling of its values.
        grouped = {source.find(each) for each in groups}
        inputs = logged.conformal.spec.inputs.items()
        features = {**log.inputs, **{name: kind for name, kind in inputs if source.find(name) in grouped}}
    read_as = {source.find(each) for each in features}
    extra: dict[str, Kind] = dict.fromkeys(filter(None, map(source.find, groups)), "text")
    if time is not None:
        extra[time] = "time"
    if log:
        target = rows.label_column(target, features)
    if (source.find(target) or target) in (*read_as, *extra) and not target.endswith(" "):
        raise InputError(
            f"The target {target!r} cannot also be a feature, the time, a segment or the by column."
        )
    if columns.weight:
        check_own_column(columns.weight, (target, *read_as, *extra))
        extra[columns.weight] = "number"
    extra = {column: kind for column, kind in extra.items() if column not in read_as}
    kind = _label_kind(rows.labels, target, logged, has_classes)
    table = without_weightless(rows.read({**features, **extra, target: kind}, target), columns.weight)
    labels = table.pop(target)
    if logged.conformal is None:
        table[list(features)] = _as_trained(table[list(features)], logged)
    if isinstance(logged.base, Outputs) and logged.conformal is None:
        table = logged.base.unpack(table)
    return table, labels


def _label_kind(source: Source, target: str, logged: Logged, has_classes: bool) -> Kind:
    if has_classes or own_classes(logged.base):
        return "text"
    undecided = logged.conformal is None and isinstance(logged.base, PyfuncBase)
    return label_kind(source, target, None) if undecided else "number"


def feature_names(logged: Logged) -> list[str]:
    """Return the features that the model or its signature names, if any."""
    return list(fitted_inputs(logged.base).names or logged.column_types)


def _feature_kinds(logged: Logged, source: Source, others: Sequence[str | None]) -> dict[str, Kind]:
    """Return the model's features: the named ones, else all columns but ``others``."""
    if isinstance(logged.base, Outputs) and logged.base.packed:
        return {logged.base.packed: "text"}
    fitted = fitted_inputs(logged.base)
    names = feature_names(logged) or [each for each in source.columns if each not in others]
    spelled = [source.columns[at] for at in find_columns(names, source.columns, source.name)]
    kinds = source.infer_kinds(spelled)
    for at, (name, column) in enumerate(zip(names, spelled, strict=True)):
        if (
            at in (*fitted.coded, *fitted.labelled)
            or fitted.form == "series"
            or any(isinstance(level, str) for level in fitted.encoded.get(name, ()))
        ):
            kinds[column] = "text"
        else:
            kinds[column] = _KINDS.get(_type_name(logged, name, column), kinds[column])
    return kinds


def _type_name(logged: Logged, *names: str) -> str:
    return next((logged.column_types[name] for name in names if name in logged.column_types), "any")


def _as_trained(table: pd.DataFrame, logged: Logged) -> pd.DataFrame:
    """Return features in plain NumPy types, which every library takes, or in those of the signature."""
    return pd.DataFrame({name: _plain(table[name], _type_name(logged, name)) for name in table})


def _plain(column: pd.Series, type_name: str) -> pd.Series:
    if isinstance(column.dtype, pd.BooleanDtype):
        return column.astype("float64" if column.hasnans else "bool")
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.dt.tz_convert(None)
    if isinstance(column.dtype, pd.StringDtype):
        return column.astype(object).where(column.notna(), np.nan)
    return as_signature_type(column, type_name) if column.dtype.kind == "f" else column
