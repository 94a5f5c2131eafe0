"""One table of rows, whatever it is made of."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal import watchdog
from mlflow_conformal.columns import cells
from mlflow_conformal.columns.times import INSTANT
from mlflow_conformal.columns.values import Header, Notation, convert
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources.parts import Conventions, Part, RawRows, Since, chunk_rows, kinds_of, regrouped

_SHOWN_CHARACTERS = 60
# Nullable types, so that a blank neither turns integers into floats nor changes a chunk's type.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}
# pandas tells Arrow of this type on its first use. Until then, Parquet's periods would be bare counts.
_PERIOD = pa.array(pd.array([], "period[D]")).type.extension_name


class Source:
    """Rows that can be read in chunks, any number of times. `open_source` makes one.

    `name` holds no secret. `grows` tells whether a schedule would find more rows here later. `notes`
    gains what a user should know of how they were read.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[Part],
        options: ReadOptions,
        *,
        grows: bool,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.grows = grows
        self._notes = {} if notes is None else notes
        self._parts = parts
        self._options = options
        # Only the ends are opened: a folder may hold years of files that `since` will pass over.
        first, last = parts[0].header, parts[-1].header
        added = [column for column in last.names if not first.has(column)]
        self._header = Header(name, [*first.cells, *added])
        self.columns: tuple[str, ...] = self._header.names
        semicolons = any(getattr(part, "semicolons", False) for part in (parts[0], parts[-1]))
        self._conventions = Conventions(self._scan, self.columns, semicolons=semicolons)

    def __repr__(self) -> str:
        return f"Source({self.name!r})"

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self._notes.values())

    def find(self, name: str) -> str | None:
        """Return the column with this name, allowing for letter case, spacing and underscores."""
        return self._header.find(name) if self._header.matches(name) else None

    def infer_kinds(self, columns: Iterable[str]) -> dict[str, cells.Kind]:
        """Return the kind that each column's values have, over all rows."""
        wanted: dict[str, cells.Kind] = dict.fromkeys(columns, "text")
        self._header.places(wanted)
        batches = (batch for part in self._parts for batch in _batches(part, wanted, None))
        return kinds_of(wanted, batches) if wanted else {}

    def chunks(
        self, columns: Mapping[str, cells.Kind], *, since: Since | None = None, outputs: int = 0
    ) -> Iterator[pd.DataFrame]:
        """Yield the columns under the names asked for, indexed by row number from 1.

        `since` is a time column and an aware start. It keeps the rows at or after the start, and those
        with no time. Rows in a partition or a database that it never fetches are not numbered.
        `outputs` is how many values the caller will work out for each row, which makes chunks shorter.
        """
        self._header.places([*columns, *(since[:1] if since else ())])
        return map(_as_frame, regrouped(self._rows(columns, since), chunk_rows(len(columns) + outputs)))

    def read(self, columns: Mapping[str, cells.Kind], *, since: Since | None = None) -> pd.DataFrame:
        """Return all the rows of `chunks` at once."""
        self._header.places(columns)
        nothing = RawRows(0, dict.fromkeys(columns, pa.nulls(0)))
        batches = list(self._rows(columns, since))
        return _as_frame(batches or [self._read_batch(self.name, nothing, 0, 0, columns, None)])

    def _scan(self, columns: Mapping[str, cells.Kind]) -> Iterator[RawRows]:
        for part in self._parts:
            if held := {name: kind for name, kind in columns.items() if len(part.header.matches(name)) == 1}:
                yield from _batches(part, held, None)

    def _rows(self, columns: Mapping[str, cells.Kind], since: Since | None) -> Iterator[pa.RecordBatch]:
        wanted: dict[str, cells.Kind] = {since[0]: "time", **columns} if since else dict(columns)
        seen = 0
        for part in self._parts:
            before = seen
            for batch in _batches(part, wanted or dict.fromkeys(self.columns[:1], "text"), since):
                if batch.columns and batch.rows:
                    yield self._read_batch(part.name, batch, seen, before, columns, since)
                seen += batch.rows

    def _read_batch(
        self,
        where: str,
        batch: RawRows,
        seen: int,
        before: int,
        columns: Mapping[str, cells.Kind],
        since: Since | None,
    ) -> pa.RecordBatch:
        """Return the rows' numbers and converted columns. Of those `seen`, so many lie `before` the part."""
        raw, numbers = dict(batch.columns), np.arange(seen + 1, seen + batch.rows + 1)

        def read(name: str, kind: cells.Kind) -> pa.Array:
            if kind == "text" and name in batch.rounded:
                raise InputError(
                    f"{where}, column {name!r}: a numeric cell keeps only 15 digits, so these longer values "
                    "can no longer be told apart. Export them again as text cells, or as CSV."
                )
            try:
                return self._convert(name, kind, raw[name], batch.from_text)
            except cells.BadValueError as error:
                row, value = numbers[error.position] - before, _shown(raw[name][error.position])
                raise InputError(f"{where}, row {row}, column {name!r}: {value} {error}") from None

        if since:
            times = read(since[0], "time")
            if columns.get(since[0]) == "time":
                raw[since[0]] = times
            early = cells.mask(pc.less(times, pa.scalar(since[1], INSTANT)))
            if early.any():
                kept = np.flatnonzero(~early)
                numbers = numbers[kept]
                raw = {name: convert(raw[name], "text").take(kept) for name in columns}
        return pa.record_batch([numbers, *map(read, columns, columns.values())], ["", *columns])

    def _convert(self, name: str, kind: cells.Kind, values: pa.Array, from_text: bool) -> pa.Array:
        if kind == "text" and from_text:
            return _stripped(cells.plain(values))
        options, conventions = self._options, self._conventions
        notation = Notation(
            lambda text: options.decimal or conventions.decimal_mark(name, text),
            partial(conventions.date_order, name),
            options.time_format,
            options.timezone,
        )
        return convert(values, kind, notation)


