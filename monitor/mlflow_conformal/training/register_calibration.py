"""Register a calibration as a new version, or find the one that an earlier try registered."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.diagnosis.shortfalls import shortfall_notes
from mlflow_conformal.flavor.foreign import Logged
from mlflow_conformal.flavor.saving import staged
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_refresh import FromSharedLog, Log
from mlflow_conformal.plots import pictures
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.training.train_result import TrainResult, register


def _fingerprint(spec: Calibration) -> str:
    """Return a hash of a calibration's rows, in any order, and of its settings."""
    # Options that came later are left out while unset, so that a retry finds an earlier release's version.
    unset = {name for name in ("floor", "ceiling", "outputs") if spec.options[name] is None}
    unset |= {"promise"} if spec.options["promise"] == "coverage" else set()
    options = {name: value for name, value in spec.options.items() if name not in unset}
    settings = [options, spec.time_column, sorted(spec.reference.summary.by_segment)]
    rows = np.sort(spec.calibration_hashes).astype("<u8").tobytes()
    if (weights := spec.thresholds.weights) is not None:
        rows += weights.astype("<f8").tobytes()
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + rows).hexdigest()


def register_calibration(
    conformal: ConformalModel,
    logged: Logged,
    ref: ModelRef | None,
    log: Log | None,
    X: pd.DataFrame,
    y: pd.Series,
    *,
    name: str,
    notes: list[str],
    allow_pickle: bool,
    marks: Mapping[str, str] | None = None,
) -> TrainResult:
    """``marks`` are further tags, which may replace the one by which a retry knows its version."""
    spec = conformal.spec
    report = Report(spec.reference.summary, spec.reference)
    notes = [*notes, *spec.notes, *shortfall_notes(report)]
    if (labelled := len(spec.calibration_hashes)) > (scored := spec.reference.summary.total.rows):
        notes.append(
            f"The threshold rests on {scored:,} of the {labelled:,} rows. The others "
            "were used to fit the recalibrator or the method, which must not see the same rows."
        )
    origin, tags = None, {names.TAG_CALIBRATION: _fingerprint(spec), **(marks or {})}
    if ref is not None:
        origin = ref.uri if ref.uri.startswith(("models:/", "runs:/")) else ref.identity
        tags |= {names.TAG_SOURCE: origin, names.TAG_SOURCE_ID: ref.identity}
    staging = staged(
        conformal,
        id=logged.conformal.id if logged.conformal else None,
        allow_pickle=allow_pickle or logged.pickled,
        code_paths=logged.code_paths,
        inherited_requirements=logged.requirements if logged.conformal or allow_pickle else (),
    )
    source, params = FromSharedLog(log, spec) if log else FromModel(conformal), {"source": origin}
    draw = partial(pictures, conformal, report, source.predict(X), y)
    return register(
        staging, report, notes, name=name, job="calibrate", tags=tags, params=params, spec=spec, draw=draw
    )
