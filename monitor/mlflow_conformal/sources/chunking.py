"""Converted batches of any size, regrouped into DataFrames of even size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from mlflow_conformal.sources.cells import as_text, plain

# Nullable types, so that a blank neither turns integers into floats nor changes a chunk's type.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}


@dataclass(frozen=True)
class NumberedRows:
    """Converted columns, with each row's number in the source."""

    numbers: NDArray[np.int64]
    columns: dict[str, pa.Array]

    def __getitem__(self, span: slice) -> "NumberedRows":
        return NumberedRows(self.numbers[span], {name: values[span] for name, values in self.columns.items()})


def regroup(pieces: Iterable[NumberedRows], size: int) -> Iterator[pd.DataFrame]:
    held: list[NumberedRows] = []
    room = size
    for piece in pieces:
        while len(piece.numbers) >= room:
            yield join([*held, piece[:room]])
            held, piece, room = [], piece[room:], size
        if len(piece.numbers):
            held.append(piece)
            room -= len(piece.numbers)
    if held:
        yield join(held)


def join(pieces: Sequence[NumberedRows]) -> pd.DataFrame:
    index = pd.Index(np.concatenate([piece.numbers for piece in pieces]))
    columns = {name: _joined([piece.columns[name] for piece in pieces]) for name in pieces[0].columns}
    if not columns:
        return pd.DataFrame(index=index)
    frame = pa.table(columns).to_pandas(types_mapper=_NULLABLE.get)
    frame.index = index
    return frame


def _joined(arrays: list[pa.Array]) -> pa.ChunkedArray:
    """Join arrays; as text if the files stored them in different types."""
    filled = [each for each in arrays if each.null_count < len(each)] or arrays[:1]
    if len({each.type for each in filled}) > 1:
        return pa.chunked_array([_spelled(plain(each)) for each in arrays])
    common = filled[0].type
    return pa.chunked_array([each if each.type == common else pa.nulls(len(each), common) for each in arrays])


def _spelled(values: pa.Array) -> pa.Array:
    if values.type == pa.string():
        return values
    return pa.array([as_text(cell, "text") for cell in values.to_pylist()], pa.string())
