"""The rows of one window, reduced; which rows they were; and how a later input extends them."""

import math
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

import numpy as np

from mlflow_conformal.stats.metrics.overlap import RareRows
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Histogram
from mlflow_conformal.stats.outcomes import Hashes

KEPT = 4_096
_WORD = 2**64
# An input that differs from a recorded one in a smaller share of its rows is that one, corrected.
CORRECTED_SHARE = 0.05
# In microseconds. Dates and hours fall on these in every time zone.
QUARTER_HOUR = 900 * 10**6
# Counts the labels within bounds that a version goes on to move.
UNMOVED = "covered_unmoved"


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
        unchecked = min(now.count, before.count)
        return Difference(max(growth, 0), max(-growth, 0), unchecked=unchecked, exact=False)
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


@dataclass(frozen=True)
class Scores:
    """What correction needs of some rows: their scores, and their summary at calibration's threshold.

    ``frozen`` leaves out what no threshold changes. ``served_otherwise`` counts the rows of a log whose
    bounds or set are not those of the threshold in force.
    """

    histogram: Histogram
    frozen: Summary
    served_otherwise: int = 0

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(
            self.histogram + other.histogram,
            self.frozen + other.frozen,
            self.served_otherwise + other.served_otherwise,
        )


@dataclass(frozen=True)
class WindowSummary:
    """What some rows showed, which rows they were, and the times of the first and the last.

    ``calibration_rows`` counts those that equal one of the model's calibration rows. The ``fingerprint``
    knows rows by their values, and ``ids`` knows them by their keys, where a job was given those.
    """

    summary: Summary = field(default_factory=Summary)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    first: datetime | None = None
    last: datetime | None = None
    calibration_rows: int = 0
    scores: Scores | None = None
    ids: Fingerprint | None = None

    @property
    def rows(self) -> int:
        return self.summary.total.rows

    @property
    def labelled(self) -> int:
        return self.summary.labels.labelled

    @property
    def extent(self) -> tuple[int, datetime | None, datetime | None]:
        return self.rows, self.first, self.last

    @property
    def has_own_times(self) -> bool:
        """Whether no other export would begin and end at the same times, as on a grid of dates or hours."""
        times = {round(each.timestamp() * 10**6) for each in (self.first, self.last) if each}
        return len(times) != 1 and (not times or any(each % QUARTER_HOUR for each in times))

    @property
    def frozen(self) -> Summary:
        """The summary had nothing been corrected, by which the model itself is judged."""
        if self.scores is None:
            return self.summary
        served, frozen = self.summary, self.scores.frozen
        unchanged = {name: getattr(served, name) for name in ("brier", "log_loss", "confidence", "per_class")}
        counts = {**served.counts, **frozen.counts}
        weighted = {**served.weighted_counts, **frozen.weighted_counts}
        return replace(frozen, counts=counts, weighted_counts=weighted, **unchanged)

    @property
    def served_otherwise(self) -> bool:
        """Whether most rows of a log were served with another threshold than the one in force."""
        return self.scores is not None and self.scores.served_otherwise > self.rows / 2

    def agrees_with(self, other: "WindowSummary") -> bool:
        """Whether two inputs differ by no more than the last digits, which CSV readers do not agree on.

        Counts alone could agree by chance, so the rows must have errors or Brier scores to compare too.
        """
        ours, theirs = self.summary, other.summary
        pairs = [
            (getattr(ours, name), getattr(theirs, name)) for name in ("width", "brier", "point", "error")
        ]
        return (
            bool(ours.brier.count or ours.error.count)
            and (self.first, self.last, ours.total) == (other.first, other.last, theirs.total)
            and ours.by_class == theirs.by_class
            and all(theirs.by_segment.get(name, each) == each for name, each in ours.by_segment.items())
            and all(
                math.isclose(a.mean, b.mean, rel_tol=1e-12, abs_tol=1e-12 * math.sqrt(a.squares))
                for a, b in pairs
            )
        )

    def reuses(self, calibration: RareRows) -> bool:
        """Whether more of these rows equal a calibration row than chance explains."""
        return calibration.are_reused(self.calibration_rows, self.labelled)

    def __add__(self, other: "WindowSummary") -> "WindowSummary":
        if not (self.rows and other.rows):
            return self if self.rows else other
        times = [time for time in (self.first, self.last, other.first, other.last) if time is not None]
        return WindowSummary(
            self.summary + other.summary,
            self.fingerprint + other.fingerprint,
            min(times, default=None),
            max(times, default=None),
            self.calibration_rows + other.calibration_rows,
            self.scores and other.scores and self.scores + other.scores,
            self.ids and other.ids and self.ids + other.ids,
        )


@dataclass(frozen=True)
class InputWindow:
    """One window's rows in an input, parted at the last time that earlier jobs saw in that window."""

    earlier: WindowSummary = field(default_factory=WindowSummary)
    later: WindowSummary = field(default_factory=WindowSummary)

    def __add__(self, other: "InputWindow") -> "InputWindow":
        return InputWindow(self.earlier + other.earlier, self.later + other.later)

    @cached_property
    def whole(self) -> WindowSummary:
        return self.earlier + self.later

    def with_unpredictable(self, rows: int) -> "InputWindow":
        part = "later" if self.later.rows else "earlier"
        counted = getattr(self, part).summary + Summary(counts={"unpredictable": rows})
        return replace(self, **{part: replace(getattr(self, part), summary=counted)}) if rows else self


def extend(stored: WindowSummary, given: InputWindow) -> WindowSummary | None:
    """Return a window with an input in it, each row and label once; None if no summary could hold both.

    Only summaries are kept, so of the rows up to the last one seen, the input must hold all that was seen,
    nothing that was not, or nothing that was.
    """
    earlier, later = given.earlier, given.later
    if not earlier.rows or earlier.agrees_with(stored):
        return stored + later
    if (difference := _difference(stored, earlier)) is None:
        return None
    if not (difference.absent or difference.unlabelled or earlier.labelled < stored.labelled):
        return earlier + later
    if difference.new >= earlier.rows:
        return stored + earlier + later
    return None if difference.new or difference.relabelled else stored + later


def _difference(stored: WindowSummary, again: WindowSummary) -> Difference | None:
    """Say which rows are new, or None where nothing tells other rows from the same ones in other values.

    Values change with a file's precision, and a log's few answers repeat, so ids decide where there are any.
    """
    by_value, seen = compare(stored.fingerprint, again.fingerprint), stored.fingerprint.rows
    if (
        stored.ids
        and again.ids
        and (min(by_value.new, by_value.absent) or len(np.unique(seen)) < len(seen) / 2)
    ):
        by_id = compare(stored.ids, again.ids)
        # Ids may be no more than each export's line numbers.
        is_unlike = by_value.new >= again.rows and by_id.relabelled > CORRECTED_SHARE * again.labelled
        return None if is_unlike else by_id
    if not by_value.absent or stored.extent != again.extent:
        return by_value
    before, now = stored.summary, again.summary
    if stored.labelled and stored.labelled == again.labelled:
        is_same = before.by_class == now.by_class and math.isclose(
            before.truth.mean, now.truth.mean, rel_tol=1e-6
        )
        return Difference() if is_same else by_value
    if by_value.new < again.rows or stored.has_own_times:
        return Difference()
    return None if stored.labelled or again.labelled else by_value
