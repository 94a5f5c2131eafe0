"""How often promises hold over calibration sets, by seeded simulation against the true rates."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr, ndtri

import mlflow_conformal as mc
from mlflow_conformal.stats.conformal.quantile import _threshold

# The whole population of a standard normal feature, as evenly spaced quantiles.
Z = ndtri((np.arange(50_000) + 0.5) / 50_000)
# Rows, alpha, and the intercept and slope of the log-odds; and the share of the best possible rows to beat.
SETTINGS = [
    (5000, 0.05, -4, 4, 0.55),
    (20_000, 0.05, -4, 4, 0.84),
    (3000, 0.2, -2, 2.5, 0.81),
    (1000, 0.1, 0, 3, 0.79),
]


def scored(probability, promise, digits):
    """Return each row's score, and the chance that acting on it is right."""
    right = probability if promise == "precision" else np.maximum(probability, 1 - probability)
    return np.round(1 - right, digits), right


def simulate(rows, alpha, intercept, slope, *, promise="precision", digits=15, trials=300):
    """Return how often the promise is broken, and the mean share of the best possible rows acted on."""
    rng, (everyone, chances) = np.random.default_rng(0), scored(expit(intercept + slope * Z), promise, digits)
    order = np.argsort(-chances)
    true_rates = np.append(1.0, chances[order].cumsum() / np.arange(1, len(Z) + 1))
    acted = []
    for _ in range(trials):
        scores, right = scored(expit(intercept + slope * np.sort(rng.normal(size=rows))), promise, digits)
        ranked = np.argsort(scores)
        threshold = _threshold(scores[ranked], np.cumsum(rng.random(rows) >= right[ranked]), alpha)
        acted.append(np.count_nonzero(everyone <= threshold))
    return np.mean(true_rates[acted] < 1 - alpha), np.mean(acted) / np.count_nonzero(true_rates >= 1 - alpha)


@pytest.mark.parametrize(("rows", "alpha", "intercept", "slope", "to_beat"), SETTINGS)
def test_precision_holds_and_acts_on_many_rows(rows, alpha, intercept, slope, to_beat):
    broken, share = simulate(rows, alpha, intercept, slope, trials=1000 if rows < 20_000 else 300)
    assert broken <= 0.1 and share >= to_beat


@pytest.mark.parametrize("promise", ["precision", "accuracy"])
@pytest.mark.parametrize("digits", [1, 2, 15])
def test_ties_do_not_break_it(promise, digits):
    broken, share = simulate(2000, 0.1, 0, 2.2, promise=promise, digits=digits)
    assert broken <= 0.1 and share > 0.5


def test_a_model_that_is_just_short_everywhere_is_seldom_given_a_threshold():
    rng = np.random.default_rng(0)
    found = [
        _threshold(np.arange(2000) / 2000, np.cumsum(rng.random(2000) < 0.101), 0.1) for _ in range(1000)
    ]
    assert np.isfinite(found).mean() <= 0.1


@pytest.mark.parametrize("promise", ["upper", "lower", "recall"])
def test_a_quantile_promise_holds_on_average(promise):
    rng, rates, everyone = np.random.default_rng(0), [], pd.DataFrame({"probability": expit(2 * Z[::25])})
    for _ in range(100):
        z = rng.normal(size=99)
        if promise == "recall":
            outputs = pd.DataFrame({"probability": expit(2 * z)})
            model = mc.calibrate(None, outputs, rng.random(99) < expit(2 * z), promise=promise)
            rates.append(np.average(model.predict(everyone).act, weights=everyone.probability))
        else:
            model = mc.calibrate(None, pd.DataFrame({"prediction": np.zeros(99)}), z, promise=promise)
            rates.append(ndtr(abs(model.predict(pd.DataFrame({"prediction": [0.0]}))[promise][0])))
    error = 3 * np.std(rates) / 10
    assert 0.9 - error <= np.mean(rates) <= 0.92 + error
