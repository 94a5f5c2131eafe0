"""Calibrate a logged model on new rows, without retraining, and register the result."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import pandas as pd
import pyarrow as pa

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.flavor.answer_log import TIMESTAMP
from mlflow_conformal.flavor.loading import Logged, open_logged
from mlflow_conformal.flavor.saving import check_registered_name
from mlflow_conformal.ledger.kept_rows import read_log
from mlflow_conformal.measure.chunks import Progress, select_rows
from mlflow_conformal.measure.prediction_sources import find_log, served_rows
from mlflow_conformal.model.calibrate import Roles, calibrate, fresh_rows, kept_positive
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.log_refresh import Log, calibrate_on_log
from mlflow_conformal.model.raw_outputs import FromOutputs, find_outputs, named_by_labels
from mlflow_conformal.model.tabular.estimators import Outputs
from mlflow_conformal.options.rows import ServedOptions
from mlflow_conformal.options.versions import CalibrationOptions, ColumnOptions, RecalibrateOptions
from mlflow_conformal.sources import Source, open_source
from mlflow_conformal.store.autologging import without_autologging
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.registry import ModelRef, resolve
from mlflow_conformal.training import registering
from mlflow_conformal.training.calibration_rows import grouping_columns, read_rows
from mlflow_conformal.validation import given_keywords, parse_keywords

_OFF = "none"


def recalibrate(
    model_uri: str | None,
    data: Any = None,
    *,
    target: str | None = None,
    name: str | None = None,
    alpha: float | None = None,
    promise: str | None = None,
    method: str | None = None,
    score: str | None = None,
    recalibration: str | None = None,
    bandwidth: float | None = None,
    standardize: bool | None = None,
    by: str | Sequence[str] | None = None,
    floor: float | None = None,
    ceiling: float | None = None,
    positive: Any = None,
    classes: Sequence[Any] | None = None,
    outputs: str | None = None,
    time: str | None = None,
    segment: Sequence[str] = (),
    drop: Sequence[str] = (),
    weight: str | None = None,
    rule: str | None = None,
    limit: float | None = None,
    min_probability: float | None = None,
    reference_rows: int | None = None,
    seed: int | None = None,
    allow_pickle: bool = False,
    labels: Any = None,
    labels_table: str | None = None,
    labels_query: str | None = None,
    id: str | Sequence[str] | None = None,
    label_time: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    ledger: str | os.PathLike[str] | None = None,
    predictions: bool = False,
    column: Mapping[str, str] | None = None,
    n_calibration: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    table: str | None = None,
    query: str | None = None,
    progress: Progress | None = None,
) -> registering.TrainResult:
    """Register a new version of a logged model, calibrated on labelled rows that it was not fitted on.

    A scikit-learn, XGBoost, LightGBM, CatBoost or pyfunc model is wrapped. A conformal model is refreshed,
    and keeps each setting that is not given. With the same source, rows and settings as an earlier job, this
    returns that job's version.

    Example:
        new_version = mc.recalibrate("models:/churn@champion", "recent.csv").model

    Args:
        model_uri: The source model, such as ``models:/churn@champion``. None stands for a model that cannot
            be loaded, whose outputs ``data`` holds.
        data: A frame, a file, a folder, or a database. It holds the model's features, or what it served.
        target: The label column; by default the one that the model remembers.
        name: The registered model that gets the version; by default the source's.
        alpha, method, score, bandwidth, standardize, by, floor, ceiling: As in ``calibrate``.
        promise, positive, classes, reference_rows, seed: As in ``calibrate``.
        outputs: ``logits``, for a classifier that gives those in place of probabilities.
        recalibration, rule, limit, min_probability: As in ``calibrate``. ``"none"`` turns the first two off.
        time: The column of the rows' timestamps, so that alarms allow for daily swings.
        segment: Columns by whose values coverage is recorded.
        drop: Columns that are not features, for a model that does not name its own.
        weight: The column that says how many rows each row stands for, or ``"none"``.
        allow_pickle: Pickle a model that no safe format can hold.
        labels, labels_table, labels_query, id, label_time: Labels that are kept apart, as in ``monitor``.
        since, until: Use only the rows whose ``time`` is from ``since`` on, and before ``until``.
        ledger: In place of ``data``, the rows of this version that ``monitor`` has kept here.
        predictions: Take ``data`` as a prediction log, even if it holds the features.
        column: A log's own names for the outputs, as in ``{"probability": "score"}``.
        n_calibration: Without a model, register another library's sets as they are. This is the number of
            rows that it calibrated them on, at ``alpha``.
        encoding, delimiter, decimal, time_format, timezone, table, query: How to read ``data``, as in
            ``monitor``.
        progress: Is called with a few words on each step.
    """
    keywords, say = dict(locals()), progress or (lambda text: None)
    options = parse_keywords(RecalibrateOptions, keywords)
    given = given_keywords(CalibrationOptions, keywords)
    if (data is None) == (options.ledger is None):
        raise InputError("calibrate takes its rows from DATA or from --ledger. Give exactly one of them.")
    with store_errors():
        ref = None if model_uri is None else resolve(model_uri)
        if options.ledger:
            data, options = _from_ledger(model_uri, ref, options)
        source, options = _open_rows(data, ref, options)
        name = _registered_name(options.name, ref)
        if options.n_calibration is not None:
            if ref is not None:
                raise InputError("n_calibration is for another library's sets. Leave out it, or the model.")
            return registering.register_sets(source, name, options, given)
        if ref is None:
            logits = bool(options.outputs)
            logged = Logged(find_outputs(source.columns, options.log.column, options.classes, logits=logits))
        else:
            say(f"Loading {ref.title}")
            logged = open_logged(ref.uri)
    spec = logged.conformal.spec if logged.conformal else None
    settings = _settings(spec, given)
    if (target := options.target or (spec.target if spec else None)) is None:
        raise InputError("The model does not know its label column. Name it with target (--target).")
    columns, notes = grouping_columns(source, spec, options.columns)
    others = (*columns.segment, columns.time, columns.weight, *options.rows.id)
    with store_errors():
        log = find_log(ref, spec, source, options.log, others) if ref and spec else None
    if options.log != ServedOptions() and ref and not spec:
        raise InputError(
            f"{ref.uri} is not a conformal model, so it needs its features. To calibrate on its outputs "
            "alone, leave the model out and give --name."
        )
    if log and not isinstance(log, FromOutputs) and (options.classes or options.outputs):
        unused = "classes" if options.classes else "outputs"
        raise InputError(f"{unused} needs the model's features, and these rows are a log. Leave it out.")
    classes = options.classes or (spec.options["classes"] if spec else None)
    rows = select_rows(source, options.reading, options.rows, columns.time)
    say(f"Reading {source.name}")
    has_classes = bool(classes or options.outputs)
    X, y = read_rows(rows, logged, log, columns, target=target, by=settings.by, has_classes=has_classes)
    notes = [*source.notes, *rows.notes, *notes]
    if isinstance(log, FromOutputs):
        X, log = log.features(X), None
    if spec and not log:
        fresh, left_out = fresh_rows(spec, X, y)
        X, y, notes = X[fresh], y[fresh], notes + left_out
    say(f"Calibrating on {len(X):,} rows")
    roles = Roles(target, columns.time, columns.segment, columns.weight, classes, options.outputs)
    conformal = _calibrate(logged, log, X, y.rename(target), settings, roles)
    if blank := len(X) - len(conformal.spec.calibration_hashes):
        notes.append(f"{blank:,} of {len(X):,} rows have no label and are left out.")
    with store_errors():
        notes += registering.source_notes(conformal, logged, ref, log, X, y, columns.weight)
    say("Logging")
    return registering.register_calibration(
        conformal, logged, ref, log, X, y, name=name, notes=notes, allow_pickle=options.allow_pickle
    )


def _open_rows(
    data: Any, ref: ModelRef | None, options: RecalibrateOptions
) -> tuple[Source, RecalibrateOptions]:
    """Return the rows. Of a served model's log, they are those of this version, with the log's times."""
    if not (own := ref and served_rows(data, ref, options.reading, options.rows.since)):
        return open_source(data, options.reading), options
    return own[1], replace(options, columns=replace(options.columns, time=options.columns.time or TIMESTAMP))


def refreshed(
    logged: Logged, log: Log | None, X: pd.DataFrame, y: pd.Series, columns: ColumnOptions
) -> ConformalModel:
    """Return a conformal model with new scores and the same settings, and register nothing."""
    assert logged.conformal is not None
    if isinstance(log, FromOutputs):
        X, log = log.features(X), None
    roles = Roles(str(y.name), columns.time, columns.segment, columns.weight)
    return _calibrate(logged, log, X, y, _settings(logged.conformal.spec, {}), roles)


def _from_ledger(
    uri: str | None, ref: ModelRef | None, options: RecalibrateOptions
) -> tuple[pa.Table, RecalibrateOptions]:
    """Return a version's kept rows as a log, and the options that name its columns."""
    if ref is None or (spec := load_spec(ref.uri)) is None:
        raise InputError(f"ledger refreshes a conformal model, got {uri or 'none'}. Give DATA instead.")
    named = {"target": options.target, "time": options.columns.time, "weight": options.columns.weight}
    log = read_log(str(options.ledger), ref, spec, names.DEFAULT_STREAM, options.rows, **named)
    columns = replace(options.columns, time=log.time, weight=log.weight)
    return log.table, replace(options, target=log.target, columns=columns)


def _registered_name(name: str | None, ref: ModelRef | None) -> str:
    if name is None:
        if ref is None or ref.version is None:
            why = f"{ref.uri} is not in the registry" if ref else "No model is given"
            raise InputError(f"{why}, so the new version needs a name. Give name (--name).")
        name = ref.name
    check_registered_name(name)
    return name


def _settings(spec: Calibration | None, given: dict[str, Any]) -> CalibrationOptions:
    kept = dict(spec.options) if spec else {}
    if spec and "promise" in given:
        kept["positive"] = kept_positive(spec, given["promise"])
    if given.get("method", kept.get("method")) != kept.get("method"):
        kept |= {"by": None, "bandwidth": None}
    if given.get("rule") == _OFF:
        kept["min_probability"] = None
    off = {key: None for key in ("recalibration", "rule") if given.get(key) == _OFF}
    return parse_keywords(CalibrationOptions, kept | given | off)


def _calibrate(
    logged: Logged, log: Log | None, X: pd.DataFrame, y: pd.Series, settings: CalibrationOptions, roles: Roles
) -> ConformalModel:
    model: Any = logged.conformal or logged.base
    if isinstance(model, Outputs):
        model = named_by_labels(model, X, y, settings.positive)
    with without_autologging(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(calibration rows have no label|the model was fitted on)")
        if log:
            return calibrate_on_log(model, log, X, y, settings, roles)
        return calibrate(model, X, y, settings, roles)
