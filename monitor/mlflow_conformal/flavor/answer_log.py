"""A served model's log: each answer as it was given, written in the background.

A log is ``served_by=MODEL_UUID/served_on=DAY/*.parquet``, so a job lists only its own model's days.
"""

import atexit
import binascii
import contextlib
import json
import logging
import multiprocessing.util
import os
import queue
import secrets
import signal
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cache, cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from mlflow_conformal.columns.categories import hash_columns
from mlflow_conformal.columns.values import find_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.following import refresh_period
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import PREDICTION_ID
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.rows import ROW_HASH, as_arrow, stored_columns
from mlflow_conformal.sources.locations import Location, open_root, public_name, safe_cause
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.outcomes import Bools

# The names in a log, which stored logs rely on. Other tools pass over a name that starts with "_".
MARK, MODEL, DAY, DROPPED = "_conformal_log", "served_by", "served_on", "_dropped"

BUFFER_BYTES = 128 * 2**20
_FILE_BYTES = 16 * 2**20
# What Python and Arrow spend on an array besides its values, which is most of a small request.
_ARRAY_BYTES = 400
_WAIT_SECONDS = 20
_REPETITIVE = ["timestamp", "model_uuid", "alpha", "threshold", "set_size"]
_log = logging.getLogger(__name__)
# The columns of a log besides the answer's, which stored logs rely on. Those of ``Rows`` start with OWN,
# unless they equal another. Under the key OWN, a file's metadata says where each is.
TIMESTAMP, MODEL_UUID, ALPHA, OWN = "timestamp", "model_uuid", "alpha", "conformal_"
_TAKEN = (TIMESTAMP, PREDICTION_ID, MODEL_UUID, ALPHA, MODEL, DAY, "threshold", "threshold_since")


@dataclass(frozen=True)
class Batch:
    """The answer to one call. Its ``columns`` are NumPy's or Arrow's arrays that nothing else changes.

    ``names`` gives the column that holds each of those of ``Rows``.
    """

    time: datetime
    rows: int
    columns: Mapping[str, Any]
    names: Mapping[str, str]

    @property
    def size(self) -> int:
        return sum(each.nbytes + _ARRAY_BYTES for each in self.columns.values())


class LogWriter:
    """One process's buffer for one model, and the thread that empties it.

    That thread takes no lock, since a signal's handler may wait for it in the midst of ``add``.
    """

    def __init__(self, address: str, model: str, as_table: Callable[[Sequence[Batch]], pa.Table]) -> None:
        self._address, self._model, self._as_table = address, model, as_table
        self._batches: deque[tuple[Batch, int]] = deque()
        self._files: deque[tuple[str, bytes]] = deque()
        self._marked_on: date | None = None
        self._wake: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # Callers only raise the first of each pair, and the thread the second.
        self._added = self._freed = 0
        self._dropped, self._reported = Counter[date](), Counter[date]()
        self._is_failing = self.is_closing = False
        threading.Thread(target=self._run, args=(refresh_period(),), daemon=True).start()

    def add(self, batch: Batch) -> None:
        """Take a batch, or count it as dropped if the buffer is full."""
        size = batch.size
        with self._lock:
            if has_room := (held := self._added - self._freed) < BUFFER_BYTES:
                self._added += size
                self._batches.append((batch, size))
        if not has_room:
            self.drop(batch.rows)
        elif self.is_closing and not self._is_failing:
            self.flush()
        elif held // _FILE_BYTES < (held + size) // _FILE_BYTES:
            self._wake.put(None)

    def drop(self, rows: int) -> None:
        with self._lock:
            self._dropped[datetime.now(UTC).date()] += rows

    def flush(self) -> bool:
        """Wait a while for all that was added to be written, and return whether it was."""
        self._wake.put(done := threading.Event())
        if not done.wait(_WAIT_SECONDS):
            self._warn(f"no answer in {_WAIT_SECONDS} seconds")
        return done.is_set() and not self._is_failing

    def _run(self, period: float) -> None:
        done = None
        while True:
            try:
                self._encode()
                self._upload()
                self._report_drops()
                self._mark()
                self._is_failing = False
            # Each kind of storage fails in its own way. The files wait for the next turn.
            except Exception as error:
                self._warn(safe_cause(error, self._address))
            if done:
                done.set()
            try:
                done = self._wake.get(timeout=period)
            except queue.Empty:
                done = None

    def _warn(self, cause: str) -> None:
        if not self._is_failing:
            where = public_name(self._address)
            _log.error("Cannot write predictions to %s (%s). They wait in memory.", where, cause)
        self._is_failing = True

    def _encode(self) -> None:
        """Give rows their file's name once, so that a write can be tried again without a duplicate."""
        taken = [self._batches.popleft() for _ in range(len(self._batches))]
        for day, group in groupby(taken, lambda each: each[0].time.date()):
            batches, sizes = zip(*group, strict=True)
            try:
                data = _as_parquet(self._as_table(batches))
                self._files.append((self._path(day, f"{batches[0].time:%H%M%S%f}", ".parquet"), data))
                self._freed += sum(sizes) - len(data)
            except Exception:
                _log.exception("Some predictions cannot be stored, and are dropped.")
                self._reported[day] -= sum(each.rows for each in batches)
                self._freed += sum(sizes)

    def _upload(self) -> None:
        while self._files:
            name, data = self._files[0]
            _put(self._root, name, data)
            self._files.popleft()
            self._freed += len(data)

    def _report_drops(self) -> None:
        """The count is in a file's name, so that a listing shows it."""
        unreported = Counter(dict(self._dropped)) - self._reported
        self._files.extend((self._path(day, f"{DROPPED}-{rows}"), b"\n") for day, rows in unreported.items())
        self._reported.update(unreported)
        self._upload()

    def _mark(self) -> None:
        """Tell jobs what the folder is; daily, in case a rule on its files' age removes that."""
        if self._marked_on != (today := datetime.now(UTC).date()):
            _put(self._root, MARK, b"A prediction log of mlflow-conformal.\n")
            self._marked_on = today

    def _path(self, day: date, start: str, suffix: str = "") -> str:
        return f"{MODEL}={self._model}/{DAY}={day}/{start}-{uuid.uuid4().hex[:16]}{suffix}"

    @cached_property
    def _root(self) -> Location:
        return open_root(self._address)


