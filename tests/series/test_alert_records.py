"""When alerts fire and end, and what a channel hears of it."""

import numpy as np
import pandas as pd
import pytest

from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, firing, rows, states, swinging


def heard(monitor):
    return [(each.kind, each.state) for each in monitor.heard]


def test_a_backfill_sends_only_what_is_true_now():
    spells = [rows(3, noise=2), rows(30, first=3), rows(3, first=33, noise=2), rows(30, first=36)]
    monitor = Monitor()
    data = pd.concat([*spells, rows(3, first=66, noise=2)])
    result = monitor(data, time="ts")
    assert [alert.state for alert in result.alerts] == ["firing", "resolved", "resolved"]
    assert len({alert.id for alert in result.alerts}) == 3
    assert heard(monitor) == [("coverage_under", "firing")]


def test_too_much_coverage_is_a_warning():
    result = Monitor()(rows(4, noise=0.3), time="ts", fail_on="critical")
    assert (firing(result), states(result)[-1], result.exit_code) == (["coverage_over"], "over", 0)


@pytest.mark.parametrize("spread", [0.2, 4])
def test_width_drift_needs_no_labels(spread):
    data = rows(6, task="binary", spread=spread).drop(columns="y")
    result = Monitor(conformal("binary"))(data, time="ts")
    assert (firing(result), result.status, set(states(result))) == (["width_drift"], "alert", {"pending"})


def test_worse_probabilities_raise_calibration_drift_and_fail_on_chooses_the_exit_code():
    monitor, data = Monitor(conformal("binary")), rows(6, task="binary", noise=4)
    assert "calibration_drift" in firing(monitor(data, time="ts"))
    choices = ["calibration_drift", "stale_data,width_drift", "none"]
    assert [monitor(data, time="ts", fail_on=each).exit_code for each in choices] == [3, 0, 0]


def test_a_fall_in_one_segment_is_named():
    data = rows(12, each=600)
    europe = data["region"] == "EU"
    data["y"] = data["x"] - data["z"] + np.where(europe, 1.45, 0.8) * (data["y"] - data["x"] + data["z"])
    result = Monitor()(data, time="ts", segment="Region")
    assert [alert.segment for alert in result.alerts] == [("region", "EU")]
    assert "coverage for region=EU is " in result.message
    assert result.coverage_by["segment"]["region"]["EU"]["labelled"] == europe.sum()
    assert "segment region/EU" in result.windows[0].metrics


def test_a_month_past_the_budget_is_a_warning_and_a_lasting_fall_is_critical():
    model = swinging()
    everyone, on_call = Monitor(model), Monitor(model, min_severity="critical")

    def feed(data):
        for monitor in (everyone, on_call):
            monitor(data, time="ts")

    feed(pd.concat([rows(1, first=14 + n, noise=(0.95, 1.6)[n % 2]) for n in range(28)]))
    assert ([each.severity for each in everyone.heard], on_call.heard) == (["warning"], [])
    feed(rows(25, first=42, noise=1.6))
    assert [each.severity for each in everyone.heard] == ["warning", "critical"]
    assert everyone.heard[0].id == everyone.heard[1].id
    assert [each.severity for each in on_call.heard] == ["critical"]


def test_silence_fires_once_and_only_new_rows_end_it():
    monitor, data = Monitor(), rows(2)

    def check(data, today, silence="2d"):
        return firing(monitor(data, time="ts", as_of=day(today), max_silence=silence))

    assert check(data, 3) == []
    assert check(data, 5) == check(data[:0], 6) == check(data, 3) == check(data, 7, None) == ["stale_data"]
    assert check(rows(1, first=7), 8) == []
    assert heard(monitor) == [("stale_data", "firing"), ("stale_data", "resolved")]


@pytest.mark.parametrize(("past", "present", "status"), [(1, 2, "alert"), (2, 1, "ok")])
def test_a_backfill_behind_the_present_neither_raises_nor_resolves(past, present, status):
    monitor = Monitor()
    live = rows(4, first=40, noise=present)
    monitor(live, time="ts")
    told = len(monitor.heard)
    result = monitor(pd.concat([rows(5, noise=past), live]), time="ts")
    assert (result.status, len(monitor.heard)) == (status, told)
    assert states(result)[:5] == ["ok" if past == 1 else "under"] * 5


def test_a_corrected_copy_of_a_whole_input_adds_no_evidence():
    monitor, data = Monitor(), rows(1, each=150, noise=1.25)
    for row in range(6):
        data.loc[row, "y"] += 0.01
        result = monitor(data)
    assert result.windows[0].metrics["coverage/empirical"] < 0.84
    assert (result.windows[0].step, firing(result)) == (5, [])
    assert "nearly repeats" in result.notes[0]


def test_rows_that_fill_no_window_yet_are_not_silence():
    monitor, data = Monitor(), rows(9)
    for today in (5, 7, 9):
        result = monitor(data, time="ts", window=1000, as_of=day(today), max_silence="1d")
    assert (result.status, result.rows["held_back"]) == ("ok", 800)


def test_naming_the_target_as_a_segment_alerts_on_classes():
    monitor, data = Monitor(conformal("binary")), rows(15, task="binary", each=600)
    margin = data["x"] - data["z"]
    hard, easy = data[data["y"] & (margin < 0)], data[~data["y"] & (margin > 0)]
    data = pd.concat([data.drop(easy.index), hard])
    assert [alert.segment for alert in monitor(data, time="ts").alerts if alert.segment] == []
    by_class = monitor(data, time="ts", segment="y", stream="classes")
    assert [alert.segment for alert in by_class.alerts if alert.segment] == [("y", "True")]


def test_a_fault_that_was_mended_before_its_labels_came_is_still_blamed_on_the_pipeline():
    broken, mended = (
        rows(2, first=2, each=500).eval("x = x * 1000"),
        rows(5, first=4, each=500).assign(y=np.nan),
    )
    result = Monitor()(pd.concat([rows(2), broken, mended]), time="ts", as_of=day(9), label_delay="6d")
    assert result.advice.cause == "fix_pipeline"


def test_a_segment_s_alert_that_merges_into_the_overall_one_claims_no_recovery():
    monitor, data = Monitor(), rows(12, each=600)
    noise = np.where(data["region"] == "EU", 1.45, 0.8)
    data["y"] = data["x"] - data["z"] + noise * (data["y"] - data["x"] + data["z"])
    monitor(data, time="ts", segment="region")
    monitor(rows(12, first=12, each=600, noise=4), time="ts", segment="region")
    [ended] = [each for each in monitor.heard if each.state == "resolved"]
    assert "the alert for region=EU has merged into the alert on all rows" in ended.message


def test_a_segment_s_alert_says_so_when_it_ends_for_want_of_rows():
    monitor, data, later = Monitor(), rows(12, each=600), rows(31, first=12, each=60)
    noise = np.where(data["region"] == "EU", 1.45, 0.8)
    data["y"] = data["x"] - data["z"] + noise * (data["y"] - data["x"] + data["z"])
    monitor(data, time="ts", segment="region")
    monitor(later[later["region"] != "EU"], time="ts", segment="region")
    assert "region=EU ends because that group no longer has labelled rows" in monitor.heard[-1].message


def test_rows_with_a_blank_segment_get_a_note():
    data = rows(2)
    assert not any("no value in" in note for note in Monitor()(data, time="ts", segment="region").notes)
    data.loc[:29, "region"] = None
    notes = Monitor()(data, time="ts", segment="region").notes
    assert any(note.startswith("30 rows have no value in 'region'.") for note in notes)
