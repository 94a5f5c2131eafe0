"""The verdict on a series. Alerts, pages, the terminal and the JSON all take their figures from here."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert, AlertKind
from mlflow_conformal.series import messages
from mlflow_conformal.series.alert_records import AlertRecords, segment_of
from mlflow_conformal.series.correction import firing_model_drift
from mlflow_conformal.series.figures import (
    Figure,
    Segment,
    expected_of_mix,
    figure_of,
    tally_of,
    worst_group,
)
from mlflow_conformal.series.period import RECENT_WINDOWS, Period, alarming, dates
from mlflow_conformal.series.state import AlertRecord, State, WindowRecord
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.alarms.alarm_state import FiringAlarm, firing_alarms, healthy_band

Tone: TypeAlias = Literal["ok", "waiting", "warning", "critical"]
_Alarms: TypeAlias = Mapping[tuple[AlertKind, Segment | None], FiringAlarm]

_WINDOWS_SEARCHED = 64


@dataclass(frozen=True)
class Verdict:
    """How a series stands, in a ``word`` and a ``sentence``, with the figures of one period.

    ``since`` is when the gravest alert's trouble began. ``period`` spells the windows ``steps``, which run
    from ``start`` to ``end``. They are ``provisional`` if they still wait for labels. ``coverage`` is of all
    their labelled rows, and ``worst`` of one group. Under correction, ``uncorrected`` is the coverage at
    calibration's threshold, and ``width_ratio`` the served width over the width at that threshold.
    """

    word: str
    tone: Tone
    sentence: str
    advice: str | None = None
    since: str | None = None
    period: str | None = None
    start: str | None = None
    end: str | None = None
    steps: tuple[int, ...] = ()
    provisional: bool = False
    coverage: Figure | None = None
    worst: Figure | None = None
    uncorrected: float | None = None
    width_ratio: float | None = None

    @property
    def message(self) -> str:
        return _joined(self.sentence, self.advice or "")

    def without_advice(self, alert: Alert) -> str:
        """Return an alert's message for a place that gives the advice once."""
        return alert.message.removesuffix(f" {self.advice}")

    def to_dict(self) -> dict[str, Any]:
        def plain(figure: Figure | None) -> dict[str, Any] | None:
            if figure is None:
                return None
            segment = figure.segment and {"column": figure.segment[0], "value": figure.segment[1]}
            return {**asdict(figure), "segment": segment}

        figures = {"coverage": plain(self.coverage), "worst": plain(self.worst)}
        return {**vars(self), "steps": list(self.steps), **figures}


def series_verdict(state: State, store: SeriesStore, policy: WindowPolicy) -> Verdict:
    """Return the verdict on a ``state``, whose windows are in ``store``. It does not depend on the clock."""
    records = store.records(state.findings.steps, latest=_WINDOWS_SEARCHED)
    period = _period(state, records, store.summary, policy)
    figures = _figures(period, state, policy)
    word, tone = _standing(figures, period, state, policy)
    sentence = _sentence(word, tone, figures, policy)
    if not state.firing:
        worst = figures.worst if tone == "warning" and word != "Above target" else None
        where = messages.worst_sentence(worst, policy) if worst else ""
        return replace(figures, word=word, tone=tone, sentence=_joined(sentence, where), worst=worst)
    alert, advice = state.firing[0], state.findings.advice if alarming(state.alert_records) else None
    told = alert.message.removesuffix(f" {advice.sentence}") if advice else alert.message
    # An alert about something else must not hide low coverage.
    also = ""
    if tone == "warning" and figures.coverage and alert.kind == "model_drift":
        also = messages.short_despite_correction(figures.coverage)
    elif tone == "warning" and alert.kind not in ("coverage_under", "coverage_over"):
        also = _measured(figures, policy)
    return replace(
        figures,
        word=f"Alert ({alert.severity})",
        tone=alert.severity,
        sentence=_joined(told, also),
        advice=advice.sentence if advice else None,
        since=alert.since,
        worst=figures.worst if alert.kind == "coverage_under" else None,
    )


