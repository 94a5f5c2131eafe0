from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pytest
from scipy.stats import betabinom

from mlflow_conformal import InputError
from mlflow_conformal.stats import coverage_alarm
from mlflow_conformal.stats.alarms.alarm_state import AlarmState, firing_alarms, watch_labels
from mlflow_conformal.stats.alarms.belief import FINE, day_correlation, log_likelihood, scale_of
from mlflow_conformal.stats.alarms.calm import Detector
from mlflow_conformal.stats.alarms.coverage import CoverageWatch, coverage_rule, shortfall
from mlflow_conformal.stats.alarms.drift import daily_figures
from mlflow_conformal.stats.metrics.summary import DailyFigures, summarise
from mlflow_conformal.stats.metrics.tally import Moments
from tests.support import alarm_streams as sim
from tests.support.alarm_streams import (
    DEFAULTS,
    Classifier,
    counted,
    delay,
    promise,
    segmented,
    spells,
    width_summary,
)

STEADY = promise(by_day=DailyFigures((100,) * 20, (90, 93, 88, 91, 88) * 4))
SWINGING = promise(by_day=DailyFigures((100,) * 20, (97, 80, 95, 92, 86) * 4))
ROUGH_DAYS = [485, 400, 475, 460, 430, 470, 420, 460]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def follow(windows, reference, **keywords):
    return list(sim.follow(windows, reference, DEFAULTS, **keywords))


def windows_of(covered, rows=500):
    return [counted(rows, each) for each in covered]


def states(covered, rows=500, **keywords):
    given = {"alpha": 0.1, "n_calibration": 2000, **keywords}
    return coverage_alarm(covered, np.broadcast_to(rows, len(covered)), **given)


def watches(covered, reference):
    watch = AlarmState()
    for step, summary in enumerate(windows_of(covered)):
        yield (watch := watch_labels(watch, summary, reference, DEFAULTS, step=step, days=1.0))


def test_the_likelihood_is_a_mixture_of_beta_binomials():
    scale = scale_of(FINE, 0.08, 0.1, 0.12)
    [fit] = log_likelihood(scale, np.array([[70.0, 500]]), np.zeros((1, 2)))

    def chance(correlation):
        size = 1 / correlation - 1
        return betabinom.pmf(70, 500, scale.levels * size, (1 - scale.levels) * size)

    wild = np.minimum(FINE.correlation, 0.02)
    expected = np.log((1 - wild) * chance(np.maximum(FINE.correlation, scale.blur)) + wild * chance(0.3))
    assert fit - fit.max() == pytest.approx(expected - expected.max(), abs=1e-6)


@pytest.mark.parametrize("healthy", [0, 1, 3, 30])
@pytest.mark.parametrize("rows", [500, 20_000_000])
def test_one_bad_batch_without_dates_alerts(healthy, rows):
    *before, [alarm] = follow(windows_of([0.9 * rows] * healthy + [0.75 * rows], rows), promise(), days=None)
    assert (alarm.kind, alarm.severity, alarm.onset_step, alarm.value) == (
        "coverage_under",
        "critical",
        healthy,
        0.75,
    )
    assert not any(before)


def test_a_bad_day_alerts_only_where_days_are_steady():
    assert follow(windows_of([375]), STEADY)[0]
    assert not any(follow(windows_of([375]), SWINGING))
    assert states([375]) == ["under"]
    assert states([375], calibration_counts=([*SWINGING.by_day.covered, 0], [100] * 20 + [0])) == ["ok"]


def test_a_model_of_an_earlier_release_knows_its_swings_by_their_bound():
    def swing(reference):
        return float((coverage_rule(reference, DEFAULTS).swings * np.log(FINE.correlation)).sum())

    for daily in (STEADY, SWINGING):
        missed = np.arange(100) >= np.array(daily.by_day.covered)[:, None]
        bound, volume = day_correlation(missed.ravel(), np.repeat(np.arange(20), 100))
        earlier = promise(day_correlation=bound, rows_per_day=volume)
        assert swing(earlier) == pytest.approx(swing(daily), abs=0.5)
        assert bool(follow(windows_of([375]), earlier)[0]) == (daily is STEADY)


