"""What a model said about some rows, where that comes from, and the one place where a label meets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.labels import read_truth
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration, Rule
from mlflow_conformal.model.scoring import RowEstimates, Scorer
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.thresholds import Cutoffs, KernelCutoffs
from mlflow_conformal.stats.conformal.scores import Band, fewest_steps, is_covered
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.outcomes import (
    Bools,
    Flag,
    Floats,
    Groups,
    Hashes,
    Outcomes,
    PredictionSets,
    Rows,
)

_NO_SCORER = Scorer("")


@dataclass(frozen=True, eq=False)
class Predictions:
    """Predictions for some rows, without their labels.

    The sets or intervals are the ``estimate`` cut at the ``cutoffs``, unless a log holds them (``logged``).
    A log may lack the estimate or the cutoffs. Another library's has an empty ``scorer``.
    """

    rows: int
    classes: Vocabulary
    scorer: Scorer = _NO_SCORER
    rule: Rule | None = None
    estimate: RowEstimates | None = None
    cutoffs: Cutoffs | KernelCutoffs | None = None
    logged: PredictionSets | None = None
    flags: Mapping[Flag, Bools] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Calibration | None, classes: Vocabulary, rows: int) -> "Predictions":
        """Return what all the predictions of a version have in common."""
        return cls(rows, classes, spec.scorer, spec.rule) if spec else cls(rows, classes)

    def take(self, rows: Rows) -> "Predictions":
        """Return the predictions of some rows."""
        estimate = self.estimate
        if estimate is not None:
            estimate = estimate.take(rows) if isinstance(estimate, Band) else estimate[rows]
        return replace(
            self,
            rows=len(np.empty(self.rows, bool)[rows]),
            estimate=estimate,
            cutoffs=self.cutoffs and self.cutoffs.take(rows),
            logged=self.logged and self.logged.take(rows),
            flags={flag: marked[rows] for flag, marked in self.flags.items()},
        )

    def at(self, values: Sequence[float]) -> "Predictions":
        """Return the rows cut at other thresholds: one for each score group, or none for calibration's."""
        return replace(self, cutoffs=_adaptable(self)[1].at(values), logged=None)

    def served_at(self, values: Sequence[float]) -> "Predictions":
        """Return the rows as served while ``values`` were in force. A log's own bounds and sets stand."""
        return replace(self.at(values), logged=self.logged)

    def differs_from(self, values: Sequence[float]) -> Bools | None:
        """Mark the rows of a log whose answer is not that of some thresholds; None if that cannot be told."""
        if self.logged is None or self.estimate is None or not isinstance(self.cutoffs, Cutoffs):
            return None
        logged, due = replace(self.logged, promise=self.scorer.promise), self.at(values).forecast()
        width = due.set_size if logged.lower is None else due.width
        # Logs are often rounded, and probabilities to two decimals.
        return ~np.isclose(logged.width, width, rtol=0.005, atol=0.011 if self.classes.values else 0)

    def forecast(self) -> PredictionSets:
        """Return each row's set or interval."""
        return _cut(self, None)[0]


class Predictor(Protocol):
    """What it takes to turn a chunk into ``Rows``. It pickles, so that it can go to the rows."""

    @property
    def calibration(self) -> Calibration | None:
        """None for another library's model."""

    @property
    def classes(self) -> Vocabulary:
        """Empty for a regressor."""

    @property
    def inputs(self) -> Mapping[str, Kind]:
        """The columns to read, with the kind to read each as."""

    def predict(self, rows: pd.DataFrame) -> Predictions: ...

    def row_hashes(self, rows: pd.DataFrame) -> Hashes:
        """Return a hash of each row that ignores types, spellings and the file's format."""


class PredictionSource(Predictor, Protocol):
    """Where a monitor's predictions come from: a model, a log or stored ``Rows``."""

    @property
    def reference(self) -> Reference:
        """The figures at calibration, in the terms that this source can measure."""

    @property
    def has_features(self) -> bool:
        """Whether the model's features are among the ``inputs``."""

    @property
    def knows_calibration_rows(self) -> bool:
        """Whether ``row_hashes`` can tell a row that the model was calibrated on."""

    @property
    def may_mix_versions(self) -> bool:
        """Whether some rows could hold the predictions of another version."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about how the input was taken."""

    def require_adaptable(self) -> None:
        """Refuse, unless its predictions can give scores and be cut at other thresholds."""


