"""Conformal prediction for MLflow: log calibration scores, monitor coverage, gate promotions.

The names in ``__all__`` are the public interface. Every other module and name is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow_conformal import plots as plots
    from mlflow_conformal import stats as stats
    from mlflow_conformal.alerts import Alert as Alert
    from mlflow_conformal.alerts import Notice as Notice
    from mlflow_conformal.errors import InputError as InputError
    from mlflow_conformal.errors import JobError as JobError
    from mlflow_conformal.flavor import load_model as load_model
    from mlflow_conformal.flavor import log_model as log_model
    from mlflow_conformal.flavor import save_model as save_model
    from mlflow_conformal.gating.decision import Decision as Decision
    from mlflow_conformal.gating.gate import gate as gate
    from mlflow_conformal.gating.moves import rollback as rollback
    from mlflow_conformal.model.calibration import reliable as reliable
    from mlflow_conformal.model.conformal import ConformalModel as ConformalModel
    from mlflow_conformal.model.conformal import evaluate as evaluate
    from mlflow_conformal.monitoring.controls import retire as retire
    from mlflow_conformal.monitoring.controls import silence as silence
    from mlflow_conformal.monitoring.job import MonitorResult as MonitorResult
    from mlflow_conformal.monitoring.job import monitor as monitor
    from mlflow_conformal.monitoring.status import history as history
    from mlflow_conformal.monitoring.status import status as status
    from mlflow_conformal.stats.metrics.evaluation import Report as Report
    from mlflow_conformal.training.calibrate_model import calibrate as calibrate
    from mlflow_conformal.training.recalibrate import recalibrate as recalibrate

# Loaded on first use: MLflow takes seconds to import, and it imports this package to find the evaluator.
_MODULES = ("plots", "stats")
_NAMES_IN = {
    "alerts": ("Alert", "Notice"),
    "errors": ("InputError", "JobError"),
    "flavor": ("load_model", "log_model", "save_model"),
    "gating.decision": ("Decision",),
    "gating.gate": ("gate",),
    "gating.moves": ("rollback",),
    "model.calibration": ("reliable",),
    "model.conformal": ("ConformalModel", "evaluate"),
    "monitoring.controls": ("retire", "silence"),
    "monitoring.job": ("MonitorResult", "monitor"),
    "monitoring.status": ("history", "status"),
    "stats.metrics.evaluation": ("Report",),
    "training.calibrate_model": ("calibrate",),
    "training.recalibrate": ("recalibrate",),
}
_HOMES = {name: home for home, names in _NAMES_IN.items() for name in names}
# A type checker cannot work this list out, and goes by the imports above.
if not TYPE_CHECKING:
    __all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_MODULES, *_HOMES])
