"""The documents that runs hold. What a release has stored must open in all later ones.

A dataclass that is not named here is stored by its fields. A key keeps its name. A new one is a
``field(version=N)``, and one that only old data has is ``dropped``.
"""

import base64
from collections.abc import Mapping
from datetime import datetime
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from mlflow_conformal.diagnosis import advice
from mlflow_conformal.model.model_schema import Histogram
from mlflow_conformal.series import controls, fingerprint, outbox, state, window_summary
from mlflow_conformal.stats.alarms import (
    alarm_state,
    baselines,
    budget,
    calm,
    coverage,
    probabilities,
    segments,
    settings,
    width,
)
from mlflow_conformal.stats.conformal import adaptive
from mlflow_conformal.store import entries
from mlflow_conformal.store.migrations.commits import upgrade_commit
from mlflow_conformal.stored import Document, Stored, field

# The alarms.


class AlarmSettings(Stored, of=settings.AlarmSettings, dropped=("alarm",)):
    pass


class Detector(Stored, of=calm.Detector, dropped=("age", "wealth")):
    pass


class CoverageAlarm(Stored, of=coverage.CoverageWatch, dropped=("lasting",)):
    calm = field(version=2)
    short = field(version=2)
    budget = field(version=3, absent=budget.Budget())


class WidthAlarm(Stored, of=width.WidthWatch):
    calm = field(version=2)
    batch = field(version=2)


class ProbabilityAlarm(Stored, of=probabilities.ProbabilityWatch):
    calm_brier = field(version=2)
    calm_miscalibration = field(version=2)
    pattern = field(version=2, absent=())


class Baseline(Stored, of=baselines.Baseline, dropped=("worth",)):
    pass


class Segment(Stored, of=segments.Segment, dropped=("lasting",)):
    calm = field(version=2)


class AlarmState(Stored, of=alarm_state.AlarmState):
    width_pool = field(version=2)
    label_pool = field(version=2)


# A commit.


class Advice(Stored, of=advice.Advice, dropped=("command", "gate_command", "note")):
    pass


class Findings(Stored, of=state.Findings):
    drift_period = field(version=2)
    slice_period = field(version=3)


class Pool(Stored, of=adaptive.Pool):
    unit = field(version=3, absent=1.0)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> adaptive.Pool:
        return adaptive.Pool(bins=tuple(accumulate(attributes.pop("bins"))), **attributes)

    @classmethod
    def dump(cls, value: adaptive.Pool) -> Mapping[str, Any]:
        # The steps from bin to bin have fewer digits than the bins.
        return vars(value) | {"bins": tuple(np.diff((0, *value.bins)).tolist())}


class Control(Stored, of=controls.Control):
    version = field(version=2)


class Definition(Stored, of=state.SeriesDefinition):
    weighted = field(version=2, absent=False)


class State(Stored, of=entries.Contents, inlined=(state.State, outbox.Outbox), dropped=("silences",)):
    """One object holds the series' state, its outbox and the index of its pages."""

    pages: dict[int, entries.PageEntry]
    shape = field("definition")
    alarms = field("alarm_settings")
    watch = field("alarm_state")
    spells = field("alert_records")
    told = field("delivered")
    correction = field(version=2)
    ledger_days = field(version=2, absent={})
    label_delay_seconds = field(version=2, absent=0.0)
    exclusions = field(version=2, absent=())
    rows_came_at = field(version=3)
    labels_came_at = field(version=3)
    recent_coverage = field(version=3)
    first_unlabelled = field(version=3)
    reading = field(version=3)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> entries.Contents:
        sent = {name: attributes.pop(name) for name in vars(outbox.Outbox()) if name in attributes}
        pages = attributes.pop("pages")
        return entries.Contents(state.State(**attributes), outbox.Outbox(**sent), pages)

    @classmethod
    def dump(cls, value: entries.Contents) -> Mapping[str, Any]:
        return {**vars(value.state), **vars(value.outbox), "pages": value.pages}


