"""The commands print their own words and no library's. One process runs them all, to load MLflow once."""

import json
import os
import subprocess
import sys
import uuid
from importlib.util import find_spec

import pytest

from tests.support.monitored import rows

pytestmark = pytest.mark.slow

DRIVER = """
import json, logging, sys, warnings
from mlflow_conformal.cli import console
from mlflow_conformal.cli.app import main

# A slow machine would print our own lines on progress.
console._SECONDS_BETWEEN_PIPED_UPDATES = float("inf")
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ending:
        print(f"\\0{ending.code}\\0", end="", flush=True)
    logging.getLogger("urllib3.connectionpool").warning("Retrying")
    logging.getLogger("matplotlib.font_manager").warning("Building the font cache")
    warnings.warn("A library will change", FutureWarning)
"""


@pytest.mark.parametrize("where", ["new_store", "server"])
def test_no_library_speaks(where, request, tmp_path):
    name, variables = f"m{uuid.uuid4().hex[:8]}", dict(os.environ)
    if where == "server":
        variables["MLFLOW_TRACKING_URI"] = request.getfixturevalue("server")
    variables.pop("MLFLOW_LOGGING_LEVEL", None)
    for seed, file in enumerate(("fit.csv", "recent.csv", "later.csv")):
        rows(2, first=2 * seed, each=1500, task="binary").drop(columns="id").to_csv(
            tmp_path / file, index=False
        )
    drift = ["--drift"] if where == "new_store" and find_spec("evidently") else []
    commands = [
        ["train", "fit.csv", "--target", "y", "--name", name, "--time", "ts"],
        ["calibrate", f"models:/{name}/1", "recent.csv"],
        ["gate", f"models:/{name}/1", "later.csv", "--override", "First"],
        ["gate", f"models:/{name}/2", "later.csv", "--override", "Second"],
        ["predict", f"models:/{name}/2", "later.csv", "--output", "out.csv"],
        [
            "monitor",
            f"models:/{name}@champion",
            "later.csv",
            "--time",
            "ts",
            *drift,
        ],
        ["rollback", name],
        ["status", name],
    ]
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, json.dumps([[*each, "--json"] for each in commands])],
        cwd=tmp_path,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    *parts, rest = done.stdout.split("\0")
    assert (len(parts), rest) == (2 * len(commands), "")
    for printed, code in zip(parts[::2], parts[1::2], strict=True):
        assert code in "034" and "error" not in json.loads(printed)
