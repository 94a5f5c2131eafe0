"""Which of Evidently's pages a series run holds. Only a job that had a window's rows could leave one."""

from posixpath import dirname

from mlflow_conformal import names
from mlflow_conformal.store.connection import client


def newest_drift_page(run_id: str) -> str | None:
    pages = client().list_artifacts(run_id, dirname(names.drift_page(0)))
    return max((str(each.path) for each in pages), default=None)