class Commit(Stored, of=entries.Commit):
    state = field("contents")
    news = field("metrics")
    documents = field(version=2, absent={})


# The documents that a commit names.


class Window(Stored, of=state.Window):
    excluded = field(version=2, absent=False)


class WindowRecord(Stored, of=state.WindowRecord):
    aside = field("excluded_from_alarms")
    thresholds = field(version=2, absent=())
    replayed = field(version=2, absent=False)
    broken = field(version=2, absent=())
    revisions = field(version=3, absent=0)


class Page(Stored, of=entries.Page):
    batches = field("summaries")


class Scores(Stored, of=window_summary.Scores):
    histogram: Histogram


class Fingerprint(Stored):
    count: int
    digest: str
    smallest: str

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> fingerprint.Fingerprint:
        rows, labels = np.frombuffer(base64.b64decode(attributes["smallest"]), "<u8").reshape(2, -1)
        sums = divmod(int(attributes["digest"], 16), 2**64)
        return fingerprint.Fingerprint(attributes["count"], *sums, rows, labels)

    @classmethod
    def dump(cls, value: fingerprint.Fingerprint) -> Mapping[str, Any]:
        packed = base64.b64encode(np.concatenate([value.rows, value.labels]).astype("<u8").tobytes())
        return {"count": value.count, "digest": value.digest, "smallest": packed.decode()}


class WindowSummary(Stored, of=window_summary.WindowSummary, dropped=("first", "last")):
    fingerprint: Fingerprint
    times: tuple[datetime | None, datetime | None]
    scores = field(version=2)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> window_summary.WindowSummary:
        first, last = attributes.pop("times")
        return window_summary.WindowSummary(first=first, last=last, **attributes)

    @classmethod
    def dump(cls, value: window_summary.WindowSummary) -> Mapping[str, Any]:
        return {**vars(value), "times": (value.first, value.last)}


class Summaries(Stored):
    batches: dict[int, WindowSummary]


# A catalog's params, and the gate's records.


class Series(Stored, of=entries.Series):
    ledger_id = field("history_id")


class Move(Stored, of=entries.Move, dropped=("done",)):
    """Whether it is done is a param of its own."""


class Check(Stored):
    name: str
    decision: Literal["pass", "fail", "insufficient"]
    message: str
    value: float | None
    low: float | None
    high: float | None
    limit: float | None
    bound: Literal["at least", "at most"] | None
    rows: int | None
    rows_needed: int | None
    days_needed: int | None = field(version=3, absent=0)


class Decision(Stored):
    model: str
    alias: str
    incumbent: str | None
    decision: Literal["pass", "fail", "insufficient"]
    promoted: bool
    checks: list[Check]
    metrics: dict[str, Any]
    policy: dict[str, Any]
    data: str
    data_hash: str
    decided_at: str
    decided_by: str
    override: str | None
    notes: list[str]


class Rollback(Stored):
    decision: Literal["rollback"]
    model: str
    alias: str
    replaced: str | None
    reason: str | None
    decided_at: str
    decided_by: str


COMMIT: Document[entries.Commit] = Document(Commit, upgrade_commit)
REPORT_FACTS: Document[entries.ReportFacts] = Document(entries.ReportFacts)
METRICS: Document[entries.MetricsToLog] = Document(entries.MetricsToLog)
PAGE: Document[entries.Page] = Document(Page)
SUMMARIES: Document[dict[str, dict[int, window_summary.WindowSummary]]] = Document(Summaries)
SERIES: Document[entries.Series] = Document(Series)
HEARTBEAT: Document[entries.Heartbeat] = Document(entries.Heartbeat)
MOVE: Document[entries.Move] = Document(Move)
CONTROL: Document[controls.Control] = Document(Control)
HAND_MOVE: Document[entries.HandMove] = Document(entries.HandMove)
DECISION: Document[dict[str, Any]] = Document(Decision)
ROLLBACK: Document[dict[str, Any]] = Document(Rollback)
# Written for people and their programs, and never read back.
ALERTS_FILE_VERSION = 1
