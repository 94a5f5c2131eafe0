"""What a served model writes to its log: each answer as it was given, and beside it the stored ``Rows``."""

import binascii
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal.columns.hashes import hash_columns
from mlflow_conformal.columns.lookup import find_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.log_writer import DAY, MODEL, Batch, LogWriter, writer_for
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import PREDICTION_ID
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.rows import ROW_HASH, as_arrow, stored_columns
from mlflow_conformal.stats.arrays import Bools
from mlflow_conformal.stats.conformal.scores import Band

# The columns of a log besides the answer's, which stored logs rely on. Those of ``Rows`` start with OWN,
# unless they equal another. Under the key OWN, a file's metadata says where each is.
TIMESTAMP, MODEL_UUID, ALPHA, OWN = "timestamp", "model_uuid", "alpha", "conformal_"
_TAKEN = (TIMESTAMP, PREDICTION_ID, MODEL_UUID, ALPHA, MODEL, DAY, "threshold", "threshold_since")
_log = logging.getLogger(__name__)


def logged_inputs(spec: Calibration, id: Sequence[str]) -> dict[str, str]:
    """Return the log's name for each column that it takes from a request. It takes no other."""
    taken, names = {*spec.output_columns, *_TAKEN}, (*id, *spec.by, *spec.named_segments)
    return {name: f"input_{name}" if name in taken or name.startswith(OWN) else name for name in names}


@dataclass(frozen=True, eq=False)
class PredictionLog:
    """The log at ``address`` of the saved model whose ``MLmodel`` has this ``model_uuid``."""

    # It may hold a password.
    address: str = field(repr=False)
    model_uuid: str
    spec: Calibration
    id: tuple[str, ...]

    def __post_init__(self) -> None:
        # A model is loaded in the main thread, which alone may set a handler for SIGTERM.
        self.writer()

    def writer(self) -> LogWriter:
        return writer_for(self.address, self.model_uuid, self._table)

    def record(self, request: pd.DataFrame, answer: Mapping[str, Any], said: Predictions) -> Any:
        """Log an answer, and return an id for each of its rows. ``said`` holds the sets that were served."""
        ids = _new_ids(said.rows)
        try:
            if said.rows:
                columns, names = self._columns(request, answer, said)
                self.writer().add(Batch(datetime.now(UTC), said.rows, {PREDICTION_ID: ids, **columns}, names))
        except Exception:
            _log.exception("Some predictions cannot be logged, and are dropped.")
            self.writer().drop(said.rows)
        return pd.arrays.ArrowStringArray(ids)

    def _columns(
        self, request: pd.DataFrame, answer: Mapping[str, Any], said: Predictions
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the log's columns, and the one that holds each of those of ``Rows``."""
        estimate, served = said.estimate, said.logged
        assert estimate is not None and served is not None
        figure = estimate.low if isinstance(estimate, Band) else estimate[:, -1]
        own = {ROW_HASH: hash_columns([figure], said.rows), **stored_columns(said)}
        columns = {
            **{stored: _texts(request, name) for name, stored in self._inputs.items()},
            **answer,
            **({"set": served.sets} if "set" in answer else {}),
            ALPHA: np.full(said.rows, served.alpha),
        }
        columns = {name: _own_copy(each) for name, each in columns.items()}
        # An array with several names is stored under the first.
        first, names = {id(each): name for name, each in answer.items()}, {}
        for name, each in own.items():
            if (stored := first.setdefault(id(each), OWN + name)) == OWN + name:
                columns[stored] = each.copy()
            names[name] = stored
        return columns, names

    @cached_property
    def _inputs(self) -> dict[str, str]:
        return logged_inputs(self.spec, self.id)

    def _table(self, batches: Sequence[Batch]) -> pa.Table:
        sizes = [each.rows for each in batches]
        times = pa.array([each.time for each in batches], pa.timestamp("us", "UTC"))
        columns = {
            TIMESTAMP: times.take(np.repeat(np.arange(len(sizes)), sizes)),
            MODEL_UUID: pa.repeat(self.model_uuid, sum(sizes)),
        }
        for name, first in batches[0].columns.items():
            parts = [each.columns[name] for each in batches]
            joined = np.concatenate(parts) if isinstance(first, np.ndarray) else pa.chunked_array(parts)
            columns[name] = self._members(joined) if name == "set" else as_arrow(joined)
        if "threshold_since" in columns:
            columns["threshold_since"] = pa.array(columns["threshold_since"], times.type)
        return pa.table(columns, metadata={OWN: json.dumps(batches[0].names)})

    def _members(self, sets: Bools) -> pa.Array:
        ends = np.append(0, np.cumsum(sets.sum(axis=1))).astype(np.int32)
        return pa.ListArray.from_arrays(ends, pa.array(self.spec.classes).take(np.nonzero(sets)[1]))


def _own_copy(values: Any) -> Any:
    """The caller may go on to change the answer in place."""
    if isinstance(values, np.ndarray):
        return values.copy()
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _new_ids(rows: int) -> pa.Array:
    """Return 32 hex digits for each row: 24 that are drawn for the call, and the row's number."""
    ids = np.empty(rows, [("call", "V12"), ("row", ">u4")])
    ids["call"], ids["row"] = secrets.token_bytes(12), np.arange(rows)
    ends, digits = np.arange(rows + 1) * 2 * ids.itemsize, binascii.hexlify(ids.tobytes())
    return pa.LargeStringArray.from_buffers(rows, pa.py_buffer(ends), pa.py_buffer(digits))


def _texts(request: pd.DataFrame, name: str) -> pa.Array:
    """Return a column as text, so that all files agree on its type. It is blank if the request lacks it."""
    try:
        values = request[name] if name in request else find_column(request, name)
    except InputError:
        return pa.nulls(len(request), pa.string())
    try:
        return pa.array(values).cast(pa.string())
    except (pa.ArrowException, ValueError, OverflowError):
        texts = [str(each).encode(errors="replace") for each in values]
        return pa.array(texts, pa.string(), mask=values.isna().to_numpy())
