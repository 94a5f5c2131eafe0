"""An input reduced to its windows: all that a job keeps of its rows."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any

from mlflow_conformal import limits
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.series.calendar import Calendar
from mlflow_conformal.series.cuts import Cutting
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import LedgerDay
from mlflow_conformal.series.window_summary import Arrival, WindowSummary
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import add_by_name

_STRAY_GAP = timedelta(days=3_653)


@dataclass(frozen=True)
class LeftOut:
    """Counts of the rows that are in no window. Another version's still show that a log is alive.

    ``unpredictable`` counts by slot, and ``cause`` is why the first was.
    """

    without_time: int = 0
    in_future: int = 0
    other_version: int = 0
    newest_of_other_version: datetime | None = None
    stray: int = 0
    stray_time: datetime | None = None
    unpredictable: Counter[int] = field(default_factory=Counter)
    cause: str = ""
    weightless: int = 0

    def __add__(self, other: "LeftOut") -> "LeftOut":
        counts = ("without_time", "in_future", "other_version", "stray", "unpredictable", "weightless")
        times = (self.newest_of_other_version, other.newest_of_other_version)
        return LeftOut(
            newest_of_other_version=max(filter(None, times), default=None),
            stray_time=self.stray_time or other.stray_time,
            cause=self.cause or other.cause,
            **{name: getattr(self, name) + getattr(other, name) for name in counts},
        )


@dataclass(frozen=True)
class Measurements:
    """Some rows by slot, read under ``plan``. Those of an input's chunks add up to the whole input's.

    A slot is a window's number on the calendar, or its place in the ``cutting``. ``samples`` are kept for
    the newest ``sampled`` windows only. Under correction, each slot also has the ``thresholds`` that it
    was measured at, and a small sample for ``input_checks``. Rows that came through a ledger have the
    ``ledger_days`` as they were read.
    """

    plan: ReadPlan = field(default_factory=ReadPlan)
    arrivals: Mapping[int, Arrival] = field(default_factory=dict)
    samples: Mapping[int, Sample] = field(default_factory=dict)
    sampled: int = 0
    left_out: LeftOut = field(default_factory=LeftOut)
    cutting: Cutting | None = None
    thresholds: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    input_checks: Mapping[int, Sample] = field(default_factory=dict)
    ledger_days: Mapping[str, LedgerDay] | None = None

    def __add__(self, other: "Measurements") -> "Measurements":
        arrivals, samples = (
            add_by_name(self.arrivals, other.arrivals),
            add_by_name(self.samples, other.samples),
        )
        limits.enforce(len(arrivals), limits.WINDOWS_PER_JOB, "windows in a job", "Use a larger --window.")
        newest = {slot: samples[slot] for slot in sorted(samples)[-self.sampled :]}
        return replace(
            self,
            arrivals=arrivals,
            samples=newest,
            left_out=self.left_out + other.left_out,
            thresholds={**self.thresholds, **other.thresholds},
            input_checks=add_by_name(self.input_checks, other.input_checks),
        )

    @cached_property
    def summary(self) -> Summary:
        return sum((each.whole.summary for _, each in sorted(self.arrivals.items())), Summary())

    @property
    def digest(self) -> str:
        seen = (each.whole.fingerprint for each in self.arrivals.values())
        return sum(seen, WindowSummary().fingerprint).digest

    @property
    def held_back(self) -> int:
        return self.cutting.held_back if self.cutting else 0

    @property
    def is_evidence(self) -> bool:
        """Whether it has rows, and they are most of the input. A time range keeps all rows without a time."""
        mostly_timed = self.left_out.without_time + self.left_out.stray <= self.summary.total.rows
        return bool(self.arrivals or self.ledger_days) and (bool(self.plan.read_from) or mostly_timed)

    def without_strays(self, calendar: Calendar) -> "Measurements":
        """Leave out the windows that a long gap parts from the bulk of the rows, such as one in 1970."""
        slots, gap = sorted(self.arrivals), min(_STRAY_GAP // calendar.length, limits.WINDOWS_PER_JOB)
        starts = [0, *(at for at in range(1, len(slots)) if slots[at] - slots[at - 1] > gap), len(slots)]
        runs = [slots[start:stop] for start, stop in pairwise(starts)]
        if len(runs) == 1:
            return self
        bulk = max(reversed(runs), key=lambda run: sum(self.arrivals[slot].whole.rows for slot in run))
        strays = [self.arrivals[slot].whole for slot in slots if not bulk[0] <= slot <= bulk[-1]]
        left_out = LeftOut(stray=sum(each.rows for each in strays), stray_time=strays[0].first)
        return replace(self.of_slots(set(bulk)), left_out=self.left_out + left_out)

    def of_slots(self, slots: Collection[int]) -> "Measurements":
        parts = ("arrivals", "samples", "thresholds", "input_checks")
        kept: dict[str, Any] = {
            name: {slot: each for slot, each in getattr(self, name).items() if slot in slots}
            for name in parts
        }
        return replace(self, **kept)

    def renewed(self, again: "Measurements") -> "Measurements":
        """Return these with the windows that were measured ``again`` at other thresholds."""
        return replace(
            self,
            arrivals={**self.arrivals, **again.arrivals},
            samples={slot: again.samples.get(slot, each) for slot, each in self.samples.items()},
            thresholds={**self.thresholds, **again.thresholds},
        )


def check_span(first: int, last: int, calendar: Calendar) -> None:
    starts = f"The first starts at {calendar.start(first).isoformat()}. "
    remedy = f"{starts}Correct a stray time, skip it with --since TIME, or use a larger --window."
    limits.enforce(
        last - first + 1, limits.WINDOWS_PER_JOB, "windows from a job's first row to its last", remedy
    )
