"""Inputs that a pipeline broke, as against inputs that drifted.

Rows of a short window move together: an empty room reads no light, and a summer is warm. So a change
that the world could have made counts as a fault only while the other columns look as they did.

An input may break in some rows only: from noon on, for a night, or in one client's requests. Among sound rows
that looks like drift, so the odd rows of each column are also checked alone.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.diagnosis.sample import CodedColumn, paired_columns
from mlflow_conformal.model.baseline import FEWEST_SHARING, WITHHELD
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints

Fault: TypeAlias = Literal["missing", "constant", "rescaled", "unseen"]

_LEAST_ROWS = 20
_LEAST_VALUES = 50
_LONG_WINDOW = 200
_SHARE_THAT_MATTERS = 0.25
_STUCK_SHARE = 0.99
# More values than the days of a month.
_MANY_VALUES = 32
_LEAST_FACTOR = 3.0
_VAST_FACTOR = 50.0
_BEYOND_GROWTH = 20.0
_ALL_RENAMED = 0.9
_SAME_SHAPE = 0.1
# Fewer rows could not move coverage by the alarm's default tolerance.
_LEAST_SHARE = 0.02
_TAILS = (0.01, 0.99)
_FAR = 3.0
# How far from its usual rate towards every row an oddity must go, for a stretch to grow.
_OFTEN, _ALWAYS = 0.3, 0.95
_TEMPERATURES = {
    "Fahrenheit in place of Celsius": (1.8, 32.0),
    "Celsius in place of Fahrenheit": (1 / 1.8, -32 / 1.8),
    "kelvin in place of Celsius": (1.0, 273.15),
    "Celsius in place of kelvin": (1.0, -273.15),
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CALENDAR_WORD = re.compile(
    r"yr|year|season|qtr|quarter|mo|mon|mth|mnth|month|wk|week|weekend|woy|dow|doy|dom|hr|hour|minute"
    r"|date|datetime|timestamp|ts|(dte|week|work|working|holi|pay)?day|(day|week|hour)of[a-z]+"
)
# "orders_per_day" and "sales_last_month" measure something else.
_MEASURE_WORD = re.compile(r"per|last|past|prev|avg|mean|sum|total|count|num")
_CALENDAR_VALUE = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?|(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?"
    r"|spring|summer|autumn|fall|winter|[qw]\d\d?|(19|20)\d\d([-/ ]?[qw]?\d\d?([-/]?\d\d?([ t].*)?)?)?"
    r"|\d\d?[-/.]\d\d?[-/.]\d{2,4}( .*)?|\d\d?:\d\d(:\d\d)?",
    re.IGNORECASE,
)
_EARLIEST_EPOCH_SECONDS = 1e8


@dataclass(frozen=True)
class BrokenInput:
    """A column that looks broken, with the evidence in a sentence."""

    column: str
    fault: Fault
    evidence: str


Pairs: TypeAlias = Sequence[tuple[CodedColumn, CodedColumn]]


def broken_inputs(
    rows: pd.DataFrame,
    reference_sample: pd.DataFrame,
    *,
    beyond_growth: bool = False,
    dates: Callable[[int, int], str] | None = None,
) -> tuple[BrokenInput, ...]:
    """Return the columns that are broken in all of some rows, which are in order, or in a part of them.

    With ``beyond_growth``, a column that a growing business or a new market could have changed is let pass.
    ``dates`` says when the rows between two positions were.
    """
    if min(len(rows), len(reference_sample)) < _LEAST_ROWS:
        return ()
    pairs = paired_columns(rows, reference_sample)
    steady = cache(partial(_steady_columns, pairs))

    def in_a_part(place: int) -> BrokenInput | None:
        for part in _odd_parts(*pairs[place]):
            if len(part) < max(_LEAST_ROWS, _LEAST_SHARE * len(rows)):
                continue
            among = [(replace(column, values=column.values[part]), usual) for column, usual in pairs]
            if fault := _fault(*among[place], partial(_steady_columns, among), beyond_growth):
                which = f"{len(part) / len(rows):.0%} of the rows that were checked"
                if dates and part[-1] - part[0] + 1 == len(part):
                    which = f"the rows {dates(part[0], part[-1])}"
                return replace(fault, evidence=f"In {which}, {fault.evidence}")
        return None

    found = (_fault(*pair, steady, beyond_growth) or in_a_part(place) for place, pair in enumerate(pairs))
    return tuple(filter(None, found))


def _odd_parts(now: CodedColumn, before: CodedColumn) -> Iterator[Ints]:
    """Yield the positions of the rows that each kind of fault would have to be in."""
    values, usual = now.values, before.values
    yield _stretch(np.isnan(values), before.missing_share, _OFTEN)
    if not len(before.present):
        return
    yield _stretch(_repeats(values), _repeats(usual).mean(), _ALWAYS)
    if before.levels is not None:
        yield _stretch(~np.isin(values, before.present) & ~np.isnan(values), 0.0, _OFTEN)
        return
    # Zero is zero in any unit, so it neither starts nor ends a change of units.
    sized = np.flatnonzero(np.abs(values) > 0)
    if not len(sizes := np.abs(before.present[before.present != 0])):
        return
    odd = _outside(values[sized], *np.quantile(before.present[before.present != 0], _TAILS))
    odd |= _outside(np.abs(values[sized]), *np.quantile(sizes, (0.05, 1)))
    if len(stretch := sized[_stretch(odd, 0.05, _OFTEN)]):
        yield np.arange(stretch[0], stretch[-1] + 1)
    yield np.flatnonzero(np.abs(values) / _FAR > sizes.max())


def _repeats(values: Floats) -> Bools:
    return np.append(False, values[1:] == values[:-1])


def _outside(values: Floats, low: float, high: float) -> Bools:
    return (values < low) | (values > high)


def _stretch(odd: Bools, usual: float, share: float) -> Ints:
    """Return the consecutive rows that are odd most in excess of a rate: the largest sum of a subarray."""
    sums = np.append(0.0, np.cumsum(odd - (usual + share * (1 - usual))))
    stop = int(np.argmax(sums - np.minimum.accumulate(sums)))
    return np.arange(int(np.argmin(sums[: stop + 1])), stop)


def _fault(
    now: CodedColumn, before: CodedColumn, steady: Callable[[], dict[str, bool]], beyond_growth: bool
) -> BrokenInput | None:
    def alone() -> bool:
        others = [same for name, same in steady().items() if name != now.name]
        return sum(others) >= 0.6 * len(others)

    if evidence := _missing(now, before):
        return BrokenInput(now.name, "missing", evidence)
    if min(len(now.present), len(before.present)) < _LEAST_ROWS or _follows_calendar(now, before):
        return None
    if evidence := _unseen(now, before, _ALL_RENAMED if beyond_growth else 0):
        return BrokenInput(now.name, "unseen", evidence)
    if evidence := _constant(now, before, alone):
        return BrokenInput(now.name, "constant", evidence)
    least = _BEYOND_GROWTH if beyond_growth else _LEAST_FACTOR
    if evidence := _rescaled(now, before, alone, least) or _other_temperature_scale(now, before):
        return BrokenInput(now.name, "rescaled", evidence)
    return None


def _missing(now: CodedColumn, before: CodedColumn) -> str | None:
    share, usual = now.missing_share, before.missing_share
    emptied = share == 1 and (1 - usual) * len(now.values) >= _LEAST_ROWS and usual <= 0.9
    if not (emptied or _rose(share, usual, len(now.values), len(before.values))):
        return None
    return f"{now.name} is missing in {share:.0%} of rows, against {usual:.0%} at calibration."


def _unseen(now: CodedColumn, before: CodedColumn, least_share: float) -> str | None:
    if before.levels is None:
        return None
    named = before.present[np.array(before.levels, object)[before.present.astype(int)] != WITHHELD]
    known, counts = np.unique(named, return_counts=True)
    unseen = now.present[~np.isin(now.present, known)]
    # Good-Turing: new rows bring new values about as often as old rows held a value seen once, or withheld.
    share, usual = len(unseen) / len(now.present), 1 - float(counts[counts > 1].sum()) / len(before.present)
    if share < least_share or not _rose(share, usual, len(now.present), len(before.present)):
        return None
    value, part = _commonest(unseen)
    example = now.show(value) if part * len(unseen) >= FEWEST_SHARING else WITHHELD
    such_as = "" if example == WITHHELD else f", such as {example!r}"
    return f"{now.name} has a category unseen at calibration in {share:.0%} of rows{such_as}."


def _rose(share: float, usual: float, rows: int, usual_rows: int) -> bool:
    pooled = (share * rows + usual * usual_rows) / (rows + usual_rows)
    noise = math.sqrt(max(pooled * (1 - pooled), 0) * (1 / rows + 1 / usual_rows))
    return share - usual >= max(_SHARE_THAT_MATTERS, 4 * noise)


def _constant(now: CodedColumn, before: CodedColumn, alone: Callable[[], bool]) -> str | None:
    value, share = _commonest(now.present)
    others = before.present[before.present != value]
    usual = 1 - len(others) / len(before.present)
    if share < _STUCK_SHARE or usual > 0.9 or len(now.present) * (1 - usual) < _LEAST_ROWS:
        return None
    distinct = len(np.unique(others))
    if before.levels is not None:
        stuck = distinct >= 2 and usual <= 0.5 and alone()
    else:
        # A fine measurement can come to rest at zero, but hardly at any other value.
        frozen = value != 0 and distinct >= max(_MANY_VALUES, len(before.present) / 2) and usual <= 0.05
        stuck = frozen or _is_filler(value, before.present) or (distinct >= _MANY_VALUES and alone())
    if not stuck:
        return None
    return f"{now.name} is {now.show(value)} in {share:.0%} of rows, against {usual:.0%} at calibration."


def _is_filler(value: float, before: Floats) -> bool:
    """Say whether a value is one that stands in for a blank, such as 0, -1 or 9999, and was never seen."""
    if value <= 0:
        return value in (0, -1, -9, -99, -999, -9999) and bool(value < before[0] < before[-1])
    return value in (999, 9999, 99999) and bool(value > 2 * before[-1])


def _rescaled(now: CodedColumn, before: CodedColumn, alone: Callable[[], bool], least: float) -> str | None:
    # Zero is zero in any unit.
    new, old = (column.present[column.present != 0] for column in (now, before))
    if before.levels is not None or min(len(new), len(old)) < _LEAST_ROWS or new[0] == new[-1]:
        return None
    sizes = np.log([np.quantile(np.abs(each), [0.1, 0.3, 0.5, 0.7, 0.9]) for each in (new, old)])
    log_factors = sizes[0] - sizes[1]
    log_factor = float(np.median(log_factors))
    if not math.log(least) <= abs(log_factor) < 700:
        return None
    factor = math.exp(log_factor)
    vast = abs(log_factor) >= math.log(_VAST_FACTOR) and np.ptp(log_factors) <= abs(log_factor) / 2
    beyond = not np.abs(old).min() / 3 <= np.median(np.abs(new)) <= np.abs(old).max() * 3
    zeros_kept = abs(len(new) / len(now.present) - len(old) / len(before.present)) <= _SAME_SHAPE
    if not ((vast and beyond and zeros_kept) or ((vast or _same_shape(new / factor, old)) and alone())):
        return None
    size = f"{factor:,.0f} times" if factor > 1 else f"1/{1 / factor:,.0f} of"
    return f"{now.name} is about {size} its size at calibration, as after a change of units."


def _other_temperature_scale(now: CodedColumn, before: CodedColumn) -> str | None:
    if before.levels is not None or _distance(now.present, before.present) < 0.9:
        return None
    for change, (slope, offset) in _TEMPERATURES.items():
        if _same_shape((now.present - offset) / slope, before.present):
            return f"{now.name} has moved and stretched as if it held {change}."
    return None


def _same_shape(new: Floats, old: Floats) -> bool:
    """Say whether two ascending samples agree, to within a tenth of their spread."""
    if min(len(new), len(old)) < _LEAST_VALUES:
        return False
    shares = np.linspace(0.1, 0.9, 9)
    slack = _SAME_SHAPE + math.sqrt(1 / len(new) + 1 / len(old))
    low, high = (np.quantile(old, np.clip(shares + side * slack, 0, 1)) for side in (-1, 1))
    # Ties make ranks jump, so each decile is compared by value, with room for the factor's own error.
    deciles, room = np.quantile(new, shares), 0.02 * (high[-1] - low[0]) * (high == low)
    return bool(np.all((low - room <= deciles) & (deciles <= high + room)))


def _steady_columns(pairs: Pairs) -> dict[str, bool]:
    """Say of each column that the calendar does not drive whether it looks as it did at calibration."""
    return {
        now.name: _distance(now.present, before.present)
        <= _SAME_SHAPE + 1.36 * math.sqrt(1 / len(now.present) + 1 / len(before.present))
        for now, before in pairs
        if len(now.present) and len(before.present) and not (_follows_calendar(now, before) or _is_flat(now))
    }


def _is_flat(column: CodedColumn) -> bool:
    """Columns that one failed join flattens together must not excuse one another."""
    return len(column.present) >= _LONG_WINDOW and bool(column.present[0] == column.present[-1])


def _distance(first: Floats, second: Floats) -> float:
    """Return the Kolmogorov-Smirnov distance of two ascending samples."""
    both = np.concatenate([first, second])
    below = [each.searchsorted(both, "right") / len(each) for each in (first, second)]
    return float(np.abs(below[0] - below[1]).max())


def _commonest(values: Floats) -> tuple[float, float]:
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()]), float(counts.max() / len(values))


def _follows_calendar(now: CodedColumn, before: CodedColumn) -> bool:
    """Say whether a column's name, or its values both now and before, are those of a date or its parts.

    Such a column stands still in a short window, and takes new values later.
    """
    words = [word.lower() for word in _WORDS.findall(before.name)]
    if any(map(_CALENDAR_WORD.fullmatch, words)) and not any(map(_MEASURE_WORD.fullmatch, words)):
        return True
    if before.levels is not None:
        return all(map(_CALENDAR_VALUE.fullmatch, before.levels)) or _are_small_counts(before.levels)
    values = np.concatenate([now.present, before.present])
    return bool(np.all((values >= _EARLIEST_EPOCH_SECONDS) & (values % 60 == 0)))


def _are_small_counts(levels: tuple[str, ...]) -> bool:
    """Months, hours, days and weeks, numbered."""
    return all(len(level) <= 2 and level.isdecimal() and int(level) <= 53 for level in levels)
