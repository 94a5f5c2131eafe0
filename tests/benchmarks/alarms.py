"""Figures for docs/measurements.md: ``python -m tests.benchmarks.alarms [--streams N] [SECTION ...]``."""

import argparse
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from mlflow_conformal.stats import conformal_quantile, coverage_alarm
from mlflow_conformal.stats.alarms.alarm_state import AlarmState, watch_labels, watch_width
from tests.support import alarm_streams as sim
from tests.support.alarm_streams import DEFAULTS, Classifier, delay, of_kind
from tests.support.score_streams import STREAMS
from tests.support.shocked_streams import FIVE, World


def outcomes(stream, streams):
    return [stream(np.random.default_rng([2025, index])) for index in range(streams)]


def share(name, stream, streams):
    print(f"{name}: {np.mean(outcomes(stream, streams)):.1%} of {streams}", flush=True)


def median(name, stream, streams):
    delays = outcomes(stream, streams)
    seen = np.isfinite(delays).mean()
    print(f"{name}: median {np.median(delays):g} windows, seen in {seen:.1%} of {streams}", flush=True)


def segments(streams):
    def named(rng):
        stream = sim.segment_stream(rng, values=10, healthy=200, fallen=165)
        return delay((any(each.segment == ("region", "s0") for each in now) for now in stream), 200)

    def repeated(rng):
        stream = sim.segment_stream(rng, values=10, healthy=20, fallen=80, affected=10)
        return any(each.segment for now in stream for each in now)

    share("20 healthy segments", lambda rng: any(sim.segment_stream(rng)), streams // 2)
    median("15-point fall in a tenth", named, streams // 2)
    share("segment alert under an even fall", repeated, streams // 2)


def classifiers(streams):
    def alerts(rng, model, **sizes):
        return any(sim.classifier_stream(rng, model, **sizes))

    def drift_delay(rng, before, after):
        stream = sim.classifier_stream(rng, before, after, healthy=30, changed=60)
        return delay(of_kind(stream, "calibration_drift"), 30)

    healthy, rare = Classifier(), Classifier(centre=-3)
    share("any alert", partial(alerts, model=healthy), streams // 2)
    share("any alert, tied scores", partial(alerts, model=Classifier(tied=True)), streams // 2)
    share("any alert, n=500, rare events", partial(alerts, model=rare, n=500), streams // 2)
    for name, before, after in (
        ("log-odds 1 too high", healthy, replace(healthy, bias=1)),
        ("log-odds doubled", healthy, replace(healthy, slope=2)),
        ("ranking lost", healthy, replace(healthy, spread=0.01, centre=-0.7)),
        ("base rate alone", rare, healthy),
    ):
        median(name, partial(drift_delay, before=before, after=after), streams // 4)


def widths(streams):
    def width_delay(rng, factor):
        return delay(sim.width_stream(rng, sim.lognormal_widths, healthy=30, changed=60, factor=factor), 30)

    share("Pareto widths", lambda rng: any(sim.width_stream(rng, sim.pareto_widths)), streams // 2)
    for factor in (1.25, 0.8):
        median(f"widths times {factor}", partial(width_delay, factor=factor), streams // 4)


def coverage(streams):
    for world in (*FIVE, *OTHER_SIZES):
        calm, both = (
            world.alerting_share(np.random.default_rng(2025), streams, budget=each) for each in (False, True)
        )
        print(
            f"{world}: healthy years with an alert: calm {calm:.1%}, both {both:.1%} of {streams}", flush=True
        )


def sizes(streams):
    for n, rows in product((300, 2000), (30, 500, 20_000)):
        share(f"{n} calibration rows, {rows} a day", partial(sim.ever_alarms, n=n, rows=rows), streams)


def delays(streams):
    for world, fall in product(FIVE, (0.05, 0.1)):
        calm, both = (
            world.median_delay(np.random.default_rng(2025), fall, streams // 2, healthy=100, budget=each)
            for each in (False, True)
        )
        print(f"{world}: a fall of {fall} takes a median of: calm {calm}, both {both}", flush=True)


def other_alerts(streams):
    for world in FIVE:
        found = [each - {"budget"} for each in outcomes(world.alerts, streams // 8)]
        kinds = dict(Counter(kind for each in found for kind in each))
        print(f"{world}: an alert in {sum(map(bool, found))} of {len(found)}: {kinds}", flush=True)


def sensitivities(streams):
    for world in (World(), World(rows=50), World(0.01), World(0.06), World(0.01, 0.5)):
        fall, stated, real = np.median(outcomes(world.stated_and_real_delay, streams // 8), axis=0)
        print(f"{world}: states {fall:.3f} in {stated:g}, and takes {real:g}", flush=True)


def real(_):
    """Needs CONFORMAL_TEST_DATA, and a store for the demo's model. The limit is worked out by hand."""
    for name, stream in STREAMS.items():
        held, days = stream()
        threshold = conformal_quantile(held, alpha=0.1)
        daily = pd.DataFrame(
            [((day <= threshold).sum(), len(day)) for day in days], columns=["covered", "rows"]
        )
        states = np.array(coverage_alarm(daily["covered"], daily["rows"], alpha=0.1, n_calibration=len(held)))
        month, under = daily.rolling(28).sum(), states == "under"
        limit = 0.9 - 0.3 * np.maximum(1 / 6, 2.5 * np.sqrt(1 / month["rows"] + 1 / len(held)))
        past = month["covered"] / month["rows"] < limit
        starts = (np.flatnonzero(np.diff(under, prepend=False) & under) + 1).tolist()
        print(
            f"{name}: {len(daily)} days, {under.sum()} under, alerts on days {starts}; "
            f"{past.sum()} days past the limit, {(past & (states == 'ok')).sum()} of them ok",
            flush=True,
        )


def cost(_):
    rng = np.random.default_rng(0)
    reference, q = Classifier().calibrate(rng)
    [window] = Classifier().windows(rng, q, 1)
    regions = sim.segmented(**{f"s{index}": (100, 90) for index in range(200)})
    for name, fold, summary, before in (
        ("watch_width", watch_width, window, reference),
        ("watch_labels", watch_labels, window, reference),
        ("watch_labels, 200 segments", watch_labels, regions, sim.promise(20_000, regions)),
    ):
        watch, start = AlarmState(), time.process_time()
        for step in range(200):
            watch = fold(watch, summary, before, DEFAULTS, step=step, days=1.0)
        print(f"{name}: {(time.process_time() - start) / 200 * 1000:.2f} ms")


OTHER_SIZES = (World(rows=30), World(rows=20_000), World(0.06, 0.5, alpha=0.05), World(0.06, 0.5, alpha=0.2))
PARTS = (coverage, sizes, delays, other_alerts, segments, classifiers, widths, sensitivities, real, cost)
SECTIONS = {each.__name__: each for each in PARTS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--streams", type=int, default=200)
    arguments = parser.parse_args()
    for section in arguments.sections:
        SECTIONS[section](arguments.streams)
