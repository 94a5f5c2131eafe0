"""``monitor --repair`` on each form of input, beside other options, and among other jobs and accounts."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.flavor import answer_log
from mlflow_conformal.monitoring import repair
from tests.monitoring.test_repair import CHAMPION, LATER, coverage, job, registry, serve, shifted
from tests.store.test_shared_server import PASSWORD, guarded_server, signed_in
from tests.support.monitored import FEATURES, conformal, day, rows

pytestmark = pytest.mark.usefixtures("store")
KEPT = {"ledger": "kept", "id": "id", "ledger_retention": "36500d"}


def mends(result, within=0.025):
    assert result.repair.promoted and result.exit_code == 0, result.repair.why
    assert coverage(LATER) == pytest.approx(0.9, abs=within)


def test_a_served_models_own_log(monkeypatch):
    class Clock(answer_log.datetime):
        now = classmethod(lambda cls, zone: cls.time)

    monkeypatch.setattr(answer_log, "datetime", Clock)
    monkeypatch.setattr(answer_log, "datetime", Clock)
    mc.log_model(conformal(), registered_model_name="m", id="id")
    data = shifted(8, since=1)
    assert mc.gate("models:/m/1", rows(10, seed=5)).promoted
    model = mc.load_model(CHAMPION, log="log")
    for date, todays in data.groupby(data.ts.dt.floor("D")):
        Clock.time = (date + pd.Timedelta(hours=12)).to_pydatetime()
        model.predict(todays[["id", *FEATURES]])
        assert model.flush()
    mends(mc.monitor(CHAMPION, "log", labels=data[["id", "y"]], id="id", as_of=day(9), repair=True), 0.04)
    assert "id" in mc.load_model(CHAMPION).predict(LATER)


def test_a_daily_file_with_a_ledger():
    serve()
    data = shifted(10, since=1)
    days = [each for _, each in data.groupby(data.ts.dt.date)]
    job(pd.concat(days[:3]), 3, **KEPT)
    assert "A real job would" in job(days[3], 4, dry_run=True, **KEPT).repair.why
    mends(job(days[3], 4, **KEPT), 0.05)
    assert job(pd.concat(days[4:]), 10, **KEPT).status == "ok" and registry() == (2, 2)


def test_a_version_without_a_model():
    def outputs(frame):
        return frame[["ts", "y"]].assign(guess=frame.x - frame.z)

    first = mc.recalibrate(
        None, outputs(rows(10, seed=4)), name="m", target="y", column={"prediction": "guess"}
    )
    assert mc.gate(first.model, outputs(rows(10, seed=5))).promoted
    assert job(outputs(shifted()).rename(columns={"guess": "p"}), column={"prediction": "p"}).repair.promoted
    served = mc.load_model(CHAMPION).predict(outputs(LATER))
    assert LATER.y.between(served.lower, served.upper).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(
    "keywords",
    [{"window": 500}, {"window": "6h", "timezone": "Asia/Tokyo"}, {"weight": "w"}, {"restate": True}],
    ids=str,
)
@pytest.mark.slow
def test_other_windows_weights_and_a_restatement(keywords):
    serve()
    mends(job(shifted().assign(w=lambda each: 1 + each.id % 3), **keywords))


def test_many_rows_are_sampled_from_all_the_days(monkeypatch):
    monkeypatch.setattr(repair, "_MOST_ROWS", 3000)
    serve()
    mends(job(shifted(each=1000)))
    days = mc.load_model(CHAMPION).spec.reference.by_day.rows
    assert len(days) >= 4 and np.sum(days) == pytest.approx(1500, rel=0.25)


def racing_job(barrier, store, until):
    """Run a job that waits for the others just before it registers its version."""
    mlflow.set_tracking_uri(store)
    notices, register = [], repair.register_calibration

    def together(*arguments, **keywords):
        barrier.wait(timeout=240)
        return register(*arguments, **keywords)

    with mock.patch.object(repair, "register_calibration", together):
        return job(shifted(16), until, on_alert=notices.append).exit_code, [x.alert.state for x in notices]


@pytest.mark.slow
def test_processes_that_race_make_one_version_and_one_notice():
    serve()
    context, store = multiprocessing.get_context("spawn"), mlflow.get_tracking_uri()
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        codes, heard = zip(
            *pool.map(racing_job, [manager.Barrier(2)] * 2, [store] * 2, (14, 16)), strict=True
        )
    assert (codes, sorted(heard), registry()) == ((0, 0), [[], ["resolved"]], (2, 2))


@pytest.mark.slow
def test_a_real_server_is_asked_whether_the_account_may_move_the_alias(empty_database, tmp_path):
    (folder := tmp_path / "server").mkdir()
    with guarded_server(empty_database, folder) as admin:
        with signed_in("admin"):
            serve()
            job(shifted(), repair=False)
            admin.create_user("monitor", PASSWORD)
            admin.grant_user_permission("monitor", "registered_model", "m", "READ")
            for each in mlflow.search_experiments():
                admin.grant_user_permission("monitor", "experiment", each.experiment_id, "EDIT")
        with signed_in("monitor"):
            assert "may not move the alias" in job(shifted()).repair.why and registry() == (1, 1)
        with signed_in("admin"):
            admin.revoke_user_permission("monitor", "registered_model", "m")
            admin.grant_user_permission("monitor", "registered_model", "m", "EDIT")
        with signed_in("monitor"):
            mends(job(shifted()))
