"""The gate on a shadow deployment's history, and on a candidate with an alert."""

import mlflow
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import mlflow_conformal as mc
from tests.support import monitored
from tests.support.candidates import conformal, draw
from tests.support.registries import gate_database, register, registry  # noqa: F401

pytestmark = pytest.mark.usefixtures("registry")


def shadow(uri, *, rows=4000, days_ago=3, noise=1.0, task="regression", **keywords):
    """Monitor two days of labelled rows."""
    start = pd.Timestamp.now("UTC").floor("D") - pd.Timedelta(days=days_ago)
    times = pd.date_range(start, start + pd.Timedelta(hours=47), rows)
    served = draw(task, rows, 100, noise=noise).assign(ts=times)
    return mc.monitor(uri, served, time="ts", window="1d", **keywords)


def not_passed(decision):
    return {check.name: check.decision for check in decision.checks if check.decision != "pass"}


def test_histories_stand_in_for_rows():
    model = register("good", "worse", "equal")
    model.move_by_hand(1)
    for version in (2, 3):
        shadow(model.uri(version), stream="shadow")
    assert not_passed(model.gate(3, None, stream="shadow")) == {"incumbent_history": "insufficient"}
    shadow(model.uri(1), stream="shadow")
    worse = not_passed(model.gate(2, None, stream="shadow"))
    assert set(worse) == {"width", "interval_score"} and worse["interval_score"] == "fail"
    decision = model.gate(3, None, stream="shadow")
    assert decision.promoted and decision.metrics["rows/labelled"] == 4000 and model.holder == "3"
    assert model.gate(3, None, stream="shadow").repeated


def on_histories(task, incumbent, candidate):
    """Return what a candidate does not pass, after both have run in the shadow."""
    model = register()
    for each in (incumbent, candidate):
        with mlflow.start_run():
            info = mc.log_model(each, name="model", registered_model_name=model.name, pip_requirements=[])
        shadow(model.uri(info.registered_model_version), rows=30_000, task=task)
    model.move_by_hand(1)
    return not_passed(model.gate(2, None, dry_run=True))


@pytest.mark.parametrize(
    ("task", "promise", "short", "loose", "costs"),
    [
        ("binary", "recall", 0.85, 1.7, ["act_share"]),
        ("binary", "precision", 0.6, 1.4, ["act_share"]),
        ("multiclass", "coverage", 0.8, 2, ["width"]),
        ("regression", "coverage", 0.5, 1.6, ["width"]),
        ("regression", "upper", 0.3, 2, ["interval_score"]),
    ],
)
def test_a_short_incumbents_history_cannot_excuse_a_costly_candidate(task, promise, short, loose, costs):
    models = (conformal(task, 1, noise=noise, promise=promise) for noise in (short, loose))
    assert on_histories(task, *models) == dict.fromkeys(costs, "insufficient")


def test_a_candidate_that_costs_less_than_a_short_incumbent_passes_on_history():
    short = conformal("binary", 1, features=("a",), noise=0.4, promise="recall")
    assert on_histories("binary", short, conformal("binary", 2, promise="recall")) == {}


def test_a_classifiers_history_shows_larger_sets():
    sound = conformal("binary", 1, noise=1.1)
    assert on_histories("binary", sound, conformal("binary", 1, noise=2.5))["set_size"] == "fail"
    assert on_histories("binary", sound, conformal("binary", 2)) == {}


def test_a_retry_after_a_rename_gives_the_new_name():
    model = register("good", "equal")
    model.move_by_hand(1)
    for version in (1, 2):
        shadow(model.uri(version))
    assert model.gate(2, None).promoted
    mlflow.MlflowClient().rename_registered_model(model.name, "renamed")
    again = mc.gate("models:/renamed/2")
    assert (again.repeated, again.model, again.incumbent) == (True, "models:/renamed/2", "models:/renamed/1")


def test_an_absent_stale_or_thin_history_is_insufficient():
    model = register("good", "good")
    assert not_passed(model.gate(1, None))["history"] == "insufficient"
    shadow(model.uri(1), days_ago=30)
    assert not_passed(model.gate(1, None)) == {"history": "insufficient"}
    assert model.gate(1, None, max_age="6w", dry_run=True).passed
    assert not_passed(model.gate(1, None, max_age="6w", segment="region")) == {
        "coverage[region]": "insufficient"
    }
    shadow(model.uri(2), rows=80)
    assert not_passed(model.gate(2, None)) == {"coverage": "insufficient"}
    assert model.holder is None


def test_excluded_days_are_no_evidence_and_the_record_says_so():
    model, first = register("good", "good"), (pd.Timestamp.now("UTC") - pd.Timedelta(days=3)).date()
    shadow(model.uri(1), exclude=f"{first}..2999-01-01")
    assert not_passed(model.gate(1, None))["history"] == "insufficient"
    shadow(model.uri(2), rows=8000, exclude=first)
    decision = model.gate(2, None)
    assert decision.metrics["rows/labelled"] < 4000
    assert "1 window on excluded days did not count" in decision.checks[0].message


def test_calibration_rows_on_an_excluded_day_still_rule_out_the_days_before():
    first = (pd.Timestamp.now("UTC") - monitored.START).days - 4
    train, held, new = (
        monitored.rows(1, first=first + n, each=each) for n, each in enumerate((3000, 2000, 150))
    )
    base = LinearRegression().fit(train[monitored.FEATURES], train["y"])
    uri = monitored.register(mc.calibrate(base, held[monitored.FEATURES], held["y"]), "shadowed")
    mc.monitor(uri, pd.concat([train, held, new]), time="ts", exclude=monitored.day(first + 1).date())
    decision = mc.gate(uri)
    assert (decision.promoted, decision.metrics["rows/labelled"]) == (False, 150)


def test_labels_that_take_a_month_are_as_old_as_the_day_they_were_due():
    model = register("good", "good")
    shadow(model.uri(1), days_ago=45, label_delay="30d")
    assert not_passed(model.gate(1, None)) == {"history": "insufficient"}
    shadow(model.uri(2), days_ago=35, label_delay="30d")
    assert model.gate(2, None).promoted


def test_a_critical_alert_on_any_stream_blocks_sound_rows():
    model = register("good")
    assert shadow(model.uri(1), noise=3, stream="mobile").status == "alert"
    assert not_passed(model.gate(1)) == {"alerts": "fail"} and model.holder is None


def test_a_history_counts_only_after_the_last_calibration_rows():
    model, today = register("good"), pd.Timestamp.now("UTC").floor("D")
    calibration, earlier, later = (draw("regression", 2000, seed) for seed in (1, 101, 102))

    def monitor(*days):
        dated = (rows.assign(ts=today - pd.Timedelta(days=4 - at)) for at, rows in enumerate(days))
        return mc.monitor(model.uri(1), pd.concat(dated), time="ts")

    mixed = pd.concat([calibration[:200], draw("regression", 1800, 103)])
    assert any(
        "1 window holds rows that the model was calibrated on" in each
        for each in monitor(earlier, mixed).notes
    )
    refused = model.gate(1, None)
    assert refused.decision == "insufficient" and "apart from 2 windows" in refused.checks[0].message
    monitor(earlier, mixed, later)
    decision = model.gate(1, None)
    assert (decision.promoted, decision.metrics["rows/labelled"]) == (True, 2000)
