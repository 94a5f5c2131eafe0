"""The ``conformal`` evaluator of ``mlflow.models.evaluate``.

MLflow loads this module for everybody's evaluations, so it imports nothing heavy until a model is ours.
"""

from typing import Any

_LOADER = "mlflow_conformal.flavor"


class ConformalEvaluator:
    @classmethod
    def can_evaluate(cls, *, model_type: str | None, **unused: Any) -> bool:
        return model_type in ("classifier", "regressor")

    def evaluate(
        self,
        *,
        dataset: Any,
        run_id: str,
        evaluator_config: dict[str, Any],
        model: Any = None,
        model_id: str | None = None,
        **unused: Any,
    ) -> Any:
        """Log a conformal model's metrics and pictures. For any other model, do nothing."""
        flavors = getattr(getattr(model, "metadata", None), "flavors", None) or {}
        if flavors.get("python_function", {}).get("loader_module") != _LOADER:
            return None
        from mlflow_conformal.store.versions import log_evaluation

        return log_evaluation(model, dataset, run_id=run_id, config=evaluator_config, model_id=model_id)
