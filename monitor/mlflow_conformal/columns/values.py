"""Finding a table's columns by name, and the one reader of their values."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype, is_numeric_dtype

from mlflow_conformal import limits
from mlflow_conformal.columns import categories
from mlflow_conformal.columns.cells import (
    BadValueError,
    DecimalMark,
    Kind,
    exact_integers,
    from_series,
    is_long,
    plain,
    to_booleans,
    to_numbers,
)
from mlflow_conformal.columns.times import DateOrder, as_instants, as_written, read_times
from mlflow_conformal.errors import InputError
from mlflow_conformal.spellings import fold, loose, suggestion
from mlflow_conformal.stats.outcomes import Bools, Floats

_LIKENESSES: tuple[Callable[[str], str], ...] = (str, fold, loose)
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_BARE_ARRAY = (
    "A model calibrated on a bare array calls its inputs 0, 1, and so on. Name the columns so, or calibrate "
    "it on a DataFrame."
)


class Header:
    """The column names of one table. A name is found exactly, or else despite case, spaces and underscores.

    `names` leaves out columns such as a saved index, which are read only if they are asked for.
    """

    def __init__(self, owner: str, cells: Sequence[str]) -> None:
        limits.enforce(len(cells), limits.COLUMNS, "columns", f"Select fewer columns in {owner}.")
        self.owner = owner
        self.cells = tuple(cells)
        self.names = tuple(dict.fromkeys(cell for cell in cells if not _UNNAMED.fullmatch(cell)))
        self._places: dict[str, list[int]] = {}
        for place, cell in enumerate(cells):
            self._places.setdefault(loose(cell), []).append(place)

    def matches(self, name: str) -> list[int]:
        """Return the places of the columns that are most like this name."""
        alike = {place: _distance(name, self.cells[place]) for place in self._places.get(loose(name), ())}
        return [place for place, distance in alike.items() if distance == min(alike.values())]

    def has(self, name: str) -> bool:
        """Tell whether a column has this name, but for case and spacing."""
        return any(fold(self.cells[place]) == fold(name) for place in self.matches(name))

    def find(self, name: str) -> str:
        """Return the one column that this name means, as the table spells it."""
        return self.cells[self.places([name])[0]]

    def places(self, names: Collection[str], spelling: Callable[[str], str] = fold) -> list[int]:
        """Return the place of each name. Names share a column only if they have the same `spelling`."""
        found = {name: self.matches(name) for name in names}
        nearest: dict[int, tuple[int, str]] = {}
        for name, places in found.items():
            for place in places:
                claim = _distance(name, self.cells[place]), spelling(name)
                nearest[place] = min(nearest.get(place, claim), claim)
        found = {name: [at for at in found[name] if nearest[at][1] == spelling(name)] for name in found}
        if absent := [name for name, places in found.items() if not places]:
            taken = {self.cells[place] for place in nearest}
            spare = [name for name in self.names if name not in taken]
            hint = _BARE_ARRAY if absent[0] == "0" else suggestion(absent[0], spare) if spare else "Add it."
            others = f" {len(absent) - 1} more are absent too: {absent[1:6]}." if absent[1:] else ""
            raise InputError(f"{self.owner} has no column {absent[0]!r}. {hint}{others}")
        for name, places in found.items():
            if len(places) > 1:
                numbers = " and ".join(str(place + 1) for place in places[:5])
                raise InputError(
                    f"{self.owner} must have one column {name!r}, and has {len(places)} columns named "
                    f"{name!r} (columns {numbers}). Give each its own name."
                )
        return [found[name][0] for name in names]


def _distance(name: str, cell: str) -> int:
    return next(n for n, likeness in enumerate(_LIKENESSES) if likeness(name) == likeness(cell))


def find_columns(names: Sequence[str], labels: Iterable[Hashable], what: str = "The data") -> list[int]:
    """Return the position of each of a model's inputs."""
    cells = [str(label) for label in labels]
    if cells == list(names) and len(set(cells)) == len(cells):
        return list(range(len(cells)))
    return Header(what, cells).places(names, str)


def find_column(frame: pd.DataFrame, name: str) -> pd.Series:
    return frame.iloc[:, find_columns([str(name)], frame.columns)[0]]