def test_swings_that_calibration_did_not_show_are_learnt():
    assert not any(follow(windows_of(ROUGH_DAYS * 20), promise()))


def test_a_lasting_fall_among_swings_is_one_alert_from_its_onset_to_its_end():
    fallen = [each - 75 for each in ROUGH_DAYS]
    firing = follow(windows_of(ROUGH_DAYS * 5 + fallen * 10 + ROUGH_DAYS * 5), SWINGING)
    [alarm] = firing[119]
    assert len(spells(firing)) == 1 and 40 < alarm.fired_step < 60 and not firing[-1]
    assert (alarm.severity, alarm.onset_step) == ("critical", pytest.approx(40, abs=2))
    assert alarm.value == pytest.approx(0.75, abs=0.01)


def test_over_coverage_is_a_warning_and_ties_excuse_it():
    *_, [alarm] = follow(windows_of([450] * 30 + [475] * 3), STEADY)
    assert (alarm.kind, alarm.severity) == ("coverage_over", "warning")
    assert states([500] * 10)[-1] == "over"
    assert set(states([475] * 30, tie_share=0.05)) == set(states([500] * 30, tie_share=0.09)) == {"ok"}


def test_the_tolerance_and_the_false_alarm_rate_steer_it():
    assert set(states([17_700_000] * 200, 20_000_000)) == {"ok"}
    assert states([17_700_000] * 5, 20_000_000, tolerance=0.005, n_calibration=10**6)[-1] == "under"
    assert set(states([425] * 100, tolerance=0.08)) == {"ok"}
    delays = [states([450] * 30 + [428] * 30, false_alarm=each).index("under") for each in (0.5, 0.05, 1e-4)]
    assert delays == sorted(set(delays))


@pytest.mark.parametrize("pattern", [[300, 450], [300, 450, 450], [300] * 5 + [450] * 2, [300] + [450] * 3])
def test_an_alert_does_not_resolve_and_fire_again_back_to_back(pattern):
    runs = [(state, len(list(run))) for state, run in groupby(states([450] * 20 + pattern * 20))]
    assert 1 <= sum(state == "under" for state, _ in runs) <= 3
    assert all(length >= 2 for _, length in runs[:-1])


def test_an_alert_ends_when_a_lucky_model_is_back_at_its_own_coverage():
    reference = promise(2000, segmented(EU=(100, 90), US=(1900, 1710)))
    usual, fallen = (segmented(EU=(1000, hit), US=(90_000, 81_000)) for hit in (855, 600))
    firing = follow([usual] * 40 + [fallen] * 10 + [usual] * 10, reference)
    assert not any(firing[:40]) and all(firing[41:50]) and not firing[-1]


def test_a_daily_rhythm_in_hourly_windows_is_no_change_but_an_outage_is_seen_within_hours():
    day = [1000] * 8 + [700] * 2 + [890] * 7 + [700] * 2 + [915] * 5
    firing = follow(windows_of(day * 20 + [0] * 12, 1000), STEADY, days=1 / 24)
    assert 1 <= delay(firing) - 480 <= 4


@pytest.mark.parametrize("days", [1 / 24, 0.25, 7.0])
def test_a_fall_is_seen_on_about_the_same_day_whatever_the_window(days):
    def day(days):
        windows = windows_of([2400 * days * 0.72] * round(42 / days), round(2400 * days))
        return delay(follow(windows, SWINGING, days=days)) * days

    assert day(days) == pytest.approx(day(1.0), abs=max(days, 1))


@pytest.mark.parametrize("days", [1 / 24, 1.0, 7.0, 31.0, None])
def test_an_alert_lasts_as_long_as_its_fall_whatever_the_window(days):
    firing = follow(windows_of([250, 200, 300] * 20 + [450] * 700), STEADY, days=days)
    assert len(spells(firing)) == 1 and all(firing[20:60]) and not firing[-1]


