"""The options of a calibration, which a conformal model stores."""

from dataclasses import dataclass
from typing import Any, Literal

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.declaring import option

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
