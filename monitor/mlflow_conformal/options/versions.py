"""The options that make a version and judge it: of ``train``, ``calibrate``, ``predict`` and ``gate``."""

from dataclasses import MISSING, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import ReadOptions, RowOptions, ServedOptions, option, weight_option

_BY_REMEDY = "It must name a column of X, so add the groups to X first."
Score = Literal["lac", "aps", "raps", "absolute", "normalized", "cqr"]
RuleName = Literal["relative_bounds", "absolute_width", "relative_width"]


@dataclass(frozen=True)
class RuleOptions:
    """Which predictions count as reliable."""

    rule: RuleName | None = option(
        None, "RULE", "Mark reliable rows: relative_bounds, absolute_width or relative_width."
    )
    limit: float = option(0.3, "L", "The rule's limit on bounds or width.", ge=0)
    min_probability: float | None = option(
        None, "P", "Only rows with at least this probability can be reliable.", ge=0, le=1
    )

    def __post_init__(self) -> None:
        if self.rule is None and self.min_probability is not None:
            raise InputError(
                f"min_probability={self.min_probability} needs a rule. Pass one, such as 'relative_bounds'."
            )


@dataclass(frozen=True)
class CalibrationOptions:
    """How scores are made and turned into thresholds. A conformal model stores these."""

    alpha: float = option(
        0.1, "A", "The share of rows that may be missed: 0.1 promises 90% coverage.", gt=0, lt=1
    )
    promise: Literal["coverage", "upper", "lower", "recall", "precision", "accuracy"] = option(
        "coverage",
        "P",
        "What holds at 1 - alpha: coverage; an upper or lower bound; recall, precision or accuracy.",
    )
    method: Literal["split", "mondrian", "kernel", "localized"] = option(
        "split", "M", "split, mondrian (covers each class or --by group), kernel or localized."
    )
    score: Score | None = option(
        None, "S", "lac, aps or raps for classes; absolute, normalized or cqr for a quantity."
    )
    recalibration: Literal["temperature", "platt", "isotonic", "venn_abers", "auto"] | None = option(
        None, "R", "Correct the probabilities: temperature, platt, isotonic, venn_abers or auto."
    )
    bandwidth: float | None = option(
        None,
        "SIGMA",
        "The kernel's sigma. Default: from the distances among rows.",
        gt=1e-50,
        remedy="Give a positive number, or leave it out for the default.",
    )
    standardize: bool = option(True, None, "Whether the kernel scales the features first.")
    by: tuple[str, ...] = option(
        (),
        "COL",
        "A column whose groups mondrian covers. Repeatable. Default: the classes.",
        remedy=_BY_REMEDY,
    )
    floor: float | None = option(None, "VALUE", "The least that the target can be. No bound goes below it.")
    ceiling: float | None = option(None, "VALUE", "The most that the target can be. No bound goes above it.")
    positive: Any = option(None, "CLASS", "The class of recall, precision, and a binary model's probability.")
    reliable: RuleOptions = RuleOptions()
    reference_rows: int = option(
        2000, "N", "How many calibration rows to store for drift and diagnosis; 0 stores none.", ge=0
    )
    seed: int = option(0, "N", "Fixes every random choice.", ge=0)

    def __post_init__(self) -> None:
        limits.enforce(len(self.by), limits.GROUP_COLUMNS, "columns in by", _BY_REMEDY)
        if self.by and self.method != "mondrian":
            raise InputError(
                f"by={', '.join(map(repr, self.by))} needs method='mondrian', got {self.method!r}."
            )
        if self.floor is not None and self.ceiling is not None and self.floor >= self.ceiling:
            raise InputError(
                f"floor must be below ceiling, got {self.floor:g} and {self.ceiling:g}. Swap them."
            )
        if self.bandwidth is not None and self.method not in ("kernel", "localized"):
            raise InputError(f"bandwidth needs method='kernel' or 'localized', got {self.method!r}.")
        if self.promise != "coverage" and self.reliable.rule:
            raise InputError(f"A rule judges intervals, and {self.promise!r} gives none. Leave it out.")
        if self.promise in ("precision", "accuracy") and self.method != "split":
            raise InputError(
                f"promise={self.promise!r} is no quantile, so it has one threshold for all rows, got method="
                f"{self.method!r}. Leave out method and by, or calibrate one model for each group."
            )
        if self.promise == "recall" and self.method != "split" and not self.by:
            raise InputError(
                f"promise='recall' needs method='split', or 'mondrian' with by, got {self.method!r} alone."
            )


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


