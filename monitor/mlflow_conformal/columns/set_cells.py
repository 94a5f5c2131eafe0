"""Prediction sets as the cells of a column."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from mlflow_conformal.columns.categories import Label
from mlflow_conformal.stats.arrays import Bools

_CLASSES_FOR_A_TABLE = 16


class LabelSet(list[Label]):
    """A list of class labels that cannot be changed, as every row with this set shares it."""

    __slots__ = ()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Rows with the same prediction set share it. Change a copy: list(cell).")

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return LabelSet, (list(self),)


def set_cells(sets: Bools, classes: Sequence[Label]) -> NDArray[np.object_]:
    """Return each row's set as a list of labels, building only the distinct ones.

    >>> set_cells(np.array([[True, False], [True, True]]), ["a", "b"]).tolist()
    [['a'], ['a', 'b']]
    """
    if len(classes) <= _CLASSES_FOR_A_TABLE:
        bits = 1 << np.arange(len(classes), dtype=np.uint16)
        codes = np.asarray(sum(column * bit for column, bit in zip(sets.T, bits, strict=True)), np.intp)
        used = np.flatnonzero(np.bincount(codes))
        patterns, size = (used[:, None] & bits) > 0, 2 ** len(classes)
    else:
        packed = np.ascontiguousarray(np.packbits(sets, axis=1))
        keys = packed.view(f"V{packed.shape[1]}")[:, 0]
        _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
        used, patterns, size = np.arange(len(first)), sets[first], len(first)
    table = np.empty(size, dtype=object)
    for code, pattern in zip(used.tolist(), patterns.tolist(), strict=True):
        table[code] = LabelSet(compress(classes, pattern))
    cells: NDArray[np.object_] = table.take(codes)
    return cells
