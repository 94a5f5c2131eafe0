"""What a monitoring job found."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from mlflow_conformal.alerts import Alert
from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.monitoring.recording import Observed
from mlflow_conformal.report.chart import chart_svg
from mlflow_conformal.report.trends import Timeline, coverage_chart
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.series.controls import Control
from mlflow_conformal.series.state import AlertChange, SeriesStore, Status, Window
from mlflow_conformal.series.verdict import Verdict, series_verdict
from mlflow_conformal.stats.alarms.alarm_state import Sensitivity
from mlflow_conformal.stats.alarms.budget import healthy_band
from mlflow_conformal.stats.alarms.coverage import Shortfall
from mlflow_conformal.stats.metrics.evaluation import coverage_tables
from mlflow_conformal.text import Displayed, Plain


@dataclass(frozen=True)
class Repair:
    """What ``repair`` did, and ``why``. ``model`` is the new version, if there is one."""

    model: str | None
    promoted: bool
    why: str


@dataclass(frozen=True, kw_only=True, repr=False)
class MonitorResult(Displayed, Plain):
    """The state of a series after a job.

    ``windows`` are all that the input touches, new or already recorded, in time order. ``alerts`` are
    those firing, and those resolved since the first of these windows. ``message`` is the sentence of the
    ``verdict``, and then any advice.

    ``rows`` counts what is in no figure: ``late``, ``relabelled``, ``without_time``, ``in_future``,
    ``other_version``, ``stray_time``, ``unpredictable`` and ``held_back``. ``exit_code`` is the command's: 1
    if a notice is ``undelivered``, else 3 if an alert in ``fail_on`` is firing, else 0. ``shortfall`` is
    coverage that is measurably short though no alert says so; it sends no notice and sets no exit code.
    ``band`` is the healthy range of coverage.

    ``repair`` is None unless it was asked for. Once it has moved the alias, the ``alerts`` are resolved, and
    ``status`` and ``exit_code`` are the new version's. The rest is of the ``model`` that was replaced.

    A ``dry_run`` has no run, and its ``timeline`` says when each alert would have fired and ended.
    """

    model: str
    stream: str
    run_id: str = ""
    url: str = ""
    status: Status | Literal["retired"]
    verdict: Verdict
    message: str
    exit_code: int
    windows: tuple[Window, ...] = ()
    new_windows: int = 0
    alerts: tuple[Alert, ...] = ()
    shortfall: Shortfall | None = None
    advice: Advice | None = None
    sensitivity: Sensitivity | None = None
    coverage_by: Mapping[str, Any] = field(default_factory=dict)
    rows: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...]
    sent: tuple[str, ...] = ()
    undelivered: tuple[str, ...] = ()
    band: tuple[float, float] | None = None
    silences: tuple[Control, ...] = ()
    repair: Repair | None = None
    dry_run: bool = False
    timeline: tuple[AlertChange, ...] = ()
    _view: SeriesView | None = field(default=None, compare=False)

    def _headline(self) -> str:
        return self.message

    def _picture(self) -> str:
        view = self._view
        return chart_svg(coverage_chart(Timeline.of(view)), 680, 200) if view and view.windows else ""


def job_result(job: Job, store: SeriesStore, observed: Observed) -> MonitorResult:
    """Return what a job found, once ``store`` has its update. It has no run yet, and has sent nothing."""
    policy, measured, update, state = job.policy, observed.measured, observed.update, observed.update.state
    latest = [record.window for _, record in sorted(update.records.items())]
    windows = tuple(update.records[step].window for step in update.steps.values())
    failing = any({alert.kind, alert.severity} & job.options.alarms.failing for alert in state.firing)
    known, late = set(update.before.alerts if update.before else ()), update.late.values()
    resolved = [
        alert
        for alert in state.alerts
        if alert.state == "resolved" and (alert not in known or _touches(alert, windows))
    ]
    verdict = series_verdict(state, store, policy)
    band = healthy_band(policy.reference, state.alarm_settings)
    view = SeriesView(
        policy.title,
        job.ref.uri,
        policy.stream,
        verdict,
        policy.as_of,
        policy.timezone,
        policy.target,
        policy.reference,
        band,
        latest,
        alerts=state.alerts,
    )
    return MonitorResult(
        _view=view,
        model=job.ref.uri,
        stream=policy.stream,
        status=state.status,
        verdict=verdict,
        message=verdict.message,
        exit_code=3 if failing else 0,
        windows=windows,
        new_windows=len(update.new),
        alerts=(*state.firing, *resolved),
        shortfall=state.shortfall,
        advice=state.findings.advice,
        sensitivity=policy.sensitivity(state, latest),
        coverage_by=coverage_tables(measured.summary, policy.reference),
        rows={
            "late": sum(each.new for each in late),
            "relabelled": sum(each.relabelled for each in late),
            "without_time": measured.left_out.without_time,
            "in_future": measured.left_out.in_future,
            "other_version": measured.left_out.other_version,
            "stray_time": measured.left_out.stray,
            "unpredictable": measured.left_out.unpredictable.total(),
            "held_back": measured.held_back,
        },
        notes=observed.notes,
        band=band,
    )


def handed_over(result: MonitorResult, serving: MonitorResult, now: datetime) -> MonitorResult:
    """Return the result of a job on a version that has since lost its alias to the one ``serving``."""
    ended = (
        replace(each, state="resolved", until=now.isoformat(), message=result.verdict.without_advice(each))
        if each.state == "firing"
        else each
        for each in result.alerts
    )
    assert result.repair is not None
    return replace(
        result,
        status=serving.status,
        exit_code=serving.exit_code,
        message=serving.message if serving.status == "alert" else result.repair.why,
        alerts=(*(each for each in serving.alerts if each.state == "firing"), *ended),
    )


def _touches(alert: Alert, windows: tuple[Window, ...]) -> bool:
    return bool(windows and alert.until and datetime.fromisoformat(alert.until) >= windows[0].at)
