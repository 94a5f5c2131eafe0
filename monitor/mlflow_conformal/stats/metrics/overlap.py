"""Whether two sets of rows share rows, or only look alike because such rows are common."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mlflow_conformal.stats.outcomes import Bools, Floats, Hashes, Ints

KEPT_HASHES = 2**15
_STANDARD_ERRORS = 3.5
_RARE = 4
_FAR_MORE = 3
_TABLE_SIZE = 2**20
# With fewer copies than this, intervals are too narrow by under a fifth.
COPIES_THAT_MATTER = 1.5


@dataclass(frozen=True, eq=False)
class RowSketch:
    """The count of each of the smallest row hashes, and sums over all of them. Sketches add, and stay small.

    Equal rows have equal hashes, so they are kept or left out together, here and in any other set.
    """

    hashes: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))
    counts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    rows: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, hashes: Hashes) -> "RowSketch":
        distinct, counts = np.unique(hashes, return_counts=True)
        # Scrambled, so that changes to two rows do not cancel in the sum.
        scrambled = (hashes ^ (hashes >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        checksum = int((scrambled ^ (scrambled >> np.uint64(29))).sum())
        return cls(distinct[:KEPT_HASHES].copy(), counts[:KEPT_HASHES].copy(), len(hashes), checksum)

    def __add__(self, other: "RowSketch") -> "RowSketch":
        hashes = np.union1d(self.hashes, other.hashes)[:KEPT_HASHES].copy()
        counts = _counts_at(hashes, self.hashes, self.counts) + _counts_at(hashes, other.hashes, other.counts)
        return RowSketch(hashes, counts, self.rows + other.rows, (self.checksum + other.checksum) % 2**64)

    @property
    def digest(self) -> str:
        """The same for the same rows, in any order and any chunks."""
        return hashlib.sha256(f"{self.rows}:{self.checksum}".encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Overlap:
    """The share of rows that equal a calibration row, and whether chance fails to explain it."""

    share: float
    leaked: bool


def find_overlap(sketch: RowSketch, calibration: Hashes) -> Overlap:
    """Test whether rows equal calibration rows more often than rows within either set equal each other.

    Two separate samples cannot do so on average, even from different distributions. One shared row adds an
    equal pair across the sets and none within them. Thirteen are enough to tell, where no rows repeat.
    """
    if not (sketch.rows and len(calibration)):
        return Overlap(0.0, leaked=False)
    fresh_share = sketch.rows / (sketch.rows + len(calibration))
    if len(sketch.hashes) == KEPT_HASHES:
        calibration = calibration[calibration <= sketch.hashes[-1]]
    hashes = np.union1d(sketch.hashes, calibration)
    fresh = _counts_at(hashes, sketch.hashes, sketch.counts).astype(np.float64)
    old = _counts_at(hashes, *np.unique(calibration, return_counts=True)).astype(np.float64)
    # Drift among common rows would hide shared rare ones, so those are tested alone too.
    rare = fresh + old <= _RARE
    excess = max(_excess_pairs(fresh, old, fresh_share), _excess_pairs(fresh[rare], old[rare], fresh_share))
    # A few kinds of row give the test no power, but equal counts of every kind are no accident.
    copied = len(hashes) > 2 and np.array_equal(fresh, old)
    return Overlap(float(fresh[old > 0].sum() / fresh.sum()), leaked=copied or excess > _STANDARD_ERRORS)


def copies_of(known: Hashes, hashes: Hashes) -> Bools:
    """Mark the rows that equal a known one, and no more of each kind than are known.

    >>> copies_of(np.array([7, 9], np.uint64), np.array([7, 8, 7, 9], np.uint64)).tolist()
    [True, False, False, True]
    """
    kinds, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    ranks = np.empty(len(hashes), np.int64)
    starts = np.repeat(counts.cumsum() - counts, counts)
    ranks[np.argsort(places, kind="stable")] = np.arange(len(hashes)) - starts
    return np.asarray(ranks < _counts_at(kinds, *np.unique(known, return_counts=True))[places])


@dataclass(frozen=True, eq=False)
class RareRows:
    """The hashes that occur once among the calibration rows, and the chance that a fresh row has one."""

    hashes: Hashes
    chance: float

    @classmethod
    def of(cls, calibration: Hashes) -> "RareRows":
        hashes, counts = np.unique(calibration, return_counts=True)
        # Good and Turing's estimate, with three more pairs than were seen.
        return cls(hashes[counts == 1], 2 * (np.count_nonzero(counts == 2) + 3) / max(len(calibration), 1))

    @cached_property
    def _low_bits(self) -> Bools:
        """A table of their lowest bits rules out most rows, far faster than a search."""
        table = np.zeros(_TABLE_SIZE, bool)
        table[self.hashes % _TABLE_SIZE] = True
        return table

    def first_matches(self, hashes: Hashes) -> Bools:
        """Mark the first row that equals each of them: a feed stuck on one row has reused nothing."""
        marked = np.zeros(len(hashes), bool)
        suspects = np.flatnonzero(self._low_bits[hashes % _TABLE_SIZE])
        marked[suspects[np.intersect1d(hashes[suspects], self.hashes, return_indices=True)[1]]] = True
        return marked

    def are_reused(self, matches: int, rows: int) -> bool:
        """Whether so many matches are far beyond chance, even if the fresh rows have drifted."""
        by_chance = self.chance * rows
        return matches > 2 * by_chance + _STANDARD_ERRORS * math.sqrt(by_chance) + 2


def copies_per_row(counts: Ints, rows: int, calibration: Hashes) -> float:
    """Return how many times more often ``rows`` repeat than the calibration rows suggest that they would.

    ``counts`` are those of the distinct rows, or of a sample of them. A join gone wrong gives 2 or more.
    Where a row naturally has several equals, drift could do the same, so copies need a further sign.

    >>> round(copies_per_row(np.full(40, 50), 2_000, np.arange(2_000, dtype=np.uint64)))
    50
    """
    if not len(counts) or len(calibration) < 2:
        return 1.0
    known = np.unique(calibration, return_counts=True)[1].astype(np.float64)
    # Three pairs more than were seen bound the chance that two rows are equal.
    chance = (known @ (known - 1) + 6) / (len(calibration) * (len(calibration) - 1))
    natural = 1 + (rows - 1) * chance
    observed = float(counts @ counts.astype(np.float64) / counts.sum())
    copies = max(observed / float(natural), 1.0)
    if natural < 2 or (copies > _FAR_MORE and np.mean(counts == 1) < 0.1 and np.any(known == 1)):
        return copies
    # By chance, one count in k is a multiple of k.
    factor = int(np.gcd.reduce(counts))
    return float(factor) if (len(counts) - 1) * math.log10(factor) > 4 else 1.0


def _excess_pairs(fresh: Floats, old: Floats, fresh_share: float) -> float:
    """Return the excess of equal pairs across the sets over those within them, in standard errors."""
    repeated = fresh + old > 1
    if not repeated.any():
        return 0.0
    fresh, old = fresh[repeated], old[repeated]
    total, old_share = fresh + old, 1 - fresh_share
    across = 2 * fresh * old * fresh_share * old_share
    within = fresh * (fresh - 1) * old_share**2 + old * (old - 1) * fresh_share**2
    deviation = fresh_share * old_share * math.sqrt((2 * (total - 1) / total).sum())
    return float(((across - within) / total).sum() / deviation)


def _counts_at(wanted: Hashes, hashes: Hashes, counts: Ints) -> Ints:
    found = np.zeros(len(wanted), np.int64)
    _, places, sources = np.intersect1d(wanted, hashes, assume_unique=True, return_indices=True)
    found[places] = counts[sources]
    return found
