"""One input column as plain arrays, and its values as people read them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from mlflow_conformal.model.privacy import FEWEST_SHARING, WITHHELD, is_personal, shareable
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.stats.outcomes import Groups
from mlflow_conformal.text import clip, one_line

_LONGEST_TEXT = 40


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
    common = shareable(
        now.name, Groups(np.nan_to_num(now.values, nan=-1).astype(np.int64), now.levels), least
    )
    levels = zip(now.levels, common, strict=True)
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
