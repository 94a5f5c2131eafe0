"""A small monitored model, and all that its jobs leave in a store, in a form that can be compared."""

import json
import re
import tempfile
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mlflow
import pandas as pd

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.series_runs import generations
from tests.support.candidates import conformal, draw
from tests.support.monitored import points

START = pd.Timestamp("2026-03-01", tz="UTC")


def days(count, *, bad=(1,), rows=1500):
    """Return the first days of one stream, on the ``bad`` of which the model's intervals are too narrow."""
    frames = [
        draw("regression", rows, [11, day], noise=3.0 if day in bad else 1.0).assign(
            at=START + pd.Timedelta(days=day, hours=12)
        )
        for day in range(count)
    ]
    return pd.concat(frames, ignore_index=True)


@cache
def calibrated():
    return conformal("regression", 1, rows=1000)


@cache
def _logged(store):
    with mlflow.start_run():
        return mc.log_model(calibrated(), pip_requirements=[])


@dataclass(frozen=True)
class Watched:
    """Version 1 of a registered model."""

    name: str

    @property
    def uri(self):
        return f"models:/{self.name}/1"

    def monitor(self, rows, uri=None, **keywords):
        as_of = rows["at"].max() + pd.Timedelta(hours=13)
        return mc.monitor(uri or self.uri, rows, target="y", time="at", as_of=as_of.isoformat(), **keywords)

    def add_version(self):
        logged = _logged(mlflow.get_tracking_uri())
        mlflow.MlflowClient().create_model_version(
            self.name, logged.model_uri, model_id=logged.model_id, description="The owner's words."
        )

    @property
    def series(self):
        return generations(resolve(self.uri), names.DEFAULT_STREAM)[-1]

    @property
    def commits(self):
        return CommitLog(self.series)


def watched():
    model = Watched(f"m{uuid.uuid4().hex[:8]}")
    mlflow.MlflowClient().create_registered_model(model.name)
    model.add_version()
    return model


def history(model):
    """Return what people and programs can see of a model's series, without the ids that differ by model."""
    client, series = mlflow.MlflowClient(), model.series
    runs = client.search_runs([series.experiment_id], order_by=["start_time ASC"])
    version, commits = client.get_model_version(model.name, "1"), CommitLog(series)
    seen = {
        "runs": [{"status": run.info.status, "tags": _lasting(run.data.tags)} for run in runs],
        "points": points(series.run_id),
        "files": _files(series.run_id),
        "version": {"tags": _lasting(dict(sorted(version.tags.items()))), "description": version.description},
        "told": list(commits.outbox.delivered.values()),
        "lease": repr(commits.outbox.lease),
    }
    ids = {model.name: "MODEL", series.key: "KEY", f"experiments/{series.experiment_id}/": "experiments/E/"}
    ids |= {run.info.run_id: f"RUN{number}" for number, run in enumerate(runs)}
    ids |= {alert.id: f"ALERT{number}" for number, alert in enumerate(commits.state.alerts)}
    # The hashes of a description's lines differ with the ids in them.
    text = re.sub(r"(conformal-lines:)[ 0-9a-f]*", r"\1", json.dumps(seen))
    return json.loads(re.sub("|".join(map(re.escape, ids)), lambda found: ids[found[0]], text))


def _lasting(tags):
    """The heartbeat holds the time of day, and a threshold's tag the version's id and a commit's number."""
    changing = {names.TAG_PULSE: bool, names.TAG_LAST_JOB: bool} | dict.fromkeys(
        names.TAGS_THRESHOLD, lambda text: json.loads(text)["thresholds"]
    )
    return {key: changing.get(key, str)(value) for key, value in tags.items()}


def _files(run_id):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(mlflow.MlflowClient().download_artifacts(run_id, "", scratch))
        found = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_text(errors="replace") for path in found}


def notices(receiver, model):
    """Return the keys under which each change of a model's alerts arrived, one for each request."""
    keys = {}
    # A job can be killed between a request's headers and its body.
    for request in (each for each in receiver.requests if each.body):
        notice, alert = request.json, request.json["alert"]
        if notice["model"] == model.uri:
            change = alert["kind"], alert["state"], alert["severity"]
            keys.setdefault(change, []).append(request.headers["Idempotency-Key"])
    return keys
