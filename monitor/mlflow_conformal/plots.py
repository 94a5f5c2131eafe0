"""The pictures that ``train`` logs. Each function returns a matplotlib Figure."""

from mlflow_conformal.report.training_plots import (
    class_balance,
    feature_importance,
    reliability,
    reliability_before_after,
    scores,
    sorted_predictions,
    width_against_probability,
    width_histogram,
)

__all__ = [
    "class_balance",
    "feature_importance",
    "reliability",
    "reliability_before_after",
    "scores",
    "sorted_predictions",
    "width_against_probability",
    "width_histogram",
]
