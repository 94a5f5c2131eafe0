"""What recalibration changed, on rows that the recalibrator was not fitted on."""

from dataclasses import dataclass
from typing import Any

from mlflow_conformal.stats.metrics.summary import Summary


@dataclass(frozen=True)
class RecalibrationReport:
    """Under ``auto``, ``method`` is the winner, or "none". ``flipped`` counts the changed decisions."""

    method: str
    before: Summary
    after: Summary
    flipped: int

    def table(self) -> list[dict[str, Any]]:
        """Return one row of figures for before, and one for after."""
        from mlflow_conformal.stats.metrics.reliability import calibration_error, probability_curve

        return [
            {
                "stage": stage,
                "method": method,
                "rows": summary.labels.labelled,
                "brier": summary.brier.mean,
                "ece": calibration_error(probability_curve(summary.confidence)),
                "log_loss": summary.log_loss.mean,
                "accuracy": summary.accuracy,
                "flipped": flipped,
            }
            for stage, method, summary, flipped in (
                ("before", "none", self.before, 0),
                ("after", self.method, self.after, self.flipped),
            )
        ]
