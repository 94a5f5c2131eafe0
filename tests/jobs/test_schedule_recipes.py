"""Each recipe's own shell command, run against a program that exits as told."""

import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from mlflow_conformal.notify import senders

JOBS = Path(__file__).parents[2] / "jobs"
VALUE = "https://host/a b?c=1&d=$e"


def cron():
    line = (JOBS / "crontab").read_text().splitlines()[-1]
    assert "%" not in line, "cron reads % as a newline"
    return ["sh", "-c", line.split(maxsplit=5)[5]]


def kubernetes():
    job = yaml.safe_load((JOBS / "kubernetes-cronjob.yaml").read_text())["spec"]["jobTemplate"]
    return job["spec"]["template"]["spec"]["containers"][0]["command"]


def airflow():
    command = re.search(
        r'^COMMAND = """(.*?)"""', (JOBS / "airflow_dag.py").read_text(), re.MULTILINE | re.DOTALL
    )
    return ["bash", "-c", command[1]]


def github():
    steps = yaml.safe_load((JOBS / "github-monitor.yml").read_text())["jobs"]["monitor"]["steps"]
    return ["bash", "-e", "-c", steps[-1]["run"]]


def run(recipe, folder, code=0, **environment):
    program = folder / "venv" / "bin" / "mlflow-conformal"
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\necho "$@" > arguments\nenv > environment\nexit {code}\n')
    program.chmod(0o755)
    (folder / "monitor.env").write_text("".join(f"{name}='{VALUE}'\n" for name in example_variables()))
    environment |= {"PATH": f"{program.parent}:{os.environ['PATH']}", "FOLDER": str(folder)}
    environment["SETTINGS"] = str(folder / "monitor.env")
    return subprocess.run(recipe(), cwd=folder, env=environment, capture_output=True)


def example_variables():
    return dict(re.findall(r"^(\w+)='(.*)'$", (JOBS / "monitor.env").read_text(), re.MULTILINE))


@pytest.mark.parametrize("recipe", [cron, kubernetes, airflow, github])
@pytest.mark.parametrize(("code", "succeeds"), [(0, True), (1, False), (2, False), (3, True)])
def test_a_firing_alert_is_not_a_failed_job(recipe, code, succeeds, tmp_path):
    done = run(recipe, tmp_path, code)
    assert (tmp_path / "arguments").read_text() == "run monitors.yaml\n"
    assert done.returncode == (0 if succeeds else code)


@pytest.mark.parametrize("recipe", [cron, kubernetes, airflow, github])
def test_a_recipe_passes_every_variable_that_the_example_needs(recipe, tmp_path):
    example = (JOBS / "monitors.yaml").read_text()
    needed = {senders.SLACK_URL, senders.PAGERDUTY_KEY, *re.findall(r"env:(\w+)", example)}
    needed |= {
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "MLFLOW_TRACKING_URI",
        "MLFLOW_TRACKING_PASSWORD",
    }
    secrets = re.findall(r"(\w+): \$\{\{ secrets\.\1 }}", (JOBS / "github-monitor.yml").read_text())
    run(recipe, tmp_path, **dict.fromkeys(secrets if recipe is github else (), VALUE))
    passed = (tmp_path / "environment").read_text().splitlines()
    assert "WAREHOUSE_URL" in needed and [name for name in needed if f"{name}={VALUE}" not in passed] == []


@pytest.mark.parametrize(
    "file", ["crontab", "kubernetes-cronjob.yaml", "airflow_dag.py", "github-monitor.yml"]
)
def test_a_recipe_installs_the_extras_and_the_driver_that_the_example_needs(file):
    (line,) = re.findall(r"pip install (?:--no-cache-dir )?(.*)", (JOBS / file).read_text())
    package, *others = shlex.split(line)
    offered = tomllib.loads((JOBS.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    monitors = yaml.safe_load((JOBS / "monitors.yaml").read_text())["monitors"]
    needed = {extra for extra in offered for monitor in monitors if monitor.get(extra)}
    assert set(re.search(r"\[(.*)]", package)[1].split(",")) == needed
    assert others == [re.match(r"\w+\+(\w+)", example_variables()["WAREHOUSE_URL"])[1] + "-binary"]
