"""What a fitted model says of itself, in each library's own way: its kind, objective and classes."""

import json
import sys
from typing import Any

import numpy as np

from mlflow_conformal.columns.categories import Label, plain
from mlflow_conformal.errors import InputError


def is_a(model: Any, library: str, name: str) -> bool:
    # A library that was never imported has made no model, so it need not be imported to ask.
    return isinstance(model, getattr(sys.modules.get(library), name, ()))


def xgboost_booster(model: Any) -> Any:
    if is_a(model, "xgboost", "XGBModel"):
        return model.get_booster()
    return model if is_a(model, "xgboost", "Booster") else None


def lightgbm_booster(model: Any) -> Any:
    if is_a(model, "lightgbm", "LGBMModel"):
        return model.booster_
    return model if is_a(model, "lightgbm", "Booster") else None


def is_catboost(model: Any) -> bool:
    return is_a(model, "catboost", "CatBoost")


def last_step(model: Any) -> Any:
    """Return the part of a pipeline or a search that gives its answers."""
    inner = (
        steps[-1][1] if (steps := getattr(model, "steps", None)) else getattr(model, "best_estimator_", None)
    )
    is_stock = type(model).__module__.startswith("sklearn.")
    return last_step(inner) if inner is not None and is_stock else model


def objective(model: Any) -> str:
    """Return the objective of a boosted model, in its library's words; nothing for another model."""
    model = last_step(model)
    if (booster := xgboost_booster(model)) is not None:
        return str(json.loads(booster.save_config())["learner"]["objective"]["name"])
    if (booster := lightgbm_booster(model)) is not None:
        return str(booster.params.get("objective", ""))
    return str(model.get_all_params().get("loss_function", "")) if is_catboost(model) else ""


def gives_quantiles(model: Any) -> bool:
    """Whether a model records that its several outputs are quantiles of one target."""
    said = objective(model).startswith(("reg:quantileerror", "MultiQuantile"))
    return said or getattr(model, "gives_quantiles", False) is True


def gives_a_probability(model: Any) -> bool:
    """Whether a Booster's objective suits two classes as well as a share."""
    is_booster = is_a(model, "xgboost", "Booster") or is_a(model, "lightgbm", "Booster")
    return is_booster and objective(model) in ("reg:logistic", "cross_entropy", "xentropy")


def check_fitted(model: Any) -> None:
    kind = type(model).__name__
    if is_a(model, "torch.nn", "Module") and not hasattr(model, "predict"):
        raise InputError(
            f"A PyTorch model must be given by its URI, got a {kind}. Log it with mlflow.pytorch.log_model."
        )
    if is_catboost(model) and not model.is_fitted():
        raise InputError(f"model must be fitted, got an unfitted {kind}. Fit it on other rows.")
    if not (hasattr(model, "predict") or hasattr(model, "predict_proba")):
        raise InputError(f"model must have predict, or predict_proba and classes_, got a {kind}.")
    if type(model).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm") and hasattr(
        model, "fit"
    ):
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(model)
        except NotFittedError:
            raise InputError(f"model must be fitted, got an unfitted {kind}. Fit it on other rows.") from None


def own_classes(model: Any, logits: bool = False) -> tuple[Label, ...] | None:
    """Return the label of each column of a classifier's probabilities; None if the model names none."""
    if is_a(model, "xgboost", "Booster"):
        learner = json.loads(model.save_config())["learner"]
        return _numbered(learner["objective"]["name"], int(learner["learner_model_param"]["num_class"]))
    if is_a(model, "lightgbm", "Booster"):
        return _numbered(
            model.dump_model(num_iteration=1).get("objective", ""), model.num_model_per_iteration()
        )
    # CatBoost's regressors have an empty list of classes.
    if (classes := getattr(model, "classes_", None)) is None or not len(classes):
        return None
    if not (hasattr(model, "predict_proba") or is_catboost(model) or logits):
        scored = ', or pass outputs="logits" to use its decision_function' * hasattr(
            model, "decision_function"
        )
        raise InputError(
            f"A classifier must have predict_proba, and this {type(model).__name__} has none. "
            f"Wrap it in sklearn.calibration.CalibratedClassifierCV{scored}."
        )
    return as_labels(classes)


def as_labels(classes: Any) -> tuple[Label, ...]:
    values = [plain(each) for each in classes]
    if any(isinstance(each, np.ndarray | list) for each in values):
        raise InputError("model must have one target, got several. Calibrate one model for each.")
    return tuple(each if isinstance(each, Label) else str(each) for each in values)


def _numbered(objective: str, count: int) -> tuple[int, ...] | None:
    if objective == "binary:hinge":
        raise InputError(
            "A classifier must give probabilities, and binary:hinge does not. Use binary:logistic."
        )
    if objective.startswith("binary"):
        return (0, 1)
    return tuple(range(count)) if objective.startswith("multi") else None
