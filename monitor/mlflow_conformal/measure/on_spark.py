"""The loop over rows, on Spark: partitions are measured where they are, and one sum comes back.

Sums travel as a job's output, which Spark takes from one attempt of each task, so a retry counts nothing
twice. Only the DataFrame API is used, which Spark Connect has too. To join labels, Spark only moves the
rows; keys and repeated labels are judged as on one machine.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, reduce
from operator import add
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal.columns.labels import Key
from mlflow_conformal.measure.label_join import (
    LabelRules,
    LabelSource,
    as_texts,
    one_label_per_key,
    shared_key,
)
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.sources import spark
from mlflow_conformal.sources.parts import Since, chunk_rows

Batches = Iterable[pa.RecordBatch]

_SUMS = "part long, total binary"
_PARTS_PER_GROUP = 32
_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_BATCH_ROWS = 10_000


def reduce_on_spark(
    source: spark.SparkSource,
    columns: Mapping[str, Kind],
    measure: Callable[[pd.DataFrame], object],
    since: Since | None,
    labels: LabelSource | None,
    outputs: int,
) -> Any:
    """Return the sum of ``measure`` over all chunks, or None if there are no rows."""
    with spark.spark_errors(), _batches_by_rows(source.session, len(columns)):
        rows, reader = source.select(columns, since)
        if labels is not None:
            rows = join_labels(rows, reader, labels)
            reader = replace(reader, columns={**columns, labels.rules.target: labels.rules.kind})
        return _summed(rows, lambda batches: map(measure, reader.chunks(batches, outputs)))


@contextmanager
def _batches_by_rows(session: Any, columns: int) -> Iterator[None]:
    """Lift Spark's limit on a batch's bytes, unless it was chosen or the rows are very wide.

    To keep to it, Spark sums the sizes of all columns after each row, which takes half of Java's time.
    """
    from pyspark.errors import PySparkException

    with ExitStack() as undo:
        # A shared cluster may let no client read or change it.
        with suppress(PySparkException):
            if chunk_rows(columns) >= _BATCH_ROWS and session.conf.get(_BATCH_BYTES, None) is None:
                session.conf.set(_BATCH_BYTES, str(2**31 - 1))
                undo.callback(session.conf.unset, _BATCH_BYTES)
        yield


def reduce_tasks(session: Any, work: Callable[[Any], object], tasks: Sequence[object]) -> Any:
    """Return the sum of ``work`` over some tasks, each run by one of Spark's workers."""
    with spark.spark_errors():
        places = session.range(len(tasks), numPartitions=len(tasks))
        return _summed(places, lambda batches: (work(tasks[x.as_py()]) for each in batches for x in each[0]))


def _mapped(frame: Any, work: Callable[[Batches], Iterable[pa.Table]], schema: Any) -> Any:
    def run(batches: Batches) -> Batches:
        with spark.sealing_errors():
            for table in work(batches):
                yield from table.to_batches()

    return frame.mapInArrow(run, schema)


def _summed(frame: Any, work: Callable[[Batches], Iterator[Any]]) -> Any:
    """Return the sum of all that ``work`` gives for each partition. Workers add it up, in two rounds."""
    # Unlike pickle, it takes a model whose class is defined in the user's script.
    from pyspark import cloudpickle

    def added(batches: Batches) -> Iterator[pa.Table]:
        return _packed_sum(pickle.loads(total.as_py()) for batch in batches for total in batch["total"])

    packed = cloudpickle.dumps(work)
    sums = _mapped(frame, lambda batches: _packed_sum(_unpacked(packed)(batches)), _SUMS)
    for groups in ((sums["part"] / _PARTS_PER_GROUP).cast("long"), 1):
        sums = _mapped(sums.repartition(groups).sortWithinPartitions("part"), added, _SUMS)
    return pickle.loads(found[0]["total"]) if (found := sums.collect()) else None


@lru_cache(maxsize=1)
def _unpacked(work: bytes) -> Any:
    """Spark keeps a Python worker from task to task, and so the worker keeps the model."""
    return pickle.loads(work)


def _packed_sum(parts: Iterator[Any]) -> Iterator[pa.Table]:
    from pyspark import TaskContext

    if (first := next(parts, None)) is not None:
        total = pickle.dumps(reduce(add, parts, first))
        yield pa.table({"part": [TaskContext.get().partitionId()], "total": [total]})


def check_labels(labels: spark.SparkSource, rules: LabelRules) -> None:
    """Refuse labels that contradict each other."""
    with spark.spark_errors():
        _labels_by_key(labels, rules).count()


