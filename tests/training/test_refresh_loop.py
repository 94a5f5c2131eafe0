"""From an alert to a promotion: rows by period, labels kept apart, prediction logs and retries."""

import json
from dataclasses import replace

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.measure.chunks import select_rows
from mlflow_conformal.model.calibrate import fresh_rows
from mlflow_conformal.options.rows import ReadOptions, RowOptions
from mlflow_conformal.options.versions import TrainOptions
from mlflow_conformal.sources import open_source
from mlflow_conformal.training import train as training
from mlflow_conformal.validation import parse_options
from tests.support.candidates import conformal, draw, fit
from tests.support.monitored import command


def traffic(task="regression", days=20, seed=0, noise=1.0):
    """Return 200 rows a day from 1 June 2025."""
    rows = draw(task, 200 * days, seed, noise=noise)
    return rows.assign(id=rows.index, ts=pd.Timestamp("2025-06-01") + pd.to_timedelta(rows.index * 432, "s"))


def train(data, **flags):
    return training.train(data, parse_options(TrainOptions, {"target": "y", "name": "m", **flags}))


def chosen(data, time="ts", columns=None, **flags):
    rows = select_rows(open_source(data), ReadOptions(), parse_options(RowOptions, flags), time)
    return rows.read({"id": "number", "y": "number", **(columns or {})}, "y")


def test_a_period_holds_its_start_but_neither_its_end_nor_rows_without_a_time():
    rows = traffic(days=4).assign(ts=lambda rows: rows.ts.mask(rows.id == 250))
    assert chosen(rows, since="2025-06-02", until="2025-06-03").id.tolist() == [
        *range(200, 250),
        *range(251, 400),
    ]
    assert (len(chosen(rows, since="2025-06-02")), len(chosen(rows))) == (599, 800)
    seconds = traffic(days=4).assign(ts=1_748_736_000 + 432 * np.arange(800))
    assert (
        chosen(seconds, columns={"ts": "number"}, until="2025-06-02").ts.tolist() == seconds.ts[:200].tolist()
    )


def test_labels_are_joined_by_id_and_the_latest_counts():
    labels = pd.DataFrame(
        {"id": ["1", "2.0", "2"], "y": [5, 6, 7], "at": ["2025-07-01", "2025-07-02", "2025-07-01"]}
    )
    joined = chosen(traffic(days=1), labels=labels, id="id", label_time="at")
    assert joined.set_index("id").y.dropna().to_dict() == {1: 5, 2: 6}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"since": "2025-06-02", "time": None}, "Name it with --time"),
        ({"since": "2025-06-02", "until": "2025-06-02"}, "since must be before until"),
        ({"since": "2026-01-01"}, "No row of .* has a 'ts' from 2026-01-01 00:00 UTC"),
        ({"labels": pd.DataFrame({"id": ["x"], "y": [1]}), "id": "id"}, "No row's 'id' has a label"),
        ({"labels": pd.DataFrame({"id": [1, 1], "y": [1, 2]}), "id": "id"}, "An id must have one label"),
        ({"labels": "outcomes.csv"}, "--id"),
    ],
)
def test_a_choice_of_rows_that_cannot_be_met_is_refused(flags, message):
    with pytest.raises(mc.InputError, match=message):
        chosen(traffic(days=2), **flags)


def test_train_splits_by_time_joins_labels_and_registers_once(store):
    rows = traffic(days=12)
    flags = {"time": "ts", "split": "time", "until": "2025-06-11", "labels": rows[["id", "y"]], "id": "id"}
    first = train(rows.assign(y=0).sample(frac=1, random_state=0), **flags)
    model = mc.load_model(first.model)
    assert list(model.spec.inputs) == ["a", "b", "region"]
    assert set(model.spec.fitted_hashes) == set(model.spec.fitting_hashes(rows[:1400], rows.y[:1400]))
    assert set(model.spec.calibration_hashes) == set(
        model.spec.row_hashes(rows[1400:1700], rows.y[1400:1700])
    )
    assert first.report.metrics == pytest.approx(
        mc.evaluate(model, rows[1700:2000], rows.y[1700:2000]).metrics
    )

    again = train(rows.drop(columns="y"), **flags)
    assert (again.model, again.run_id, again.created, first.created) == (
        first.model,
        first.run_id,
        False,
        True,
    )
    assert again.report.metrics == pytest.approx(first.report.metrics)
    runs = mlflow.search_runs(filter_string="params.split = 'time'", search_all_experiments=True)
    assert len(mlflow.search_model_versions()) == len(runs) == 1


def test_a_refresh_leaves_out_the_rows_that_train_fitted_on(store):
    rows = traffic(days=5).drop(columns=["id", "ts"])
    first = train(rows)
    again = train(rows[::-1])
    assert (again.created, again.report.metrics) == (False, pytest.approx(first.report.metrics))
    rows.to_csv("rows.csv", index=False, float_format="%.12g")
    result = mc.recalibrate(first.model, "rows.csv")
    assert "700 of 1,000 rows are ones that the model was fitted on, and are left out." in result.notes
    spec = mc.load_model(result.model).spec
    assert (len(spec.calibration_hashes), len(spec.fitted_hashes)) == (300, 700)
    fitted = rows[np.isin(spec.fitting_hashes(rows, rows.y), spec.fitted_hashes)]
    with pytest.raises(mc.InputError, match="700 of 700 rows are ones that the model was fitted on"):
        fresh_rows(spec, fitted, fitted.y)


