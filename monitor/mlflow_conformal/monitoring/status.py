"""The public ``status`` and ``history``: what jobs have found, as objects, tables and Prometheus' text.

Prometheus' samples have no time and no label named ``job`` or ``instance``, as the textfile collector and the
Pushgateway require.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import pandas as pd
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.errors import InputError
from mlflow_conformal.pages.health import STATUSES, Health, ModelHealth, model_health
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.series.controls import Control, is_muted
from mlflow_conformal.series.state import BEGINNING, Window
from mlflow_conformal.series.status import Figure
from mlflow_conformal.series.verdict import Verdict
from mlflow_conformal.spellings import suggestion
from mlflow_conformal.stats.alarms.coverage import Shortfall
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import AliasHistory, AliasTimeline, follows_tag
from mlflow_conformal.store.aliases import bypassed_aliases, find_version
from mlflow_conformal.store.catalog import MissingHistoryError, find_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.registry import alias_in, registered_at, resolve
from mlflow_conformal.store.series_runs import is_retired, lost_histories, require_name, require_not_purged
from mlflow_conformal.store.snapshot import LastJob, read_fleet, take_snapshot
from mlflow_conformal.text import Displayed, Plain

_LABELS = ("model", "version", "stream")
# By the name that each has among a monitor's figures.
_FIGURES = {
    "coverage": "The share of labelled rows that were covered, in the period that the report judges.",
    "coverage_low": "The low end of the 95% interval of coverage.",
    "coverage_high": "The high end of the 95% interval of coverage.",
    "coverage_target": "The coverage that the model promises.",
    "labelled_rows": "The labelled rows of that period.",
    "provisional": "1 if that period still waits for labels.",
    "width": "The mean width of the predictions of that period.",
    "brier_score": "The Brier score of that period.",
    "alerts_firing": "The alerts that are firing.",
    "last_job_age_seconds": "The time since the monitor's last job finished.",
    "evidence_age_seconds": "The time since the last settled window ended.",
}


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
        statuses = {each.status for each in (*current, *self.unmonitored)}
        return 4 if statuses & {"stopped", "missing"} else 0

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
    return read_status(name, datetime.now(UTC))


def read_status(name: str | None, now: datetime, *, update_tags: bool = False) -> Overview:
    if name is not None:
        require_name(name)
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


def exposition(overview: Overview, now: datetime) -> bytes:
    """Return a gauge for each figure. One that is unknown has no sample, nor has a replaced version."""
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="conformal", registry=registry)

    status = gauge(
        "status", "1 for the status that the monitor has, and 0 for the others.", *_LABELS, "status"
    )
    alerts = gauge("alerts", "The alerts that are firing, by kind.", *_LABELS, "kind", "severity", "silenced")
    figures = {name: gauge(name, meaning, *_LABELS) for name, meaning in _FIGURES.items()}
    gauge("status_timestamp_seconds", "When these figures were read.").set(now.timestamp())
    for each in (*overview.unmonitored, *overview.monitors):
        if each.status == "replaced":
            continue
        labels = (each.name, each.version or "", each.stream)
        for word in (word for word in STATUSES if word not in ("replaced", "retired")):
            status.labels(*labels, word).set(word == each.status)
        kinds = Counter((one.kind, one.severity, is_muted(one, each.silences)) for one in each.alerts)
        for (kind, severity, silenced), count in kinds.items():
            alerts.labels(*labels, kind, severity, str(silenced).lower()).set(count)
        # Without a history, not even "no alerts" is known.
        for name, value in vars(each.figures).items() if each.run_id and each.status != "missing" else ():
            if value is None:
                continue
            is_share = name == "width" and each.rate != "coverage"
            if (own := "act_share" if is_share else names.of_rate(name, each.rate)) not in figures:
                figures[own] = gauge(own, f"As conformal_{name}, for a model that acts on rows.", *_LABELS)
            figures[own].labels(*labels).set(value)
    return generate_latest(registry)


def history(model_uri: str, *, stream: str = "default") -> pd.DataFrame:
    """Return the recorded windows of a version, or of all the versions that have held an alias.

    There is a row for each window, in time order. The columns are ``version``, ``start``, ``end``, ``state``
    and then each metric. The figures of a ``pending`` window are provisional.

    Example:
        coverage = mc.history("models:/churn@champion")["coverage/empirical"]

    Args:
        model_uri: Such as ``models:/churn@champion`` or ``models:/churn/3``.
        stream: The stream that the jobs were given.
    """
    with store_errors():
        alias = AliasHistory(model_uri, resolve(model_uri), stream)
        catalog, name = find_catalog(alias.ref.name), alias_in(model_uri) or ""
        timeline = take_snapshot(catalog).timeline if catalog and name else AliasTimeline({})
        terms = timeline.terms.get(name, ())
        if not (series := _holders_series(alias, {each.version for each in terms})):
            _require_known_stream(alias)
        if not alias.generations():
            require_not_purged(alias.ref, stream)
        logs = [CommitLog(each) for each in series]
        # No other version is known to have served before the first holder.
        first = find_version(alias.ref.name, str(terms[0].version)) if terms else None
        since = registered_at(first) if first else None
        served = [
            (int(each.series.version) if alias.ref.version else None, window)
            for each in logs
            for window in (record.window for record in each.records(latest=each.counts.windows).values())
            # While it was a shadow, a version's windows are not the alias's.
            if not (window.start and window.end)
            or not timeline.was_anothers(name, each.series.version, window.start, window.end, since)
        ]
    zone = next((each.state.definition.timezone for each in reversed(logs) if each.state), "UTC")
    # The sort is stable, so windows without times keep the order of their steps.
    return _frame(sorted(served, key=lambda each: each[1].start or BEGINNING), zone)


def _require_known_stream(alias: AliasHistory) -> None:
    known = sorted({each.stream for each in runs.current_series(find_catalog(alias.ref.name))})
    if alias.stream not in (known or [names.DEFAULT_STREAM]):
        hint = suggestion(str(alias.stream), known) if known else "No job has monitored it."
        raise InputError(f"{alias.ref.name} has no stream {alias.stream!r}. {hint}")


def _holders_series(alias: AliasHistory, holders: Collection[str | None]) -> list[Series]:
    """Return the series that a URI means, the present holder's last. A version's URI means one at most."""
    own, catalog = alias.generations()[-1:], find_catalog(alias.ref.name)
    if catalog is None or not alias_in(alias.uri):
        return own
    tag = follows_tag(alias.uri, alias.ref.key, alias.stream)

    def was_followed(generations: Sequence[Series]) -> bool:
        return any((run := runs.series_run(each)) and tag in run.data.tags for each in generations)

    earlier = [
        series
        for generations in runs.all_series(catalog).values()
        if (series := generations[-1]).stream == alias.stream and series not in own
        if series.version in holders or was_followed(generations)
    ]
    return [*sorted(earlier, key=lambda each: (len(each.model), each.model)), *own]


def _frame(found: Sequence[tuple[int | None, Window]], zone: str) -> pd.DataFrame:
    windows = [window for _, window in found]

    def times(values: Sequence[datetime | None]) -> pd.Series:
        return pd.Series(pd.to_datetime(values, utc=True)).dt.tz_convert(zone)

    front = pd.DataFrame(
        {
            "version": pd.array([version for version, _ in found], dtype="Int64"),
            "start": times([each.start for each in windows]),
            "end": times([each.end for each in windows]),
            "state": pd.Series([each.state for each in windows], dtype=str),
        }
    )
    metrics = pd.DataFrame([each.metrics for each in windows], dtype=float)
    rates = tuple(name.removesuffix("target") for name in names.TARGETS)
    order = sorted(metrics.columns, key=lambda name: (not name.startswith(rates), name))
    return pd.concat([front, metrics[order]], axis=1)
