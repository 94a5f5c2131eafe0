"""The one reader of values: `convert` for Arrow arrays, and the same for the columns of a DataFrame."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_numeric_dtype

from mlflow_conformal.columns import categories
from mlflow_conformal.columns.cells import (
    BadValueError,
    DecimalMark,
    Kind,
    exact_integers,
    from_series,
    plain,
    to_booleans,
    to_numbers,
)
from mlflow_conformal.columns.times import DateOrder, as_instants, as_written, read_times
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.arrays import Bools, Floats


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
