"""How the stored samples were made, and how a store is put back from them.

A new format gets new samples, by `python -m tests.formats.samples FOLDER`. Old ones are never remade.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import xgboost
from sklearn.linear_model import LinearRegression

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
MODELS = {
    "split-lac-platt": ("binary", {"recalibration": "platt", "rule": "absolute_width"}),
    "split-lac-venn_abers": ("binary", {"recalibration": "venn_abers"}),
    "mondrian-aps-isotonic": (
        "multiclass",
        {"method": "mondrian", "score": "aps", "recalibration": "isotonic"},
    ),
    "mondrian-absolute": ("regression", {"method": "mondrian", "by": "shop"}),
    "kernel-absolute": ("regression", {"method": "kernel"}),
    "localized-absolute": ("regression", {"method": "localized"}),
    "split-normalized": ("regression", {"score": "normalized"}),
    "split-cqr": ("quantiles", {"score": "cqr"}),
}
MONITOR = {"time": "ts", "label_delay": "3d", "segment": "shop"}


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


def watched(days):
    """A stream that loses its coverage on its second day."""
    return pd.concat([rows(4_000, 40), rows(4_040, 40 * (days - 1), noise=3)], ignore_index=True)


def _base(task):
    options = {"n_estimators": 3, "max_depth": 2, "learning_rate": 0.7, "enable_categorical": True}
    if task == "quantiles":
        options |= {"objective": "reg:quantileerror", "quantile_alpha": [0.05, 0.5, 0.95]}
    kind = xgboost.XGBClassifier if task in ("binary", "multiclass") else xgboost.XGBRegressor
    fit = rows(0, 300, task)
    return kind(**options).fit(fit[FEATURES], fit["y"])


def _save_models(folder):
    for name, (task, options) in MODELS.items():
        held = rows(300, 200, task)
        model = mc.calibrate(_base(task), held[FEATURES], held["y"], reference_rows=20, **options)
        mc.save_model(model, folder / name)
        predictions = model.predict(rows(500, 12)).to_dict("list")
        (folder / name / "predictions.json").write_text(json.dumps(predictions) + "\n")


def _fill_store():
    fit, held = rows(0, 300), rows(300, 1_000)
    base = LinearRegression().fit(fit[["x"]], fit["y"])
    model = mc.calibrate(
        base, held[["x"]], held["y"], time=held["ts"], segment=held[["shop"]], reference_rows=120
    )
    with mlflow.start_run(
        experiment_id=mlflow.create_experiment("training", Path("artifacts/training").resolve().as_uri())
    ):
        for _ in range(2):
            version = mc.log_model(
                model, name="model", registered_model_name="sample"
            ).registered_model_version
            assert mc.gate(f"models:/sample/{version}", rows(2_000, 1_500)).promoted
    data = watched(4)
    data.loc[130:, "y"] = np.nan
    mc.monitor(
        "models:/sample/2", data, as_of=data["ts"].max() + pd.Timedelta(hours=1), on_alert=print, **MONITOR
    )
    mc.monitor("models:/sample/2", rows(5_000, 100), window=40, stream="counted")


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
    lines = (f"{json.dumps([table, row])}\n" for table, found in tables.items() for row in found)
    (folder / "rows.jsonl").write_text("".join(lines).replace(str(source), ROOT))
    for described in folder.rglob("MLmodel"):
        described.write_text(described.read_text().replace(str(source), ROOT))


def restore_store(folder, uri):
    """Put a sample into an empty SQLite store."""
    path = Path(uri.removeprefix("sqlite:///"))
    shutil.copytree(folder / "artifacts", path.parent / "artifacts")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for line in (folder / "rows.jsonl").read_text().replace(ROOT, str(path.parent)).splitlines():
            table, row = json.loads(line)
            columns = [each[1] for each in database.execute(f"PRAGMA table_info({table})") if each[1] in row]
            statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            database.execute(statement, [row[column] for column in columns])


def make(folder):
    folder.mkdir()
    os.environ.update(MLFLOW_CONFORMAL_USER="ci", LOGNAME="ci")
    _save_models(folder / "models")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
        _fill_store()
        _export_store(Path(scratch), folder / "store")
    # An installed package never reads its bundled copy, and MLflow alone reads the environment files.
    for copy in list(folder.rglob("code")):
        shutil.rmtree(copy)
    for name in ("conda.yaml", "python_env.yaml", "requirements.txt"):
        for each in list(folder.rglob(name)):
            each.unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
