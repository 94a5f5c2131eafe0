"""One input column: what it was at calibration, and how to make fresh values of any type look like that."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import Label, Vocabulary, canonical, distinct, is_number, text_words
from mlflow_conformal.columns.cells import Kind as Kind
from mlflow_conformal.columns.cells import exact_integers, from_series, is_long, plain
from mlflow_conformal.columns.labels import as_groups
from mlflow_conformal.columns.values import (
    as_booleans,
    as_cells,
    as_numbers,
    as_seconds,
    as_times,
    refuse_rows,
)
from mlflow_conformal.stats.outcomes import Bools, Floats, Groups, Hashes, Ints

_UNREADABLE = (ValueError, TypeError, ArithmeticError, LookupError)
_LONG = ("int64", "uint64")
_NUMPY_NUMBER = re.compile(r"bool|(float|u?int)\d+")


def _interval(text: str) -> pd.Interval:
    left, right = (
        int(end) if end.strip(" -").isdecimal() else float(end) for end in text[1:-1].split(",", maxsplit=1)
    )
    closed = {"[]": "both", "[)": "left", "(]": "right", "()": "neither"}[text[0] + text[-1]]
    return pd.Interval(left, right, closed)


_READERS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime, lambda text: pd.Timestamp(datetime.fromisoformat(text))),
    "date": (date, lambda text: datetime.fromisoformat(text).date()),
    "time": (time, time.fromisoformat),
    "timedelta": (timedelta, lambda text: pd.Timedelta(text if text.strip("-.0123456789") else "no unit")),
    "interval": (pd.Interval, _interval),
    "decimal": (Decimal, Decimal),
    "uuid": (UUID, UUID),
}


def cell_type(values: Sequence[Any]) -> str | None:
    """Name the type of some values, if they share one and each can be read back from its text.

    >>> cell_type([date(2025, 5, 1)]), cell_type([pd.Period("2025-05")]), cell_type([object()])
    ('date', 'period[M]', None)
    """
    if not len(values):
        return None
    named = (name for name, (kind, _) in _READERS.items() if isinstance(values[0], kind))
    name = str(pd.PeriodDtype(values[0].freq)) if isinstance(values[0], pd.Period) else next(named, None)
    try:
        return name if name and all(read_cell(name, each) == each for each in values) else None
    except _UNREADABLE:
        return None


def read_cell(name: str, cell: object) -> Any:
    if name.startswith("period"):
        return pd.Period(str(cell), pd.PeriodDtype(name).freq)
    return _READERS[name][1](str(cell).strip())


def read_cells(name: str, values: pd.Series) -> tuple[Ints, list[Any]]:
    """Return each row's code, -1 if it is blank, and the values that the codes stand for."""
    if name == "interval" and values.dtype == object:
        # pandas writes an interval to JSON as an object.
        values = values.map(_from_ends)
    codes, uniques = distinct(values)
    read: list[Any] = []
    places = np.full(len(uniques) + 1, -1)
    for code, cell in enumerate(uniques):
        if spellings.fold(str(cell)) not in spellings.MISSING:
            try:
                read.append(read_cell(name, cell))
            except _UNREADABLE:
                rule, remedy = f"values of the type {name}", "Write it as Python prints such a value."
                refuse_rows(codes == code, values, rule, remedy)
            places[code] = len(read) - 1
    return places[codes], read


def _from_ends(cell: Any) -> Any:
    if isinstance(cell, Mapping) and {"left", "right", "closed"} <= cell.keys():
        return pd.Interval(cell["left"], cell["right"], cell["closed"])
    return cell


def first_tensor(values: pd.Series) -> NDArray[Any] | None:
    """Return a column's first cell as an array, if it is a vector or a tensor of numbers."""
    cell = values.iloc[0] if len(values) else None
    if not isinstance(cell, list | tuple) and getattr(cell, "ndim", 0) == 0:
        return None
    try:
        array = _as_array(cell)
    except _UNREADABLE:
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


def _as_array(cell: Any) -> NDArray[Any]:
    array: NDArray[Any] = np.asarray(json.loads(cell) if isinstance(cell, str) else cell)
    # Arrow gives nested lists as arrays of arrays.
    if array.dtype == object and array.ndim:
        return np.array([np.nan if each is None else _as_array(each) for each in array])
    return array


def digests(stacked: NDArray[Any]) -> Floats:
    """Return a whole number for each row, which depends on all of its values."""
    words = (hashlib.blake2b((row + 0.0).astype("<f8").tobytes(), digest_size=6).digest() for row in stacked)
    return np.array([int.from_bytes(word) for word in words], np.float64)


