"""Measuring windows at other thresholds, from rows that were held in memory.

Under ``--adapt`` a window's threshold follows from the windows before it, so it is known only after the rows
have been read. Holding their predictions, as far as there is room, saves running the model again.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.measure.summarising import parted, served, served_otherwise, summary_of
from mlflow_conformal.model.rows import Rows
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.window_summary import Arrival, WindowSummary
from mlflow_conformal.stats.arrays import Bools, Ints
from mlflow_conformal.stats.metrics.summary import Summary

HELD_BYTES = 256 * 2**20


@dataclass
class HeldRows:
    """Rows by slot. A slot is held whole or not at all, so once they are full none gains rows."""

    parts: dict[int, list[Rows]] = field(default_factory=lambda: defaultdict(list))
    size: int = 0

    def hold(self, slot: int, rows: Rows) -> None:
        # A log has its own answer beside the estimate.
        said = max(len(rows.predictions.classes.values), 2) * (2 if rows.predictions.logged else 1)
        self.size += 8 * len(rows) * (said + 4 + len(rows.segments))
        if self.size > HELD_BYTES:
            self.parts.pop(slot, None)
        else:
            self.parts[slot].append(rows)

    def recut(self, measured: Measurements, wanted: Mapping[int, tuple[float, ...]]) -> Measurements:
        """Return the measurements with those of the ``wanted`` thresholds whose windows are held.

        Fingerprints, scores and the choice of sampled rows stay, since no threshold changes them.
        """
        thresholds = {slot: each for slot, each in wanted.items() if slot in self.parts}
        arrivals, samples = {}, dict(measured.samples)
        for slot, values in thresholds.items():
            sums: dict[str, tuple[Summary, int]] = defaultdict(lambda: (Summary(), 0))
            for rows in self.parts[slot]:
                outcomes = served(rows, values)
                for side, part, its in parted(rows, outcomes, measured.plan.seen_until.get(slot)):
                    summary, otherwise = sums[side]
                    sums[side] = (
                        summary + summary_of(part, its),
                        otherwise + served_otherwise(part, values),
                    )
                if slot in samples:
                    samples[slot] = _covered_anew(samples[slot], rows.numbers, outcomes.covered)
            before = measured.arrivals[slot]
            arrivals[slot] = Arrival(**{side: _renewed(getattr(before, side), *sums[side]) for side in sums})
        return measured.renewed(Measurements(arrivals=arrivals, samples=samples, thresholds=thresholds))


def _renewed(window: WindowSummary, summary: Summary, otherwise: int) -> WindowSummary:
    scores = window.scores and replace(window.scores, served_otherwise=otherwise)
    return replace(window, summary=summary, scores=scores)


def _covered_anew(sample: Sample, numbers: Ints, covered: Bools) -> Sample:
    sampled = sample.rows.index.to_numpy()
    places = np.searchsorted(numbers, sampled).clip(max=len(numbers) - 1)
    return replace(sample, covered=np.where(numbers[places] == sampled, covered[places], sample.covered))
