"""Simulated streams for the alarms. Each draws its own calibration set and goes through the real code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.special import expit

from mlflow_conformal.stats import coverage_alarm
from mlflow_conformal.stats.alarms.alarm_state import AlarmState, firing_alarms, watch_labels, watch_width
from mlflow_conformal.stats.alarms.budget import AlarmSettings
from mlflow_conformal.stats.alarms.coverage import FiringAlarm
from mlflow_conformal.stats.conformal.quantile import conformal_rank
from mlflow_conformal.stats.metrics.summary import Reference, Summary, summarise
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Outcomes, PredictionSets

ALPHA = 0.1
YEAR = 365
DEFAULTS = AlarmSettings()
Firing = tuple[FiringAlarm, ...]


def follow(
    windows: Iterable[Summary], reference: Reference, settings=DEFAULTS, *, days=1.0, **keywords
) -> Iterator[Firing]:
    """Yield what is firing after each window."""
    watch = AlarmState()
    for step, summary in enumerate(windows):
        watch = watch_width(watch, summary, reference, settings, step=step, days=days)
        watch = watch_labels(
            watch, summary, reference, settings, step=step, days=days, length=days or 1.0, **keywords
        )
        yield firing_alarms(watch, reference, settings)


def delay(flags: Iterable[object], after: int = 0) -> float:
    """Return the number of windows past ``after`` up to the first true flag; infinity if there is none."""
    return next((step - after + 1 for step, flag in enumerate(flags) if step >= after and flag), np.inf)


def spells(firing: Iterable[Firing]) -> list[tuple]:
    """Return the kind and the segment of each alert, in the order in which they began."""
    keys = [[(each.kind, each.segment) for each in now] for now in firing]
    return [key for before, now in pairwise([[], *keys]) for key in now if key not in before]


def counted(rows: int, covered: float) -> Summary:
    return Summary(total=Tally(rows, rows, round(covered)))


def segmented(**values: tuple[int, int]) -> Summary:
    """Return a summary with the column "region", from each value's (rows, covered)."""
    tallies = {name: Tally(int(rows), int(rows), int(hit)) for name, (rows, hit) in values.items() if rows}
    return Summary(total=sum(tallies.values(), Tally()), by_segment={"region": tallies})


def promise(n: int = 2000, summary: Summary | None = None, **fields) -> Reference:
    return Reference("regression", ALPHA, n, summary or Summary(), **fields)


def threshold(scores: np.ndarray) -> float:
    return float(np.sort(scores)[conformal_rank(len(scores), ALPHA) - 1])


def count_states(rng, *, n=2000, rows=500, healthy=YEAR, then: Sequence[float | None] = ()) -> list[str]:
    """Return ``coverage_alarm``'s states over healthy windows, ``then`` at set coverages (None: healthy)."""
    own = threshold(rng.random(n))  # With uniform scores, the threshold is the model's true coverage.
    coverage = [own] * healthy + [own if each is None else each for each in then]
    return coverage_alarm(rng.binomial(rows, coverage), [rows] * len(coverage), alpha=ALPHA, n_calibration=n)


def ever_alarms(rng, *, n: int, rows: int) -> bool:
    return set(count_states(rng, n=n, rows=rows)) != {"ok"}


def fall_delay(rng, coverage: float, *, rows=500, healthy=200, idle_limit=30) -> float:
    states = count_states(rng, rows=rows, healthy=healthy, then=[coverage] * idle_limit)
    return delay((state == "under" for state in states), healthy)


def resolve_delay(rng) -> float:
    states = count_states(rng, healthy=20, then=[0.83] * 20 + [None] * 40)
    return delay((state == "ok" for state in states), 40) if states[39] == "under" else np.inf


def flaps(rng, *, n=2000, rows=500) -> bool:
    states = count_states(rng, n=n, rows=rows, healthy=20, then=[0.83] * (YEAR - 20))
    return ("under", "ok") in pairwise(states)


def shocked(rng, coverage: float, correlation: float, days: int) -> np.ndarray:
    """Return the coverage of each day, such that the rows of one day have the given correlation."""
    size = 1 / correlation - 1
    return rng.beta(coverage * size, (1 - coverage) * size, days)