def test_a_small_step_within_the_band_does_not_excuse_the_next():
    assert states([450] * 50 + [442] * 50 + [437] * 60).index("under") > 100


def test_a_fall_soon_after_a_short_calibration_is_seen_in_weekly_windows():
    reference = promise(by_day=DailyFigures((200,) * 10, (180, 186, 176, 182, 176) * 2))
    assert 2 <= delay(follow(windows_of([1271, 1193, 1034, 1014], 1400), reference, days=7.0)) <= 4


def test_windows_of_one_row_add_up():
    assert set(states([1] * 9 + [0], 1) + states(([1] * 9 + [0]) * 30, 1)) == {"ok"}
    assert 1 < states([0] * 20, 1).index("under") < 8


def test_a_warning_that_was_stored_without_a_belief_stays_one_until_the_rule_is_sure_or_it_ends():
    def severities(covered):
        watch = AlarmState(CoverageWatch(Detector(fired_step=0, seen=Moments(500, 0.75))))
        for step, summary in enumerate(windows_of(covered), 1):
            watch = watch_labels(watch, summary, SWINGING, DEFAULTS, step=step, days=1.0)
            yield next((each.severity for each in firing_alarms(watch, SWINGING, DEFAULTS)), None)

    assert [name for name, _ in groupby(severities(ROUGH_DAYS * 4))] == ["warning", None]
    fallen = [each - 75 for each in ROUGH_DAYS] * 4
    assert [name for name, _ in groupby(severities(fallen))] == ["warning", "critical"]


def test_a_shortfall_shows_until_an_alert_takes_over():
    fallen = [each - 60 for each in ROUGH_DAYS]
    folded = list(watches([460] * 3 + fallen[1:] + fallen * 10, SWINGING))
    fired = delay(each.coverage.direction for each in folded) - 1
    found = [shortfall(each.coverage, 0.1, DEFAULTS) for each in folded]
    assert fired > 6 and all(found[3:fired]) and not any(found[:3] + found[fired:])
    assert (found[4].coverage, found[4].rows, found[4].first_step, found[4].target) == (0.755, 1000, 3, 0.9)
    assert (found[4].low, found[4].high) == pytest.approx((0.7271, 0.7814), abs=1e-4)


@pytest.mark.parametrize(
    ("covered", "short"), [([430], True), ([437], False), ([442] * 50, False), ([430, 460], False)]
)
def test_a_shortfall_is_beyond_both_the_tolerance_and_chance(covered, short):
    *_, watch = watches(covered, STEADY)
    assert bool(shortfall(watch.coverage, 0.1, DEFAULTS)) == short


def test_a_shortfall_ends_soon_after_a_long_one():
    folded = watches([each - 20 for each in ROUGH_DAYS] * 4 + [455] * 12, SWINGING)
    found = [shortfall(each.coverage, 0.1, DEFAULTS) for each in folded]
    assert found[31].rows > 10_000 and not found[-1]


REGIONS = replace(STEADY, summary=segmented(EU=(200, 180), US=(1800, 1620)))


def test_a_fall_in_one_segment_is_named_and_resolves():
    healthy, fallen = (segmented(EU=(100, hit), US=(1900, 1710)) for hit in (90, 70))
    firing = follow([healthy] * 20 + [fallen] * 15 + [healthy] * 8, REGIONS)
    [fall] = firing[34]
    assert (fall.severity, fall.segment, fall.onset_step, fall.value) == (
        "critical",
        ("region", "EU"),
        20,
        0.7,
    )
    assert len(spells(firing)) == 1 and not firing[-1]


@pytest.mark.parametrize("scale", [1, 20_000])
def test_segments_that_only_share_a_fall_stay_silent(scale):
    healthy, fallen = (
        segmented(EU=(100 * scale, hit * scale), US=(900 * scale, 9 * hit * scale)) for hit in (90, 70)
    )
    firing = follow([healthy] * 20 + [fallen] * 40 + [healthy] * 30, REGIONS)
    assert [segment for _, segment in spells(firing)] == [None]


