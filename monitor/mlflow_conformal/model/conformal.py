"""A fitted model together with its calibration, and measuring it on labelled rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits
from mlflow_conformal.columns import labels
from mlflow_conformal.columns.categories import Label, Vocabulary, join_lookalikes
from mlflow_conformal.columns.lists import set_cells
from mlflow_conformal.columns.values import as_frame, find_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions, score
from mlflow_conformal.model.scoring import Answer, BaseModel, likeliest
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.model.thresholds import CALIBRATED, Cutoffs, Threshold
from mlflow_conformal.stats.conformal.recalibration import venn_abers_pair
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import Reference, Summary, summarise
from mlflow_conformal.stats.outcomes import Groups, Hashes, PredictionSets, Task
from mlflow_conformal.text import Displayed

if TYPE_CHECKING:
    from mlflow_conformal.flavor.answer_log import PredictionLog

PREDICTION_ID = "prediction_id"


@dataclass(frozen=True, eq=False, repr=False)
class ConformalModel(Displayed):
    """Gives sets or intervals that hold the label with probability ``1 - alpha`` or more.

    That holds on average over rows, while they are exchangeable with the calibration rows, for every
    method but ``kernel``. Make one with ``calibrate``. ``current_threshold`` gives the corrected threshold
    of a model that was loaded with ``adapt``. ``id`` names the optional inputs that it hands back.
    """

    spec: Calibration
    base: Any
    quantile_models: tuple[Any, Any] | None = None
    current_threshold: Callable[[], Threshold] | None = None
    id: tuple[str, ...] = ()
    log: "PredictionLog | None" = None

    def _headline(self) -> str:
        positive = f", of {self.classes[1]!r}" if self.task == "binary" else ""
        return (
            f"{type(self.base).__name__} ({self.task}{positive}) for {self.spec.promise.name} at alpha "
            f"{self.alpha}, by {self.method} and {self.score}, on {self.spec.reference.n_calibration:,} rows."
        )

    def _remarks(self) -> tuple[str, ...]:
        return self.spec.notes

    def _picture(self) -> str:
        from mlflow_conformal.plots import scores_html

        return scores_html(self)

    @property
    def task(self) -> Task:
        return self.spec.task

    @property
    def alpha(self) -> float:
        return self.spec.alpha

    @property
    def method(self) -> str:
        return self.spec.method

    @property
    def score(self) -> str:
        return self.spec.score

    @property
    def classes(self) -> tuple[Label, ...]:
        return self.spec.classes

    @property
    def target(self) -> str | None:
        return self.spec.target

    def predict(self, X: Any, *, alpha: float | None = None) -> pd.DataFrame:
        """Return ``prediction`` and its set or interval for each row, on X's index.

        A binary model's ``lower`` and ``upper`` bound the label, not the true probability. ``set`` cells
        are read-only lists of labels. Under ``adapt``, ``threshold`` and ``threshold_since`` say which
        threshold was used. The ``id`` of ``log_model`` is handed back. A model that logs its answers gives
        rows without one a ``prediction_id``. The promises ``upper`` and ``lower`` give that bound alone, and
        those about decisions give ``act`` in place of a set.

        Example:
            sets = conformal.predict(X, alpha=0.05)["set"]

        Args:
            X: The rows, with the model's features.
            alpha: Replaces the model's own for this call.
        """
        return pd.DataFrame(*self._answer(X, alpha), copy=False)

    def flush(self) -> bool:
        """Write the answers that wait for the log, and return whether that worked within 20 seconds.

        It also happens every minute, at exit and on SIGTERM. What cannot be written waits for the next try.
        """
        return self.log is None or self.log.writer().flush()

    def _answer(self, X: Any, alpha: float | None) -> tuple[dict[str, Any], pd.Index]:
        """Return the columns and the index of ``predict``."""
        request, threshold = self.spec.schema.table(X), self._threshold(alpha)
        predictions, answer = self._run(request, alpha, threshold)
        forecast, index = predictions.forecast(), answer.inputs.index
        found = self._columns(forecast, answer)
        columns = {name: found[name] for name in self.spec.output_columns}
        ids = {name: request[name].array.copy() for name in self.id if name in request}
        used = _threshold_columns(threshold, predictions, forecast) if threshold or self.log else {}
        if self.log:
            made = self.log.record(request, columns | used, replace(predictions, logged=forecast))
            ids = ids if self.id and len(ids) == len(self.id) else {**ids, PREDICTION_ID: made}
        if threshold:
            columns |= {**used, "threshold_since": pd.DatetimeIndex(used["threshold_since"], tz="UTC").array}
        return columns | ids, index

    def _threshold(self, alpha: float | None) -> Threshold | None:
        if self.current_threshold is None:
            return None
        if self.spec.checked_alpha(alpha) != self.alpha:
            raise InputError(
                f"adapt keeps coverage at the model's own alpha, {self.alpha}, got alpha={alpha}. "
                "Leave out alpha, or leave out adapt."
            )
        return self.current_threshold()

    def _run(self, X: Any, alpha: float | None, threshold: Threshold | None) -> tuple[Predictions, Answer]:
        """Return the predictions, and what the base model itself said."""
        spec, alpha = self.spec, self.spec.checked_alpha(alpha)
        inputs = (answer := self._wrapped.answer(X)).inputs
        estimate = spec.scorer.estimate(answer.output, spec.schema, inputs)
        cutoffs = spec.thresholds.cutoffs(spec.schema, inputs, alpha)
        predictions = Predictions(len(inputs), spec.vocabulary, spec.scorer, spec.rule, estimate, cutoffs)
        predictions = replace(predictions, flags={"unseen_category": answer.unseen})
        return predictions.at(threshold.values) if threshold else predictions, answer

    @cached_property
    def _wrapped(self) -> BaseModel:
        spec, logits = self.spec, self.spec.options["outputs"] == "logits"
        return BaseModel(
            self.base, self.quantile_models, spec.schema, len(self.classes), spec.positive_column, logits
        )

    @cached_property
    def _labels(self) -> Any:
        return pd.Series(list(self.classes)).values

    def _columns(self, forecast: PredictionSets, answer: Answer) -> dict[str, Any]:
        columns: dict[str, Any] = {"reliable": forecast.flags.get("reliable")}
        if forecast.lower is not None:
            columns |= {"lower": forecast.lower, "upper": forecast.upper, "width": forecast.width}
        if forecast.probabilities is None or forecast.sets is None:
            return {**columns, "prediction": forecast.point}
        probabilities, promise = forecast.probabilities, forecast.promise
        if promise.decides:
            columns["act"] = forecast.sets.any(axis=1)
        else:
            # Naming the dtype saves pandas a pass over the cells to guess it.
            cells = set_cells(forecast.sets, self.classes)
            columns["set"] = pd.Series(cells, answer.inputs.index, dtype=object, copy=False)
            columns["set_size"] = forecast.set_size
        fitted = self.spec.scorer.recalibrator
        is_likeliest = fitted or promise.name == "accuracy"
        picked = likeliest(probabilities) if is_likeliest else self._wrapped.decisions(answer)
        columns["prediction"] = self._labels.take(picked)
        if self.task == "multiclass":
            names = (f"probability_{name}" for name in self.spec.reference.classes)
            columns |= zip(names, probabilities.T.copy(), strict=True)
        elif fitted and fitted.method == "venn_abers":
            columns["probability_lower"], columns["probability_upper"] = venn_abers_pair(
                fitted.tables[0], answer.output[:, 1]
            )
        columns["probability"] = probabilities[:, 1 if promise.positive is None else promise.positive]
        return columns


def _threshold_columns(
    threshold: Threshold | None, predictions: Predictions, forecast: PredictionSets
) -> dict[str, Any]:
    """Where each class has a threshold of its own, a row shows that of its likeliest."""
    cutoffs, rows = predictions.cutoffs, predictions.rows
    if not isinstance(cutoffs, Cutoffs):
        return {}
    probabilities = None if cutoffs.by_class is None else forecast.probabilities
    top = np.full(rows, -1) if probabilities is None else probabilities.argmax(axis=1)
    since = None
    if threshold and threshold != CALIBRATED:
        since = threshold.since.astimezone(UTC).replace(tzinfo=None)
    return {
        "threshold": cutoffs.values[cutoffs.places(top)],
        "threshold_since": np.full(rows, since, "datetime64[us]"),
    }


@dataclass(frozen=True)
class FromModel:
    """A ``PredictionSource`` that runs a model on its features, at ``alpha`` or else its own."""

    model: ConformalModel
    alpha: float | None = None

    has_features = knows_calibration_rows = True
    may_mix_versions = False
    notes = ()

    @property
    def calibration(self) -> Calibration:
        return self.model.spec

    @property
    def reference(self) -> Reference:
        return self.calibration.reference

    @property
    def classes(self) -> Vocabulary:
        return self.calibration.vocabulary

    @property
    def inputs(self) -> Mapping[str, Kind]:
        return self.calibration.inputs

    def predict(self, rows: Any) -> Predictions:
        return self.model._run(rows, self.alpha, self.model._threshold(self.alpha))[0]

    def require_adaptable(self) -> None:
        self.calibration.require_adaptable()

    def row_hashes(self, rows: pd.DataFrame) -> Hashes:
        return self.calibration.row_hashes(rows)


def evaluate(
    conformal: ConformalModel,
    X: Any,
    y: Any,
    *,
    alpha: float | None = None,
    segment: Any = None,
    sample_weight: Any = None,
) -> Report:
    """Return coverage, width and calibration on rows that the model was neither fitted nor calibrated on.

    Example:
        coverage = mc.evaluate(conformal, X, y).metrics["coverage/empirical"]

    Args:
        conformal: The model to measure.
        X: The rows.
        y: Their labels, paired by position. Rows without one count towards width only.
        alpha: Replaces the model's own.
        segment: Columns of ``X``, or a table paired by position. Coverage is also given for each value.
        sample_weight: How many rows of the population each row stands for, or their column in ``X``.
    """
    if not isinstance(conformal, ConformalModel):
        raise InputError(
            f"conformal must be a ConformalModel, got a {type(conformal).__name__}. Calibrate it first."
        )
    frame, spec = conformal.spec.schema.table(X), conformal.spec
    if not len(frame):
        raise InputError("X must have rows to evaluate on, got none.")
    reference = spec.reference
    groups = read_segments(frame, segment, spec.schema, reference.summary.by_segment)
    outcomes = score(FromModel(conformal, alpha).predict(frame), y)
    if (weights := labels.sample_weights(frame, sample_weight)) is not None:
        kept = np.flatnonzero(weights)
        outcomes = replace(outcomes.take(kept), weights=labels.unless_equal(weights[kept]))
        groups = {name: each.take(kept) for name, each in groups.items()}
    summary = summarise(outcomes, groups)
    labels.check_labels_match(summary, reference)
    return Report(summary, spec.at_alpha(outcomes.forecast.alpha).reference)


def segment_names(segments: Any) -> list[str]:
    """Return the columns of X that ``segments`` names; none if it is a table of its own."""
    if isinstance(segments, str):
        return [segments]
    return [str(name) for name in segments] if isinstance(segments, Sequence) else []


def read_segments(
    frame: pd.DataFrame, segments: Any, schema: Schema, known: Mapping[str, Mapping[str, object]]
) -> dict[str, Groups]:
    """Return each row's group in each segment column, spelled as in the schema or as ``known``."""
    if segments is None or isinstance(segments, str | Sequence):
        columns = {name: find_column(frame, name) for name in segment_names(segments)}
    else:
        table = segments.to_frame() if isinstance(segments, pd.Series) else as_frame(segments, "segment")
        columns = {
            str(name): labels.as_series(values, len(frame), "segment") for name, values in table.items()
        }
    inputs = {
        column.name: column
        for column in schema.columns
        if column.levels or column.cells or column.kind == "boolean"
    }
    groups = {
        name: join_lookalikes(inputs[name].groups(values), inputs[name].vocabulary.names)
        if name in inputs
        else labels.as_groups(values, known.get(name, ()))
        for name, values in columns.items()
    }
    for name, each in groups.items():
        _check_size(name, len(pd.unique(each.codes[each.codes >= 0])))
    return groups


def check_segment_sizes(summary: Summary) -> None:
    """Refuse a segment whose values, within the limit in each chunk, are past it together."""
    for column, values in summary.by_segment.items():
        _check_size(column, len(values))


def _check_size(column: str, values: int) -> None:
    limits.enforce(values, limits.SEGMENT_VALUES, "values in a segment", f"Merge those of {column!r}.")
