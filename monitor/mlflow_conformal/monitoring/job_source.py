"""A job's source, labels and reading options as another command would be given them, without a secret."""

import os
import re
from dataclasses import asdict

from mlflow_conformal import names
from mlflow_conformal.diagnosis.commands import JobSource, Variable
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.log_layout import has_probabilities
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.sources.locations import public_name
from mlflow_conformal.sources.spark import is_spark
from mlflow_conformal.store.registry import ModelRef, alias_in

# Where SQL can hold a key or a password: in quoted text or in a comment.
_FREE_TEXT = re.compile(r"""['"$#]|--|/\*""")


def job_source(
    uri: str, ref: ModelRef, data: object, rows: JobInput, options: MonitorOptions
) -> JobSource | None:
    """Return None for a model outside the registry, or without a calibration."""
    predictions, layout, labels, reading = (
        rows.reducer.source,
        rows.reducer.layout,
        options.labels,
        options.reading,
    )
    if ref.version is None or (spec := predictions.calibration) is None:
        return None
    alias, is_log = alias_in(uri), not isinstance(predictions, FromModel)
    has_scores = not is_log or spec.method in ("split", "mondrian")
    if isinstance(predictions, FromLog) and spec.task != "regression":
        has_scores &= has_probabilities(predictions.columns)
    columns = {
        "target": labels.target or spec.target,
        "time": options.windows.time,
        "weight": options.windows.weight,
        "timezone": reading.timezone,
    }
    if ledger := options.ledger.ledger:
        # Only the default stream's rows can be calibrated on.
        kept = options.windows.stream == names.DEFAULT_STREAM
        return JobSource(
            ref.name,
            alias,
            flags={"ledger": _address(ledger, "LEDGER")},
            columns=columns,
            log={},
            has_features=False,
            has_scores=kept and spec.method in ("split", "mondrian"),
            grows=True,
        )
    flags = {
        **asdict(reading),
        "query": _query(reading.query, "QUERY"),
        "labels": None if labels.labels is None else _address(labels.labels, "LABELS"),
        "labels_table": labels.labels_table,
        "labels_query": _query(labels.labels_query, "LABELS_QUERY"),
        "id": labels.id,
        "label_time": labels.label_time,
    }
    named = tuple(f"{output}={column}" for output, column in options.log.column.items())
    return JobSource(
        ref.name,
        alias,
        _address(data, "DATA"),
        flags,
        columns,
        log={"predictions": is_log, "column": named} if is_log or named else None,
        has_features=all(rows.source.find(name) for name in spec.inputs),
        # Other commands cannot tell this version's rows from the rest of a log.
        has_scores=has_scores and not (is_log and layout.version),
        segments=tuple(filter(rows.source.find, spec.reference.summary.by_segment)),
        grows=rows.source.grows,
    )


def _address(data: object, variable: str) -> str | Variable:
    what = "labels" if variable == "LABELS" else "rows"
    address = os.fspath(data) if isinstance(data, os.PathLike) else data
    if is_spark(data):
        return Variable(variable, f"a file or folder to which you have saved the {what} from Spark")
    if not isinstance(address, str):
        if hasattr(data, "dialect") or hasattr(data, "drivername"):
            return Variable(variable, f"the URL of the database that holds the {what}")
        return Variable(variable, f"a file to which you have saved the {what} that were passed in Python")
    if (public := public_name(address)) != address:
        return Variable(variable, f"the whole address of {public}, with its credentials")
    return f"./{address}" if address.startswith("-") else address


def _query(query: str | None, variable: str) -> str | Variable | None:
    if query and _FREE_TEXT.search(query):
        return Variable(variable, f"the job's --{variable.lower().replace('_', '-')}")
    return query
