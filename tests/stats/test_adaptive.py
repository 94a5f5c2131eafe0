"""Self-correcting thresholds, and the warning that the correction is large and lasting."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import betaincinv, expit, ndtr, ndtri
from sklearn.dummy import DummyRegressor

import mlflow_conformal as mc
from mlflow_conformal.stats import conformal_quantile
from mlflow_conformal.stats.conformal.adaptive import AdaptiveState, Pool, ScoreGrid
from mlflow_conformal.stats.metrics.tally import Histogram
from mlflow_conformal.stored import Document
from tests.support.adapting import adapter_of, coverage_figures, drift_states, learn, served_thresholds
from tests.support.components import real_data
from tests.support.score_streams import STREAMS

POOLS = Document(AdaptiveState)
START = AdaptiveState()
HUNDRED = np.arange(1.0, 101.0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def errors(rng, *shape):
    return np.abs(rng.normal(size=shape))


def coverage(windows, served):
    return np.mean(windows <= served[:, None])


def test_one_update_by_hand():
    adapter = adapter_of([HUNDRED], 0.1, "absolute")
    assert adapter.thresholds(START).tolist() == [91.0]
    pool = learn(adapter, START, [*range(1, 17), 95, 95, 95, 95]).pools[0]
    # 4 misses where 2 were due, over the 30 rows of a usual window, at a gain of 1 / 14.
    assert pool.level == pytest.approx(0.1 - 2 / 30 / 14)
    # Of 120 rows, 11.3 may lie above the threshold. Above 93 lie 7 old and 4 new ones.
    assert (pool.rows, pool.threshold) == (120, 93.0)


def test_stored_bins_keep_their_meaning():
    regression, classes = ScoreGrid.of(HUNDRED, "absolute"), ScoreGrid.of(HUNDRED / 128, "lac")
    assert regression.histogram(np.array([0.0, 1.0, 1.01, np.inf])).keys.tolist() == [3840, 5313, 5314, 7681]
    assert classes.histogram(np.array([0.0, 0.5, 1.0]), np.array([-1, -1, 0])).keys.tolist() == [
        0,
        1857,
        7431,
    ]


def test_a_score_is_in_a_bin_exactly_when_its_edge_covers_it(rng):
    grid = ScoreGrid.of(np.sort(rng.normal(size=500)), "cqr")
    edges = grid.edges[:-1]
    assert np.array_equal(grid.bins(edges), np.arange(len(edges)))
    assert np.array_equal(grid.bins(np.nextafter(edges, np.inf)), np.arange(len(edges)) + 1)


def test_histograms_add_in_any_order_and_skip_rows_without_a_label(rng):
    grid, scores, groups = ScoreGrid.of(HUNDRED, "absolute"), 50 * errors(rng, 900), rng.integers(-1, 5, 900)
    scores[:30], scores[30:40] = np.nan, np.inf
    whole = grid.histogram(scores, groups)
    chunks = [np.arange(0), *np.array_split(rng.permutation(900), 7)]
    added = sum((grid.histogram(scores[i], groups[i]) for i in chunks), Histogram())
    assert np.array_equal(added.keys, whole.keys) and np.array_equal(added.sums, whole.sums)
    assert whole.sums.sum() == 870


SCORES = {
    "absolute": ("absolute", False, lambda z: 1e7 * np.abs(z)),
    "normalized": ("normalized", False, lambda z: np.exp(2 * z)),
    "biased": ("absolute", False, lambda z: 100 + z),
    "cqr near 0": ("cqr", False, lambda z: np.abs(z) - 1.645),
    "cqr below 0": ("cqr", False, lambda z: np.abs(z) - 5),
    "lac near 0": ("lac", False, lambda z: expit(z - 12)),
    "lac near 1": ("lac", False, lambda z: expit(z + 8)),
    "aps": ("aps", False, lambda z: np.where(z < 0.5, 0, expit(2 * z))),
    "localized lac": ("lac", True, lambda z: 40 * np.abs(z)),
    "localized cqr": ("cqr", True, lambda z: 1e-6 * (z - 2)),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("growth", [0.7, 1, 1.6])
def test_each_score_returns_to_its_target(rng, kind, growth):
    score, localized, of = SCORES[kind]
    windows = of(growth * rng.normal(size=(100, 300)))
    served = served_thresholds(of(rng.normal(size=2000)), windows, score, delay=2, localized=localized)
    assert coverage(windows[40:], served[40:]) == pytest.approx(0.9, abs=0.008)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 0.5, 0.9])
def test_other_alphas(rng, alpha):
    windows = 1.5 * errors(rng, 150, 500)
    served = served_thresholds(errors(rng, 2000), windows, alpha=alpha)
    assert 1 - coverage(windows[50:], served[50:]) == pytest.approx(alpha, abs=0.02 * np.sqrt(alpha))


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("band", [0, 1.645])
def test_errors_that_change_a_thousandfold_are_followed(rng, factor, band):
    windows = factor * (errors(rng, 150, 300) - band)
    served = served_thresholds(errors(rng, 2000) - band, windows, "cqr" if band else "absolute", delay=2)
    assert coverage(windows[80:], served[80:]) == pytest.approx(0.9, abs=0.012)


@pytest.mark.parametrize(
    ("score", "values", "shares"),
    [("absolute", [0.3, 1.3, 2.3], [0.6, 0.35, 0.05]), ("aps", [0, 0.7, 0.9], [0.97, 0.02, 0.01])],
)
def test_a_healthy_tie_keeps_calibrations_threshold_exactly(rng, score, values, shares):
    served = served_thresholds(
        rng.choice(values, 2000, p=shares), rng.choice(values, (200, 300), p=shares), score
    )
    assert set(served) == {served[0]}


def test_whole_numbers_that_calibration_never_saw_are_covered_without_waste(rng):
    windows = rng.poisson(20, (120, 300)).astype(float)
    served = served_thresholds(rng.poisson(1, 2000).astype(float), windows)
    # 25 covers 88.8% and 26 covers 92.2%.
    assert set(served[60:]) <= {25, 26, 27} and 0.895 < coverage(windows[60:], served[60:]) < 0.925


def test_a_threshold_of_zero_rises_when_errors_begin(rng):
    windows = 50 * errors(rng, 160, 300)
    served = served_thresholds(np.zeros(500), windows)
    assert served[0] == 0 and coverage(windows[20:], served[20:]) == pytest.approx(0.9, abs=0.04)
    assert coverage(windows[100:], served[100:]) == pytest.approx(0.9, abs=0.005)


def test_unknown_labels_teach_nothing(rng):
    adapter, known = adapter_of([np.sort(rng.random(500))], 0.1, "lac"), rng.random(200)
    assert learn(adapter, START, [np.inf] * 50) == START
    assert learn(adapter, START, [*known, *[np.inf] * 50]) == learn(adapter, START, known) != START


@pytest.mark.parametrize("score", ["absolute", "lac"])
def test_no_threshold_is_infinite(score):
    assert np.isfinite(served_thresholds(HUNDRED / 128, np.full((150, 50), 1e308), score)).all()


@pytest.mark.parametrize("rows", [24, 500])
@pytest.mark.parametrize(
    ("garbage", "times", "widest", "faded"),
    [(0, 1, 1.1, 30), (0, 100, 1.1, 40), (1e9, 1, 1.55, 40), (1e9, 100, 2.6, 50)],
)
def test_one_batch_of_garbage_moves_little_and_fades(rng, rows, garbage, times, widest, faded):
    calibration, windows = errors(rng, 2000), list(errors(rng, 60, rows))
    clean = served_thresholds(calibration, windows, delay=2)
    windows[20] = np.full(times * rows, garbage)
    ratio = served_thresholds(calibration, windows, delay=2) / clean
    assert ratio.min() > 0.8 and ratio.max() < widest and ratio[faded:].mean() == pytest.approx(1, abs=0.08)


def test_a_threshold_at_most_doubles_or_falls_by_a_third(rng):
    sizes = np.repeat([1e6, 1e-6], 40)[:, None]
    served = served_thresholds(errors(rng, 2000), sizes * errors(rng, 80, 100))
    moves = served[1:] / served[:-1]
    assert 2 / 3 < moves.min() < 1 < moves.max() < 2.04


def test_a_tiny_window_among_large_ones_counts_for_its_rows(rng):
    adapter = adapter_of([np.sort(errors(rng, 2000))], 0.1, "absolute")
    state = learn(adapter, START, errors(rng, 500))
    assert adapter.thresholds(learn(adapter, state, [9, 9])) == pytest.approx(adapter.thresholds(state), 0.02)


def test_labels_a_week_late_in_hourly_windows_do_not_make_it_swing(rng):
    windows = 1.5 * errors(rng, 1500, 50)
    served = served_thresholds(errors(rng, 2000), windows, delay=169)
    assert served[900:] == pytest.approx(1.5 * 1.645, rel=0.1)


def test_groups_move_alone_and_those_without_scores_share_the_last(rng):
    own = [np.sort(errors(rng, 200)), np.empty(0), np.sort(5 * errors(rng, 200))]
    adapter = adapter_of([*own, np.sort(np.concatenate(own))], 0.1, "absolute")
    first = adapter.thresholds(START)
    assert first.tolist() == [conformal_quantile(adapter.groups[g][0], alpha=0.1) for g in (0, 3, 2, 3)]
    moved = adapter.thresholds(learn(adapter, START, 3 * errors(rng, 100), 0))
    assert moved[0] > first[0] and moved[1:].tolist() == first[1:].tolist()
    large = 20 * errors(rng, 100)
    shared = adapter.thresholds(state := learn(adapter, START, large, np.tile([1, -1], 50)))
    assert shared[1] == shared[3] > first[3] and state == learn(adapter, START, large, -1)
    assert state.pools.keys() == {3}


def test_groups_with_a_row_or_two_a_window_are_steady_and_on_target(rng):
    own = [np.sort(errors(rng, 30)) for _ in range(20)]
    adapter, state, covered = adapter_of([*own, np.sort(np.concatenate(own))], 0.1, "absolute"), START, []
    for _ in range(300):
        groups = np.repeat(np.arange(20), rng.integers(0, 4, 20))
        scores = 1.3 * errors(rng, len(groups))
        covered.extend(scores <= adapter.thresholds(state)[groups])
        state = learn(adapter, state, scores, groups, delay=2)
    assert np.mean(covered[3000:]) == pytest.approx(0.9, abs=0.012)
    assert adapter.thresholds(state)[:-1] == pytest.approx(1.3 * 1.645, rel=0.2)
    assert len(POOLS.write(state)) < 20 * 600


@pytest.mark.parametrize("weights", [None, np.arange(1.0, 61.0)])
def test_a_state_stored_after_every_window_gives_the_same_thresholds(rng, weights):
    scores = [np.sort(rng.normal(size=300)) for _ in range(3)]
    adapter, kept, stored = adapter_of(scores, 0.1, "cqr"), START, POOLS.write(START)
    for day in range(40):
        window = rng.normal(day / 10, size=60), rng.integers(0, 3, 60)
        kept = learn(adapter, kept, *window, weights=weights)
        state = learn(adapter_of(scores, 0.1, "cqr"), POOLS.read(stored, "Pools"), *window, weights=weights)
        stored = POOLS.write(state)
    assert POOLS.read(stored, "Pools") == kept != START


def test_misses_as_served_steer_the_level(rng):
    adapter, window = adapter_of([np.sort(errors(rng, 2000))], 0.1, "absolute"), errors(rng, 500)
    narrow, wide = (learn(adapter, START, window, served=np.array([q])).pools[0] for q in (1.0, 3.0))
    assert narrow.level < 0.1 < wide.level and narrow.threshold > wide.threshold
    assert replace(narrow, level=wide.level, threshold=wide.threshold) == wide


# The gap over 14 days when feedback stopped at a fifth of alpha, with labels 0, 1 and 7 days late.
EARLIER_GAPS = {
    "turbine": (3.74, 4.51, 8.97),
    "metro": (2.21, 2.65, 4.61),
    "flights": (1.86, 2.55, 5.22),
    "bikes": (1.62, 1.91, 3.88),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.slow
def test_real_streams_are_covered_without_a_bias(store, name):
    calibration, days = STREAMS[name]()
    for late, earlier in zip((0, 1, 7), EARLIER_GAPS[name], strict=True):
        whole, gap = coverage_figures(days, served_thresholds(calibration, days, delay=late + 1))
        assert whole == pytest.approx(90, abs=0.4) and gap <= 1.1 * earlier


DAYS = np.arange(400)
# The bias and the spread of each day's errors. Each ends calmly, so that its last misses are made up for.
SHAPES = {
    "short bursts": (3.0 * ((DAYS % 23 < 3) & (DAYS < 340)), 1),
    "long bursts": (3.0 * ((DAYS % 100 > 79) & (DAYS < 300)), 1),
    "growth": (0, np.exp(DAYS / 250)),
    "season": (0, np.exp(0.5 * np.sin(np.minimum(DAYS / 170, 2) * 2 * np.pi))),
    "up and down": (0, np.repeat([1, 3, 0.5, 0.5], 100)),
}


@pytest.mark.parametrize(
    ("kind", "alpha", "rows", "delay"),
    [
        ("absolute", 0.1, 100, 8),
        ("absolute", 0.1, 8, 1),
        ("cqr below 0", 0.05, 100, 2),
        ("lac near 1", 0.2, 100, 2),
        ("aps", 0.1, 100, 2),
    ],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_bursts_trends_seasons_and_steps_leave_no_bias(rng, shape, kind, alpha, rows, delay):
    (bias, spread), (score, _, of) = SHAPES[shape], SCORES[kind]
    windows = of(bias + spread * rng.normal(size=(rows, len(DAYS)))).T
    served = served_thresholds(of(rng.normal(size=2000)), windows, score, delay=delay, alpha=alpha)
    assert coverage(windows, served) == pytest.approx(1 - alpha, abs=0.004 if rows > 10 else 0.008)


def test_a_weekly_peak_that_is_harder_counts_for_all_its_rows(rng):
    windows = [1.8 * errors(rng, 400) if day % 7 == 3 else errors(rng, 60) for day in DAYS]
    whole, _ = coverage_figures(windows, served_thresholds(errors(rng, 2000), windows, delay=2))
    assert whole == pytest.approx(90, abs=0.4)


@pytest.mark.parametrize(("delay", "back"), [(2, 60), (8, 120)])
def test_the_threshold_comes_back_after_a_burst_however_bad(rng, delay, back):
    """Errors that grow faster than a threshold may are all missed, for 40 windows."""
    windows = errors(rng, 240, 200)
    windows[:40] *= 100 * 3.0 ** np.arange(40)[:, None]
    served = served_thresholds(errors(rng, 2000), windows, delay=delay)
    assert coverage(windows[:40], served[:40]) < 0.01
    assert served[60 + back :] == pytest.approx(1.645, rel=0.25)


@pytest.mark.parametrize(("rows", "price"), [(500, 0.002), (24, 0.01)])
def test_healthy_rows_pay_next_to_nothing_in_width(rng, rows, price):
    windows = errors(rng, 1000, rows)
    served = served_thresholds(errors(rng, 2000), windows, delay=2)
    assert served.mean() / np.quantile(windows, 0.9) < 1 + price


def test_a_classifier_that_makes_up_for_misses_does_not_answer_with_every_class(rng):
    adapter = adapter_of([expit(2 * rng.normal(size=2000))], 0.1, "lac")
    state = START
    for _ in range(20):
        state = learn(adapter, state, expit(2 * rng.normal(size=500)), served=[0.0])
    # The pool's highest quantile is 0.984.
    assert state.pools[0].level == -0.3 and 0.99 < state.pools[0].threshold < 0.999


def test_a_pool_of_format_2_continues_without_a_jump(rng):
    """Its level was held at a fifth of alpha, after errors had grown to between 0 and 370."""
    adapter = adapter_of([HUNDRED], 0.1, "absolute")
    bins = adapter.grid.bins(np.linspace(260, 368, 30))
    state = AdaptiveState({0: Pool(360.0, 0.02, 270.9, tuple(bins.tolist()), (10_000,) * 30)})
    served = []
    for _ in range(60):
        served.append(adapter.thresholds(state)[0])
        state = learn(adapter, state, rng.uniform(0, 370, 50), delay=2)
    assert served[0] == 360 and np.abs(np.diff(np.log(served))).max() < 0.04
    assert np.mean(served[40:]) == pytest.approx(0.9 * 370, rel=0.02)


def sampled(rng, rows, spread=1.0):
    """Return scores and their weights. A tenth of the rows stand for 20 each, and have twice the error."""
    heavy = rng.random(rows) < 0.1
    return spread * errors(rng, rows) * (1 + heavy), np.where(heavy, 20.0, 1.0)


def test_weighted_histograms_add_to_each_other_and_to_unweighted_ones(rng):
    grid, (scores, weights) = ScoreGrid.of(HUNDRED / 30, "absolute"), sampled(rng, 900)
    scores[:30], weights[600:] = np.nan, 1
    whole = grid.histogram(scores, weights=weights)
    parts = [grid.histogram(scores[i], weights=weights[i]) for i in np.split(np.arange(600), [20, 200])]
    added = sum(parts, grid.histogram(scores[600:]))
    assert np.array_equal(added.keys, whole.keys) and added.sums == pytest.approx(whole.sums)
    assert added.sums.sum(0) * added.unit == pytest.approx([weights[30:].sum(), (weights[30:] ** 2).sum()])


@pytest.mark.parametrize("rows", [24, 400])
def test_weighted_rows_are_covered_as_the_population_is(rng, rows):
    scores, weights = sampled(rng, 3000)
    adapter, state, covered, total = adapter_of([scores], 0.1, "absolute", weights=[weights]), START, 0, 0
    # The population's quantile is 2.87, and that of the rows as they come is 1.79.
    assert adapter.thresholds(state)[0] == pytest.approx(2.87, rel=0.08)
    for _ in range(1000):
        scores, weights = sampled(rng, rows, 1.5)
        covered, total = covered + weights @ (scores <= adapter.thresholds(state)), total + weights.sum()
        state = learn(adapter, state, scores, weights=weights)
    assert covered / total == pytest.approx(0.9, abs=0.004)
    # Five windows of 400 rows are worth 411 effective ones, and no pool holds under 150.
    assert state.pools[0].rows == pytest.approx(max(5 * rows * 2.9**2 / 40.9, 150), rel=0.15)


def test_the_first_pool_holds_calibrations_weights(rng):
    scores, weights = sampled(rng, 3000)
    adapter, (fresh, worth) = adapter_of([scores], 0.1, "absolute", weights=[weights]), sampled(rng, 500)
    moved = adapter.thresholds(learn(adapter, START, fresh, weights=worth))
    assert moved == pytest.approx(adapter.thresholds(START), rel=0.06)


@pytest.mark.parametrize("options", [{}, {"method": "mondrian", "by": "shop"}])
def test_a_weighted_model_starts_from_its_own_thresholds(rng, options):
    scores, weights = sampled(rng, 2000)
    X = pd.DataFrame({"shop": np.repeat(["a", "b", "rare"], [1000, 995, 5])})
    zero = DummyRegressor().fit(X, 0 * scores)
    model = mc.calibrate(zero, X, scores, score="absolute", sample_weight=weights, **options)
    served = model.predict(X.drop_duplicates())["upper"]
    assert set(model.spec.adapter.thresholds(START)) == set(served) and served.min() > 2.5


def test_weights_that_are_equal_within_each_group_change_nothing(rng):
    adapter = adapter_of([errors(rng, 200) for _ in range(3)], 0.1, "absolute")
    plain = weighted = START
    for _ in range(30):
        scores, groups = 2 * errors(rng, 200), rng.integers(0, 2, 200)
        plain = learn(adapter, plain, scores, groups)
        weighted = learn(adapter, weighted, scores, groups, weights=np.array([0.001, 70.0])[groups])
    assert adapter.thresholds(weighted) == pytest.approx(adapter.thresholds(plain), rel=0.012)
    assert weighted.pools[0].rows == pytest.approx(plain.pools[0].rows)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_correction_goes_on_when_the_weights_change_their_scale(rng, factor):
    adapter = adapter_of([errors(rng, 2000)], 0.1, "absolute")
    state = learn(adapter, START, errors(rng, 300))
    for _ in range(60):
        state = learn(adapter, state, 2 * errors(rng, 300), weights=np.full(300, factor))
    assert adapter.thresholds(state)[0] == pytest.approx(2 * 1.645, rel=0.06)


def spells(states):
    return sorted({(each.direction, each.onset_step, each.fired_step) for each in states if each.firing})


@pytest.mark.parametrize(("missed", "direction"), [(150, "under"), (0, "over")])
def test_model_drift_fires_after_three_weeks_and_resolves(missed, direction):
    states = drift_states(np.repeat([50, missed, 50], 40), 500)
    assert spells(states) == [(direction, 40, 60)]
    assert states[79].frozen_coverage == pytest.approx(1 - missed / 500)
    assert states[90].firing and not states[100].firing


def test_model_drift_neither_flaps_at_its_bar_nor_fires_on_a_bad_fortnight(rng):
    assert len(spells(drift_states(rng.binomial(500, np.repeat([0.3, 0.19], [30, 700])), 500))) == 1
    assert not spells(drift_states(np.repeat([50, 500, 50], 14), 500))


@pytest.mark.parametrize(("days", "rows", "fired"), [(1 / 24, 100, 503), (7, 500, 5), (1, 2, 209)])
def test_model_drift_lasts_in_days_and_needs_rows(days, rows, fired):
    assert spells(drift_states(np.full(600, rows // 2), rows, days=days)) == [("under", 0, fired)]


@pytest.mark.parametrize("expected", [0, 0.002])
def test_coverage_that_ties_kept_high_at_calibration_is_not_drift(rng, expected):
    assert not spells(drift_states(rng.binomial(24, expected, 365), 24, expected=expected))


@pytest.mark.parametrize(("alpha", "rows"), [(0.1, 500), (0.05, 50), (0.2, 24)])
def test_model_drift_is_quiet_in_healthy_years_that_swing(rng, alpha, rows):
    """Rows of a day correlate at 0.06, days at 0.5, and the first 20 days calibrate."""
    swings = lfilter([np.sqrt(0.75)], [1, -0.5], rng.normal(size=(100, 385)))
    shifts = ndtri(betaincinv(alpha * (1 / 0.06 - 1), (1 - alpha) * (1 / 0.06 - 1), ndtr(swings)))
    fired = 0
    for year in shifts:
        threshold = conformal_quantile(np.repeat(year[:20], 100) + rng.normal(size=2000), alpha=alpha)
        fired += bool(
            spells(drift_states(rng.binomial(rows, ndtr(year[20:] - threshold)), rows, alpha=alpha))
        )
    assert fired <= 1


def test_a_growing_business_is_corrected_and_warned_of_once():
    table = pd.read_csv(real_data("hour.csv"))
    early = table["dteday"] < "2011-09-01"
    usual = table["cnt"].where(early).groupby([table["hr"], table["workingday"]]).transform("mean")
    scores = (table["cnt"] - usual).abs()
    days = [day.to_numpy() for _, day in scores[~early].groupby(table["dteday"])]
    served, rows = served_thresholds(scores[early], days, delay=2), [len(day) for day in days]
    covered = sum(np.sum(day <= threshold) for day, threshold in zip(days, served, strict=True))
    assert covered / sum(rows) == pytest.approx(0.9, abs=0.005)
    assert len(spells(drift_states([np.sum(day > served[0]) for day in days], rows))) == 1
