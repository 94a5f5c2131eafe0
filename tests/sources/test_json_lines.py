import json

import pyarrow as pa
import pytest

from mlflow_conformal import InputError
from mlflow_conformal.sources import open_source
from tests.support.reading import read_column, save

RECORD = {"n": -7, "x.y": 1.5e-9, "é ?": 'a "b":\n{ü}', "on": True, "set": ["a", None], "none": None}
USUAL = (json.dumps(RECORD, ensure_ascii=False) + "\n").encode() * 1_500


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("mlflow_conformal.sources.streams.BLOCK_BYTES", 8_000)
    monkeypatch.setattr("mlflow_conformal.sources.streams._HEAD_BYTES", 1_000)
    monkeypatch.setattr(pa, "cpu_count", lambda: 3)


def test_blocks_that_are_read_ahead_keep_their_order_and_learn_late_keys_and_types(small_blocks, tmp_path):
    records = [{"n": n if n < 4_000 else n + 0.5} for n in range(8_000)]
    records[6_000]["late"] = "yes"
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = open_source(path)
    rows = source.read({"n": "number", "late": "text"})
    assert source.columns == ("n", "late")
    assert rows["n"].tolist() == [each["n"] for each in records]
    assert rows["late"].dropna().to_dict() == {6_001: "yes"}


def test_a_bad_line_is_numbered_after_blocks_that_were_not_parsed(small_blocks, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"n": 1}\n' * 5_000 + '{"n": \n' + '{"n": 1}\n' * 5_000)
    with pytest.raises(InputError, match="row 5001: "):
        read_column(path, "number", "n")


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("asked", ["true_label", "True Label", "TRUE_LABEL"])
def test_a_key_that_is_respelled_within_a_file_stays_one_column(small_blocks, tmp_path, as_array, asked):
    keys = ["true_label"] * 2_000 + ["True Label"] * 2_000 + ["TRUE_LABEL"] * 2_000
    records = [{"n": n, key: n % 7} for n, key in enumerate(keys)]
    text = json.dumps(records) if as_array else "\n".join(map(json.dumps, records))
    (path := tmp_path / "rows.json").write_text(text)
    source = open_source(path)
    rows = source.read({asked: "number", "n": "number"})
    assert source.columns == ("n", "true_label")
    assert rows[asked].tolist() == [n % 7 for n in range(6_000)]
    assert rows["n"].tolist() == list(range(6_000))


def test_alike_keys_that_share_even_one_line_are_separate_columns(small_blocks, tmp_path):
    records = [{"t": 1, "y": 5}] * 2_000 + [{"T": 2, "Y": 6}] * 2_000 + [{"t": 3, "T": 4}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = open_source(path)
    rows = source.read({"t": "number", "T": "number", "y": "number"})
    assert source.columns == ("t", "y", "T")
    assert rows["t"].value_counts().to_dict() == {1: 2_000, 3: 1}
    assert rows["T"].value_counts().to_dict() == {2: 2_000, 4: 1}
    assert rows["y"].value_counts().to_dict() == {5: 2_000, 6: 2_000}


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize(("separators", "end"), [((",", ":"), "\n"), ((", ", ": "), "\r\n")])
def test_usual_lines_are_left_to_arrow(ensure_ascii, separators, end, tmp_path, monkeypatch):
    records = [RECORD, {"set": [], "x.y": 3}, dict.fromkeys(RECORD)] * 4_000
    lines = [json.dumps(each, ensure_ascii=ensure_ascii, separators=separators) for each in records]
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    kinds = {"n": "text", "x.y": "number", "é ?": "text", "on": "boolean", "set": "text"}
    rows = open_source(save(tmp_path / "rows.jsonl", end.join(lines))).read(kinds)
    assert rows.iloc[-3].tolist() == ["-7", 1.5e-9, RECORD["é ?"], True, '["a", null]']
    assert len(rows) == 12_000 and len(parsed) < 1_500


@pytest.mark.parametrize("key", ["new", "xzy", "N ame", 'n": 1, "on', "\\"])
def test_a_late_key_is_found(key, tmp_path):
    path = save(tmp_path / "rows.jsonl", USUAL + json.dumps({key: 1}, separators=(",", " :")).encode())
    assert open_source(path).columns == (*RECORD, key)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"n": 1.50}', "1.5"),
        (b'{"n": 9223372036854775809}', "9223372036854775809"),
        (b' {"n": "01"}', "01"),
    ],
)
def test_a_late_value_of_another_type_is_read_as_written(line, expected, tmp_path):
    values = read_column(save(tmp_path / "rows.jsonl", USUAL + line + b"\n" + USUAL), "text", "n")
    assert values[1_499:1_502] == ["-7", expected, "-7"]


@pytest.mark.parametrize(
    "line",
    [
        b'{"n": 01}',
        b'{"set": ["a",]}',
        b'{"set": ["\\q"]}',
        b'{"set": ["a\nb"]}',
        b'{"n": 1,}',
        b'{"n": 1',
        b'{"n": 1{"n": 1}',
        pytest.param(b'{"n": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", id="deep"),
    ],
)
@pytest.mark.parametrize("after", [b"", b"\n" + USUAL], ids=["last", "inner"])
def test_a_late_line_that_is_not_json_is_named(line, after, tmp_path):
    with pytest.raises(InputError, match=r"row 1501: .* is not a whole JSON object"):
        read_column(save(tmp_path / "rows.jsonl", USUAL + line + after), "number", "n")
