"""The files that a path, folder, glob or object-store URL stands for, and its name without secrets."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.text import counted, listed

PARQUET_SUFFIXES = {".parquet", ".parq", ".pq"}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm"}
FORMATS = "CSV, TSV, JSON, Parquet or .xlsx"

_DELIMITED_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".psv"}
_DATA_SUFFIXES = {""} | _DELIMITED_SUFFIXES | PARQUET_SUFFIXES | JSON_SUFFIXES | WORKBOOK_SUFFIXES
# What marks the folder of a table whose files include rows that were since replaced.
_TABLE_MARKS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_COMPRESSION_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}
_ARROW_SCHEMES = {"gs", "gcs", "abfs", "abfss", "hdfs", "viewfs"}
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "MLFLOW_S3_ENDPOINT_URL")
_WILDCARD = re.compile(r"[*?\[]")
_CONNECT_SECONDS = 5
_REQUEST_SECONDS = 10
# In Azure's container@account.dfs.core.windows.net, what stands before the @ is no secret.
_CONTAINER = re.compile(r"(abfss?|wasbs?)://[a-z0-9-]+@[^@?#]*")
_HARMLESS_SETTINGS = {"scheme", "region", "sslmode", "connect_timeout", "charset"}


class NoFilesError(InputError):
    """A folder or glob is there, but empty."""


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. `name` is for people; `address`, `path` and `settings` may hold secrets."""

    name: str
    address: str
    filesystem: fs.FileSystem
    path: str
    partitions: Mapping[str, str | None] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def magic(self) -> bytes:
        """The first bytes, which tell a file's format and compression."""
        with self.opened() as stream:
            return bytes(stream.read(8))

    @contextlib.contextmanager
    def opened(self) -> Iterator[pa.NativeFile]:
        with self.access(), self.filesystem.open_input_file(self.path) as stream:
            yield stream

    @contextlib.contextmanager
    def access(self) -> Iterator[None]:
        """Turn the faults of a disk or an object store into one line."""
        try:
            yield
        except (InputError, JobError):
            raise
        except FileNotFoundError:
            raise InputError(f"{self.name} does not exist. Check the path.") from None
        except Exception as error:
            # fsspec passes on the exceptions of whichever client it wraps.
            if not isinstance(error, OSError) and not isinstance(self.filesystem, fs.PyFileSystem):
                raise
            failure = InputError if isinstance(self.filesystem, fs.LocalFileSystem) else JobError
            raise failure(f"Cannot read {self.name}: {safe_cause(error, self.address)}.") from None


def data_suffix(name: str) -> str:
    """Return the suffix that tells a file's format.

    >>> data_suffix("rows.CSV.gz")
    '.csv'
    """
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSION_SUFFIXES else path).suffix


def is_delta(root: Location) -> bool:
    if root.address.startswith(("http://", "https://")):
        return False
    with root.access():
        is_folder = root.filesystem.get_file_info(root.path).type == fs.FileType.Directory
        return is_folder and any(_table_marks(root, [root.path], ["_delta_log"]))


def locate(root: Location, notes: dict[str, str]) -> tuple[list[Location], bool]:
    """Return the files in order of their paths, and whether more may come."""
    is_link = root.address.startswith(("http://", "https://"))
    with root.access():
        found = root.filesystem.get_file_info(root.path).type
        if found == fs.FileType.File:
            if not is_link:
                _refuse_tables(root, [root], _marks_above(root, root.path))
            return [root], False
        if found == fs.FileType.Unknown:
            raise InputError(
                f"{root.name} is a pipe or a device, which cannot be read twice. Save it to a file."
            )
        if is_link:
            _raise_http_fault(root)
        if found == fs.FileType.NotFound and not _WILDCARD.search(root.path):
            raise FileNotFoundError
        files = _listed(root, notes)
    if not files:
        raise NoFilesError(f"{root.name} holds no {FORMATS} file. Check the path.")
    return files, True


def _raise_http_fault(root: Location) -> None:
    """Raise what lies behind a missing file: fsspec calls it that also when the server is down or refuses."""
    try:
        root.filesystem.handler.fs.info(root.path)
    except FileNotFoundError as error:
        if error.__cause__ is None or getattr(error.__cause__, "status", None) == HTTPStatus.NOT_FOUND:
            raise
        raise error.__cause__ from None


