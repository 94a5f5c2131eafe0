"""Versions that hold no model, and are known by its raw outputs or by another library's sets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Label, Vocabulary, hash_columns
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.labels import as_series, parse_target, read_truth
from mlflow_conformal.columns.values import as_numbers, find_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_layout import (
    TOP,
    TOP_CLASSES,
    VECTOR,
    find_optional,
    foreign_classes,
    locate_columns,
    refuse_unused,
)
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.served import FromLog, served_columns
from mlflow_conformal.model.tabular.estimators import LOGITS_HINT, Outputs, class_columns
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.outcomes import Hashes
from mlflow_conformal.stored import Document, Stored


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


def find_outputs(
    available: Sequence[str],
    mapping: Mapping[str, str],
    classes: Sequence[Any] | None,
    *,
    logits: bool = False,
) -> Outputs:
    """Find a model's outputs among the columns of a prediction log. ``mapping`` gives their names there."""
    if logits:
        own = {name: name for name in available if as_probability(name) != name and not mapping}
        mapping = {as_probability(name): column for name, column in (own | dict(mapping)).items()}
    elif any(as_probability(name) != name for name in mapping):
        raise InputError(f"Logits must be declared as such, got the mapping {dict(mapping)}. {LOGITS_HINT}")
    vocabulary = foreign_classes(classes, available, mapping)
    found = locate_columns(vocabulary, available, mapping)
    if VECTOR in found:
        refuse_unused(mapping, [VECTOR])
        if TOP_CLASSES in found:
            raise InputError(
                f"{found[VECTOR]!r} must be in the order of --classes, so leave out {found[TOP_CLASSES]!r}."
            )
        names = class_columns("logit" if logits else "probability", vocabulary.values)
        return Outputs(names, vocabulary.values, found[VECTOR])
    if TOP in found:
        raise InputError(
            "Calibration needs the probability of every class, got only those of the top classes. Give them "
            "all; or register the top classes as sets, with --column set=COL, --alpha and --n-calibration."
        )
    wanted = ["lower", "prediction", "upper"]
    if vocabulary.values:
        wanted = [name for name in found if name.startswith("probability")]
    if not (columns := tuple(found[name] for name in wanted if name in found)):
        raise InputError(
            "Without a model, the table must have the column probability, probabilities, probability_<class> "
            f"for each class, prediction, or lower and upper; got {list(available[:12])}. Map its own names, "
            "as in --column probability=score. Sets alone give no scores: to register them as they are, give "
            "--alpha and --n-calibration."
        )
    used = [name for name in mapping if mapping[name] in columns or name.startswith("probability_")]
    refuse_unused(mapping, used or wanted)
    return Outputs(columns, vocabulary.values or None)


def as_probability(name: str) -> str:
    """Return our name for the probabilities that stand where some logits do.

    >>> [as_probability(name) for name in ("logits", "logit", "logit_cat", "lower")]
    ['probabilities', 'probability', 'probability_cat', 'lower']
    """
    return VECTOR if name == "logits" else re.sub("^logit(?=_|$)", "probability", name)


def as_logit(name: str) -> str:
    return "logits" if name == VECTOR else re.sub("^probability", "logit", name)


def named_by_labels(outputs: Outputs, X: pd.DataFrame, y: Any, positive: object) -> Outputs:
    """Name the two classes of a bare column of probabilities. It is of ``positive``, or the second."""
    if outputs.classes_ != (0, 1) or len(outputs.feature_names_in_) > 1:
        return outputs
    labels = parse_target(as_series(y, len(X), "y"), "binary")[1]
    classes = Vocabulary(tuple(pd.factorize(labels, sort=True)[1].tolist()))
    if positive is not None and classes.find(positive) == 0:
        classes = Vocabulary(classes.values[::-1])
    name = outputs.feature_names_in_[0]
    truth, values = read_truth(labels, len(X), classes)[0], as_numbers(find_column(X, name))
    if positive is None and np.nanmean(values[truth == 1]) < np.nanmean(values[truth == 0]):
        raise InputError(
            f"{name!r} is taken as the probability of {classes.values[1]!r}, but is lower among the rows of "
            f"that class. Name the class that it is of, as in --positive {classes.values[0]}."
        )
    return replace(outputs, classes_=classes.values)


@dataclass(frozen=True)
class ForeignSets:
    """``columns`` maps our names for the sets to the log's. ``reference`` is of the rows first given."""

    reference: Reference
    classes: tuple[Label, ...]
    columns: Mapping[str, str]
    target: str

    def log(self, available: Sequence[str], mapping: Mapping[str, str]) -> FromLog:
        """Return how to read a later log, whose own ``mapping`` of the sets comes first."""
        reference = self.reference
        found = sets_log(
            available, mapping or self.columns, self.classes, reference.alpha, reference.n_calibration
        )
        return replace(found, reference=reference, registered_target=self.target)


class _ForeignSets(Stored, of=ForeignSets):
    reference: model_schema.Reference
    classes: tuple[Any, ...]
    columns: dict[str, str]
    target: str


FOREIGN_SETS: Document[ForeignSets] = Document(_ForeignSets)


def sets_log(
    available: Sequence[str],
    mapping: Mapping[str, str],
    classes: Sequence[Any] | None,
    alpha: float | None,
    n_calibration: int,
) -> FromLog:
    """Return how to read a log's sets, and nothing else of it."""
    vocabulary = foreign_classes(classes, available, mapping)
    found = locate_columns(vocabulary, available, mapping)
    if not (columns := {ours: theirs for ours, theirs in found.items() if _holds_sets(ours)}):
        raise InputError(
            "n_calibration is for another library's sets, so the table must have the column set, or "
            f"set_<class> for each class; got {list(available[:12])}. Map it, as in --column set=labels, or "
            "leave out --n-calibration."
        )
    refuse_unused(mapping, columns)
    held, classes = list(columns.values()), vocabulary.values
    return served_columns(None, held, columns, alpha=alpha, n_calibration=n_calibration, classes=classes)


def _holds_sets(name: str) -> bool:
    return name == "set" or (name.startswith("set_") and name != "set_size")