def _as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    # Measured figures and random ids hardly shrink, and trying takes most of the time.
    pq.write_table(table, sink, use_dictionary=_REPETITIVE, compression="none", write_statistics=False)
    return bytes(sink.getvalue())


def _put(root: Location, name: str, data: bytes) -> None:
    """Write a file that appears whole or not at all. An object store sees to that itself."""
    filesystem, path = root.filesystem, f"{root.path}/{name}"
    has_folders = isinstance(filesystem, fs.LocalFileSystem | fs.PyFileSystem | fs.HadoopFileSystem)
    folder = path.rpartition("/")[0]
    aside = f"{folder}/.{uuid.uuid4().hex}" if has_folders else path
    if has_folders:
        filesystem.create_dir(folder)
    try:
        with filesystem.open_output_stream(aside, compression=None) as stream:
            stream.write(data)
        if has_folders:
            filesystem.move(aside, path)
    except OSError:
        # On a full disk, the parts would take up whatever room is made.
        if has_folders:
            filesystem.delete_file(aside)
        raise


_writers: dict[tuple[str, str], LogWriter] = {}
if hasattr(os, "register_at_fork"):
    # A forked child must not write its parent's rows again.
    os.register_at_fork(after_in_child=_writers.clear)


def writer_for(address: str, model: str, as_table: Callable[[Sequence[Batch]], pa.Table]) -> LogWriter:
    """Return this process's writer. It outlives a loaded model, so that it can write that one's last rows."""
    if (writer := _writers.get((address, model))) is None:
        writer = _writers.setdefault((address, model), LogWriter(address, model, as_table))
        # Once: as a child of multiprocessing ends, or else at exit, before Arrow closes its S3 client.
        atexit.register(multiprocessing.util.Finalize(None, writer.flush, exitpriority=0))
        # Only the main thread may set a handler.
        with contextlib.suppress(ValueError):
            _close_on_sigterm()
    return writer


@cache
def _close_on_sigterm() -> None:
    if (before := signal.getsignal(signal.SIGTERM)) not in (signal.SIG_IGN, None):
        signal.signal(signal.SIGTERM, partial(_terminate, before))


def _terminate(before: Any, number: int, frame: Any) -> None:
    """A server answers its open requests and then dies at once, so from now on each is written first."""
    for writer in list(_writers.values()):
        writer.is_closing = True
        writer.flush()
    if callable(before):
        before(number, frame)
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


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
    if values.dtype == np.float64 and values.abs().max() < 2**53:
        # One blank makes floats of integers, and long ones would be written with an exponent.
        values = values.convert_dtypes()
    try:
        return pa.array(values).cast(pa.string())
    except (pa.ArrowException, ValueError, OverflowError):
        texts = [str(each).encode(errors="replace") for each in values]
        return pa.array(texts, pa.string(), mask=values.isna().to_numpy())
