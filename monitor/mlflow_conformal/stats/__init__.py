"""Statistics: arrays in, numbers out. Only the names in ``__all__`` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow_conformal.stats.alarms.alarm_state import coverage_alarm
    from mlflow_conformal.stats.conformal.quantile import conformal_quantile

__all__ = ["conformal_quantile", "coverage_alarm"]

# Loaded on first use, so that importing one small module here does not import SciPy.
_HOMES = {"conformal_quantile": "conformal.quantile", "coverage_alarm": "alarms.alarm_state"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
