"""The life of alerts, and who hears of it."""

from importlib.util import find_spec

import mlflow
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

import mlflow_conformal as mc
from tests.support.components import unavailable
from tests.support.in_memory import Monitor
from tests.support.markup import Parsed
from tests.support.monitored import FEATURES, conformal, day, firing, register, rows, states
from tests.support.receiver import receiving

pytestmark = pytest.mark.usefixtures("store")


def heard(notices):
    return [(each.alert.kind, each.alert.state) for each in notices]


def version():
    return mlflow.MlflowClient().get_model_version("m", "1")


def test_an_alert_fires_once_shows_everywhere_and_resolves_once():
    uri, notices = register(), []
    mlflow.MlflowClient().update_model_version("m", "1", "Owned by the *growth* team.")

    def feed(data):
        return mc.monitor(uri, data, time="ts", on_alert=notices.append)

    assert feed(rows(3)).alerts == ()
    assert version().tags["conformal.status"] == "ok"
    first, second = feed(rows(2, first=3, noise=2)), feed(rows(2, first=5, noise=2))
    [alert] = second.alerts
    assert (second.status, second.exit_code, alert.id) == ("alert", 3, first.alerts[0].id)
    assert (alert.kind, alert.severity, alert.since) == ("coverage_under", "critical", day(3).isoformat())
    assert alert.message.startswith("m v1: coverage is ")
    assert "against a target of 90%, since 6 March 2025." in alert.message
    assert version().tags["conformal.alerts"] == "coverage_under (critical)"
    assert mlflow.get_run(second.run_id).data.tags["conformal.status"] == "alert"
    assert second.run_id in notices[0].url

    healed = feed(rows(6, first=7))
    assert [(each.id, each.state) for each in healed.alerts] == [(alert.id, "resolved")]
    assert heard(notices) == [("coverage_under", "firing"), ("coverage_under", "resolved")]
    assert "conformal.alerts" not in version().tags
    assert version().description.startswith("Owned by the *growth* team.\n\n<!-- conformal:")
    assert version().description.count("get-artifact") == 1


def test_a_failed_delivery_is_kept_and_only_that_channel_is_tried_again():
    uri, data, notices = register(), rows(2, noise=2), []
    with receiving(404) as receiver:
        options = {"time": "ts", "webhook": receiver.url, "on_alert": notices.append}
        with pytest.raises(mc.JobError, match="This was recorded"):
            mc.monitor(uri, data, **options)
        assert [mc.monitor(uri, data, **options).exit_code for _ in range(2)] == [3, 3]
    assert len(notices) == 1
    assert [each["key"] for each in receiver.documents] == [notices[0].key] * 2


def test_an_alert_that_ended_while_undelivered_pages_nobody():
    uri, notices = register(), []
    with pytest.raises(mc.JobError):
        mc.monitor(uri, rows(2, noise=2), time="ts", on_alert=lambda notice: 1 / 0)
    mc.monitor(uri, rows(6, first=2), time="ts", on_alert=notices.append)
    assert heard(notices) == [("coverage_under", "resolved")]


def test_restating_pages_nobody_again_and_ends_what_no_longer_holds():
    uri, notices = register(), []
    options = {"time": "ts", "on_alert": notices.append}
    mc.monitor(uri, rows(2, noise=2), **options)
    mc.monitor(uri, rows(2, noise=2), restate=True, **options)
    assert len(notices) == 1
    mc.monitor(uri, rows(2), restate=True, **options)
    assert heard(notices) == [("coverage_under", "firing"), ("coverage_under", "resolved")]


