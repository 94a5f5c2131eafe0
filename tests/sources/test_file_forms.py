"""Each ordinary way to save a table gives what the clean file gives, or a message with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources import ReadOptions, open_source
from mlflow_conformal.validation import parse_options
from tests.support.reading import KINDS, ROWS, as_csv, cells, read_column, save, shrink, utc, with_column

CLEAN = as_csv()
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = [[cell.replace(".", ",").replace("1234,", "1.234,") for cell in row] for row in ROWS]


def zipped(**members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def amounts(*written):
    return as_csv(with_column("amount (net)", written))


def times(first, second, last):
    return as_csv(with_column("ts", [first, second, "", last]))


FORMS = {
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "pipes": as_csv(delimiter="|"),
    "separator hint": "sep=;\n" + as_csv(delimiter=";"),
    "decimal commas": as_csv(GERMAN, delimiter=";"),
    "quoted decimal commas": as_csv(GERMAN),
    "thousands commas": amounts("1,234.5", "-17.25", "", "2,500,000"),
    "thousands spaces": amounts("1 234,5", "-17,25", "", "2\u00a0500\u00a0000"),
    "apostrophes and lakhs": amounts("1'234.5", "\u221217.25", "", "25,00,000"),
    "accounting": amounts("$1,234.50", "($17.25)", "-", "2.5E6"),
    "trailing minus": amounts("1234.5", "17.25-", "#N/A", "+2500000"),
    "percentages": as_csv(with_column("rate", ["25%", "50 %", "12.5%", "100%"])),
    "booleans respelled": as_csv(with_column("late", ["YES", " 0 ", "NULL", "F"])),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "spaces after separators": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "stray spaces": as_csv([[f" {cell} " for cell in row] for row in ROWS]),
    "upper-case header": f"{HEADER.upper()}\n{BODY}",
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": as_csv(delimiter="\t").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "Latin-1": CLEAN.encode("latin-1"),
    "CRLF": as_csv(lineterminator="\r\n"),
    "CR": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "no final newline": CLEAN.rstrip(),
    "title": "Late orders, March\nExported by Ada\n\n" + CLEAN,
    "padded title": "Late orders,,,,,\n,,,,,\n" + CLEAN,
    "comments": "# a, b, c, d\n" + CLEAN,
    "empty rows": as_csv([*ROWS[:2], [], [""] * 6, *ROWS[2:], [" "] * 6, []]),
    "short empty rows": f"{HEADER}\n  \n,,\n{BODY}",
    "trailing empty columns": as_csv([[*row, "", ""] for row in ROWS]),
    "rows end in a separator": as_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "header ends in a separator": f"{HEADER},\n{BODY}",
    "index column": as_csv([[n - 1 if n else "", *row] for n, row in enumerate(ROWS)]),
    "index saved twice": as_csv([[n or "Unnamed: 0", *row] for n, row in enumerate(ROWS)]),
    "columns reversed": as_csv([row[::-1] for row in ROWS]),
    "day first": times("04/03/2025 10:15", "13/03/2025 23:05:30", "2/4/2025"),
    "month first": times("3/4/25 10:15 AM", "3/13/25 11:05:30 PM", "4/2/25 12:00 am"),
    "dotted": times("04.03.2025 10:15", "13.03.2025 23:05:30", "02.04.2025"),
    "month names": times("March 4th, 2025 at 10:15", "Thu, 13 Mar 2025 23:05:30 GMT", "02-APR-25"),
    "offsets": times("2025-03-04T11:15:00+01:00", "2025-03-13T23:05:30.000Z", "2025-04-01 19:00:00 -0500"),
    "compact": times("20250304T101500Z", "20250313230530", "20250402"),
    "epochs": times("1741083300", "1741907130000", "1743552000000000000"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped(rows=CLEAN),
    "JSON array": json.dumps([dict(zip(KINDS, row, strict=True)) for row in ROWS[1:]], indent=2),
    "JSON Lines": "\n".join(
        json.dumps({k: v for k, v in zip(KINDS, row, strict=True) if v}) for row in ROWS[1:]
    ),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return open_source(save(tmp_path_factory.mktemp("clean") / "rows.csv", CLEAN)).read(KINDS)


def test_the_clean_file(clean):
    assert clean.index.tolist() == [1, 2, 3, 4]
    assert cells(clean["id"]) == ["01", "1", "None", "9007199254740993"]
    assert cells(clean["ts"]) == [
        utc("2025-03-04 10:15"),
        utc("2025-03-13 23:05:30"),
        None,
        utc("2025-04-02"),
    ]
    assert cells(clean["amount (net)"]) == [1234.5, -17.25, None, 2_500_000]
    assert cells(clean["région"]) == ["Zürich", "São Paulo; SP, BR", None, 'two\nlines "quoted"']
    assert cells(clean["late"]) == [True, False, None, False]
    assert [str(clean[name].dtype) for name in ("ts", "rate", "late")] == [
        "datetime64[us, UTC]",
        "float64",
        "boolean",
    ]


@pytest.mark.parametrize("block_bytes", [37, 2**20])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_reads_as_the_clean_file(form, block_bytes, clean, tmp_path, monkeypatch):
    shrink(monkeypatch, 3, block_bytes)
    source = open_source(save(tmp_path / "rows.csv", FORMS[form]))
    pd.testing.assert_frame_equal(source.read(KINDS), clean)
    assert len(source.columns) == len(KINDS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n3,4\n5", r"rows.csv, row 3: .* cut off"),
        ('x,y\n1,2\n3,"four and', r"row 2: a quote is never closed"),
        ('x,y\n1,"2\n3,4\n5,6\n', r"row 1: a quote is never closed"),
        ("x,y\n1,2\n3\n5,6\n", r"row 2: the header has 2 cells and this row has 1"),
        ("x,y\n1,2\n3,4,5\n5,6\n", r"row 2: the header has 2 cells and this row has 3"),
        ("x,y\n0,1,2\n1,3,4\n", r"row 1: the header has 2 cells and this row has 3"),
        ("x,y\n1,2\n\n3x,4\n", r"rows.csv, row 2, column 'x': '3x' is not a number"),
        ("y,x\na,1\nb,2\nTotal,3\n", r"row 3: the last row holds totals"),
        ("x,y,x\n1,2,3\n", r"2 columns named 'x' \(columns 1 and 3\)"),
        ("xx,y\n1,2\n", r"no column 'x'. Did you mean 'xx'\?"),
        ("", "is empty"),
        ("\n \n", "is empty"),
        (",,\n,,\n", "has no header"),
        ('{"x": 1}\n{"x": 2', r"row 2: .* cut off"),
        ('{"x": 1}\nnull\n', "row 2: 'null' is not a JSON object"),
        ('[{"x": 1}, {"x": 2', "not a whole JSON array"),
        ('[{"x": 1}, 2]', "row 2: '2' is not a JSON object"),
        ('y,x\n"a\nb",1\nTotal,3\n', "row 2: the last row holds totals"),
        ("x,y\n1,2\n".encode("utf-16-le"), "--encoding utf-16-le"),
        ("x,y\n1,2\n".encode("utf-16")[:-1], "or is cut off"),
        ("x,город,улица,район\n1,2,3,4\n".encode("cp1251"), "--encoding"),
        (gzip.compress(b"x,y\n" + b"1,2\n" * 999, mtime=0)[:-12], "cut off or damaged"),
        (lzma.compress(b"x,y\n" + b"1,2\n" * 999)[:-20], "cut off or damaged"),
        (b"PAR1" + bytes(99), "not a whole Parquet file"),
        (zipped(a="x\n1\n", b="x\n2\n"), "Save the table as CSV"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_fault_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_column(save(tmp_path / "rows.csv", content), "number")


@pytest.mark.parametrize("words", ["créé élevé", "été", "sí", "Größe Öl", "São ação é"])
def test_a_column_of_accented_words_beside_numbers_needs_no_flag(words, tmp_path):
    rows = [(word, n / 7) for n, word in enumerate(words.split() * 100)]
    path = save(tmp_path / "rows.csv", as_csv([("x", "y"), *rows]).encode("cp1252"))
    assert read_column(path, "text") == words.split() * 100


def test_other_scripts_need_their_encoding(tmp_path):
    path = save(tmp_path / "rows.csv", "x,y\nParis,1\nМосква,2\n".encode("cp1251"))  # noqa: RUF001
    with pytest.raises(InputError, match=r"row 2, column 'x'.*--encoding"):
        read_column(path, "text")
    assert read_column(path, "text", encoding="cp1251") == ["Paris", "Москва"]
    assert read_column(path, "number", "y") == [1, 2]


@pytest.mark.parametrize("rows_before", [0, 30_000])
def test_a_guessed_encoding_is_named_in_a_note(rows_before, tmp_path, monkeypatch):
    shrink(monkeypatch, 9_999, 2**16)
    text = "x,y\n" + "Paris,1\n" * rows_before + "Łódź,2\n"
    source = open_source(path := save(tmp_path / "rows.csv", text.encode("cp1250")))
    source.read({"x": "text"})
    [note] = source.notes
    assert "rows.csv" in note and "Windows-1252" in note and "--encoding" in note
    for content, encoding in ((text.encode("cp1250"), "cp1250"), (text, None), (text.encode("utf-16"), None)):
        source = open_source(save(path, content), ReadOptions(encoding=encoding))
        assert (source.read({"x": "text"})["x"].iloc[-1], source.notes) == ("Łódź", ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_unicode_is_known_wherever_the_first_block_ends(encoding, shift, tmp_path):
    words = ["a" * shift + "b"] + ["東京😀" * 40] * 400
    path = save(tmp_path / "rows.csv", "\n".join(["x", *words]).encode(encoding))
    assert read_column(path, "text") == words


def test_a_byte_order_mark_stands_above_the_flag(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        path = save(tmp_path / "rows.csv", "x\nZürich\n".encode(encoding))
        assert read_column(path, "text", encoding="cp1250") == ["Zürich"]


@pytest.mark.parametrize(
    ("content", "kind", "expected"),
    [
        ("x\n01\n1\nNone\n", "text", ["01", "1", "None"]),
        (
            "x,y\n9007199254740993,a\n9007199254740992,b\n,c\n",
            "text",
            ["9007199254740993", "9007199254740992", None],
        ),
        ("x,y\nTRUE,a\ntrue,b\n1,c\n1.0,d\n", "boolean", [True] * 4),
        ("x,y\n1,a\n,b\n,\n5,c\n", "number", [1, None, 5]),
        ("x\n1,5\n2,25\n", "number", [1.5, 2.25]),
        ('x\nParis\n"Rome, Italy"\n', "text", ["Paris", "Rome, Italy"]),
        ("Exported,2025-03-01,\nx,y,z\n1,2,3\n", "number", [1]),
        ("Orders, March\nx,y,z\n1,2,3\n", "number", [1]),
        (",x\n0,7\n1,8\n", "number", [7, 8]),
        ("x,a,b,c,d\n1,,,,\n2,,,,\n", "number", [1, 2]),
        ('x,y\n5" pipe,1\n"a\nb",2\n6" pipe,3\n', "text", ['5" pipe', "a\nb", '6" pipe']),
        ("x,y\nTotal,1\nPart,2\nTotal,3\n", "text", ["Total", "Part", "Total"]),
        ("x,y\n5 € \u2013 net,1\n".encode("cp1252"), "text", ["5 € \u2013 net"]),
        ('x,y\na,1\n"b\ntotal",2\n', "text", ["a", "b\ntotal"]),
        ("[id],x\n1,2\n", "number", [2]),
        ("x,X,y,y\n1,2,3,4\n", "number", [1]),
        ('{"x": 9007199254740993}\n{"x": 1.5}\n{"x": ["a"]}\n', "text", ["9007199254740993", "1.5", '["a"]']),
        ('{"y": 1}\n{"x": 1.234}\n{"x": "2,5"}\n{"x": 3.0}', "number", [None, 1.234, 2.5, 3]),
    ],
)
def test_values(content, kind, expected, tmp_path):
    assert read_column(save(tmp_path / "rows.csv", content), kind) == expected


@pytest.mark.parametrize("content", [HEADER, HEADER + "\n", HEADER.replace(",", ";") + "\r\n\r\n"])
def test_a_header_alone_is_zero_rows(content, clean, tmp_path):
    source = open_source(save(tmp_path / "rows.csv", content))
    assert list(source.chunks(KINDS)) == []
    assert source.read(KINDS).dtypes.to_dict() == clean.dtypes.to_dict()


def test_a_stated_delimiter_is_used(tmp_path):
    assert read_column(save(tmp_path / "rows.txt", "w x\na,b 2\n"), "number", delimiter=" ") == [2]


def test_a_column_without_a_name_is_read_if_it_is_asked_for(tmp_path):
    pd.DataFrame({"x": [1], "y": [2]}, pd.to_datetime(["2025-03-04"])).to_csv(path := tmp_path / "rows.csv")
    for data in (path, pd.read_csv(path)):
        assert open_source(data).columns == ("x", "y")
        assert read_column(data, "time", "Unnamed: 0") == [utc("2025-03-04")]
        with pytest.raises(InputError, match="has no column ''"):
            read_column(data, "time", "")


@pytest.mark.parametrize("block_bytes", [60, 2**20])
def test_json_lines_read_as_the_same_objects_in_an_array(block_bytes, tmp_path, monkeypatch):
    shrink(monkeypatch, 99, block_bytes)
    monkeypatch.setattr("mlflow_conformal.sources.streams._HEAD_BYTES", 200)
    monkeypatch.setattr("mlflow_conformal.sources.streams._HEAD_LINES", 0)
    first = {
        "t": "2025-03-04T10:00:00+01:00",
        "id": 2**53 + 1,
        "x": 1,
        "on": True,
        "set": ["é"],
        "late": None,
    }
    records = [first] * 3 + [
        {**first, "t": "2025-03-04T10:00:00", "x": 0.1, "set": []},
        {"id": 2**70, "late": "yes", "new": {"deep": 1}},
        {"id": 1.0, "x": "2,5", "set": [1.0, 2]},
        first,
    ]
    kinds = {"t": "time", "id": "text", "x": "number", "on": "text", "set": "text", "late": "boolean"}
    for count in range(3, len(records) + 1):
        lines = open_source(save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records[:count]))))
        array = open_source(save(tmp_path / "b.json", json.dumps(records[:count])))
        assert lines.columns == array.columns
        pd.testing.assert_frame_equal(lines.read(kinds), array.read(kinds))
    assert lines.read(kinds).iloc[0, :5].tolist() == [
        utc("2025-03-04 09:00"),
        str(2**53 + 1),
        1,
        "True",
        '["é"]',
    ]


@pytest.mark.parametrize("line", ["null", '{"x": 1} null', '{"x": 1}{"x": 1}', '{"x": 1}\rnull'])
def test_a_late_line_that_is_not_one_object_is_named(line, tmp_path):
    with pytest.raises(InputError, match=r"row 2000[12]: .* is not a (whole )?JSON object"):
        read_column(save(tmp_path / "rows.jsonl", '{"x": 1}\n' * 20_000 + line + "\n"), "number")


def test_a_json_array_may_be_one_long_line_up_to_its_limit(tmp_path, monkeypatch):
    path = save(tmp_path / "rows.json", json.dumps([{"x": 1, "y": "a" * 2**20}] * 5))
    assert read_column(path, "number") == [1] * 5
    monkeypatch.setattr(limits, "WHOLE_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="limit is 1,048,576 bytes in a JSON array"):
        open_source(path)


@pytest.mark.parametrize(
    "pack", [gzip.compress, lambda data: lzma.compress(data, preset=0), lambda data: zipped(a=data)]
)
def test_a_file_that_expands_without_end_is_refused(pack, tmp_path):
    path = save(tmp_path / "rows.csv", pack(b"x,y\n" + b"1,2\n" * 99 + b"\n" * 2**26))
    with pytest.raises(InputError, match="may expand 250 times"):
        read_column(path, "number")


def test_limits(tmp_path):
    with pytest.raises(InputError, match="limit is 20,000 columns, got 20,001"):
        open_source(save(tmp_path / "wide.csv", ",".join(f"c{n}" for n in range(limits.COLUMNS + 1))))
    for rows_before in (0, 99_999):
        path = save(
            tmp_path / "long.csv", "x,y\n" + "1,2\n" * rows_before + "1," + "a" * limits.LINE_BYTES + "\n"
        )
        with pytest.raises(InputError, match="limit is 4,194,304 bytes in a line"):
            read_column(path, "number")


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"delimiter": ";;"},
        {"decimal": "comma"},
        {"time_format": "DD/MM/YYYY"},
        {"time_format": "%Y-%Q"},
        {"time_format": "%Y%Y"},
        {"timezone": "Paris"},
        {"timezone": 2},
        {"table": "a", "query": "b"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        parse_options(ReadOptions, options)
