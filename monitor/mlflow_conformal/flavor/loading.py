"""Load a saved model, or only its calibration."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import layout
from mlflow_conformal.flavor.addresses import pin_version
from mlflow_conformal.flavor.fetching import ModelFiles, describe, fetch_model, model_files
from mlflow_conformal.flavor.following import ThresholdFollower
from mlflow_conformal.flavor.formats import base_folders, read_folder
from mlflow_conformal.flavor.layout import our_flavor
from mlflow_conformal.flavor.serving import with_log
from mlflow_conformal.model import storage
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel


def load_model(
    model_uri: str | os.PathLike[str],
    dst_path: str | os.PathLike[str] | None = None,
    *,
    adapt: bool = False,
    log: str | os.PathLike[str] | None = None,
) -> ConformalModel:
    """Load a conformal model.

    Example:
        predictions = mc.load_model("models:/churn@champion").predict(X)

    Args:
        model_uri: A URI such as ``models:/churn@champion``, or a folder.
        dst_path: An existing folder to download into; by default a temporary one.
        adapt: Predict with the threshold that ``monitor --adapt`` publishes for this version. It is read
            now, and again each minute in the background.
        log: A folder or an object store's URL to which ``predict`` writes each answer, for ``monitor``,
            ``gate`` and ``recalibrate`` to read. By default ``MLFLOW_CONFORMAL_LOG``, if that is set.
    """
    if not isinstance(adapt, bool):
        raise InputError(f"adapt must be True or False, got {adapt!r}.")
    if not adapt:
        return with_log(*_load(os.fspath(model_uri), dst_path), log)
    with watchdog.waiting_for("MLflow's registry"):
        # An alias could move between fetching the model and fetching its threshold.
        version = pin_version(os.fspath(model_uri))
        conformal, described = _load(version or os.fspath(model_uri), dst_path)
        conformal.spec.require_adaptable()
        follower = ThresholdFollower(described, version)
        follower.start(wait=None)
    if follower.schedule is None and follower.fault:
        follower.stop()
        raise follower.fault
    return with_log(replace(conformal, current_threshold=follower), described, log)


def _load(uri: str, dst_path: str | os.PathLike[str] | None) -> tuple[ConformalModel, Any]:
    if dst_path:
        return read_folder(uri, ModelFiles(uri, Path(dst_path)).whole())
    with model_files(uri) as files:
        flavor = our_flavor(describe(uri), uri)
        # A model that brings code reads its files for as long as it lives.
        if flavor and (
            flavor.get("code") or any(each.get("format") == "pyfunc" for each in flavor["parts"].values())
        ):
            return read_folder(uri, fetch_model(uri))
        for name in (layout.SPEC, *base_folders(flavor)) if flavor else ():
            files.get(name)
        return read_folder(uri, files.get(layout.MLMODEL).parent)


def load_spec(model_uri: str) -> Calibration | None:
    """Return a model's calibration without fetching its base model; None for a model that is not ours."""
    with model_files(model_uri) as files:
        is_ours = our_flavor(describe(model_uri), model_uri) is not None
        return storage.load_spec(files.get(layout.SPEC)) if is_ours else None
