import pickle
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.sources import ReadOptions, open_source
from mlflow_conformal.validation import parse_options
from tests.support.components import real_data
from tests.support.reading import cells, read_column, save, shrink, utc


def test_a_named_index_is_a_column():
    frame = pd.DataFrame(
        {"x": [5, 6]}, index=pd.date_range("2025-01-01", periods=2, tz="Asia/Tokyo", name="ts")
    )
    assert read_column(frame, "time", "ts") == [utc("2024-12-31 15:00"), utc("2025-01-01 15:00")]
    assert open_source(frame.set_index("x", append=True)).columns == ("ts", "x")
    assert open_source(frame.set_index("x", drop=False)).columns == ("x",)
    assert read_column(frame.tz_localize(None).to_period("M"), "time", "ts") == [utc("2025-01-01")] * 2


def test_labels_that_are_not_strings_and_an_index_with_repeats():
    source = open_source(pd.DataFrame(np.eye(2), index=[7, 7]))
    assert source.columns == ("0", "1") and not source.grows
    assert source.read({"1": "number"})["1"].to_dict() == {1: 0, 2: 1}


def test_columns_bear_the_names_asked_for():
    source = open_source(pd.DataFrame({" Unit  Price": [1], "z": [2]}))
    assert source.find("unit price") == " Unit  Price" and source.find("price") is None
    assert source.read({"Z": "number", "unit price": "number"}).columns.tolist() == ["Z", "unit price"]
    assert source.read({}).index.tolist() == [1]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (pd.array([2**53 + 1, 2**53, None], "Int64"), "text", [2**53 + 1, 2**53, None]),
        (np.array([2**53 + 1, None], object), "text", [2**53 + 1, None]),
        (np.array([2**64 - 1], "uint64"), "text", [2**64 - 1]),
        (np.array([2**70, 1], object), "text", [str(2**70), "1"]),
        (np.array([1, "a", None], object), "text", ["1", "a", None]),
        ([uuid.UUID(int=1)], "text", ["00000000-0000-0000-0000-000000000001"]),
        (pd.Categorical(["b", None, "a"]), "text", ["b", None, "a"]),
        (pd.cut([1, 9], [0, 5, 10]), "text", ["(0, 5]", "(5, 10]"]),
        (pd.Categorical(["1,5", None]), "number", [1.5, None]),
        (np.array([1.234, "2,5", "n/a", pd.NA], object), "number", [1.234, 2.5, None, None]),
        ([Decimal("0.1"), None], "number", [0.1, None]),
        (np.array([0.5], "float16"), "number", [0.5]),
        (pd.arrays.SparseArray([0.0, 2.0]), "number", [0, 2]),
        ([True, False], "number", [1, 0]),
        (["TRUE", "0"], "number", [1, 0]),
        ([1.0, 0.0, np.nan], "boolean", [True, False, None]),
        ([None, None], "time", [None, None]),
        ([np.nan], "time", [None]),
    ],
)
def test_values(values, kind, expected):
    assert read_column(pd.DataFrame({"x": values}), kind) == expected


@pytest.mark.parametrize(
    ("values", "kind"), [([1, 2], "boolean"), (["no", "perhaps"], "boolean"), ([None, [1]], "number")]
)
def test_a_bad_value_is_named(values, kind):
    with pytest.raises(InputError, match=f"the DataFrame, row 2, column 'x': .* is not a {kind}"):
        read_column(pd.DataFrame({"x": values}), kind)


def test_types_hold_from_chunk_to_chunk(monkeypatch):
    shrink(monkeypatch, 2, 99)
    frame = pd.DataFrame(
        {"i": pd.array([1, 2, None, None], "Int8"), "s": pd.array([None, None, "a", "b"], "string")}
    )
    first, second = open_source(frame).chunks({"i": "text", "s": "text"})
    assert first.dtypes.equals(second.dtypes) and second.index.tolist() == [3, 4]


