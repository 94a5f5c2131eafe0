"""Load a saved model: as ours, as MLflow's pyfunc, as another flavor's base model, or as a record of sets."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import BAD_REQUEST, MlflowException
from mlflow.models import Model

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import environment, fetching
from mlflow_conformal.flavor.base_models import column_types, load_pyfunc_base
from mlflow_conformal.flavor.following import VERSION_VARIABLE, ThresholdFollower
from mlflow_conformal.flavor.formats import base_folders, read_folder
from mlflow_conformal.model import storage
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.raw_outputs import FOREIGN_SETS, ForeignSets

LOG_VARIABLE = "MLFLOW_CONFORMAL_LOG"
# MLflow sets this in the processes of its scoring server.
_SERVER_VARIABLE = "__pyfunc_model_path__"
_FIRST_READ_SECONDS = 20
# Their pyfuncs give labels; the models inside them have the probabilities.
_NATIVE_FLAVORS = ("xgboost", "lightgbm", "catboost", "sklearn")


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
                wait = 0 if _SERVER_VARIABLE in os.environ else _FIRST_READ_SECONDS
                self.adapting = self._following(None, wait)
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
        version = fetching.pin_version(os.fspath(model_uri))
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
        return read_folder(uri, fetching.ModelFiles(uri, Path(dst_path)).whole())
    with fetching.model_files(uri) as files:
        flavor = fetching.our_flavor(fetching.describe(uri), uri)
        if flavor is not None:
            # A model that brings code reads its files for as long as it lives.
            if flavor.get("code") or any(each.get("format") == "pyfunc" for each in flavor["parts"].values()):
                return read_folder(uri, fetching.fetch_model(uri))
            for name in (fetching.SPEC, *base_folders(flavor)):
                files.get(name)
        return read_folder(uri, files.get(fetching.MLMODEL).parent)


def load_spec(model_uri: str) -> Calibration | None:
    """Return a model's calibration without fetching its base model; None for a model that is not ours."""
    with fetching.model_files(model_uri) as files:
        is_ours = fetching.our_flavor(fetching.describe(model_uri), model_uri) is not None
        return storage.load_spec(files.get(fetching.SPEC)) if is_ours else None


@dataclass(frozen=True)
class Logged:
    """A logged model, and what a copy of it would need. ``conformal`` is None unless it is ours."""

    base: Any
    conformal: ConformalModel | None = None
    column_types: dict[str, str] = field(default_factory=dict)
    code_paths: Sequence[Path] = ()
    requirements: Sequence[str] = ()
    pickled: bool = False
    inputs: Sequence[Any] = ()


def open_logged(uri: str) -> Logged:
    folder = fetching.fetch_model(uri)
    described = fetching.read_mlmodel(folder / fetching.MLMODEL, uri)
    requirements = environment.requirements_of(folder)
    if (flavor := fetching.our_flavor(described, uri)) is not None:
        conformal = read_folder(uri, folder)[0]
        pickled = any(part["format"] == "pickle" for part in flavor["parts"].values())
        inputs = list(described.get_input_schema() or ())
        return Logged(conformal.base, conformal, {}, _own_code(folder), requirements, pickled, inputs)
    native = next((name for name in _NATIVE_FLAVORS if name in described.flavors), None)
    if native is None and "python_function" not in described.flavors:
        raise InputError(
            f"The model must have the flavor {', '.join(_NATIVE_FLAVORS)} or python_function; {uri!r} has "
            f"{', '.join(described.flavors) or 'none'}."
        )
    try:
        if native:
            base = import_module(f"mlflow.{native}").load_model(str(folder))
        else:
            base = load_pyfunc_base(folder, None)
    except Exception as error:
        raise InputError(
            f"{uri!r} cannot be loaded here ({type(error).__name__}: {error}). "
            "Install what its requirements.txt lists."
        ) from error
    return Logged(base, None, column_types(described), _own_code(folder) if native else (), requirements)


def _own_code(folder: Path) -> list[Path]:
    ours = (fetching.LOADER.partition(".")[0], "__pycache__")
    return sorted(path for path in (folder / fetching.CODE).glob("*") if path.name not in ours)


@dataclass(frozen=True)
class StagedSets:
    """MLflow takes this as a flavor."""

    sets: ForeignSets

    def save_model(self, path: str | Path, mlflow_model: Any) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, fetching.SETS).write_text(FOREIGN_SETS.write(self.sets), encoding="utf-8")
        mlflow_model.add_flavor(fetching.SETS_FLAVOR)
        mlflow_model.save(str(Path(path, fetching.MLMODEL)))

    def log(self, *, name: str, run_id: str, **options: Any) -> Any:
        return Model.log(None, self, name=name, run_id=run_id, **options)


def load_sets(uri: str) -> ForeignSets:
    with fetching.model_files(uri) as files:
        if not (path := files.get(fetching.SETS)).is_file():
            raise InputError(f"{uri!r} has lost its {fetching.SETS}. Register its sets again.")
        return FOREIGN_SETS.read(path.read_bytes(), f"The {fetching.SETS} of {uri!r}")
