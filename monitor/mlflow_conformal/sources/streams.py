"""A text file as blocks of UTF-8 bytes that end where a row ends."""

import codecs
import contextlib
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from charset_normalizer import from_bytes

from mlflow_conformal import limits, watchdog
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.locations import FORMATS, Location

BLOCK_BYTES = 8 * 2**20
ZIP = b"PK\x03\x04"

_HEAD_BYTES = 2**16
_HEAD_LINES = 50
_EXPANDS_FREELY = 32 * 2**20
_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"\x04\x22\x4d\x18": "lz4", rb"BZh\d": "bz2"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# By the library's measure, Western text has less noise, and Cyrillic or Chinese taken for it has more.
_NOISE = 0.45
# A column of words such as "élevé" is noisy too, but has no three accented letters in a row.
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{3}")
_DAMAGE = re.compile("truncated|compress|zlib|bz2|zstd|lz4", re.IGNORECASE)


class CutOffError(Exception):
    """The file ends inside a row. Whoever counts the rows says which."""


def last_line_end(data: bytes, stop: int | None = None) -> int:
    newline = data.rfind(b"\n", 0, stop)
    return max(newline, data.rfind(b"\r", newline + 1, stop)) + 1


class TextFile:
    """Bytes that fit no encoding are passed on, so that only a column that is needed can be refused."""

    def __init__(self, file: Location, encoding: str | None, notes: dict[str, str]) -> None:
        self.name = file.name
        self._file = file
        self._stated = encoding
        self._encoding: str | None = None
        self._notes = notes

    def start(self) -> bytes:
        """Return the first characters, which tell the format."""
        return next(self.pieces(_HEAD_BYTES), b"").lstrip()

    def head(self) -> bytes:
        """Return the first whole lines."""
        head = b""
        for piece in self.pieces(_HEAD_BYTES):
            head += piece
            if b"\0" in head[:1024].partition(b"\n")[0]:
                raise InputError(
                    f"{self.name} is not {FORMATS}, or is cut off. Save it as one of these, or, if it is "
                    "UTF-16 without a byte-order mark, give --encoding utf-16-le."
                )
            self._check_lines(head)
            is_enough = max(head.count(b"\n"), head.count(b"\r")) > _HEAD_LINES and head.strip()
            if is_enough or len(head) > 2 * limits.LINE_BYTES:
                head = head[: last_line_end(head)]
                break
        if not head.strip():
            raise InputError(f"{self.name} is empty: it has neither rows nor a header. Write it again.")
        return head

    def blocks(
        self, row_end: Callable[[bytes], int] = last_line_end, skip: int = 0, columns: int = 1
    ) -> Iterator[bytes]:
        """Yield whole rows after the first `skip` bytes. `row_end` finds where the last whole row ends."""
        rest = b""
        # Each column of each block has a fixed cost, so a wide table gets larger blocks.
        for piece in self.pieces(BLOCK_BYTES * min(1 + columns // 250, 8)):
            data, skip = rest + piece[skip:], max(0, skip - len(piece))
            self._check_lines(data)
            if end := row_end(data):
                yield data[:end]
            if len(rest := data[end:]) > limits.LINE_BYTES:
                raise CutOffError
        if row_end(rest + b"\n") <= len(rest):
            raise CutOffError
        if rest:
            yield rest

    def _check_lines(self, data: bytes) -> None:
        start = 0
        while len(data) - start > limits.LINE_BYTES:
            end = last_line_end(data, start + limits.LINE_BYTES + 1)
            if end <= start:
                raise InputError(
                    f"The limit is {limits.LINE_BYTES:,} bytes in a line, and {self.name} has a longer one. "
                    "Write one row to a line."
                )
            start = end

    def pieces(self, size: int) -> Iterator[bytes]:
        """Yield the content, decompressed and as UTF-8."""
        decoder, mark, unpacked = None, codecs.BOM_UTF8, 0
        with self._file.opened() as stored, self._faults(), _decompressed(self._file, stored) as stream:
            for data in watchdog.awaited(iter(lambda: _whole_characters(stream, size), b""), self.name):
                unpacked += len(data)
                if unpacked > max(_EXPANDS_FREELY, stored.tell() * limits.EXPANSION):
                    raise InputError(
                        f"A compressed file may expand {limits.EXPANSION} times, and {self.name} expands "
                        "more. If it holds real rows, decompress it first."
                    )
                if self._encoding is None and (self._stated or not data.isascii()):
                    self._encoding = self._encoding_of(data)
                if decoder is None and codecs.lookup(self._encoding or "utf-8").name != "utf-8":
                    decoder = codecs.getincrementaldecoder(self._encoding or "")()
                yield (decoder.decode(data).encode() if decoder else data).removeprefix(mark)
                mark = b""
            if decoder:
                decoder.decode(b"", final=True)

    def _encoding_of(self, data: bytes) -> str:
        found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        if self._stated and not any(each.bom for each in found):
            return self._stated
        unicode = next((each.encoding for each in found if each.encoding != "cp1252"), None)
        if unicode or not any(each.chaos < _NOISE or not _FOREIGN_WORD.search(data) for each in found):
            return unicode or "utf-8"
        self._notes.setdefault(
            "encoding",
            f"{self.name} is not Unicode, and was read as Windows-1252 (cp1252). If it has another "
            "encoding, some letters come out wrong: name it with --encoding, such as --encoding cp1250.",
        )
        return "cp1252"

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise InputError(
                f"{self.name} is not {self._encoding} text, or is cut off. Name its encoding with --encoding."
            ) from None
        except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            if isinstance(error, OSError) and not _DAMAGE.match(str(error)):
                raise
            raise InputError(
                f"{self.name} is cut off or damaged ({error}). Write or copy it again."
            ) from None


def _whole_characters(stream: Any, size: int) -> bytes:
    """Read about `size` bytes, and stop inside no character of UTF-8, UTF-16 or UTF-32."""
    pieces = [stream.read(size + -size % 4)]
    while not pieces[-1][-2:].isascii() and len(pieces) < limits.LINE_BYTES // 64:
        pieces.append(stream.read(64))
    return b"".join(pieces)


def _decompressed(file: Location, stored: pa.NativeFile) -> Any:
    """The first bytes decide, since exports such as Firehose's are compressed under any name."""
    if file.magic.startswith(ZIP):
        archive = zipfile.ZipFile(stored)
        members = [each for each in archive.infolist() if not re.search(r"/$|^__MACOSX/", each.filename)]
        if len(members) != 1 or members[0].flag_bits & 1:
            raise InputError(
                f"{file.name} is an archive that is locked or holds several files. "
                f"Save the table as {FORMATS}."
            )
        return archive.open(members[0])
    if file.magic.startswith(b"\xfd7zXZ"):
        return lzma.open(stored)
    codec = next((name for magic, name in _CODECS.items() if re.match(magic, file.magic)), None)
    return pa.input_stream(stored, compression=codec)
