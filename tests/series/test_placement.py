"""Each row is in one window, and each window is taken in once."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlflow_conformal as mc
from tests.support.in_memory import Monitor
from tests.support.monitored import FEATURES, conformal, day, firing, points, rows, states


def totals(result):
    return [window.metrics["rows/total"] for window in result.windows]


def logged(result, name="rows/total"):
    return [value for _, _, value in points(result.run_id).get(name, [])]


def test_an_earlier_backfill_takes_earlier_steps():
    monitor, data = Monitor(), rows(4)
    monitor(data[400:], time="ts")
    monitor(data, time="ts")
    assert [step for step, _, _ in monitor.points()["rows/total"]] == [-2, -1, 0, 1]


def test_a_window_waits_for_its_end_and_rows_from_the_future_wait_too():
    result = (monitor := Monitor())(rows(3), time="ts", as_of=day(1.5))
    assert (states(result), totals(result)) == (["ok", "pending"], [200, 101])
    assert (monitor.logged(), result.rows["in_future"], result.status) == ([200], 299, "ok")


@pytest.mark.parametrize("days_in_file", [1, 3])
def test_daily_exports_fill_a_weekly_window_once(days_in_file):
    monitor, data = Monitor(), rows(8, each=50)
    for today in (1, 2, 3, 3, 4, 5, 6, 7, 8):
        export = data[(data["ts"] >= day(today - days_in_file)) & (data["ts"] < day(today))]
        monitor(export, time="ts", window="1w", as_of=day(today) - pd.Timedelta(seconds=1))
    whole = mc.evaluate(conformal(), data[FEATURES][:350], data["y"][:350]).metrics
    logged = {name: each[0][2] for name, each in monitor.points().items() if not name.startswith("budget/")}
    assert logged == pytest.approx(whole)


def test_shards_of_an_open_window_add_and_a_rewritten_export_does_not():
    monitor, data = Monitor(), rows(1)
    for shard in (data[::2], data[1::2], data[1::2], data.round({"x": 3})):
        result = monitor(shard, time="ts", as_of=day(0.999))
    assert totals(result) == [200]


def test_a_short_last_window_is_held_back():
    data = rows(1, each=201).assign(x=0.0, z=0.0, y=0.0)
    data.loc[200, "y"] = 50.0
    result = Monitor()(data, window=100, tolerance=0.1)
    assert (totals(result), result.rows["held_back"], firing(result)) == ([100, 100], 1, [])


@pytest.mark.parametrize("time", [None, "ts"])
def test_windows_by_count_are_found_again_in_a_shifted_input(time):
    monitor, data = Monitor(), rows(3)
    monitor(data[:250], window=100, time=time)
    result = monitor(data[120:560], window=100, time=time)
    assert ([window.step for window in result.windows], result.rows["held_back"]) == ([1, 2, 3, 4], 60)
    covered = mc.evaluate(conformal(), data[FEATURES][:500], data["y"][:500]).metrics["coverage/empirical"]
    assert np.mean(monitor.logged("coverage/empirical")) == pytest.approx(covered)


def test_a_whole_input_is_known_by_its_content():
    monitor, data = Monitor(conformal("binary")), rows(1, each=10_050, task="binary")
    flipped, edited = data.copy(), data.copy()
    flipped.loc[5, "y"] = not data.loc[5, "y"]
    edited.loc[10_000, "x"] += 1
    inputs = (data, data.sample(frac=1, random_state=1), flipped, edited, data)
    assert [monitor(each).windows[0].step for each in inputs] == [0, 0, 1, 2, 0]


def test_a_whole_input_takes_its_labels_later():
    monitor, data = Monitor(), rows(1)
    assert monitor(data.drop(columns="y")).status == "pending"
    assert monitor(data.assign(y=data["y"].mask(data.index < 10))).status == "ok"
    result = monitor(data)
    assert (monitor.logged("rows/labelled"), result.rows["relabelled"]) == ([190, 200], 0)


def test_rows_without_a_time_are_counted():
    data = rows(1)
    data.loc[:6, "ts"] = pd.NaT
    result = Monitor()(data, time="ts")
    assert (totals(result), result.rows["without_time"]) == ([193], 7)


def test_a_placeholder_in_the_year_one_is_left_out():
    data = rows(1).astype({"ts": str})
    data.loc[3, "ts"] = "0001-01-01 00:00:00+00:00"
    for window, zone in product(["1h", "1d", "2w", "1mo"], ["UTC", "Asia/Tokyo", "America/New_York"]):
        result = Monitor()(data, time="ts", window=window, timezone=zone)
        assert (result.rows["stray_time"], sum(each.metrics["rows/total"] for each in result.windows)) == (
            1,
            199,
        )


@settings(derandomize=True, max_examples=6, deadline=None, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 10**6), chunk=st.integers(30, 400), window=st.sampled_from(["6h", "1d", 70]))
def test_each_row_is_in_one_window_in_any_order_or_chunking(monkeypatch, seed, chunk, window):
    data, options = rows(2, seed=seed), {"time": "ts", "window": window, "timezone": "Asia/Kolkata"}
    plain = Monitor()(data, **options)
    with monkeypatch.context() as patch:
        patch.setattr("mlflow_conformal.sources.source.chunk_rows", lambda columns: chunk)
        shuffled = Monitor()(data.sample(frac=1, random_state=seed), **options)
    assert sum(totals(plain)) + plain.rows["held_back"] == len(data)
    assert [each.metrics for each in shuffled.windows] == [
        pytest.approx(each.metrics) for each in plain.windows
    ]


@pytest.mark.parametrize("stamp", ["h", "D"])
def test_coarse_times_tell_other_rows_from_the_same_rows_rounded(stamp):
    monitor = Monitor()
    first, second = (each.assign(ts=each["ts"].dt.floor(stamp)) for each in (rows(1), rows(1, seed=1)))
    counts = [
        totals(monitor(each, time="ts", as_of=day(0.999)))[0]
        for each in (first, first.round({"x": 2}), second)
    ]
    assert counts == [200, 200, 400]


def test_the_same_rows_in_another_order_are_not_counted_again():
    monitor, data = Monitor(), rows(1)
    monitor(data, window=100)
    with pytest.raises(mc.InputError, match="another order"):
        monitor(data.sample(frac=1, random_state=0), window=100)


def test_rows_mostly_without_a_time_are_not_green():
    data = rows(1, each=1_000)
    assert Monitor()(data.assign(ts=data["ts"][::20]), time="ts").status == "insufficient"
