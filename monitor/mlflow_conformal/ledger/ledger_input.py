"""A job's input by way of a ledger: what it brings is kept, and then the windows that it touches are read."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.ledger.folder import FORGET, KeyRange, Ledger
from mlflow_conformal.ledger.kept_labels import Filing, receive
from mlflow_conformal.ledger.kept_predictions import DESCRIPTION, FromLedger
from mlflow_conformal.ledger.kept_rows import DayReducer, Keeper
from mlflow_conformal.ledger.listing import Listing
from mlflow_conformal.ledger.merging import count_origins, merge, plan_merges
from mlflow_conformal.measure.chunks import Stages, T, add_up, reduce_chunks
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.measure.on_spark import check_labels, reduce_tasks
from mlflow_conformal.measure.reducer import WindowReducer
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.series.calendar import Calendar
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import LedgerDay
from mlflow_conformal.sources.spark import SparkSource

Task = TypeVar("Task")

_ATTEMPTS = 8
# Each holds a task's rows in memory.
_READERS = 2
_DESCRIPTION_FILE = "source.json"
_TICK = timedelta(microseconds=1)


def kept_source(ledger: Ledger, calibration: Calibration | None) -> FromLedger:
    """Return the source of a job that brings no rows."""
    if (stored := ledger.get(f"{ledger.rows}/{_DESCRIPTION_FILE}")) is not None:
        found = DESCRIPTION.read(stored, f"The ledger's {_DESCRIPTION_FILE} at {ledger.root.name}")
        return FromLedger(found["reference"], calibration, Vocabulary(found["classes"]))
    if calibration is None:
        raise InputError(f"The ledger at {ledger.root.name} has no row of this version. Give its rows first.")
    return FromLedger(calibration.reference, calibration, calibration.vocabulary)


@dataclass(kw_only=True)
class LedgerInput(JobInput):
    """``id`` names the rows' ids. What was written before ``expired_before`` is no longer kept."""

    ledger: Ledger
    id: str
    expired_before: date
    _brought: Measurements | None = field(default=None, init=False)

    def _reduce(self, reducer: WindowReducer) -> Measurements:
        try:
            return self._keep_and_read(reducer)
        except FileNotFoundError:
            raise JobError(
                f"Files left the ledger at {self.ledger.root.name} while it was read. Run the job again."
            ) from None

    def _keep_and_read(self, reducer: WindowReducer) -> Measurements:
        calendar, plan, listing = reducer.calendar, reducer.plan, self.ledger.listing()
        assert calendar is not None
        if self._brought is None:
            self._check_whole(listing, plan, calendar)
            self._brought = self._keep(reducer, listing)
            listing = self._file_labels(plan, calendar, self._brought.arrivals)
        slots = set(reducer.only or ()) or self._touched(listing, plan, calendar, self._brought.arrivals)
        days = sorted(_days_of(slots, calendar, listing.rows))
        # A day that has not ended may hold rows that are yet to count, so it is read again.
        today = str(reducer.as_of.astimezone(UTC).date())
        read = {day: self._counted(listing, day) for day in days if day < today}
        listing = self._merged(listing, days)
        tasks = [
            (day, keys)
            for day in days
            for keys in KeyRange.over([*listing.rows[day], *listing.labels.get(day, ())])
        ]
        source = FromLedger(reducer.source.reference, reducer.source.calibration, reducer.source.classes)
        self.progress(f"Reading {len(days):,} days of the ledger")
        days_reducer = DayReducer(
            self.ledger, listing, replace(reducer, source=source), source, frozenset(slots)
        )
        with ThreadPoolExecutor(_READERS) as threads:
            found = self._sum(days_reducer, tasks, threads.map) or reducer.nothing
        brought = self._brought.of_slots(found.arrivals)
        kept = {
            day: each
            for day, each in {**plan.ledger_days, **read}.items()
            if each.written >= str(self.expired_before)
        }
        left_out = brought.left_out
        return replace(
            found,
            plan=plan,
            samples=brought.samples,
            input_checks=brought.input_checks,
            left_out=left_out,
            ledger_days=kept,
        )

    def finish(self) -> None:
        self.ledger.expire(self.expired_before)

    def _counted(self, listing: Listing, day: str) -> LedgerDay:
        """Count a day's files so that no merge can make a later count lower."""
        folders = listing.rows[day], listing.labels.get(day, ())
        written = max(each.written for each in listing.rows[day])
        return LedgerDay(sum(count_origins(self.ledger, files) for files in folders), written)

    def _merged(self, listing: Listing, days: Sequence[str]) -> Listing:
        """Merge the small files of some days, and return the files as they are then."""
        folders = (kind.get(day, ()) for day in days for kind in (listing.rows, listing.labels))
        if not (merges := [each for files in folders for each in plan_merges(self.ledger, files)]):
            return listing
        self._sum(partial(merge, self.ledger), merges)
        now = self.ledger.listing()
        # A day that has gone meanwhile keeps its files' names, so that reading them fails.
        return replace(now, rows={**listing.rows, **now.rows}, labels={**listing.labels, **now.labels})

    def _check_whole(self, listing: Listing, plan: ReadPlan, calendar: Calendar) -> None:
        """Refuse a ledger that has lost files which a pending window still needs."""
        found = listing.days
        for day in sorted(_days_of(plan.seen_until, calendar, plan.ledger_days)):
            had, has = plan.ledger_days[day], found[day].files if day in found else 0
            if has < had.files and had.written >= str(self.expired_before):
                raise JobError(
                    f"The ledger at {self.ledger.root.name} has lost files of {day}: it had {had.files:,}, "
                    f"and has {has:,}. Check the path. {FORGET}"
                )

    def _keep(self, reducer: WindowReducer, listing: Listing) -> Measurements:
        """Keep the job's rows and labels, and return the measurements of its rows alone."""
        if labels := self.labels:
            ledger, rules = self.ledger, labels.rules
            if isinstance(labels.source, SparkSource):
                check_labels(labels.source, rules)
                reduce_chunks(
                    labels.source, rules.columns, lambda rows: receive(ledger, rules, lambda: [rows])
                )
            else:
                receive(ledger, rules, partial(labels.source.chunks, rules.columns))
        if isinstance(source := reducer.source, FromLedger):
            return reducer.nothing
        if not listing.rows:
            described = DESCRIPTION.write({"reference": source.reference, "classes": source.classes.values})
            self.ledger.put(f"{self.ledger.rows}/{_DESCRIPTION_FILE}", described.encode())
        layout, start = reducer.layout, reducer.plan.read_from
        beside = replace(layout, target=layout.target if layout.target in layout.columns else None)
        keeper = Keeper(self.ledger, listing, replace(reducer, layout=beside), self.id)
        since = (layout.time, start) if layout.time and start else None
        return (
            reduce_chunks(
                self.source,
                layout.columns,
                Stages(keeper.predict, keeper.keep),
                since=since,
                outputs=reducer.outputs,
                progress=self.progress,
            )
            or reducer.nothing
        )

    def _file_labels(self, plan: ReadPlan, calendar: Calendar, brought: Iterable[int]) -> Listing:
        """Empty the inbox as far as it can be, and return the files as they are then."""
        for _ in range(_ATTEMPTS):
            if not (listing := self.ledger.listing()).inbox:
                return listing
            open_days = _days_of(self._touched(listing, plan, calendar, brought), calendar, listing.all_rows)
            try:
                self._sum(
                    Filing(self.ledger, listing, frozenset(open_days), self.expired_before),
                    KeyRange.over(listing.inbox),
                )
            except FileNotFoundError:
                # Another job has filed some of them first.
                continue
            self.ledger.delete(listing.inbox)
            return self.ledger.listing()
        raise JobError(
            f"Other jobs changed the ledger at {self.ledger.root.name} {_ATTEMPTS} times. Run fewer at once."
        )

    def _touched(
        self, listing: Listing, plan: ReadPlan, calendar: Calendar, brought: Iterable[int]
    ) -> set[int]:
        """Return the windows that are unsettled, in the input, or on a day that has new files."""
        slots = {*plan.seen_until, *brought}
        for day, now in listing.days.items():
            if day not in plan.ledger_days or now.files != plan.ledger_days[day].files:
                slots.update(_slots_on(day, calendar))
        first = (
            calendar.number(plan.read_from) if plan.read_from and isinstance(self.since, datetime) else None
        )
        return {slot for slot in slots if first is None or slot >= first}

    def _sum(
        self, work: Callable[[Task], T], tasks: Sequence[Task], spread: Callable[..., Iterable[Any]] = map
    ) -> T | None:
        sources = (self.source, self.labels and self.labels.source)
        spark = next((each.session for each in sources if isinstance(each, SparkSource)), None)
        return reduce_tasks(spark, work, tasks) if spark and tasks else add_up(spread(work, tasks))


def _slots_on(day: str, calendar: Calendar) -> range:
    start = datetime.fromisoformat(day).replace(tzinfo=UTC)
    try:
        return range(calendar.number(start), calendar.number(start + timedelta(days=1) - _TICK) + 1)
    except OverflowError:
        # A placeholder in the year 1 or 9999.
        return range(0)


def _days_of(slots: Iterable[int], calendar: Calendar, days: Iterable[str]) -> set[str]:
    wanted = set(slots)
    return {day for day in days if not wanted.isdisjoint(_slots_on(day, calendar))}
