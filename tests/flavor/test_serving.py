"""MLflow's own server and Spark UDF, in an environment that holds only the model's requirements."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import requests
from packaging.requirements import Requirement

import mlflow_conformal as mc
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import publish_thresholds
from tests.support.components import free_port
from tests.support.fitted import FEATURES, boosted, table
from tests.support.stores import running_server, using_store, wait_until_healthy
from tests.support.waiting import eventually

pytest_plugins = ["tests.support.spark"]
pytestmark = pytest.mark.slow

FRESH = table(40, seed=2)[FEATURES]


@pytest.fixture(scope="module")
def conformal():
    held = table(400, seed=1)
    labels = held.late.map({0: "on time", 1: "late"})
    settings = {"method": "kernel", "recalibration": "venn_abers", "rule": "absolute_width", "limit": 0.6}
    return mc.calibrate(boosted("late"), held[FEATURES], labels, classes=["on time", "late"], **settings)


@pytest.fixture(scope="module")
def saved(conformal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    mc.save_model(conformal, folder)
    return folder


def with_dependencies(requirements):
    found, waiting = {}, [Requirement(line) for line in requirements]
    while waiting:
        with contextlib.suppress(metadata.PackageNotFoundError):
            package = metadata.distribution(waiting.pop().name)
            if package.name not in found:
                found[package.name] = package
                needs = map(Requirement, package.requires or ())
                waiting += [each for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture(scope="module")
def bare_python(saved, tmp_path_factory):
    """A virtual environment with links to the installed packages that requirements.txt leads to."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for package in with_dependencies((saved / "requirements.txt").read_text().split()):
        for top in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):
                (site / top).symlink_to(package.locate_file(top))
    python, uvicorn = folder / "bin" / "python", folder / "bin" / "uvicorn"
    uvicorn.write_text(f'#!/bin/sh\nexec "{python}" -m uvicorn "$@"\n')
    uvicorn.chmod(0o755)
    attempt = subprocess.run(
        [python, "-c", "import mlflow_conformal"], capture_output=True, text=True, cwd=folder
    )
    assert "No module named 'mlflow_conformal'" in attempt.stderr
    return python


@contextlib.contextmanager
def serving(model, bare_python):
    port = free_port()
    command = [bare_python, "-m", "mlflow", "models", "serve", "-m", model, "--env-manager", "local"]
    environment = {**os.environ, "PATH": f"{bare_python.parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env=environment,
        cwd=bare_python.parent,
        start_new_session=True,
    )
    try:
        yield wait_until_healthy(f"http://127.0.0.1:{port}", process) + "/invocations"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def invocations(saved, bare_python):
    with serving(saved, bare_python) as url:
        yield url


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def strict(response):
    assert response.ok, response.text
    return json.loads(response.text, parse_constant=pytest.fail)["predictions"]


def test_the_server_gives_the_columns_of_predict(conformal, invocations):
    assert FRESH["count"].hasnans
    expected, rows = records(conformal.predict(FRESH)), records(FRESH)
    split = {"columns": FEATURES, "data": [list(row.values()) for row in rows]}
    for body in (
        {"dataframe_records": rows},
        {"dataframe_split": split},
        {"inputs": rows},
        {"instances": rows},
        {"inputs": {name: [row[name] for row in rows] for name in FEATURES}},
    ):
        assert strict(requests.post(invocations, json=body, timeout=60)) == expected


def test_the_server_takes_alpha_with_each_request(conformal, invocations):
    def ask(alpha):
        return requests.post(
            invocations, json={"dataframe_records": records(FRESH), "params": {"alpha": alpha}}, timeout=60
        )

    assert strict(ask(0.4)) == records(conformal.predict(FRESH, alpha=0.4)) != strict(ask(0.1))
    refused = ask(1.5)
    assert refused.status_code == 400
    assert "between 0 and 1" in refused.json()["message"]


def test_the_server_takes_up_a_new_threshold_and_outlives_the_registry(
    bare_python, empty_database, tmp_path, monkeypatch
):
    held = table(400, seed=1)
    model, june = mc.calibrate(boosted("late"), held[FEATURES], held.late), datetime(2025, 6, 1, tzinfo=UTC)
    monkeypatch.setenv("MLFLOW_CONFORMAL_REFRESH_SECONDS", "0.2")

    def ask(**params):
        body = {"dataframe_records": records(FRESH), "params": params}
        return strict(requests.post(url, json=body, timeout=20))

    def publish(value, sequence):
        publish_thresholds(resolve("models:/late/1"), (Threshold(june, (value,)),), sequence)

    with contextlib.ExitStack() as model_server:
        backend = f"sqlite:///{shutil.copy(empty_database, tmp_path)}"
        with running_server(backend, tmp_path) as registry, using_store(registry):
            mlflow.set_experiment("through the server")
            mc.log_model(model, registered_model_name="late")
            publish(0.25, 1)
            url = model_server.enter_context(serving("models:/late/1", bare_python))
            assert ask() == records(model.predict(FRESH))
            eventually(lambda: ask(adapt=True)[0]["threshold"] == 0.25)
            publish(0.125, 2)
            eventually(lambda: ask(adapt=True)[0]["threshold"] == 0.125)
            last = ask(adapt=True)
        assert {row["threshold_since"] for row in last} == {june.isoformat()}
        assert [row["lower"] for row in last] == [max(row["probability"] - 0.125, 0) for row in last]
        for _ in range(10):
            time.sleep(0.2)
            assert ask(adapt=True) == last


def test_spark_udf_gives_the_columns_of_predict(conformal, saved, bare_python, spark, monkeypatch, store):
    monkeypatch.setattr(spark.sparkContext, "pythonExec", str(bare_python))
    rows = spark.createDataFrame(
        records(FRESH), "x double, count long, colour string, member boolean"
    ).coalesce(1)
    udf = mlflow.pyfunc.spark_udf(spark, str(saved), params={"alpha": 0.2})
    answers = [row[0].asDict() for row in rows.select(udf()).collect()]
    pd.testing.assert_frame_equal(
        pd.DataFrame(answers), conformal.predict(FRESH, alpha=0.2), check_dtype=False
    )


def test_an_installed_package_wins_over_the_bundled_copy_and_imports_little(saved):
    script = (
        "import json, sys, mlflow.pyfunc; mlflow.pyfunc.load_model(sys.argv[1]);"
        "print(json.dumps([sys.modules['mlflow_conformal.flavor'].__file__, list(sys.modules)]))"
    )
    output = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, check=True).stdout
    home, modules = json.loads(output)
    assert Path(home).parents[1] == Path(mc.__file__).parent
    unwanted = {
        "skops",
        "lightgbm",
        "matplotlib",
        "evidently",
        "mlflow_conformal.sources",
        "mlflow_conformal.store",
    }
    assert not unwanted & set(modules)
