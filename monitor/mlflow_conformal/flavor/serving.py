"""A conformal model as MLflow's pyfunc sees it: in process, behind ``models serve``, and in ``spark_udf``."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import BAD_REQUEST, MlflowException

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.following import VERSION_VARIABLE, ThresholdFollower
from mlflow_conformal.flavor.formats import read_folder
from mlflow_conformal.model.conformal import ConformalModel

LOG_VARIABLE = "MLFLOW_CONFORMAL_LOG"
# MLflow sets this in the processes of its scoring server.
_SERVER_VARIABLE = "__pyfunc_model_path__"
_FIRST_READ_SECONDS = 20


class RefusedRequestError(MlflowException, InputError):  # type: ignore[misc]
    """Bad input, in the form that MLflow's server answers with a 400 and the message."""


@dataclass
class PyfuncAdapter:
    """``described`` is the model's ``MLmodel``. ``adapting`` is the model under ``adapt``, once asked for."""

    conformal: ConformalModel
    described: Any = None
    adapting: ConformalModel | None = None

    def __post_init__(self) -> None:
        if version := os.environ.get(VERSION_VARIABLE):
            self.conformal = self.adapting = self._following(version, _FIRST_READ_SECONDS)
            # A wrong setting stops the server from starting. A registry that is down does not.
            assert self.conformal.current_threshold is not None
            self.conformal.current_threshold()

    def _following(self, version: str | None, wait: float) -> ConformalModel:
        self.conformal.spec.require_adaptable()
        follower = ThresholdFollower(self.described, version)
        follower.start(wait=wait)
        return replace(self.conformal, current_threshold=follower)

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        params = params or {}
        try:
            if params.get("adapt") and self.adapting is None:
                # A batch may have only this one call, so it waits. A server's request never does.
                self.adapting = self._following(
                    None, 0 if _SERVER_VARIABLE in os.environ else _FIRST_READ_SECONDS
                )
            model = self.adapting if self.adapting and params.get("adapt") else self.conformal
            columns, index = model._answer(model_input, params.get("alpha"))
        except InputError as error:
            raise RefusedRequestError(str(error), BAD_REQUEST) from None
        for name, values in columns.items():
            if name == "threshold_since":
                # JSON has no times. All rows have the same one.
                text = values[0].isoformat() if len(values) and pd.notna(values[0]) else None
                columns[name] = pd.Series([text] * len(values), index, object)
            elif (name in model.id or values.dtype.kind == "f") and (blank := _blanks(values)).any():
                columns[name] = pd.Series(values, index).astype(object).where(~blank, None)
        return pd.DataFrame(columns, index, copy=False)

    def get_raw_model(self) -> ConformalModel:
        return self.conformal


def _blanks(values: Any) -> Any:
    """Mark what JSON can only call null: a bound that does not exist, or a missing id."""
    return ~np.isfinite(values) if isinstance(values, np.ndarray) else pd.isna(values)


def with_log(conformal: ConformalModel, described: Any, address: Any = None) -> ConformalModel:
    """Return the model with the log at an address, or else with any that the environment names."""
    if address is None and not (address := os.environ.get(LOG_VARIABLE)):
        return conformal
    # A model that logs nothing is spared the import of the stores' clients.
    from mlflow_conformal.flavor.answer_log import PredictionLog

    if not (isinstance(address, str | os.PathLike) and (text := str(os.fspath(address))).strip()):
        raise InputError(f"log must be a folder, or its URL in an object store, got {address!r}.")
    # The working directory may change before a file is written.
    whole = text if "://" in text else str(Path(text).expanduser().absolute())
    return replace(conformal, log=PredictionLog(whole, described.model_uuid, conformal.spec, conformal.id))


def _load_pyfunc(path: str) -> PyfuncAdapter:
    """Load a model for ``mlflow.pyfunc``, which calls this by name."""
    conformal, described = read_folder(path, Path(path))
    return PyfuncAdapter(with_log(conformal, described), described)
