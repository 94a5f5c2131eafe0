import numpy as np
import pytest

from mlflow_conformal.series.window_summary import KEPT, Difference, Fingerprint, compare
from mlflow_conformal.store import schema
from mlflow_conformal.stored import Document

ROWS, LABELS = np.random.default_rng(1).integers(1, 2**64, (2, 60_000), dtype=np.uint64)


def of(start, stop, labels=LABELS):
    return Fingerprint.of(ROWS[start:stop], labels[start:stop])


def test_parts_add_to_the_whole_in_any_order_and_survive_storage():
    stored = Document(schema.Fingerprint)
    whole = stored.write(of(0, 9_000))
    assert stored.write(of(5_000, 9_000) + of(0, 10) + of(10, 5_000)) == whole
    assert stored.write(stored.read(whole, "A fingerprint")) == whole
    assert len(of(0, 9_000).rows) == KEPT


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ((0, 500), Difference()),
        ((0, 507), Difference(new=7)),
        ((100, 500), Difference(absent=100)),
        ((500, 520), Difference(new=20, absent=500)),
        ((450, 520), Difference(new=20, absent=450)),
    ],
)
def test_small_windows_are_compared_exactly(now, expected):
    assert compare(of(0, 500), of(*now)) == expected


def test_changed_and_new_labels_are_counted_apart_from_absent_ones():
    before, now = LABELS.copy(), LABELS.copy()
    before[:3], now[3:5], now[5:50] = 0, 1, 0
    assert compare(of(0, 500, before), of(0, 500, now)) == Difference(relabelled=5, unlabelled=45)


def test_a_repeat_of_a_known_row_is_new_and_not_a_correction():
    assert compare(of(0, 100), of(0, 100) + of(0, 2)) == Difference(new=2)


def test_one_change_in_a_large_window_is_still_noticed():
    flipped = LABELS.copy()
    flipped[ROWS[:50_000].argmax()] = 1
    assert compare(of(0, 50_000), of(0, 50_000, flipped)).relabelled == 1
    assert compare(of(0, 50_000), of(0, 50_003)).new == 3
    assert compare(of(0, 50_000), of(1, 50_001)).new >= 1


def test_part_of_a_large_window_is_not_taken_for_late_rows():
    difference = compare(of(0, 50_000), of(20_000, 50_000))
    assert (difference.new, difference.absent, difference.relabelled) == (0, 20_000, 0)


def test_a_few_late_rows_alone_are_noticed_beside_a_large_window():
    for start in range(50_000, 50_100, 5):
        difference = compare(of(0, 50_000), of(start, start + 5))
        assert difference.new + difference.unchecked == 5


def test_a_large_overlap_is_estimated():
    difference = compare(of(0, 40_000), of(20_000, 60_000))
    assert not difference.exact
    assert difference.new == pytest.approx(20_000, rel=0.1)
