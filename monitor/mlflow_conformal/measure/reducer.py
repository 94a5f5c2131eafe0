"""From a chunk to ``Rows``, and from those to a summary for each window, on one machine or on Spark."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import hash_columns, with_last_column
from mlflow_conformal.columns.labels import label_hashes, read_weights, version_numbers
from mlflow_conformal.columns.values import RowsError, TableError
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions, PredictionSource
from mlflow_conformal.model.rows import NO_TICK, RowLayout, Rows, as_tick, as_time
from mlflow_conformal.model.thresholds import in_force
from mlflow_conformal.series.measurements import LeftOut, Measurements
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.window_policy import Calendar
from mlflow_conformal.series.window_summary import UNMOVED, Fingerprint, InputWindow, Scores, WindowSummary
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.outcomes import Bools, Hashes, Ints, Outcomes

NO_SLOT = -1
HELD_BYTES = 256 * 2**20
_ROWS_TO_CHECK_INPUTS = 500
# Past this many calls for one chunk, the fault is in the input as a whole, and the job is refused.
_MOST_TRIALS = 400
_WITNESSES = 3


def served(rows: Rows, thresholds: tuple[float, ...] | None) -> Outcomes:
    """Return the outcomes while some corrected thresholds were in force. A log's own answers stand."""
    return rows.outcomes(None if thresholds is None else rows.predictions.served_at(thresholds))


def _window_summary(
    rows: Rows, outcomes: Outcomes, thresholds: tuple[float, ...] | None, spec: Calibration | None
) -> WindowSummary:
    labels = label_hashes(outcomes)
    reused = spec.rare_rows.first_matches(with_last_column(rows.hashes, labels)).sum() if spec else 0
    if rows.weights is not None:
        # A corrected weight is noticed as a corrected label is.
        labels = hash_columns([labels, rows.weights], len(rows)) * outcomes.labelled
    # Some exports drop the fraction of a second.
    seconds = None if rows.clock is None else rows.clock // 10**6
    return WindowSummary(
        _summary(rows, outcomes),
        Fingerprint.of(with_times(rows.hashes, rows.clock), labels),
        None if rows.clock is None else as_time(rows.clock.min()),
        None if rows.clock is None else as_time(rows.clock.max()),
        int(reused),
        _scores(rows, thresholds, spec) if spec and thresholds is not None else None,
        None if rows.ids is None else Fingerprint.of(with_times(rows.ids, seconds), labels),
    )


def _summary(rows: Rows, outcomes: Outcomes) -> Summary:
    """Where bounds are moved to reach their target, also count the labels that lie within them unmoved."""
    summary, band = summarise(outcomes, rows.segments), rows.predictions.estimate
    if not (
        isinstance(band, Band) and rows.predictions.scorer.score == "cqr" and rows.predictions.logged is None
    ):
        return summary
    within = (band.low <= rows.truth) & (rows.truth <= band.high)
    weighed = {} if rows.weights is None else {UNMOVED: float(rows.weights[within].sum())}
    return summary + Summary(counts={UNMOVED: int(within.sum())}, weighted_counts=weighed)


def _scores(rows: Rows, thresholds: tuple[float, ...], spec: Calibration) -> Scores:
    frozen = rows.outcomes(rows.predictions.at(()), with_scores=True)
    assert frozen.scores is not None and frozen.score_groups is not None
    differs = rows.predictions.differs_from(thresholds)
    return Scores(
        spec.adapter.grid.histogram(frozen.scores, frozen.score_groups, frozen.weights),
        summarise(replace(frozen, forecast=replace(frozen.forecast, probabilities=None))),
        0 if differs is None else int(differs.sum()),
    )


def with_times(hashes: Hashes, clock: Ints | None) -> Hashes:
    return hashes if clock is None else hash_columns([hashes, clock.view(np.uint64)], len(hashes))


@dataclass(frozen=True)
class Predicted:
    """The rows of a chunk that belong in a window, with their predictions if there are any."""

    chunk: pd.DataFrame
    predictions: Predictions | None
    left_out: LeftOut


@dataclass
class HeldRows:
    """Rows by slot, as far as there is room. A slot is held whole or not at all.

    Under ``--adapt`` a window's threshold follows from the windows before it, so it is known only after the
    rows have been read. Holding their predictions saves running the model again.
    """

    parts: dict[int, list[Rows]] = field(default_factory=dict)
    size: int = 0

    def hold(self, slot: int, rows: Rows) -> None:
        # A log has its own answer beside the estimate.
        said = max(len(rows.predictions.classes.values), 2) * (2 if rows.predictions.logged else 1)
        self.size += 8 * len(rows) * (said + 4 + len(rows.segments))
        if self.size > HELD_BYTES:
            self.parts.pop(slot, None)
        else:
            self.parts.setdefault(slot, []).append(rows)


