"""What a fitted model records about the columns that it was fitted on."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pandas as pd

from mlflow_conformal.model.estimators import lightgbm_booster, xgboost_booster
from mlflow_conformal.model.vocabulary import Label, plain

Levels: TypeAlias = tuple[Label, ...]


@dataclass(frozen=True)
class FittedInputs:
    """``coded`` holds, by position, the columns read as pandas categories, with their levels if recorded.

    ``encoded`` holds, by name, the levels of a pipeline's encoders. ``unplaced`` holds LightGBM's levels
    of every category column, in order.
    """

    names: tuple[str, ...] = ()
    count: int | None = None
    coded: Mapping[int, Levels | None] = field(default_factory=dict)
    encoded: Mapping[str, Levels] = field(default_factory=dict)
    unplaced: tuple[Levels, ...] = ()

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
    names = tuple(map(str, getattr(model, "feature_names_in_", ())))
    return FittedInputs(names, getattr(model, "n_features_in_", None), encoded=dict(_encoders(model, names)))


def _of_xgboost(booster: Any) -> FittedInputs:
    coded: dict[int, Levels | None] = {
        at: None for at, kind in enumerate(booster.feature_types or ()) if kind == "c"
    }
    if coded and hasattr(booster, "get_categories"):
        # The public export garbles levels that are not ASCII, as does the stored form; those are skipped.
        stored = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"].get("model", {})
        for at, column in enumerate(stored.get("cats", {}).get("enc", ())):
            if at in coded:
                coded[at] = _xgboost_levels(column)
    return FittedInputs(tuple(booster.feature_names or ()), booster.num_features(), coded)


def _xgboost_levels(column: Mapping[str, Any]) -> Levels | None:
    values, offsets = column["values"], column.get("offsets")
    if offsets is None:
        return tuple(values) or None
    if not offsets or not all(0 <= byte < 128 for byte in values):
        return None
    return tuple(bytes(values[offsets[at] : offsets[at + 1]]).decode() for at in range(len(offsets) - 1))


def _of_lightgbm(booster: Any) -> FittedInputs:
    names = tuple(booster.feature_name())
    made_up = names == tuple(f"Column_{at}" for at in range(len(names)))
    unplaced = tuple(tuple(map(_label, levels)) for levels in booster.pandas_categorical or ())
    declared = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or ()
    coded = {at: None for at in declared if unplaced and isinstance(at, int)}
    return FittedInputs(() if made_up else names, len(names), coded, unplaced=unplaced)


def _label(level: object) -> Label:
    value = plain(level)
    return value if isinstance(value, Label) else str(value)


def _encoders(step: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Levels]]:
    """Yield the levels of each of ``names`` that an encoder inside ``step`` knows."""
    names = tuple(map(str, getattr(step, "feature_names_in_", names)))
    if len(categories := getattr(step, "categories_", ())) == len(names):
        for name, levels in zip(names, categories, strict=True):
            yield name, tuple(_label(level) for level in levels if not pd.isna(level))
    for _, inner in getattr(step, "steps", ()):
        yield from _encoders(inner, names)
    for _, inner, _ in getattr(step, "transformers_", ()):
        yield from _encoders(inner, ())
    # A search keeps its winner here, and histogram gradient boosting its own encoder.
    for attribute in ("best_estimator_", "_preprocessor"):
        if (inner := getattr(step, attribute, None)) is not None:
            yield from _encoders(inner, names)
