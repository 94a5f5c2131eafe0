"""What alerts say: the size of the effect, since when, and what to do."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from mlflow_conformal import names
from mlflow_conformal.alerts import UNDER, Alert
from mlflow_conformal.series.measurements import LeftOut
from mlflow_conformal.series.state import Window, WindowRecord
from mlflow_conformal.series.status import Figure, dates
from mlflow_conformal.series.window_policy import WindowPolicy, in_zone
from mlflow_conformal.stats.alarms.alarm_state import Sensitivity
from mlflow_conformal.stats.alarms.budget import Budget
from mlflow_conformal.stats.alarms.coverage import FiringAlarm
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.outcomes import COVERAGE
from mlflow_conformal.text import (
    abridge,
    counted,
    describe_duration,
    exact_percent,
    listed,
    percent,
    when,
    with_interval,
)

_MEASURES = {"brier": "the Brier score", "miscalibration": "miscalibration"}
_RECOVERIES = {
    **dict.fromkeys(UNDER, "{rate}{where} is no longer too low"),
    "coverage_over": "coverage{where} is no longer too high",
    "width_drift": "{cost} is back near its value at calibration",
    "calibration_drift": "the probabilities are back near their quality at calibration",
    "model_drift": "the model no longer needs a large correction",
    "unusable_rows": "nearly all rows can be used again",
    "stale_data": "rows are arriving again",
    "labels_overdue": "labels are no longer overdue",
}
RECOVERING = "The alert ends when this recovery has lasted."


def _group(segment: tuple[str, str]) -> str:
    return "=".join(map(abridge, segment))


def _where(segment: tuple[str, str] | None) -> str:
    return f" for {_group(segment)}" if segment else ""


def _cost(policy: WindowPolicy) -> str:
    promise = policy.reference.promise
    return "width" if promise == COVERAGE else f"the {promise.cost}"


def _held_to(expected: float, policy: WindowPolicy) -> str:
    if abs(expected - (1 - policy.reference.alpha)) < 1e-9:
        return f"a target of {exact_percent(expected)}"
    return f"its usual {percent(expected)}"


def alarm_message(
    alarm: FiringAlarm,
    alert: Alert,
    policy: WindowPolicy,
    figure: Figure | None = None,
    *,
    from_the_start: bool = True,
    corrected: bool = False,
) -> str:
    """A ``figure`` replaces the alarm's own, and need not be of all the rows ``from_the_start``.

    Under correction, the rate is judged as served, and width at calibration's threshold.
    """
    since, promise = when(alert.since, policy.timezone), policy.reference.promise
    found = with_interval(figure.coverage, (figure.low, figure.high)) if figure else percent(alarm.value)
    if alarm.budget and alarm.only_budget:
        spent = budget_sentence(alarm.budget, policy)
        return f"{policy.title}: {promise.rate} has been too low since {since}. {spent}"
    if alarm.measure == "frozen_coverage":
        return (
            f"{policy.title}: the threshold has needed a large correction since {since}. Without it, "
            f"{promise.rate} would be {found} against a target of {exact_percent(alarm.expected)}."
        )
    if alarm.measure == "coverage":
        rate = f"corrected {promise.rate}" if corrected else promise.rate
        effect = f"{rate}{_where(alert.segment)} is {found} against {_held_to(alarm.expected, policy)}"
    else:
        change = f", {alarm.value / alarm.expected - 1:+.0%}" if alarm.expected > 0 else ""
        cost = promise.cost if promise == COVERAGE else _cost(policy)
        cost += " without correction" if corrected else ""
        spell = percent if alarm.measure == "width" and promise.decides else "{:.4g}".format
        now, before = spell(alarm.value), spell(alarm.expected)
        effect = f"{_MEASURES.get(alarm.measure, cost)} is {now} against {before} at calibration"
        effect += change if alarm.measure != "miscalibration" else ""
    lasted = "" if from_the_start else f"and has been too {'low' if alarm.direction == 'under' else 'high'} "
    return f"{policy.title}: {effect}, {lasted}since {since}."


def budget_sentence(budget: Budget, policy: WindowPolicy) -> str:
    """Say what a person can check. Windows that are not whole days, or parts of one, are counted as such."""
    days = round(budget.steps * policy.step_days, 6)
    count, unit = (days, "day") if policy.calendar and days.is_integer() else (budget.steps, "window")
    span = unit if count == 1 else counted(count, unit)
    had = policy.reference.promise.verb(past=True)
    sentence = f"The last {span} {had} {percent(budget.coverage)}, and the limit is {percent(budget.limit)}."
    if budget.coverage >= budget.limit:
        sentence += f" The alert ends at {percent(budget.recovery)}."
    return sentence


def width_crossed(alarm: FiringAlarm, policy: WindowPolicy) -> str:
    was, now = ("small", "large") if alarm.direction == "over" else ("large", "small")
    return f"{_cost(policy)} has gone from too {was} to too {now}, which is a new alert"


def source_sentence(rows: int, dates: str, policy: WindowPolicy) -> str:
    return f"The figures are from {counted(rows, policy.reference.promise.row)}, {dates}."


def worst_sentence(worst: Figure, policy: WindowPolicy) -> str:
    assert worst.segment is not None
    return (
        f"It is worst where {_group(worst.segment)}: {percent(worst.coverage)} against "
        f"{_held_to(worst.expected, policy)}."
    )


def waiting_sentence(later: Sequence[WindowRecord]) -> str:
    """Say what has come since the windows that a verdict rests on."""
    rows = sum(each.rows for each in later)
    waiting = sum(each.awaited.rows - each.awaited.labelled for each in later)
    labels = f", and {counted(waiting, 'waits', 'wait')} for labels" if waiting else ""
    return f"{counted(rows, 'later row is', 'later rows are')} not judged yet{labels}." if rows else ""


def unlabelled_sentence(summary: Summary, policy: WindowPolicy) -> str:
    """Rows without a label may be the very misses, so a share that could hide a shortfall is stated."""
    share = 1 - summary.awaited(policy.reference.promise).label_share
    if share <= policy.alarms.coverage_tolerance(policy.reference.alpha):
        return ""
    return f"That leaves out the {percent(share)} of those {policy.awaited_row}s that have no label."


def unheard_sentence(summary: Summary, policy: WindowPolicy) -> str:
    """Name the segments that a figure hardly speaks for. A decision counts only some of the labelled rows."""
    least = 0 if policy.reference.promise.decides else summary.total.label_share / 2
    unheard = [
        _group((column, value))
        for column, tallies in summary.by_segment.items()
        for value, tally in sorted(tallies.items())
        if tally.rows >= policy.min_labels and tally.label_share <= least
    ]
    return f"Few or no {policy.reference.promise.row}s are from {listed(unheard)}." if unheard else ""


def coverage_sentence(figure: Figure, dates: str, policy: WindowPolicy, *, provisional: bool) -> str:
    found, promise = with_interval(figure.coverage, (figure.low, figure.high)), policy.reference.promise
    return (
        f"{f'Provisional {promise.rate}' if provisional else promise.rate.title()} is {found} against a "
        f"target of {exact_percent(figure.expected)}, on {counted(figure.rows, promise.row)} from {dates}."
    )


def correction_sentence(uncorrected: float | None, width_ratio: float | None, policy: WindowPolicy) -> str:
    """Say what correction bought, and what it cost."""
    if uncorrected is None:
        return ""
    sentence = f"Without correction it would be {percent(uncorrected)}."
    if width_ratio is None:
        return sentence
    if policy.reference.promise != COVERAGE:
        return f"{sentence} Correction multiplies {_cost(policy)} by {width_ratio:.2f}."
    served = "sets" if policy.reference.task == "multiclass" else "intervals"
    return f"{sentence} The corrected {served} are {width_ratio:.2f} times as wide."


def corrected_sentence(figure: Figure, *, is_low: bool) -> str:
    found = with_interval(figure.coverage, (figure.low, figure.high))
    return f"Even corrected, it is only {found}." if is_low else f"As served, with correction, it is {found}."


def resolved_message(alert: Alert, until: str, policy: WindowPolicy, why: str | None = None) -> str:
    """``why`` replaces the news of a recovery, for an alert that ends without one."""
    rate, where = policy.reference.promise.rate, _where(alert.segment)
    recovery = _RECOVERIES[alert.kind].format(rate=rate, cost=_cost(policy), where=where)
    span = f"{when(alert.since, policy.timezone)} to {when(until, policy.timezone)}"
    return f"{policy.title}: {why or recovery}. The alert covered {span}."


def unrecovered(
    segment: tuple[str, str], window: Window, policy: WindowPolicy, *, merged: bool
) -> str | None:
    """Say why a segment's alert ends after ``window``, unless the segment has recovered."""
    figures, rate = window.figures, policy.reference.promise.rate
    if merged:
        return f"the alert{_where(segment)} has merged into the alert on all rows, whose {rate} is too low"
    if not {names.segment_coverage(*segment), names.class_coverage(segment[1])} & figures.keys():
        return f"the alert{_where(segment)} ends because that group no longer has labelled rows"
    alpha = policy.reference.alpha
    if figures.get(names.COVERAGE_HIGH, 1) < 1 - alpha - policy.alarms.coverage_tolerance(alpha):
        return f"{rate}{_where(segment)} no longer stands out, since that of all rows is low"
    return None


