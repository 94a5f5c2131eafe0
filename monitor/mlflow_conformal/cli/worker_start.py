"""Imported once, for its effects, by the process from which the workers of `run` are forked."""

import gc
from importlib import import_module

from mlflow_conformal.cli.app import prepare_process

prepare_process()
# Nearly every job needs these, and each worker would import them for itself.
for _module in ("mlflow_conformal.monitoring.job", "mlflow_conformal.flavor.loading", "skops.io", "xgboost"):
    import_module(_module)
gc.freeze()
