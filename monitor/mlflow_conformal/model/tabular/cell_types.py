"""Cells that are neither numbers nor text, and how to get them back from the text of a request or a file."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import distinct
from mlflow_conformal.columns.values import refuse_rows
from mlflow_conformal.stats.arrays import Floats, Ints

_UNREADABLE = (ValueError, TypeError, ArithmeticError, LookupError)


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


def stack(values: pd.Series, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Return cells that are arrays, lists or JSON text as one array of (rows, *shape)."""
    stacked = np.empty((len(values), *shape), dtype)
    for row, cell in enumerate(values):
        try:
            array = _as_array(cell)
            fits = array.dtype.kind in "biuf" and array.shape in (shape, (math.prod(shape),))
        except (*_UNREADABLE, RecursionError):
            fits = False
        if fits:
            with np.errstate(all="ignore"):
                stacked[row] = array = array.reshape(shape)
        if not fits or (stacked.dtype.kind != "f" and (stacked[row] != array).any()):
            rule, remedy = (
                f"{dtype} arrays of the shape {shape}",
                "In a text file, write each as a JSON list.",
            )
            refuse_rows(np.arange(len(values)) == row, values, rule, remedy)
    return stacked


def digests(stacked: NDArray[Any]) -> Floats:
    """Return a whole number for each row, which depends on all of its values."""
    words = (hashlib.blake2b((row + 0.0).astype("<f8").tobytes(), digest_size=6).digest() for row in stacked)
    return np.array([int.from_bytes(word) for word in words], np.float64)
