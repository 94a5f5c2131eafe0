"""The one loop over rows: each chunk is measured, and the measurements are added up."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import pandas as pd

from mlflow_conformal.measure.label_join import LabelSource, RowsOnce, key_index, stream_labels
from mlflow_conformal.measure.on_spark import fetch_labels, reduce_on_spark
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.sources import ReadOptions, Source, open_source
from mlflow_conformal.sources.parts import in_threads
from mlflow_conformal.sources.spark import SparkSource, is_spark, open_spark

Progress: TypeAlias = Callable[[str], None]


class Additive(Protocol):
    def __add__(self, other: Self, /) -> Self: ...


T = TypeVar("T", bound=Additive)


@dataclass(frozen=True)
class Stages(Generic[T]):
    """A measure in two steps, so that one chunk can be reduced while the next is read and predicted.

    Only ``reduce`` runs in another thread, since a user's model or database driver may not allow that.
    """

    predict: Callable[[pd.DataFrame], Any]
    reduce: Callable[[Any], T]

    def __call__(self, chunk: pd.DataFrame) -> T:
        return self.reduce(self.predict(chunk))

    def map(self, chunks: Iterable[pd.DataFrame]) -> Iterator[T]:
        return in_threads(self.reduce, map(self.predict, chunks), 1)


def open_data(data: object, options: ReadOptions) -> Source:
    return open_spark(data, options) if is_spark(data) else open_source(data, options)


def is_distributed(source: Source) -> bool:
    """Whether the rows are spread over Spark's workers, and so have no order."""
    return isinstance(source, SparkSource)


def reduce_chunks(
    source: Source,
    columns: Mapping[str, Kind],
    measure: Callable[[pd.DataFrame], T],
    *,
    since: tuple[str, datetime] | None = None,
    labels: LabelSource | None = None,
    outputs: int = 0,
    progress: Progress | None = None,
) -> T | None:
    """Return the sum of ``measure`` over all chunks, or None if there are no rows.

    With ``labels``, each chunk gains the target's column from there, joined by key. ``outputs`` is how
    many values ``measure`` works out for each row, such as one for each class.
    """
    if isinstance(source, SparkSource):
        if progress:
            progress("Measuring on Spark")
        total: T | None = reduce_on_spark(source, columns, measure, since, labels, outputs)
        return total
    chunks: Iterable[pd.DataFrame] = source.chunks(columns, since=since, outputs=outputs)
    if labels is not None:
        keys = source.chunks(labels.rules.key.columns, since=since)
        chunks = map(LabelTable(labels, keys).attach, chunks)
    chunks = _announced(chunks, progress)
    return add_up(measure.map(chunks) if isinstance(measure, Stages) else map(measure, chunks))


class LabelTable:
    """The labels of some rows and of no others, so that its size follows the job's rows.

    A row that a table gains once its keys have been read gets its label from the next job.
    """

    def __init__(self, where: LabelSource, rows: Iterable[pd.DataFrame]) -> None:
        self._rules = rules = where.rules
        keys = pd.Index([], dtype=object).append([key_index(rules.key, each) for each in rows]).dropna()
        self._once = RowsOnce(rules, () if keys.is_unique else keys[keys.duplicated()])
        if isinstance(where.source, SparkSource):
            self._labels = fetch_labels(where.source, rules, keys.unique())
        else:
            self._labels = stream_labels(where, keys.unique())

    def attach(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """Return each row once, with its label."""
        keys, joined = key_index(self._rules.key, chunk), chunk.copy(deep=False)
        joined[self._rules.target] = self._labels.reindex(keys).set_axis(chunk.index)
        return joined if (is_first := self._once(chunk, keys)).all() else joined[is_first]


def add_up(parts: Iterable[T]) -> T | None:
    total = None
    for part in parts:
        total = part if total is None else total + part
    return total


def _announced(chunks: Iterable[pd.DataFrame], progress: Progress | None) -> Iterator[pd.DataFrame]:
    rows = 0
    for chunk in chunks:
        if len(chunk):
            yield chunk
            rows += len(chunk)
            if progress:
                progress(f"Measured {rows:,} rows")