def segment_stream(rng, *, values=20, healthy=YEAR, fallen=0, fall=0.15, affected=1) -> Iterator[Firing]:
    """Follow windows of 500 rows in equally common segments, of which the first ``affected`` fall."""
    names = [f"s{index}" for index in range(values)]
    scores, segment = rng.random(2000), rng.integers(values, size=2000)
    q = threshold(scores)

    def window(rows, covered):
        return segmented(**dict(zip(names, zip(rows, covered, strict=True), strict=True)))

    reference = promise(2000, window(np.bincount(segment), np.bincount(segment, scores <= q)))
    rows = rng.multinomial(500, [1 / values] * values, healthy + fallen)
    coverage = np.full(rows.shape, q)
    coverage[healthy:, :affected] -= fall
    return follow(map(window, rows.tolist(), rng.binomial(rows, coverage).tolist()), reference)


@dataclass(frozen=True)
class Classifier:
    """A binary model whose true log-odds are normal, and whose own are ``slope * true + bias``."""

    centre: float = -1.0
    spread: float = 1.5
    slope: float = 1.0
    bias: float = 0.0
    tied: bool = False

    def draw(self, rng, rows: int) -> tuple[np.ndarray, np.ndarray]:
        odds = rng.normal(self.centre, self.spread, rows)
        stated = expit(self.slope * (np.round(odds) if self.tied else odds) + self.bias)
        return stated, (rng.random(rows) < expit(odds)).astype(float)

    def calibrate(self, rng, n: int = 2000) -> tuple[Reference, float]:
        stated, truth = self.draw(rng, n)
        q = threshold(np.abs(truth - stated))
        summary = binary_summary(stated, truth, q)
        ties = (summary.total.covered - conformal_rank(n, ALPHA)) / n
        return replace(promise(n, summary), task="binary", classes=("0", "1"), tie_share=ties), q

    def windows(self, rng, q: float, count: int, rows: int = 500) -> Iterator[Summary]:
        return (binary_summary(*self.draw(rng, rows), q) for _ in range(count))


def binary_summary(stated: np.ndarray, truth: np.ndarray, q: float) -> Summary:
    return summarise(binary_outcomes(stated, truth, q))


def binary_outcomes(stated: np.ndarray, truth: np.ndarray, q: float, alpha: float = ALPHA) -> Outcomes:
    forecast = PredictionSets(
        "binary",
        alpha,
        probabilities=np.column_stack([1 - stated, stated]),
        sets=np.column_stack([stated <= q, 1 - stated <= q]),
        lower=np.maximum(stated - q, 0),
        upper=np.minimum(stated + q, 1),
    )
    return Outcomes(forecast, truth, np.abs(truth - stated) <= q, ("0", "1"))


def classifier_stream(
    rng, before: Classifier, after: Classifier | None = None, *, n=2000, rows=500, healthy=YEAR, changed=0
) -> Iterator[Firing]:
    reference, q = before.calibrate(rng, n)
    phases = before.windows(rng, q, healthy, rows), (after or before).windows(rng, q, changed, rows)
    return follow((summary for phase in phases for summary in phase), reference)


def width_summary(widths: Sequence[float] | np.ndarray) -> Summary:
    """Return the summary of unlabelled intervals."""
    upper = np.asarray(widths, dtype=float)
    forecast = PredictionSets("regression", ALPHA, lower=np.zeros(len(upper)), upper=upper)
    return summarise(Outcomes(forecast, np.full(len(upper), np.nan), np.zeros(len(upper), bool)))


def width_stream(rng, draw, *, n=2000, rows=500, healthy=YEAR, changed=0, factor=1.0) -> Iterator[Firing]:
    """Follow widths from ``draw(rng, rows)``, which are multiplied by ``factor`` after the healthy ones."""
    factors = [1.0] * healthy + [factor] * changed
    reference = promise(n, width_summary(draw(rng, n)))
    return follow((width_summary(draw(rng, rows) * each) for each in factors), reference)


def lognormal_widths(rng, rows: int) -> np.ndarray:
    return rng.lognormal(0, 0.5, rows)


def pareto_widths(rng, rows: int) -> np.ndarray:
    """A tail so heavy that the variance is infinite."""
    return 1 + rng.pareto(1.2, rows)


def of_kind(stream: Iterable[Firing], kind: str) -> Iterator[FiringAlarm | None]:
    return (next((each for each in firing if each.kind == kind), None) for firing in stream)
