"""Labels are streamed, and only those of the job's own rows are kept."""

import tracemalloc
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mlflow_conformal as mc
from mlflow_conformal.columns.labels import Key, as_groups, id_texts
from mlflow_conformal.ledger.kept_labels import RowKeys, as_kept, counting, keys_of
from mlflow_conformal.measure.chunks import LabelTable, reduce_chunks
from mlflow_conformal.measure.label_join import LabelRules, LabelSource
from mlflow_conformal.sources import open_source, parts

NOW = datetime(2025, 4, 1, tzinfo=UTC)
PIECES = [
    "7",
    "0",
    "-",
    ".",
    ".0",
    " ",
    "\t",
    "\x1f",
    "\xa0",
    "e\u0301",
    "\xe9",
    "TRUE",
    "NaN",
    "na",
    "n/a",
    "x",
]
TEXTS = st.lists(st.none() | st.lists(st.sampled_from(PIECES), max_size=4).map("".join))


def where(labels, kind="text", time=None):
    return LabelSource(open_source(labels), LabelRules(Key(("id",)), "y", kind, time, NOW))


def joined(ids, labels, **rules):
    def listed(chunk):
        return [None if pd.isna(each) else each for each in chunk["y"]]

    rows = open_source(pd.DataFrame({"id": ids}))
    return reduce_chunks(rows, {"id": "text"}, listed, labels=where(labels, **rules))


@settings(max_examples=150, deadline=None)
@given(
    st.builds(pd.Series, TEXTS, dtype=st.sampled_from([object, "string", "category"]))
    | st.builds(pd.Series, st.lists(st.floats(1 - 2**53, 2**53 - 1) | st.just(np.nan)), dtype=st.just(float))
    | st.builds(pd.Series, st.lists(st.none() | st.integers(-(2**63), 2**63 - 1)), dtype=st.just("Int64"))
)
@example(pd.Series([-0.0, 2.0**53 - 1, 7.5]))
@example(pd.Series(["-0.0", "07.0", "7.00", "7.0\n", " false ", "", "none"]))
def test_ids_are_spelled_as_any_other_name_is(ids):
    groups = as_groups(ids)
    assert id_texts(ids).to_pylist() == [groups.names[code] if code >= 0 else None for code in groups.codes]


def test_the_rules_hold_across_chunks(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 2)
    labels = pd.DataFrame(
        {"id": ["9", "7", None, "5", "7.0", "9", "8"], "y": ["N/A", "no", "no", "no", "No", "yes", None]}
    )
    assert joined([7, 8, None, 9, 9], labels) == ["no", None, None, "yes"]
    times = ["2025-03-02", "2025-05-01", "2025-03-01", None]
    corrected = pd.DataFrame({"id": 1, "y": [2.0, 3.0, 1.0, 0.0], "at": times})
    assert joined([1, 2], corrected, kind="number", time="at") == [2.0, None]


@pytest.mark.parametrize(
    ("given", "days", "counts"),
    [
        (["EU", "NULL", " n/a"], [1, 2, 3], "EU"),
        (["N/A", "EU"], [1, 2], "EU"),
        (["EU", "NA"], [1, 2], "NA"),
        (["EU", "NA"], [1, 1], "EU"),
        (["N/A"], [1], "N/A"),
        (["EU", "US"], [40, 41], None),
    ],
)
def test_a_placeholder_replaces_no_label_in_a_join_or_a_ledger(given, days, counts):
    times = pd.Timestamp(NOW) - pd.Timedelta(days=30) + pd.to_timedelta(days, "D")
    labels = pd.DataFrame({"id": 1, "y": given, "at": times})
    kept = as_kept(keys := keys_of(id_texts(labels["id"])), labels["y"], labels["at"], "text", NOW)
    [place] = counting(kept, RowKeys(keys[:1], np.zeros(1, np.int64)), NOW)
    assert joined([1], labels, time="at") == [None if place < 0 else given[place]] == [counts]


def test_only_the_jobs_own_ids_can_contradict_each_other(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 2)
    labels = pd.DataFrame({"id": [1, 2, 3, 1], "y": ["a", "b", "c", "d"]})
    assert joined([2], labels) == ["b"]
    with pytest.raises(mc.InputError, match="id '1' has 'a' and 'd'"):
        joined([1, 2], labels)


def test_a_row_that_came_after_the_ids_were_read_takes_no_other_rows_label():
    table = LabelTable(where(pd.DataFrame({"id": [1, 2], "y": ["a", "b"]})), [pd.DataFrame({"id": [2]})])
    assert table.attach(pd.DataFrame({"id": [3, 2]}))["y"].fillna("none").tolist() == ["none", "b"]


def test_memory_does_not_grow_with_the_labels_of_other_rows(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 5_000)

    def peak(count):
        labels = pd.DataFrame({"id": np.arange(count), "y": np.arange(count) / 2})
        tracemalloc.start()
        try:
            assert joined([3, 9_999], labels, kind="number") == [1.5, 4_999.5]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100_000) < 1.3 * peak(10_000)


def test_many_outputs_make_chunks_shorter():
    rows = open_source(pd.DataFrame({"x": np.zeros(20_000)}))
    assert reduce_chunks(rows, {"x": "number"}, lambda chunk: [len(chunk)]) == [20_000]
    assert reduce_chunks(rows, {"x": "number"}, lambda chunk: [len(chunk)], outputs=999) == [
        8_000,
        8_000,
        4_000,
    ]
