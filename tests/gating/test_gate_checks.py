"""The gate's checks on rows, without a registry."""

import pickle
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from mlflow_conformal import InputError, calibrate
from mlflow_conformal.gating.checks import for_candidate, read_policy
from mlflow_conformal.gating.rows import examine_rows
from mlflow_conformal.gating.rules import absolute_checks
from mlflow_conformal.gating.trial import Shortfalls, TrialMeter
from mlflow_conformal.measure.chunks import LabelledRows
from mlflow_conformal.options.versions import Policy
from mlflow_conformal.sources import open_source
from mlflow_conformal.stats.metrics.margins import Days
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from tests.support.candidates import BOTH, ONE, conformal, draw, examine, fit
from tests.support.components import real_data

TASKS = {
    "regression": {"width"},
    "binary": {"width", "set_size", "brier"},
    "multiclass": {"width", "brier"},
}


def not_passed(checks):
    return {name: check.decision for name, check in checks.items() if check.decision != "pass"}


@pytest.mark.parametrize(("task", "compared"), TASKS.items())
def test_an_equal_successor_passes_and_a_worse_one_fails(task, compared):
    rows, incumbent = draw(task, 4000, 0), conformal(task, 1)
    ruling, checks = examine(rows, conformal(task, 2), incumbent)
    assert ruling == "pass" and set(checks) == {"coverage", "informative", "leakage", *compared}
    ruling, checks = examine(rows, conformal(task, 2, features=ONE), incumbent)
    # A binary model's width is close to its ceiling of 1 here, and set size tells more.
    telling = compared - {"width"} if task == "binary" else compared
    assert ruling == "fail" and not_passed(checks) == dict.fromkeys(telling, "fail")


def test_a_check_holds_its_value_interval_and_limit():
    rows, candidate, incumbent = draw("binary", 4000, 0), conformal("binary", 2), conformal("binary", 1)
    ours, theirs = candidate.predict(rows), incumbent.predict(rows)
    checks = examine(rows, candidate, incumbent)[1]
    coverage, brier = checks["coverage"], checks["brier"]
    assert coverage.value == rows.y.between(ours.lower, ours.upper).mean()
    assert (coverage.limit, coverage.bound, coverage.rows) == (0.87, "at least", 4000)
    losses = [(each.probability - rows.y) ** 2 for each in (ours, theirs)]
    assert brier.value == pytest.approx((losses[0] - losses[1]).mean())
    assert brier.high - brier.value == pytest.approx(1.96 * (losses[0] - losses[1]).sem(), rel=1e-3)
    assert brier.limit == pytest.approx(0.05 * losses[1].mean())


@pytest.mark.parametrize("rows", [0, 1, 40, 150])
def test_too_few_rows_ask_for_more(rows):
    ruling, checks = examine(draw("binary", rows, 3), conformal("binary", 2), conformal("binary", 1))
    assert ruling == "insufficient" and checks["coverage"].rows_needed == 790


def test_a_few_lucky_rows_do_not_pass():
    ruling, checks = examine(draw("regression", 50, 0, noise=0), conformal("regression", 1))
    assert (ruling, checks["coverage"].value, checks["coverage"].rows_needed) == ("insufficient", 1, 100)


def test_rows_without_labels_are_no_evidence():
    ruling, checks = examine(draw("binary", 2000, 0).assign(y=None), conformal("binary", 1))
    assert (ruling, checks["coverage"].value) == ("insufficient", None)


def test_labels_of_another_coding_are_bad_input():
    with pytest.raises(InputError, match="No label matches"):
        examine(draw("binary", 200, 0).assign(y="maybe"), conformal("binary", 1))


