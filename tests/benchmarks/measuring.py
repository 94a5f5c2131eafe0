"""Wall time, peak memory, and the table's rows."""

import subprocess
import sys
import time
from dataclasses import astuple, dataclass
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
    target: str = ""
    met: bool | None = None

    def __str__(self):
        result = {None: "", True: "met", False: "**missed**"}[self.met]
        return f"| {' | '.join([*astuple(self)[:-1], result])} |"


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def faster(work, ours, peer, theirs, *, at_least=None):
    ratio = theirs / ours
    target = (f"{at_least:g}x as fast", ratio >= at_least) if at_least else ()
    return Row(work, seconds(ours), f"{peer}: {seconds(theirs)}", f"{ratio:.2f}x as fast", *target)


def within(work, ours, peer, theirs, *, at_most):
    ratio = ours / theirs
    beside = f"{peer}: {seconds(theirs)}"
    return Row(
        work, seconds(ours), beside, f"{ratio:.2f}x the time", f"at most {at_most:g}x", ratio <= at_most
    )


def seconds(value):
    return f"{value:.3g} s"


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
    """Run a whole process. Exit code 3, a firing alert, is a job done."""
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, capture_output=True, text=True)
    if done.returncode not in (0, 3):
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    elapsed, peak = map(float, done.stdout.split())
    return Cost(elapsed, peak * _BYTES_PER_UNIT / 1e6)
