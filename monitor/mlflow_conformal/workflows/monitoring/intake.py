"""Reading a job's input, and finding the step of each of its windows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from mlflow_conformal import limits, names
from mlflow_conformal.errors import InputError
from mlflow_conformal.history.advance import Past
from mlflow_conformal.history.batch import Arrival, Batch
from mlflow_conformal.history.calendar import Calendar
from mlflow_conformal.history.cuts import Cut, cut_by_count, cut_whole
from mlflow_conformal.history.state import State, page_of
from mlflow_conformal.model.labels import check_labels_match
from mlflow_conformal.stats.arrays import Hashes, Ints
from mlflow_conformal.stats.summary import Summary
from mlflow_conformal.tracking.ledger import Ledger
from mlflow_conformal.workflows.monitoring.job import Job
from mlflow_conformal.workflows.monitoring.meter import LEFT_OUT, Meter, Scan, check_span, ticks
from mlflow_conformal.workflows.monitoring.sample import Sample
from mlflow_conformal.workflows.reduce import is_distributed, reduce_chunks

# Settled windows that are read again, to notice late rows.
_LOOK_BACK = 2
# Records that every job opens: enough to judge the status and find the latest evidence.
_LATEST = 64


@dataclass(frozen=True)
class Intake:
    """An input by step, in time order, with the past that it touches and the rows that are in no window."""

    past: Past
    arrivals: Mapping[int, Arrival]
    samples: Mapping[int, Sample]
    summary: Summary
    without_time: int
    in_future: int
    held_back: int = 0
    repeated: int = 0
    read_from: datetime | None = None

    @property
    def digest(self) -> str:
        total = sum((each.whole.fingerprint for each in self.arrivals.values()), Batch().fingerprint)
        return total.digest


def take_in(job: Job, state: State, ledger: Ledger | None) -> Intake:
    """Read the input against a series' ``state``; ``ledger`` is None for a series that does not exist yet."""
    size = job.settings.size
    if isinstance(size, Calendar):
        return _by_calendar(job, size, state, ledger)
    return _by_content(job, size, state, ledger)


def _by_calendar(job: Job, calendar: Calendar, state: State, ledger: Ledger | None) -> Intake:
    known = _past(state, ledger, job, ()).records
    origin = state.origin or 0
    seen_until = {
        origin + step: record.last_row
        for step, record in known.items()
        if record.last_row and not record.window.settled
    }
    read_from = _read_from(job, calendar, state, max(known, default=None))
    scan = _scan(job, replace(job.meter, seen_until=seen_until), read_from)
    if state.origin is None and scan.arrivals:
        origin = min(scan.arrivals)
        state = replace(state, origin=origin)
    steps = {slot: slot - origin for slot in sorted(scan.arrivals)}
    return replace(_intake(job, scan, steps, state, ledger), read_from=read_from)


def _read_from(job: Job, calendar: Calendar, state: State, last_step: int | None) -> datetime | None:
    """Return where reading starts: always at a window's edge, so that no window is seen in part."""
    settings = job.settings
    if settings.start is not None:
        return calendar.start(calendar.number(settings.start))
    only_open = settings.since == "open" or (settings.since is None and job.source.grows)
    if not only_open or settings.restate or state.origin is None or last_step is None:
        return None
    pending = [calendar.number(page.first_pending) for page in state.pages.values() if page.first_pending]
    return calendar.start(min(pending, default=state.origin + last_step + 1) - _LOOK_BACK)


def _by_content(job: Job, size: int | None, state: State, ledger: Ledger | None) -> Intake:
    meter, left_over = job.meter, {}
    if is_distributed(job.source):
        if size is not None:
            raise InputError(
                "Spark's rows have no order to count them in. Give --time and a --window such as 1d."
            )
        cuts = [Cut(0, 0, "0" * 16)]
    else:
        numbers, hashes, rows = _ordered_rows(job)
        if size is None:
            cuts = [cut_whole(hashes, state.keys)]
            left_over["repeated"] = cuts[0].start
        else:
            limits.enforce(
                len(hashes) // size, limits.WINDOWS_PER_JOB, "windows in a job", "Use a larger --window."
            )
            cuts = cut_by_count(hashes, size, state.keys)
            left_over["held_back"] = len(hashes) - (cuts[-1].stop if cuts else 0)
        slots = np.full(rows + 1, LEFT_OUT, np.int64)
        for slot, cut in enumerate(cuts):
            slots[numbers[cut.start : cut.stop]] = slot
        meter = replace(meter, slots=slots)
    scan = _scan(job, meter, None)
    places = {key: step for step, key in enumerate(state.keys)}
    steps = {}
    for slot, arrival in sorted(scan.arrivals.items()):
        key = cuts[slot].key if size else _whole_key(cuts[slot], arrival.whole, state, ledger)
        steps[slot] = places.setdefault(key, len(places))
    intake = _intake(job, scan, steps, replace(state, keys=tuple(places)), ledger)
    return replace(intake, **left_over)  # type: ignore[arg-type]


