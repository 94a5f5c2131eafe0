"""The one status of a series, which its pages, tags and gauges all show, and the windows that it rests on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from mlflow_conformal.alerts import UNDER
from mlflow_conformal.series.figures import expected_of_mix
from mlflow_conformal.series.period import RECENT_WINDOWS, Period, alarming
from mlflow_conformal.series.state import State, Status, WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary


def judge_status(
    state: State,
    records: Mapping[int, WindowRecord],
    summary_of: Callable[[int], WindowSummary],
    policy: WindowPolicy,
    *,
    had_rows: bool,
) -> Status:
    """``ok`` needs recent figures that bear it out. That nothing fires is not enough."""
    if state.firing:
        return "alert"
    status = _evidence(state, records.values(), policy) if had_rows else "insufficient"
    period = judged_period(replace(state, status=status), records, summary_of, policy)
    if period.windows and not period.windows[0].settled:
        return "pending" if status == "ok" else status
    if state.shortfall or is_low(period, state, policy, surely=True):
        return "below_target"
    is_unclear = not period.served.total.labelled or is_low(period, state, policy, surely=False)
    return "insufficient" if status == "ok" and is_unclear else status


def _evidence(state: State, records: Iterable[WindowRecord], policy: WindowPolicy) -> Status:
    """Return ``ok`` while the latest window that could be judged had labels enough, and rows keep coming."""
    closed = (
        each for each in records if each.closed and (each.window.excluded or not each.excluded_from_alarms)
    )
    newest_excluded = None
    for record in sorted(closed, key=lambda each: -each.window.step):
        window = record.window
        if window.state == "excluded" and record.labelled >= policy.min_labels:
            # Its rows and labels came, so the window before may speak for it, though not for long.
            newest_excluded = newest_excluded or window.at
        elif window.settled:
            age = max((newest_excluded or window.at) - window.at, policy.idle_for(state))
            return "ok" if window.state == "ok" and age <= policy.idle_limit else "insufficient"
        # Within a declared delay, pending is the normal state of the newest windows.
        elif policy.label_delay is None or policy.is_due(window):
            return "pending"
    return "insufficient" if newest_excluded else "pending"


def judged_period(
    state: State,
    records: Mapping[int, WindowRecord],
    summary_of: Callable[[int], WindowSummary],
    policy: WindowPolicy,
) -> Period:
    """Return the latest settled windows, unless pending ones are all there is, or show a fall."""
    steps = list(state.findings.steps)
    kinds = {each.alert.kind for each in alarming(state.alert_records)}
    if kinds & {*UNDER, "coverage_over", "model_drift"}:
        return Period.of(steps, records, summary_of)
    ended = (step + 1 for step in steps if records[step].window.state in ("under", "over"))
    first = state.shortfall.first_step if state.shortfall else max(ended, default=None)
    steps = [step for step in steps if first is None or step >= first] or steps[-1:]
    settled = Period.of(steps, records, summary_of)
    if state.shortfall or is_low(settled, state, policy, surely=True):
        return settled
    labels = {
        step: each.window.counted
        for step, each in sorted(records.items())
        if each.closed
        and not (each.window.settled or each.excluded_from_alarms)
        and step > min(steps or [step - 1])
    }
    waiting = [step for step, count in labels.items() if count >= policy.min_labels]
    waiting = waiting or [step for step, count in labels.items() if count]
    pending = Period.of(waiting[-RECENT_WINDOWS:], records, summary_of)
    is_news = state.status == "pending" or not settled.served.total.labelled
    return pending if waiting and (is_news or is_low(pending, state, policy, surely=True)) else settled


def is_low(period: Period, state: State, policy: WindowPolicy, *, surely: bool) -> bool:
    """Whether these very rows are short by more than the tolerance; if ``surely``, and than chance."""
    total, alpha = period.served.total, policy.reference.alpha
    if total.coverage is None:
        return False
    expected = 1 - alpha if period.windows[0].settled else expected_of_mix(period.served, policy)
    floor = round(expected - state.alarm_settings.coverage_tolerance(alpha), 12)
    return total.coverage < floor and (not surely or total.interval[1] < expected)
