"""An input reduced to its windows, by the calendar or by count, and which step of its series each is.

A window that follows no calendar is known by the rows that it ends with. Finding those rows in a later input
shows where the recorded windows lie in it, so an input that overlaps earlier ones is cut at the same places.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from mlflow_conformal import limits, names
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.errors import InputError
from mlflow_conformal.series.read_plan import LOOK_BACK, ReadPlan, open_records
from mlflow_conformal.series.state import LedgerDay, SeriesStore, State, WindowRecord
from mlflow_conformal.series.window_policy import Calendar, WindowPolicy
from mlflow_conformal.series.window_summary import (
    CORRECTED_SHARE,
    InputWindow,
    WindowSummary,
    compare,
    share_absent,
)
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import add_by_name
from mlflow_conformal.stats.outcomes import Hashes

# Rows that have no order, as on Spark, have no ending.
NO_ENDING = "0" * 16
_ENDING_ROWS = 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_STRAY_GAP = timedelta(days=3_653)
_INPUTS_KEPT = 64
_MOST_LOST = 1 / 3


@dataclass(frozen=True)
class Cut:
    """The rows ``[start, stop)`` of an ordered input. ``key`` starts with 16 hex digits for its ending."""

    start: int
    stop: int
    key: str


@dataclass(frozen=True)
class Cutting:
    """How an input was cut: the key of each cut, and the rows that fill none yet. ``digest`` is of all rows.

    Where the input is taken ``whole``, the last key is only that cut's ending.
    """

    keys: tuple[str, ...]
    whole: bool
    held_back: int = 0
    newest_row: datetime | None = None
    digest: str = ""


def _endings(hashes: Hashes, rows: int) -> Hashes:
    """Return, for each position from 0 to n, a hash of up to ``rows`` rows before it."""
    endings = np.concatenate([np.zeros(1, np.uint64), hashes])
    span = 1
    while 2 * span <= min(rows, _ENDING_ROWS):
        earlier = endings[:-span] * _MULTIPLIER
        endings[span:] += earlier ^ (earlier >> np.uint64(29 + span % 7))
        span *= 2
    return endings


def _known_endings(endings: Hashes, keys: Collection[str]) -> list[int]:
    known = np.array([int(key[:16], 16) for key in keys], dtype=np.uint64)
    positions: list[int] = np.flatnonzero(np.isin(endings, known)).tolist()
    return positions


def cut_by_count(hashes: Hashes, size: int, keys: Collection[str]) -> list[Cut]:
    """Cut rows into windows of ``size``, given the ``keys`` of earlier ones. A short last one is left out.

    Windows with equal endings, as in constant data, are told apart by their order.
    """
    endings, known = _endings(hashes, size), set(keys)
    stops = np.array(_known_endings(endings, known), dtype=np.int64)
    used: Counter[int] = Counter()

    def key_at(stop: int) -> str:
        return f"{int(endings[stop]):016x}-{used[int(endings[stop])]}"

    cuts: list[Cut] = []
    start = 0
    while True:
        stop = start + size
        if stop > len(hashes) or key_at(stop) not in known:
            # A recorded window may have gained late rows, or lost its first rows to the input's edge.
            near = stops[np.searchsorted(stops, start, "right") : np.searchsorted(stops, stop + size)]
            stop = next((each for each in near.tolist() if key_at(each) in known), stop)
        if stop > len(hashes):
            return cuts
        cuts.append(Cut(start, stop, key_at(stop)))
        used[int(endings[stop])] += 1
        start = stop


def cut_whole(hashes: Hashes, keys: Collection[str]) -> list[Cut]:
    """Cut an input after each recorded window that it continues. The last cut is the rest, perhaps all of it.

    That one's key holds its ending only: the caller adds the digest of its content.
    """
    endings = _endings(hashes, _ENDING_ROWS)
    stops = _known_endings(endings, keys)
    # An ending that recurs in the input is a common pattern, and marks no place.
    occurrences = Counter(endings[stops].tolist())
    inside = [stop for stop in stops if 0 < stop < len(hashes) and occurrences[int(endings[stop])] == 1]
    latest = {key[:16]: key for key in keys}
    cuts = [Cut(start, stop, latest[f"{int(endings[stop]):016x}"]) for start, stop in pairwise([0, *inside])]
    return [*cuts, Cut(max(inside, default=0), len(hashes), f"{int(endings[-1]):016x}")]


@dataclass(frozen=True)
class LeftOut:
    """Counts of the rows that are in no window. Another version's still show that a log is alive.

    ``unpredictable`` counts by slot, and ``cause`` is why the first was.
    """

    without_time: int = 0
    in_future: int = 0
    other_version: int = 0
    newest_of_other_version: datetime | None = None
    stray: int = 0
    stray_time: datetime | None = None
    unpredictable: Counter[int] = field(default_factory=Counter)
    cause: str = ""
    weightless: int = 0

    def __add__(self, other: "LeftOut") -> "LeftOut":
        counts = ("without_time", "in_future", "other_version", "stray", "unpredictable", "weightless")
        times = (self.newest_of_other_version, other.newest_of_other_version)
        return LeftOut(
            newest_of_other_version=max(filter(None, times), default=None),
            stray_time=self.stray_time or other.stray_time,
            cause=self.cause or other.cause,
            **{name: getattr(self, name) + getattr(other, name) for name in counts},
        )


@dataclass(frozen=True)
class Measurements:
    """Some rows by slot, read under ``plan``. Those of an input's chunks add up to the whole input's.

    A slot is a window's number on the calendar, or its place in the ``cutting``. ``samples`` are kept for
    the newest ``sampled`` windows only. Under correction, each slot also has the ``thresholds`` that it
    was measured at, and a small sample for ``input_checks``. Rows that came through a ledger have the
    ``ledger_days`` as they were read.
    """

    plan: ReadPlan = field(default_factory=ReadPlan)
    windows: Mapping[int, InputWindow] = field(default_factory=dict)
    samples: Mapping[int, Sample] = field(default_factory=dict)
    sampled: int = 0
    left_out: LeftOut = field(default_factory=LeftOut)
    cutting: Cutting | None = None
    thresholds: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    input_checks: Mapping[int, Sample] = field(default_factory=dict)
    ledger_days: Mapping[str, LedgerDay] | None = None

    def __add__(self, other: "Measurements") -> "Measurements":
        windows = add_by_name(self.windows, other.windows)
        samples = add_by_name(self.samples, other.samples)
        limits.enforce(len(windows), limits.WINDOWS_PER_JOB, "windows in a job", "Use a larger --window.")
        newest = {slot: samples[slot] for slot in sorted(samples)[-self.sampled :]}
        return replace(
            self,
            windows=windows,
            samples=newest,
            left_out=self.left_out + other.left_out,
            thresholds={**self.thresholds, **other.thresholds},
            input_checks=add_by_name(self.input_checks, other.input_checks),
        )

    @cached_property
    def summary(self) -> Summary:
        return sum((each.whole.summary for _, each in sorted(self.windows.items())), Summary())

    @property
    def digest(self) -> str:
        seen = (each.whole.fingerprint for each in self.windows.values())
        return sum(seen, WindowSummary().fingerprint).digest

    @property
    def held_back(self) -> int:
        return self.cutting.held_back if self.cutting else 0

    @property
    def is_evidence(self) -> bool:
        """Whether it has rows, and they are most of the input. A time range keeps all rows without a time."""
        mostly_timed = self.left_out.without_time + self.left_out.stray <= self.summary.total.rows
        return bool(self.windows or self.ledger_days) and (bool(self.plan.read_from) or mostly_timed)

    def without_strays(self, calendar: Calendar) -> "Measurements":
        """Leave out the windows that a long gap parts from the bulk of the rows, such as one in 1970."""
        slots, gap = sorted(self.windows), min(_STRAY_GAP // calendar.length, limits.WINDOWS_PER_JOB)
        starts = [0, *(at for at in range(1, len(slots)) if slots[at] - slots[at - 1] > gap), len(slots)]
        runs = [slots[start:stop] for start, stop in pairwise(starts)]
        if len(runs) == 1:
            return self
        bulk = max(reversed(runs), key=lambda run: sum(self.windows[slot].whole.rows for slot in run))
        strays = [self.windows[slot].whole for slot in slots if not bulk[0] <= slot <= bulk[-1]]
        left_out = LeftOut(stray=sum(each.rows for each in strays), stray_time=strays[0].first)
        return replace(self.of_slots(set(bulk)), left_out=self.left_out + left_out)

    def of_slots(self, slots: Collection[int]) -> "Measurements":
        parts = ("windows", "samples", "thresholds", "input_checks")
        kept: dict[str, Any] = {
            name: {slot: each for slot, each in getattr(self, name).items() if slot in slots}
            for name in parts
        }
        return replace(self, **kept)

    def renewed(self, again: "Measurements") -> "Measurements":
        """Return these with the windows that were measured ``again`` at other thresholds."""
        return replace(
            self,
            windows={**self.windows, **again.windows},
            samples={slot: again.samples.get(slot, each) for slot, each in self.samples.items()},
            thresholds={**self.thresholds, **again.thresholds},
        )


def check_span(first: int, last: int, calendar: Calendar) -> None:
    starts = f"The first starts at {calendar.start(first).isoformat()}. "
    remedy = f"{starts}Correct a stray time, skip it with --since TIME, or use a larger --window."
    windows = last - first + 1
    limits.enforce(windows, limits.WINDOWS_PER_JOB, "windows from a job's first row to its last", remedy)


@dataclass(frozen=True)
class Placement:
    """The step of each slot, in time order. The ``excluded`` steps, if new, are kept from the alarms.

    ``origin``, ``keys`` and ``inputs`` are as the series must remember them. In a restatement,
    ``restated`` has the old series' record of each step, and the ``kept`` steps come from there alone. New
    steps that are ``behind`` are seen only by the alarm on coverage, which can go back in time.
    """

    steps: Mapping[int, int]
    excluded: Collection[int]
    origin: int | None = None
    keys: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    restated: Mapping[int, WindowRecord] = field(default_factory=dict)
    kept: Mapping[int, InputWindow] = field(default_factory=dict)
    behind: Collection[int] = ()


def _restated(superseded: SeriesStore, origin: int, measured: Measurements) -> Placement:
    """Place an input among the windows of the series that it restates."""
    stored = superseded.records(latest=superseded.counts.windows)
    records = {origin + step: each for step, each in stored.items()}
    slots = sorted({*records, *measured.windows})
    steps = {slot: slot - slots[0] for slot in slots}
    absent = (slot for slot in records if slot not in measured.windows)
    kept = {steps[slot]: InputWindow(superseded.summary(slot - origin)) for slot in absent}
    if measured.plan.read_from is None:
        for slot in sorted(records.keys() & measured.windows.keys()):
            _require_whole(superseded.summary(slot - origin), measured.windows[slot].whole, records[slot])
    restated = {steps[slot]: each for slot, each in records.items()}
    own = {slot: steps[slot] for slot in sorted(measured.windows)}
    return Placement(own, (), slots[0], restated=restated, kept=kept)


def _require_whole(stored: WindowSummary, given: WindowSummary, record: WindowRecord) -> None:
    """A restatement corrects a window. One export among several would pass for all of it."""
    if stored.extent == given.extent:
        return
    if (lost := share_absent(stored.fingerprint, given.fingerprint)) >= _MOST_LOST:
        start = record.window.start or record.window.at
        raise InputError(
            f"restate needs all the rows of each window that it replaces, and this input lacks {lost:.0%} of "
            f"the {stored.rows:,} from {start:%Y-%m-%d %H:%M}. Give them all, or keep them with --ledger. To "
            f"drop them on purpose, add --since {start:%Y-%m-%d}."
        )


def place(
    store: SeriesStore, measured: Measurements, policy: WindowPolicy, superseded: SeriesStore | None = None
) -> Placement:
    """``superseded`` is the series that a new one restates."""
    old = superseded and superseded.state
    if superseded and old and old.origin is not None and old.definition == policy.definition:
        return _restated(superseded, old.origin, measured)
    state = store.state or State(policy.definition, policy.as_of, policy.as_of)
    if measured.cutting:
        return _by_content(store, state, measured, measured.cutting)
    origin = min(measured.windows, default=None) if state.origin is None else state.origin
    steps = {slot: slot - (origin or 0) for slot in sorted(measured.windows)}
    known = open_records(store, policy)
    judged = [step for step, record in known.items() if record.window.state in ("ok", "under", "over")]
    newest = judged[-1] if judged else -math.inf
    final = {step for step in steps.values() if step < newest - policy.revisable_steps}
    behind = {step for step in steps.values() if step < newest - LOOK_BACK and step not in known}
    return Placement(steps, final, origin, behind=behind)


def _by_content(store: SeriesStore, state: State, measured: Measurements, cutting: Cutting) -> Placement:
    inputs = state.inputs
    if not cutting.whole and not set(cutting.keys) <= set(state.keys):
        if cutting.digest in inputs:
            raise InputError(
                "These rows were recorded earlier in another order, so windows by count would count them "
                "twice. Keep their order, or give --time."
            )
        inputs = (*inputs, cutting.digest)[-_INPUTS_KEPT:]
    places = {key: step for step, key in enumerate(state.keys)}
    steps, copies = {}, set()
    for slot, given in sorted(measured.windows.items()):
        key = cutting.keys[slot]
        if cutting.whole and slot == len(cutting.keys) - 1:
            key, is_copy = _whole_key(store, key, given.whole, state.keys)
            copies |= {len(places)} if is_copy else set()
        steps[slot] = places.setdefault(key, len(places))
    return Placement(steps, copies, keys=tuple(places), inputs=inputs)


def _whole_key(store: SeriesStore, ending: str, rows: WindowSummary, keys: Sequence[str]) -> tuple[str, bool]:
    """Return a whole input's key, and whether it is new but nearly a copy of a recorded window.

    It is a recorded window if it has that one's content, or its rows while labels were still to come.
    """
    digest = rows.fingerprint.digest
    fresh = f"{ending}-{digest}"
    alike = [
        step for step, key in enumerate(keys) if digest[:16] == key[17:33] or NO_ENDING != ending == key[:16]
    ]
    if not alike:
        return fresh, False
    records = store.records(alike)
    same_rows = [records[step] for step in reversed(alike) if records[step].digest[:16] == digest[:16]]
    for record in sorted(same_rows, key=lambda each: each.digest != digest):
        labelled = min(rows.labelled, record.window.metrics[names.ROWS_LABELLED])
        if record.digest == digest or labelled < record.rows:
            return record.key, False
    difference = compare(store.summary(alike[-1]).fingerprint, rows.fingerprint)
    return fresh, fresh not in keys and difference.new + difference.relabelled < CORRECTED_SHARE * rows.rows
