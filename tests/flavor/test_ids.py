"""The ids that a model hands back and logs."""

import pandas as pd
import pyarrow as pa
import pytest

import mlflow_conformal as mc
from tests.support.monitored import conformal

LONG = 1234567890123456789
ROW = {"x": 1.5, "z": 2}


@pytest.mark.parametrize(
    "rows",
    [
        [{**ROW, "id": LONG}, ROW],
        [{**ROW, "id": LONG}, {**ROW, "id": None}],
        {"x": [1.5, 1.5], "z": [2, 2], "id": [LONG, None]},
        pa.table({"x": [1.5, 1.5], "z": [2, 2], "id": [LONG, None]}),
    ],
)
def test_a_long_id_beside_a_blank_keeps_its_digits(rows, tmp_path):
    mc.save_model(conformal(), tmp_path / "model", id="id")
    model = mc.load_model(tmp_path / "model", log=tmp_path / "log")
    answered = model.predict(rows)["id"]
    assert str(answered[0]) == str(LONG) and pd.isna(answered[1]) and model.flush()
    (file,) = (tmp_path / "log").rglob("*.parquet")
    assert pd.read_parquet(file)["id"].dropna().tolist() == [str(LONG)]
