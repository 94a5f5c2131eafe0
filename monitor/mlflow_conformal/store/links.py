"""Links into MLflow's UI, for the store and the workspace in use."""

import os
import sys
from urllib.parse import quote, urlsplit

import mlflow

from mlflow_conformal.store.databricks import in_unity_catalog, on_databricks
from mlflow_conformal.store.faults import without_secrets

UI_VARIABLE = "MLFLOW_CONFORMAL_UI_URL"
_LOCAL_UI = "http://127.0.0.1:5000"
# The stores that `mlflow-conformal ui` serves. A hosted service has an address that only its user knows.
_LOCAL_STORES = ("", "file", "sqlite", "postgresql", "mysql", "mssql")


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
