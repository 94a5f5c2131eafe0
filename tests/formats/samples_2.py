"""How commit 195f4e8 made the samples of format 2: `python -m tests.formats.samples_2 FOLDER`."""

import json
import sys
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

import mlflow_conformal as mc
from mlflow_conformal.cli.app import run
from tests.formats.documents import write_documents
from tests.formats.samples import FEATURES, base_model, make, rows, save_with_predictions, training_run

MONITOR = {"time": "ts", "segment": "shop", "adapt": True}
LEDGER = {"time": "ts", "id": "id", "label_delay": "8d", "stream": "exports"}
WEIGHTED = {"time": "ts", "weight": "weight", "stream": "sampled"}
LATE = {"time": "ts", "label_delay": "3d", "stream": "late"}
CANARY = {"alias": "canary", "override": "Its alerts are known"}
STRICT = {"time": "ts", "segment": "shop", "stream": "strict"}


def dated(first, count, task="regression", noise=1.0):
    table = rows(first, count, task, noise)
    at = np.arange(first, first + count)
    return table.assign(id=[f"request-{each}" for each in at], weight=1.0 + at % 3, size=at % 3 == 0)


def watched(days):
    """A stream that loses its coverage on its second day. Its first day is 16 April 2025."""
    return pd.concat([dated(4_000, 40), dated(4_040, 40 * (days - 1), noise=3)], ignore_index=True)


def partly_labelled(days):
    """Of its last two days, the first has half of its labels and the second has none."""
    table = watched(days)
    return table.assign(y=table["y"].mask(table.index >= 40 * days - 60))


def sets(first, count):
    table = rows(first, count, "multiclass")
    guess = np.digitize(table["x"], [-1, 1])
    return table[["ts", "y"]].assign(tags=[sorted({int(each), 1}) for each in guess])


def _probabilities(table):
    raw = np.exp(-((table[["x"]].to_numpy() - [-1.5, 0, 1.5]) ** 2))
    return pd.DataFrame(raw / raw.sum(axis=1, keepdims=True)).add_prefix("probability_")


# The task, the input columns, and the options. A model without such columns is known by its outputs.
MODELS = {
    "raps-temperature": ("multiclass", FEATURES, {"score": "raps", "recalibration": "temperature"}),
    "weighted-bounded": ("regression", FEATURES, {"sample_weight": "weight", "floor": -5, "ceiling": 5}),
    "two-groups-dated": (
        "regression",
        [*FEATURES, "size"],
        {"method": "mondrian", "by": ["shop", "size"], "time": "ts"},
    ),
    "outputs": ("multiclass", None, {"score": "aps"}),
}


def inputs(name, table):
    columns = MODELS[name][1]
    return _probabilities(table) if columns is None else table[columns]


def _save_models(folder):
    for name, (task, columns, options) in MODELS.items():
        held = dated(300, 400, task)
        given = {
            key: held[each] if key in ("time", "sample_weight") else each for key, each in options.items()
        }
        base = columns and base_model(task)
        model = mc.calibrate(base, inputs(name, held), held["y"], reference_rows=20, **given)
        save_with_predictions(model, folder / name, inputs(name, dated(800, 12, task)))


def _fill_store():
    fit, held = rows(0, 300), rows(300, 1_000)
    base = LinearRegression().fit(fit[["x"]], fit["y"])
    model = mc.calibrate(
        base, held[["x"]], held["y"], time=held["ts"], segment=held[["shop"]], reference_rows=120
    )
    with training_run():
        for _ in range(2):
            mc.log_model(model, name="model", registered_model_name="sample")
    assert mc.gate("models:/sample/1", rows(2_000, 1_500)).promoted
    mlflow.MlflowClient().set_registered_model_alias("sample", "champion", "2")
    mc.monitor(
        "models:/sample@champion",
        watched(8),
        as_of="2025-04-24",
        exclude="2025-04-19=Holiday",
        on_alert=print,
        **MONITOR,
    )
    mc.monitor("models:/sample/2", watched(3), as_of="2025-04-19", **WEIGHTED)
    mc.monitor("models:/sample/2", rows(5_000, 100), window=40, stream="counted")
    mc.retire("sample", stream="counted", reason="Replaced by the daily job")
    mc.silence("sample", until="2999-01-01", reason="Known", kind="width_drift")
    _fill_ledger()
    _register_by_command()
    mc.monitor("models:/sample/2", partly_labelled(4), as_of="2025-04-20", **LATE)
    mc.monitor("models:/sample/1", partly_labelled(8), as_of="2025-04-24", adapt=True, **LATE)
    mc.monitor("models:/sample/2", watched(4), as_of="2025-04-20", alarm="strict", on_alert=print, **STRICT)
    _decide()


def _decide():
    """Leave a refusal, two decisions on histories, and an alias that was moved, rolled back and moved."""
    assert mc.gate("models:/sample/2", rows(2_000, 1_500, noise=3), alias="canary").decision == "fail"
    for stream in ("late", "sampled"):
        assert not mc.gate("models:/sample/2", alias="shadow", stream=stream).promoted
    for version in (1, 2):
        assert mc.gate(f"models:/sample/{version}", rows(2_000, 1_500), **CANARY).promoted
    mc.rollback("sample", alias="canary", reason="A drill")
    assert mc.gate("models:/sample/2", rows(6_000, 1_500), **CANARY).promoted


def _fill_ledger():
    """Leave rows with and without labels, a merged file, and labels whose rows have yet to come."""
    given = watched(3)
    kept = {"ledger": "ledger", "as_of": "2025-04-18", **LEDGER}
    mc.monitor("models:/sample/2", given[:80].drop(columns="y"), **kept)
    for first in (*range(0, 30, 5), 100):
        mc.monitor("models:/sample/2", labels=given[first : first + 5][["id", "y"]], **kept)


def far_from_zero(table):
    return table.assign(x=table["x"] + 1e9)


def _register_by_command():
    far_from_zero(rows(0, 600, "binary"))[[*FEATURES, "y"]].to_parquet("rows.parquet")
    # Few trees keep the sample small.
    with mock.patch("mlflow_conformal.training.boosting.TREES", 3):
        flags = ["--target", "y", "--class-weight", "balanced", "--reference-rows", "20"]
        assert run(["train", "rows.parquet", "--name", "trained", *flags]) == 0
    predictions = mc.load_model("models:/trained/1").predict(far_from_zero(rows(800, 12)))
    Path("artifacts/predictions.json").write_text(json.dumps(predictions.to_dict("list")) + "\n")
    register_sets()


def register_sets():
    sets(300, 400).to_parquet("sets.parquet")
    classes = [word for each in "012" for word in ("--classes", each)]
    flags = ["--target", "y", "--column", "set=tags", "--alpha", "0.1", "--n-calibration", "400", *classes]
    assert run(["calibrate", "sets.parquet", "--name", "tagger", *flags]) == 0


if __name__ == "__main__":
    made = Path(sys.argv[1]).resolve()
    make(made, _save_models, _fill_store)
    write_documents(made / "documents", Path(__file__).with_name("1") / "documents")
