"""Registering a calibration as a version once, and what the user is told of it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.columns.labels import check_labels_match, sample_weights
from mlflow_conformal.diagnosis.advice import shortfall_notes
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.loading import Logged, StagedSets
from mlflow_conformal.flavor.saving import staged
from mlflow_conformal.measure.chunks import select_rows
from mlflow_conformal.model.baseline import with_days
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_refresh import FromSharedLog, Log
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.raw_outputs import FOREIGN_SETS, ForeignSets, sets_log
from mlflow_conformal.model.rows import RowLayout
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.versions import CalibrationOptions, RecalibrateOptions
from mlflow_conformal.plots import pictures
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.conformal.quantile import require_rows
from mlflow_conformal.stats.metrics.evaluation import Report, run_metrics
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.store.registry import ModelRef, registered_at
from mlflow_conformal.store.versions import earlier_version, keep_first, record_version
from mlflow_conformal.text import Displayed, exact_percent, listed, with_interval
from mlflow_conformal.training.calibration_rows import feature_names
from mlflow_conformal.training.training_rows import as_spelled, column_of
from mlflow_conformal.validation import parse_keywords

_NOTE = (
    "The version holds no model and no scores, only the figures of these sets. `monitor` watches their "
    "coverage and set size; it cannot predict, adapt, be refreshed or be gated."
)


@dataclass(frozen=True, repr=False)
class TrainResult(Displayed):
    """A registered version. ``report`` is of the test rows after ``train``, else of the calibration rows.

    ``created`` is False when an earlier job had already made the version, and ``source`` is the model that
    it was made from.
    """

    model: str
    run_id: str
    url: str
    report: Report
    notes: tuple[str, ...]
    recalibration: tuple[dict[str, Any], ...] = ()
    source: str | None = None
    created: bool = True

    def _headline(self) -> str:
        return f"{self.model} {'is' if self.created else 'was already'} registered. {self.report._headline()}"

    def _picture(self) -> str:
        return self.report._picture()

    def to_dict(self) -> dict[str, Any]:
        reference = self.report.reference
        return {
            "model": self.model,
            "run_id": self.run_id,
            "url": self.url,
            "source": self.source,
            "created": self.created,
            "task": reference.task,
            "alpha": reference.alpha,
            "n_calibration": reference.n_calibration,
            **self.report.to_dict(),
            "recalibration": list(self.recalibration),
            "notes": list(self.notes),
        }


def _run_params(spec: Calibration) -> dict[str, Any]:
    """Return the settings that took effect."""
    unused = {"classes"} if spec.rule else {"classes", "limit"}
    if spec.method not in ("kernel", "localized"):
        unused.add("standardize")
    return {
        "task": spec.task,
        "time": spec.time_column,
        **{key: value for key, value in spec.options.items() if key not in unused},
    }


def register(
    staging: AbstractContextManager[Any],
    report: Report,
    notes: list[str],
    *,
    name: str,
    job: str,
    tags: Mapping[str, str],
    params: Mapping[str, Any],
    spec: Calibration | None = None,
    draw: Callable[[], dict[str, bytes]] = dict,
) -> TrainResult:
    """Register the model that ``staging`` gives, or return the version that has these ``tags``."""
    made, table = None, tuple(spec.recalibration.table()) if spec and spec.recalibration else ()
    if (version := earlier_version(name, tags)) is None:
        params = {**(_run_params(spec) if spec else {}), **params}
        # Only train's report is of rows that calibration did not see.
        metrics = run_metrics(report) if job == "train" else {}
        with staging as model:
            files = _run_files(report, notes, table, draw())
            made = record_version(
                model, name=name, job=job, params=params, metrics=metrics, files=files, tags=tags
            )
        version = keep_first(name, made, tags)
    source = params.get("source")
    return TrainResult(
        version.uri, version.run_id, version.url, report, tuple(notes), table, source, version is made
    )


def _run_files(
    report: Report, notes: list[str], table: tuple[dict[str, Any], ...], pictures: dict[str, bytes]
) -> dict[str, bytes]:
    """Return the artifacts of a training run, by path."""
    documents: dict[str, dict[str, Any]] = {"report.json": {**report.to_dict(), "notes": notes}}
    if table:
        # In this form MLflow's artifact viewer can show it as a table.
        documents["recalibration.json"] = {
            "columns": list(table[0]),
            "data": [[row.get(key) for key in table[0]] for row in table],
        }
    return {
        **{f"plots/{name}.png": data for name, data in pictures.items()},
        **{name: json.dumps(each, indent=1, allow_nan=False).encode() for name, each in documents.items()},
    }


def _fingerprint(spec: Calibration) -> str:
    """Return a hash of a calibration's rows, in any order, and of its settings."""
    # Options that came later are left out while unset, so that a retry finds an earlier release's version.
    unset = {name for name in ("floor", "ceiling", "outputs") if spec.options[name] is None}
    unset |= {"promise"} if spec.options["promise"] == "coverage" else set()
    options = {name: value for name, value in spec.options.items() if name not in unset}
    settings = [options, spec.time_column, sorted(spec.reference.summary.by_segment)]
    rows = np.sort(spec.calibration_hashes).astype("<u8").tobytes()
    if (weights := spec.thresholds.weights) is not None:
        rows += weights.astype("<f8").tobytes()
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + rows).hexdigest()


