import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.store.commit_log import CommitLog
from tests.support.monitored import day, points, register, rows


def test_a_job_that_loses_its_commit_starts_over_from_the_winners(store, monkeypatch):
    uri = register()
    mc.monitor(uri, rows(1), time="ts")
    commit, rivals = CommitLog.commit, []

    def after_a_rival(commits, move):
        monkeypatch.setattr(CommitLog, "commit", commit)
        rivals.append(mc.monitor(uri, rows(1, first=1, each=150), time="ts"))
        return commit(commits, move)

    monkeypatch.setattr(CommitLog, "commit", after_a_rival)
    result = mc.monitor(uri, pd.concat([rows(1, first=1), rows(1, first=2)]), time="ts")
    assert [each.windows[0].metrics["rows/total"] for each in (*rivals, result)] == [150, 350]
    assert [value for *_, value in points(result.run_id)["rows/total"]] == [200, 150, 350, 200]


@pytest.mark.parametrize(
    ("options", "rivals_rows"),
    [
        ({"time": "ts"}, 600),
        ({"time": "ts", "as_of": day(2.999)}, 600),
        ({"window": 100}, 600),
        ({}, 600),
        # The rival saw half of an open window, so the job must part its own rows there.
        ({"time": "ts", "as_of": day(2.999)}, 500),
        # The rival's window ends inside this input, which must be cut there.
        ({}, 450),
    ],
)
def test_a_job_that_loses_a_race_reads_again_and_counts_each_row_once(
    store, monkeypatch, options, rivals_rows
):
    uri, data, commit, predict, predicted = register(), rows(3), CommitLog.commit, FromModel.predict, []

    def after_a_rival(commits, update):
        monkeypatch.setattr(CommitLog, "commit", commit)
        mc.monitor(uri, data[:rivals_rows], **options)
        predicted.pop()
        return commit(commits, update)

    monkeypatch.setattr(CommitLog, "commit", after_a_rival)
    monkeypatch.setattr(
        FromModel, "predict", lambda source, chunk: predicted.append(len(chunk)) or predict(source, chunk)
    )
    result = mc.monitor(uri, data, **options)
    assert predicted == [600] * 2
    assert sum(window.metrics["rows/total"] for window in result.windows) == 600
