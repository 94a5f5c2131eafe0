import importlib.util
import json
import os
import re
import sys

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

from mlflow_conformal import names
from mlflow_conformal.diagnosis.drift import Drift, drift_page, measure_drift, require_drift
from mlflow_conformal.errors import InputError
from tests.support.comparable import real_inputs
from tests.support.components import unavailable


@pytest.fixture
def evidently():
    if not importlib.util.find_spec("evidently"):
        unavailable("the drift extra is not installed")


def draw(seed, rows=2000):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "normal": rng.normal(size=rows),
            "tailed": rng.standard_cauchy(rows),
            "huge": 1e9 + rng.normal(size=rows),
            "zeros": rng.exponential(size=rows) * (rng.random(rows) < 0.05),
            "count": pd.array(np.where(rng.random(rows) < 0.02, None, rng.poisson(2, rows)), dtype="Int64"),
            "flag": pd.array(rng.random(rows) < 0.02, dtype="boolean"),
            "region": pd.Categorical(rng.choice(["EU", "US", "ASIA"], rows)),
            "postcode": pd.Categorical((rng.zipf(1.3, rows) % 5000).astype(str)),
            "customer": pd.Categorical(rng.integers(10**9, size=rows).astype(str)),
            "flat": 1.0,
            "blank": np.nan,
        }
    )


def drifted(drift):
    return {column.name for column in drift.columns if column.drifted}


def test_without_evidently_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "evidently", None)
    with pytest.raises(InputError, match=r"pip install '\.\[drift\]'"):
        require_drift()


@pytest.mark.parametrize(("rows", "reference_rows"), [(0, 2000), (99, 2000), (2000, 50)])
def test_a_small_window_is_too_small_and_not_drifted(rows, reference_rows):
    sample, reference = draw(1, rows).assign(normal=9.0), draw(0, reference_rows)
    drift = measure_drift(sample, reference)
    assert drift == Drift(rows, too_small=True)
    assert (drift.share, drift.metrics()) == (None, {})
    assert "Too small to judge" in drift_page(sample, reference)


@pytest.mark.parametrize(("rows", "reference_rows"), [(100, 2000), (300, 300), (2000, 2000)])
@pytest.mark.slow
def test_undrifted_samples_are_seldom_flagged(evidently, rows, reference_rows):
    draws = ((draw([seed, 1], rows), draw([seed, 2], reference_rows)) for seed in range(40))
    assert sum(bool(drifted(measure_drift(*each))) for each in draws) <= 2


@pytest.mark.parametrize("reference_rows", [500, 2000])
def test_each_kind_of_column_is_flagged_by_one_distance(evidently, reference_rows):
    sample = draw(1, 1000).assign(
        normal=lambda X: X.normal + 0.6,
        tailed=lambda X: X.tailed + 1,
        huge=lambda X: X.huge + 0.6,
        count=lambda X: X["count"] + 1,
        flag=lambda X: X.flag | (X.index < 300),
        region=lambda X: X.region.cat.rename_categories({"EU": "Europe"}),
        flat=2.0,
    )
    drift = measure_drift(sample, draw(0, reference_rows))
    assert drifted(drift) == {"normal", "tailed", "huge", "count", "flag", "region", "flat"}
    assert {column.method for column in drift.columns} == {"Jensen-Shannon distance"}
    assert drift.metrics()[names.DRIFT_SHARE] == 7 / 11
    assert drift.metrics()[names.drift_score("flat")] == pytest.approx(np.sqrt(np.log(2)))


def test_missing_values_are_drift_and_an_empty_column_does_not_raise(evidently):
    sample = draw(1).assign(normal=lambda X: X.normal.where(X.index < 600), tailed=np.nan, blank=1.0)
    drift = measure_drift(sample.drop(columns="region"), draw(0))
    changes = {"normal": 0.7, "tailed": 1, "region": 1, "blank": -1}
    assert drifted(drift) == set(changes)
    assert {name: drift.metrics()[names.missing_change(name)] for name in changes} == pytest.approx(changes)
    stored = TypeAdapter(Drift)
    assert stored.validate_json(stored.dump_json(drift)) == drift


def test_a_real_summer_drifts_in_temperature_and_not_in_the_hour(evidently):
    frame = real_inputs("hour.csv")
    found = drifted(measure_drift(frame[4300:5000], frame[:2000]))
    assert {"temp", "atemp", "season"} <= found and not {"hr", "weekday", "holiday"} & found
    shuffled = frame.sample(frac=1, random_state=0)
    assert drifted(measure_drift(shuffled[:100], shuffled[-2000:])) == set()


def test_telemetry_is_off_while_evidently_runs_and_the_environment_is_restored(evidently, monkeypatch):
    seen = []
    monkeypatch.delenv("DO_NOT_TRACK")
    monkeypatch.setenv("EVIDENTLY_DISABLE_TELEMETRY", "0")

    def switches():
        return os.environ.get("DO_NOT_TRACK"), os.environ.get("EVIDENTLY_DISABLE_TELEMETRY")

    monkeypatch.setattr(
        "mlflow_conformal.diagnosis.drift.importlib.import_module", lambda _: seen.append(switches())
    )
    require_drift()
    assert (seen, switches()) == ([("1", "1")], (None, "0"))


def test_the_page_agrees_with_the_metrics_and_keeps_names_as_text(evidently):
    hostile = {"normal": "</script><b>x</b>", "region": "y" * 50 + "1", "blank": "y" * 50 + "2"}
    sample, reference = (each[list(hostile)] for each in (draw(1, 500), draw(0)))
    sample = sample.assign(region=sample.region.cat.rename_categories({"EU": "<img src=x>"}))
    sample, reference = sample.rename(columns=hostile), reference.rename(columns=hostile)
    page, drift = drift_page(sample, reference), measure_drift(sample, reference)
    assert "<b>x</b>" not in page and "<img src=x>" not in page
    widgets = json.dumps(json.loads(re.search(r"var metric_\w+ = (.*);\n", page)[1]))
    assert "Drift is detected for 33.333% of columns (1 out of 3)" in widgets
    scores = [float(each) for each in re.findall(r'"drift_score": ([\d.e-]+)', widgets)]
    assert sorted(scores) == pytest.approx(sorted(column.score for column in drift.columns), abs=1e-5)
