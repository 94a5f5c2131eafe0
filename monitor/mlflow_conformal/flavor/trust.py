"""What a skops file may hold. The list of types is ours, never the stored model's own."""

import importlib
import inspect
import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

_EXACT = frozenset(
    {
        "catboost.core.CatBoostClassifier",
        "catboost.core.CatBoostRegressor",
        "builtins.object",
        "collections.OrderedDict",
        "collections.defaultdict",
        "datetime.date",
        "functools.partial",
        "lightgbm.basic.Booster",
        "numpy.asarray",
        "numpy.clip",
        "numpy.dtype",
        "numpy.nan_to_num",
        "pandas.CategoricalDtype",
        "pandas.Index",
        "pandas.Interval",
        "pandas.StringDtype",
        "pandas._libs.interval.Interval",
        "scipy._external.array_api_compat.numpy._aliases.asarray",
        "scipy._lib.array_api_compat.numpy._aliases.asarray",
        "sklearn.utils.validation.check_array",
        "xgboost.core.Booster",
    }
)
_CLASSES_FROM = (
    "lightgbm.sklearn.",
    "numpy.dtypes.",
    "numpy.random.",
    "pandas.core.dtypes.",
    "pandas.core.indexes.",
    "scipy.interpolate.",
    "scipy.sparse.",
    "scipy.stats.",
    "sklearn.",
    "xgboost.callback.",
    "xgboost.sklearn.",
)
_FUNCTIONS_FROM = ("sklearn.feature_selection.", "sklearn.metrics.")
_NEVER_FROM = frozenset(
    {"__main__", "_build_utils", "_testing", "conftest", "datasets", "externals", "tests"}
)
_PANDAS_KINDS = {"Index": pd.Index, "Series": pd.Series, "array": pd.api.extensions.ExtensionArray}
_PANDAS_MARK = "mlflow_conformal.pandas"
_NUMPY_FUNCTIONS = frozenset(
    {"around", "array", "max", "mean", "median", "min", "nanmean", "nanmedian", "ravel", "reshape", "round"}
    | {"squeeze", "std", "sum", "var"}
)


def _is_arithmetic(name: str) -> bool:
    """Whether a name is one of NumPy's kinds of value, as ``np.number``, or only works out numbers."""
    module, _, attribute = name.rpartition(".")
    found = vars(np).get(attribute) if module == "numpy" else None
    is_kind = inspect.isclass(found) and issubclass(found, np.generic)
    return found is not None and (is_kind or isinstance(found, np.ufunc) or attribute in _NUMPY_FUNCTIONS)


def is_trusted(name: str) -> bool:
    """Say whether a dotted name is a part of a model in a library that we know.

    >>> is_trusted("sklearn.tree._tree.Tree"), is_trusted("my_project.Cleaner")
    (True, False)
    """
    if name in _EXACT or _is_arithmetic(name):
        return True
    if not name.startswith(_CLASSES_FROM) or _NEVER_FROM & set(name.split(".")):
        return False
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        return False
    # A module also holds whatever it imports, so the place of definition decides.
    home = f"{getattr(found, '__module__', '')}."
    return home.startswith(_CLASSES_FROM if inspect.isclass(found) else _FUNCTIONS_FROM)


def without_pandas(model: Any) -> Any:
    """Return a model with plain lists for settings such as ``X.columns``, which skops cannot read back."""
    return _swapped(model, _as_plain)


def with_pandas(model: Any) -> Any:
    """Undo ``without_pandas``."""
    return _swapped(model, _as_pandas)


def _as_plain(value: Any) -> Any:
    if value is pd.NA:
        return {_PANDAS_MARK: "NA"}
    if not (kind := next((name for name, each in _PANDAS_KINDS.items() if isinstance(value, each)), None)):
        return value
    parts = {"data": value.tolist(), "dtype": str(value.dtype)}
    parts |= {"index": value.index.tolist()} if kind == "Series" else {}
    plain = {_PANDAS_MARK: kind, **parts}
    return plain if _as_pandas(plain).equals(value) else value


def _as_pandas(value: Any) -> Any:
    if not (isinstance(value, dict) and _PANDAS_MARK in value):
        return value
    parts = dict(value)
    makers = {"Index": pd.Index, "Series": pd.Series, "array": pd.array, "NA": lambda: pd.NA}
    return makers[parts.pop(_PANDAS_MARK)](**parts)


def _swapped(model: Any, swap: Callable[[Any], Any]) -> Any:
    """Return a copy with ``swap`` applied to all that a model holds. Pickle only walks it, in memory."""
    swaps: list[Any] = []

    class Walker(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if (other := swap(value)) is value:
                return None
            swaps.append(other)
            return len(swaps) - 1

    class Copier(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return swaps[place]

    Walker(walked := io.BytesIO()).dump(model)
    return Copier(io.BytesIO(walked.getvalue())).load() if swaps else model
