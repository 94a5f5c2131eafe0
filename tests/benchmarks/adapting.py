"""Self-correcting coverage on four real streams and on simulated ones, beside MAPIE's ACI.

CONFORMAL_TEST_DATA=FOLDER python -m tests.benchmarks.adapting
"""

import contextlib
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import TimeSeriesRegressor
from sklearn.dummy import DummyRegressor

import mlflow_conformal as mc
from mlflow_conformal.stats import conformal_quantile
from tests.support.adapting import ALPHA, coverage_figures, served_thresholds
from tests.support.monitored import register
from tests.support.score_streams import STREAMS
from tests.support.stores import using_store

HEALTHY_YEARS = 20
# MAPIE moves its level one row at a time, with a prediction for each.
MAPIE_ROWS = 24
# A score is this model's absolute error.
ZERO = DummyRegressor().fit([[0.0]], [0.0])


def replay_static(calibration, days, late):
    """Each replay returns the threshold that each day was served with, if labels are so many days late."""
    return np.full(len(days), conformal_quantile(calibration, alpha=ALPHA))


def replay_ours(calibration, days, late):
    return served_thresholds(calibration, days, delay=late + 1)


def replay_mapie(calibration, days, late):
    """ACI at a step of 0.05 a day, steered by a sample of each day's rows, and ``update`` with all."""
    # Its default score gives lopsided intervals, which one threshold would misjudge.
    aci = TimeSeriesRegressor(ZERO, "aci", "prefit", conformity_score=AbsoluteConformityScore(sym=True))
    aci.fit(np.zeros((len(calibration), 1)), calibration)
    rng, level, served = np.random.default_rng(0), {"confidence_level": 1 - ALPHA}, []
    for today in range(len(days)):
        if today > late:
            errors = days[today - late - 1]
            some = rng.permutation(errors)[:MAPIE_ROWS]
            aci.adapt_conformal_inference(np.zeros((len(some), 1)), some, gamma=0.05 / MAPIE_ROWS, **level)
            aci.update(np.zeros((len(errors), 1)), errors)
        served.append(aci.predict(np.zeros((1, 1)), allow_infinite_bounds=True, **level)[1][0, 1, 0])
    return np.array(served)


REPLAYS = [
    ("Calibrated once", replay_static, [0]),
    ("--adapt", replay_ours, [0, 1, 7, 29]),
    ("MAPIE's ACI", replay_mapie, [1, 7]),
]


def cell(days, served):
    whole, gap = coverage_figures(days, served)
    infinite = np.isinf(served).mean()
    return f"{whole:.2f}%, {gap:.2f}" + (f", {infinite:.1%} infinite" if infinite else "")


def replayed(replay, calibration, days, late):
    try:
        return cell(days, replay(calibration, days, late))
    except ValueError as error:
        # MAPIE refuses a level that its scores are too few for.
        return f"stops: {error}"[:60]


def monitored(name, calibration, days, late):
    """Return the figures and the alerts of a stream's scores as the rows of one job."""
    model = mc.calibrate(
        ZERO, pd.DataFrame({"x": 0 * calibration}), calibration, score="absolute", target="y"
    )
    times = pd.date_range("2020-01-01 12:00", periods=len(days)).repeat([len(day) for day in days])
    rows = pd.DataFrame({"time": times, "x": 0.0, "y": np.concatenate(days)})
    result = mc.monitor(register(model, name), rows, time="time", label_delay=f"{late}d", adapt=True)
    served = np.array([window.metrics["adapt/threshold"] for window in result.windows[: len(days)]])
    fired = Counter(alert.kind for alert in result.alerts if alert.state == "firing")
    return f"{cell(days, served)} | {dict(fired)}"


def healthy_cost(rows, late):
    """Return the extra width over the best fixed threshold for each year's rows, and its standard error."""
    rng, ratios = np.random.default_rng(0), []
    for _ in range(HEALTHY_YEARS):
        days = np.abs(rng.normal(size=(365, rows)))
        served = replay_ours(np.abs(rng.normal(size=2_000)), days, late)
        ratios.append(served.mean() / np.quantile(days, 1 - ALPHA))
    return np.mean(ratios) - 1, np.std(ratios, ddof=1) / np.sqrt(HEALTHY_YEARS)


def after_a_burst(length, late):
    """Return the widest threshold after errors were tripled, and the days until it is back within a tenth."""
    rng = np.random.default_rng(0)
    days = np.abs(rng.normal(size=(length + 200, 500)))
    days[:length] *= 3
    calibration = np.abs(rng.normal(size=2_000))
    ratio = replay_ours(calibration, days, late) / conformal_quantile(calibration, alpha=ALPHA)
    return ratio.max(), np.flatnonzero(ratio > 1.1)[-1] + 1 - length


def real_streams():
    streams = {name: load() for name, load in STREAMS.items()}
    print(f"| Method | Labels late by | {' | '.join(streams)} |")
    for method, replay, delays in REPLAYS:
        for late in delays:
            cells = (replayed(replay, *stream, late) for stream in streams.values())
            print(f"| {method} | {late} | {' | '.join(cells)} |", flush=True)
    print("\n| Through monitor, with labels 7 days late | Figures | Alerts |")
    for name, stream in streams.items():
        print(f"| {name} | {monitored(name, *stream, 7)} |", flush=True)


def main():
    if "CONFORMAL_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    os.environ["CONFORMAL_TEST_DATA"] = str(Path(os.environ["CONFORMAL_TEST_DATA"]).resolve())
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        using_store(f"sqlite:///{folder}/db"),
    ):
        real_streams()
    print("\n| Healthy rows a day | Labels late by | Extra width |")
    for rows in (500, 24):
        for late in (1, 7):
            print("| {} | {} | {:.2%} ± {:.2%} |".format(rows, late, *healthy_cost(rows, late)))
    print("\n| Days of tripled errors | Labels late by | Widest | Days to come back |")
    for length in (1, 14, 90):
        for late in (1, 7):
            print("| {} | {} | {:.1f}x | {} |".format(length, late, *after_a_burst(length, late)))


if __name__ == "__main__":
    main()
