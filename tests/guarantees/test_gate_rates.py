"""How often the gate passes, with 2,000 calibration rows and 2,000 gate rows at alpha 0.1.

Every trial calibrates afresh and runs the gate's own checks. Set CONFORMAL_GATE_TRIALS and pass -s to print
closer figures.
"""

import math
import os
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, norm

from mlflow_conformal import InputError, calibrate
from tests.stats.test_swings import daily_counts
from tests.support.candidates import BOTH, ONE, conformal, draw, examine, fit

TRIALS = int(os.environ.get("CONFORMAL_GATE_TRIALS", "40"))
TASKS = ("regression", "binary")


def scores(task, model, rows):
    X = rows[list(BOTH)]
    return np.abs(rows.y - (model.predict(X) if task == "regression" else model.predict_proba(X)[:, 1]))


@cache
def noise_that_leaves(task, coverage):
    """Return the noise at which a model calibrated for 90% covers this share of rows on average."""
    model = fit(task)
    threshold = np.quantile(scores(task, model, draw(task, 200_000, 1)), 0.9)
    low, high = 1.0, 4.0
    for _ in range(10):
        noise = math.sqrt(low * high)
        covered = (scores(task, model, draw(task, 200_000, 1, noise=noise)) <= threshold).mean()
        low, high = (noise, high) if covered > coverage else (low, noise)
    return noise


def sound_first(task, seed):
    return examine(draw(task, 2000, seed), conformal(task, seed + 1))


def five_points_short(task, seed):
    return examine(draw(task, 2000, seed, noise=noise_that_leaves(task, 0.85)), conformal(task, seed + 1))


def equal_successor(task, seed):
    return examine(draw(task, 2000, seed), conformal(task, seed + 1), conformal(task, seed + 2))


def worse_successor(task, seed):
    """The candidate has lost one of the two features, but keeps its coverage."""
    return examine(draw(task, 2000, seed), conformal(task, seed + 1, features=ONE), conformal(task, seed + 2))


def refreshed_successor(task, seed):
    """The incumbent is 2.5 points short: past the monitor's tolerance, but within the gate's margin."""
    noise = noise_that_leaves(task, 0.875)
    refreshed = conformal(task, seed + 8, noise=noise)
    return examine(draw(task, 2000, seed + 1, noise=noise), refreshed, conformal(task, seed))


def equal_sharp_classifier(task, seed):
    """With about 93% accuracy, the luck of calibration moves a binary model's width the most."""
    rows, *held_out = (draw(task, 2000, seed + part, noise=0.25) for part in range(3))
    models = [
        calibrate(fit(task, BOTH, (seed + part) % 8, 0.25), each[list(BOTH)], each.y)
        for part, each in enumerate(held_out)
    ]
    return examine(rows, *models)


def refreshed_decisions(promise, seed, noise=1.25):
    """The rows have grown noisier, so the incumbent's rate is about its target or just short of it."""
    incumbent = conformal("binary", seed, rows=4000, promise=promise)
    try:
        candidate = conformal("binary", seed + 8, rows=4000, noise=noise, promise=promise)
    except InputError:
        return ("no candidate",)
    return examine(draw("binary", 4000, seed + 1, noise=1.25), candidate, incumbent)


def timid_decisions(promise, seed):
    """The candidate was calibrated in a far worse week, and acts on a fraction of the rows."""
    return refreshed_decisions(promise, seed, noise=2)


def passes(trial, task):
    count = sum(trial(task, 1000 + 11 * number)[0] == "pass" for number in range(TRIALS))
    print(f"\n{trial.__name__}, {task}: {count} of {TRIALS} passed")
    return count


@pytest.mark.parametrize(
    ("trial", "task", "least"),
    [
        *((sound_first, task, 0.9) for task in TASKS),
        *((equal_successor, task, 0.85) for task in TASKS),
        *((refreshed_successor, task, 0.8) for task in TASKS),
        (equal_sharp_classifier, "binary", 0.8),
    ],
)
def test_a_sound_candidate_passes(trial, task, least):
    assert passes(trial, task) >= binom.ppf(0.05, TRIALS, least)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("trial", [five_points_short, worse_successor])
def test_an_unsound_candidate_does_not(trial, task):
    assert passes(trial, task) <= TRIALS // 100


@pytest.mark.parametrize("promise", ["precision", "accuracy"])
def test_a_sound_recalibration_of_decisions_passes_and_a_timid_one_does_not(promise):
    assert passes(refreshed_decisions, promise) >= binom.ppf(0.05, TRIALS, 0.7)
    assert passes(timid_decisions, promise) <= TRIALS // 100


def dated(rate, shock, days, seed):
    """Return 500 rows a day, whose ``y`` is within 1 of zero at this ``rate`` in the long run."""
    covered = np.arange(500) < daily_counts(rate, shock, days, 1, seed).T
    rows, rng = draw("regression", covered.size, [seed, days]), np.random.default_rng(seed)
    levels = np.where(covered, rng.uniform(0, 0.9, covered.shape), rng.uniform(0.9, 1, covered.shape)).ravel()
    errors = norm.ppf((1 + levels) / 2) / norm.ppf(0.95)
    times = pd.date_range("2025-03-01", periods=days).repeat(500)
    return rows.assign(y=errors * rng.choice([-1, 1], len(errors)), ts=times)


@cache
def calibrated_on_days(shock, seed):
    """Calibration sees 2,000 rows of 30 days, and so learns a little of how they swing."""
    held, base = dated(0.9, shock, 30, seed).sample(2000, random_state=0), fit("regression")
    return calibrate(base, held[[*BOTH, "ts"]], base.predict(held[list(BOTH)]) + held.y, time="ts")


def on_days(rate, shock, days, seed):
    """Return whether a candidate that truly covers ``rate`` passes, and whether its interval holds that."""
    model, rows = calibrated_on_days(shock, seed % 40), dated(rate, shock, days, 1000 + seed)
    rows["y"] = model.base.predict(rows[list(BOTH)]) + rows.y * model.spec.threshold()
    ruling, checks = examine(rows, model, time="ts")
    return ruling == "pass", checks["coverage"].low <= rate <= checks["coverage"].high


@pytest.mark.parametrize("days", [7, 14, 30])
@pytest.mark.parametrize("shock", [0.0, 0.6])
def test_on_dated_rows_a_short_candidate_seldom_passes_however_the_days_swing(shock, days):
    short, sound = (np.array([on_days(rate, shock, days, n) for n in range(TRIALS)]) for rate in (0.85, 0.9))
    held = short[:, 1].sum() + sound[:, 1].sum()
    print(
        f"\n{shock=} {days=}: passes at 85% {short[:, 0].mean():.1%}, at 90% {sound[:, 0].mean():.1%}; "
        f"the interval holds {held / (2 * TRIALS):.1%}"
    )
    assert short[:, 0].sum() <= binom.ppf(0.95, TRIALS, 0.05)
    assert held >= binom.ppf(0.01, 2 * TRIALS, 0.88)
    assert sound[:, 0].sum() >= binom.ppf(0.05, TRIALS, 0.1 if shock else 0.9)
