"""The coverage budget against values worked by hand, and on real streams."""

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal.stats import conformal_quantile, coverage_alarm
from mlflow_conformal.stats.alarms.budget import AlarmSettings, Budget, watch_budget
from tests.support.alarm_streams import DEFAULTS, promise
from tests.support.components import real_data


def budgets(covered, rows=500, *, reference=None, settings=DEFAULTS, length=1.0):
    budget, found = Budget(), []
    for step, hits in enumerate(covered):
        budget = watch_budget(budget, (step, rows, hits), reference or promise(), settings, length)
        found.append(budget)
    return found


def changes(found):
    severities = [None, *(each.severity for each in found)]
    return {step: now for step, now in enumerate(severities[1:]) if now != severities[step]}


def test_it_warns_past_5_points_turns_critical_past_10_and_ends_within_half_of_5():
    # A day at 79% takes 11 / 28 of a point: 13 such days pass 5 points and 26 pass 10, and 6 are within 2.5.
    found = budgets([450] * 40 + [395] * 40 + [450] * 40)
    assert changes(found) == {40 + 12: "warning", 40 + 25: "critical", 80 + 21: None}
    assert (found[52].coverage, found[52].limit) == (pytest.approx(0.9 - 13 * 0.11 / 28), 0.85)


def test_coverage_at_the_limit_raises_nothing():
    assert not changes(budgets([425] * 60))
    assert changes(budgets([425] * 59 + [424])) == {59: "warning"}


def test_in_the_first_28_days_those_to_come_count_as_on_target():
    found = budgets([375] * 10)
    assert changes(found) == {9: "warning"}
    assert (found[6].coverage, found[6].limit, found[6].steps) == (0.75, 0.7, 7)


@pytest.mark.parametrize(
    ("rows", "n", "tolerance", "limit"),
    [
        (10, 2000, None, 0.85),
        (5, 2000, None, 0.9 - 0.75 * (1 / 140 + 1 / 2000) ** 0.5),
        (500, 100, None, 0.9 - 0.75 * (1 / 14_000 + 1 / 100) ** 0.5),
        (500, 2000, 0.08, 0.82),
    ],
)
def test_luck_and_the_tolerance_lower_the_limit(rows, n, tolerance, limit):
    found = budgets([rows] * 28, rows, reference=promise(n), settings=AlarmSettings(tolerance=tolerance))
    assert found[-1].limit == pytest.approx(limit)


@pytest.mark.parametrize(
    ("length", "windows", "kept"), [(1 / 96, 2688, 672), (7, 4, 4), (10, 3, 3), (30.4, 1, 1)]
)
def test_it_holds_the_windows_that_overlap_28_days_in_bounded_space(length, windows, kept):
    last = budgets([0] * 4 + [90] * windows, 100, length=length)[-1]
    assert (last.rows, last.coverage, len(last.windows)) == (100 * windows, 0.9, kept)


@pytest.mark.parametrize(("stream", "first", "most_alerts"), [("turbine", 69, 6), ("metro", 125, 3)])
def test_no_day_of_a_real_stream_is_ok_while_its_last_28_are_past_the_limit(stream, first, most_alerts):
    scores = pd.read_parquet(real_data("stream_scores.parquet")).query("stream == @stream")
    held, live = scores["score"][scores["day"] < 0], scores[scores["day"] >= 0]
    hits = (live["score"] <= conformal_quantile(held, alpha=0.1)).groupby(live["day"])
    daily = hits.agg(["sum", "size"]).reindex(range(live["day"].max() + 1), fill_value=0)
    states = np.array(coverage_alarm(daily["sum"], daily["size"], alpha=0.1, n_calibration=len(held)))
    month = daily.rolling(28).sum()
    limit = 0.9 - 0.3 * np.maximum(1 / 6, 2.5 * np.sqrt(1 / month["size"] + 1 / len(held)))
    past = (month["sum"] / month["size"] < limit) & (daily["size"] > 0)
    assert past.any() and set(states[past]) == {"under"}
    starts = np.flatnonzero(np.diff(states == "under", prepend=False) & (states == "under"))
    assert len(starts) <= most_alerts and starts[0] <= first
