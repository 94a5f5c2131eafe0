"""A day's small files are merged, and no kill or race during that changes a figure."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.ledger import ledger_input
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.sources import parts
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, rows

DATA = rows(1, each=60, task="multiclass")


class Kept(Monitor):
    def __init__(self):
        super().__init__(conformal("multiclass"))

    def daily(self, today, data=DATA[:0], labels=DATA[:0]):
        given = {"labels": labels[["id", "y"]], "id": "id", "label_delay": "20d", "ledger": "kept"}
        return self(data.drop(columns="y"), time="ts", as_of=day(today), **given)

    def assert_whole(self):
        whole = Monitor(conformal("multiclass"))(DATA, time="ts")
        assert self.daily(30).windows[0].metrics == pytest.approx(whole.windows[0].metrics)


class KilledError(Exception):
    pass


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(kind):
    return sorted(Path("kept").glob(f"*/*/{kind}/**/*.parquet"))


@pytest.fixture
def crowded(monkeypatch):
    """A day in six files of rows and six of labels, with corrections, as kept before there was merging."""
    monitor = Kept()
    with mock.patch.object(ledger_input, "MOST_SMALL_FILES", 99):
        monitor.daily(0.99, labels=DATA.assign(y="low"))
        for part in range(6):
            monitor.daily(0.99, DATA[part::6], DATA[part::6])
        monitor.daily(1)
    assert (len(files("rows")), len(files("labels"))) == (6, 6)
    return monitor


@contextmanager
def before(method, number, event):
    """Call ``event`` before the Ledger's method is called for that time. The list says if it was."""
    real, calls, happened = getattr(Ledger, method), iter(range(10**6)), []

    def hooked(self, first, *others):
        # Files are deleted one by one.
        for each in [[file] for file in first] if method == "delete" else [first]:
            if next(calls) == number:
                happened.append(True)
                event()
            result = real(self, each, *others)
        return None if method == "delete" else result

    with mock.patch.object(Ledger, method, hooked):
        yield happened


def test_labels_that_trickle_in_leave_few_files_to_fetch():
    monitor = Kept()
    monitor.daily(1, DATA)
    for part in range(12):
        with mock.patch.object(Ledger, "opened", autospec=True, side_effect=Ledger.opened) as fetched:
            monitor.daily(2 + part, labels=DATA[part::12])
        paths = [each.args[1] for each in fetched.call_args_list]
        assert len(files("labels")) <= ledger_input.MOST_SMALL_FILES and len(set(paths)) <= 8
    monitor.assert_whole()


def test_an_earlier_ledger_is_merged_and_an_old_label_still_undoes_no_correction(crowded):
    newest = files("rows")[-1].name[:27]
    crowded.daily(2)
    assert [each.name[:27] + each.name[-12:] for each in files("rows")] == [f"{newest}-of6.parquet"]
    crowded.daily(3, DATA, DATA[::6].assign(y="low"))
    assert len(files("rows")) == len(files("labels")) == 1
    crowded.assert_whole()


@pytest.mark.parametrize(("method", "numbers"), [("put", (0, 1)), ("delete", (0, 3, 5, 6, 11))])
def test_a_job_that_is_killed_while_it_merges_loses_nothing(crowded, method, numbers):
    def die():
        raise KilledError

    shutil.copytree("kept", "backup")
    for number in numbers:
        shutil.rmtree("kept"), shutil.copytree("backup", "kept")
        with before(method, number, die), pytest.raises(KilledError):
            Kept().daily(2)
        crowded.daily(2)
        assert len(files("rows")) == len(files("labels")) == 1
        assert crowded.streams["default"].state.ledger_days["2025-03-03"].files == 12
        Kept().assert_whole()


@pytest.mark.parametrize(
    ("method", "number"), [("opened", 0), ("opened", 3), ("opened", 8), ("put", 0), ("put", 1), ("delete", 2)]
)
@pytest.mark.parametrize("brings", [False, True])
@pytest.mark.slow
def test_another_job_may_merge_the_same_files_at_any_moment(crowded, method, number, brings):
    with before(method, number, lambda: Kept().daily(2)) as happened:
        result = crowded.daily(2, *([DATA, DATA] if brings else []))
    assert happened and result.windows[0].metrics["rows/labelled"] == 60
    crowded.assert_whole()
    assert len(files("rows")) == len(files("labels")) == 1


def test_a_listing_that_misses_both_a_merged_file_and_its_parts_is_not_believed(crowded):
    crowded.daily(2)
    real, calls = Ledger._listed, iter(range(99))

    def torn(self, folder):
        return [each for each in real(self, folder) if "/labels/" not in each.path or next(calls)]

    with mock.patch.object(Ledger, "_listed", torn):
        crowded.assert_whole()


def test_a_lost_merged_file_is_named(crowded):
    crowded.daily(2)
    files("labels")[0].unlink()
    with pytest.raises(JobError, match="it had 12, and has 6"):
        crowded.daily(3)


def test_labels_that_contradict_each_other_across_chunks_are_not_kept(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 2)
    labels = pd.DataFrame({"id": [1, 2, 3, 4, 1, 2], "y": ["low", "mid", None, None, "Low", "high"]})
    with pytest.raises(InputError, match="id '2' has 'high' and 'mid'"):
        Kept().daily(1, DATA, labels)
    assert not files("inbox") and not files("labels")
    assert Kept().daily(1, DATA, labels[:5]).windows[0].metrics["rows/labelled"] == 2
