"""A job's input through its ledger: what it brings is kept, and its windows are read from all that is kept.

A day's small files are merged, so that a job reads a few however often labels came. A merged file is whole
before any of its parts is deleted, and only its own writer deletes them. So a kill or a race leaves some rows
in two files, never in none, and the next job merges those.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_conformal.columns.labels import Key
from mlflow_conformal.errors import JobError
from mlflow_conformal.ledger import folder, kept_rows
from mlflow_conformal.ledger.folder import FORGET, INBOX, ORIGINS, File, KeyRange, Ledger, Listing
from mlflow_conformal.ledger.kept_labels import NONE_WAITS, Filing, receive
from mlflow_conformal.measure.chunks import Stages, T, add_up, reduce_chunks
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.measure.label_join import (
    MORE_COLUMNS,
    SharedKeyError,
    key_index,
    refuse_other_spellings,
)
from mlflow_conformal.measure.on_spark import check_labels, reduce_tasks
from mlflow_conformal.measure.reducer import WindowReducer
from mlflow_conformal.model.rows import FromRows
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import LedgerDay
from mlflow_conformal.series.window_policy import Calendar
from mlflow_conformal.sources.spark import SparkSource
from mlflow_conformal.text import counted

# The names of the files, as jobs first wrote them, whose rows each file holds.
Origins: TypeAlias = Mapping[File, frozenset[str]]

MOST_SMALL_FILES = 4
_SAME_ROW = ("key", "time")
_SAME_LABEL = ("key", "time", "label", "given")
Task = TypeVar("Task")

_ATTEMPTS = 8
# Each holds a task's rows in memory.
_READERS = 2
_TICK = timedelta(microseconds=1)
# A day may hold rows or labels whose time is yet to come. Under this name it is watched, and read again.
_SO_FAR = " so far"


def count_origins(ledger: Ledger, files: Sequence[File]) -> int:
    """Return how many files were written to a folder, which merging does not change."""
    if len(files) == 1:
        return files[0].parts
    return len(frozenset().union(*_origins(ledger, files).values()))


def plan_merge(ledger: Ledger, files: Sequence[File]) -> Origins:
    """Return those of one folder's files that are to become one, as far as a task has room for them.

    They are those that share rows, after a kill or a race, and the small ones if there are many.
    """
    origins = _origins(ledger, files) if len(files) > 1 else {}
    copies = Counter(name for names in origins.values() for name in names)
    chosen = [file for file, names in origins.items() if any(copies[name] > 1 for name in names)]
    if len(small := [x for x in origins if x.is_small and x not in chosen]) > MOST_SMALL_FILES:
        chosen += small
    fitting = sum(size <= 4 * folder.TASK_BYTES for size in accumulate(each.size for each in chosen))
    return {file: names for file, names in origins.items() if file in chosen[:fitting] and fitting > 1}


def merge(ledger: Ledger, origins: Origins) -> int:
    """Replace some files of one folder by one for each set of columns. Return how many there were."""
    alike: dict[str, dict[File, pa.Table]] = {}
    # Another job may be merging the same files.
    with suppress(FileNotFoundError):
        for file, table in [(each, ledger.read(each)) for each in origins]:
            alike.setdefault(str(table.schema.remove_metadata()), {})[file] = table
    for tables in alike.values():
        if len(tables) > 1:
            names = sorted(frozenset().union(*(origins[each] for each in tables)))
            ledger.replace(list(tables), _each_once(pa.concat_tables(tables.values())), names)
    return len(origins)


def _origins(ledger: Ledger, files: Sequence[File]) -> Origins:
    def of(file: File) -> tuple[File, frozenset[str]]:
        if not file.is_merged:
            return file, frozenset([file.name])
        with ledger.opened(file) as opened:
            return file, frozenset(pq.read_schema(opened).metadata[ORIGINS].decode().split())

    return dict(ledger.read_each(files, of))


def _each_once(table: pa.Table) -> pa.Table:
    """Keep the first of equal rows, as a reader of the separate files does."""
    same = _SAME_LABEL if "given" in table.column_names else _SAME_ROW
    return table.filter(~table.select(same).to_pandas().duplicated().to_numpy())


@dataclass(kw_only=True)
class LedgerInput(JobInput):
    """``key`` names the rows' ids. The ledger keeps a row for the time of its ``retention``."""

    ledger: Ledger
    key: Key
    retention: timedelta
    _brought: kept_rows.Kept | None = field(default=None, init=False)

    @property
    def notes(self) -> Iterator[str]:
        counts = self._brought.counts if self._brought else Counter()
        if counts["outdated"]:
            yield (
                f"{counted(counts['outdated'], 'label is', 'labels are')} ignored, as each was given "
                "before and then replaced by another. To make them count again, give them with --label-time."
            )
        if counts["changed"]:
            yield (
                f"{counted(counts['changed'], 'row has', 'rows have')} changed since the ledger kept them. "
                "Their first predictions stand."
            )
        yield from super().notes

    @property
    def _expired_before(self) -> date:
        """Retention runs in real time, which no as_of can hasten. A part of a day counts as a whole one."""
        today = min(self.reducer.as_of, self.ledger.now).astimezone(UTC).date()
        return today + timedelta((-self.retention).days)

    def finish(self) -> None:
        self.ledger.expire(self._expired_before)

    def _reduce(self, reducer: WindowReducer) -> Measurements:
        try:
            if self._brought is None:
                self._brought = self._take_in(reducer)
            return self._read_windows(reducer, self._brought.measured)
        except FileNotFoundError:
            raise JobError(
                f"Files left the ledger at {self.ledger.root.name} while it was read. Run the job again."
            ) from None

    def _take_in(self, reducer: WindowReducer) -> kept_rows.Kept:
        """Keep the job's rows and labels, unless their key does not tell the rows apart."""
        ledger, listing = self.ledger, self.ledger.listing()
        self._check_whole(listing, reducer.plan)
        key = kept_rows.declared_key(ledger, listing, self.key)
        try:
            self._receive_labels(key)
            kept = self._keep_rows(reducer, listing, key)
            listing = ledger.listing()
            own = {day: ledger.own(files) for day, files in listing.rows.items()}
            tasks = [(day, keys) for day, files in own.items() if files for keys in KeyRange.over(files)]
            if times := self._sum(partial(kept_rows.clashes, ledger, listing), tasks):
                raise kept_rows.shared_by_rows(key, times[0])
        except SharedKeyError:
            # The same rows will come again under a better key, and must not count twice.
            ledger.delete(ledger.own(ledger.listing().files))
            raise
        counts = self._file_labels(reducer.plan, listing, kept.measured.windows)
        if counts["shared"]:
            raise SharedKeyError(
                f"A label must belong to one row, but the {key} of {counted(counts['shared'], 'label')} is "
                f"that of several rows. {MORE_COLUMNS} Then give those labels again; the rows are kept."
            )
        return replace(kept, counts=kept.counts + counts)

    def _receive_labels(self, key: Key) -> None:
        if labels := self.labels:
            ledger, rules = self.ledger, replace(labels.rules, key=key)
            if isinstance(labels.source, SparkSource):
                check_labels(labels.source, rules)
                reduce_chunks(
                    labels.source, rules.columns, lambda rows: receive(ledger, rules, lambda: [rows])
                )
            else:
                receive(ledger, rules, partial(labels.source.chunks, rules.columns))

    def _keep_rows(self, reducer: WindowReducer, listing: Listing, key: Key) -> kept_rows.Kept:
        nothing = kept_rows.Kept(reducer.nothing)
        if not reducer.source.inputs:
            return nothing
        if not listing.rows:
            kept_rows.describe(self.ledger, reducer.source)
        keeper = kept_rows.Keeper(self.ledger, listing, reducer, key, reducer.as_of + self.retention)
        kept = self._over_chunks(reducer, Stages(keeper.predict, keeper.keep)) or nothing
        self._refuse_future(kept.measured)
        return kept

    def _file_labels(self, plan: ReadPlan, listing: Listing, brought: Iterable[int]) -> Counter[str]:
        """Empty the inbox as far as it can be."""
        for _ in range(_ATTEMPTS):
            if all(NONE_WAITS in each.name for each in listing.inbox):
                return Counter()
            open_days = self._days_of(self._touched(listing, plan, brought), listing.all_rows)
            filing = Filing(self.ledger, listing, frozenset(open_days), self._expired_before)
            try:
                counts = self._sum(filing, KeyRange.over(listing.inbox))
            except FileNotFoundError:
                # Another job has filed some of them first.
                listing = self.ledger.listing()
                continue
            self.ledger.delete(listing.inbox)
            return counts or Counter()
        raise JobError(
            f"Other jobs changed the ledger at {self.ledger.root.name} {_ATTEMPTS} times. Run fewer at once."
        )

    def _read_windows(self, reducer: WindowReducer, brought: Measurements) -> Measurements:
        plan, listing = reducer.plan, self.ledger.listing()
        slots = set(reducer.only or ()) or self._touched(listing, plan, brought.windows)
        days = sorted(self._days_of(slots, listing.rows))
        held = self._counted(listing, plan, days)
        listing = self._merged(listing, days)
        files = {day: [*listing.rows[day], *listing.labels.get(day, ())] for day in days}
        tasks = [(day, keys) for day in days for keys in KeyRange.over(files[day])]
        self.progress(f"Reading {len(days):,} days of the ledger")
        source = FromRows(reducer.source.reference, reducer.source.calibration, reducer.source.classes)
        # The ledger holds each window whole, so nothing is to be told from what earlier jobs saw.
        whole = replace(reducer, source=source, plan=replace(plan, seen_until={}))
        read = self._sum(partial(kept_rows.measure_day, self.ledger, listing, whole, slots), tasks)
        found, awaited = (read.measured, +read.counts) if read else (reducer.nothing, Counter())
        unfinished = {*awaited, *(day for day in listing.rows if day >= self._today)}
        held = {day + _SO_FAR if day in unfinished else day: each for day, each in held.items()}
        if self.labels and brought.windows and not found.summary.labels.labelled and not self._spark:
            first = next(self.source.chunks(self.key.columns))
            refuse_other_spellings(self.labels, key_index(self.key, first))
        brought = brought.of_slots(found.windows)
        return replace(
            brought, plan=plan, windows=found.windows, thresholds=found.thresholds, ledger_days=held
        )

    def _counted(self, listing: Listing, plan: ReadPlan, read: Sequence[str]) -> dict[str, LedgerDay]:
        """Return what the series must remember of the files, to notice new ones and lost ones."""
        held = {day: each for day, each in plan.ledger_days.items() if day != INBOX and _SO_FAR not in day}
        for day in {*read, *(each for each in listing.rows if each >= self._today)}:
            rows, labels = listing.rows[day], listing.labels.get(day, ())
            # Counted so that no merge can make a later count lower.
            files = count_origins(self.ledger, rows) + count_origins(self.ledger, labels)
            held[day] = LedgerDay(files, max(each.written for each in rows))
        if listing.inbox:
            held[INBOX] = LedgerDay(1, max(each.written for each in listing.inbox))
        return {day: each for day, each in sorted(held.items()) if each.written >= str(self._expired_before)}

    def _check_whole(self, listing: Listing, plan: ReadPlan) -> None:
        """Refuse a ledger that has lost files, unless they are all those of a day that has settled."""
        found = listing.file_counts | {INBOX: len(listing.inbox)}
        for name, had in plan.ledger_days.items():
            has = found.get(day := name.removesuffix(_SO_FAR), 0)
            if has >= had.files or had.written < str(self._expired_before):
                continue
            if has or name in (INBOX, day + _SO_FAR) or self._days_of(plan.seen_until, [day]):
                raise JobError(
                    f"The ledger at {self.ledger.root.name} has lost files of {day}: it had {had.files:,}, "
                    f"and has {has:,}. Check the path. {FORGET}"
                )

    def _merged(self, listing: Listing, days: Sequence[str]) -> Listing:
        """Merge the small files of some days, and return the files as they are then."""
        folders = (kind.get(day, ()) for day in days for kind in (listing.rows, listing.labels))
        if not (merges := [each for files in folders if (each := plan_merge(self.ledger, files))]):
            return listing
        self._sum(partial(merge, self.ledger), merges)
        now = self.ledger.listing()
        # A day that has gone meanwhile keeps its files' names, so that reading them fails.
        return replace(now, rows={**listing.rows, **now.rows}, labels={**listing.labels, **now.labels})

    def _touched(self, listing: Listing, plan: ReadPlan, brought: Iterable[int]) -> set[int]:
        """Return the windows that are unsettled, in the input, or on a day that has new files."""
        slots, calendar = {*plan.seen_until, *brought}, self._calendar
        for day, files in listing.file_counts.items():
            if day not in plan.ledger_days or files != plan.ledger_days[day].files:
                slots.update(_slots_on(day, calendar))
        if plan.read_from and isinstance(self.since, datetime):
            return {slot for slot in slots if slot >= calendar.number(plan.read_from)}
        return slots

    def _days_of(self, slots: Iterable[int], days: Iterable[str]) -> set[str]:
        wanted = set(slots)
        return {day for day in days if not wanted.isdisjoint(_slots_on(day, self._calendar))}

    @property
    def _today(self) -> str:
        return str(self.reducer.as_of.astimezone(UTC).date())

    @property
    def _calendar(self) -> Calendar:
        assert self.reducer.calendar is not None
        return self.reducer.calendar

    @property
    def _spark(self) -> Any:
        sources = (self.source, self.labels and self.labels.source)
        return next((each.session for each in sources if isinstance(each, SparkSource)), None)

    def _sum(self, work: Callable[[Task], T], tasks: Sequence[Task]) -> T | None:
        if tasks and self._spark:
            total: T | None = reduce_tasks(self._spark, work, tasks)
            return total
        with ThreadPoolExecutor(_READERS) as threads:
            return add_up(threads.map(work, tasks))


def _slots_on(day: str, calendar: Calendar) -> range:
    start = datetime.fromisoformat(day).replace(tzinfo=UTC)
    try:
        return range(calendar.number(start), calendar.number(start + timedelta(days=1) - _TICK) + 1)
    except OverflowError:
        # A placeholder in the year 1 or 9999.
        return range(0)
