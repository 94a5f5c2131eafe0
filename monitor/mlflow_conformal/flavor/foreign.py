"""Open a model that a team has already logged, whatever its flavor, as a base model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import environment, layout
from mlflow_conformal.flavor.fetching import fetch_model
from mlflow_conformal.flavor.formats import read_folder
from mlflow_conformal.flavor.layout import our_flavor, read_mlmodel
from mlflow_conformal.flavor.pyfunc_base import column_types, load_pyfunc_base
from mlflow_conformal.model.conformal import ConformalModel

# Their pyfuncs give labels; the models inside them have the probabilities.
_NATIVE_FLAVORS = ("xgboost", "lightgbm", "catboost", "sklearn")


@dataclass(frozen=True)
class Logged:
    """A logged model, and what a copy of it would need. ``conformal`` is None unless it is ours."""

    base: Any
    conformal: ConformalModel | None = None
    column_types: dict[str, str] = field(default_factory=dict)
    code_paths: Sequence[Path] = ()
    requirements: Sequence[str] = ()
    pickled: bool = False


def open_logged(uri: str) -> Logged:
    folder = fetch_model(uri)
    described = read_mlmodel(folder / layout.MLMODEL, uri)
    requirements = environment.requirements_of(folder)
    if (flavor := our_flavor(described, uri)) is not None:
        conformal = read_folder(uri, folder)[0]
        pickled = any(part["format"] == "pickle" for part in flavor["parts"].values())
        return Logged(conformal.base, conformal, {}, _own_code(folder), requirements, pickled)
    native = next((name for name in _NATIVE_FLAVORS if name in described.flavors), None)
    if native is None and "python_function" not in described.flavors:
        raise InputError(
            f"The model must have the flavor {', '.join(_NATIVE_FLAVORS)} or python_function; {uri!r} has "
            f"{', '.join(described.flavors) or 'none'}."
        )
    try:
        base = (
            import_module(f"mlflow.{native}").load_model(str(folder))
            if native
            else load_pyfunc_base(folder, None)
        )
    except Exception as error:
        raise InputError(
            f"{uri!r} cannot be loaded here ({type(error).__name__}: {error}). "
            "Install what its requirements.txt lists."
        ) from error
    return Logged(base, None, column_types(described), _own_code(folder) if native else (), requirements)


def _own_code(folder: Path) -> list[Path]:
    ours = (layout.LOADER.partition(".")[0], "__pycache__")
    return sorted(path for path in (folder / layout.CODE).glob("*") if path.name not in ours)
