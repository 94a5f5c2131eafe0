"""``monitor --repair`` on a real store."""

import json
from contextvars import Context

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

import mlflow_conformal as mc
from mlflow_conformal.monitoring import repair
from tests.support.monitored import FEATURES, command, conformal, day, firing, register, rows

pytestmark = pytest.mark.usefixtures("store")
CHAMPION = "models:/m@champion"


def shifted(days=14, since=4, by=1.5, **keywords):
    return rows(days, **keywords).assign(y=lambda each: each.y + by * (each.ts >= day(since)))


def serve(model=None):
    register(model)
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", "1")


def job(data, until=14, **keywords):
    return mc.monitor(CHAMPION, data, time="ts", as_of=day(until), **{"repair": True, **keywords})


def registry():
    """Return the number of versions, and the champion."""
    champion = mlflow.MlflowClient().get_model_version_by_alias("m", "champion")
    return len(mlflow.search_model_versions()), int(champion.version)


def coverage(frame):
    served = mc.load_model(CHAMPION).predict(frame)
    return frame.y.between(served.lower, served.upper).mean()


LATER = shifted(20, first=40)


def test_one_job_mends_a_fall_tells_once_and_judges_the_new_version_on_later_rows_only():
    serve()
    notices, data = [], shifted(20)
    result = job(data, on_alert=notices.append)
    assert (result.repair.model, result.repair.promoted, result.exit_code) == ("models:/m/2", True, 0)
    assert coverage(LATER) == pytest.approx(0.9, abs=0.025)
    assert [(each.alert.kind, each.alert.state) for each in notices] == [("coverage_under", "resolved")]
    assert "was repaired, and now means m v2" in notices[0].alert.message
    assert result.message == result.repair.why and not firing(result) and result.status != "alert"
    assert json.loads(json.dumps(result.to_dict()))["repair"] == vars(result.repair)
    again = job(data, on_alert=notices.append)
    assert (again.model, again.rows["other_version"], again.exit_code) == ("models:/m/2", 14 * 200, 0)
    assert (again.repair.model, again.repair.promoted) == (None, False)
    later = job(data, 20, repair=False, on_alert=notices.append)
    assert (later.windows[0].start, later.status, later.repair) == (day(14), "ok", None)
    assert registry() == (2, 2) and len(notices) == 1


def test_a_daily_schedule_waits_out_the_first_days_and_then_ends_the_alert():
    serve()
    notices, data = [], shifted(12, by=2.5)
    results = [job(data, until, on_alert=notices.append) for until in (6, 7, 12)]
    assert [(each.exit_code, each.repair.promoted) for each in results] == [(3, False), (0, True), (0, False)]
    assert "too few rows yet" in results[0].repair.why
    assert [each.alert.state for each in notices] == ["firing", "resolved"] and registry() == (2, 2)


@pytest.mark.parametrize("form", ["log", "ledger", "labels apart"])
def test_it_works_without_features_and_keeps_the_method(form):
    held = rows(20, seed=102)
    model = mc.calibrate(
        conformal().base, held[[*FEATURES, "region"]], held.y, method="mondrian", by="region"
    )
    serve(model)
    data = shifted()
    log = pd.concat([data[["id", "ts", "region", "y"]], model.predict(data)], axis=1)
    if form == "ledger":
        kept = {"ledger": "kept", "id": "id", "ledger_retention": "36500d"}
        job(data.drop(columns="y"), **kept)
        result = job(None, labels=data[["id", "y"]], **kept)
    elif form == "log":
        result = job(log)
    else:
        named = log.drop(columns="y").rename(columns={"prediction": "y"})
        result = job(named, labels=data[["id", "y"]], id="id", column={"prediction": "y"})
    assert result.repair.promoted and result.exit_code == 0, result.repair.why
    spec = mc.load_model(CHAMPION).spec
    assert (spec.method, spec.by, spec.target) == ("mondrian", ("region",), "y")
    assert coverage(LATER) == pytest.approx(0.9, abs=0.03)


