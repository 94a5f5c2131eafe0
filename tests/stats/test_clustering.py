import numpy as np
import pytest

from mlflow_conformal.stats.alarms.belief import day_correlation
from tests.support.alarm_streams import shocked


@pytest.mark.parametrize("correlation", [0.01, 0.06])
@pytest.mark.parametrize("uneven", [False, True])
def test_the_bound_is_above_the_true_correlation_nine_times_in_ten(correlation, uneven):
    rng = np.random.default_rng(0)
    days = np.repeat(np.arange(60), rng.integers(20, 180, 60) if uneven else 100)
    misses = (rng.random(len(days)) > shocked(rng, 0.9, correlation, 60)[days] for _ in range(300))
    bounds = np.array([day_correlation(each, days)[0] for each in misses])
    assert 0.8 <= np.mean(bounds >= correlation) <= 0.97
    assert np.median(bounds) < 2 * correlation


def test_rows_per_day_is_that_of_a_typical_row_in_any_order():
    days = np.repeat([20_000, -3, 5, 6, 7, 8, 9], [40, 10, 10, 10, 10, 10, 10])
    misses = np.arange(100) % 10 == 0
    assert day_correlation(misses, days) == (0.0, pytest.approx(22.0))
    order = np.random.default_rng(0).permutation(100)
    assert day_correlation(misses[order], days[order]) == (0.0, pytest.approx(22.0))


def test_days_that_miss_as_one_have_a_correlation_of_one():
    days = np.repeat(np.arange(10), 50)
    assert day_correlation(days == 3, days) == (1.0, pytest.approx(50.0))


@pytest.mark.parametrize(("days", "rows", "missed"), [(0, 0, 0), (6, 100, 60), (300, 1, 30), (20, 100, 0)])
def test_too_little_to_go_on_gives_none(days, rows, missed):
    assert day_correlation(np.arange(days * rows) < missed, np.repeat(np.arange(days), rows)) is None
