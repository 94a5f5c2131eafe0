"""One file of any format, with the columns that its Hive partition folders add."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_conformal import watchdog
from mlflow_conformal.columns.cells import BadValueError, Kind
from mlflow_conformal.columns.lookup import Header
from mlflow_conformal.columns.values import Notation, convert
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources.json_files import JsonFile
from mlflow_conformal.sources.locations import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Location,
    data_suffix,
)
from mlflow_conformal.sources.parts import Part, RawRows, Since, chunk_rows, early_spans
from mlflow_conformal.sources.spreadsheets import DelimitedFile, Sheet, is_workbook
from mlflow_conformal.sources.streams import ZIP, TextFile

_BUFFER_BYTES = 2**20


class FilePart:
    """Opens its file only when asked for its header or rows."""

    def __init__(self, file: Location, options: ReadOptions, notes: dict[str, str]) -> None:
        self.name = file.name
        self._file = file
        self._options = options
        self._notes = notes
        self._keys = Header(file.name, list(file.partitions))

    @cached_property
    def _content(self) -> Part:
        file, suffix = self._file, data_suffix(self.name)
        magic = b"PAR1" if suffix in PARQUET_SUFFIXES else file.magic
        if magic.startswith(b"PAR1"):
            return ParquetFile(file)
        if suffix in WORKBOOK_SUFFIXES or (magic.startswith(ZIP) and is_workbook(file)):
            return Sheet(file, self._options.table, self._notes)
        text = TextFile(file, self._options.encoding, self._notes)
        start = text.start()
        is_array = bool(re.match(rb"\[\s*[{\]]", start))
        if is_array or suffix in JSON_SUFFIXES or start.startswith(b'{"'):
            return JsonFile(text, is_array=is_array)
        return DelimitedFile(text, self._options.delimiter)

    @cached_property
    def header(self) -> Header:
        with watchdog.waiting_for(self.name):
            inner = self._content.header
        added = [key for key in self._keys.names if not inner.has(key)]
        return Header(self.name, [*inner.cells, *added]) if added else inner

    @property
    def semicolons(self) -> bool:
        return isinstance(self._content, DelimitedFile) and self._content.semicolons

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        if since and self._is_partition(since[0]):
            if self._is_before(self._partition(since[0]), since[1]):
                return
            since = None
        constants = {name: self._partition(name) for name in columns if self._is_partition(name)}
        stored = {name: kind for name, kind in columns.items() if name not in constants}
        any_column: dict[str, Kind] = dict.fromkeys(self._content.header.names[:1], "text")
        for batch in self._content.batches(stored or any_column, since):
            if batch.columns:
                arrays = {name: batch.columns[name] for name in stored}
                arrays |= {name: pa.repeat(value, batch.rows) for name, value in constants.items()}
                batch = replace(batch, columns=arrays)
            yield batch

    def _is_partition(self, name: str) -> bool:
        # As in Spark and Hive, a folder's value stands above a column of the same name in the file.
        return self._keys.has(name) or bool(self._keys.matches(name) and not self._content.header.has(name))

    def _partition(self, name: str) -> pa.Scalar:
        return pa.scalar(self._file.partitions[self._keys.find(name)], pa.string())

    def _is_before(self, value: pa.Scalar, start: datetime) -> bool:
        """Tell whether a partition's time lies before the start. In doubt, its rows are read."""
        notation = Notation(time_format=self._options.time_format, timezone=self._options.timezone)
        with contextlib.suppress(BadValueError):
            time = convert(pa.repeat(value, 1), "time", notation)[0].as_py()
            return time is not None and time < start
        return False


class ParquetFile:
    def __init__(self, file: Location) -> None:
        self.name = file.name
        self._file = file
        with self._opened() as reader:
            self.header = Header(file.name, reader.schema_arrow.names)

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        stored = {name: self.header.find(name) for name in columns}
        wanted, size = list(dict.fromkeys(stored.values())), chunk_rows(len(columns))
        with self._opened() as reader:
            groups = range(reader.num_row_groups)
            early = _early_groups(reader.metadata, stored[since[0]], since[1]) if since else set()
            for is_early, run in itertools.groupby(groups, early.__contains__):
                if is_early:
                    yield RawRows(sum(reader.metadata.row_group(group).num_rows for group in run), {})
                    continue
                for batch in reader.iter_batches(size, list(run), wanted):
                    yield RawRows(len(batch), {name: batch.column(stored[name]) for name in columns})

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self._file.opened() as stream:
            try:
                # Buffering ahead would keep every row group in memory until the file is closed.
                yield pq.ParquetFile(
                    stream, pre_buffer=False, buffer_size=_BUFFER_BYTES, coerce_int96_timestamp_unit="us"
                )
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise InputError(
                    f"{self.name} is not a whole Parquet file: it is cut off, damaged or still being "
                    "written. Write or copy it again."
                ) from None


def _early_groups(metadata: pq.FileMetaData, column: str, start: datetime) -> set[int]:
    """Return the row groups whose statistics show that every row has a time before `start`."""
    paths = [metadata.schema.column(place).path for place in range(metadata.num_columns)]
    if column not in paths:
        return set()
    place = paths.index(column)
    groups = range(metadata.num_row_groups)
    return {n for n in groups if _ends_before(metadata.row_group(n).column(place).statistics, start)}


def _ends_before(statistics: pq.Statistics | None, start: datetime) -> bool:
    if statistics is None or not statistics.has_min_max or statistics.null_count != 0:
        return False
    with contextlib.suppress(OverflowError, ValueError):
        if isinstance(latest := statistics.max, date):
            return any(latest < high for _, high in early_spans(latest, start, None))
    return False
