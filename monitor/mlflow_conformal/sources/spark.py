"""Rows that Spark holds. Workers read their share by the same rules as any other source."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from mlflow_conformal import watchdog
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.times import INSTANT
from mlflow_conformal.columns.values import Header
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources import parts
from mlflow_conformal.sources.locations import public_name, safe_cause
from mlflow_conformal.sources.parts import ArrowPart, RawRows, Since
from mlflow_conformal.sources.source import Source

WHOLE_TYPES = ("tinyint", "smallint", "int", "bigint")
_PREFIX = "spark:"
_SUFFIX = re.compile(r"\.(parquet|pq|orc|avro|csv|tsv|json|jsonl|ndjson)(\.gz|\.bz2)?/?$", re.IGNORECASE)
_FORMATS = {"pq": "parquet", "tsv": "csv", "jsonl": "json", "ndjson": "json"}
_FORMS = "Write spark:DATABASE.TABLE, or spark:PATH with a slash in it, such as spark:./rows."
_SEALED = re.compile(r"InputError: <([0-9a-f]+)>")
_PYTHON_ERROR = re.compile(r"^\s*([\w.]+(?:Error|Exception): .*)$", re.MULTILINE)


@dataclass(frozen=True)
class PartitionReader:
    """Turns a worker's rows, whose first columns are ``columns`` in order, into chunks."""

    name: str
    columns: Mapping[str, Kind]
    options: ReadOptions
    from_text: bool
    since: Since | None = None

    def tables(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        """Join Spark's small batches up to the size of a chunk."""
        return map(pa.Table.from_batches, parts.regrouped(batches, parts.chunk_rows(len(self.columns))))

    def source(self, table: pa.Table) -> Source:
        part = _held(f"a batch of {self.name}", table, self.columns, self.from_text)
        return Source(part.name, [part], self.options, grows=False)

    def chunks(self, batches: Iterable[pa.RecordBatch], outputs: int) -> Iterator[pd.DataFrame]:
        for table in self.tables(batches):
            yield from self.source(table).chunks(self.columns, since=self.since, outputs=outputs)


class SparkSource(Source):
    """``select`` leaves the rows in Spark; the methods of ``Source`` would fetch them."""

    def __init__(
        self, name: str, frame: Any, options: ReadOptions, *, grows: bool, from_text: bool = False
    ) -> None:
        self._part = _SparkPart(name, frame, from_text)
        self.session = frame.sparkSession
        super().__init__(name, [self._part], options, grows=grows)

    def select(self, columns: Mapping[str, Kind], since: Since | None = None) -> tuple[Any, PartitionReader]:
        """Return a Spark DataFrame of the columns, named c0, c1 and so on, and the reader of its rows."""
        frame = self._part.select(columns)
        if since:
            frame = _recent(frame, list(columns).index(since[0]), since[1], self._options.time_format)
        return frame, PartitionReader(self.name, columns, self._options, self._part.from_text, since)


class _SparkPart:
    def __init__(self, name: str, frame: Any, from_text: bool) -> None:
        self.name = name
        self.header = Header(name, frame.columns)
        self.from_text = from_text
        # Named by place, since Spark would parse dots and backticks, and ignore letter case.
        self._frame = frame.toDF(*(f"at{place}" for place in range(len(frame.columns))))

    def select(self, columns: Mapping[str, Kind]) -> Any:
        return self._frame.selectExpr(
            *(f"at{place} AS c{number}" for number, place in enumerate(self.header.places(columns)))
        )

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        with watchdog.waiting_for(None):
            table = self.select(columns).toArrow()
        return _held(self.name, table, columns, self.from_text).batches(columns, since)


def _held(name: str, table: pa.Table, columns: Iterable[str], from_text: bool) -> ArrowPart:
    # Spark labels instants with the session's zone, which must not show in an id or a segment's name.
    arrays = (each.cast(INSTANT) if getattr(each.type, "tz", None) else each for each in table.columns)
    return ArrowPart(name, pa.table(dict(zip(columns, arrays, strict=False))), from_text=from_text)


def _recent(frame: Any, place: int, start: datetime, time_format: str | None) -> Any:
    """Leave out the rows that are certain to lie before ``start``. Workers make the exact cut."""
    from pyspark.sql import functions

    time, stored_as = frame[place], re.sub("^(big)?int$", "long", frame.dtypes[place][1])
    for span in parts.early_spans(parts.TIME_SAMPLES.get(stored_as), start, time_format):
        low, high = (functions.lit(str(edge)).cast(stored_as) for edge in span)
        frame = frame.where(time.isNull() | (time < low) | (time >= high))
    return frame


def is_spark(data: object) -> bool:
    if isinstance(data, str):
        return data.startswith(_PREFIX)
    return type(data).__module__.startswith("pyspark.") and type(data).__name__ == "DataFrame"


def open_spark(data: Any, options: ReadOptions) -> SparkSource:
    """Open what ``is_spark`` accepts. No row is read."""
    if options.table or options.query:
        raise InputError("table and query need a database URL. With Spark, write spark:TABLE.")
    if isinstance(data, str):
        return _open_named(data.removeprefix(_PREFIX), options)
    frame = data.to_spark() if type(data).__module__.startswith("pyspark.pandas") else data
    if frame.isStreaming:
        raise InputError("A streaming DataFrame has no end. Pass its table, or each batch of foreachBatch.")
    with spark_errors():
        return SparkSource("the Spark DataFrame", frame, options, grows=False)


def _open_named(place: str, options: ReadOptions) -> SparkSource:
    name = _PREFIX + public_name(place)
    if not place.strip() or place.startswith("//"):
        raise InputError(f"spark: must be followed by a table or a path. {_FORMS}")
    session = _session()
    from pyspark.errors import AnalysisException

    with spark_errors(place):
        try:
            if "`" in place or not ("/" in place or _SUFFIX.search(place)):
                return SparkSource(name, session.table(place), options, grows=True)
            frame, from_text = _load(session, place, options)
            return SparkSource(name, frame, options, grows=not Path(place).is_file(), from_text=from_text)
        except AnalysisException as error:
            raise InputError(f"Spark cannot open {name}: {_first_cause(error, place)}. {_FORMS}") from None


def _session() -> Any:
    if find_spec("pyspark") is None:
        raise InputError(
            "spark: needs pyspark, and Java 17 or later. Install the spark extra: "
            "pip install '.[spark]' in a checkout of mlflow-conformal."
        )
    from pyspark.sql import SparkSession

    if active := SparkSession.getActiveSession():
        return active
    builder = SparkSession.builder
    if not {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"} & os.environ.keys():
        # Nobody has set Spark up. Its workers would take any python3, and its log would bury our one line.
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        builder = builder.config(map={"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"})
    try:
        with watchdog.waiting_for("Spark to start"):
            return builder.getOrCreate()
    except Exception as error:
        cause = _first_cause(error, os.environ.get("SPARK_REMOTE", ""))
        raise JobError(f"Spark did not start: {cause}. It needs Java 17 or later, or SPARK_REMOTE.") from None


def _load(session: Any, path: str, options: ReadOptions) -> tuple[Any, bool]:
    """Return the rows under a path, and whether they are cells of text."""
    from pyspark.sql.types import StringType, StructField, StructType

    suffix = found[1].lower() if (found := _SUFFIX.search(path)) else "parquet"
    form = _FORMATS.get(suffix, suffix)
    if form == "parquet" and _exists(session, f"{path.rstrip('/')}/_delta_log"):
        return _load_delta(session, path), False
    settings = {"mode": "FAILFAST"} if form in ("csv", "json") else {}
    if form == "csv":
        # Types are not inferred: cells are read by the same rules as on one machine.
        settings |= {"header": "true", "enforceSchema": "false", "multiLine": "true", "escape": '"'}
        settings |= {"sep": options.delimiter or ("\t" if suffix == "tsv" else ",")}
        settings |= {"encoding": options.encoding or "utf-8"}
    frame = session.read.format(form).options(**settings).load(path)
    folders = {file[: file.rindex("/") + 1] for file in frame.inputFiles()}
    if form == "parquet":
        _refuse_tables(session, path, folders)
    # Spark would take the folder store=007 for 7, and a time in one for an instant in the session's zone.
    steps = {step for each in folders for step in each.split("/")}
    keys = {unquote(unquote(step.partition("=")[0])) for step in steps if "=" in step}
    keys = {key.lower() for key in keys if f"/{key}=" not in f"/{path}"}
    if keys:
        fields = [
            StructField(each.name, StringType()) if each.name.lower() in keys else each
            for each in frame.schema
        ]
        frame = session.read.format(form).options(**settings).schema(StructType(fields)).load(path)
    return frame, form == "csv"


def _refuse_tables(session: Any, path: str, folders: Iterable[str]) -> None:
    """Refuse the Parquet files of a table: only its log tells which of them still count."""
    patterns: set[str] = set()
    for folder in folders:
        # One pattern stands for all the partitions of a key.
        pattern = re.sub(r"=[^/]*", "=*", re.sub(r"([\\*?{}\[\]])", r"\\\1", unquote(folder)))
        patterns |= {pattern[: step.end()] for step in re.finditer(r"[^:/]/", pattern)}
    for folder in sorted(patterns):
        if _exists(session, folder + "{_delta_log,.hoodie,metadata/*.metadata.json}"):
            raise InputError(
                f"{public_name(path)} leads to files of a Delta, Iceberg or Hudi table, and they include "
                "rows that were since replaced. Write spark:TABLE, or give a Delta table's own folder."
            )


def _exists(session: Any, pattern: str) -> bool:
    try:
        return bool(session.read.format("binaryFile").load(pattern).columns)
    # Nothing matches, or the right to read a folder does not reach to those above it.
    except Exception:
        return False


def _load_delta(session: Any, path: str) -> Any:
    try:
        frame = session.read.format("delta").load(path)
        frame.schema  # noqa: B018 (Spark Connect opens nothing until it is asked)
    except Exception as error:
        if "DATA_SOURCE_NOT_FOUND" not in str(error):
            raise
        raise InputError(
            f"{public_name(path)} is a Delta table, and this Spark session cannot read Delta. Read as "
            "Parquet, it would give rows that were since replaced. Add delta-spark to the session."
        ) from None
    return frame


@contextlib.contextmanager
def sealing_errors() -> Iterator[None]:
    """On a worker, spell an InputError so that the driver finds its message in a traceback's text."""
    try:
        yield
    except InputError as error:
        raise InputError(f"<{str(error).encode(errors='replace').hex()}>") from error


@contextlib.contextmanager
def spark_errors(address: str = "") -> Iterator[None]:
    """On the driver, raise a worker's InputError as itself and any other failure as a one-line JobError."""
    try:
        # Spark works in other processes, where its progress cannot be seen.
        with watchdog.waiting_for(None):
            yield
    except (InputError, JobError):
        raise
    except Exception as error:
        if sealed := _SEALED.search(str(error)):
            raise InputError(bytes.fromhex(sealed[1]).decode()) from None
        cause = _first_cause(error, address)
        remedy = " Install this package and the model's requirements on every worker."
        raise JobError(f"Spark failed: {cause}.{remedy if 'No module named' in cause else ''}") from error


def _first_cause(error: Exception, address: str) -> str:
    """Return the line that says what went wrong, without the stack of Python or of Java."""
    text = str(error)
    if "Traceback (most recent call last)" in text:
        text = next(iter(_PYTHON_ERROR.findall(text.partition("Traceback (most")[2])), text)
    text = re.sub(r"\AAn error occurred while calling .*\n: ", "", text)
    return safe_cause(Exception(text), address)
