"""What only the whole source shows of a column: its kind, its decimal mark and its date order."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlflow_conformal.columns.cells import (
    MARKS,
    Kind,
    evident_mark,
    is_numeric,
    is_text,
    is_time,
    mask,
    number_readings,
    plain,
    read_booleans,
    read_numbers,
    refuse,
    tidy,
)
from mlflow_conformal.columns.times import date_readings
from mlflow_conformal.sources.parts import RawRows
from mlflow_conformal.spellings import DATE_ORDERS

Readings = Mapping[str, NDArray[Any]]
CellReader = Callable[[pa.Array], Readings]
ReadRaw = Callable[[Mapping[str, Kind]], Iterator[RawRows]]

_GLANCE_ROWS = 200
# Leading zeros, underscores, or more digits than a float holds, mark a code rather than a quantity.
_CODE = r"^(0\d+|\d{16,}|\d+(_\d+)+)$"
# A column that is nearly all numbers or dates has typing errors, which reading it will name.
_NEARLY_ALL = 0.9
_NEARLY_ALL_IF_WHOLE = 0.99


def survey(values: pa.Array) -> Counter[str]:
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


def kind_of(counts: Counter[str]) -> Kind:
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
        self._marks: set[str] | None = None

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
        if self._marks is None:
            self._marks = self._marks_of_all_columns()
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

    def _marks_of_all_columns(self) -> set[str]:
        """Return the marks that are proved by columns of nothing but numbers."""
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
