"""Every key of the documents that runs hold. What a release has stored must open in all later ones.

A key keeps its name. A new one is a ``field(version=N)``, and one that only old data has is ``dropped``.
"""

import base64
from collections.abc import Mapping
from datetime import date, datetime
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from mlflow_conformal import alerts
from mlflow_conformal.diagnosis import advice, drift, inputs, slices
from mlflow_conformal.model import adaptation, reading
from mlflow_conformal.model.model_schema import Histogram, Moments, Reference, Summary, Tally
from mlflow_conformal.series import controls, exclusions, fingerprint, outbox, state, window_summary
from mlflow_conformal.stats.alarms import (
    alarm_state,
    baselines,
    budget,
    calm,
    coverage,
    model_drift,
    pooling,
    probabilities,
    revisions,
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
    tolerance: float | None
    width_tolerance: float
    brier_tolerance: float
    false_alarm: float


class Detector(Stored, of=calm.Detector, dropped=("age", "wealth")):
    run: float
    onset_step: int
    fired_step: int | None
    seen: Moments


class CalmState(Stored, of=calm.CalmState):
    belief: str
    usual: float
    step: int
    last: tuple[float, float]
    today: tuple[float, float]
    elapsed: float
    recovered: float


class Budget(Stored, of=budget.Budget):
    windows: tuple[budget.Counts, ...]
    steps: int
    limit: float
    recovery: float
    severity: alerts.Severity | None


class CoverageAlarm(Stored, of=coverage.CoverageWatch, dropped=("lasting",)):
    under: Detector
    over: Detector
    critical: bool
    calm: CalmState | None = field(version=2)
    short: Detector | None = field(version=2)
    budget: Budget = field(version=3, absent=budget.Budget())


class RecentCoverage(Stored, of=revisions.RecentCoverage):
    before: CoverageAlarm
    windows: tuple[budget.Counts, ...]


class WidthAlarm(Stored, of=width.WidthWatch):
    narrower: Detector
    wider: Detector
    calm: CalmState | None = field(version=2)
    batch: Moments | None = field(version=2)


class ProbabilityAlarm(Stored, of=probabilities.ProbabilityWatch):
    brier: Detector
    miscalibration: Detector
    spell: tuple[int, int] | None
    batch: tuple[float, ...]
    classes: dict[str, float]
    calm_brier: CalmState | None = field(version=2)
    calm_miscalibration: CalmState | None = field(version=2)
    pattern: tuple[float, ...] = field(version=2, absent=())


class Baseline(Stored, of=baselines.Baseline, dropped=("worth",)):
    rows: int
    covered: int
    expected: float
    ready: bool


class Segment(Stored, of=segments.Segment, dropped=("lasting",)):
    key: tuple[str, str]
    share: float
    baseline: Baseline
    under: Detector
    critical: bool
    absence: float
    calm: CalmState | None = field(version=2)


class SegmentAlarms(Stored, of=segments.SegmentWatch):
    segments: tuple[Segment, ...]
    latecomers: int


class Unjudged(Stored, of=pooling.Unjudged):
    windows: Summary
    segments: dict[str, dict[str, Tally]]


class AlarmState(Stored, of=alarm_state.AlarmState):
    coverage: CoverageAlarm
    width: WidthAlarm
    probabilities: ProbabilityAlarm
    segments: SegmentAlarms
    width_pool: Unjudged | None = field(version=2)
    label_pool: Unjudged | None = field(version=2)


# Alerts and their causes.


class Alert(Stored, of=alerts.Alert):
    id: str
    kind: alerts.AlertKind
    severity: Literal["warning", "critical"]
    state: Literal["firing", "resolved"]
    message: str
    since: str
    until: str | None
    segment: tuple[str, str] | None


class AlertRecord(Stored, of=state.AlertRecord):
    alert: Alert
    fired_step: int | None
    onset_step: int | None
    raised_at: datetime | None


class Advice(Stored, of=advice.Advice, dropped=("command", "gate_command", "note")):
    cause: Literal["recalibrate", "retrain", "fix_pipeline", "undecided"]
    sentence: str
    evidence: tuple[str, ...]


class Slice(Stored, of=slices.Slice):
    description: str
    tally: Tally
    rest: Tally
    confirmed: bool


class BrokenInput(Stored, of=inputs.BrokenInput):
    column: str
    fault: Literal["missing", "constant", "rescaled", "unseen"]
    evidence: str


class ColumnDrift(Stored, of=drift.ColumnDrift):
    name: str
    method: str
    score: float
    drifted: bool
    missing_change: float


class Drift(Stored, of=drift.Drift):
    rows: int
    too_small: bool
    columns: tuple[ColumnDrift, ...]


class Findings(Stored, of=state.Findings):
    steps: tuple[int, ...]
    advice: Advice | None
    worst_slice: Slice | None
    broken: tuple[BrokenInput, ...]
    drift: Drift | None
    drift_period: str | None = field(version=2)


# Self-correcting coverage.


class Pool(Stored, of=adaptive.Pool):
    threshold: float
    level: float
    rows: float
    bins: tuple[int, ...]
    shares: tuple[int, ...]
    unit: float = field(version=3, absent=1.0)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> adaptive.Pool:
        return adaptive.Pool(bins=tuple(accumulate(attributes.pop("bins"))), **attributes)

    @classmethod
    def dump(cls, value: adaptive.Pool) -> Mapping[str, Any]:
        # The steps from bin to bin have fewer digits than the bins.
        return vars(value) | {"bins": tuple(np.diff((0, *value.bins)).tolist())}


class Pools(Stored, of=adaptive.AdaptiveState):
    pools: dict[int, Pool]


class Threshold(Stored, of=adaptation.Threshold):
    since: datetime
    values: tuple[float, ...]


class ModelDrift(Stored, of=model_drift.ModelDrift):
    direction: Literal["under", "over"]
    tally: float
    onset_step: int | None
    fired_step: int | None
    missed: int
    rows: int
    waiting: tuple[int, int, float]


class Correction(Stored, of=state.Correction):
    pools: Pools
    schedule: tuple[Threshold, ...]
    waiting: tuple[int, ...]
    model_drift: ModelDrift


class Scores(Stored, of=window_summary.Scores):
    histogram: Histogram
    frozen: Summary
    served_otherwise: int


# Controls.


class Control(Stored, of=controls.Control):
    action: Literal["silence", "end_silence", "retire", "resume"]
    by: str
    at: datetime
    reason: str
    until: datetime | None
    kind: alerts.AlertKind | None
    stream: str | None
    version: str | None = field(version=2, absent=None)


class Exclusion(Stored, of=exclusions.Exclusion):
    first: date
    last: date
    reason: str
    by: str
    at: datetime


# A commit.


class Definition(Stored, of=state.SeriesDefinition):
    window: str
    timezone: str
    timed: bool
    alpha: float
    weighted: bool = field(version=2, absent=False)


class PageEntry(Stored, of=entries.PageEntry):
    file: str
    windows: int
    pending: int
    first_pending: datetime | None


class LedgerDay(Stored, of=state.LedgerDay):
    files: int
    written: str


class Reading(Stored, of=reading.Reading):
    form: Literal["features", "outputs", "served"]
    columns: dict[str, str]


class Lease(Stored, of=outbox.Lease):
    host: str
    process: int
    until: datetime


class State(Stored, of=entries.Snapshot, dropped=("silences",)):
    """One object holds the series' state, its outbox and the index of its pages."""

    shape: Definition = field("definition")
    started_at: datetime
    changed_at: datetime
    status: Literal["ok", "below_target", "alert", "pending", "insufficient"]
    newest_row: datetime | None
    held_back: int
    inputs: tuple[str, ...]
    origin: int | None
    keys: tuple[str, ...]
    pages: dict[int, PageEntry]
    alarms: AlarmSettings = field("alarm_settings")
    watch: AlarmState = field("alarm_state")
    spells: tuple[AlertRecord, ...] = field("alert_records")
    findings: Findings
    told: dict[str, dict[str, str]] = field("delivered")
    lease: Lease | None
    tenure: int
    absences: tuple[tuple[datetime, datetime], ...]
    rows_came_at: datetime | None = field(version=3)
    labels_came_at: datetime | None = field(version=3)
    recent_coverage: RecentCoverage | None = field(version=3)
    first_unlabelled: int | None = field(version=3)
    correction: Correction | None = field(version=2)
    ledger_days: dict[str, LedgerDay] = field(version=2, absent={})
    label_delay_seconds: float = field(version=2, absent=0.0)
    exclusions: tuple[Exclusion, ...] = field(version=2, absent=())
    reading: Reading | None = field(version=3)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> entries.Snapshot:
        sent = {name: attributes.pop(name) for name in vars(outbox.Outbox()) if name in attributes}
        pages = attributes.pop("pages")
        return entries.Snapshot(state.State(**attributes), outbox.Outbox(**sent), pages)

    @classmethod
    def dump(cls, value: entries.Snapshot) -> Mapping[str, Any]:
        return {**vars(value.state), **vars(value.outbox), "pages": value.pages}


class Commit(Stored, of=entries.Commit):
    number: int
    previous: str | None
    next_run: str
    state: State = field("snapshot")
    news: str | None = field("metrics")
    documents: dict[str, str] = field(version=2, absent={})


# The documents that a commit names.


class Point(Stored, of=state.Point):
    step: int
    at: datetime
    metrics: dict[str, float]


class MetricsToLog(Stored, of=entries.MetricsToLog):
    points: tuple[Point, ...]
    settled: tuple[int, ...]


class Window(Stored, of=state.Window):
    step: int
    start: datetime | None
    end: datetime | None
    at: datetime
    state: Literal["ok", "under", "over", "pending", "insufficient", "excluded"]
    metrics: dict[str, float]
    verdict: str | None
    excluded: bool = field(version=2, absent=False)


class WindowRecord(Stored, of=state.WindowRecord):
    key: str
    window: Window
    closed: bool
    digest: str
    rows: int
    last_row: datetime | None
    logged: tuple[str, ...]
    aside: bool = field("excluded_from_alarms")
    thresholds: tuple[float, ...] = field(version=2, absent=())
    replayed: bool = field(version=2, absent=False)
    broken: tuple[BrokenInput, ...] = field(version=2, absent=())
    revisions: int = field(version=3, absent=0)


class Page(Stored, of=entries.Page):
    records: dict[int, WindowRecord]
    batches: dict[int, str] = field("summaries")


class Fingerprint(Stored, of=fingerprint.Fingerprint):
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


class WindowSummary(Stored, of=window_summary.WindowSummary):
    summary: Summary
    fingerprint: Fingerprint
    times: tuple[datetime | None, datetime | None]
    calibration_rows: int
    scores: Scores | None = field(version=2)

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> window_summary.WindowSummary:
        first, last = attributes.pop("times")
        return window_summary.WindowSummary(first=first, last=last, **attributes)

    @classmethod
    def dump(cls, value: window_summary.WindowSummary) -> Mapping[str, Any]:
        return {**vars(value), "times": (value.first, value.last)}


class Summaries(Stored):
    batches: dict[int, WindowSummary]


# A catalog's params, a series run's tag, and the gate's records.


class Series(Stored, of=entries.Series):
    key: str
    generation: int
    model: str
    stream: str
    experiment_id: str
    run_id: str
    ledger_id: str = field("history_id")
    restated_from: str


class Heartbeat(Stored, of=entries.Heartbeat):
    ran_at: datetime
    interval: float
    follows: str
    gaps: tuple[float, ...]


class ReportFacts(Stored, of=entries.ReportFacts):
    title: str
    target: str
    reference: Reference
    sensitivity: str | None
    notes: tuple[str, ...]


class Move(Stored, of=entries.Move):
    alias: str
    action: Literal["promote", "rollback"]
    version: str
    holder: str | None
    earlier: tuple[str, ...]
    request: str
    run_id: str


class HandMove(Stored, of=entries.HandMove):
    alias: str
    version: str | None
    noticed_at: datetime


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
METRICS: Document[entries.MetricsToLog] = Document(MetricsToLog)
PAGE: Document[entries.Page] = Document(Page)
SUMMARIES: Document[dict[str, dict[int, window_summary.WindowSummary]]] = Document(Summaries)
SERIES: Document[entries.Series] = Document(Series)
HEARTBEAT: Document[entries.Heartbeat] = Document(Heartbeat)
REPORT_FACTS: Document[entries.ReportFacts] = Document(ReportFacts)
MOVE: Document[entries.Move] = Document(Move)
CONTROL: Document[controls.Control] = Document(Control)
HAND_MOVE: Document[entries.HandMove] = Document(HandMove)
DECISION: Document[dict[str, Any]] = Document(Decision)
ROLLBACK: Document[dict[str, Any]] = Document(Rollback)
# Written for people and their programs, and never read back.
ALERTS_FILE_VERSION = 1
