"""Predictions as the columns of a ledger's file, and a ledger as the source of predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.hashes import with_last_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.thresholds import Cutoffs, KernelCutoffs, Mondrian, Weighted
from mlflow_conformal.stats.arrays import Bools, Hashes
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.outcomes import PredictionSets
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.stored import Document, Stored

# The stored name of each array. None may change.
_BAND = {"point": "prediction", "low": "band_low", "high": "band_high", "scale": "band_scale"}
_CUTOFFS = {"by_row": "group", "offset": "threshold_offset", "scale": "threshold_scale"}
_SERVED = {
    "probabilities": "served_probabilities",
    "sets": "served_set",
    "point": "served_prediction",
    "lower": "served_lower",
    "upper": "served_upper",
}
_PROBABILITIES, _HAS_CUTOFFS, _FLAG, _SERVED_FLAG = "probabilities", "has_threshold", "is_", "served_is_"


class _Description(Stored):
    reference: model_schema.Reference
    classes: tuple[Any, ...]


# What a job that brings no rows needs to know of those in the ledger.
DESCRIPTION: Document[dict[str, Any]] = Document(_Description)


def as_columns(predictions: Predictions) -> dict[str, pa.Array]:
    """Return all that can differ from row to row, and no feature."""
    if isinstance(predictions.cutoffs, KernelCutoffs):
        # The kernel's thresholds need the features, so its answers are kept as a log would hold them.
        forecast = predictions.forecast()
        predictions = replace(predictions, logged=forecast, estimate=None, cutoffs=None, flags={})
    estimate, logged = predictions.estimate, predictions.logged
    arrays = {
        **(_arrays(estimate, _BAND) if isinstance(estimate, Band) else {_PROBABILITIES: estimate}),
        **_arrays(predictions.cutoffs, _CUTOFFS),
        **_arrays(logged, _SERVED),
        **{f"{_FLAG}{flag}": marked for flag, marked in predictions.flags.items()},
        **{f"{_SERVED_FLAG}{flag}": marked for flag, marked in (logged.flags if logged else {}).items()},
        _HAS_CUTOFFS: predictions.cutoffs and np.ones(predictions.rows, bool),
    }
    return {
        name: pa.FixedSizeListArray.from_arrays(each.ravel(), each.shape[1])
        if each.ndim == 2
        else pa.array(each)
        for name, each in arrays.items()
        if isinstance(each, np.ndarray)
    }


def _arrays(holder: object, stored_names: Mapping[str, str]) -> dict[str, Any]:
    return {stored: getattr(holder, name, None) for name, stored in stored_names.items()}


@dataclass(frozen=True, eq=False)
class FromLedger:
    """A ``PredictionSource`` of kept rows. Those of one table are asked for by their position in it."""

    reference: Reference
    calibration: Calibration | None
    classes: Vocabulary
    arrays: Mapping[str, Any] = field(default_factory=dict)

    has_features = may_mix_versions = False
    knows_calibration_rows = True
    notes = ()

    @property
    def inputs(self) -> Mapping[str, Kind]:
        return {}

    def holding(self, table: pa.Table) -> "FromLedger":
        def as_array(column: pa.Array) -> Any:
            if pa.types.is_fixed_size_list(column.type):
                return as_array(column.flatten()).reshape(len(column), -1)
            return column.to_numpy(zero_copy_only=False)

        return replace(
            self, arrays={name: as_array(table[name].combine_chunks()) for name in table.column_names}
        )

    def predict(self, rows: pd.DataFrame) -> Predictions:
        arrays, spec = {name: each[rows.index] for name, each in self.arrays.items()}, self.calibration

        def found(stored_names: Mapping[str, str]) -> dict[str, Any]:
            return {name: arrays[stored] for name, stored in stored_names.items() if stored in arrays}

        def flags(prefix: str) -> Any:
            return {
                name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)
            }

        band, served, task = found(_BAND), found(_SERVED), self.reference.task
        if band and spec:
            band |= {"floor": spec.scorer.floor, "ceiling": spec.scorer.ceiling}
        return Predictions(
            rows=len(rows),
            classes=self.classes,
            score=spec.score if spec else None,
            rule=spec.rule if spec else None,
            estimate=Band(band.pop("point", None), **band) if band else arrays.get(_PROBABILITIES),
            cutoffs=_cutoffs(spec, found(_CUTOFFS)) if spec and _HAS_CUTOFFS in arrays else None,
            logged=PredictionSets(task, self.reference.alpha, **served, flags=flags(_SERVED_FLAG))
            if served
            else None,
            flags=flags(_FLAG),
            penalty=spec.scorer.penalty if spec else None,
        )

    def require_adaptable(self) -> None:
        if self.calibration is None:
            raise InputError("adapt needs a model's calibration scores, and this one has none. Leave it out.")
        self.calibration.require_adaptable()

    def row_hashes(self, rows: pd.DataFrame) -> Hashes:
        hashes: Hashes = self.arrays["row_hash"][rows.index]
        return hashes

    def identify(self, rows: pd.DataFrame, labels: Hashes) -> tuple[Hashes, Bools]:
        hashes = self.row_hashes(rows)
        if self.calibration is None:
            return hashes, np.zeros(len(rows), bool)
        return hashes, self.calibration.rare_rows.first_matches(with_last_column(hashes, labels))


def _cutoffs(spec: Calibration, of_rows: Mapping[str, Any]) -> Cutoffs:
    method = spec.thresholds
    assert not isinstance(method, Weighted)
    if isinstance(method, Mondrian):
        no_rows = pd.DataFrame({name: [] for name in method.columns})
        return replace(method.cutoffs(spec.schema, no_rows, spec.alpha), **of_rows)
    return Cutoffs(method, spec.alpha, np.array([spec.threshold()]), **of_rows)
