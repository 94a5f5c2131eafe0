"""Reading rows for a logged model: to calibrate it on, or to predict for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import flavor
from mlflow_conformal.columns.labels import check_own_column, without_weightless
from mlflow_conformal.columns.values import find_columns
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.base_models import PyfuncBase, as_signature_type
from mlflow_conformal.flavor.loading import Logged
from mlflow_conformal.measure.chunks import LabelledRows
from mlflow_conformal.model.calibration import Calibration, Rule, reliable
from mlflow_conformal.model.log_refresh import Log
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.tabular.estimators import Outputs
from mlflow_conformal.model.tabular.libraries import fitted_inputs, own_classes
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.options.versions import ColumnOptions, PredictOptions, RuleOptions
from mlflow_conformal.sources import Source, open_source
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.text import counted
from mlflow_conformal.training.training_rows import as_spelled, column_of, label_kind, never_features
from mlflow_conformal.validation import given_keywords, parse_keywords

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
        features = _feature_kinds(logged, source, never_features(rows, columns, target))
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
        for name in features:
            table[name] = _as_trained(table[name], _type_name(logged, name))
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


def _feature_kinds(logged: Logged, source: Source, others: set[str | None]) -> dict[str, Kind]:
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


def _as_trained(column: pd.Series, type_name: str) -> pd.Series:
    """Return a feature in a plain NumPy type, which every library takes, or in that of the signature."""
    if isinstance(column.dtype, pd.BooleanDtype):
        return column.astype("float64" if column.hasnans else "bool")
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.dt.tz_convert(None)
    if isinstance(column.dtype, pd.StringDtype):
        return column.astype(object).where(column.notna(), np.nan)
    return as_signature_type(column, type_name) if column.dtype.kind == "f" else column


def predict_rows(
    model_uri: str, data: Any, flags: Mapping[str, Any], note: Callable[[str], None]
) -> Iterator[pd.DataFrame]:
    """Yield the columns ``keep`` and the predictions, indexed by row number.

    With a rule, given in ``flags`` or kept by the model, there is also the column ``reliable``. ``note`` is
    told what a reader should know, after the last row.
    """
    options = parse_keywords(PredictOptions, flags)
    if options.adapt and options.alpha is not None:
        raise InputError(
            f"adapt keeps coverage at the model's own alpha, got --alpha {options.alpha}. Leave one out."
        )
    source = open_source(data, parse_keywords(ReadOptions, flags))
    kept = list(dict.fromkeys(column_of(source, name, "keep") for name in options.keep))
    with store_errors():
        conformal = flavor.load_model(resolve(model_uri).uri, adapt=options.adapt)
    chosen = _rule(conformal.spec.options, given_keywords(RuleOptions, flags))
    if chosen is not None:
        chosen.check_task(conformal.task)
    inputs = conformal.spec.inputs
    as_input = {source.find(name): name for name in inputs}
    columns: dict[str, Kind] = {**{name: "text" for name in kept if name not in as_input}, **inputs}
    unseen = 0
    for chunk in source.chunks(columns, outputs=len(conformal.classes)):
        unseen += int(conformal.spec.schema.restore(chunk[list(inputs)])[1].sum())
        predictions = conformal.predict(chunk[list(inputs)], alpha=options.alpha)
        if chosen is not None:
            predictions["reliable"] = reliable(
                predictions, rule=chosen.name, limit=chosen.limit, min_probability=chosen.min_probability
            )
        if clash := [name for name in kept if name in predictions]:
            raise InputError(
                f"keep cannot name a column that the output has too, got {clash[0]!r}. Rename it first."
            )
        # An input was read as a float, which must not turn the id 7 into 7.0.
        copied = {
            name: chunk[as_input[name]].convert_dtypes() if name in as_input else chunk[name] for name in kept
        }
        yield pd.concat([pd.DataFrame(copied, index=chunk.index), predictions], axis=1)
    for each in source.notes:
        note(each)
    if unseen:
        note(f"{counted(unseen, 'row has', 'rows have')} a category unseen at calibration.")


def _rule(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Rule | None:
    settings = {**stored, **given}
    if given and settings["rule"] is None:
        raise InputError(f"{' and '.join(given)} needs a rule, and the model keeps none. Add --rule.")
    return Rule.of(parse_keywords(RuleOptions, settings))
