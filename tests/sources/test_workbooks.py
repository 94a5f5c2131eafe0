import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources import ReadOptions, open_source
from tests.support.reading import KINDS, ROWS, as_csv, read_column, save

TYPED = [
    ROWS[0],
    ["01", datetime(2025, 3, 4, 10, 15), 1234.5, 0.25, "Zürich ", True],
    [1, datetime(2025, 3, 13, 23, 5, 30), "-17,25", 0.5, "São Paulo; SP, BR", False],
    ["None", None, "#N/A", 0.125],
    ["9007199254740993", date(2025, 4, 2), 2_500_000, 1, 'two\nlines "quoted"', "no"],
]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "rows",
    [ROWS, TYPED, [["Late orders"], [], *TYPED[:2], [" "], *TYPED[2:]], [[None, *row] for row in TYPED]],
    ids=["text", "typed", "title and empty rows", "margin"],
)
@pytest.mark.parametrize("name", ["rows.xlsx", "download"])
def test_a_sheet_reads_as_the_clean_file(rows, name, tmp_path):
    source = open_source(workbook(tmp_path / name, orders=rows))
    clean = open_source(save(tmp_path / "rows.csv", as_csv()))
    pd.testing.assert_frame_equal(source.read(KINDS), clean.read(KINDS))
    assert (source.columns, source.notes) == (clean.columns, ())


def test_other_sheets_are_named_and_can_be_chosen(tmp_path):
    path = workbook(tmp_path / "rows.xlsx", March=[["x"], [1]], April=[["x"], [2]])
    [note] = open_source(path).notes
    assert "only the sheet 'March' was read, and not 'April'" in note
    assert (read_column(path, "number"), read_column(path, "number", table="april")) == ([1], [2])
    with pytest.raises(InputError, match=r"rows\.xlsx \(sheet 'March'\) has no column 'y'"):
        read_column(path, "number", "y")
    with pytest.raises(InputError, match=r"no sheet 'Aprli'\. Did you mean 'April'"):
        open_source(path, ReadOptions(table="Aprli"))


def test_a_folder_gives_its_workbooks(tmp_path):
    save(tmp_path / "a.csv", "x,y\n1,a\n")
    save(tmp_path / "~$b.xlsx", "Excel's lock")
    workbook(tmp_path / "b.xlsx", rows=[["y", "x"], ["b", 2]])
    assert read_column(tmp_path, "number") == [1, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([["y", "x"], ["a", 1], ["Total", 1]], "row 2: the last row holds totals"),
        ([["y", "x"], ["a", 1], ["b", "#DIV/0!"]], "row 2, column 'x': '#DIV/0!' is not a number"),
        ([["x", "y"], *[[1, 2]] * 50], "limit is 100 cells in a sheet"),
        (
            [["x", "y"], *[["a" * 30_000, n] for n in range(9)], ["b" * 30_000]],
            "bytes in an unzipped workbook",
        ),
    ],
)
def test_a_fault_is_named(rows, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SHEET_CELLS", 100)
    monkeypatch.setattr(limits, "WHOLE_FILE_BYTES", 50_000)
    with pytest.raises(InputError, match=message):
        read_column(workbook(tmp_path / "rows.xlsx", rows=rows), "number")


def test_a_workbook_that_is_cut_off(tmp_path):
    path = workbook(tmp_path / "rows.xlsx", rows=ROWS)
    with pytest.raises(InputError, match=r"not a whole \.xlsx workbook"):
        open_source(save(path, path.read_bytes()[:-99]))


def rewritten(path, *changes):
    with zipfile.ZipFile(path) as book:
        members = {name: book.read(name).decode() for name in book.namelist()}
    with zipfile.ZipFile(path, "w") as book:
        for name, text in members.items():
            for old, new in changes:
                text = text.replace(old, new)
            book.writestr(name, text)
    return path


def test_strict_open_xml_is_named(tmp_path):
    usual, strict = "schemas.openxmlformats.org/{}/2006/", "purl.oclc.org/ooxml/{}/"
    changes = [(usual.format(each), strict.format(each)) for each in ("spreadsheetml", "officeDocument")]
    with pytest.raises(InputError, match=r"Strict Open XML.*Save it as 'Excel Workbook'"):
        open_source(rewritten(workbook(tmp_path / "rows.xlsx", rows=ROWS), *changes))


@pytest.mark.parametrize("first", [1234567890123456789, 4111111111111110])
def test_ids_that_a_numeric_cell_has_rounded_are_refused_and_quantities_are_not(first, tmp_path):
    path = workbook(tmp_path / "rows.xlsx", rows=[["x"], [first], [first + 10]])
    with pytest.raises(InputError, match=r"column 'x': a numeric cell keeps only 15 digits.*as text"):
        read_column(path, "text")
    assert read_column(path, "number") == pytest.approx([first] * 2)
    assert list(open_source(path).infer_kinds(["x"])) == ["x"]


def test_long_ids_that_kept_their_digits_are_read(tmp_path):
    ids = ["1234567890123456789", "1234567890123456780"]
    path = workbook(tmp_path / "rows.xlsx", rows=[["x"], [771], [772]])
    rewritten(path, ("<v>771<", f"<v>{ids[0]}<"), ("<v>772<", f"<v>{ids[1]}<"))
    assert read_column(path, "text") == ids
