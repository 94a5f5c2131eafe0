"""Simulated streams whose days share shocks, for the calm alarm. Each draws its own calibration set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv, ndtr

from mlflow_conformal.stats.alarms.alarm_state import AlarmState, sensitivity, watch_labels
from mlflow_conformal.stats.alarms.belief import Scale
from mlflow_conformal.stats.alarms.budget import Budget, watch_budget
from mlflow_conformal.stats.alarms.calm import Detector, advance_calmly
from mlflow_conformal.stats.alarms.coverage import coverage_rule
from mlflow_conformal.stats.alarms.drift import daily_figures
from mlflow_conformal.stats.conformal.quantile import conformal_rank
from mlflow_conformal.stats.metrics.summary import DailyFigures, Reference, Summary, summarise
from mlflow_conformal.stats.metrics.tally import Moments
from mlflow_conformal.stats.outcomes import Groups
from tests.support.alarm_streams import DEFAULTS, Classifier, binary_outcomes, counted, delay, follow

DAYS, ROWS_A_DAY = 20, 100
N = DAYS * ROWS_A_DAY


@dataclass(frozen=True)
class World:
    """Rows of one day have a ``correlation``, and days follow each other by a Gaussian AR(1) copula."""

    correlation: float = 0.0
    carry: float = 0.0
    alpha: float = 0.1
    rows: int = 500
    days_a_window: int = 1

    def miss_rates(self, rng, levels: Sequence[float], streams: int = 1) -> np.ndarray:
        """Return (streams, days) rates, which are beta-distributed around each day's level."""
        means = np.tile(np.asarray(levels, float), (streams, 1))
        if not self.correlation:
            return means
        shocks, size = rng.normal(size=means.shape), 1 / self.correlation - 1
        for day in range(1, len(levels)):
            shocks[:, day] = self.carry * shocks[:, day - 1] + np.sqrt(1 - self.carry**2) * shocks[:, day]
        return betaincinv(means * size, (1 - means) * size, ndtr(shocks))

    def counts(self, rng, falls: Sequence[float], streams: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the covered rows of each calibration day, and of each window after its fall."""
        alpha, uniform = self.alpha, rng.random((streams, DAYS, ROWS_A_DAY))
        # A day's scores are uniform on either side of 1 - alpha, and its shock moves rows across that point.
        beyond = rng.random(uniform.shape) < self.miss_rates(rng, [alpha] * DAYS, streams)[:, :, None]
        scores = np.where(beyond, 1 - alpha * uniform, (1 - alpha) * uniform)
        q = np.sort(scores.reshape(streams, N))[:, [conformal_rank(N, alpha) - 1]]
        rates = self.miss_rates(rng, alpha + np.asarray(falls), streams)
        coverage = np.where(q < 1 - alpha, (1 - rates) * q / (1 - alpha), 1 - rates * (1 - q) / alpha)
        return (scores <= q[:, :, None]).sum(axis=2), rng.binomial(self.rows, coverage)

    def reference(self, covered: Sequence[int]) -> Reference:
        daily = DailyFigures((ROWS_A_DAY,) * DAYS, tuple(covered))
        return Reference("regression", self.alpha, N, Summary(), by_day=daily)

    def states(self, before: np.ndarray, covered: np.ndarray, *, budget: bool = True) -> Iterator[np.ndarray]:
        """Yield each window's states of the coverage alarm in all streams: 1 under, -1 over, else 0."""
        rules, streams = (
            [coverage_rule(self.reference(each), DEFAULTS) for each in before.tolist()],
            len(before),
        )
        one = rules[0].scale
        scale = Scale(one.grid, *(np.repeat(each, streams) for each in (one.low, one.centre, one.high)))
        rule = replace(rules[0], scale=scale, swings=np.array([each.swings for each in rules]))
        states, pairs = [None] * streams, [(Detector(), Detector())] * streams
        days, budgets, promise = self.days_a_window, [Budget()] * streams, self.reference(before[0].tolist())
        for step in range(covered.shape[1] // days):
            hits, rows = covered[:, step * days : (step + 1) * days].sum(axis=1), self.rows * days
            counts = np.column_stack([rows - hits, np.full(streams, rows)]).astype(float)
            unseen = [(Moments(), Moments())] * streams
            verdicts = advance_calmly(rule, states, pairs, counts, unseen, step=step, days=float(days))
            states, pairs = [each.state for each in verdicts], [(each.low, each.high) for each in verdicts]
            if budget:
                budgets = [
                    watch_budget(each, (step, rows, hit), promise, DEFAULTS, days)
                    for each, hit in zip(budgets, hits.tolist(), strict=True)
                ]
            calm = [each.high.firing - each.low.firing for each in verdicts]
            yield np.where([bool(each.severity) for each in budgets], 1, calm)

    def alerting_share(self, rng, streams: int, days: int = 365, fall: float = 0.0, **rule) -> float:
        return float(
            np.any(list(self.states(*self.counts(rng, [fall] * days, streams), **rule)), axis=0).mean()
        )

    def median_delay(
        self, rng, fall: float, streams: int, *, healthy: int = 200, limit: int = 165, **rule
    ) -> float:
        """Return the windows that half the streams need to fire. One that fired too soon counts as never."""
        fired, early = np.zeros(streams, bool), np.zeros(streams, bool)
        for step, now in enumerate(
            self.states(*self.counts(rng, [0.0] * healthy + [fall] * limit, streams), **rule)
        ):
            early |= (now == 1) & (step == healthy - 1)
            fired |= (now == 1) & (step >= healthy) & ~early
            if fired.mean() >= 0.5:
                return step - healthy + 1
        return np.inf

    def stated_and_real_delay(self, rng, healthy: int = 100) -> tuple[float, int, float]:
        """Return the fall and the windows that a stream states, and the windows that it then takes."""
        [before], [covered] = self.counts(rng, [0.0] * healthy, 1)
        reference, watch = self.reference(before.tolist()), AlarmState()

        def under(step: int, hits: int) -> bool:
            nonlocal watch
            watch = watch_labels(watch, counted(self.rows, hits), reference, DEFAULTS, step=step, days=1.0)
            return watch.coverage.direction == "under"

        for step, hits in enumerate(covered.tolist()):
            under(step, hits)
        said = sensitivity(reference, DEFAULTS, rows_per_window=self.rows, days=1.0, watch=watch.coverage)
        fallen = rng.binomial(self.rows, 1 - self.miss_rates(rng, [self.alpha + said.fall] * 100)[0])
        return said.fall, said.windows, delay(under(*each) for each in enumerate(fallen.tolist(), healthy))

    def alerts(self, rng, days: int = 365, settings=DEFAULTS, **shape) -> set[str]:
        """Return what ever alerts on a healthy classifier with 20 segments."""
        reference, windows = self.classifier(rng, days, **shape)
        firing = (each for now in follow(windows, reference, settings) for each in now)
        return {
            "segment" if each.segment else "budget" if each.only_budget else each.measure for each in firing
        }

    def classifier(
        self, rng, days: int = 365, *, segments: int = 20, apart: bool = False
    ) -> tuple[Reference, Iterator[Summary]]:
        """Return a healthy binary model, whose shocks move its coverage, width and probabilities together.

        A bad day has more of the rows with the highest scores. ``apart``, each segment has shocks of its own.
        """
        stated, truth = Classifier().draw(rng, 200_000)
        order = np.argsort(-np.abs(truth - stated))
        stated, truth, worst = stated[order], truth[order], round(self.alpha * len(order))
        names = tuple(f"s{index}" for index in range(segments))

        def draw(count: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
            rates = self.miss_rates(rng, [self.alpha] * count, segments if apart else 1)
            segment = rng.integers(segments, size=(count, rows))
            bad = rng.random((count, rows)) < rates[segment * apart, np.arange(count)[:, None]]
            return np.where(
                bad, rng.integers(worst, size=bad.shape), rng.integers(worst, len(order), bad.shape)
            ), segment

        def outcomes(rows: np.ndarray):
            return binary_outcomes(stated[rows], truth[rows], q, self.alpha)

        def summary(rows: np.ndarray, segment: np.ndarray) -> Summary:
            return summarise(outcomes(rows), {"region": Groups(segment, names)})

        rows, segment = (each.ravel() for each in draw(DAYS, ROWS_A_DAY))
        q = float(np.sort(np.abs(truth - stated)[rows])[conformal_rank(N, self.alpha) - 1])
        before, day = summary(rows, segment), np.repeat(np.arange(float(DAYS)), ROWS_A_DAY)
        daily = daily_figures(outcomes(rows), day, before)
        reference = Reference("binary", self.alpha, N, before, ("0", "1"), by_day=daily)
        return reference, map(summary, *draw(days, self.rows))


FIVE = (World(), World(0.01), World(0.06), World(0.01, 0.5), World(0.06, 0.5))
