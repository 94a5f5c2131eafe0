import json
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from mlflow_conformal.errors import InputError
from mlflow_conformal.model.model_schema import SUMMARY
from mlflow_conformal.stats.metrics.evaluation import coverage_by_width, width_quantile
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.metrics.tally import (
    PROBABILITY_KEYS,
    Moments,
    Tally,
    probability_keys,
    rate_interval,
    width_keys,
)
from mlflow_conformal.stats.outcomes import Groups
from tests.support.stated import binary_draw, classified, multiclass_draw, regressed

TASKS = ["binary", "multiclass", "regression"]


def untidy_outcomes(task, rng, rows):
    """Rows with flags, missing labels, and either unknown labels or infinite intervals."""
    blank = rng.random(rows) < 0.2
    if task == "regression":
        point = rng.normal(50, 10, rows)
        half_width = np.where(rng.random(rows) < 0.05, np.inf, rng.lognormal(size=rows))
        truth = np.where(blank, np.nan, point + rng.normal(size=rows))
        outcomes = regressed(point, truth, half_width=half_width, levels=rng.random(rows))
    else:
        stated, truth = multiclass_draw(rng, rows, 2 if task == "binary" else 5)
        unknown = ~blank & (rng.random(rows) < 0.15)
        truth = np.where(blank, np.nan, np.where(unknown, -1, truth))
        names = Groups(np.where(unknown, rng.integers(30, size=rows), -1), tuple(f"u{n}" for n in range(30)))
        outcomes = replace(classified(stated[:, 1] if task == "binary" else stated, truth), unknown=names)
    return replace(outcomes, forecast=replace(outcomes.forecast, flags={"pooled": rng.random(rows) < 0.1}))


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, part in parts for where, leaf in leaves(part, (*path, key)).items()}


def assert_same(first, second):
    assert leaves(SUMMARY.dump(first)) == pytest.approx(leaves(SUMMARY.dump(second)), rel=1e-9, abs=1e-12)


def stored(summary):
    return SUMMARY.read(SUMMARY.write(summary), "A summary")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(8))
def test_summaries_add_under_any_chunking_and_order(task, seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(1, 600))
    outcomes, codes = untidy_outcomes(task, rng, rows), rng.integers(-1, 3, rows)

    def summary_of(part):
        return summarise(outcomes.take(part), {"region": Groups(codes[part], ("EU", "US", "a|b"))})

    order, cuts = rng.permutation(rows), [0, 0, *sorted(rng.integers(0, rows, 6)), rows]
    parts = [stored(summary_of(order[start:end])) for start, end in pairwise(cuts)]
    whole = summary_of(slice(None))
    assert_same(sum(parts, Summary()), whole)
    assert_same(sum(parts[4:], Summary()) + sum(parts[3::-1], Summary()), whole)
    assert SUMMARY.dump(stored(whole)) == SUMMARY.dump(whole)


def test_every_row_of_a_long_input_is_counted_once():
    log_odds, truth = binary_draw(np.random.default_rng(0), 200_001)
    outcomes = classified(expit(log_odds), truth)
    summary = summarise(outcomes)
    assert summary.total == Tally(200_001, 200_001, outcomes.covered.sum())
    assert summary.confidence.sums[:, 0].sum() == summary.widths.sums[:, 0].sum() == 200_001
    assert summary.brier.mean == pytest.approx(np.mean((expit(log_odds) - truth) ** 2), rel=1e-12)


@pytest.mark.parametrize("task", TASKS)
def test_zero_rows_add_nothing(task):
    outcomes = untidy_outcomes(task, np.random.default_rng(0), 50)
    nothing = stored(summarise(outcomes.take(slice(0))))
    assert nothing.total == Tally() and nothing.total.coverage is None
    assert_same(nothing + summarise(outcomes), summarise(outcomes))


def test_an_empty_set_is_a_miss_and_stays_in_the_denominator():
    summary = summarise(classified([0.5, 0.9], [1, 1], q=0.3))
    assert summary.total == Tally(2, 2, 1)
    assert summary.by_set_size == {"0": Tally(1, 1, 0), "1": Tally(1, 1, 1)}


