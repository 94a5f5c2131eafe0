"""What ``train`` and ``recalibrate`` return, and the one way in which they register a version."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from mlflow_conformal.display import Displayed
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.stats.metrics.evaluation import Report, run_metrics
from mlflow_conformal.store.versions import earlier_version, keep_first, record_version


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


def _run_params(spec: Calibration) -> dict[str, Any]:
    """Return the settings that took effect."""
    unused = {"classes"} if spec.rule else {"classes", "limit"}
    if spec.method not in ("kernel", "localized"):
        unused.add("standardize")
    return {
        "task": spec.task,
        "time": spec.time_column,
        **{key: value for key, value in spec.options.items() if key not in unused},
    }


def register(
    staging: AbstractContextManager[Any],
    report: Report,
    notes: list[str],
    *,
    name: str,
    job: str,
    tags: Mapping[str, str],
    params: Mapping[str, Any],
    spec: Calibration | None = None,
    draw: Callable[[], dict[str, bytes]] = dict,
) -> TrainResult:
    """Register the model that ``staging`` gives, or return the version that has these ``tags``."""
    made, table = None, tuple(spec.recalibration.table()) if spec and spec.recalibration else ()
    if (version := earlier_version(name, tags)) is None:
        params = {**(_run_params(spec) if spec else {}), **params}
        # Only train's report is of rows that calibration did not see.
        metrics = run_metrics(report) if job == "train" else {}
        with staging as model:
            files = _run_files(report, notes, table, draw())
            made = record_version(
                model, name=name, job=job, params=params, metrics=metrics, files=files, tags=tags
            )
        version = keep_first(name, made, tags)
    source = params.get("source")
    return TrainResult(
        version.uri, version.run_id, version.url, report, tuple(notes), table, source, version is made
    )


def _run_files(
    report: Report, notes: list[str], table: tuple[dict[str, Any], ...], pictures: dict[str, bytes]
) -> dict[str, bytes]:
    """Return the artifacts of a training run, by path."""
    documents: dict[str, dict[str, Any]] = {"report.json": {**report.to_dict(), "notes": notes}}
    if table:
        # In this form MLflow's artifact viewer can show it as a table.
        documents["recalibration.json"] = {
            "columns": list(table[0]),
            "data": [[row.get(key) for key in table[0]] for row in table],
        }
    return {
        **{f"plots/{name}.png": data for name, data in pictures.items()},
        **{name: json.dumps(each, indent=1, allow_nan=False).encode() for name, each in documents.items()},
    }