def test_rows_that_equal_fitted_ones_by_chance_are_kept():
    fitted, fresh = (draw("binary", 3000, seed).round(0) for seed in (1, 2))
    spec = conformal("binary", 1).spec
    spec = replace(spec, fitted_hashes=spec.fitting_hashes(fitted, fitted.y))
    assert fresh_rows(spec, fresh, fresh.y)[0].all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ts": pd.Timestamp("2025-06-01")}, "too many share one 'ts'"),
        ({"ts": lambda rows: rows.ts.mask(rows.id == 7)}, "a time in every row"),
        ({"y": lambda rows: np.where(rows.id < 350, "old", "new")}, r"lack \['new'\]"),
    ],
)
def test_rows_that_cannot_be_split_by_time_are_refused(change, message):
    with pytest.raises(mc.InputError, match=message):
        train(traffic(days=2).assign(**change), time="ts", split="time")


def test_a_log_and_late_labels_refresh_and_promote_a_model(store):
    held, rows = traffic(seed=1), traffic(noise=2)
    model = mc.calibrate(fit("regression"), held, held.y, score="normalized", time="ts")
    for each in (model, conformal("regression", 3)):
        mc.log_model(each, registered_model_name="m", pip_requirements=[])
    assert mc.gate("models:/m/1", traffic(seed=2))
    model.predict(rows).join(rows[["id", "ts"]]).rename(columns={"lower": "lo"}).to_csv(
        "log.csv", index=False
    )
    common = {"labels": rows[["id", "y"]], "id": "id", "column": {"lower": "lo"}}

    fresh = mc.recalibrate("models:/m@champion", "log.csv", until="2025-06-11", **common)
    assert (fresh.model, fresh.report.reference.n_calibration) == ("models:/m/3", 2000)
    leaked = mc.gate(fresh.model, "log.csv", since="2025-06-09", dry_run=True, **common)
    on_features = mc.gate(fresh.model, rows, since="2025-06-09", dry_run=True)
    for decision in (leaked, on_features):
        assert [check.name for check in decision.checks if check.decision == "fail"] == ["leakage"]
    assert leaked.metrics["coverage/empirical"] == on_features.metrics["coverage/empirical"]
    assert mc.gate(fresh.model, "log.csv", since="2025-06-11", **common).promoted
    assert mc.gate(fresh.model, "log.csv", since="2025-06-11", **common).repeated
    assert not mc.recalibrate("models:/m@champion", "log.csv", until="2025-06-11", **common).created

    # Version 2 is another model, of which this log says nothing.
    with pytest.raises(mc.InputError, match="nothing shows that it is one of m v2's base model"):
        mc.gate("models:/m/2", "log.csv", **common)
    with pytest.raises(mc.InputError, match="m v2 is no refresh of m v1"):
        mc.gate("models:/m/2", "log.csv", served_by="models:/m/1", **common)
    claimed = mc.gate("models:/m/2", "log.csv", served_by="models:/m/2", dry_run=True, **common)
    assert (
        "has another base model" in next(each for each in claimed.checks if each.name == "incumbent").message
    )


def test_a_log_shows_calibration_rows_and_rows_that_are_older_than_the_version(store):
    rows, model = draw("binary", 2000, 1), conformal("binary", 1)
    mc.log_model(model, registered_model_name="m", pip_requirements=[])
    log = model.predict(rows).round(6).assign(y=rows.y)
    decision = mc.gate("models:/m/1", log, served_by="models:/m/1", dry_run=True)
    assert [check.name for check in decision.checks if check.decision == "fail"] == ["leakage"]

    days = pd.Timestamp.now("UTC") + pd.to_timedelta(np.where(log.index < 500, -1, 1), "D")
    notes = mc.recalibrate("models:/m/1", log.assign(ts=days), time="ts").notes
    assert [each for each in notes if each.startswith("500 rows date from before m v1 was registered")]


def test_one_csv_of_scores_registers_monitors_refreshes_and_promotes(store, capsys):
    rows = pd.concat([traffic("binary", days=40)[:4000], traffic("binary", days=40, noise=4)[4000:]])
    scores = fit("binary").predict_proba(rows[["a", "b"]])[:, 1].round(4)
    rows[["id", "ts"]].assign(score=scores, label=rows.y).to_csv("log.csv", index=False)

    def run(line):
        code, out, err = command(capsys, *line.split(), "--json")
        return code, json.loads(out), err

    first = "calibrate log.csv --name vendor --target label --column probability=score --time ts"
    first += " --until 2025-06-11"
    assert [(run(first)[1][key]) for key in ("created", "created", "model")] == [
        True,
        False,
        "models:/vendor/1",
    ]
    assert run("gate models:/vendor/1 log.csv --since 2025-06-11 --until 2025-06-21")[0] == 0
    code, result, _ = run("monitor models:/vendor@champion log.csv --time ts --since 2025-06-11 --window 1w")
    assert (code, "coverage_under" in [each["kind"] for each in result["alerts"]]) == (3, True)
    assert run("calibrate models:/vendor@champion log.csv --since 2025-06-21 --until 2025-07-01")[0] == 0
    assert run("gate models:/vendor/2 log.csv --since 2025-07-01")[1]["promoted"]
    assert "Give DATA" in run("calibrate models:/vendor/2")[2]
