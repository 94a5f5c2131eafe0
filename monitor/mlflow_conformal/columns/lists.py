"""Cells that hold a list: a prediction set, or the probabilities of several classes.

However Python, NumPy, JSON or a database spells a list, ``listed`` is its one conversion.
"""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import compress
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal.columns.categories import Label, Vocabulary, plain
from mlflow_conformal.columns.values import RowsError, TableError, refuse_rows
from mlflow_conformal.stats.outcomes import Bools, Floats

_UNREADABLE = (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError)
_LONGEST_TEXT_PER_CLASS = 1000
_FEW_UNREADABLE = 0.01
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED = re.compile(_TEXT)
_NUMPY_SCALAR = re.compile(rf"({_TEXT})|\bnp\.(?:\w+\(({_TEXT}|[^()]*)\)|(True|False)_)")
_CONSTRUCTOR = re.compile(r"(?:set|frozenset|array|tensor)\((.*?)(?:,\s*dtype=[^\]]*)?\)", re.DOTALL)
_CLASSES_FOR_A_TABLE = 16


def listed(cell: object, classes: Vocabulary) -> list[Any] | Mapping[Any, Any]:
    """Return what a cell lists or maps. ``classes`` show whether bare words are one name or several.

    >>> [listed(cell, Vocabulary(())) for cell in ("set()", "{'a'}", "[np.str_('a')]", "['a' 'b']", "a|b")]
    [[], ['a'], ['a'], ['a', 'b'], ['a', 'b']]
    """
    if isinstance(cell, Mapping):
        return cell
    if not isinstance(cell, str):
        return [plain(each) for each in (cell if isinstance(cell, Iterable) else [cell])]
    if len(text := cell.strip()) > _LONGEST_TEXT_PER_CLASS * max(len(classes.values), 1):
        raise ValueError
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), list | dict):
            # PostgreSQL writes an empty list as {}.
            return parsed or []
    if classes.find(text) >= 0:
        return [text]
    text = _NUMPY_SCALAR.sub(lambda found: found[found.lastindex or 0], text)
    text = made[1] if (made := _CONSTRUCTOR.fullmatch(text)) else text
    inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}", "()") else text
    if _QUOTED.search(inner) and not _QUOTED.sub("", inner).replace(",", "").strip():
        return [ast.literal_eval(each) for each in _QUOTED.findall(inner)]
    with suppress(*_UNREADABLE):
        if re.search(r"[:(\[{]", inner):
            return listed(ast.literal_eval(text), classes)
    # NumPy prints a list without commas.
    parts = re.split(r"[,|;]", inner)
    words = parts if len(parts) > 1 or classes.find(inner) >= 0 else inner.split()
    return [{"True": True, "False": False}.get(word, word) for each in words if (word := each.strip(' "'))]


def read_sets(cells: pd.Series, classes: Vocabulary) -> Bools:
    """Return logged sets as (n, classes). A cell lists labels, or is a mask with a flag for each class."""
    refuse_rows(cells.isna().to_numpy(), cells, "a set in every row", "Write an empty set as [].")
    frozen = (
        each if isinstance(each, str) or not isinstance(each, Iterable) else _frozen(each) for each in cells
    )
    codes, uniques = pd.factorize(np.fromiter(frozen, object, len(cells)) if cells.dtype == object else cells)
    readings = [_readings(cell, classes) for cell in uniques]
    if len(readings) > 1 and all(mask is not None for _, mask in readings) and any(x for x, _ in readings):
        raise TableError(
            f"Column {cells.name!r} must hold lists of classes, and got cells such as {str(uniques[0])[:80]} "
            "that may as well be masks. Give each class a column set_<class>, or list the classes instead."
        )
    table, unread = np.zeros((len(uniques), len(classes.values)), bool), np.zeros(len(uniques), bool)
    for code, (labels, mask) in enumerate(readings):
        members = mask if labels is None else labels
        table[code, members or []], unread[code] = True, members is None
    rule = f"lists of the classes {list(classes.names[:12])}"
    try:
        refuse_rows(unread[codes], cells, rule, "Use JSON lists.")
    except RowsError as error:
        # They may be all the empty sets or all the large ones, so without many the rest would mislead.
        raise TableError(str(error)) if error.bad.mean() > _FEW_UNREADABLE else error from None
    sets: Bools = table[codes]
    return sets