@dataclass(frozen=True)
class Column:
    """``levels`` is None for all but categories; other text is passed on as it comes.

    ``dtype`` is what the base model is given. ``label`` is the column's own label where that is not its
    name, as for the numbered columns of an array. ``cells`` names the Python type of values that are
    neither numbers nor text, and ``shape`` is that of a column whose cells are vectors or tensors.
    """

    name: str
    kind: Kind
    dtype: str
    label: int | None = None
    levels: tuple[Label, ...] | None = None
    level_dtype: str = "object"
    ordered: bool = False
    blank_is_none: bool = False
    zone: str | None = None
    cells: str | None = None
    shape: tuple[int, ...] = ()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels or ())

    @property
    def read_as(self) -> Kind:
        """The kind that a source reads this input as, so that it keeps its digits and gets its zone."""
        if self.kind == "time":
            return "zoned_time" if self.zone else "wall_time"
        if self.shape:
            return "text"
        return "integer" if self.kind == "number" and self.dtype.lower() in _LONG else self.kind

    @cached_property
    def ready_dtype(self) -> np.dtype[Any] | None:
        """The NumPy type, if there is one, whose values ``restore`` leaves as they are."""
        is_plain = self.levels is None and not self.shape and self.kind != "text" and self.cells is None
        return np.dtype(self.dtype) if is_plain and _NUMPY_NUMBER.fullmatch(self.dtype) else None

    def restore(self, values: pd.Series, takes_new: bool = False) -> tuple[pd.Series, Bools | None]:
        """Return values in the base model's form, ``values`` itself if they are, and mark unseen ones.

        Those become blanks, unless the base model ``takes_new`` levels.
        """
        if self.levels is not None:
            return self._restore_levels(values, takes_new)
        if self.shape:
            return as_cells(self.tensors(values), values.index), None
        if self.kind == "text":
            return self._restore_text(values), None
        if str(values.dtype) == self.dtype and self.cells is None:
            return values, None
        if self.kind == "time":
            return self._restore_times(values), None
        return self._restore_numbers(values), None

    def tensors(self, values: pd.Series) -> NDArray[Any]:
        """Return cells that are arrays, lists or JSON text as one array of (rows, *shape)."""
        stacked = np.empty((len(values), *self.shape), self.dtype)
        for row, cell in enumerate(values):
            try:
                array = _as_array(cell)
                fits = array.dtype.kind in "biuf" and array.shape in (self.shape, (math.prod(self.shape),))
            except (*_UNREADABLE, RecursionError):
                fits = False
            if fits:
                with np.errstate(all="ignore"):
                    stacked[row] = array = array.reshape(self.shape)
            if not fits or (stacked.dtype.kind != "f" and (stacked[row] != array).any()):
                rule = f"{self.dtype} arrays of the shape {self.shape}"
                remedy = "In a text file, write each as a JSON list."
                refuse_rows(np.arange(len(values)) == row, values, rule, remedy)
        return stacked

    def _restore_text(self, values: pd.Series) -> pd.Series:
        if self.cells is not None:
            codes, read = read_cells(self.cells, values)
            return self._from_table(read, codes, values.index)
        if self.dtype == "any":
            return values
        if self.dtype == "object" and self.blank_is_none:
            return values.astype(object).where(values.notna(), None)
        return values.astype(self._text_dtype)

    @cached_property
    def _text_dtype(self) -> Any:
        dtype = pd.api.types.pandas_dtype(self.dtype)
        # Before pandas 3, "str" is NumPy's type, which spells blanks out.
        return object if dtype.kind == "U" else dtype

    def _from_table(self, table: list[Any], codes: Ints, index: pd.Index) -> pd.Series:
        cells = as_cells([*table, None if self.blank_is_none else np.nan]).astype(self._text_dtype)
        return pd.Series(cells.array.take(codes), index, dtype=cells.dtype, copy=False)

    def _restore_times(self, values: pd.Series) -> pd.Series:
        times = as_times(values, self.zone)
        if self.cells is not None:
            cells = times.date if self.cells == "date" else times.astype(object)
            return pd.Series(cells, values.index, dtype=object).where(times.notna(), None)
        # A model that turns times into integers needs the unit that it was fitted on.
        with contextlib.suppress(pd.errors.OutOfBoundsDatetime):
            times = times.as_unit(unit[1] if (unit := re.search(r"\[([mun]?s)\b", self.dtype)) else "us")
        restored = pd.Series(times, index=values.index)
        # An earlier release did not record the zone of an Arrow column, and gave such a model UTC.
        in_arrow = self.dtype.endswith("[pyarrow]") and ("tz=" in self.dtype) == bool(self.zone)
        return restored.astype(self.dtype) if in_arrow else restored

    def _restore_numbers(self, values: pd.Series) -> pd.Series:
        numbers = self._parse(values)
        wanted = pd.api.types.pandas_dtype(self.dtype)
        storage = getattr(wanted, "numpy_dtype", wanted)
        has_lost = self.dtype.lower() in _LONG and is_long(numbers)
        if has_lost and (exact := exact_integers(plain(from_series(values, "integer")), numbers)) is not None:
            whole = pd.Series(exact.to_pylist(), values.index, dtype=object)
            held, present = np.iinfo(storage), whole.dropna()
            fits = held.min <= present.min() and present.max() <= held.max
            if fits and (storage is not wanted or not exact.null_count):
                return whole.astype(wanted)
            return whole.where(whole.notna(), np.nan)
        with np.errstate(all="ignore"):
            cast = numbers.astype(storage)
        kept = storage.kind == "f" or (cast == numbers).all()
        if kept and storage is wanted:
            return pd.Series(cast, index=values.index, copy=False)
        # A blank or a fraction among whole numbers stays a float, rather than become another value.
        floats = pd.Series(numbers, index=values.index, copy=False)
        nullable = storage is not wanted and (kept or ((cast == numbers) | np.isnan(numbers)).all())
        return floats.astype(wanted) if nullable else floats

    def _restore_levels(self, values: pd.Series, takes_new: bool) -> tuple[pd.Series, Bools | None]:
        spelled = self._spelled(values)
        codes, unseen = self.vocabulary.match(spelled)
        strangers = unseen.codes >= 0 if unseen.names else None
        new: list[object] = []
        if strangers is not None and takes_new:
            found, given = distinct(spelled[strangers])
            places, new = distinct(as_cells([self._like_levels(each) for each in given]))
            codes[strangers] = len(self._values) + places[found]
        if self.dtype != "category":
            return self._from_table([*self._values, *new], codes, values.index), strangers
        dtype = pd.CategoricalDtype([*self._values, *new], self.ordered) if new else self._categories
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype), index=values.index), strangers

    def _like_levels(self, value: object) -> object:
        """Return an unseen value in the type of the levels, whichever way it came."""
        if self.cells is not None:
            return read_cell(self.cells, value)
        text = canonical(value)
        if all(isinstance(level, str) for level in self._values):
            return value if isinstance(value, str) else text
        if isinstance(value, str) and is_number(text):
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        return int(text) if isinstance(value, float) and value.is_integer() else value

    @cached_property
    def _values(self) -> list[Any]:
        """The levels as the base model knows them."""
        return [each if self.cells is None else read_cell(self.cells, each) for each in self.levels or ()]

    @cached_property
    def _categories(self) -> pd.CategoricalDtype:
        dtype = None if self.level_dtype == "object" else self.level_dtype
        return pd.CategoricalDtype(pd.Index(self._values, dtype=dtype), self.ordered)

    def _spelled(self, values: pd.Series) -> pd.Series:
        """Return special cells as one text for each value, however they were written."""
        if self.cells is None:
            return values
        codes, read = read_cells(self.cells, values)
        known = dict(zip(self._values, self.levels or (), strict=True))
        texts = [known.get(each) or str(each) for each in read]
        return pd.Series(np.array([*texts, None], object)[codes], values.index, object, values.name)

    def _parse(self, values: pd.Series) -> Floats:
        if self.kind == "time":
            return as_seconds(values, self.zone)
        return as_booleans(values) if self.kind == "boolean" else as_numbers(values)

    def numbers(self, values: pd.Series) -> Floats:
        """Return a column that is not text as float64, at the precision that the base model sees.

        A tensor stands as its mean.
        """
        if self.shape:
            means: Floats = self.tensors(values).mean(tuple(range(1, len(self.shape) + 1)), np.float64)
            return means
        numbers = self._parse(values)
        if self.dtype.lower() != "float32":
            return numbers
        with np.errstate(over="ignore"):
            return numbers.astype(np.float32).astype(np.float64)

    def groups(self, values: pd.Series) -> Groups:
        """Name each row's value. Known levels get their own spelling, and unseen values keep theirs."""
        if self.kind == "boolean":
            return Groups(np.nan_to_num(as_booleans(values), nan=-1).astype(np.int64), ("False", "True"))
        if self.cells is not None:
            values = self._spelled(values) if self.kind == "text" else self._restore_times(values)
        if self.levels is None:
            return as_groups(values)
        codes, unseen = self.vocabulary.match(values)
        if unseen.names:
            codes = np.where(unseen.codes >= 0, unseen.codes + len(self.levels), codes)
        return Groups(codes, self.vocabulary.names + unseen.names)

    def comparable(self, values: pd.Series) -> Floats | pd.Categorical:
        if self.kind != "text":
            return self.numbers(values)
        groups = self.groups(values)
        names = pd.Index(groups.names, dtype=object)
        codes = np.append(names.unique().get_indexer(names), -1)[groups.codes]
        return pd.Categorical.from_codes(codes, names.unique())

    def words(self, values: pd.Series) -> Floats | Hashes:
        if self.shape:
            return digests(self.tensors(values))
        if self.kind != "text":
            return self.numbers(values)
        if self.levels is None:
            return text_words(as_groups(self._spelled(values), compose=False))
        return text_words(self.groups(values))
