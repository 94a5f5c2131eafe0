"""A ledger keeps its files for as long as it should, and names those that it has lost."""

import shutil
import time
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.ledger import folder, ledger_input
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.ledger.kept_labels import keys_of
from mlflow_conformal.series.read_plan import plan_read
from tests.support.in_memory import REF, Monitor
from tests.support.monitored import day, rows

KEPT = {"ledger": "kept", "id": "id", "time": "ts", "label_delay": "2d"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(monitor, as_of, data, labels=None, **options):
    options = {**KEPT, "as_of": as_of, "labels": None if labels is None else labels[["id", "y"]], **options}
    result = monitor(data.drop(columns="y"), **options)
    monitor.prepare(data.drop(columns="y"), **options)[1].finish()
    return result


def files(kind="*"):
    return sorted(Path("kept").glob(f"*/*/{kind}/**/*.parquet"))


def days_ago(days):
    return mock.patch.object(folder.time, "time_ns", return_value=time.time_ns() - days * 86_400 * 10**9)


def test_retention_counts_from_the_real_time_of_writing():
    monitor, now = Monitor(), datetime.now(UTC)
    with days_ago(11):
        job(monitor, day(1), rows(1), rows(1), ledger_retention="10d")
    with days_ago(10):
        job(monitor, day(2), rows(1, first=1), ledger_retention="10d")
    job(monitor, day(3), rows(1, first=2), ledger_retention="10d")
    assert len(files()) == 4
    # Neither a replay of old rows nor a mistyped year moves the day on which they go.
    job(monitor, now + timedelta(days=9000), rows(0), ledger_retention="10d")
    assert [path.parent.name for path in files()] == ["2025-03-04", "2025-03-05"]


def test_a_retention_in_hours_is_not_cut_short():
    with days_ago(2):
        job(Monitor(), day(1), rows(1))
    job(Monitor(), None, rows(0), label_delay="12h", ledger_retention="40h")
    assert len(files()) == 1


@pytest.mark.parametrize(("lost", "named"), [("rows", "2025-03-03"), ("inbox", "inbox")])
def test_the_loss_of_todays_rows_or_of_the_inbox_is_named(lost, named):
    monitor, table = Monitor(), rows(1)
    job(monitor, day(0.5), table[:100], table[100:])
    shutil.rmtree(files(lost)[0].parent)
    with pytest.raises(JobError, match=f"has lost files of {named}: it had 1, and has 0"):
        job(monitor, day(9), table[100:], table[:100])


def test_an_inbox_that_another_versions_job_has_emptied_is_not_lost():
    monitor, table = Monitor(), rows(1)
    job(monitor, day(0.5), table[:100], table)
    job(Monitor(), day(1), table[100:])
    assert job(monitor, day(9), rows(0)).windows[0].metrics["rows/labelled"] == 200


def test_a_blob_that_a_killed_job_left_empty_stops_no_retry():
    monitor, table = Monitor(), rows(1)
    job(Monitor(), day(1), table, table)
    for path in Path("kept").rglob("*.*"):
        path.write_bytes(b"")
    assert job(monitor, day(9), table, table).windows[0].metrics["rows/labelled"] == 200


def test_a_file_that_is_merged_away_once_it_is_open_is_listed_again():
    for part in range(3):
        job(Monitor(), day(1), rows(1)[part::3])
    ledger, real = Ledger.of("kept", REF, "default"), folder.pq.ParquetFile
    [parts] = ledger.listing().rows.values()

    def merged_meanwhile(*_, **__):
        with mock.patch.object(folder.pq, "ParquetFile", real):
            ledger_input.merge(ledger, {each: frozenset([each.name]) for each in parts})
        patch.stop()
        raise OSError("AWS Error NO_SUCH_KEY during GetObject operation")

    (patch := mock.patch.object(folder.pq, "ParquetFile", merged_meanwhile)).start()
    assert [len(each) for each in ledger.read_all(parts)] == [200]


def test_a_ledger_of_an_earlier_release_goes_on_hashing_ids_as_they_are_written():
    monitor, table = Monitor(), rows(1).assign(id=[str(uuid.UUID(int=3**80 + n)).upper() for n in range(200)])
    job(monitor, day(0.5), rows(1)[:1].assign(id="first"))
    next(Path("kept").rglob("key.json")).unlink()
    job(monitor, day(0.999), table)
    assert set(pq.read_table(files("rows")[-1])["key"].to_pylist()) == set(keys_of(pa.array(table["id"])))
    assert job(monitor, day(9), rows(0), table).windows[0].metrics["rows/labelled"] == 200
    with pytest.raises(InputError, match="knows its rows by one column"):
        job(monitor, day(9), table, id=["id", "region"])


def test_a_settled_day_is_read_again_when_it_gains_labels_or_their_own_time_comes():
    monitor, table = Monitor(), rows(1)
    labels = table[["id", "y"]].assign(at=[day(1)] * 150 + [day(8)] * 50)

    def labelled(today, **given):
        _, kept, policy = monitor.prepare(rows(0).drop(columns="y"), as_of=day(today), **given, **KEPT)
        return [
            each.whole.labelled
            for each in kept.measure(plan_read(monitor.streams["default"], policy)).windows.values()
        ]

    monitor(table.drop(columns="y"), labels=labels[20:], label_time="at", as_of=day(5), **KEPT)
    assert labelled(9) == [180]
    job(monitor, day(9), rows(0))
    assert labelled(10) == []
    assert labelled(10, labels=labels[:20], label_time="at") == [200]


@pytest.mark.parametrize("rows_come_first", [True, False])
def test_a_label_without_a_time_corrects_one_that_had_a_time_and_no_retry_undoes_that(rows_come_first):
    monitor, table = Monitor(), rows(1)
    timed, features = table[["id", "y"]].assign(at=day(1)), table.drop(columns="y")

    def given(labels, data=features, **options):
        return monitor(data, labels=labels, as_of=day(5), **options, **KEPT)

    def is_corrected(result):
        return result.windows[0].metrics["coverage/empirical"] == 0

    given(timed, features if rows_come_first else features[:0], label_time="at")
    assert is_corrected(given(corrected := timed.assign(y=timed["y"] + 9)))
    assert is_corrected(given(timed, label_time="at"))
    assert is_corrected(retried := given(timed)) and "200 labels are ignored" in " ".join(retried.notes)
    assert not is_corrected(given(timed.assign(at=day(2)), label_time="at"))
    assert not is_corrected(given(corrected))
