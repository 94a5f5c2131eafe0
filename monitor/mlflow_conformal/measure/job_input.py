"""A monitoring job's rows and labels, read as a plan asks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice

import numpy as np

from mlflow_conformal import limits
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.labels import ALL_ZERO, check_labels_match
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.measure.chunks import Progress, Stages, T, is_distributed, reduce_chunks
from mlflow_conformal.measure.label_join import LabelSource, refuse_series
from mlflow_conformal.measure.reducer import NO_SLOT, HeldRows, WindowReducer, with_times
from mlflow_conformal.model.conformal import check_segment_sizes
from mlflow_conformal.model.log_layout import Reading
from mlflow_conformal.model.rows import as_time
from mlflow_conformal.series import measurements
from mlflow_conformal.series.read_plan import ReadPlan, Since
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.outcomes import Ints
from mlflow_conformal.text import counted, when

# With fewer windows in its first chunk, a job soon finds by itself that it has too many.
_MANY_WINDOWS = 500


@dataclass
class JobInput:
    """``size`` is the number of rows in a window, where they are counted."""

    source: Source
    labels: LabelSource | None
    reducer: WindowReducer
    size: int | None
    since: Since
    progress: Progress
    reading: Reading | None = None
    _last: measurements.Measurements | None = None
    _held: HeldRows | None = None

    @property
    def may_mix_versions(self) -> bool:
        """Whether some rows could be another version's, and only their times could tell which."""
        layout = self.reducer.layout
        return self.reducer.source.may_mix_versions and layout.time is not None and not layout.version

    @property
    def notes(self) -> Iterator[str]:
        """What the user should know of how the rows and labels were read."""
        if (reading := self.reading) and reading.form != "features":
            yield f"The input is read as {reading}."
        yield from self.source.notes
        yield from self.labels.source.notes if self.labels else ()

    def measure(self, plan: ReadPlan) -> measurements.Measurements:
        """Return the input by window. The rows are read again only if the plan has changed."""
        if self._last is None or self._last.plan != plan:
            self._last = self._read(replace(self.reducer, plan=plan, slots=None))
        return self._last

    def measure_at(
        self, measured: measurements.Measurements, thresholds: Mapping[int, tuple[float, ...]]
    ) -> measurements.Measurements:
        """Return the input with each slot at the ``thresholds`` that served it."""
        only = {slot: each for slot, each in thresholds.items() if each != measured.thresholds[slot]}
        if self._held:
            reducer = replace(self.reducer, plan=measured.plan, only=only)
            measured = measured.renewed(reducer.measure_held(self._held, measured.samples))
        if rest := {slot: each for slot, each in only.items() if each != measured.thresholds[slot]}:
            again = self._reduce(replace(self.reducer, plan=measured.plan, only=rest))
            if again.thresholds != rest:
                raise JobError(
                    f"Rows left {self.source.name} while it was read. It is safe to run the job again."
                )
            measured = measured.renewed(again)
        self._last = measured
        return measured

    def finish(self) -> None:
        """Let go of what is no longer needed, once the job has committed."""

    def _reduce(self, reducer: WindowReducer) -> measurements.Measurements:
        if not (reducer.only or is_distributed(self.source)):
            self._held = HeldRows()
            reducer = replace(reducer, held=self._held)
        found = self._over_chunks(reducer, Stages(reducer.predict, reducer.reduce), self.labels)
        self._refuse_future(found := found or reducer.nothing)
        return found

    def _over_chunks(
        self, reducer: WindowReducer, stages: Stages[T], labels: LabelSource | None = None
    ) -> T | None:
        return reduce_chunks(
            self.source,
            reducer.layout.columns,
            stages,
            since=reducer.since,
            labels=labels,
            outputs=len(reducer.source.classes.values),
            progress=self.progress,
        )

    def _refuse_future(self, measured: measurements.Measurements) -> None:
        left_out = measured.left_out
        has_others = measured.windows or measured.plan.read_from or left_out.other_version
        if left_out.in_future and not has_others:
            raise InputError(
                f"A job needs rows from before {when(self.reducer.as_of, self.reducer.zone)}, got only "
                f"{counted(left_out.in_future, 'later one')}. Check --time-format, --timezone and --as-of."
            )

    def _check_windows(self, reducer: WindowReducer) -> None:
        """Refuse too many windows from the rows' times alone, since summarising them would take minutes."""
        calendar, time = reducer.calendar, reducer.layout.time
        if not (calendar and time) or calendar.length >= timedelta(days=1) or is_distributed(self.source):
            return
        slots = np.empty(0, np.int64)
        for chunk in self.source.chunks({time: "time"}, since=reducer.since):
            slots = np.union1d(slots, calendar.numbers(chunk[time][chunk[time] <= reducer.as_of]))
            if len(slots) < _MANY_WINDOWS:
                return
            limits.enforce(len(slots), limits.WINDOWS_PER_JOB, "windows in a job", "Use a larger --window.")
        # Past a longer gap lie stray times, which are left out.
        if len(slots) and np.diff(slots).max() < _MANY_WINDOWS:
            measurements.check_span(int(slots[0]), int(slots[-1]), calendar)

    def _check_key(self, reducer: WindowReducer) -> None:
        """One day's rows cannot show that their ids come back each day, but the labels' times can."""
        labels, time = self.labels, reducer.layout.time
        if not (labels and time and labels.rules.time and labels.source.find(time)) or labels.rules.key.time:
            return
        if not (is_distributed(self.source) or is_distributed(labels.source)):
            columns: dict[str, Kind] = {**labels.rules.key.columns, time: "time"}
            for rows in islice(self.source.chunks(columns, since=reducer.since), 1):
                refuse_series(labels, rows, time)

    def _read(self, reducer: WindowReducer) -> measurements.Measurements:
        time, cutting, since = reducer.layout.time, None, reducer.plan.read_from
        if reducer.plan.served is not None:
            reducer.source.require_adaptable()
        self._check_windows(reducer)
        self._check_key(reducer)
        if reducer.calendar is None:
            cutting, slots = self._cut(reducer)
            reducer = replace(reducer, slots=slots)
        self.reducer = reducer
        measured = replace(self._reduce(reducer), cutting=cutting)
        left_out = measured.left_out
        if measured.windows and reducer.calendar:
            measured = measured.without_strays(reducer.calendar)
            measurements.check_span(min(measured.windows), max(measured.windows), reducer.calendar)
        elif left_out.unpredictable and not measured.windows:
            raise InputError(left_out.cause)
        elif left_out.weightless and not measured.windows:
            raise InputError(ALL_ZERO)
        elif left_out.without_time and not (cutting or since or left_out.in_future or left_out.other_version):
            raise InputError(f"No row has a time in {str(time).strip()!r}. Name another column with --time.")
        check_labels_match(measured.summary, reducer.source.reference)
        check_segment_sizes(measured.summary)
        return measured

    def _cut(self, reducer: WindowReducer) -> tuple[measurements.Cutting, Ints | None]:
        """Find in a first pass where windows that follow no calendar lie, and each row number's slot."""
        if is_distributed(self.source):
            if self.size is None:
                return measurements.Cutting((measurements.NO_ENDING,), whole=True), None
            raise InputError(
                "Spark's rows have no order to count them in. Give --time and a --window such as 1d."
            )
        layout = reducer.layout
        needed = (*reducer.source.inputs, layout.time, layout.version, layout.weight)
        rows, parts = 0, [(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64))]
        weightless = 0
        columns = {name: kind for name, kind in layout.columns.items() if name in needed}
        for chunk in self.source.chunks(columns):
            rows += len(chunk)
            usable, left_out = reducer.usable(chunk)
            clock = layout.clock(usable)
            weightless += left_out.weightless
            seen = with_times(reducer.source.row_hashes(usable), clock)
            parts.append((usable.index.to_numpy(np.int64), seen, parts[0][2] if clock is None else clock))
        numbers, hashes, times = map(np.concatenate, zip(*parts, strict=True))
        if weightless and not len(numbers):
            raise InputError(ALL_ZERO)
        if len(times):
            order = np.lexsort((hashes, times))
            numbers, hashes = numbers[order], hashes[order]
        if self.size is None:
            cuts = measurements.cut_whole(hashes, reducer.plan.keys)
        else:
            windows = len(hashes) // self.size
            limits.enforce(windows, limits.WINDOWS_PER_JOB, "windows in a job", "Use a larger --window.")
            cuts = measurements.cut_by_count(hashes, self.size, reducer.plan.keys)
        slots = np.full(rows + 1, NO_SLOT, np.int64)
        for slot, cut in enumerate(cuts):
            slots[numbers[cut.start : cut.stop]] = slot
        return measurements.Cutting(
            keys=tuple(cut.key for cut in cuts),
            whole=self.size is None,
            held_back=len(hashes) - (cuts[-1].stop if cuts else 0),
            newest_row=as_time(times.max()) if len(times) else None,
            digest=f"{int(hashes.sum()):016x}",
        ), slots
