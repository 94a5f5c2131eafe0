"""What a job says beside its figures."""

import pandas as pd
import pytest

import mlflow_conformal as mc
from tests.support.monitored import FEATURES, conformal, day, register, rows


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_a_log_that_another_threshold_served_gets_one_note_and_its_own_gets_none(store, task):
    model, given = conformal(task), rows(2, task=task)
    uri = register(model)
    for alpha, expected in ((model.alpha, 0), (0.15, 1)):
        log = pd.concat([given[["ts", "y"]], model.predict(given[FEATURES], alpha=alpha)], axis=1)
        notes = mc.monitor(uri, log, time="ts", as_of=day(2), dry_run=True).notes
        assert sum("this version gives" in note for note in notes) == expected
