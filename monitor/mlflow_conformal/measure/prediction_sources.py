"""Where a job takes its predictions from: the model, its raw outputs, or a log of what was served."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import compress
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from mlflow_conformal import flavor, watchdog
from mlflow_conformal.columns.cells import Kind, single
from mlflow_conformal.columns.values import Header
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.answer_log import ALPHA, DAY, DROPPED, MARK, MODEL, OWN, TIMESTAMP, logged_inputs
from mlflow_conformal.flavor.fetching import BASE, FLAVOR, REGISTERED, SETS_FLAVOR, describe, model_files
from mlflow_conformal.flavor.loading import load_sets
from mlflow_conformal.measure.chunks import open_data
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import PREDICTION_ID, FromModel
from mlflow_conformal.model.log_layout import (
    VECTOR,
    Reading,
    check_agreement,
    has_probabilities,
    refuse_other_bounds,
    version_column,
)
from mlflow_conformal.model.log_refresh import Log, at_another_level
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.raw_outputs import ForeignSets, FromOutputs
from mlflow_conformal.model.rows import KEPT, ROW_HASH, FromRows
from mlflow_conformal.model.served import FromLog, served_columns
from mlflow_conformal.model.tabular.estimators import Outputs
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.options.rows import LogOptions, ReadOptions, ServedOptions
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, parse_window
from mlflow_conformal.sources import Source
from mlflow_conformal.sources.locations import Location, open_root, public_name
from mlflow_conformal.sources.parts import RawRows, Since
from mlflow_conformal.store.registry import ModelRef, refreshed_from
from mlflow_conformal.text import counted

Others: TypeAlias = Iterable[str | None]

_NO_STORAGE = "Could not find a registered artifact repository"
_CHUNK_BYTES = 32 * 2**20
_FILES_AT_ONCE = 8
_DROPPED = "answered but dropped from the log, as a server could not write in time. Check its errors."
_RETRIES = "left out as a retry, with the id of an earlier one."


class _FromServedRows(FromRows):
    """The hashes in a served model's log are of its estimates, which calibration rows may well share."""

    knows_calibration_rows = False


def choose_predictions(
    ref: ModelRef, source: Source, log: LogOptions, *, others: Others = (), features: bool = False
) -> PredictionSource:
    """Use the model where the data holds its features, else take the data as a prediction log.

    ``others`` are the columns that the job needs in any case. With ``features``, a log's are read too.
    """
    with model_files(ref.uri):
        spec, unread = what_is_known(ref, log)
        if isinstance(spec, ForeignSets):
            return _registered_sets(ref, spec, source, log)
        if spec is None:
            if log.alpha is None or log.n_calibration is None:
                raise InputError(
                    f"{ref.uri} has no conformal calibration. Add one with `mlflow-conformal calibrate`, or "
                    "monitor a log of another library's intervals by giving --alpha and --n-calibration."
                )
            theirs = served_columns(
                None,
                source.columns,
                log.column,
                alpha=log.alpha,
                n_calibration=log.n_calibration,
                classes=log.classes,
            )
            note = f"Only coverage is watched, since {ref.title} has no calibration to compare the rest with."
            return replace(with_versions_checked(theirs, source, others), notes=(*unread, note))
        check_agreement(spec, log.alpha, log.n_calibration, log.classes)
        if (found := find_log(ref, spec, source, log, others)) is None:
            # Names a missing column before the wait for the base model.
            source.chunks(spec.inputs)
            return FromModel(replace(flavor.load_model(ref.uri), spec=spec))
    if spec.served_alpha is not None:
        found = at_another_level(found)
    if not isinstance(found, FromLog):
        return found
    # An alarm that cannot fire must be named, so that its silence is not taken for health.
    cost = spec.promise.cost if spec.promise.decides else "size of the sets"
    unwatched = (
        f"Only {spec.promise.rate} and the {cost} are watched. The Brier score, reliability and ranking are "
        "not measured, since they need the probability of every class.",
    )
    is_whole = spec.task == "regression" or has_probabilities(found.columns)
    return replace(
        found, has_features=features and _has_features(spec, source), notes=() if is_whole else unwatched
    )


