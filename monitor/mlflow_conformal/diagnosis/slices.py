"""The search for the part of the rows where coverage is worst."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import xlogy

from mlflow_conformal.diagnosis.columns import CodedColumn, cut_points, read_column
from mlflow_conformal.stats.arrays import Bools, Floats
from mlflow_conformal.stats.metrics.tally import Tally

_LEAST_ROWS = 100
_LEAST_SLICE = 15
_LEVELS_TRIED = 50
_FEW_NUMBERS = 24
_COLUMNS_PAIRED = 30
_FIRST_CONDITIONS = 8
# In log-likelihood: about what the best of many useless second conditions adds by chance.
_PRICE_OF_SECOND = 7.0
_FALSE_ALARM = 0.01
_GAP_THAT_MATTERS = 0.02


@dataclass(frozen=True)
class Slice:
    """Rows that meet one or two conditions. ``tally`` and ``rest`` count only rows unused by the search.

    It is ``confirmed`` if its coverage there is below the rest's by more than chance.
    """

    description: str
    tally: Tally
    rest: Tally
    confirmed: bool


@dataclass(frozen=True)
class _Conditions:
    """The conditions tried on a column: (relation, value) for each, and the rows that meet it."""

    column: CodedColumn
    terms: list[tuple[str, float]]
    rows: Bools

    def describe(self, index: int) -> str:
        relation, value = self.terms[index]
        if relation == "is missing":
            return f"{self.column.name} is missing"
        return f"{self.column.name} {relation} {self.column.show(value)}"


def worst_slice(sample: pd.DataFrame, covered: Bools) -> Slice | None:
    """Search a random half of some labelled rows for low coverage, and measure it on the other half.

    With independent rows and no weak slice, at most 1% of samples confirm one. Returns None if there
    are too few rows, or nothing to tell apart. The same rows always give the same answer.
    """
    if len(sample) < _LEAST_ROWS:
        return None
    order = np.random.default_rng(0).permutation(len(sample))
    covered, half = np.asarray(covered, dtype=bool)[order], len(order) // 2
    missed = ~covered[:half]
    columns = (read_column(name, series) for name, series in sample.items())
    tried = (_conditions(CodedColumn(each.name, each.values[order], each.levels), half) for each in columns)
    promising = heapq.nlargest(_COLUMNS_PAIRED, tried, key=lambda each: _alone(each, missed).max(initial=0))
    if not (chosen := _search(promising, missed)):
        return None
    inside = np.logical_and.reduce([each.rows[index, half:] for each, index in chosen])
    parts = covered[half:][inside], covered[half:][~inside]
    tally, rest = (Tally(len(each), len(each), int(each.sum())) for each in parts)
    if not (tally.rows and rest.rows):
        return None
    description = " and ".join(each.describe(index) for each, index in chosen)
    return Slice(description, tally, rest, _is_worse(tally, rest))


def _conditions(column: CodedColumn, half: int) -> _Conditions:
    ordered = CodedColumn(column.name, column.values[:half]).present
    distinct, counts = np.unique(ordered, return_counts=True)
    equal = cuts = ordered[:0]
    if column.levels is not None or len(distinct) <= _FEW_NUMBERS:
        commonest = np.argsort(-counts, kind="stable")[:_LEVELS_TRIED]
        equal = distinct[commonest[counts[commonest] >= _LEAST_SLICE]]
    if column.levels is None and len(distinct) > 2:
        cuts = cut_points(ordered, 10)
    terms = [(sign, each) for sign, values in (("=", equal), ("<=", cuts), (">", cuts)) for each in values]
    values = column.values
    rows = [values == equal[:, None], values <= cuts[:, None], values > cuts[:, None], np.isnan(values)]
    return _Conditions(column, [*terms, ("is missing", 0.0)], np.vstack(rows))


def _alone(conditions: _Conditions, missed: Bools) -> Floats:
    rows = conditions.rows[:, : len(missed)]
    return _excess(rows.sum(axis=1), rows[:, missed].sum(axis=1), missed)


def _search(columns: Sequence[_Conditions], missed: Bools) -> list[tuple[_Conditions, int]]:
    """Return the best condition, or the best pair that holds one of the leading columns' best."""
    if not columns:
        return []
    every = [(each, index) for each in columns for index in range(len(each.terms))]
    rows = np.vstack([each.rows[:, : len(missed)] for each in columns]).astype(np.float32)
    leading = [(each, _alone(each, missed)) for each in columns[:_FIRST_CONDITIONS]]
    firsts = [(each, int(excess.argmax())) for each, excess in leading]
    first_rows = np.array([each.rows[index, : len(missed)] for each, index in firsts], dtype=np.float32)
    paired = _excess(first_rows @ rows.T, (first_rows * missed) @ rows.T, missed)
    single = leading[0][1].max()
    if paired.max() <= single + _PRICE_OF_SECOND:
        return firsts[:1] if single > 0 else []
    first, second = divmod(int(paired.argmax()), len(every))
    return [firsts[first], every[second]]


def _excess(rows: np.ndarray, misses: np.ndarray, missed: Bools) -> Floats:
    """Return the log-likelihood gained by giving a slice its own miss rate; 0 unless that is higher."""
    rows, misses = rows.astype(np.float64), misses.astype(np.float64)
    all_rows, all_misses = np.array([len(missed), missed.sum()], dtype=np.float64)
    gain = _fit(misses, rows) + _fit(all_misses - misses, all_rows - rows) - _fit(all_misses, all_rows)
    sizeable = (rows >= _LEAST_SLICE) & (all_rows - rows >= _LEAST_SLICE)
    return np.where(sizeable & (misses * all_rows > all_misses * rows), gain, 0.0)


def _fit(misses: Floats, rows: Floats) -> Floats:
    return np.asarray(xlogy(misses, misses) + xlogy(rows - misses, rows - misses) - xlogy(rows, rows))


def _is_worse(tally: Tally, rest: Tally) -> bool:
    """Fisher's one-sided exact test, and a gap large enough to matter."""
    from scipy.stats import hypergeom

    p_value = hypergeom.cdf(tally.covered, tally.rows + rest.rows, tally.covered + rest.covered, tally.rows)
    gap = rest.covered / rest.rows - tally.covered / tally.rows
    return bool(p_value <= _FALSE_ALARM and gap >= _GAP_THAT_MATTERS)
