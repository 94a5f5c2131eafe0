"""Promises of precision: the rows acted on beside MAPIE, and the days that an alert takes.

Run it with ``python -m tests.benchmarks.promises``.
"""

import warnings

import numpy as np
from mapie.risk_control import BinaryClassificationController
from scipy.special import expit

from tests.guarantees.test_promises import SETTINGS, Z, simulate
from tests.series.test_promises import blocker, payments
from tests.support.in_memory import Monitor
from tests.support.monitored import day


def mapie_share(rows, alpha, intercept, slope, trials=40):
    """Return the mean share of the best possible rows that MAPIE's default acts on."""
    rng, everyone = np.random.default_rng(0), expit(intercept + slope * Z)[::-1]
    best, acted = np.count_nonzero(everyone.cumsum() / np.arange(1, len(Z) + 1) >= 1 - alpha), []
    for _ in range(trials):
        probability = expit(intercept + slope * rng.normal(size=rows))
        controller = BinaryClassificationController(
            lambda X: np.column_stack([1 - X[:, 0], X[:, 0]]), "precision", 1 - alpha, confidence_level=0.9
        )
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(probability[:, None], (rng.random(rows) < probability).astype(int))
        found = controller.best_predict_param
        acted.append(0 if found is None else np.count_nonzero(everyone >= found))
    return np.mean(acted) / best


def days_to_alert(seed):
    """Return the day of the fall on which the alert fires, or None; and the actions a day."""
    monitor = Monitor(blocker(seed))
    result = monitor(payments(14, seed=100 + seed), time="ts", as_of=day(14))
    assert "precision_under" not in [each.kind for each in result.alerts]
    fallen = payments(7, first=14, false=0.11, seed=100 + seed)
    states = [each.state for each in monitor(fallen, time="ts", as_of=day(21)).windows[-7:]]
    return states.index("under") + 1 if "under" in states else None, np.mean(monitor.logged("rows/counted"))


if __name__ == "__main__":
    for *setting, _ in SETTINGS:
        broken, share = simulate(*setting, trials=1000)
        print(f"{setting}: broken {broken:.1%}; acts on {share:.2f}; MAPIE {mapie_share(*setting):.2f}")
    for promise in ("precision", "accuracy"):
        broken = [simulate(2000, 0.1, 0, 2.2, promise=promise, digits=n, trials=1000)[0] for n in (1, 2, 15)]
        print(f"{promise} with scores of 1, 2 and 15 digits: broken", *(f"{each:.1%}" for each in broken))
    days, actions = zip(*map(days_to_alert, range(20)), strict=True)
    print(f"Days to the alert at {np.mean(actions):.0f} actions a day: {days}")
