"""Finding columns by their names, and any table as a pandas DataFrame."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal import limits
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.errors import InputError
from mlflow_conformal.spellings import fold, loose, suggestion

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
            return pd.DataFrame({**X, **tensors})
        if isinstance(X, list) and X and isinstance(X[0], Mapping):
            return pd.DataFrame(X)
        array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be a table, got a {type(X).__name__} ({error}). {remedy}") from error
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.ndim != 2:
        raise InputError(f"{what} must be a table, got a {type(X).__name__} of shape {array.shape}. {remedy}")
    frame = pd.DataFrame(array, copy=False)
    return frame.infer_objects() if array.dtype == object else frame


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
    return table.cast(pa.schema(fields, table.schema.metadata)).to_pandas(date_as_object=False)


def is_unnamed(frame: pd.DataFrame) -> bool:
    """Whether the columns are numbered in order, as an array's are."""
    return list(frame.columns) == list(range(frame.shape[1]))
