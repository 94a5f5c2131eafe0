"""From a chunk of rows to a summary for each window. The same code runs on one machine and on Spark."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from mlflow_conformal.columns.hashes import hash_columns
from mlflow_conformal.columns.labels import as_groups, label_hashes
from mlflow_conformal.columns.weights import read_weights
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.measure.recutting import HeldPredictions
from mlflow_conformal.measure.scored_rows import ScoredRows, as_tick, as_time, with_times
from mlflow_conformal.measure.unpredictable import predict_sound_rows
from mlflow_conformal.model.adaptation import in_force
from mlflow_conformal.model.evaluate import read_segments
from mlflow_conformal.model.predictions import Predictions, PredictionSource, score
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.series.calendar import Calendar
from mlflow_conformal.series.measurements import LeftOut, Measurements
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.window_summary import Arrival
from mlflow_conformal.sources import open_source
from mlflow_conformal.stats.arrays import Bools, Hashes, Ints, Rows

NO_SLOT = -1
_ROWS_TO_CHECK_A_LOG = 2_000
_ROWS_TO_CHECK_INPUTS = 500
_NO_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True)
class RowLayout:
    """The columns to read, with their kinds, and what some of them are for."""

    columns: Mapping[str, Kind]
    target: str | None
    time: str | None
    segments: tuple[str, ...]
    watch_classes: bool
    version: str | None = None
    weight: str | None = None


@dataclass(frozen=True)
class PredictedRows:
    """The rows of a chunk that belong in a window, with the slot and the time of each."""

    chunk: pd.DataFrame
    predictions: Predictions
    slots: Ints
    clock: Ints | None


@dataclass(frozen=True)
class WindowReducer:
    """Measures chunks under a ``plan``, and samples the newest ``sampled`` windows.

    A row's slot is its window's number on the ``calendar``, or ``slots[row number]``, or else 0. Under
    correction it is measured at the plan's thresholds; with ``only``, just those slots are, at theirs.
    Its prediction is then also left in ``held``, if that is given.
    """

    source: PredictionSource
    layout: RowLayout
    reading: ReadOptions
    as_of: datetime
    sampled: int
    calendar: Calendar | None = None
    version: str | None = None
    plan: ReadPlan = field(default_factory=ReadPlan)
    slots: Ints | None = None
    only: Mapping[int, tuple[float, ...]] | None = None
    held: HeldPredictions | None = None

    @property
    def nothing(self) -> Measurements:
        return Measurements(self.plan, sampled=self.sampled)

    @property
    def corrects(self) -> bool:
        return self.plan.served is not None

    @property
    def outputs(self) -> int:
        return len(self.source.classes.values)

    def __call__(self, chunk: pd.DataFrame) -> Measurements:
        return self.reduce(self.predict(chunk))

    def predict(self, chunk: pd.DataFrame) -> tuple[PredictedRows | None, LeftOut]:
        chunk, clock, left_out = self.usable(chunk)
        slots = self._slots_of(chunk, clock)

        def kept(rows: Bools) -> tuple[pd.DataFrame, Ints, Ints | None]:
            return (
                (chunk, slots, clock)
                if rows.all()
                else (chunk[rows], slots[rows], None if clock is None else clock[rows])
            )

        if self.only is not None:
            chunk, slots, clock = kept(np.isin(slots, list(self.only)))
        if not len(chunk):
            return None, left_out
        sound, predictions, cause = predict_sound_rows(self.source, chunk)
        left_out = replace(left_out, unpredictable=Counter(slots[~sound].tolist()), cause=cause)
        if predictions is None:
            return None, left_out
        chunk, slots, clock = kept(sound)
        if (
            self.plan.served is None
            and (differs := predictions.take(slice(_ROWS_TO_CHECK_A_LOG)).differs_from(())) is not None
        ):
            left_out = replace(left_out, unlike_this_version=int(differs.sum()) - int((~differs).sum()))
        return PredictedRows(chunk, predictions, slots, clock), left_out

    def reduce(self, predicted: tuple[PredictedRows | None, LeftOut]) -> Measurements:
        rows, left_out = predicted
        if rows is None:
            return replace(self.nothing, left_out=left_out)
        windows = self._windows(rows, self._scored(rows))
        arrivals = {
            slot: window.arrival(self.plan.seen_until.get(slot), self.source.calibration)
            for slot, (window, _) in windows.items()
        }
        total = replace(self.nothing, arrivals=arrivals, left_out=left_out)
        return self._with_samples(total, rows, windows, checks=self.corrects)

    def sample(self, rows: PredictedRows, hashes: Hashes) -> Measurements:
        """Return the samples alone, and an empty arrival for each slot. It needs the ``row_hashes``."""
        windows = self._windows(rows, self._scored(rows, hashes))
        total = replace(self.nothing, arrivals=dict.fromkeys(windows, Arrival()))
        return self._with_samples(total, rows, windows, checks=True)

    def _windows(self, rows: PredictedRows, scored: ScoredRows) -> dict[int, tuple[ScoredRows, Rows]]:
        """Return each slot's rows as they were served, and their places in the chunk."""
        windows = {}
        for slot, part in _rows_by_slot(rows.slots):
            window = scored.take(part)
            if self.corrects:
                predictions = rows.predictions.take(part)
                window = window.served_at(predictions, self._thresholds(slot))
                if self.held:
                    self.held.hold(slot, window, predictions, rows.chunk.index.to_numpy()[part])
            windows[slot] = window, part
        return windows

    def _with_samples(
        self,
        total: Measurements,
        rows: PredictedRows,
        windows: Mapping[int, tuple[ScoredRows, Rows]],
        *,
        checks: bool,
    ) -> Measurements:
        if self.corrects:
            total = replace(total, thresholds={slot: self._thresholds(slot) for slot in windows})
        if not ((spec := self.source.calibration) and self.source.has_features):
            return total
        features, newest = rows.chunk[list(spec.inputs)], list(windows)[-self.sampled :]

        def sampled(slots: Iterable[int], size: int) -> dict[int, Sample]:
            return {slot: windows[slot][0].sample(features.iloc[windows[slot][1]], size) for slot in slots}

        input_checks = sampled(windows if checks else (), _ROWS_TO_CHECK_INPUTS)
        return replace(total, samples=sampled(newest, Sample.size), input_checks=input_checks)

    def usable(self, chunk: pd.DataFrame) -> tuple[pd.DataFrame, Ints | None, LeftOut]:
        """Return the rows that belong in a window, their times, and counts of the others."""
        kept = np.ones(len(chunk), bool) if self.slots is None else self.slots[chunk.index] != NO_SLOT
        clock = self._clock(chunk)
        others, left_out = self._of_other_versions(chunk, clock), LeftOut()
        if clock is not None:
            untimed, future = clock == _NO_TIME, clock > as_tick(self.as_of)
            others &= ~(untimed | future)
            newest = as_time(clock[others].max()) if others.any() else None
            left_out = LeftOut(int(untimed.sum()), int(future.sum()), newest_of_other_version=newest)
            kept &= ~(untimed | future)
            if self.plan.until:
                kept &= clock <= as_tick(self.plan.until)
        left_out, kept = replace(left_out, other_version=int(others.sum())), kept & ~others
        if self.layout.weight:
            weightless = np.zeros(len(chunk), bool)
            weightless[kept] = read_weights(chunk[self.layout.weight][kept]) == 0
            left_out, kept = replace(left_out, weightless=int(weightless.sum())), kept & ~weightless
        if kept.all():
            return chunk, clock, left_out
        return chunk[kept], None if clock is None else clock[kept], left_out

    def _of_other_versions(self, chunk: pd.DataFrame, clock: Ints | None) -> Bools:
        if self.layout.version:
            # A version may be logged as 3, as v3 or as models:/churn/3.
            named = as_groups(chunk[self.layout.version])
            is_ours = [
                name.rpartition("/")[2].lower().removeprefix("v") == self.version for name in named.names
            ]
            others: Bools = ~np.array([*is_ours, False])[named.codes]
            return others
        others = np.zeros(len(chunk), bool)
        if clock is None:
            return others
        for start, end in self.plan.absences:
            others |= (as_tick(start) <= clock) & (clock < as_tick(end))
        return others

    def _clock(self, chunk: pd.DataFrame) -> Ints | None:
        if (name := self.layout.time) is None:
            return None
        times = chunk[name]
        if self.layout.columns[name] != "time":
            # The column is also a feature, and was read as the model needs it.
            options = ReadOptions(time_format=self.reading.time_format, timezone=self.reading.timezone)
            times = open_source(chunk[[name]], options).read({name: "time"})[name]
        clock: Ints = times.dt.tz_convert(None).to_numpy("datetime64[us]").view(np.int64)
        return clock

    def _slots_of(self, chunk: pd.DataFrame, clock: Ints | None) -> Ints:
        if self.calendar is None or clock is None:
            return np.zeros(len(chunk), np.int64) if self.slots is None else self.slots[chunk.index]
        return self.calendar.numbers(pd.Series(clock.view("datetime64[us]")).dt.tz_localize(UTC))

    def _thresholds(self, slot: int) -> tuple[float, ...]:
        served = self.plan.served or ()
        if self.only is not None:
            return self.only[slot]
        if self.calendar is None:
            return in_force(served, self.as_of).values
        calendar = self.calendar
        return next((each.values for each in reversed(served) if calendar.number(each.since) <= slot), ())

    def _scored(self, rows: PredictedRows, hashes: Hashes | None = None) -> ScoredRows:
        """Rows whose ``hashes`` are given serve only as samples, and lack what a summary needs."""
        chunk, predictions, clock = rows.chunk, rows.predictions, rows.clock
        target, segments, corrects = self.layout.target, self.layout.segments, self.corrects
        truth = chunk[target] if target else None
        uncorrected = predictions.at(()) if corrects else predictions
        outcomes = score(uncorrected, truth, with_scores=corrects and hashes is None)
        if hashes is not None:
            return ScoredRows(
                outcomes, with_times(hashes, clock), hashes, np.zeros(len(chunk), bool), {}, clock
            )
        hashes, is_calibration_row = self.source.identify(chunk, labels := label_hashes(outcomes))
        if self.layout.weight:
            outcomes = replace(outcomes, weights=(weights := read_weights(chunk[self.layout.weight])))
            # A corrected weight is noticed as a corrected label is.
            labels = hash_columns([labels, weights], len(weights)) * outcomes.labelled
        if spec := self.source.calibration:
            groups = read_segments(chunk, segments, spec.schema, spec.reference.summary.by_segment)
        else:
            # Another library's model has no calibration rows to take spellings from.
            groups = {name: as_groups(chunk[name]) for name in segments}
        return ScoredRows(outcomes, with_times(hashes, clock), labels, is_calibration_row, groups, clock)


def _rows_by_slot(slots: Ints) -> Iterator[tuple[int, Rows]]:
    offsets = slots - slots.min()
    # NumPy sorts 16 bits in linear time, and they hold any span but a stray time's.
    order = np.argsort(offsets.astype(np.uint16) if offsets.max() < 2**16 else offsets, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1):
        yield int(slots[rows[0]]), _as_slice(rows)


def _as_slice(rows: Ints) -> Ints | slice:
    """Ascending rows without a gap can be taken without a copy."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
