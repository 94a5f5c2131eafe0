"""Rows in, from wherever they live and however they were saved; and tables out."""

import os
import re
import sys
from datetime import UTC, date, datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_conformal import watchdog
from mlflow_conformal.columns.cells import BadValueError
from mlflow_conformal.columns.values import Notation, convert
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources.files import FilePart
from mlflow_conformal.sources.locations import (
    WORKBOOK_SUFFIXES,
    NoFilesError,
    data_suffix,
    is_delta,
    locate,
    open_root,
    public_name,
)
from mlflow_conformal.sources.parts import ArrowPart, FramePart, Part
from mlflow_conformal.sources.source import Source
from mlflow_conformal.sources.writing import write_csv, write_table

__all__ = ["NoFilesError", "ReadOptions", "Source", "open_source", "parse_time", "write_csv", "write_table"]

_DATABASE_URL = re.compile(r"(sqlite|postgres|postgresql|mysql|mariadb|mssql|oracle|\w+\+\w+)://")
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_NO_OPTIONS = ReadOptions()


def open_source(data: Any, options: ReadOptions = _NO_OPTIONS) -> Source:
    """Open a DataFrame, an Arrow-like table, a file, folder, glob or URL, or a database.

    >>> source = open_source(pd.DataFrame({"Price ": ["1,5", "n/a"]}))
    >>> source.read({"price": "number"})["price"].to_dict()
    {1: 1.5, 2: nan}
    """
    if isinstance(data, os.PathLike):
        data = os.fspath(data)
    if isinstance(data, str) and "://" not in data and data.lower().endswith(_SQLITE_SUFFIXES):
        data = f"sqlite:///{data}"
    is_workbook = isinstance(data, str) and data_suffix(public_name(data)) in WORKBOOK_SUFFIXES
    if not is_workbook and _is_database(data, options):
        from mlflow_conformal.sources.database import DatabasePart

        database = DatabasePart(data, options)
        return Source(database.name, [database], options, grows=True)
    if options.query or (options.table and not is_workbook):
        given = public_name(data) if isinstance(data, str) else f"a {type(data).__name__}"
        raise InputError(f"table and query need a database URL such as sqlite:///rows.db, got {given}.")
    if isinstance(data, str):
        with watchdog.waiting_for(public_name(data)):
            return _open_files(data, options)
    part = _in_memory(data)
    return Source(part.name, [part], options, grows=False)


def _open_files(address: str, options: ReadOptions) -> Source:
    if not address.strip() or re.search(r"[\0\n]", address):
        raise InputError("The data's path is empty or holds a line break. Give a path or a URL.")
    root = open_root(address)
    if is_delta(root):
        from mlflow_conformal.sources.database import DeltaPart

        return Source(root.name, [DeltaPart(root, options)], options, grows=True)
    notes: dict[str, str] = {}
    files, grows = locate(root, notes)
    parts = [FilePart(file, options, notes) for file in files]
    return Source(root.name if grows else parts[0].header.owner, parts, options, grows=grows, notes=notes)


def _is_database(data: Any, options: ReadOptions) -> bool:
    if isinstance(data, str):
        return bool(_DATABASE_URL.match(data) or ("://" in data and (options.table or options.query)))
    sqlalchemy = sys.modules.get("sqlalchemy")
    return sqlalchemy is not None and isinstance(data, sqlalchemy.Engine | sqlalchemy.URL)


def _in_memory(data: Any) -> Part:
    if isinstance(data, pd.DataFrame):
        return FramePart(data)
    rule = "data must be a DataFrame, a table with the Arrow interface, a path, a URL or a SQLAlchemy engine"
    if not hasattr(data, "__arrow_c_stream__") and not hasattr(data, "__arrow_c_array__"):
        raise InputError(f"{rule}, got a {type(data).__name__}.")
    try:
        return ArrowPart("the table", pa.table(data))
    except (pa.ArrowException, TypeError):
        raise InputError(f"{rule}, got a {type(data).__name__} without columns.") from None


def parse_time(value: str | datetime, *, timezone: str | None, setting: str) -> datetime:
    """Return the instant that a setting names. A time without an offset is in `timezone`, or else UTC.

    >>> parse_time("3 June 2025 14:00", timezone="Europe/Paris", setting="as_of").isoformat()
    '2025-06-03T12:00:00+00:00'
    """
    notation = Notation(timezone=timezone)
    text = str(value) if isinstance(value, str | date | np.datetime64) else ""
    try:
        instant: datetime | None = convert(pa.array([text]), "time", notation)[0].as_py()
    except BadValueError as error:
        if "known form" not in error.problem:
            raise InputError(f"{setting} {text!r} {error.problem}") from None
        instant = None
    if instant is None:
        raise InputError(
            f"{setting} must be a time, got {value!r}. Write it like 2025-06-03 or 2025-06-03T14:00:00Z."
        )
    return instant.astimezone(UTC)