@pytest.mark.parametrize(
    "keywords", [{}, {"score": "normalized"}, {"method": "localized"}, {"method": "kernel"}]
)
@pytest.mark.parametrize("noise", [0.5, 1.7, 4])
def test_an_incumbent_off_its_target_is_measured_at_the_threshold_that_would_meet_it(noise, keywords):
    rows, stale = draw("regression", 2000, 0, noise=2), conformal("regression", 1, noise=noise, **keywords)
    ruling, checks = examine(rows, conformal("regression", 2, noise=2), stale)
    assert ruling == "pass" and checks["width"].limit == pytest.approx(0.1 * 2 * 1.645 * 2, rel=0.06)
    held = draw("regression", 2000, 3, noise=2)
    dummy = calibrate(DummyRegressor().fit(held[["a"]], held.y), held[["a"]], held.y)
    for worse in (dummy, conformal("regression", 2, noise=2000)):
        assert not_passed(examine(rows, worse, stale)[1]) == {"width": "fail"}


@pytest.mark.parametrize("keywords", [{}, {"score": "aps"}, {"method": "mondrian"}])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_classifier_is_levelled_too(task, keywords):
    stale, rows = conformal(task, 1, noise=0.3, **keywords), draw(task, 3000, 0, noise=2).assign(w=1.0)
    rows.loc[::3, "w"] = 9.0
    meter = TrialMeter(conformal(task, 2), "y", (), stale, weight="w")
    trial = meter(rows[:1000]) + meter(rows[1000:])
    levelled = replace(meter, shift=trial.shortfalls.shift_for(0.95))(rows)
    assert trial.comparison["coverage"].incumbent.mean < 0.9
    assert levelled.comparison["coverage"].incumbent.mean == pytest.approx(0.95, abs=0.002)


def test_the_shortfalls_of_many_rows_stay_small_and_keep_their_quantiles():
    values = np.random.default_rng(0).exponential(size=(10, 50_000))
    added = sum((Shortfalls.of(each, None) for each in values), Shortfalls())
    assert len(added.values) <= 2**15
    assert np.mean(values <= added.shift_for(0.9)) == pytest.approx(0.9, abs=3e-4)


def test_an_equal_successor_passes_on_easy_rows():
    easy = draw("regression", 4000, 0, noise=0.7)
    assert examine(easy, conformal("regression", 2), conformal("regression", 1))[0] == "pass"


def test_a_stale_classifier_still_blocks_a_worse_one():
    stale = conformal("binary", 1, noise=0.4)
    assert not_passed(examine(draw("binary", 4000, 0), conformal("binary", 2, features=ONE), stale)[1]) == {
        "brier": "fail",
        "set_size": "fail",
    }


def test_models_are_compared_at_the_candidates_alpha():
    rows, loose = draw("regression", 8000, 0), conformal("regression", 1, alpha=0.3)
    assert examine(rows, conformal("regression", 2), loose)[0] == "pass"
    worse = conformal("regression", 2, features=ONE, alpha=0.3)
    assert not_passed(examine(rows, worse, conformal("regression", 1), min_coverage=0.6)[1]) == {
        "width": "fail"
    }


def test_a_weaker_promise_must_be_asked_for():
    models = conformal("regression", 1, alpha=0.3), conformal("regression", 2)
    assert not_passed(examine(draw("regression", 4000, 0), *models)[1]) == {"target": "fail"}
    assert examine(draw("regression", 4000, 0), *models, min_coverage=0.65)[0] == "pass"


def other_classes():
    rows = draw("binary", 500, 1).assign(y=lambda rows: rows.y + 1)
    return calibrate(LogisticRegression().fit(rows[["a"]], rows.y), rows[["a"]], rows.y)


@pytest.mark.parametrize(
    ("incumbent", "reason"),
    [
        (lambda: conformal("regression", 1), "task is regression"),
        (other_classes, "classes ['0', '2']"),
        (lambda: conformal("binary", 1), "lack the incumbent's columns ['b']"),
        (lambda: conformal("binary", 1, features=ONE, target="churned"), "predicts 'churned'"),
    ],
)
def test_an_incumbent_that_cannot_be_compared_fails_closed(incumbent, reason):
    rows = draw("binary", 4000, 0).drop(columns="b")
    checks = examine(rows, conformal("binary", 2, features=ONE), incumbent())[1]
    assert not_passed(checks) == {"incumbent": "fail"}
    assert reason in checks["incumbent"].message and "--no-compare" in checks["incumbent"].message


