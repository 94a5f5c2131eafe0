import json

import pyarrow as pa
import pytest

from mlflow_conformal import InputError
from mlflow_conformal.sources import open_source
from mlflow_conformal.sources.json_shapes import has_only

TYPES = {
    "n": pa.int64(),
    "x.y": pa.float64(),
    "é": pa.string(),
    "on": pa.bool_(),
    "set": pa.list_(pa.string()),
    "none": pa.null(),
}
RECORD = {"n": -7, "x.y": 1.5e-9, "é": 'a "b",\n{ü}', "on": True, "set": ["a", None], "none": None}
USUAL = (json.dumps(RECORD) + "\n").encode() * 300


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize(("separators", "end"), [((",", ":"), "\n"), ((", ", ": "), "\r\n")])
def test_lines_as_common_writers_spell_them_need_no_parsing(ensure_ascii, separators, end):
    records = [RECORD, {"set": [], "x.y": 3}, dict.fromkeys(RECORD)] * 200
    lines = [json.dumps(each, ensure_ascii=ensure_ascii, separators=separators) for each in records]
    assert has_only(end.join(lines).encode(), TYPES)


@pytest.mark.parametrize(
    "line",
    [
        b'{"new": 1}',
        b'{"xzy": 1}',
        b'{"n": 1.5}',
        b'{"n": 9223372036854775808}',
        b'{"n": 01}',
        b'{"x.y": 1e999}',
        b'{"x.y": "1"}',
        b'{"none": 0}',
        b'{"set": [1]}',
        b'{"set": ["a",]}',
        b'{"set": ["\\ud800"]}',
        b'{"set": ["\\q"]}',
        b'{"set": ["\xe9"]}',
        b'{"set": ["a\nb"]}',
        b'{"n": 1,}',
        b'{"n": 1',
        b'{"n": 1{"n": 1}',
        b'{"n": 1}{"n": 1}',
        b"null",
    ],
)
def test_anything_else_is_left_to_the_parser(line):
    assert not has_only(USUAL + line + b"\n" + USUAL, TYPES)
    assert not has_only(USUAL + line, TYPES)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("mlflow_conformal.sources.streams.BLOCK_BYTES", 8_000)
    monkeypatch.setattr("mlflow_conformal.sources.json_files._PIECE_BYTES", 1_000)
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
        open_source(path)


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
