import os

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.sources import ReadOptions, open_source
from tests.support.reading import read_column, save, shrink, utc


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "logs [2025]"
    save(root / "a.csv", "x,y\n1,a\n2,b\n")
    save(root / "b.jsonl", '{"X": 3, "y": "c"}\n')
    save(root / "deep" / "c.csv", "y;x\nd;4\n")
    pq.write_table(pa.table({"x": [5], "y": [7]}), root / "part-0")
    for skipped in ("_SUCCESS", ".a.csv.crc", "_temporary/d.csv", ".cache/e.csv", "README.md", "f.csv.tmp"):
        save(root / skipped, "not data")
    save(root / "empty.csv", "")
    return root


def test_a_folder_of_mixed_files_is_one_chunk(folder):
    source = open_source(folder)
    [chunk] = source.chunks({"x": "number", "y": "text"})
    assert chunk["x"].to_dict() == {1: 1, 2: 2, 3: 3, 4: 4, 5: 5}
    assert chunk["y"].tolist() == ["a", "b", "c", "d", "7"]
    [note] = source.notes
    assert note.startswith("2 files were not read") and "README.md" in note and "f.csv.tmp" in note
    assert open_source(folder / "*.csv").notes == ()
    assert source.grows and not open_source(folder / "a.csv").grows


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*.csv", [1, 2]), ("**/*.csv", [1, 2, 4]), ("d*/?.csv", [4]), ("[ab].*", [1, 2, 3]), ("de*", [4])],
)
def test_globs(folder, pattern, expected, monkeypatch):
    assert read_column(folder / pattern, "number") == expected
    monkeypatch.chdir(folder / "deep")
    assert read_column(f"../{pattern}", "number") == expected


def test_a_fault_names_the_file_and_its_own_row(folder):
    save(folder / "deep" / "d.csv", "x,y\n1,a\noops,b\n")
    with pytest.raises(InputError, match=r"\[2025\]/deep/d.csv, row 2, column 'x'"):
        read_column(folder, "number")
    save(folder / "deep" / "d.csv", "z,y\n1,a\n")
    with pytest.raises(InputError, match=r"deep/d.csv has no column 'x'"):
        read_column(folder, "number")


def test_a_key_that_one_json_file_lacks_is_null_there(tmp_path):
    save(tmp_path / "a.jsonl", '{"x": 1, "y": 1}\n')
    save(tmp_path / "b.jsonl", '{"y": 2}\n')
    assert read_column(tmp_path, "number") == [1, None]


def test_paths_that_hold_no_table(tmp_path):
    with pytest.raises(InputError, match=r"rows\.csv does not exist"):
        open_source(tmp_path / "rows.csv")
    for path in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(InputError, match="holds no CSV"):
            open_source(path)
    with pytest.raises(InputError, match="need a database URL"):
        open_source(tmp_path, ReadOptions(table="rows"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="Save it to a file"):
        open_source(tmp_path / "pipe")


def test_partitions_are_columns_and_early_ones_stay_closed(tmp_path):
    days = ["2025-01-01", "2025-01-02", "2025-01-03", None]
    table = pa.table({"day": days, "site": ["01", "a", "a/b c", "a"], "x": [1, 2, 3, 4]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["day", "site"])
    assert read_column(tmp_path, "text", "site") == ["01", "a", "a/b c", "a"]
    save(next(tmp_path.glob("day=2025-01-02/*/*")), "damaged")
    [chunk] = open_source(tmp_path).chunks({"x": "number"}, since=("day", utc("2025-01-03")))
    assert chunk["x"].tolist() == [3, 4]


def test_a_partition_does_not_hide_a_column_with_a_like_name(tmp_path):
    save(tmp_path / "order_day=a" / "rows.csv", "Order day,x\nb,1\n")
    assert [read_column(tmp_path, "text", name) for name in ("order_day", "order day")] == [["a"], ["b"]]


def test_a_partition_says_nothing_about_another_time_column(tmp_path):
    save(tmp_path / "date=2025-01-01" / "rows.csv", "ts,x\n2025-06-01,1\n2025-01-01,oops\n")
    [chunk] = open_source(tmp_path).chunks({"x": "number"}, since=("ts", utc("2025-05-01")))
    assert chunk["x"].tolist() == [1]


@pytest.mark.parametrize("stored", [pa.timestamp("ns", "UTC"), pa.timestamp("ms"), pa.date32()])
def test_early_row_groups_are_not_read(stored, tmp_path):
    days = pa.array(
        pd.to_datetime(["2025-01-01", "2025-01-02", "2025-01-03", None, "2025-01-09", "2025-01-10"])
    )
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"t": days.cast(stored), "x": range(6)}), path, row_group_size=2)
    with path.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 20)
    source = open_source(path, ReadOptions(timezone="America/Lima"))
    [chunk] = source.chunks({"x": "number"}, since=("t", utc("2025-01-10")))
    assert chunk["x"].to_dict() == {4: 3, 6: 5}
    with pytest.raises(InputError, match=r"rows\.parquet"):
        source.read({"t": "time"})


def test_small_row_groups_are_coalesced(tmp_path, monkeypatch):
    shrink(monkeypatch, 40, 99)
    frame = pd.DataFrame({"a.b": range(100), "c": pd.Categorical(["u", "v"] * 50)}, index=[*range(99), 200])
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=3)
    source = open_source(tmp_path / "rows.parquet")
    assert source.columns == ("a.b", "c")
    chunks = list(source.chunks({"a.b": "number", "c": "text"}))
    assert [len(chunk) for chunk in chunks] == [40, 40, 20]
    assert pd.concat(chunks).to_numpy().tolist() == frame.to_numpy().tolist()


def test_an_empty_parquet_file_is_zero_rows(tmp_path):
    pq.write_table(pa.table({"x": pa.array([], pa.int8())}), tmp_path / "rows.parquet")
    assert read_column(tmp_path / "rows.parquet", "number") == []


def test_periods_in_parquet_read_as_in_the_frame(tmp_path):
    months = pd.PeriodIndex(["2025-03", None], freq="M", name="month")
    frame = pd.DataFrame({"x": pd.PeriodIndex(["2025-03-04", "2025-03-05"], freq="D")}, months)
    frame.to_parquet(path := tmp_path / "rows.parquet")
    for data in (frame, path, pa.table(frame)):
        assert read_column(data, "time", "month") == [utc("2025-03-01"), None]
        assert read_column(data, "text") == ["2025-03-04", "2025-03-05"]
        assert open_source(data).infer_kinds(["x"]) == {"x": "time"}
