"""The one loop over rows: each chunk of a period gains its labels and is measured, and the results add up."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from mlflow_conformal.columns.labels import Key
from mlflow_conformal.columns.values import add_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.measure.label_join import LabelRules, LabelSource, key_index, shared_key, stream_labels
from mlflow_conformal.measure.on_spark import fetch_labels, reduce_on_spark
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.rows import ReadOptions, RowOptions
from mlflow_conformal.sources import Source, open_source
from mlflow_conformal.sources.parts import Since, in_threads
from mlflow_conformal.sources.spark import SparkSource, is_spark, open_spark
from mlflow_conformal.stats.outcomes import Bools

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
    since: Since | None = None,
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
    if isinstance(measure, Stages):
        return add_up(in_threads(measure.reduce, map(measure.predict, chunks), 1))
    return add_up(map(measure, chunks))


class LabelTable:
    """The labels of some rows and of no others, so that its size follows the job's rows.

    A row that a table gains once its keys have been read gets its label from the next job.
    """

    def __init__(self, where: LabelSource, rows: Iterable[pd.DataFrame]) -> None:
        self._rules = rules = where.rules
        keys = pd.Index([], dtype=object).append([key_index(rules.key, each) for each in rows]).dropna()
        self._repeated = keys[:0] if keys.is_unique else keys[keys.duplicated()].unique()
        self._seen: dict[tuple[str, str], int] = {}
        if isinstance(where.source, SparkSource):
            self._labels = fetch_labels(where.source, rules, keys.unique())
        else:
            self._labels = stream_labels(where, keys.unique())

    def attach(self, chunk: pd.DataFrame) -> pd.DataFrame:
        """Return each row once, with its label."""
        keys, joined = key_index(self._rules.key, chunk), chunk.copy(deep=False)
        joined[self._rules.target] = self._labels.reindex(keys).set_axis(chunk.index)
        return joined if (is_first := self._firsts(chunk, keys)).all() else joined[is_first]

    def _firsts(self, chunk: pd.DataFrame, keys: pd.Index) -> Bools:
        """Return which rows are no copy of an earlier one, and refuse different rows under one key."""
        is_first, version = np.ones(len(chunk), bool), self._rules.version
        if not len(self._repeated) or not len(rows := np.flatnonzero(self._repeated.get_indexer(keys) >= 0)):
            return is_first
        cells = chunk.iloc[rows].apply(lambda each: each.astype(str) if each.dtype == object else each)
        contents = pd.util.hash_pandas_object(cells, index=False).tolist()
        identities = zip(keys[rows], cells[version].tolist() if version else [""] * len(rows), strict=True)
        for row, identity, content in zip(rows, identities, contents, strict=True):
            is_first[row] = identity not in self._seen
            if self._seen.setdefault(identity, content) != content:
                raise shared_key(self._rules.key, identity[0])
        return is_first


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


@dataclass(frozen=True)
class LabelledRows:
    """``labels`` is the source that holds the target, and ``time`` names the rows' times if they have any."""

    source: Source
    labels: Source
    options: RowOptions = RowOptions()  # noqa: RUF009
    time: str | None = None

    @property
    def notes(self) -> list[str]:
        return [f"Only the rows whose {self.time!r} is {self._period} are used."] if self._period else []

    def label_column(self, target: str, taken: Iterable[str]) -> str:
        """Return the name to read the labels under. If they are kept apart, a log may use theirs too."""
        return f"{target} " if self.options.labels is not None and target in taken else target

    def read(self, columns: Mapping[str, Kind], target: str) -> pd.DataFrame:
        """Return the rows at once. ``target`` is one of the ``columns``."""
        wanted, since, labels, time = self._plan(columns, target)
        rows = _within(time, self.options.until, self.source.read(wanted, since=since))
        if time and not len(rows):
            raise InputError(
                f"No row of {self.source.name} has a {self.time!r} {self._period}. Check --since and --until."
            )
        if labels is not None:
            rows = LabelTable(labels, [rows]).attach(rows)
            if rows[target].isna().all():
                remedy = "Check --id and --labels."
                raise InputError(f"No row's {labels.rules.key} has a label in {self.labels.name}. {remedy}")
        return rows[list(columns)]

    def reduce(
        self,
        columns: Mapping[str, Kind],
        target: str,
        measure: Callable[[pd.DataFrame], T],
        progress: Progress | None = None,
        outputs: int = 0,
    ) -> T | None:
        """Return the sum of ``measure`` over chunks of the rows, of which some may be empty."""
        wanted, since, labels, time = self._plan(columns, target)
        until = self.options.until

        def within(rows: pd.DataFrame) -> T:
            return measure(_within(time, until, rows))

        return reduce_chunks(
            self.source, wanted, within, since=since, labels=labels, outputs=outputs, progress=progress
        )

    @property
    def _period(self) -> str:
        edges = {"from": self.options.since, "before": self.options.until}
        return " and ".join(f"{word} {time:%Y-%m-%d %H:%M} UTC" for word, time in edges.items() if time)

    def _plan(
        self, columns: Mapping[str, Kind], target: str
    ) -> tuple[dict[str, Kind], Since | None, LabelSource | None, str | None]:
        """Return the columns to read, where to start, the labels to join, and the name of the times."""
        wanted, options, labels = dict(columns), self.options, None
        if options.labels is not None:
            kind, key = wanted.pop(target), Key.of(options.id, self.time).added_to(wanted)
            given = options.label_time and add_column(key.columns, options.label_time, "time")
            labels = LabelSource(self.labels, LabelRules(key, target, kind, given, datetime.now(UTC)))
        time = add_column(wanted, self.time, "time") if self.time and self._period else None
        return wanted, (time, options.since) if time and options.since else None, labels, time


def select_rows(source: Source, reading: ReadOptions, options: RowOptions, time: str | None) -> LabelledRows:
    """Open the labels, if they are kept apart. ``time`` names the rows' times, if they have any."""
    if (options.since or options.until) and time is None:
        raise InputError("since and until need the column that holds each row's time. Name it with --time.")
    if options.labels is None:
        return LabelledRows(source, source, options, time)
    reading = replace(reading, table=options.labels_table, query=options.labels_query)
    return LabelledRows(source, open_data(options.labels, reading), options, time)


def _within(time: str | None, until: datetime | None, rows: pd.DataFrame) -> pd.DataFrame:
    """Drop what the source's own ``since`` leaves: the later rows, and those without a time."""
    if time is None:
        return rows
    return rows[rows[time].notna() if until is None else rows[time] < until]