def test_one_column_can_be_a_number_to_one_model_and_a_category_to_the_other(tmp_path):
    rows = draw("regression", 6000, 0).assign(a=lambda rows: rows.a.clip(-2, 2).round().astype(int))
    numbers, names = rows[list(BOTH)], rows[list(BOTH)].astype({"a": str})
    encoded = make_column_transformer((OneHotEncoder(), ["a"]), remainder="passthrough")
    models = [
        calibrate(learner.fit(X, rows.y), X[:2000], rows.y[:2000])
        for learner, X in [(LinearRegression(), numbers), (make_pipeline(encoded, LinearRegression()), names)]
    ]
    rows[2000:].to_csv(tmp_path / "rows.csv", sep=";", decimal=",")
    for data in (rows[2000:], tmp_path / "rows.csv"):
        for pair in (models, models[::-1]):
            ruling, checks = examine(data, *pair)
            assert ruling == "pass" and checks["width"].limit == pytest.approx(0.34, abs=0.02)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_covering_by_giving_every_class_does_not_pass(task):
    rows = draw(task, 4000, 0)
    blind = calibrate(DummyClassifier().fit(rows[["a"]], rows.y), rows[["a"]][:2000], rows.y[:2000])
    assert not_passed(examine(rows[2000:], blind)[1]) == {"informative": "fail"}


def test_one_infinite_interval_does_not_pass():
    spec = conformal("regression", 1).spec
    summary = Summary(Tally(2000, 2000, 1900), counts={"unbounded": 1})
    checks = {
        each.name: each
        for each in absolute_checks(summary, Days(), spec, for_candidate(Policy(), spec.reference))
    }
    assert not_passed(checks) == {"informative": "fail"}


def test_segments_are_checked_where_asked():
    def uneven(seed):
        quiet, noisy = draw("regression", 3000, seed, noise=0.5), draw("regression", 3000, seed + 1, noise=2)
        return pd.concat([quiet.assign(region="EU"), noisy.assign(region="US")], ignore_index=True)

    held_out, rows = uneven(0), uneven(2)
    X = held_out[[*BOTH, "region"]]
    pooled = calibrate(fit("regression"), X, held_out.y, segment=["region"])
    by_region = calibrate(fit("regression"), X, held_out.y, method="mondrian", by="region")
    assert examine(rows, pooled)[0] == examine(rows, by_region, segment="region")[0] == "pass"
    assert not_passed(examine(rows, pooled, segment="region")[1]) == {"coverage[region=US]": "fail"}
    untested = examine(rows[rows.region == "EU"], pooled, segment="region")[1]
    assert not_passed(untested) == {"coverage[region=US]": "insufficient"}
    blank = examine(rows.assign(shop=None), pooled, segment="shop")[1]
    assert not_passed(blank) == {"coverage[shop]": "insufficient"}
    with pytest.raises(InputError, match="200 values in a segment"):
        examine(rows, pooled, segment="a")


def test_absolute_limits():
    rows, model = draw("binary", 4000, 0), conformal("binary", 1)
    assert examine(rows, model, min_coverage=0.85, max_width=0.95, max_brier=0.2)[0] == "pass"
    checks = examine(rows, model, min_coverage=0.95, max_width=0.5, max_brier=0.1)[1]
    assert not_passed(checks) == dict.fromkeys(["min_coverage", "max_width", "max_brier"], "fail")


def test_calibration_rows_are_found_in_any_order_and_format(tmp_path):
    rows = pd.concat([draw("binary", 2000, 1)[:100], draw("binary", 1900, 0)]).sample(frac=1, random_state=0)
    rows.assign(y=rows.y.map({0: "FALSE", 1: "true"})).iloc[:, ::-1].to_csv(tmp_path / "rows.csv")
    leakage = examine(tmp_path / "rows.csv", conformal("binary", 1))[1]["leakage"]
    assert (leakage.decision, leakage.value) == ("fail", 0.05)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize(
    "export", [lambda rows: rows.round(6), lambda rows: rows.astype({"a": "float32", "b": "float32"})]
)
def test_calibration_rows_are_found_at_another_precision(task, export):
    leakage = examine(export(draw(task, 2000, 1)), conformal(task, 1))[1]["leakage"]
    assert (leakage.decision, leakage.value) == ("fail", pytest.approx(1, abs=0.01))


