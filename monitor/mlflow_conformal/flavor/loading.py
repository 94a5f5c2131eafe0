"""Load a saved model, or only its calibration."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import layout
from mlflow_conformal.flavor.fetching import (
    ModelFiles,
    describe,
    fetch_model,
    model_files,
    our_flavor,
    pin_version,
    read_mlmodel,
)
from mlflow_conformal.flavor.following import ThresholdFollower
from mlflow_conformal.flavor.formats import read_base, require_code_allowed
from mlflow_conformal.flavor.serving import PyfuncAdapter
from mlflow_conformal.model import storage
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel


def load_model(
    model_uri: str | os.PathLike[str], dst_path: str | os.PathLike[str] | None = None, *, adapt: bool = False
) -> ConformalModel:
    """Load a conformal model.

    Args:
        model_uri: A URI such as ``models:/churn@champion``, or a folder.
        dst_path: An existing folder to download into; by default a temporary one.
        adapt: Predict with the threshold that ``monitor --adapt`` publishes for this version. It is read
            now, and again each minute in the background.
    """
    if not isinstance(adapt, bool):
        raise InputError(f"adapt must be True or False, got {adapt!r}.")
    # An alias could move between fetching the model and fetching its threshold.
    version = pin_version(os.fspath(model_uri)) if adapt else None
    conformal, described = _load(version or os.fspath(model_uri), dst_path)
    if not adapt:
        return conformal
    conformal.spec.require_adaptable()
    follower = ThresholdFollower(described, version)
    follower.start(wait=None)
    if follower.schedule is None and follower.fault:
        follower.stop()
        raise follower.fault
    return replace(conformal, current_threshold=follower)


def _load(uri: str, dst_path: str | os.PathLike[str] | None) -> tuple[ConformalModel, Any]:
    if dst_path:
        return _read_folder(uri, ModelFiles(uri, Path(dst_path)).whole())
    with model_files(uri) as files:
        flavor = our_flavor(describe(uri), uri)
        # A model that brings code reads its files for as long as it lives.
        if flavor and (
            flavor.get("code") or any(each.get("format") == "pyfunc" for each in flavor["parts"].values())
        ):
            return _read_folder(uri, fetch_model(uri))
        for name in (layout.SPEC, *_base_folders(flavor)) if flavor else ():
            files.get(name)
        return _read_folder(uri, files.get(layout.MLMODEL).parent)


def _base_folders(flavor: Mapping[str, Any]) -> tuple[str, ...]:
    return (layout.BASE, *(layout.QUANTILE_MODELS if len(flavor["parts"]) > 1 else ()))


def _read_folder(uri: str, folder: Path) -> tuple[ConformalModel, Any]:
    flavor = our_flavor(described := read_mlmodel(folder / layout.MLMODEL, uri), uri)
    if flavor is None:
        raise InputError(
            f"{uri!r} is not a conformal model. Calibrate it first: mlflow-conformal calibrate MODEL_URI "
            f"DATA."
        )
    return read_model(folder, flavor), described


def load_spec(model_uri: str) -> Calibration | None:
    """Return a model's calibration without fetching its base model; None for a model that is not ours."""
    with model_files(model_uri):
        return read_spec(model_uri, describe(model_uri))


def read_spec(model_uri: str, described: Any) -> Calibration | None:
    if our_flavor(described, model_uri) is None:
        return None
    with model_files(model_uri) as files:
        return storage.load_spec(files.get(layout.SPEC))


def read_model(folder: Path, flavor: Mapping[str, Any]) -> ConformalModel:
    spec, parts = storage.load_spec(folder / layout.SPEC), flavor["parts"]
    if flavor.get("code"):
        require_code_allowed("The model brings code of its own")
        sys.path.insert(0, str(folder / layout.CODE))
    base, *pair = (read_base(parts.get(name, {}), folder / name) for name in _base_folders(flavor))
    return ConformalModel(spec, base, (pair[0], pair[1]) if pair else None)


def _load_pyfunc(path: str) -> PyfuncAdapter:
    """Load a model for ``mlflow.pyfunc``, which calls this by name."""
    return PyfuncAdapter(*_load(path, None))
