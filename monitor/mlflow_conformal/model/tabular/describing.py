"""Working out from calibration rows which inputs a model has, and what each is."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_object_dtype

from mlflow_conformal import limits
from mlflow_conformal.columns.categories import Label, Vocabulary, distinct, plain
from mlflow_conformal.columns.values import as_frame, find_columns, is_unnamed
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular.column import Column, cell_type, first_tensor
from mlflow_conformal.model.tabular.input_schema import Schema, one_column
from mlflow_conformal.model.tabular.libraries import FittedInputs, Form

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
# Text with a larger share of one-off values keeps bringing new ones, which are then not faults.
_ONE_OFF_SHARE = 0.02


def describe_column(values: pd.Series, encoded: pd.Index | None, coded: bool) -> Column:
    """Describe a column of calibration rows.

    ``encoded`` holds the levels that the base model knows, if it tells; ``coded`` says that it reads the
    column as a pandas category.
    """
    label = int(values.name) if isinstance(values.name, int | np.integer) else None
    text, dtype = Column(str(values.name), "text", "object", label), values.dtype
    if coded:
        return _category(text, values, encoded)
    if isinstance(dtype, pd.CategoricalDtype):
        # These rows may lack a level that the model's encoder knows.
        absent = [] if encoded is None else encoded.difference(dtype.categories, sort=False)
        return _category(text, values.cat.add_categories(absent) if len(absent) else values, None)
    if (tensor := first_tensor(values)) is not None:
        # A list of floats may begin with whole ones.
        listed = isinstance(values.iloc[0], list | tuple)
        kinds = (
            {np.asarray(cell).dtype for cell in values if isinstance(cell, list | tuple)} if listed else ()
        )
        return replace(text, kind="number", dtype=np.result_type(tensor, *kinds).name, shape=tensor.shape)
    return _quantity(text, values, encoded is not None) or _text(text, values, encoded)


def _quantity(text: Column, values: pd.Series, has_levels: bool) -> Column | None:
    """Describe a column of numbers, booleans or times; None for any other."""
    dtype = values.dtype.subtype if isinstance(values.dtype, pd.SparseDtype) else values.dtype
    if isinstance(dtype, pd.ArrowDtype) and dtype.kind in "biuf":
        dtype = dtype.numpy_dtype
    elif isinstance(dtype, pd.ArrowDtype) and dtype.type is Decimal:
        dtype = np.dtype(np.float64)
    if dtype.kind in "biuf":
        return replace(text, kind="boolean" if dtype.kind == "b" else "number", dtype=str(dtype))
    if dtype.kind == "M":
        zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
        return replace(text, kind="time", dtype=str(dtype), zone=None if zone is None else str(zone))
    if not is_object_dtype(dtype):
        return None
    inferred = infer_dtype(values)
    if inferred == "boolean" and not (has_levels and values.hasnans):
        return replace(text, kind="boolean", dtype="bool")
    if inferred in _NUMBERS and not has_levels:
        is_long = inferred == "integer" and values.dropna().abs().max() >= 2**53
        return replace(text, kind="number", dtype="int64" if is_long else "float64")
    if inferred in ("date", "datetime"):
        cells: list[date] = values.dropna().tolist()
        zones = {str(cell.tzinfo) if cell.tzinfo else None for cell in cells if isinstance(cell, datetime)}
        if len(zones) == (inferred == "datetime"):
            return replace(text, kind="time", zone=next(iter(zones), None), cells=inferred)
    return None


def _category(text: Column, values: pd.Series, encoded: pd.Index | None) -> Column:
    own = values.dtype if isinstance(values.dtype, pd.CategoricalDtype) else None
    if encoded is not None and (own is None or list(own.categories) != list(encoded)):
        categories = encoded
    elif own is not None:
        categories = own.categories
    else:
        raise InputError(
            f"Column {text.name!r} must have the category dtype that the model was fitted on, got "
            f"{values.dtype}. The model does not record its levels, so pass a pandas.Categorical with the "
            "training levels."
        )
    levels, remedy = categories.tolist(), f"Group those of {text.name!r}."
    limits.enforce(len(levels), limits.CATEGORY_LEVELS, "levels in a category", remedy)
    if (cells := cell_type(levels)) is None and not all(isinstance(level, Label) for level in levels):
        raise InputError(
            f"The levels of {text.name!r} must be text, numbers, booleans, times or bands of numbers, got "
            f"{categories.dtype}. Rename them, as with .cat.rename_categories(str), and fit the model "
            "on that."
        )
    return replace(
        text,
        dtype="category",
        levels=tuple(map(str, levels) if cells else levels),
        level_dtype=str(categories.dtype) if categories.dtype.kind in "iuf" else "object",
        ordered=bool(own and own.ordered),
        cells=cells,
    )


def _text(text: Column, values: pd.Series, encoded: pd.Index | None) -> Column:
    codes, seen = distinct(values)
    if (codes < 0).any() and values.iloc[int(codes.argmin())] is None:
        text = replace(text, blank_is_none=True)
    levels = [each for each in seen if isinstance(each, Label)]
    if len(levels) < len(seen):
        cells = cell_type(seen)
        return replace(text, dtype=str(values.dtype) if cells else "any", cells=cells)
    if isinstance(values.dtype, pd.StringDtype):
        text = replace(text, dtype=str(values.dtype))
    one_off = np.count_nonzero(np.bincount(codes + 1)[1:] == 1)
    if encoded is not None:
        known = Vocabulary(tuple(each for each in map(plain, encoded) if isinstance(each, Label)))
        levels = [*known.values, *(each for each in levels if known.find(each) < 0)]
        # The encoder's levels may be numbers where these rows spell them.
        if not all(isinstance(each, str) for each in known.values):
            text = replace(text, dtype="object")
    elif one_off > max(1, _ONE_OFF_SHARE * len(values)) or len(levels) > limits.CATEGORY_LEVELS:
        return text
    else:
        levels.sort(key=str)
    return replace(text, levels=tuple(levels))


def calibration_table(X: Any, fitted: FittedInputs) -> tuple[pd.DataFrame, Form | None]:
    """Return calibration rows as a table, and the form in which the model takes them if that is another."""
    if (column := one_column(X, tensors=False)) is None:
        return as_frame(X), fitted.form
    values, form = column
    if len(fitted.names) == 1:
        return values.to_frame(fitted.names[0]), None
    is_tensor = first_tensor(values) is not None
    if fitted.names or (fitted.count and not fitted.form and not is_tensor):
        return as_frame(X), None
    return values.to_frame(values.name if isinstance(values.name, str) else 0), form


def infer_schema(
    frame: pd.DataFrame,
    fitted: FittedInputs,
    *,
    form: Form | None,
    from_array: bool,
    never: Sequence[str],
    maybe: Sequence[str],
) -> Schema:
    """Describe the base model's features from calibration rows.

    A model that does not name its features gets every column but those in ``never``; if that is more than
    it counts, those in ``maybe`` go too.
    """
    if len(vectors := _vector_columns(frame, fitted)) == 1:
        features, form = frame.iloc[:, vectors], "array"
    elif fitted.names:
        features = _named(frame, fitted.names)
    else:
        features = _unnamed(frame, 1 if form not in (None, "records") else fitted.count, never, maybe)
    find_columns([str(label) for label in features.columns], features.columns)
    coded = fitted.coded_levels(features)
    columns = tuple(
        describe_column(values, coded.get(at, fitted.encoded.get(str(label))), at in coded)
        for at, (label, values) in enumerate(features.items())
    )
    # CatBoost refuses a category that is a float, as a reader may have made of whole numbers.
    columns = tuple(
        replace(each, dtype="int64") if at in fitted.labelled and each.dtype.startswith("float") else each
        for at, each in enumerate(columns)
    )
    if form == "records":
        return Schema(columns, len(columns), form=form)
    if form is not None:
        return Schema((_as_sole_input(columns[0]),), 1, form=form)
    takes_arrays = from_array or (fitted.count is not None and not is_unnamed(features))
    as_array = not fitted.names and takes_arrays and all(each.dtype != "category" for each in columns)
    return Schema(columns, len(columns), as_array)


def _vector_columns(frame: pd.DataFrame, fitted: FittedInputs) -> list[int]:
    """Return the columns whose cells each hold all the features of a model that was fitted on an array."""
    if fitted.names or not fitted.count:
        return []
    firsts = (first_tensor(values) for _, values in frame.items())
    return [at for at, first in enumerate(firsts) if first is not None and first.size == fitted.count]


def _as_sole_input(column: Column) -> Column:
    if column.label is not None:
        column = replace(column, name="text" if column.kind == "text" else "input", label=0)
    # Texts are never respelled, however often they repeat.
    return column if column.dtype == "category" else replace(column, levels=None)


def _named(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    if not is_unnamed(frame) or set(names) <= set(map(str, frame.columns)):
        features = frame.iloc[:, find_columns(names, frame.columns)]
    elif frame.shape[1] == len(names):
        features = frame
    else:
        raise InputError(f"X must have the model's {len(names)} columns, got {frame.shape[1]}: {names[:12]}.")
    # LightGBM records "a b" as "a_b" and takes either, so the data's own spelling is kept.
    pairs = zip(names, features.columns, strict=True)
    return features.set_axis(
        [own if str(own).replace(" ", "_") == name else name for name, own in pairs], axis=1
    )


def _unnamed(
    frame: pd.DataFrame, count: int | None, never: Sequence[str], maybe: Sequence[str]
) -> pd.DataFrame:
    if frame.shape[1] == count and not set(never) & set(frame.columns):
        return frame
    features = frame.loc[:, [label not in never for label in frame.columns]]
    if count is None or features.shape[1] == count:
        return features
    if frame.shape[1] == count:
        return frame
    fewer = features.loc[:, [label not in maybe for label in features.columns]]
    if fewer.shape[1] != count:
        raise InputError(
            f"The model takes {count} unnamed features, got {features.shape[1]} columns: "
            f"{list(features.columns[:12])}. Pass exactly its features, in order."
        )
    return fewer
