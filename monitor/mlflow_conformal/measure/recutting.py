"""Measuring windows at other thresholds, from predictions that were held in memory.

Under ``--adapt`` a window's threshold follows from the windows before it, so it is known only after the rows
have been read. Holding their predictions, as far as there is room, saves running the model again.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np

from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.measure.scored_rows import ScoredRows, as_tick
from mlflow_conformal.model.predictions import Predictions, score_truth
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.window_summary import Arrival, WindowSummary
from mlflow_conformal.stats.arrays import Bools, Floats, Ints
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.outcomes import Groups

HELD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class _Held:
    """One window's share of a chunk. ``numbers`` are the rows' numbers in the source, which ascend."""

    predictions: Predictions
    truth: Floats
    unknown: Groups | None
    segments: Mapping[str, Groups]
    clock: Ints | None
    numbers: Ints

    @property
    def size(self) -> int:
        """About how many bytes it takes. A log has its own answer beside the estimate."""
        said = max(len(self.predictions.classes.values), 3) * (2 if self.predictions.logged else 1)
        return 8 * len(self.numbers) * (said + 3 + len(self.segments))


@dataclass
class HeldPredictions:
    """The predictions by slot. A slot is held whole or not at all, so once they are full none gains rows."""

    parts: dict[int, list[_Held]] = field(default_factory=lambda: defaultdict(list))
    size: int = 0

    def hold(self, slot: int, rows: ScoredRows, predictions: Predictions, numbers: Ints) -> None:
        truth, unknown = rows.outcomes.truth, rows.outcomes.unknown
        held = _Held(predictions, truth, unknown, rows.segments, rows.clock, numbers)
        self.size += held.size
        if self.size > HELD_BYTES:
            self.parts.pop(slot, None)
        else:
            self.parts[slot].append(held)

    def recut(self, measured: Measurements, wanted: Mapping[int, tuple[float, ...]]) -> Measurements:
        """Return the measurements with those of the ``wanted`` thresholds whose windows are held."""
        thresholds = {slot: each for slot, each in wanted.items() if slot in self.parts}
        arrivals, samples = {}, {}
        for slot, values in thresholds.items():
            sample, seen_until = measured.samples.get(slot), measured.plan.seen_until.get(slot)
            arrivals[slot], sample = _recut(
                self.parts[slot], values, measured.arrivals[slot], seen_until, sample
            )
            if sample:
                samples[slot] = sample
        return measured.renewed(Measurements(arrivals=arrivals, samples=samples, thresholds=thresholds))


def _recut(
    parts: list[_Held],
    thresholds: tuple[float, ...],
    arrival: Arrival,
    seen_until: datetime | None,
    sample: Sample | None,
) -> tuple[Arrival, Sample | None]:
    """Renew what a threshold changes. Fingerprints, scores and the choice of sampled rows stay."""
    summaries, otherwise = [Summary(), Summary()], [0, 0]
    for part in parts:
        served = score_truth(part.predictions.served_at(thresholds), part.truth, part.unknown)
        differs = part.predictions.differs_from(thresholds)
        later = np.zeros(len(part.truth), bool)
        if part.clock is not None and seen_until is not None:
            later = part.clock > as_tick(seen_until)
        for side, marked in enumerate((~later, later)):
            if marked.any():
                rows = slice(None) if marked.all() else marked
                segments = {name: each.take(rows) for name, each in part.segments.items()}
                summaries[side] += summarise(served.take(rows), segments)
                otherwise[side] += 0 if differs is None else int(differs[rows].sum())
        sample = sample and _covered_anew(sample, part.numbers, served.covered)
    return Arrival(*map(_with_summary, (arrival.earlier, arrival.later), summaries, otherwise)), sample


def _with_summary(window: WindowSummary, summary: Summary, otherwise: int) -> WindowSummary:
    scores = window.scores and replace(window.scores, served_otherwise=otherwise)
    return replace(window, summary=summary, scores=scores)


def _covered_anew(sample: Sample, numbers: Ints, covered: Bools) -> Sample:
    sampled = sample.rows.index.to_numpy()
    places = np.searchsorted(numbers, sampled).clip(max=len(numbers) - 1)
    return replace(sample, covered=np.where(numbers[places] == sampled, covered[places], sample.covered))
