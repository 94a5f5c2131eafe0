"""How the samples of format 1 were made, by commit da528a4."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

import mlflow_conformal as mc
from tests.formats.samples import FEATURES, base_model, make, rows, save_with_predictions, training_run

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


def watched(days):
    """A stream that loses its coverage on its second day."""
    return pd.concat([rows(4_000, 40), rows(4_040, 40 * (days - 1), noise=3)], ignore_index=True)


def _save_models(folder):
    for name, (task, options) in MODELS.items():
        held = rows(300, 200, task)
        model = mc.calibrate(base_model(task), held[FEATURES], held["y"], reference_rows=20, **options)
        save_with_predictions(model, folder / name, rows(500, 12))


def _fill_store():
    fit, held = rows(0, 300), rows(300, 1_000)
    base = LinearRegression().fit(fit[["x"]], fit["y"])
    model = mc.calibrate(
        base, held[["x"]], held["y"], time=held["ts"], segment=held[["shop"]], reference_rows=120
    )
    with training_run():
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


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve(), _save_models, _fill_store)
