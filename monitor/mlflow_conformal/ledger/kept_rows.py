"""Rows into a ledger's files and back with their labels, and what the ledger remembers of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.labels import Key
from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger import kept_labels
from mlflow_conformal.ledger.folder import KEY_FILE, File, KeyRange, Ledger, Listing
from mlflow_conformal.measure.label_join import MORE_COLUMNS, SharedKeyError
from mlflow_conformal.measure.reducer import Predicted, WindowReducer, by_number, with_times
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.rows import (
    DAY,
    KEPT,
    ROW_HASH,
    SEGMENT,
    TIME,
    WEIGHT,
    FromRows,
    as_array,
    as_tick,
    as_time,
)
from mlflow_conformal.names import UNWEIGHTED
from mlflow_conformal.options.rows import RowOptions
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.window_summary import QUARTER_HOUR
from mlflow_conformal.spellings import loose
from mlflow_conformal.stats.outcomes import Bools, Hashes, Ints
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.stored import Document, Stored

# Two exports of one row differ by rounding, which is less than this share of a column's spread.
_ROUNDING = 0.02
_SOURCE_FILE = "source.json"


@dataclass(frozen=True)
class Kept:
    """Measurements of rows on their way into a ledger or out of it, and ``counts`` of what is not in them."""

    measured: Measurements
    counts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Kept") -> "Kept":
        return Kept(self.measured + other.measured, self.counts + other.counts)


@dataclass(frozen=True)
class Keeper:
    """Predicts a chunk, and keeps the rows that the ledger lacks, with any labels beside them.

    A row from the future is kept too, as far as ``latest``, since it may not be given again.
    """

    ledger: Ledger
    listing: Listing
    reducer: WindowReducer
    key: Key
    latest: datetime
    _last_day: dict[str, pd.Series] = field(default_factory=dict)

    def predict(self, chunk: pd.DataFrame) -> Predicted:
        return replace(self.reducer, as_of=self.latest).predict(chunk)

    def keep(self, predicted: Predicted) -> Kept:
        reducer, layout, chunk = self.reducer, self.reducer.layout, predicted.chunk
        if predicted.predictions is None:
            return Kept(reducer.reduce(predicted))
        # The labels are read first, so that a chunk with a bad one is not kept.
        rows = layout.rows(reducer.source, chunk, predicted.predictions)
        assert rows.clock is not None
        keys = kept_labels.keys_of(self.key.ids(chunk))
        if (no_id := keys == 0).any():
            keys[no_id] = _keys_by_content(rows.hashes[no_id], rows.clock[no_id])
        table, counts = rows.table().add_column(0, "key", [keys]), Counter[str]()
        for number, part in by_number(rows.clock // DAY):
            day, own = str(np.datetime64(number, "D")), kept_labels.RowKeys(keys[part], rows.clock[part])
            of_day = table[part] if isinstance(part, slice) else table.take(part)
            counts["changed"] += self._write(day, of_day, own)
            if layout.target and layout.target in chunk:
                kind, given = layout.columns[layout.target], chunk[layout.target].iloc[part]
                labels = kept_labels.as_kept(own.own, given, None, kind, self.ledger.now)
                counts += kept_labels.file_under(self.ledger, self.listing, day, labels, own, None)
        in_future = predicted.left_out.in_future + int((rows.clock > as_tick(reducer.as_of)).sum())
        sampled = reducer.measure(rows, chunk, summaries=False)
        return Kept(replace(sampled, left_out=replace(predicted.left_out, in_future=in_future)), counts)

    def _write(self, day: str, table: pa.Table, rows: kept_labels.RowKeys) -> int:
        """Write the rows that a day lacks, and return how many of the others have changed since."""
        changed = np.zeros(len(table), bool)
        if files := self.listing.rows.get(day):
            held = self._held(day, files)
            places = held.index.get_indexer(rows.own)
            suspects = held.to_numpy()[places] != table[ROW_HASH].to_numpy()
            if ((places >= 0) & (suspects | (WEIGHT in table.column_names))).any():
                changed = _differ(table, rows, _each_once(self.ledger.read_all(files)))
            # Under a time of its own it is the same row, given again. Under a date or a batch's time, it
            # may well be another.
            is_batch = len(table) > 1 and not np.ptp(rows.clock)
            if changed.any() and (is_batch or not (rows.clock[changed] % QUARTER_HOUR).any()):
                raise shared_by_rows(self.key, rows.clock[changed][0])
            table = table.filter(places < 0)
        if len(table):
            self.ledger.write(f"{self.ledger.rows}/{day}", table)
        return int(changed.sum())

    def _held(self, day: str, files: Sequence[File]) -> pd.Series:
        """Return the hash of each row of a day, by its own key."""
        if day not in self._last_day:
            self._last_day.clear()
            [table] = _each_once(self.ledger.read_all(files, columns=["key", TIME, ROW_HASH]))
            self._last_day[day] = pd.Series(table[ROW_HASH].to_numpy(), kept_labels.RowKeys.of([table]).own)
        return self._last_day[day]


def _differ(table: pa.Table, rows: kept_labels.RowKeys, held: Sequence[pa.Table]) -> Bools:
    """Mark the rows for which other predictions or weights are ``held``, by more than rounding."""
    differ = np.zeros(len(table), bool)
    for other in held:
        places = pd.Index(kept_labels.RowKeys.of([other]).own).get_indexer(rows.own)
        shared = np.flatnonzero(places >= 0)
        for name in set(table.column_names) & set(other.column_names) if len(shared) else ():
            ours, theirs = as_array(table[name].take(shared)), as_array(other[name].take(places[shared]))
            if ours.dtype.kind == "f":
                spread = np.nan_to_num(ours, posinf=0, neginf=0).std()
                is_close = np.isclose(ours, theirs, rtol=1e-4, atol=_ROUNDING * spread)
                differ[shared] |= ~is_close.reshape(len(shared), -1).all(axis=1)
    return differ


def clashes(ledger: Ledger, listing: Listing, task: tuple[str, KeyRange]) -> list[int]:
    """Return the time of a row of one day, if this job has written another row or label under its key."""
    day, keys = task
    files = ledger.own(listing.rows[day])
    rows = kept_labels.RowKeys.of(ledger.read_all(files, keys, ["key", TIME]))
    if np.diff(np.sort(rows.own)).all():
        return []
    table = pa.concat_tables(ledger.read_all(files, keys))
    told = [name for name in table.column_names if name in (ROW_HASH, WEIGHT) or name.startswith(SEGMENT)]
    own = kept_labels.RowKeys.of([table]).own
    distinct = table.select(told).to_pandas().assign(own=own).drop_duplicates()
    shared = [distinct["own"][distinct.duplicated("own")].to_numpy()]
    if labels := ledger.read_all(ledger.own(listing.labels.get(day, ())), keys):
        shared.append(kept_labels.with_two_labels(pa.concat_tables(labels)))
    return list(rows.clock[np.isin(rows.own, np.concatenate(shared))][:1])


def shared_by_rows(key: Key, tick: int) -> SharedKeyError:
    return SharedKeyError(
        f"An id must belong to one row, but different rows of {as_time(tick):%Y-%m-%d %H:%M:%S} UTC have the "
        f"same {key}. {MORE_COLUMNS} If a row has changed since the ledger kept it, leave it out."
    )


def with_labels(
    tables: Sequence[pa.Table], labels: pd.DataFrame, as_of: datetime
) -> Iterator[tuple[pa.Table, pd.Series]]:
    """Yield a day's rows, each once, beside their labels."""
    places = kept_labels.counting(labels, kept_labels.RowKeys.of(tables := _each_once(tables)), as_of)
    for table in tables:
        own, places = places[: len(table)], places[len(table) :]
        yield table, pd.Series(pd.api.extensions.take(labels["label"].values, own, allow_fill=True))


