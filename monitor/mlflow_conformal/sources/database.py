"""Tables that take a condition on time: a SQL table or query through SQLAlchemy, and a Delta table."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.sql import quoted_name

from mlflow_conformal import watchdog
from mlflow_conformal.columns.cells import Kind, from_objects
from mlflow_conformal.columns.times import INSTANT
from mlflow_conformal.columns.values import Header
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.sources.locations import Location, public_name, safe_cause
from mlflow_conformal.sources.parts import TIME_SAMPLES, RawRows, Since, chunk_rows, early_spans
from mlflow_conformal.spellings import fold, suggestion

_CONNECT_SECONDS = 10
_TIMEOUT_DRIVERS = {"psycopg", "psycopg2", "pymysql", "mysqldb"}
# Rows arrive as Python objects, which take some ten times the room of a chunk's arrays.
_FETCHES_PER_CHUNK = 10
_LOOKS_LIKE_A_PARAMETER = re.compile(r"(?<![:\w\\]):(?=\w+(?![:\w]))")
_QUOTES_AND_COMMENTS = re.compile(r"""(['"`])(?:\\.|.)*?\1|(?:--\s|#)[^\n]*|/\*.*?\*/""", re.DOTALL)
_ORDERED_TO_THE_END = re.compile(
    r"\border\s+by\b(?!.*\b(?:limit|fetch|offset\s+\d+)\b)", re.IGNORECASE | re.DOTALL
)
_MYSQL_TIMESTAMP, _MYSQL_BIT = 7, 16

Condition = sa.ColumnElement[bool]


class DatabasePart:
    """Only ever selects, in a transaction that is rolled back."""

    def __init__(self, database: str | sa.URL | sa.Engine, options: ReadOptions) -> None:
        url = database.url if isinstance(database, sa.Engine) else database
        self._address = url if isinstance(url, str) else url.render_as_string(hide_password=False)
        self._database = public_name(self._address)
        self._options = options
        self.name = f"{self._database} ({f'table {options.table}' if options.table else 'query'})"
        if not options.table and not options.query:
            raise InputError(f"{self._database} is a database. Say what to read with --table or --query.")
        self._engine = database if isinstance(database, sa.Engine) else self._new_engine()
        self._is_mysql = self._engine.name in ("mysql", "mariadb")
        with watchdog.waiting_for(self._database), self._connection() as connection:
            self._rows = _table(connection, options.table, self._database) if options.table else self._query()
            nothing: sa.Select[Any] = sa.select(sa.text("*")).select_from(self._rows).where(sa.false())
            with connection.execute(nothing) as result:
                self.header = Header(self.name, list(result.keys()))
                described = result.cursor.description if self._is_mysql else ()
                self._mysql_types = {column[0]: column[1] for column in described}

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        selected = [self._selected(name).label(f"c{n}") for n, name in enumerate(columns)]
        statement = sa.select(*selected).select_from(self._rows)
        size = max(1, chunk_rows(len(columns)) // _FETCHES_PER_CHUNK)
        with self._connection(is_checked=True) as connection:
            if since:
                statement = statement.where(self._recent(connection, since))
            with connection.execute(statement, execution_options={"stream_results": True}) as result:
                while rows := result.fetchmany(size):
                    cells = zip(columns.items(), zip(*rows, strict=True), strict=True)
                    arrays = {name: self._array(name, each, kind) for (name, kind), each in cells}
                    yield RawRows(len(rows), arrays)

    def _selected(self, name: str) -> sa.ColumnElement[Any]:
        column, stored_as = self._column(name), self._mysql_types.get(self.header.find(name))
        if stored_as == _MYSQL_TIMESTAMP:
            # It would come without a zone, in the session's, where an hour may occur twice.
            return sa.cast(sa.func.nullif(sa.func.unix_timestamp(column), 0) * 10**6, sa.BigInteger)
        return column + 0 if stored_as == _MYSQL_BIT else column

    def _array(self, name: str, cells: tuple[Any, ...], kind: Kind) -> pa.Array:
        if self._mysql_types.get(self.header.find(name)) == _MYSQL_TIMESTAMP:
            return pa.array(cells, INSTANT)
        if self._is_mysql and str in (types := set(map(type, cells))):
            # A date with zeros in it comes as text.
            cells = tuple(None if str(cell).startswith("0000-00-00") else cell for cell in cells)
            if types & {date, datetime} and str in map(type, cells):
                return from_objects(cells, kind)
        first = next((cell for cell in cells if cell is not None), None)
        # Outside SQLite a column has one type, so its first value speaks for the rest.
        if isinstance(first, date) and self._engine.name != "sqlite":
            zone = "UTC" if getattr(first, "tzinfo", None) else None
            return pa.array(cells, pa.timestamp("us", zone) if isinstance(first, datetime) else pa.date32())
        if isinstance(first, Decimal):
            cells = tuple(None if cell is None else _exact(cell, kind) for cell in cells)
        return from_objects(cells, kind)

    def _column(self, name: str) -> sa.ColumnClause[Any]:
        stored = self.header.find(name)
        # Oracle and Snowflake report an upper-case name in lower case, which quotes would then miss.
        return sa.column(stored) if self._engine.dialect.requires_name_normalize else _quoted_column(stored)

    def _query(self) -> sa.FromClause:
        query = _LOOKS_LIKE_A_PARAMETER.sub(r"\\:", (self._options.query or "").strip().rstrip("; \n"))
        if self._is_mysql and _ORDERED_TO_THE_END.search(_QUOTES_AND_COMMENTS.sub(" ", query)):
            # MariaDB keeps the order of a subquery only if that has a limit.
            query += f"\nLIMIT {2**64 - 1}"
        return sa.text(f"{query}\n").columns().subquery("source_rows")

    def _recent(self, connection: sa.Connection, since: Since) -> Condition:
        time = self._column(since[0])

        def recent(like: object) -> Condition:
            spans = early_spans(like, since[1], self._options.time_format)
            if not (spans and isinstance(like, str)):
                return _outside(time, spans)
            # A collation may ignore the hyphens, so text must also look like a date.
            return _outside(time, [(spans[0][0], spans[-1][1])]) | time.not_like("____-__-__%")

        if self._engine.name == "sqlite":
            # Each cell has a type of its own.
            return sa.case(
                {"integer": recent(0), "real": recent(0), "text": recent("")},
                value=sa.func.typeof(time),
                else_=sa.true(),
            )
        one_time = sa.select(time).select_from(self._rows).where(time.is_not(None)).limit(1)
        return recent(connection.scalar(one_time))

    def _new_engine(self) -> sa.Engine:
        try:
            url = sa.make_url(re.sub("^postgres://", "postgresql://", self._address))
            if "@" in (url.host or ""):
                raise ValueError("an @ in a password must be written %40")
            if url.drivername == "postgresql" and not importlib.util.find_spec("psycopg"):
                url = url.set(drivername="postgresql+psycopg2")
            if url.drivername in ("mysql", "mariadb") and not importlib.util.find_spec("MySQLdb"):
                url = url.set(drivername=f"{url.drivername}+pymysql")
            if url.get_driver_name() in _TIMEOUT_DRIVERS and "connect_timeout" not in url.query:
                url = url.update_query_dict({"connect_timeout": str(_CONNECT_SECONDS)})
            engine = sa.create_engine(url, poolclass=sa.NullPool)
        except ImportError as error:
            raise InputError(f"{self._database} needs the driver {error.name!r}. Install it.") from None
        except (sa.exc.ArgumentError, ValueError) as error:
            problem = safe_cause(error, self._address)
            raise InputError(f"{self._database} is not a usable SQLAlchemy URL: {problem}.") from None
        # SQLite would create the file.
        if engine.name == "sqlite" and "uri" not in url.query and not Path(url.database or "").is_file():
            raise InputError(f"{self._database} does not exist. Check the path.")
        return engine

    @contextlib.contextmanager
    def _connection(self, *, is_checked: bool = False) -> Iterator[sa.Connection]:
        """`is_checked` says that the database has already accepted the table or query."""
        connected = False
        try:
            with self._engine.connect() as connection:
                connected = True
                yield connection
        except sa.exc.SQLAlchemyError as error:
            problem = safe_cause(getattr(error, "orig", None) or error, self._address)
            if not connected:
                raise JobError(f"Cannot reach {self._database}: {problem}.") from None
            # SQLite and MySQL report a faulty query as an operational error too.
            is_vague = self._is_mysql or self._engine.name == "sqlite"
            is_outage = re.search(r"(?i)\b(lock|locked|connection|gone)\b", problem)
            passing = is_checked or not is_vague or is_outage
            if isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError) and passing:
                raise JobError(f"Cannot read {self.name}: {problem}.") from None
            raise InputError(f"Cannot read {self.name}: {problem}. Check --table or --query.") from None


class DeltaPart:
    """At the version that is current when it is opened."""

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
            self._types = {field.name: field.type.type for field in self._table.schema().fields}
        self.header = Header(self.name, list(self._types))

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        stored = {name: self.header.find(name) for name in columns}
        with self._faults():
            scan = self._table.scan(list(dict.fromkeys(stored.values())), since and self._recent(since))
            for batch in pa.RecordBatchReader.from_stream(scan):
                yield RawRows(len(batch), {name: batch.column(stored[name]) for name in columns})

    def _recent(self, since: Since) -> str:
        name = self.header.find(since[0])
        spans = early_spans(TIME_SAMPLES.get(self._types[name]), since[1], self._time_format)
        recent = _outside(_quoted_column(name), spans)
        return str(recent.compile(compile_kwargs={"literal_binds": True}))

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        # deltalake also raises the bare Exception.
        except Exception as error:
            failure = InputError if self._is_local else JobError
            cause = safe_cause(error, self._folder.address)
            raise failure(f"Cannot read the Delta table {self.name}: {cause}.") from None


def _quoted_column(name: str) -> sa.ColumnClause[Any]:
    return sa.column(quoted_name(name, True))


def _outside(time: sa.ColumnClause[Any], spans: list[tuple[Any, Any]]) -> Condition:
    return time.is_(None) | sa.and_(sa.true(), *((time < low) | (time >= high) for low, high in spans))


def _exact(number: Decimal, kind: Kind) -> str | float:
    return format(number, "f") if kind == "text" and number.is_finite() else float(number)


def _table(connection: sa.Connection, name: str, database: str) -> sa.FromClause:
    """Return the table or view with this name, which may start with its schema and a dot."""
    inspector = sa.inspect(connection)
    if inspector.has_table(name):
        return sa.table(name)
    prefix, _, table = name.rpartition(".")
    schema = prefix or None
    if schema and inspector.has_table(table, schema):
        return sa.table(table, schema=schema)
    if schema not in inspector.get_schema_names():
        schema, table = None, name
    known = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
    if len(alike := [each for each in known if fold(each) == fold(table)]) == 1:
        return sa.table(alike[0], schema=schema)
    hint = suggestion(table, known) if known else "It has no tables."
    raise InputError(f"{database} has no table {name!r}. {hint}")
