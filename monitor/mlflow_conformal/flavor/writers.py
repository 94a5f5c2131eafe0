"""Write a base model to a folder, in the safest of the ``formats`` that holds it."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import formats
from mlflow_conformal.flavor.pyfunc_base import PyfuncBase
from mlflow_conformal.flavor.trees import Trees
from mlflow_conformal.flavor.trust import is_trusted, without_pandas
from mlflow_conformal.model.tabular.outputs import Outputs
from mlflow_conformal.stored import FORMAT

BaseEntry = dict[str, Any]
"""What ``MLmodel`` says of one base model: its ``format``, the ``libraries`` it needs, and any details."""

_LIGHTGBM_CLASSES = ("Booster", "LGBMClassifier", "LGBMRegressor")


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
                f"whatever "
                "code it holds; to accept that, pass allow_pickle=True (--allow-pickle)."
            ) from None
    return _write_pickle(model, folder)


def _write_safely(model: Any, folder: Path) -> BaseEntry:
    library, name = type(model).__module__.partition(".")[0], type(model).__name__
    if isinstance(model, Trees):
        return _write_trees(model, folder)
    if isinstance(model, Outputs):
        _write_details(folder, columns=model.feature_names_in_, classes=model.classes_, packed=model.packed)
        return {"format": "outputs", "libraries": []}
    if isinstance(model, PyfuncBase):
        return _write_pyfunc(model, folder)
    if library == "xgboost" and name in formats.XGBOOST_CLASSES:
        return _write_xgboost(model, folder)
    if library == "lightgbm" and name in _LIGHTGBM_CLASSES:
        return _write_lightgbm(model, folder)
    if library == "catboost" and name in formats.CATBOOST_CLASSES:
        model.save_model(str(folder / formats.CATBOOST_FILE))
        return {"format": "catboost", "libraries": ["catboost"], "class": name}
    return {"format": "skops", "libraries": _write_skops(model, folder)}


def _write_details(folder: Path, **details: Any) -> None:
    (folder / formats.DETAILS_FILE).write_text(
        json.dumps({"format_version": FORMAT, **details}, allow_nan=False)
    )


def _write_trees(model: Trees, folder: Path) -> BaseEntry:
    model.booster.save_model(folder / formats.XGBOOST_FILE)
    own = {name: getattr(model, name) for name in ("classes", "offset", "scale") if hasattr(model, name)}
    _write_details(folder, **vars(model.encoding), **own)
    return {"format": "trees", "libraries": ["xgboost"]}


def _write_xgboost(model: Any, folder: Path) -> BaseEntry:
    model.save_model(folder / formats.XGBOOST_FILE)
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
    (folder / formats.LIGHTGBM_FILE).write_bytes(model.model_to_string().encode())
    return entry


def _write_skops(model: Any, folder: Path) -> list[str]:
    import skops.io

    try:
        data = skops.io.dumps(plain := without_pandas(model))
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
    (folder / formats.SKOPS_FILE).write_bytes(data)
    optional = (each for each in formats.OPTIONAL_LIBRARIES if any(name.startswith(each) for name in types))
    return ["skops", *optional, *(() if plain is model else ["pandas"])]


def _write_pyfunc(model: PyfuncBase, folder: Path) -> BaseEntry:
    shutil.copytree(
        model.folder, folder / formats.PYFUNC_FOLDER, ignore=shutil.ignore_patterns("__pycache__")
    )
    _write_details(folder, classes=getattr(model, "classes", None))
    return {"format": "pyfunc", "libraries": []}


def _write_pickle(model: Any, folder: Path) -> BaseEntry:
    import cloudpickle

    try:
        data = cloudpickle.dumps(model)
    except Exception as error:
        raise InputError(f"Not even pickle can store this {type(model).__name__}: {error}.") from error
    (folder / formats.PICKLE_FILE).write_bytes(data)
    libraries = [name for name in formats.OPTIONAL_LIBRARIES if name.encode() in data]
    return {"format": "pickle", "libraries": ["cloudpickle", *libraries]}
