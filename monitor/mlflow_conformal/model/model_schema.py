"""Every key of a model's ``spec.json``. What a release has stored must open in all later ones.

A key keeps its name. A new one is a ``field(version=N)``, and one that only old data has is ``dropped``.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from mlflow_conformal.model import recalibration_report
from mlflow_conformal.model.tabular import column, embedding, input_schema
from mlflow_conformal.stats import promise, reference
from mlflow_conformal.stats.conformal import scores
from mlflow_conformal.stats.metrics import histogram, moments, summary, tally
from mlflow_conformal.stored import Document, Stored, field


class Weights(Stored, of=tally.Weights):
    sums: tuple[float, float, float]
    squares: tuple[float, float, float]


class Tally(Stored, of=tally.Tally):
    rows: int
    labelled: int
    covered: int
    weights: Weights | None = field(version=2)


class Moments(Stored, of=moments.Moments):
    count: int
    mean: float
    squares: float
    weight: float | None = field(version=2)
    unit: float = field(version=2, absent=1.0)


class Histogram(Stored):
    keys: list[int]
    columns: list[list[float]]
    unit: float = field(version=2, absent=1.0)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> histogram.Histogram:
        if not len(keys := np.array(attributes["keys"], np.int64)):
            return histogram.Histogram()
        sums = np.array(attributes["columns"]).reshape(-1, len(keys)).T.copy()
        return histogram.Histogram(keys, sums, attributes["unit"])

    @classmethod
    def dump(cls, value: histogram.Histogram) -> Mapping[str, Any]:
        return {"keys": value.keys.tolist(), "columns": value.sums.T.tolist(), "unit": value.unit}


class Summary(Stored, of=summary.Summary):
    total: Tally
    width: Moments
    brier: Moments
    log_loss: Moments
    interval_score: Moments
    point: Moments
    truth: Moments
    error: Moments
    widths: Histogram
    confidence: Histogram
    per_class: Histogram
    levels: Histogram
    by_class: dict[str, Tally]
    by_set_size: dict[str, Tally]
    by_segment: dict[str, dict[str, Tally]]
    counts: dict[str, int]
    unknown_labels: dict[str, int]
    weighted_counts: dict[str, float] = field(version=2, absent={})


class DailyFigures(Stored, of=reference.DailyFigures):
    rows: tuple[int, ...]
    covered: tuple[int, ...]
    width: tuple[float, ...]
    brier: tuple[float, ...]


class Promise(Stored, of=promise.Promise):
    name: Literal["coverage", "upper", "lower", "recall", "precision", "accuracy"]
    positive: int | None


class Reference(Stored, of=reference.Reference):
    task: Literal["binary", "multiclass", "regression"]
    alpha: float
    n_calibration: int
    summary: Summary
    classes: tuple[str, ...]
    guaranteed: bool
    tie_share: float
    owed_by_class: bool
    owed_by_column: str | None
    day_correlation: float | None
    rows_per_day: float | None
    by_day: DailyFigures | None = field(version=2)
    promise: Promise = field(version=3, absent=promise.COVERAGE)


class Column(Stored, of=column.Column):
    name: str
    kind: Literal["number", "boolean", "text", "time"]
    dtype: str
    label: int | None
    levels: tuple[Any, ...] | None
    level_dtype: str
    ordered: bool
    blank_is_none: bool
    zone: str | None
    cells: str | None = field(version=2)
    shape: tuple[int, ...] = field(version=2, absent=())


class Inputs(Stored, of=input_schema.Schema):
    columns: tuple[Column, ...]
    n_features: int
    as_array: bool
    form: Literal["series", "list", "array", "records"] | None = field(version=2)


class Axis(Stored, of=embedding.Coordinate):
    column: int
    level: int | None
    fill: float
    centre: float
    scale: float


class Recalibration(Stored, of=recalibration_report.RecalibrationReport):
    method: str
    flipped: int
    before: Summary
    after: Summary


# These parts stay dictionaries, which ``storage`` joins with the arrays of ``arrays.npz``.


class Options(Stored):
    alpha: float
    method: str
    score: str
    recalibration: str | None
    bandwidth: Any
    standardize: bool
    by: str | list[str] | None
    reference_rows: int
    seed: int
    rule: str | None
    limit: Any
    min_probability: Any
    classes: list[Any] | None
    positive: Any
    target: str | None
    floor: float | None = field(version=2)
    ceiling: float | None = field(version=2)
    outputs: Literal["logits"] | None = field(version=2)
    promise: str = field(version=3, absent="coverage")


class Recalibrator(Stored, dropped=("temperature",)):
    method: str
    tables: int


class Penalty(Stored, of=scores.Penalty):
    weight: float
    free: int


class Difficulty(Stored):
    typical: float
    axes: tuple[Axis, ...]


class Scorer(Stored):
    score: str
    recalibrator: Recalibrator | None
    difficulty: Difficulty | None
    penalty: Penalty | None = field(version=2)


class Thresholds(Stored):
    by: str | None
    names: tuple[str, ...]
    bandwidth: float
    axes: tuple[Axis, ...]
    alpha: float
    shifts: bool
    further: dict[str, tuple[str, ...]] = field(version=2, absent={})
    rare_apart: bool = field(version=2, absent=False)


class Sample(Stored):
    categories: dict[str, list[str]]


class Calibration(Stored):
    options: Options
    classes: tuple[Any, ...]
    positive_column: int
    time_column: str | None
    segments: tuple[str, ...] = field(version=3, absent=())
    notes: tuple[str, ...]
    schema: Inputs
    scorer: Scorer
    thresholds: Thresholds
    sample: Sample | None
    recalibration: Recalibration | None
    reference: Reference
    arrays_sha256: str
    class_weight: Literal["balanced"] | None = field(version=2)


CALIBRATION: Document[dict[str, Any]] = Document(Calibration)
SUMMARY: Document[summary.Summary] = Document(Summary)
