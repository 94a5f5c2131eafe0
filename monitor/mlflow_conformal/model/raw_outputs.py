"""The raw outputs behind a version, where a table has them under other names or in one column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.hashes import hash_columns
from mlflow_conformal.columns.lookup import find_column
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_layout import VECTOR, find_optional
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.tabular.outputs import as_logit, as_probability
from mlflow_conformal.stats.arrays import Hashes


@dataclass(frozen=True)
class FromOutputs(FromModel):
    """``columns`` maps the version's inputs to the table's, and ``packed`` is the one that holds them all."""

    columns: Mapping[str, str] = field(default_factory=dict)
    packed: str | None = None

    has_features = False

    @classmethod
    def found(
        cls, model: ConformalModel, available: Sequence[str], mapping: Mapping[str, str]
    ) -> "FromOutputs | None":
        """Return None unless the table and its ``mapping`` are of the outputs behind the version."""
        outputs, given = model.base, {as_probability(name): column for name, column in mapping.items()}
        is_logits = model.spec.options["outputs"] == "logits"

        def find(role: str, remembered: str | None) -> str | None:
            """Look for the column that is mapped, else for the version's own, else for one of our name."""
            own_name = as_logit(role) if is_logits else role
            names = [given[role]] if role in given else filter(None, (remembered, own_name))
            return next(filter(None, (find_optional(name, available, {}) for name in names)), None)

        roles = dict(zip(outputs.roles, outputs.feature_names_in_, strict=True))
        groups = {name: find(name, name) or name for name in model.spec.by}
        columns = {own: found for role, own in roles.items() if (found := find(role, own))}
        if len(columns) == len(roles) and set(given) <= {*roles, *groups}:
            return cls(model, columns=columns | groups)
        # A single logit is not the second of two.
        is_packable = outputs.classes_ and (len(roles) > 1 or not is_logits)
        packed = find(VECTOR, outputs.packed) if is_packable else None
        return (
            cls(model, columns=groups, packed=packed) if packed and set(given) <= {VECTOR, *groups} else None
        )

    @property
    def inputs(self) -> Mapping[str, Kind]:
        kinds = {theirs: self.calibration.inputs[own] for own, theirs in self.columns.items()}
        return {**kinds, self.packed: "text"} if self.packed else kinds

    def features(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with the version's own inputs beside their other columns."""
        renamed = rows.assign(**{own: find_column(rows, theirs) for own, theirs in self.columns.items()})
        unpacked: pd.DataFrame = replace(self.model.base, packed=self.packed).unpack(renamed)
        return unpacked

    def predict(self, rows: pd.DataFrame) -> Predictions:
        return super().predict(self.features(rows))

    def row_hashes(self, rows: pd.DataFrame) -> Hashes:
        features = self.features(rows)
        if self.packed and self.calibration.task == "binary":
            # As in a served log, which holds the positive class alone.
            own = self.model.base.feature_names_in_
            positive = features[own[self.calibration.positive_column] if own[1:] else own[0]]
            return hash_columns([positive.to_numpy()], len(rows))
        return super().row_hashes(features)
