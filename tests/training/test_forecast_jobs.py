"""A forecast over many series and horizons, from training to the gate."""

import numpy as np
import pandas as pd
import pytest

import mlflow_conformal as mc
from tests.support.echo_models import EchoRegressor
from tests.support.monitored import command


def sales(stores, repeats, seed, far_noise=4):
    store, horizon, _ = np.indices((stores, 2, repeats)).reshape(3, -1)
    noise = np.random.default_rng(seed).normal(size=len(store)) * np.where(horizon, far_noise, 1)
    return pd.DataFrame({"store": store, "horizon": horizon + 1, "sold": (3 + noise).clip(0)})


def test_groups_of_two_columns_and_a_floor_last_through_a_refresh(store, capsys):
    sales(3, 200, 0).to_csv("sales.csv", index=False)
    flags = [
        "--method",
        "mondrian",
        "--by",
        "store",
        "--by",
        "horizon",
        "--floor",
        "0",
        "--score",
        "absolute",
    ]
    assert command(capsys, "train", "sales.csv", "--target", "sold", "--name", "sales", *flags)[0] == 0
    refreshed = mc.recalibrate("models:/sales/1", sales(250, 19, 1))
    fresh = sales(250, 8, 2)
    model = mc.load_model(refreshed.model)
    assert model.predict(fresh).lower.min() == 0
    assert [len(each) for each in model.spec.score_groups[:-1]] == [19] * 500

    # There are too many stores for a segment, so only the horizons are watched.
    metrics = mc.monitor(refreshed.model, fresh).windows[0].metrics
    by_horizon = [value for name, value in metrics.items() if name.startswith("segment horizon/")]
    assert by_horizon == pytest.approx([0.9, 0.9], abs=0.03)
    assert (
        mc.gate(refreshed.model, fresh, segment="horizon", segment_margin=0.05, dry_run=True).decision
        == "pass"
    )

    by_store = mc.recalibrate("models:/sales/1", sales(250, 19, 1), by="store")
    coverage = mc.monitor(by_store.model, fresh).windows[0].metrics["coverage/empirical"]
    # Each store takes the 36th of its 38 scores.
    assert coverage == pytest.approx(36 / 39, abs=0.02)


def test_correction_restores_coverage_at_each_horizon(store):
    def day(number, far_noise):
        rows = sales(3, 60, number, far_noise)
        return rows.assign(point=3.0, ts=pd.Timestamp("2025-06-01") + pd.Timedelta(days=number))

    held, by = day(0, 4), ["store", "horizon"]
    model = mc.calibrate(EchoRegressor(), held[["point", *by]], held.sold, method="mondrian", by=by, floor=0)
    mc.log_model(model, registered_model_name="sales", allow_pickle=True)
    drifted = pd.concat([day(number, 10) for number in range(1, 29)])
    mc.monitor("models:/sales/1", drifted, time="ts", adapt=True)

    fresh = sales(3, 1000, 99, 10).assign(point=3.0)
    frozen, corrected = (
        mc.evaluate(mc.load_model("models:/sales/1", adapt=adapt), fresh, fresh.sold, segment="horizon")
        for adapt in (False, True)
    )
    assert frozen.summary.by_segment["horizon"]["2"].coverage < 0.8
    by_horizon = [each.coverage for each in corrected.summary.by_segment["horizon"].values()]
    assert by_horizon == pytest.approx([0.9, 0.9], abs=0.03)
