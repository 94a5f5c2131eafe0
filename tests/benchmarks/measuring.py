"""Wall time, peak memory, and the table's rows."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from statistics import median

# A child's peak memory starts from its parent's, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    beside: str = ""
    ratio: str = ""

    def __str__(self):
        return f"| {self.work} | {self.ours} | {self.beside} | {self.ratio} |"


@dataclass(frozen=True)
class Rate:
    """Rows a second for each core. Each is also worked out for a billion rows."""

    where: str
    per_core: float

    def __str__(self):
        return str(Row(f"{self.where}: rows a second for each core", f"{round(self.per_core, -3):,.0f}"))

    def for_a_billion(self):
        hours = 1e9 / self.per_core / 3600
        return f"| {self.where} | {hours:.1f} | {hours * 60 / 64:.1f} |"


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def faster(work, ours, peer, theirs):
    return Row(work, seconds(ours), f"{peer}: {seconds(theirs)}", f"{theirs / ours:.2f}x as fast")


def time_ratio(work, ours, peer, theirs):
    return Row(work, seconds(ours), f"{peer}: {seconds(theirs)}", f"{ours / theirs:.2f}x the time")


def cost_ratio(work, ours, peer, theirs):
    """Set the time and the peak memory of two whole processes side by side."""
    costs = [f"{seconds(cost.seconds)}, {cost.megabytes:,.0f} MB" for cost in (ours, theirs)]
    ratio = (
        f"{ours.seconds / theirs.seconds:.2f}x the time, {ours.megabytes / theirs.megabytes:.2f}x the memory"
    )
    return Row(work, costs[0], f"{peer}: {costs[1]}", ratio)


def rate(where, rows, elapsed):
    return Rate(where, rows / elapsed / os.cpu_count())


def seconds(value):
    return f"{value:.3g} s" if value >= 0.1 else f"{value * 1e3:.3g} ms"


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(measures, repeats):
    """Take the measures in turns, so that a slow spell of the machine falls on all."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [median(each) for each in zip(*rounds, strict=True)]


def median_times(calls, repeats):
    return medians([lambda call=call: timed(call) for call in calls], repeats)


def process(*command):
    """Run a whole process. Exit codes 3 and 4, an alert or the gate's refusal, are a job done."""
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, capture_output=True, text=True)
    if done.returncode not in (0, 3, 4):
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    elapsed, peak = map(float, done.stdout.split())
    return Cost(elapsed, peak * _BYTES_PER_UNIT / 1e6)
