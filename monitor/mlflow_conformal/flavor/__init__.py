"""The MLflow flavor. This package's name is the loader module of every logged model, so it never moves."""

from mlflow_conformal.flavor.loading import load_model, load_spec
from mlflow_conformal.flavor.saving import log_model, save_model
from mlflow_conformal.flavor.serving import _load_pyfunc

__all__ = ["_load_pyfunc", "load_model", "load_spec", "log_model", "save_model"]
