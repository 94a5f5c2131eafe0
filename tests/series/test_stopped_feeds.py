"""A running series alerts when its rows or labels stop, with no option set. A replay never does."""

import pandas as pd
import pytest

from tests.support.in_memory import Monitor
from tests.support.monitored import day, firing, rows

DATA = rows(40, each=100)


def heard(monitor):
    return [(each.kind, each.severity, each.state) for each in monitor.heard]


def until(today, data=DATA):
    return data[data["ts"] < day(today)]


@pytest.mark.parametrize("lag", [0, 30])
@pytest.mark.parametrize("cut", [{"time": "ts"}, {"time": "ts", "window": "6h"}, {"window": 100}])
def test_rows_that_stop_raise_a_warning_until_they_come_again(lag, cut):
    monitor = Monitor()
    for today in (3, 4, 5):
        monitor(until(today), as_of=day(today + lag), **cut)
    assert not firing(monitor(until(5), as_of=day(15 + lag), **cut))
    stopped = monitor(until(5), as_of=day(65 + lag), **cut)
    assert (stopped.status, stopped.exit_code) == ("alert", 3) and "no rows since" in stopped.message
    monitor(until(6), as_of=day(66 + lag), **cut)
    assert heard(monitor) == [("stale_data", "warning", "firing"), ("stale_data", "warning", "resolved")]


def test_a_window_that_closes_is_no_new_row():
    monitor = Monitor()
    monitor(until(4.5), time="ts", as_of=day(4.5))
    assert firing(monitor(until(4.5), time="ts", as_of=day(60))) == ["stale_data"]


def test_one_batch_and_then_its_labels_is_no_feed():
    monitor, options = Monitor(), {"time": "ts", "label_delay": "14d"}
    monitor(until(7).drop(columns="y"), as_of=day(7), **options)
    assert monitor(until(7), as_of=day(21), **options).status == "ok"


@pytest.mark.parametrize("cut", [{"time": "ts"}, {}])
def test_a_replay_of_old_rows_and_its_retries_raise_nothing(cut):
    monitor, data = Monitor(), DATA.assign(y=DATA["y"].where(DATA["ts"] < day(5)))
    for today, piece in ((300, until(5)), (300.01, data), (301, data), (400, data)):
        assert not firing(monitor(piece, as_of=day(today), **cut))


def test_a_weekly_export_is_no_pause():
    monitor = Monitor()
    for today in range(7, 30):
        monitor(until(today - today % 7), time="ts", as_of=day(today))
    assert not monitor.heard


@pytest.mark.parametrize("trickle", [0, 0.02])
def test_labels_that_stop_raise_a_warning_until_they_come_again(trickle):
    monitor = Monitor()
    data = DATA.assign(y=DATA["y"].where((DATA["ts"] < day(5)) | (DATA["id"] % 100 < 100 * trickle)))
    found = [firing(monitor(until(today, data), time="ts", as_of=day(today))) for today in range(4, 19)]
    assert found == [[]] * 12 + [["labels_overdue"]] * 3
    assert "--label-delay" in monitor.heard[0].message
    assert monitor(until(19), time="ts", as_of=day(19)).status == "ok"
    assert [state for *_, state in heard(monitor)] == ["firing", "resolved"]


@pytest.mark.parametrize("lag", [20, 1000])
def test_labels_that_are_always_slow_or_never_come_have_not_stopped(lag):
    monitor, labels = Monitor(), DATA[["id", "y"]].assign(given=DATA["ts"] + pd.Timedelta(days=lag))
    for today in range(2, 40, 3):
        given = {"labels": labels, "id": "id", "label_time": "given"}
        monitor(until(today).drop(columns="y"), time="ts", as_of=day(today), **given)
    assert not monitor.heard


def test_a_healthy_headline_says_until_when_and_what_it_does_not_know():
    data = until(20)
    data = data.assign(y=data["y"].where((data["ts"] < day(7)) & (data["id"] % 25 > 1)))
    result = Monitor()(data, time="ts", as_of=day(20), label_delay="13d")
    assert result.status == "ok" and result.message.startswith(
        "m v1 is healthy up to the end of 9 March 2025."
    )
    assert "the 8.0% of those rows that have no label" in result.message
    assert "1,300 later rows are not judged yet, and 1,300 wait for labels." in result.message
    assert "label" not in Monitor()(until(7), time="ts").message.replace("labelled rows", "")


def test_a_version_that_never_gets_a_row_raises_a_warning_until_it_does():
    monitor, options = Monitor(), {"time": "ts"}
    assert [firing(monitor(DATA[:0], as_of=day(today), **options)) for today in (1, 10)] == [[], []]
    assert "that this version is served" in monitor(DATA[:0], as_of=day(12), **options).message
    monitor(DATA[:0], as_of=day(13), **options)
    monitor(until(14), as_of=day(14), **options)
    assert heard(monitor) == [("stale_data", "warning", "firing"), ("stale_data", "warning", "resolved")]