def _each_once(tables: Sequence[pa.Table]) -> list[pa.Table]:
    """Keep the first of a row's copies. Jobs may have differed in their columns, so tables may too."""
    is_first = ~pd.Index(kept_labels.RowKeys.of(tables).own).duplicated()
    alike: dict[tuple[str, ...], list[pa.Table]] = {}
    for table in tables:
        first, is_first = is_first[: len(table)], is_first[len(table) :]
        alike.setdefault(tuple(table.column_names), []).append(table if first.all() else table.filter(first))
    return [pa.concat_tables(each) for each in alike.values()]


def measure_day(
    ledger: Ledger, listing: Listing, reducer: WindowReducer, slots: set[int], task: tuple[str, KeyRange]
) -> Kept:
    """Measure the rows of one day and range of keys that lie in the ``slots``.

    Under the day's name, count the labels whose own time is yet to come.
    """
    layout, total = reducer.layout, reducer.nothing
    assert isinstance(reducer.source, FromRows)
    day, keys = task
    given = kept_labels.read_labels(ledger, listing.labels.get(day, ()), keys)
    for table, labels in with_labels(ledger.read_all(listing.rows[day], keys), given, reducer.as_of):
        rows = reducer.source.read(table, labels, layout.segments)
        if layout.weight and rows.weights is None:
            raise InputError(
                f"weight needs the weight of every row, and the ledger's rows of {day} were kept "
                "without. Give the rows again, with another --ledger."
            )
        rows = rows if layout.weight else replace(rows, weights=None)
        assert rows.clock is not None
        wanted = np.isin(reducer.slots_of(rows.clock, rows.numbers), list(slots))
        if (wanted := wanted & (rows.clock <= as_tick(reducer.as_of))).any():
            total += reducer.measure(rows if wanted.all() else rows.take(wanted))
    return Kept(total, Counter({day: int((given["time"] > reducer.as_of).sum()) if len(given) else 0}))


