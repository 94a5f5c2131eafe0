"""How far each input has moved since calibration. Drift explains an alert, and never raises one."""

from dataclasses import dataclass

from mlflow_conformal import names


@dataclass(frozen=True)
class ColumnDrift:
    """One input's distance from the reference sample: 0 is none, and more is always further.

    ``missing_change`` is the share of missing values now, less the share at calibration.
    """

    name: str
    method: str
    score: float
    drifted: bool
    missing_change: float


@dataclass(frozen=True)
class Drift:
    """The drift of a sample of ``rows``. One that is ``too_small`` to judge has no ``columns``."""

    rows: int
    too_small: bool
    columns: tuple[ColumnDrift, ...] = ()

    @property
    def share(self) -> float | None:
        """The share of columns that drifted; None if none was judged."""
        return sum(column.drifted for column in self.columns) / len(self.columns) if self.columns else None

    def metrics(self) -> dict[str, float]:
        if self.share is None:
            return {}
        return {
            names.DRIFT_SHARE: self.share,
            **{names.drift_score(column.name): column.score for column in self.columns},
            **{names.missing_change(column.name): column.missing_change for column in self.columns},
        }
