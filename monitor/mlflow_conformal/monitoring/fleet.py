"""The state of every monitored model, without running anything."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.display import Displayed
from mlflow_conformal.pages.health import Health, ModelHealth, model_health
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.series.controls import Control
from mlflow_conformal.series.figures import Figure
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.stats.alarms.coverage import Shortfall
from mlflow_conformal.store.aliases import bypassed_aliases
from mlflow_conformal.store.catalog import MissingHistoryError
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.control_log import is_retired, require_name
from mlflow_conformal.store.last_job import LastJob
from mlflow_conformal.store.lost_history import lost_histories
from mlflow_conformal.store.snapshot import read_fleet, take_snapshot
from mlflow_conformal.text import Plain


@dataclass(frozen=True)
class Figures:
    """What a dashboard shows of a monitor. Those that need rows are of the period of its verdict."""

    coverage: float | None = None
    coverage_low: float | None = None
    coverage_high: float | None = None
    coverage_target: float | None = None
    labelled_rows: int | None = None
    provisional: bool = False
    width: float | None = None
    brier_score: float | None = None
    alerts_firing: int = 0
    last_job_age_seconds: float | None = None
    evidence_age_seconds: float | None = None


@dataclass(frozen=True)
class MonitorStatus(Plain):
    """``status`` is the last job's, or ``stopped``, ``missing``, or ``replaced`` once its alias has moved on.

    ``model`` is a URI, of the model ``name``. ``metrics`` are of the last settled window alone. ``rate``
    names what its figures call coverage; where that is a decision's, their width is the share acted on.
    """

    model: str
    stream: str
    status: str
    name: str
    version: str | None = None
    last_run: str | None = None
    evidence_until: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    pending: int = 0
    alerts: tuple[Alert, ...] = ()
    run_id: str = ""
    url: str = ""
    shortfall: Shortfall | None = None
    verdict: Verdict | None = None
    figures: Figures = field(default_factory=Figures)
    silences: tuple[Control, ...] = ()
    rate: str = "coverage"


@dataclass(frozen=True, repr=False)
class Overview(Displayed):
    """``unmonitored`` are the streams of served versions that no job has watched yet."""

    monitors: tuple[MonitorStatus, ...]
    bypassed: tuple[str, ...]
    notes: tuple[str, ...]
    unmonitored: tuple[MonitorStatus, ...] = ()

    @property
    def exit_code(self) -> int:
        """3 if an alert is firing, else 4 if a monitor has stopped or its history is missing."""
        current = [each for each in self.monitors if each.status != "replaced"]
        if any(each.alerts for each in current):
            return 3
        return (
            4 if any(each.status in ("stopped", "missing") for each in (*current, *self.unmonitored)) else 0
        )

    def _headline(self) -> str:
        statuses = Counter(each.status for each in (*self.monitors, *self.unmonitored))
        return (
            ", ".join(f"{count:,} {status}" for status, count in statuses.items()) or "Nothing is monitored."
        )

    def _rows(self) -> list[tuple[str, ...]]:
        every = (*self.monitors, *self.unmonitored)
        rows = [(x.model, x.stream, x.status, x.verdict.sentence if x.verdict else "") for x in every]
        return [("Model", "Stream", "Status", "Verdict"), *rows]

    def to_dict(self) -> dict[str, Any]:
        return {
            "monitors": [each.to_dict() for each in self.monitors],
            "unmonitored": [
                {key: getattr(each, key) for key in ("model", "name", "version", "stream", "status")}
                for each in self.unmonitored
            ],
            "bypassed": list(self.bypassed),
            "notes": list(self.notes),
        }


def status(name: str | None = None) -> Overview:
    """Return how each monitored model stands, as the command ``status`` does. Nothing is written.

    The result has a line for each version's stream in ``monitors``, the command's ``exit_code``, and
    ``to_dict()``.

    Example:
        statuses = {each.model: each.status for each in mc.status().monitors}

    Args:
        name: One registered model; by default all.
    """
    if name is not None:
        require_name(name)
    return read_status(name, datetime.now(UTC))


def read_status(name: str | None, now: datetime, *, update_tags: bool = False) -> Overview:
    lines, unmonitored, bypassed, notes = [], [], [], list[str]()
    with store_errors() as unwritten:
        fleet = read_fleet(name)
        for catalog, versions in fleet:
            try:
                model = model_health(take_snapshot(catalog, versions), now, checks_history=True)
            except MissingHistoryError as error:
                if not is_retired(catalog.name):
                    lines.append(_missing(catalog.name, None))
                    notes.append(str(error))
                continue
            lines += [_line(each, catalog.name, now) for each in model.monitors if each.status != "retired"]
            unmonitored += [_line(each, catalog.name, now) for each in model.unwatched]
            notes += _notes(model, lists_retired=name is not None)
            bypassed += bypassed_aliases(catalog.name) if model.snapshot.model else []
        for ref, why in lost_histories(name):
            if not is_retired(ref.name):
                lines.append(_missing(ref.name, ref.version))
                notes.append(why)
        for catalog, _ in fleet if update_tags else ():
            if not (catalog.is_deleted and is_retired(catalog.name)):
                show_model(catalog.name, in_full=True)
    return Overview(
        tuple(lines), tuple(bypassed), tuple(dict.fromkeys([*notes, *unwritten])), tuple(unmonitored)
    )


def _line(health: Health, name: str, now: datetime) -> MonitorStatus:
    series, last, heartbeat = health.series, health.last, health.heartbeat
    return MonitorStatus(
        model=series.model if series else f"models:/{name}/{health.version}",
        stream=health.stream,
        status=health.status,
        name=name,
        version=health.version,
        last_run=heartbeat.ran_at.isoformat(timespec="seconds") if heartbeat else None,
        evidence_until=last.evidence_until.isoformat() if last and last.evidence_until else None,
        metrics=last.metrics if last else {},
        pending=last.pending if last else 0,
        alerts=health.alerts,
        run_id=series.run_id if series else "",
        url=series.url if series else "",
        shortfall=last.shortfall if last and not health.has_ended else None,
        verdict=health.verdict if last and (last.verdict or health.why) else None,
        figures=_figures(health, now),
        silences=health.silences,
        rate=last.rate if last else "coverage",
    )


def _figures(monitor: Health, now: datetime) -> Figures:
    def age(time: datetime | None) -> float | None:
        return max(round((now - time).total_seconds()), 0) if time else None

    last_job = age(monitor.heartbeat.ran_at if monitor.heartbeat else None)
    if (last := monitor.last) is None:
        return Figures(last_job_age_seconds=last_job)
    coverage = last.verdict.coverage if last.verdict else _of_last_window(last)
    return Figures(
        coverage=coverage.coverage if coverage else None,
        coverage_low=coverage.low if coverage else None,
        coverage_high=coverage.high if coverage else None,
        coverage_target=last.target,
        labelled_rows=coverage.rows if coverage else None,
        provisional=bool(last.verdict and last.verdict.provisional),
        width=last.period_metrics.get(names.WIDTH),
        brier_score=last.period_metrics.get(names.BRIER),
        alerts_firing=len(monitor.alerts),
        last_job_age_seconds=last_job,
        evidence_age_seconds=age(last.evidence_until),
    )


def _of_last_window(last: LastJob) -> Figure | None:
    """Stand in for a verdict, which a job of an earlier release, or one that died, has not left."""
    found = names.as_coverage(last.metrics)
    if names.COVERAGE not in found:
        return None
    coverage, low, high = (found[key] for key in (names.COVERAGE, names.COVERAGE_LOW, names.COVERAGE_HIGH))
    rows = found.get(names.ROWS_COUNTED, found[names.ROWS_LABELLED])
    return Figure(coverage, low, high, round(rows), last.target)


def _missing(name: str, version: str | None) -> MonitorStatus:
    uri = f"models:/{name}/{version}" if version else name
    return MonitorStatus(uri, names.DEFAULT_STREAM, "missing", name, version)


def _notes(model: ModelHealth, *, lists_retired: bool) -> Iterator[str]:
    name, served = model.snapshot.catalog.name, {each.version for each in model.served}
    for each in model.monitors:
        if each.status == "missing":
            yield each.why
        elif each.status == "retired" and lists_retired:
            yield f"Retired. {each.why}"
        elif each.status == "stopped" and each.version not in served:
            yield (
                f"{name} v{each.version} holds no alias, and its monitor has stopped. If it is no longer "
                f"in use, run `mlflow-conformal retire {shlex.quote(name)} --version {each.version}`."
            )
    for each in model.unwatched:
        stream = "" if each.stream == names.DEFAULT_STREAM else f" in the stream {each.stream}"
        for uri in [f"models:/{name}@{alias}" for alias in each.aliases] or [f"models:/{name}/latest"]:
            said = f"{uri} now means {name} v{each.version}, which no job has monitored yet{stream}."
            yield f"{said} {each.why}".strip()
