"""The options of ``gate``, and the policy that a candidate must meet."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from mlflow_conformal.errors import InputError
from mlflow_conformal.options.declaring import option, weight_option
from mlflow_conformal.options.rows import ReadOptions, RowOptions, ServedOptions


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
