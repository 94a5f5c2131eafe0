"""CSV and TSV files and the sheets of Excel workbooks, and where the table starts and ends in them."""

import contextlib
import csv
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from mlflow_conformal import limits
from mlflow_conformal.columns.cells import Kind, single
from mlflow_conformal.columns.values import Header
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.locations import Location
from mlflow_conformal.sources.parts import RawRows, Since, written_cells
from mlflow_conformal.sources.streams import CutOffError, TextFile, last_line_end
from mlflow_conformal.spellings import as_known, suggestion

_TOTAL = re.compile(r"\b(?:(?:grand )?totals?|sum|summe|gesamt)\b:? *", re.IGNORECASE)

# On equal evidence the earlier one wins, since a comma is the likeliest to be part of a value.
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS = 200
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?\s*')
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_BLANK = r"^[\s\x1a]*$"
Cells = Sequence[Any]

_REMEDY = "Save the table as CSV or Parquet."
_STRICT = b"purl.oclc.org/ooxml/officeDocument/relationships/officeDocument"


class DelimitedFile:
    """Arrow parses each block of rows. One that it rejects goes row by row, to mend or name the fault.

    Arrow's `open_csv` would cut the blocks itself. But it takes an unclosed quote for one long cell, and its
    thread aborts a program that ends while a decoded or unzipped stream is still being read.
    """

    def __init__(self, file: TextFile, delimiter: str | None) -> None:
        self.name = file.name
        self._file = file
        head = file.head()
        self._delimiter, rows = _split_head(head, file.name, delimiter)
        # The rows start this many bytes into the text.
        self._skip = sum(map(len, head.splitlines(keepends=True)[: rows[0].lines_through]))
        # Past the first `_headed`, `_names` has a blank for each delimiter that trails the rows alone.
        self._names = [_heading(cell, file.name) for cell in rows[0].cells]
        self._headed = len(self._names)
        self._names += [""] * (_usual_width(rows) - self._headed)
        # This means that spaces stand between delimiters and quotes.
        self._padded = self._delimiter != " " and f'{self._delimiter} "'.encode() in head
        self.header = Header(file.name, _column_names(self._names))
        self.semicolons = self._delimiter == ";"
        self._total_is_a_value = len(_TOTAL.findall(head[self._skip :].decode("latin-1"))) > 1
        # A quote opens a quoted cell only at the cell's start; elsewhere it is a character, as in 5".
        before = re.escape(self._delimiter.encode()) + (b" " if self._padded else b"")
        self._closed_quotes = re.compile(rb'(?:[^"]++|(?<=[^%b\r\n])"|"(?:[^"]++|"")*+")*+' % before)

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        places = dict(zip(columns, self.header.places(columns), strict=True))
        seen, tail = 0, b""
        try:
            for block in self._file.blocks(self._row_end, self._skip, len(places)):
                cells = self._parse(block, sorted(set(places.values())), seen)
                text = {name: self._decoded(cells[place], name, seen) for name, place in places.items()}
                rows = len(next(iter(text.values())))
                yield RawRows(rows, text, from_text=True)
                seen, tail = seen + rows, block if rows else tail
        except CutOffError:
            raise InputError(
                f"{self.name}, row {seen + 1}: a quote is never closed, so the file is cut off or the quote "
                "is stray. Write the file again, or remove the quote."
            ) from None
        if not self._total_is_a_value:
            tail = tail.rstrip(b" \r\n" + self._delimiter.encode())
            last = tail[self._row_end(tail) :].decode("latin-1").replace('"', "")
            _refuse_totals(last.split(self._delimiter), self.name, seen)

    def _row_end(self, data: bytes) -> int:
        end = last_line_end(data)
        while data.find(b'"', 0, end) >= 0:
            closed = self._closed_quotes.match(data, 0, end)
            if closed is None or closed.end() == end:
                break
            end = last_line_end(data, closed.end())
        return end

    def _parse(self, block: bytes, places: list[int], seen: int) -> dict[int, pa.Array]:
        if self._padded:
            return self._parse_slowly(block, places, seen)
        names = self._names
        trailing = list(range(self._headed, len(names)))
        try:
            cells = self._parse_quickly(block, places + trailing)
            if any(cells[place].null_count < len(cells[place]) for place in trailing):
                return self._parse_slowly(block, places, seen)
            if _blank_rows(cells) is None:
                return cells
            # Only the other columns can tell an empty row from one that is blank in these.
            cells = self._parse_quickly(block, list(range(len(names))))
        except pa.ArrowInvalid:
            return self._parse_slowly(block, places, seen)
        blank = _blank_rows(cells)
        return cells if blank is None else {place: cells[place].filter(pc.invert(blank)) for place in places}

    def _parse_quickly(self, block: bytes, places: list[int]) -> dict[int, pa.Array]:
        wanted = [str(place) for place in places]
        table = arrow_csv.read_csv(
            pa.BufferReader(block),
            arrow_csv.ReadOptions(
                column_names=[str(place) for place in range(len(self._names))],
                block_size=len(block) + 1,
            ),
            arrow_csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.binary()),
                include_columns=wanted,
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return {place: single(values) for place, values in zip(places, table.columns, strict=True)}

    def _parse_slowly(self, block: bytes, places: list[int], seen: int) -> dict[int, pa.Array]:
        text = io.StringIO(block.decode("latin-1"), newline="")
        width = max((place + 1 for place, name in enumerate(self._names) if name), default=0)
        reader = csv.reader(text, delimiter=self._delimiter, skipinitialspace=self._padded)
        rows: list[list[bytes | None]] = []
        try:
            for cells in reader:
                if not "".join(cells).strip(" \t\x1a"):
                    continue
                # Cells under a blank heading are a column without a name, and cells under none are a fault.
                if len(cells) < width or "".join(cells[self._headed :]).strip():
                    is_last = not text.read(1) and not block.endswith((b"\n", b"\r"))
                    raise self._uneven(seen + len(rows) + 1, len(cells), width, is_last)
                cells += [""] * (len(self._names) - len(cells))
                rows.append([cells[place].encode("latin-1") or None for place in places])
        except csv.Error as error:
            raise InputError(f"{self.name}, row {seen + len(rows) + 1}: {error}. Correct the row.") from None
        return {place: pa.array([row[n] for row in rows], pa.binary()) for n, place in enumerate(places)}

    def _uneven(self, row: int, cells: int, width: int, is_last: bool) -> InputError:
        if is_last and cells < width:
            remedy = "The file is cut off. Wait until it is complete, or write it again."
        else:
            remedy = (
                f"Correct the row, quote values that hold {self._delimiter!r}, "
                "or name another separator with --delimiter."
            )
        return InputError(
            f"{self.name}, row {row}: the header has {width} cells and this row has {cells}. {remedy}"
        )

    def _decoded(self, cells: pa.Array, column: str, seen: int) -> pa.Array:
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid:
            text = enumerate((cell or b"" for cell in cells.to_pylist()), seen + 1)
            row = next(n for n, cell in text if cell.decode(errors="ignore").encode() != cell)
        raise InputError(
            f"{self.name}, row {row}, column {column!r}: the text is neither UTF-8 nor Western European. "
            "Name its encoding with --encoding, such as cp1251 or shift_jis."
        )