def open_root(address: str) -> Location:
    """Return what the user named, which may be a file, a folder or a glob."""
    scheme, is_url, rest = address.partition("://")
    name = public_name(address)
    if not is_url or scheme == "file":
        path = Path(os.path.expanduser(unquote(rest) if is_url else address))  # noqa: PTH111
        return Location(name, address, fs.LocalFileSystem(), path.absolute().as_posix())
    try:
        if scheme in ("s3", "s3a"):
            return _s3(name, address)
        filesystem, remote_path = _remote(scheme, address)
    except (ImportError, ValueError, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"Cannot open {name}: {safe_cause(error, address)}. Check the address; other stores than S3, "
            "Google Cloud Storage, Azure and HDFS need fsspec and its package for that store."
        ) from None
    except OSError as error:
        raise JobError(f"Cannot reach {name}: {safe_cause(error, address)}.") from None
    return Location(name, address, filesystem, remote_path.rstrip("/"))


def _s3(name: str, address: str) -> Location:
    """Do as Arrow's `from_uri` does, but with short time-outs, which a URI cannot ask for."""
    url = urlsplit(address, allow_fragments=False)
    login, _, bucket = url.netloc.rpartition("@")
    if ":" in bucket or not bucket:
        raise ValueError("it needs a bucket's name, and any / in a key must be written %2F")
    settings = dict(parse_qsl(url.query))
    endpoint = settings.get("endpoint_override") or next(filter(None, map(os.getenv, _ENDPOINTS)), None)
    region = settings.get("region")
    if endpoint:
        region = region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION", "us-east-1")
    key, _, secret = login.partition(":")
    filesystem = fs.S3FileSystem(
        access_key=unquote(key) or None,
        secret_key=unquote(secret) or None,
        region=region or fs.resolve_s3_region(bucket),
        endpoint_override=endpoint,
        scheme=settings.get("scheme"),
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_REQUEST_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
    )
    if endpoint and "://" not in endpoint:
        endpoint = f"{settings.get('scheme', 'https')}://{endpoint}"
    given = {"access_key_id": unquote(key), "secret_access_key": unquote(secret), "endpoint_url": endpoint}
    given |= {"region": filesystem.region, "allow_http": endpoint and "true"}
    aws = {f"aws_{setting}": value for setting, value in given.items() if value}
    return Location(name, address, filesystem, (bucket + url.path).rstrip("/"), settings=aws)


def _remote(scheme: str, address: str) -> tuple[fs.FileSystem, str]:
    if scheme in _ARROW_SCHEMES:
        if scheme in ("gs", "gcs") and "retry_limit_seconds" not in address:
            # By default, Google's client retries for 15 minutes.
            address += f"{'&' if '?' in address else '?'}retry_limit_seconds={_REQUEST_SECONDS}"
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            filesystem, path = fs.FileSystem.from_uri(address)
            return filesystem, path
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(address)
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def _listed(root: Location, notes: dict[str, str]) -> list[Location]:
    steps = root.path.split("/")
    fixed = next((n for n in range(len(steps)) if _is_pattern(root, steps[: n + 1])), len(steps))
    base, pattern = "/".join(steps[:fixed]) or "/", steps[fixed:]
    shown = root.name.rstrip("/").split("/")
    shown = shown[: len(shown) - len(pattern)]
    files, passed_over, marks = [], [], list[fs.FileInfo]()
    for below, info in _walk(root, base, pattern, marks):
        name = "/".join([*shown, *below])
        if info.size != 0 and (data_suffix(name) in _DATA_SUFFIXES or _names_files(pattern, below[-1])):
            files.append(Location(name, root.address, root.filesystem, info.path, _partitions(below[:-1])))
        elif info.size != 0:
            passed_over.append(name)
    _refuse_tables(root, files, itertools.chain(marks, _marks_above(root, base)))
    if passed_over:
        notes["files"] = (
            f"{counted(len(passed_over), 'file was', 'files were')} not read, for a name that does not show "
            f"{FORMATS}: {listed(sorted(passed_over), 3)}. "
            "To choose the files yourself, give a glob such as 'logs/*.csv'."
        )
    return sorted(files, key=lambda file: file.path)


def _is_pattern(root: Location, steps: list[str]) -> bool:
    """Tell whether the last step has wildcards, rather than brackets in a real folder's name."""
    if not _WILDCARD.search(steps[-1]):
        return False
    return bool(root.filesystem.get_file_info("/".join(steps)).type == fs.FileType.NotFound)


def _names_files(pattern: list[str], name: str) -> bool:
    return bool(pattern) and not pattern[-1].endswith("*") and fnmatchcase(name, pattern[-1])


