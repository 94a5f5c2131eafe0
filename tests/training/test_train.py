import json

import mlflow
import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.model.baseline import is_id
from mlflow_conformal.options.versions import TrainOptions
from mlflow_conformal.training import train as training
from mlflow_conformal.training.train import split_rows
from mlflow_conformal.training.training_rows import giveaway_notes
from mlflow_conformal.validation import parse_options
from tests.support.candidates import draw
from tests.support.components import real_data
from tests.support.fitted import FEATURES, table


def train(data, **flags):
    return training.train(data, parse_options(TrainOptions, flags))


def rows(target, count=800):
    return table(count, seed=0)[[*FEATURES, target]]


def plots_of(result):
    listed = mlflow.MlflowClient().list_artifacts(result.run_id, "plots")
    return {each.path.removeprefix("plots/").removesuffix(".png") for each in listed}


def experiment_of(result):
    return mlflow.get_experiment(mlflow.get_run(result.run_id).info.experiment_id).name


def test_shoppers_logs_everything_and_points_to_mondrian(store):
    path = real_data("online_shoppers_intention.csv")
    result = train(path, target="revenue", name="buyers", class_weight="balanced", recalibration="isotonic")
    metrics = result.report.metrics
    assert (result.model, experiment_of(result)) == ("models:/buyers/1", "conformal/buyers")
    assert metrics["rows/total"] == 1850
    assert metrics["coverage/empirical"] == pytest.approx(0.9, abs=0.03)
    assert metrics["coverage_by_class/True"] < 0.7
    assert len(result.notes) == 1 and "class 'True'" in result.notes[0] and "mondrian" in result.notes[0]
    assert metrics.items() <= mlflow.get_run(result.run_id).data.metrics.items()
    assert plots_of(result) == set(mc.plots.__all__) - {"trade"}
    logged = mlflow.artifacts.load_dict(f"runs:/{result.run_id}/recalibration.json")
    before, after = pd.DataFrame(**logged).brier
    assert after < 0.08 < before
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["recalibration"][1]["brier"] == after


def test_bikes_get_an_adaptive_width_and_a_warning_of_the_leak(store):
    result = train(real_data("hour.csv"), target="cnt", name="bikes", time="dteday", split="random")
    metrics, model = result.report.metrics, mc.load_model(result.model)
    assert (model.task, model.score, model.spec.time_column) == ("regression", "normalized", "dteday")
    assert "dteday" not in model.spec.inputs
    assert model.spec.reference.day_correlation is not None
    assert metrics["coverage/empirical"] == pytest.approx(0.9, abs=0.03)
    assert metrics["width/p90"] > 2 * metrics["width/p10"]
    assert [note.partition(" ")[2][:32] for note in result.notes] == [
        "'instant' looks like an id, whic",
        "'casual', 'registered' give away",
    ]


def test_dated_rows_are_split_by_time(store):
    rows = draw("regression", 1000, 0).assign(ts=pd.date_range("2025-01-01", periods=1000, freq="h"))
    rows.loc[850:, "y"] += 5
    result = train(rows, target="y", name="dated", time="ts")
    assert result.report.metrics["coverage/empirical"] < 0.2
    assert mlflow.get_run(result.run_id).data.params["split"] == "time"
    assert train(rows, target="y", name="dated", time="ts", split="time").model == result.model


@pytest.mark.parametrize(("task", "keywords"), [("regression", {"time": "ts"}), ("multiclass", {})])
def test_cv_fits_and_calibrates_on_the_same_rows_and_the_gate_knows_them(store, task, keywords):
    rows = draw(task, 400, 0).assign(ts=pd.date_range("2025-01-01", periods=400, freq="D"))
    result = train(rows, target="y", name="small", cv=3, **keywords)
    spec, fresh = mc.load_model(result.model).spec, draw(task, 3000, 1)
    assert (len(spec.calibration_hashes), len(spec.fitted_hashes), result.report.metrics[names.ROWS]) == (
        340,
        340,
        60,
    )
    assert mc.gate(result.model, fresh, dry_run=True).metrics["coverage/empirical"] == pytest.approx(
        0.9, abs=0.05
    )
    assert "equal a training row" in mc.gate(result.model, rows, dry_run=True).why
    again = train(rows, target="y", name="small", cv=3, **keywords)
    assert (again.model, again.report.metrics[names.ROWS]) == (result.model, 60)


