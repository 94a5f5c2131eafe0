"""A ledger's keys: they never change, and they tell ids apart and spread them evenly."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_conformal.columns.labels import id_texts
from mlflow_conformal.ledger.kept_labels import keys_of


def keys(ids):
    return keys_of(id_texts(ids))


def mixed(word):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = (word ^ word >> shift) * factor % 2**64
    return word ^ word >> 31


def plain_key(text):
    data = text.encode()
    key = mixed(len(data) + 1)
    for start in range(0, len(data), 8):
        key = mixed(key ^ int.from_bytes(data[start : start + 8], "little"))
    return key


def test_an_ids_key_is_the_one_that_is_stored():
    # SplitMix64's first output from the seed 0.
    assert mixed(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF
    ids = pd.Series(["7.0", "caf\xe9 au lait", None, "n/a"])
    assert keys(ids).tolist() == [plain_key("7"), plain_key("caf\xe9 au lait"), 0, 0]
    assert keys(pd.Series([7])).tolist() == [plain_key("7")]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.none() | st.text(max_size=40), max_size=8), st.sampled_from([object, "string[pyarrow]"]))
def test_a_key_does_not_depend_on_the_other_ids(texts, dtype):
    ids = pd.Series(texts, dtype=dtype)[1:]
    assert keys(ids).tolist() == [plain_key(each) if each else 0 for each in id_texts(ids).to_pylist()]


@pytest.mark.parametrize("form", ["{}", "order-2026-{:012d}", "{:08d}{:08d}"])
def test_ids_in_sequence_get_different_keys_in_every_range(form):
    found = keys(pd.Series([form.format(number, number) for number in range(200_000)]))
    assert len(np.unique(found)) == len(found)
    assert np.bincount((found >> np.uint64(60)).astype(int)) == pytest.approx([12_500] * 16, rel=0.04)
