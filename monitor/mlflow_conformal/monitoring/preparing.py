"""What a monitor's options mean for one model and one input. All is checked here before a row is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta

import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.columns.weights import check_own_column, weight_column
from mlflow_conformal.diagnosis.commands import JobSource
from mlflow_conformal.diagnosis.drift import require_drift
from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.ledger.ledger_input import LedgerInput, kept_source
from mlflow_conformal.measure.chunks import Progress, open_data
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.measure.label_sources import LabelRules, LabelSource
from mlflow_conformal.measure.prediction_sources import choose_predictions, what_is_known
from mlflow_conformal.measure.reducer import RowLayout, WindowReducer
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.foreign_sets import ForeignSets
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.monitoring.drift_check import DRIFT_WINDOWS, DriftCheck
from mlflow_conformal.monitoring.job_source import job_source
from mlflow_conformal.options.monitoring import (
    AlarmOptions,
    CorrectionOptions,
    DiagnosisOptions,
    MonitorOptions,
    WindowOptions,
)
from mlflow_conformal.options.rows import LabelOptions, LedgerOptions, LogOptions, ReadOptions
from mlflow_conformal.series.advising import Diagnoser
from mlflow_conformal.series.exclusions import FORGET, Exclusion, parse_days
from mlflow_conformal.series.period import RECENT_WINDOWS
from mlflow_conformal.series.read_plan import Since
from mlflow_conformal.series.state import SeriesDefinition
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.sources import NoFilesError, Source
from mlflow_conformal.spellings import as_known
from mlflow_conformal.stats.alarms.alarm_state import AlarmSettings
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.store.decisions import current_user
from mlflow_conformal.store.registry import ModelRef, resolve
from mlflow_conformal.store.series_runs import series_key


@dataclass(frozen=True)
class Job:
    ref: ModelRef
    rows: JobInput
    policy: WindowPolicy
    drift: DriftCheck | None
    diagnoser: Diagnoser


def prepare(uri: str, data: object, options: MonitorOptions, say: Progress) -> Job:
    windows, labels, diagnosis = options.windows, options.labels, options.diagnosis
    if diagnosis.wants_drift:
        require_drift()
    ref, rows = open_input(
        uri, data, windows, labels, options.reading, options.log, diagnosis, options.ledger, say
    )
    policy = window_policy(ref, rows.reducer, windows, labels, options.alarms, options.correction)
    policy, source = replace(policy, waits_out_delay=bool(options.ledger.ledger)), rows.reducer.source
    drift = (
        DriftCheck.of(source, ref.title, say, all_pages=diagnosis.drift_pages)
        if diagnosis.wants_drift and source.inputs
        else None
    )
    named = job_source(uri, ref, data, rows, options)
    return Job(ref, rows, policy, drift, diagnoser(ref, rows.reducer, drift, named))


def open_input(
    uri: str,
    data: object,
    windows: WindowOptions,
    labels: LabelOptions,
    reading: ReadOptions,
    log: LogOptions,
    diagnosis: DiagnosisOptions,
    kept: LedgerOptions,
    progress: Progress,
) -> tuple[ModelRef, JobInput]:
    """Return the version that the URI means, and its rows and labels."""
    named, table = (windows.time, windows.weight, *diagnosis.segment), None
    if data is None and kept.ledger is None:
        raise InputError(
            "A job needs rows, got none. Give DATA; only with --ledger can it bring labels alone."
        )
    try:
        table = None if data is None else open_data(data, reading)
    except NoFilesError:
        # To a job that watches for silence, an empty folder is no rows.
        if windows.max_silence is None or what_is_known(resolve(uri), log)[0] is None:
            raise
    ref, as_of = resolve(uri), windows.now()
    progress(f"Loading {ref.title}")
    # An as_of in the future must not cut retention short.
    today = min(as_of, datetime.now(UTC)).astimezone(UTC).date()
    ledger = Ledger.of(kept.ledger, ref, windows.stream, today) if kept.ledger else None
    source: PredictionSource | None = None
    if table is None:
        spec = what_is_known(ref, log)[0]
        if isinstance(spec, ForeignSets):
            own: tuple[str | None, ...] = (*spec.columns.values(), spec.target)
            labels, spec = replace(labels, target=labels.target or spec.target), None
        else:
            own = (*spec.inputs, *spec.output_columns, spec.target) if spec else ()
        table = _no_rows(
            (*own, *named, windows.version_column, labels.id, labels.target, *log.column.values())
        )
        source = kept_source(ledger, spec) if ledger else None
    source = source or choose_predictions(ref, table, log, others=named, features=diagnosis.wants_drift)
    rows = job_input(
        ref,
        table,
        source,
        replace(windows, as_of=as_of),
        labels,
        reading,
        diagnosis,
        progress,
        keeps=bool(ledger),
    )
    if ledger is None:
        return ref, rows
    # Files are dated by the day, so a part of a day counts as a whole one.
    expired_before = today + timedelta(days=(-kept.ledger_retention).days)
    return ref, LedgerInput(**vars(rows), ledger=ledger, id=str(labels.id), expired_before=expired_before)


def job_input(
    ref: ModelRef,
    table: Source,
    source: PredictionSource,
    windows: WindowOptions,
    labels: LabelOptions,
    reading: ReadOptions,
    diagnosis: DiagnosisOptions,
    progress: Progress,
    *,
    keeps: bool = False,
) -> JobInput:
    """``keeps`` says that a ledger keeps the rows, which then need their ids and may lack their labels."""
    if windows.version_column and ref.version is None:
        raise InputError(f"version_column needs a registered version, got {ref.title}. Leave it out.")
    as_of, sampled = windows.now(), DRIFT_WINDOWS if diagnosis.wants_drift else RECENT_WINDOWS
    apart = _open_labels(labels, reading, source, as_of)
    layout = _row_layout(table, source, labels, windows, diagnosis.segment, keeps=keeps)
    reducer = WindowReducer(source, layout, reading, as_of, sampled, windows.calendar, ref.version)
    size = windows.window if isinstance(windows.window, int) else None
    return JobInput(table, apart, reducer, size, _since(windows, table), progress)


def diagnoser(
    ref: ModelRef, reducer: WindowReducer, drift: DriftCheck | None = None, source: JobSource | None = None
) -> Diagnoser:
    layout = reducer.layout
    return Diagnoser(
        ref.uri,
        reducer.source.calibration,
        source,
        layout.segments,
        drift,
        weighted=bool(layout.weight),
        zone=reducer.reading.zone,
        predict=reducer.source.predict if isinstance(reducer.source, FromModel) else None,
    )


def _open_labels(
    labels: LabelOptions, reading: ReadOptions, source: PredictionSource, as_of: datetime
) -> LabelSource | None:
    """Open the labels, if they are kept apart from the rows."""
    if labels.labels is None or labels.id is None:
        return None
    if (target := _target_of(source, labels)) is None:
        raise InputError(
            "The model does not know its target's name. Name the column of labels with --target."
        )
    rules = LabelRules(labels.id, target, _label_kind(source.reference), labels.label_time, as_of)
    try:
        reading = replace(reading, table=labels.labels_table, query=labels.labels_query)
        return LabelSource(open_data(labels.labels, reading), rules)
    except NoFilesError:
        # Before the delay has first passed there are none; if none come, labels_overdue says so.
        if labels.label_delay is None:
            raise
    return LabelSource(_no_rows(rules.columns), rules)


def _target_of(source: PredictionSource, labels: LabelOptions) -> str | None:
    registered = source.registered_target if isinstance(source, FromLog) else None
    return labels.target or (source.calibration.target if source.calibration else registered)


def _row_layout(
    rows: Source,
    source: PredictionSource,
    labels: LabelOptions,
    windows: WindowOptions,
    segments: Sequence[str],
    *,
    keeps: bool,
) -> RowLayout:
    """Return the columns to read, each under the name by which the model knows it."""
    reference, target, apart = source.reference, _target_of(source, labels), labels.labels is not None
    # The target's values are the classes, which are always tallied.
    classes = target or "class"
    wanted = [name for name in segments if not reference.classes or as_known(name, [classes]) != classes]
    watch_classes = len(wanted) < len(segments)
    is_beside = bool(target and not apart and ((labels.target and not keeps) or rows.find(target)))
    if not (is_beside or apart or keeps):
        target = None
    if target in source.inputs:
        raise InputError(f"The target must not be one of the model's inputs, got {target!r}. Check --target.")
    if (by := reference.owed_by_column) and by in reference.summary.by_segment and rows.find(by):
        wanted.append(by)
    known = (*source.inputs, *reference.summary.by_segment)
    segments = tuple(dict.fromkeys(as_known(name, known) for name in wanted))
    columns: dict[str, Kind] = dict.fromkeys(
        (*segments, *([str(labels.id)] if apart or keeps else [])), "text"
    )
    if version := windows.version_column:
        columns[version] = "text"
    if time := windows.time and as_known(windows.time, source.inputs):
        columns[time] = "time"
    if target and is_beside:
        columns[target] = _label_kind(reference)
    if weight := weight_column(windows.weight, calibrated_with=reference.summary.is_weighted):
        check_own_column(weight, (*columns, *source.inputs, target))
        columns[weight] = "number"
    return RowLayout({**columns, **source.inputs}, target, time, segments, watch_classes, version, weight)


def _since(windows: WindowOptions, rows: Source) -> Since:
    if isinstance(windows.since, datetime):
        return windows.since
    return "all" if windows.restate else windows.since or ("open" if rows.grows else "all")


def window_policy(
    ref: ModelRef,
    reducer: WindowReducer,
    windows: WindowOptions,
    labels: LabelOptions,
    alarms: AlarmOptions,
    correction: CorrectionOptions,
) -> WindowPolicy:
    reference, stream = reducer.source.reference, windows.stream
    size = str(windows.calendar or (f"{windows.window} rows" if windows.window else "one per input"))
    by, at = current_user(), datetime.now(UTC).replace(microsecond=0)
    return WindowPolicy(
        series=series_key(ref, stream),
        stream=stream,
        definition=SeriesDefinition(
            size, reducer.reading.zone, windows.time is not None, reference.alpha, windows.weighted
        ),
        title=ref.title if stream == names.DEFAULT_STREAM else f"{ref.title} ({stream})",
        target=_target_of(reducer.source, labels) or reducer.layout.target or "class",
        reference=reference,
        as_of=reducer.as_of,
        calendar=windows.calendar,
        label_delay=labels.label_delay,
        max_silence=windows.max_silence,
        min_labels=labels.min_labels,
        min_label_share=labels.min_label_share,
        calibration=reducer.source.calibration,
        adapt=correction.adapt,
        reset_threshold=correction.reset_threshold,
        watch_classes=reducer.layout.watch_classes,
        exclusions=tuple(Exclusion(*parse_days(each), by, at) for each in windows.exclude if each != FORGET),
        forgets_exclusions=FORGET in windows.exclude,
        alarms=AlarmSettings(**{each.name: getattr(alarms, each.name) for each in fields(AlarmSettings)}),
    )


def _label_kind(reference: Reference) -> Kind:
    return "number" if reference.task == "regression" else "text"


def _no_rows(columns: Iterable[str | None]) -> Source:
    return open_data(pd.DataFrame(columns=list(set(columns) - {None})), ReadOptions())
