"""The one loop over rows: each chunk is measured, and the measurements are added up."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal.measure.label_sources import LabelSource, id_index, stream_labels
from mlflow_conformal.measure.on_spark import fetch_labels, reduce_on_spark
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.sources import ReadOptions, Source, open_source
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
        with ThreadPoolExecutor(1) as thread:
            running: list[Future[T]] = []
            for predicted in map(self.predict, chunks):
                running.append(thread.submit(self.reduce, predicted))
                if len(running) > 1:
                    yield running.pop(0).result()
            yield from (each.result() for each in running)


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

    With ``labels``, each chunk gains the target's column from there, joined by id. ``outputs`` is how
    many values ``measure`` works out for each row, such as one for each class.
    """
    if isinstance(source, SparkSource):
        if progress:
            progress("Measuring on Spark")
        total: T | None = reduce_on_spark(source, columns, measure, since, labels, outputs)
        return total
    chunks: Iterable[pd.DataFrame] = source.chunks(columns, since=since, outputs=outputs)
    if labels is not None:
        ids = (chunk[labels.rules.id] for chunk in source.chunks({labels.rules.id: "text"}, since=since))
        chunks = map(LabelTable(labels, ids).attach, chunks)
    chunks = _announced(chunks, progress)
    return add_up(measure.map(chunks) if isinstance(measure, Stages) else map(measure, chunks))


class LabelTable:
    """The labels of some ids and of no others, so that its size follows the job's rows."""

    def __init__(self, where: LabelSource, ids: Iterable[pd.Series]) -> None:
        self._where = where
        self._ids = pd.Index([], dtype=object)
        self._labels: NDArray[Any] = np.empty(0, where.rules.dtype)
        self._look_up(self._ids.append([id_index(each) for each in ids]))

    def attach(self, chunk: pd.DataFrame) -> pd.DataFrame:
        rules = self._where.rules
        places = self._ids.get_indexer(ids := id_index(chunk[rules.id]))
        # A table may have gained rows since its ids were read, and a query may draw others.
        if len(unforeseen := ids[places < 0].dropna()):
            self._look_up(unforeseen)
            places = self._ids.get_indexer(ids)
        joined = chunk.copy(deep=False)
        labels = pd.api.extensions.take(self._labels, places, allow_fill=True)
        joined[rules.target] = pd.Series(labels, chunk.index, rules.dtype)
        return joined

    def _look_up(self, ids: pd.Index) -> None:
        wanted = ids.dropna() if ids.hasnans else ids
        wanted, where = wanted if wanted.is_unique else wanted.unique(), self._where
        if isinstance(where.source, SparkSource):
            found = fetch_labels(where.source, where.rules, wanted)
        else:
            found = stream_labels(where, wanted)
        labels: NDArray[Any] = np.full(len(wanted), np.nan, where.rules.dtype)
        labels[wanted.get_indexer(found.index)] = found.to_numpy()
        self._ids = self._ids.append(wanted) if len(self._ids) else wanted
        self._labels = np.concatenate([self._labels, labels])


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
