"""One window's ``Rows``, reduced to a summary that adds."""

from dataclasses import replace
from datetime import datetime

import numpy as np

from mlflow_conformal.columns.hashes import hash_columns, with_last_column
from mlflow_conformal.columns.labels import label_hashes
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.rows import Rows, as_tick, as_time
from mlflow_conformal.series.fingerprint import Fingerprint
from mlflow_conformal.series.window_summary import UNMOVED, Arrival, Scores, WindowSummary
from mlflow_conformal.stats.arrays import Hashes, Ints
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.outcomes import Outcomes


def served(rows: Rows, thresholds: tuple[float, ...] | None) -> Outcomes:
    """Return the outcomes while some corrected thresholds were in force. A log's own answers stand."""
    return rows.outcomes(None if thresholds is None else rows.predictions.served_at(thresholds))


def arrival(
    rows: Rows,
    outcomes: Outcomes,
    thresholds: tuple[float, ...] | None,
    seen_until: datetime | None,
    spec: Calibration | None,
) -> Arrival:
    """``outcomes`` are those ``served`` at the ``thresholds``, which are None without correction."""
    later = (
        np.zeros(1, bool) if rows.clock is None or seen_until is None else rows.clock > as_tick(seen_until)
    )
    sides = {}
    for side, marked in (("earlier", ~later), ("later", later)):
        if marked.any():
            part = (rows, outcomes) if marked.all() else (rows.take(marked), outcomes.take(marked))
            sides[side] = _window_summary(*part, thresholds, spec)
    return Arrival(**sides)


def _window_summary(
    rows: Rows, outcomes: Outcomes, thresholds: tuple[float, ...] | None, spec: Calibration | None
) -> WindowSummary:
    labels = label_hashes(outcomes)
    reused = spec.rare_rows.first_matches(with_last_column(rows.hashes, labels)).sum() if spec else 0
    if rows.weights is not None:
        # A corrected weight is noticed as a corrected label is.
        labels = hash_columns([labels, rows.weights], len(rows)) * outcomes.labelled
    return WindowSummary(
        _summary(rows, outcomes),
        Fingerprint.of(with_times(rows.hashes, rows.clock), labels),
        None if rows.clock is None else as_time(rows.clock.min()),
        None if rows.clock is None else as_time(rows.clock.max()),
        int(reused),
        _scores(rows, thresholds, spec) if spec and thresholds is not None else None,
    )


def _summary(rows: Rows, outcomes: Outcomes) -> Summary:
    """Where bounds are moved to reach their target, also count the labels that lie within them unmoved."""
    summary, band = summarise(outcomes, rows.segments), rows.predictions.estimate
    if not (
        isinstance(band, Band) and rows.predictions.scorer.score == "cqr" and rows.predictions.logged is None
    ):
        return summary
    within = (band.low <= rows.truth) & (rows.truth <= band.high)
    weighed = {} if rows.weights is None else {UNMOVED: float(rows.weights[within].sum())}
    return summary + Summary(counts={UNMOVED: int(within.sum())}, weighted_counts=weighed)


def _scores(rows: Rows, thresholds: tuple[float, ...], spec: Calibration) -> Scores:
    frozen = rows.outcomes(rows.predictions.at(()), with_scores=True)
    assert frozen.scores is not None and frozen.score_groups is not None
    differs = rows.predictions.differs_from(thresholds)
    return Scores(
        spec.adapter.grid.histogram(frozen.scores, frozen.score_groups, frozen.weights),
        summarise(replace(frozen, forecast=replace(frozen.forecast, probabilities=None))),
        0 if differs is None else int(differs.sum()),
    )


def with_times(hashes: Hashes, clock: Ints | None) -> Hashes:
    return hashes if clock is None else hash_columns([hashes, clock.view(np.uint64)], len(hashes))
