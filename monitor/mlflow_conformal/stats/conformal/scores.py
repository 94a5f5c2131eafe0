"""Nonconformity scores, a regressor's likely error, and the sets and intervals that a threshold gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mlflow_conformal.stats.conformal.quantile import sorted_quantile
from mlflow_conformal.stats.outcomes import (
    COVERAGE,
    Bools,
    Floats,
    Ints,
    PredictionSets,
    Promise,
    Rows,
    taken,
)

_ALL_BUT_SIGN = 2**63 - 1
_BELOW_ONE = float(np.nextafter(1.0, 0.0))
_PENALTY_WEIGHTS = (0.001, 0.01, 0.1, 0.2, 0.5)
_STEPS = 16
_ROWS_FOR_EARLY_STOPPING = 200
# Keeps rows that the model fits exactly from getting a scale of zero.
_FLOOR = 0.02


@dataclass(frozen=True)
class Penalty:
    """What ``raps`` adds to a class's score: ``weight`` for each likelier class past the first ``free``."""

    weight: float
    free: int


def both_classes(positive: Floats) -> Floats:
    """Return (n, 2) probabilities from the positive class's, so that one number decides everything."""
    # Stored class by class, as all later work runs down one column at a time.
    both = np.empty((2, len(positive)))
    both[1] = positive
    np.subtract(1, both[1], out=both[0])
    return both.T


def class_scores(probabilities: Floats, score: str, penalty: Penalty | None = None) -> Floats:
    """Return the score (n, classes) that each row would have under each label.

    ``lac`` is one minus the class's probability (Sadinle et al., 2019). ``aps`` (Romano et al., 2020) is the
    summed probability of the classes that are strictly more likely, so it needs no random numbers and its
    sets hold the top class. ``raps`` adds a penalty for a low rank (Angelopoulos et al., 2021).

    >>> class_scores(np.array([[0.5, 0.25, 0.25]]), "aps").tolist()
    [[0.0, 0.5, 0.5]]
    >>> class_scores(np.array([[0.5, 0.125, 0.375]]), "raps", Penalty(weight=0.25, free=1)).tolist()
    [[0.0, 1.125, 0.5]]
    """
    if score == "lac":
        return probabilities[:, ::-1] if probabilities.shape[1] == 2 else 1 - probabilities
    order = np.argsort(-probabilities, axis=1)
    falling = np.take_along_axis(probabilities, order, axis=1)
    ahead = np.zeros_like(falling)
    summed = np.cumsum(falling[:, :-1], axis=1)
    if score == "raps":
        assert penalty is not None
        summed += penalty.weight * np.maximum(np.arange(1, falling.shape[1]) - penalty.free, 0)
    ahead[:, 1:] = np.where(falling[:, 1:] < falling[:, :-1], summed, 0.0)
    scores = np.empty_like(falling)
    np.put_along_axis(scores, order, np.maximum.accumulate(ahead, axis=1), axis=1)
    return scores


def choose_penalty(probabilities: Floats, labels: Ints, alpha: float) -> Penalty:
    """Leave free the ranks that hold ``1 - alpha`` of the labels, and weigh for the smallest sets."""
    rows = np.arange(len(labels))
    likelier = (probabilities > probabilities[rows, labels, None]).sum(axis=1)
    free = int(sorted_quantile(np.sort(likelier).astype(np.float64), alpha))

    def set_sizes(penalty: Penalty) -> int:
        scores = class_scores(probabilities, "raps", penalty)
        return int(np.count_nonzero(scores <= sorted_quantile(np.sort(scores[rows, labels]), alpha)))

    return min((Penalty(weight, free) for weight in _PENALTY_WEIGHTS), key=set_sizes)


def least_class_thresholds(
    probabilities: Floats, score: str, labels: Ints, penalty: Penalty | None = None
) -> Floats:
    """Return the least threshold at which ``class_forecast`` puts each row's label in its set."""
    binary = probabilities.shape[1] == 2
    scores = class_scores(probabilities, "lac" if binary else score, penalty)
    own: Floats = scores[np.arange(len(labels)), labels]
    return np.where(own > 0.5, own, 0.0) if binary and score == "aps" else own