def what_is_known(ref: ModelRef, log: LogOptions) -> tuple[Calibration | ForeignSets | None, tuple[str, ...]]:
    """Return what a version's files say of it, and a note if it has none that can be read."""
    try:
        described = describe(ref.uri)
    # Each kind of storage fails in its own way, and a version's source may be no storage at all.
    except Exception as error:
        if ref.version and log.alpha is not None and log.n_calibration is not None:
            note = f"The files of {ref.title} cannot be read, so --alpha and --n-calibration stand in."
            return None, (note,)
        if isinstance(error, InputError) or _NO_STORAGE in str(error):
            why = error if isinstance(error, InputError) else f"The source of {ref.title} holds no files."
            raise InputError(
                f"{why} To monitor a log of its intervals or sets, give --alpha and --n-calibration."
            ) from error
        raise
    if SETS_FLAVOR in described.flavors:
        return load_sets(ref.uri), ()
    spec = flavor.load_spec(ref.uri)
    return spec and spec.at_alpha(log.alpha or spec.alpha), ()


def find_log(
    ref: ModelRef, spec: Calibration, source: Source, options: ServedOptions, others: Others
) -> Log | None:
    """Return how every job reads a table as a version's log; None where it is meant as the features."""
    if kept := _FromServedRows.found(spec, source.columns):
        return kept
    named = options.predictions or bool(options.column)
    if not named and _has_features(spec, source):
        return None
    if (
        not options.predictions
        and describe(ref.uri).flavors[FLAVOR]["parts"].get(BASE, {}).get("format") == "outputs"
    ):
        model = replace(flavor.load_model(ref.uri), spec=spec)
        if (raw := FromOutputs.found(model, source.columns, options.column)) is not None:
            return None if raw.inputs == spec.inputs else raw
    try:
        log = served_columns(spec, source.columns, options.column)
    except InputError:
        if named:
            raise
        return None
    if not named:
        _refuse_if_meant_as_features(spec, source, others)
    if not options.column and set(log.columns) == {"prediction"}:
        features = set(map(source.find, spec.inputs))
        refuse_other_bounds([name for name in source.columns if name not in features])
    return with_versions_checked(log, source, (*others, *spec.inputs))


def as_remembered(log: LogOptions, reading: Reading | None, source: Source) -> LogOptions:
    """Return the options that read an input as its series does, unless the job has options of its own."""
    if reading is None or log.predictions or log.column:
        return log
    if reading.form == "served":
        return replace(log, predictions=True, column=reading.columns)
    # A version knows its raw outputs in any form.
    return replace(log, column=reading.columns) if all(map(source.find, reading.columns.values())) else log


def reading_of(source: PredictionSource, log: LogOptions) -> Reading:
    """Return how a series remembers that it reads this source."""
    if isinstance(source, FromLog):
        return Reading("served", {**source.columns, **log.column})
    if not isinstance(source, FromModel):
        return Reading("served")
    if not isinstance(outputs := source.model.base, Outputs):
        return Reading("features")
    raw = source if isinstance(source, FromOutputs) else FromOutputs(source.model)
    own = zip(outputs.roles, outputs.feature_names_in_, strict=True)
    columns = {VECTOR: raw.packed} if raw.packed else {x: raw.columns.get(name, name) for x, name in own}
    return Reading("outputs", columns)


def with_versions_checked(log: FromLog, source: Source, others: Others) -> FromLog:
    """Let a log refuse rows of several versions, by a column that the job has no other use for."""
    taken = {source.find(name) for name in others if name}
    return replace(log, version=version_column([name for name in source.columns if name not in taken]))


def _has_features(spec: Calibration, source: Source) -> bool:
    return all(source.find(name) is not None for name in spec.inputs)


def _registered_sets(ref: ModelRef, sets: ForeignSets, source: Source, log: LogOptions) -> FromLog:
    for name, own in (("alpha", sets.reference.alpha), ("n_calibration", sets.reference.n_calibration)):
        if (given := getattr(log, name)) not in (None, own):
            raise InputError(f"{name} must be the version's own, {own}, got {given}. Leave it out.")
    note = f"Only coverage and set size are watched, since {ref.title} is known by its sets alone."
    return replace(sets.log(source.columns, log.column), notes=(note,))