def _keys_by_content(hashes: Hashes, clock: Ints) -> Hashes:
    """Return keys for rows without an id. Equal rows at one time are numbered, so that each counts."""
    identities = pd.Series(with_times(hashes, clock))
    keys: Hashes = hashes + identities.groupby(identities).cumcount().to_numpy(np.uint64)
    return keys


class _Description(Stored):
    reference: model_schema.Reference
    classes: tuple[Any, ...]


class _Key(Stored):
    columns: tuple[str, ...]


DESCRIPTION: Document[dict[str, Any]] = Document(_Description)
_KEY: Document[dict[str, Any]] = Document(_Key)


def describe(ledger: Ledger, source: PredictionSource) -> None:
    """Keep what a job that brings no rows needs to know of those in the ledger."""
    described = DESCRIPTION.write({"reference": source.reference, "classes": source.classes.values})
    ledger.put(f"{ledger.rows}/{_SOURCE_FILE}", described.encode())


def kept_source(ledger: Ledger, calibration: Calibration | None) -> FromRows:
    """Return the source of a job that brings no rows."""
    if stored := ledger.get(f"{ledger.rows}/{_SOURCE_FILE}"):
        found = DESCRIPTION.read(stored, f"The ledger's {_SOURCE_FILE} at {ledger.root.name}")
        return FromRows(found["reference"], calibration, Vocabulary(found["classes"]))
    if calibration is None:
        raise InputError(f"The ledger at {ledger.root.name} has no row of this version. Give its rows first.")
    return FromRows(calibration.reference, calibration, calibration.vocabulary)


def declared_key(ledger: Ledger, listing: Listing, key: Key) -> Key:
    """Return a job's key as the ledger spells it. Under other columns, its rows would count twice.

    The time may be added at any job, since a row is known by that too.
    """
    columns = tuple(map(loose, key.names or key.columns))
    if not listing.files:
        ledger.put(KEY_FILE, _KEY.write({"columns": columns}).encode())
        return key
    if stored := ledger.get(KEY_FILE):
        known = _KEY.read(stored, f"The ledger's {KEY_FILE} at {ledger.root.name}")["columns"]
    else:
        # Earlier releases took one column, and hashed its ids as they were written.
        known, key = ("one column",) if columns[1:] else columns, replace(key, as_written=True)
    if known != columns:
        raise InputError(
            f"The ledger at {ledger.root.name} knows its rows by {' and '.join(known)}, got {key}. Keep "
            "--id as it was, or give the rows again with another --ledger."
        )
    return key


@dataclass(frozen=True)
class KeptLog:
    """A ``table`` of rows, and the names of its labels, times and weights."""

    table: pa.Table
    target: str
    time: str
    weight: str | None


def read_log(
    address: str | Ledger,
    ref: ModelRef,
    spec: Calibration,
    stream: str,
    period: RowOptions,
    *,
    target: str | None,
    time: str | None,
    weight: str | None,
) -> KeptLog:
    """Return the days of the ``period``, with the columns named as given, or else as the model has them."""
    if period.labels is not None:
        raise InputError(
            "A ledger holds its own labels, got labels too. Give them to monitor --ledger first."
        )
    ledger = address if isinstance(address, Ledger) else Ledger.of(address, ref, stream)
    listing, tables = ledger.listing(), []
    first, last = (each and str(each.astimezone(UTC).date()) for each in (period.since, period.until))
    for day in (each for each in sorted(listing.rows) if (first or each) <= each <= (last or each)):
        given = kept_labels.read_labels(ledger, listing.labels.get(day, ()), None)
        for table, labels in with_labels(ledger.read_all(listing.rows[day]), given, ledger.now):
            if (is_labelled := labels.notna().to_numpy()).any():
                labelled = table.filter(is_labelled)
                tables.append(labelled.set_column(0, "label", [labels[is_labelled].to_numpy()]))
    if not tables:
        raise InputError(
            f"The ledger at {ledger.root.name} has no labelled row of {ref.title} in the stream {stream!r}"
            f"{' for that period' if first or last else ''}. Check the path, and run monitor --ledger first."
        )
    if len({frozenset(x for x in each.column_names if not x.startswith(SEGMENT)) for each in tables}) > 1:
        raise InputError(
            f"The ledger's rows of {ref.title} must all come from features or all from one kind of log, got "
            "both. Choose a period of one kind with --since and --until."
        )
    table = pa.concat_tables(tables, promote_options="permissive")
    target, time = target or spec.target or "label", time or spec.time_column or TIME
    names = {name: name.removeprefix(SEGMENT) for name in table.column_names if name.startswith(SEGMENT)}
    names |= {"label": target, TIME: time}
    if weight != UNWEIGHTED and WEIGHT in table.column_names:
        names[WEIGHT] = weight = weight or f"row {WEIGHT}"
    table = table.rename_columns([names.get(x, KEPT + x) for x in table.column_names])
    return KeptLog(table, target, time, weight)
