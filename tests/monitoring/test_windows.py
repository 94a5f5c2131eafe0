"""Each row is in one window, and each window is recorded once."""

import json
from itertools import product

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss

import mlflow_conformal as mc
from tests.support.monitored import FEATURES, conformal, day, firing, points, register, rows, states

pytestmark = pytest.mark.usefixtures("store")


def totals(result):
    return [window.metrics["rows/total"] for window in result.windows]


def logged(result, name="rows/total"):
    return [value for _, _, value in points(result.run_id).get(name, [])]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_window_is_logged_with_the_figures_of_its_own_rows(task):
    model, data = conformal(task), rows(3, task=task)
    result = mc.monitor(register(model), data.sample(frac=1, random_state=0), time="ts", window="1d")

    assert (result.status, states(result), result.exit_code) == ("ok", ["ok"] * 3, 0)
    second, history = data[200:400], points(result.run_id)
    expected = mc.evaluate(model, second[FEATURES], second["y"]).metrics
    assert result.windows[1].metrics == pytest.approx(expected)
    assert {name: each[1][2] for name, each in history.items()} == pytest.approx(expected)
    assert [each[:2] for each in history["coverage/empirical"]] == [
        (step, day(step + 1).timestamp() * 1000) for step in range(3)
    ]
    if task == "binary":
        brier = brier_score_loss(second["y"], model.predict(second)["probability"])
        assert expected["calibration/brier"] == pytest.approx(brier)
    client = mlflow.MlflowClient()
    run = client.get_run(result.run_id)
    assert (run.info.status, run.data.params) == ("FINISHED", {})
    assert {"report.html", "coverage.png", "reliability.png"} <= {
        a.path for a in client.list_artifacts(result.run_id)
    }
    assert len(client.list_artifacts(result.run_id, "reliability")) == 3
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()


def test_the_same_and_overlapping_inputs_record_nothing_twice():
    uri, data = register(), rows(6)
    first = mc.monitor(uri, data[:800], time="ts")
    before = points(first.run_id)
    again = mc.monitor(uri, data[:800], time="ts")
    assert (again.run_id, again.new_windows, again.windows) == (first.run_id, 0, first.windows)
    assert points(first.run_id) == before

    later = mc.monitor(uri, data[500:], time="ts")
    assert (totals(later), later.new_windows, later.rows["late"]) == ([200] * 4, 2, 0)
    assert logged(later) == [200] * 6


def test_an_earlier_backfill_takes_earlier_steps():
    uri, data = register(), rows(4)
    mc.monitor(uri, data[400:], time="ts")
    result = mc.monitor(uri, data, time="ts")
    assert [step for step, _, _ in points(result.run_id)["rows/total"]] == [-2, -1, 0, 1]


def test_a_window_waits_for_its_end_and_rows_from_the_future_wait_too():
    result = mc.monitor(register(), rows(3), time="ts", as_of=day(1.5))
    assert (states(result), totals(result)) == (["ok", "pending"], [200, 101])
    assert (logged(result), result.rows["in_future"], result.status) == ([200], 299, "ok")


@pytest.mark.parametrize("days_in_file", [1, 3])
def test_daily_exports_fill_a_weekly_window_once(days_in_file):
    uri, data = register(), rows(8, each=50)
    for today in (1, 2, 3, 3, 4, 5, 6, 7, 8):
        export = data[(data["ts"] >= day(today - days_in_file)) & (data["ts"] < day(today))]
        result = mc.monitor(uri, export, time="ts", window="1w", as_of=day(today) - pd.Timedelta(seconds=1))
    whole = mc.evaluate(conformal(), data[FEATURES][:350], data["y"][:350]).metrics
    assert {name: each[0][2] for name, each in points(result.run_id).items()} == pytest.approx(whole)


def test_shards_of_an_open_window_add_and_a_rewritten_export_does_not():
    uri, data = register(), rows(1)
    for shard in (data[::2], data[1::2], data[1::2], data.round({"x": 3})):
        result = mc.monitor(uri, shard, time="ts", as_of=day(0.999))
    assert totals(result) == [200]


