"""The reader beside pyarrow's own."""

from functools import partial

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from mlflow_conformal.sources import ReadOptions, open_source
from tests.benchmarks.measuring import median_times, time_ratio
from tests.benchmarks.workload import FEATURES

_COLUMNS = {**dict.fromkeys((*FEATURES, "id", "y"), "number"), "time": "time"}


def _ours(path):
    return sum(len(chunk) for chunk in open_source(path, ReadOptions()).chunks(_COLUMNS))


def _arrow(batches):
    return sum(len(batch.to_pandas()) for batch in batches())


def reading(workload):
    """All 29 columns as DataFrames, from opening the file, beside pyarrow's `iter_batches`, `open_csv` and
    `read_json` with `to_pandas` on each batch. Median of 3.
    """
    parquet = workload.parquet(rows := workload.sized(500_000), 10)
    pa.csv.write_csv(pq.read_table(parquet), csv := parquet.with_suffix(".csv"))
    lines = parquet.with_suffix(".jsonl")
    pq.read_table(parquet).to_pandas().to_json(lines, orient="records", lines=True, date_format="iso")
    for name, path, batches in (
        ("Parquet", parquet, lambda: pq.ParquetFile(parquet).iter_batches()),
        ("CSV", csv, lambda: pa.csv.open_csv(csv)),
        ("JSON Lines", lines, lambda: pa.json.read_json(lines).to_batches()),
    ):
        ours, theirs = median_times([partial(_ours, path), partial(_arrow, batches)], 3)
        yield time_ratio(f"Reading {name}, {rows:,} rows", ours, "pyarrow", theirs)


ROWS = {"reading": reading}