def explained(
    state: State,
    records: Mapping[int, WindowRecord],
    summary_of: Callable[[int], WindowSummary],
    policy: WindowPolicy,
) -> AlertRecords:
    """Return the alerts, with the period's figures and the advice in those that alarms raised."""
    if not (firing := alarming(state.alert_records)):
        return state.alert_records
    period, advice = Period.of(state.findings.steps, records, summary_of), state.findings.advice
    alarms = _alarms(state, policy)

    def reworded(record: AlertRecord) -> AlertRecord:
        alert = record.alert
        told = _told(alert, alarms.get((alert.kind, alert.segment)), period, state, policy)
        return replace(record, alert=replace(alert, message=_joined(told, advice.sentence if advice else "")))

    return tuple(reworded(each) if each in firing else each for each in state.alert_records)


def _told(alert: Alert, alarm: FiringAlarm | None, period: Period, state: State, policy: WindowPolicy) -> str:
    if alarm is None:
        return alert.message
    rows = {"coverage": period.served, "frozen_coverage": period.uncorrected}.get(alarm.measure)
    figure = rows and figure_of(tally_of(rows, alert.segment, policy), alarm.expected)
    if not figure:
        return messages.alarm_message(alarm, alert.segment, alert.since, policy)
    first = period.windows[0]
    worst = _worst(period, state, policy) if (alert.kind, alert.segment) == ("coverage_under", None) else None
    tolerance = state.alarm_settings.coverage_tolerance(policy.reference.alpha)
    is_back = alarm.measure == "coverage" and abs(figure.coverage - figure.expected) < tolerance
    return _joined(
        messages.alarm_message(
            replace(alarm, value=figure.coverage, low=figure.low, high=figure.high),
            alert.segment,
            alert.since,
            policy,
            from_the_start=first.step == alarm.onset_step,
        ),
        messages.source_sentence(figure.rows, dates(period.windows, policy)),
        messages.RECOVERING if is_back else "",
        messages.worst_sentence(worst, policy) if worst else "",
    )


def _alarms(state: State, policy: WindowPolicy) -> _Alarms:
    firing = (
        *firing_alarms(state.alarm_state, policy.reference, state.alarm_settings),
        *firing_model_drift(state.correction, policy.reference.alpha),
    )
    return {(each.kind, segment_of(each, policy)): each for each in firing}


def _period(
    state: State,
    records: Mapping[int, WindowRecord],
    summary_of: Callable[[int], WindowSummary],
    policy: WindowPolicy,
) -> Period:
    """Return the latest settled windows, unless pending ones are all there is, or show a fall."""
    steps = list(state.findings.steps)
    kinds = {each.alert.kind for each in alarming(state.alert_records)}
    if kinds & {"coverage_under", "coverage_over", "model_drift"}:
        return Period.of(steps, records, summary_of)
    ended = (step + 1 for step in steps if records[step].window.state in ("under", "over"))
    first = state.shortfall.first_step if state.shortfall else max(ended, default=None)
    steps = [step for step in steps if first is None or step >= first] or steps[-1:]
    settled = Period.of(steps, records, summary_of)
    if _is_low(settled, state, policy, surely=True):
        return settled
    labels = {
        step: each.window.metrics.get(names.ROWS_LABELLED, 0)
        for step, each in sorted(records.items())
        if each.closed
        and not (each.window.settled or each.excluded_from_alarms)
        and step > min(steps or [step - 1])
    }
    waiting = [step for step, count in labels.items() if count >= policy.min_labels]
    waiting = waiting or [step for step, count in labels.items() if count]
    pending = Period.of(waiting[-RECENT_WINDOWS:], records, summary_of)
    is_news = state.status == "pending" or not settled.served.total.labelled
    return pending if waiting and (is_news or _is_low(pending, state, policy, surely=True)) else settled


