"""A bounded sample of a window's rows, its columns, and the search for the slice where coverage is worst."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import xlogy

from mlflow_conformal.model.baseline import FEWEST_SHARING, WITHHELD, is_personal, shareable
from mlflow_conformal.model.rows import as_time
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Bools, Floats, Groups, Hashes, Ints, taken
from mlflow_conformal.text import clip, one_line

# Kolmogorov's bound at 1%, for the largest excursion of a sum from its trend.
_SURE_CHANGE = 1.63
_LONGEST_TEXT = 40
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


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of lowest ``priority``, a hash. They serve diagnosis, and are never stored.

    ``truth`` is as in ``Outcomes``, and ``clock`` holds their times, in microseconds since 1970.
    """

    rows: pd.DataFrame
    priority: Hashes
    truth: Floats
    covered: Bools
    size: int = 4_000
    clock: Ints | None = None

    @property
    def labelled(self) -> Bools:
        return ~np.isnan(self.truth)

    def time_of(self, place: int) -> datetime | None:
        return None if self.clock is None else as_time(self.clock[place])

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            pd.concat([_plain(self.rows), _plain(other.rows)]),
            np.concatenate([self.priority, other.priority]),
            np.concatenate([self.truth, other.truth]),
            np.concatenate([self.covered, other.covered]),
            self.size,
            None if self.clock is None or other.clock is None else np.concatenate([self.clock, other.clock]),
        ).bounded()

    def bounded(self) -> "Sample":
        kept, rows = np.arange(len(self.priority)), self.size
        if len(kept) > rows:
            kept = np.argpartition(self.priority, rows - 1)[:rows]
        return self._take(kept[np.argsort(self.priority[kept], kind="stable")])

    def in_order(self) -> "Sample":
        """Return the rows by time, or without times as the input had them."""
        order = self.rows.index.to_numpy() if self.clock is None else self.clock
        return self._take(np.argsort(order, kind="stable"))

    def after_change(self, alpha: float) -> "Sample | None":
        """Return the later labelled rows, if coverage began at its target and surely changed among them."""
        rows = self._take(np.flatnonzero(self.labelled)).in_order()
        if not len(missed := ~rows.covered):
            return None
        excess = np.abs(np.cumsum(missed - missed.mean()))
        before = int(excess.argmax()) + 1
        is_sure = excess.max() > _SURE_CHANGE * math.sqrt(len(missed) * missed.var())
        was_sound = abs(missed[:before].mean() - alpha) <= alpha / 2 + 3 * math.sqrt(alpha / before)
        got_worse = is_sure and abs(missed[before:].mean() - alpha) > abs(missed[:before].mean() - alpha)
        return rows._take(np.arange(before, len(missed))) if was_sound and got_worse else None

    def _take(self, kept: Ints) -> "Sample":
        return replace(self, **taken(self, kept), rows=self.rows.take(kept))


def _plain(rows: pd.DataFrame) -> pd.DataFrame:
    """Chunks may differ in their categories, which pandas cannot always join."""
    types = {name: object for name, dtype in rows.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
    return rows.astype(types) if types else rows


@dataclass(frozen=True)
class CodedColumn:
    """``values`` are numbers, or positions in ``levels`` for a category; NaN where missing."""

    name: str
    values: Floats
    levels: tuple[str, ...] | None = None

    @cached_property
    def present(self) -> Floats:
        """The values that are not missing, in ascending order."""
        return np.sort(self.values[~np.isnan(self.values)])

    @property
    def missing_share(self) -> float:
        return 1 - len(self.present) / len(self.values)

    def show(self, value: float) -> str:
        """Return a value for a page. Its callers show only those that many rows share."""
        text = "" if self.levels is None else self.levels[int(value)]
        if is_personal(self.name, text) and (text or value not in (0, 1)):
            return WITHHELD
        return f"{value + 0.0:.15g}" if self.levels is None else quotable(text)


def read_column(name: object, series: pd.Series) -> CodedColumn:
    """Return a column of a frame. An infinite number counts as missing."""
    if pd.api.types.is_numeric_dtype(series):
        values = series.to_numpy(np.float64, na_value=np.nan)
        return CodedColumn(str(name), np.where(np.isfinite(values), values, np.nan))
    codes, levels = pd.factorize(series)
    return CodedColumn(str(name), np.where(codes < 0, np.nan, codes), tuple(map(str, levels.tolist())))


def paired_columns(
    sample: pd.DataFrame, reference_sample: pd.DataFrame
) -> list[tuple[CodedColumn, CodedColumn]]:
    """Return each reference column now and before, with shared levels. An absent one is all missing."""
    pairs = []
    for name, series in reference_sample.items():
        before = read_column(name, series)
        absent = CodedColumn(str(name), np.full(len(sample), np.nan), before.levels)
        now = read_column(name, sample[name]) if name in sample else absent
        pairs.append((now, before) if now.levels is before.levels else _share_levels(now, before))
    return pairs


def _share_levels(now: CodedColumn, before: CodedColumn) -> tuple[CodedColumn, CodedColumn]:
    texts = [_texts(column) for column in (_withheld_alike(now, before), before)]
    codes, levels = pd.factorize(np.concatenate(texts), sort=True)
    values, shared = np.where(codes < 0, np.nan, codes), tuple(levels.tolist())
    rows = len(now.values)
    return CodedColumn(now.name, values[:rows], shared), CodedColumn(before.name, values[rows:], shared)


def _withheld_alike(now: CodedColumn, before: CodedColumn) -> CodedColumn:
    """Pool what calibration would have withheld: all but the values that it kept, or that are common now."""
    if now.levels is None or WITHHELD not in (known := set(before.levels or ())):
        return now
    least = FEWEST_SHARING * max(3 * len(now.values) / len(before.values), 1)
    groups = Groups(np.nan_to_num(now.values, nan=-1).astype(np.int64), now.levels)
    levels = zip(now.levels, shareable(now.name, groups, least), strict=True)
    return replace(now, levels=tuple(each if ok or each in known else WITHHELD for each, ok in levels))


def _texts(column: CodedColumn) -> np.ndarray:
    texts: np.ndarray = np.array([*(column.levels or ()), None], object)
    return texts[np.nan_to_num(column.values, nan=-1).astype(np.int64)]


def cut_points(ordered: Floats, parts: int) -> Floats:
    """Return short decimals that cut ascending values into at most ``parts`` groups of like size.

    A value equal to a cut belongs below it.
    """
    if not len(ordered):
        return ordered
    at = np.unique(ordered[np.arange(1, parts) * len(ordered) // parts])
    # A value that fills the top groups is cut from the one under it.
    above = np.unique(np.minimum(ordered.searchsorted(at, "right"), ordered.searchsorted(ordered[-1])))
    above = above[above > 0]
    lows, highs = ordered[above - 1].tolist(), ordered[above].tolist()
    return np.array([_shortest(low, high) for low, high in zip(lows, highs, strict=True)])


def _shortest(low: float, high: float) -> float:
    """Return ``low`` if it is short, and otherwise a short decimal in ``[low, high)``."""
    if float(f"{low:.4g}") == low:
        return low
    decimals = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 16))
    return next((each for each in decimals if low <= each < high), low)


def quotable(text: str) -> str:
    """Return a user's text on one line, short enough for a sentence."""
    return clip(one_line(text), _LONGEST_TEXT)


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
