"""Values that mean the same however they are spelled: their match to known classes, and their hashes."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal import spellings
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.outcomes import Floats, Groups, Hashes, Ints

Label: TypeAlias = str | int | float | bool

_WHOLE_WITH_POINT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_ZERO_PADDED = re.compile(r"0[0-9]")
_SEED = np.uint64(0x243F6A8885A308D3)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_BLANK = np.uint64(0x7FF8000000000000)
_ROWS_IN_CACHE = 16_384
_STEPS = 2**9


def canonical(value: object) -> str:
    """Return the one text that stands for a value, whether it was read as text or with its type.

    >>> [canonical(each) for each in (1, 1.0, " 1.0", "01", True, "TRUE")]
    ['1', '1', '1', '01', 'True', 'True']
    """
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return text.capitalize()
    return whole[1] if "." in text and (whole := _WHOLE_WITH_POINT.fullmatch(text)) else text


def composed(text: str) -> str:
    """Return text with each accent joined to its letter, as it looks. macOS often writes them apart."""
    return unicodedata.normalize("NFC", text)


def plain(value: object) -> object:
    """Return a NumPy scalar as the Python value that it holds."""
    return value.item() if isinstance(value, np.generic) else value


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_padded(text: str) -> bool:
    """Whether a text such as ``01`` is a code, which only looks like a number."""
    return _ZERO_PADDED.match(text) is not None


def truth_value(text: str) -> bool | None:
    folded = spellings.fold(text)
    return True if folded in spellings.TRUE else False if folded in spellings.FALSE else None


def distinct(values: pd.Series) -> tuple[Ints, list[object]]:
    """Return each row's code, -1 if it is null, and the values that the codes stand for."""
    try:
        codes, uniques = pd.factorize(values)
    except (TypeError, NotImplementedError) as error:
        raise InputError(
            f"Column {values.name!r} must hold one value in each cell, got nested ones. Flatten it first."
        ) from error
    # As Python floats, float32 values would gain digits that their text never had.
    narrow = uniques.dtype == np.float32
    return codes, [float(str(each)) for each in uniques.to_numpy()] if narrow else uniques.tolist()


def regroup(codes: Ints, names: list[str | None]) -> Groups:
    """Name the codes. Equal names become one group, and None becomes no group."""
    kept: dict[str, int] = {}
    table = [-1 if name is None else kept.setdefault(name, len(kept)) for name in names]
    return Groups(np.array([*table, -1])[codes], tuple(kept))


def join_lookalikes(groups: Groups, known: Sequence[str]) -> Groups:
    """Make one group of names that look the same, in the first known spelling or else composed."""
    spelled = {composed(name): name for name in reversed(known)}
    return regroup(groups.codes, [spelled.get(name, name) for name in map(composed, groups.names)])


@dataclass(frozen=True)
class Vocabulary:
    """Known values. One is matched exactly if it can be; else by case and spacing, number or truth."""

    values: tuple[Label, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A distinct text for each value."""
        names = tuple(map(canonical, self.values))
        if len(set(names)) == len(names):
            return names
        names = tuple(map(str, self.values))
        return names if len(set(names)) == len(names) else tuple(map(repr, self.values))

    def match(self, values: pd.Series) -> tuple[Ints, Groups]:
        """Return each row's position among the known values, or -1; and the names of unknown values.

        A row that is in neither is missing.
        """
        codes, uniques = distinct(values)
        found = [self.find(each) for each in uniques]
        strangers = [
            canonical(each) if position < 0 and spellings.fold(str(each)) not in spellings.MISSING else None
            for each, position in zip(uniques, found, strict=True)
        ]
        return np.array([*found, -1])[codes], regroup(codes, strangers)

    def find(self, value: object) -> int:
        """Return the position of one value, or -1."""
        if (position := self._exact.get((isinstance(value, str), value))) is not None:
            return position
        text = canonical(value)
        by_text, by_fold, by_number, by_truth = self._indexes
        if (position := by_text.get(composed(text), by_fold.get(spellings.fold(text)))) is not None:
            return position
        if (position := by_number.get(_as_decimal(text))) is not None:
            known = self.values[position]
            are_texts = isinstance(value, str) and isinstance(known, str)
            return -1 if are_texts and (is_padded(text) or is_padded(str(known))) else position
        return by_truth.get(truth_value(text), -1) if len(by_truth) == len(self.values) else -1

    @cached_property
    def _exact(self) -> dict[Hashable, int]:
        return {(isinstance(value, str), value): position for position, value in enumerate(self.values)}

    @cached_property
    def _indexes(self) -> list[dict[Hashable, int]]:
        return [self._index(key) for key in (composed, spellings.fold, _as_decimal, truth_value)]

    def _index(self, key: Callable[[str], Hashable]) -> dict[Hashable, int]:
        """Map keys to positions, leaving out any key that two values share."""
        index: dict[Hashable, int] = {}
        for position, value in enumerate(self.values):
            found = key(canonical(value))
            index[found] = -1 if found in index else position
        return {found: position for found, position in index.items() if found is not None and position >= 0}


def _as_decimal(text: str) -> Decimal | None:
    return Decimal(text) if is_number(text) else None


def text_words(groups: Groups) -> Hashes:
    """Return one 64-bit word for each row's name."""
    # Copying a hash that is set up takes half the time of setting one up.
    fresh, digests = hashlib.blake2b(digest_size=8).copy, bytearray()
    for name in groups.names:
        digest = fresh()
        digest.update(name.encode(errors="replace"))
        digests += digest.digest()
    words: Hashes = np.append(np.frombuffer(digests, dtype="<u8"), _BLANK)[groups.codes]
    return words


def hash_columns(columns: Iterable[Floats | Hashes], rows: int) -> Hashes:
    """Fold columns of numbers or words into one hash for each row."""
    hashes = np.full(rows, _SEED)
    for column in columns:
        for start in range(0, rows, _ROWS_IN_CACHE):
            part = slice(start, start + _ROWS_IN_CACHE)
            _stir(hashes[part], _words(column[part]))
    _stir(hashes, _SEED)
    return hashes


def with_last_column(hashes: Hashes, last: Hashes) -> Hashes:
    """Return what ``hash_columns`` would have given with one more column, from what it gave without."""
    # This undoes the last ``_stir``, of which each step has an inverse.
    folded = hashes * np.uint64(pow(int(_MULTIPLIER), -1, 2**64))
    folded ^= folded >> _HALF
    _stir(folded, last ^ _SEED)
    _stir(folded, _SEED)
    return folded


def with_rounded_fractions(values: NDArray[Any]) -> Floats:
    """Return numbers to about three digits. Whole numbers stay, as they may be codes.

    >>> with_rounded_fractions(np.array([0.1234567, np.float32(0.1234567), 0.123457, 123457])).tolist()
    [0.12353515625, 0.12353515625, 0.12353515625, 123457.0]
    """
    fraction, exponent = np.frexp(values)
    rounded = np.ldexp(np.round(fraction * _STEPS) / _STEPS, exponent)
    return np.where(values == np.floor(values), values, rounded)


def _words(values: Floats | Hashes) -> Hashes:
    if values.dtype == np.uint64:
        return values.view(np.uint64)
    # Adding zero turns -0.0 into 0.0.
    words = (values + 0.0).view(np.uint64)
    if (blank := np.isnan(values)).any():
        words[blank] = _BLANK
    return words


def _stir(hashes: Hashes, words: Hashes | np.uint64) -> None:
    hashes ^= words
    # A product carries bits only upwards, and round floats differ only in their top bits.
    hashes ^= hashes >> _HALF
    hashes *= _MULTIPLIER