def test_missing_labels_count_towards_width_only():
    summary = summarise(regressed([1, 1, 1], [1, np.nan, 5], half_width=1))
    assert summary.total == Tally(3, 2, 1)
    assert summary.width == Moments(3, 2.0, 0.0)


def test_an_unknown_label_is_a_named_miss_with_no_brier_score():
    outcomes = replace(classified([0.9, 0.9], [1, -1]), unknown=Groups(np.array([-1, 0]), ("z",)))
    summary = summarise(outcomes)
    assert summary.total == Tally(2, 2, 1)
    assert summary.unknown_labels == {"z": 1}
    assert (summary.brier.count, summary.brier.mean) == (1, pytest.approx(0.01))


def test_values_near_a_billion_keep_their_spread():
    values = 1e9 + np.random.default_rng(0).normal(size=1000)
    added = sum((Moments.of(part) for part in np.array_split(values, 37)), Moments())
    assert added.variance == pytest.approx(np.var(values - 1e9, ddof=1), rel=1e-6)


@pytest.mark.parametrize("endless", [np.inf, np.finfo(float).max])
@pytest.mark.filterwarnings("error")
def test_infinite_widths_are_counted_and_kept_out_of_the_sums(endless):
    summary = stored(summarise(regressed([0, 0], [0, 9], half_width=np.array([1, endless]))))
    assert summary.total == Tally(2, 2, 2)
    assert summary.counts["unbounded"] == 1
    assert summary.width == summary.interval_score == Moments(1, 2.0, 0.0)


def test_a_label_too_large_to_square_is_refused():
    with pytest.raises(InputError, match=r"got a size of 1e\+300"):
        summarise(regressed([0, 0], [1, -1e300]))


def test_a_thousand_classes_take_bounded_memory_and_storage():
    outcomes = classified(*multiclass_draw(np.random.default_rng(0), 5000, 1000, spread=3))
    tracemalloc.start()
    summary = summarise(outcomes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6
    assert len(json.dumps(SUMMARY.dump(summary))) < 2e6
    assert summary.per_class.sums[:, 0].sum() == 5000 * 1000


@pytest.mark.parametrize("classes", [2, 50, 1000])
def test_keys_rise_with_probability_and_stay_within_their_class(classes):
    probability = np.sort(np.concatenate([[0, 1], expit(np.linspace(-40, 40, 20_001))]))
    keys = probability_keys(probability, classes=classes)
    assert np.all(np.diff(keys) >= 0) and 0 <= keys[0] < keys[-1] < PROBABILITY_KEYS


def test_width_keys_take_64_steps_to_double():
    assert width_keys(np.array([0, 0.5, 1, 1.011, 2.0**200])).tolist() == [-6400, -64, 0, 1, 12800]


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_width_quantiles_are_within_a_step(scale):
    half_width = scale * np.random.default_rng(0).lognormal(size=5000)
    widths = summarise(regressed(np.zeros(5000), np.zeros(5000), half_width=half_width)).widths
    for share in (0.1, 0.5, 0.9):
        assert width_quantile(widths, share) == pytest.approx(2 * np.quantile(half_width, share), rel=0.011)


def test_coverage_by_width_parts_the_rows_in_four():
    summary = summarise(regressed(np.zeros(8), np.full(8, 2.5), half_width=np.arange(1.0, 9.0)))
    assert coverage_by_width(summary.widths) == {
        "2 to 4": Tally(2, 2, 0),
        "6 to 8": Tally(2, 2, 2),
        "10 to 12": Tally(2, 2, 2),
        "14 to 16": Tally(2, 2, 2),
    }


def test_widths_that_print_alike_lose_no_rows():
    edge = 2 ** (0.5 / 64) / 2
    summary = summarise(regressed([0, 0], [0, 0], half_width=np.array([edge - 1e-6, edge + 1e-6])))
    assert coverage_by_width(summary.widths) == {"1.005": Tally(2, 2, 2)}


@pytest.mark.parametrize(("hits", "trials"), [(0, 7), (7, 7), (450, 500)])
def test_the_interval_is_clopper_pearson(hits, trials):
    assert rate_interval(hits, trials) == pytest.approx(tuple(binomtest(hits, trials).proportion_ci()))
