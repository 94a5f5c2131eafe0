"""The formats in which a base model is stored: reading each, writing the safest, and what a file may hold."""

import copy
import importlib
import inspect
import io
import json
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import base_models, fetching
from mlflow_conformal.model import storage
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.tabular.estimators import Outputs
from mlflow_conformal.stored import FORMAT, read_json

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
XGBOOST_FILE, LIGHTGBM_FILE, SKOPS_FILE, PICKLE_FILE = "model.ubj", "model.txt", "model.skops", "model.pkl"
CATBOOST_FILE, DETAILS_FILE, PYFUNC_FOLDER = "model.cbm", "details.json", "pyfunc"
CATBOOST_CLASSES = ("CatBoost", "CatBoostClassifier", "CatBoostRegressor")
_LIGHTGBM_CLASSES = ("Booster", "LGBMClassifier", "LGBMRegressor")
XGBOOST_CLASSES = ("Booster", "XGBClassifier", "XGBRegressor", "XGBRFClassifier", "XGBRFRegressor")
OPTIONAL_LIBRARIES = ("catboost", "lightgbm", "xgboost")
BaseEntry = dict[str, Any]
"""What ``MLmodel`` says of one base model: its ``format``, the ``libraries`` it needs, and any details."""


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


def _as_plain(value: Any) -> Any:
    """Return plain lists for a setting such as ``X.columns``, which skops cannot read back."""
    if value is pd.NA:
        return {_PANDAS_MARK: "NA"}
    if not (kind := next((name for name, each in _PANDAS_KINDS.items() if isinstance(value, each)), None)):
        return value
    parts = {"data": value.tolist(), "dtype": str(value.dtype)}
    parts |= {"index": value.index.tolist()} if kind == "Series" else {}
    plain = {_PANDAS_MARK: kind, **parts}
    return plain if _as_pandas(plain).equals(value) else value


def _as_pandas(value: Any) -> Any:
    """Undo ``_as_plain``."""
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


class _NeedsPickleError(Exception):
    """No safe format holds the model; the message says why."""


def write_base(model: Any, folder: Path, *, allow_pickle: bool) -> BaseEntry:
    folder.mkdir()
    try:
        return _write_safely(model, folder)
    except _NeedsPickleError as reason:
        if not allow_pickle:
            raise InputError(
                f"Only pickle can store this {type(model).__name__}: {reason}. Loading a pickle runs "
                "whatever code it holds; to accept that, pass allow_pickle=True (--allow-pickle)."
            ) from None
    return _write_pickle(model, folder)


def _write_safely(model: Any, folder: Path) -> BaseEntry:
    library, name = type(model).__module__.partition(".")[0], type(model).__name__
    if isinstance(model, base_models.Trees):
        return _write_trees(model, folder)
    if isinstance(model, Outputs):
        _write_details(folder, columns=model.feature_names_in_, classes=model.classes_, packed=model.packed)
        return {"format": "outputs", "libraries": []}
    if isinstance(model, base_models.PyfuncBase):
        shutil.copytree(model.folder, folder / PYFUNC_FOLDER, ignore=shutil.ignore_patterns("__pycache__"))
        _write_details(folder, classes=getattr(model, "classes", None))
        return {"format": "pyfunc", "libraries": []}
    if library == "xgboost" and name in XGBOOST_CLASSES:
        return _write_xgboost(model, folder)
    if library == "lightgbm" and name in _LIGHTGBM_CLASSES:
        return _write_lightgbm(model, folder)
    if library == "catboost" and name in CATBOOST_CLASSES:
        model.save_model(str(folder / CATBOOST_FILE))
        return {"format": "catboost", "libraries": ["catboost"], "class": name}
    return {"format": "skops", "libraries": _write_skops(model, folder)}


def _write_details(folder: Path, **details: Any) -> None:
    (folder / DETAILS_FILE).write_text(json.dumps({"format_version": FORMAT, **details}, allow_nan=False))


