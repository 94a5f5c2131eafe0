"""What a model promises, what it said about some rows, and how that turned out.

The rate goes by the name ``coverage`` in the code, and what it costs by the name ``width``. A decision is a
set that holds the one class to act on, or is empty. So it is kept where the set covers the label, and its
width is 1 where it acts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Hashes: TypeAlias = NDArray[np.uint64]

Rows: TypeAlias = Ints | Bools | slice
Task: TypeAlias = Literal["binary", "multiclass", "regression"]
Flag: TypeAlias = Literal["pooled", "crossed", "unseen_category", "likely", "reliable", "unlike_version"]
UNKNOWN_CLASS = -1.0


@dataclass(frozen=True)
class Promise:
    """``positive`` is the place of the class that recall and precision are of."""

    name: str = "coverage"
    positive: int | None = None

    @property
    def decides(self) -> bool:
        return self.name in ("recall", "precision", "accuracy")

    @property
    def is_quantile(self) -> bool:
        """Whether the rows that count are the same at every threshold, so that it is a conformal quantile."""
        return self.name not in ("precision", "accuracy")

    @property
    def side(self) -> str | None:
        """The only bound that a regressor gives, if it does not give both."""
        return self.name if self.name in ("upper", "lower") else None

    def counted(self, sets: Bools | None, truth: Floats) -> Bools:
        """Mark the rows that count. Those without a label never do."""
        if self.name == "recall":
            return np.asarray(truth == self.positive)
        return ~np.isnan(truth) if sets is None or self.is_quantile else ~np.isnan(truth) & sets.any(axis=1)

    def candidates(self, probabilities: Floats) -> Bools:
        """Mark the class that each row would be acted on as: the positive one, or else its likeliest."""
        place = probabilities.argmax(axis=1)[:, None] if self.positive is None else self.positive
        return np.broadcast_to(np.arange(probabilities.shape[1]) == place, probabilities.shape)

    @property
    def rate(self) -> str:
        """The rate's name in sentences, metrics and alerts."""
        return self.name if self.decides else "coverage"

    @property
    def cost(self) -> str:
        if self.decides:
            return "share of rows acted on"
        return "mean distance of the bound" if self.side else "mean width"

    @property
    def row(self) -> str:
        """The name of a row that counts."""
        if self.is_quantile:
            return "positive row" if self.decides else "labelled row"
        return "labelled action"

    def verb(self, *, past: bool = False) -> str:
        """Return the words between a model and its rate."""
        if not self.decides:
            return "covered" if past else "covers"
        return f"{'had' if past else 'has'} {'an' if self.name == 'accuracy' else 'a'} {self.name} of"


COVERAGE = Promise()


@dataclass(frozen=True)
class PredictionSets:
    """Predictions for n rows at one alpha.

    A classifier has ``sets`` and ``probabilities``, both (n, classes); for a binary one, column 1 is the
    positive class. Binary and regression models have ``lower`` and ``upper``, and a regressor has
    ``point``. A prediction log may lack the probabilities, the point, or a binary model's bounds. A decision
    has no bounds, and the open side of a one-sided bound is infinite.
    """

    task: Task
    alpha: float
    probabilities: Floats | None = None
    sets: Bools | None = None
    point: Floats | None = None
    lower: Floats | None = None
    upper: Floats | None = None
    flags: Mapping[Flag, Bools] = field(default_factory=dict)
    promise: Promise = COVERAGE

    @property
    def set_size(self) -> Ints:
        assert self.sets is not None
        return np.asarray(np.einsum("ij->i", self.sets, dtype=np.int64))

    @property
    def width(self) -> Floats:
        if self.lower is None or self.upper is None:
            return self.set_size.astype(np.float64)
        if side := self.promise.side:
            return np.asarray(np.abs(getattr(self, side) - self.point))
        return self.upper - self.lower

    def flagged(self, flags: Mapping[Flag, Bools]) -> "PredictionSets":
        return replace(self, flags={**self.flags, **flags})

    def take(self, rows: Rows) -> "PredictionSets":
        flags = {flag: marked[rows] for flag, marked in self.flags.items()}
        return replace(self, **taken(self, rows), flags=flags)


@dataclass(frozen=True)
class Groups:
    """Names for n rows: row i is ``names[codes[i]]``, or has no name where its code is -1."""

    codes: Ints
    names: tuple[str, ...]

    def take(self, rows: Rows) -> "Groups":
        return Groups(self.codes[rows], self.names)


@dataclass(frozen=True)
class Outcomes:
    """A forecast beside its labels.

    ``truth`` is the target, or the class's column in the forecast; NaN where the label is missing, and
    ``UNKNOWN_CLASS`` where the model never knew it, in which case ``unknown`` names it. ``covered`` is
    False in both cases. ``levels`` (regression) is the share of calibration scores below the row's own:
    the row is covered at every nominal coverage above that.

    ``scores`` and ``score_groups`` are there if they were asked for. A row's score is the least threshold
    that covers it: NaN without a label, and infinite for an unknown one. Its group is the place of the
    threshold that judges it.

    ``weights`` are above zero, and say how many rows of the population each row stands for.
    """

    forecast: PredictionSets
    truth: Floats
    covered: Bools
    classes: tuple[str, ...] = ()
    levels: Floats | None = None
    unknown: Groups | None = None
    scores: Floats | None = None
    score_groups: Ints | None = None
    weights: Floats | None = None

    @property
    def labelled(self) -> Bools:
        return ~np.isnan(self.truth)

    @property
    def counted(self) -> Bools:
        """Mark the rows that the promise is about. No other is ``covered``."""
        return self.forecast.promise.counted(self.forecast.sets, self.truth)

    @property
    @np.errstate(over="ignore", invalid="ignore")
    def interval_scores(self) -> Floats:
        """Winkler's score (Gneiting and Raftery, 2007); for one bound, the pinball loss over alpha."""
        said, truth = self.forecast, self.truth
        assert said.lower is not None and said.upper is not None
        outside = np.maximum(said.lower - truth, 0) + np.maximum(truth - said.upper, 0)
        if said.promise.side:
            return np.asarray(np.minimum(said.upper - truth, truth - said.lower) + outside / said.alpha)
        return np.asarray(said.width + 2 / said.alpha * outside)

    def take(self, rows: Rows) -> "Outcomes":
        """Return the outcomes of some rows."""
        unknown = self.unknown and self.unknown.take(rows)
        return replace(self, **taken(self, rows), forecast=self.forecast.take(rows), unknown=unknown)


def taken(holder: object, rows: Rows) -> dict[str, Any]:
    """Return some rows of each array among a dataclass's fields."""
    return {name: each[rows] for name, each in vars(holder).items() if isinstance(each, np.ndarray)}
