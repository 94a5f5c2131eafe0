"""Files with one JSON object to a line, or with one array of them."""

import contextlib
import json
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from mlflow_conformal import limits
from mlflow_conformal.columns.cells import Kind, single
from mlflow_conformal.columns.lookup import Header
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.json_shapes import has_only
from mlflow_conformal.sources.parts import RawRows, Since, written_cells
from mlflow_conformal.sources.streams import TextFile, last_line_end
from mlflow_conformal.spellings import loose

Records = list[dict[str, Any]]
Wanted = list[tuple[str, Kind]]
Types = Mapping[str, pa.DataType | None]
Parsed = TypeVar("Parsed", bound=Sized)
T = TypeVar("T")

_MOST_THREADS = 4
_PIECE_BYTES = 2**19
_SAMPLE_BYTES = 2**16
_SAMPLE_ROWS = 500
_TYPES = {
    frozenset(): pa.null(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}


class JsonFile:
    """Arrow parses each block of lines. One that it rejects goes line by line, to read it or name the fault.

    Arrow is told the types of the first lines, since by itself it would drop the offsets of times.
    """

    def __init__(self, file: TextFile, *, is_array: bool) -> None:
        self.name = file.name
        self._file = file
        self._is_array = is_array
        self._types: dict[str, pa.DataType | None] = {}
        # Writers leave out null fields, so any line may bring a new column.
        for _ in self._blocks(_nothing_new):
            pass
        self._respelled = self._respellings()
        self.header = Header(file.name, [key for key in self._types if key not in self._respelled])

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        # A key that only other files have is null throughout this one.
        keys = {name: self.header.find(name) if self.header.matches(name) else name for name in columns}
        wanted = [(keys[name], kind) for name, kind in columns.items()]
        is_respelled = not set(self._respelled.values()).isdisjoint(keys.values())
        for rows in self._records() if is_respelled else self._blocks(partial(_by_arrow, wanted=wanted)):
            arrays = {name: _column(rows, keys[name], kind) for name, kind in columns.items()}
            yield RawRows(len(rows), arrays, from_text=True)

    def _respellings(self) -> dict[str, str]:
        """Map each key to the earlier one that it respells. Keys that share a line are separate columns."""
        first = {loose(key): key for key in reversed(self._types)}
        later = {key: first[loose(key)] for key in self._types if key != first[loose(key)]}
        records = chain.from_iterable(self._blocks(_line_by_line))
        while later and (record := next(records, None)) is not None:
            spellings = Counter(later.get(key, key) for key in record)
            later = {key: earlier for key, earlier in later.items() if spellings[earlier] < 2}
        return later

    def _records(self) -> Iterator[Records]:
        """Yield the blocks with each key in its first spelling."""
        for records in self._blocks(_line_by_line):
            yield [{self._respelled.get(key, key): cell for key, cell in each.items()} for each in records]

    def _blocks(self, parse: Callable[[bytes, Types], Parsed | None]) -> Iterator[Parsed | Records]:
        if self._is_array:
            yield self._learnt(self._array())
            return
        seen, threads = 0, min(pa.cpu_count(), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            begun = (
                (block, types, pool.submit(parse, block, types)) for block, types in self._typed_blocks()
            )
            for block, types, parsing in _read_ahead(begun, threads):
                # A block before this one may have taught other types since.
                parsed = parsing.result() if types == self._types else parse(block, self._types)
                rows = parsed or self._learnt(self._lines(block, seen))
                yield rows
                seen += len(rows)

    def _typed_blocks(self) -> Iterator[tuple[bytes, Types]]:
        for number, block in enumerate(self._file.blocks(last_line_end)):
            if not (number or self._types):
                self._learnt(self._lines(block[: last_line_end(block, _SAMPLE_BYTES)], 0))
            yield block, dict(self._types)

    def _learnt(self, records: Records) -> Records:
        """Note the keys and their types."""
        latest: dict[str, Any] = {}
        for record in records:
            latest.update(record)
        self._types |= {key: pa.null() for key in latest if key not in self._types}
        limits.enforce(len(self._types), limits.COLUMNS, "columns", f"Write fewer keys to {self.name}.")
        for key, value in latest.items():
            found = _type_of([value, *(record.get(key) for record in records[:_SAMPLE_ROWS])])
            if found != pa.null():
                self._types[key] = found
        return records

    def _lines(self, block: bytes, seen: int) -> Records:
        lines = [line for line in block.splitlines() if line.strip()]
        return [self._record(line, seen + n) for n, line in enumerate(lines, 1)]

    def _record(self, line: bytes, row: int) -> dict[str, Any]:
        try:
            record = json.loads(text := line.decode())
        except UnicodeError:
            raise InputError(
                f"{self.name}, row {row}: this is not UTF-8. Name the encoding with --encoding."
            ) from None
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{self.name}, row {row}: {text[:40]!r} is not a whole JSON object. The file is cut off, "
                "or is not JSON Lines. Write one object to a line, or one array of objects."
            )
        return record

    def _array(self) -> Records:
        content = self._file.whole()
        try:
            records: Records = json.loads(content)
        except UnicodeError:
            raise InputError(f"{self.name} is not UTF-8. Name its encoding with --encoding.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name} is not a whole JSON array ({error}). Write it again.") from None
        for row, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise InputError(
                    f"{self.name}, row {row}: {str(record)[:40]!r} is not a JSON object. Write an array of "
                    "objects, as to_json(orient='records') does."
                )
        return records


def _read_ahead(items: Iterator[T], count: int) -> Iterator[T]:
    held = deque(islice(items, count))
    while held:
        held.extend(islice(items, 1))
        yield held.popleft()


def _line_by_line(block: bytes, types: Types) -> Records | None:
    return None


def _nothing_new(block: bytes, types: Types) -> Sized | None:
    """Return as many items as the block has rows, if it has no new key or type."""
    if types and None not in types.values() and has_only(block, types):
        return range(_objects(block))
    return _by_arrow(block, types, wanted=None)


def _by_arrow(block: bytes, known: Types, wanted: Wanted | None) -> pa.Table | None:
    """Return the keys that are wanted; or all, if the block has no new one."""
    types = known if wanted is None else {key: known.get(key, pa.null()) for key, _ in wanted}
    # As a float, an id would lose digits and 1 would become 1.0.
    is_lossy = any(kind == "text" and _has_floats(types[key]) for key, kind in wanted or ())
    if not types or None in types.values() or is_lossy or block[:1] != b"{":
        return None
    others = "error" if wanted is None else "ignore"
    parsing = arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior=others)
    with contextlib.suppress(pa.ArrowException):
        reading = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        pieces = _pieces(block, _PIECE_BYTES * (1 + len(types) // 100))
        table = pa.concat_tables(arrow_json.read_json(each, reading, parsing) for each in pieces)
        table.validate(full=True)
        # Arrow takes a bare null for a row, and any number of values on a line.
        return table if len(table) == _objects(block) else None
    return None


def _pieces(block: bytes, size: int) -> Iterator[pa.BufferReader]:
    """Cut a block to fit the cache. Arrow would cut at any line, and crashes if the next is a bare null."""
    start = 0
    while start < len(block):
        end = block.find(b"\n{", start + size) + 1 or len(block)
        yield pa.BufferReader(memoryview(block)[start:end])
        start = end


def _objects(block: bytes) -> int:
    """Count the first line, and the others that open an object."""
    data = np.frombuffer(block, np.uint8)
    return 1 + int(np.count_nonzero(data[1:][data[:-1] == ord("\n")] == ord("{")))


def _type_of(cells: list[Any]) -> pa.DataType | None:
    """Return the type in which Arrow reads these values as Python does, if there is one."""
    types = frozenset(map(type, cells)) - {type(None)}
    if types != {list}:
        return _TYPES.get(types)
    inner = _TYPES.get(frozenset(type(each) for cell in cells for each in cell or ()))
    return None if inner is None else pa.list_(pa.string() if inner == pa.null() else inner)


def _has_floats(stored: pa.DataType | None) -> bool:
    return bool(getattr(stored, "value_type", stored) == pa.float64())


def _column(rows: pa.Table | Records, key: str, kind: Kind) -> pa.Array:
    if isinstance(rows, list):
        return written_cells([record.get(key) for record in rows], kind)
    values = single(rows[key])
    if kind != "text":
        return values
    if pa.types.is_list(values.type):
        return written_cells(values.to_pylist(), kind)
    return pc.if_else(values, "True", "False") if values.type == pa.bool_() else values.cast(pa.string())