def test_the_segment_behind_an_overall_fall_is_named():
    *_, last = follow([segmented(EU=(100, 20), US=(900, 815))] * 10, REGIONS)
    assert [each.segment for each in last] == [None, ("region", "EU")]


WIDTHS = np.linspace(1, 3, 500)


@pytest.mark.parametrize(
    ("factor", "direction"), [(1.3, "over"), (0.7, "under"), (1000, "over"), (0, "under")]
)
def test_width_drifts_both_ways_and_resolves(factor, direction):
    healthy, changed = [width_summary(WIDTHS)], [width_summary(WIDTHS * factor)]
    firing = follow(healthy * 5 + changed * 5 + healthy * 6, promise(500, healthy[0]))
    [drift] = firing[9]
    assert (drift.kind, drift.direction, drift.onset_step) == ("width_drift", direction, 5)
    assert (drift.value, drift.expected) == pytest.approx((2 * factor, 2))
    assert len(spells(firing)) == 1 and not firing[-1]


def test_wide_weekends_are_no_drift_once_calibration_has_seen_them():
    week = [1.5, 1.5, 0.8, 0.8, 0.8, 0.8, 0.8]
    windows = [width_summary(WIDTHS * each) for each in week * 3]
    daily = DailyFigures((500,) * 21, (450,) * 21, width=tuple(each.width.mean for each in windows))
    reference = promise(10_500, sum(windows[1:], windows[0]), by_day=daily)
    assert not any(follow(windows * 5, reference))


@pytest.mark.parametrize("rows", [1, 50, 500])
def test_one_wild_width_is_no_drift_but_small_windows_show_a_lasting_one(rows):
    reference = promise(500, width_summary(WIDTHS))
    assert not any(follow([width_summary([np.inf] + [2.0] * (rows - 1))], reference))
    assert follow([width_summary([3.5] * rows)] * (5 + 200 // rows), reference)[-1]


@pytest.mark.parametrize(
    ("after", "measure"),
    [(Classifier(centre=-0.7, spread=0.01), "brier"), (Classifier(slope=2), "miscalibration")],
)
def test_worse_probabilities_are_one_alert(rng, after, measure):
    reference, q = Classifier().calibrate(rng)
    windows = [
        summary
        for model in (Classifier(), after, Classifier())
        for summary in model.windows(rng, q, 20, 1000)
    ]
    drifts = list(sim.of_kind(follow(windows, reference), "calibration_drift"))
    assert drifts[39].measure == measure
    assert [bool(now) != bool(then) for now, then in pairwise(drifts)].count(True) == 2
    assert not any(drifts[:20]) and not drifts[-1]


def test_a_new_base_rate_or_an_old_bias_is_no_calibration_drift(rng):
    for before, after in (
        (Classifier(centre=-3), Classifier()),
        (Classifier(bias=1.5), Classifier(bias=1.5)),
    ):
        reference, q = before.calibrate(rng)
        assert not any(sim.of_kind(follow(after.windows(rng, q, 20, 5000), reference), "calibration_drift"))


def test_daily_figures_are_those_of_each_days_rows(rng):
    outcomes = sim.binary_outcomes(*Classifier().draw(rng, 90), 0.6)
    days = np.tile([7.0, np.nan, 3.0], 30)
    daily = daily_figures(outcomes, days, summarise(outcomes))
    each_day = [summarise(outcomes.take(days == day)) for day in (3, 7)]
    assert (daily.rows, daily.covered) == ((30, 30), tuple(each.total.covered for each in each_day))
    assert daily.width == pytest.approx([each.width.mean for each in each_day])
    assert daily.brier == pytest.approx([each.brier.mean for each in each_day])
    assert daily_figures(outcomes, days * np.nan, summarise(outcomes)) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"calibration_counts": [90, 91, 92]}, "calibration_counts must be a pair"),
        ({"calibration_counts": 5}, "calibration_counts must be a pair"),
        ({"calibration_counts": ([100], [90])}, "calibration_counts .* 100 of 90"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        states([450], **change)