def _is_low(period: Period, state: State, policy: WindowPolicy, *, surely: bool) -> bool:
    """Whether coverage is short by more than the tolerance; if ``surely``, by more than chance as well."""
    total, alpha = period.served.total, policy.reference.alpha
    if total.coverage is None:
        return False
    expected = 1 - alpha if period.windows[0].settled else expected_of_mix(period.served, policy)
    floor = round(expected - state.alarm_settings.coverage_tolerance(alpha), 12)
    return total.coverage < floor and (not surely or total.interval[1] < expected)


def _figures(period: Period, state: State, policy: WindowPolicy) -> Verdict:
    """Return a verdict that has its figures, and no words yet."""
    if not period.windows:
        return Verdict("", "waiting", "")
    first, last, served, frozen = period.windows[0], period.windows[-1], period.served, period.uncorrected
    comparable = frozen and frozen.width.mean > 0 and frozen.width.count == served.width.count
    return Verdict(
        "",
        "waiting",
        "",
        period=dates(period.windows, policy),
        start=first.start.isoformat() if first.start else None,
        end=last.end.isoformat() if last.end else None,
        steps=tuple(each.step for each in period.windows),
        provisional=not first.settled,
        coverage=figure_of(served.total, round(1 - policy.reference.alpha, 12)),
        worst=_worst(period, state, policy),
        uncorrected=frozen.total.coverage if frozen else None,
        width_ratio=served.width.mean / frozen.width.mean if frozen and comparable else None,
    )


def _worst(period: Period, state: State, policy: WindowPolicy) -> Figure | None:
    alerted = {key: each.expected for (_, key), each in _alarms(state, policy).items() if key}
    if state.firing and (leading := state.firing[0].segment) in alerted:
        return figure_of(tally_of(period.served, leading, policy), alerted[leading], leading)
    return worst_group(period.served, alerted, policy)


def _standing(figures: Verdict, period: Period, state: State, policy: WindowPolicy) -> tuple[str, Tone]:
    """Return what the figures alone say. They must bear out "Healthy", and not merely fail to refute it."""
    is_short = _is_low(period, state, policy, surely=True)
    if figures.provisional:
        return "Waiting for labels", "warning" if is_short else "waiting"
    if is_short or state.shortfall:
        return "Below target", "warning"
    if state.status == "pending":
        return "Waiting for labels", "waiting"
    if state.status == "insufficient" or not figures.coverage or _is_low(period, state, policy, surely=False):
        return "Too little evidence", "waiting"
    if figures.coverage.low > healthy_band(policy.reference, state.alarm_settings)[1]:
        return "Above target", "waiting"
    return "Healthy", "ok"


def _sentence(word: str, tone: Tone, figures: Verdict, policy: WindowPolicy) -> str:
    opening, closing = {
        "Healthy": ("is healthy", ""),
        "Below target": (
            "is below its target",
            "No alert fires until the alarm is sure that this will last.",
        ),
        "Above target": ("is above its target", "Its predictions are wider than they need to be."),
        "Waiting for labels": ("is waiting for labels, or for a window to end", ""),
        "Too little evidence": ("has too few recent labelled rows to judge", ""),
    }[word]
    if figures.provisional:
        opening = "is waiting for labels" + ", and so far its coverage is too low" * (tone == "warning")
        closing = "No alert can fire on these windows until they settle."
    unknown = "Its latest settled windows have no labels." if figures.steps else "No window has settled yet."
    return _joined(f"{policy.title} {opening}.", _measured(figures, policy) or unknown, closing)


def _measured(figures: Verdict, policy: WindowPolicy) -> str:
    if not (figures.coverage and figures.period):
        return ""
    return _joined(
        messages.coverage_sentence(figures.coverage, figures.period, provisional=figures.provisional),
        messages.correction_sentence(figures.uncorrected, figures.width_ratio, policy),
    )


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
