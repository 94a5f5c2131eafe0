import io
import json
from datetime import UTC, datetime

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import mlflow_conformal as mc
from mlflow_conformal.cli import versions
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import publish_thresholds
from tests.support.fitted import FEATURES, boosted, table

app = typer.Typer()
for command in (versions.train, versions.calibrate, versions.predict):
    app.command()(command)

FRESH = table(200, seed=2).assign(id=[str(9007199254740993 + row) for row in range(200)])


def run(line):
    return CliRunner().invoke(app, line, catch_exceptions=False).stdout


@pytest.fixture
def model(store):
    """A registered binary model that keeps a rule, and fresh.csv in the working directory."""
    held = table(300, seed=1)
    conformal = mc.calibrate(boosted("late"), held, held.late, alpha=0.3, rule="absolute_width", limit=0.6)
    mc.log_model(conformal, registered_model_name="m")
    FRESH.to_csv("fresh.csv", index=False)
    return conformal


def test_every_flag_has_help():
    flags = [each for command in typer.main.get_command(app).commands.values() for each in command.params]
    assert "alpha" in [each.name for each in flags]
    assert [each.name for each in flags if not each.help] == []


def test_train_prints_coverage_by_class_and_what_recalibration_changed(store):
    table(600, seed=0).to_csv("rows.csv", index=False)
    lines = run(
        "train rows.csv --target grade --name m --drop late --drop minutes --recalibration platt"
    ).splitlines()
    assert lines[:2] == ["Registered models:/m/1 (multiclass).", "On 90 test rows, with a target of 90%:"]
    assert {line.split()[1] for line in lines if line.startswith("class ")} == {"low", "mid", "high"}
    assert [line.split()[1] for line in lines if line.startswith(("before", "after"))] == ["none", "platt"]
    assert list(mc.load_model("models:/m/1").spec.inputs) == FEATURES


def test_calibrate_prints_one_json_document_and_says_when_nothing_is_new(model):
    printed = json.loads(run("calibrate models:/m/1 fresh.csv --json"), parse_constant=pytest.fail)
    assert (printed["model"], printed["source"], printed["created"]) == ("models:/m/2", "models:/m/1", True)
    assert (printed["alpha"], printed["n_calibration"]) == (0.3, 200)
    assert run("calibrate models:/m/1 fresh.csv").startswith(
        "These rows and settings have already made models:/m/2"
    )


def test_predict_writes_the_same_rows_in_every_form(model):
    expected = model.predict(FRESH, alpha=0.2)
    line = "predict models:/m/1 fresh.csv --alpha 0.2 --keep ID --keep count"
    assert run(f"{line} --output out.parquet") == "Wrote 200 predictions to out.parquet.\n"
    as_csv = pd.read_csv(io.StringIO(run(line)), dtype={"id": str}, converters={"set": json.loads})
    as_json = pd.DataFrame(json.loads(run(f"{line} --json"), parse_constant=pytest.fail)["predictions"])
    for written in (pd.read_parquet("out.parquet"), as_csv, as_json):
        assert written.pop("id").tolist() == FRESH.id.tolist()
        assert written.pop("count").astype("Int64").equals(FRESH["count"])
        pd.testing.assert_frame_equal(written.assign(set=written.set.map(list)), expected, check_dtype=False)


def test_predict_takes_up_the_published_threshold_only_when_asked(model):
    june = datetime(2025, 6, 1, tzinfo=UTC)
    publish_thresholds(resolve("models:/m/1"), (Threshold(june, (0.125,)),), 1)
    line = "predict models:/m/1 fresh.csv"
    run(f"{line} --adapt --output out.parquet")
    as_json = pd.DataFrame(json.loads(run(f"{line} --adapt --json"))["predictions"])
    for found in (pd.read_parquet("out.parquet"), pd.read_csv(io.StringIO(run(f"{line} --adapt"))), as_json):
        assert found.lower.tolist() == pytest.approx((found.probability - 0.125).clip(0).tolist())
        assert (found.threshold == 0.125).all() and (pd.to_datetime(found.threshold_since) == june).all()
    assert list(pd.read_csv(io.StringIO(run(line)))) == list(model.predict(FRESH))
    with pytest.raises(mc.InputError, match="own alpha, got --alpha"):
        run(f"{line} --adapt --alpha 0.3")


def test_predict_lets_flags_replace_parts_of_the_stored_rule(model):
    def marked(flags):
        return pd.read_csv(io.StringIO(run(f"predict models:/m/1 fresh.csv {flags}"))).reliable.tolist()

    predictions = model.predict(FRESH)
    likely = mc.reliable(predictions, rule="absolute_width", limit=0.6, min_probability=0.5)
    relative = mc.reliable(predictions, rule="relative_bounds", limit=0.6)
    assert marked("--min-probability 0.5") == likely.tolist() != predictions.reliable.tolist()
    assert marked("--rule relative_bounds") == relative.tolist()


def test_predict_counts_unseen_categories_apart_from_its_output(model):
    FRESH.head(3).assign(colour=["red", "teal", None]).to_csv("new.csv", index=False)
    result = CliRunner().invoke(app, "predict models:/m/1 new.csv")
    assert result.stderr.startswith("Note: 1 row has a category unseen at calibration")
    assert len(result.stdout.splitlines()) == 4


def test_predict_leaves_no_file_after_a_bad_value(model, tmp_path):
    FRESH.astype({"x": object}).assign(x=[*FRESH.x[:199], "tall"], width=1).to_csv("bad.csv", index=False)
    with pytest.raises(mc.InputError, match="row 200, column 'x'"):
        run("predict models:/m/1 bad.csv --output out.csv")
    FRESH.assign(width=1).to_csv("wide.csv", index=False)
    with pytest.raises(mc.InputError, match="keep cannot name"):
        run("predict models:/m/1 wide.csv --keep width --output out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_predict_does_not_replace_its_input(model):
    with pytest.raises(mc.InputError, match="must not replace the input"):
        run("predict models:/m/1 fresh.csv --output ./fresh.csv")
    assert len(pd.read_csv("fresh.csv").columns) == len(FRESH.columns)
