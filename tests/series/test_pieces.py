"""Without a ledger, rows and labels in pieces give what one job gives, or a refusal that names the ledger."""

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.series.read_plan import plan_read
from tests.support.in_memory import Monitor
from tests.support.monitored import day, firing, rows


def errors(data):
    return (data["y"] - data["x"] + data["z"]).abs()


def history(monitor):
    records = monitor.streams["default"].records().values()
    return [(each.window.state, pytest.approx(figures(each.window))) for each in records]


def figures(window):
    return {name: value for name, value in window.metrics.items() if name != "rows/late"}


def one_job(data, **options):
    result = (monitor := Monitor())(data, time="ts", **options)
    return result, [(each.state, figures(each)) for each in result.windows], monitor


@pytest.mark.parametrize("window", ["1d", "6h"])
def test_the_largest_errors_labelled_a_day_late_give_the_figures_and_the_alert_of_one_job(window):
    data, monitor = rows(12, each=400, noise=1.25), Monitor()
    is_slow = errors(data).groupby(data["ts"].dt.floor("6h")).rank(pct=True) > 0.91
    labels = data[["id", "y"]].assign(given=data["ts"].dt.floor("D") + pd.to_timedelta(1 + is_slow, "D"))
    given = {"time": "ts", "window": window, "labels": labels, "id": "id", "label_time": "given"}
    for today in range(1, 14):
        result = monitor(data.drop(columns="y"), as_of=day(today), **given)
    whole, windows, once = one_job(data, window=window, as_of=day(13))
    assert windows == history(monitor) and firing(result) == firing(whole) == ["coverage_under"]
    assert all(monitor.latest(name) == pytest.approx(once.logged(name)) for name in once.points())
    assert [each.state for each in monitor.heard] == ["firing"]


def test_corrected_labels_end_an_alert_and_bad_ones_again_raise_another():
    monitor, data = Monitor(), rows(6)
    bad = data.assign(y=data["y"] + 3 * (data["ts"] >= day(4)))
    assert [monitor(each, time="ts").status for each in (bad, data, bad)] == ["alert", "ok", "alert"]
    assert len({each.id for each in monitor.heard}) == 2


def test_a_job_that_replays_an_earlier_time_undoes_no_correction():
    monitor, data = Monitor(), rows(3)
    monitor(data, time="ts", as_of=day(5))
    before = monitor.points()
    monitor(data.assign(y=data["y"] + 3), time="ts", as_of=day(4))
    assert monitor.points() == before


@pytest.mark.parametrize(("delay", "oldest"), [(None, 11), ("35d", 4)])
def test_a_window_is_final_after_28_days_or_the_label_delay(delay, oldest):
    monitor, data = Monitor(), rows(40, each=40)
    monitor(data.assign(y=data["y"].mask(data["id"] % 40 == 0)), time="ts", label_delay=delay)
    result = monitor(data, time="ts", label_delay=delay)
    assert [each.metrics["rows/labelled"] for each in result.windows] == [39] * oldest + [40] * (40 - oldest)
    assert result.rows["relabelled"] == oldest and any("--restate" in note for note in result.notes)


def test_the_default_read_covers_the_windows_that_still_lack_labels():
    monitor, data = Monitor(), rows(40, each=40)

    def read_from(lacking):
        monitor(data.assign(y=data["y"].mask(data["id"].isin(lacking))), time="ts")
        return plan_read(monitor.streams["default"], monitor.prepare(data, time="ts")[2], "open").read_from

    assert [read_from(each) for each in ([0, 800, 1200], [0, 1200], [0])] == [day(20), day(30), day(38)]


def test_a_second_export_of_a_day_adds_up_and_cannot_restate_it():
    data, monitor = rows(1, each=900), Monitor()
    monitor(data[::2], time="ts")
    assert monitor(data[1::2], time="ts").windows[0].metrics["rows/total"] == 900
    assert one_job(data)[1] == history(monitor)