@dataclass(frozen=True)
class WindowReducer:
    """Measures chunks under a ``plan``, and samples the newest ``sampled`` windows.

    A row's slot is its window's number on the ``calendar``, or ``slots[row number]``, or else 0. Under
    correction it is measured at the plan's thresholds; with ``only``, just those slots are, at theirs.
    The row is then also left in ``held``, if that is given.
    """

    source: PredictionSource
    layout: RowLayout
    as_of: datetime
    sampled: int
    calendar: Calendar | None = None
    version: str | None = None
    zone: str = "UTC"
    plan: ReadPlan = field(default_factory=ReadPlan)
    slots: Ints | None = None
    only: Mapping[int, tuple[float, ...]] | None = None
    held: HeldRows | None = None

    @property
    def nothing(self) -> Measurements:
        return Measurements(self.plan, sampled=self.sampled)

    @property
    def corrects(self) -> bool:
        return self.plan.served is not None

    @property
    def since(self) -> tuple[str, datetime] | None:
        """The column of times, and from when its rows are needed."""
        start = self.calendar.start(min(self.only)) if self.only and self.calendar else self.plan.read_from
        return (self.layout.time, start) if self.layout.time and start else None

    def predict(self, chunk: pd.DataFrame) -> Predicted:
        chunk, left_out = self.usable(chunk)
        if self.only is not None:
            chunk = chunk[np.isin(self._slots_in(chunk), list(self.only))]
        if not len(chunk):
            return Predicted(chunk, None, left_out)
        sound, said, cause = _predict_sound_rows(self.source, chunk)
        if not sound.all():
            unpredictable = Counter(self._slots_in(chunk[~sound]).tolist())
            chunk, left_out = chunk[sound], replace(left_out, unpredictable=unpredictable, cause=cause)
        return Predicted(chunk, said, left_out)

    def reduce(self, predicted: Predicted) -> Measurements:
        total = replace(self.nothing, left_out=predicted.left_out)
        if predicted.predictions is None:
            return total
        rows = self.layout.rows(self.source, predicted.chunk, predicted.predictions)
        return total + self.measure(rows, predicted.chunk)

    def measure(
        self, rows: Rows, chunk: pd.DataFrame | None = None, *, summaries: bool = True
    ) -> Measurements:
        """Return the rows' windows, with samples if they come with a ``chunk`` that has their features.

        Without ``summaries``, the windows are empty. A job with a ledger summarises what that holds.
        """
        spec, parts = self.source.calibration, dict(by_number(self.slots_of(rows.clock, rows.numbers)))
        thresholds = {slot: self._thresholds(slot) for slot in parts} if self.corrects else {}
        features = (
            chunk[list(spec.inputs)] if chunk is not None and spec and self.source.has_features else None
        )
        newest = list(parts)[-self.sampled :]
        windows = dict.fromkeys(parts, InputWindow())
        samples: dict[int, Sample] = {}
        checks: dict[int, Sample] = {}
        for slot, part in parts.items():
            window = rows.take(part)
            outcomes = served(window, thresholds.get(slot))
            if summaries:
                windows[slot] = self._input_window(slot, window, outcomes, thresholds.get(slot))
            if self.held and self.corrects:
                self.held.hold(slot, window)
            is_checked = self.corrects or not summaries
            if features is not None and (is_checked or slot in newest):
                truth = np.where(outcomes.counted, window.truth, np.nan)
                sample = Sample(features.iloc[part], _priority(window), truth, outcomes.covered)
                sample = replace(sample, clock=window.clock).bounded()
                samples |= {slot: sample} if slot in newest else {}
                checks |= {slot: replace(sample, size=_ROWS_TO_CHECK_INPUTS).bounded()} if is_checked else {}
        return replace(
            self.nothing, windows=windows, samples=samples, input_checks=checks, thresholds=thresholds
        )

    def measure_held(self, held: HeldRows, samples: Mapping[int, Sample]) -> Measurements:
        """Return those of the ``only`` windows that are held, with their ``samples`` judged anew."""
        total, samples = self.nothing, dict(samples)
        for slot, thresholds in (self.only or {}).items():
            for rows in held.parts.get(slot, ()):
                total += self.measure(rows)
                if slot in samples:
                    samples[slot] = _covered_anew(samples[slot], rows, thresholds)
        return replace(total, samples=samples)

    def usable(self, chunk: pd.DataFrame) -> tuple[pd.DataFrame, LeftOut]:
        """Return the rows that belong in a window, and counts of the others."""
        kept = np.ones(len(chunk), bool) if self.slots is None else self.slots[chunk.index] != NO_SLOT
        clock = self.layout.clock(chunk)
        others, left_out = self._of_other_versions(chunk, clock), LeftOut()
        if clock is not None:
            untimed, future = clock == NO_TICK, clock > as_tick(self.as_of)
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
        return chunk if kept.all() else chunk[kept], left_out

    def slots_of(self, clock: Ints | None, numbers: Ints) -> Ints:
        if self.calendar is None or clock is None:
            return np.zeros(len(numbers), np.int64) if self.slots is None else self.slots[numbers]
        return self.calendar.numbers(pd.Series(clock.view("datetime64[us]")).dt.tz_localize(UTC))

    def _input_window(
        self, slot: int, rows: Rows, outcomes: Outcomes, thresholds: tuple[float, ...] | None
    ) -> InputWindow:
        """``outcomes`` are those ``served`` at the ``thresholds``, which are None without correction."""
        seen = self.plan.seen_until.get(slot)
        later = np.zeros(1, bool) if rows.clock is None or seen is None else rows.clock > as_tick(seen)
        sides = {}
        for side, marked in (("earlier", ~later), ("later", later)):
            if marked.any():
                part = (rows, outcomes) if marked.all() else (rows.take(marked), outcomes.take(marked))
                sides[side] = _window_summary(*part, thresholds, self.source.calibration)
        return InputWindow(**sides)

    def _slots_in(self, chunk: pd.DataFrame) -> Ints:
        return self.slots_of(self.layout.clock(chunk), chunk.index.to_numpy())

    def _of_other_versions(self, chunk: pd.DataFrame, clock: Ints | None) -> Bools:
        if self.layout.version:
            named = version_numbers(chunk[self.layout.version])
            others: Bools = ~np.array([*(name == self.version for name in named.names), False])[named.codes]
            return others
        others = np.zeros(len(chunk), bool)
        if clock is not None:
            for start, end in self.plan.others_served:
                others |= (as_tick(start) <= clock) & (clock < as_tick(end))
        return others

    def _thresholds(self, slot: int) -> tuple[float, ...]:
        schedule = self.plan.served or ()
        if self.only is not None:
            return self.only[slot]
        if (calendar := self.calendar) is None:
            return in_force(schedule, self.as_of).values
        return next((each.values for each in reversed(schedule) if calendar.number(each.since) <= slot), ())


