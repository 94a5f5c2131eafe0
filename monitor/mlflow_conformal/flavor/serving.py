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
            predictions = model.predict(model_input, alpha=params.get("alpha"))
        except InputError as error:
            raise RefusedRequestError(str(error), BAD_REQUEST) from None
        # JSON has no infinity, so a bound that does not exist is null.
        for name, values in list(predictions.items()):
            if values.dtype.kind == "f" and not (finite := np.isfinite(values.to_numpy())).all():
                predictions[name] = values.astype(object).where(finite, None)
        if "threshold_since" in predictions:
            # JSON has no times either. All rows have the same one.
            since = predictions["threshold_since"]
            text = since.iloc[0].isoformat() if since.notna().any() else None
            predictions["threshold_since"] = pd.Series([text] * len(since), since.index, dtype=object)
        return predictions

    def get_raw_model(self) -> ConformalModel:
        return self.conformal


def _load_pyfunc(path: str) -> PyfuncAdapter:
    """Load a model for ``mlflow.pyfunc``, which calls this by name."""
    return PyfuncAdapter(*read_folder(path, Path(path)))
