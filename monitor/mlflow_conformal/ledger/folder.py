"""A ledger's files. Each is written once and whole, under a new name, so kills and races spoil none.

The same row or label may therefore be in two files, and whoever reads them keeps one.
"""

import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from pathlib import PurePosixPath
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from mlflow_conformal import limits, names, watchdog
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.sources.locations import Location, open_root, safe_cause
from mlflow_conformal.store.entries import digest
from mlflow_conformal.store.registry import ModelRef

SMALL_BYTES = 2 * 2**20
_STAMP = re.compile(r".{10}-([0-7][0-9a-f]{15})")
_MERGED = re.compile(r"-of([0-9]+)\.parquet$")
LABELS, INBOX, KEY_FILE = "labels", "inbox", "key.json"
ORIGINS = b"merged_from"
FORGET = "Restore it from a backup. Or run one job without --ledger, and then give the pending rows again."
# A task holds about this many bytes of Parquet in memory.
TASK_BYTES = 32 * 2**20
_GROUP_BYTES = 4 * 2**20
_ROWS_PER_GROUP = 2**16
_VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class File:
    path: str
    size: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_whole(self) -> bool:
        """A killed job leaves its file under a name aside, or on Azure with no bytes."""
        return bool(self.size) and not self.name.startswith("_")

    @property
    def is_small(self) -> bool:
        return self.size < SMALL_BYTES

    @property
    def is_merged(self) -> bool:
        return _MERGED.search(self.path) is not None

    @property
    def parts(self) -> int:
        """How many files, as jobs first wrote them, it stands for."""
        return int(found[1]) if (found := _MERGED.search(self.path)) else 1

    @property
    def version(self) -> str:
        return self.folder.rpartition("/")[0]

    @property
    def stamp(self) -> int:
        """When it was written, in nanoseconds. Earlier releases put a replay's day before that."""
        return int(found[1], 16) if (found := _STAMP.match(self.name.removeprefix("_"))) else 0

    @property
    def written(self) -> str:
        return str(datetime.fromtimestamp(self.stamp // 10**9, UTC).date())


@dataclass(frozen=True)
class Listing:
    """The files by day, of this version's ``rows``, of ``all_rows`` of any version, and of ``labels``.

    The ``inbox`` holds labels whose row has yet to be found, and ``unfinished`` files are of killed jobs.
    """

    rows: dict[str, list[File]]
    all_rows: dict[str, list[File]]
    labels: dict[str, list[File]]
    inbox: list[File]
    unfinished: list[File]

    @property
    def files(self) -> list[File]:
        by_day = (*self.all_rows.values(), *self.labels.values())
        return [each for together in (*by_day, self.inbox) for each in together]

    @property
    def file_counts(self) -> dict[str, int]:
        """A day's count is too high while a merged file and its parts are both there, and never too low."""
        files = {day: [*rows, *self.labels.get(day, ())] for day, rows in self.rows.items()}
        return {day: sum(each.parts for each in together) for day, together in files.items()}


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
class Ledger:
    """One stream's folder. Versions share its labels, and each has its ``rows`` in a folder of its own.

    A file's name starts with the time at which it was written, from which its retention counts. It also
    holds the mark of its ``job``, which began ``now``.
    """

    root: Location
    base: str
    rows: str
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    job: str = field(default_factory=lambda: f"-job{secrets.token_hex(4)}")

    @classmethod
    def of(cls, address: str, ref: ModelRef, stream: str) -> "Ledger":
        root = open_root(address)
        if address.startswith(("http://", "https://")):
            raise InputError(
                f"ledger must be a folder or an object store, got {root.name}. Give a path or s3://."
            )
        base = f"{root.path}/{names.slug(ref.key)}/{names.slug(stream)}"
        return cls(root, base, f"rows/v{ref.version or 0}-{digest(ref.identity)[:8]}")

    def listing(self) -> Listing:
        listing = Listing({}, {}, {}, [], [])
        for file in self._files(self.base):
            folder = PurePosixPath(file.folder)
            if not file.is_whole:
                listing.unfinished.append(file)
            elif folder.name == INBOX:
                listing.inbox.append(file)
            elif folder.parent.name == LABELS:
                listing.labels.setdefault(folder.name, []).append(file)
            else:
                listing.all_rows.setdefault(folder.name, []).append(file)
                if folder.parent.match(self.rows):
                    listing.rows.setdefault(folder.name, []).append(file)
        return listing

    def own(self, files: Iterable[File]) -> list[File]:
        """Return those of some files that this job wrote."""
        return [each for each in files if self.job in each.name]

    def read_each(self, files: Sequence[File], read: Callable[[File], T]) -> list[T]:
        """Read all the files of one folder, as they are now if another job has since merged some."""
        while True:
            try:
                return [read(each) for each in files]
            except FileNotFoundError:
                now = [each for each in self._files(files[0].folder) if each.is_whole]
                if now == list(files) or not any(each.is_merged for each in now):
                    raise
                files = now

    def read_all(
        self, files: Sequence[File], keys: KeyRange | None = None, columns: Sequence[str] | None = None
    ) -> list[pa.Table]:
        return self.read_each(files, lambda each: self.read(each, keys, columns))

    def read(
        self, file: File, keys: KeyRange | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Return a file's rows. One that is not there raises ``FileNotFoundError``."""
        with self.opened(file) as opened:
            parquet = pq.ParquetFile(opened, page_checksum_verification=True)
            if int((parquet.schema_arrow.metadata or {}).get(b"format_version", 1)) > _VERSION:
                raise JobError(f"{self._name(file)} is of a later release. Upgrade mlflow-conformal.")
            if keys is None or keys.parts == 1:
                return parquet.read(columns)
            return pq.read_table(
                opened, columns=columns, filters=keys.filters, page_checksum_verification=True
            )

    @contextmanager
    def opened(self, file: File) -> Iterator[pa.NativeFile]:
        """A small file is fetched whole, since an object store would be asked for each of its columns."""
        with self._access("read", file), self.root.filesystem.open_input_file(file.path) as opened:
            yield pa.BufferReader(opened.read()) if file.is_small else opened

    def write(self, folder: str, table: pa.Table, tag: str = "") -> None:
        self.put(f"{folder}/{_new_name(time.time_ns())}{self.job}{tag}.parquet", _as_parquet(table, {}))

    def replace(self, files: Sequence[File], table: pa.Table, origins: Sequence[str]) -> None:
        """Put a merged file in the place of some others, under the newest one's time, for its retention."""
        folder = PurePosixPath(files[0].folder).relative_to(self.base)
        name = f"{_new_name(max(each.stamp for each in files))}-of{len(origins)}.parquet"
        self.put(f"{folder}/{name}", _as_parquet(table, {ORIGINS: " ".join(origins).encode()}))
        self.delete(files)

    def put(self, name: str, data: bytes) -> None:
        filesystem, path = self.root.filesystem, PurePosixPath(self.base, name)
        # An object store shows no part of an object until it is whole.
        has_folders = isinstance(filesystem, fs.LocalFileSystem | fs.PyFileSystem | fs.HadoopFileSystem)
        aside = path.with_name(f"_{_new_name(time.time_ns())}.parquet") if has_folders else path
        with self._access("write"):
            if has_folders:
                filesystem.create_dir(str(path.parent))
            with filesystem.open_output_stream(str(aside), compression=None) as stream:
                stream.write(data)
            if has_folders:
                filesystem.move(str(aside), str(path))

    def get(self, name: str) -> bytes | None:
        path, filesystem = f"{self.base}/{name}", self.root.filesystem
        with suppress(FileNotFoundError), self._access("read"), filesystem.open_input_file(path) as opened:
            return bytes(opened.read()) or None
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

    def _files(self, folder: str) -> list[File]:
        """A listing takes time, and can miss both a merged file and its parts. The next one shows it."""
        found = self._listed(folder)
        while True:
            again = self._listed(folder)
            if not any(each.is_merged for each in set(again).difference(found)):
                return found
            found = again

    def _listed(self, folder: str) -> list[File]:
        with self._access("list"):
            found = self.root.filesystem.get_file_info(fs.FileSelector(folder, True, recursive=True))
        files = (File(each.path, each.size) for each in found if each.is_file and each.extension == "parquet")
        return sorted((each for each in files if not each.name.startswith(".")), key=lambda each: each.path)

    def _name(self, file: File) -> str:
        return f"The ledger's file {self.root.name.rstrip('/')}{file.path.removeprefix(self.root.path)}"

    @contextmanager
    def _access(self, action: str, file: File | None = None) -> Iterator[None]:
        try:
            with watchdog.waiting_for(f"the ledger at {self.root.name}"):
                yield
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, FileNotFoundError) and action != "write":
                raise
            cause = safe_cause(error, self.root.address)
            # S3 has no error of its own for a file that is merged away once it is open.
            if file and file not in self._listed(file.folder):
                raise FileNotFoundError(file.path) from None
            if file:
                raise JobError(
                    f"{self._name(file)} cannot be read: {cause}. If it is damaged, restore or delete it."
                ) from None
            raise JobError(
                f"Cannot {action} the ledger at {self.root.name}: {cause}. It is safe to run the job again."
            ) from None


def _new_name(stamp: int) -> str:
    """Names sort in the order of writing, so that of a row in two files the first one counts."""
    return f"{datetime.fromtimestamp(stamp // 10**9, UTC).date()}-{stamp:016x}{secrets.token_hex(4)}"


def _by_key(table: pa.Table) -> pa.Table:
    """NumPy sorts in half the time, but only Arrow keeps the rows of one key in their order."""
    ordered = table.take(np.argsort(table["key"].to_numpy()))
    return ordered if np.diff(ordered["key"].to_numpy()).all() else table.sort_by("key")


def _as_parquet(table: pa.Table, notes: Mapping[bytes, bytes]) -> bytes:
    # Sorted, so that a task skips the row groups outside its range of keys.
    table = _by_key(table).replace_schema_metadata({b"format_version": str(_VERSION), **notes})
    pq.write_table(
        table,
        data := pa.BufferOutputStream(),
        min(_ROWS_PER_GROUP, 1 + _GROUP_BYTES * len(table) // max(table.nbytes, 1)),
        # Hashes, times and predictions seldom repeat, and looking for repeats takes most of the time.
        use_dictionary=[each.name for each in table.schema if each.type == pa.string()],
        write_statistics=["key"],
        write_page_checksum=True,
    )
    return bytes(data.getvalue().to_pybytes())


def scratch_copy(ledger: Ledger, folder: str) -> Ledger:
    listing = ledger.listing()
    limits.enforce(
        sum(each.size for each in listing.files),
        limits.LEDGER_COPY_BYTES,
        "bytes in a ledger that a dry run copies",
        "Leave out --ledger, and give the rows and labels to replay.",
    )
    copied = replace(ledger, root=open_root(folder), base=folder)

    def copy(file: File) -> None:
        with ledger.opened(file) as opened:
            copied.put(file.path.removeprefix(f"{ledger.base}/"), opened.read())

    for together in (*listing.all_rows.values(), *listing.labels.values(), *([x] for x in listing.inbox)):
        # A job may have filed or expired them since the listing.
        with suppress(FileNotFoundError):
            ledger.read_each(together, copy)
    if key := ledger.get(KEY_FILE):
        copied.put(KEY_FILE, key)
    return copied