def stale_message(since: str, limit: timedelta, policy: WindowPolicy) -> str:
    return (
        f"{policy.title}: no rows since {when(since, policy.timezone)}, which is more than "
        f"{describe_duration(limit)}. Check the job that writes them, and that this version is served."
    )


def overdue_message(record: WindowRecord, policy: WindowPolicy) -> str:
    waited = describe_duration(policy.longest_pause if policy.label_delay is None else policy.label_delay)
    return (
        f"{policy.title}: {record.awaited.label_share:.0%} of the "
        f"{counted(record.awaited.rows, policy.awaited_row)} from {dates([record.window], policy)} have a "
        f"label, {waited} later. Check the source of labels, and that the input still holds those rows."
        + " If labels take this long, set --label-delay."
        * (policy.label_delay is None)
    )


def unusable_message(unusable: int, rows: int, left_out: LeftOut, policy: WindowPolicy) -> str:
    why = left_out.cause or "Their times lie years from the others. Check the job that writes them."
    return f"{policy.title}: {unusable:,} of the latest {counted(rows, 'row')} could not be monitored. {why}"


def sensitivity_sentence(sensitivity: Sensitivity | None) -> str:
    if sensitivity is None:
        return "With so few labels in a window, this monitor would not notice a fall."

    def fall(size: float, windows: int | None) -> str:
        return f"a lasting fall of {100 * size:.1f} points within about {counted(windows or 0, 'window')}"

    seen = f"This monitor would notice {fall(sensitivity.fall, sensitivity.windows)}"
    if sensitivity.critical_fall == sensitivity.fall:
        return f"{seen}."
    if sensitivity.critical_fall is None:
        return f"{seen}. Days swing too much for any fall to be called critical."
    return f"{seen}, and would call critical {fall(sensitivity.critical_fall, sensitivity.critical_windows)}."


def end_of(time: datetime, zone: str) -> str:
    """Return when a window ends. A bare date would be taken to include that day."""
    local = in_zone(time, zone)
    if local.hour or local.minute:
        return when(time, zone)
    return f"the end of {when(time - timedelta(hours=12), zone).partition(',')[0]}"
