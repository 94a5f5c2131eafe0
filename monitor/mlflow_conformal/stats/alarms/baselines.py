"""What each segment is compared with, and its share of the chance of a false alarm."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from mlflow_conformal import limits
from mlflow_conformal.stats.conformal.quantile import conformal_rank
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.reference import Reference

Key: TypeAlias = tuple[str, str]

CLASS_COLUMN = ""
_LEAST_CALIBRATION_ROWS = 50
_ROWS_TO_LEARN = 200
_FOUNDERS_SHARE = 0.8
_PATIENCE = 30


@dataclass(frozen=True)
class Baseline:
    """A segment's ``expected`` coverage, and the rows behind it. It is learnt until it is ``ready``."""

    rows: int
    covered: int
    expected: float
    ready: bool


def segment_tallies(summary: Summary, *, classes: bool) -> dict[Key, Tally]:
    """Return the tally of each segment that has labels."""
    columns = {**summary.by_segment, CLASS_COLUMN: summary.by_class} if classes else summary.by_segment
    return {
        (column, value): tally
        for column, tallies in columns.items()
        for value, tally in tallies.items()
        if tally.labelled
    }


def calibrated_tally(key: Key, reference: Reference) -> Tally:
    (column, value), before = key, reference.summary
    tallies = before.by_class if column == CLASS_COLUMN else before.by_segment.get(column, {})
    return tallies.get(value, Tally())


def first_baseline(key: Key, reference: Reference) -> Baseline:
    """Return what calibration says of a segment."""
    column, tally = key[0], calibrated_tally(key, reference)
    coverage, tally = tally.coverage, tally.counted(tally.clumping)
    rows = tally.labelled
    owed = reference.owed_by_class if column == CLASS_COLUMN else column == reference.owed_by_column
    if owed and (rank := conformal_rank(rows, reference.alpha)) <= rows:
        return Baseline(rows, rank, round(1 - reference.alpha, 12), True)
    return Baseline(rows, tally.covered, coverage or 0.0, rows >= _LEAST_CALIBRATION_ROWS)


def learn(baseline: Baseline, tally: Tally) -> Baseline:
    """Return a baseline with one more window's rows in it."""
    rows, covered = baseline.rows + tally.labelled, baseline.covered + tally.covered
    return Baseline(rows, covered, covered / rows, rows >= _ROWS_TO_LEARN)


def false_alarm_shares(
    known: Mapping[Key, object], present: Iterable[Key], reference: Reference, *, latecomers: int
) -> dict[Key, float]:
    """Return a share for each segment not yet ``known``. All the shares ever given sum to under 1.

    The values of the first window, and of its columns at calibration, split most of it evenly. Each
    later one gets the next term of a series that sums to the rest.
    """
    new = {key for key in present if key not in known}
    if not new:
        return {}
    if known:
        admitted = enumerate(_admit(sorted(new), known), latecomers)
        return {key: (1 - _FOUNDERS_SHARE) * _term(order) for order, key in admitted}
    columns = {column for column, _ in new}
    calibrated = {key for key in segment_tallies(reference.summary, classes=True) if key[0] in columns}
    founders = _admit([*sorted(calibrated), *sorted(new - calibrated)], ())
    return dict.fromkeys(founders, _FOUNDERS_SHARE / len(founders))


def _term(order: int) -> float:
    """Return a term, from 0 on, of a series that sums to 1 and falls slowly."""
    return _PATIENCE / ((order + _PATIENCE) * (order + _PATIENCE + 1))


def _admit(keys: Iterable[Key], known: Iterable[Key]) -> list[Key]:
    """Keep the state bounded where a column brings new values for ever."""
    values = Counter(column for column, _ in known)
    admitted = []
    for key in keys:
        values[key[0]] += 1
        if values[key[0]] <= limits.WATCHED_SEGMENT_VALUES:
            admitted.append(key)
    return admitted
