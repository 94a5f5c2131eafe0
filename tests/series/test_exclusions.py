"""Excluded days are logged and marked. They teach nothing, and they make nothing look healthy."""

from datetime import date

import pandas as pd
import pytest

from mlflow_conformal import InputError
from mlflow_conformal.monitoring.notes import other_exclusions
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, firing, rows, states

# The stream starts on 3 March, so these are its days 5 to 7.
HOLIDAY = "2025-03-08..2025-03-10"
BEFORE, ODD, AFTER = rows(5), rows(3, first=5, noise=4, spread=3), rows(4, first=8)
ALL = pd.concat([BEFORE, ODD, AFTER])


def state(monitor):
    return monitor.streams["default"].state


def on_top(state):
    return [each.line("UTC") for each in state.current_exclusions]


@pytest.mark.parametrize(
    "options",
    [{"window": "1d"}, {"adapt": True}, {"segment": "region"}],
    ids=lambda each: next(iter(each)),
)
def test_a_series_learns_as_if_the_excluded_days_had_no_rows(options):
    excluding, without, plain = Monitor(), Monitor(), Monitor()
    result = excluding(ALL, time="ts", as_of=day(12), exclude=HOLIDAY, **options)
    without(pd.concat([BEFORE, AFTER]), time="ts", as_of=day(12), **options)
    assert plain(ALL, time="ts", as_of=day(12), **options).alerts
    assert (result.status, result.alerts, excluding.heard) == ("ok", (), [])
    assert states(result) == ["ok"] * 5 + ["excluded"] * 3 + ["ok"] * 4
    for part in ("alarm_state", "correction"):
        assert getattr(state(excluding), part) == getattr(state(without), part)
    assert state(excluding).findings.steps == state(without).findings.steps
    assert max(excluding.logged("coverage/empirical")[5:8]) < 0.5


def test_days_are_in_the_series_zone():
    result = Monitor()(rows(3), time="ts", window="6h", timezone="Asia/Tokyo", exclude=date(2025, 3, 4))
    starts = [each.start.isoformat() for each in result.windows if each.excluded]
    assert starts == [f"2025-03-04T{hour:02}:00:00+09:00" for hour in (0, 6, 12, 18)]


@pytest.mark.parametrize(("window", "marks"), [("1w", [True, False]), (500, [False, False, True, False])])
def test_a_window_that_touches_an_excluded_day_is_excluded_whole(window, marks):
    result = Monitor()(rows(10), time="ts", window=window, exclude="2025-03-08")
    assert [each.excluded for each in result.windows] == marks
    assert any("other days go unjudged in 1 window" in note for note in result.notes)


def test_a_later_job_needs_no_flag_and_keeps_who_gave_it(monkeypatch):
    monitor = Monitor()
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "ada")
    monitor(BEFORE, time="ts", as_of=day(5), exclude=f"{HOLIDAY}=Carnival")
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "cron")
    assert states(monitor(ALL, time="ts", as_of=day(12))).count("excluded") == 3
    before = state(monitor)
    for again in (HOLIDAY, ["none", HOLIDAY]):
        monitor(ALL, time="ts", as_of=day(12), exclude=again)
        assert state(monitor) == before
    (sentence,) = on_top(before)
    assert sentence.endswith("ada excluded 8 March 2025 to 10 March 2025. Reason: Carnival.")


def test_days_that_are_long_past_leave_the_top_of_the_pages_for_the_notes():
    monitor = Monitor()
    monitor(rows(14), time="ts", exclude=["2025-03-04=Old", "2025-03-15=Recent", "2025-12-25=Coming"])
    top, notes = on_top(state(monitor)), list(other_exclusions(state(monitor)))
    assert [each.split()[-1] for each in (*top, *notes)] == ["Recent.", "Coming.", "Old."]
    assert len(notes) == 1


def test_none_takes_back_what_has_not_settled():
    monitor, options = Monitor(), {"time": "ts", "label_delay": "9d"}
    waiting = pd.concat([BEFORE, ODD.assign(y=None)])
    assert monitor(waiting, as_of=day(8), exclude=HOLIDAY, **options).windows[-1].excluded
    result = monitor(pd.concat([BEFORE, ODD]), as_of=day(8), exclude="none", **options)
    assert "coverage_under" in firing(result)
    assert state(monitor).exclusions == ()


def test_a_window_that_waits_for_labels_can_still_be_excluded_by_a_job_that_lacks_its_rows():
    monitor, options = Monitor(), {"time": "ts", "label_delay": "9d"}
    monitor(pd.concat([BEFORE, ODD.assign(y=None)]), as_of=day(8), **options)
    monitor(AFTER, as_of=day(12), exclude=HOLIDAY, **options)
    result = monitor(ALL, as_of=day(12), **options)
    assert (states(result)[5:8], result.alerts) == (["excluded"] * 3, ())