def add_column(columns: dict[str, Kind], name: str, kind: Kind) -> str:
    """Add a column to those that are read, and return the name that it is read under.

    Sources ignore stray spaces, so a column that is already read as another kind gets a second name.
    """
    while columns.setdefault(name, kind) != kind:
        name += " "
    return name


def as_frame(X: Any, what: str = "X") -> pd.DataFrame:
    """Return a DataFrame, an array, a list of rows or a frame with the Arrow interface as a DataFrame."""
    frame = X if isinstance(X, pd.DataFrame) else _convert(X, what)
    limits.enforce(frame.shape[1], limits.COLUMNS, "columns", "Pass only the model's inputs.")
    return frame


def _convert(X: Any, what: str) -> pd.DataFrame:
    remedy = "Pass a DataFrame or an array of shape (rows, columns); one row is X.iloc[[i]] or X[[i]]."
    if hasattr(X, "toarray"):
        raise InputError(
            f"{what} must be dense, got a {type(X).__name__}. Pass the rows before they are encoded."
        )
    try:
        if hasattr(X, "__arrow_c_stream__") and not isinstance(X, pd.Series):
            return _from_arrow(X)
        if isinstance(X, Mapping):
            tensors = {name: as_cells(np.asarray(x)) for name, x in X.items() if getattr(x, "ndim", 0) > 1}
            return _with_all_digits(partial(pd.DataFrame, {**X, **tensors}), dtype=object)
        if isinstance(X, list) and X and isinstance(X[0], Mapping):
            return _with_all_digits(partial(pd.DataFrame, X), dtype=object)
        array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be a table, got a {type(X).__name__} ({error}). {remedy}") from error
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.ndim != 2:
        raise InputError(f"{what} must be a table, got a {type(X).__name__} of shape {array.shape}. {remedy}")
    frame = pd.DataFrame(array, copy=False)
    return frame.infer_objects() if array.dtype == object else frame


def _with_all_digits(build: Callable[..., pd.DataFrame], **as_given: Any) -> pd.DataFrame:
    """Beside a blank, pandas rounds long integers to floats. Those columns are built again ``as_given``."""
    frame = build()
    if long := [name for name, each in frame.items() if each.dtype == float and is_long(each.to_numpy())]:
        given = build(**as_given)
        whole = [name for name in long if infer_dtype(given[name]) == "integer"]
        frame[whole] = given[whole]
    return frame


def as_cells(rows: Any, index: pd.Index | None = None) -> pd.Series:
    """Return a column that holds one row of an array in each cell."""
    return pd.Series(np.fromiter(rows, object, len(rows)), index, dtype=object, copy=False)


def _from_arrow(X: Any) -> pd.DataFrame:
    table = pa.table(X)
    # pandas takes neither Polars' string views nor its unsigned dictionary codes.
    fields = [
        field.with_type(pa.dictionary(pa.int32(), pa.large_string(), field.type.ordered))
        if pa.types.is_dictionary(field.type) and pa.types.is_string_view(field.type.value_type)
        else field
        for field in table.schema
    ]
    table = table.cast(pa.schema(fields, table.schema.metadata))
    return _with_all_digits(partial(table.to_pandas, date_as_object=False), integer_object_nulls=True)


def is_unnamed(frame: pd.DataFrame) -> bool:
    """Whether the columns are numbered in order, as an array's are."""
    return list(frame.columns) == list(range(frame.shape[1]))


@dataclass(frozen=True)
class Notation:
    """What is known of how a column is written.

    Without `decimal_mark` and `date_order`, as in a request, each value must show its own meaning.
    """

    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None
    time_format: str | None = None
    timezone: str | None = None


_UNKNOWN = Notation()
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def convert(values: pa.Array, kind: Kind, notation: Notation = _UNKNOWN) -> pa.Array:
    """Return the values as one kind, or raise a BadValueError for the first that is not.

    >>> convert(pa.array(["1,5", "1_000", "12%"]), "number").to_pylist()
    [1.5, 1000.0, 0.12]
    """
    if kind == "text":
        return _storable(values)
    if kind == "boolean":
        return to_booleans(plain(values))
    if kind == "number":
        return to_numbers(plain(values), notation.decimal_mark)
    if kind == "integer":
        numbers = convert(values, "number", notation)
        exact = exact_integers(plain(values), numbers.to_numpy(zero_copy_only=False))
        return numbers if exact is None else exact
    times = read_times(plain(values), notation.time_format, notation.date_order)
    if kind == "time" or (kind == "zoned_time" and notation.timezone):
        return as_instants(*times, notation.timezone)
    return as_written(*times)


