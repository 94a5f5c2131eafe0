"""Both models on one chunk of labelled rows, with the incumbent at the threshold that meets its target.

An incumbent that misses too often is narrow for that reason alone, and one that covers too much is wide. So
all its thresholds move by one amount before widths are compared.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import hash_columns
from mlflow_conformal.columns.labels import read_weights
from mlflow_conformal.errors import InputError
from mlflow_conformal.gating.checks import figures_by_row
from mlflow_conformal.model.calibration import labelled_hashes, output_hashes
from mlflow_conformal.model.conformal import ConformalModel, FromModel, check_segment_sizes
from mlflow_conformal.model.log_refresh import FromSharedLog, Log
from mlflow_conformal.model.predictions import Predictions, score
from mlflow_conformal.model.rows import RowLayout
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.thresholds import Cutoffs
from mlflow_conformal.stats.metrics.margins import Comparison, Days, compare_rows
from mlflow_conformal.stats.metrics.overlap import RowSketch
from mlflow_conformal.stats.metrics.summary import Reference, Summary, summarise
from mlflow_conformal.stats.metrics.tally import Tally, tally_rows
from mlflow_conformal.stats.outcomes import Floats, Hashes, Outcomes

_KEPT = 2**15


@dataclass(frozen=True, eq=False)
class Shortfalls:
    """How far the threshold must rise to cover each row, or act on it, ascending. They add, and stay small.

    ``sums`` has the weight of the rows up to each value, and of those among them that are right.
    """

    values: Floats = field(default_factory=lambda: np.empty(0))
    sums: Floats = field(default_factory=lambda: np.empty((0, 2)))

    @classmethod
    def of(cls, values: Floats, weights: Floats | None, right: Floats | float = 1.0) -> "Shortfalls":
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        weights = np.ones(len(values)) if weights is None else weights
        sums, kept = np.column_stack([weights, weights * right])[order].cumsum(axis=0), np.arange(len(order))
        if len(order) > _KEPT:
            kept = np.unique(sums[:, 0].searchsorted(np.linspace(0, sums[-1, 0], _KEPT)))
        return cls(values[order[kept]], sums[kept])

    def __add__(self, other: "Shortfalls") -> "Shortfalls":
        weights, right = np.vstack([np.diff(each.sums, axis=0, prepend=0.0) for each in (self, other)]).T
        return self.of(np.append(self.values, other.values), weights, right / weights)

    def shift_for(self, rate: float, reference: Reference | None = None) -> float:
        """Return the rise that gives this rate, or comes as near to it as any threshold could."""
        (below, right), rows = self.sums.T, len(self.values)
        if reference and not reference.promise.is_quantile:
            ends_a_tie = np.diff(self.values, append=np.inf) > 0
            # Only a few lucky rows may reach the rate, so half of the actions at the target are always kept.
            half = below[ends_a_tie & (right >= reference.target * below)].max(initial=0) / 2
            least = self.values[below.searchsorted(half)] if half else -2.0
            return float(self.values[ends_a_tie & (right >= rate * below)].max(initial=least))
        # One row more, as in a conformal quantile, since a threshold lies between two scores.
        shift = self.values[min(below.searchsorted(rate * below[-1] * (rows + 1) / rows), rows - 1)]
        finite = self.values[np.isfinite(self.values)]
        return float(np.clip(shift, finite[0], finite[-1])) if len(finite) else 0.0


def shortfalls(said: Predictions, outcomes: Outcomes) -> Shortfalls:
    (thresholds, unit), estimate, truth = _thresholds(said), said.estimate, outcomes.truth
    assert estimate is not None
    labels = said.scorer.scored_classes(estimate, truth)
    own = thresholds[:, 0] if thresholds.shape[1] == 1 else thresholds[0, labels]
    needed = (said.scorer.least_thresholds(estimate, truth) - own) / unit
    counted = outcomes.counted if said.scorer.promise.is_quantile else outcomes.labelled
    return Shortfalls.of(np.where(counted, needed, np.nan), outcomes.weights, 1.0 * (labels == truth))


def shifted(said: Predictions, shift: float) -> Predictions:
    """Return the predictions with every threshold raised by ``shift``."""
    assert said.estimate is not None and said.cutoffs is not None
    (thresholds, unit), alpha = _thresholds(said), said.cutoffs.alpha
    # Rounding must not lose the rows that tie at the new threshold.
    moved = thresholds + np.reshape(unit, (-1, 1)) * (shift + 1e-12 * abs(shift)) + 1e-12 * np.abs(thresholds)
    if not (said.scorer.is_signed or said.scorer.promise.decides):
        moved = moved.clip(0)
    return replace(said, logged=said.scorer.forecast(said.estimate, moved, alpha), cutoffs=None)


def _thresholds(said: Predictions) -> tuple[Floats, Floats | float]:
    """Return the thresholds, with the largest score for an infinite one, and the unit that they move in."""
    cutoffs = said.cutoffs
    assert cutoffs is not None
    thresholds = np.nan_to_num(cutoffs.resolve()[0], posinf=cutoffs.method.scores[-1])
    return thresholds, cutoffs.scale if isinstance(cutoffs, Cutoffs) else 1.0


@dataclass(frozen=True)
class Trial:
    """What some rows showed. ``theirs`` is the incumbent's tally, and ``fault`` why it could not take them.

    ``fitted`` sketches the rows as training's are kept. ``weighted`` sums a hash of each row with its weight,
    so that other weights make another request.
    """

    summary: Summary = field(default_factory=Summary)
    sketch: RowSketch = field(default_factory=RowSketch)
    rounded: RowSketch = field(default_factory=RowSketch)
    fitted: RowSketch = field(default_factory=RowSketch)
    days: Days = field(default_factory=Days)
    comparison: Comparison = field(default_factory=Comparison)
    shortfalls: Shortfalls = field(default_factory=Shortfalls)
    theirs: Tally = field(default_factory=Tally)
    fault: str | None = None
    weighted: int = 0
    weightless: int = 0

    def __add__(self, other: "Trial") -> "Trial":
        sums = {name: each + getattr(other, name) for name, each in vars(self).items() if name != "fault"}
        check_segment_sizes(sums["summary"])
        return Trial(**sums, fault=self.fault or other.fault)


@dataclass(frozen=True)
class TrialMeter:
    """Turns a chunk into a trial. It is picklable, so it can run wherever the rows are.

    ``served`` holds the incumbent's corrected thresholds, if it has any, and ``shift`` moves them all.
    """

    candidate: ConformalModel
    target: str
    segments: tuple[str, ...]
    incumbent: ConformalModel | None = None
    shift: float | None = None
    log: Log | None = None
    served: tuple[float, ...] = ()
    weight: str | None = None
    time: str | None = None
    by_class: bool = False

    @property
    def columns(self) -> dict[str, Kind]:
        """The columns to read, with their kinds."""
        return {
            **dict.fromkeys(self.segments, "text"),
            **{read: kind for read, (_, kind) in self._incumbent_columns().items()},
            **self._own_columns(),
            **({self.time: "time"} if self.time else {}),
        }

    def __call__(self, chunk: pd.DataFrame) -> Trial:
        if not len(chunk):
            return Trial()
        if self.weight and not (weights := read_weights(chunk[self.weight])).all():
            return replace(self(chunk[weights > 0]), weightless=int(np.count_nonzero(weights == 0)))
        spec, source = self.candidate.spec, self._source(self.candidate)
        X, y = chunk[list(source.inputs)], chunk[self.target]
        layout = RowLayout(self.columns, self.target, self.time, self.segments, self.weight)
        rows = layout.rows(source, chunk, own := source.predict(X))
        ours, segments, days = rows.outcomes(), rows.segments, rows.days
        hashes: Iterable[Hashes]
        if self.log or spec.is_from_log:
            assert own.estimate is not None
            hashes = output_hashes(own.estimate, ours.truth, ours.unknown)
        else:
            hashes = labelled_hashes(spec.schema, X, ours.truth, ours.unknown)
        exact, rounded = (RowSketch.of(each[ours.labelled]) for each in hashes)
        by_day = Days.of(days, figures_by_row(own, ours, spec, segments, self.by_class), rows.weights)
        trial = Trial(summarise(ours, segments), exact, rounded, days=by_day)
        if spec.fitted_hashes is not None and self.log is None:
            trial = replace(trial, fitted=RowSketch.of(spec.fitting_hashes(X, y)[ours.labelled]))
        if rows.weights is not None:
            both = hash_columns([next(iter(hashes)), rows.weights], len(rows))
            trial = replace(trial, weighted=int(both.sum()))
        if self.incumbent is None:
            return trial
        reads = {read: name for read, (name, _) in self._incumbent_columns().items()}
        try:
            X = chunk[list(reads)].rename(columns=reads)
            said = self._source(self.incumbent).predict(X)
            said = said.at(self.served) if self.served else said
            theirs = score(said if self.shift is None else shifted(said, self.shift), y)
        except InputError as error:
            return replace(trial, fault=str(error))
        weighed = replace(theirs, weights=rows.weights)
        short = shortfalls(said, weighed) if self.shift is None else Shortfalls()
        tally = tally_rows(theirs.counted, theirs.covered, rows.weights)
        return replace(trial, comparison=compare_rows(ours, theirs, days), shortfalls=short, theirs=tally)

    def _source(self, model: ConformalModel) -> FromModel | FromSharedLog:
        return FromModel(model) if self.log is None else FromSharedLog(self.log, model.spec)

    def _own_columns(self) -> dict[str, Kind]:
        return {
            **self._source(self.candidate).inputs,
            **({self.weight: "number"} if self.weight else {}),
            self.target: "number" if self.candidate.task == "regression" else "text",
        }

    def _incumbent_columns(self) -> Mapping[str, tuple[str, Kind]]:
        """Return the incumbent's inputs and their kinds, by the name that each is read under."""
        own = self._own_columns()
        theirs = self._source(self.incumbent).inputs.items() if self.incumbent else ()
        # Sources ignore stray spaces, so one column can be read as two kinds.
        return {name if own.get(name, kind) == kind else f"{name} ": (name, kind) for name, kind in theirs}