def _write_trees(model: base_models.Trees, folder: Path) -> BaseEntry:
    model.booster.save_model(folder / XGBOOST_FILE)
    own = {name: getattr(model, name) for name in ("classes", "offset", "scale") if hasattr(model, name)}
    _write_details(folder, **vars(model.encoding), **own)
    return {"format": "trees", "libraries": ["xgboost"]}


def _write_xgboost(model: Any, folder: Path) -> BaseEntry:
    model.save_model(folder / XGBOOST_FILE)
    entry = {"format": "xgboost", "libraries": ["xgboost"], "class": type(model).__name__}
    # The one setting that changes predictions and that XGBoost's own file leaves out.
    missing = getattr(model, "missing", None)
    return entry if missing is None else {**entry, "missing": repr(float(missing))}


def _write_lightgbm(model: Any, folder: Path) -> BaseEntry:
    entry = {"format": "lightgbm", "libraries": ["lightgbm"], "class": type(model).__name__}
    if entry["class"] != "Booster":
        # LightGBM's own file has no place for a wrapper's classes and settings.
        wrapper = copy.copy(model)
        wrapper._Booster = None
        entry["libraries"] = _write_skops(wrapper, folder)
        model = model.booster_
    (folder / LIGHTGBM_FILE).write_bytes(model.model_to_string().encode())
    return entry


def _write_skops(model: Any, folder: Path) -> list[str]:
    import skops.io

    try:
        data = skops.io.dumps(plain := _swapped(model, _as_plain))
        types = skops.io.get_untrusted_types(data=data)
    except Exception as error:
        raise _NeedsPickleError(f"skops cannot write it ({error})") from error
    if strangers := [name for name in types if not is_trusted(name)]:
        raise _NeedsPickleError(f"it holds {', '.join(strangers)}, which is not a known part of a model")
    try:
        skops.io.loads(data, trusted=types)
        # Older releases of skops read every band back as (0, 0], without an error.
        if any(name.startswith("pandas.") and name.endswith(".Interval") for name in types):
            band = pd.Interval(1, 2)
            if skops.io.loads(skops.io.dumps(band), trusted=types) != band:
                raise ValueError("it loses the ends of bands; a later skops keeps them")
    except Exception as error:
        raise _NeedsPickleError(f"skops cannot read it back ({error})") from error
    (folder / SKOPS_FILE).write_bytes(data)
    optional = (each for each in OPTIONAL_LIBRARIES if any(name.startswith(each) for name in types))
    return ["skops", *optional, *(() if plain is model else ["pandas"])]


def _write_pickle(model: Any, folder: Path) -> BaseEntry:
    try:
        data = cloudpickle.dumps(model)
    except Exception as error:
        raise InputError(f"Not even pickle can store this {type(model).__name__}: {error}.") from error
    (folder / PICKLE_FILE).write_bytes(data)
    libraries = [name for name in OPTIONAL_LIBRARIES if name.encode() in data]
    return {"format": "pickle", "libraries": ["cloudpickle", *libraries]}


def base_folders(flavor: Mapping[str, Any]) -> tuple[str, ...]:
    return (fetching.BASE, *(fetching.QUANTILE_MODELS if len(flavor["parts"]) > 1 else ()))


def read_folder(uri: str, folder: Path) -> tuple[ConformalModel, Any]:
    """Return a saved model, and MLflow's description of it."""
    flavor = fetching.our_flavor(described := fetching.read_mlmodel(folder / fetching.MLMODEL, uri), uri)
    if flavor is None:
        remedy = "Calibrate it first: mlflow-conformal calibrate MODEL_URI DATA."
        raise InputError(f"{uri!r} is not a conformal model. {remedy}")
    spec, parts = storage.load_spec(folder / fetching.SPEC), flavor["parts"]
    if flavor.get("code"):
        _require_code_allowed("The model brings code of its own")
        sys.path.insert(0, str(folder / fetching.CODE))
    base, *pair = (_read_base(parts.get(name, {}), folder / name) for name in base_folders(flavor))
    quantile_models = (pair[0], pair[1]) if pair else None
    return ConformalModel(spec, base, quantile_models, id=tuple(flavor.get("id", ()))), described


