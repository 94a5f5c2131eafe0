"""Each recipe's own shell command, run against a program that exits as told."""

import ast
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from mlflow_conformal.notify import variables

JOBS = Path(__file__).parents[2] / "jobs"


def cron():
    line = (JOBS / "crontab").read_text().splitlines()[-1]
    assert "%" not in line, "cron reads % as a newline"
    return ["sh", "-c", line.split(maxsplit=5)[5]]


def kubernetes():
    job = yaml.safe_load((JOBS / "kubernetes-cronjob.yaml").read_text())["spec"]["jobTemplate"]
    return job["spec"]["template"]["spec"]["containers"][0]["command"]


def airflow():
    command = re.search(r"^COMMAND = (.*)$", (JOBS / "airflow_dag.py").read_text(), re.MULTILINE)
    return ["bash", "-c", ast.literal_eval(command[1])]


def github():
    steps = yaml.safe_load((JOBS / "github-monitor.yml").read_text())["jobs"]["monitor"]["steps"]
    return ["bash", "-e", "-c", steps[-1]["run"]]


@pytest.mark.parametrize("recipe", [cron, kubernetes, airflow, github])
@pytest.mark.parametrize(("code", "succeeds"), [(0, True), (1, False), (2, False), (3, True)])
def test_a_firing_alert_is_not_a_failed_job(recipe, code, succeeds, tmp_path):
    program = tmp_path / "venv" / "bin" / "mlflow-conformal"
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\necho "$@" > arguments\nexit {code}\n')
    program.chmod(0o755)
    (tmp_path / "monitor.env").touch()
    environment = {"PATH": f"{program.parent}:{os.environ['PATH']}", "FOLDER": str(tmp_path)}
    done = subprocess.run(recipe(), cwd=tmp_path, env=environment, capture_output=True)
    assert (tmp_path / "arguments").read_text() == "run monitors.yaml\n"
    assert done.returncode == (0 if succeeds else code)


def test_the_workflow_sets_variables_that_the_channels_read():
    named = set(re.findall(r"MLFLOW_CONFORMAL_\w+", (JOBS / "github-monitor.yml").read_text()))
    assert named == {variables.SLACK_URL, variables.PAGERDUTY_KEY}
