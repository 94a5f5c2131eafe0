"""A snapshot of all that programs rely on. It may grow, and loses only what the changelog explains."""

import dataclasses
import inspect
import json
import os
import re
from pathlib import Path
from typing import get_args

import pytest
import typer

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.alerts import AlertKind, Severity
from mlflow_conformal.cli.app import app
from mlflow_conformal.gating.checks import Check
from mlflow_conformal.gating.moves import Rollback
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.series.state import Status, Window, WindowState
from mlflow_conformal.stats.metrics.margins import Ruling
from mlflow_conformal.training.registering import TrainResult
from mlflow_conformal.validation import parse_keywords
from tests.formats.removals import unexplained
from tests.support.monitored import command, conformal, rows

SNAPSHOT = Path(__file__).with_name("interface.txt")
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
COMMANDS = typer.main.get_command(app).commands
METRICS = sorted(
    each
    for name, value in vars(names).items()
    if name.isupper()
    for each in (value.values() if isinstance(value, dict) else [value])
    if isinstance(each, str) and re.fullmatch(r"\w+/\w+", each)
)
RESULTS = {
    **{kind.__name__: kind for kind in (mc.Alert, mc.Notice, mc.MonitorResult, mc.Decision)},
    "MonitorResult.windows[]": Window,
    "Decision.checks[]": Check,
    "recalibrate()": TrainResult,
    "rollback()": Rollback,
}
MODEL_ATTRIBUTES = ("task", "alpha", "method", "score", "classes", "target", "base")
REPORT_ATTRIBUTES = ("metrics", "verdict", "notes", "to_dict")
WORDS = {"kind": AlertKind, "severity": Severity, "state": WindowState, "status": Status, "decision": Ruling}
# Their keys are the user's names, or metrics, which are pinned apart.
OPEN_MAPPINGS = {"metrics", "class", "segment", "width", "set_size"}


def signature(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{position}{default})"


def python_names():
    for module, prefix in ((mc, ""), (mc.stats, "stats."), (mc.plots, "plots.")):
        for name in module.__all__:
            yield prefix + name
            if inspect.isfunction(value := getattr(module, name)):
                yield from signature(prefix + name, value)
    yield from signature("ConformalModel.predict", mc.ConformalModel.predict)
    yield from signature("Report.reliability", mc.Report.reliability)
    for name, kind in RESULTS.items():
        members = {*dir(kind), *(each.name for each in dataclasses.fields(kind))}
        yield from (f"{name}.{each}" for each in members if not each.startswith("_"))
    model = conformal()
    for value, documented in (
        (model, MODEL_ATTRIBUTES),
        (mc.evaluate(model, rows(1), rows(1).y), REPORT_ATTRIBUTES),
    ):
        yield from (f"{type(value).__name__}.{each}" for each in documented if hasattr(value, each))


def values():
    """The columns of ``predict``, and the words that programs compare a field with."""
    for task in ("binary", "multiclass", "regression"):
        yield from (f"column {task} {name}" for name in conformal(task).predict(rows(1)))
    for field, kind in WORDS.items():
        yield from (f"value {field} {word}" for word in get_args(kind))


