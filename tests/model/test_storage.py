import json
import pickle

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal import calibrate, limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import ConformalModel, evaluate
from mlflow_conformal.model.storage import load_spec, save_spec
from tests.support.echo_models import SETUPS, example, keywords


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_answers_survive_storage_and_do_not_depend_on_the_batch(setup, tmp_path):
    base, X, y = example(setup[0], 400)
    model = calibrate(base, X[:300], y[:300], **keywords(*setup))
    save_spec(model.spec, tmp_path)
    loaded = pickle.loads(pickle.dumps(ConformalModel(load_spec(tmp_path), base, model.quantile_models)))

    said = model.predict(X[300:], alpha=0.2)
    assert tuple(said.columns) == model.spec.output_columns
    for rows in (slice(0, 100), slice(2, 3), slice(0, 0)):
        pd.testing.assert_frame_equal(loaded.predict(X[300:][rows], alpha=0.2), said[rows], check_exact=True)
    assert evaluate(loaded, X, y).metrics == evaluate(model, X, y).metrics
    save_spec(loaded.spec, tmp_path / "again")
    documents = [json.loads((each / "spec.json").read_text()) for each in (tmp_path, tmp_path / "again")]
    assert documents[0]["reference"] == documents[1]["reference"]
    assert (loaded.spec.options, loaded.spec.schema) == (model.spec.options, model.spec.schema)
    pd.testing.assert_frame_equal(loaded.spec.sample, model.spec.sample)
    np.testing.assert_array_equal(loaded.spec.calibration_hashes, model.spec.row_hashes(X[:300], y[:300]))
    if model.spec.recalibration:
        assert loaded.spec.recalibration.table() == model.spec.recalibration.table()


def edited(**changes):
    return lambda data: json.dumps({**json.loads(data), **changes}).encode()


@pytest.fixture
def stored(tmp_path):
    save_spec(calibrate(*example("binary", 50)).spec, tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("spec.json", lambda data: data[:100], "not valid JSON"),
        ("spec.json", lambda data: b"\xff\xfe\x00", "not valid JSON"),
        ("spec.json", lambda data: b"[]", "no format_version"),
        ("spec.json", lambda data: b"[" * 100_000, "nesting"),
        ("spec.json", lambda data: b"[" * 40 + b"]" * 40, "nesting"),
        ("spec.json", edited(positive_column=float("nan")), "not a finite number"),
        ("spec.json", edited(format_version=99), "Upgrade mlflow-conformal"),
        ("spec.json", edited(schema=None), "damaged"),
        ("spec.json", edited(classes=["yes", "no"]), "classes differ"),
        ("arrays.npz", lambda data: data[:-1], "checksum"),
    ],
)
def test_damage_gets_a_clear_error(stored, name, spoil, message):
    (stored / name).write_bytes(spoil((stored / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        load_spec(stored)


def test_an_absent_or_oversized_file_is_refused(stored, monkeypatch):
    with pytest.raises(InputError, match="cannot be read"):
        load_spec(stored / "elsewhere")
    monkeypatch.setattr(limits, "STORED_ARRAY_BYTES", 100)
    with pytest.raises(InputError, match="limit is 100 bytes"):
        load_spec(stored)