def _blank_rows(cells: Mapping[int, pa.Array]) -> pa.Array | None:
    """Return which rows are blank in all these columns, or None if no row is."""
    flags = []
    for values in cells.values():
        flags.append(pc.match_substring_regex(values, _BLANK).fill_null(True))
        if not flags[-1].true_count:
            return None
    blank = reduce(pc.and_, flags)
    return blank if blank.true_count else None


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    lines_through: int

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def _split_head(head: bytes, name: str, delimiter: str | None) -> tuple[str, list[_Row]]:
    """Return the delimiter that best fits a file's first whole lines, and the rows from its header on."""
    lines = head.splitlines(keepends=True)
    hint = _EXCEL_HINT.fullmatch(lines[0])
    candidates = delimiter or (hint[1].decode("latin-1") if hint else _DELIMITERS)
    samples = {each: _sample(lines, each)[bool(hint) :] for each in candidates}
    if not any(samples.values()) or not head.strip(f"{_DELIMITERS} \r\n".encode()):
        raise InputError(f"{name} has no header. Its first row must name the columns.")
    delimiter = max(samples, key=lambda each: _fit(samples[each]))
    rows = samples[delimiter]
    if not _fit(rows)[0] and len(candidates) > 1:
        # One column, whose values may hold decimal commas.
        delimiter = "\x1f"
        rows = _sample(lines, delimiter) or rows
    return delimiter, rows[_header_row(rows) :]


