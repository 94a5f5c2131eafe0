"""The rows that a repair rests on: those since the change, the earlier to calibrate, the later to gate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import accumulate

import numpy as np
import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.diagnosis.inputs import broken_inputs
from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.as_log import read_log
from mlflow_conformal.ledger.ledger_input import LedgerInput
from mlflow_conformal.measure.chunks import open_data, reduce_chunks
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.measure.reducer import WindowReducer
from mlflow_conformal.measure.summarising import with_times
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.log_refresh import Log
from mlflow_conformal.model.rows import FromRows, RowLayout, as_tick
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.options.rows import ReadOptions, RowOptions
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import AlertRecord, Window
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.stats.alarms.budget import steps_in
from mlflow_conformal.text import counted, time_span, when

# A shorter spell may be an incident or a weekend, whose scores would not fit the days after it.
_LEAST_SPELL = timedelta(days=3)
# Rows older than the first are used only while the labels are few, and none older than the second.
_RECENT, _OLDEST = timedelta(days=28), timedelta(days=90)
_LABELS_ENOUGH = 600
_SHARE_TO_CALIBRATE = 0.5
# Each part must expect so many misses, which at alpha 0.1 is the gate's own 100 rows.
_LEAST_MISSES = 10
# More rows would cost memory, and move no threshold.
_MOST_ROWS = 100_000
_LABEL = "label to repair by"


@dataclass(frozen=True, eq=False)
class RepairRows:
    """Rows as a ``layout`` names them, all from before ``until``. Without a ``log`` they hold features."""

    earlier: pd.DataFrame
    later: pd.DataFrame
    layout: RowLayout
    log: Log | None
    until: datetime
    later_days: str


def rows_since_change(job: Job, past: SeriesStore, alarm: AlertRecord, spec: Calibration) -> RepairRows:
    """Raise ``InputError`` unless the input or the ledger has enough rows of the settled windows."""
    assert past.state is not None
    windows, zone = _recent(_since_change(job, past, alarm)), job.policy.timezone
    # Off the calendar, a window ends with its last row.
    past_end = timedelta(microseconds=0 if job.policy.calendar else 1)
    spans = [(each.start, each.end + past_end) for each in windows if each.start and each.end]
    labels, needed = sum(each.counted for each in windows), round(2 * _LEAST_MISSES / spec.alpha)
    since, until = min(spans)[0], max(spans)[1]
    if labels < needed:
        raise InputError(
            f"There are too few rows yet: {counted(labels, spec.promise.row)} since {when(since, zone)}, "
            f"and a repair needs {needed:,}."
        )
    rows = _kept(job, spec, since, until) if isinstance(job.rows, LedgerInput) else job.rows
    reducer = replace(rows.reducer, plan=ReadPlan(past.state.absences), slots=None)
    layout, share = reducer.layout, _MOST_ROWS / sum(each.metrics[names.ROWS] for each in windows)
    assert layout.time and layout.target
    pick = partial(_pick, reducer, spans, share)
    parts = reduce_chunks(rows.source, layout.columns, pick, since=(layout.time, since), labels=rows.labels)
    frame = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    if layout.target in frame and reducer.source.has_features:
        frame = _without_broken_days(frame, _days(frame[layout.time], zone), spec)
    times = frame[layout.time][frame[layout.target].notna()] if layout.target in frame else pd.Series()
    if len(times) < needed or times.nunique() < 2:
        raise InputError(
            f"The input has too few rows: {len(times):,} sound ones with labels since {when(since, zone)}, "
            f"and a repair needs {needed:,}, of more than one time. Give those rows too, or use --ledger."
        )
    is_later = frame[layout.time] >= _cut(times, zone)
    first, last = _days(frame[layout.time][is_later], zone).dt.tz_localize("UTC").agg(["min", "max"])
    later_days = time_span(first, last, "UTC", inclusive=True)
    # A log may give its prediction the target's name, from which a job tells it by a trailing space.
    frame, layout = frame.rename(columns={layout.target: _LABEL}), replace(layout, target=_LABEL)
    log = None if type(reducer.source) is FromModel else reducer.source
    return RepairRows(frame[~is_later], frame[is_later], layout, log, until, later_days)  # type: ignore[arg-type]


def _since_change(job: Job, past: SeriesStore, alarm: AlertRecord) -> list[Window]:
    """Return the sound windows after the one that the change came in, which holds rows of both kinds."""
    records = past.records(latest=steps_in(_OLDEST.days, job.policy.step_days))
    windows = [
        each.window
        for step, each in records.items()
        if step >= (alarm.onset_step or 0) and each.window.settled and each.window.counted
        if not (each.excluded_from_alarms or each.broken)
    ]
    if windows and not alarm.alert.segment:
        windows = windows[_change_among(windows, job.policy.reference.target) :]
    if not (windows and windows[0].start and windows[-1].at - windows[0].start >= _LEAST_SPELL):
        raise InputError(
            f"There are too few rows yet: a repair waits for {counted(_LEAST_SPELL.days, 'settled day')} "
            "after a change, in case it passes."
        )
    return windows[1:] or windows


def _change_among(windows: Sequence[Window], target: float) -> int:
    """Return from which window on coverage is nearer to its latest level than to the target.

    An alarm's own estimate is often early, and healthy rows among the scores would leave a repair short.
    """
    coverage = np.array([each.figures[names.COVERAGE] for each in windows])
    labels, latest = np.array([each.counted for each in windows]), slice(2 * len(windows) // 3, None)
    level = np.average(coverage[latest], weights=labels[latest])
    nearer = labels * ((coverage - target) ** 2 - (coverage - level) ** 2)
    return int(np.cumsum(nearer[::-1])[::-1].argmax())


def _recent(windows: list[Window]) -> list[Window]:
    newer = accumulate((each.counted for each in reversed(windows)), initial=0)
    return [
        window
        for window, labels in zip(reversed(windows), newer, strict=False)
        if (age := windows[-1].at - window.at) < _RECENT or (age < _OLDEST and labels < _LABELS_ENOUGH)
    ]


def _kept(job: Job, spec: Calibration, since: datetime, until: datetime) -> JobInput:
    """Return the ledger's labelled rows of a period as a job's input."""
    assert isinstance(job.rows, LedgerInput)
    layout, period = job.rows.reducer.layout, RowOptions(since=since, until=until)
    named = {"target": None, "time": None, "weight": layout.weight or names.UNWEIGHTED}
    kept = read_log(job.rows.ledger, job.ref, spec, job.policy.stream, period, **named)
    source = open_data(kept.table, ReadOptions())
    log, segments = FromRows.found(spec, source.columns), tuple(filter(source.find, layout.segments))
    assert log is not None
    columns = {**dict.fromkeys(segments, "text"), **log.inputs, kept.time: "time"}
    columns[kept.target] = "number" if spec.task == "regression" else "text"
    columns |= {layout.weight: "number"} if layout.weight else {}
    layout = RowLayout(columns, kept.target, kept.time, segments, layout.weight)  # type: ignore[arg-type]
    reducer = replace(job.rows.reducer, source=log, layout=layout)
    return JobInput(source, None, reducer, None, since, job.rows.progress)


def _pick(
    reducer: WindowReducer, spans: Sequence[tuple[datetime, datetime]], share: float, chunk: pd.DataFrame
) -> list[pd.DataFrame]:
    """Return a ``share`` of the rows in the spans that the job itself would judge, whatever the chunks."""
    clock = reducer.layout.clock(chunk)
    assert clock is not None
    starts, ends = (np.sort([as_tick(each) for each in edges]) for edges in zip(*spans, strict=True))
    wanted = starts.searchsorted(clock, "right") > ends.searchsorted(clock, "right")
    if share < 1:
        wanted &= with_times(reducer.source.row_hashes(chunk), clock) < share * 2.0**64
    return [reducer.predict(chunk[wanted]).chunk] if wanted.any() else []


def _days(times: pd.Series, zone: str) -> pd.Series:
    return times.dt.tz_convert(zone).dt.tz_localize(None).dt.normalize()


def _without_broken_days(frame: pd.DataFrame, days: pd.Series, spec: Calibration) -> pd.DataFrame:
    """A job checks the inputs of its newest windows only, so its records may not know of a fault."""
    broken = [
        day
        for day, rows in frame[list(spec.inputs)].groupby(days)
        if spec.sample is not None and broken_inputs(spec.comparable(rows), spec.sample, beyond_growth=True)
    ]
    return frame[~days.isin(broken)]


def _cut(times: pd.Series, zone: str) -> datetime:
    """Return when the gate's rows begin: with a day if there are several, as a day's rows err together."""
    days = _days(times, zone)
    groups = times.groupby(days if days.nunique() > 1 else times).agg(["min", "size"])
    before = groups["size"].cumsum().to_numpy()[:-1]
    cut: datetime = groups["min"].iloc[1 + np.abs(before - _SHARE_TO_CALIBRATE * len(times)).argmin()]
    return cut
