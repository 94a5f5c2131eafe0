"""Fitting the score and the thresholds, on held-out rows or on out-of-fold predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits
from mlflow_conformal.columns.categories import hash_columns
from mlflow_conformal.columns.labels import unless_equal
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import thresholds
from mlflow_conformal.model.calibration import input_words
from mlflow_conformal.model.scoring import BaseModel, RowEstimates, Scorer
from mlflow_conformal.model.tabular.input_schema import Schema, embed, fit_axes, weigh_axes
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.stats.conformal.kernel import Kernel, default_bandwidth, tune_kernel
from mlflow_conformal.stats.conformal.quantile import (
    GroupScores,
    are_enough,
    in_order,
    require_rows,
    rows_needed,
    threshold_ladder,
)
from mlflow_conformal.stats.conformal.recalibration import choose_recalibration, fit_recalibrator
from mlflow_conformal.stats.conformal.scores import choose_penalty, fit_difficulty, steps_to_reach
from mlflow_conformal.stats.outcomes import Floats, Ints, Promise, taken

_LEAST_ROWS_TO_FIT = 10


@dataclass(frozen=True)
class CalibrationRows:
    """Labelled calibration rows: their ``positions`` in X, restored inputs, base model output and truth."""

    schema: Schema
    positions: Ints
    inputs: pd.DataFrame
    output: Floats
    truth: Floats
    weights: Floats | None = None

    def weighted(self, weights: Floats | None) -> "CalibrationRows":
        """Return the rows with weights, which run over all of X. Those of weight 0 are left out."""
        if weights is None:
            return self
        rows = self.take(np.flatnonzero(weights[self.positions]))
        return replace(rows, weights=unless_equal(weights[rows.positions]))

    def take(self, rows: Ints) -> "CalibrationRows":
        return replace(self, **taken(self, rows), inputs=self.inputs.iloc[rows])

    def estimate(self, scorer: Scorer) -> RowEstimates:
        return scorer.estimate(self.output, self.schema, self.inputs)

    def scores(self, scorer: Scorer) -> Floats:
        return scorer.scores(self.estimate(scorer), self.truth)


def fit(
    rows: CalibrationRows, options: CalibrationOptions, promise: Promise
) -> tuple[Scorer, thresholds.Thresholds, CalibrationRows]:
    """Return the scorer, the thresholds, and the rows that these were set on."""
    if rows.weights is not None and options.method not in ("split", "mondrian"):
        raise InputError(
            f"Weights need method 'split' or 'mondrian', got {options.method!r}. Use one of those."
        )
    score, rng = str(options.score), np.random.default_rng(options.seed)
    fits_scorer = options.recalibration is not None or score in ("normalized", "raps")
    scored, *others = _share_out(rows, 1 + fits_scorer + (options.method == "localized"), options.alpha, rng)
    scorer = _fit_scorer(others.pop(), options, score) if fits_scorer else Scorer(score)
    scorer = replace(scorer, floor=options.floor, ceiling=options.ceiling, promise=promise)
    if not promise.is_quantile:
        return scorer, _fit_controlled(scored, scorer, options.alpha), scored
    counted = _positives(scored, promise, options.alpha) if promise.decides else scored
    scores = counted.scores(scorer)
    if options.method == "mondrian":
        return scorer, _fit_mondrian(counted, scores, options.by, options.alpha), scored
    if options.method == "kernel":
        return scorer, _fit_kernel(scored, scores, options, rng), scored
    if options.method == "split":
        return scorer, thresholds.Split(*in_order(scores, counted.weights)), scored
    local = _fit_kernel(others[0], others[0].scores(scorer), options, rng)
    unscored = thresholds.Localized(np.empty(0), local, options.alpha, shifts=scorer.is_signed)
    relative = steps_to_reach(scores, *unscored.baseline(scored.schema, scored.inputs))
    return scorer, replace(unscored, scores=np.sort(relative)), scored


def _positives(rows: CalibrationRows, promise: Promise, alpha: float) -> CalibrationRows:
    positives = rows.take(np.flatnonzero(promise.counted(None, rows.truth)))
    if (count := len(positives.truth)) < rows_needed(alpha):
        least = math.ceil(1000 / (count + 1)) / 1000
        best = f"The best that they can support is {1 - least:.1%}, at alpha={least:g}. " if count else ""
        raise InputError(
            f"A recall of {1 - alpha:.1%} needs at least {rows_needed(alpha):,} calibration rows of the "
            f"positive class, got {count:,}. {best}Hold out more rows or raise alpha."
        )
    return positives


def _fit_controlled(rows: CalibrationRows, scorer: Scorer, alpha: float) -> thresholds.Controlled:
    if rows.weights is not None:
        raise InputError(
            f"promise={scorer.promise.name!r} is shown by counting errors, which is not right for weighted "
            "rows. Calibrate on a random sample, without weights."
        )
    scores = scorer.scores(estimate := rows.estimate(scorer), rows.truth)
    ladder = threshold_ladder(scores, scorer.scored_classes(estimate, rows.truth) == rows.truth, alpha)
    return thresholds.Controlled(np.sort(scores), ladder=ladder)


def _share_out(
    rows: CalibrationRows, parts: int, alpha: float, rng: np.random.Generator
) -> list[CalibrationRows]:
    """Split rows at random into equal parts. Stratifying would break their exchangeability with new rows."""
    count = len(rows.truth)
    if parts == 1:
        require_rows(count, alpha)
        return [rows]
    if count < (needed := parts * max(rows_needed(alpha), _LEAST_ROWS_TO_FIT)):
        raise InputError(
            f"alpha={alpha} needs at least {needed} calibration rows with these settings, got {count}: only "
            f"1 in {parts} gives a score, as the rest fit the recalibrator, penalty, difficulty or kernel. "
            "Hold out more rows or raise alpha."
        )
    return [rows.take(np.sort(part)) for part in np.array_split(rng.permutation(count), parts)]


def _fit_scorer(rows: CalibrationRows, options: CalibrationOptions, score: str) -> Scorer:
    if score == "normalized":
        axes = fit_axes(rows.schema, rows.inputs, standardize=False)
        point = rows.output[:, rows.output.shape[1] // 2]
        features = np.column_stack([embed(rows.schema, axes, rows.inputs), point])
        difficulty, used = fit_difficulty(features, np.abs(rows.truth - point), options.seed % 2**32)
        return Scorer(score, difficulty=difficulty, axes=tuple(axes[at] for at in used[:-1]))
    truth, asked = rows.truth.astype(np.int64), options.recalibration
    method = choose_recalibration(rows.output, truth, rows.weights) if asked == "auto" else asked
    recalibrator = None if method is None else fit_recalibrator(method, rows.output, truth, rows.weights)
    if score != "raps":
        return Scorer(score, recalibrator)
    probabilities = rows.output if recalibrator is None else recalibrator.apply(rows.output)
    return Scorer(score, recalibrator, penalty=choose_penalty(probabilities, truth, options.alpha))


def _fit_mondrian(
    rows: CalibrationRows, scores: Floats, by: tuple[str, ...], alpha: float
) -> thresholds.Mondrian:
    pooled, weights = in_order(scores, rows.weights)
    if not by:
        groups = GroupScores.of(scores, rows.truth.astype(np.int64), rows.output.shape[1], rows.weights)
        # The common classes set the threshold of all rows, and it would miss most rows of the rare ones.
        rare, rare_weights = groups.of_small_groups(alpha)
        return thresholds.Mondrian(pooled, groups, {}, are_enough(len(rare), alpha, rare_weights), weights)
    named = [rows.schema.columns[rows.schema.names.index(name)].groups(rows.inputs[name]) for name in by]
    remedy = f"Merge the values of {' or '.join(map(repr, by))}."
    limits.enforce(max(len(each.names) for each in named), limits.GROUPS, "Mondrian groups", remedy)
    codes, columns = named[0].codes, {by[0]: named[0].names}
    if len(by) > 1:
        keys = thresholds.group_keys([(each.codes, len(each.names)) for each in named])
        found, first = np.unique(keys, return_index=True)
        codes, first = pd.Index(found[found >= 0]).get_indexer(keys), first[found >= 0]
        limits.enforce(len(first), limits.GROUPS, "Mondrian groups", remedy)
        columns = {
            name: tuple(each.names[code] for code in each.codes[first])
            for name, each in zip(by, named, strict=True)
        }
    groups = GroupScores.of(scores, codes, len(columns[by[0]]), rows.weights)
    return thresholds.Mondrian(pooled, groups, columns, weights=weights)


def _fit_kernel(
    rows: CalibrationRows, scores: Floats, options: CalibrationOptions, rng: np.random.Generator
) -> thresholds.Weighted:
    axes = fit_axes(rows.schema, rows.inputs, standardize=options.standardize)
    if not axes or len(scores) < 2:
        raise InputError(
            f"method={options.method!r} needs two or more rows and a numeric or categorical feature, "
            f"got {len(scores)} rows of {rows.schema.names[:12]}. Use method='split'."
        )
    points, bandwidth = embed(rows.schema, axes, rows.inputs), options.bandwidth
    if bandwidth is None and options.method == "localized":
        weights, bandwidth = tune_kernel(points, scores, options.alpha, rng)
        axes = weigh_axes(axes, weights.tolist())
        points = embed(rows.schema, axes, rows.inputs)
    return thresholds.Weighted(
        Kernel.of(points, scores, float(bandwidth or default_bandwidth(points, rng))), axes
    )


@dataclass(frozen=True)
class Folds:
    """``fit`` gives a new model, and any pair of quantile models, for the positions of some rows."""

    count: int
    fit: Callable[[Ints], tuple[Any, Any]]

    def __post_init__(self) -> None:
        if not isinstance(self.count, int | np.integer) or self.count < 2:
            raise InputError(f"cv must be a number of folds, 2 or more, got {self.count!r:.60}. Try 10.")

    def cross_fitted(
        self, base: BaseModel, frame: pd.DataFrame, rows: CalibrationRows, times: Floats | None, seed: int
    ) -> CalibrationRows:
        """Return the rows with the output of models that did not see them. Dated folds are blocks of time."""
        folds = self._assign(rows, times, bool(base.n_classes), seed)[self._originals(frame, rows)]
        output = rows.output.copy()
        for fold in np.unique(folds):
            held = folds == fold
            if held.all() or (base.n_classes and len(np.unique(rows.truth[~held])) < base.n_classes):
                raise InputError(
                    "cv needs rows of every class outside each fold, but one fold holds all of a class, or "
                    "all the rows. Merge the rare classes, or give rows from more times."
                )
            model, pair = self.fit(rows.positions[~held])
            refitted = replace(base, model=model, pair=pair)
            output[held] = refitted.answer(frame.iloc[rows.positions[held]]).output
        return replace(rows, output=output)

    def _originals(self, frame: pd.DataFrame, rows: CalibrationRows) -> Ints:
        """Return the place of each row, or of the first that it is a copy of, whose fold it must share.

        Equal rows are chance, and no copies, if they fill a fold or other rows have both inputs and label.
        """
        inputs = hash_columns(input_words(rows.schema, frame), len(frame))[rows.positions]
        places, keys = pd.Series(np.arange(len(inputs))), (inputs, rows.truth, [inputs, rows.truth])
        by_inputs, by_label, equal = (places.groupby(each).transform("size") for each in keys)
        is_copy = ((equal == by_inputs) | (equal == by_label)) & (equal * self.count < len(places))
        return np.asarray(np.where(is_copy, places.groupby(keys[-1]).transform("min"), places))

    def _assign(self, rows: CalibrationRows, times: Floats | None, by_class: bool, seed: int) -> Ints:
        count = len(rows.truth)
        if times is not None:
            earlier = np.sort(times := times[rows.positions]).searchsorted(times)
            return np.asarray(earlier * self.count // count)
        order = np.random.default_rng(seed).permutation(count)
        order = order[np.argsort(rows.truth[order], kind="stable")] if by_class else order
        return np.asarray(np.argsort(order) % self.count)
