"""A ledger's files. Each is written once and whole, under a new name, so kills and races spoil none.

The same row or label may therefore be in two files, and whoever reads them keeps one.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from mlflow_conformal import names
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.series.state import LedgerDay
from mlflow_conformal.sources.locations import Location, open_root
from mlflow_conformal.sources.secrecy import safe_cause
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.store.series_runs import digest

LABELS, INBOX = "labels", "inbox"
FORGET = "Restore it from a backup. Or run one job without --ledger, and then give the pending rows again."
# A task holds about this many bytes of Parquet in memory.
TASK_BYTES = 32 * 2**20
_ROWS_PER_GROUP = 2**16
_VERSION = 1


@dataclass(frozen=True)
class File:
    path: str
    size: int

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def written(self) -> str:
        return self.name.removeprefix("_")[:10]


@dataclass(frozen=True)
class KeyRange:
    """One of so many equal ``parts`` of all keys. Keys are hashes, so each part has about as many rows."""

    part: int = 0
    parts: int = 1

    @classmethod
    def over(cls, files: Iterable[File]) -> list["KeyRange"]:
        parts = 1 + sum(each.size for each in files) // TASK_BYTES
        return [cls(part, parts) for part in range(parts)]

    @property
    def filters(self) -> list[tuple[str, str, object]]:
        first, after = (2**64 * part // self.parts for part in (self.part, self.part + 1))
        return [
            ("key", ">=", pa.scalar(first, pa.uint64())),
            ("key", "<=", pa.scalar(after - 1, pa.uint64())),
        ]


@dataclass(frozen=True)
class Listing:
    """The files by day, of this version's ``rows``, of ``all_rows`` of any version, and of ``labels``.

    The ``inbox`` holds labels whose row has yet to be found, and ``unfinished`` files are of killed jobs.
    """

    rows: Mapping[str, list[File]]
    all_rows: Mapping[str, list[File]]
    labels: Mapping[str, list[File]]
    inbox: list[File]
    unfinished: list[File]

    @property
    def days(self) -> dict[str, LedgerDay]:
        return {
            day: LedgerDay(len(files) + len(self.labels.get(day, ())), max(each.written for each in files))
            for day, files in sorted(self.rows.items())
        }


@dataclass(frozen=True)
class Ledger:
    """One stream's folder. Versions share its labels, and each has its ``rows`` in a folder of its own.

    A file's name starts with the day on which it was written, ``today``, from which its retention counts.
    """

    root: Location
    base: str
    rows: str
    today: date

    @classmethod
    def of(cls, address: str, ref: ModelRef, stream: str, today: date) -> "Ledger":
        root = open_root(address)
        if address.startswith(("http://", "https://")):
            raise InputError(
                f"ledger must be a folder or an object store, got {root.name}. Give a path or s3://."
            )
        base = f"{root.path}/{names.slug(ref.key)}/{names.slug(stream)}"
        return cls(root, base, f"rows/v{ref.version or 0}-{digest(ref.identity)[:8]}", today)

    def listing(self) -> Listing:
        with self._access("list"):
            found = self.root.filesystem.get_file_info(fs.FileSelector(self.base, True, recursive=True))
        listing = Listing(defaultdict(list), defaultdict(list), defaultdict(list), [], [])
        for info in sorted(found, key=lambda each: each.path):
            if not (info.is_file and info.extension == "parquet") or info.base_name.startswith("."):
                continue
            file, folder = File(info.path, info.size), PurePosixPath(info.path).parent
            if file.name.startswith("_"):
                listing.unfinished.append(file)
            elif folder.name == INBOX:
                listing.inbox.append(file)
            elif folder.parent.name == LABELS:
                listing.labels[folder.name].append(file)
            else:
                listing.all_rows[folder.name].append(file)
                if folder.parent.match(self.rows):
                    listing.rows[folder.name].append(file)
        return Listing(
            dict(listing.rows),
            dict(listing.all_rows),
            dict(listing.labels),
            listing.inbox,
            listing.unfinished,
        )

    def read(
        self, file: File, keys: KeyRange | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return a file's rows. One that is not there raises ``FileNotFoundError``."""
        with self._access("read", file), self.root.filesystem.open_input_file(file.path) as opened:
            parquet = pq.ParquetFile(opened, page_checksum_verification=True)
            if int((parquet.schema_arrow.metadata or {}).get(b"format_version", 1)) > _VERSION:
                raise JobError(f"{self._name(file)} is of a later release. Upgrade mlflow-conformal.")
            if keys is None or keys.parts == 1:
                return parquet.read(columns)
            return pq.read_table(
                opened, columns=columns, filters=keys.filters, page_checksum_verification=True
            )

    def columns(self, file: File) -> list[str]:
        with self._access("read", file), self.root.filesystem.open_input_file(file.path) as opened:
            return list(pq.read_schema(opened).names)

    def write(self, folder: str, table: pa.Table, tag: str = "") -> None:
        if table.num_rows:
            # Sorted, so that a task skips the row groups outside its range of keys.
            table = table.sort_by("key").replace_schema_metadata({"format_version": str(_VERSION)})
            pq.write_table(table, data := pa.BufferOutputStream(), _ROWS_PER_GROUP, write_page_checksum=True)
            self.put(f"{folder}/{self.today}-{secrets.token_hex(8)}{tag}.parquet", data.getvalue())

    def put(self, name: str, data: bytes) -> None:
        filesystem, path = self.root.filesystem, PurePosixPath(self.base, name)
        # An object store shows an object only once it is whole.
        has_folders = isinstance(filesystem, fs.LocalFileSystem | fs.PyFileSystem | fs.HadoopFileSystem)
        aside = path.with_name(f"_{self.today}-{secrets.token_hex(8)}.parquet") if has_folders else path
        with self._access("write"):
            if has_folders:
                filesystem.create_dir(str(path.parent))
            with filesystem.open_output_stream(str(aside), compression=None) as stream:
                stream.write(data)
            if has_folders:
                filesystem.move(str(aside), str(path))

    def get(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._access("read"):
            with self.root.filesystem.open_input_file(f"{self.base}/{name}") as opened:
                data: bytes = opened.read()
            return data
        return None

    def delete(self, files: Iterable[File]) -> None:
        for file in files:
            # Another job may have been first.
            with suppress(FileNotFoundError), self._access("delete from"):
                self.root.filesystem.delete_file(file.path)

    def expire(self, before: date) -> None:
        """Delete each day whose rows were all written before a date, with its labels."""
        listing, limit = self.listing(), before.isoformat()
        for day, files in listing.all_rows.items():
            if max(each.written for each in files) < limit:
                self.delete([*listing.labels.get(day, ()), *files])
        self.delete(each for each in listing.unfinished if each.written < limit)

    def _name(self, file: File) -> str:
        return f"The ledger's file {self.root.name.rstrip('/')}{file.path.removeprefix(self.root.path)}"

    @contextmanager
    def _access(self, action: str, file: File | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, FileNotFoundError) and action != "write":
                raise
            cause = safe_cause(error, self.root.address)
            if file:
                raise JobError(
                    f"{self._name(file)} cannot be read: {cause}. If it is damaged, restore or delete it."
                ) from None
            raise JobError(
                f"Cannot {action} the ledger at {self.root.name}: {cause}. It is safe to run the job again."
            ) from None
