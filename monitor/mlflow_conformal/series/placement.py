"""Which step of a series each window of an input is."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.series.cuts import NO_ENDING, Cutting
from mlflow_conformal.series.fingerprint import compare, share_absent
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.read_plan import LOOK_BACK, open_records
from mlflow_conformal.series.state import State, WindowRecord
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import Arrival, WindowSummary

_INPUTS_KEPT = 64
# An input that differs from a recorded one in a smaller share of its rows is that one, corrected.
_CORRECTED_SHARE = 0.05
_MOST_LOST = 1 / 3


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
    kept: Mapping[int, Arrival] = field(default_factory=dict)
    behind: Collection[int] = ()


def _restated(superseded: SeriesStore, measured: Measurements) -> Placement:
    """Place an input among the windows of the series that it restates."""
    old = superseded.state
    assert old is not None and old.origin is not None
    records = {
        old.origin + step: each for step, each in superseded.records(latest=superseded.counts.windows).items()
    }
    slots = sorted({*records, *measured.arrivals})
    steps = {slot: slot - slots[0] for slot in slots}
    kept = {
        steps[slot]: Arrival(superseded.summary(slot - old.origin))
        for slot in records
        if slot not in measured.arrivals
    }
    if measured.plan.read_from is None:
        for slot in sorted(records.keys() & measured.arrivals.keys()):
            _require_whole(
                superseded.summary(slot - old.origin), measured.arrivals[slot].whole, records[slot]
            )
    restated = {steps[slot]: each for slot, each in records.items()}
    own = {slot: steps[slot] for slot in sorted(measured.arrivals)}
    return Placement(own, (), slots[0], restated=restated, kept=kept)


def _require_whole(stored: WindowSummary, given: WindowSummary, record: WindowRecord) -> None:
    """A restatement corrects a window. One export among several would pass for all of it."""
    if (stored.rows, stored.first, stored.last) == (given.rows, given.first, given.last):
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
        return _restated(superseded, measured)
    state = store.state or State(policy.definition, policy.as_of, policy.as_of)
    if measured.cutting:
        return _by_content(store, state, measured, measured.cutting)
    origin = min(measured.arrivals, default=None) if state.origin is None else state.origin
    steps = {slot: slot - (origin or 0) for slot in sorted(measured.arrivals)}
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
    for slot, arrival in sorted(measured.arrivals.items()):
        key = cutting.keys[slot]
        if cutting.whole and slot == len(cutting.keys) - 1:
            key, is_copy = _whole_key(store, key, arrival.whole, state.keys)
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
    return fresh, fresh not in keys and difference.new + difference.relabelled < _CORRECTED_SHARE * rows.rows