def _refuse_if_meant_as_features(spec: Calibration, source: Source, others: Others) -> None:
    """Traffic that lacks one of a candidate's features would pass the champion's output off as its own."""
    otherwise_needed = {source.find(name) for name in (*others, *spec.by) if name}
    absent = [name for name in spec.inputs if source.find(name) is None]
    present = {source.find(name) for name in spec.inputs} - otherwise_needed - {None}
    if len(present) > len(absent):
        raise InputError(
            f"{source.name} holds most of the model's features, but not {absent[:8]}. Add those. Or, if its "
            "predictions are what this version served, give --predictions."
        )


def with_log_columns(uri: str, data: object, options: MonitorOptions) -> MonitorOptions:
    """Return a monitor's options with what a log says of itself. Refuse those that still lack a time."""
    if _root(data):
        windows = replace(
            options.windows,
            time=options.windows.time or TIMESTAMP,
            window=options.windows.window or parse_window("1d", options.reading.zone),
            version_column=MODEL if REGISTERED.fullmatch(str(uri)) else None,
        )
        options = replace(options, windows=windows)
    options.require_time()
    return options


def open_rows(data: object, ref: ModelRef, reading: ReadOptions, alpha: float | None) -> Source:
    """Open a monitor's input. Of a log, that is what one version served at ``alpha``, or else at its own."""
    if (root := _root(data)) is None:
        return open_data(data, reading)
    return ServedRows(root, ref, alpha).source(reading)


def served_rows(
    data: object, ref: ModelRef, reading: ReadOptions, since: datetime | None, *, or_earlier: bool = False
) -> tuple[ModelRef, Source] | None:
    """Return a version and its rows at any alpha, to calibrate or gate on; None if ``data`` is no such log.

    With ``or_earlier``, one that served nothing gives way to the version that it is a refresh of.
    """
    if (root := _root(data)) is None:
        return None
    server: ModelRef | None = ref
    while server:
        if (rows := ServedRows(root, server, any_alpha=True)).days(since):
            return server, rows.source(reading)
        server = refreshed_from(server) if or_earlier else None
    whose = f"{ref.title} or a version that it refreshes" if or_earlier else ref.title
    raise InputError(
        f"{root.name} must hold rows that {whose} served, got none{' in that period' if since else ''}. "
        "Name the version that served them, or give rows with the features."
    )


def _root(data: object) -> Location | None:
    address = os.fspath(data) if isinstance(data, os.PathLike) else data
    if not isinstance(address, str) or address.startswith(("http://", "https://")):
        return None
    # Whatever is wrong with another kind of input, its own reader says.
    with suppress(InputError, OSError, ValueError), watchdog.waiting_for(public_name(address)):
        root = open_root(address)
        return root if root.filesystem.get_file_info(f"{root.path}/{MARK}").is_file else None
    return None


