"""What all sources share: named parts that give raw batches, and what their cells show of each column."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlflow_conformal.columns.cells import (
    MARKS,
    Kind,
    as_text,
    evident_mark,
    from_objects,
    from_series,
    is_numeric,
    is_text,
    is_time,
    mask,
    number_readings,
    plain,
    read_booleans,
    read_numbers,
    refuse,
    single,
    tidy,
)
from mlflow_conformal.columns.times import date_readings
from mlflow_conformal.columns.values import Header
from mlflow_conformal.spellings import DATE_ORDERS, EPOCH_TICKS_PER_SECOND

CHUNK_ROWS = 250_000
CHUNK_CELLS = 8_000_000

# Earlier times are always read, since they may be placeholders, such as MySQL's zero date.
_OLDEST = datetime(1900, 1, 1)
# A value of each type that can hold a time, by the name that Spark and Delta give the type.
TIME_SAMPLES = {
    "timestamp": datetime.min.replace(tzinfo=UTC),
    "timestamp_ntz": datetime.min,
    "date": date.min,
    "string": "",
    "long": 0,
}

Since = tuple[str, datetime]
T = TypeVar("T")
Readings = Mapping[str, NDArray[Any]]
ReadRaw = Callable[[Mapping[str, Kind]], Iterator["RawRows"]]
CellReader = Callable[[pa.Array], Readings]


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
        named = {level: str(name) for level, name in enumerate(frame.index.names) if name is not None}
        self._levels = [level for level, name in named.items() if name not in labels]
        self.header = Header(self.name, labels + [named[level] for level in self._levels])

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        series = dict(zip(columns, map(self._column, self.header.places(columns)), strict=True))
        size = chunk_rows(len(columns))
        for start in range(0, len(self._frame), size):
            rows = slice(start, start + size)
            arrays = {name: from_series(series[name].iloc[rows], kind) for name, kind in columns.items()}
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
            arrays = dict(zip(columns, map(single, rows.columns), strict=True))
            yield RawRows(len(rows), arrays, self._from_text)


_GLANCE_ROWS = 200
# Leading zeros, underscores, or more digits than a float holds, mark a code rather than a quantity.
_CODE = r"^(0\d+|\d{16,}|\d+(_\d+)+)$"
# A column that is nearly all numbers or dates has typing errors, which reading it will name.
_NEARLY_ALL = 0.9
_NEARLY_ALL_IF_WHOLE = 0.99


def kinds_of(columns: Iterable[str], batches: Iterable[RawRows]) -> dict[str, Kind]:
    counts: dict[str, Counter[str]] = {name: Counter() for name in columns}
    for batch in batches:
        for name, values in batch.columns.items():
            counts[name] += _survey(values)
    return {name: _kind_of(each) for name, each in counts.items()}


def _survey(values: pa.Array) -> Counter[str]:
    """Count the values that are present, and those that each kind could read."""
    if pa.types.is_dictionary(values.type):
        return Counter(present=len(values), code=len(values))
    values = plain(values)
    if is_text(values):
        return _survey_spellings(values)
    present = len(values) - values.null_count
    if pa.types.is_boolean(values.type):
        return Counter(present=present, boolean=present)
    return Counter(present=present, number=present * is_numeric(values), time=present * is_time(values))


def _survey_spellings(values: pa.Array) -> Counter[str]:
    distinct, repeats = pc.value_counts(values).flatten()
    text, weight = tidy(distinct), repeats.to_numpy()
    present = mask(text.is_valid())
    number = ~np.isnan(read_numbers(text, "."))
    number[~number] = ~np.isnan(read_numbers(text.filter(~number), ","))
    time = ~number & mask(pc.match_substring_regex(text, r"\d.*\d"))
    if time.any():
        dates = date_readings(text.filter(time)).values()
        time[time.copy()] = np.logical_or.reduce([~np.isnat(each) for each in dates])
    flags = {
        "present": present,
        "number": number,
        "time": time,
        "boolean": mask(read_booleans(text).is_valid()),
        "fraction": number & mask(pc.match_substring_regex(text, "[.,]|e-")),
        "code": mask(pc.match_substring_regex(text, _CODE)),
    }
    return Counter({name: int(weight[rows].sum()) for name, rows in flags.items()})


def _kind_of(counts: Counter[str]) -> Kind:
    present = counts["present"]
    if counts["boolean"] == present > counts["number"]:
        return "boolean"
    if counts["code"] and not counts["fraction"]:
        return "text"
    if counts["number"] >= present * (_NEARLY_ALL if counts["fraction"] else _NEARLY_ALL_IF_WHOLE):
        return "number"
    return "time" if counts["time"] >= present * _NEARLY_ALL else "text"


class Conventions:
    """The decimal mark and the date order of each column, remembered since a search may cost a pass.

    A value that only one convention can read proves that convention, and a value that contradicts it is
    refused when its turn comes. So the outcome is the same wherever the proof stands, and the source is
    searched only when the rows at hand hold none.
    """

    def __init__(self, scan: ReadRaw, columns: Sequence[str], *, semicolons: bool) -> None:
        self._scan = scan
        self._columns = columns
        self._semicolons = semicolons
        self._viable: dict[tuple[str, Kind], tuple[str, ...]] = {}
        self._searched: set[tuple[str, Kind]] = set()

    def date_order(self, column: str, text: pa.Array) -> str:
        order, doubtful = self._choose((column, "time"), text, date_readings, DATE_ORDERS)
        choices = " or ".join(self._viable[column, "time"])
        refuse(
            doubtful,
            "can be read as more than one date, and no other row settles the order of day and month. "
            f"Give --time-format {choices}, or a pattern such as '%d/%m/%Y'.",
        )
        return order

    def decimal_mark(self, column: str, text: pa.Array) -> str:
        if (column, "number") not in self._viable and (evident := evident_mark(text)):
            self._viable[column, "number"] = (evident,)
        mark, doubtful = self._choose((column, "number"), text, number_readings, MARKS)
        if not doubtful.any():
            return mark
        if self._marks == {"."} or (self._marks == {","} and self._semicolons):
            return next(iter(self._marks))
        mark = "," if self._marks == {","} else "."
        if self._marks == {","} or not (self._marks or self._semicolons):
            # This is evidence enough to read a sign as the decimal mark, but not as thousands.
            doubtful = doubtful & ~mask(pc.match_substring(text, mark))
        refuse(
            doubtful,
            "may have a decimal mark or a thousands separator, and no other value settles which. "
            "Give --decimal '.' or --decimal ','.",
        )
        return mark

    def _choose(
        self, key: tuple[str, Kind], text: pa.Array, read: CellReader, choices: tuple[str, ...]
    ) -> tuple[str, NDArray[np.bool_]]:
        """Return a convention that fits the column, and the values that another one would read otherwise."""
        viable = self._viable.get(key, choices)
        doubtful = np.zeros(len(text), bool)
        if len(viable) > 1:
            viable = _narrow(viable, read(text[:_GLANCE_ROWS]))
        if len(viable) > 1:
            readings = read(text)
            viable = _narrow(viable, readings)
            if key not in self._searched and _differ(viable, readings).any():
                viable = self._search(key, read, viable)
            doubtful = _differ(viable, readings)
        self._viable[key] = viable
        return viable[0], doubtful

    def _search(self, key: tuple[str, Kind], read: CellReader, viable: tuple[str, ...]) -> tuple[str, ...]:
        for batch in self._scan(dict([key])):
            for values in map(plain, batch.columns.values()):
                if is_text(values):
                    viable = _narrow(viable, read(values.unique()))
            if len(viable) == 1:
                break
        self._searched.add(key)
        return viable

    @cached_property
    def _marks(self) -> set[str]:
        """The marks that are proved by columns of nothing but numbers."""
        fitting = {column: set(MARKS) for column in self._columns}
        for batch in self._scan(dict.fromkeys(self._columns, "number")):
            for column, values in batch.columns.items():
                if fitting[column] and is_text(text := plain(values)):
                    fitting[column] = {mark for mark in fitting[column] if _reads_all(text, mark)}
        return {next(iter(marks)) for marks in fitting.values() if len(marks) == 1}


def _reads_all(text: pa.Array, mark: str) -> bool:
    unread = np.isnan(read_numbers(text, mark))
    return not mask(tidy(text.filter(unread)).is_valid()).any()


def _narrow(viable: tuple[str, ...], readings: Readings) -> tuple[str, ...]:
    """Keep the conventions that read whatever any of them reads; if none does, the one that reads most."""
    read = {choice: ~pd.isna(readings[choice]) for choice in viable}
    readable = np.logical_or.reduce(list(read.values())).sum()
    complete = tuple(choice for choice in viable if read[choice].sum() == readable)
    return complete or (max(viable, key=lambda choice: read[choice].sum()),)


def _differ(viable: tuple[str, ...], readings: Readings) -> NDArray[np.bool_]:
    first = readings[viable[0]]
    unequal = np.logical_or.reduce([readings[choice] != first for choice in viable])
    return np.asarray(unequal & ~pd.isna(first))
