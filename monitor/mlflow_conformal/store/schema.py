"""The documents that runs hold. What a release has stored must open in all later ones.

A dataclass that is not named here is stored by its fields. A key keeps its name, and one that old data
lacks takes its field's default, which must therefore never change.
"""

import base64
from collections.abc import Mapping
from datetime import datetime
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from mlflow_conformal.model.model_schema import Histogram
from mlflow_conformal.series import controls, state, window_summary
from mlflow_conformal.stats.conformal import adaptive
from mlflow_conformal.store import entries
from mlflow_conformal.store.migrations import RETIRED_KEYS, upgrade_commit
from mlflow_conformal.stored import Document, Stored, field, schema_of

for _kind, _keys in RETIRED_KEYS.items():
    schema_of(_kind, dropped=_keys)

# A commit.


class Pool(Stored, of=adaptive.Pool):
    @classmethod
    def load(cls, attributes: dict[str, Any]) -> adaptive.Pool:
        return adaptive.Pool(bins=tuple(accumulate(attributes.pop("bins"))), **attributes)

    @classmethod
    def dump(cls, value: adaptive.Pool) -> Mapping[str, Any]:
        # The steps from bin to bin have fewer digits than the bins.
        return vars(value) | {"bins": tuple(np.diff((0, *value.bins)).tolist())}


class State(Stored, of=entries.Contents, inlined=(state.State, controls.Outbox), dropped=("silences",)):
    """One object holds the series' state, its outbox and the index of its pages."""

    pages: dict[int, entries.PageEntry]
    shape = field("definition")
    alarms = field("alarm_settings")
    watch = field("alarm_state")
    spells = field("alert_records")
    told = field("delivered")
    absences = field("others_served")

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> entries.Contents:
        sent = {name: attributes.pop(name) for name in vars(controls.Outbox()) if name in attributes}
        pages = attributes.pop("pages")
        return entries.Contents(state.State(**attributes), controls.Outbox(**sent), pages)

    @classmethod
    def dump(cls, value: entries.Contents) -> Mapping[str, Any]:
        return {**vars(value.state), **vars(value.outbox), "pages": value.pages}


class Commit(Stored, of=entries.Commit):
    state = field("contents")
    news = field("metrics")


# The documents that a commit names.


class WindowRecord(Stored, of=state.WindowRecord):
    aside = field("excluded_from_alarms")


class Page(Stored, of=entries.Page):
    batches = field("summaries")


class Scores(Stored, of=window_summary.Scores):
    histogram: Histogram


class Fingerprint(Stored):
    count: int
    digest: str
    smallest: str

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> window_summary.Fingerprint:
        rows, labels = np.frombuffer(base64.b64decode(attributes["smallest"]), "<u8").reshape(2, -1)
        sums = divmod(int(attributes["digest"], 16), 2**64)
        return window_summary.Fingerprint(attributes["count"], *sums, rows, labels)

    @classmethod
    def dump(cls, value: window_summary.Fingerprint) -> Mapping[str, Any]:
        packed = base64.b64encode(np.concatenate([value.rows, value.labels]).astype("<u8").tobytes())
        return {"count": value.count, "digest": value.digest, "smallest": packed.decode()}


class WindowSummary(Stored, of=window_summary.WindowSummary, dropped=("first", "last")):
    fingerprint: Fingerprint
    ids: Fingerprint | None = field(version=3)
    times: tuple[datetime | None, datetime | None]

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
CONTROL: Document[controls.Control] = Document(controls.Control)
HAND_MOVE: Document[entries.HandMove] = Document(entries.HandMove)
DECISION: Document[dict[str, Any]] = Document(Decision)
ROLLBACK: Document[dict[str, Any]] = Document(Rollback)
# Written for people and their programs, and never read back.
ALERTS_FILE_VERSION = 1