def test_occupancy_is_covered_class_by_class_under_mondrian(store):
    result = train(
        real_data("Occupancy_Estimation.csv"), target="Room_Occupancy_Count", name="room", method="mondrian"
    )
    model = mc.load_model(result.model)
    assert model.classes == (0, 1, 2, 3)
    assert not {"Date", "Time"} & set(model.spec.inputs)
    assert min(result.report.metrics[f"coverage_by_class/{label}"] for label in range(4)) > 0.8
    assert not any("mondrian" in note for note in result.notes)


def test_an_untidy_file_trains_like_a_clean_one(store, tmp_path):
    clean = rows("minutes").round(3).rename(columns={"x": "größe [m] <2>", "colour": "色"})
    clean.loc[:9, "minutes"] = np.nan
    clean.loc[10:30, "色"] = np.nan
    clean.to_parquet(tmp_path / "clean.parquet")
    clean.to_csv(tmp_path / "untidy.csv", sep=";", decimal=",", na_rep="n/a", encoding="utf-16")
    first, second = (
        train(tmp_path / file, target="minutes", name="m") for file in ("clean.parquet", "untidy.csv")
    )
    assert first.report.metrics == second.report.metrics
    assert first.notes == second.notes == ("10 of 800 rows have no label and are left out.",)
    model = mc.load_model(second.model)
    assert list(model.spec.inputs) == ["größe [m] <2>", "count", "色", "member"]
    one_colour = clean[clean["色"] == "green"].astype({"色": object})
    pd.testing.assert_frame_equal(model.predict(one_colour), model.predict(clean).loc[one_colour.index])


def test_a_guessed_encoding_and_a_respelled_category_are_noted(store, tmp_path):
    typed = rows("minutes").astype({"colour": object}).replace({"colour": {"green": "grün"}})
    typed.loc[0, "colour"] = "GRÜN."
    typed.to_csv(tmp_path / "rows.csv", encoding="cp1252")
    encoding, spelling = train(tmp_path / "rows.csv", target="minutes", name="m").notes
    assert "Windows-1252" in encoding and "both 'GRÜN.' and 'grün'" in spelling


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("minutes", {"score": "cqr"}),
        ("minutes", {"method": "mondrian", "by": "colour", "drop": ["colour"], "segment": ["member"]}),
        ("minutes", {"method": "localized"}),
        ("late", {"method": "kernel", "positive": "0", "rule": "absolute_width", "min_probability": 0.6}),
        ("grade", {"score": "aps", "recalibration": "auto"}),
    ],
    ids=str,
)
def test_each_method_trains_and_loads_with_the_same_figures(store, target, settings):
    data = rows(target, 2000)
    result = train(data, target=target, name="m", **settings)
    assert 0.84 <= result.report.metrics["coverage/empirical"] <= 0.99
    strata = np.zeros(2000, int) if target == "minutes" else pd.factorize(data[target], sort=True)[0]
    test, model = data.iloc[split_rows(strata, 0)[2]], mc.load_model(result.model)
    assert (
        mc.evaluate(model, test, test[target], segment=settings.get("segment")).metrics
        == result.report.metrics
    )
    assert (model.method, model.quantile_models is None) == (
        settings.get("method", "split"),
        "cqr" not in settings.values(),
    )
    assert "positive" not in settings or model.classes == (1, 0)


@pytest.mark.quick
def test_a_small_table_gets_a_constant_width_and_is_told_so(store):
    result = train(rows("minutes", 100), target="minutes", name="m")
    assert result.notes[0].startswith("15 calibration rows are too few")
    assert mc.load_model(result.model).score == "absolute"


