"""A key names one row: with a ledger or without, labels join rightly, or the job names the remedy."""

import uuid

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.sources import parts
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, register, rows

MORE_COLUMNS = "--id store --id date"


@pytest.fixture(params=["joined", "kept"])
def options(request, tmp_path):
    return {"time": "ts", **({"ledger": str(tmp_path)} if request.param == "kept" else {})}


def panel(days=3, stores=60):
    table = rows(days, each=stores)
    return table.assign(store=np.arange(len(table)) % stores, ts=table["ts"].dt.floor("D"))


def truly(table):
    said = conformal().predict(table)
    return len(table), len(table), table["y"].between(said["lower"], said["upper"]).sum()


def found(monitor):
    stream = monitor.streams["default"]
    totals = [stream.summary(step).summary.total for step in stream.records(latest=99)]
    return tuple(sum(getattr(each, name) for each in totals) for name in ("rows", "labelled", "covered"))


def joined(table, labels, monitor=None, **options):
    (monitor := monitor or Monitor())(table.drop(columns="y"), labels=labels, **options)
    return found(monitor)


@pytest.mark.parametrize("order", [{}, {"label_time": "ts"}])
def test_series_by_day_need_their_day_in_the_key(options, order):
    table = panel()
    labels = table[["store", "ts", "y"]].assign(ts=table["ts"].dt.strftime("%Y-%m-%d"))
    with pytest.raises(InputError, match=MORE_COLUMNS):
        joined(table, labels, id="store", **order, **options)
    assert joined(table, labels, id=["ts", "store"], **order, **options) == truly(table)


def test_one_days_rows_do_not_take_a_later_days_labels_for_corrections(options):
    table, ordered = panel(), {"id": "store", "label_time": "given", **options}
    first, labels = table[table["ts"] == day(0)], table[["store", "ts", "y"]].assign(given=table["ts"])
    with pytest.raises(InputError, match=f"several values of 'ts'.*{MORE_COLUMNS}"):
        joined(first, labels, **ordered)
    corrected = pd.concat([labels[:60].assign(y=99.0), labels[:60].assign(given=day(2))])
    assert joined(first, corrected, **ordered) == truly(first)


def test_the_time_alone_may_be_the_key(options):
    table = rows(2)
    assert joined(table, table[["ts", "y"]].astype({"ts": str}), id="ts", **options) == truly(table)


def test_a_date_that_is_not_the_time_joins_however_it_is_stored(options):
    table = rows(2, each=30).assign(store=np.arange(60) % 30, date=lambda each: each["ts"].dt.floor("D"))
    labels = table[["store", "y"]].assign(date=table["ts"].dt.date)
    assert joined(table, labels, id=["store", "date"], **options) == truly(table)