def test_a_class_with_a_threshold_of_its_own_is_repaired():
    serve(conformal("binary", method="mondrian"))
    data = rows(14, each=600, task="binary").assign(x=lambda each: each.x - 0.4)
    result = job(data)
    assert result.repair.promoted, result.repair.why
    later = rows(10, first=40, each=600, task="binary").assign(x=lambda each: each.x - 0.4)
    sets = mc.load_model(CHAMPION).predict(later)["set"]
    assert np.mean([True in each for each in sets[later.y]]) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(("promise", "moved"), [("recall", -0.4), ("precision", 0.5)])
def test_a_promise_is_kept_on(promise, moved):
    serve(conformal("binary", promise=promise, positive=True))
    data, later = (rows(14, first=n, each=600, task="binary").eval(f"x = x + {moved}") for n in (0, 40))
    result = job(data)
    assert result.repair.promoted and promise in result.repair.why, result.repair.why
    acts = mc.load_model(CHAMPION).predict(later)["act"]
    assert 0.88 < (acts[later.y] if promise == "recall" else later.y[acts]).mean() < 0.95


def test_intervals_that_have_become_too_wide_are_narrowed():
    serve()
    result = job(rows(14, each=500, noise=0.6))
    assert result.repair.promoted, result.repair.why
    assert coverage(rows(20, first=40, noise=0.6)) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("odd", ["excluded", "broken", "another version's"])
def test_odd_days_are_left_out(odd):
    serve()
    data, keywords = shifted(24), {}
    is_odd = data.ts.between(day(6), day(9), inclusive="left")
    if odd == "broken":
        data.loc[is_odd, "x"] *= 100
    else:
        data.loc[is_odd, "y"] += 20
        data["version"] = np.where(is_odd, "7", "1")
        days = f"{day(6).date()}..{day(8).date()}"
        keywords = {"exclude": days} if odd == "excluded" else {"version_column": "version"}
    result = job(data, 24, **keywords)
    assert result.repair.promoted, result.repair.why
    assert coverage(LATER) == pytest.approx(0.9, abs=0.025)


def passed():
    return rows(14).assign(y=lambda each: each.y + 6 * (each.ts < day(5)))


@pytest.mark.parametrize(
    ("data", "keywords", "why"),
    [
        (rows(14).assign(y=lambda each: each.y + 2 * each.z), {}, "so retrain"),
        (rows(14).assign(x=lambda each: each.x * 100), {}, "fix the pipeline"),
        (shifted(6, since=0, by=3, each=25), {}, "too few rows yet: 125 labelled rows"),
        (passed(), {}, "would not help"),
        (shifted(), {"dry_run": True}, "A real job would move the alias champion"),
    ],
    ids=["retrain", "broken", "few", "passed", "dry"],
)
def test_where_it_cannot_help_it_says_why_and_changes_nothing(data, keywords, why):
    serve()
    notices = []
    result = job(data, on_alert=notices.append, **keywords)
    assert why in result.repair.why and (result.repair.model, result.repair.promoted) == (None, False)
    assert result.exit_code == 3 and registry() == (1, 1) and "coverage_under" in firing(result)
    assert {each.alert.state for each in notices} == (set() if keywords else {"firing"})


def as_log(data):
    return conformal().predict(data).assign(ts=data.ts, y=data.y)


