"""The verdict on a series. Alerts, pages, the terminal and the JSON all take their figures from here."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from mlflow_conformal.alerts import UNDER, Alert, AlertKind
from mlflow_conformal.series import messages, status
from mlflow_conformal.series.alerting import AlertRecords, segment_of
from mlflow_conformal.series.correction import firing_model_drift
from mlflow_conformal.series.state import AlertRecord, Records, SeriesStore, State, Status, SummaryOf
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import UNMOVED
from mlflow_conformal.stats.alarms.alarm_state import firing_alarms
from mlflow_conformal.stats.alarms.budget import healthy_band
from mlflow_conformal.stats.alarms.coverage import FiringAlarm
from mlflow_conformal.text import Plain, percent

Tone: TypeAlias = Literal["ok", "waiting", "warning", "critical"]

# The word for each status, and its tone.
STANDINGS: dict[Status, tuple[str, Tone]] = {
    "alert": ("Alert", "critical"),
    "below_target": ("Below target", "warning"),
    "insufficient": ("Too little evidence", "waiting"),
    "pending": ("Waiting for labels", "waiting"),
    "ok": ("Healthy", "ok"),
}
_WINDOWS_SEARCHED = 64


@dataclass(frozen=True)
class Verdict(Plain):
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
    coverage: status.Figure | None = None
    worst: status.Figure | None = None
    uncorrected: float | None = None
    width_ratio: float | None = None

    @property
    def message(self) -> str:
        return _joined(self.sentence, self.advice or "")

    def without_advice(self, alert: Alert) -> str:
        """Return an alert's message for a place that gives the advice once."""
        return alert.message.removesuffix(f" {self.advice}")


def series_verdict(state: State, store: SeriesStore, policy: WindowPolicy) -> Verdict:
    """Return the verdict on a ``state``, whose windows are in ``store``. It does not depend on the clock."""
    records = store.records(state.findings.steps, latest=_WINDOWS_SEARCHED)
    period = status.judged_period(state, records, store.summary, policy)
    figures, bounds = _figures(period, state, policy), _which_bounds(period, state, policy)
    is_low = status.is_low(period, state, policy, surely=True)
    is_short = is_low or bool(state.shortfall and not figures.provisional)
    if not state.firing:
        word, tone = STANDINGS[state.status]
        top = healthy_band(policy.reference, state.alarm_settings)[1]
        if state.status == "ok" and period.served.total.interval[0] > top:
            word, tone = "Above target", "waiting"
        figures = replace(figures, word=word, tone="warning" if is_short else tone)
        if state.status == "ok":
            records = store.records(range(period.windows[-1].step, max(records) + 1))
        worst = figures.worst if is_short else None
        where = messages.worst_sentence(worst, policy) if worst else ""
        sentence = _joined(_sentence(figures, period, records, policy), where, bounds)
        return replace(figures, sentence=sentence, worst=worst)
    alert, advice = state.firing[0], state.findings.advice if status.alarming(state.alert_records) else None
    told = alert.message.removesuffix(f" {advice.sentence}") if advice else alert.message
    # An alert about something else must not hide low coverage.
    also = ""
    if figures.coverage and alert.kind == "model_drift":
        also = messages.corrected_sentence(figures.coverage, is_low=is_low)
    elif is_short and alert.kind not in (*UNDER, "coverage_over"):
        also = _measured(figures, period, policy)
    return replace(
        figures,
        word=f"Alert ({alert.severity})",
        tone=alert.severity,
        sentence=_joined(told, also, bounds),
        advice=advice.sentence if advice else None,
        since=alert.since,
        worst=figures.worst if alert.kind in UNDER else None,
    )


def with_explanations(
    state: State, records: Records, summary_of: SummaryOf, policy: WindowPolicy
) -> AlertRecords:
    """Return the alerts, with the period's figures and the advice in those that alarms raised."""
    if not (firing := status.alarming(state.alert_records)):
        return state.alert_records
    period, advice = status.Period.of(state.findings.steps, records, summary_of), state.findings.advice
    alarms = _alarms(state, policy)

    def reworded(record: AlertRecord) -> AlertRecord:
        alert = record.alert
        told = _told(record, alarms.get((alert.kind, alert.segment)), period, state, policy)
        return replace(record, alert=replace(alert, message=_joined(told, advice.sentence if advice else "")))

    return tuple(reworded(each) if each in firing else each for each in state.alert_records)


def _told(
    record: AlertRecord, alarm: FiringAlarm | None, period: status.Period, state: State, policy: WindowPolicy
) -> str:
    alert, corrected = record.alert, period.uncorrected is not None
    if alarm is None:
        return alert.message
    days = {"coverage": period.days, "frozen_coverage": period.uncorrected_days}.get(alarm.measure, [])
    if not (figure := status.figure_of(days, alarm.expected, alert.segment, policy)):
        return messages.alarm_message(alarm, alert, policy, corrected=corrected)
    spelled, from_the_start = period.dates(policy), period.windows[0].step == record.onset_step
    sentences = [
        messages.alarm_message(
            alarm, alert, policy, figure, from_the_start=from_the_start, corrected=corrected
        )
    ]
    if alarm.only_budget:
        sentences.append(messages.coverage_sentence(figure, spelled, policy, provisional=False))
    else:
        sentences.append(messages.source_sentence(figure.rows, spelled, policy))
        tolerance = state.alarm_settings.coverage_tolerance(policy.reference.alpha)
        if alarm.budget:
            sentences.append(messages.budget_sentence(alarm.budget, policy))
        elif alarm.measure == "coverage" and abs(figure.coverage - figure.expected) < tolerance:
            sentences.append(messages.RECOVERING)
    if alert.kind in UNDER and not alert.segment and (worst := _worst(period, state, policy)):
        sentences.append(messages.worst_sentence(worst, policy))
    return _joined(*sentences)


