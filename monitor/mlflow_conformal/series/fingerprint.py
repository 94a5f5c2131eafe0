"""Which rows a window held, in bounded space, so that a later input can be compared with it."""

from dataclasses import dataclass, field

import numpy as np

from mlflow_conformal.stats.arrays import Hashes

KEPT = 4_096
_WORD = 2**64


def _none() -> Hashes:
    return np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Sums of all hashes, which tell equal sets of rows, and the smallest hashes, which sample unequal ones.

    ``rows`` ascends and ``labels`` pairs with it, with 0 for no label. Fingerprints add in any order.
    """

    count: int = 0
    row_sum: int = 0
    label_sum: int = 0
    rows: Hashes = field(default_factory=_none)
    labels: Hashes = field(default_factory=_none)

    @classmethod
    def of(cls, rows: Hashes, labels: Hashes) -> "Fingerprint":
        paired = _pairs(rows, labels)[labels != 0]
        return cls(len(rows), int(rows.sum()), int(paired.sum()), *_smallest(rows, labels))

    def __add__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(
            self.count + other.count,
            (self.row_sum + other.row_sum) % _WORD,
            (self.label_sum + other.label_sum) % _WORD,
            *_smallest(np.concatenate([self.rows, other.rows]), np.concatenate([self.labels, other.labels])),
        )

    @property
    def digest(self) -> str:
        """Rows, then labels: 16 hex digits each."""
        return f"{self.row_sum:016x}{self.label_sum:016x}"


@dataclass(frozen=True)
class Difference:
    """Rows that are ``new``, ``absent`` and ``relabelled``: exact up to ``KEPT`` rows, else estimated.

    ``unchecked`` rows are so few beside a large window that its sample cannot tell whether it holds them.
    ``unlabelled`` rows had a label before, and have none now.
    """

    new: int = 0
    absent: int = 0
    relabelled: int = 0
    unchecked: int = 0
    exact: bool = True
    unlabelled: int = 0


def compare(before: Fingerprint, now: Fingerprint) -> Difference:
    """Say how the rows of an input differ from those seen earlier. Repeated rows count each time."""
    if (before.count, before.digest) == (now.count, now.digest):
        return Difference()
    ceilings = [each.rows[-1] for each in (before, now) if each.count > len(each.rows)]
    old, fresh = (_below(each, min(ceilings, default=None)) for each in (before, now))
    growth = now.count - before.count
    if not len(fresh[0]):
        return Difference(
            max(growth, 0), max(-growth, 0), unchecked=min(now.count, before.count), exact=False
        )
    scale = now.count / len(fresh[0])
    labelled = (fresh[1] != 0) & np.isin(fresh[0], old[0])
    unmatched = _surplus(_pairs(*fresh)[labelled], _pairs(*old))
    relabelled = round((unmatched - _surplus(fresh[0][labelled], old[0])) * scale)
    same_rows = (before.count, before.row_sum) == (now.count, now.row_sum)
    if ceilings and same_rows and np.count_nonzero(fresh[1]) >= np.count_nonzero(old[1]):
        relabelled = max(relabelled, 1)
    # Where the sample shows rows going one way only, the counts give the exact number.
    if growth >= 0 and not _surplus(old[0], fresh[0]):
        new = growth or int(not same_rows)
    else:
        new = max(round(_surplus(fresh[0], old[0]) * scale), growth)
    had_label = old[0][(old[1] != 0) & np.isin(old[0], fresh[0])]
    unlabelled = min(_surplus(had_label, fresh[0][labelled]), int((fresh[1] == 0).sum()))
    return Difference(new, new - growth, relabelled, exact=not ceilings, unlabelled=round(unlabelled * scale))


def share_absent(before: Fingerprint, now: Fingerprint) -> float:
    """Return the share of the distinct rows seen earlier that an input lacks."""
    ceiling = now.rows[-1] if now.count > len(now.rows) else None
    known = np.unique(_below(before, ceiling)[0])
    return float(np.mean(~np.isin(known, now.rows))) if len(known) else 0.0


def _pairs(rows: Hashes, labels: Hashes) -> Hashes:
    return (rows | np.uint64(1)) * labels + rows


def _smallest(rows: Hashes, labels: Hashes) -> tuple[Hashes, Hashes]:
    if len(rows) > KEPT:
        kept = rows <= np.partition(rows, KEPT - 1)[KEPT - 1]
        rows, labels = rows[kept], labels[kept]
    order = np.lexsort((labels, rows))[:KEPT]
    return rows[order], labels[order]


def _below(fingerprint: Fingerprint, ceiling: np.uint64 | None) -> tuple[Hashes, Hashes]:
    end = None if ceiling is None else np.searchsorted(fingerprint.rows, ceiling)
    return fingerprint.rows[:end], fingerprint.labels[:end]


def _surplus(first: Hashes, second: Hashes) -> int:
    """Count the members of one multiset that the other cannot match."""
    values, counts = np.unique(first, return_counts=True)
    ordered = np.sort(second)
    matched = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")
    return int(np.maximum(counts - matched, 0).sum())