def test_fresh_rows_of_one_feature_are_no_leak_when_rounded():
    for seed in range(1, 41):
        model = conformal("binary", seed, features=ONE)
        assert examine(draw("binary", 2000, [9, seed]), model)[1]["leakage"].decision == "pass"


def test_a_change_of_positive_class_is_noted():
    rows, policy = (
        open_source(draw("binary", 500, 0)),
        for_candidate(Policy(), conformal("binary", 1).spec.reference),
    )
    for positive, noted in ((0, True), (1, False)):
        candidate = conformal("binary", 2, positive=positive)
        notes = examine_rows(
            LabelledRows(rows, rows), candidate, conformal("binary", 1), target="y", policy=policy
        ).notes
        assert any("probability is of '0', and the incumbent's of '1'" in note for note in notes) == noted


@pytest.mark.parametrize("features", [None, ["Month", "VisitorType", "Weekend", "Region", "TrafficType"]])
def test_the_shoppers_own_duplicates_are_not_leakage(features):
    table = pd.read_csv(real_data("online_shoppers_intention.csv")).sample(frac=1, random_state=0)
    table = table.astype({"Month": "category", "VisitorType": "category"})
    X, y = table[features or table.columns[:-1]], table.Revenue
    base = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(X[:4000], y[:4000])
    model = calibrate(base, X[4000:8000], y[4000:8000])
    checks = examine(table[8000:], model, by_class=True)[1]
    assert checks["leakage"].value > 0
    assert not_passed(checks) == {"coverage[class=True]": "fail"}
    assert examine(table[7000:11_000], model)[1]["leakage"].decision == "fail"


def test_the_measure_travels_and_its_results_add():
    measure = TrialMeter(conformal("binary", 2), "y", ("region",), conformal("binary", 1))
    measure, rows = pickle.loads(pickle.dumps(measure)), draw("binary", 3000, 0)
    whole, added = measure(rows), pickle.loads(pickle.dumps(measure(rows[900:]))) + measure(rows[:900])
    assert added.sketch.digest == whole.sketch.digest and added.summary.by_segment == whole.summary.by_segment
    assert vars(added.comparison["brier"].difference) == pytest.approx(
        vars(whole.comparison["brier"].difference)
    )
    flipped = rows.assign(y=np.where(rows.index == 7, 1 - rows.y, rows.y))
    assert measure(flipped).sketch.digest != whole.sketch.digest


def test_keywords_win_over_the_policy_file(tmp_path):
    path = tmp_path / "gate.yaml"
    path.write_text("width_margin: 0.2\nby_class: true\nsegment: region\nmax_width: 3\n")
    policy = read_policy(path, {"width_margin": 0, "by_class": False, "max_age": timedelta(days=1)})
    assert policy == Policy(width_margin=0, segment=("region",), max_width=3, max_age="24.000000h")
    path.write_text("max-width: 3\n")
    with pytest.raises(InputError, match="Did you mean 'max_width'"):
        read_policy(path, {})


@pytest.mark.parametrize(
    "keywords",
    [
        {"coverage_margin": 3},
        {"coverage_margin": 0.95},
        {"segment_margin": 0.95},
        {"width_margin": -1},
        {"max_width": float("nan")},
        {"width_margin": float("inf")},
        {"min_rows": 0},
        {"max_age": "soon"},
        {"by_class": True},
        {"max_brier": 0.1},
    ],
)
def test_a_policy_that_makes_no_sense_for_a_regressor_is_refused(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        for_candidate(read_policy(None, keywords), conformal("regression", 1).spec.reference)