def adaptable(spec: Calibration | None) -> Calibration:
    """Return a version's calibration, unless it has none whose threshold can be corrected."""
    if spec is None:
        raise InputError(
            "adapt needs the model's calibration scores, and this version has none. Calibrate it with "
            "`mlflow-conformal calibrate`, or leave out --adapt."
        )
    spec.require_adaptable()
    return spec


def score(predictions: Predictions, labels: Any, *, with_scores: bool = False) -> Outcomes:
    """Return predictions beside their labels, which pair by position. Any or all may be missing.

    ``with_scores`` adds ``scores`` and ``score_groups``. ``predictions.at(values)`` then covers exactly the
    rows with ``scores <= values[score_groups]``.
    """
    truth = read_truth(labels, predictions.rows, predictions.classes)
    return score_truth(predictions, *truth, with_scores=with_scores)


def score_truth(
    predictions: Predictions, truth: Floats, unknown: Groups | None = None, *, with_scores: bool = False
) -> Outcomes:
    """Do the same for labels that ``read_truth`` has read."""
    forecast, levels = _cut(predictions, truth)
    if isinstance(cutoffs := predictions.cutoffs, Cutoffs) and cutoffs.by_class is not None:
        pooled = np.flatnonzero(cutoffs.by_class == cutoffs.pooled)
        forecast = forecast.flagged({"pooled": np.isin(truth, pooled)})
    outcomes = Outcomes(
        forecast, truth, is_covered(forecast, truth), predictions.classes.names, levels, unknown
    )
    return _with_scores(outcomes, predictions) if with_scores else outcomes


def _with_scores(outcomes: Outcomes, predictions: Predictions) -> Outcomes:
    (estimate, cutoffs), truth = _adaptable(predictions), outcomes.truth
    scorer = predictions.scorer
    scores, labels = scorer.least_thresholds(estimate, truth), scorer.scored_classes(estimate, truth)
    if np.ndim(cutoffs.offset) or np.ndim(cutoffs.scale):
        scores = fewest_steps(scores, cutoffs.offset, cutoffs.scale)
    if not scorer.is_signed:
        # Rounding lets a threshold just below zero cover an exact hit.
        np.maximum(scores, 0.0, out=scores)
    scores[~outcomes.counted] = np.nan
    return replace(outcomes, scores=scores, score_groups=cutoffs.places(labels))


def _adaptable(predictions: Predictions) -> tuple[RowEstimates, Cutoffs]:
    if predictions.estimate is None or not isinstance(predictions.cutoffs, Cutoffs):
        raise InputError(
            "adapt needs each row's score, which these predictions cannot give: bounds that were served at a "
            "threshold of 0 do not show it. Monitor the model's features in place of its log."
        )
    return predictions.estimate, predictions.cutoffs


def _cut(predictions: Predictions, truth: Floats | None) -> tuple[PredictionSets, Floats | None]:
    """Return the sets or intervals, and a regressor's ``levels``. The kernel finds both in one pass."""
    estimate, cutoffs, scorer = predictions.estimate, predictions.cutoffs, predictions.scorer
    forecast, levels = predictions.logged, None
    if estimate is not None and cutoffs is not None:
        thresholds, levels = cutoffs.resolve(_own_scores(estimate, truth))
        if forecast is None or forecast.lower is None:
            rebuilt = scorer.forecast(estimate, thresholds, cutoffs.alpha)
            forecast = rebuilt if forecast is None else replace(rebuilt, sets=forecast.sets)
    assert forecast is not None
    if isinstance(cutoffs, Cutoffs) and cutoffs.by_row is not None:
        forecast = forecast.flagged({"pooled": cutoffs.by_row == cutoffs.pooled})
    if predictions.rule is not None:
        forecast = predictions.rule.mark(forecast)
    return replace(forecast, flags={**forecast.flags, **predictions.flags}, promise=scorer.promise), levels


# A log's bounds may be infinite, or have no width.
@np.errstate(all="ignore")
def _own_scores(estimate: RowEstimates, truth: Floats | None) -> Floats | None:
    return estimate.scores(truth) if isinstance(estimate, Band) and truth is not None else None
