"""A model's inputs: their names, order and types, and their rows as points for the kernel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.values import as_cells, as_frame, find_column, find_columns, is_unnamed
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular.column import Column, first_tensor
from mlflow_conformal.model.tabular.libraries import Form
from mlflow_conformal.stats.outcomes import Bools, Floats

_COMMONEST_LEVELS = 100
# Far enough to be an outlier anywhere, and near enough that its square is finite.
_FARTHEST = 1e100


@dataclass(frozen=True)
class Schema:
    """The first ``n_features`` columns are the base model's; any others hold the Mondrian groups.

    A model with a ``form`` is given that in place of a table.
    """

    columns: tuple[Column, ...]
    n_features: int
    as_array: bool = False
    form: Form | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def table(self, X: Any) -> pd.DataFrame:
        """Return rows as a table. For a model of one column, they may be its cells alone."""
        first = self.columns[0] if self.n_features == 1 else None
        if first is not None and (column := one_column(X, tensors=bool(first.shape))) is not None:
            return column[0].to_frame(first.name)
        return as_frame(X)

    def select(self, X: Any) -> pd.DataFrame:
        """Return the inputs in order and under their own names, with their values as they came."""
        frame = self.table(X)
        if frame.columns.tolist() != self.names:
            frame = self._in_order(frame)
        frame = frame.copy(deep=False)
        frame.columns = self._headings
        return frame

    @cached_property
    def _headings(self) -> pd.Index:
        return pd.Index(self.names)

    def _in_order(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Find the inputs by name. An array goes by position, as does any table for an array's model."""
        absent = set(self.names) - set(map(str, frame.columns))
        of_array = [column.label for column in self.columns] == list(range(len(self.columns)))
        by_position = (absent or of_array) if is_unnamed(frame) else of_array and absent == set(self.names)
        if not by_position:
            positions = find_columns(self.names, frame.columns)
            return frame if positions == list(range(frame.shape[1])) else frame.iloc[:, positions]
        if frame.shape[1] != len(self.columns):
            raise InputError(
                f"Columns without matching names are taken by position, so X must have {len(self.columns)}, "
                f"got {frame.shape[1]}. The model's are {self.names[:12]}."
            )
        return frame

    def restore(self, X: Any, takes_new: Collection[str] = ()) -> tuple[pd.DataFrame, Bools]:
        """Return the inputs as they were typed at calibration, and mark rows with an unseen category.

        That becomes a blank, but in the columns that the base model ``takes_new`` values of.
        """
        frame = self.select(X)
        unseen = np.zeros(len(frame), dtype=bool)
        if self._ready_dtypes is not None and frame.dtypes.tolist() == self._ready_dtypes:
            return frame, unseen
        restored, changed = {}, False
        for column, (_, values) in zip(self.columns, frame.items(), strict=True):
            typed, strangers = column.restore(values, column.name in takes_new)
            restored[column.name], changed = typed, changed or typed is not values
            if strangers is not None:
                unseen |= strangers
        return (pd.DataFrame(restored, index=frame.index, copy=False) if changed else frame), unseen

    @cached_property
    def _ready_dtypes(self) -> list[np.dtype[Any] | None] | None:
        """The types of a table that is fit for the base model, which spares a request most of its time."""
        dtypes = [column.ready_dtype for column in self.columns]
        return None if any(each is None for each in dtypes) else dtypes

    def features(self, restored: pd.DataFrame) -> Any:
        """Return what the base model is given."""
        frame = restored if self.n_features == len(self.columns) else restored.iloc[:, : self.n_features]
        if self.form == "records":
            return [dict(row.dropna()) for _, row in frame.astype(object).iterrows()]
        if self.form is not None:
            return self._cells(frame.iloc[:, 0])
        if self.as_array:
            if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
                return frame.to_numpy()
            numeric = all(column.kind in ("number", "boolean") for column in self.columns[: self.n_features])
            return frame.to_numpy(np.float64 if numeric else object, na_value=np.nan)
        frame = frame.copy(deep=False)
        if any(each.label is not None for each in self.columns):
            frame.columns = [
                each.name if each.label is None else each.label for each in self.columns[: self.n_features]
            ]
        return frame

    def _cells(self, values: pd.Series) -> Any:
        if self.columns[0].shape:
            return np.stack(values.tolist()) if len(values) else np.empty((0, *self.columns[0].shape))
        if self.columns[0].dtype in ("object", "str", "string"):
            # A text file cannot tell an empty text from none.
            values = values.fillna("")
        return (
            values if self.form == "series" else values.tolist() if self.form == "list" else values.to_numpy()
        )

    def comparable(self, X: Any) -> pd.DataFrame:
        frame = self.select(X)
        return pd.DataFrame(
            {each.name: each.comparable(frame[each.name]) for each in self.columns}, frame.index
        )

    def with_groups(self, frame: pd.DataFrame, by: Sequence[str]) -> tuple["Schema", tuple[str, ...]]:
        """Return this schema with the Mondrian columns among its inputs, and those columns' names."""
        columns, names = list(self.columns[: self.n_features]), []
        for name in by:
            try:
                names.append(columns[find_columns([name], [each.name for each in columns])[0]].name)
            except InputError:
                columns.append(Column(str(find_column(frame, name).name), "text", "any"))
                names.append(columns[-1].name)
        return replace(self, columns=tuple(columns)), tuple(dict.fromkeys(names))


