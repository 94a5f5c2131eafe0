"""Excluded days in a stored series: restating, the ledger and the pages."""

import mlflow
import pandas as pd
import pytest

import mlflow_conformal as mc
from tests.support.monitored import day, register, rows, states
from tests.support.paging import report

pytestmark = pytest.mark.usefixtures("store")
DATA = pd.concat([rows(3), rows(2, first=3, noise=3)])
ODD = "2025-03-06..2025-03-07"


def test_restating_takes_settled_days_back_and_keeps_the_exclusion_until_it_is_forgotten():
    uri, heard = register(), []
    options = {"time": "ts", "on_alert": heard.append}
    assert mc.monitor(uri, DATA, **options).status == "alert"
    # This input lacks the odd days, which come over from the old series.
    result = mc.monitor(uri, rows(3), **options, exclude=f"{ODD}=<i>Load test", restate=True)
    assert (result.status, [each.alert.state for each in heard]) == ("ok", ["firing", "resolved"])
    assert "excluded 6 March 2025 to 7 March 2025. Reason: &lt;i&gt;Load test." in report(result.run_id)
    assert states(mc.monitor(uri, DATA, **options, restate=True)) == ["ok"] * 3 + ["excluded"] * 2
    assert mc.monitor(uri, DATA, **options, restate=True, exclude="none").status == "alert"


def test_labels_that_reach_a_ledger_later_move_neither_an_alarm_nor_the_threshold():
    thresholds = []
    for name, data, exclude in (("odd", DATA, ODD), ("plain", rows(3), ())):
        uri = register(name=name)
        options = {"time": "ts", "id": "id", "ledger": "kept", "label_delay": "6d", "adapt": True}
        mc.monitor(uri, data.drop(columns="y"), as_of=day(5), exclude=exclude, **options)
        result = mc.monitor(uri, labels=data[["id", "y"]], as_of=day(12), **options)
        assert (result.alerts, states(result).count("excluded")) == ((), 2 if exclude else 0)
        assert "conformal.threshold" in mlflow.MlflowClient().get_model_version(name, "1").tags
        served = mc.load_model(uri, adapt=True).predict(rows(1))
        thresholds.append(served["threshold"][0])
    assert thresholds[0] == thresholds[1] != mc.load_model(uri).spec.threshold()
