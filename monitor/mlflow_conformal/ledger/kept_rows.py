"""Rows into a ledger's files, and a day's files back into rows with their labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.labels import as_groups
from mlflow_conformal.ledger.folder import KeyRange, Ledger
from mlflow_conformal.ledger.kept_labels import as_kept, file_under, labels_of, read_labels
from mlflow_conformal.ledger.kept_predictions import FromLedger, as_columns
from mlflow_conformal.ledger.keys import keys_of
from mlflow_conformal.ledger.listing import File, Listing
from mlflow_conformal.measure.reducer import PredictedRows, WindowReducer
from mlflow_conformal.measure.scored_rows import as_tick, with_times
from mlflow_conformal.series.measurements import LeftOut, Measurements
from mlflow_conformal.stats.arrays import Hashes, Ints

_SEGMENT = "segment "
_INSTANT = pa.timestamp("us", "UTC")
_END_OF_TIME = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Keeper:
    """Predicts a chunk, and keeps the rows that the ledger lacks, with any labels beside them.

    Its measurements hold only the samples, which need the features.
    """

    ledger: Ledger
    listing: Listing
    reducer: WindowReducer
    id: str
    _last_day: dict[str, pd.Index] = field(default_factory=dict)

    def predict(self, chunk: pd.DataFrame) -> tuple[PredictedRows | None, LeftOut]:
        # A row from the future is kept too, since it may not be given again.
        return replace(self.reducer, as_of=_END_OF_TIME).predict(chunk)

    def keep(self, predicted: tuple[PredictedRows | None, LeftOut]) -> Measurements:
        rows, left_out = predicted
        if rows is None:
            return self.reducer.reduce(predicted)
        assert rows.clock is not None
        hashes = self.reducer.source.row_hashes(rows.chunk)
        # The labels are read first, so that a chunk with a bad one is not kept.
        sampled = self.reducer.sample(rows, hashes)
        self._keep(rows, rows.clock, hashes)
        in_future = int((rows.clock > as_tick(self.reducer.as_of)).sum())
        return replace(sampled, left_out=replace(left_out, in_future=in_future))

    def _keep(self, rows: PredictedRows, clock: Ints, hashes: Hashes) -> None:
        layout, chunk = self.reducer.layout, rows.chunk
        keys = keys_of(chunk[self.id])
        if (no_id := keys == 0).any():
            keys[no_id] = _keys_by_content(hashes[no_id], clock[no_id])
        segments = {f"{_SEGMENT}{name}": as_groups(chunk[name]) for name in layout.segments}
        table = pa.table(
            {
                "key": keys,
                "time": pa.array(clock, _INSTANT),
                "row_hash": hashes,
                **{
                    name: pa.array([*each.names, None], pa.string()).take(each.codes % (len(each.names) + 1))
                    for name, each in segments.items()
                },
                **as_columns(rows.predictions),
            }
        )
        identities, days = with_times(keys, clock), clock.view("datetime64[us]").astype("datetime64[D]")
        for number, part in pd.Series(days.view(np.int64)).groupby(days.view(np.int64)).indices.items():
            day = str(np.datetime64(int(number), "D"))
            new = part[self._held(day).get_indexer(identities[part]) < 0]
            self.ledger.write(
                f"{self.ledger.rows}/{day}", table if len(new) == len(table) else table.take(new)
            )
            if layout.target and layout.target in chunk:
                kind, given = layout.columns[layout.target], chunk[layout.target].iloc[part]
                labels = as_kept(_own_keys(keys[part], clock[part]), given, None, kind, self.ledger.today)
                file_under(self.ledger, day, labels, self.listing.labels.get(day, ()))

    def _held(self, day: str) -> pd.Index:
        if day not in self._last_day:
            self._last_day.clear()
            tables = self.ledger.read_all(self.listing.rows.get(day, ()), columns=["key", "time"])
            held = [np.empty(0, np.uint64), *(with_times(*_keys_and_clock(each)) for each in tables)]
            self._last_day[day] = pd.Index(np.concatenate(held)).unique()
        return self._last_day[day]


def kept_segments(ledger: Ledger, files: Sequence[File]) -> list[str]:
    """Return the segment columns that any of some files holds."""
    names = (name for each in ledger.read_each(files, ledger.schema) for name in each.names)
    return sorted({name.removeprefix(_SEGMENT) for name in names if name.startswith(_SEGMENT)})


def read_day(
    ledger: Ledger, listing: Listing, day: str, keys: KeyRange, segments: Sequence[str], as_of: datetime
) -> Iterator[tuple[pd.DataFrame, pa.Table]]:
    """Yield a day's rows, each once: a frame of time, segments and label, beside the predictions."""
    tables = ledger.read_all(listing.rows[day], keys)
    identities = np.concatenate([with_times(*_keys_and_clock(each)) for each in tables])
    is_first = np.split(~pd.Index(identities).duplicated(), np.cumsum([len(each) for each in tables]))
    # Jobs may have differed in their segments, or in whether they were given features or a log.
    alike: dict[tuple[str, ...], list[pa.Table]] = {}
    for table, first in zip(tables, is_first, strict=False):
        alike.setdefault(tuple(table.column_names), []).append(table.filter(first))
    labels = read_labels(ledger, listing.labels.get(day, ()), keys, ["key", "label", "time", "given"])
    for table in map(pa.concat_tables, alike.values()):
        row_keys, clock = _keys_and_clock(table)
        kept = [name for name in table.column_names if name.startswith(_SEGMENT)]
        frame = (
            table.select(["time", *kept])
            .to_pandas()
            .reindex(columns=["time", *(f"{_SEGMENT}{name}" for name in segments)])
        )
        frame["label"] = labels_of(labels, (row_keys, _own_keys(row_keys, clock)), as_of)
        yield frame, table.drop_columns(["time", *kept])