def _covered_anew(sample: Sample, rows: Rows, thresholds: tuple[float, ...]) -> Sample:
    sampled, covered = sample.rows.index.to_numpy(), served(rows, thresholds).covered
    places = np.searchsorted(rows.numbers, sampled).clip(max=len(rows) - 1)
    return replace(sample, covered=np.where(rows.numbers[places] == sampled, covered[places], sample.covered))


def _priority(rows: Rows) -> Hashes:
    """Equal rows have equal hashes, and would all be drawn or none but for their times or numbers."""
    return with_times(rows.hashes, rows.numbers if rows.clock is None else rows.clock)


def by_number(slots: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Yield each number, in order, with the places that have it."""
    offsets = slots - slots.min()
    # NumPy sorts 16 bits in linear time, and they hold any span but a stray time's.
    order = np.argsort(offsets.astype(np.uint16) if offsets.max() < 2**16 else offsets, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1):
        # Ascending rows without a gap can be taken without a copy.
        first, last = int(rows[0]), int(rows[-1])
        yield int(slots[first]), slice(first, last + 1) if last - first + 1 == len(rows) else rows


def _predict_sound_rows(
    source: PredictionSource, chunk: pd.DataFrame
) -> tuple[Bools, Predictions | None, str]:
    """Return which rows can be predicted, their predictions if any, and why the first other row cannot."""
    sound = np.ones(len(chunk), bool)
    try:
        return sound, source.predict(chunk), ""
    except TableError:
        raise
    except InputError as error:
        refusal = error
    trials, causes = iter(range(_MOST_TRIALS)), {}

    def fault(rows: Ints) -> InputError | None:
        if next(trials, None) is None:
            raise refusal
        try:
            source.predict(chunk.iloc[rows])
        except InputError as error:
            causes[int(rows[0]), len(rows)] = str(error)
            return error
        return None

    parts = list(_alike(source, chunk))
    while parts:
        rows, is_odd = parts.pop()
        if not len(rows) or (found := fault(rows)) is None:
            continue
        if isinstance(found, RowsError) and found.bad.shape == rows.shape:
            sound[rows[found.bad]] = False
            causes[int(rows[found.bad][0]), 1] = str(found)
            parts.append((rows[~found.bad], is_odd))
            continue
        witnesses = np.unique(np.linspace(0, len(rows) - 1, _WITNESSES).astype(int))
        if len(rows) == 1 or (is_odd and all(fault(rows[[each]]) for each in witnesses)):
            sound[rows] = False
        else:
            parts += [(half, is_odd) for half in np.array_split(rows, 2)]
    # A fault that no single row shows is raised again here.
    predictions = source.predict(chunk[sound]) if sound.any() else None
    return sound, predictions, causes[min(each for each in causes if each[1] == 1)]


def _alike(source: PredictionSource, chunk: pd.DataFrame) -> Iterator[tuple[Ints, bool]]:
    """Yield the rows in groups that are odd in the same way, if at all, since those mostly fail together."""
    inputs = chunk[list(source.inputs)]
    marks = [inputs.isna().to_numpy(), np.isinf(inputs.select_dtypes("float").to_numpy(float, na_value=0))]
    if source.has_features and source.calibration:
        marks.append(source.calibration.schema.restore(chunk)[1][:, None])
    patterns, groups = np.unique(np.packbits(np.hstack(marks), axis=1), axis=0, return_inverse=True)
    for group, rows in pd.Series(groups.ravel()).groupby(groups.ravel()).indices.items():
        yield rows, bool(patterns[group].any())
