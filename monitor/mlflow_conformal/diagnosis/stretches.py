"""Inputs that broke in some of the rows only: from noon on, for a night, or in one client's requests.

Among sound rows such a fault looks like drift. So the odd rows of each column are found first, and the
checks of ``inputs`` are made on those alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from mlflow_conformal.diagnosis.columns import CodedColumn, paired_columns
from mlflow_conformal.diagnosis.inputs import LEAST_ROWS, BrokenInput, fault_of, faults_among
from mlflow_conformal.stats.arrays import Bools, Floats, Ints

# Fewer rows could not move coverage by the alarm's default tolerance.
_LEAST_SHARE = 0.02
_TAILS = (0.01, 0.99)
_FAR = 3.0
# How far from its usual rate towards every row an oddity must go, for a stretch to grow.
_OFTEN, _ALWAYS = 0.3, 0.95


def broken_inputs(
    rows: pd.DataFrame,
    reference_sample: pd.DataFrame,
    *,
    beyond_growth: bool = False,
    dates: Callable[[int, int], str] | None = None,
) -> tuple[BrokenInput, ...]:
    """Return the columns that are broken in all of some rows, which are in order, or in a part of them.

    ``dates`` says when the rows between two positions were.
    """
    if min(len(rows), len(reference_sample)) < LEAST_ROWS:
        return ()
    pairs = paired_columns(rows, reference_sample)
    found = {each.column: each for each in faults_among(pairs, beyond_growth)}
    for place, (now, before) in enumerate(pairs):
        for part in _odd_parts(now, before) if now.name not in found else ():
            if len(part) < max(LEAST_ROWS, _LEAST_SHARE * len(rows)):
                continue
            among = [(replace(column, values=column.values[part]), usual) for column, usual in pairs]
            if fault := fault_of(place, among, beyond_growth):
                which = f"{len(part) / len(rows):.0%} of the rows that were checked"
                if dates and part[-1] - part[0] + 1 == len(part):
                    which = f"the rows {dates(part[0], part[-1])}"
                found[now.name] = replace(fault, evidence=f"In {which}, {fault.evidence}")
                break
    return tuple(found[now.name] for now, _ in pairs if now.name in found)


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
