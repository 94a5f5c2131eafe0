"""A log of what an alias served is not charged to the version that has just taken the alias."""

import mlflow
import pandas as pd
import pytest

import mlflow_conformal as mc
from tests.support.monitored import conformal, day, points, register, rows

pytestmark = pytest.mark.usefixtures("store")
TODAY = (pd.Timestamp.now(tz="UTC") - day(0)).days


def served(days, first, noise):
    data = rows(days, first=first, noise=noise)
    return conformal().predict(data).join(data[["ts", "y"]])


def promote():
    assert mc.gate(register(), rows(10, seed=7), compare=False).promoted


def monitor(log, **options):
    return mc.monitor("models:/m@champion", log, time="ts", **options)


def test_rows_between_the_last_job_and_a_promotion_are_the_old_versions():
    promote()
    log = pd.concat([served(4, TODAY - 3, noise=3), served(3, TODAY + 1, noise=0.95)])
    assert monitor(log, as_of=day(TODAY - 1)).status == "alert"
    promote()
    result = monitor(log, as_of=day(TODAY + 4))
    assert (result.model, result.status, result.alerts) == ("models:/m/2", "ok", ())
    # The clock may have passed midnight since the module was loaded.
    assert result.windows[0].start in (day(TODAY + 1), day(TODAY + 2))
    assert result.rows["other_version"] == len(log) - 200 * len(result.windows)
    for options in ({}, {"restate": True}, {"since": day(TODAY - 3)}, {"stream": "another"}):
        assert monitor(log, as_of=day(TODAY + 4), **options).windows == result.windows
    assert monitor(log[log["ts"] < day(TODAY)], stream="counted", window=100).windows == ()


def test_a_rollback_keeps_a_versions_own_earlier_rows_and_the_rest_still_show_life():
    promote()
    log = served(6, TODAY - 3, noise=1)
    unlabelled = log.assign(y=float("nan"))
    options = {"label_delay": "1d", "max_silence": "3h", "window": "1d", "as_of": day(TODAY + 1)}
    assert monitor(unlabelled, label_delay="9d", as_of=day(TODAY - 1)).status == "pending"
    promote()
    assert monitor(log, **options).alerts == ()
    mc.rollback("m")
    result = monitor(log, **{**options, "as_of": day(TODAY + 3)})
    assert (result.model, result.alerts) == ("models:/m/1", ())
    assert [window.state for window in result.windows[:2]] == ["ok", "ok"]


def test_a_time_of_switch_within_a_window_leaves_that_window_out():
    log = pd.concat([served(2, 0, noise=3), served(1, 2, noise=1)])
    result = mc.monitor(register(), log, time="ts", since=day(1.99))
    assert (result.status, [window.start for window in result.windows]) == ("ok", [day(2)])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_replay_of_the_past_goes_on_after_the_last_row_recorded(by_hand):
    promote()
    log = pd.concat([served(2, 0, noise=3), served(2, 2, noise=1)])
    assert monitor(log[log["ts"] < day(2)]).status == "alert"
    if by_hand:
        mlflow.MlflowClient().set_registered_model_alias("m", "champion", register()[-1])
    else:
        promote()
    result = monitor(log)
    for each in (result, monitor(log, restate=True), monitor(log, stream="another")):
        assert (each.status, [window.start for window in each.windows]) == ("ok", [day(2), day(3)])


@pytest.mark.parametrize("kept", [{}, {"ledger": "kept"}])
def test_an_earlier_holders_windows_settle_when_their_labels_come(kept):
    promote()
    old, new = rows(2, first=TODAY - 3, noise=3), rows(1, first=TODAY + 2)
    options = {"id": "id", "label_delay": "5d", **kept}
    first = monitor(old.drop(columns="y"), labels=old[["id", "y"]][:1], as_of=day(TODAY - 1), **options)
    promote()
    data = (new if kept else pd.concat([old, new])).drop(columns="y")
    result = monitor(data, labels=pd.concat([old, new])[["id", "y"]], as_of=day(TODAY + 9), **options)
    assert any("m/1 held the alias before: 2 windows of it settled" in note for note in result.notes)
    covered = [value for *_, value in points(first.run_id)["coverage/empirical"]]
    said = conformal().predict(old)
    assert covered == pytest.approx(
        old["y"].between(said["lower"], said["upper"]).to_numpy().reshape(2, -1).mean(1)
    )
    assert not any("held the alias" in note for note in monitor(new, as_of=day(TODAY + 9), **options).notes)


@pytest.mark.parametrize("spelling", ["{}", "v{}", "models:/m/{}"])
def test_a_column_says_which_version_served_each_row(spelling):
    register(), register()
    log = pd.concat([served(2, 0, noise=3).assign(by=1), served(2, 0, noise=1).assign(by=2)])
    log["by"] = log["by"].map(spelling.format)
    for version, status in ((1, "alert"), (2, "ok")):
        result = mc.monitor(f"models:/m/{version}", log, time="ts", version_column="by")
        assert (result.status, result.rows["other_version"]) == (status, 400)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_version_owes_no_rows_for_the_time_in_which_another_held_its_alias(by_hand):
    promote()
    log = served(3, TODAY - 9, noise=1)
    assert monitor(log, as_of=day(TODAY - 6), max_silence="2d").status == "ok"
    promote()
    if by_hand:
        mlflow.MlflowClient().set_registered_model_alias("m", "champion", "1")
    else:
        mc.rollback("m")
    assert monitor(log, max_silence="2d").alerts == ()
    assert [each.kind for each in monitor(log, max_silence="2d", as_of=day(TODAY + 4)).alerts] == [
        "stale_data"
    ]
