"""``observe`` is pure, and measurements serve a changed plan only where reading again would agree."""

import copy

import pandas as pd
import pytest

from mlflow_conformal.monitoring.recording import observe
from mlflow_conformal.series.read_plan import Handovers, Takeover, plan_read
from mlflow_conformal.series.state import BEGINNING, MemoryStore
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


@pytest.mark.parametrize(
    ("handovers", "others_served"),
    [
        (Handovers(), ()),
        (Handovers(takeovers=(Takeover(day(3.5), None, day(3)),)), ((BEGINNING, day(4)),)),
        (Handovers(takeovers=(Takeover(day(3.5), day(1.2), day(3)),)), ((day(1.2), day(4)),)),
        # A move that is yet to come, and one long after the rows that were monitored.
        (Handovers(takeovers=(Takeover(day(40), None, day(39)), Takeover(day(20), None, day(3)))), ()),
        (Handovers(last_rows=(day(1.5),), others_served=((day(2), day(5)),)), ((BEGINNING, day(5)),)),
    ],
)
def test_a_logs_rows_from_before_a_move_are_left_out_to_the_windows_end(handovers, others_served):
    policy = Monitor().prepare(rows(1), time="ts", as_of=day(30))[2]
    assert plan_read(MemoryStore(), policy, handovers=handovers).others_served == others_served
