import json
import math
from base64 import b64encode
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_conformal.stats.alarms.alarm_state import (
    AlarmState,
    firing_alarms,
    sensitivity,
    watch_labels,
    watch_width,
)
from mlflow_conformal.stats.alarms.belief import COARSE, FINE, decode
from mlflow_conformal.stats.alarms.budget import AlarmSettings
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.store import schema  # noqa: F401 - it declares how states are stored
from mlflow_conformal.stored import Document
from tests.support.alarm_streams import DEFAULTS, Classifier, counted, promise, segmented

STORED = Document(AlarmState)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fold(watch, summary, reference, step, alarms=DEFAULTS, days=1.0):
    watch = watch_width(watch, summary, reference, alarms, step=step)
    return watch_labels(watch, summary, reference, alarms, step=step, days=days, watch_classes=True)


def test_a_stored_watch_carries_on_exactly_and_does_not_grow():
    rng, alarms = np.random.default_rng(0), DEFAULTS
    reference, q = Classifier().calibrate(rng)
    reference = replace(reference, day_correlation=0.01, rows_per_day=100.0)
    broken = Classifier(slope=0.1, bias=4)
    windows = [*Classifier().windows(rng, q, 60, 150), *broken.windows(rng, q, 20, 150)]
    kept = reloaded = AlarmState()
    for step, summary in enumerate(windows):
        kept = fold(kept, summary, reference, step, alarms)
        stored = STORED.write(fold(reloaded, summary, reference, step, alarms))
        reloaded = STORED.read(stored, "The state")
        assert reloaded == kept
        assert len(stored) < 27_000
    kinds = {each.kind for each in firing_alarms(reloaded, reference, alarms)}
    assert kinds == {"coverage_under", "calibration_drift", "width_drift"}


def test_windows_without_rows_or_labels_change_nothing():
    reference = promise(2000, segmented(EU=(2000, 1800)))
    watch = fold(AlarmState(), segmented(EU=(100, 85)), reference, 0)
    unlabelled = Summary(total=Tally(9), by_segment={"region": {"US": Tally(9)}})
    assert fold(watch, Summary(), reference, 1) == fold(watch, unlabelled, reference, 1) == watch


tallies = st.tuples(st.sampled_from([0, 1, 10, 500, 20_000_000]), st.sampled_from([0, 0.5, 0.9, 1])).map(
    lambda pair: (pair[0], round(pair[0] * pair[1]))
)
summaries = st.builds(segmented, EU=tallies, US=tallies)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    before=summaries,
    windows=st.lists(summaries, min_size=1, max_size=6),
    guaranteed=st.booleans(),
    correlation=st.sampled_from([None, 0.0, 0.05, 1.0]),
    days=st.sampled_from([None, 0.0, 1 / 24, 31.0]),
    tolerance=st.sampled_from([None, 0, 0.5]),
)
def test_extreme_counts_give_finite_state_and_figures(
    before, windows, guaranteed, correlation, days, tolerance
):
    reference = promise(500, before, guaranteed=guaranteed, day_correlation=correlation, rows_per_day=500.0)
    alarms, watch = AlarmSettings(tolerance=tolerance), AlarmState()
    for step, summary in enumerate(windows):
        watch = fold(watch, summary, reference, step, alarms, days)
        json.dumps(asdict(watch), allow_nan=False)
        firing = firing_alarms(watch, reference, alarms)
        assert len({(each.kind, each.segment) for each in firing}) == len(firing)
        assert all(0 <= each.value <= 1 and math.isfinite(each.expected) for each in firing)
    said = sensitivity(reference, alarms, rows_per_window=500, days=days, watch=watch.coverage)
    assert said is None or 0 <= said.fall <= 1


def test_more_rows_see_a_smaller_fall_but_never_one_within_the_band():
    said = [
        sensitivity(promise(), DEFAULTS, rows_per_window=rows, days=None) for rows in (1, 50, 500, 20_000_000)
    ]
    falls = [each.fall for each in said]
    assert falls == sorted(set(falls), reverse=True) and 0.02 < falls[-1] < 0.04
    assert all((each.critical_fall, each.critical_windows) == (each.fall, each.windows) for each in said)


def test_sensitivity_says_when_nothing_can_be_seen():
    def said(reference, rows, days=1.0):
        return sensitivity(reference, DEFAULTS, rows_per_window=rows, days=days)

    assert said(promise(), 0) is None
    assert said(promise(50, counted(50, 0), guaranteed=False), 500) is None


def test_where_days_swing_widely_the_budget_is_the_more_sensitive():
    reference = promise(day_correlation=0.2, rows_per_day=100.0)
    said = sensitivity(reference, DEFAULTS, rows_per_window=500, days=1.0)
    assert (said.fall, said.windows, said.critical_fall, said.critical_windows) == (0.051, 28, 0.101, 28)


def test_a_stored_belief_keeps_its_meaning():
    """A belief is bare weights on a grid, so a change of grid or of encoding needs a new format."""
    grids = [(len(each.carry), len(each.below), each.inside, len(each.above)) for each in (FINE, COARSE)]
    assert grids == [(28, 9, 5, 14), (7, 3, 3, 7)]
    assert [FINE.correlation[5, 0], FINE.carry[5, 0]] == pytest.approx([5.690e-4, 0.45], rel=1e-3)
    belief = decode(COARSE, [b64encode(np.arange(182, dtype="<u2").tobytes()).decode()])
    assert belief[0, 1, 2, 3] == pytest.approx(math.exp(-(91 + 26 + 3) / 1024))