def test_a_promotion_starts_a_clean_series_and_ends_the_old_versions_alert():
    client, notices = mlflow.MlflowClient(), []
    results = []
    for number, data in enumerate([rows(2, noise=2), rows(2, first=2), rows(2, first=2)]):
        if number < 2:
            client.set_registered_model_alias("m", "champion", register().rpartition("/")[2])
        results.append(mc.monitor("models:/m@champion", data, time="ts", on_alert=notices.append))
    assert [(each.model, each.status) for each in results[:2]] == [
        ("models:/m/1", "alert"),
        ("models:/m/2", "ok"),
    ]
    assert [(each.model, each.alert.state) for each in notices] == [
        ("models:/m/1", "firing"),
        ("models:/m/1", "resolved"),
    ]
    assert version().tags["conformal.status"] == "replaced"


def test_a_rescaled_input_is_blamed_on_the_pipeline_and_drift_is_logged():
    if find_spec("evidently") is None:
        unavailable("the drift extra is not installed")
    data = pd.concat([rows(2, each=500), rows(2, first=2, each=500).eval("x = x * 100")])
    result = mc.monitor(register(), data, time="ts", drift=True)
    assert result.advice.cause == "fix_pipeline"
    assert result.advice.sentence in result.message
    assert [window.metrics["drift/share"] for window in result.windows] == [0, 0, 0.5, 0.5]
    pages = mlflow.MlflowClient().list_artifacts(result.run_id, "drift")
    assert [page.path for page in pages] == ["drift/window_000002.html"]
    report = Parsed(mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")).text
    assert "1 of 2 columns drifted, on 1,000 rows from 5 to 6 March 2025" in report
    assert "drift/window_000002.html" in report
    description = mlflow.MlflowClient().get_model_version("m", "1").description
    assert f"{result.run_id}/artifacts/drift/window_000002.html" in description


def test_a_drift_page_that_cannot_be_drawn_keeps_no_alert_back(monkeypatch):
    if find_spec("evidently") is None:
        unavailable("the drift extra is not installed")
    monkeypatch.setattr("mlflow_conformal.diagnosis.drift.drift_page", lambda *rows: 1 / 0)
    notices = []
    result = mc.monitor(register(), rows(1, noise=3), drift_pages=True, on_alert=notices.append)
    assert (result.status, len(notices)) == ("alert", 1)
    assert any("the pages of drift" in note and "ZeroDivisionError" in note for note in result.notes)


def test_a_new_version_is_not_charged_with_what_the_old_one_served():
    client, notices = mlflow.MlflowClient(), []
    old, new = rows(3, noise=2), rows(2, first=3)
    for data in (old, pd.concat([old, new], ignore_index=True), pd.concat([old, new], ignore_index=True)):
        if len(notices) < 2:
            client.set_registered_model_alias("m", "champion", register()[-1])
        log = conformal().predict(data).join(data[["ts", "y"]])
        result = mc.monitor("models:/m@champion", log, time="ts", on_alert=notices.append)
    assert (result.model, states(result)) == ("models:/m/2", ["ok", "ok"])
    assert heard(notices) == [("coverage_under", "firing"), ("coverage_under", "resolved")]


def test_a_channel_that_was_dropped_does_not_keep_a_rollback_from_paging_under_a_new_key():
    client, notices, data = mlflow.MlflowClient(), [], rows(2, noise=2)
    client.set_registered_model_alias("m", "champion", register()[-1])
    with receiving() as dropped:
        mc.monitor("models:/m@champion", data, time="ts", webhook=dropped.url, on_alert=notices.append)
    for holder, rows_now in ((register()[-1], rows(2, first=2)), ("1", data)):
        client.set_registered_model_alias("m", "champion", holder)
        mc.monitor("models:/m@champion", rows_now, time="ts", on_alert=notices.append)
    assert [each.alert.state for each in notices] == ["firing", "resolved", "firing"]
    assert len({each.key for each in notices}) == 3


def test_an_alert_that_a_restatement_brings_back_has_a_new_key():
    uri, notices, data = register(), [], pd.concat([rows(2), rows(1, first=2, noise=3)])
    for options in ({}, {"exclude": "2025-03-05", "restate": True}, {"exclude": "none", "restate": True}):
        for _retry in range(2):
            mc.monitor(uri, data, time="ts", on_alert=notices.append, **options)
    assert [each.alert.state for each in notices] == ["firing", "resolved", "firing"]
    assert len({each.key for each in notices}) == 3


def test_runs_by_hand_lose_no_ending_and_a_rollback_pages_under_a_new_key():
    client, notices, data = mlflow.MlflowClient(), [], rows(2, noise=2)
    first = register()
    register()
    for holder, rows_now in (("1", data), ("2", rows(2, first=2)), ("1", data)):
        client.set_registered_model_alias("m", "champion", holder)
        mc.monitor("models:/m@champion", rows_now, time="ts")
        mc.monitor("models:/m@champion", rows_now, time="ts", on_alert=notices.append)
        mc.monitor(first, data, time="ts")
    assert [each.alert.state for each in notices] == ["firing", "resolved", "firing"]
    assert len({each.key for each in notices}) == 3


def test_an_emptied_folder_is_silence_but_cannot_restate(tmp_path):
    uri, folder = register(), tmp_path / "log"
    folder.mkdir()
    mc.monitor(uri, rows(2), time="ts")
    assert firing(mc.monitor(uri, folder, time="ts", segment="region", max_silence="2d")) == ["stale_data"]
    with pytest.raises(mc.InputError, match="holds no"):
        mc.monitor(uri, folder, time="ts")
    with pytest.raises(mc.InputError, match="restate needs the rows"):
        mc.monitor(uri, rows(2)[:0], time="ts", restate=True)


@pytest.mark.parametrize("in_the_end", ["it moves too", "its monitor stops"])
def test_an_alias_that_leaves_does_not_end_an_alert_that_another_still_follows(in_the_end, monkeypatch):
    client, notices = mlflow.MlflowClient(), []
    first, second = register(), register()

    def job(alias, uri, data):
        client.set_registered_model_alias("m", alias, uri[-1])
        mc.monitor(f"models:/m@{alias}", data, time="ts", on_alert=notices.append)

    for alias in ("champion", "challenger"):
        job(alias, first, rows(2, noise=2))
    job("challenger", second, rows(2))
    job("champion", first, rows(2, noise=2))
    assert heard(notices) == [("coverage_under", "firing")]
    if in_the_end == "it moves too":
        job("champion", second, rows(2))
    else:
        monkeypatch.setattr("mlflow_conformal.store.entries._GRACE", -pd.Timedelta(days=3))
    job("challenger", second, rows(2))
    assert heard(notices) == [("coverage_under", "firing"), ("coverage_under", "resolved")]


def test_a_fallen_segment_is_refreshed_with_a_threshold_of_its_own():
    def shifted(days, seed):
        data = rows(days, each=600, seed=seed)
        return data.assign(y=data["y"] + 1.3 * (data["region"] == "EU"))

    uri = register()
    advice = mc.monitor(uri, shifted(3, 0), time="ts", segment="region").advice
    assert advice.sentence.endswith("calibrate --method mondrian --by region.")
    pooled = mc.recalibrate(uri, shifted(6, 1))
    assert any("for region=EU" in note and "--method mondrian" in note for note in pooled.notes)
    assert any(
        "region=EU" in note for note in mc.monitor(pooled.model, shifted(1, 2), segment="region").notes
    )
    grouped = mc.recalibrate(uri, shifted(6, 1), method="mondrian", by="region")
    assert not any("region=EU" in note for note in grouped.notes)


def test_the_models_own_rows_get_no_advice_to_recalibrate():
    data = rows(10, each=400)
    fit, held = data[data.index % 4 > 0], data[data.index % 4 == 0]
    model = mc.calibrate(
        DecisionTreeRegressor(random_state=0).fit(fit[FEATURES], fit["y"]), held[FEATURES], held["y"]
    )
    result = Monitor(model)(data, time="ts")
    assert firing(result) == ["coverage_over"]
    assert result.advice.cause == "undecided"
    assert "has seen these rows before" in result.alerts[0].message
