"""The MLflow flavor. This package's name is the loader module of every logged model, so it never moves."""

from mlflow_conformal.flavor.loading import _load_pyfunc, load_model, load_spec
from mlflow_conformal.flavor.saving import log_model, save_model

__all__ = ["_load_pyfunc", "load_model", "load_spec", "log_model", "save_model"]
