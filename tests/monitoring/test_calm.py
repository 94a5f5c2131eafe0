"""The calm alarm in a monitor: what is stored, what a channel hears, and what shows without an alert."""

import json

import mlflow
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.stats.alarms.alarm_state import AlarmState
from mlflow_conformal.store import schema  # noqa: F401 - it declares how states are stored
from mlflow_conformal.stored import Document
from tests.support.in_memory import Monitor
from tests.support.monitored import command, conformal, firing, register, rows, swinging

ALARMS = Document(AlarmState)


def test_bad_days_are_a_shortfall_and_a_lasting_fall_is_one_critical_alert():
    monitor = Monitor(swinging())
    short = monitor(rows(2, first=40, noise=1.3), time="ts")
    assert (short.status, short.exit_code, short.alerts, monitor.heard) == ("below_target", 0, (), [])
    pooled = sum(each.metrics["coverage/empirical"] for each in short.windows) / 2
    assert (short.shortfall.coverage, short.shortfall.rows) == (pytest.approx(pooled), 400)
    assert f"{pooled:.1%}" in short.message and "healthy" not in short.message

    fallen = monitor(rows(25, first=42, noise=1.6), time="ts")
    assert (fallen.shortfall, [each.severity for each in monitor.heard]) == (None, ["critical"])
    mended = monitor(rows(30, first=67), time="ts")
    assert (mended.shortfall, mended.status) == (None, "ok") and "healthy" in mended.message


def test_a_shortfall_shows_in_status_and_on_the_pages(store, capsys):
    result = mc.monitor(register(swinging()), rows(2, first=40, noise=1.3), time="ts")
    figure = f"{result.shortfall.coverage:.1%}"
    code, out, _ = command(capsys, "status")
    assert code == 0 and "Below target" in out and figure in out
    [line] = json.loads(command(capsys, "status", "--json")[1])["monitors"]
    assert line["shortfall"] == result.to_dict()["shortfall"] and line["shortfall"]["first_step"] == 0
    version, model = (
        mlflow.MlflowClient().get_model_version("m", "1"),
        mlflow.MlflowClient().get_registered_model("m"),
    )
    run = mlflow.get_run(result.run_id).data
    assert {each.tags["conformal.status"] for each in (version, model, run)} == {
        line["status"],
        "below_target",
    }
    assert (
        'status="below_target",stream="default",version="1"} 1.0'
        in command(capsys, "status", "--prometheus")[1]
    )
    description = mlflow.MlflowClient().get_model_version("m", "1").description.replace("\\", "")
    report = mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")
    for page in (description, report[report.index('id="verdict"') :].split("</section>")[0]):
        assert "Below target" in page and figure in page and "healthy" not in page.lower()


def test_another_alert_does_not_hide_a_shortfall():
    result = Monitor(swinging())(rows(2, first=40, noise=1.3), time="ts", max_silence="1d")
    assert firing(result) == ["stale_data"] and f"{result.shortfall.coverage:.1%}" in result.message


@pytest.mark.parametrize("window", ["6h", 100])
def test_daily_jobs_through_the_stored_form_agree_with_one_backfill(window):
    days = [rows(1, first=n, task="binary", noise=1 + 3 * (n > 3)) for n in range(8)]
    given = {"time": "ts", "window": window, "segment": "region"}
    daily, backfill = (Monitor(conformal("binary", timed=True)) for _ in range(2))
    for each in days:
        daily(each, **given)
        state = daily.streams["default"].state.alarm_state
        assert ALARMS.read(ALARMS.write(state), "The alarms") == state
    assert firing(backfill(pd.concat(days), **given))
    assert backfill.streams["default"].state.alarm_state == state
