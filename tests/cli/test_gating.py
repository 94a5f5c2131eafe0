import json
import runpy
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from mlflow_conformal import InputError
from mlflow_conformal.cli import versions
from tests.support.registries import ROWS, gate_database, register, registry  # noqa: F401

JOB = Path(__file__).parents[2] / "jobs" / "gate.py"


@pytest.fixture
def run(registry):  # noqa: F811
    ROWS.to_csv("rows.csv")
    ROWS[:60].to_csv("few.csv")
    app = typer.Typer()
    app.command()(versions.gate)
    app.command()(versions.rollback)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_exit_codes_json_and_rollback(run):
    model = register("good", "worse")
    for version, arguments, code, ruling, promoted in [
        (1, ["few.csv"], 4, "insufficient", False),
        (1, ["rows.csv", "--dry-run"], 0, "pass", False),
        (1, ["rows.csv"], 0, "pass", True),
        (2, ["rows.csv"], 3, "fail", False),
        (2, ["rows.csv", "--override", "Feature b is gone"], 0, "fail", True),
    ]:
        result = run("gate", model.uri(version), *arguments, "--json")
        document = json.loads(result.stdout)
        assert (result.exit_code, document["decision"], document["promoted"]) == (code, ruling, promoted)
        assert document["model"] == model.uri(version)
        assert "coverage" in [check["name"] for check in document["checks"]]
        assert all({"name", "decision", "message"} <= check.keys() for check in document["checks"])
    assert f"{model.uri(1)} holds the alias champion again" in run("rollback", model.name).stdout
    assert json.loads(run("rollback", model.name, "--to", "1", "--json").stdout)["repeated"]


def test_the_table_and_the_summary(run):
    model = register("good")
    Path("summary.md").write_text("An earlier step.\n")
    ROWS[:60].assign(region="<b>a|b</b>").to_csv("few.csv")
    result = run("gate", model.uri(1), "few.csv", "--segment", "region", "--markdown", "summary.md")
    assert "About 790 labelled rows are needed." in result.stdout and "low end >= 87.0%" in result.stdout
    assert "has too little evidence. The alias champion did not move." in result.stdout
    summary = Path("summary.md").read_text()
    assert summary.startswith("An earlier step.\n") and "<b>" not in summary
    assert {line.count("|") for line in summary.splitlines() if line.startswith("|")} == {6}


def test_flags_win_over_the_file_and_absent_flags_do_not(run):
    model = register("good")
    Path("gate.yaml").write_text("max_width: 1\nsegment: [region]\ncompare: false\n")
    flags = ["--policy", "gate.yaml", "--max-width", "9", "--dry-run", "--json"]
    policy = json.loads(run("gate", model.uri(1), "rows.csv", *flags).stdout)["policy"]
    assert (policy["max_width"], policy["segment"], policy["compare"]) == (9, ["region"], False)


def test_a_summary_that_cannot_be_written_stops_the_gate_first(run):
    model = register("good")
    with pytest.raises(InputError, match="--markdown"):
        run("gate", model.uri(1), "rows.csv", "--markdown", "absent/summary.md")
    assert model.holder is None


def test_the_job_script(run, monkeypatch):
    model = register("good")
    for data, code, holder in [("few.csv", 4, None), ("rows.csv", 0, "1")]:
        monkeypatch.setattr(sys, "argv", ["gate.py", model.uri(1), data])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(JOB), run_name="__main__")
        assert (stopped.value.code, model.holder) == (code, holder)
