"""Monitoring jobs on the pure functions alone: a model in memory, a series in memory, and no MLflow store."""

from collections import defaultdict

from mlflow_conformal.measure.chunks import open_data
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.monitoring import preparing
from mlflow_conformal.monitoring.job import run_in_memory
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.series.controls import Lease
from mlflow_conformal.series.read_plan import plan_read
from mlflow_conformal.series.state import MemoryStore
from mlflow_conformal.store.registry import ModelRef
from mlflow_conformal.validation import parse_options
from tests.support.monitored import conformal

REF = ModelRef("models:/m/1", "m", "1", "m/1/0")


class Stream(MemoryStore):
    """A series, with the metric points that would be logged and the alerts that a channel would hear."""

    def __init__(self):
        super().__init__()
        self.points, self.heard = defaultdict(list), []

    def commit(self, update):
        for point in update.points:
            for name, value in point.metrics.items():
                self.points[name] = sorted([*self.points[name], (point.step, point.at, value)])
        return super().commit(update)

    def deliver(self, min_severity, now):
        sends = [
            ("channel", each)
            for each in self.outbox.pending_notices(self.state.alerts, "channel", min_severity)
        ]
        lease = Lease("here", 1, now)
        self.outbox = self.outbox.claimed(lease, sends).released(lease, sends)
        self.heard += [alert for _, alert in sends]


class _WithoutRegistry(preparing.Job):
    def plan(self, past):
        return plan_read(past, self.policy, self.input.since)


class Monitor:
    """Called as ``mc.monitor`` is, less the URI. ``source`` replaces the model's own predictions."""

    def __init__(self, model=None, *, source=None, min_severity="warning"):
        self.source, self.min_severity = source or FromModel(model or conformal()), min_severity
        self.streams = defaultdict(Stream)

    def job(self, data, **keywords):
        options = parse_options(MonitorOptions, keywords)
        options.require_time()
        table = open_data(data, options.reading)
        rows = preparing.job_input(REF, table, self.source, options, lambda text: None)
        job = preparing.job_on(REF.uri, REF, rows, options)
        return _WithoutRegistry(**vars(job))

    def prepare(self, data, **keywords):
        job = self.job(data, **keywords)
        return job.options, job.input, job.policy

    def __call__(self, data, **keywords):
        job = self.job(data, **keywords)
        stream = self.streams[job.policy.stream]
        result = run_in_memory(job, stream)
        stream.deliver(self.min_severity, job.policy.as_of)
        return result

    def points(self, stream="default"):
        return dict(self.streams[stream].points)

    def logged(self, name="rows/total"):
        return [value for *_, value in self.points().get(name, [])]

    def latest(self, name):
        """The value that MLflow would take as each step's latest."""
        return list({step: value for step, _, value in self.points()[name]}.values())

    @property
    def heard(self):
        return self.streams["default"].heard
