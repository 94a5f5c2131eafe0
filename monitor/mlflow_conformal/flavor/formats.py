"""The formats in which a base model is stored, and the reading of a saved model. ``writers`` writes them."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import layout
from mlflow_conformal.flavor.pyfunc_base import PyfuncBase, load_pyfunc_base
from mlflow_conformal.flavor.trees import FeatureCoding, TreeClassifier, TreeRegressor, Trees
from mlflow_conformal.flavor.trust import is_trusted, with_pandas
from mlflow_conformal.model import storage
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.tabular.outputs import Outputs
from mlflow_conformal.stored import read_json

XGBOOST_FILE, LIGHTGBM_FILE, SKOPS_FILE, PICKLE_FILE = "model.ubj", "model.txt", "model.skops", "model.pkl"
CATBOOST_FILE, DETAILS_FILE, PYFUNC_FOLDER = "model.cbm", "details.json", "pyfunc"
CATBOOST_CLASSES = ("CatBoost", "CatBoostClassifier", "CatBoostRegressor")
XGBOOST_CLASSES = ("Booster", "XGBClassifier", "XGBRegressor", "XGBRFClassifier", "XGBRFRegressor")
OPTIONAL_LIBRARIES = ("catboost", "lightgbm", "xgboost")


def base_folders(flavor: Mapping[str, Any]) -> tuple[str, ...]:
    return (layout.BASE, *(layout.QUANTILE_MODELS if len(flavor["parts"]) > 1 else ()))


def read_folder(uri: str, folder: Path) -> tuple[ConformalModel, Any]:
    flavor = layout.our_flavor(described := layout.read_mlmodel(folder / layout.MLMODEL, uri), uri)
    if flavor is None:
        raise InputError(
            f"{uri!r} is not a conformal model. Calibrate it first: mlflow-conformal calibrate MODEL_URI "
            f"DATA."
        )
    return read_model(folder, flavor), described


def read_model(folder: Path, flavor: Mapping[str, Any]) -> ConformalModel:
    spec, parts = storage.load_spec(folder / layout.SPEC), flavor["parts"]
    if flavor.get("code"):
        _require_code_allowed("The model brings code of its own")
        sys.path.insert(0, str(folder / layout.CODE))
    base, *pair = (_read_base(parts.get(name, {}), folder / name) for name in base_folders(flavor))
    return ConformalModel(spec, base, (pair[0], pair[1]) if pair else None, id=tuple(flavor.get("id", ())))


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


def _read_trees(entry: Mapping[str, Any], folder: Path) -> Trees:
    details, booster = _read_details(folder), _read_xgboost({"class": "Booster"}, folder)
    encoding = FeatureCoding(details["features"], details["levels"], details.get("origins", {}))
    if "classes" in details:
        return TreeClassifier(booster, encoding, details["classes"])
    return TreeRegressor(booster, encoding, details["offset"], details["scale"])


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
            f"is "
            "not loaded. Install what its requirements.txt lists, or log it again."
        )
    model = skops.io.loads(data, trusted=types)
    return with_pandas(model) if "pandas" in entry["libraries"] else model


def _read_pyfunc(entry: Mapping[str, Any], folder: Path) -> PyfuncBase:
    return load_pyfunc_base(folder / PYFUNC_FOLDER, _read_details(folder)["classes"])


def _read_pickle(entry: Mapping[str, Any], folder: Path) -> Any:
    import cloudpickle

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
