"""What ``train`` and ``recalibrate`` return, and the parts of it that they share."""

import json
from dataclasses import dataclass
from typing import Any

from mlflow_conformal.display import Displayed
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.stats.metrics.evaluation import Report


@dataclass(frozen=True, repr=False)
class TrainResult(Displayed):
    """A registered version. ``report`` is of the test rows after ``train``, else of the calibration rows.

    ``created`` is False when an earlier job had already made the version, and ``source`` is the model that
    it was made from.
    """

    model: str
    run_id: str
    url: str
    report: Report
    notes: tuple[str, ...]
    recalibration: tuple[dict[str, Any], ...] = ()
    source: str | None = None
    created: bool = True

    def _headline(self) -> str:
        return f"{self.model} {'is' if self.created else 'was already'} registered. {self.report._headline()}"

    def _picture(self) -> str:
        return self.report._picture()

    def to_dict(self) -> dict[str, Any]:
        reference = self.report.reference
        return {
            "model": self.model,
            "run_id": self.run_id,
            "url": self.url,
            "source": self.source,
            "created": self.created,
            "task": reference.task,
            "alpha": reference.alpha,
            "n_calibration": reference.n_calibration,
            **self.report.to_dict(),
            "recalibration": list(self.recalibration),
            "notes": list(self.notes),
        }


def run_params(spec: Calibration) -> dict[str, Any]:
    """Return the settings that took effect."""
    unused = {"classes"} if spec.rule else {"classes", "limit"}
    if spec.method not in ("kernel", "localized"):
        unused.add("standardize")
    return {
        "task": spec.task,
        "time": spec.time_column,
        **{key: value for key, value in spec.options.items() if key not in unused},
    }


def recalibration_table(conformal: ConformalModel) -> tuple[dict[str, Any], ...]:
    change = conformal.spec.recalibration
    return () if change is None else tuple(change.table())


def run_files(
    conformal: ConformalModel, report: Report, notes: list[str], pictures: dict[str, bytes]
) -> dict[str, bytes]:
    """Return the artifacts of a training run, by path."""
    documents: dict[str, dict[str, Any]] = {"report.json": {**report.to_dict(), "notes": notes}}
    if table := recalibration_table(conformal):
        # In this form MLflow's artifact viewer can show it as a table.
        documents["recalibration.json"] = {
            "columns": list(table[0]),
            "data": [[row.get(key) for key in table[0]] for row in table],
        }
    return {
        **{f"plots/{name}.png": data for name, data in pictures.items()},
        **{name: json.dumps(each, indent=1, allow_nan=False).encode() for name, each in documents.items()},
    }
