"""What the samples of all formats share: their rows, and how a store is exported and put back."""

import contextlib
import json
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost

import mlflow_conformal as mc

ROOT = "{ROOT}"
FEATURES = ["x", "shop"]
TABLES = [
    "experiments",
    "experiment_tags",
    "runs",
    "params",
    "tags",
    "metrics",
    "latest_metrics",
    "logged_models",
    "logged_model_tags",
    "registered_models",
    "registered_model_aliases",
    "model_versions",
    "model_version_tags",
]


def rows(first, count, task="regression", noise=1.0):
    """Rows from a formula, 40 a day, since a random generator's stream may change between releases."""
    at = np.arange(first, first + count)
    x, error = (at * 0.6180339887 % 1) * 4 - 2, (at * 0.4142135624 % 1) * 2 - 1
    value = x + noise * error * (1 + abs(x))
    labels = {"binary": (value > 0).astype(int), "multiclass": np.digitize(value, [-1, 1])}
    return pd.DataFrame(
        {
            "ts": pd.Timestamp("2025-01-06", tz="UTC") + pd.to_timedelta(at * 36, "min"),
            "x": x,
            "shop": pd.Categorical.from_codes(at % 2, ["north", "south"]),
            "y": labels.get(task, value),
        }
    )


def base_model(task):
    options = {"n_estimators": 3, "max_depth": 2, "learning_rate": 0.7, "enable_categorical": True}
    if task == "quantiles":
        options |= {"objective": "reg:quantileerror", "quantile_alpha": [0.05, 0.5, 0.95]}
    kind = xgboost.XGBClassifier if task in ("binary", "multiclass") else xgboost.XGBRegressor
    fit = rows(0, 300, task)
    return kind(**options).fit(fit[FEATURES], fit["y"])


def _export_store(source, folder):
    """Write the database as plain rows, which fit any later schema, with its location left open."""
    with contextlib.closing(sqlite3.connect(source / "mlflow.db")) as database:
        database.row_factory = sqlite3.Row
        tables = {
            table: [dict(row) for row in database.execute(f"SELECT * FROM {table}")] for table in TABLES
        }
    tables["experiments"] = tables["experiments"][1:]
    for table, key in (("tags", "key"), ("logged_model_tags", "tag_key")):
        tables[table] = [row for row in tables[table] if not row[key].startswith("mlflow.source")]
    shutil.copytree(
        source / "artifacts", folder / "artifacts", ignore=shutil.ignore_patterns("*.png", "*.svg", "*.html")
    )
    if (source / "ledger").exists():
        shutil.copytree(source / "ledger", folder / "ledger")
    lines = (f"{json.dumps([table, row])}\n" for table, found in tables.items() for row in found)
    (folder / "rows.jsonl").write_text("".join(lines).replace(str(source), ROOT))
    for described in folder.rglob("MLmodel"):
        described.write_text(described.read_text().replace(str(source), ROOT))


def restore_store(folder, uri):
    """Put a sample into an empty SQLite store, with its artifacts and any ledger beside it."""
    path = Path(uri.removeprefix("sqlite:///"))
    shutil.copytree(folder, path.parent, ignore=shutil.ignore_patterns("rows.jsonl"), dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for line in (folder / "rows.jsonl").read_text().replace(ROOT, str(path.parent)).splitlines():
            table, row = json.loads(line)
            columns = [each[1] for each in database.execute(f"PRAGMA table_info({table})") if each[1] in row]
            statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            database.execute(statement, [row[column] for column in columns])


def save_with_predictions(model, folder, inputs):
    mc.save_model(model, folder)
    (folder / "predictions.json").write_text(json.dumps(model.predict(inputs).to_dict("list")) + "\n")


def assert_predicts_as_stored(folder, inputs):
    expected = json.loads((folder / "predictions.json").read_text())
    for model in (mc.load_model(folder), mlflow.pyfunc.load_model(str(folder))):
        found = model.predict(inputs).to_dict("list")
        assert list(found) == list(expected)
        for column, values in expected.items():
            assert found[column] == (pytest.approx(values, rel=1e-6) if type(values[0]) is float else values)


def training_run():
    """Start a run whose artifacts are among those that are exported."""
    experiment = mlflow.create_experiment("training", Path("artifacts/training").resolve().as_uri())
    return mlflow.start_run(experiment_id=experiment)


def make(folder, save_models, fill_store):
    """A new format gets new samples. Old ones are never remade, so an existing folder is refused."""
    folder.mkdir()
    os.environ.update(MLFLOW_CONFORMAL_USER="ci", LOGNAME="ci")
    save_models(folder / "models")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
        fill_store()
        _export_store(Path(scratch), folder / "store")
    # An installed package never reads its bundled copy, and MLflow alone reads the environment files.
    for copy in list(folder.rglob("code")):
        shutil.rmtree(copy)
    for name in ("conda.yaml", "python_env.yaml", "requirements.txt"):
        for each in list(folder.rglob(name)):
            each.unlink()