def join_labels(rows: Any, reader: spark.PartitionReader, where: LabelSource) -> Any:
    """Return Spark's rows, each once, with its label as a last column."""
    from pyspark.sql import functions

    rules, named = where.rules, dict(zip(reader.columns, rows.columns, strict=True))
    ids = replace(reader, columns=rules.key.columns, since=None)
    wanted = _with_key(rows.select(*map(named.get, ids.columns)), ids, rules.key).select("key").dropna()
    if isinstance(where.source, spark.SparkSource):
        labels = _labels_by_key(where.source, rules, wanted)
    else:
        chosen = one_label_per_key(where.source.read(rules.columns), rules)
        labels = rows.sparkSession.createDataFrame(_as_arrow(chosen), _schema(rules))
    keyed = _with_key(rows, reader, rules.key)
    if wanted.groupBy("key").count().where("count > 1").take(1):
        identity = ["key", *([named[rules.version]] if rules.version else [])]
        contents = functions.count_distinct(functions.to_json(functions.struct(*rows.columns))).alias("rows")
        known = keyed.where("key IS NOT NULL")
        if shared := known.groupBy(*identity).agg(contents).where("rows > 1").take(1):
            raise shared_key(rules.key, shared[0]["key"])
        keyed = known.dropDuplicates(identity).union(keyed.where("key IS NULL"))
    return keyed.join(labels, "key", "left").select(*rows.columns, "label")


def fetch_labels(labels: spark.SparkSource, rules: LabelRules, ids: pd.Index) -> pd.Series:
    """Return, of the labels that Spark holds, those of some ids on this machine."""
    with spark.spark_errors():
        wanted = labels.session.createDataFrame(pa.table({"key": pa.array(ids, pa.string())}), "key string")
        found = _labels_by_key(labels, rules, wanted).toArrow()
    return pd.Series(found["label"].to_numpy(), pd.Index(found["key"].to_numpy(), dtype=object), rules.dtype)


def _schema(rules: LabelRules) -> str:
    return f"key string, label {'double' if rules.kind == 'number' else 'string'}"


def _as_arrow(labels: pd.Series) -> pa.Table:
    values = pa.array(as_texts(labels)).cast(pa.string()) if labels.dtype == object else pa.array(labels)
    return pa.table({"key": pa.array(labels.index, pa.string()), "label": values})


def _with_key(frame: Any, reader: spark.PartitionReader, key: Key) -> Any:
    """Add the column ``key``, which holds the key's ``texts``."""
    place = list(reader.columns).index(next(iter(key.columns)))
    keyed = frame.withColumn("key", frame[place].cast("string"))
    if _is_number(key, frame.dtypes[place][1]):
        return keyed

    def add_key(table: pa.Table) -> pa.Table:
        return table.append_column("key", key.texts(reader.source(table).read(key.columns)))

    return _mapped(frame, lambda batches: map(add_key, reader.tables(batches)), keyed.schema.toNullable())


def _is_number(key: Key, first_type: str) -> bool:
    return len(key.names) == 1 and key.time is None and first_type in spark.WHOLE_TYPES


def _labels_by_key(source: spark.SparkSource, rules: LabelRules, wanted: Any = None) -> Any:
    """Return ``key`` and ``label``, for the keys in the DataFrame ``wanted`` if it is given."""
    frame, reader = source.select(rules.columns)
    if wanted is not None and _is_number(rules.key, frame.dtypes[0][1]):
        # Ids mostly rise with time, so this lets Spark pass over the files of other periods.
        number = "try_cast(key AS bigint)"
        [(first, last)] = wanted.selectExpr(f"min({number})", f"max({number})").collect()
        frame = frame.where(frame[0].between(first, last))
    keyed = _with_key(frame, reader, rules.key).where("key IS NOT NULL")
    if wanted is not None:
        keyed = keyed.join(wanted, "key", "semi").select(*keyed.columns)
    together = keyed.repartition("key").sortWithinPartitions("key")

    def chosen(table: pa.Table) -> pa.Table:
        return _as_arrow(one_label_per_key(reader.source(table).read(rules.columns), rules))

    return _mapped(together, lambda batches: map(chosen, _whole_keys(reader.tables(batches))), _schema(rules))


def _whole_keys(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Cut rows that are sorted by key anew, so that no key is in two tables."""
    held = None
    for table in tables:
        rows = table if held is None else pa.concat_tables([held, table])
        start = pc.index(rows["key"], rows["key"][-1]).as_py()
        if start:
            yield rows.slice(0, start)
        held = rows.slice(start)
    if held is not None:
        yield held