def register_calibration(
    conformal: ConformalModel,
    logged: Logged,
    ref: ModelRef | None,
    log: Log | None,
    X: pd.DataFrame,
    y: pd.Series,
    *,
    name: str,
    notes: list[str],
    allow_pickle: bool,
    marks: Mapping[str, str] | None = None,
) -> TrainResult:
    """``marks`` are further tags, which may replace the one by which a retry knows its version."""
    spec = conformal.spec
    report = Report(spec.reference.summary, spec.reference)
    notes = [*notes, *spec.notes, *shortfall_notes(report)]
    if (labelled := len(spec.calibration_hashes)) > (scored := spec.reference.summary.total.rows):
        notes.append(
            f"The threshold rests on {scored:,} of the {labelled:,} rows. The others "
            "were used to fit the recalibrator or the method, which must not see the same rows."
        )
    origin, tags = None, {names.TAG_CALIBRATION: _fingerprint(spec), **(marks or {})}
    if ref is not None:
        origin = ref.uri if ref.uri.startswith(("models:/", "runs:/")) else ref.identity
        tags |= {names.TAG_SOURCE: origin, names.TAG_SOURCE_ID: ref.identity}
    staging = staged(
        conformal,
        id=logged.conformal.id if logged.conformal else None,
        allow_pickle=allow_pickle or logged.pickled,
        code_paths=logged.code_paths,
        inherited_requirements=logged.requirements if logged.conformal or allow_pickle else (),
        inherited_inputs=logged.inputs,
    )
    source, params = FromSharedLog(log, spec) if log else FromModel(conformal), {"source": origin}
    draw = partial(pictures, conformal, report, source.predict(X), y)
    return register(
        staging, report, notes, name=name, job="calibrate", tags=tags, params=params, spec=spec, draw=draw
    )


def register_sets(
    source: Source, name: str, options: RecalibrateOptions, settings: dict[str, object]
) -> TrainResult:
    """``settings`` are the keywords of calibration that were given."""
    if unused := [*sorted(settings.keys() - {"alpha"}), *(["weight"] if options.columns.weight else [])]:
        raise InputError(f"Another library's sets are taken as they are, got {unused[0]}. Leave it out.")
    alpha = parse_keywords(CalibrationOptions, settings).alpha if settings else None
    sets = _measure(source, options, alpha)
    reference = sets.reference
    report = Report(reference.summary, reference)
    notes = [*source.notes, _NOTE, *report.notes]
    if reference.summary.total.interval[1] < 1 - reference.alpha:
        notes.append("These sets cover less than their target already, so `monitor` may alert at once.")
    # The hash keeps the number that it was first made with, so that a retry finds its version.
    content = json.dumps(FOREIGN_SETS.dump(sets) | {"format_version": 2}, separators=(",", ":"))
    tags = {names.TAG_CALIBRATION: hashlib.sha256(content.encode()).hexdigest()}
    params = {"task": reference.task, "alpha": reference.alpha, "n_calibration": reference.n_calibration}
    staging = nullcontext(StagedSets(sets))
    return register(staging, report, notes, name=name, job="calibrate", tags=tags, params=params)


def _measure(source: Source, options: RecalibrateOptions, alpha: float | None) -> ForeignSets:
    assert options.n_calibration is not None
    if options.target is None or alpha is None:
        raise InputError(
            "Another library's sets need the label column and the alpha that they were made with. Give "
            "target (--target) and alpha (--alpha)."
        )
    log = sets_log(source.columns, options.log.column, options.classes, alpha, options.n_calibration)
    columns = as_spelled(source, options.columns)
    rows = select_rows(source, options.reading, options.rows, columns.time)
    target = column_of(rows.labels, options.target, "target")
    kinds: dict[str, Kind] = {**dict.fromkeys(columns.segment, "text"), **log.inputs}
    if columns.time:
        kinds[columns.time] = "time"
    if target in kinds:
        raise InputError(f"The target {target!r} cannot also be the sets, the time or a segment.")
    table = rows.read({**kinds, target: "text"}, target)
    layout = RowLayout(kinds, target, columns.time, columns.segment)
    sets = layout.rows(log, table, log.predict(table))
    sets = sets.take(np.flatnonzero(~np.isnan(sets.truth)))
    require_rows(len(sets), alpha)
    summary = summarise(outcomes := sets.outcomes(), sets.segments)
    check_labels_match(summary, log.reference)
    reference = with_days(replace(log.reference, summary=summary), outcomes, sets.days)
    return ForeignSets(reference, log.classes.values, dict(log.columns), target)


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
    if log is None:
        return [before]
    as_log = (
        f"The rows are taken as a log of what {ref.title} served, so leave out any that another version "
        "served. Whatever was fitted on features stays as it was, as do the rows kept for drift."
    )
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
