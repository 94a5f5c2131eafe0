"""The options of ``train``, ``calibrate`` and ``predict``."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from mlflow_conformal.errors import InputError
from mlflow_conformal.options.calibration import CalibrationOptions
from mlflow_conformal.options.declaring import option, weight_option
from mlflow_conformal.options.rows import ReadOptions, RowOptions, ServedOptions


@dataclass(frozen=True)
class ColumnOptions:
    """The columns of a table that are more than features, or none."""

    time: str | None = option(None, "COL", "The rows' timestamps, so that alarms allow for daily swings.")
    drop: tuple[str, ...] = option((), "COL", "A column that is not a feature. Repeatable.")
    segment: tuple[str, ...] = option((), "COL", "Record coverage for each value of this column. Repeatable.")
    weight: str | None = weight_option()


@dataclass(frozen=True)
class TrainOptions:
    target: str = option(MISSING, "COL", "The column to predict.")
    name: str = option(MISSING, "NAME", "The registered model that gets the new version.")
    task: Literal["binary", "multiclass", "regression"] | None = option(
        None, "KIND", "binary, multiclass or regression. Default: from the target."
    )
    class_weight: Literal["balanced"] | None = option(
        None, "balanced", "Give every class the same weight in fitting."
    )
    split: Literal["random", "time"] | None = option(
        None,
        "HOW",
        "time (the default with --time) fits on the earliest rows and tests on the last; or random.",
    )
    cv: int | None = option(
        None, "K", "For small data: fit on the calibration rows too, and take the scores from K folds.", ge=2
    )
    features_of: str | None = option(
        None, "MODEL_URI", "Fit on this conformal model's features, and on no other column."
    )
    calibration: CalibrationOptions = CalibrationOptions()
    columns: ColumnOptions = ColumnOptions()
    rows: RowOptions = RowOptions()
    reading: ReadOptions = ReadOptions()

    def __post_init__(self) -> None:
        if self.split == "time" and not self.columns.time:
            raise InputError("split time needs the column that holds each row's time. Name it with --time.")
        if self.calibration.seed >= 2**32:
            raise InputError(f"seed must be from 0 to {2**32 - 1}, got {self.calibration.seed}. Try 0.")


@dataclass(frozen=True)
class RecalibrateOptions:
    """Those that go beside ``CalibrationOptions``, whose defaults the source model gives."""

    target: str | None = option(None, "COL", "The label column. Default: the one the model remembers.")
    name: str | None = option(None, "NAME", "The registered model. Default: the source's.")
    classes: tuple[Any, ...] | None = option(
        None, "CLASS", "The label of each of the model's probabilities, in order. Repeat it."
    )
    outputs: Literal["logits"] | None = option(
        None, "logits", "The model gives logits. Default: probabilities, or a quantity."
    )
    n_calibration: int | None = option(
        None, "N", "Register another library's sets as they are, which it calibrated on N rows.", ge=1
    )
    allow_pickle: bool = option(False, None, "Pickle a model that no safe format can hold.")
    ledger: str | None = option(
        None, "PATH", "In place of DATA, the rows that monitor --ledger has kept.", secret=True, min_length=1
    )
    columns: ColumnOptions = ColumnOptions()
    rows: RowOptions = RowOptions()
    log: ServedOptions = ServedOptions()
    reading: ReadOptions = ReadOptions()


@dataclass(frozen=True)
class PredictOptions:
    """Those that go beside ``RuleOptions``, whose defaults the model gives."""

    keep: tuple[str, ...] = option((), "COL", "Copy this column, such as an id, to the output. Repeatable.")
    alpha: float | None = option(
        None, "A", "The share of rows that may be missed. Default: the model's.", gt=0, lt=1
    )
    adapt: bool = option(False, None, "Use the threshold that `monitor --adapt` has published.")
