"""A text file as blocks of UTF-8 bytes that end where a row ends."""

import codecs
import contextlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.locations import Location

BLOCK_BYTES = 8 * 2**20

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_CODECS |= {b"BZh%d" % level: "bz2" for level in range(1, 10)}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]")
_DAMAGE = re.compile("truncated|compress|zlib|bz2|zstd|lz4", re.IGNORECASE)


class CutOffError(Exception):
    """The file ends inside a row. Whoever counts the rows says which."""


def decode(cell: bytes) -> str | None:
    """Return UTF-8 or Western European text, and None for bytes that need an encoding to be named."""
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return None if _OTHER_SCRIPT.search(cell) else cell.decode("cp1252")


def last_line_end(data: bytes, stop: int | None = None) -> int:
    newline = data.rfind(b"\n", 0, stop)
    return max(newline, data.rfind(b"\r", newline + 1, stop)) + 1


def pieces(file: Location, encoding: str | None, size: int) -> Iterator[bytes]:
    """Yield the content, decompressed, and transcoded if a byte-order mark or the user names an encoding."""
    with file.access(), _damage(file.name), _opened(file) as stream:
        data = stream.read(max(size, 4))
        marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
        if data.startswith(codecs.BOM_UTF8):
            data, encoding = data[3:] or stream.read(size), None
        encoding = marked or encoding
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        try:
            while data:
                yield decoder.decode(data).encode() if decoder else data
                data = stream.read(size)
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeError:
            raise InputError(
                f"{file.name} is not {encoding} text, or is cut off. Name its encoding with --encoding."
            ) from None


def blocks(
    file: Location, encoding: str | None, row_end: Callable[[bytes], int], skip: int, columns: int = 1
) -> Iterator[bytes]:
    """Yield whole rows after the first `skip` bytes. `row_end` finds where the last whole row ends."""
    rest = b""
    # Each column of each block has a fixed cost, so a wide table gets larger blocks.
    size = BLOCK_BYTES * min(1 + columns // 250, 8)
    for piece in pieces(file, encoding, size):
        data, skip = rest + piece[skip:], max(0, skip - len(piece))
        end = row_end(data)
        check_lines(data, file.name)
        if end:
            yield data[:end]
        rest = data[end:]
        if len(rest) > limits.LINE_BYTES:
            raise CutOffError
    if rest:
        if row_end(rest + b"\n") <= len(rest):
            raise CutOffError
        yield rest


def check_lines(data: bytes, name: str) -> None:
    start = 0
    while len(data) - start > limits.LINE_BYTES:
        end = last_line_end(data, start + limits.LINE_BYTES + 1)
        if end <= start:
            raise InputError(
                f"The limit is {limits.LINE_BYTES:,} bytes in a line, and {name} has a longer one. "
                "Write one row to a line."
            )
        start = end


def first_bytes(file: Location) -> bytes:
    with file.access(), file.filesystem.open_input_stream(file.path, compression=None) as stream:
        return bytes(stream.read(8))


@contextlib.contextmanager
def _opened(file: Location) -> Iterator[IO[bytes]]:
    start = first_bytes(file)
    if start.startswith(b"PK\x03\x04"):
        with file.filesystem.open_input_file(file.path) as raw, zipfile.ZipFile(raw) as archive:
            members = [each for each in archive.namelist() if not re.search(r"/$|^__MACOSX/", each)]
            if len(members) != 1 or archive.getinfo(members[0]).flag_bits & 1:
                raise InputError(
                    f"{file.name} is a workbook, or an archive that is locked or holds several files. "
                    "Save the table as CSV or Parquet."
                )
            with archive.open(members[0]) as stream:
                yield stream
        return
    codec = next((name for magic, name in _CODECS.items() if start.startswith(magic)), None)
    with (
        file.filesystem.open_input_stream(file.path, compression=codec) as raw,
        lzma.open(raw) if start.startswith(b"\xfd7zXZ") else raw as stream,
    ):
        yield stream


@contextlib.contextmanager
def _damage(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, OSError) and not _DAMAGE.match(str(error)):
            raise
        raise InputError(f"{name} is cut off or damaged ({error}). Write or copy it again.") from None