UUIDS = [uuid.UUID(int=3**80 + number) for number in range(200)]
SPELLINGS = {
    "upper case": [str(each).upper() for each in UUIDS],
    "encoded": [str(each).encode() for each in UUIDS],
    "sixteen bytes": [each.bytes for each in UUIDS],
    "objects": UUIDS,
    "no hyphens": [each.hex.upper() for each in UUIDS],
    "in braces": [f"{{{each}}}" for each in UUIDS],
    "printed bytes": [str(str(each).encode()) for each in UUIDS],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_uuid_joins_in_any_spelling(options, spelling):
    table = rows(1).assign(id=list(map(str, UUIDS)))
    assert joined(table, table[["y"]].assign(id=SPELLINGS[spelling]), id="id", **options) == truly(table)


@pytest.mark.parametrize("form", ["ord-{}", "ORD_{}"])
def test_ids_that_differ_only_in_spelling_are_refused(options, form):
    table = rows(1)
    labels = table[["y"]].assign(id=table["id"].map(form.format))
    with pytest.raises(InputError, match=r"spell their ids alike.*'ORD-0'"):
        joined(table.assign(id=table["id"].map("ORD-{}".format)), labels, id="id", **options)


def test_labels_of_other_rows_are_no_fault(options):
    assert joined(rows(1), rows(1, first=5)[["id", "y"]], id="id", **options) == (200, 0, 0)


@pytest.mark.parametrize(
    "ids",
    [
        10.0**16 + np.arange(200),
        (2**24 + np.arange(200)).astype("float32"),
        ["1.23457E+16"] * 200,
        ["-1e+16"] * 200,
        [str(2.0**53 + 2 * each) for each in range(200)],
    ],
)
def test_ids_that_have_lost_digits_are_refused(options, ids):
    table = rows(1).assign(id=ids)
    with pytest.raises(InputError, match="ids with all their digits"):
        joined(table, table[["id", "y"]], id="id", **options)


def test_a_copy_of_a_row_counts_once_and_another_row_under_its_key_is_refused(options, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 70)
    table = rows(1)
    with pytest.raises(InputError, match=f"different rows.*{MORE_COLUMNS}"):
        joined(pd.concat([table, table[:1].assign(x=9.0)]), table[["id", "y"]], id="id", **options)
    assert joined(pd.concat([table, table[:50]]), table[["id", "y"]], id="id", **options) == truly(table)


def test_each_version_may_log_the_same_request(options):
    table = rows(1)
    log = pd.concat([table.assign(v=2, x=0.0), table.assign(v=1)])
    assert joined(log, table[["id", "y"]], id="id", version_column="v", **options) == truly(table)


def test_a_log_may_call_its_prediction_what_the_labels_call_the_truth(options):
    table = rows(1)
    log = table[["id", "ts", "y"]].assign(sales=conformal().predict(table)["prediction"])
    monitor = Monitor(source=served_columns(conformal().spec, list(log), {"prediction": "sales"}))
    labels = table[["id"]].assign(sales=table["y"])
    assert joined(log, labels, monitor, id="id", target="sales", **options) == truly(table)


def test_customers_scored_daily_keep_each_days_label_in_a_ledger(tmp_path):
    table, monitor = panel(days=5), Monitor()
    days = [table[table["ts"] == day(number)] for number in range(5)]

    def job(number, key):
        labels = (days[number - 2] if number > 1 else table[:0])[["store", "ts", "y"]]
        given = days[number] if number < 5 else table[:0]
        return joined(given, labels, monitor, id=key, time="ts", ledger=str(tmp_path), as_of=day(number + 1))

    job(0, "store"), job(1, "store")
    with pytest.raises(InputError, match=f"60 labels is that of several rows.*{MORE_COLUMNS}"):
        job(2, "store")
    assert [job(number, ["store", "ts"]) for number in range(2, 7)][-1] == truly(table)


@pytest.mark.parametrize(("jobs", "time"), [(1, day(0)), (6, day(0)), (6, day(0.123))])
def test_different_rows_with_one_id_and_date_are_refused_by_a_ledger(tmp_path, jobs, time):
    table = rows(1, each=300).assign(store=np.arange(300) % 50, ts=time)
    options = {"time": "ts", "ledger": str(tmp_path), "as_of": day(0.5)}
    with pytest.raises(InputError, match=f"different rows of 2025-03-03.*{MORE_COLUMNS}"):
        [Monitor()(table.iloc[part], id="store", **options) for part in np.split(np.arange(300), jobs)]
    if jobs > 1:
        with pytest.raises(InputError, match="knows its rows by store, got 'id' and 'store'"):
            Monitor()(table, id=["store", "id"], **options)
    else:
        (monitor := Monitor())(table, id=["store", "id"], **options)
        assert found(monitor) == truly(table)


def test_a_row_that_comes_again_rounded_or_changed_keeps_its_first_prediction(tmp_path):
    table, monitor = rows(1), Monitor()
    options = {"time": "ts", "id": "id", "ledger": str(tmp_path), "as_of": day(0.999)}
    again = [table, table.round({"x": 4, "z": 4}), table.assign(x=table["x"] + 5)]
    notes = [" ".join(monitor(each, **options).notes) for each in again]
    assert ["200 rows have changed" in each for each in notes] == [False, False, True]
    assert found(monitor) == truly(table)


def test_rows_that_all_lie_in_the_future_are_refused(options):
    with pytest.raises(InputError, match=r"got only 200 later ones\. Check --time-format"):
        Monitor()(rows(1, first=3000), id="id", **options)


@pytest.mark.parametrize("form", [int, str])
def test_ten_digits_that_may_be_an_hour_need_their_format(form):
    table = rows(1).assign(ts=lambda each: each["ts"].dt.strftime("%Y%m%d%H").map(form))
    with pytest.raises(InputError, match="--time-format '%Y%m%d%H'"):
        Monitor()(table, time="ts")
    assert Monitor()(table, time="ts", time_format="%Y%m%d%H").windows[0].start == day(0)


@pytest.mark.parametrize("seconds", [10, 600])
def test_too_many_windows_are_refused_before_the_model_runs(monkeypatch, seconds):
    table = rows(1, each=150_000 if seconds == 10 else 3_000)
    table["ts"], monitor = day(0) + pd.to_timedelta(table.index * seconds, "s"), Monitor()
    monkeypatch.setattr(type(monitor.source), "predict", None)
    with pytest.raises(InputError, match="The limit is 20,000 windows"):
        monitor(table, time="ts", window="1min")


def test_a_second_export_of_a_day_cannot_restate_it(store):
    uri, table = register(), rows(1, each=900)
    for export in (table[::2], table[1::2]):
        mc.monitor(uri, export, time="ts")
    with pytest.raises(InputError, match=r"lacks 50% of the 900 .* keep them with --ledger"):
        mc.monitor(uri, table[1::2], time="ts", restate=True)
    assert mc.monitor(uri, table, time="ts", restate=True).windows[0].metrics["rows/total"] == 900


def test_labels_dated_before_their_rows_are_refused_and_later_ones_are_not(options):
    table, ordered = panel(2), {"id": "store", "label_time": "given", **options}
    second, labels = table[60:], table[["store", "ts", "y"]].assign(given=table["ts"])
    with pytest.raises(InputError, match=f"before their rows.*'ts'.*{MORE_COLUMNS}"):
        joined(second, labels[:60], **ordered)
    # The column may hold the day on which a label came, without its hour, and may have a stray value.
    second, came = second.assign(ts=day(1.9)), [day(-9), pd.NaT, *[day(1), day(3)] * 29]
    assert joined(second, labels[60:].assign(ts=came), **ordered) == truly(second)
