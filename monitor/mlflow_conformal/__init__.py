"""Conformal prediction for MLflow: log calibration scores, monitor coverage, gate promotions.

The names in ``__all__`` are the public interface. Every other module and name is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlflow_conformal.alerts import Alert, Notice
from mlflow_conformal.errors import InputError, JobError

if TYPE_CHECKING:
    from mlflow_conformal import plots, stats
    from mlflow_conformal.flavor import load_model, log_model, save_model
    from mlflow_conformal.gating.gate import Decision, gate
    from mlflow_conformal.gating.moves import rollback
    from mlflow_conformal.model.calibration import reliable
    from mlflow_conformal.model.conformal import ConformalModel, evaluate
    from mlflow_conformal.monitoring.controls import retire, silence
    from mlflow_conformal.monitoring.job import MonitorResult, monitor
    from mlflow_conformal.monitoring.status import history, status
    from mlflow_conformal.stats.metrics.evaluation import Report
    from mlflow_conformal.training.calibrate_model import calibrate
    from mlflow_conformal.training.recalibrate import recalibrate

__all__ = [
    "Alert",
    "ConformalModel",
    "Decision",
    "InputError",
    "JobError",
    "MonitorResult",
    "Notice",
    "Report",
    "calibrate",
    "evaluate",
    "gate",
    "history",
    "load_model",
    "log_model",
    "monitor",
    "plots",
    "recalibrate",
    "reliable",
    "retire",
    "rollback",
    "save_model",
    "silence",
    "stats",
    "status",
]

# Loaded on first use: MLflow takes seconds to import, and it imports this package to find the evaluator.
_HOMES = {
    "ConformalModel": "model.conformal",
    "Decision": "gating.gate",
    "MonitorResult": "monitoring.job",
    "Report": "stats.metrics.evaluation",
    "status": "monitoring.status",
    "calibrate": "training.calibrate_model",
    "evaluate": "model.conformal",
    "gate": "gating.gate",
    "history": "monitoring.status",
    "load_model": "flavor",
    "log_model": "flavor",
    "monitor": "monitoring.job",
    "recalibrate": "training.recalibrate",
    "reliable": "model.calibration",
    "retire": "monitoring.controls",
    "rollback": "gating.moves",
    "save_model": "flavor",
    "silence": "monitoring.controls",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
