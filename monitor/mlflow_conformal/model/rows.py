"""``Rows``: what a model, a log and the ledger all produce, and what every job works on.

In memory its columns are the arrays that the statistics take. ``table`` and ``FromRows.read`` turn it into
one Arrow table and back, which is how it is stored.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.labels import Key, as_groups, as_texts, read_truth, read_weights
from mlflow_conformal.columns.times import INSTANT
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import read_segments
from mlflow_conformal.model.predictions import Predictions, Predictor, adaptable, score_truth
from mlflow_conformal.model.thresholds import Cutoffs, KernelCutoffs, Mondrian, Weighted
from mlflow_conformal.stats import outcomes
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.outcomes import Floats, Groups, Hashes, Ints, Outcomes, PredictionSets, taken

# The stored name of each column. None may change.
TIME, ROW_HASH, WEIGHT, SEGMENT = "time", "row_hash", "weight", "segment "
# Beside columns that users have named, ours start with this word.
KEPT = "kept "
_BAND = {"point": "prediction", "low": "band_low", "high": "band_high", "scale": "band_scale"}
_CUTOFFS = {"by_row": "group", "offset": "threshold_offset", "scale": "threshold_scale"}
_SERVED = {
    "probabilities": "served_probabilities",
    "sets": "served_set",
    "point": "served_prediction",
    "lower": "served_lower",
    "upper": "served_upper",
}
_PROBABILITIES, _HAS_CUTOFFS, _FLAG, _SERVED_FLAG = "probabilities", "has_threshold", "is_", "served_is_"
DAY, NO_TICK = 86_400 * 10**6, np.iinfo(np.int64).min
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows: what was predicted for each, and its label, time, weight and segments. It has no feature.

    ``hashes`` are of what the predictions were made from. ``truth`` and ``unknown`` are as in ``Outcomes``.
    ``clock`` holds times in microseconds since 1970, and ``numbers`` the rows' numbers in their source.
    ``ids`` are hashes of their keys.
    """

    predictions: Predictions
    hashes: Hashes
    numbers: Ints
    truth: Floats
    unknown: Groups | None = None
    segments: Mapping[str, Groups] = field(default_factory=dict)
    clock: Ints | None = None
    weights: Floats | None = None
    ids: Hashes | None = None

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def days(self) -> Floats | None:
        """The number of each row's day in UTC, and NaN where it has no time."""
        return None if self.clock is None else np.where(self.clock == NO_TICK, np.nan, self.clock // DAY)

    def take(self, rows: outcomes.Rows) -> "Rows":
        return replace(
            self,
            **taken(self, rows),
            predictions=self.predictions.take(rows),
            unknown=self.unknown and self.unknown.take(rows),
            segments={name: each.take(rows) for name, each in self.segments.items()},
        )

    def outcomes(self, predictions: Predictions | None = None, *, with_scores: bool = False) -> Outcomes:
        """Return how the rows' predictions turned out, or how others for the same rows would have."""
        scored = score_truth(
            predictions or self.predictions, self.truth, self.unknown, with_scores=with_scores
        )
        return replace(scored, weights=self.weights)

    def table(self) -> pa.Table:
        """Return all but the labels, which may come later and so are stored apart."""
        columns = {
            TIME: None if self.clock is None else pa.array(self.clock, INSTANT),
            ROW_HASH: self.hashes,
            WEIGHT: self.weights,
            **{f"{SEGMENT}{name}": as_texts(each) for name, each in self.segments.items()},
            **stored_columns(self.predictions),
        }
        return pa.table({name: as_arrow(each) for name, each in columns.items() if each is not None})


def stored_columns(said: Predictions) -> dict[str, Any]:
    """Return the arrays from which ``FromRows`` makes the same predictions."""
    if isinstance(said.cutoffs, KernelCutoffs):
        # The kernel's thresholds need the features, so its answers are kept as a log would hold them.
        said = replace(said, logged=said.logged or said.forecast(), estimate=None, cutoffs=None, flags={})
    estimate, logged = said.estimate, said.logged
    columns = {
        **(_stored(estimate, _BAND) if isinstance(estimate, Band) else {_PROBABILITIES: estimate}),
        **_stored(said.cutoffs, _CUTOFFS),
        **_stored(logged, _SERVED),
        **{f"{_FLAG}{flag}": marked for flag, marked in said.flags.items()},
        **{f"{_SERVED_FLAG}{flag}": marked for flag, marked in (logged.flags if logged else {}).items()},
        _HAS_CUTOFFS: said.cutoffs and np.ones(said.rows, bool),
    }
    return {name: each for name, each in columns.items() if isinstance(each, np.ndarray)}


@dataclass(frozen=True)
class RowLayout:
    """The ``columns`` that a job reads, with their kinds, and what some of them are for."""

    columns: Mapping[str, Kind]
    target: str | None = None
    time: str | None = None
    segments: tuple[str, ...] = ()
    weight: str | None = None
    version: str | None = None
    key: Key | None = None

    def clock(self, chunk: pd.DataFrame) -> Ints | None:
        return as_clock(chunk[self.time]) if self.time else None

    def rows(self, source: Predictor, chunk: pd.DataFrame, predictions: Predictions) -> Rows:
        """Return a chunk as ``Rows``, given the predictions that the source has made for it."""
        labels = chunk[self.target] if self.target and self.target in chunk else None
        return Rows(
            predictions,
            source.row_hashes(chunk),
            chunk.index.to_numpy(),
            *read_truth(labels, len(chunk), source.classes),
            _segments(chunk, self.segments, source.calibration),
            self.clock(chunk),
            read_weights(chunk[self.weight]) if self.weight else None,
            pd.util.hash_array(np.array(self.key.ids(chunk)), categorize=False) if self.key else None,
        )


@dataclass(frozen=True, eq=False)
class FromRows:
    """The source of predictions that were stored as a ``Rows.table``. ``inputs`` are its columns."""

    reference: Reference
    calibration: Calibration | None
    classes: Vocabulary
    inputs: Mapping[str, Kind] = field(default_factory=dict)

    has_features = may_mix_versions = False
    knows_calibration_rows = True
    notes = ()

    @classmethod
    def found(cls, spec: Calibration, available: Sequence[str]) -> "FromRows | None":
        """Return the source of a table with these columns, or None if it is no table of ``Rows``."""
        stored = (_PROBABILITIES, *_BAND.values(), *_CUTOFFS.values(), *_SERVED.values(), _HAS_CUTOFFS)
        own = {name.removeprefix(KEPT) for name in available if name.startswith(KEPT)}
        if ROW_HASH not in own:
            return None
        stored += tuple(sorted(name for name in own if name.startswith((_FLAG, _SERVED_FLAG))))
        # Text stands for any type, as it is stored.
        inputs: dict[str, Kind] = {KEPT + name: "text" for name in (ROW_HASH, *stored) if name in own}
        return cls(spec.reference, spec, spec.vocabulary, inputs)

    def read(self, table: pa.Table, labels: Any, segments: Iterable[str]) -> Rows:
        """Return a table's rows with their labels. A segment that it lacks is blank."""
        names = {f"{SEGMENT}{name}": name for name in segments}
        held = table.select([name for name in names if name in table.column_names]).to_pandas()
        groups = held.reindex(range(len(table)), columns=list(names)).rename(columns=names)
        columns = {name: as_array(table[name]) for name in table.column_names if not name.startswith(SEGMENT)}
        return Rows(
            self._predictions(columns),
            columns[ROW_HASH],
            np.arange(len(table)),
            *read_truth(labels, len(table), self.classes),
            _segments(groups, list(names.values()), self.calibration),
            columns[TIME].view(np.int64),
            columns.get(WEIGHT),
        )

    def predict(self, rows: pd.DataFrame) -> Predictions:
        return self._predictions(
            {name.removeprefix(KEPT): np.array(rows[name].tolist()) for name in self.inputs}
        )

    def row_hashes(self, rows: pd.DataFrame) -> Hashes:
        hashes: Hashes = rows[KEPT + ROW_HASH].to_numpy(np.uint64)
        return hashes

    def require_adaptable(self) -> None:
        adaptable(self.calibration)

    def _predictions(self, columns: Mapping[str, Any]) -> Predictions:
        def found(stored_names: Mapping[str, str]) -> dict[str, Any]:
            return {name: columns[stored] for name, stored in stored_names.items() if stored in columns}

        def flags(prefix: str) -> Any:
            return {
                name.removeprefix(prefix): each for name, each in columns.items() if name.startswith(prefix)
            }

        band, served, spec, reference = found(_BAND), found(_SERVED), self.calibration, self.reference
        logged = PredictionSets(reference.task, reference.alpha, **served, flags=flags(_SERVED_FLAG))
        return replace(
            Predictions.of(spec, self.classes, len(columns[ROW_HASH])),
            estimate=spec.scorer.band(band.pop("point", None), **band)
            if spec and band
            else columns.get(_PROBABILITIES),
            cutoffs=_cutoffs(spec, found(_CUTOFFS)) if spec and _HAS_CUTOFFS in columns else None,
            logged=logged if served else None,
            flags=flags(_FLAG),
        )


def _segments(frame: pd.DataFrame, names: Sequence[str], spec: Calibration | None) -> dict[str, Groups]:
    if spec is None:
        # Another library's model has no calibration rows to take spellings from.
        return {name: as_groups(frame[name]) for name in names}
    return read_segments(frame, names, spec.schema, spec.reference.summary.by_segment)


def _cutoffs(spec: Calibration, of_rows: Mapping[str, Any]) -> Cutoffs:
    method = spec.thresholds
    assert not isinstance(method, Weighted)
    if isinstance(method, Mondrian):
        no_rows = pd.DataFrame({name: [] for name in method.columns})
        return replace(method.cutoffs(spec.schema, no_rows, spec.alpha), **of_rows)
    return Cutoffs(method, spec.alpha, np.array([spec.threshold()]), **of_rows)


def _stored(holder: object, stored_names: Mapping[str, str]) -> dict[str, Any]:
    return {stored: getattr(holder, name, None) for name, stored in stored_names.items()}


def as_arrow(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return values


def as_array(column: pa.ChunkedArray) -> Any:
    if pa.types.is_fixed_size_list(column.type):
        values = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
        return values.reshape(len(column), column.type.list_size)
    return column.to_numpy()


def as_clock(times: pd.Series) -> Ints:
    clock: Ints = times.dt.tz_convert(None).to_numpy("datetime64[us]").view(np.int64)
    return clock


def as_time(tick: int) -> datetime:
    return _EPOCH + int(tick) * _MICROSECOND


def as_tick(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND
