"""Monitoring rows of which the negatives are sampled."""

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.stats.alarms.alarm_state import AlarmState
from mlflow_conformal.store import schema  # noqa: F401 - it declares how states are stored
from mlflow_conformal.stored import Document
from tests.support.in_memory import Monitor
from tests.support.sampled import Risk, population, sampled

HELD = sampled(40_000, 0)
MODEL = mc.calibrate(Risk(), HELD[["x"]], HELD.y, sample_weight=HELD.w)
WEIGHTED = {"time": "ts", "weight": "w"}


def dated(rows, days, first=0):
    day = first + np.arange(len(rows)) * days // len(rows)
    return rows.assign(ts=pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"))


@pytest.mark.parametrize("how", [{}, {"time": "ts"}])
def test_a_window_has_the_figures_of_evaluate(how):
    rows = dated(sampled(10_000, 1), 1)
    rows.loc[:99, "w"] = 0
    result = Monitor(MODEL)(rows, weight="w", segment="shop", **how)
    expected = mc.evaluate(MODEL, rows, rows.y, sample_weight="w", segment="shop").metrics
    assert {name: result.windows[0].metrics[name] for name in expected} == pytest.approx(expected)


def test_a_healthy_sample_is_quiet_only_with_its_weights_and_a_fall_alerts():
    healthy, weighted, plain = dated(sampled(60_000, 1), 20), Monitor(MODEL), Monitor(MODEL)
    weighted(healthy, **WEIGHTED)
    plain(healthy, time="ts", weight="none")
    assert not weighted.heard
    assert "coverage_under" in {each.kind for each in plain.heard}

    weighted(dated(sampled(30_000, 2, noise=0.1), 10, first=20), **WEIGHTED)
    assert "coverage_under" in {each.kind for each in weighted.heard}


def test_windows_of_two_rows_do_not_lean_towards_the_light_ones():
    monitor = Monitor(MODEL)
    monitor(dated(sampled(4_000, 1), 400), segment=["shop", "y"], **WEIGHTED)
    assert np.mean(monitor.logged(names.COVERAGE)) < 0.8
    assert not monitor.heard

    state, stored = monitor.streams["default"].state.alarm_state, Document(AlarmState)
    assert state.label_pool.segments
    assert stored.write(stored.read(stored.write(state), "The state")) == stored.write(state)


def test_equal_weights_change_no_figure_and_no_alert():
    held, rows = population(3_000, 0), dated(population(6_000, 1, noise=0.1), 12).assign(w=2.5)
    plain, weighted = (Monitor(mc.calibrate(Risk(), held[["x"]], held.y)) for _ in range(2))
    plain(rows, time="ts")
    weighted(rows, **WEIGHTED)
    for name in plain.points():
        assert weighted.logged(name) == pytest.approx(plain.logged(name))
    assert [each.message for each in weighted.heard] == [each.message for each in plain.heard] != []


def test_a_retry_adds_nothing_and_corrected_weights_are_noticed():
    monitor, rows = Monitor(MODEL), dated(sampled(6_000, 1), 3)
    monitor(rows, **WEIGHTED)
    points = monitor.points()
    assert not any("--restate" in note for note in monitor(rows, **WEIGHTED).notes)
    assert monitor.points() == points
    assert any(
        "3 windows were revised" in note for note in monitor(rows.assign(w=rows.w**2), **WEIGHTED).notes
    )
    with pytest.raises(mc.InputError, match="recorded with weight given"):
        monitor(rows, time="ts", weight="none")


@pytest.mark.parametrize("kept", [False, True])
def test_correction_brings_the_populations_coverage_back(tmp_path, kept):
    monitor, rows = Monitor(MODEL), dated(sampled(120_000, 2, noise=0.1), 30)
    ledger = {"ledger": str(tmp_path), "id": "id"} if kept else {}
    monitor(rows.assign(id=range(len(rows))), adapt=True, **WEIGHTED, **ledger)
    frozen = mc.evaluate(MODEL, rows, rows.y, sample_weight="w").metrics[names.COVERAGE]
    assert (
        np.mean(monitor.logged("adapt/frozen_coverage")) == pytest.approx(frozen, abs=0.002) and frozen < 0.87
    )
    assert np.mean(monitor.logged(names.COVERAGE)[10:]) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (1, {"time": "ts"}, "calibrated with weights"),
        (-1, WEIGHTED, "got -1"),
        (np.nan, WEIGHTED, "in every row"),
        (0, WEIGHTED, "only zeros"),
        (0, {"weight": "w"}, "only zeros"),
        (1, {"weight": "x"}, "column of its own"),
        (1, {"weight": "absent"}, "absent"),
    ],
)
def test_refusals(weights, options, message):
    with pytest.raises(mc.InputError, match=message):
        Monitor(MODEL)(dated(sampled(1_000, 1), 2).assign(w=weights), **options)