def class_forecast(
    probabilities: Floats,
    score: str,
    thresholds: Floats,
    alpha: float,
    penalty: Penalty | None = None,
    promise: Promise = COVERAGE,
) -> PredictionSets:
    """Return the sets whose scores are within ``thresholds``, which broadcast to (n, classes)."""
    if promise.decides:
        sets = promise.candidates(probabilities) & (class_scores(probabilities, score) <= thresholds)
        return PredictionSets("multiclass" if sets.shape[1] > 2 else "binary", alpha, probabilities, sets)
    if probabilities.shape[1] > 2:
        sets = class_scores(probabilities, score, penalty) <= thresholds
        return PredictionSets("multiclass", alpha, probabilities, sets)
    # With two classes, aps is lac that never drops the likelier one.
    thresholds = np.maximum(thresholds, 0.5) if score == "aps" else thresholds
    reach = np.broadcast_to(thresholds, probabilities.shape)
    negative, positive = probabilities.T
    sets = np.stack([positive <= reach[:, 0], negative <= reach[:, 1]]).T
    lower, upper = positive - reach[:, 0], positive + reach[:, 1]
    # Rounding in p + q must not let the interval and the set disagree about the label 1.
    np.maximum(upper.clip(0, _BELOW_ONE, out=upper), sets[:, 1], out=upper)
    lower.clip(0, 1, out=lower)
    return PredictionSets("binary", alpha, probabilities, sets, lower=lower, upper=upper)


@dataclass(frozen=True)
class Band:
    """A regressor's estimate for n rows. A threshold q widens it to ``[low - q scale, high + q scale]``.

    ``absolute`` has ``low = high = point``; ``normalized`` adds a scale; ``cqr`` has two quantiles. Both
    bounds are then clipped to ``floor`` and ``ceiling``. With a ``side``, the other one is infinite.
    """

    point: Floats | None
    low: Floats
    high: Floats
    scale: Floats | float = 1.0
    floor: float | None = None
    ceiling: float | None = None
    side: str | None = None

    def take(self, rows: Rows) -> "Band":
        return replace(self, **taken(self, rows))

    def scores(self, truth: Floats) -> Floats:
        scores = self._larger(truth, self.low - truth, truth - self.high)
        scores /= self.scale
        return scores

    def covering_scores(self, truth: Floats) -> Floats:
        """Return the scores, rounded up wherever the interval at that threshold would just miss."""
        down, up = steps_to_reach(-truth, -self.low, self.scale), steps_to_reach(truth, self.high, self.scale)
        return self._larger(truth, down, up)

    def least_thresholds(self, truth: Floats) -> Floats:
        """Return the least threshold at which ``forecast`` covers each row, to the last bit."""
        down, up = fewest_steps(-truth, -self.low, self.scale), fewest_steps(truth, self.high, self.scale)
        return self._larger(truth, down, up)

    def _larger(self, truth: Floats, down: Floats, up: Floats) -> Floats:
        """Return the longer of the ways that the two bounds must go to reach a label. It edits both.

        An upper bound always reaches a label on the floor, and no lower bound reaches one below it.
        """
        if self.floor is not None:
            up[truth == self.floor], down[truth < self.floor] = -np.inf, np.inf
        if self.ceiling is not None:
            down[truth == self.ceiling], up[truth > self.ceiling] = -np.inf, np.inf
        return {"lower": down, "upper": up}[self.side] if self.side else np.maximum(down, up, out=down)

    def forecast(self, thresholds: Floats, alpha: float) -> PredictionSets:
        reach = thresholds * self.scale
        lower, upper = self.low - reach, self.high + reach
        if (self.floor, self.ceiling) != (None, None):
            lower, upper = (np.clip(each, self.floor, self.ceiling) for each in (lower, upper))
        if self.side:
            endless = np.full(len(lower), np.inf)
            lower, upper = (-endless, upper) if self.side == "upper" else (lower, endless)
        return interval_forecast(self.point, lower, upper, alpha)


def steps_to_reach(goal: Floats, start: Floats | float, step: Floats | float) -> Floats:
    """Return ``(goal - start) / step``, rounded so that ``start + result * step >= goal`` in floats.

    Without this, rows that tie at the threshold could all be missed by one unit in the last place.
    """
    steps: Floats = (goal - start) / step
    while (short := start + steps * step < goal).any():
        steps = np.where(short, np.nextafter(steps, np.inf), steps)
    return steps


@np.errstate(all="ignore")
def fewest_steps(goal: Floats, start: Floats | float, step: Floats | float) -> Floats:
    """Return the least float for which ``start + result * step >= goal``, as floats work that out.

    A sum is rounded, so that can be well below ``(goal - start) / step``.

    >>> 1000.1 - 1000, 1000 + 0.1 >= 1000.1, fewest_steps(np.array([1000.1]), 1000.0, 1.0).tolist()
    (0.10000000000002274, True, [0.09999999999996591])
    """
    # Whatever is past half-way from the float before the goal is rounded up to it.
    guess = np.where(np.isinf(goal), goal, goal - start - (goal - _next_float(goal, -1)) / 2)
    reach = _least(guess, lambda each: start + each >= goal)
    if np.ndim(step) == 0 and step == 1:
        return reach
    return _least(np.where(reach == 0, reach, reach / step), lambda each: each * step >= reach)


