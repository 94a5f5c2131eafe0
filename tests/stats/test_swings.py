"""Intervals over days that swing."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, roots_hermitenorm

from mlflow_conformal.stats.metrics import margins
from mlflow_conformal.stats.metrics.margins import Days, swinging_interval
from mlflow_conformal.stats.metrics.summary import DailyFigures, Reference, Summary
from mlflow_conformal.stats.metrics.tally import Tally, rate_interval, tally_rows


def daily_counts(rate, shock, days, trials, seed=0):
    """Of 500 rows a day, whose log-odds get a shock that carries over by half."""
    rng, (nodes, weights) = np.random.default_rng([seed, days]), roots_hermitenorm(30)
    centre = brentq(lambda at: np.average(expit(at + shock * nodes), weights=weights) - rate, -9, 9)
    shocks = rng.normal(size=(trials, days))
    for day in range(1, days):
        shocks[:, day] = 0.5 * shocks[:, day - 1] + 0.75**0.5 * shocks[:, day]
    return rng.binomial(500, expit(centre + shock * shocks))


def tallies(counts):
    return [Tally(500, 500, int(each)) for each in counts]


def calibrated(counts=None, **more):
    days = None if counts is None else DailyFigures((500,) * len(counts), tuple(counts.tolist()))
    return Reference("regression", 0.1, 1000, Summary(), by_day=days, **more)


@pytest.mark.parametrize("trials", [300, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("days", [7, 14, 30])
@pytest.mark.parametrize("shock", [0.0, 0.6])
def test_the_interval_holds_and_a_short_rate_seldom_clears_the_limit(shock, days, trials):
    short, sound = (
        np.array([swinging_interval(tallies(each)) for each in daily_counts(rate, shock, days, trials)])
        for rate in (0.85, 0.9)
    )
    holds = np.mean([(each[:, 0] <= at) & (at <= each[:, 1]) for each, at in ((short, 0.85), (sound, 0.9))])
    passes = np.mean(short[:, 0] >= 0.87), np.mean(sound[:, 0] >= 0.87)
    print(f"\n{shock=} {days=}: holds {holds:.1%}; passes at 85% {passes[0]:.1%}, at 90% {passes[1]:.1%}")
    assert holds >= 0.88
    assert passes[0] <= 0.05
    assert passes[1] >= (0.15 if shock else 0.9)


def test_the_gate_has_the_same_interval():
    counts = daily_counts(0.9, 0.6, 14, 1)[0]
    covered = (np.arange(500) < counts[:, None]).ravel().astype(float)
    days = Days.of(np.arange(14.0).repeat(500), [("coverage", covered)], None)
    found = days.rate("coverage", counts.sum(), 7000, None)
    assert (found.low, found.high) == pytest.approx(swinging_interval(tallies(counts)), abs=2e-4)


def test_the_filter_gives_the_restricted_likelihood_of_the_full_matrix():
    errors, sizes = np.array([0.1, -0.2, 0.05, 0.3, -0.1]), np.array([40.0, 500, 3, 90, 200])
    lags = np.abs(np.subtract.outer(range(5), range(5)))
    shock, carry = margins._SHOCK[28, 0], margins._CARRY[3]
    covariance = shock * carry**lags + np.diag(1 / (1 + shock) / sizes)
    inverse = np.linalg.inv(covariance)
    left = errors - (inverse @ errors).sum() / inverse.sum()
    expected = -(np.linalg.slogdet(covariance)[1] + np.log(inverse.sum()) + left @ inverse @ left) / 2
    assert margins._log_likelihood(errors, sizes)[28, 3] == pytest.approx(expected)


def test_under_four_days_calibration_says_how_far_days_swing():
    day, plain = tallies([455]), rate_interval(455, 500)
    steady, swinging = (calibrated(daily_counts(0.9, shock, 60, 1)[0]) for shock in (0.0, 0.6))
    assert swinging_interval(day) == pytest.approx(plain, abs=0.003)
    assert swinging_interval(day, steady) == pytest.approx(plain, abs=0.004)
    assert swinging_interval(day, swinging)[0] < 0.8
    assert swinging_interval(day, calibrated(day_correlation=0.03))[0] < 0.8
    # Two days far apart speak for themselves.
    assert swinging_interval(tallies([495, 415]), steady)[0] < 0.8


def test_weights_count_by_their_share_and_not_their_scale():
    rng = np.random.default_rng(0)
    days = [(rng.random(500) < rate, rng.exponential(size=500)) for rate in (0.95, 0.8, 0.9, 0.85, 0.97)]
    small, large = (
        [tally_rows(np.ones(500, bool), covered, weights * scale) for covered, weights in days]
        for scale in (1, 1e6)
    )
    low, high = swinging_interval(small)
    assert (low, high) == pytest.approx(swinging_interval(large))
    assert low < sum(small, Tally()).interval[0] - 0.03 < sum(small, Tally()).coverage < high


def test_days_without_labels_or_without_misses():
    assert swinging_interval([]) == swinging_interval([Tally(9, 0, 0)]) == (0.0, 1.0)
    assert swinging_interval([*tallies([450, 440]), Tally(9, 0, 0)]) == swinging_interval(tallies([450, 440]))
    assert 0.99 < swinging_interval(tallies([500] * 7))[0] <= rate_interval(3500, 3500)[0]
