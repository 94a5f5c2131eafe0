"""From a base model's output to the estimate that is scored: probabilities, or a band."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular import estimators
from mlflow_conformal.model.tabular.embedding import Axes, embed
from mlflow_conformal.model.tabular.fitted_inputs import fitted_inputs
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.stats.arrays import Bools, Floats, Ints
from mlflow_conformal.stats.conformal.difficulty import Difficulty
from mlflow_conformal.stats.conformal.recalibration import Recalibrator
from mlflow_conformal.stats.conformal.scores import (
    Band,
    Penalty,
    both_classes,
    class_forecast,
    class_scores,
    least_class_thresholds,
)
from mlflow_conformal.stats.outcomes import UNKNOWN_CLASS, PredictionSets
from mlflow_conformal.stats.promise import COVERAGE, Promise

RowEstimates: TypeAlias = Floats | Band
CLASS_SCORES = ("lac", "aps", "raps")


@dataclass(frozen=True)
class Answer:
    """What a base model said. ``inputs`` are the restored rows, and ``features`` what it was given."""

    inputs: pd.DataFrame
    features: Any
    output: Floats
    unseen: Bools


@dataclass(frozen=True, eq=False)
class BaseModel:
    """A fitted model, with how to call it. ``positive`` is the place of a binary model's positive class."""

    model: Any
    pair: tuple[Any, Any] | None
    schema: Schema
    n_classes: int
    positive: int
    logits: bool

    def answer(self, X: Any) -> Answer:
        """Give the model each unseen category too, but where it is known or found to refuse one."""
        sure, unsure = self._takes_new
        inputs, unseen = self.schema.restore(X, sure | unsure)
        try:
            features = self.schema.features(inputs)
            return Answer(inputs, features, self.output(features, inputs.index), unseen)
        except InputError:
            if not (unsure and unseen.any()):
                raise
        inputs, _ = self.schema.restore(X, sure)
        features = self.schema.features(inputs)
        return Answer(inputs, features, self.output(features, inputs.index), unseen)

    @cached_property
    def _takes_new(self) -> tuple[set[str], set[str]]:
        """The columns whose unseen values are handed over, and the pandas categories where that is tried."""
        sure: set[str] = set()
        unsure: set[str] = set()
        fitted = fitted_inputs(self.model)
        for at, column in enumerate(self.schema.columns[: self.schema.n_features]):
            is_category = column.dtype == "category"
            known = at in fitted.labelled or fitted.takes_new.get(column.name)
            if known or (known is None and not is_category):
                sure.add(column.name)
            elif known is None and not fitted.reads_codes:
                unsure.add(column.name)
        return sure, unsure

    def output(self, features: Any, index: pd.Index) -> Floats:
        """Return (n, classes) probabilities, with the positive one of two last.

        A regressor gives (n, 1) predictions, or (n, 3) with a low and a high quantile on either side.
        """
        if not len(index):
            return np.empty((0, self.n_classes or 3))
        if not self.n_classes:
            return self._values(features, index)
        probabilities = estimators.probabilities(self.model, features, index, self.n_classes, self.logits)
        return both_classes(probabilities[:, self.positive]) if self.n_classes == 2 else probabilities

    def _values(self, features: Any, index: pd.Index) -> Floats:
        output = estimators.values(self.model, features, index)
        if output.shape[1] not in (1, 3):
            raise InputError(
                f"A regressor must give one value for each row, or three quantiles, got {output.shape[1]}. "
                "Calibrate one model for each target; for probabilities, pass classes. "
                + estimators.LOGITS_HINT
            )
        if output.shape[1] == 3:
            output = np.sort(output, axis=1)
        if self.pair is None:
            return output
        low, high = (estimators.values(each, features, index) for each in self.pair)
        if low.shape[1] != 1 or high.shape[1] != 1:
            raise InputError("Each of quantile_models must give one value for each row, got several.")
        return np.column_stack([low, output[:, output.shape[1] // 2], high])

    def decisions(self, answer: Answer) -> Ints:
        """Return the column of the ``output`` whose class the model picks for each row."""
        output, flipped = answer.output, self.n_classes == 2 and not self.positive
        if (picked := estimators.decisions(self.model, answer.features, len(output))) is not None:
            return 1 - picked if flipped else picked
        # A tie goes to the model's own first class.
        return (output[:, 1] >= 0.5).astype(np.int64) if flipped else likeliest(output)


def likeliest(probabilities: Floats) -> Ints:
    if probabilities.shape[1] == 2:
        return (probabilities[:, 1] > 0.5).astype(np.int64)
    places: Ints = probabilities.argmax(axis=1)
    return places


@dataclass(frozen=True)
class Scorer:
    """A score, with whatever was fitted for it on rows of its own."""

    score: str
    recalibrator: Recalibrator | None = None
    difficulty: Difficulty | None = None
    axes: Axes = ()
    penalty: Penalty | None = None
    floor: float | None = None
    ceiling: float | None = None
    promise: Promise = COVERAGE

    @property
    def is_signed(self) -> bool:
        """Whether a score may be below zero."""
        return self.score == "cqr" or bool(self.promise.side)

    @property
    def clips(self) -> bool:
        return (self.floor, self.ceiling) != (None, None)

    def band(self, point: Floats | None, low: Floats, high: Floats, scale: Floats | float = 1.0) -> Band:
        return Band(point, low, high, scale, self.floor, self.ceiling, self.promise.side)

    def estimate(self, output: Floats, schema: Schema, inputs: pd.DataFrame) -> RowEstimates:
        if self.score in CLASS_SCORES:
            return output if self.recalibrator is None else self.recalibrator.apply(output)
        point = np.ascontiguousarray(output[:, output.shape[1] // 2])
        if self.score == "cqr":
            return self.band(point, output[:, 0], output[:, -1])
        if self.difficulty is None:
            return self.band(point, point, point)
        features = np.vstack([embed(schema, self.axes, inputs).T, point]).T
        return self.band(point, point, point, self.difficulty.scale(features))

    def scores(self, estimate: RowEstimates, truth: Floats) -> Floats:
        """Return the scores of labelled rows."""
        if isinstance(estimate, Band):
            scores = estimate.covering_scores(truth)
            # A prediction below the floor covers a label on the floor without any width.
            return np.maximum(scores, scores[scores > -np.inf].min(initial=0.0) if self.is_signed else 0.0)
        labels = self.scored_classes(estimate, truth)
        return class_scores(estimate, self.score, self.penalty)[np.arange(len(truth)), labels]

    def scored_classes(self, estimate: RowEstimates, truth: Floats) -> Ints:
        """Return the class whose score is each row's: its label, or the one to act on; -1 for none."""
        if isinstance(estimate, Band):
            return np.full(len(truth), -1)
        if self.promise.is_quantile:
            return np.nan_to_num(truth, nan=UNKNOWN_CLASS).astype(np.int64)
        return np.asarray(self.promise.candidates(estimate).argmax(axis=1))

    def least_thresholds(self, estimate: RowEstimates, truth: Floats) -> Floats:
        """Return the least threshold at which ``forecast`` holds each row's label, or scored class."""
        if isinstance(estimate, Band):
            return estimate.least_thresholds(truth)
        labels = self.scored_classes(estimate, truth)
        return np.where(
            labels < 0, np.inf, least_class_thresholds(estimate, self.score, labels, self.penalty)
        )

    def forecast(self, estimate: RowEstimates, thresholds: Floats, alpha: float) -> PredictionSets:
        """Return the sets or intervals at thresholds that broadcast to (rows, classes)."""
        if isinstance(estimate, Band):
            return estimate.forecast(thresholds[:, 0], alpha)
        return class_forecast(estimate, self.score, thresholds, alpha, self.penalty, self.promise)
