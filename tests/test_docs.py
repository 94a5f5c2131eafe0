"""The docs' examples give the output that they show, and what they name or link to exists."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import typer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal.cli.app import app
from mlflow_conformal.gating.checks import read_policy
from mlflow_conformal.monitoring.schedule import load_monitors
from scripts import reference
from tests.support.monitored import FEATURES, command, register, rows

ROOT = Path(__file__).parents[1]
README, DOCS, PACKAGE = ROOT / "README.md", ROOT / "docs", ROOT / "monitor" / "mlflow_conformal"
MANUAL = [README, *sorted(DOCS.rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


def commands_in(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mlflow-conformal ")]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in sorted(DOCS.glob("*.md")) if blocks(page, "python")])
def test_a_pages_python_prints_the_text_that_follows_it(page, store):
    assert re.search(r"^\s*(assert |print\()", "".join(blocks(page, "python")), re.MULTILINE)
    namespace = {"__name__": "example"}
    for code, shown in re.findall(
        r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text(page), re.S | re.M
    ):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), namespace)
        assert printed.getvalue() == shown, f"{page.name} must show the output of:\n{code}"


@pytest.mark.quick
def test_the_readme_goes_from_a_served_model_to_an_alert(store, capsys, monkeypatch):
    fit, fresh = rows(10, task="binary", seed=1), rows(10, task="binary", noise=2, seed=3)
    model = LogisticRegression().fit(fit[FEATURES], fit["y"])
    mlflow.sklearn.log_model(model, name="model", registered_model_name="churn", pip_requirements=[])
    rows(20, task="binary", seed=2).rename(columns={"y": "churned"}).to_csv("held_out.csv")
    wrap, monitor = commands_in(README)
    assert command(capsys, *wrap)[0] == 0

    # The pyfunc that the server would load. The guide's test starts a real server.
    variable, log, uri = re.search(r"^(\w+)=(\S+) mlflow models serve -m (\S+)", text(README), re.M).groups()
    monkeypatch.setenv(variable, log)
    served = mlflow.pyfunc.load_model(uri)
    served.predict(fresh[FEATURES]).assign(churned=fresh["y"])[["prediction_id", "churned"]].to_csv(
        "outcomes.csv"
    )
    assert served.get_raw_model().flush()

    tomorrow = pd.Timestamp.now("UTC") + pd.Timedelta(days=1)
    assert command(capsys, *monitor, "--as-of", tomorrow.isoformat())[0] == 3


@each([page for page in MANUAL if commands_in(page)])
def test_each_command_can_be_parsed(page):
    for name, *arguments in commands_in(page):
        assert COMMANDS[name].make_context(name, arguments).args == []


@each([page for page in MANUAL if page.name != "measurements.md"])
def test_each_flag_in_the_prose_exists(page):
    parameters = [parameter for one in COMMANDS.values() for parameter in one.params]
    flags = {flag for one in parameters for flag in (*one.opts, *one.secondary_opts)}
    assert set(re.findall(r"`(--[\w-]+)", text(page))) <= flags


def test_the_yaml_files_are_valid(tmp_path):
    (path := tmp_path / "file.yaml").write_text(blocks(DOCS / "operating.md", "yaml")[0])
    assert [entry.options.windows.time for entry in load_monitors(path)] == ["served_at"] * 2
    path.write_text(blocks(DOCS / "gate.md", "yaml")[0])
    assert read_policy(path, {}).max_width == 40


@pytest.mark.quick
def test_the_monitor_script_exits_3_and_announces_an_alert(store, monkeypatch, capsys):
    pd.concat([rows(2), rows(2, first=2, noise=2)]).to_csv("fresh.csv")
    monkeypatch.setattr(sys, "argv", ["monitor.py", register(), "fresh.csv", "ts"])
    with pytest.raises(SystemExit, match="3"):
        runpy.run_path(str(ROOT / "jobs" / "monitor.py"), run_name="__main__")
    assert "firing: m v1: coverage is" in capsys.readouterr().out


def test_the_reference_is_current():
    assert text(reference.PAGE) == reference.reference(), "Run python -m scripts.reference."


def test_the_docstrings_examples_run(store):
    fit, held, later = (rows(20, task="binary", seed=seed) for seed in range(3))
    model = RandomForestClassifier(10, min_samples_leaf=50, random_state=0).fit(fit[FEATURES], fit["y"])
    given = {"mc": mc, "model": model, "X_cal": held[FEATURES], "y_cal": held["y"]}
    given |= {"X": later[FEATURES], "y": later["y"]}
    for seed, name in enumerate(["recent", "holdout", "fresh"], 3):
        rows(20, task="binary", seed=seed).to_csv(f"{name}.csv")
    public = {name: getattr(module, name) for module in (mc, mc.plots) for name in module.__all__}
    public["predict"] = mc.ConformalModel.predict
    examples = {name: reference.split_docstring(value)[2] for name, value in public.items()}

    def run(*names):
        # A doctest is run by pytest itself.
        for code in (examples.pop(name) for name in names):
            exec("" if code.startswith(">>>") else code, given)

    run("calibrate", "log_model")
    assert mc.gate("models:/churn/1", "holdout.csv").promoted
    run("recalibrate", "gate", "monitor", "history", "rollback")
    assert (given["new_version"], given["promoted"], given["status"]) == ("models:/churn/2", True, "ok")
    run(*examples)


def test_the_reference_refuses_an_undocumented_argument_or_metric(monkeypatch):
    with pytest.raises(ValueError, match=r"differ in \['page'\]"):
        reference.function_section("text", text)
    monkeypatch.setattr(reference.names, "NEW", "rows/new", raising=False)
    with pytest.raises(ValueError, match="rows/new"):
        reference.reference()


def test_the_architecture_names_modules_and_folders_that_exist():
    paths = re.findall(r"`([a-z_/]+(?:\.py|/))`", text(DOCS / "architecture.md"))
    assert paths
    assert [path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())] == []


def test_each_page_that_the_code_names_exists():
    files = [path for folder in ("monitor", "scripts", "tests") for path in (ROOT / folder).rglob("*.py")]
    files += [path for path in (ROOT / "jobs").iterdir() if path.is_file()]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", text(path))}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


@each([*MANUAL, ROOT / "CHANGELOG.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text(page), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert links
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