@dataclass(frozen=True)
class DayReducer:
    """Measures the rows of one day and range of keys that lie in the ``slots``."""

    ledger: Ledger
    listing: Listing
    reducer: WindowReducer
    source: FromLedger
    slots: frozenset[int]

    def __call__(self, task: tuple[str, KeyRange]) -> Measurements:
        layout, calendar, total = self.reducer.layout, self.reducer.calendar, self.reducer.nothing
        assert calendar is not None and layout.time is not None
        # Every rule that leaves rows out has been applied on their way in.
        plan = replace(self.reducer.plan, seen_until={}, absences=(), until=None)
        label = layout.target if layout.target not in (None, *layout.segments) else "label "
        own = replace(layout, columns={layout.time: "time"}, target=label, version=None)
        for frame, table in read_day(self.ledger, self.listing, *task, layout.segments, self.reducer.as_of):
            frame.columns = pd.Index([layout.time, *layout.segments, label])
            reducer = replace(self.reducer, source=self.source.holding(table), layout=own, plan=plan)
            total += reducer(frame[np.isin(calendar.numbers(frame[layout.time]), list(self.slots))])
        return total


def _keys_and_clock(table: pa.Table) -> tuple[Hashes, Ints]:
    return table["key"].to_numpy(), table["time"].cast(pa.int64()).to_numpy()


def _keys_by_content(hashes: Hashes, clock: Ints) -> Hashes:
    """Return keys for rows without an id. Equal rows at one time are numbered, so that each counts."""
    identities = pd.Series(with_times(hashes, clock))
    keys: Hashes = hashes + identities.groupby(identities).cumcount().to_numpy(np.uint64)
    return keys


def _own_keys(keys: Hashes, clock: Ints) -> Hashes:
    """Return the key of a label that came with its row, and so is not that of other rows with the same id.

    It keeps the id's highest bits, and so lies in the same range of keys.
    """
    low = np.uint64(2**48 - 1)
    return keys & ~low | with_times(keys, clock) & low
