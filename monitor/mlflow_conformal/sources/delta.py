"""A Delta table, at the version that is current when it is opened."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.lookup import Header
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources.database import Condition, may_be_recent, quoted_column
from mlflow_conformal.sources.locations import Location
from mlflow_conformal.sources.parts import RawRows, Since
from mlflow_conformal.sources.secrecy import safe_cause

# A value of each type that can hold a time.
_SAMPLES: dict[pa.DataType, Any] = {
    pa.timestamp("us", "UTC"): datetime.min.replace(tzinfo=UTC),
    pa.timestamp("us"): datetime.min,
    pa.date32(): date.min,
    pa.int64(): 0,
}


class DeltaPart:
    def __init__(self, folder: Location, options: ReadOptions) -> None:
        try:
            from deltalake import DeltaTable
        except ImportError:
            raise InputError(
                f"{folder.name} is a Delta table, which needs deltalake. Install the delta extra: "
                "pip install '.[delta]' in a checkout of mlflow-conformal."
            ) from None
        self.name = folder.name
        self._folder = folder
        self._time_format = options.time_format
        self._is_local = folder.filesystem.type_name == "local"
        with self._faults():
            uri = Path(folder.path).as_uri() if self._is_local else folder.name
            self._table = DeltaTable(uri, storage_options=dict(folder.settings))
            self._schema = pa.schema(self._table.schema().to_arrow())
        self.header = Header(self.name, self._schema.names)

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        stored = {name: self.header.find(name) for name in columns}
        with self._faults():
            scan = self._table.scan(
                list(dict.fromkeys(stored.values())), self._recent(since) if since else None
            )
            for batch in pa.RecordBatchReader.from_stream(scan):
                yield RawRows(len(batch), {name: batch.column(stored[name]) for name in columns})

    def _recent(self, since: Since) -> str:
        field, start = self._schema.field(self.header.find(since[0])), since[1].astimezone(UTC)
        time = quoted_column(field.name)
        condition: Condition
        if (
            field.type == pa.string()
            and start.year > 2000
            and not (self._time_format or "").startswith("%Y-%d")
        ):
            # deltalake skips no file for a LIKE, so ISO text is told by a range for each year.
            day = (start - timedelta(days=1)).date()
            early = [(f"{year}-", f"{year}-9") for year in range(2000, day.year)] + [
                (f"{day.year}-", str(day))
            ]
            condition = time.is_(None) | sa.and_(*((time < low) | (time >= high) for low, high in early))
        else:
            condition = may_be_recent(time, _SAMPLES.get(field.type), start, self._time_format)
        return str(condition.compile(compile_kwargs={"literal_binds": True}))

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        # deltalake also raises the bare Exception.
        except Exception as error:
            failure = InputError if self._is_local else JobError
            cause = safe_cause(error, self._folder.address)
            raise failure(f"Cannot read the Delta table {self.name}: {cause}.") from None
