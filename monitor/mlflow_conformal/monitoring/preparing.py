"""What a monitor's options mean for one model and one input. All is checked here before a row is read."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import partial

import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.columns.labels import Key, check_own_column, weight_column
from mlflow_conformal.columns.values import add_column
from mlflow_conformal.diagnosis import drift
from mlflow_conformal.diagnosis.drift import Drift, require_drift
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.ledger.kept_rows import kept_source
from mlflow_conformal.ledger.ledger_input import LedgerInput
from mlflow_conformal.measure import prediction_sources
from mlflow_conformal.measure.chunks import Progress, open_data
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.measure.label_join import LabelRules, LabelSource
from mlflow_conformal.measure.reducer import WindowReducer
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.raw_outputs import ForeignSets
from mlflow_conformal.model.rows import RowLayout
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.monitoring import MonitorOptions, WindowOptions
from mlflow_conformal.options.rows import LabelOptions, ReadOptions
from mlflow_conformal.series.controls import FORGET, Exclusion, parse_days
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.read_plan import ReadPlan, Since, merged, plan_read
from mlflow_conformal.series.state import BEGINNING, SeriesDefinition, SeriesStore, Update
from mlflow_conformal.series.status import RECENT_WINDOWS
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.sources import NoFilesError, Source
from mlflow_conformal.spellings import as_known, loose
from mlflow_conformal.stats.alarms.budget import AlarmSettings
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.store.alias_timeline import AliasHistory
from mlflow_conformal.store.commit_log import undamaged
from mlflow_conformal.store.connection import try_to_write
from mlflow_conformal.store.decisions import current_user
from mlflow_conformal.store.registry import ModelRef, resolve
from mlflow_conformal.store.series_runs import generations, series_key
from mlflow_conformal.store.version_tags import require_room

DRIFT_WINDOWS = 366


@dataclass(frozen=True)
class DriftCheck:
    """Measures each sample once, which takes seconds. With ``all_pages``, every window gets its page."""

    calibration: Calibration
    all_pages: bool
    progress: Progress
    _measured: dict[Sample, Drift] = field(default_factory=dict)

    @classmethod
    def of(cls, source: PredictionSource, title: str, progress: Progress, *, all_pages: bool) -> "DriftCheck":
        if source.calibration is None or source.calibration.sample is None:
            raise InputError(
                f"drift needs reference rows, and {title} keeps none. Calibrate it with reference_rows "
                "above 0, or leave out --drift."
            )
        if not source.has_features:
            raise InputError(
                "drift needs the model's features, which this log lacks. Add them, or leave out --drift."
            )
        return cls(source.calibration, all_pages, progress)

    def __call__(self, sample: Sample) -> Drift:
        if sample not in self._measured:
            self.progress(f"Measuring drift in window {len(self._measured) + 1:,}")
            rows = self.calibration.comparable(sample.rows)
            self._measured[sample] = drift.measure_drift(rows, self.calibration.sample)
        return self._measured[sample]

    def pages(self, measured: Measurements, update: Update) -> dict[str, str]:
        """Return Evidently's pages, which are large: where an alert starts, or on request for all."""
        wanted = {each.fired_step for each in update.new_alerts} | set(
            update.summaries if self.all_pages else ()
        )
        pages: dict[str, str] = {}

        def draw(name: str, sample: Sample) -> None:
            pages[name] = drift.drift_page(self.calibration.comparable(sample.rows), self.calibration.sample)

        for slot, sample in measured.samples.items():
            if (step := update.steps[slot]) in wanted:
                try_to_write("the pages of drift", partial(draw, names.drift_page(step), sample))
        return pages


@dataclass(frozen=True)
class Job:
    """The work on one version. ``uri`` is what the job was given, and ``ref`` what that means now."""

    uri: str
    ref: ModelRef
    options: MonitorOptions
    input: JobInput
    policy: WindowPolicy
    drift: DriftCheck | None

    @property
    def alias(self) -> AliasHistory:
        return AliasHistory(self.uri, self.ref, self.policy.stream)

    @property
    def publishes_thresholds(self) -> bool:
        """A served model can follow one series only."""
        return self.ref.version is not None and self.policy.stream == names.DEFAULT_STREAM

    def plan(self, past: SeriesStore) -> ReadPlan:
        """Say which rows are needed, given a series' past and the times at which other versions served."""
        handovers = self.alias.handovers(is_new=past.state is None) if self.input.may_mix_versions else None
        plan = plan_read(past, self.policy, self.input.since, handovers)
        if start := self.ref.judged_from:
            # The rows that a repair rested on would flatter its version, and those before them are stale.
            return replace(plan, others_served=merged([*plan.others_served, (BEGINNING, start)]))
        return plan


def prepare(uri: str, data: object, options: MonitorOptions, say: Progress) -> Job:
    options = prediction_sources.with_log_columns(uri, data, options)
    if options.diagnosis.wants_drift:
        require_drift()
    ref, rows = open_input(uri, data, options, say)
    return job_on(uri, ref, rows, options)


