"""What a model's URI means in the registry."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow
from mlflow.exceptions import MlflowException

from mlflow_conformal.errors import InputError

REGISTERED = re.compile(r"models:/(?P<name>[^/]+?)(?:/(?P<version>[^/]+)|@(?P<alias>[^/@]+))/?")
# A missing alias has a code of its own.
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


def pin_version(uri: str) -> str | None:
    """Return the URI by number of the version that ``uri`` means now; None if it is not of a version."""
    if (parts := REGISTERED.fullmatch(uri)) is None:
        return None
    name, version = parts["name"], parts["version"]
    with refusing_absent(uri):
        if parts["alias"]:
            version = mlflow.MlflowClient().get_model_version_by_alias(name, parts["alias"]).version
        elif not version.isdecimal():
            newest = mlflow.MlflowClient().get_registered_model(name).latest_versions or ()
            staged = [each for each in newest if version.lower() in ("latest", each.current_stage.lower())]
            if not staged:
                raise InputError(f"No model was found at {uri!r}: {name!r} has no such version.")
            version = max(int(each.version) for each in staged)
    return f"models:/{name}/{version}"


def in_unity_catalog(registry: str | None = None) -> bool:
    return str(registry or mlflow.get_registry_uri()).partition(":")[0] == "databricks-uc"


def version_location(version: str) -> str:
    """Return the address of a version's files, given its URI by number."""
    # These registries hand out the keys to a version's storage only when it is asked for by name.
    if mlflow.get_registry_uri().startswith(("databricks", "uc:")):
        return version
    return str(mlflow.MlflowClient().get_model_version_download_uri(*version.split("/")[1:]))


def is_absent(error: MlflowException) -> bool:
    """Whether an error says that the thing asked for does not exist."""
    return error.error_code in _ABSENT


@contextlib.contextmanager
def refusing_absent(uri: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        # MLflow 3.0 gives a missing local file no code of its own.
        if not (is_absent(error) or "[Errno 2]" in error.message):
            raise
        raise InputError(f"No model was found at {uri!r}: {error.message}") from error


def on_disk(uri: str) -> Path | None:
    if (address := urlsplit(uri)).scheme == "file":
        return Path(url2pathname(address.path)).absolute()
    # One letter is a drive.
    return Path(uri).absolute() if len(address.scheme) < 2 else None
