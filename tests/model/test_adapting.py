"""Predictions cut at other thresholds than calibration's, and the scores that say how they would fare."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal import calibrate
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.model.thresholds import CALIBRATED, Threshold, in_force
from mlflow_conformal.stats.conformal.quantile import sorted_quantile
from mlflow_conformal.stats.conformal.scores import fewest_steps
from tests.support.echo_models import SETUPS, EchoRegressor, example, keywords

ADAPTABLE = [each for each in SETUPS if each[1] != "kernel"]
LOGGABLE = [each for each in ADAPTABLE if each[0] == "regression" or each[1] != "localized"]
NOON = datetime(2025, 6, 1, 12, tzinfo=UTC)


def tied_rows(setup):
    """Return a model and fresh rows with many tied scores, a group that is too small and an unseen one."""
    base, X, y = example(setup[0], 1200)
    if setup[0] == "regression":
        X, y = X.round(1), (y + 1000).round(1)
        X[["point", "low", "high"]] += 1000
    X.loc[[0, 1, 700, 701], "region"], X.loc[702, "region"] = "rare", "unseen"
    return calibrate(base, X[:600], y[:600], **keywords(*setup)), X[600:], y[600:]


def values_at(spec, alpha):
    return [sorted_quantile(each if len(each) else spec.scores, alpha) for each in spec.score_groups]


def log_of(model, X, values):
    """Return what ``model`` would have logged at these thresholds."""
    predictions = FromModel(model).predict(X).at(values)
    forecast, log = predictions.forecast(), model.predict(X).assign(region=X["region"])
    log["threshold"] = np.broadcast_to(predictions.cutoffs.row_values, len(X))
    if forecast.lower is not None:
        log["lower"], log["upper"] = forecast.lower, forecast.upper
    if forecast.sets is not None:
        log["set"] = [list(np.array(model.classes)[row]) for row in forecast.sets]
    return log


def from_log(model, log, **mapping):
    source = served_columns(model.spec, list(log), mapping)
    source.require_adaptable()
    return source.predict(log[list(source.inputs)])


@pytest.mark.parametrize("setup", ADAPTABLE, ids=str)
def test_other_thresholds_give_what_the_model_gives_at_their_alpha(setup):
    model, X, _ = tied_rows(setup)
    moved = FromModel(model).predict(X).at(values_at(model.spec, 0.25))
    np.testing.assert_equal(
        (moved.forecast().sets, moved.forecast().width),
        ((wanted := FromModel(model, 0.25).predict(X).forecast()).sets, wanted.width),
    )
    np.testing.assert_equal(vars(moved.at(()).forecast()), vars(FromModel(model).predict(X).forecast()))


@pytest.mark.parametrize(
    ("setup", "logged"),
    [*((each, False) for each in ADAPTABLE), *((each, True) for each in LOGGABLE)],
    ids=str,
)
def test_a_score_is_the_least_threshold_that_covers_its_row(setup, logged):
    model, X, y = tied_rows(setup)
    predictions = from_log(model, log_of(model, X, ())) if logged else FromModel(model).predict(X)
    outcomes = score(predictions, y, with_scores=True)
    assert (
        outcomes.covered == (outcomes.scores <= np.take(values_at(model.spec, 0.1), outcomes.score_groups))
    ).all()
    tried = np.concatenate(
        [model.spec.scores[::20], outcomes.scores[:30], np.nextafter(outcomes.scores[:30], -9)]
    )
    rng = np.random.default_rng(0)
    for value in tried if setup[2] == "cqr" else tried.clip(0):
        values = np.where(rng.random(len(model.spec.score_groups)) < 0.7, value, rng.choice(tried).clip(0))
        covered = score(predictions.at(values), y).covered
        assert (covered == (outcomes.scores <= values[outcomes.score_groups])).all()


@pytest.mark.parametrize(
    "setup", [each for each in ADAPTABLE if each[2:] in (("lac", None), ("cqr", None))], ids=str
)
def test_scores_are_on_the_scale_of_calibrations(setup):
    base, X, y = example(setup[0], 300)
    model = calibrate(base, X, y, **keywords(*setup))
    outcomes = score(FromModel(model).predict(X), y, with_scores=True)
    for place, scores in enumerate(model.spec.score_groups):
        own = outcomes.scores[(outcomes.score_groups == place) | (place == len(model.spec.score_groups) - 1)]
        assert np.abs(scores[:, None] - own).min(axis=1).max() < 1e-12


def test_an_unknown_label_is_beyond_every_threshold_under_localized():
    model, X, _ = tied_rows(("binary", "localized", "lac"))
    assert score(FromModel(model).predict(X[:1]), ["other"], with_scores=True).scores.tolist() == [np.inf]


def test_the_fewest_steps_are_exact_at_any_magnitude():
    rng = np.random.default_rng(0)
    start, step = (
        rng.normal(size=50_000) * 10.0 ** rng.integers(-6, 9, 50_000),
        np.exp(rng.normal(size=50_000) * 3),
    )
    goal = start + rng.normal(size=50_000).round(1) * 10.0 ** rng.integers(-9, 9, 50_000)
    goal[:5000] = 2.0 ** rng.integers(-5, 20, 5000) * rng.choice([-1, 1], 5000)
    steps = fewest_steps(goal, start, step)
    assert (start + steps * step >= goal).all()
    assert (start + np.nextafter(steps, -np.inf) * step < goal).all()


def test_small_classes_and_unknown_labels_are_judged_by_the_pooled_threshold():
    base, X, y = example("multiclass", 400)
    kept = (y != "high") | (y.eq("high").cumsum() <= 3)
    model = calibrate(base, X[kept], y[kept], method="mondrian")
    assert [len(each) for each in model.spec.score_groups] == [sum(y == "low"), sum(y == "mid"), 0, sum(kept)]
    rows, labels = X[:5], ["low", "mid", "high", "other", None]
    outcomes = score(FromModel(model).predict(rows), labels, with_scores=True)
    assert outcomes.score_groups.tolist() == [0, 1, 3, 3, 3]
    np.testing.assert_equal(outcomes.scores, [*(1 - np.diag(rows.iloc[:3, :3].to_numpy())), np.inf, np.nan])
    assert score(FromModel(model).predict(rows).at([0, 0, 0, 1]), labels).covered.tolist() == [0, 0, 1, 0, 0]
    assert score(FromModel(model).predict(rows), labels).scores is None


@pytest.mark.parametrize("setup", LOGGABLE, ids=str)
def test_a_log_served_at_other_thresholds_gives_the_scores_of_its_features(setup):
    model, X, y = tied_rows(setup)
    values = values_at(model.spec, 0.04)
    wanted = score(FromModel(model).predict(X).at(values), y, with_scores=True)
    log = pd.concat([log_of(model, X[:300], values), log_of(model, X[300:], ()).assign(threshold=np.nan)])
    # A classifier's scores need no threshold, so a mapping of it is refused.
    mapping = {"threshold": "q"} if model.task == "regression" else {}
    predictions = from_log(model, log.rename(columns={"threshold": "q"}), **mapping)
    found = score(predictions, y, with_scores=True)
    assert found.scores == pytest.approx(wanted.scores, abs=1e-9)
    assert (found.score_groups == wanted.score_groups).all()
    assert (found.covered[:300] == wanted.covered[:300]).all()
    assert (score(predictions.served_at(values_at(model.spec, 0.5)), y).covered == found.covered).all()
    hashes = [
        served_columns(model.spec, list(each), {}).row_hashes(each)
        for each in (log, log.drop(columns="threshold"))
    ]
    np.testing.assert_equal(*hashes)


def test_a_log_of_bare_predictions_is_served_at_the_threshold_in_force():
    model = calibrate(EchoRegressor(), np.zeros((20, 1)), np.arange(20.0))
    predictions = from_log(model, pd.DataFrame({"prediction": [5.0]}))
    assert predictions.served_at([2.0]).forecast().upper.tolist() == [7.0]
    with pytest.raises(InputError, match="has 1 thresholds, got 2"):
        predictions.at([1.0, 2.0])


def test_a_feature_called_threshold_is_not_the_served_one():
    base, X, y = example("regression", 300)
    model = calibrate(base, X.rename(columns={"idle": "threshold"}), y, score="normalized")
    assert "threshold" not in served_columns(model.spec, ["lower", "upper", "threshold"], {}).inputs


@pytest.mark.parametrize(
    ("setup", "columns", "message"),
    [
        (("regression", "kernel", "absolute"), ["lower", "upper"], "'kernel' finds one for each row"),
        (("regression", "mondrian", "absolute"), ["lower", "upper"], r"lacks the columns \['region'\]"),
        (("binary", "split", "lac", "venn_abers"), ["set"], r"lacks the columns \['probability'\]"),
        (
            ("multiclass", "split", "aps"),
            ["set"],
            r"\['probability_low', 'probability_mid', 'probability_high'\]",
        ),
        (("binary", "localized", "lac"), ["set", "probability"], r"Monitor its features, \['p0', "),
    ],
)
def test_a_log_that_cannot_give_scores_is_refused(setup, columns, message):
    with pytest.raises(InputError, match=message):
        served_columns(tied_rows(setup)[0].spec, columns, {}).require_adaptable()


def test_another_librarys_log_cannot_adapt():
    with pytest.raises(InputError, match="this version has none"):
        served_columns(None, ["lower", "upper"], {}, alpha=0.1, n_calibration=99).require_adaptable()


def test_a_threshold_is_in_force_from_its_first_instant():
    first, second = Threshold(NOON, (1.0,)), Threshold(NOON + timedelta(days=1), ())
    times = [NOON - timedelta(microseconds=1), NOON, second.since - timedelta(microseconds=1), second.since]
    assert [in_force((first, second), each) for each in times] == [CALIBRATED, first, first, second]