def _batches(part: Part, columns: Mapping[str, cells.Kind], since: Since | None) -> Iterator[RawRows]:
    for batch in watchdog.awaited(part.batches(columns, since), part.name):
        periods = {
            name: cells.from_series(values.to_pandas(), columns[name])
            for name, values in batch.columns.items()
            if getattr(values.type, "extension_name", None) == _PERIOD
        }
        yield replace(batch, columns={**batch.columns, **periods})


def _stripped(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    if cells.holds(text, b"'"):
        # Undo the guard against formulas that this package and spreadsheets write.
        text = pc.replace_substring_regex(text, r"^'([=+@-])", r"\1")
    return pc.if_else(pc.equal(text, ""), cells.NO_TEXT, text)


def _shown(value: pa.Scalar) -> str:
    try:
        text = str(value.as_py())
    except (OverflowError, ValueError):
        text = str(value.value)
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}...")


def _as_frame(batches: Sequence[pa.RecordBatch]) -> pd.DataFrame:
    numbers, *columns = map(_joined, zip(*(batch.columns for batch in batches), strict=True))
    index = pd.Index(numbers.to_numpy())
    if not columns:
        return pd.DataFrame(index=index)
    frame = pa.table(columns, batches[0].schema.names[1:]).to_pandas(types_mapper=_NULLABLE.get)
    frame.index = index
    return frame


def _joined(arrays: Sequence[pa.Array]) -> pa.ChunkedArray:
    """Join arrays; as text if the files stored them in different types."""
    filled = [each for each in arrays if each.null_count < len(each)] or arrays[:1]
    if len({each.type for each in filled}) > 1:
        return pa.chunked_array([_spelled(cells.plain(each)) for each in arrays])
    common = filled[0].type
    return pa.chunked_array([each if each.type == common else pa.nulls(len(each), common) for each in arrays])


def _spelled(values: pa.Array) -> pa.Array:
    if values.type == pa.string():
        return values
    return pa.array([cells.as_text(cell, "text") for cell in values.to_pylist()], pa.string())
