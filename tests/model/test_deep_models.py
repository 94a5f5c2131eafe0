"""Logits, temperature and RAPS."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from scipy.special import expit, softmax
from sklearn import calibration
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.stats.conformal.recalibration import fit_recalibrator
from mlflow_conformal.stats.conformal.scores import Penalty, class_forecast
from tests.support.in_memory import Monitor


class Echo:
    def predict(self, X):
        return X


class Softmax(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_, self.n_features_in_ = np.arange(X.shape[1]), X.shape[1]
        return self

    def predict_proba(self, X):
        return softmax(X, axis=1)

    def predict(self, X):
        return X.argmax(axis=1)


def drawn(rows, classes, seed=0):
    """Return true logits, of rows that are easy and hard, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, classes)) * rng.uniform(1, 6, (rows, 1))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def from_logits(logits, y, **keywords):
    return mc.calibrate(Echo(), logits, y, classes=range(logits.shape[1]), outputs="logits", **keywords)


@pytest.mark.skipif(not hasattr(calibration, "_TemperatureScaling"), reason="needs scikit-learn 1.8")
@pytest.mark.parametrize("classes", [2, 5])
# This forest gives no probability of 0, for which scikit-learn's releases have different floors.
@pytest.mark.parametrize(
    "base",
    [LogisticRegression(C=100), RandomForestClassifier(80, min_samples_leaf=5, random_state=0)],
    ids=repr,
)
def test_temperature_agrees_with_scikit_learn(base, classes):
    X, y = make_classification(900, 30, n_informative=8, n_classes=classes, flip_y=0.3, random_state=0)
    base.fit(X[:200], y[:200])
    peer = calibration.CalibratedClassifierCV(FrozenEstimator(base), method="temperature")
    expected = peer.fit(X[200:600], y[200:600]).predict_proba(X[600:])
    fitted = fit_recalibrator("temperature", base.predict_proba(X[200:600]), y[200:600])
    assert abs(fitted.tables[0][0] - 1) > 0.2
    np.testing.assert_allclose(fitted.apply(base.predict_proba(X[600:])), expected, atol=1e-5)


@pytest.mark.parametrize("recalibration", ["temperature", "auto"])
def test_an_overconfident_network_is_cooled_and_keeps_its_decisions(recalibration):
    logits, y = drawn(3000, 8)
    model = from_logits(8 * logits, y, recalibration=recalibration)
    fitted = model.spec.scorer.recalibrator
    assert (fitted.method, fitted.tables[0][0]) == ("temperature", pytest.approx(8, rel=0.08))
    np.testing.assert_array_equal(model.predict(8 * logits)["prediction"], logits.argmax(axis=1))


def test_raps_sets_agree_with_mapie():
    logits, y = drawn(3000, 30)
    # MAPIE takes probabilities within 1e-8 of each other as tied.
    logits = logits / 2
    base = Softmax().fit(logits, y)
    peer = SplitConformalClassifier(base, 0.9, conformity_score="raps", random_state=0)
    expected = peer.conformalize(logits[:2000], y[:2000]).predict_set(logits[2000:])[1][:, :, 0]
    theirs = peer._mapie_classifier.conformity_score_function_
    penalty, threshold = Penalty(theirs.lambda_star, int(theirs.k_star[0])), theirs.quantiles_[0]
    probabilities = base.predict_proba(logits[2000:])
    np.testing.assert_array_equal(
        class_forecast(probabilities, "raps", threshold, 0.1, penalty).sets, expected
    )
    assert (class_forecast(probabilities, "aps", threshold, 0.1).sets != expected).any()


def test_raps_covers_with_smaller_sets_than_aps_for_an_overconfident_network():
    found = {"aps": [], "raps": []}
    for seed in range(10):
        logits, y = drawn(4000, 60, seed)
        logits = logits * 2
        for score, figures in found.items():
            metrics = mc.evaluate(
                from_logits(logits[:2000], y[:2000], score=score), logits[2000:], y[2000:]
            ).metrics
            figures.append(
                [metrics[name] for name in ("coverage/empirical", "sets/mean_size", "sets/empty_share")]
            )
    (_, aps_size, _), (coverage, size, empty) = (np.mean(each, axis=0) for each in found.values())
    # The standard error of the mean coverage is 0.004.
    assert coverage == pytest.approx(0.9, abs=0.012) and size < aps_size and empty == 0


def test_a_refresh_remembers_logits():
    logits, y = drawn(200, 3)
    again = mc.calibrate(from_logits(logits, y), logits, y)
    np.testing.assert_allclose(again.predict(logits).filter(like="probability"), softmax(logits, axis=1))


LOGITS, LABELS = drawn(40, 4)


