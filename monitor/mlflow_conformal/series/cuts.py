"""Windows that no calendar defines: so many rows each, or a whole input.

Such a window is known by the rows that it ends with. Finding those rows in a later input shows where the
recorded windows lie in it, so an input that overlaps earlier ones is cut at the same places.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

import numpy as np

from mlflow_conformal.stats.arrays import Hashes

# Rows that have no order, as on Spark, have no ending.
NO_ENDING = "0" * 16
_ENDING_ROWS = 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Cut:
    """The rows ``[start, stop)`` of an ordered input. ``key`` starts with 16 hex digits for its ending."""

    start: int
    stop: int
    key: str


@dataclass(frozen=True)
class Cutting:
    """How an input was cut: the key of each cut, and the rows that fill none yet. ``digest`` is of all rows.

    Where the input is taken ``whole``, the last key is only that cut's ending.
    """

    keys: tuple[str, ...]
    whole: bool
    held_back: int = 0
    newest_row: datetime | None = None
    digest: str = ""


def _endings(hashes: Hashes, rows: int) -> Hashes:
    """Return, for each position from 0 to n, a hash of up to ``rows`` rows before it."""
    endings = np.concatenate([np.zeros(1, np.uint64), hashes])
    span = 1
    while 2 * span <= min(rows, _ENDING_ROWS):
        earlier = endings[:-span] * _MULTIPLIER
        endings[span:] += earlier ^ (earlier >> np.uint64(29 + span % 7))
        span *= 2
    return endings


def _known_endings(endings: Hashes, keys: Collection[str]) -> list[int]:
    known = np.array([int(key[:16], 16) for key in keys], dtype=np.uint64)
    positions: list[int] = np.flatnonzero(np.isin(endings, known)).tolist()
    return positions


def cut_by_count(hashes: Hashes, size: int, keys: Collection[str]) -> list[Cut]:
    """Cut rows into windows of ``size``, given the ``keys`` of earlier ones. A short last one is left out.

    Windows with equal endings, as in constant data, are told apart by their order.
    """
    endings, known = _endings(hashes, size), set(keys)
    stops = np.array(_known_endings(endings, known), dtype=np.int64)
    used: Counter[int] = Counter()

    def key_at(stop: int) -> str:
        return f"{int(endings[stop]):016x}-{used[int(endings[stop])]}"

    cuts: list[Cut] = []
    start = 0
    while True:
        stop = start + size
        if stop > len(hashes) or key_at(stop) not in known:
            # A recorded window may have gained late rows, or lost its first rows to the input's edge.
            near = stops[np.searchsorted(stops, start, "right") : np.searchsorted(stops, stop + size)]
            stop = next((each for each in near.tolist() if key_at(each) in known), stop)
        if stop > len(hashes):
            return cuts
        cuts.append(Cut(start, stop, key_at(stop)))
        used[int(endings[stop])] += 1
        start = stop


def cut_whole(hashes: Hashes, keys: Collection[str]) -> list[Cut]:
    """Cut an input after each recorded window that it continues. The last cut is the rest, perhaps all of it.

    That one's key holds its ending only: the caller adds the digest of its content.
    """
    endings = _endings(hashes, _ENDING_ROWS)
    stops = _known_endings(endings, keys)
    # An ending that recurs in the input is a common pattern, and marks no place.
    occurrences = Counter(endings[stops].tolist())
    inside = [stop for stop in stops if 0 < stop < len(hashes) and occurrences[int(endings[stop])] == 1]
    latest = {key[:16]: key for key in keys}
    cuts = [Cut(start, stop, latest[f"{int(endings[stop]):016x}"]) for start, stop in pairwise([0, *inside])]
    return [*cuts, Cut(max(inside, default=0), len(hashes), f"{int(endings[-1]):016x}")]
