"""What all kinds of source share: named parts, each a run of raw batches, and which rows can be spared."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any, Protocol, TypeVar

import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.cells import Kind, as_text, from_objects, from_series, single
from mlflow_conformal.columns.lookup import Header
from mlflow_conformal.spellings import EPOCH_TICKS_PER_SECOND

CHUNK_ROWS = 250_000
CHUNK_CELLS = 8_000_000

# Earlier times are always read, since they may be placeholders, such as MySQL's zero date.
_OLDEST = datetime(1900, 1, 1)

Since = tuple[str, datetime]
T = TypeVar("T")


@dataclass(frozen=True)
class RawRows:
    """Rows as stored, under the names that were asked for. Without columns: rows that were passed over.

    The numbers in `rounded` columns have lost digits, so they can be quantities but not ids.
    """

    rows: int
    columns: Mapping[str, pa.Array]
    from_text: bool = False
    rounded: frozenset[str] = frozenset()


class Part(Protocol):
    """One file, table or frame."""

    @property
    def name(self) -> str: ...

    @property
    def header(self) -> Header: ...

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        """Yield the rows, leaving out at most those that are certain to lie before `since`."""


def chunk_rows(columns: int) -> int:
    """Return how many rows of this width to hold at once."""
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(columns, 1)))


def regrouped(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[list[pa.RecordBatch]]:
    """Yield the rows in groups of `size`, cutting large batches and gathering small ones."""
    held: list[pa.RecordBatch] = []
    room = size
    for batch in batches:
        while len(batch) >= room:
            yield [*held, batch[:room]]
            held, batch, room = [], batch[room:], size
        if len(batch):
            held.append(batch)
            room -= len(batch)
    if held:
        yield held


def in_threads(work: Callable[[Any], T], items: Iterable[Any], threads: int) -> Iterator[T]:
    """Yield each item's result, in order. Unlike a pool's `map`, this takes only a few items ahead."""
    with ThreadPoolExecutor(threads) as pool:
        begun = (pool.submit(work, item) for item in items)
        running = deque(islice(begun, threads))
        while running:
            running.extend(islice(begun, 1))
            yield running.popleft().result()


def early_spans(like: object, start: datetime, form: str | None) -> list[tuple[Any, Any]]:
    """Return the spans, from a value to before another, in which a stored time is certain to precede `start`.

    `like` is a value of the column's type, and `form` the time format. The exact cut is made after reading.

    >>> early_spans("", datetime(2001, 3, 10, tzinfo=UTC), None)
    [('2000-', '2000-9'), ('2001-', '2001-03-09')]
    """
    if start.year <= _OLDEST.year:
        return []
    # No zone is more than a day from UTC.
    start = datetime.fromtimestamp(start.timestamp() // 1, UTC)
    wall = start.replace(tzinfo=None) - timedelta(days=1)
    if isinstance(like, datetime):
        return [(_OLDEST.replace(tzinfo=UTC), start) if like.tzinfo else (_OLDEST, wall)]
    if isinstance(like, date):
        return [(_OLDEST.date(), wall.date())]
    if isinstance(like, str) and (not form or "%" not in form or form.startswith("%Y-%m")):
        return [(f"{year}-", min(f"{year}-9", str(wall.date()))) for year in range(2000, wall.year + 1)]
    if type(like) not in (int, float, Decimal):
        return []
    # From 2001 on, no epoch in one unit can be taken for another, or for the digits of a date.
    end = min(int(start.timestamp()), 7 * 10**9)
    return [
        (10**9 * rate, end * rate) for unit, rate in EPOCH_TICKS_PER_SECOND.items() if form in (None, unit)
    ]


def written_cells(cells: Sequence[Any], kind: Kind) -> pa.Array:
    """Return the typed values of JSON or a sheet. Read as text, they are what a CSV file would hold."""
    if kind == "text":
        return pa.array([as_text(cell, kind) for cell in cells], pa.string())
    return from_objects(cells, kind)


class FramePart:
    """A pandas DataFrame. Named levels of its index count as columns."""

    name = "the DataFrame"

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        labels = [str(label) for label in frame.columns]
        self._levels = [
            level
            for level, name in enumerate(frame.index.names)
            if name is not None and str(name) not in labels
        ]
        self.header = Header(self.name, labels + [str(frame.index.names[level]) for level in self._levels])

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        series = dict(zip(columns, map(self._column, self.header.places(columns)), strict=True))
        size = chunk_rows(len(columns))
        for start in range(0, len(self._frame), size):
            arrays = {
                name: from_series(series[name].iloc[start : start + size], columns[name]) for name in columns
            }
            yield RawRows(min(size, len(self._frame) - start), arrays)

    def _column(self, place: int) -> pd.Series:
        width = self._frame.shape[1]
        if place < width:
            return self._frame.iloc[:, place]
        return pd.Series(self._frame.index.get_level_values(self._levels[place - width]))


class ArrowPart:
    """A table in memory. `from_text` says that its cells are those of a text file."""

    def __init__(self, name: str, table: pa.Table, *, from_text: bool = False) -> None:
        self.name = name
        self.header = Header(name, table.column_names)
        self._table = table
        self._from_text = from_text

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        table, size = self._table.select(self.header.places(columns)), chunk_rows(len(columns))
        for start in range(0, len(table), size):
            rows = table.slice(start, size)
            yield RawRows(
                len(rows), dict(zip(columns, map(single, rows.columns), strict=True)), self._from_text
            )
