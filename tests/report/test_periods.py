"""Each figure on a real job's report carries its own period, and says whether it is corrected."""

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from tests.support.crashing import without_pictures
from tests.support.in_memory import Monitor
from tests.support.markup import Parsed
from tests.support.monitored import conformal, day, register, rows


@pytest.fixture
def report(store):
    def run(uri, data, **options):
        with without_pictures():
            run_id = mc.monitor(uri, data, time="ts", **options).run_id
        return " ".join(Parsed(mlflow.artifacts.load_text(f"runs:/{run_id}/report.html")).text.split())

    return run


def test_a_week_counts_from_its_first_row():
    verdict = Monitor()(rows(11, first=3), time="ts", window="1w").verdict
    assert verdict.period == "6 to 16 March 2025"


def test_overdue_labels_are_counted_under_their_own_day():
    result = Monitor()(rows(5).assign(y=np.nan), time="ts", label_delay="1d", as_of=day(6))
    assert "0% of the 200 rows from 7 March 2025 have a label" in result.message


def test_the_worst_slice_is_dated_by_the_rows_that_were_searched(report):
    uri, latest = register(), rows(2, first=6, each=3000)
    report(uri, rows(6))
    text = report(uri, latest.assign(y=latest["y"] + 3 * (latest["x"] > 1)))
    assert "On a sample from 9 to 10 March 2025 that the search did not use" in text


def test_a_pending_window_with_all_its_labels_is_not_said_to_lack_them(report):
    text = report(register(), rows(10), window="1w", as_of=day(10))
    assert "1 pending window" in text and "not all in" not in text


def test_the_figure_of_a_width_alert_leads(report):
    held = rows(20, task="binary", seed=5, spread=0.3)
    text = report(register(conformal("binary")), held.drop(columns="y"))
    assert 0 < text.index("at calibration; since") < text.index("Coverage of all rows")


def test_under_correction_each_figure_says_which_it_is(report):
    text = report(register(), pd.concat([rows(4), rows(40, first=4, noise=2)]), adapt=True)
    assert "Coverage of all rows, corrected" in text and "Without correction: " in text
    assert "As served, with correction, it is" in text and "only" not in text.partition("Since")[0]
