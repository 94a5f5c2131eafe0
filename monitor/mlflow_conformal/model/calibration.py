"""All that calibration learnt, and which predictions are tight enough to act on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits
from mlflow_conformal.columns.categories import Label, Vocabulary, hash_columns, with_rounded_fractions
from mlflow_conformal.columns.labels import read_truth, truth_hashes
from mlflow_conformal.columns.values import as_numbers
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.scoring import RecalibrationReport, RowEstimates, Scorer
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.model.thresholds import Mondrian, Split, Thresholds, Weighted
from mlflow_conformal.stats.conformal.quantile import (
    check_alpha,
    require_rows,
    sorted_quantile,
    tied_beyond_rank,
)
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.outcomes import Bools, Floats, Groups, Hashes, PredictionSets, Promise, Task

# A logged model carries every module that is imported above, and only jobs need these.
if TYPE_CHECKING:
    from mlflow_conformal.options.versions import RuleOptions
    from mlflow_conformal.stats.conformal.adaptive import Adapter
    from mlflow_conformal.stats.metrics.overlap import RareRows

RULES = ("relative_bounds", "absolute_width", "relative_width")


@dataclass(frozen=True)
class Rule:
    """A test of an interval against its prediction, among rows of at least ``min_probability``."""

    name: str
    limit: float = 0.3
    min_probability: float | None = None

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise InputError(f"rule must be one of {', '.join(RULES)}, got {self.name!r}.")
        if not (isinstance(self.limit, Real) and 0 <= self.limit < math.inf):
            raise InputError(f"limit must be a number of 0 or more, got {self.limit!r}.")
        least = self.min_probability
        if least is not None and not (isinstance(least, Real) and 0 <= least <= 1):
            raise InputError(f"min_probability must be between 0 and 1, got {least!r}.")

    @classmethod
    def of(cls, options: "RuleOptions") -> "Rule | None":
        return None if options.rule is None else cls(options.rule, options.limit, options.min_probability)

    def check_task(self, task: Task) -> None:
        if task == "multiclass":
            raise InputError("A rule needs intervals, and a multiclass model gives sets. Use set_size == 1.")
        if task == "regression" and self.min_probability is not None:
            raise InputError("min_probability needs a binary classifier, got a regressor. Leave it out.")

    def judge(self, centre: Floats, lower: Floats, upper: Floats) -> tuple[Bools, Bools]:
        """Mark the likely rows, and the reliable ones among them."""
        likely = centre >= (-np.inf if self.min_probability is None else self.min_probability)
        if self.name == "relative_bounds":
            ends = centre * (1 - self.limit), centre * (1 + self.limit)
            tight = (lower >= np.minimum(*ends)) & (upper <= np.maximum(*ends))
        else:
            tight = upper - lower <= self.limit * (np.abs(centre) if self.name == "relative_width" else 1)
        return likely, likely & tight

    def mark(self, forecast: PredictionSets) -> PredictionSets:
        """Add the flags ``likely`` and ``reliable``, if the forecast has what the rule needs."""
        centre = forecast.point if forecast.probabilities is None else forecast.probabilities[:, 1]
        if centre is None or forecast.lower is None or forecast.upper is None:
            return forecast
        likely, trusted = self.judge(centre, forecast.lower, forecast.upper)
        return forecast.flagged({"likely": likely, "reliable": trusted})


def reliable(
    predictions: pd.DataFrame, *, rule: str, limit: float = 0.3, min_probability: float | None = None
) -> pd.Series:
    """Mark the predictions that are tight enough to act on.

    Args:
        predictions: The output of ``predict``.
        rule: ``relative_bounds`` asks that both bounds lie within ``limit * p`` of p; ``absolute_width``
            that the width is at most ``limit``; ``relative_width`` that it is at most ``limit * p``.
            Here p is the probability, or a regressor's prediction.
        limit: The rule's limit.
        min_probability: Only rows with at least this probability can be reliable.

    >>> served = pd.DataFrame({"probability": [0.9, 0.8], "lower": [0.7, 0.4], "upper": [1.0, 1.0]})
    >>> reliable(served, rule="relative_bounds").tolist()
    [True, False]
    """
    chosen = Rule(rule, limit, min_probability)
    columns = list(getattr(predictions, "columns", ()))
    centre = "probability" if "probability" in columns else "prediction"
    if not {centre, "lower", "upper"} <= set(columns):
        raise InputError(
            "predictions must have the columns lower, upper and probability or prediction, as a binary or "
            f"regression model's predict gives them, got {columns[:12]}."
        )
    chosen.check_task("binary" if centre == "probability" else "regression")
    _, trusted = chosen.judge(*(as_numbers(predictions[name]) for name in (centre, "lower", "upper")))
    return pd.Series(trusted, index=predictions.index, name="reliable")


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """``classes`` is empty for a regressor, and (negative, positive) for a binary model.

    ``positive_column`` is the positive class's place in the base model's probabilities. ``options`` are
    the keywords that ``calibrate`` was given, and ``notes`` what its caller should know. ``sample`` holds
    some calibration rows in ``comparable`` form, and ``calibration_hashes`` the ``row_hashes`` of all;
    ``rounded_hashes`` are the second of their ``labelled_hashes``, if the model has them. ``segments`` are
    the columns that were named as such; the reference also has figures for other inputs of few values.

    ``output_hashes`` are of the same rows' estimates, by which a prediction log can be matched with them.
    ``fitted_hashes`` are of the rows that ``train`` fitted the base model on, with its ``class_weight``.
    ``served_alpha`` is the version's own, if this is another level of it.
    """

    schema: Schema
    classes: tuple[Label, ...]
    positive_column: int
    scorer: Scorer
    thresholds: Thresholds
    reference: Reference
    calibration_hashes: Hashes
    options: Mapping[str, Any]
    sample: pd.DataFrame | None = None
    recalibration: RecalibrationReport | None = None
    time_column: str | None = None
    notes: tuple[str, ...] = ()
    segments: tuple[str, ...] = ()
    rounded_hashes: Hashes | None = None
    output_hashes: Hashes | None = None
    fitted_hashes: Hashes | None = None
    class_weight: str | None = None
    served_alpha: float | None = None

    def __repr__(self) -> str:
        return (
            f"Spec(task={self.task!r}, alpha={self.alpha}, method={self.method!r}, score={self.score!r}, "
            f"n_calibration={self.reference.n_calibration})"
        )

    @property
    def task(self) -> Task:
        return self.reference.task

    @property
    def alpha(self) -> float:
        return self.reference.alpha

    @property
    def promise(self) -> Promise:
        return self.reference.promise

    @property
    def method(self) -> str:
        return str(self.options["method"])

    @property
    def score(self) -> str:
        return self.scorer.score

    @property
    def target(self) -> str | None:
        target: str | None = self.options["target"]
        return target

    @property
    def by(self) -> tuple[str, ...]:
        """The columns whose values make Mondrian's groups."""
        return tuple(self.thresholds.columns) if isinstance(self.thresholds, Mondrian) else ()

    @property
    def named_segments(self) -> list[str]:
        """Earlier releases did not record ``segments``, but one that is no input must have been named."""
        return [x for x in self.reference.summary.by_segment if x in self.segments or x not in self.inputs]

    @property
    def rule(self) -> Rule | None:
        name, limit, least = (self.options[key] for key in ("rule", "limit", "min_probability"))
        return None if name is None else Rule(name, limit, least)

    @property
    def scores(self) -> Floats:
        """The calibration scores, ascending."""
        return self.thresholds.scores

    @property
    def inputs(self) -> Mapping[str, Kind]:
        """The columns that predictions need, in order, with the kind to read each as."""
        return {column.name: column.read_as for column in self.schema.columns}

    @property
    def is_from_log(self) -> bool:
        """Whether calibration saw no features, so that its rows are known by their estimates alone."""
        return self.output_hashes is not None and np.array_equal(
            self.output_hashes[0], self.calibration_hashes
        )

    def fitting_hashes(self, X: Any, y: Any) -> Hashes:
        """Return what ``fitted_hashes`` holds for labelled rows. No setting of a calibration changes it."""
        features = Schema(self.schema.columns[: self.schema.n_features], self.schema.n_features)
        classes = Vocabulary(tuple(self.options["classes"] or ()))
        return labelled_hashes(features, X, *read_truth(y, len(X), classes))[1]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes)

    @cached_property
    def rare_rows(self) -> "RareRows":
        from mlflow_conformal.stats.metrics.overlap import RareRows

        return RareRows.of(self.calibration_hashes)

    @property
    def output_columns(self) -> tuple[str, ...]:
        """The columns of ``predict``, in order."""
        promise, each_class = self.promise, tuple(f"probability_{name}" for name in self.reference.classes)
        if promise.side:
            return "prediction", promise.side
        if promise.decides:
            has_one = self.task == "binary" or promise.positive is not None
            return "prediction", *(("probability",) if has_one else each_class), "act"
        bounds, sets = ("lower", "upper", "width"), ("set", "set_size")
        is_venn_abers = self.options["recalibration"] == "venn_abers"
        pair = ("probability_lower", "probability_upper") if is_venn_abers else ()
        by_task = {
            "binary": ("probability", *bounds, *sets, *pair),
            "multiclass": (*each_class, *sets),
            "regression": bounds,
        }
        return ("prediction", *by_task[self.task], *(("reliable",) if self.rule else ()))

    @property
    def score_groups(self) -> tuple[Floats, ...]:
        """The ascending scores behind each threshold: each Mondrian group's, and last the pooled ones.

        A group that uses the pooled threshold has none.
        """
        return tuple(scores for scores, _ in self._weighted_groups)

    @property
    def _weighted_groups(self) -> list[tuple[Floats, Floats | None]]:
        if not isinstance(method := self.thresholds, Mondrian):
            return [(self.scores, method.weights)]
        groups, small = method.groups, enumerate(method.groups.too_small(self.alpha)[:-1])
        own = [(np.empty(0), None) if few else (groups.group(at), groups.weights_of(at)) for at, few in small]
        return [*own, method.pool(self.alpha)]

    @cached_property
    def adapter(self) -> "Adapter":
        from mlflow_conformal.stats.conformal.adaptive import Adapter

        return Adapter.of(self._weighted_groups, self.alpha, self.score, localized=self.method == "localized")

    def require_adaptable(self) -> None:
        if self.served_alpha is not None:
            raise InputError(f"adapt corrects the version's own alpha, {self.served_alpha}. Leave one out.")
        if not self.promise.is_quantile:
            raise InputError(
                f"adapt follows a quantile of the scores, and {self.promise.name} is none. Leave out "
                "--adapt, and calibrate again on recent rows when it falls."
            )
        if isinstance(self.thresholds, Weighted):
            raise InputError(
                "adapt needs one threshold for all rows or for each group, and method 'kernel' finds one for "
                "each row. Calibrate with --method localized, or leave out --adapt."
            )
        remedy = "Calibrate with fewer, or leave out --adapt."
        limits.enforce(len(self.score_groups) - 1, limits.ADAPTED_GROUPS, "groups under adapt", remedy)

    def checked_alpha(self, alpha: float | None) -> float:
        """Return the alpha of one request: the model's own, or one that its scores are enough for."""
        if alpha is None:
            return self.alpha
        require_rows(len(self.scores), alpha := check_alpha(alpha))
        return alpha

    def at_alpha(self, alpha: float) -> "Calibration":
        """Return the same scores at another level. What calibration measured is no yardstick for that."""
        if (alpha := self.checked_alpha(alpha)) == self.alpha:
            return self
        self.threshold(alpha)
        ties = tied_beyond_rank(self.scores, alpha) / len(self.scores) if self.promise.is_quantile else 0.0
        reference = replace(self.reference, alpha=alpha, summary=Summary(), tie_share=ties, by_day=None)
        return replace(
            self, reference=reference, options={**self.options, "alpha": alpha}, served_alpha=self.alpha
        )

    def threshold(self, alpha: float | None = None) -> float:
        """Return the conformal quantile of the scores; under ``mondrian``, that which small groups share."""
        alpha = self.checked_alpha(alpha)
        if isinstance(self.thresholds, Split | Mondrian):
            return self.thresholds.threshold(alpha)
        return sorted_quantile(self.scores, alpha)

    def comparable(self, X: Any) -> pd.DataFrame:
        """Return the inputs as float64 (times in seconds) or as categories of text, keeping unseen values."""
        return self.schema.comparable(X)

    def row_hashes(self, X: Any, y: Any = None) -> Hashes:
        """Return a hash of each row's inputs, and label if given, that ignores types and spellings."""
        frame = self.schema.select(X)
        labels = () if y is None else (truth_hashes(*read_truth(y, len(frame), self.vocabulary)),)
        return hash_columns(chain(input_words(self.schema, frame), labels), len(frame))


