"""From whatever the user has to a Source."""

import os
import re
import sys
from typing import Any

import pandas as pd
import pyarrow as pa

from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.files import FilePart
from mlflow_conformal.sources.frames import ArrowPart, FramePart
from mlflow_conformal.sources.locations import locate
from mlflow_conformal.sources.options import ReadOptions
from mlflow_conformal.sources.parts import Part
from mlflow_conformal.sources.secrecy import public_name
from mlflow_conformal.sources.source import Source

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
    if _is_database(data, options):
        from mlflow_conformal.sources.database import DatabasePart

        database = DatabasePart(data, options)
        return Source(database.name, [database], options, grows=True)
    if options.table or options.query:
        given = public_name(data) if isinstance(data, str) else f"a {type(data).__name__}"
        raise InputError(f"table and query need a database URL such as sqlite:///rows.db, got {given}.")
    if isinstance(data, str):
        if not data.strip() or re.search(r"[\0\n]", data):
            raise InputError("The data's path is empty or holds a line break. Give a path or a URL.")
        files, grows = locate(data)
        return Source(public_name(data), [FilePart(file, options) for file in files], options, grows=grows)
    part = _in_memory(data)
    return Source(part.name, [part], options, grows=False)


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
        return ArrowPart(data)
    except (pa.ArrowException, TypeError):
        raise InputError(f"{rule}, got a {type(data).__name__} without columns.") from None
