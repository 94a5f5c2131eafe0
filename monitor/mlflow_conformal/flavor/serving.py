"""A conformal model as MLflow's pyfunc sees it: in process, behind ``models serve``, and in ``spark_udf``."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, wraps
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.exceptions import BAD_REQUEST, MlflowException
from mlflow.types.schema import AnyType

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.following import VERSION_VARIABLE, ThresholdFollower
from mlflow_conformal.flavor.formats import read_folder
from mlflow_conformal.flavor.layout import LOADER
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


def with_log(conformal: ConformalModel, described: Any, address: object = None) -> ConformalModel:
    """Return the model with the log at an address, or else with any that the environment names."""
    if address is None and not (address := os.environ.get(LOG_VARIABLE)):
        return conformal
    # A model that logs nothing is spared the import of the stores' clients.
    from mlflow_conformal.flavor.answer_log import PredictionLog

    log = PredictionLog.open(address, described.model_uuid, conformal.spec, conformal.id)
    return replace(conformal, log=log)


@cache
def _spare_untyped_cells() -> None:
    """Stop MLflow from copying each cell of our untyped inputs, which takes ten times a prediction.

    Its types would be quick too, but refuse categories, blanks among integers, and integers for floats. It
    has no public switch, so this wraps its check: for our own models only, and for tables that would pass.
    If MLflow drops that function, only the speed is lost.
    """
    if (check := getattr(mlflow.pyfunc, "_enforce_schema", None)) is None:
        return

    @wraps(check)
    def enforce(*arguments: Any, **keywords: Any) -> Any:
        if arguments[2:] == (LOADER,) and (table := _as_passed(*arguments[:2])) is not None:
            return table
        return check(*arguments, **keywords)

    mlflow.pyfunc._enforce_schema = enforce


def _as_passed(rows: Any, schema: Any) -> pd.DataFrame | None:
    """Return rows as a table if they have all that a signature without types asks for."""
    if not all(isinstance(each.type, AnyType) for each in schema.inputs):
        return None
    # A server's ``inputs`` and ``instances`` come as records, or as an array for each column.
    is_by_column = isinstance(rows, dict) and all(getattr(each, "ndim", 0) == 1 for each in rows.values())
    if isinstance(rows, list) or (is_by_column and len(set(map(len, rows.values()))) == 1):
        rows = pd.DataFrame(rows)
    if not isinstance(rows, pd.DataFrame):
        return None
    if not schema.has_input_names():
        return rows if rows.shape[1] == len(schema.inputs) else None
    return rows if set(schema.required_input_names()).issubset(rows.columns.tolist()) else None


def _load_pyfunc(path: str) -> PyfuncAdapter:
    """Load a model for ``mlflow.pyfunc``, which calls this by name."""
    _spare_untyped_cells()
    conformal, described = read_folder(path, Path(path))
    return PyfuncAdapter(with_log(conformal, described), described)
