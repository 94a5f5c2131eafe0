"""Every key of a model's ``spec.json``. What a release has stored must open in all later ones.

A dataclass is stored by its fields. Those that hold another schema name it, so that a saved model's copy
of this package has that too. A key keeps its name. A new one is a ``field(version=N)``, which is left out
while it is ``absent``, so that the hashes of stored figures stay as they were.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from mlflow_conformal.model import scoring
from mlflow_conformal.model.tabular import column, input_schema
from mlflow_conformal.stats import outcomes
from mlflow_conformal.stats.conformal import scores
from mlflow_conformal.stats.metrics import summary, tally
from mlflow_conformal.stored import Document, Stored, field


class Tally(Stored, of=tally.Tally):
    weights = field(version=2)


class Moments(Stored, of=tally.Moments):
    weight = field(version=2)
    unit = field(version=2, absent=1.0)


class Histogram(Stored):
    keys: list[int]
    columns: list[list[float]]
    unit: float = field(version=2, absent=1.0)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> tally.Histogram:
        if not len(keys := np.array(attributes["keys"], np.int64)):
            return tally.Histogram()
        sums = np.array(attributes["columns"]).reshape(-1, len(keys)).T.copy()
        return tally.Histogram(keys, sums, attributes["unit"])

    @classmethod
    def dump(cls, value: tally.Histogram) -> Mapping[str, Any]:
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
    weighted_counts = field(version=2, absent={})


class Reference(Stored, of=summary.Reference):
    summary: Summary
    by_day = field(version=2)
    promise = field(version=3, absent=outcomes.COVERAGE)


class Column(Stored, of=column.Column):
    kind: Literal["number", "boolean", "text", "time"]
    levels: tuple[Any, ...] | None
    cells = field(version=2)
    shape = field(version=2, absent=())


class Inputs(Stored, of=input_schema.Schema):
    columns: tuple[Column, ...]
    form = field(version=2)


class Recalibration(Stored, of=scoring.RecalibrationReport):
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


class Difficulty(Stored):
    typical: float
    axes: tuple[input_schema.Coordinate, ...]


class Scorer(Stored):
    score: str
    recalibrator: Recalibrator | None
    difficulty: Difficulty | None
    penalty: scores.Penalty | None = field(version=2)


class Thresholds(Stored):
    by: str | None
    names: tuple[str, ...]
    bandwidth: float
    axes: tuple[input_schema.Coordinate, ...]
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
