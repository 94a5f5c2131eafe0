"""Maps from a model's probabilities to better calibrated ones, held as plain arrays."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import expit, logit, logsumexp, softmax

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.conformal.scores import both_classes
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints

_FOLDS = 5
_LEAST_PROBABILITY = 1e-7
_ABOVE_ZERO = 1e-12
# One fitted number seldom gains more than the loss of this many rows by chance.
_ROWS_OF_CHANCE = 4
_BY_AUTO = ("temperature", "platt", "isotonic")

# Pooled blocks of an isotonic fit, as a linked stack: events, rows, and the blocks beyond.
_Blocks: TypeAlias = "tuple[float, float, _Blocks] | None"


@dataclass(frozen=True, eq=False)
class Recalibrator:
    """One table for a binary model; else one for each class against the rest, followed by normalising.

    A table is (slope, intercept) on the log-odds for ``platt``; rows of knots and values for ``isotonic``;
    and rows of knots, lower and upper probabilities for ``venn_abers``. Under ``temperature`` the one
    table holds the number that divides the logits of all classes (Guo et al., 2017).
    """

    method: str
    tables: tuple[Floats, ...]

    def apply(self, probabilities: Floats) -> Floats:
        if self.method == "temperature":
            scaled: Floats = softmax(_logits(probabilities) / self.tables[0][0], axis=1)
            return both_classes(scaled[:, 1]) if scaled.shape[1] == 2 else scaled
        if len(self.tables) == 1:
            return both_classes(self._map(self.tables[0], probabilities[:, 1]))
        mapped = np.column_stack(
            [self._map(*pair) for pair in zip(self.tables, probabilities.T, strict=True)]
        )
        mapped[~mapped.any(axis=1)] = 1.0
        return np.asarray(mapped / mapped.sum(axis=1, keepdims=True))

    def _map(self, table: Floats, probability: Floats) -> Floats:
        if self.method == "platt":
            return np.asarray(expit(table[0] * _log_odds(probability) + table[1]))
        if self.method == "isotonic":
            return np.asarray(np.interp(probability, table[0], table[1]))
        low, high = venn_abers_pair(table, probability)
        return high / (1 - low + high)


def fit_recalibrator(
    method: str, probabilities: Floats, truth: Ints, weights: Floats | None = None
) -> Recalibrator:
    """Fit the map of Guo et al. (2017), Platt (1999), Zadrozny and Elkan (2002) or Vovk and Petej (2014)."""
    if method == "temperature":
        return Recalibrator(method, (np.array([_fit_temperature(_logits(probabilities), truth, weights)]),))
    fit = {"platt": _fit_platt, "isotonic": _fit_isotonic, "venn_abers": _fit_venn_abers}[method]
    columns = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    tables = tuple(fit(probabilities[:, each], truth == each, weights) for each in columns)
    return Recalibrator(method, tables)


def choose_recalibration(probabilities: Floats, truth: Ints, weights: Floats | None = None) -> str | None:
    """Return ``temperature``, ``platt``, ``isotonic`` or None, by the least cross-validated Brier score."""
    # Stratified folds would share one base rate, and so flatter a fitted intercept.
    folds = np.arange(len(truth)) % _FOLDS
    events = truth[:, None] == np.arange(probabilities.shape[1])
    worth = np.ones((len(truth), 1)) if weights is None else weights[:, None]
    losses: dict[str | None, float] = {None: (worth * (probabilities - events) ** 2).sum()}
    for method in _BY_AUTO:
        losses[method] = 0.0
        for held in (folds == fold for fold in range(_FOLDS)):
            rest = None if weights is None else weights[~held]
            fitted = fit_recalibrator(method, probabilities[~held], truth[~held], rest)
            losses[method] += (worth[held] * (fitted.apply(probabilities[held]) - events[held]) ** 2).sum()
    rows = worth.sum() ** 2 / (worth**2).sum()
    if losses["temperature"] > losses[None] * (1 - _ROWS_OF_CHANCE / rows):
        del losses["temperature"]
    return min(losses, key=losses.__getitem__)


def venn_abers_pair(table: Floats, probability: Floats) -> tuple[Floats, Floats]:
    """Return the isotonic fit at each probability, had its row been added as a 0, and as a 1."""
    knots, low, high = table
    return (
        np.append(0.0, low)[np.searchsorted(knots, probability, side="right")],
        np.append(high, 1.0)[np.searchsorted(knots, probability)],
    )


def _log_odds(probability: Floats) -> Floats:
    return np.asarray(logit(np.clip(probability, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)))


def _logits(probabilities: Floats) -> Floats:
    # Of two classes, the first has what the second leaves, which is not exact near zero.
    inexact = probabilities.shape[1] == 2 or ~probabilities.all(axis=1, keepdims=True)
    return np.asarray(np.log(probabilities + _ABOVE_ZERO * inexact))


def _fit_temperature(logits: Floats, truth: Ints, weights: Floats | None) -> float:
    from scipy.optimize import minimize_scalar

    own = logits[np.arange(len(truth)), truth]

    def log_loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        return float(np.average(logsumexp(logits / temperature, axis=1) - own / temperature, weights=weights))

    return float(np.exp(minimize_scalar(log_loss, bounds=(-10, 10), options={"xatol": 1e-8}).x))


def _fit_platt(probability: Floats, event: Bools, weights: Floats | None) -> Floats:
    from sklearn.linear_model import LogisticRegression

    # Platt's softened targets keep the fit finite when the classes are separated, or one is absent.
    events, others = event.sum(), (~event).sum()
    target = np.where(event, (events + 1) / (events + 2), 1 / (others + 2))
    worth = 1.0 if weights is None else weights / weights.mean()
    fitted = LogisticRegression(C=1e6, tol=1e-8, max_iter=1_000).fit(
        np.tile(_log_odds(probability), 2)[:, None],
        np.repeat([1, 0], len(event)),
        sample_weight=np.concatenate([worth * target, worth * (1 - target)]),
    )
    return np.array([fitted.coef_[0, 0], fitted.intercept_[0]])


def _fit_isotonic(probability: Floats, event: Bools, weights: Floats | None) -> Floats:
    from sklearn.isotonic import IsotonicRegression

    fitted = IsotonicRegression().fit(probability, event.astype(np.float64), weights)
    return np.array([fitted.X_thresholds_, fitted.y_thresholds_])


def _fit_venn_abers(probability: Floats, event: Bools, weights: Floats | None) -> Floats:
    if weights is not None:
        raise InputError("recalibration='venn_abers' cannot use weights. Use 'isotonic' or 'platt'.")
    knots, slots = np.unique(probability, return_inverse=True)
    cells = list(zip(np.bincount(slots, event).tolist(), np.bincount(slots).tolist(), strict=True))
    left, right = _fits_before(cells, 1), _fits_before(cells[::-1], -1)[::-1]
    sides = list(zip(cells, left, right, strict=True))
    low, high = (
        [_pool(events + label, rows + 1, before, after) for (events, rows), before, after in sides]
        for label in (0, 1)
    )
    return np.array([knots, low, high])


def _fits_before(cells: list[tuple[float, int]], direction: int) -> list[_Blocks]:
    """Return, for each cell, the isotonic fit of the cells before it."""
    fits: list[_Blocks] = [None]
    for cell in cells[:-1]:
        events, rows, beyond = cell[0], float(cell[1]), fits[-1]
        while beyond and direction * (beyond[0] * rows - events * beyond[1]) >= 0:
            events, rows, beyond = events + beyond[0], rows + beyond[1], beyond[2]
        fits.append((events, rows, beyond))
    return fits


def _pool(events: float, rows: float, left: _Blocks, right: _Blocks) -> float:
    """Pool a cell with the blocks on either side that are out of order with it, and return its rate."""
    while True:
        if left and left[0] * rows > events * left[1]:
            events, rows, left = events + left[0], rows + left[1], left[2]
        elif right and right[0] * rows < events * right[1]:
            events, rows, right = events + right[0], rows + right[1], right[2]
        else:
            return events / rows