def _frozen(cell: Any) -> object:
    return str(dict(cell)) if isinstance(cell, Mapping) else tuple(cell)


def _readings(cell: object, classes: Vocabulary) -> tuple[list[int] | None, list[int] | None]:
    """Return the places of a cell's classes if it lists labels, and if it is a mask. None if it cannot be."""
    try:
        members = listed(cell, classes)
    except _UNREADABLE:
        return None, None
    if isinstance(members, Mapping):
        return None, None
    labels = [classes.find(each) if isinstance(each, Label) else -1 for each in members]
    flags = [str(each).lower().removesuffix(".0").removesuffix(".") for each in members]
    if len(flags) != len(classes.values) or not set(flags) <= {"0", "1", "true", "false"}:
        return None if _strange(labels) else labels, None
    are_flags = isinstance(members[0], bool) and not isinstance(classes.values[0], bool)
    mask = [at for at, flag in enumerate(flags) if flag in ("1", "true")]
    return None if are_flags or _strange(labels) else labels, mask


def read_probabilities(
    cells: pd.Series, classes: Vocabulary, order: Sequence[int], named: pd.Series | None = None
) -> Floats:
    """Return (n, classes) probabilities, with NaN for each class that a cell leaves out.

    A cell names its classes, or is a bare list. Such a list is of the classes in the same row of
    ``named``, or else of those at the places ``order``.

    >>> cells = pd.Series(["[0.5, 0.2, 0.3]", {"c": 0.9}, [{"label": "b", "score": 1}]])
    >>> read_probabilities(cells, Vocabulary(("a", "b", "c")), range(3)).tolist()
    [[0.5, 0.2, 0.3], [nan, nan, 0.9], [nan, 1.0, nan]]
    """
    values, find = np.full((len(cells), len(classes.values)), np.nan), cache(classes.find)
    places_in_order = np.array(order, np.intp)
    for row, (cell, names) in enumerate(zip(cells, cells if named is None else named, strict=True)):
        try:
            labels, numbers = _split(cell if isinstance(cell, np.ndarray) else listed(cell, classes))
            if labels is None and named is not None:
                labels = listed(names, classes)
                # Beside a whole vector, a shorter list only names its likeliest classes.
                labels = None if len(labels) < len(numbers) == len(order) else labels
            places: Any = places_in_order if labels is None else [find(plain(each)) for each in labels]
            if not 0 < len(numbers) == len(places) or (labels is not None and _strange(places)):
                raise ValueError
            values[row, places] = numbers
        except _UNREADABLE:
            refuse_rows(
                np.arange(len(cells)) == row,
                cells,
                f"probabilities of the classes {list(classes.names[:12])}",
                f"Write a JSON object by class, or a list with a number for each of the {len(order)} classes."
                if len(order)
                else "Write a JSON object by class, or a list with the same row's classes in top_classes.",
            )
    return values


def _strange(places: list[int]) -> bool:
    return -1 in places or len(set(places)) < len(places)


def _split(cell: Any) -> tuple[Any, Any]:
    """Return the classes that a cell names, if any, and its numbers."""
    if isinstance(cell, Mapping):
        return list(cell), list(cell.values())
    if len(cell) and isinstance(cell[0], Mapping):
        return [each.get("label") for each in map(dict, cell)], [dict(each).get("score") for each in cell]
    if len(cell) and isinstance(cell[0], list | tuple):
        return [label for label, _ in cell], [number for _, number in cell]
    return None, cell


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
