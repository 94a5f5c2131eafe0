"""The rows of one window, reduced; and how a later input extends them."""

import math
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

from mlflow_conformal.series.fingerprint import Fingerprint, compare
from mlflow_conformal.stats.metrics.histogram import Histogram
from mlflow_conformal.stats.metrics.overlap import RareRows
from mlflow_conformal.stats.metrics.summary import Summary

# Counts the labels within bounds that a version goes on to move.
UNMOVED = "covered_unmoved"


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

    ``calibration_rows`` counts those that equal one of the model's calibration rows.
    """

    summary: Summary = field(default_factory=Summary)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    first: datetime | None = None
    last: datetime | None = None
    calibration_rows: int = 0
    scores: Scores | None = None

    @property
    def rows(self) -> int:
        return self.summary.total.rows

    @property
    def labelled(self) -> int:
        return self.summary.labels.labelled

    @property
    def frozen(self) -> Summary:
        """The summary had nothing been corrected, by which the model itself is judged."""
        if self.scores is None:
            return self.summary
        served, frozen = self.summary, self.scores.frozen
        unchanged = {name: getattr(served, name) for name in ("brier", "log_loss", "confidence", "per_class")}
        return replace(frozen, counts={**served.counts, **frozen.counts}, **unchanged)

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
        )


@dataclass(frozen=True)
class Arrival:
    """One window's rows in an input, parted at the last time that earlier jobs saw in that window."""

    earlier: WindowSummary = field(default_factory=WindowSummary)
    later: WindowSummary = field(default_factory=WindowSummary)

    def __add__(self, other: "Arrival") -> "Arrival":
        return Arrival(self.earlier + other.earlier, self.later + other.later)

    @cached_property
    def whole(self) -> WindowSummary:
        return self.earlier + self.later

    def with_unpredictable(self, rows: int) -> "Arrival":
        part = "later" if self.later.rows else "earlier"
        counted = getattr(self, part).summary + Summary(counts={"unpredictable": rows})
        return replace(self, **{part: replace(getattr(self, part), summary=counted)}) if rows else self


def extend(stored: WindowSummary, arrival: Arrival) -> WindowSummary | None:
    """Return a window with an input in it, each row and label once; None if no summary could hold both.

    Only summaries are kept, so of the rows up to the last one seen, the input must hold all that was seen,
    nothing that was not, or nothing that was.
    """
    earlier, later = arrival.earlier, arrival.later
    if not earlier.rows or earlier.agrees_with(stored):
        return stored + later
    difference = compare(stored.fingerprint, earlier.fingerprint)
    lacks_labels = difference.unlabelled or earlier.labelled < stored.labelled
    if difference.absent and _rewritten(stored, earlier):
        return (stored if lacks_labels else earlier) + later
    if not (difference.absent or lacks_labels):
        return earlier + later
    if difference.new >= earlier.rows:
        return stored + earlier + later
    return None if difference.new or difference.relabelled else stored + later


def _rewritten(stored: WindowSummary, again: WindowSummary) -> bool:
    """Whether these are the same rows in other values, as after a change of precision or of file format."""
    if (stored.rows, stored.first, stored.last) != (again.rows, again.first, again.last):
        return False
    if not stored.labelled:
        return stored.first is None or stored.first != stored.last
    before, now = stored.summary, again.summary
    same_labels = before.by_class == now.by_class and math.isclose(
        before.truth.mean, now.truth.mean, rel_tol=1e-6
    )
    return same_labels or stored.labelled != again.labelled
