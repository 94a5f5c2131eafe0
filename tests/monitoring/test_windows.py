"""Each row is in one window, and each window is recorded once."""

import json

import mlflow
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss

import mlflow_conformal as mc
from tests.support.monitored import FEATURES, conformal, day, points, register, rows, states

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
    both = mc.evaluate(model, data[FEATURES][:400], data["y"][:400]).metrics["coverage/empirical"]
    expected |= {"budget/coverage": both, "budget/limit": 0.2}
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


def test_late_rows_and_corrections_revise_their_windows_and_restating_starts_a_new_run():
    uri, data = register(), rows(3)
    first = mc.monitor(uri, data.drop(index=range(10, 15)), time="ts")
    data.loc[[300, 301], "y"] = 99.0

    late = mc.monitor(uri, data, time="ts")
    assert "2 windows were revised" in late.notes[0] and logged(late) == [195, 200, 200, 200]
    assert mc.history(uri)["rows/total"].tolist() == [200] * 3
    before = points(first.run_id)
    assert mc.monitor(uri, data[10:15], time="ts").windows[0] == late.windows[0]
    assert points(first.run_id) == before
    with pytest.raises(mc.InputError, match=r"lacks 50% of the 200 from 2025-03-03 00:00.*--ledger"):
        mc.monitor(uri, data[::2], time="ts", restate=True)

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


def test_a_growing_file_without_times_counts_each_row_once():
    uri, data = register(), rows(3)
    for end in (200, 450, 450, 600):
        result = mc.monitor(uri, data[:end])
    assert logged(result) == [200, 250, 150]


def test_too_long_a_span_is_refused_and_nothing_is_written():
    uri, data = register(), rows(1)
    data.loc[[3, 4], "ts"] = pd.to_datetime(["2022-01-01", "2023-07-01"], utc=True)
    with pytest.raises(mc.InputError, match=r"20,000 windows.*2022-01-01"):
        mc.monitor(uri, data, time="ts", window="1h")
    assert [each.name for each in mlflow.search_experiments()] == ["Default"]
    assert sum(totals(mc.monitor(uri, data, time="ts", window="1h", since="2025-01-01"))) == 198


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


def test_rows_multiplied_by_a_join_are_named_and_pass_no_gate():
    uri, data = register(), pd.concat([rows(1, each=100, noise=0.8)] * 20)
    assert any("repeat about 20" in note for note in mc.monitor(uri, data, time="ts").notes)
    decision = mc.gate(uri, data)
    assert [check.name for check in decision.checks if check.decision != "pass"] == ["repeats"]
    assert not decision.promoted


def test_a_restatement_since_a_date_keeps_the_other_windows_and_says_if_it_has_fewer_rows():
    uri, data = register(), rows(3)
    mc.monitor(uri, data, time="ts")
    result = mc.monitor(uri, data[:550], time="ts", restate=True, since="2025-03-05")
    logged = mlflow.MlflowClient().get_metric_history(result.run_id, "rows/total")
    assert sorted((each.step, each.value) for each in logged) == [(0, 200), (1, 200), (2, 150)]
    assert "2 windows that the input lacks came over from the old series." in result.notes
    assert "The restated series has 550 rows, and the old one had 600." in result.notes
