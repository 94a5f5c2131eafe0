"""Register a version from another library's sets, which can be monitored but not calibrated."""

import hashlib
import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.columns.labels import check_labels_match
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.sets_flavor import StagedSets
from mlflow_conformal.measure.labelled_rows import select_rows
from mlflow_conformal.model.baseline import with_days
from mlflow_conformal.model.calibrate import day_numbers
from mlflow_conformal.model.foreign_sets import FOREIGN_SETS, ForeignSets, sets_log
from mlflow_conformal.model.rows import RowLayout
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.calibration import CalibrationOptions
from mlflow_conformal.options.training import RecalibrateOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.conformal.quantile import require_rows
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.training.train_result import TrainResult, register
from mlflow_conformal.training.training_rows import as_spelled, column_of
from mlflow_conformal.validation import parse_keywords

_NOTE = (
    "The version holds no model and no scores, only the figures of these sets. `monitor` watches their "
    "coverage and set size; it cannot predict, adapt, be refreshed or be gated."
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
    sets = sets.take(labelled := np.flatnonzero(~np.isnan(sets.truth)))
    require_rows(len(sets), alpha)
    summary = summarise(outcomes := sets.outcomes(), sets.segments)
    check_labels_match(summary, log.reference)
    days = day_numbers(table, columns.time)
    reference = with_days(
        replace(log.reference, summary=summary), outcomes, None if days is None else days[labelled]
    )
    return ForeignSets(reference, log.classes.values, dict(log.columns), target)