def _heading(cell: str, name: str) -> str:
    try:
        return re.sub(r"^'(?=[=+@-])", "", cell.encode("latin-1").decode().strip())
    except UnicodeError:
        raise InputError(f"The header of {name} is not UTF-8. Name its encoding with --encoding.") from None


def _column_names(cells: Iterable[str]) -> list[str]:
    """Call a column without a name what pandas calls it."""
    return [cell or f"Unnamed: {place}" for place, cell in enumerate(cells)]


def _refuse_totals(last: Sequence[str], name: str, row: int) -> None:
    first, *rest = list(itertools.dropwhile(lambda cell: not cell, last)) or [""]
    if rest and not any(re.search("[A-Za-z]", cell) for cell in rest) and _TOTAL.fullmatch(first):
        raise InputError(f"{name}, row {row}: the last row holds totals rather than a case. Remove it.")


def _sample(lines: list[bytes], delimiter: str) -> list[_Row]:
    # Latin-1 keeps each byte as one character, whatever the encoding is.
    text = (line.decode("latin-1") for line in lines)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    # If a cell is too long for the csv module, the rows before it have to do.
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if (row := _Row(cells, reader.line_num)).filled:
                rows.append(row)
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width] * (width > 1), width))


def _header_row(rows: list[_Row]) -> int:
    """Return the first row that is not a title: one that is far emptier than the table, or a comment."""
    width = _usual_width(rows)
    fullest = max(len(row.filled) for row in rows if len(row.cells) == width)
    for place, row in enumerate(rows):
        is_comment = row.cells[0].startswith("#") and len(row.cells) != width
        is_index_and_one = len(row.cells) == 2 and not row.cells[0]
        if (2 * len(row.filled) > fullest or is_index_and_one) and not is_comment:
            return place + _is_caption(rows[place : place + 3])
    return 0


def _is_caption(rows: list[_Row]) -> bool:
    """Tell whether the first row stands above a fuller one of names, which stands above numbers."""
    if len(rows) < 3 or not rows[0].cells[0] or len(rows[0].filled) >= len(rows[1].filled):
        return False
    names, values = ([_NUMBER.fullmatch(cell.strip()) for cell in row.filled] for row in rows[1:])
    return any(values) and not any(names)


def _fit(rows: list[_Row]) -> tuple[bool, int, bool]:
    """Rank a delimiter: it splits a header, and many rows from there on have the same width."""
    if not rows:
        return False, -1, False
    start = _header_row(rows)
    header, width = rows[start], _usual_width(rows[start:])
    is_data = start > 0 and all(_NUMBER.fullmatch(cell.strip()) for cell in header.filled)
    alike = sum(len(row.cells) == width for row in rows[start + 1 :])
    whole_cells = not any('"' in cell for cell in header.cells)
    return len(header.cells) > 1 and not is_data, alike + (len(header.cells) == width), whole_cells


def is_workbook(file: Location) -> bool:
    with file.opened() as stream, contextlib.suppress(zipfile.BadZipFile):
        return "xl/workbook.xml" in zipfile.ZipFile(stream).namelist()
    return False