def one_column(X: Any, *, tensors: bool) -> tuple[pd.Series, Form] | None:
    """Return rows that are no table as a column, with their form. Under ``tensors``, a matrix is none."""
    if isinstance(X, pd.DataFrame) and tensors and X.shape[1] > 1 and is_unnamed(X):
        # MLflow makes a table of a request's nested lists.
        return as_cells(X.to_numpy().tolist(), X.index), "array"
    if isinstance(X, pa.Array | pa.ChunkedArray) or (
        type(X).__name__ == "Series" and not isinstance(X, pd.Series)
    ):
        X = X.to_pandas()
    if isinstance(X, pd.Series):
        return X, "series" if first_tensor(X) is None else "array"
    if isinstance(X, list | tuple) and len(X) and not isinstance(X[0], Mapping):
        depth = 0 if (first := first_tensor(cells := as_cells(X))) is None else first.ndim
        if not isinstance(X[0], list | tuple) and not depth:
            return cells.infer_objects(), "list"
        return (cells, "array") if depth > 1 or (depth and tensors) else None
    if isinstance(X, pd.DataFrame) or not hasattr(X, "__array__") or hasattr(X, "__arrow_c_stream__"):
        return None
    array = np.asarray(X)
    if array.ndim == 1 and not array.dtype.names:
        return pd.Series(array), "array"
    return (as_cells(array), "array") if array.ndim > 2 or (array.ndim == 2 and tensors) else None


@dataclass(frozen=True)
class Coordinate:
    """One coordinate: ``(value - centre) / scale`` of a column, or of one category ``level``'s indicator.

    A missing or infinite number stands at ``fill``, the mean at calibration.
    """

    column: int
    level: int | None = None
    fill: float = 0.0
    centre: float = 0.0
    scale: float = 1.0


Axes: TypeAlias = tuple[Coordinate, ...]


def fit_axes(schema: Schema, inputs: pd.DataFrame, *, standardize: bool) -> Axes:
    """Return an axis for each number and each common level of a category. Free text and tensors have none."""
    axes: list[Coordinate] = []
    for at, column in enumerate(schema.columns[: schema.n_features]):
        if column.levels is not None:
            counts = np.bincount(column.vocabulary.match(inputs[column.name])[0] + 1)[1:]
            commonest = np.argsort(-counts, kind="stable")[:_COMMONEST_LEVELS]
            axes += [Coordinate(at, level) for level in sorted(commonest.tolist()) if counts[level]]
        elif column.kind != "text" and not column.shape:
            axes.append(_number_axis(at, column.numbers(inputs[column.name]), standardize))
    return tuple(axes)


def _number_axis(at: int, numbers: Floats, standardize: bool) -> Coordinate:
    present = numbers[np.isfinite(numbers)].clip(-_FARTHEST, _FARTHEST)
    if not len(present):
        return Coordinate(at)
    constant = present.min() == present.max()
    mean = float(present[0] if constant else present.mean())
    if not standardize:
        return Coordinate(at, fill=mean)
    return Coordinate(at, fill=mean, centre=mean, scale=1.0 if constant else float(present.std()) or 1.0)


def weigh_axes(axes: Axes, weights: Sequence[float]) -> Axes:
    """Stretch each axis by its weight, and drop those that have none."""
    return tuple(
        replace(axis, scale=axis.scale / weight) for axis, weight in zip(axes, weights, strict=True) if weight
    )


def embed(schema: Schema, axes: Axes, inputs: pd.DataFrame) -> Floats:
    """Return the (n, axes) coordinates of restored inputs."""
    points = np.empty((len(axes), len(inputs)))
    for at, numbered in groupby(enumerate(axes), key=lambda pair: pair[1].column):
        column = schema.columns[at]
        values = inputs[column.name]
        source = column.numbers(values) if column.levels is None else column.vocabulary.match(values)[0]
        for row, axis in numbered:
            is_number = axis.level is None
            filled = np.where(np.isfinite(source), source, axis.fill) if is_number else source == axis.level
            points[row] = (filled - axis.centre) / axis.scale
    return points.clip(-_FARTHEST, _FARTHEST, out=points).T
