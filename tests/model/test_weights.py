"""Sample weights in calibration and evaluation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression, LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.storage import load_spec, save_spec
from mlflow_conformal.stats.conformal.quantile import sorted_quantile
from mlflow_conformal.stats.conformal.recalibration import fit_recalibrator
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.metrics.tally import rate_interval, tally_rows
from tests.support.sampled import Risk, population, sampled

HELD = sampled(20_000, 0)


def weighted(model=None, rows=HELD, **settings):
    return mc.calibrate(model or Risk(), rows[["x", "shop"]], rows.y, sample_weight=rows.w, **settings)


def task(kind):
    """Return a model with unequal widths, and fresh rows with their labels and weights."""
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(size=(3_000, 2)), columns=["a", "b"])
    y = X.a + rng.normal(size=3_000) * np.exp(X.b / 2)
    y = {"regression": y, "binary": (y > 0.5).astype(int), "multiclass": np.digitize(y, [-1, 1])}[kind]
    base = (LinearRegression() if kind == "regression" else LogisticRegression()).fit(X[:500], y[:500])
    model = mc.calibrate(
        base, X[500:2_000], y[500:2_000], score="normalized" if kind == "regression" else None
    )
    return model, X[2_000:], np.asarray(y[2_000:]), rng.integers(0, 6, 1_000)


def test_the_new_row_counts_at_the_largest_weight():
    scores, weights = np.arange(1.0, 7.0), np.array([4.0, 1, 1, 1, 1, 4])
    # Of 12 + 4, half is reached at the fifth score, and three quarters at the sixth.
    assert [sorted_quantile(scores, alpha, weights) for alpha in (0.75, 0.5, 0.25)] == [1, 5, 6]
    with pytest.raises(mc.InputError, match="sum to 4 times the largest, got 3"):
        sorted_quantile(scores, 0.2, weights)


@pytest.mark.parametrize("settings", [{}, {"method": "mondrian", "by": "shop"}, {"recalibration": "platt"}])
def test_coverage_holds_for_the_population(settings):
    everyone = population(50_000, 10_000)
    models = [weighted(rows=sampled(10_000, seed), **settings) for seed in range(12)]
    coverages = [mc.evaluate(each, everyone, everyone.y).metrics["coverage/empirical"] for each in models]
    assert 0.897 < np.mean(coverages) < 0.91


def test_without_its_weights_a_sample_misses_the_target():
    everyone, model = population(50_000, 10_000), mc.calibrate(Risk(), HELD[["x"]], HELD.y)
    assert mc.evaluate(model, everyone, everyone.y).metrics["coverage/empirical"] > 0.95


def test_a_class_of_one_weight_keeps_its_own_threshold():
    plain = mc.calibrate(Risk(), HELD[["x", "shop"]], HELD.y, method="mondrian")
    pd.testing.assert_frame_equal(weighted(method="mondrian").predict(HELD), plain.predict(HELD))


@pytest.mark.parametrize("method", ["platt", "isotonic", "auto"])
def test_recalibration_undoes_the_sampling(method):
    everyone, model = population(50_000, 10_000), weighted(Risk(np.log(10)), recalibration=method)
    assert model.predict(everyone).probability.mean() == pytest.approx(everyone.y.mean(), abs=0.015)


def test_isotonic_agrees_with_scikit_learn():
    said = Risk(1).predict_proba(HELD)
    ours = fit_recalibrator("isotonic", said, HELD.y.to_numpy(), HELD.w.to_numpy()).apply(said)[:, 1]
    assert ours == pytest.approx(IsotonicRegression().fit_transform(said[:, 1], HELD.y, sample_weight=HELD.w))


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_metrics_agree_with_scikit_learn(kind):
    model, X, y, w = task(kind)
    found, said = mc.evaluate(model, X, y, sample_weight=w).metrics, model.predict(X)
    if kind == "regression":
        expected = {names.RMSE: metrics.mean_squared_error(y, said.prediction, sample_weight=w) ** 0.5}
    else:
        chances = model.base.predict_proba(X)
        expected = {
            names.ACCURACY: metrics.accuracy_score(y, said.prediction, sample_weight=w),
            names.LOG_LOSS: metrics.log_loss(y, chances, sample_weight=w),
        }
    if kind == "binary":
        expected[names.BRIER] = metrics.brier_score_loss(y, chances[:, 1], sample_weight=w)
        area = metrics.roc_auc_score(y, chances[:, 1], sample_weight=w)
        assert found[names.AUC] == pytest.approx(area, abs=5e-4)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_whole_weights_give_the_figures_of_repeated_rows_in_any_chunks(kind):
    model, X, y, w = task(kind)
    found, rows = mc.evaluate(model, X, y, sample_weight=w).metrics, np.repeat(np.arange(len(w)), w)
    repeated = mc.evaluate(model, X.iloc[rows], y[rows]).metrics
    of_size = (names.COVERAGE_LOW, names.COVERAGE_HIGH, names.CALIBRATION_P)
    figures = [name for name in repeated if not name.startswith("rows/") and name not in of_size]
    assert [found[name] for name in figures] == pytest.approx([repeated[name] for name in figures])

    outcomes = replace(score(FromModel(model).predict(X), y), weights=w * 1e6)
    chunks = (summarise(outcomes.take(np.flatnonzero(w == each))) for each in range(1, 6))
    assert Report(sum(chunks, Summary()), model.spec.reference).metrics == pytest.approx(found)


def test_an_interval_takes_the_effective_size_or_less():
    weights, labelled = np.repeat([1.0, 10.0], [500, 50]), np.ones(550, bool)
    light, heavy = (
        tally_rows(labelled, ~np.isin(np.arange(550), rows), weights)
        for rows in (range(100), range(500, 510))
    )
    size = 1_000**2 / 5_500
    assert light.interval == pytest.approx(rate_interval(0.9 * size, size))
    # With every miss on a heavy row, the variance is (10 * 81 + 40 * 1 + 500 * 0.01) / 1000^2.
    assert heavy.evidence[1] == pytest.approx(0.09 / 855e-6)


def test_equal_weights_change_nothing():
    plain = mc.calibrate(Risk(), HELD[["x", "shop"]], HELD.y, recalibration="platt")
    same = weighted(rows=HELD.assign(w=0.3), recalibration="platt")
    assert same.spec.threshold() == plain.spec.threshold()
    assert (
        mc.evaluate(same, HELD, HELD.y, sample_weight=[7] * len(HELD)).to_dict()
        == mc.evaluate(plain, HELD, HELD.y).to_dict()
    )
    assert same.spec.reference.summary.total.weights is None


def test_a_row_of_weight_zero_is_left_out():
    some = HELD.assign(w=HELD.w * (HELD.index % 2))
    assert weighted(rows=some).spec.threshold() == weighted(rows=HELD[1::2]).spec.threshold()


@pytest.mark.parametrize("settings", [{}, {"method": "mondrian", "by": "shop"}])
def test_weights_are_stored_for_any_alpha(tmp_path, settings):
    model = weighted(**settings)
    save_spec(model.spec, tmp_path)
    loaded = replace(model, spec=load_spec(tmp_path))
    pd.testing.assert_frame_equal(
        loaded.predict(HELD, alpha=0.2), weighted(alpha=0.2, **settings).predict(HELD)
    )
    before, after = (Report(each.spec.reference.summary, each.spec.reference) for each in (model, loaded))
    assert after.to_dict() == before.to_dict()


def test_a_column_of_weights_is_no_feature():
    model = mc.calibrate(Risk(), HELD[["x", "w"]], HELD.y, sample_weight="w")
    assert list(model.spec.inputs) == ["x"]
    assert model.spec.threshold() == weighted().spec.threshold()


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-1, "got -1"), (None, "in every row"), (np.inf, "got inf"), ("heavy", "heavy"), (0, "only zeros")],
)
def test_bad_weights_are_refused(weight, message):
    weights = [weight] + [0] * (len(HELD) - 1)
    with pytest.raises(mc.InputError, match=message):
        mc.calibrate(Risk(), HELD[["x"]], HELD.y, sample_weight=weights)
    with pytest.raises(mc.InputError, match=message):
        mc.evaluate(weighted(), HELD, HELD.y, sample_weight=weights)


@pytest.mark.parametrize(
    "settings", [{"method": "kernel"}, {"method": "localized"}, {"recalibration": "venn_abers"}]
)
def test_what_cannot_use_weights_refuses_them(settings):
    with pytest.raises(mc.InputError, match=r"(?i)weights"):
        weighted(**settings)


def test_a_weighted_model_says_when_rows_have_no_weights():
    assert any(
        "each of these rows counts once" in note for note in mc.evaluate(weighted(), HELD, HELD.y).notes
    )
    with pytest.warns(UserWarning, match="pass sample_weight"):
        mc.calibrate(weighted(), HELD, HELD.y)
