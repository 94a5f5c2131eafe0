"""The alarms' promises, by simulation. ``tests/benchmarks/alarms.py`` runs many more such streams."""

from functools import partial

import numpy as np
import pytest
from scipy.stats import binom

from tests.support import alarm_streams as sim
from tests.support.alarm_streams import Classifier
from tests.support.shocked_streams import FIVE, World


def repeat(stream, times):
    return np.array([stream(np.random.default_rng([7, index])) for index in range(times)])


def could_be_as_rare_as(rate, alerted):
    """A true ``rate`` passes 19 times in 20 or more. The benchmark measures the rate itself."""
    return alerted.sum() <= binom.ppf(0.95, len(alerted), rate)


@pytest.mark.parametrize("rows", [30, 500, 20_000])
@pytest.mark.parametrize("n", [300, 2000])
def test_healthy_years_of_independent_rows_rarely_alert(n, rows):
    # A month of 30 rows a day, at a threshold from 300 rows, does fall past the budget's limit more often.
    rate = 0.1 if (n, rows) == (300, 30) else 0.02
    assert could_be_as_rare_as(rate, repeat(partial(sim.ever_alarms, n=n, rows=rows), 50))


def test_an_alert_ends_once_the_last_28_days_have_recovered_and_does_not_flap():
    assert np.median(repeat(sim.resolve_delay, 21)) <= 20
    assert repeat(sim.flaps, 20).mean() <= 0.05


@pytest.mark.parametrize("tied", [False, True])
def test_a_healthy_classifier_rarely_raises_any_alert(tied):
    assert repeat(lambda rng: any(sim.classifier_stream(rng, Classifier(tied=tied))), 20).mean() <= 0.05


def test_heavy_tailed_widths_rarely_drift():
    assert repeat(lambda rng: any(sim.width_stream(rng, sim.pareto_widths, healthy=100)), 20).mean() <= 0.05


def test_twenty_healthy_segments_rarely_alert():
    assert could_be_as_rare_as(0.05, repeat(lambda rng: any(sim.segment_stream(rng)), 40))


def test_a_fall_in_a_tenth_of_the_rows_is_found_and_named():
    def first_named(rng):
        stream = sim.segment_stream(rng, values=10, healthy=30, fallen=150)
        return next((each.segment[1] for now in stream for each in now if each.segment), "")

    names = repeat(first_named, 30)
    assert np.mean(names == "s0") >= 0.9 and set(names) <= {"s0", ""}


@pytest.mark.parametrize(
    "world", [*FIVE, World(0.06, alpha=0.05), World(0.06, alpha=0.2), World(0.01, rows=50)], ids=str
)
def test_healthy_years_rarely_set_off_the_calm_alarm(world):
    # A true rate of 3% passes this 39 times in 40, and one of 20% fails it as often.
    assert world.alerting_share(np.random.default_rng(7), 40, budget=False) <= 3 / 40


@pytest.mark.parametrize("apart", [False, True])
def test_only_the_budget_alerts_on_a_classifiers_shocks(apart):
    assert set().union(*repeat(partial(World(0.06, 0.5).alerts, days=120, apart=apart), 4)) <= {"budget"}


def test_the_budget_sees_within_a_month_what_swings_hide_from_the_calm_alarm():
    def seen_after(**rule):
        return World(0.06, 0.5).median_delay(np.random.default_rng(7), 0.07, 31, healthy=40, limit=60, **rule)

    assert seen_after() <= 28 < seen_after(budget=False)


@pytest.mark.parametrize(
    ("world", "fall", "healthy", "windows"),
    [(World(), 0.05, 200, 3), (World(0.01), 0.1, 200, 5), (World(0.06), 0.1, 200, 20), (World(), 0.3, 0, 1)],
    ids=str,
)
def test_a_fall_is_seen_soon(world, fall, healthy, windows):
    assert world.median_delay(np.random.default_rng(7), fall, 61, healthy=healthy) <= windows


@pytest.mark.parametrize("world", [World(rows=50), World(0.01)], ids=str)
def test_sensitivity_matches_simulation(world):
    _, stated, real = np.median(repeat(world.stated_and_real_delay, 21), axis=0)
    assert 0.6 <= real / stated <= 1.25
