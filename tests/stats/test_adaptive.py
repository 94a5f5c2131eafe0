"""Self-correcting thresholds, and the warning that the correction is large and lasting."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import betaincinv, expit, ndtr, ndtri

from mlflow_conformal.stats import conformal_quantile
from mlflow_conformal.stats.conformal.adaptive import Adapter, AdaptiveState, ScoreGrid
from mlflow_conformal.stats.metrics.histogram import Histogram
from mlflow_conformal.store import schema
from mlflow_conformal.stored import Document
from tests.support.adapting import drift_states, learn, served_thresholds
from tests.support.components import real_data

POOLS = Document(schema.Pools)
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
    adapter = Adapter.of([HUNDRED], 0.1, "absolute")
    assert adapter.thresholds(START).tolist() == [91.0]
    pool = learn(adapter, START, [*range(1, 17), 95, 95, 95, 95]).pools[0]
    # 4 misses where 2 were due, over the 150 rows of a full memory, at a gain of 0.3 * 5 / 5.5.
    assert pool.level == pytest.approx(0.1 - 0.3 * 5 / 5.5 * 2 / 150)
    # Of 120 rows, 11.4 may lie above the threshold. Above 93 lie 7 old and 4 new ones.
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
    windows = factor * (errors(rng, 140, 300) - band)
    served = served_thresholds(errors(rng, 2000) - band, windows, "cqr" if band else "absolute", delay=2)
    assert coverage(windows[70:], served[70:]) == pytest.approx(0.9, abs=0.012)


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
    windows = 50 * errors(rng, 80, 300)
    served = served_thresholds(np.zeros(500), windows)
    assert served[0] == 0 and coverage(windows[20:], served[20:]) == pytest.approx(0.9, abs=0.03)


def test_unknown_labels_teach_nothing(rng):
    adapter, known = Adapter.of([np.sort(rng.random(500))], 0.1, "lac"), rng.random(200)
    assert learn(adapter, START, [np.inf] * 50) == START
    assert learn(adapter, START, [*known, *[np.inf] * 50]) == learn(adapter, START, known) != START


@pytest.mark.parametrize("score", ["absolute", "lac"])
def test_no_threshold_is_infinite(score):
    assert np.isfinite(served_thresholds(HUNDRED / 128, np.full((150, 50), 1e308), score)).all()


@pytest.mark.parametrize("rows", [24, 500])
@pytest.mark.parametrize("garbage", [0.0, 1e9])
def test_one_huge_batch_of_garbage_moves_little_and_fades(rng, rows, garbage):
    calibration, windows = errors(rng, 2000), list(errors(rng, 50, rows))
    clean = served_thresholds(calibration, windows, delay=2)
    windows[20] = np.full(100 * rows, garbage)
    ratio = served_thresholds(calibration, windows, delay=2) / clean
    assert ratio.min() > 0.85 and ratio.max() < 1.5 and ratio[40:].mean() == pytest.approx(1, abs=0.08)


def test_a_threshold_at_most_doubles_or_falls_by_a_third(rng):
    sizes = np.repeat([1e6, 1e-6], 40)[:, None]
    served = served_thresholds(errors(rng, 2000), sizes * errors(rng, 80, 100))
    moves = served[1:] / served[:-1]
    assert 2 / 3 < moves.min() < 1 < moves.max() < 2.04


def test_a_tiny_window_among_large_ones_counts_for_its_rows(rng):
    adapter = Adapter.of([np.sort(errors(rng, 2000))], 0.1, "absolute")
    state = learn(adapter, START, errors(rng, 500))
    assert adapter.thresholds(learn(adapter, state, [9, 9])) == pytest.approx(adapter.thresholds(state), 0.02)


def test_labels_a_week_late_in_hourly_windows_do_not_make_it_swing(rng):
    windows = 1.5 * errors(rng, 1500, 50)
    served = served_thresholds(errors(rng, 2000), windows, delay=169)
    assert served[900:] == pytest.approx(1.5 * 1.645, rel=0.1)


def test_groups_move_alone_and_those_without_scores_share_the_last(rng):
    own = [np.sort(errors(rng, 200)), np.empty(0), np.sort(5 * errors(rng, 200))]
    adapter = Adapter.of([*own, np.sort(np.concatenate(own))], 0.1, "absolute")
    first = adapter.thresholds(START)
    assert first.tolist() == [conformal_quantile(adapter.scores[g], alpha=0.1) for g in (0, 3, 2, 3)]
    moved = adapter.thresholds(learn(adapter, START, 3 * errors(rng, 100), 0))
    assert moved[0] > first[0] and moved[1:].tolist() == first[1:].tolist()
    large = 20 * errors(rng, 100)
    shared = adapter.thresholds(state := learn(adapter, START, large, np.tile([1, -1], 50)))
    assert shared[1] == shared[3] > first[3] and state == learn(adapter, START, large, -1)
    assert adapter.update(START, adapter.grid.histogram(large), [0] * 4, [0] * 4, 1).pools.keys() == {3}


def test_groups_with_a_row_or_two_a_window_are_steady_and_on_target(rng):
    own = [np.sort(errors(rng, 30)) for _ in range(20)]
    adapter, state, covered = Adapter.of([*own, np.sort(np.concatenate(own))], 0.1, "absolute"), START, []
    for _ in range(300):
        groups = np.repeat(np.arange(20), rng.integers(0, 4, 20))
        scores = 1.3 * errors(rng, len(groups))
        covered.extend(scores <= adapter.thresholds(state)[groups])
        state = learn(adapter, state, scores, groups, delay=2)
    assert np.mean(covered[3000:]) == pytest.approx(0.9, abs=0.012)
    assert adapter.thresholds(state)[:-1] == pytest.approx(1.3 * 1.645, rel=0.2)
    assert len(POOLS.write(state)) < 20 * 600


def test_a_state_stored_after_every_window_gives_the_same_thresholds(rng):
    scores = [np.sort(rng.normal(size=300)) for _ in range(3)]
    adapter, kept, stored = Adapter.of(scores, 0.1, "cqr"), START, POOLS.write(START)
    for day in range(40):
        window = rng.normal(day / 10, size=60), rng.integers(0, 3, 60)
        kept = learn(adapter, kept, *window)
        state = learn(Adapter.of(scores, 0.1, "cqr"), POOLS.read(stored, "Pools"), *window)
        stored = POOLS.write(state)
    assert POOLS.read(stored, "Pools") == kept != START


def test_misses_as_served_steer_the_level(rng):
    adapter, window = Adapter.of([np.sort(errors(rng, 2000))], 0.1, "absolute"), errors(rng, 500)
    narrow, wide = (learn(adapter, START, window, served=np.array([q])).pools[0] for q in (1.0, 3.0))
    assert narrow.level < 0.1 < wide.level and narrow.threshold > wide.threshold
    assert replace(narrow, level=wide.level, threshold=wide.threshold) == wide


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