def job_on(uri: str, ref: ModelRef, rows: JobInput, options: MonitorOptions) -> Job:
    source, diagnosis = rows.reducer.source, options.diagnosis
    regained = AliasHistory(uri, ref, options.windows.stream).regained(rows.reducer.as_of)
    policy = replace(window_policy(ref, rows.reducer, options), reading=rows.reading, regained=regained)
    if policy.adapt and source.calibration:
        require_room(len(source.calibration.score_groups) - 1)
    drift = (
        DriftCheck.of(source, ref.title, rows.progress, all_pages=diagnosis.drift_pages)
        if diagnosis.wants_drift and source.inputs
        else None
    )
    return Job(uri, ref, options, rows, policy, drift)


def open_input(
    uri: str, data: object, options: MonitorOptions, progress: Progress
) -> tuple[ModelRef, JobInput]:
    """Return the version that the URI means, and its rows and labels."""
    windows, log = options.windows, options.log
    if data is None and options.ledger.ledger is None:
        raise InputError(
            "A job needs rows, got none. Give DATA; only with --ledger can it bring labels alone."
        )
    ref = resolve(uri)
    try:
        table = None if data is None else prediction_sources.open_rows(data, ref, options.reading, log.alpha)
    except NoFilesError:
        # To a job that watches for silence, an empty folder is no rows.
        if windows.max_silence is None or prediction_sources.what_is_known(ref, log)[0] is None:
            raise
        table = None
    progress(f"Loading {ref.title}")
    if table is None:
        return ref, _without_rows(ref, options, progress)
    known = next(
        (each.state.reading for each in undamaged(generations(ref, windows.stream)[-1:]) if each.state), None
    )
    log, drift = prediction_sources.as_remembered(log, known, table), options.diagnosis.wants_drift
    source = prediction_sources.choose_predictions(ref, table, log, others=_named(options), features=drift)
    reading = prediction_sources.reading_of(source, log)
    if known and reading and known.form != reading.form and not (windows.restate or options.dry_run):
        raise InputError(
            f"The stream {windows.stream!r} reads {known}, and this input would be read as {reading}. Keep "
            "it as it was, rebuild the series with --restate, or start another with --stream NAME."
        )
    return ref, replace(job_input(ref, table, source, options, progress), reading=reading)


def _without_rows(ref: ModelRef, options: MonitorOptions, progress: Progress) -> JobInput:
    spec, labels, log = prediction_sources.what_is_known(ref, options.log)[0], options.labels, options.log
    if isinstance(spec, ForeignSets):
        own: tuple[str | None, ...] = (*spec.columns.values(), spec.target)
        options = replace(options, labels=replace(labels, target=labels.target or spec.target))
        spec = None
    else:
        own = (*spec.inputs, *spec.output_columns, spec.target) if spec else ()
    table = _no_rows((*own, *_named(options), labels.target, *log.column.values()))
    if address := options.ledger.ledger:
        return job_input(
            ref, table, kept_source(Ledger.of(address, ref, options.windows.stream), spec), options, progress
        )
    return job_input(ref, table, prediction_sources.choose_predictions(ref, table, log), options, progress)


def _named(options: MonitorOptions) -> tuple[str | None, ...]:
    """Return the columns that a job needs however its predictions are made."""
    windows = options.windows
    return (
        windows.time,
        windows.weight,
        windows.version_column,
        *options.diagnosis.segment,
        *options.labels.id,
    )


def job_input(
    ref: ModelRef, table: Source, source: PredictionSource, options: MonitorOptions, progress: Progress
) -> JobInput:
    windows, address = options.windows, options.ledger.ledger
    if windows.version_column and ref.version is None:
        raise InputError(f"version_column needs a registered version, got {ref.title}. Leave it out.")
    sampled = DRIFT_WINDOWS if options.diagnosis.wants_drift else RECENT_WINDOWS
    layout, key = _row_layout(table, source, options)
    reducer = WindowReducer(
        source, layout, windows.now(), sampled, windows.calendar, ref.version, options.reading.zone
    )
    size = windows.window if isinstance(windows.window, int) else None
    rows = JobInput(
        table, _open_labels(options, reducer, key), reducer, size, _since(windows, table), progress
    )
    if address is None:
        return rows
    ledger = Ledger.of(address, ref, windows.stream)
    return LedgerInput(**vars(rows), ledger=ledger, key=key, retention=options.ledger.ledger_retention)