class ServedRows:
    """One version's rows, as a source's part. A day is listed once, so that all passes see the same rows."""

    def __init__(
        self, root: Location, ref: ModelRef, alpha: float | None = None, *, any_alpha: bool = False
    ) -> None:
        self.name, self._root, self._ref = root.name, root, ref
        with model_files(ref.uri):
            spec, described = flavor.load_spec(ref.uri), describe(ref.uri)
        self._id = tuple(described.flavors.get(FLAVOR, {}).get("id") or ())
        self._alpha = None if any_alpha or spec is None else alpha or spec.alpha
        self._notes: dict[str, str] = {}
        self._listed: dict[str, list[fs.FileInfo]] = {}
        folders = self._list(f"{root.path}/{MODEL}={described.model_uuid}")
        self._days = {each.path[-10:]: each.path for each in folders if each.base_name.startswith(f"{DAY}=")}
        own = {ROW_HASH: OWN + ROW_HASH}
        if newest := next(filter(None, map(self._files, reversed(self._days))), None):
            own = json.loads(self._read(newest[-1], []).schema.metadata[OWN.encode()])
        else:
            self._notes["none"] = f"{self.name} holds no row that {ref.title} served. Check what is served."
        # Our name for each column that a job may read, and the log's.
        self._stored = {
            **(logged_inputs(spec, self._id) if spec else {}),
            **{name: name for name in (TIMESTAMP, PREDICTION_ID)},
            **{KEPT + name: stored for name, stored in own.items()},
        }
        self.header = Header(self.name, [*self._stored, MODEL])

    def source(self, reading: ReadOptions) -> Source:
        return Source(self.name, [self], reading, grows=True, notes=self._notes)

    def days(self, since: datetime | None) -> list[str]:
        return [day for day in self._days if not since or day >= str(since.astimezone(UTC).date())]

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        stored = {name: self._stored.get(self.header.find(name)) for name in columns}
        key = [*self._id, OWN + ROW_HASH] if self._id else []
        wanted = list(dict.fromkeys([*filter(None, stored.values()), ALPHA, *key]))
        start = since[1] if since and self.header.find(since[0]) == TIMESTAMP else None
        left_out, today = Counter[str](), np.empty((0, 2), np.uint64)
        # A request may be retried after midnight.
        for day in self.days(start and start - timedelta(days=bool(key))):
            yesterday, today = today, today[:0]
            names = (each.base_name for each in self._list(self._days[day]))
            left_out[_DROPPED] += sum(int(x.split("-")[1]) for x in names if x.startswith(f"{DROPPED}-"))
            for table in self._tables(day, wanted):
                if self._alpha:
                    rows, table = len(table), table.filter(pc.equal(table[ALPHA], self._alpha))
                    left_out[f"left out, for an alpha other than {self._alpha}."] += rows - len(table)
                if key:
                    hashes, is_retry = _retries(table.select(key), np.concatenate([yesterday, today]))
                    table, today = table.filter(~is_retry), np.concatenate([today, hashes])
                    left_out[_RETRIES] += int(is_retry.sum())
                version = pa.repeat(str(self._ref.version), len(table))
                arrays = {name: single(table[at]) if at else version for name, at in stored.items()}
                yield RawRows(len(table), arrays)
        for why, rows in (+left_out).items():
            self._notes[why] = f"{counted(rows, 'row was', 'rows were')} {why}"

    def _tables(self, day: str, columns: list[str]) -> Iterator[pa.Table]:
        """Yield a day's rows in chunks. A server's files are small, so many are fetched at once."""
        files = self._files(day)
        chunks = np.cumsum([each.size for each in files]) // _CHUNK_BYTES
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            for chunk in np.unique(chunks):
                group = compress(files, chunks == chunk)
                yield pa.concat_tables(threads.map(partial(self._read, columns=columns), group))

    def _read(self, file: fs.FileInfo, columns: list[str]) -> pa.Table:
        with self._root.access(), self._root.filesystem.open_input_file(file.path) as stream:
            content = pa.BufferReader(stream.read_buffer())
        try:
            return pq.ParquetFile(content).read(columns, use_threads=False).select(columns)
        except (pa.ArrowException, OSError, KeyError):
            raise InputError(f"{self.name} has a damaged file, {file.path}. Restore or delete it.") from None

    def _files(self, day: str) -> list[fs.FileInfo]:
        # Azure shows an empty file while it is being written.
        return [each for each in self._list(self._days[day]) if each.size and each.extension == "parquet"]

    def _list(self, folder: str) -> list[fs.FileInfo]:
        if folder not in self._listed:
            with self._root.access(), watchdog.waiting_for(self.name):
                found = self._root.filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True))
            self._listed[folder] = sorted(found, key=lambda each: each.path)
        return self._listed[folder]


def _retries(keys: pa.Table, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return hashes of each row's id and estimate, and mark the rows that repeat an id. A join refuses those.

    A few retries get another estimate, if only in its last digit. If many do, the id names no one request.
    """
    ids = keys.drop_columns(OWN + ROW_HASH).to_pandas()
    hashes = np.column_stack([pd.util.hash_pandas_object(ids, index=False), keys[OWN + ROW_HASH].to_numpy()])
    seen, has_id = pd.DataFrame(np.concatenate([earlier, hashes])), ids.notna().all(axis=1).to_numpy()
    same_id, same_row = (seen.duplicated(by).to_numpy()[len(earlier) :] & has_id for by in ([0], [0, 1]))
    return hashes, same_id if (same_id & ~same_row).sum() <= max(MOST_UNUSABLE * len(ids), 1) else same_row
