"""What every kind of source gives the reader: named parts, each a run of raw batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.cells import Kind, as_text, from_objects, from_series, single
from mlflow_conformal.columns.lookup import Header

CHUNK_ROWS = 250_000
CHUNK_CELLS = 8_000_000

Since = tuple[str, datetime]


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
