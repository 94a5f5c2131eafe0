"""One sheet of an Excel workbook."""

import contextlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlflow_conformal import limits
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.lookup import Header
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.delimited import TOTAL, column_names, header_place, refuse_totals
from mlflow_conformal.sources.locations import Location
from mlflow_conformal.sources.parts import RawRows, Since, written_cells
from mlflow_conformal.spellings import as_known, suggestion

Row = Sequence[Any]

_REMEDY = "Save the table as CSV or Parquet."
_STRICT = b"purl.oclc.org/ooxml/officeDocument/relationships/officeDocument"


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
        start = header_place(map(_texts, rows))
        self.header = Header(self.name, column_names(_texts(rows[start])))
        self._rows = rows[start + 1 :]
        if sum(bool(TOTAL.fullmatch(next(filter(None, _texts(row))))) for row in self._rows) == 1:
            refuse_totals(_texts(self._rows[-1]), self.name, len(self._rows))

    def batches(self, columns: Mapping[str, Kind], since: Since | None) -> Iterator[RawRows]:
        places = zip(columns, self.header.places(columns), strict=True)
        cells = {name: [row[place] for row in self._rows] for name, place in places}
        arrays = {name: written_cells(cells[name], kind) for name, kind in columns.items()}
        rounded = frozenset(name for name in columns if _is_rounded(cells[name]))
        yield RawRows(len(self._rows), arrays, from_text=True, rounded=rounded)

    def _read(self, stream: Any, title: str | None, notes: dict[str, str]) -> list[Row]:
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


def _filled_rows(sheet: Any) -> Iterator[Row]:
    # Some programs state a wrong size, to which the rows would be cut.
    sheet.reset_dimensions()
    cells = 0
    for row in sheet.iter_rows(values_only=True):
        cells += len(row) or 1
        limits.enforce(cells, limits.SHEET_CELLS, "cells in a sheet", _REMEDY)
        if any(cell is not None and str(cell).strip() for cell in row):
            yield row


def _is_rounded(cells: Row) -> bool:
    """Excel keeps 15 digits of a number, so longer ones come back as floats, or all end in zero."""
    long = [cell for cell in cells if isinstance(cell, int | float) and abs(cell) >= 10**15]
    return float in map(type, long) or (bool(long) and not any(cell % 10 for cell in long))


def _texts(row: Row) -> list[str]:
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
