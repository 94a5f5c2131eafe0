"""What depends on where MLflow is hosted: Databricks' limits, links into the UI, and our experiments."""

import os
import re
import sys
from typing import Any
from urllib.parse import quote, urlsplit

import mlflow
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.flavor.fetching import in_unity_catalog
from mlflow_conformal.store.connection import ReadOnce, client, sqlite_file, without_secrets
from mlflow_conformal.text import shorten

__all__ = ["in_unity_catalog"]

PARAMS_PER_RUN = 1_600
UNITY_TAG_LENGTH = 1_000
# A version holds 50 tags there. Two copies of this many groups' present and next thresholds take about 30.
UNITY_ADAPTED_GROUPS = 300
UI_VARIABLE = "MLFLOW_CONFORMAL_UI_URL"
_LOCAL_UI = "http://127.0.0.1:5000"
# The stores that `mlflow-conformal ui` serves. A hosted service has an address that only its user knows.
_LOCAL_STORES = ("", "file", "sqlite", "postgresql", "mysql", "mssql")
PREFIX_VARIABLE = "MLFLOW_CONFORMAL_EXPERIMENT_PREFIX"
_LONGEST_NAME = 256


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


def workspace() -> str | None:
    """Return the workspace in use, unless it is the default one. ``mlflow.set_workspace`` sets it too."""
    name = os.environ.get("MLFLOW_WORKSPACE", "").strip()
    return None if name in ("", "default") else name


def run_link(experiment_id: str, run_id: str, tab: str = "") -> str:
    """Return a link that works inside the UI. ``tab`` is ``model-metrics`` or ``artifacts/PATH``."""
    return _link(f"experiments/{experiment_id}/runs/{run_id}/{tab.strip('/')}".rstrip("/"))


def shows_pictures() -> bool:
    """A description's picture is asked of an open-source server's default workspace."""
    return not (workspace() or on_databricks() or in_unity_catalog())


def version_link(name: str, version: str) -> str:
    if in_unity_catalog():
        return f"/explore/data/models/{quote(name, safe='').replace('.', '/')}/version/{version}"
    return _link(f"models/{quote(name, safe='')}/versions/{version}")


def run_url(experiment_id: str, run_id: str, tab: str = "") -> str:
    """Return a run's whole address, or "" where the UI's address is unknown."""
    return f"{address}/{run_link(experiment_id, run_id, tab).lstrip('/')}" if (address := _ui()) else ""


def registry_url(address: str | None = None) -> str:
    return f"{address}/{_link('models').lstrip('/')}" if (address := address or _ui()) else ""


def _link(path: str) -> str:
    if on_databricks():
        return f"/ml/{path}"
    # Without the workflow type, a fresh browser opens the GenAI view, which has no charts.
    link = f"#/{path}?workflowType=machine_learning"
    return f"{link}&workspace={quote(name, safe='')}" if (name := workspace()) else link


def _cluster_host() -> str | None:
    spark = (module := sys.modules.get("pyspark.sql")) and module.SparkSession.getActiveSession()
    return spark.conf.get("spark.databricks.workspaceUrl", None) if spark else None


def _ui() -> str:
    address = os.environ.get(UI_VARIABLE) or mlflow.get_tracking_uri()
    # A profile may be of another workspace than the one that the cluster or the variable names.
    if address == "databricks" and (host := _cluster_host() or os.environ.get("DATABRICKS_HOST")):
        address = host if "://" in host else f"https://{host}"
    parts = urlsplit(address)
    if parts.scheme in ("http", "https"):
        return without_secrets(address).rstrip("/")
    # "databricks" stands alone, with no scheme.
    return _LOCAL_UI if parts.scheme.partition("+")[0] in _LOCAL_STORES and address != "databricks" else ""


def prefix() -> str:
    given = os.environ.get(PREFIX_VARIABLE, "conformal")
    return experiment_path(given) if on_databricks() else given


def experiment_title(start: str, name: str) -> str:
    """A model's name may be as long as an experiment's, which has a prefix too."""
    return shorten(title_under(start, name), _LONGEST_NAME)


def title_under(start: str, name: str) -> str:
    # Unity Catalog ignores a name's case. On Databricks a slash would need a folder, which we cannot make.
    return f"{start}{'.' if on_databricks() else '/'}{name.lower() if in_unity_catalog() else name}"


def records_title(start: str) -> str:
    return f"{start}-records"


@ReadOnce
def experiment_named(title: str) -> Any:
    return client().get_experiment_by_name(title)


def create_experiment(title: str, tags: dict[str, str]) -> Any:
    """Create an experiment unless another job has, and return the one that stands."""
    tags = {**tags, "mlflow.experimentKind": "custom_model_development"}
    try:
        client().create_experiment(title, _artifact_location(title), tags)
    except MlflowException:
        if client().get_experiment_by_name(title) is None:
            raise
    return client().get_experiment_by_name(title)


def _artifact_location(title: str) -> str | None:
    """Keep artifacts beside a SQLite file; MLflow would put them wherever the job happened to start."""
    path = sqlite_file(mlflow.get_tracking_uri())
    return (path.parent / "artifacts" / names.slug(title)).as_uri() if path and not workspace() else None
