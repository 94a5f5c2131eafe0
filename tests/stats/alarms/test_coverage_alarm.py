import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta

from mlflow_conformal import InputError
from mlflow_conformal.stats import coverage_alarm
from mlflow_conformal.stats.alarms.budget import AlarmSettings, healthy_band
from tests.support.alarm_streams import DEFAULTS, counted, delay, follow, promise, spells


def states(covered, rows=500, **keywords):
    labelled = np.broadcast_to(rows, len(covered))
    return coverage_alarm(covered, labelled, **{"alpha": 0.1, "n_calibration": 2000, **keywords})


def test_the_band_is_the_wider_of_tolerance_and_calibration_luck():
    assert healthy_band(promise(20_000), DEFAULTS) == (0.88, 0.92)
    assert healthy_band(promise(500), DEFAULTS) == pytest.approx(beta.ppf([0.0125, 0.9875], 451, 50))
    assert healthy_band(promise(500), AlarmSettings(tolerance=0.2)) == (0.7, 1.0)


def test_ties_raise_only_the_top_of_the_band():
    assert healthy_band(promise(tie_share=0.05), DEFAULTS) == (0.88, 0.97)
    assert states([475] * 30)[-1] == "over"
    assert set(states([475] * 30, tie_share=0.05)) == {"ok"}
    assert set(states([500] * 30, tie_share=0.09)) == {"ok"}


def test_small_mondrian_groups_may_over_cover():
    # In a group of 15 the threshold is the largest score, which covers 15/16 of new rows.
    reference = promise(3000, counted(3000, 3000), owed_by_column="shop")
    assert not any(follow([counted(16_000, 15_000)] * 10, reference))
    assert healthy_band(reference, DEFAULTS)[0] == 0.88


def test_a_method_without_a_guarantee_is_held_to_its_measured_coverage():
    reference = promise(20_000, counted(20_000, 17_000), guaranteed=False)
    assert healthy_band(reference, DEFAULTS) == (0.83, 0.87)
    *healthy, [fallen] = follow([counted(5000, 4250)] * 9 + [counted(5000, 3900)], reference)
    assert not any(healthy)
    assert fallen.expected == 0.85
    assert healthy_band(promise(50, counted(50, 50), guaranteed=False), DEFAULTS)[1] == 1
    assert healthy_band(promise(guaranteed=False), DEFAULTS) == (0.88, 0.92)


def test_a_real_change_within_the_tolerance_never_fires():
    assert set(states([17_700_000] * 50, 20_000_000)) == {"ok"}
    assert states([17_700_000], 20_000_000, tolerance=0.01, n_calibration=50_000) == ["under"]


def test_a_window_without_labels_changes_nothing():
    assert states([450, 0, 350, 0, 475], [500, 0, 500, 0, 500]) == ["ok", "ok", "under", "under", "under"]
    with_gaps = states([0, 425] * 20, [0, 500] * 20)
    assert with_gaps[1:-1:2] == with_gaps[2::2] and set(with_gaps) == {"ok", "under"}
    assert states([]) == []


def test_one_missed_row_is_no_alarm_but_a_run_of_them_is():
    assert states([90, 90, 0], [100, 100, 1]) == ["ok"] * 3
    assert 2 < delay(state == "under" for state in states([0] * 20, 1)) <= 8


@pytest.mark.parametrize("rows", [10, 500, 20_000_000])
def test_a_flip_from_under_to_over_is_two_spells(rows):
    windows = [counted(rows, 0.5 * rows)] * 10 + [counted(rows, rows)] * 60 + [counted(rows, 0)] * 3
    firing = list(follow(windows, promise()))
    assert max(map(len, firing)) == 1
    assert [kind for kind, _ in spells(firing)] == ["coverage_under", "coverage_over", "coverage_under"]


def test_a_departure_gives_the_onset_and_the_figures_since():
    firing = list(follow([counted(500, 450)] * 50 + [counted(500, 425)] * 20, promise()))
    [last] = firing[-1]
    assert {each.fired_step for now in firing for each in now} == {delay(firing) - 1}
    assert (last.onset_step, last.rows, last.value, last.expected) == (50, 10_000, 0.85, 0.9)


def test_the_counts_and_the_watch_agree():
    covered = np.random.default_rng(0).binomial(500, np.repeat([0.9, 0.84, 0.9, 0.96, 0.9], 15))
    watched = follow((counted(500, each) for each in covered), promise())
    assert [now[0].direction if now else "ok" for now in watched] == states(covered)
    assert set(states(covered)) == {"ok", "under", "over"}


def test_counts_may_be_series_or_whole_floats():
    covered = pd.Series([450.0, 300.0], index=[7, 3])
    given = coverage_alarm(covered, (500, 500), alpha=np.float64(0.1), n_calibration=np.int64(2000))
    assert given == ["ok", "under"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"covered": [11]}, "11 of 10 at index 0"),
        ({"covered": [9, 9]}, "equally long, got 2 and 1"),
        ({"covered": [0.9]}, "got 0.9 at index 0"),
        ({"covered": [-1]}, "got -1"),
        ({"covered": [np.nan]}, "got nan"),
        ({"labelled": [np.inf]}, "labelled must .* got inf"),
        ({"covered": ["many"]}, "not numbers"),
        ({"covered": [[9]]}, r"shape \(1, 1\)"),
        ({"labelled": 10}, r"shape \(\)"),
        ({"alpha": 10}, "alpha must be .* got 10"),
        ({"alpha": "0.1"}, "got '0.1'"),
        ({"n_calibration": 5}, "at least 9 calibration rows"),
        ({"n_calibration": -1}, "at least 9 calibration rows"),
        ({"n_calibration": 20.5}, "whole number"),
        ({"tolerance": -0.01}, "tolerance must"),
        ({"false_alarm": 0}, "false_alarm must"),
        ({"false_alarm": np.nan}, "false_alarm must"),
        ({"tie_share": 2}, "tie_share must"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        coverage_alarm(**{"covered": [9], "labelled": [10], "alpha": 0.1, "n_calibration": 100, **change})


@pytest.mark.parametrize("name", ["tolerance", "width_tolerance", "brier_tolerance", "false_alarm"])
@pytest.mark.parametrize("value", [-1, np.inf, True, "0.1"])
def test_bad_settings_are_refused(name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        AlarmSettings(**{name: value})


def test_importing_stats_loads_no_numerics():
    code = "import sys, mlflow_conformal.stats; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
