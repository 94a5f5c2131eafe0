"""From a series' past and an input's summaries to its next state."""

from collections.abc import Mapping
from dataclasses import replace

from mlflow_conformal import names
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.errors import InputError
from mlflow_conformal.series import alerting
from mlflow_conformal.series.alerting import AlertRecords
from mlflow_conformal.series.controls import Outbox, remembered
from mlflow_conformal.series.correction import carried_on
from mlflow_conformal.series.measurements import Measurements, Placement
from mlflow_conformal.series.read_plan import open_records
from mlflow_conformal.series.settling import Settling
from mlflow_conformal.series.state import (
    Correction,
    Findings,
    Records,
    SeriesStore,
    State,
    Update,
    latest_records,
)
from mlflow_conformal.series.status import judge_status, recent_steps
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.stats.alarms.coverage import RecentCoverage


def advance(
    past: SeriesStore,
    measured: Measurements,
    placed: Placement,
    policy: WindowPolicy,
    broken: Mapping[int, tuple[BrokenInput, ...]],
    superseded: SeriesStore | None = None,
) -> Update:
    """Take an input into a series. The same arguments give the same update, and nothing is written.

    ``broken`` has the faulty inputs of each step that was checked. ``superseded`` is the series that a new
    one restates.
    """
    state = past.state or State(policy.definition, policy.as_of, policy.as_of)
    earlier = superseded.state if superseded and superseded.state else state
    exclusions = remembered(earlier.exclusions, policy.exclusions, forget=policy.forgets_exclusions)
    policy = replace(policy, exclusions=exclusions)
    inputs = {**placed.kept} | {
        step: measured.windows[slot].with_unpredictable(measured.left_out.unpredictable[slot])
        for slot, step in placed.steps.items()
    }
    known = dict(sorted((open_records(past, policy) | past.records(inputs)).items()))
    recent = state.recent_coverage or _from_stored_windows(past, state, policy)
    windows = Settling(
        past,
        policy,
        placed,
        dict(known),
        state.alarm_state,
        recent,
        state.alert_records,
        state.correction or (Correction() if policy.adapt else None),
        outdated=None if state.recent_coverage else recent.newest,
    )
    windows.take_in(inputs, broken)
    records = windows.records
    known = past.records(records.keys() - known.keys() - windows.changed.keys()) | known

    state = replace(
        _with_activity(state, measured, known, windows),
        others_served=measured.plan.others_served,
        ledger_days=measured.ledger_days or {},
        label_delay_seconds=delay.total_seconds() if (delay := policy.label_delay) else 0.0,
        exclusions=exclusions,
        reading=policy.reading or earlier.reading,
        origin=placed.origin,
        keys=placed.keys,
        inputs=placed.inputs,
        alarm_settings=policy.alarms,
        alarm_state=windows.alarm_state,
        recent_coverage=windows.recent,
        first_unlabelled=_first_unlabelled(state, records, policy),
        correction=carried_on(windows.correction, records, policy),
    )
    alerts = alerting.trimmed(_with_gaps(windows, state, measured, policy), past.outbox)
    outbox = past.outbox
    if superseded and superseded.state:
        if superseded.state.correction and not (policy.adapt or policy.reset_threshold):
            raise InputError(
                "This series corrects its threshold, and restating it would end that. Add --adapt to work "
                "the threshold out again, or --reset-threshold to return to calibration's."
            )
        outbox = Outbox(superseded.outbox.delivered, tenure=superseded.outbox.tenure + 1)
        alerts = alerting.inherit(alerts, superseded.state.alert_records, outbox, policy)
    update = Update(
        state=replace(state, alert_records=alerts),
        outbox=outbox,
        records=records,
        summaries={step: windows.summary(step) for step, each in records.items() if each != known.get(step)},
        points=tuple(windows.points),
        closed=tuple(windows.closed),
        settled=(*windows.revised, *windows.settled),
        before=past.state,
        steps=placed.steps,
        new=frozenset(placed.steps.values()).difference(known),
        late=windows.late,
        revised=tuple(windows.revised),
        skewed=tuple(windows.skewed),
        alarm_changes=tuple(windows.alarm_changes),
    )
    state = update.state
    if update.has_news:
        settled = (step for step, each in sorted(records.items()) if each.window.settled)
        judged = [step for step in settled if not records[step].excluded_from_alarms]
        state = replace(state, findings=Findings(tuple(recent_steps(judged, alerts, policy))))
    records = past.records(state.findings.steps) | records
    status = judge_status(state, records, windows.summary, policy, had_rows=measured.is_evidence)
    return replace(update, state=replace(state, status=status))


def _from_stored_windows(past: SeriesStore, state: State, policy: WindowPolicy) -> RecentCoverage:
    """Start a budget from the windows of a series that was stored without one."""
    recent, judge = RecentCoverage(state.alarm_state.coverage), policy.coverage_judge
    # An alert may have begun in the 28 days before the last 28.
    for record in latest_records(past, 2 * judge.steps + past.counts.pending):
        metrics = record.window.figures
        if record.window.settled and record.window.counted and not record.excluded_from_alarms:
            rows = max(round(metrics.get(names.ROWS_EFFECTIVE, record.window.counted)), 1)
            recent = judge.spent(recent, (record.window.step, rows, round(metrics[names.COVERAGE] * rows)))
    return recent


def _with_gaps(windows: Settling, state: State, measured: Measurements, policy: WindowPolicy) -> AlertRecords:
    steps, records = windows.placed.steps, windows.records
    alerts = alerting.follow_missing_rows(windows.alerts, state, policy)
    if policy.reset_threshold:
        alerts = alerting.lift(alerts, "model_drift", policy)
    if steps and max(steps.values()) == max(records):
        by_slot = {slot: records[step] for slot, step in steps.items()}
        alerts = alerting.follow_unusable_rows(alerts, measured, by_slot, policy)
    return alerting.follow_missing_labels(alerts, state, records.values(), policy)


def _first_unlabelled(state: State, records: Records, policy: WindowPolicy) -> int | None:
    oldest = max(records, default=0) - policy.revisable_steps
    steps = [step for step, each in records.items() if each.window.settled and each.labelled < each.rows]
    # Nothing is known to have changed in the windows that this job has not opened.
    if state.first_unlabelled is not None and max(state.first_unlabelled, oldest) < min(records):
        steps.append(max(state.first_unlabelled, oldest))
    return min((step for step in steps if step >= oldest), default=None)


def _with_activity(state: State, measured: Measurements, known: Records, windows: Settling) -> State:
    """Return the state with the times at which rows and labels last came."""
    policy = windows.policy
    now, changed = policy.as_of, {step: (known.get(step), windows.records[step]) for step in windows.changed}
    grown = [new.last_row or now for old, new in changed.values() if old is None or new.rows > old.rows]
    # Rows that fill no window yet still show that rows are coming.
    if measured.cutting and measured.held_back not in (0, state.held_back):
        grown.append(measured.cutting.newest_row or now)
        state = replace(state, changed_at=now, held_back=measured.held_back)
    times = state.newest_row, measured.left_out.newest_of_other_version, *grown
    newest = max(filter(None, times), default=None)
    if newest != state.newest_row:
        state = replace(state, newest_row=newest, rows_came_at=now)
    if any(
        new.labelled > (old.labelled if old else 0) and policy.has_labels(new)
        for old, new in changed.values()
    ):
        state = replace(state, labels_came_at=now)
    return replace(state, changed_at=now) if changed else state
