"""``observe`` is pure, and measurements serve a changed plan only where reading again would agree."""

import copy
from dataclasses import replace

import pandas as pd
import pytest

from mlflow_conformal.monitoring.observing import observe
from mlflow_conformal.series.absences import Handovers, Takeover
from mlflow_conformal.series.read_plan import ReadPlan, plan_read
from mlflow_conformal.series.state import BEGINNING
from mlflow_conformal.series.stores import MemoryStore
from tests.support.in_memory import Monitor
from tests.support.monitored import day, rows


def test_an_update_leaves_the_past_alone_and_comes_out_the_same_again():
    monitor, data = Monitor(), pd.concat([rows(3), rows(4, first=3, noise=2)])
    monitor(data[:500], time="ts", as_of=day(2.5))
    past, job = monitor.streams["default"], monitor.job(data, time="ts", as_of=day(7))
    before = copy.deepcopy((past.state, past.outbox, past.records()))
    first, second = (observe(job, past, job.plan(past)).update for _ in range(2))
    assert (past.state, past.outbox, past.records()) == before
    assert first.state.firing and first.new == {3, 4, 5, 6}
    assert (first.state, first.records, first.points) == (second.state, second.records, second.points)
    past.commit(first)
    assert observe(job, past, job.plan(past)).update.changes_nothing


@pytest.mark.parametrize("read_at", [None, 0.5])
@pytest.mark.parametrize("seen_until", [None, -1, 0.25, 0.5, 0.501, 2])
def test_rows_are_parted_anew_only_where_reading_again_would_agree(read_at, seen_until):
    def measure(plan):
        return Monitor().prepare(rows(1), time="ts")[1].measure(plan)

    [slot] = measure(ReadPlan()).arrivals
    old, new = (ReadPlan(seen_until={} if at is None else {slot: day(at)}) for at in (read_at, seen_until))
    kept = measure(old).under(new)
    needs_rows = seen_until == 0.25 or (read_at is None and seen_until in (0.5, 0.501))
    assert (kept is None) == needs_rows
    if kept:
        found, wanted = kept.arrivals[slot], measure(new).arrivals[slot]
        assert [each.fingerprint.digest for each in (found.earlier, found.later)] == [
            each.fingerprint.digest for each in (wanted.earlier, wanted.later)
        ]


def test_measurements_serve_no_plan_that_needs_other_rows():
    plan = ReadPlan(read_from=day(1))
    measured = Monitor().prepare(rows(3), time="ts")[1].measure(plan)
    assert measured.under(replace(plan, read_from=day(2))).plan == plan
    for change in ({"read_from": day(0)}, {"read_from": None}, {"absences": ((BEGINNING, day(2)),)}):
        assert measured.under(replace(plan, **change)) is None


@pytest.mark.parametrize(
    ("handovers", "absences"),
    [
        (Handovers(), ()),
        (Handovers(takeovers=(Takeover(day(3.5), None, day(3)),)), ((BEGINNING, day(4)),)),
        (Handovers(takeovers=(Takeover(day(3.5), day(1.2), day(3)),)), ((day(1.2), day(4)),)),
        # A move that is yet to come, and one long after the rows that were monitored.
        (Handovers(takeovers=(Takeover(day(40), None, day(39)), Takeover(day(20), None, day(3)))), ()),
        (Handovers(last_rows=(day(1.5),), absences=((day(2), day(5)),)), ((BEGINNING, day(5)),)),
    ],
)
def test_a_logs_rows_from_before_a_move_are_left_out_to_the_windows_end(handovers, absences):
    policy = Monitor().prepare(rows(1), time="ts", as_of=day(30))[2]
    assert plan_read(MemoryStore(), policy, handovers=handovers).absences == absences
