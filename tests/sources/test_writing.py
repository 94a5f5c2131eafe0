import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.sources import open_source, write_csv, write_table
from tests.support.reading import utc

FRAME = pd.DataFrame(
    {
        "x": [0.1 + 0.2, -np.inf, np.nan],
        "=name": [None, "=1+1", 'é,"b"\tc'],
        "late": pd.array([True, None, False], "boolean"),
        "t": [utc("2025-01-01 10:00:00.25"), utc("2025-01-02"), pd.NaT],
        "set": [[], [np.int64(1)], [1, 2]],
    },
    index=[7, 7, 9],
)
KINDS = {"x": "number", "=name": "text", "late": "boolean", "t": "time"}


@pytest.mark.parametrize("suffix", ["csv", "TSV", "jsonl", "parquet"])
def test_what_is_written_reads_back(suffix, tmp_path):
    path = tmp_path / f"out.{suffix}"
    assert write_table([FRAME[:1], FRAME[1:]], path) == 3
    source = open_source(path)
    pd.testing.assert_frame_equal(source.read(KINDS), open_source(FRAME).read(KINDS), check_exact=True)
    sets = source.read({"set": "text"})["set"]
    assert [list(cell) if suffix == "parquet" else json.loads(cell) for cell in sets] == [[], [1], [1, 2]]
    assert list(tmp_path.iterdir()) == [path]


def test_formulas_stay_text_and_numbers_stay_numbers():
    texts = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "-1.5", "a\r=b"]
    stream = io.StringIO()
    write_csv([pd.DataFrame({"@text": pd.Categorical(texts), "n": -1})], stream)
    rows = list(csv.reader(io.StringIO(stream.getvalue(), newline="")))
    assert [row[0] for row in rows] == ["'@text", *(f"'{text}" for text in texts[:6]), "-1.5", "a\r\n=b"]
    assert rows[1][1] == "-1"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_failure_leaves_the_old_file(suffix, tmp_path):
    def frames():
        yield FRAME
        raise InputError("a bad row")

    path = tmp_path / f"out.{suffix}"
    path.write_text("old")
    with pytest.raises(InputError, match="a bad row"):
        write_table(frames(), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    assert write_table([], path) == 0


@pytest.mark.parametrize("name", ["out.xlsx", "absent/out.csv", "s3://logs/out.csv"])
def test_a_bad_destination_is_refused_before_any_work(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="output"):
        write_table(map(pytest.fail, ["read too early"]), name)


def test_parquet_refuses_a_column_of_two_types(tmp_path):
    with pytest.raises(InputError, match="one type to a column"):
        write_table([pd.DataFrame({"x": [1]}), pd.DataFrame({"x": ["a"]})], tmp_path / "out.parquet")
    assert list(tmp_path.iterdir()) == []