@pytest.mark.parametrize("seed", range(24))
def test_any_split_into_jobs_gives_what_one_job_gives_or_is_refused(seed):
    rng = np.random.default_rng(seed)
    data, monitor, weight = rows(4, each=150, noise=rng.choice([1, 1.8]), seed=seed), Monitor(), None
    if seed % 3 == 0:
        data, weight = data.assign(w=rng.integers(1, 4, len(data))), "w"
    turn = [data.index // 200, rng.integers(3, size=len(data))][seed % 2]
    is_slow = errors(data) > errors(data).quantile(rng.choice([0.5, 0.93, 1]))
    first_try = data.assign(y=data["y"].mask(is_slow) + 5 * (rng.random(len(data)) < 0.1 * (seed % 5 == 0)))
    exports = [first_try[turn <= each if seed % 4 < 2 else turn == each] for each in rng.permutation(3)]
    mended = [data] if seed % 8 < 5 else [data[turn == each] for each in range(3)]
    try:
        for piece in (*exports, exports[0], *mended, mended[0]):
            monitor(piece, time="ts", weight=weight)
    except mc.InputError as error:
        refusal = str(error)
    else:
        refusal = None
    if refusal:
        assert "--ledger" in refusal and len(mended) > 1
        return
    assert one_job(data, weight=weight)[1] == history(monitor)


def hourly(first_id, *, noise, blank):
    data = rows(2, each=480, noise=noise, seed=first_id)
    return data.assign(
        id=data["id"] + first_id, ts=data["ts"].dt.floor("h"), y=data["y"].mask(data.index % 480 < blank)
    )


@pytest.mark.parametrize(("blanks", "id"), [((4, 2), "id"), ((0, 0), ()), ((480, 480), ())])
def test_exports_as_long_as_each_other_on_one_grid_of_hours_add_up(blanks, id):
    exports, monitor = (
        [hourly(0, noise=3, blank=blanks[0]), hourly(10**6, noise=1, blank=blanks[1])],
        Monitor(),
    )
    for each in exports:
        monitor(each, time="ts", id=id)
    assert one_job(pd.concat(exports, ignore_index=True))[1] == history(monitor)


@pytest.mark.parametrize(("first_id", "id"), [(10**6, ()), (0, "id")])
def test_such_exports_are_refused_where_they_could_be_the_same_rows(first_id, id):
    (monitor := Monitor())(hourly(0, noise=3, blank=4), time="ts", id=id)
    with pytest.raises(mc.InputError, match=r"--id.*--ledger"):
        monitor(hourly(7, noise=1, blank=2).assign(id=first_id + np.arange(960)), time="ts", id=id)


@pytest.mark.parametrize("sizes", [(1000, 3000), (3000, 1000)])
def test_ids_tell_apart_the_exports_of_a_log_whose_rows_are_all_alike(sizes):
    def export(count):
        return pd.DataFrame({"ts": day(0), "id": count * 10 + np.arange(count), "x": 0.0, "z": 0.0, "y": 0.0})

    monitor = Monitor()
    for each in (*sizes, sizes[0]):
        result = monitor(export(each), time="ts", id="id")
    assert result.windows[0].metrics["rows/total"] == 4000


@pytest.mark.parametrize(
    "exported",
    [
        lambda data: data.assign(ts=data["ts"].dt.floor("s")),
        lambda data: data.round({"x": 4}).assign(y=data["y"] + 9 * (data.index == 0)),
        lambda data: data.assign(x=data["x"] + 0.1, id=data["id"].astype(str)),
    ],
    ids=["to the second", "rounded, with a correction", "features worked out anew"],
)
def test_the_same_ids_in_other_values_count_once(exported):
    data, monitor = rows(1).assign(ts=lambda each: each["ts"] + pd.Timedelta("250ms")), Monitor()
    for each in (data, exported(data)):
        result = monitor(each, time="ts", id="id")
    assert (
        result.windows[0].metrics["coverage/empirical"]
        == one_job(exported(data))[1][0][1]["coverage/empirical"]
    )
    assert result.windows[0].metrics["rows/total"] == 200


def test_the_stored_hashes_of_ids_do_not_depend_on_the_version_of_pandas():
    (monitor := Monitor())(rows(1, each=3), time="ts", id="id")
    assert monitor.streams["default"].summary(0).ids.digest[:16] == "cf04a67776e6216f"
