"""Most stores are far away, so a small job costs what its requests cost."""

import pytest

from tests.support.fleet import lineage
from tests.support.relay import requests_of


@pytest.mark.slow
def test_a_daily_job_that_changes_no_verdict_makes_at_most_45_requests_at_any_age(server):
    model = lineage()
    assert model.gate(1).promoted
    counts = []
    for days in (8, 60):
        model.monitor(days=days)
        model.monitor(days=1)
        counts.append(requests_of(server, lambda: model.monitor(days=1)))
    assert len(counts[0]) == len(counts[1]) <= 45, "\n".join(counts[1])