def _read_base(entry: Mapping[str, Any], folder: Path) -> Any:
    try:
        return _READERS[entry["format"]](entry, folder)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"The base model needs the module {error.name!r}. Install what its requirements.txt lists."
        ) from error
    except Exception as error:
        raise InputError(
            f"The stored model {folder.name!r} is damaged, or was saved by other library versions "
            f"({type(error).__name__}). Install what its requirements.txt lists, or log it again."
        ) from error


def _read_details(folder: Path) -> dict[str, Any]:
    return read_json((folder / DETAILS_FILE).read_bytes(), f"{folder.name}/{DETAILS_FILE}")


def _read_trees(entry: Mapping[str, Any], folder: Path) -> base_models.Trees:
    details, booster = _read_details(folder), _read_xgboost({"class": "Booster"}, folder)
    encoding = base_models.FeatureCoding(details["features"], details["levels"], details.get("origins", {}))
    if "classes" in details:
        return base_models.TreeClassifier(booster, encoding, details["classes"])
    return base_models.TreeRegressor(booster, encoding, details["offset"], details["scale"])


def _read_outputs(entry: Mapping[str, Any], folder: Path) -> Outputs:
    details = _read_details(folder)
    classes = details["classes"] and tuple(details["classes"])
    return Outputs(tuple(details["columns"]), classes, details.get("packed"))


def _read_xgboost(entry: Mapping[str, Any], folder: Path) -> Any:
    import xgboost

    model = {name: getattr(xgboost, name) for name in XGBOOST_CLASSES}[entry["class"]]()
    model.load_model(folder / XGBOOST_FILE)
    if "missing" in entry:
        model.missing = float(entry["missing"])
    return model


def _read_lightgbm(entry: Mapping[str, Any], folder: Path) -> Any:
    import lightgbm

    booster = lightgbm.Booster(model_str=(folder / LIGHTGBM_FILE).read_bytes().decode())
    if entry["class"] == "Booster":
        return booster
    wrapper = _read_skops(entry, folder)
    wrapper._Booster = booster
    return wrapper


def _read_catboost(entry: Mapping[str, Any], folder: Path) -> Any:
    import catboost

    model = {name: getattr(catboost, name) for name in CATBOOST_CLASSES}[entry["class"]]()
    return model.load_model(str(folder / CATBOOST_FILE))


def _read_skops(entry: Mapping[str, Any], folder: Path) -> Any:
    import skops.io

    for library in set(OPTIONAL_LIBRARIES).intersection(entry["libraries"]):
        __import__(library)
    data = (folder / SKOPS_FILE).read_bytes()
    types = skops.io.get_untrusted_types(data=data)
    if strangers := [name for name in types if not is_trusted(name)]:
        raise InputError(
            f"The stored model holds {', '.join(strangers)}, which is not a known part of a model, so it "
            "is not loaded. Install what its requirements.txt lists, or log it again."
        )
    model = skops.io.loads(data, trusted=types)
    return _swapped(model, _as_pandas) if "pandas" in entry["libraries"] else model


def _read_pyfunc(entry: Mapping[str, Any], folder: Path) -> base_models.PyfuncBase:
    return base_models.load_pyfunc_base(folder / PYFUNC_FOLDER, _read_details(folder)["classes"])


def _read_pickle(entry: Mapping[str, Any], folder: Path) -> Any:
    _require_code_allowed("The base model is a pickle", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION")
    return cloudpickle.loads((folder / PICKLE_FILE).read_bytes())


def _require_code_allowed(why: str, *other_switches: str) -> None:
    """Obey MLflow's switches against running a model's code."""
    for switch in ("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", *other_switches):
        if os.environ.get(switch, "").lower() in ("false", "0"):
            raise InputError(f"{why}, which {switch} forbids. Unset it if you trust the model.")


_READERS: dict[str, Callable[[Mapping[str, Any], Path], Any]] = {
    "catboost": _read_catboost,
    "lightgbm": _read_lightgbm,
    "outputs": _read_outputs,
    "pickle": _read_pickle,
    "pyfunc": _read_pyfunc,
    "skops": _read_skops,
    "trees": _read_trees,
    "xgboost": _read_xgboost,
}
