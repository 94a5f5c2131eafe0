"""From a base model's output to the estimate that is scored, and whether that is the model's own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular import estimators
from mlflow_conformal.model.tabular.input_schema import Axes, Schema, embed
from mlflow_conformal.model.tabular.libraries import fitted_inputs
from mlflow_conformal.stats.conformal.recalibration import Recalibrator
from mlflow_conformal.stats.conformal.scores import (
    Band,
    Difficulty,
    Penalty,
    both_classes,
    class_forecast,
    class_scores,
    least_class_thresholds,
)
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.outcomes import (
    COVERAGE,
    UNKNOWN_CLASS,
    Bools,
    Floats,
    Ints,
    PredictionSets,
    Promise,
)

RowEstimates: TypeAlias = Floats | Band
CLASS_SCORES = ("lac", "aps", "raps")
ROWS_TO_CHECK = 256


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


def check_faithful(base: BaseModel, rows: pd.DataFrame, may_give_quantiles: bool) -> None:
    """Try the model on some calibration rows."""
    if not len(rows):
        return
    answer = base.answer(rows)
    if base.logits:
        estimators.check_logits(base.model, answer.features, len(rows))
    elif base.n_classes:
        base.decisions(answer)
    elif not may_give_quantiles and estimators.values(base.model, answer.features, rows.index).shape[1] == 3:
        raise InputError(
            "A regressor must give one value for each row, got 3. Calibrate one model for each target. If "
            f"they are a low, a middle and a high quantile, pass score='cqr'. {estimators.LOGITS_HINT}"
        )
    given = base.schema.select(rows)
    for column in base.schema.columns[: base.schema.n_features]:
        values = given[column.name]
        if column.dtype == "any":
            as_text = _output_with(base, answer, values.map(str, na_action="ignore"))
            faithful = as_text is not None and np.allclose(as_text, answer.output)
        elif values.dtype == object and column.kind in ("number", "boolean") and not column.shape:
            as_given = _output_with(base, answer, values)
            faithful = as_given is None or np.allclose(as_given, answer.output, atol=1e-6)
        else:
            continue
        if not faithful:
            raise InputError(
                f"The model's answer depends on the Python type of the cells of {column.name!r}, such as "
                f"{next(iter(values.dropna()), None)!r:.60}, which a request or a file would not keep. "
                "Make the column text or numbers, and fit the model on that."
            )


def _output_with(base: BaseModel, answer: Answer, values: pd.Series) -> Floats | None:
    """Return the output with one column replaced; None if the model refuses that."""
    inputs = answer.inputs.assign(**{str(values.name): values.array})
    try:
        return base.output(base.schema.features(inputs), inputs.index)
    except InputError:
        return None


@dataclass(frozen=True)
class RecalibrationReport:
    """Under ``auto``, ``method`` is the winner, or "none". ``flipped`` counts the changed decisions."""

    method: str
    before: Summary
    after: Summary
    flipped: int

    def table(self) -> list[dict[str, Any]]:
        """Return one row of figures for before, and one for after."""
        from mlflow_conformal.stats.metrics.reliability import calibration_error, probability_curve

        return [
            {
                "stage": stage,
                "method": method,
                "rows": summary.labels.labelled,
                "brier": summary.brier.mean,
                "ece": calibration_error(probability_curve(summary.confidence)),
                "log_loss": summary.log_loss.mean,
                "accuracy": summary.accuracy,
                "flipped": flipped,
            }
            for stage, method, summary, flipped in (
                ("before", "none", self.before, 0),
                ("after", self.method, self.after, self.flipped),
            )
        ]