def _open_labels(options: MonitorOptions, reducer: WindowReducer, key: Key) -> LabelSource | None:
    """Open the labels, if they are kept apart from the rows."""
    labels, target = options.labels, reducer.layout.target
    if labels.labels is None:
        return None
    if target is None:
        raise InputError(
            "The model does not know its target's name. Name the column of labels with --target."
        )
    try:
        source = open_data(
            labels.labels, replace(options.reading, table=labels.labels_table, query=labels.labels_query)
        )
    except NoFilesError:
        # Before the delay has first passed there are none; if none come, labels_overdue says so.
        if labels.label_delay is None:
            raise
        source = _no_rows((*labels.id, target, labels.label_time))
    time = labels.label_time and add_column(key.columns, labels.label_time, "time")
    kind = _label_kind(reducer.source.reference)
    return LabelSource(source, LabelRules(key, target, kind, time, reducer.as_of, reducer.layout.version))


def _target_of(source: PredictionSource, labels: LabelOptions) -> str | None:
    registered = source.registered_target if isinstance(source, FromLog) else None
    return labels.target or (source.calibration.target if source.calibration else registered)


def _watches_classes(source: PredictionSource, options: MonitorOptions) -> list[str]:
    """Return the segments that name the target. Its values are the classes, which are always tallied."""
    classes = _target_of(source, options.labels) or "class"
    return [
        x for x in options.diagnosis.segment if source.reference.classes and as_known(x, [classes]) == classes
    ]


def _row_layout(rows: Source, source: PredictionSource, options: MonitorOptions) -> tuple[RowLayout, Key]:
    """Return the columns to read, each under the name by which the model knows it, and the rows' key."""
    labels, windows, reference = options.labels, options.windows, source.reference
    target, apart, keeps = _target_of(source, labels), labels.labels is not None, bool(options.ledger.ledger)
    wanted = [name for name in options.diagnosis.segment if name not in _watches_classes(source, options)]
    if (by := reference.owed_by_column) and by in reference.summary.by_segment and rows.find(by):
        wanted.append(by)
    known = (*source.inputs, *reference.summary.by_segment)
    segments = tuple(dict.fromkeys(as_known(name, known) for name in wanted))
    columns: dict[str, Kind] = {**dict.fromkeys(segments, "text"), **source.inputs}
    is_beside = bool(target and not apart and ((labels.target and not keeps) or rows.find(target)))
    if target in source.inputs and (is_beside or type(source) is FromModel):
        raise InputError(f"The target must not be one of the model's inputs, got {target!r}. Check --target.")
    if target and is_beside:
        columns[target] = _label_kind(reference)
    elif target in columns:
        # A log may call its prediction what the labels call the truth.
        target = f"{target} "
    time = windows.time and add_column(columns, as_known(windows.time, source.inputs), "time")
    version = windows.version_column and add_column(columns, windows.version_column, "text")
    key = Key.of(labels.id, windows.time).added_to(columns)
    if weight := weight_column(windows.weight, calibrated_with=reference.summary.is_weighted):
        check_own_column(weight, (*columns, target))
        columns[weight] = "number"
    target = target if is_beside or apart or keeps else None
    # A ledger tells rows apart by itself.
    return RowLayout(
        columns, target, time, segments, weight, version, None if keeps or not labels.id else key
    ), key


def _since(windows: WindowOptions, rows: Source) -> Since:
    if isinstance(windows.since, datetime):
        return windows.since
    return "all" if windows.restate else windows.since or ("open" if rows.grows else "all")


def window_policy(ref: ModelRef, reducer: WindowReducer, options: MonitorOptions) -> WindowPolicy:
    windows, labels, alarms, correction = options.windows, options.labels, options.alarms, options.correction
    reference, stream, spec = reducer.source.reference, windows.stream, reducer.source.calibration
    if spec and spec.served_alpha and stream == names.DEFAULT_STREAM:
        raise InputError(
            f"{ref.title} is monitored at its own alpha, {spec.served_alpha}, got {spec.alpha}. Give another "
            "level a stream of its own, with --stream NAME."
        )
    size = str(windows.calendar or (f"{windows.window} rows" if windows.window else "one per input"))
    by, at = current_user(), datetime.now(UTC).replace(microsecond=0)
    return WindowPolicy(
        series=series_key(ref, stream),
        stream=stream,
        definition=SeriesDefinition(
            size, options.reading.zone, windows.time is not None, reference.alpha, windows.weighted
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
        watch_classes=bool(_watches_classes(reducer.source, options)),
        waits_out_delay=bool(options.ledger.ledger),
        exclusions=tuple(Exclusion(*parse_days(each), by, at) for each in windows.exclude if each != FORGET),
        forgets_exclusions=FORGET in windows.exclude,
        alarms=AlarmSettings(**{each.name: getattr(alarms, each.name) for each in fields(AlarmSettings)}),
    )


def _label_kind(reference: Reference) -> Kind:
    return "number" if reference.task == "regression" else "text"


def _no_rows(columns: Iterable[str | None]) -> Source:
    names = {loose(name): name for name in columns if name}
    return open_data(pd.DataFrame(columns=list(names.values())), ReadOptions())