def _least(guess: Floats, holds: Callable[[Floats], Bools]) -> Floats:
    """Return the least float for which a test holds, from a guess that is within two floats of it."""
    least = _next_float(guess, -2)
    for _ in range(4):
        least = _next_float(least, ~holds(least))
    return np.where(np.isfinite(guess), least, guess)


def _next_float(values: Floats, count: Bools | int) -> Floats:
    """Return the floats ``count`` places further up. ``np.nextafter`` takes several times as long."""
    bits = values.view(np.int64)
    # With the other bits of negative floats flipped, floats and whole numbers are in the same order.
    places = (bits ^ (bits >> 63 & _ALL_BUT_SIGN)) + count
    return np.asarray((places ^ (places >> 63 & _ALL_BUT_SIGN)).view(np.float64))


def interval_forecast(point: Floats | None, lower: Floats, upper: Floats, alpha: float) -> PredictionSets:
    """Return a regression forecast. Crossed bounds are flagged, and meet at their middle."""
    crossed = lower > upper
    if crossed.any():
        lower, upper = lower.copy(), upper.copy()
        lower[crossed] = upper[crossed] = (lower[crossed] + upper[crossed]) / 2
    return PredictionSets(
        "regression", alpha, point=point, lower=lower, upper=upper, flags={"crossed": crossed}
    )


def is_covered(forecast: PredictionSets, truth: Floats) -> Bools:
    """Mark the rows whose set or interval holds the label. A missing or unknown label is in neither."""
    if forecast.sets is None:
        assert forecast.lower is not None and forecast.upper is not None
        inside = (forecast.lower <= truth) & (truth <= forecast.upper)
        return inside & ~forecast.flags["crossed"]
    if forecast.task == "binary":
        return np.asarray((forecast.sets[:, 0] & (truth == 0)) | (forecast.sets[:, 1] & (truth == 1)))
    known = truth >= 0
    rows, classes = forecast.sets.shape
    cells = np.arange(0, rows * classes, classes) + np.where(known, truth, 0).astype(np.int64)
    return known & forecast.sets.ravel().take(cells)


@dataclass(frozen=True, eq=False)
class Difficulty:
    """For d features, the bins' ``edges`` (d, bins - 1) and their factors' logs, ``effects`` (d, bins)."""

    edges: Floats
    effects: Floats
    typical: float

    def scale(self, features: Floats) -> Floats:
        """Return the expected absolute error of each row of ``features`` (n, d)."""
        logs = np.zeros(len(features))
        for column, edges, effects in zip(features.T, self.edges, self.effects, strict=True):
            logs += effects[np.searchsorted(edges, column)]
        return self.typical * np.exp(logs)


def fit_difficulty(features: Floats, errors: Floats, seed: int) -> tuple[Difficulty, Ints]:
    """Boost stumps on absolute ``errors``. Return the model, and the columns that it reads.

    The last column, the prediction itself, is always among them.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor

    n, d = features.shape
    typical = float(errors.mean()) or 1.0
    edges = np.quantile(features, np.arange(1, _STEPS) / _STEPS, axis=0).T
    bins = np.column_stack([np.searchsorted(*pair) for pair in zip(edges, features.T, strict=True)])
    stumps = HistGradientBoostingRegressor(
        loss="gamma",
        max_depth=1,
        learning_rate=0.2,
        max_iter=150 if n >= _ROWS_FOR_EARLY_STOPPING else 15,
        min_samples_leaf=max(10, n // 100),
        early_stopping=n >= _ROWS_FOR_EARLY_STOPPING,
        validation_fraction=0.2,
        random_state=seed,
    ).fit(bins, errors / typical + _FLOOR)
    # Stumps add on the log scale, so moving one feature at a time reads off the whole model.
    logs = np.log([stumps.predict(np.outer(np.arange(_STEPS), np.arange(d) == j)) for j in range(d)])
    effects = logs - logs[0, 0]
    used = np.flatnonzero(effects.any(axis=1) | (np.arange(d) == d - 1))
    return Difficulty(edges[used], effects[used], typical * float(np.exp(logs[0, 0]))), used
