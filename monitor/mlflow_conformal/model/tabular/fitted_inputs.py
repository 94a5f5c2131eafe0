"""What a fitted model records about the columns that it was fitted on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import pandas as pd

from mlflow_conformal.model.tabular.libraries import is_catboost, last_step, lightgbm_booster, xgboost_booster

Levels: TypeAlias = pd.Index
# What a model is given in place of a table: the cells of its one column, or a dictionary for each row.
Form: TypeAlias = Literal["series", "list", "array", "records"]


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
    if is_catboost(model):
        return _of_catboost(model)
    first = _first_step(model)
    if hasattr(first, "build_analyzer"):
        return FittedInputs(count=1, form="series")
    if type(first).__name__ == "DictVectorizer":
        return FittedInputs(form="records")
    if first is not model and is_catboost(first):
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
    if positions and hasattr(booster, "get_categories"):
        exported = booster.get_categories(export_to_arrow=True)
        recorded = (
            dict(enumerate(levels for _, levels in exported.to_arrow())) if not exported.empty() else {}
        )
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
