import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_conformal.series.measurements import cut_by_count, cut_whole

HASHES = np.random.default_rng(0).integers(0, 2**64, 1_000, dtype=np.uint64)


def spans(cuts):
    return [(cut.start, cut.stop) for cut in cuts]


def keys(cuts):
    return [cut.key for cut in cuts]


def test_a_short_last_window_is_left_out():
    assert spans(cut_by_count(HASHES[:201], 100, [])) == [(0, 100), (100, 200)]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(size=st.integers(1, 120), recorded=st.integers(1, 4), data=st.data())
def test_an_overlapping_input_is_cut_where_the_recorded_windows_end(size, recorded, data):
    whole = keys(cut_by_count(HASHES, size, []))
    start = data.draw(st.integers(0, (recorded - 1) * size))
    again = keys(cut_by_count(HASHES[start:], size, whole[:recorded]))
    assert [key for key in again if key not in whole[:recorded]] == whole[recorded:]


def test_a_late_row_inside_a_recorded_window_shifts_no_other():
    known = keys(cut_by_count(HASHES[:300], 100, []))
    cuts = cut_by_count(np.insert(HASHES[:400], 110, 7), 100, known)
    assert spans(cuts) == [(0, 100), (100, 201), (201, 301), (301, 401)]
    assert keys(cuts)[:3] == known


def test_equal_windows_of_constant_rows_stay_apart_and_are_recognised():
    constant = np.full(450, 9, np.uint64)
    known = keys(cut_by_count(constant[:200], 100, []))
    cuts = cut_by_count(constant, 100, known)
    assert len(set(keys(cuts))) == 4
    assert keys(cuts)[:2] == known


def test_a_whole_input_that_continues_an_earlier_one_starts_after_it():
    known = keys(cut_whole(HASHES[:300], []))
    assert spans(cut_whole(HASHES[:300], known)) == [(0, 300)]
    assert spans(cut_whole(HASHES[100:500], known)) == [(0, 200), (200, 400)]
    assert spans(cut_whole(HASHES[300:], known)) == [(0, 700)]


def test_a_recurring_ending_marks_no_place():
    constant = np.full(500, 9, np.uint64)
    assert spans(cut_whole(constant, keys(cut_whole(constant[:200], [])))) == [(0, 500)]