def test_it_logs_to_the_callers_experiment_and_run(store):
    mlflow.set_experiment("mine")
    assert experiment_of(train(rows("late", 200), target="late", name="m")) == "mine"
    with mlflow.start_run() as run:
        first = train(rows("late", 200), target="late", name="m", seed=1)
        second = train(rows("late", 200), target="late", name="m", alpha=0.2)
        assert mlflow.active_run().info.run_id == first.run_id == run.info.run_id
    assert mlflow.get_parent_run(second.run_id).info.run_id == run.info.run_id
    assert second.model == "models:/m/3"


def test_bad_input_writes_nothing(store):
    cases = [
        ({"target": "lat"}, "Did you mean 'late'"),
        ({"drop": ["color"]}, "Did you mean 'colour'"),
        ({"drop": FEATURES}, "no column left"),
        ({"time": "late"}, "cannot also be"),
        ({"name": "a/b"}, "does not accept the name"),
        ({"alpha": 0.01}, "at least 99 calibration rows, and 15% of the 200 labelled rows is 30"),
        ({"alpha": 1.0}, "alpha"),
        ({"method": "knn"}, "method must be one of"),
        ({"score": "cqr"}, "lac, aps"),
        ({"task": "ranking"}, "task must be"),
        ({"positive": "2"}, "positive must be one of"),
        ({"class_weight": "heavy"}, "'balanced'"),
        ({"class_weight": "balanced", "task": "regression"}, "needs classes"),
        ({"seed": -1}, "seed must be"),
    ]
    for settings, message in cases:
        with pytest.raises(mc.InputError, match=message):
            train(rows("late", 200), **{"target": "late", "name": "m", **settings})
    with pytest.raises(mc.InputError, match="every label is missing"):
        train(rows("late", 0), target="late", name="m")
    assert [each.name for each in mlflow.search_experiments()] == ["Default"]
    assert mlflow.search_runs(["0"]).empty and not mlflow.search_registered_models()


def test_the_split_is_disjoint_and_stratified():
    strata = np.repeat([0, 1, 2], [899, 100, 1])
    parts = split_rows(strata, seed=3)
    assert sorted(np.concatenate(parts)) == list(range(1000))
    counts = np.array([np.bincount(strata[part], minlength=3) for part in parts])
    assert counts.sum(axis=1).tolist() == [700, 150, 150]
    assert counts[:, 1] == pytest.approx([70, 15, 15], abs=1)
    assert counts[:, 2].tolist() == [1, 0, 0]


def test_ids_are_told_from_quantities():
    rng = np.random.default_rng(0)
    prices = rng.choice(10**6, 500, replace=False).astype(float)
    assert is_id(pd.Series(rng.permutation(500) + 1000.0, name="number"))
    assert is_id(pd.Series(prices, name="customerId"))
    assert is_id(pd.Series(prices.astype(str), dtype="category"))
    assert not is_id(pd.Series(prices, name="paid"))
    assert not is_id(pd.Series(rng.normal(size=500), name="id"))


def test_only_a_column_that_fixes_the_target_is_a_giveaway():
    data = table(1000, seed=0)
    X = pd.DataFrame(
        {"x": data.x, "refund": np.where(data.late, 5.0, np.nan), "grade": data.grade.astype("category")}
    )
    notes = giveaway_notes(X, data.late.to_numpy(), regression=False)
    assert [note.split("'")[1] for note in notes] == ["refund"]
    notes = giveaway_notes(X.assign(cost=np.exp(data.minutes)), data.minutes.to_numpy(), regression=True)
    assert [note.split("'")[1] for note in notes] == ["cost"]


def test_a_column_far_from_zero_keeps_its_last_digits(store):
    last = np.arange(1200) % 60
    rows = pd.DataFrame({"x": 1_700_000_000 + last, "y": last + np.random.default_rng(0).normal(size=1200)})
    result = train(rows, target="y", name="m")
    assert result.report.metrics["scores/rmse"] < 1.2
    said = mc.load_model(result.model).predict(rows[:60])["prediction"]
    np.testing.assert_allclose(said, last[:60], atol=1.5)
    assert json.loads(mlflow.artifacts.load_text(f"{result.model}/base/details.json"))["format_version"] == 3
