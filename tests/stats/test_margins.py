import numpy as np
import pytest
from scipy import stats

from mlflow_conformal.stats.metrics.margins import Days, Estimate
from mlflow_conformal.stats.metrics.tally import Moments


def estimate_rate(hits, trials):
    return Days().rate("coverage", hits, trials, None)


def estimate_mean(values):
    return Days().mean("width", values, None)


@pytest.mark.parametrize(
    ("limit", "at_least", "at_most"),
    [
        (0.5, "pass", "fail"),
        (1, "pass", "insufficient"),
        (2, "insufficient", "insufficient"),
        (4, "fail", "pass"),
    ],
)
def test_only_a_whole_interval_settles_a_limit(limit, at_least, at_most):
    estimate = Estimate(2, 1, 3, rows=100, spread=5)
    assert (estimate.at_least(limit), estimate.at_most(limit)) == (at_least, at_most)


def test_intervals_match_scipy():
    values = np.random.default_rng(0).normal(size=500)
    mean = estimate_mean(Moments.of(values))
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("shock", "least", "most"), [(0.0, 1, 1.5), (0.5, 30, 90)])
def test_a_mean_whose_days_swing_is_worth_fewer_rows(shock, least, most):
    """With the shock, Kish's design effect is 1 + 199 * 0.2."""
    rng, days = np.random.default_rng(0), np.arange(60.0).repeat(200)
    values = rng.normal(0, shock, 60).repeat(200) + rng.normal(size=len(days))
    days[:50] = np.nan
    chunks = np.array_split(rng.permutation(len(days)), 3)
    added = sum((Days.of(days[rows], [("x", values[rows])], None) for rows in chunks), Days())
    found = added.mean("x", Moments.of(values), None)
    assert least <= found.effect < most and found.days == (60 if shock else None)
    assert vars(found) == pytest.approx(
        vars(Days.of(days, [("x", values)], None).mean("x", Moments.of(values), None))
    )


def test_no_interval_rests_on_too_few_rows_or_an_overflow():
    assert estimate_rate(0, 0) is None
    assert estimate_mean(Moments(29, 1.0, 0.0)) is None
    assert estimate_mean(Moments(100, 1.0, float("inf"))) is None


def test_the_rows_asked_for_settle_a_check_about_four_times_in_five():
    rows = estimate_rate(445, 500).rows_to_settle(0.87)
    hits = np.random.default_rng(0).binomial(rows, 0.89, 1000)
    assert 0.72 < np.mean([estimate_rate(each, rows).at_least(0.87) == "pass" for each in hits]) < 0.88


def test_a_figure_on_its_limit_asks_for_a_finite_number_of_rows():
    assert 1000 < estimate_rate(870, 1000).rows_to_settle(0.87) < 300_000
