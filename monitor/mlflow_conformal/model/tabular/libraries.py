"""What a fitted model says of itself, in each library's own way: its kind, objective, classes and inputs."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Label, plain
from mlflow_conformal.errors import InputError

Levels: TypeAlias = pd.Index
# What a model is given in place of a table: the cells of its one column, or a dictionary for each row.
Form: TypeAlias = Literal["series", "list", "array", "records"]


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
    steps = getattr(model, "steps", None)
    inner = steps[-1][1] if steps else getattr(model, "best_estimator_", None)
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
    library = type(model).__module__.partition(".")[0]
    if library in ("sklearn", "xgboost", "lightgbm") and hasattr(model, "fit"):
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


@dataclass(frozen=True)
class FittedInputs:
    """``coded`` holds, by position, the columns read as pandas categories, with their levels if recorded.

    ``encoded`` holds, by name, the levels of a pipeline's encoders. ``unplaced`` holds LightGBM's levels
    of every category column, in order. ``labelled`` holds the positions of CatBoost's categories and
    texts. ``takes_new`` says, by name, whether the model has an answer for a level that it never saw. One
    that ``reads_codes`` of pandas categories has none but that for a blank.
    """

    names: tuple[str, ...] = ()
    count: int | None = None
    coded: Mapping[int, Levels | None] = field(default_factory=dict)
    encoded: Mapping[str, Levels] = field(default_factory=dict)
    unplaced: tuple[Levels, ...] = ()
    labelled: tuple[int, ...] = ()
    takes_new: Mapping[str, bool] = field(default_factory=dict)
    reads_codes: bool = False
    form: Form | None = None

    def coded_levels(self, features: pd.DataFrame) -> Mapping[int, Levels | None]:
        typed = [at for at, dtype in enumerate(features.dtypes) if dtype.kind == "O"]
        for positions in (typed, sorted({*typed, *self.coded}), sorted(self.coded)):
            if self.unplaced and len(positions) == len(self.unplaced):
                return dict(zip(positions, self.unplaced, strict=True))
        return {at: levels for at, levels in self.coded.items() if not self.unplaced}


def fitted_inputs(model: Any) -> FittedInputs:
    if (booster := xgboost_booster(model)) is not None:
        return _of_xgboost(booster)
    if (booster := lightgbm_booster(model)) is not None:
        return _of_lightgbm(booster)
    first = _first_step(model)
    if hasattr(first, "build_analyzer"):
        return FittedInputs(count=1, form="series")
    if type(first).__name__ == "DictVectorizer":
        return FittedInputs(form="records")
    if is_catboost(first):
        return _of_catboost(first)
    names = tuple(map(str, getattr(model, "feature_names_in_", ())))
    # The trees that ``train`` fits keep the levels of their categories.
    own = getattr(getattr(model, "encoding", None), "levels", {})
    encoded = {name: pd.Index(levels) for name, levels in own.items()}
    takes_new: dict[str, bool] = {}
    for name, levels, strict in _encoders(model, names):
        encoded[name], takes_new[name] = levels, takes_new.get(name, True) and not strict
    last = last_step(model)
    return FittedInputs(
        names,
        getattr(model, "n_features_in_", None),
        encoded=encoded,
        takes_new=takes_new,
        reads_codes=xgboost_booster(last) is not None or lightgbm_booster(last) is not None,
    )


def _first_step(model: Any) -> Any:
    """Return the part of a model that meets the rows."""
    for attribute in ("steps", "transformer_list"):
        if parts := getattr(model, attribute, None):
            return _first_step(parts[0][1])
    inner = getattr(model, "best_estimator_", None)
    if calibrated := getattr(model, "calibrated_classifiers_", None):
        inner = calibrated[0].estimator
    return model if inner is None else _first_step(inner)


def _of_catboost(model: Any) -> FittedInputs:
    names = tuple(model.feature_names_)
    made_up = names == tuple(map(str, range(len(names))))
    labelled = (*model.get_cat_feature_indices(), *model.get_text_feature_indices())
    takes_new = {names[at]: True for at in labelled}
    return FittedInputs(() if made_up else names, len(names), labelled=labelled, takes_new=takes_new)


def _of_xgboost(booster: Any) -> FittedInputs:
    positions = [at for at, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    recorded = {}
    if positions and not (exported := booster.get_categories(export_to_arrow=True)).empty():
        recorded = dict(enumerate(levels for _, levels in exported.to_arrow()))
    coded = {at: _xgboost_levels(recorded.get(at)) for at in positions}
    return FittedInputs(tuple(booster.feature_names or ()), booster.num_features(), coded, reads_codes=True)


def _xgboost_levels(array: Any) -> Levels | None:
    if array is None:
        return None
    # XGBoost cuts text at character counts, which garbles the levels unless all are ASCII.
    if str(array.type) == "string" and not array.buffers()[2].to_pybytes().isascii():
        return None
    return pd.Index(array.to_pandas())


def _of_lightgbm(booster: Any) -> FittedInputs:
    names = tuple(booster.feature_name())
    made_up = names == tuple(f"Column_{at}" for at in range(len(names)))
    unplaced = tuple(pd.Index(levels) for levels in booster.pandas_categorical or ())
    declared = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or ()
    coded = {at: None for at in declared if unplaced and isinstance(at, int)}
    return FittedInputs(() if made_up else names, len(names), coded, unplaced=unplaced, reads_codes=True)


def _encoders(step: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Levels, bool]]:
    """Yield the levels that an encoder in ``step`` knows of each of ``names``, and if it refuses others."""
    names = tuple(map(str, getattr(step, "feature_names_in_", names)))
    if len(categories := getattr(step, "categories_", ())) == len(names):
        for name, levels in zip(names, categories, strict=True):
            yield name, pd.Index(levels).dropna(), getattr(step, "handle_unknown", None) == "error"
    for _, inner in getattr(step, "steps", ()):
        yield from _encoders(inner, names)
        # Any other step may change the values, so that a later encoder's levels are not the input's.
        if inner not in (None, "passthrough") and type(inner).__name__ != "SimpleImputer":
            break
    for _, inner, _ in getattr(step, "transformers_", ()):
        yield from _encoders(inner, ())
    # A search keeps its winner here, and histogram gradient boosting its own encoder.
    for attribute in ("best_estimator_", "_preprocessor"):
        if (inner := getattr(step, attribute, None)) is not None:
            yield from _encoders(inner, names)
