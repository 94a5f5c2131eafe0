"""Tables out: whole or not at all, and safe to open in a spreadsheet."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_conformal.columns.cells import as_json
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.sources.locations import public_name

Frames = Iterable[pd.DataFrame]

_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_table(frames: Frames, path: str | os.PathLike[str]) -> int:
    """Write the frames, without their index, in the format that the suffix names. Return the row count."""
    if "://" in str(path):
        raise InputError(f"The output must be a local file, got {public_name(str(path))}.")
    target = Path(path).expanduser()
    write = _WRITERS.get(target.suffix.lower())
    if write is None:
        raise InputError(f"The output's name must end in {', '.join(_WRITERS)}; got {target.name!r}.")
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"The output must be a file in a folder that exists, got {str(path)!r}.")
    sizes: list[int] = []

    def counted() -> Iterator[pd.DataFrame]:
        for frame in frames:
            sizes.append(len(frame))
            yield frame

    try:
        # Hidden, so that a job that reads this folder meanwhile takes nothing in it for data.
        with TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            write(counted(), draft := Path(folder, "draft"))
            draft.replace(target)
    except OSError as error:
        raise JobError(f"Cannot write {path}: {error.strerror or error}.") from None
    return sum(sizes)


def write_csv(frames: Frames, stream: TextIO, *, delimiter: str = ",") -> None:
    """Write CSV in which lists are JSON and no text is a formula."""
    for number, frame in enumerate(frames):
        cells = pd.DataFrame({n: _csv_column(frame.iloc[:, n]) for n in range(frame.shape[1])})
        header = [_csv_cell(str(name)) for name in frame.columns] if number == 0 else False
        cells.to_csv(stream, sep=delimiter, header=header, index=False, lineterminator="\n")


def _csv_column(column: pd.Series) -> pd.Series:
    column = column.reset_index(drop=True)
    if column.dtype.kind in "biufmM":
        return column
    return pd.Series([_csv_cell(cell) for cell in column.tolist()], dtype=object)


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, list | tuple | dict | np.ndarray):
        return as_json(cell)
    if not isinstance(cell, str):
        return cell
    if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    # Before Python 3.13, a lone carriage return is not quoted, and would start a new row.
    return cell if "\n" in cell else cell.replace("\r", "\r\n")


def _write_delimited(frames: Frames, path: Path, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        write_csv(frames, stream, delimiter=delimiter)


def _write_json_lines(frames: Frames, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        for frame in frames:
            names = [str(name) for name in frame.columns]
            for cells in frame.itertuples(index=False, name=None):
                stream.write(as_json(dict(zip(names, map(_json_cell, cells), strict=True))) + "\n")


def _json_cell(cell: Any) -> Any:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    if isinstance(cell, float | np.floating) and math.isinf(cell):
        return str(cell)  # JSON has no infinite numbers.
    return cell.isoformat() if isinstance(cell, date) else cell


def _write_parquet(frames: Frames, path: Path) -> None:
    """The frames are spooled first, since a column with only blanks or empty sets so far has no type yet."""
    spooled, schema = [], pa.schema([])
    try:
        for number, table in enumerate(map(_arrow_table, frames)):
            schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
            spooled.append(path.with_name(str(number)))
            with pa.ipc.new_stream(spooled[-1], table.schema) as spool:
                spool.write_table(table)
        with pq.ParquetWriter(path, schema) as writer:
            for each in spooled:
                writer.write_table(pa.ipc.open_stream(each.read_bytes()).read_all().cast(schema))
                each.unlink()
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(f"Parquet needs one type to a column ({error}). Write CSV instead.") from None


def _arrow_table(frame: pd.DataFrame) -> pa.Table:
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    for place, field in enumerate(table.schema):
        if table[place].null_count == len(table) and frame.dtypes.iloc[place].kind == "O":
            table = table.set_column(place, field.name, pa.nulls(len(table)))
    return table


_WRITERS: dict[str, Callable[[Frames, Path], None]] = {
    ".csv": lambda frames, path: _write_delimited(frames, path, ","),
    ".tsv": lambda frames, path: _write_delimited(frames, path, "\t"),
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
}
