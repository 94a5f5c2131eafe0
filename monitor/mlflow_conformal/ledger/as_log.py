"""A version's labelled rows in a ledger as a prediction log, on which ``calibrate`` and ``gate`` can work."""

from datetime import UTC, datetime
from typing import Any

import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.folder import KeyRange, Ledger
from mlflow_conformal.ledger.kept_predictions import FromLedger
from mlflow_conformal.ledger.kept_rows import kept_segments, read_day
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.thresholds import Cutoffs
from mlflow_conformal.options.rows import RowOptions
from mlflow_conformal.store.registry import ModelRef


def read_log(
    address: str,
    ref: ModelRef,
    spec: Calibration,
    stream: str,
    period: RowOptions,
    *,
    target: str | None,
    time: str | None,
) -> tuple[pd.DataFrame, str, str]:
    """Return the days of the ``period``, and the names of their labels and times, by default the model's."""
    target, time = target or spec.target or "label", time or spec.time_column or "time"
    if period.labels is not None:
        raise InputError(
            "A ledger holds its own labels, got labels too. Give them to monitor --ledger first."
        )
    now = datetime.now(UTC)
    ledger = Ledger.of(address, ref, stream, now.date())
    listing, source = ledger.listing(), FromLedger(spec.reference, spec, spec.vocabulary)
    first, last = (each and str(each.astimezone(UTC).date()) for each in (period.since, period.until))
    parts = []
    for day in (each for each in sorted(listing.rows) if (first or each) <= each <= (last or each)):
        segments = kept_segments(ledger, listing.rows[day])
        for frame, table in read_day(ledger, listing, day, KeyRange(), segments, now):
            frame.columns = pd.Index([time, *segments, target])
            if frame[target].dtype == "category":
                frame[target] = frame[target].astype(object)
            outputs = _outputs(source.holding(table).predict(frame), spec)
            parts.append(frame.assign(**outputs)[frame[target].notna()])
    if not any(map(len, parts)):
        raise InputError(
            f"The ledger at {ledger.root.name} has no labelled row of {ref.title} in the stream {stream!r}"
            f"{' for that period' if first or last else ''}. Check the path, and run monitor --ledger first."
        )
    return pd.concat([each for each in parts if len(each)], ignore_index=True), target, time


def _outputs(predictions: Predictions, spec: Calibration) -> dict[str, Any]:
    # A log's bounds are read as those of calibration's threshold, and a corrected one may have been served.
    if predictions.estimate is not None and isinstance(predictions.cutoffs, Cutoffs):
        predictions = predictions.at(())
    said = predictions.forecast()
    if spec.task == "regression":
        found = {"prediction": said.point, "lower": said.lower, "upper": said.upper}
        return {name: each for name, each in found.items() if each is not None}
    if said.probabilities is None:
        raise InputError(
            "The ledger holds sets without probabilities, which give no scores. Give DATA instead."
        )
    sets = (
        {}
        if said.sets is None
        else dict(zip((f"set_{each}" for each in spec.vocabulary.names), said.sets.T, strict=True))
    )
    if spec.task == "binary":
        return {"probability": said.probabilities[:, 1], **sets}
    names = (f"probability_{each}" for each in spec.vocabulary.names)
    return {**dict(zip(names, said.probabilities.T, strict=True)), **sets}
