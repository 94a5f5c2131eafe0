"""The key by which a ledger knows an id. Keys are stored, so no release may change one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.cells import mask
from mlflow_conformal.columns.ids import Key
from mlflow_conformal.measure.summarising import with_times
from mlflow_conformal.model.rows import TIME, as_clock
from mlflow_conformal.stats.arrays import Hashes, Ints

NO_ROW, SEVERAL_ROWS = -1, -2
_LOW_BITS = np.uint64(2**48 - 1)
_WORD = 8
_FIRST_BYTES = np.array([256**count - 1 for count in range(_WORD + 1)], np.uint64)


@dataclass(frozen=True, eq=False)
class RowKeys:
    """The ``keys`` of some rows' ids, and their times. A ledger knows a row by the two together."""

    keys: Hashes
    clock: Ints

    @classmethod
    def of(cls, tables: Sequence[pa.Table]) -> "RowKeys":
        table = pa.concat_tables(each.select(["key", TIME]) for each in tables)
        return cls(table["key"].to_numpy(), table[TIME].cast(pa.int64()).to_numpy())

    @cached_property
    def own(self) -> Hashes:
        """The key of an id with its time. It keeps the id's highest bits, and so its range of keys."""
        return self.keys & ~_LOW_BITS | with_times(self.keys, self.clock) & _LOW_BITS

    def each_once(self) -> "RowKeys":
        return (
            self
            if self._own.is_unique
            else RowKeys(*(x[~self._own.duplicated()] for x in (self.keys, self.clock)))
        )

    def owners(self, labels: Hashes) -> Ints:
        """Return the row of each label's key, which is a row's ``own`` or that of its id alone."""
        owners: Ints = self._own.get_indexer(labels)
        if len(by_id := np.flatnonzero(owners == NO_ROW)):
            ids, rows = pd.Index(self.keys), np.arange(len(self.keys))
            if not ids.is_unique:
                rows = np.where(ids.duplicated(keep=False), SEVERAL_ROWS, rows)[~ids.duplicated()]
                ids = ids.drop_duplicates()
            owners[by_id] = np.append(rows, NO_ROW)[ids.get_indexer(labels[by_id])]
        return owners

    @cached_property
    def _own(self) -> pd.Index:
        return pd.Index(self.own, copy=False)


def label_keys(key: Key, labels: pd.DataFrame) -> Hashes:
    """Return the key of each label. With the time among its columns, that is its row's ``own``."""
    keys = keys_of(key.ids(labels))
    if key.time is None:
        return keys
    return np.where(
        (keys != 0) & labels[key.time].notna(), RowKeys(keys, as_clock(labels[key.time])).own, np.uint64(0)
    )


def keys_of(texts: pa.Array) -> Hashes:
    """Return a hash of each id's text. It is 0 where there is none.

    It mixes in the length of the id's text, and then each eight of its bytes, for all the ids at once.
    """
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
