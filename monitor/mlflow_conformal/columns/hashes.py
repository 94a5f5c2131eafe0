"""Row hashes that depend on values alone: not on the file format, the chunking or a library's version."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlflow_conformal.stats.arrays import Floats, Hashes
from mlflow_conformal.stats.outcomes import Groups

_SEED = np.uint64(0x243F6A8885A308D3)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_BLANK = np.uint64(0x7FF8000000000000)
_ROWS_IN_CACHE = 16_384
_STEPS = 2**9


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
