"""The reduction of any rows to counts and sums, and that of the calibration rows as a yardstick.

Summaries add, so chunks of a file, Spark partitions and whole windows all take the same path.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.metrics.tally import (
    EDGE_NUDGE,
    PROBABILITY_KEYS,
    Histogram,
    Moments,
    Tally,
    add_by_name,
    probability_keys,
    tally_groups,
    tally_rows,
    width_keys,
)
from mlflow_conformal.stats.outcomes import COVERAGE, Bools, Floats, Groups, Ints, Outcomes, Promise, Task

LEVEL_STEPS = 100
_NAMED_UNKNOWN_LABELS = 20
_LEAST_PROBABILITY = 1e-15
# Squares of larger values overflow, and some writers spell infinity as 1.8e308.
_LARGEST_VALUE = 1e100
# Blocks keep the temporaries in cache, and bound the memory that many classes take.
_CELLS_PER_BLOCK = 2**17
_LEAST_BLOCK_ROWS = 2**10
MIN_LABEL_SHARE = 0.5
# Three standard deviations, on one side.
_CHANCE = 0.00135


@dataclass(frozen=True, eq=False)
class Summary:
    """All that is kept of some rows. ``Summary()`` is that of no rows.

    ``widths`` has the columns count, summed width, labelled and covered. ``confidence`` (the positive
    class of a binary model, else the top label) and ``per_class`` (multiclass; class c's keys start at
    ``c * PROBABILITY_KEYS``) have count, summed probability, events and summed ``p(1 - p)``. ``levels``
    counts regression rows by the percentile of their score. ``counts`` holds the forecast's flags,
    ``unbounded``, ``unknown_label`` and ``correct``. Rows whose label the model never knew are never
    covered, and take no part in the scores of probabilities. Where rows have weights, ``weighted_counts``
    holds the weight behind each flag and ``correct``.

    Tallies take as labelled only the rows that the promise counts. Those ``by_set_size`` take every label.
    """

    total: Tally = field(default_factory=Tally)
    width: Moments = field(default_factory=Moments)
    brier: Moments = field(default_factory=Moments)
    log_loss: Moments = field(default_factory=Moments)
    interval_score: Moments = field(default_factory=Moments)
    point: Moments = field(default_factory=Moments)
    truth: Moments = field(default_factory=Moments)
    error: Moments = field(default_factory=Moments)
    widths: Histogram = field(default_factory=Histogram)
    confidence: Histogram = field(default_factory=Histogram)
    per_class: Histogram = field(default_factory=Histogram)
    levels: Histogram = field(default_factory=Histogram)
    by_class: Mapping[str, Tally] = field(default_factory=dict)
    by_set_size: Mapping[str, Tally] = field(default_factory=dict)
    by_segment: Mapping[str, Mapping[str, Tally]] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    unknown_labels: Mapping[str, int] = field(default_factory=dict)
    weighted_counts: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_weighted(self) -> bool:
        return self.total.weights is not None

    @cached_property
    def labels(self) -> Tally:
        """The tally of all the rows that have a label, whether or not the promise counts them."""
        total, by_size = self.total, sum(self.by_set_size.values(), Tally())
        return by_size if by_size.labelled > total.labelled else total

    def awaited(self, promise: Promise) -> Tally:
        """Return the tally of the rows whose labels a promise needs: all, or else those acted on."""
        actions = (tally for size, tally in self.by_set_size.items() if size != "0")
        return self.labels if promise.is_quantile else sum(actions, Tally())

    @property
    def accuracy(self) -> float:
        if self.brier.weight:
            return min(self.weighted_counts["correct"] / self.brier.weight, 1.0)
        return self.counts["correct"] / self.brier.count

    @property
    def class_sizes(self) -> dict[str, float]:
        """The labelled rows of each class. Weighted ones share out their effective size."""
        total = self.labels
        scale = total.size / total.labelled_weight if total.labelled else 1.0
        return {name: tally.weight * scale for name, tally in self.by_class.items()}

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            **{name: getattr(self, name) + getattr(other, name) for name in _ADDITIVE},
            by_class=add_by_name(self.by_class, other.by_class),
            by_set_size=add_by_name(self.by_set_size, other.by_set_size),
            by_segment={
                column: add_by_name(self.by_segment.get(column, {}), other.by_segment.get(column, {}))
                for column in {**self.by_segment, **other.by_segment}
            },
            counts=add_by_name(self.counts, other.counts),
            unknown_labels=_first_names(add_by_name(self.unknown_labels, other.unknown_labels)),
            weighted_counts=add_by_name(self.weighted_counts, other.weighted_counts),
        )


_ADDITIVE = tuple(each.name for each in fields(Summary) if each.type in (Tally, Moments, Histogram))


def _first_names(counts: Mapping[str, int]) -> dict[str, int]:
    # Cut by name, not by count, so that the result does not depend on the chunking.
    return dict(sorted(counts.items())[:_NAMED_UNKNOWN_LABELS])


def summarise(outcomes: Outcomes, segments: Mapping[str, Groups] | None = None) -> Summary:
    """Reduce outcomes to a summary, with a tally for each value of each segment column."""
    counted, covered = outcomes.counted, outcomes.covered
    by_segment = {
        name: tally_groups(groups, counted, covered, outcomes.weights)
        for name, groups in (segments or {}).items()
    }
    rows = max(_CELLS_PER_BLOCK // max(len(outcomes.classes), 2), _LEAST_BLOCK_ROWS)
    blocks = (outcomes.take(slice(start, start + rows)) for start in range(0, max(len(covered), 1), rows))
    # A tally for each of many classes is too slow to add up block by block.
    sets = Summary() if outcomes.forecast.task == "regression" else _sets_part(outcomes)
    return replace(sum(map(_summarise_block, blocks), Summary()) + sets, by_segment=by_segment)


def _summarise_block(outcomes: Outcomes) -> Summary:
    forecast, counted, covered = outcomes.forecast, outcomes.counted, outcomes.covered
    with np.errstate(over="ignore"):
        width = forecast.width
    bounded = width <= _LARGEST_VALUE
    kept = _selection(bounded)
    width, weights = width[kept], _of(outcomes.weights, kept)
    counts: dict[str, int] = {flag: int(np.count_nonzero(rows)) for flag, rows in forecast.flags.items()}
    summary = Summary(
        total=tally_rows(counted, covered, outcomes.weights),
        width=Moments.of(width, weights),
        widths=Histogram.of(width_keys(width), width, counted[kept], covered[kept], weights=weights),
        counts={**counts, "unbounded": int(np.count_nonzero(~bounded))},
        weighted_counts=_weighed(forecast.flags, outcomes.weights),
    )
    if forecast.task == "regression":
        return summary + _regression_part(outcomes.take(_selection(counted)))
    return summary + _probability_part(outcomes)


def _selection(rows: Bools) -> Ints | slice:
    """Return an index for the marked rows, which copies nothing when that is all of them."""
    return slice(None) if rows.all() else np.flatnonzero(rows)


def _of(weights: Floats | None, rows: Ints | Bools | slice) -> Floats | None:
    return None if weights is None else weights[rows]


def _weighed(marks: Mapping[Any, Bools], weights: Floats | None) -> dict[str, float]:
    return {} if weights is None else {name: float(weights[rows].sum()) for name, rows in marks.items()}


def _regression_part(outcomes: Outcomes) -> Summary:
    forecast, truth, weights = outcomes.forecast, outcomes.truth, outcomes.weights
    for values in (truth, forecast.point):
        if values is not None and (largest := np.abs(values).max(initial=0)) > _LARGEST_VALUE:
            raise InputError(
                f"Labels and predictions must be within ±{_LARGEST_VALUE:g}, got a size of {largest:g}. "
                "Leave the value blank if it stands for a missing one."
            )
    interval_score = outcomes.interval_scores
    finite = interval_score <= _LARGEST_VALUE
    summary = Summary(interval_score=Moments.of(interval_score[finite], _of(weights, finite)))
    if outcomes.levels is not None:
        percentiles = (outcomes.levels * LEVEL_STEPS + EDGE_NUDGE).astype(np.int64)
        summary = replace(summary, levels=Histogram.of(percentiles, weights=weights))
    if (point := forecast.point) is None:
        return summary
    said, true, error = (Moments.of(each, weights) for each in (point, truth, truth - point))
    return replace(summary, point=said, truth=true, error=error)


def _sets_part(outcomes: Outcomes) -> Summary:
    labelled, covered = outcomes.labelled, outcomes.covered
    classes = Groups(np.where(labelled, outcomes.truth, -1).astype(np.int64), outcomes.classes)
    sizes = Groups(outcomes.forecast.set_size, tuple(map(str, range(len(outcomes.classes) + 1))))
    unknown = tally_groups(outcomes.unknown, labelled, covered) if outcomes.unknown else {}
    # Within one class, precision is all or nothing.
    counted = outcomes.counted & (outcomes.forecast.promise.name != "precision")
    return Summary(
        by_class=tally_groups(classes, counted, covered & counted, outcomes.weights),
        by_set_size=tally_groups(sizes, labelled, covered, outcomes.weights),
        counts={"unknown_label": int(np.count_nonzero(outcomes.truth < 0))},
        unknown_labels=_first_names({name: tally.rows for name, tally in unknown.items()}),
    )


def _probability_part(outcomes: Outcomes) -> Summary:
    if outcomes.forecast.probabilities is None:
        return Summary()
    known = _selection(outcomes.truth >= 0)
    probabilities, truth = outcomes.forecast.probabilities, outcomes.truth[known]
    weights = _of(outcomes.weights, known)
    if outcomes.forecast.task == "binary":
        return _binary_part(np.ascontiguousarray(probabilities[:, 1][known]), truth == 1, weights)
    return _multiclass_part(probabilities[known], truth.astype(np.int64), weights)


def _binary_part(probability: Floats, event: Bools, weights: Floats | None) -> Summary:
    miss, correct = event - probability, (probability > 0.5) == event
    return Summary(
        brier=Moments.of(miss * miss, weights),
        log_loss=_log_loss(np.abs(~event - probability), weights),
        confidence=_reliability(probability_keys(probability), probability, event, weights),
        counts={"correct": int(np.count_nonzero(correct))},
        weighted_counts=_weighed({"correct": correct}, weights),
    )


def _multiclass_part(probabilities: Floats, truth: Ints, weights: Floats | None) -> Summary:
    rows, classes = np.arange(len(truth)), np.arange(probabilities.shape[1])
    events = truth[:, None] == classes
    top = probabilities.argmax(axis=1)
    confidence = probabilities[rows, top]
    class_keys = probability_keys(probabilities, classes=len(classes)) + classes * PROBABILITY_KEYS
    by_cell = None if weights is None else weights.repeat(len(classes))
    return Summary(
        brier=Moments.of(((probabilities - events) ** 2).sum(axis=1), weights),
        log_loss=_log_loss(probabilities[rows, truth], weights),
        confidence=_reliability(probability_keys(confidence), confidence, top == truth, weights),
        per_class=_reliability(class_keys.ravel(), probabilities.ravel(), events.ravel(), by_cell),
        counts={"correct": int(np.count_nonzero(top == truth))},
        weighted_counts=_weighed({"correct": top == truth}, weights),
    )


def _log_loss(true_probability: Floats, weights: Floats | None) -> Moments:
    return Moments.of(-np.log(np.maximum(true_probability, _LEAST_PROBABILITY)), weights)


def _reliability(keys: Ints, probability: Floats, event: Bools, weights: Floats | None) -> Histogram:
    return Histogram.of(keys, probability, event, probability * (1 - probability), weights=weights)


def late_groups(before: Summary, now: Summary) -> Summary:
    """Return ``now`` with only the segments and classes whose labels have more than doubled."""

    def late(old: Mapping[str, Tally], new: Mapping[str, Tally]) -> dict[str, Tally]:
        return {
            name: each for name, each in new.items() if each.labelled > 2 * old.get(name, Tally()).labelled
        }

    segments = {name: late(before.by_segment.get(name, {}), each) for name, each in now.by_segment.items()}
    return replace(now, by_segment=segments, by_class=late(before.by_class, now.by_class))


def right_and_wrong(actions: Tally) -> Summary:
    """Return some actions as rows of two classes, either of whose labels may be the slower."""
    counts = {"right": actions.covered, "wrong": actions.labelled - actions.covered}
    classes = {name: Tally(rows, rows) for name, rows in counts.items() if rows}
    return Summary(replace(actions, weights=None), by_class=classes)


def scarce_classes(before: Summary, now: Summary, by: float = 0.5) -> set[str]:
    """Return the classes whose share of the labels is below that ``before`` by a part ``by``, or more."""
    return set(_lacking(before, now, now.labels.size, by))


def unlabelled_classes(before: Summary, now: Summary) -> set[str]:
    """Return the classes that are scarce among all rows, where rows without a label could be much of that."""
    total = now.labels
    rows = total.size * total.weight / total.labelled_weight if total.labelled else total.rows
    return {name for name, lack in _lacking(before, now, rows, 0.5).items() if rows - total.size > lack / 2}


def _lacking(before: Summary, now: Summary, rows: float, by: float) -> dict[str, float]:
    """Return how many of ``rows`` each class is short of, if Fisher's exact test rules out luck."""
    lacking, sizes, known = {}, now.class_sizes, before.labels.size
    for name, then in before.class_sizes.items():
        expected, found = then / known * rows, sizes.get(name, 0.0)
        if found < (1 - by) * expected:
            from scipy.stats import fisher_exact

            table = np.rint([[found, rows - found], [then, known - then]]).astype(np.int64)
            chance = fisher_exact(table, alternative="less").pvalue
            if chance * (len(before.by_class) - 1) < _CHANCE:
                lacking[name] = expected - found
    return lacking


