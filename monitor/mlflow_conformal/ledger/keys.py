"""The key by which a ledger knows an id. Keys are stored, so no release may change one."""

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.cells import mask
from mlflow_conformal.columns.ids import id_texts
from mlflow_conformal.stats.arrays import Hashes

_WORD = 8
_FIRST_BYTES = np.array([256**count - 1 for count in range(_WORD + 1)], np.uint64)


def keys_of(ids: pd.Series) -> Hashes:
    """Return a hash of each id, the same for 7, 7.0 and "7". It is 0 where there is none.

    It mixes in the length of the id's text, and then each eight of its bytes, for all the ids at once.
    """
    texts = id_texts(ids)
    filled = texts.fill_null("").cast(pa.large_binary())
    _, edges, data = filled.buffers()
    offsets = np.frombuffer(edges, np.int64)[filled.offset :][: len(texts) + 1]
    padded = bytes(data or b"") + bytes(_WORD)
    word_at: Hashes = np.ndarray(len(padded) - _WORD + 1, "<u8", padded, strides=(1,))
    rows, at, left = np.arange(len(texts)), offsets[:-1], np.diff(offsets)
    keys = _mixed(left.astype(np.uint64) + np.uint64(1))
    while len(rows):
        keys[rows] = _mixed(keys[rows] ^ (word_at[at] & _FIRST_BYTES[np.minimum(left, _WORD)]))
        more = left > _WORD
        rows, at, left = rows[more], at[more] + _WORD, left[more] - _WORD
    return np.where(mask(texts.is_valid()), keys, np.uint64(0))


def _mixed(words: Hashes) -> Hashes:
    """SplitMix64's last step, by which each bit changes about half of the others."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
