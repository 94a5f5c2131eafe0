import runpy
from pathlib import Path

import mlflow
import pytest

import mlflow_conformal as mc
from tests.support.components import real_data

JOBS = Path(__file__).parents[2] / "jobs"
SHOPPERS = "online_shoppers_intention.csv"


def test_the_shoppers_job_matches_the_published_counts(store):
    runpy.run_path(JOBS / "shoppers.py")["main"](real_data(SHOPPERS))
    run = mlflow.last_active_run()
    metrics = run.data.metrics
    published = {"likely_buyers": 305, "relative_bounds": 174, "absolute_width": 129, "relative_width": 103}
    assert {name: metrics[f"counts/{name}"] for name in published} == pytest.approx(published, rel=0.1)
    assert metrics["rows/total"] == 1850
    assert metrics["coverage/empirical"] == pytest.approx(0.7, abs=0.03)
    assert metrics["brier/none"] == pytest.approx(0.094, abs=0.004)
    assert [metrics["brier/platt"], metrics["brier/isotonic"]] == pytest.approx([0.071, 0.071], abs=0.004)
    assert len(mlflow.MlflowClient().list_artifacts(run.info.run_id, "plots")) == 8


def test_the_train_job_registers_a_model_that_covers(store):
    runpy.run_path(JOBS / "train.py")["main"](real_data(SHOPPERS), "Revenue", "buyers")
    assert mlflow.last_active_run().data.metrics["coverage/empirical"] == pytest.approx(0.9, abs=0.03)
    assert mc.load_model("models:/buyers/1").target == "Revenue"