@dataclass(frozen=True)
class EvidenceOptions:
    """How the gate takes labelled rows."""

    target: str | None = option(None, "COL", "The label column. Default: the model's.")
    time: str | None = option(None, "COL", "The rows' times, whose days may swing. Default: the model's.")
    weight: str | None = weight_option()
    served_by: str | None = option(
        None, "MODEL_URI", "The version whose log DATA is. Default: the one that the candidate refreshes."
    )
    ledger: str | None = option(
        None, "PATH", "In place of DATA, the rows that monitor --ledger has kept.", secret=True, min_length=1
    )
    log: ServedOptions = ServedOptions()
    rows: RowOptions = RowOptions()
    reading: ReadOptions = ReadOptions()


@dataclass(frozen=True)
class GateOptions:
    """What the gate does with its decision."""

    alias: str = option("champion", "NAME", "The alias to move.")
    stream: str | None = option(None, "NAME", "The history to use without DATA.")
    dry_run: bool = option(False, None, "Decide, but record and move nothing.")
    override: str | None = option(None, "REASON", "Promote whatever the checks say, and record why.")
    policy: Path | None = option(
        None,
        "FILE",
        "A YAML file with any of the settings below.",
        remedy="Name a YAML file, or pass single limits as keywords.",
    )


def _share(help: str) -> Any:
    return option(None, "SHARE", help, gt=0, lt=1)


@dataclass(frozen=True)
class Policy:
    """What a candidate must show. Those that are None may depend on the candidate's alpha."""

    coverage_margin: float | None = _share("How far coverage may fall short. Default: 0.3 alpha.")
    by_class: bool = option(False, None, "Check the coverage of each class.")
    segment: tuple[str, ...] = option((), "COL", "Check the coverage of each value of a column.")
    segment_margin: float | None = _share(
        "The margin of a class or segment. Default: twice the coverage margin."
    )
    compare: bool = option(True, None, "Compare with the incumbent. Default: on.")
    accept_improvement: bool = option(
        False,
        None,
        "Pass a candidate that misses its target, if it is surely closer than a failing incumbent.",
    )
    width_margin: float = option(
        0.1, "SHARE", "How much wider than the incumbent. Default: 0.1, or 10%.", ge=0
    )
    brier_margin: float = option(0.05, "SHARE", "How much worse a Brier score. Default: 0.05, or 5%.", ge=0)
    min_coverage: float | None = _share("The least coverage, whatever the model's alpha.")
    max_width: float | None = option(None, "WIDTH", "The largest mean width.", gt=0)
    max_brier: float | None = option(None, "SCORE", "The largest Brier score.", gt=0)
    max_full_share: float | None = _share(
        "The largest share of sets with every class. Default: 1 - 2.5 alpha."
    )
    min_rows: int = option(100, "N", "The fewest labelled rows. Default: 100.", ge=1)
    min_label_share: float = option(
        0.5, "SHARE", "The least share of the rows that has a label. Default: 0.5.", ge=0, le=1
    )
    windows: int = option(30, "N", "Settled windows to use without DATA. Default: 30.", ge=1)
    # Records hold it as it was written, so it stays text.
    max_age: str | timedelta = option("7d", "SPAN", "How old the last of those may be. Default: 7d.")

    def __post_init__(self) -> None:
        if self.accept_improvement and not self.compare:
            raise InputError("accept_improvement needs the comparison with the incumbent. Leave compare on.")
