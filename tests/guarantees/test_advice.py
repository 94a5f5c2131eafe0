"""The advice names the right cause. Run this file as a module for the table in the docs."""

from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal.diagnosis.advice import advise
from mlflow_conformal.diagnosis.inputs import broken_inputs
from mlflow_conformal.stats.metrics.summary import summarise
from tests.support.echo_models import outcomes_of
from tests.support.in_memory import Monitor
from tests.support.worlds import SCENARIOS, TASKS, fitted, inputs, labels

CAUSES = ("recalibrate", "retrain", "fix_pipeline")
HEALTHY_DAYS, CHANGED_DAYS = 2, 5


def advice_given(task, scenario, *, seeds, rows):
    """Count the advice on rows that all come after the change, for the model of each seed."""
    given = Counter()
    for seed in seeds:
        weights, conformal = fitted(task, seed)
        rng, spec = np.random.default_rng([seed, rows, 7]), conformal.spec
        X, y = scenario(task, rng, inputs(rng, rows, months=[6]), weights)
        if broken_inputs(spec.comparable(X), spec.sample):
            given["fix_pipeline"] += 1
        else:
            given[advise(summarise(outcomes_of(conformal, X, y)), spec.reference).cause] += 1
    return given


def advice_for_cause(task, cause, **size):
    return sum((advice_given(task, each, **size) for each in SCENARIOS[cause].values()), Counter())


def first_advice(task, scenario, seed, way, *, each):
    """Return the advice of the first daily job that alerts. The change starts at a random time of day."""
    weights, conformal = fitted(task, seed)
    rng = np.random.default_rng([seed, way, each, 8])
    healthy = HEALTHY_DAYS * each + int(rng.integers(1, each))
    before = inputs(rng, healthy, months=[6])
    X, y = scenario(
        task, rng, inputs(rng, (HEALTHY_DAYS + CHANGED_DAYS) * each - healthy, months=[6]), weights
    )
    parts = [before.assign(y=labels(task, rng, before, weights)), X.assign(y=y.to_numpy())]
    rows = pd.concat([part.astype({"region": str}) for part in parts], ignore_index=True)
    rows["ts"] = pd.Timestamp("2025-06-02", tz="UTC") + pd.to_timedelta(rows.index * 86_400 // each, "s")
    monitor, start = Monitor(conformal), 0
    for day in range(HEALTHY_DAYS + 1, HEALTHY_DAYS + CHANGED_DAYS + 1):
        as_of = pd.Timestamp("2025-06-02") + pd.Timedelta(days=day)
        todays, start = rows[start : day * each].sample(frac=1, random_state=0), day * each
        if advice := monitor(todays, time="ts", target="y", as_of=as_of).advice:
            return advice.cause
    return None


def first_advice_for_cause(cause, trials, **size):
    found = Counter()
    for task, seed in trials:
        for way, (name, scenario) in enumerate(SCENARIOS[cause].items()):
            found[first_advice(task, scenario, seed, way, **size), task, name] += 1
    return found


@pytest.mark.parametrize("cause", SCENARIOS)
def test_the_advice_is_right_on_rows_from_after_the_change(cause):
    given = sum((advice_for_cause(task, cause, seeds=range(6), rows=2000) for task in TASKS), Counter())
    assert given[cause] >= (0.9 if cause == "undecided" else 0.95) * given.total()


def test_the_first_alert_gives_the_right_advice_when_the_change_starts_inside_a_window():
    right = alerts = 0
    for cause in CAUSES:
        found = first_advice_for_cause(cause, zip(TASKS, (0, 1, 0), strict=True), each=1000)
        given = Counter(key[0] for key in found.elements() if key[0])
        assert given.total() >= found.total() / 3, found
        right, alerts = right + given[cause], alerts + given.total()
    assert right >= 0.95 * alerts


@pytest.mark.parametrize("task", TASKS)
def test_with_few_labels_the_advice_is_undecided_rather_than_wrong(task):
    for cause, opposite in (("recalibrate", "retrain"), ("retrain", "recalibrate")):
        given = advice_for_cause(task, cause, seeds=range(4), rows=100)
        assert given[opposite] + given["fix_pipeline"] <= 0.05 * given.total()


if __name__ == "__main__":
    for (each, seeds), cause in product([(1000, range(100, 106)), (200, range(100, 104))], CAUSES):
        found = first_advice_for_cause(cause, product(TASKS, seeds), each=each)
        missed = {key: count for key, count in found.items() if key[0] not in (cause, None)}
        print(each, cause, dict(Counter(key[0] for key in found.elements())), missed, flush=True)