@dataclass(frozen=True)
class DailyFigures:
    """The calibration rows by day, in time order. The means of ``width`` and ``brier`` may be absent."""

    rows: tuple[int, ...]
    covered: tuple[int, ...]
    width: tuple[float, ...] = ()
    brier: tuple[float, ...] = ()


@dataclass(frozen=True)
class Reference:
    """A model's promise, and its out-of-sample figures on the calibration rows.

    ``summary`` is empty for intervals made by another library. ``guaranteed`` is False for a method with
    no finite-sample guarantee, whose healthy coverage is then the summary's. ``tie_share`` is the share of
    calibration rows that are covered beyond the rank's due, because their scores tie at the threshold.
    Under ``mondrian``, each class (``owed_by_class``) or each value of one column (``owed_by_column``) is
    owed ``1 - alpha``. ``day_correlation`` is an upper bound on the correlation of misses within a day,
    and ``rows_per_day`` the calibration rows' size-weighted mean; both are None without timestamps.
    So is ``by_day``, which models logged by earlier releases also lack.
    """

    task: Task
    alpha: float
    n_calibration: int
    summary: Summary
    classes: tuple[str, ...] = ()
    guaranteed: bool = True
    tie_share: float = 0.0
    owed_by_class: bool = False
    owed_by_column: str | None = None
    day_correlation: float | None = None
    rows_per_day: float | None = None
    by_day: DailyFigures | None = None
    promise: Promise = COVERAGE

    @property
    def size(self) -> int:
        """How many unweighted rows the calibration rows that count are worth."""
        total = self.summary.total
        if total.labelled and not self.promise.is_quantile:
            return total.labelled
        return self.n_calibration if total.weights is None else total.counted(total.clumping).labelled

    @property
    def target(self) -> float:
        return round(1 - self.alpha, 12)

    @property
    def constant_width(self) -> bool:
        width = self.summary.width
        return width.count > 0 and width.variance <= (1e-6 * width.mean) ** 2
