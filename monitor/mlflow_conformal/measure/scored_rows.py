"""Rows beside their labels, as arrays, and their reduction to a summary or a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

from mlflow_conformal.columns.hashes import hash_columns
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions, score_truth
from mlflow_conformal.series.fingerprint import Fingerprint
from mlflow_conformal.series.window_summary import Arrival, Scores, WindowSummary
from mlflow_conformal.stats.arrays import Bools, Hashes, Ints, Rows
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.stats.outcomes import Groups, Outcomes, taken

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class ScoredRows:
    """Some rows as arrays. ``clock`` holds their times, in microseconds since 1970.

    Under correction, ``frozen`` holds their outcomes at calibration's threshold, with their scores.
    """

    outcomes: Outcomes
    hashes: Hashes
    label_hashes: Hashes
    is_calibration_row: Bools
    segments: Mapping[str, Groups]
    clock: Ints | None
    frozen: Outcomes | None = None
    served_otherwise: Bools | None = None

    def take(self, rows: Rows) -> "ScoredRows":
        return replace(
            self,
            **taken(self, rows),
            outcomes=self.outcomes.take(rows),
            segments={name: each.take(rows) for name, each in self.segments.items()},
            frozen=self.frozen and self.frozen.take(rows),
        )

    def served_at(self, predictions: Predictions, thresholds: Sequence[float]) -> "ScoredRows":
        """Return the rows as served while some thresholds were in force. A log's own answers stand."""
        if not thresholds and predictions.logged is None:
            return replace(self, frozen=self.outcomes)
        served = score_truth(predictions.served_at(thresholds), self.outcomes.truth, self.outcomes.unknown)
        otherwise = predictions.differs_from(thresholds)
        return replace(self, outcomes=served, frozen=self.outcomes, served_otherwise=otherwise)

    def arrival(self, seen_until: datetime | None, calibration: Calibration | None) -> Arrival:
        if self.clock is None or seen_until is None:
            return Arrival(self._reduce(calibration))
        later = self.clock > as_tick(seen_until)
        parts = (
            self.take(rows)._reduce(calibration) if rows.any() else WindowSummary()
            for rows in (~later, later)
        )
        return Arrival(*parts)

    def sample(self, features: pd.DataFrame, size: int = Sample.size) -> Sample:
        priority = self.hashes
        if self.clock is None:
            # Equal rows have equal hashes, and would all be drawn or none.
            priority = hash_columns([priority, features.index.to_numpy(np.uint64)], len(features))
        outcomes = self.outcomes
        return Sample(features, priority, outcomes.truth, outcomes.covered, size, self.clock).bounded()

    def _reduce(self, calibration: Calibration | None) -> WindowSummary:
        scores = None
        if (frozen := self.frozen) and calibration:
            assert frozen.scores is not None and frozen.score_groups is not None
            scores = Scores(
                calibration.adapter.grid.histogram(frozen.scores, frozen.score_groups),
                summarise(replace(frozen, forecast=replace(frozen.forecast, probabilities=None))),
                0 if self.served_otherwise is None else int(self.served_otherwise.sum()),
            )
        return WindowSummary(
            summarise(self.outcomes, self.segments),
            Fingerprint.of(self.hashes, self.label_hashes),
            None if self.clock is None else as_time(self.clock.min()),
            None if self.clock is None else as_time(self.clock.max()),
            int(np.count_nonzero(self.is_calibration_row)),
            scores,
        )


def with_times(hashes: Hashes, clock: Ints | None) -> Hashes:
    return hashes if clock is None else hash_columns([hashes, clock.view(np.uint64)], len(hashes))


def as_time(tick: int) -> datetime:
    return _EPOCH + int(tick) * _MICROSECOND


def as_tick(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND
