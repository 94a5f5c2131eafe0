"""From ``spark:TABLE``, ``spark:PATH`` or a Spark DataFrame to a source."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.sources.options import ReadOptions
from mlflow_conformal.sources.secrecy import public_name
from mlflow_conformal.sources.spark import SparkSource
from mlflow_conformal.sources.spark_errors import first_cause, spark_errors

_PREFIX = "spark:"
_SUFFIX = re.compile(r"\.(parquet|pq|orc|avro|csv|tsv|json|jsonl|ndjson)(\.gz|\.bz2)?/?$", re.IGNORECASE)
_FORMATS = {"pq": "parquet", "tsv": "csv", "jsonl": "json", "ndjson": "json"}
_FORMS = "Write spark:DATABASE.TABLE, or spark:PATH with a slash in it, such as spark:./rows."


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
            raise InputError(f"Spark cannot open {name}: {first_cause(error, place)}. {_FORMS}") from None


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
        return builder.getOrCreate()
    except Exception as error:
        cause = first_cause(error, os.environ.get("SPARK_REMOTE", ""))
        raise JobError(f"Spark did not start: {cause}. It needs Java 17 or later, or SPARK_REMOTE.") from None


def _load(session: Any, path: str, options: ReadOptions) -> tuple[Any, bool]:
    """Return the rows under a path, and whether they are cells of text."""
    suffix = found[1].lower() if (found := _SUFFIX.search(path)) else "parquet"
    form = _FORMATS.get(suffix, suffix)
    if form == "parquet" and _is_delta(session, path):
        return _load_delta(session, path), False
    settings = {"mode": "FAILFAST"} if form in ("csv", "json") else {}
    if form == "csv":
        # Types are not inferred: cells are read by the same rules as on one machine.
        settings |= {"header": "true", "enforceSchema": "false", "multiLine": "true", "escape": '"'}
        settings |= {"sep": options.delimiter or ("\t" if suffix == "tsv" else ",")}
        settings |= {"encoding": options.encoding or "utf-8"}
    return session.read.format(form).options(**settings).load(path), form == "csv"


def _is_delta(session: Any, path: str) -> bool:
    from pyspark.errors import AnalysisException

    try:
        return bool(session.read.format("binaryFile").load(f"{path.rstrip('/')}/_delta_log").columns)
    except AnalysisException:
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
