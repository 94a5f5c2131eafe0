"""Under correction, held predictions give what predicting again gives, and the model runs once."""

import threading
from dataclasses import dataclass, field

import pandas as pd
import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.measure import reducer
from mlflow_conformal.measure.chunks import Stages, reduce_chunks
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.monitoring.recording import observe
from mlflow_conformal.sources import open_source, parts
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, rows


@dataclass(frozen=True)
class Counted(FromModel):
    calls: list = field(default_factory=list)

    def predict(self, rows):
        self.calls.append(len(rows))
        return super().predict(rows)


def outcome(source, data, **options):
    """Return all that a job finds, after one that saw half of the first day."""
    monitor, options = Monitor(source=source), {"time": "ts", "adapt": True, "segment": "region", **options}
    monitor(data[data["ts"] < day(0.5)], as_of=day(0.5), **options)
    job, stream = monitor.job(data, as_of=day(9), **options), monitor.streams["default"]
    observed = observe(job, stream, job.plan(stream))
    measured, update = observed.measured, observed.update
    assert len(set(measured.thresholds.values())) > 2
    return (
        # A second reading starts later, and so adds up other chunks.
        [
            (each.thresholds, each.digest, {name: f"{x:.10g}" for name, x in each.window.metrics.items()})
            for each in update.records.values()
        ],
        {slot: each.covered.tolist() for slot, each in measured.samples.items()},
        [
            (each.summary.by_segment, each.summary.counts, each.scores.served_otherwise)
            for each in update.summaries.values()
        ],
    )


@pytest.mark.parametrize(
    ("task", "method", "options", "room"),
    [
        ("regression", {"score": "normalized"}, {}, 10**9),
        ("regression", {}, {"window": 200}, 10**9),
        ("multiclass", {"method": "mondrian"}, {}, 10**9),
        ("binary", {}, {}, 30_000),
    ],
)
def test_it_finds_the_same_with_and_without_room(monkeypatch, task, method, options, room):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 300)
    data = rows(5, task=task, noise=2)
    data = data if room < 10**9 else data.sample(frac=1, random_state=0)
    found, predicted = [], []
    for held in (room, 0):
        monkeypatch.setattr(reducer, "HELD_BYTES", held)
        found.append(outcome(source := Counted(conformal(task, **method)), data, **options))
        predicted.append(sum(source.calls) - (0 if options else 100))
    assert found[0] == found[1]
    assert predicted[0] < predicted[1] and (predicted[0] == len(data)) == (room == 10**9)


def test_a_logs_own_answers_stand(monkeypatch):
    data = rows(5, noise=2)
    log = conformal().predict(data).join(data[["ts", "region", "y"]])
    source = served_columns(conformal().spec, log.columns, {})
    held = outcome(source, log)
    monkeypatch.setattr(reducer, "HELD_BYTES", 0)
    assert held == outcome(source, log) and held[2][-1][2] == 200


def test_the_model_runs_in_the_callers_thread_and_chunks_add_up_in_order(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 2)
    source = open_source(pd.DataFrame({"x": range(5)}))
    stages = Stages(lambda chunk: (threading.get_ident(), len(chunk)), lambda each: [each])
    assert reduce_chunks(source, {"x": "number"}, stages) == [(threading.get_ident(), n) for n in (2, 2, 1)]

    def refuse(chunk):
        raise InputError(f"Row {chunk.index[0]}.")

    with pytest.raises(InputError, match="Row 1"):
        reduce_chunks(source, {"x": "number"}, Stages(lambda chunk: chunk, refuse))
