"""Labels that come late, apart from their rows, or not at all."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from tests.support.in_memory import Monitor
from tests.support.monitored import FEATURES, conformal, day, firing, rows, states


def apart(data, delays):
    labels = data[["id", "y"]].assign(given=data["ts"] + pd.to_timedelta(delays, "D"))
    return data.drop(columns="y"), labels


def test_width_is_logged_at_closing_and_coverage_at_settling():
    monitor, data = Monitor(), rows(2)
    partly = data.assign(y=data["y"].mask(data.index % 2 == 0))
    early = monitor(partly, time="ts")
    assert (early.status, states(early), early.exit_code) == ("pending", ["pending"] * 2, 0)
    assert early.windows[0].metrics["rows/labelled"] == 100
    assert len(monitor.points()["width/mean"]) == 2
    assert "coverage/empirical" not in monitor.points()

    late = monitor(data, time="ts")
    assert {len(each) for each in monitor.points().values()} == {2}
    assert (late.status, late.windows[0].metrics["rows/labelled"]) == ("ok", 200)


def test_rows_that_come_between_closing_and_settling_are_counted_and_called_late():
    monitor, data = Monitor(), rows(1)
    monitor(data[:150].drop(columns="y"), time="ts")
    monitor(data, time="ts")
    counts = [
        [value for *_, value in monitor.points()[f"rows/{name}"]] for name in ("total", "late", "labelled")
    ]
    assert counts == [[150, 200], [50], [200]]


def test_labels_that_come_early_for_one_class_raise_nothing():
    monitor, data = Monitor(conformal("binary")), rows(6, task="binary", each=400)
    hard = (data["x"] - data["z"] > 0) != data["y"]
    features, labels = apart(data, np.where(hard, 1, 25))
    options = {"time": "ts", "labels": labels, "id": "id", "label_time": "given"}
    early = monitor(features, as_of=day(10), **options)
    assert early.windows[0].metrics["coverage/empirical"] < 0.6
    assert (early.status, firing(early)) == ("pending", [])
    assert monitor(features, as_of=day(32), **options).status == "ok"


def test_too_few_labels_is_insufficient_and_overdue_until_labels_return():
    monitor, data = Monitor(), rows(4)
    data.loc[205:599, "y"] = np.nan
    options = {"time": "ts", "label_delay": "1d"}
    result = monitor(data, as_of=day(4) - pd.Timedelta(seconds=1), **options)
    assert states(result) == ["ok", "insufficient", "pending", "pending"]
    assert firing(result) == ["labels_overdue"]
    assert result.alerts[0].since == day(1).isoformat()

    result = monitor(data, as_of=day(5), **options)
    assert (states(result)[2:], result.status) == (["insufficient", "ok"], "ok")
    assert [alert.state for alert in result.alerts] == ["resolved"]
    assert "coverage/empirical" not in result.windows[2].metrics


def test_a_latest_window_without_labels_is_never_green():
    monitor, data = Monitor(), rows(3)
    data.loc[400:, "y"] = np.nan
    assert monitor(data, time="ts").status == "pending"
    assert monitor(data, time="ts", label_delay="1d", min_label_share=0).status == "insufficient"
    assert monitor(data[:0], time="ts", stream="empty").status == "insufficient"


def test_a_series_that_stands_still_stops_being_green():
    monitor, data = Monitor(), rows(2)
    assert [monitor(data, time="ts", as_of=day(today)).status for today in (2, 4, 6)] == [
        "ok",
        "ok",
        "insufficient",
    ]


def test_a_window_without_labels_blocks_no_alarm():
    data = rows(3, noise=2)
    data.loc[200:399, "y"] = np.nan
    result = Monitor()(data, time="ts")
    assert (states(result), firing(result)) == (["under", "pending", "under"], ["coverage_under"])


def test_a_pending_window_outside_the_input_is_not_settled_without_its_labels():
    monitor, data = Monitor(), rows(4)
    features, labels = apart(data, 1)
    options = {"time": "ts", "labels": labels, "id": "id", "label_time": "given", "label_delay": "2d"}
    monitor(features[:200], as_of=day(1), **options)
    result = monitor(features[600:], as_of=day(4), **options)
    assert firing(result) == ["labels_overdue"]
    assert any("only while the input holds the rows" in note for note in result.notes)
    assert states(monitor(features, as_of=day(5), **options)) == ["ok"] * 4


def test_labels_seen_earlier_are_not_lost_to_an_input_that_lacks_them():
    monitor, data = Monitor(), rows(1)
    features, labels = apart(data, 0)
    monitor(features, time="ts", labels=labels[:150], id="id")
    assert (
        monitor(features, time="ts", labels=labels[:100], id="id").windows[0].metrics["rows/labelled"] == 150
    )
    with pytest.raises(mc.InputError, match=r"3 March 2025 they saw 200 rows with 150 labels.*--ledger"):
        monitor(features, time="ts", labels=labels[150:], id="id")


def test_a_repeated_label_counts_once_and_a_conflict_names_its_id():
    monitor = Monitor()
    features, labels = apart(rows(1), 0)
    repeated = monitor(features, labels=pd.concat([labels, labels[:9]]), id="id")
    assert repeated.windows[0].metrics["rows/labelled"] == 200

    both = pd.concat([labels, labels[17:18].assign(y=99.0, given=day(5))])
    with pytest.raises(mc.InputError, match=r"id '17' has .*--label-time"):
        monitor(features, labels=both, id="id")
    ordered = monitor(features, labels=both, id="id", label_time="given", stream="ordered")
    assert ordered.windows[0].metrics["scores/rmse"] > 5


def test_long_ids_stay_distinct_and_a_blank_joins_nothing(tmp_path):
    (tmp_path / "rows.csv").write_text("id,x,z\n9007199254740993,0,0\n9007199254740992,0,0\n,0,0\n")
    (tmp_path / "labels.csv").write_text("id,y\n9007199254740993,0\n9007199254740992,50\n,0\n")
    metrics = Monitor()(tmp_path / "rows.csv", labels=tmp_path / "labels.csv", id="id").windows[0].metrics
    assert (metrics["rows/total"], metrics["rows/labelled"], metrics["coverage/empirical"]) == (3, 2, 0.5)


def test_an_unknown_label_is_a_named_miss_and_no_known_label_is_an_error():
    monitor, data = Monitor(conformal("multiclass")), rows(1, task="multiclass")
    data.loc[:2, "y"] = "z"
    result = monitor(data)
    assert result.windows[0].metrics["rows/unknown_label"] == 3
    assert any("'z'" in note for note in result.notes)
    with pytest.raises(mc.InputError, match="No label matches"):
        monitor(data.assign(y="z"))


def test_a_growing_file_without_times_takes_late_labels():
    monitor, data = Monitor(), rows(3, noise=2)
    for end in (200, 400, 600):
        result = monitor(data[:end].assign(y=data["y"][: end - 200]))
    assert (states(result), result.status) == (["under", "under", "pending"], "alert")


def test_a_rare_slow_class_keeps_a_window_pending_past_nine_labels_in_ten():
    held, data = (each.assign(y=each["y"] > 2.6) for each in (rows(20, seed=5), rows(3, each=600)))
    base = LogisticRegression().fit(held[FEATURES], held["y"])
    monitor = Monitor(mc.calibrate(base, held[FEATURES], held["y"]))
    assert 0.03 < data["y"].mean() < 0.1
    early = monitor(data.assign(y=data["y"].astype("boolean").mask(data["y"])), time="ts")
    assert (states(early), firing(early)) == (["pending"] * 3, [])
    assert monitor(data[:-1].assign(y=data["y"][20:]), time="ts", stream="b").status == "ok"


def test_an_outage_of_one_classs_labels_is_overdue_and_no_fall_in_coverage():
    held, data = (each.assign(y=each["y"] > 1.8) for each in (rows(20, seed=5), rows(4, each=600)))
    monitor = Monitor(
        mc.calibrate(LogisticRegression().fit(held[FEATURES], held["y"]), held[FEATURES], held["y"])
    )
    job = partial(monitor, time="ts", label_delay="3d", as_of=day(8))
    outage = job(data.assign(y=data["y"].astype("boolean").where(data["y"])))
    assert (states(outage), firing(outage)) == (["pending"] * 4, ["labels_overdue"])
    assert any("4 windows wait for the labels of a class" in note for note in outage.notes)
    mended = job(data)
    assert (states(mended), mended.status) == (["ok"] * 4, "ok")

    audited = job(data.assign(y=data["y"].astype("boolean").where(data["id"] % 5 == 0)), stream="sample")
    assert states(audited) == ["ok"] * 4
    # Rows that appear only with their label: at first the quick class alone, and then a real change of mix.
    assert states(job(data[data["y"]], stream="joined", as_of=day(4)))[-2:] == ["pending"] * 2
    most = data[data["y"] | (data["id"] % 3 == 0)]
    assert states(job(most, stream="joined", as_of=day(4)))[-2:] == ["pending"] * 2
    assert states(job(data, stream="joined", as_of=day(4)))[-2:] != ["pending"] * 2
    assert states(job(data[data["y"]], stream="changed")) == ["under"] * 4


def test_labels_for_old_rows_do_not_keep_a_dead_feed_green():
    monitor, (features, labels) = Monitor(), apart(rows(8), 8)
    job = partial(monitor, features, time="ts", labels=labels, id="id", label_time="given", label_delay="9d")
    job(as_of=day(7))
    assert [job(as_of=day(today)).status for today in (8, 10, 11, 12)] == [
        "pending",
        "ok",
        "ok",
        "insufficient",
    ]


def test_a_folder_that_has_no_labels_yet_is_waited_for_within_a_delay(tmp_path):
    (tmp_path / "labels").mkdir()
    job = partial(Monitor(), rows(2).drop(columns="y"), time="ts", labels=tmp_path / "labels", id="id")
    with pytest.raises(mc.InputError, match="holds no CSV"):
        job()
    assert job(label_delay="3d", as_of=day(2)).status == "pending"
    assert firing(job(label_delay="3d", as_of=day(6))) == ["labels_overdue"]


@pytest.mark.parametrize("delay", [None, "2d"])
def test_a_folder_takes_in_the_labels_that_come_after_a_window_has_settled(tmp_path, delay):
    data = rows(9)
    slow = (data["id"] % 12 == 0) & (data["ts"] < day(3))
    data.loc[slow, "y"] += 9
    data.drop(columns="y").to_parquet(tmp_path / "a.parquet")
    job = partial(Monitor(), tmp_path, time="ts", id="id", label_delay=delay)
    job(labels=data.loc[~slow, ["id", "y"]], as_of=day(11))
    late, whole = (job(labels=data[["id", "y"]], as_of=day(12), stream=name) for name in ("default", "one"))
    assert [each.metrics for each in late.windows] == [each.metrics for each in whole.windows]
    assert len(job(labels=data[["id", "y"]], as_of=day(12)).windows) == 2


def with_a_small_segment(days, **settings):
    data = rows(days, each=1500, **settings)
    return data.assign(region=data["region"].mask((data["region"] == "EU") & (data["id"] % 7 > 0), "US"))


@pytest.mark.parametrize("options", [{}, {"label_delay": "1d"}, {"weight": "w"}])
@pytest.mark.parametrize("fall", [0, 5])
def test_a_segment_whose_labels_are_slow_is_judged_when_they_come(options, fall):
    data = with_a_small_segment(12).assign(w=lambda each: 1 + each["id"] % 2)
    data.loc[(data["region"] == "EU") & (data["id"] % 5 == 0), "y"] += fall
    job = partial(Monitor(), time="ts", segment="region", **options)
    for today in range(3, 16, 3):
        seen = data[data["ts"] < day(today)]
        slow = (seen["region"] == "EU") & (seen["ts"] >= day(today - 3))
        result = job(seen.assign(y=seen["y"].mask(slow)), as_of=day(today))
    assert [each.segment for each in result.alerts] == [("region", "EU")] * bool(fall)


def test_a_segment_without_labels_is_named_and_holds_back_no_alert():
    def job(data):
        unlabelled = data.assign(y=data["y"].mask(data["region"] == "EU"))
        return Monitor()(unlabelled, time="ts", segment="region", as_of=day(3))

    healthy = job(with_a_small_segment(3))
    assert not healthy.alerts and "Few or no labelled rows are from region=EU." in healthy.message
    assert firing(job(with_a_small_segment(3, noise=2))) == ["coverage_under"]