@pytest.mark.parametrize(
    ("X", "y", "keywords", "message"),
    [
        (LOGITS, LABELS, {"classes": range(4)}, 'pass outputs="logits"'),
        (LOGITS, LABELS, {}, 'pass outputs="logits"'),
        (LOGITS[:, :3], LABELS % 3, {}, 'pass outputs="logits"'),
        (LOGITS[:, :1], LABELS % 2, {"classes": [0, 1]}, 'pass outputs="logits"'),
        (LOGITS, LABELS, {"outputs": "logits"}, "needs the classes"),
        (LOGITS, LABELS, {"outputs": "logit"}, "outputs must be 'logits'"),
        (softmax(LOGITS, axis=1), LABELS, {"outputs": "logits", "classes": range(4)}, "got probabilities"),
        (expit(LOGITS[:, :1]), LABELS % 2, {"outputs": "logits", "classes": [0, 1]}, "got probabilities"),
        (
            LOGITS * [np.nan, 1, 1, 1],
            LABELS,
            {"outputs": "logits", "classes": range(4)},
            "finite logits.*row 0",
        ),
        (
            LOGITS[:, :2],
            LABELS % 2,
            {"outputs": "logits", "classes": [0, 1], "score": "raps"},
            "one of lac, aps",
        ),
    ],
)
def test_a_mistake_about_logits_is_named(X, y, keywords, message):
    with pytest.raises(mc.InputError, match=message):
        mc.calibrate(Echo(), X, y, **keywords)


@pytest.mark.parametrize("width", [1, 4])
def test_a_pyfunc_that_gives_logits_is_told_the_flag(width, tmp_path):
    mlflow.pyfunc.save_model(
        tmp_path / "m", python_model=lambda model_input: model_input, pip_requirements=[]
    )
    with pytest.raises(mc.InputError, match="--outputs logits"):
        mc.calibrate(tmp_path / "m", LOGITS[:, :width], LABELS % max(width, 2))


def test_a_logged_text_classifier_is_wrapped_and_monitored_from_files(store, tmp_path):
    def lengths(model_input):
        return {"logits": np.array([[len(text), 4.5, -len(text)] for text in model_input["review"]], float)}

    rows = pd.DataFrame({"review": ["x" * (at % 9 + 1) for at in range(300)]})
    rows["stars"] = np.where(rows.review.str.len() > 4, "many", "few")
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    signature = mlflow.models.infer_signature(rows[["review"]].astype(object))
    mlflow.pyfunc.log_model(
        python_model=lengths, signature=signature, pip_requirements=[], registered_model_name="m"
    )
    made = mc.recalibrate(
        "models:/m/1", path, target="stars", classes=["many", "few", "none"], outputs="logits"
    )
    said = mc.load_model(made.model).predict(["new words", "new"])
    assert said["prediction"].tolist() == ["many", "few"]
    assert mc.monitor(made.model, path).windows[0].metrics["scores/accuracy"] == 1


@pytest.mark.parametrize(
    "cell", [[1.0, 2.0], "[1 2 3 4]", None, ["a"] * 4, pytest.param("[" * 100_000, id="deep")]
)
def test_a_cell_that_is_not_the_vector_is_named(cell):
    model = mc.calibrate(
        Echo(), pd.Series(list(LOGITS), name="v"), LABELS, classes=range(4), outputs="logits"
    )
    with pytest.raises(mc.InputError, match=r"'v' must hold float64 arrays of the shape \(4,\).* in row 1"):
        FromModel(model).predict(pd.DataFrame({"v": [LOGITS[0], cell]}))


def test_of_hundreds_of_classes_a_run_gets_the_worst():
    logits, y = drawn(6000, 200)
    model, fresh = from_logits(logits[:2000], y[:2000]), logits[2000:].copy()
    fresh[:, :15] -= 20
    job = Monitor(model)
    job(pd.DataFrame(fresh).assign(label=y[2000:]), target="label")
    logged = [name for name in job.points() if name.startswith("coverage_by_class/")]
    assert len(logged) == 10 and all(int(name.split("/")[1]) < 15 for name in logged)
    assert all(job.logged(name) == [0] for name in logged)
    assert (
        sum(name.startswith("coverage_by_class/") for name in mc.evaluate(model, fresh, y[2000:]).metrics)
        == 200
    )


def test_raps_corrects_itself_with_a_threshold_past_1():
    logits, y = drawn(10_000, 20)
    model = from_logits(2 * logits[:2000], y[:2000], score="raps")
    noisy = 2 * (logits[2000:] + 3 * np.random.default_rng(1).normal(size=(8000, 20)))
    times = pd.date_range("2025-01-01", periods=8000, freq="432s")
    result = Monitor(model)(
        pd.DataFrame(noisy).assign(y=y[2000:], ts=times), target="y", time="ts", adapt=True
    )
    late = pd.DataFrame([each.metrics for each in result.windows[20:]]).mean()
    assert late["adapt/frozen_coverage"] < 0.8 and late["adapt/threshold"] > 1
    assert late["coverage/empirical"] == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    "pack",
    [
        lambda logits: {"p": logits},
        lambda logits: {"label": logits.argmax(axis=1), "hidden": -logits, "logits": logits},
        lambda logits: {"label": logits.argmax(axis=1), "scores": [dict(enumerate(row)) for row in logits]},
        lambda logits: pd.DataFrame({"id": 0, "scores": list(logits)}),
        lambda logits: logits.tolist(),
    ],
)
def test_a_pyfuncs_scores_are_found_however_it_packs_them(pack, tmp_path):
    mlflow.pyfunc.save_model(
        tmp_path / "m", python_model=lambda model_input: pack(model_input), pip_requirements=[]
    )
    # No row has the last class.
    said = mc.calibrate(tmp_path / "m", LOGITS, LABELS % 3, outputs="logits").predict(LOGITS)
    np.testing.assert_allclose(said.filter(like="probability"), softmax(LOGITS, axis=1))
