"""The names inside a saved model, which stored models rely on, and the reading of its ``MLmodel`` file."""

from pathlib import Path
from typing import Any

import mlflow

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError

# Of the flavor's entry in MLmodel.
VERSION = 1
FLAVOR = "conformal"
LOADER = "mlflow_conformal.flavor"
SETS_FLAVOR = "conformal_sets"

MLMODEL = "MLmodel"
SPEC = "conformal"
SETS = "sets.json"
CODE = "code"
BASE = "base"
QUANTILE_MODELS = ("lower", "upper")

# The tags of its version that a served model reads.
THRESHOLD_TAGS = ("conformal.threshold", "conformal.threshold_copy")


def read_mlmodel(path: Path, uri: str) -> Any:
    """Return MLflow's description of a model, from its ``MLmodel`` file."""
    if not path.is_file():
        raise InputError(
            f"No model was found at {uri!r}: it has no {MLMODEL} file. Give a URI like models:/name/1."
        )
    limits.enforce(path.stat().st_size, 16 * limits.YAML_BYTES, f"bytes in {MLMODEL}", "Log the model again.")
    try:
        described = mlflow.models.Model.load(str(path))
    except Exception as error:
        raise InputError(f"The {MLMODEL} file of {uri!r} is damaged. Log the model again.") from error
    return described


def our_flavor(described: Any, uri: str) -> dict[str, Any] | None:
    """Return our part of a model's description, or None if the model is not ours."""
    if SETS_FLAVOR in described.flavors:
        raise InputError(
            f"{uri!r} holds only the figures of another library's sets, so it can only be monitored. To "
            "predict, refresh or gate, register a version from the probabilities: mlflow-conformal calibrate "
            "DATA --name NAME."
        )
    if FLAVOR not in described.flavors:
        return None
    flavor = described.flavors[FLAVOR]
    version = flavor.get("format_version") if isinstance(flavor, dict) else None
    parts = flavor.get("parts") if isinstance(version, int) else None
    if not (version and isinstance(parts, dict) and all(isinstance(each, dict) for each in parts.values())):
        raise InputError(f"The {MLMODEL} file of {uri!r} is damaged. Log the model again.")
    if version > VERSION:
        raise InputError(
            f"{uri!r} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade mlflow-conformal."
        )
    return dict(flavor)