def test_excluding_settled_days_ends_no_alert_and_says_how_to():
    monitor, data = Monitor(), pd.concat([BEFORE, ODD])
    before = monitor(data, time="ts", as_of=day(8))
    result = monitor(data, time="ts", as_of=day(8), exclude=HOLIDAY)
    assert (result.status, result.alerts, result.windows) == ("alert", before.alerts, before.windows)
    assert any("3 windows on the excluded days had already settled" in note for note in result.notes)


def test_an_alert_fires_on_through_excluded_days_that_look_healthy():
    data = pd.concat([rows(5, noise=3), rows(30, first=5)])
    assert "coverage_under" not in firing(Monitor()(data, time="ts"))
    assert "coverage_under" in firing(Monitor()(data, time="ts", exclude="2025-03-08..2025-12-31"))


def test_the_status_outlasts_a_few_excluded_days_but_not_many_nor_missing_labels():
    def status(data, **options):
        return Monitor()(data, time="ts", exclude="2025-03-08..2025-12-31", **options)

    assert status(pd.concat([BEFORE, ODD])).status == "ok"
    assert status(ALL).status == status(ODD).status == "insufficient"
    unlabelled = pd.concat([BEFORE, ODD.assign(y=None)])
    assert status(unlabelled).status == "pending"
    overdue = status(unlabelled, label_delay="1h")
    assert (overdue.status, overdue.alerts) == ("insufficient", ())


def test_excluded_time_does_not_count_as_silence():
    monitor, options = Monitor(), {"time": "ts", "max_silence": "1d"}
    # Days that are given twice are excused once.
    assert monitor(BEFORE, as_of=day(5), exclude=[HOLIDAY, "2025-03-09"], **options).status == "ok"
    assert monitor(BEFORE, as_of=day(8.9), **options).status == "insufficient"
    assert firing(monitor(BEFORE, as_of=day(9.1), **options)) == ["stale_data"]


@pytest.mark.parametrize(
    ("kind", "odd", "options"),
    [
        ("stale_data", ODD[:0], {"max_silence": "1d"}),
        ("labels_overdue", ODD.assign(y=None), {"label_delay": "1h"}),
        ("unusable_rows", ODD.assign(y=None, x=ODD["x"].where(ODD["id"] % 2 == 0)), {}),
    ],
)
def test_an_exclusion_prevents_an_alert_on_what_is_missing_and_ends_none(kind, odd, options):
    data, options = pd.concat([BEFORE, odd]), {"time": "ts", "as_of": day(8.1), **options}
    assert kind not in firing(Monitor()(data, exclude=HOLIDAY, **options))
    monitor = Monitor()
    # Labels are joined to the input, so without these rows the odd days stay pending.
    again = BEFORE if kind == "labels_overdue" else data
    if kind == "labels_overdue":
        monitor(data, **{**options, "label_delay": "9d"})
    assert kind in firing(monitor(again, **options))
    assert kind in firing(monitor(again, exclude=HOLIDAY, **options))
    assert kind not in firing(monitor(pd.concat([data, AFTER]), **{**options, "as_of": day(12.1)}))


def test_excluding_a_day_is_no_sign_of_life():
    monitor, options = Monitor(), {"time": "ts", "label_delay": "30d"}
    data = pd.concat([BEFORE, ODD.assign(y=None)])
    assert monitor(data, as_of=day(8), **options).status == "ok"
    assert monitor(data, as_of=day(14), exclude=HOLIDAY, **options).status == "insufficient"


def test_an_odd_day_that_lacks_a_class_settles():
    data = rows(6, task="binary")
    data = data.assign(y=data["y"].astype(object).where((data["ts"] < day(5)) | data["y"]))
    options = {"time": "ts", "label_delay": "1h"}
    assert states(Monitor(conformal("binary"))(data, **options))[-1] == "pending"
    assert states(Monitor(conformal("binary"))(data, exclude=HOLIDAY, **options))[-1] == "excluded"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("25/12/2025", "whole days, got '25/12/2025'. Write it as in"),
        ("2025-02-30", "whole days"),
        ("2025-12-24,2025-12-25", "whole days"),
        ("2025-12-24T10:00", "whole days"),
        ("9999-12-31", "whole days"),
        ("2025-12-26..2025-12-24", "Swap them"),
        ("2025-12-25=" + "x" * 301, "300 characters in a reason"),
        ([str(each.date()) for each in pd.date_range("2020", periods=1001)], "1,000 exclusions"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_bad_days_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Monitor()(BEFORE, time="ts", exclude=given)


def test_days_need_a_time_column():
    with pytest.raises(InputError, match="exclude needs the column"):
        Monitor()(BEFORE, exclude=HOLIDAY)
