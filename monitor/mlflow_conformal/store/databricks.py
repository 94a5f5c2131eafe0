"""What differs on Databricks: experiments are paths in a workspace, and the registry is Unity Catalog."""

import re

import mlflow

from mlflow_conformal import names
from mlflow_conformal.flavor.addresses import in_unity_catalog

__all__ = ["in_unity_catalog"]

PARAMS_PER_RUN = 1_600
UNITY_TAG_LENGTH = 1_000
# A version holds 50 tags there. Two copies of this many groups' present and next thresholds take about 30.
UNITY_ADAPTED_GROUPS = 300


def on_databricks() -> bool:
    return str(mlflow.get_tracking_uri()).partition(":")[0] == "databricks"


def experiment_path(prefix: str) -> str:
    """Return the start of an absolute path, in the spelling by which an experiment is found again.

    >>> experiment_path("conformal"), experiment_path("/Workspace/Users/ada/conformal")
    ('/Shared/conformal', '/Users/ada/conformal')
    """
    return re.sub("^/Workspace/", "/", prefix) if prefix.startswith("/") else f"/Shared/{prefix}"


def tag_key(key: str) -> str:
    """Return the key under which the registry in use holds one of our tags of a version."""
    return names.unity_tag(key) if in_unity_catalog() else key