def _whole_key(cut: Cut, batch: Batch, state: State, ledger: Ledger | None) -> str:
    """Return the key of the window with this content, or with these rows while labels were still to come."""
    digest = batch.fingerprint.digest
    same_rows = [step for step, key in enumerate(state.keys) if key[17:33] == digest[:16]]
    records = ledger.records(map(page_of, same_rows)) if ledger else {}
    candidates = [records[step] for step in reversed(same_rows)]
    for record in candidates:
        if record.digest == digest:
            return record.key
    for record in candidates:
        if min(batch.labelled, record.window.metrics[names.ROWS_LABELLED]) < record.rows:
            return record.key
    return f"{cut.key}-{digest}"


def _ordered_rows(job: Job) -> tuple[Ints, Hashes, int]:
    """Return the usable rows' numbers and hashes, by time if there is one, and the count of all rows."""
    meter, rows = job.meter, 0
    numbers, hashes, clock = [np.empty(0, np.int64)], [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    needed = {
        name: kind for name, kind in meter.columns.items() if name in (*meter.subject.inputs, meter.time)
    }
    for chunk in job.source.chunks(needed):
        rows += len(chunk)
        if (times := meter.times(chunk)) is not None:
            chunk, times = chunk[times <= meter.as_of], times[times <= meter.as_of]
            clock.append(ticks(times))
        numbers.append(chunk.index.to_numpy(np.int64))
        hashes.append(meter.row_hashes(chunk, times))
    joined = np.concatenate(hashes)
    order = slice(None) if meter.time is None else np.lexsort((joined, np.concatenate(clock)))
    return np.concatenate(numbers)[order], joined[order], rows


def _scan(job: Job, meter: Meter, read_from: datetime | None) -> Scan:
    since = (meter.time, read_from) if meter.time and read_from else None
    scan = reduce_chunks(
        job.source, meter.columns, meter, since=since, labels=job.labels, progress=job.progress
    )
    if (
        scan
        and scan.without_time
        and not (scan.arrivals or scan.in_future or since or meter.slots is not None)
    ):
        raise InputError(f"No row has a time in {meter.time!r}. Name another column with --time.")
    if scan and scan.arrivals:
        check_span(min(scan.arrivals), max(scan.arrivals), meter.calendar)
    return scan or Scan()


def _intake(job: Job, scan: Scan, steps: Mapping[int, int], state: State, ledger: Ledger | None) -> Intake:
    arrivals = {step: scan.arrivals[slot] for slot, step in steps.items()}
    summary = sum((arrival.whole.summary for arrival in arrivals.values()), Summary())
    check_labels_match(summary, job.rules.reference)
    for column, values in summary.by_segment.items():
        limits.enforce(
            len(values), limits.SEGMENT_VALUES, "values in a segment", f"Merge those of {column!r}."
        )
    samples = {steps[slot]: sample for slot, sample in scan.samples.items()}
    past = _past(state, ledger, job, tuple(arrivals))
    return Intake(past, arrivals, samples, summary, scan.without_time, scan.in_future)


def _past(state: State, ledger: Ledger | None, job: Job, steps: tuple[int, ...]) -> Past:
    if ledger is None:
        return Past(state, {}, lambda step: Batch())
    pages = {page_of(step) for step in (*steps, *ledger.latest_records(_LATEST))}
    if job.rules.label_delay is not None:
        pages |= {number for number, page in state.pages.items() if page.pending}
    return Past(state, ledger.records(pages), ledger.batch)
