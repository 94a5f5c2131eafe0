from dataclasses import replace

import pytest

from mlflow_conformal import limits
from mlflow_conformal.stats.alarms.alarm_state import AlarmState, watch_labels
from mlflow_conformal.stats.metrics.summary import Summary
from tests.support.alarm_streams import DEFAULTS, follow, promise, segmented

HEALTHY = segmented(EU=(100, 90), US=(900, 810))
REFERENCE = promise(10_000, segmented(EU=(1000, 900), US=(9000, 8100)))


def named(firing):
    return [each.segment and each.segment[1] for each in firing]


def test_over_coverage_of_a_segment_is_no_alert():
    assert not any(follow([segmented(EU=(100, 100), US=(900, 810))] * 50, REFERENCE))


def test_a_segment_is_held_to_its_own_past_unless_it_is_owed_the_target():
    window = segmented(EU=(100, 70), US=(900, 830))
    reference = promise(10_000, segmented(EU=(1000, 700), US=(9000, 8300)))
    assert not any(follow([window] * 30, reference))
    *_, [owed] = follow([window] * 30, replace(reference, owed_by_column="region"))
    assert (owed.segment, owed.expected) == (("region", "EU"), 0.9)


def test_the_luck_of_a_small_reference_is_allowed_for():
    windows = [segmented(EU=(100_000, 82_000), US=(9_000_000, 8_100_000))] * 5
    assert not any(follow(windows, promise(10_000, segmented(EU=(60, 54), US=(9940, 8946)))))
    assert all(follow(windows, REFERENCE))


def test_classes_are_watched_when_owed_or_asked_for():
    def by_class(summary):
        return Summary(total=summary.total, by_class=summary.by_segment["region"])

    windows = [by_class(segmented(EU=(100, 75), US=(900, 825)))] * 10
    reference = promise(10_000, by_class(REFERENCE.summary))
    assert not any(follow(windows, reference))
    *_, [asked] = follow(windows, reference, watch_classes=True)
    *_, [owed] = follow(windows, replace(reference, owed_by_class=True))
    assert asked.segment == owed.segment == ("", "EU")


@pytest.mark.parametrize("reference", [REFERENCE, replace(REFERENCE, owed_by_column="region"), promise()])
def test_a_new_value_learns_its_baseline(reference):
    usual, fallen = (segmented(US=(5000, 4500), Mars=(100, hit)) for hit in (80, 40))
    firing = list(follow([HEALTHY] + [usual] * 20 + [fallen] * 5, reference))
    assert not any(firing[:21])
    assert [(each.segment, each.expected) for each in firing[-1]] == [(("region", "Mars"), 0.8)]


def test_a_reference_that_is_too_small_is_topped_up():
    reference = promise(10_000, segmented(EU=(10, 10), US=(9990, 8991)))
    *_, [fall] = follow([HEALTHY] * 5 + [segmented(EU=(100, 40), US=(9000, 8100))] * 5, reference)
    assert fall.expected == 190 / 210


@pytest.mark.parametrize("scale", [1, 20_000])
def test_segments_that_only_repeat_an_overall_fall_stay_silent_through_its_end(scale):
    fallen = segmented(EU=(100 * scale, 70 * scale), US=(900 * scale, 630 * scale))
    firing = list(follow([HEALTHY] * 5 + [fallen] * 20 + [HEALTHY] * 30, REFERENCE))
    assert named(firing[24]) == [None] and not firing[-1]
    assert not any(name for now in firing for name in named(now))


def test_the_segment_behind_an_overall_fall_is_named_and_outlasts_it():
    collapsed, low = (segmented(EU=(100, hit), US=(900, 815)) for hit in (20, 75))
    firing = list(follow([collapsed] * 5 + [low] * 10, REFERENCE))
    assert named(firing[4]) == [None, "EU"]
    assert named(firing[-1]) == ["EU"]
    assert firing[-1][0].fired_step == firing[4][1].fired_step


@pytest.mark.parametrize(("days", "windows"), [(1.0, 30), (0.25, 120)])
def test_the_alert_of_a_value_that_has_gone_ends_in_time(days, windows):
    stream = [segmented(EU=(100, 30), US=(9000, 8100))] + [segmented(US=(900, 810))] * windows
    *waiting, last = follow(stream, REFERENCE, days=days)
    assert all(waiting) and not last


def test_ever_new_values_stay_within_the_budget_and_the_size_limit():
    watch = AlarmState()
    for step in range(15):
        window = segmented(**{f"{step}-{index}": (10, 9) for index in range(100)})
        watch = watch_labels(watch, window, REFERENCE, DEFAULTS, step=step, days=None)
    shares = [each.share for each in watch.segments.segments]
    assert len(shares) == limits.WATCHED_SEGMENT_VALUES
    assert 0.99 < sum(shares) < 1