def _storable(values: pa.Array) -> pa.Array:
    """Return the values as stored, in the widest of the types that hold them alike."""
    if pa.types.is_integer(values.type) and values.type != pa.uint64():
        return values.cast(pa.int64())
    if pa.types.is_dictionary(values.type):
        indices = values.indices.cast(pa.int32())
        return pa.DictionaryArray.from_arrays(indices, plain(values.dictionary), ordered=values.type.ordered)
    if isinstance(values.type, _LISTS) and _is_encoded(values.type.value_type):
        # Arrow can neither cast such lists nor hand them to pandas.
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        return pa.LargeListArray.from_arrays(offsets, plain(values.flatten()), mask=values.is_null())
    if getattr(values.type, "extension_name", None) == "arrow.uuid":
        return pa.array([cell and str(cell) for cell in values.to_pylist()], pa.string())
    return plain(values)


def _is_encoded(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind) or kind == pa.string_view())


class TableError(InputError):
    """A table as a whole is being misread, so leaving some of its rows out would mend nothing."""


class RowsError(InputError):
    """Some rows break a rule. ``bad`` marks them among those that were checked."""

    bad: Bools


def refuse_rows(bad: Bools, values: pd.Series, rule: str, remedy: str) -> None:
    """Raise for the first of the ``bad`` rows, if there is one."""
    if bad.any():
        first = int(bad.argmax())
        subject = "The column" if values.name is None else f"Column {values.name!r}"
        shown = repr(categories.plain(values.iloc[first]))[:80]
        error = RowsError(f"{subject} must hold {rule}, got {shown} in row {values.index[first]}. {remedy}")
        error.bad = bad
        raise error


def as_numbers(values: pd.Series) -> Floats:
    """Return float64 values, NaN where they are missing. The result may share memory with ``values``."""
    numbers: Floats
    if not is_numeric_dtype(values):
        numbers = _converted(values, "number", "numbers").to_numpy(zero_copy_only=False, writable=True)
    elif isinstance(values.dtype, np.dtype):
        numbers = values.to_numpy().astype(np.float64, copy=False)
    else:
        numbers = values.to_numpy(dtype=np.float64, na_value=np.nan)
    return numbers


def as_booleans(values: pd.Series) -> Floats:
    """Return 1.0, 0.0 or NaN for each row."""
    if values.dtype in (bool, "boolean"):
        return as_numbers(values)
    return np.array(_converted(values, "boolean", "true or false").cast(pa.float64()))


def as_times(values: pd.Series, zone: str | None = None) -> pd.DatetimeIndex:
    """Return times in ``zone``, which is also where those without one are. None stands for bare UTC."""
    rule = "times rather than numbers" if is_numeric_dtype(values) else "times, such as ISO 8601 text"
    times, zoned = read_times(_converted(values, "wall_time", rule), None, None)
    clock = pd.DatetimeIndex(times)
    if zone is None:
        return clock
    instants = clock.tz_localize("UTC").tz_convert(zone)
    if zoned.all():
        return instants
    # A request is answered also in the hour that daylight saving repeats or skips.
    local = clock.tz_localize(zone, ambiguous=False, nonexistent="shift_forward")
    return instants.where(zoned, local) if zoned.any() else local


def as_seconds(values: pd.Series, zone: str | None = None) -> Floats:
    """Return times as seconds since 1970, NaN where they are missing."""
    moments = as_times(values, zone).to_numpy("datetime64[us]")
    return np.where(np.isnat(moments), np.nan, moments.view(np.int64) / 1e6)


def _converted(values: pd.Series, kind: Kind, rule: str) -> pa.Array:
    try:
        return convert(from_series(values, kind), kind)
    except BadValueError as error:
        refuse_rows(np.arange(len(values)) == error.position, values, rule, f"It {error.problem}")
        raise