def _walk(
    root: Location, base: str, pattern: list[str], marks: list[fs.FileInfo]
) -> Iterator[tuple[list[str], fs.FileInfo]]:
    """Yield the visible files that match, each with its steps below `base`. Gather tables' `marks`."""
    # One level at a time, so that *.csv does not list every folder beside the files.
    by_level = bool(pattern) and pattern[0] != "**"
    tail = "/".join(step for step in pattern if step != "**")
    for info in root.filesystem.get_file_info(fs.FileSelector(base, True, recursive=not by_level)):
        below = info.path.strip("/").removeprefix(base.strip("/")).strip("/").split("/")
        if info.base_name in _TABLE_MARKS and info.type == fs.FileType.Directory:
            marks.append(info)
        if any(map(_hidden, below)) or (by_level and not fnmatchcase(info.base_name, pattern[0])):
            continue
        if by_level and info.type == fs.FileType.Directory:
            for deeper, found in _walk(root, info.path, pattern[1:], marks):
                yield [info.base_name, *deeper], found
        elif info.is_file and (
            not pattern[1:] if by_level else not tail or PurePosixPath(*below).match(tail)
        ):
            yield below, info


def _marks_above(root: Location, path: str) -> Iterator[fs.FileInfo]:
    folders = (str(folder) for folder in PurePosixPath(path, "file").parents if folder.name)
    return _table_marks(root, folders, _TABLE_MARKS)


def _table_marks(root: Location, folders: Iterable[str], names: Iterable[str]) -> Iterator[fs.FileInfo]:
    for folder, name in itertools.product(folders, names):
        # The right to read a folder need not reach to those above it.
        with contextlib.suppress(OSError):
            if (info := root.filesystem.get_file_info(f"{folder}/{name}")).type == fs.FileType.Directory:
                yield info


def _refuse_tables(root: Location, files: list[Location], marks: Iterable[fs.FileInfo]) -> None:
    """Refuse the Parquet files of a table: only its log tells which of them still count."""
    paths = [file.path for file in files if data_suffix(file.name) in ("", *PARQUET_SUFFIXES)]
    for mark in marks if paths else ():
        table, _, name = mark.path.rstrip("/").rpartition("/")
        if not any(path.startswith(f"{table}/") for path in paths):
            continue
        beside = root.filesystem.get_file_info(fs.FileSelector(mark.path)) if name == "metadata" else ()
        if name != "metadata" or any(".metadata.json" in info.base_name for info in beside):
            remedy = "Give the table's own folder" if name == "_delta_log" else "Read it through Spark or SQL"
            raise InputError(
                f"{root.name} leads to files of {_TABLE_MARKS[name]} table, {table}, and they include rows "
                f"that were since replaced. {remedy}."
            )


def _hidden(step: str) -> bool:
    return step.startswith((".", "~$")) or (step.startswith("_") and "=" not in step)


def _partitions(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {
        unquote(key): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for key, text in pairs
    }


def public_name(address: str) -> str:
    """Return an address without its user, password and query string.

    >>> public_name("postgresql://ada:s3cr@t@db:5432/sales?sslpassword=x")
    'postgresql://db:5432/sales'
    """
    scheme, found, rest = address.partition("://")
    if not found or _CONTAINER.fullmatch(address) or (rest.startswith("/") and "?" not in rest):
        return address
    login, _, place = rest.rpartition("@")
    if "?" in login:
        # The @ belongs to a password or to the query string, and there is no telling which.
        return f"{scheme}://..."
    if "/" in login and ":" not in login:
        place = rest
    return f"{scheme}://{re.split('[?#;]', place)[0]}"


def safe_cause(error: BaseException, address: str) -> str:
    """Return the first line of a library's message, without any secret part of the address."""
    text = next(iter(str(error).strip().splitlines()), type(error).__name__)
    text = re.sub(r"\w[\w+]*://[^\s'\"]+", lambda found: public_name(found[0]), text)
    text = re.sub(r"\?[^\s'\"]+=[^\s'\"]*", "", text)
    for secret in sorted(_secrets(address), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text[:300].rstrip(". ")


def _secrets(address: str) -> set[str]:
    rest = address.partition("://")[2]
    password = rest.rpartition("@")[0].partition(":")[2]
    settings = (pair.partition("=") for pair in re.split("[&;]", rest.partition("?")[2]))
    found = {password, *re.split("[@:/?#]", password)}
    found |= {value for key, _, value in settings if key not in _HARMLESS_SETTINGS}
    return {form for each in found for form in (each, unquote(each)) if form}
