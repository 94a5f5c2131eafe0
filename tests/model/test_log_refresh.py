"""A prediction log gives what the features would, and a table of outputs stands in for a model."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import QuantileRegressor

import mlflow_conformal as mc
from mlflow_conformal.model.calibrate import Roles
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.log_refresh import FromSharedLog, calibrate_on_log
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.validation import parse_keywords
from tests.support.candidates import conformal, draw, fit


@cache
def quantiles():
    rows = draw("regression", 200, 9)
    return [QuantileRegressor(quantile=q, alpha=0).fit(rows[["a", "b"]], rows.y) for q in (0.2, 0.8)]


def served(task, **settings):
    rows = draw(task, 1000, 1)
    pair = quantiles() if settings.get("score") == "cqr" else None
    return mc.calibrate(fit(task), rows, rows.y, quantile_models=pair, **settings)


def log_of(model, rows, drop=()):
    table = model.predict(rows).drop(columns=list(drop)).assign(region=rows.region)
    return served_columns(model.spec, list(table), {}), table


def refreshed(model, rows, drop=(), **changes):
    options = parse_keywords(CalibrationOptions, {**model.spec.options, **changes})
    return calibrate_on_log(model, *log_of(model, rows, drop), rows.y, options, Roles(segment=["region"]))


SAME_AS_FEATURES = [
    ("regression", {}, {}),
    ("regression", {}, {"alpha": 0.2, "method": "mondrian", "by": "region"}),
    ("regression", {"score": "cqr"}, {}),
    ("regression", {"score": "cqr", "method": "mondrian", "by": "region"}, {}),
    ("regression", {"score": "normalized"}, {"score": "absolute"}),
    ("regression", {"method": "kernel"}, {"method": "split"}),
    ("binary", {"positive": 0}, {}),
    ("binary", {}, {"recalibration": "platt"}),
    ("multiclass", {}, {"score": "aps", "method": "mondrian"}),
]


@pytest.mark.parametrize(("task", "first", "changes"), SAME_AS_FEATURES, ids=str)
def test_a_log_gives_the_calibration_that_its_features_would(task, first, changes):
    model, recent, later = served(task, **first), draw(task, 1500, 2, noise=2), draw(task, 300, 3, noise=2)
    ours = refreshed(model, recent, **changes)
    theirs = mc.calibrate(model, recent, recent.y, **{**model.spec.options, **changes})
    np.testing.assert_allclose(ours.spec.scores, theirs.spec.scores, atol=1e-9)
    pd.testing.assert_frame_equal(ours.predict(later), theirs.predict(later))
    assert ours.spec.options == theirs.spec.options
    assert (ours.spec.is_from_log, theirs.spec.is_from_log) == (True, False)


@pytest.mark.parametrize(
    ("task", "first"), [("regression", {"score": "normalized"}), ("binary", {"recalibration": "platt"})]
)
def test_what_was_fitted_on_features_is_kept_and_coverage_returns(task, first):
    model, recent, later = served(task, **first), draw(task, 4000, 2, noise=3), draw(task, 8000, 3, noise=3)
    fresh = refreshed(model, recent)
    estimate = FromModel(model).predict(recent).estimate
    expected = np.sort(model.spec.scorer.scores(estimate, recent.y.to_numpy(float)))
    np.testing.assert_allclose(fresh.spec.scores, expected, atol=1e-9)
    before, after = (
        mc.evaluate(each, later, later.y).metrics["coverage/empirical"] for each in (model, fresh)
    )
    assert fresh.spec.recalibration is None, "Its before and after were measured on other rows."
    assert before < 0.85 and after == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("task", "first", "changes"),
    [
        *SAME_AS_FEATURES,
        ("regression", {"score": "normalized"}, {}),
        ("binary", {"recalibration": "platt"}, {}),
    ],
    ids=str,
)
def test_a_log_shows_what_a_refresh_would_have_served(task, first, changes):
    model, later = served(task, **first), draw(task, 300, 3)
    candidate = refreshed(model, draw(task, 1500, 2, noise=2), **changes)
    log, table = log_of(model, later)
    ours, theirs = FromSharedLog(log, candidate.spec).predict(table), FromModel(candidate).predict(later)
    for part in ("sets", "probabilities") if task == "multiclass" else ("lower", "upper"):
        np.testing.assert_allclose(
            getattr(ours.forecast(), part), getattr(theirs.forecast(), part), atol=1e-9
        )


def test_a_log_speaks_for_a_refresh_with_the_other_positive_class():
    model, rows = served("binary"), draw("binary", 500, 2)
    other = mc.calibrate(model, rows, rows.y, positive=0, recalibration="platt")
    log, table = log_of(model, rows)
    probabilities = FromSharedLog(log, other.spec).predict(table).estimate
    np.testing.assert_allclose(probabilities[:, 1], other.predict(rows).probability)


@pytest.mark.parametrize(
    ("task", "first", "changes", "what"),
    [
        ("regression", {}, {"method": "kernel"}, "method kernel"),
        ("regression", {"method": "localized"}, {}, "method localized"),
        ("regression", {}, {"score": "normalized"}, "score normalized"),
        ("regression", {"score": "cqr"}, {"score": "absolute", "drop": ["prediction"]}, "column prediction"),
        ("binary", {"recalibration": "platt"}, {"recalibration": "isotonic"}, "another recalibration"),
        ("binary", {"recalibration": "platt"}, {"recalibration": None}, "another recalibration"),
        ("binary", {}, {"drop": ["probability"]}, "without probabilities"),
        ("binary", {}, {"positive": 0}, "another positive class"),
    ],
)
def test_what_needs_features_is_refused(task, first, changes, what):
    with pytest.raises(mc.InputError, match=rf"{what}.* needs the model's features too.*\['a', 'b'\]"):
        refreshed(served(task, **first), draw(task, 500, 2), **changes)


def test_a_log_cannot_speak_for_widths_that_were_fitted_anew():
    model, rows = served("regression", score="normalized"), draw("regression", 500, 2)
    refitted = mc.calibrate(model, rows, rows.y, score="normalized")
    log, table = log_of(model, rows)
    with pytest.raises(mc.InputError, match="other widths"):
        FromSharedLog(log, refitted.spec).predict(table)


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_outputs_give_the_sets_of_the_model_that_made_them(task, tmp_path):
    model, held, later = conformal(task, 1), draw(task, 2000, 1), draw(task, 200, 2)
    estimates = [name for name in model.spec.output_columns if name.startswith("prob")] or ["prediction"]
    mc.save_model(mc.calibrate(None, model.predict(held)[estimates], held.y), tmp_path / "saved")
    said = model.predict(later)
    pd.testing.assert_frame_equal(mc.load_model(tmp_path / "saved").predict(said[estimates]), said)


def test_another_librarys_bounds_are_corrected_to_the_target():
    held, later = (
        rows.assign(lower=rows.a + rows.b - 1, upper=rows.a + rows.b + 1)
        for rows in (draw("regression", 4000, seed) for seed in (1, 2))
    )
    model = mc.calibrate(None, held[["lower", "upper"]], held.y)
    assert (model.score, model.spec.threshold()) == ("cqr", pytest.approx(1.645 - 1, abs=0.05))
    assert mc.evaluate(model, later, later.y).metrics["coverage/empirical"] == pytest.approx(0.9, abs=0.02)


def test_a_probability_is_not_taken_for_the_wrong_class():
    rows = draw("binary", 500, 1)
    outputs, words = (
        conformal("binary", 1).predict(rows)[["probability"]],
        rows.y.map({1: "left", 0: "stayed"}),
    )
    with pytest.raises(mc.InputError, match="--positive left"):
        mc.calibrate(None, outputs, words)
    model = mc.calibrate(None, outputs, words, positive="left")
    np.testing.assert_allclose(model.predict(outputs).probability, outputs.probability)
    assert model.classes == ("stayed", "left")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"score": 0.5}, "--column probability=score"),
        ({"set_0": True, "set_1": False}, "Sets alone give no scores"),
        ({"probability": 55.0}, "not scores or percentages"),
        ({"prediction": np.nan}, "a finite number in every row"),
    ],
)
def test_outputs_that_give_no_scores_are_refused(outputs, message):
    with pytest.raises(mc.InputError, match=message):
        mc.calibrate(None, pd.DataFrame(outputs, index=range(100)), np.arange(100) % 2)