FAULTS = {
    "one prediction": lambda: as_log(rows(14).assign(x=0.0, z=0.0)),
    "inputs in other units": lambda: as_log(rows(14).eval("x = 100 * x\nz = 100 * z")),
    "labels in other units": lambda: rows(14).eval("y = 100 * y"),
    "labels from another zero": lambda: rows(14).eval("y = y + 273"),
    "one label": lambda: rows(14).assign(y=0.0),
    "one class": lambda: rows(14, task="binary").assign(y=False),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_does_not_learn_a_broken_pipeline(fault):
    serve(conformal("binary") if fault == "one class" else None)
    result = job(FAULTS[fault]())
    assert "new scores would only hide" in result.repair.why
    assert result.exit_code == 3 and registry() == (1, 1)


def test_skill_is_measured_against_the_calibration_before_any_repair():
    serve()
    first = job(shifted(by=2))
    assert first.repair.promoted and "The mean width goes from 3.3" in first.repair.why
    assert "lost its skill (fit 0.8" in job(shifted(first=14, by=4), 28).repair.why and registry() == (2, 2)


def test_it_needs_an_alias_times_and_the_rows_themselves():
    serve()
    data = shifted()
    assert "moves an alias" in mc.monitor("models:/m/1", data, time="ts", stream="a", repair=True).repair.why
    assert "--time" in mc.monitor(CHAMPION, data, stream="b", repair=True).repair.why
    assert "own scores and alpha" in job(data, alpha=0.5, stream="p50").repair.why
    assert "Only the default stream" in job(data, stream="shadow").repair.why
    job(data, repair=False)
    assert "--ledger" in job(rows(1, first=14, each=50), 15).repair.why
    assert registry() == (1, 1)


def test_an_account_that_may_not_move_the_alias_registers_nothing(monkeypatch):
    def denied(*arguments):
        raise MlflowException("Permission denied", PERMISSION_DENIED)

    serve()
    monkeypatch.setattr(mlflow.MlflowClient, "set_registered_model_alias", denied)
    result = job(shifted())
    assert "may not move the alias" in result.repair.why and result.exit_code == 3 and registry() == (1, 1)


def test_it_keeps_to_the_policy_that_the_alias_was_last_given_under():
    assert mc.gate(register(), rows(10, seed=5), max_width=4).promoted
    assert "check max_width fails" in job(shifted()).repair.why and registry() == (1, 1)
    assert mc.gate(register(), rows(10, seed=5)).promoted
    mc.rollback("m")
    assert "check max_width fails" in job(shifted()).repair.why and registry() == (2, 1)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "step", ["monitoring.repair.decide", "gating.moves.finish_move", "monitoring.job.deliver_all"]
)
@pytest.mark.slow
def test_the_next_job_finishes_a_killed_ones_repair_with_the_same_version(step, monkeypatch):
    def kill(*arguments, **keywords):
        # A process that is killed runs no ``finally``.
        patch.setattr("mlflow_conformal.monitoring.job.deliver_all", kill)
        raise Killed

    serve()
    notices, data = [], shifted(16)
    with monkeypatch.context() as patch:
        patch.setattr(f"mlflow_conformal.{step}", kill)
        with pytest.raises(Killed):
            job(data, on_alert=notices.append)
    assert job(data, 16, on_alert=notices.append).exit_code == 0
    assert registry() == (2, 2) and [each.alert.state for each in notices] == ["resolved"]


@pytest.mark.parametrize("step", ["read_alias", "register_calibration", "decide"])
@pytest.mark.slow
def test_a_job_that_another_overtakes_makes_no_second_version_or_notice(step):
    def overtaken(*arguments, **keywords):
        monkeypatch.undo()
        assert Context().run(job, data, 16, on_alert=notices.append).repair.promoted
        return getattr(repair, step)(*arguments, **keywords)

    serve()
    notices, data = [], shifted(16)
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(repair, step, overtaken)
    assert job(data, on_alert=notices.append).exit_code == 0
    assert registry() == (2, 2) and [each.alert.state for each in notices] == ["resolved"]


def test_a_rollback_is_not_undone(capsys):
    serve()
    shifted(16).to_csv("rows.csv", index=False)
    flags = ["monitor", CHAMPION, "rows.csv", "--time", "ts", "--repair", "--as-of"]
    code, printed, _ = command(capsys, *flags, day(14).date())
    assert code == 0 and "m v2 now holds the alias champion" in printed and "FIRING" not in printed
    assert command(capsys, "rollback", "m", "--reason", "Too wide")[0] == 0
    code, printed, _ = command(capsys, *flags, day(16).date())
    assert code == 3 and "was taken back from it" in printed and registry() == (2, 1)
    mlflow.MlflowClient().delete_model_version("m", "2")
    code, printed, _ = command(capsys, *flags, day(16).date())
    assert code == 3 and "was taken back from it" in printed and registry() == (1, 1)
