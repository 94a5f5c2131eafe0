"""Self-correcting coverage, from a job's rows to the thresholds that it publishes."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.predictions import score
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.model.thresholds import in_force
from tests.support.echo_models import SETUPS, example, keywords
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, firing, rows

ADAPT = {"time": "ts", "adapt": True}


def drifting(days=40, each=200, **options):
    """Five healthy days, after which errors are 60% larger."""
    return pd.concat(
        [rows(5, each=each, **options), rows(days - 5, first=5, each=each, noise=1.6, **options)],
        ignore_index=True,
    )


def column(result, name):
    return np.array([window.metrics.get(name, np.nan) for window in result.windows])


def schedule(monitor):
    return monitor.streams["default"].state.correction.schedule


@cache
def backfill(delay=None):
    monitor = Monitor()
    return monitor, monitor(drifting(), label_delay=delay, as_of=day(45), **ADAPT)


def test_coverage_returns_to_its_target_and_the_uncorrected_figure_is_a_plain_monitors():
    result, plain = backfill()[1], Monitor()(drifting(), time="ts")
    assert column(result, "coverage/empirical")[20:].mean() == pytest.approx(0.9, abs=0.012)
    assert column(result, "adapt/frozen_coverage").tolist() == column(plain, "coverage/empirical").tolist()
    thresholds = column(result, "adapt/threshold")
    assert thresholds[0] == conformal().spec.threshold() and thresholds[-1] == pytest.approx(
        1.6 * 1.645, rel=0.05
    )
    assert column(result, "adapt/width_ratio") == pytest.approx(thresholds / thresholds[0])
    errors = (
        (drifting()["y"] - conformal().predict(drifting())["prediction"]).abs().to_numpy().reshape(40, -1)
    )
    assert column(result, "coverage/empirical") == pytest.approx((errors <= thresholds[:, None]).mean(axis=1))


def test_a_large_and_lasting_correction_is_a_warning_with_advice_until_the_model_recovers():
    monitor = Monitor()
    result = monitor(drifting(), **ADAPT)
    [alert] = [each for each in result.alerts if each.state == "firing"]
    assert (alert.kind, alert.severity, alert.since) == ("model_drift", "warning", day(5).isoformat())
    assert "Without it, coverage would be " in alert.message and result.advice.sentence in alert.message
    recovered = monitor(rows(45, first=40), **ADAPT)
    assert "model_drift" not in firing(recovered)
    assert [each.state for each in monitor.heard if each.kind == "model_drift"] == ["firing", "resolved"]


@pytest.mark.parametrize(("delay", "first_to_differ"), [(None, 11), ("1d", 12), ("36h", 13), ("3d", 14)])
def test_a_backfill_never_looks_ahead(delay, first_to_differ):
    changed = drifting(16)
    changed.loc[2000:2199, "y"] += 2
    before, after = (
        column(Monitor()(each, label_delay=delay, as_of=day(45), **ADAPT), "adapt/threshold")
        for each in (drifting(16), changed)
    )
    assert np.flatnonzero(before != after)[0] == first_to_differ


@pytest.mark.parametrize("hours", [0, 7])
def test_daily_jobs_with_late_labels_publish_the_thresholds_of_one_backfill(hours):
    data, daily, once = drifting(16), Monitor(), Monitor()
    # Some days have all their labels at once, and so settle before the day ahead of them.
    wait = np.where(data.index // 200 % 3 == 2, 0, np.random.default_rng(0).uniform(0, 2, len(data)))
    labels = data[["id", "y"]].assign(given=data["ts"] + pd.to_timedelta(wait, "D"))[
        (data.index % 50 > 0) | (wait == 0)
    ]
    options = {"labels": labels, "id": "id", "label_time": "given", "label_delay": "2d", **ADAPT}
    published = []
    for today in range(1, 20):
        result = daily(data.drop(columns="y"), as_of=day(today + hours / 24), **options)
        published.append(in_force(schedule(daily), day(today + hours / 24)).values)
        assert not any("would have given" in note for note in result.notes)
    whole = once(data.drop(columns="y"), as_of=day(19), **options)
    assert daily.logged("adapt/threshold") == once.logged("adapt/threshold") and schedule(daily) == schedule(
        once
    )
    for name in once.points():
        assert daily.latest(name) == pytest.approx(once.logged(name)), name
    assert [values[0] for values in published[2:15]] == column(whole, "adapt/threshold")[3:].tolist()
    assert any("13 windows had ended before" in note for note in whole.notes)


@pytest.mark.parametrize("options", [{"window": 200}, {"window": 200, "time": "ts"}, {}])
def test_windows_without_a_calendar_are_corrected_too(options):
    data, monitor = drifting()[:2800], Monitor()
    for end in range(200, len(data) + 1, 200):
        monitor(data[:end], adapt=True, **options)
    assert monitor.logged("adapt/threshold") == column(backfill()[1], "adapt/threshold")[:14].tolist()


@pytest.mark.parametrize(
    "setup", [each for each in SETUPS if each[1] != "kernel" and each[3] in (None, "auto", "platt")], ids=str
)
@pytest.mark.slow
def test_each_task_score_and_method_returns_to_its_target(setup):
    base, X, y = example(setup[0], 10_200)
    model = mc.calibrate(base, X[:1200], y[:1200], **keywords(*setup))
    rng, fresh = np.random.default_rng(1), y[1200:].to_numpy()
    worse = (
        fresh + rng.normal(size=len(fresh))
        if setup[0] == "regression"
        else np.where(rng.random(len(fresh)) < 0.5, rng.permutation(fresh), fresh)
    )
    data = X[1200:].assign(**{y.name: worse})
    result = Monitor(model)(data, window=300, adapt=True)
    assert column(result, "adapt/frozen_coverage")[15:].mean() < 0.87
    # The later windows make up for the first ones' misses.
    assert column(result, "coverage/empirical")[15:].mean() == pytest.approx(0.905, abs=0.02)
    if setup[1] == "mondrian":
        prefix = "segment region/" if setup[0] == "regression" else "coverage_by_class/"
        groups = [name for name in result.windows[0].metrics if name.startswith(prefix)]
        assert len(groups) > 1
        assert [np.nanmean(column(result, name)[15:]) for name in groups] == pytest.approx(
            [0.9] * len(groups), abs=0.035
        )


def test_a_method_without_one_threshold_is_refused():
    with pytest.raises(mc.InputError, match="'kernel'"):
        Monitor(conformal(method="kernel"))(rows(1), **ADAPT)


def log_of(data, thresholds):
    source, days = FromModel(conformal()), (data["ts"] - day(0)).dt.days
    served = [source.predict(part).at(thresholds(number)).forecast() for number, part in data.groupby(days)]
    names = {"prediction": "point", "lower": "lower", "upper": "upper"}
    log = data[["ts", "y"]].assign(
        **{name: np.concatenate([getattr(each, own) for each in served]) for name, own in names.items()}
    )
    return log, Monitor(source=served_columns(conformal().spec, list(log), {}))


def test_a_log_is_judged_by_its_own_bounds_and_teaches_the_same_thresholds():
    features, thresholds = backfill()[1], column(backfill()[1], "adapt/threshold")
    log, monitor = log_of(drifting(), lambda number: [thresholds[number]])
    followed = monitor(log, as_of=day(45), **ADAPT)
    for name in ("adapt/threshold", "adapt/frozen_coverage", "coverage/empirical"):
        assert column(followed, name) == pytest.approx(column(features, name))
    log, monitor = log_of(drifting(), lambda number: [])
    ignored = monitor(log, as_of=day(45), **ADAPT)
    assert (
        column(ignored, "coverage/empirical").tolist() == column(features, "adapt/frozen_coverage").tolist()
    )
    assert "coverage_under" in firing(ignored) and np.isnan(column(ignored, "adapt/threshold")[8:]).all()
    assert any("Check that serving uses adapt" in note for note in ignored.notes)
    assert schedule(monitor) == schedule(backfill()[0])


@pytest.mark.parametrize("fault", ["x * 100", "x * 0 + 0.37"])
def test_the_threshold_is_held_while_an_input_is_broken(fault):
    monitor, broken = Monitor(), rows(10, first=5).eval(f"x = {fault}")
    result = monitor(pd.concat([rows(5), broken]), **ADAPT)
    assert len(set(column(result, "adapt/threshold")[5:])) == 1
    assert "coverage_under" in firing(result) and result.advice.cause == "fix_pipeline"
    assert any("held while these inputs look broken: x" in note for note in result.notes)
    mended = monitor(rows(8, first=15), **ADAPT)
    assert len(set(column(mended, "adapt/threshold"))) > 1
    assert column(mended, "coverage/empirical").mean() == pytest.approx(0.9, abs=0.02)


def test_a_growing_business_is_not_a_broken_input():
    def grown(number):
        data, factor = rows(1, first=number), 1 + number / 10
        return data.assign(
            x=data["x"] * factor,
            y=(data["y"] - data["x"] + data["z"]) * factor + data["x"] * factor - data["z"],
        )

    result = Monitor()(pd.concat(map(grown, range(60))), **ADAPT)
    assert column(result, "adapt/width_ratio")[-1] > 5.5
    assert not any("look broken" in note for note in result.notes)


def test_width_is_judged_at_calibrations_threshold():
    result = Monitor(conformal(score="normalized"))(drifting(20), **ADAPT)
    assert column(result, "width/ratio")[-1] > 1.4
    assert "width_drift" not in [each.kind for each in result.alerts]


def test_a_job_without_adapt_holds_the_threshold_and_a_reset_returns_to_calibrations():
    monitor, data = Monitor(), drifting()
    monitor(data[:6000], as_of=day(30), **ADAPT)
    learnt = schedule(monitor)
    held = monitor(data[6000:6600], time="ts", as_of=day(33))
    assert schedule(monitor) == learnt and set(column(held, "adapt/threshold")) == set(learnt[-1].values)
    assert "model_drift" in firing(held) and any("lacks --adapt" in note for note in held.notes)
    again = monitor(data[6000:6600], reset_threshold=True, as_of=day(33), **ADAPT)
    assert (schedule(monitor), firing(again)) == ((), [])
    assert (
        column(monitor(data[6600:7000], as_of=day(35), **ADAPT), "adapt/threshold")[0]
        == conformal().spec.threshold()
    )
    monitor(data[6600:7000], time="ts", reset_threshold=True, as_of=day(35))
    after = monitor(data[7000:], time="ts", as_of=day(40))
    assert "adapt/threshold" not in after.windows[0].metrics
    covered = score(FromModel(conformal()).predict(data[7000:]), data["y"][7000:]).covered
    assert column(after, "coverage/empirical").mean() == pytest.approx(covered.mean())


def test_rows_that_fall_behind_the_present_move_no_threshold():
    monitor = Monitor()
    monitor(rows(6, first=20), **ADAPT)
    before = schedule(monitor)
    monitor(rows(5, noise=3), **ADAPT)
    assert schedule(monitor) == before


def test_a_series_with_pending_windows_can_take_up_correction():
    monitor, data = Monitor(), drifting(12)
    monitor(data[:1600].assign(y=data["y"][:1200]), time="ts", as_of=day(8))
    result = monitor(data, as_of=day(12), **ADAPT)
    assert np.isnan(column(result, "adapt/frozen_coverage")[:6]).all()
    assert (
        column(result, "adapt/frozen_coverage")[6:8].tolist()
        == column(result, "coverage/empirical")[6:8].tolist()
    )
    assert column(result, "adapt/width_ratio")[8] > 1.05
