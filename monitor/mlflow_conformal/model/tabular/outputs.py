"""A stand-in for a model that cannot be loaded: its inputs are the real model's outputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Label, Vocabulary
from mlflow_conformal.columns.labels import as_series, parse_target, read_truth
from mlflow_conformal.columns.lookup import find_column
from mlflow_conformal.columns.values import as_numbers, refuse_rows
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.log_layout import (
    TOP,
    TOP_CLASSES,
    VECTOR,
    foreign_classes,
    locate_columns,
    refuse_unused,
    task_of,
)
from mlflow_conformal.model.packed_probabilities import rounding, whole_vectors
from mlflow_conformal.model.tabular.estimators import LOGITS_HINT, checked_probabilities
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.conformal.scores import both_classes


@dataclass(frozen=True)
class Outputs:
    """``feature_names_in_`` are the columns that hold the outputs.

    Those are the probability of the last of two ``classes_``, or of each; or else a prediction, two bounds,
    or a prediction between two bounds. ``packed`` is the one column that calibration's rows hold those in.
    """

    feature_names_in_: tuple[str, ...]
    classes_: tuple[Label, ...] | None = None
    packed: str | None = None

    gives_quantiles = True

    @property
    def roles(self) -> tuple[str, ...]:
        """Our name for each of the columns."""
        count = len(self.feature_names_in_)
        if self.classes_:
            return ("probability",) if count == 1 else _class_columns("probability", self.classes_)
        return (("prediction",), ("lower", "upper"), ("lower", "prediction", "upper"))[count - 1]

    def decision_function(self, X: Any) -> Floats:
        """Return the outputs as they are, for a table of logits."""
        return self._values(X)

    def predict(self, X: Any) -> Floats:
        values = self._values(X)
        return np.insert(values, 1, values.mean(axis=1), axis=1) if values.shape[1] == 2 else values

    def predict_proba(self, X: Any) -> Floats:
        values = self._values(X)
        values = both_classes(values[:, 0]) if values.shape[1] == 1 else values
        values = checked_probabilities(values, X.index, "The table", rounding(values))
        shares: Floats = values / values.sum(axis=1, keepdims=True)
        return shares

    def unpack(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with a column for each class in place of the ``packed`` one."""
        if self.packed is None or self.classes_ is None:
            return X
        cells = find_column(X, self.packed)
        values = whole_vectors(cells, Vocabulary(self.classes_), range(len(self.classes_)))
        if len(self.feature_names_in_) == 1:
            values = values[:, 1:]
        unpacked = pd.DataFrame(values, X.index, list(self.feature_names_in_))
        return pd.concat([unpacked, X.drop(columns=[cells.name, *unpacked], errors="ignore")], axis=1)

    def _values(self, X: pd.DataFrame) -> Floats:
        values: Floats = X.to_numpy(np.float64, na_value=np.nan)
        for at, name in enumerate(X):
            bad = ~np.isfinite(values[:, at])
            refuse_rows(bad, X[name], "a finite number in every row", "Leave out rows that have no output.")
        return values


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
    found = locate_columns(task_of(vocabulary), vocabulary, available, mapping, by=())
    if VECTOR in found:
        refuse_unused(mapping, [VECTOR])
        if TOP_CLASSES in found:
            raise InputError(
                f"{found[VECTOR]!r} must be in the order of --classes, so leave out {found[TOP_CLASSES]!r}."
            )
        names = _class_columns("logit" if logits else "probability", vocabulary.values)
        return Outputs(names, vocabulary.values, found[VECTOR])
    if TOP in found:
        raise InputError(
            "Calibration needs the probability of every class, got only those of the top classes. Give them "
            "all; or register the top classes as sets, with --column set=COL, --alpha and --n-calibration."
        )
    wanted = (
        [name for name in found if name.startswith("probability")]
        if vocabulary.values
        else ["lower", "prediction", "upper"]
    )
    if not (columns := tuple(found[name] for name in wanted if name in found)):
        raise InputError(
            "Without a model, the table must have the column probability, probabilities, probability_<class> "
            f"for each class, prediction, or lower and upper; got {list(available[:12])}. Map its own names, "
            "as in --column probability=score. Sets alone give no scores: to register them as they are, give "
            "--alpha and --n-calibration."
        )
    refuse_unused(
        mapping,
        [name for name in mapping if mapping[name] in columns or name.startswith("probability_")] or wanted,
    )
    return Outputs(columns, vocabulary.values or None)


def as_probability(name: str) -> str:
    """Return our name for the probabilities that stand where some logits do.

    >>> [as_probability(name) for name in ("logits", "logit", "logit_cat", "lower")]
    ['probabilities', 'probability', 'probability_cat', 'lower']
    """
    return VECTOR if name == "logits" else re.sub("^logit(?=_|$)", "probability", name)


def as_logit(name: str) -> str:
    return "logits" if name == VECTOR else re.sub("^probability", "logit", name)


def _class_columns(kind: str, classes: tuple[Label, ...]) -> tuple[str, ...]:
    return tuple(f"{kind}_{name}" for name in Vocabulary(classes).names)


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
