"""A model's life from training to a rollback, which has to go the same way on every store."""

import json

import mlflow

import mlflow_conformal as mc
from mlflow_conformal.monitoring.status import status
from tests.support.crashing import without_pictures
from tests.support.monitored import command, rows


def holder(name, alias="champion"):
    return int(mlflow.MlflowClient().get_model_version_by_alias(name, alias).version)


def live_through(name, capsys):
    """Train, gate, alert, resolve, refresh and roll back. Returns the last monitor's result."""
    champion, holdout, notices = f"models:/{name}@champion", rows(20, seed=7), []
    rows(20, seed=2).drop(columns=["id", "ts"]).to_csv("rows.csv", index=False)
    code, _, errors = command(capsys, "train", "rows.csv", "--target", "y", "--name", name)
    assert code == 0, errors
    assert mc.gate(f"models:/{name}/1", holdout).promoted

    with without_pictures():
        broken = mc.monitor(champion, rows(2, each=1000, noise=3), time="ts", on_alert=notices.append)
        assert [each.status for each in status(name).monitors] == [broken.status] == ["alert"]
        mended = mc.monitor(champion, rows(6, each=1000, first=2), time="ts", on_alert=notices.append)
    assert mended.status == "ok"
    assert not [note for note in (*broken.notes, *mended.notes) if "Could not" in note]
    changes = [each.alert.state for each in notices if each.alert.kind == "coverage_under"]
    assert changes == ["firing", "resolved"]

    rows(20, seed=3).to_csv("fresh.csv", index=False)
    for _ in range(2):
        code, printed, errors = command(capsys, "calibrate", champion, "fresh.csv", "--json")
        assert code == 0, errors
        assert f"models:/{name}/2" in json.loads(printed).values()
    assert mc.gate(f"models:/{name}/latest", holdout, compare=False).promoted and holder(name) == 2
    assert (mc.rollback(name).model, holder(name)) == (f"models:/{name}/1", 1)
    return mended