def test_wide_chunks_have_fewer_rows(monkeypatch):
    monkeypatch.setattr("mlflow_conformal.sources.parts.CHUNK_CELLS", 20)
    source = open_source(pd.DataFrame(np.zeros((5, 10))))
    assert [len(chunk) for chunk in source.chunks(dict.fromkeys(source.columns, "number"))] == [2, 2, 1]


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table, pa.record_batch, pd.DataFrame])
def test_the_arrow_interface(make):
    data = {"t": ["2025-01-01", None, "2025-03-01"], "s": ["a", "b", "c"], "set": [["a"], [], ["a", "b"]]}
    [chunk] = open_source(make(data)).chunks({"s": "text", "set": "text"}, since=("t", utc("2025-03-01")))
    assert chunk["s"].to_dict() == {2: "b", 3: "c"}
    assert [list(cell) for cell in chunk["set"]] == [[], ["a", "b"]]


def test_polars_categories():
    frame = pl.DataFrame({"x": ["b", None, "a"]}, schema={"x": pl.Categorical})
    assert read_column(frame, "text") == ["b", None, "a"]


@pytest.mark.parametrize("data", [None, [1, 2], np.eye(2), pd.Series([1]), "", "a,b\n1,2\n"])
def test_what_is_no_table(data):
    with pytest.raises(InputError, match="data"):
        open_source(data)


def test_options_can_be_sent_to_workers():
    assert pickle.loads(pickle.dumps(ReadOptions(delimiter="\t"))).delimiter == "\t"


def test_kinds_are_decided_over_all_rows(tmp_path, monkeypatch):
    shrink(monkeypatch, 1, 64)
    columns = {
        "whole": (["1", "NA", "3"], "number"),
        "comma": (["1", "2", "2,5"], "number"),
        "flag": (["0", "1", "0"], "number"),
        "word": (["1", "no", "TRUE"], "boolean"),
        "late text": (["1", "2", "many"], "text"),
        "zip": (["75001", "02134", "10115"], "text"),
        "long id": (["9007199254740993", "1", "2"], "text"),
        "day": (["03/04/2025", "", "13/04/2025"], "time"),
        "month": (["May", "June", "May"], "text"),
    }
    text = pd.DataFrame({name: values for name, (values, _) in columns.items()}).to_csv(sep=";")
    source = open_source(save(tmp_path / "rows.csv", text))
    assert source.infer_kinds(source.columns) == {name: kind for name, (_, kind) in columns.items()}


def test_stored_types_give_the_kinds():
    frame = pd.DataFrame({"a": [1], "b": [True], "c": pd.Categorical([1]), "d": [utc("2025-01-01")]})
    assert list(open_source(frame).infer_kinds("abcd").values()) == ["number", "boolean", "text", "time"]


def test_one_typing_error_does_not_make_numbers_a_category():
    source = open_source(pd.DataFrame({"x": [f"{n}.5" for n in range(20)] + ["2.5kg"]}))
    with pytest.raises(InputError, match="row 21"):
        source.read(source.infer_kinds(["x"]))


@pytest.mark.parametrize("name", ["hour.csv", "online_shoppers_intention.csv", "Occupancy_Estimation.csv"])
def test_real_files_read_as_pandas_reads_them(name):
    source, expected = (
        open_source(real_data(name)),
        pd.read_csv(real_data(name), float_precision="round_trip"),
    )
    kinds = source.infer_kinds(source.columns)
    frame = source.read(kinds)
    for column, kind in kinds.items():
        wanted = pd.to_datetime(expected[column], utc=True) if kind == "time" else expected[column]
        assert cells(frame[column]) == wanted.tolist()


def test_columns_of_several_levels_are_named_by_their_tuples(tmp_path):
    frame = pd.DataFrame({("model", "point"): [1.5], ("row", "ts"): ["2025-03-04"]})
    frame.to_parquet(path := tmp_path / "rows.parquet")
    options = parse_options(
        MonitorOptions, {"column": {"prediction": ("model", "point")}, "time": ("row", "ts")}
    )
    kinds = {options.log.column["prediction"]: "number", options.windows.time: "time"}
    for data in (frame, path):
        assert open_source(data).read(kinds).iloc[0].tolist() == [1.5, pd.Timestamp("2025-03-04", tz="UTC")]