def test_late_rows_and_corrections_are_reported_and_restating_takes_them_in():
    uri, data = register(), rows(3)
    first = mc.monitor(uri, data.drop(index=range(10, 15)), time="ts")
    before = points(first.run_id)
    data.loc[[300, 301], "y"] = 99.0

    late = mc.monitor(uri, data, time="ts")
    assert (late.rows["late"], late.rows["relabelled"]) == (5, 2)
    assert "--restate" in late.notes[0]
    assert (points(first.run_id), late.windows) == (before, first.windows)
    assert mc.monitor(uri, data[10:15], time="ts").rows["late"] == 5

    restated, retried = (mc.monitor(uri, data, time="ts", restate=True) for _ in range(2))
    assert first.run_id != restated.run_id == retried.run_id == mc.monitor(uri, data, time="ts").run_id
    assert logged(restated) == [200] * 3
    assert mlflow.get_run(first.run_id).data.tags["conformal.superseded_by"] == restated.run_id


@pytest.mark.parametrize("change", [{"window": "1w"}, {"window": 100}, {"timezone": "Asia/Tokyo"}])
def test_a_stream_keeps_its_windows_unless_restated(change):
    uri, data = register(), rows(2)
    first = mc.monitor(uri, data, time="ts")
    with pytest.raises(mc.InputError, match="--restate"):
        mc.monitor(uri, data, time="ts", **change)
    assert mc.monitor(uri, data, time="ts", stream="other", **change).run_id != first.run_id
    assert mc.monitor(uri, data, time="ts", restate=True, **change).run_id != first.run_id


def test_a_short_last_window_is_held_back():
    data = rows(1, each=201).assign(x=0.0, z=0.0, y=0.0)
    data.loc[200, "y"] = 50.0
    result = mc.monitor(register(), data, window=100, tolerance=0.1)
    assert (totals(result), result.rows["held_back"], firing(result)) == ([100, 100], 1, [])


@pytest.mark.parametrize("time", [None, "ts"])
def test_windows_by_count_are_found_again_in_a_shifted_input(time):
    uri, data = register(), rows(3)
    mc.monitor(uri, data[:250], window=100, time=time)
    result = mc.monitor(uri, data[120:560], window=100, time=time)
    assert ([window.step for window in result.windows], result.rows["held_back"]) == ([1, 2, 3, 4], 60)
    covered = mc.evaluate(conformal(), data[FEATURES][:500], data["y"][:500]).metrics["coverage/empirical"]
    assert np.mean(logged(result, "coverage/empirical")) == pytest.approx(covered)


def test_a_whole_input_is_known_by_its_content():
    uri, data = register(conformal("binary")), rows(1, each=10_050, task="binary")
    flipped, edited = data.copy(), data.copy()
    flipped.loc[5, "y"] = not data.loc[5, "y"]
    edited.loc[10_000, "x"] += 1
    inputs = (data, data.sample(frac=1, random_state=1), flipped, edited, data)
    assert [mc.monitor(uri, each).windows[0].step for each in inputs] == [0, 0, 1, 2, 0]


def test_a_growing_file_without_times_counts_each_row_once():
    uri, data = register(), rows(3)
    for end in (200, 450, 450, 600):
        result = mc.monitor(uri, data[:end])
    assert logged(result) == [200, 250, 150]


def test_a_whole_input_takes_its_labels_later():
    uri, data = register(), rows(1)
    assert mc.monitor(uri, data.drop(columns="y")).status == "pending"
    assert mc.monitor(uri, data.assign(y=data["y"].mask(data.index < 10))).status == "ok"
    result = mc.monitor(uri, data)
    assert (logged(result, "rows/labelled"), result.rows["relabelled"]) == ([190], 10)


def test_rows_without_a_time_are_counted():
    data = rows(1)
    data.loc[:6, "ts"] = pd.NaT
    result = mc.monitor(register(), data, time="ts")
    assert (totals(result), result.rows["without_time"]) == ([193], 7)