def input_words(schema: Schema, X: Any) -> Iterator[Floats | Hashes]:
    frame = schema.select(X)
    return (column.words(frame[column.name]) for column in schema.columns)


def labelled_hashes(schema: Schema, X: Any, truth: Floats, unknown: Groups | None) -> tuple[Hashes, Hashes]:
    """Return ``row_hashes`` with labels, and hashes that also survive float32 or six decimals."""
    exact = list(input_words(schema, X))
    rounded = (
        with_rounded_fractions(words) if column.kind == "number" else words
        for column, words in zip(schema.columns, exact, strict=True)
    )
    return (
        hash_columns([*exact, truth_hashes(truth, unknown)], len(truth)),
        hash_columns(chain(rounded, [truth_hashes(with_rounded_fractions(truth), unknown)]), len(truth)),
    )


def output_hashes(estimate: RowEstimates, truth: Floats, unknown: Groups | None) -> Hashes:
    """Return the two rows of ``labelled_hashes``, with each row's estimate in place of its features."""
    # A log gives the last class's probability as it is, and a binary model's other one only by subtraction.
    if isinstance(estimate, Band):
        exact = estimate.high if estimate.side == "upper" else estimate.low
    else:
        exact = np.ascontiguousarray(estimate[:, -1])
    rounded = with_rounded_fractions(exact), truth_hashes(with_rounded_fractions(truth), unknown)
    return np.array(
        [hash_columns(each, len(truth)) for each in ((exact, truth_hashes(truth, unknown)), rounded)]
    )
