"""The copy of this package that a logged model carries: small, and enough to serve it."""

import ast
import os
import pickle
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal.flavor.environment import serving_code
from mlflow_conformal.training.train import fit_regressor
from tests.support.fitted import FEATURES, boosted, encoded, table

HELD = table(300, seed=1)
X = HELD[FEATURES]

# The package is made to consist of the copy alone. tests/flavor/test_serving.py uninstalls it for real.
WITH_THE_COPY_ALONE = """
import pickle, sys, types
from pathlib import Path
import mlflow.pyfunc

folders = list(map(Path, sys.argv[1:]))
package = sys.modules["mlflow_conformal"] = types.ModuleType("mlflow_conformal")
package.__path__ = [str(folders[0] / "code" / "mlflow_conformal")]
for folder in folders:
    served, rows = mlflow.pyfunc.load_model(folder), pickle.loads((folder / "rows").read_bytes())
    (folder / "said").write_bytes(pickle.dumps(served.predict(rows, params={"alpha": 0.2})))
"""


def records(frame):
    return frame.assign(set=frame.get("set", pd.Series([[]] * len(frame))).map(list)).to_dict("records")


def test_the_copy_defines_every_name_that_it_uses(tmp_path):
    mc.save_model(mc.calibrate(boosted("late"), X, HELD.late), tmp_path)
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821,F822"]
    assert subprocess.run([*check, tmp_path / "code"]).returncode == 0


def test_the_copy_is_at_most_half_of_what_it_once_was(tmp_path):
    mc.save_model(mc.calibrate(boosted("late"), X, HELD.late), tmp_path)
    lines = {path: len(path.read_text().splitlines()) for path in (tmp_path / "code").rglob("*.py")}
    assert sum(lines.values()) <= 14_967 // 2, sorted((each.name, size) for each, size in lines.items())


def test_only_these_functions_need_code_that_is_left_behind():
    """None of them may be one that a served model runs. Move such an import to the top of its module."""
    late = {
        f"{path.stem}.{function.name}"
        for path, text in serving_code().items()
        for function in ast.walk(ast.parse(text))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mlflow_conformal")
    }
    assert late == {
        "calibration.adapter",
        "calibration.rare_rows",
        "conformal._picture",
        "estimators.unpack",
        "scoring.table",
        # The copy has what this one imports.
        "loading.with_log",
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_copy_alone_serves_every_kind_of_model(tmp_path):
    signature = mlflow.models.infer_signature(X[["x"]])
    mlflow.pyfunc.save_model(
        tmp_path / "plain",
        python_model=lambda model_input: model_input["x"],
        signature=signature,
        pip_requirements=[],
    )
    outputs = pd.DataFrame({"probability": np.clip(0.2 + 0.6 * HELD.late + 0.1 * HELD.x, 0.01, 0.99)})
    multiclass = encoded(LogisticRegression(), "grade")
    models = [
        (boosted("late"), X, HELD.late, {"method": "kernel", "rule": "absolute_width", "limit": 0.6}),
        (boosted("late"), X, HELD.late, {"method": "localized", "recalibration": "venn_abers"}),
        (multiclass, X, HELD.grade, {"score": "raps", "recalibration": "temperature"}),
        (multiclass, X, HELD.grade, {"method": "mondrian", "by": "colour"}),
        (boosted("minutes"), X, HELD.minutes, {"score": "normalized"}),
        (fit_regressor(X[["x"]], HELD.minutes.to_numpy(), seed=0), X[["x"]], HELD.minutes, {}),
        (tmp_path / "plain", X[["x"]], HELD.minutes, {}),
        (None, outputs, HELD.late, {}),
    ]
    expected = {}
    for number, (base, rows, labels, settings) in enumerate(models):
        conformal, folder = mc.calibrate(base, rows, labels, **settings), tmp_path / str(number)
        mc.save_model(conformal, folder)
        (folder / "rows").write_bytes(pickle.dumps(rows))
        expected[folder] = conformal.predict(rows, alpha=0.2)
    logging = {**os.environ, "MLFLOW_CONFORMAL_LOG": str(tmp_path / "log")}
    subprocess.run([sys.executable, "-c", WITH_THE_COPY_ALONE, *expected], check=True, env=logging)
    for folder, predictions in expected.items():
        said = pickle.loads((folder / "said").read_bytes())
        pd.testing.assert_frame_equal(said.drop(columns="prediction_id"), predictions)
        logged = pd.read_parquet(
            tmp_path / "log" / f"served_by={mlflow.models.Model.load(folder).model_uuid}"
        )
        assert records(logged[said.columns]) == records(said)