class Sheet:
    """The sheet with this title, or else the first visible one that is not empty. It is held in memory."""

    def __init__(self, file: Location, title: str | None, notes: dict[str, str]) -> None:
        self.name = file.name
        with file.opened() as stream, _faults(file.name):
            rows = self._read(stream, title, notes)
        width = max(map(len, rows))
        limits.enforce(width * len(rows), limits.SHEET_CELLS, "cells in a sheet", _REMEDY)
        rows = [[*row, *[None] * (width - len(row))] for row in rows]
        start = _header_row([_Row(_texts(row), 0) for row in rows[:_SAMPLE_ROWS]])
        self.header = Header(self.name, _column_names(_texts(rows[start])))
        self._rows = rows[start + 1 :]
        if sum(bool(_TOTAL.fullmatch(next(filter(None, _texts(row))))) for row in self._rows) == 1:
            _refuse_totals(_texts(self._rows[-1]), self.name, len(self._rows))

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        places = zip(columns, self.header.places(columns), strict=True)
        cells = {name: [row[place] for row in self._rows] for name, place in places}
        arrays = {name: written_cells(cells[name], kind) for name, kind in columns.items()}
        rounded = frozenset(name for name in columns if _is_rounded(cells[name]))
        yield RawRows(len(self._rows), arrays, from_text=True, rounded=rounded)

    def _read(self, stream: Any, title: str | None, notes: dict[str, str]) -> list[Cells]:
        import openpyxl

        archive = zipfile.ZipFile(stream)
        size = sum(member.file_size for member in archive.infolist())
        limits.enforce(size, limits.WHOLE_FILE_BYTES, "bytes in an unzipped workbook", _REMEDY)
        if _STRICT in archive.read("_rels/.rels"):
            raise InputError(
                f"{self.name} is a Strict Open XML workbook, which is not read. Save it as 'Excel Workbook'."
            )
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        sheets = {sheet.title: sheet for sheet in book.worksheets if title or sheet.sheet_state == "visible"}
        if title and (title := as_known(title, sheets)) not in sheets:
            raise InputError(f"{self.name} has no sheet {title!r}. {suggestion(title, sheets)}")
        filled = [each for each in ([title] if title else sheets) if any(_filled_rows(sheets[each]))]
        if not filled:
            raise InputError(f"{self.name} is empty: it has neither rows nor a header. Write it again.")
        if filled[1:]:
            notes.setdefault(
                "sheet",
                f"Of {self.name}, only the sheet {filled[0]!r} was read, and not "
                f"{', '.join(map(repr, filled[1:]))}. To read another, name it with --table.",
            )
            self.name += f" (sheet {filled[0]!r})"
        return list(_filled_rows(sheets[filled[0]]))


def _filled_rows(sheet: Any) -> Iterator[Cells]:
    # Some programs state a wrong size, to which the rows would be cut.
    sheet.reset_dimensions()
    cells = 0
    for row in sheet.iter_rows(values_only=True):
        cells += len(row) or 1
        limits.enforce(cells, limits.SHEET_CELLS, "cells in a sheet", _REMEDY)
        if any(cell is not None and str(cell).strip() for cell in row):
            yield row


def _is_rounded(cells: Cells) -> bool:
    """Excel keeps 15 digits of a number, so longer ones come back as floats, or all end in zero."""
    long = [cell for cell in cells if isinstance(cell, int | float) and abs(cell) >= 10**15]
    return float in map(type, long) or (bool(long) and not any(cell % 10 for cell in long))


def _texts(row: Cells) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in row]


@contextlib.contextmanager
def _faults(name: str) -> Iterator[None]:
    try:
        # openpyxl warns of each style and extension that it does not know.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, OSError):
        raise
    # It passes on whatever the parsers of zip and XML raise.
    except Exception:
        raise InputError(
            f"{name} is not a whole .xlsx workbook: it is cut off, damaged or has a password. {_REMEDY}"
        ) from None
