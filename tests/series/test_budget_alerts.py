"""The budget in a monitor: what it logs and says, and how a series without one gets it."""

from dataclasses import replace

import pandas as pd
import pytest

from mlflow_conformal.stats import coverage_alarm
from mlflow_conformal.stats.alarms.budget import Budget
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, firing, rows, states, swinging

SHORT = pd.concat([rows(1, first=n, noise=(0.95, 1.6)[n % 2]) for n in range(40)])


def last_28(result):
    windows = [each.metrics for each in result.windows[-28:] if each.state != "excluded"]
    return sum(each["coverage/empirical"] for each in windows) / len(windows)


def test_a_month_that_falls_short_is_one_alert_that_a_person_can_check():
    monitor = Monitor(swinging())
    result = monitor(SHORT, time="ts")
    [alert] = result.alerts
    assert (result.status, result.exit_code, alert.kind, alert.severity) == (
        "alert",
        3,
        "coverage_under",
        "warning",
    )
    assert f"The last 28 days covered {last_28(result):.1%}, and the limit is 85.0%." in alert.message
    assert monitor.logged("budget/coverage")[-1] == pytest.approx(last_28(result))
    past = [each.metrics["budget/coverage"] < each.metrics["budget/limit"] for each in result.windows]
    assert states(result).index("under") == past.index(True)


def test_the_alarm_on_counts_gives_the_monitors_states():
    result = Monitor()(pd.concat([rows(10), rows(5, first=10, noise=2), rows(35, first=15)]), time="ts")
    covered = [round(200 * each.metrics["coverage/empirical"]) for each in result.windows]
    assert coverage_alarm(
        covered, [200] * 50, alpha=0.1, n_calibration=conformal().spec.reference.size
    ) == states(result)
    assert states(result)[-1] == "ok" and states(result)[30] == "under"


def test_excluded_days_do_not_count():
    data = pd.concat([rows(20), rows(5, first=20, noise=9), rows(10, first=25)])
    result = Monitor()(data, time="ts", exclude="2025-03-23..2025-03-27")
    assert not result.alerts
    assert result.windows[-1].metrics["budget/coverage"] == pytest.approx(last_28(result))


def test_a_corrected_series_is_judged_as_served():
    result = Monitor()(rows(60, noise=1.3), time="ts", adapt=True)
    assert result.windows[-1].metrics["budget/coverage"] == pytest.approx(0.9, abs=0.01)
    assert "coverage_under" not in firing(result)


def test_a_series_that_was_stored_without_a_budget_gets_it_from_its_windows():
    monitor = Monitor(swinging())
    expected = monitor(SHORT, time="ts").alerts[0].message.split(". ")[1]
    stream = monitor.streams["default"]
    alarms = stream.state.alarm_state
    alarms = replace(alarms, coverage=replace(alarms.coverage, budget=Budget()))
    stream.state = replace(stream.state, alarm_state=alarms, recent_coverage=None, alert_records=())
    result = monitor(SHORT[-200:], time="ts")
    assert result.status == "alert" and expected in result.alerts[0].message