def flags():
    for name, each in COMMANDS.items():
        yield f"command {name}"
        for parameter in each.params:
            yield from (f"command {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def paths(prefix, value):
    if isinstance(value, list):
        for each in value:
            yield from paths(f"{prefix}[]", each)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{prefix}.{key}"
            if key not in OPEN_MAPPINGS:
                yield from paths(f"{prefix}.{key}", each)


def json_fields(capsys):
    for seed, (name, noise) in enumerate({"train": 1, "holdout": 1, "fresh": 2, "recent": 2}.items()):
        rows(4 if name == "fresh" else 25, noise=noise, seed=seed).drop(columns="id").to_csv(
            f"{name}.csv", index=False
        )
    Path("monitors.yaml").write_text("monitors: [{model: 'models:/absent/1', data: fresh.csv}]")
    for line in (
        "train train.csv --target y --name m --time ts",
        "predict models:/m/1 fresh.csv --output out.csv",
        "gate models:/m/1 holdout.csv --override drill",
        "monitor models:/m/1 fresh.csv --time ts --segment region",
        "calibrate models:/m/1 recent.csv",
        "gate models:/m/2 fresh.csv --override drill",
        "rollback m",
        "status",
        "run monitors.yaml",
    ):
        yield from paths(f"json {line.split()[0]}", json.loads(command(capsys, *line.split(), "--json")[1]))
    alert = mc.Alert("id", "coverage_under", "warning", "firing", "", "")
    yield from paths("json webhook", mc.Notice(alert, "", "", "").to_dict())


def stored_names():
    yield from (f"metric {name}" for name in METRICS)
    for keyed in (names.class_coverage, names.drift_score, names.missing_change):
        yield f"metric {keyed('a b')}"
    yield f"metric {names.segment_coverage('a', 'b')}"
    artifacts = (names.REPORT_PAGE, names.ALERTS_FILE, names.DECISION_FILE, names.DECISION_PAGE)
    pictures = (
        names.COVERAGE_PICTURE,
        names.RELIABILITY_PICTURE,
        names.reliability_file(7),
        names.drift_page(7),
    )
    yield from (f"artifact {name}" for name in (*artifacts, *pictures))
    yield from (f"tag {value}" for name, value in vars(names).items() if name.startswith("TAG_"))


def test_the_changelog_explains_each_removal_and_the_snapshot_is_current(store, capsys):
    now = {*python_names(), *values(), *flags(), *json_fields(capsys), *stored_names()}
    pinned = set(SNAPSHOT.read_text().splitlines())
    assert unexplained(pinned - now, CHANGELOG) == [], (
        "Name each, and its function or command, as code in one entry of the newest release in CHANGELOG.md."
    )
    if os.environ.get("UPDATE_INTERFACE"):
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(now)))
    else:
        assert sorted(now ^ pinned) == [], "Run this test with UPDATE_INTERFACE=1."


@pytest.mark.parametrize(
    ("removed", "entry", "near_miss"),
    [
        (["command monitor --alarm"], "Drop `--alarm` from `monitor`.", "Drop `monitor --false-alarm`."),
        (["monitor(alarm = 'calm')"], "Drop `mc.monitor(alarm=)`.", "`monitor` has one alarm."),
        (["stats.coverage_alarm(alarm = 'strict')"], "`coverage_alarm` has no `alarm`.", "`coverage_alarm`"),
        (["command ui", "command ui --port"], "`mlflow-conformal ui` is gone.", "`--port` is gone."),
        (["retire", "retire(name at 0)"], "`mc.retire` is gone.", "`retired` is gone."),
        (["json status.monitors[].age"], "`status --json` has no `age`.", "`status` changed.\n- No `age`."),
        (["MonitorResult.windows[].end"], "`MonitorResult` has no `end`.", "`Alert` has no `end`."),
        (["value state over"], "No `state` is `over`.", "No `status` is `over`."),
        (["metric width/mean"], "`width/mean` is gone.", "`width/mean_change` is gone."),
    ],
)
def test_a_removal_needs_one_unreleased_entry_that_names_it(removed, entry, near_miss):
    changelog = "# Changelog\n\n## Unreleased\n\n- {}\n\n## Earlier\n\n- {}\n".format
    assert unexplained(removed, changelog(entry, "")) == []
    assert unexplained(removed, changelog(near_miss, entry)) == removed[:1]


def test_no_line_of_the_snapshot_can_leave_unexplained():
    changelog = "# Changelog\n\n## Unreleased\n\n- Use `something` else.\n"
    assert [line for line in SNAPSHOT.read_text().splitlines() if not unexplained([line], changelog)] == []


def test_monitor_has_one_set_of_defaults_in_python_flags_and_yaml():
    keywords = {name: each.default for name, each in inspect.signature(mc.monitor).parameters.items()}
    assert parse_keywords(MonitorOptions, keywords) == MonitorOptions()
    flags = {each.name: each.default for each in COMMANDS["monitor"].params}
    assert parse_keywords(MonitorOptions, flags) == MonitorOptions()
    assert set(keywords) - {"on_alert", "progress"} == set(flags) - {"json", "timeout"}


@pytest.mark.parametrize(
    ("name", "function"), [("gate", "gate"), ("calibrate", "recalibrate"), ("rollback", "rollback")]
)
def test_a_commands_flags_are_its_functions_keywords(name, function):
    options = {each.name for each in COMMANDS[name].params} - {"json", "markdown", "timeout"}
    assert options == set(inspect.signature(getattr(mc, function)).parameters) - {"progress"}