def test_a_stray_time_is_refused_and_nothing_is_written():
    uri, data = register(), rows(1)
    data.loc[3, "ts"] = pd.Timestamp(0, tz="UTC")
    with pytest.raises(mc.InputError, match=r"20,000 windows.*1970-01-01"):
        mc.monitor(uri, data, time="ts", window="1h")
    assert [each.name for each in mlflow.search_experiments()] == ["Default"]
    assert sum(totals(mc.monitor(uri, data, time="ts", window="1h", since="2025-01-01"))) == 199


def test_a_placeholder_in_the_year_one_is_refused():
    uri, data = register(), rows(1).astype({"ts": str})
    data.loc[3, "ts"] = "0001-01-01 00:00:00+00:00"
    for window, zone in product(["1h", "1d", "2w", "1mo"], ["UTC", "Asia/Tokyo", "America/New_York"]):
        with pytest.raises(mc.InputError, match="--since TIME"):
            mc.monitor(uri, data, time="ts", window=window, timezone=zone)


def test_a_folder_is_read_from_the_windows_still_open(tmp_path):
    uri, data = register(), rows(9)
    (tmp_path / "log").mkdir()
    data[:1_600].to_parquet(tmp_path / "log" / "a.parquet")
    mc.monitor(uri, tmp_path / "log", time="ts")
    data[1_600:].to_parquet(tmp_path / "log" / "b.parquet")
    result = mc.monitor(uri, tmp_path / "log", time="ts")
    assert [window.step for window in result.windows] == [6, 7, 8]
    assert any("were not read" in note for note in result.notes)
    assert len(mc.monitor(uri, tmp_path / "log", time="ts", since="all").windows) == 9


@pytest.fixture
def registered():
    return register()


@settings(derandomize=True, max_examples=6, deadline=None, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 10**6), chunk=st.integers(30, 400), window=st.sampled_from(["6h", "1d", 70]))
def test_each_row_is_in_one_window_in_any_order_or_chunking(registered, monkeypatch, seed, chunk, window):
    data, options = rows(2, seed=seed), {"time": "ts", "window": window, "timezone": "Asia/Kolkata"}
    stream = f"{seed}-{chunk}-{window}"
    plain = mc.monitor(registered, data, stream=stream, **options)
    with monkeypatch.context() as patch:
        patch.setattr("mlflow_conformal.sources.source.chunk_rows", lambda columns: chunk)
        shuffled = mc.monitor(
            registered, data.sample(frac=1, random_state=seed), stream=f"{stream}b", **options
        )
    assert sum(totals(plain)) + plain.rows["held_back"] == len(data)
    assert [each.metrics for each in shuffled.windows] == [
        pytest.approx(each.metrics) for each in plain.windows
    ]


@pytest.mark.parametrize("stamp", ["h", "D"])
def test_coarse_times_tell_other_rows_from_the_same_rows_rounded(stamp):
    uri = register()
    first, second = (each.assign(ts=each["ts"].dt.floor(stamp)) for each in (rows(1), rows(1, seed=1)))
    counts = [
        totals(mc.monitor(uri, each, time="ts", as_of=day(0.999)))[0]
        for each in (first, first.round({"x": 2}), second)
    ]
    assert counts == [200, 200, 400]


def test_the_same_rows_in_another_order_are_not_counted_again():
    uri, data = register(), rows(1)
    mc.monitor(uri, data, window=100)
    with pytest.raises(mc.InputError, match="another order"):
        mc.monitor(uri, data.sample(frac=1, random_state=0), window=100)


def test_rows_mostly_without_a_time_are_not_green():
    data = rows(1, each=1_000)
    assert mc.monitor(register(), data.assign(ts=data["ts"][::20]), time="ts").status == "insufficient"


def test_rows_multiplied_by_a_join_are_named_and_pass_no_gate():
    uri, data = register(), pd.concat([rows(1, each=100, noise=0.8)] * 20)
    assert any("repeat about 20" in note for note in mc.monitor(uri, data, time="ts").notes)
    decision = mc.gate(uri, data)
    assert [check.name for check in decision.checks if check.decision != "pass"] == ["repeats"]
    assert not decision.promoted