def _alarms(state: State, policy: WindowPolicy) -> dict[tuple[AlertKind, status.Segment | None], FiringAlarm]:
    firing = (
        *firing_alarms(state.alarm_state, policy.reference, state.alarm_settings),
        *firing_model_drift(state.correction, policy.reference.alpha),
    )
    return {(each.kind, segment_of(each, policy)): each for each in firing}


def _figures(period: status.Period, state: State, policy: WindowPolicy) -> Verdict:
    """Return a verdict that has its figures, and no words yet."""
    blank = Verdict("", "waiting", "")
    if not period.windows:
        return blank
    first, last, served, frozen = period.windows[0], period.windows[-1], period.served, period.uncorrected
    comparable = frozen and frozen.width.mean > 0 and frozen.width.count == served.width.count
    return replace(
        blank,
        period=period.dates(policy),
        start=first.start.isoformat() if first.start else None,
        end=last.end.isoformat() if last.end else None,
        steps=tuple(each.step for each in period.windows),
        provisional=not first.settled,
        coverage=status.figure_of(period.days, policy.reference.target, None, policy),
        worst=_worst(period, state, policy),
        uncorrected=frozen.total.coverage if frozen else None,
        width_ratio=served.width.mean / frozen.width.mean if frozen and comparable else None,
    )


def _worst(period: status.Period, state: State, policy: WindowPolicy) -> status.Figure | None:
    alerted = {key: each.expected for (_, key), each in _alarms(state, policy).items() if key}
    if state.firing and (leading := state.firing[0].segment) in alerted:
        return status.figure_of(period.days, alerted[leading], leading, policy)
    return status.worst_group(period, alerted, policy)


def _sentence(figures: Verdict, period: status.Period, records: Records, policy: WindowPolicy) -> str:
    promise = policy.reference.promise
    opening, closing = {
        "Healthy": ("is healthy", ""),
        "Below target": ("is below its target", "An alert fires if this lasts."),
        "Above target": ("is above its target", "Its predictions were wider than these rows needed."),
        "Waiting for labels": ("is waiting for labels, or for a window to end", ""),
        "Too little evidence": (f"has too few recent {promise.row}s to judge", ""),
    }[figures.word]
    if figures.word in ("Healthy", "Above target"):
        last = period.windows[-1]
        opening += f" up to {messages.end_of(last.at, policy.timezone)}" if last.end else ""
        later = [each for step, each in records.items() if step > last.step and not each.excluded_from_alarms]
        closing = _joined(closing, messages.waiting_sentence(later))
    elif figures.provisional:
        if figures.word == "Waiting for labels":
            opening = "is waiting for labels"
        opening += f", and so far its {promise.rate} is too low" * (figures.tone == "warning")
        closing = "No alert can fire on these windows until they settle."
    elif figures.word == "Below target" and (found := figures.coverage) and found.high >= found.expected:
        closing = f"These rows fell short, though days swing so much that it may pass. {closing}"
    unknown = f"Its latest settled windows have no {promise.row if promise.decides else 'label'}s."
    unknown = unknown if figures.steps else "No window has settled yet."
    return _joined(f"{policy.title} {opening}.", _measured(figures, period, policy) or unknown, closing)


def _measured(figures: Verdict, period: status.Period, policy: WindowPolicy) -> str:
    if not (figures.coverage and figures.period):
        return ""
    return _joined(
        messages.coverage_sentence(figures.coverage, figures.period, policy, provisional=figures.provisional),
        "" if figures.provisional else messages.unlabelled_sentence(period.served, policy),
        messages.unheard_sentence(period.served, policy),
        messages.correction_sentence(figures.uncorrected, figures.width_ratio, policy),
    )


def _which_bounds(period: status.Period, state: State, policy: WindowPolicy) -> str:
    """A version that was made from bounds moves them, so its verdict is not on those in the log."""
    served, is_raw = period.served, state.reading and state.reading.form == "outputs"
    if not (is_raw and UNMOVED in served.counts and served.total.coverage is not None):
        return ""
    if policy.reference.promise.side:
        return "It judges the logged bound as it moves it."
    unmoved = (served.weighted_counts or served.counts).get(UNMOVED, 0) / served.total.labelled_weight
    return (
        f"It judges the logged bounds as it moves them, which cover {percent(served.total.coverage)}. "
        f"As logged, they cover {percent(unmoved)}; to judge them so, give --predictions."
    )


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
