"""Bounds within a floor and a ceiling, groups of several columns, and rare classes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from mlflow_conformal import InputError, calibrate, evaluate
from mlflow_conformal.model.calibrate import Roles
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_refresh import calibrate_on_log
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.model.storage import load_spec, save_spec
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.stats import conformal_quantile
from mlflow_conformal.stats.conformal.adaptive import AdaptiveState
from mlflow_conformal.validation import parse_keywords
from tests.support.echo_models import SETUPS, EchoClassifier, EchoRegressor, example, keywords, outcomes_of

REGRESSORS = [each for each in SETUPS if each[0] == "regression"]


def reloaded(model, folder):
    """Return a model as it comes back from the disk."""
    save_spec(model.spec, folder)
    return ConformalModel(load_spec(folder), model.base, model.quantile_models)


def bounded(setup, rows):
    """Return a model whose target piles up on its floor and ceiling, and fresh rows."""
    base, X, y = example("regression", 2 * rows)
    y = y.clip(0, 1.5)
    return calibrate(base, X[:rows], y[:rows], **keywords(*setup), floor=0, ceiling=1.5), X[rows:], y[rows:]


def test_bounds_are_clipped_and_the_prediction_is_not(tmp_path):
    X, y = pd.DataFrame({"point": np.full(19, 20.0)}), 20.0 + np.arange(1, 20)
    model = reloaded(calibrate(EchoRegressor(), X, y, alpha=0.2, floor=0, ceiling=50), tmp_path)
    fresh = pd.DataFrame({"point": [-30.0, 5.0, 20.0, 40.0]})
    assert model.predict(fresh).to_numpy().tolist() == [
        [-30, 0, 0, 0],
        [5, 0, 21, 21],
        [20, 4, 36, 32],
        [40, 24, 50, 26],
    ]
    assert outcomes_of(model, fresh, [0, -1, 4, 51]).covered.tolist() == [True, False, True, False]


@pytest.mark.parametrize("setup", REGRESSORS, ids=str)
def test_clipped_intervals_keep_their_target_where_labels_pile_up(setup):
    model, X, y = bounded(setup, 3000)
    answer = model.predict(X)
    assert answer.lower.min() == 0 and answer.upper.max() == 1.5
    assert y.between(answer.lower, answer.upper).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("setup", [each for each in REGRESSORS if each[1] != "kernel"], ids=str)
def test_clipped_rows_have_exact_scores_from_the_model_and_its_log(setup):
    model, X, y = bounded(setup, 400)
    y = y.mask(np.arange(400) < 2, [-1.0, 2.0] * 200)
    predictions = FromModel(model).predict(X)
    outcomes = score(predictions, y, with_scores=True)
    assert outcomes.scores[:2].tolist() == [np.inf, np.inf]
    for value in outcomes.scores[2:40]:
        covered = score(predictions.at([value] * len(model.spec.score_groups)), y).covered
        assert (covered == (outcomes.scores <= value)).all()

    log = model.predict(X).assign(region=X["region"])
    source = served_columns(model.spec, list(log), {})
    assert (score(source.predict(log), y).covered == outcomes.covered).all()
    if setup[2] == "cqr":
        with pytest.raises(InputError, match="cqr with a floor or ceiling"):
            source.require_adaptable()
        return
    shown = (log.lower.between(0, 1.5, "neither") | log.upper.between(0, 1.5, "neither")).to_numpy()
    logged = score(source.predict(log), y, with_scores=True).scores
    assert shown.mean() > 0.3 and logged[shown] == pytest.approx(outcomes.scores[shown], abs=1e-9)
    with pytest.raises(InputError, match=r"lacks the columns \['prediction'\]"):
        served_columns(model.spec, ["lower", "upper", "region"], {}).require_adaptable()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("regression", {"floor": 0}, "values within the floor of 0, got -"),
        ("regression", {"ceiling": 1}, "within the ceiling of 1"),
        ("regression", {"floor": 2, "ceiling": 1}, "floor must be below ceiling"),
        ("regression", {"floor": np.nan}, "floor must be a number"),
        ("binary", {"floor": 0}, "need a regressor"),
        ("regression", {"method": "mondrian", "by": list("abcde")}, "columns in by"),
        ("regression", {"method": "mondrian", "by": ["region", "horizon"]}, "no column 'horizon'"),
    ],
)
def test_what_cannot_hold_is_refused(task, options, message):
    with pytest.raises(InputError, match=message):
        calibrate(*example(task, 100), **options)


@pytest.mark.parametrize("name", ["absolute", "normalized", "cqr"])
def test_a_refresh_from_a_clipped_log_finds_the_threshold_of_the_features(name):
    base, X, y = example("regression", 1400)
    X[["point", "low", "high"]], y = X[["point", "low", "high"]] + 1, (y + 1).clip(0)
    model = calibrate(base, X[:600], y[:600], **keywords("regression", "split", name), floor=0)
    log, y = model.predict(X[600:]), y[600:]
    options = parse_keywords(CalibrationOptions, model.spec.options)

    def refresh(columns):
        source = served_columns(model.spec, columns, {})
        return calibrate_on_log(model, source, log, y, options, Roles())

    with pytest.raises(InputError, match="needs the model's features"):
        refresh(["prediction", "lower", "upper"] if name == "cqr" else ["lower", "upper"])
    if name != "cqr":
        refreshed = refresh(["prediction", "lower", "upper"])
        scores = score(FromModel(model).predict(X[600:]), y, with_scores=True).scores
        assert refreshed.spec.threshold() == pytest.approx(conformal_quantile(scores, alpha=0.1))
        assert refreshed.predict(X).lower.min() == 0


def forecasts(stores, horizons, repeats, seed):
    """Return rows whose error grows with the horizon, and differs from store to store."""
    store, horizon, _ = np.indices((stores, horizons, repeats)).reshape(3, -1)
    noise = np.random.default_rng(seed).normal(size=len(store)) * (1 + horizon) * (1 + store % 3)
    return pd.DataFrame({"point": 0.0, "store": store, "horizon": horizon + 1}), noise


def test_each_combination_of_values_has_its_own_threshold(tmp_path):
    X = pd.DataFrame({"point": 0.0, "shop": np.repeat(["a", "a", "b"], 9), "day": np.repeat([1, 2, 1], 9)})
    model = calibrate(EchoRegressor(), X, np.arange(1, 28), alpha=0.2, method="mondrian", by=["Shop", "day"])
    model = reloaded(model, tmp_path)
    fresh = pd.DataFrame(
        {"point": 0.0, "shop": ["a", " A", "b", "b", "c", None, "b"], "day": [1, "2", 1.0, 2, 1, 1, None]}
    )
    assert model.predict(fresh)["upper"].tolist() == [8, 17, 26, 23, 23, 23, 23]
    assert model.spec.options["by"] == ["shop", "day"]
    log = fresh.rename(columns={"point": "prediction", "day": "d"})
    outcomes = score(served_columns(model.spec, list(log), {"day": "d"}).predict(log), np.full(7, 20))
    assert outcomes.covered.tolist() == [False, False, True, True, True, True, True]
    assert outcomes.forecast.flags["pooled"].sum() == 4


def test_ten_thousand_groups_keep_coverage_at_each_horizon():
    by = {"method": "mondrian", "by": ["store", "horizon"]}
    model = calibrate(EchoRegressor(), *forecasts(2000, 5, 19, seed=0), **by)
    X, y = forecasts(2000, 5, 4, seed=1)
    tallies = evaluate(model, X, y, segment="horizon").summary.by_segment["horizon"]
    assert [each.coverage for each in tallies.values()] == pytest.approx([0.9] * 5, abs=0.012)
    reference = model.spec.reference
    assert reference.owed_by_column == "horizon" and "store" not in reference.summary.by_segment
    with pytest.raises(InputError, match="groups under adapt"):
        model.spec.require_adaptable()
    with pytest.raises(InputError, match="Mondrian groups"):
        calibrate(EchoRegressor(), *forecasts(2001, 5, 1, seed=0), **by)


def long_tailed(classes, rows, seed):
    """Return the true probabilities of classes whose frequencies follow Zipf's law, and labels."""
    rng = np.random.default_rng(seed)
    prior = 1 / np.arange(1, classes + 1)
    labels = rng.choice(classes, rows, p=prior / prior.sum())
    signal = rng.normal(size=(rows, classes))
    signal[np.arange(rows), labels] += 2.5
    return softmax(2.5 * signal + np.log(prior), axis=1), labels


@pytest.mark.parametrize("classes", [300, 1000])
def test_rare_classes_share_a_threshold_that_keeps_overall_coverage(classes, tmp_path):
    model = calibrate(
        EchoClassifier(range(classes)), *long_tailed(classes, 3000, 0), method="mondrian", reference_rows=0
    )
    model = reloaded(model, tmp_path)
    outcomes = outcomes_of(model, *long_tailed(classes, 4000, 1))
    rare = outcomes.forecast.flags["pooled"]
    assert rare.mean() > 0.2 and outcomes.covered[rare].mean() == pytest.approx(0.9, abs=0.04)
    assert outcomes.covered.mean() == pytest.approx(0.905, abs=0.02)
    assert model.spec.threshold() == model.spec.adapter.thresholds(AdaptiveState())[-1]
    assert "They share one from their own rows" in model.spec.notes[0]
