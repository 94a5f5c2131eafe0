"""One file of any format, with the columns that its Hive partition folders add; and JSON and Parquet."""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import json as arrow_json

from mlflow_conformal import limits, watchdog
from mlflow_conformal.columns.cells import BadValueError, Kind, single
from mlflow_conformal.columns.values import Header, Notation, convert
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources import locations, parts
from mlflow_conformal.sources.csv_and_excel import DelimitedFile, Sheet, is_workbook
from mlflow_conformal.sources.streams import ZIP, TextFile
from mlflow_conformal.spellings import loose

Records = list[dict[str, Any]]

_MOST_THREADS = 4
_SAMPLE_ROWS = 500
# RE2 builds a state for each letter of a key, and is quick only while all fit in its memory.
_MOST_LETTERS = 2_500
_FORMS = "Write one object to a line, or one array of objects, as to_json(orient='records') does."
_TYPES = {type(None): pa.null(), str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_BUFFER_BYTES = 2**20


class JsonFile:
    """Arrow parses each block of lines. One that it rejects goes to `json`, to read it or name the fault.

    Arrow is told the type of a recent value of each key, since by itself it would drop the offsets of times.
    """

    def __init__(self, file: TextFile, *, is_array: bool) -> None:
        self.name = file.name
        self._file = file
        self._is_array = is_array
        self._examples: dict[str, Any] = {}
        if not is_array:
            self._lines(file.head(), 0)
        # Writers leave out null fields, so any line may bring a new column.
        for _ in self._blocks(self._without_new_keys):
            pass
        self._respelled = self._respellings()
        self.header = Header(file.name, [key for key in self._examples if key not in self._respelled])

    def batches(self, columns: Mapping[str, Kind], since: parts.Since | None) -> Iterator[parts.RawRows]:
        # A key that only other files have is null throughout this one.
        keys = {name: self.header.find(name) if self.header.matches(name) else name for name in columns}
        kinds = {keys[name]: kind for name, kind in columns.items()}
        is_plain = len(kinds) == len(columns) and kinds.keys().isdisjoint(self._respelled.values())
        for rows in self._blocks(partial(self._by_arrow, kinds=kinds) if is_plain else lambda block: None):
            if self._respelled and isinstance(rows, list):
                rows = [{self._respelled.get(key, key): cell for key, cell in each.items()} for each in rows]
            arrays = {name: _column(rows, keys[name], kind) for name, kind in columns.items()}
            yield parts.RawRows(len(rows), arrays, from_text=True)

    def _respellings(self) -> dict[str, str]:
        """Map each key to the earlier one that it respells. Keys that share a line are separate columns."""
        first = {loose(key): key for key in reversed(self._examples)}
        later = {key: first[loose(key)] for key in self._examples if key != first[loose(key)]}
        for records in self._blocks(lambda block: None) if later else ():
            for keys in set(map(tuple, records)):
                spellings = Counter(later.get(key, key) for key in keys)
                later = {key: earlier for key, earlier in later.items() if spellings[earlier] < 2}
            if not later:
                break
        return later

    def _blocks(self, parse: Callable[[bytes], Any]) -> Iterator[Any]:
        """Yield each block's rows as `parse` gives them, or as records where it gives none."""
        if self._is_array:
            yield self._array()
            return
        seen, threads = 0, min(pa.cpu_count(), _MOST_THREADS)
        ahead = parts.in_threads(lambda block: (block, parse(block)), self._file.blocks(), threads)
        for block, parsed in ahead:
            # A block before this one may have taught other types since.
            yield (rows := parsed or parse(block) or self._lines(block, seen))
            seen += len(rows)

    def _by_arrow(self, block: bytes, kinds: Mapping[str, Kind], others: str = "ignore") -> pa.Table | None:
        types = {key: _arrow_type(self._examples.get(key), kind) for key, kind in kinds.items()}
        if not types or None in types.values() or not (objects := _objects(block)):
            return None
        with contextlib.suppress(pa.ArrowException):
            table = arrow_json.read_json(
                pa.BufferReader(block),
                arrow_json.ReadOptions(use_threads=False, block_size=2**19 * (1 + len(types) // 100)),
                arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior=others),
            )
            table.validate(full=True)
            # Arrow takes any number of values on a line.
            return table if len(table) == objects else None
        return None

    def _without_new_keys(self, block: bytes) -> Any:
        """Return as many items as the block has rows, if it surely has no new key."""
        known: dict[str, Kind] = dict.fromkeys(self._examples, "number")
        keys = "|".join(re.escape(json.dumps(key, ensure_ascii=False)) for key in known)
        # Text in quotes is a known key, or has no colon after it. That is told in a sixth of a parse's time.
        pattern = rf'^(?:[^"]|(?:{keys})\s*:|"(?:[^"\\]|\\.)*"\s*[^:"\s])*$'.encode(errors="replace")
        if len(keys) < _MOST_LETTERS and pc.match_substring_regex(pa.scalar(block), pattern).as_py():
            return range(_objects(block))
        return self._by_arrow(block, known, others="error")

    def _lines(self, block: bytes, seen: int) -> Records:
        lines = [line for line in block.splitlines() if line.strip()]
        rows = enumerate(lines, seen + 1)
        return self._learnt([self._loaded(line, f"{self.name}, row {row}") for row, line in rows], seen)

    def _array(self) -> Records:
        content, remedy = bytearray(), f"Write {self.name} as JSON Lines or Parquet."
        for piece in self._file.pieces(2**20):
            content += piece
            limits.enforce(len(content), limits.WHOLE_FILE_BYTES, "bytes in a JSON array", remedy)
        return self._learnt(self._loaded(content, self.name), 0)

    def _loaded(self, content: bytes | bytearray, where: str) -> Any:
        try:
            return json.loads(text := content.decode())
        except UnicodeError:
            raise InputError(f"{where}: this is not UTF-8. Name the encoding with --encoding.") from None
        except (ValueError, RecursionError) as error:
            what = f"array ({error})" if self._is_array else "object"
            raise InputError(
                f"{where}: {text[:40]!r} is not a whole JSON {what}. The file may be cut off. {_FORMS}"
            ) from None

    def _learnt(self, records: list[Any], seen: int) -> Records:
        """Note each key, with a value that shows its type."""
        latest: dict[str, Any] = {}
        for row, record in enumerate(records, seen + 1):
            if not isinstance(record, dict):
                raise InputError(
                    f"{self.name}, row {row}: {json.dumps(record)[:40]!r} is not a JSON object. {_FORMS}"
                )
            latest.update(record)
        # A copy, since other threads are reading the old one.
        examples = self._examples | {key: None for key in latest if key not in self._examples}
        for record in (*records[:_SAMPLE_ROWS], latest):
            examples |= {key: value for key, value in record.items() if value not in (None, [])}
        limits.enforce(len(examples), limits.COLUMNS, "columns", f"Write fewer keys to {self.name}.")
        self._examples = examples
        return records


def _objects(block: bytes) -> int:
    """Count the lines that open an object; as 0 if one opens anything else, since a null can crash Arrow."""
    data = np.frombuffer(block, np.uint8)
    firsts = block[:1] + data[1:][data[:-1] <= ord("\r")].tobytes()
    return 0 if firsts.strip(b"{\r\n") else firsts.count(b"{")


def _arrow_type(example: Any, kind: Kind) -> pa.DataType | None:
    """Return the type in which Arrow reads values like this one as Python does, if there is one."""
    if isinstance(example, list):
        item = next((each for each in example if each is not None), "")
        inner = None if isinstance(item, list) else _arrow_type(item, kind)
        return None if inner is None else pa.list_(inner)
    if type(example) is int and kind == "number":
        return pa.float64()
    # As a float, an id would lose digits and 1 would become 1.0.
    return None if type(example) is float and kind == "text" else _TYPES.get(type(example))


def _column(rows: pa.Table | Records, key: str, kind: Kind) -> pa.Array:
    if isinstance(rows, list):
        return parts.written_cells([record.get(key) for record in rows], kind)
    values = single(rows[key])
    if kind != "text":
        return values
    if pa.types.is_list(values.type):
        return parts.written_cells(values.to_pylist(), kind)
    return pc.if_else(values, "True", "False") if values.type == pa.bool_() else values.cast(pa.string())


class FilePart:
    """Opens its file only when asked for its header or rows."""

    def __init__(self, file: locations.Location, options: ReadOptions, notes: dict[str, str]) -> None:
        self.name = file.name
        self._file = file
        self._options = options
        self._notes = notes
        self._keys = Header(file.name, list(file.partitions))

    @cached_property
    def _content(self) -> parts.Part:
        file, suffix = self._file, locations.data_suffix(self.name)
        magic = b"PAR1" if suffix in locations.PARQUET_SUFFIXES else file.magic
        if magic.startswith(b"PAR1"):
            return ParquetFile(file)
        if suffix in locations.WORKBOOK_SUFFIXES or (magic.startswith(ZIP) and is_workbook(file)):
            return Sheet(file, self._options.table, self._notes)
        text = TextFile(file, self._options.encoding, self._notes)
        start = text.start()
        is_array = bool(re.match(rb"\[\s*[{\]]", start))
        if is_array or suffix in locations.JSON_SUFFIXES or start.startswith(b'{"'):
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

    def batches(self, columns: Mapping[str, Kind], since: parts.Since | None) -> Iterator[parts.RawRows]:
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
    def __init__(self, file: locations.Location) -> None:
        self.name = file.name
        self._file = file
        with self._opened() as reader:
            self.header = Header(file.name, reader.schema_arrow.names)

    def batches(self, columns: Mapping[str, Kind], since: parts.Since | None) -> Iterator[parts.RawRows]:
        stored = {name: self.header.find(name) for name in columns}
        wanted, size = list(dict.fromkeys(stored.values())), parts.chunk_rows(len(columns))
        with self._opened() as reader:
            groups = range(reader.num_row_groups)
            early = _early_groups(reader.metadata, stored[since[0]], since[1]) if since else set()
            for is_early, run in itertools.groupby(groups, early.__contains__):
                if is_early:
                    yield parts.RawRows(sum(reader.metadata.row_group(group).num_rows for group in run), {})
                    continue
                for batch in reader.iter_batches(size, list(run), wanted):
                    yield parts.RawRows(len(batch), {name: batch.column(stored[name]) for name in columns})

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
            return any(latest < high for _, high in parts.early_spans(latest, start, None))
    return False
