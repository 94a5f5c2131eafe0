"""From a series' past and an input's measurements to its next state."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.series import alert_records, gaps
from mlflow_conformal.series.advising import Diagnoser
from mlflow_conformal.series.correction import carried_on
from mlflow_conformal.series.exclusions import remembered
from mlflow_conformal.series.findings import investigate
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.outbox import Outbox
from mlflow_conformal.series.placement import place, restate
from mlflow_conformal.series.read_plan import open_records
from mlflow_conformal.series.settling import Settling
from mlflow_conformal.series.state import Correction, State, Update, WindowRecord
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.series.verdict import explained
from mlflow_conformal.series.window_policy import WindowPolicy, judge_status


def update_series(
    past: SeriesStore,
    measured: Measurements,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
    superseded: SeriesStore | None = None,
) -> Update:
    """Take an input into a series. The same arguments give the same update, and nothing is written.

    ``superseded`` is the series that a new one restates.
    """
    state = past.state or State(policy.definition, policy.as_of, policy.as_of)
    earlier = superseded.state if superseded and superseded.state else state
    exclusions = remembered(earlier.exclusions, policy.exclusions, forget=policy.forgets_exclusions)
    policy = replace(policy, exclusions=exclusions)
    if superseded and _has_same_windows(superseded, policy):
        placed, kept = restate(superseded, measured)
    else:
        placed, kept = place(past, state, measured, policy), {}
    unpredictable = measured.left_out.unpredictable
    arrivals = kept | {
        step: measured.arrivals[slot].with_unpredictable(unpredictable[slot])
        for slot, step in placed.steps.items()
    }
    samples = {placed.steps[slot]: sample for slot, sample in measured.samples.items()}
    known = dict(sorted((open_records(past, policy) | past.records(arrivals)).items()))
    checks = {placed.steps[slot]: sample for slot, sample in measured.input_checks.items()}

    correction = state.correction or (Correction() if policy.adapt else None)
    windows = Settling(past, policy, placed, dict(known), state.alarm_state, state.alert_records, correction)
    windows.take_in(
        arrivals,
        more_metrics=lambda step: (
            diagnoser.metrics(samples.get(step)) or _drift_metrics(placed.restated.get(step))
        ),
        broken_inputs=lambda step: diagnoser.surely_broken(checks.get(step) or samples.get(step)),
    )

    state = replace(
        _with_activity(state, measured, known, windows, policy.as_of),
        absences=measured.plan.absences,
        ledger_days=measured.ledger_days or {},
        label_delay_seconds=delay.total_seconds() if (delay := policy.label_delay) else 0.0,
        exclusions=exclusions,
        silences=policy.silences,
        reading=policy.reading or earlier.reading,
        origin=placed.origin,
        keys=placed.keys,
        inputs=placed.inputs,
        alarm_settings=policy.alarms,
        alarm_state=windows.alarm_state,
        correction=carried_on(windows.correction, windows.records, policy),
    )
    alerts = gaps.follow_missing_rows(windows.alerts, state.newest_row or state.started_at, policy)
    if policy.reset_threshold:
        alerts = alert_records.lift(alerts, "model_drift", policy)
    if placed.steps and max(placed.steps.values()) == max(windows.records):
        by_slot = {slot: windows.records[step] for slot, step in placed.steps.items()}
        alerts = gaps.follow_unusable_rows(alerts, measured, by_slot, policy)
    alerts = gaps.follow_missing_labels(alerts, windows.records.values(), policy)
    alerts, findings = alert_records.trimmed(alerts, past.outbox), state.findings
    if not all(windows.records[point.step].excluded_from_alarms for point in windows.points):
        given = {step: measured.arrivals[slot].whole for slot, step in placed.steps.items()}
        findings = investigate(
            windows.records, windows.summary, samples, given, alerts, policy, diagnoser, state.absences
        )
        found = replace(state, alert_records=alerts, findings=findings)
        alerts = explained(found, windows.records, windows.summary, policy)
    outbox = past.outbox
    if superseded and superseded.state:
        if superseded.state.correction and not (policy.adapt or policy.reset_threshold):
            raise InputError(
                "This series corrects its threshold, and restating it would end that. Add --adapt to work "
                "the threshold out again, or --reset-threshold to return to calibration's."
            )
        outbox = Outbox(superseded.outbox.delivered, tenure=superseded.outbox.tenure + 1)
        alerts = alert_records.inherit(alerts, superseded.state.alert_records, outbox, policy)
    state = replace(state, alert_records=alerts, findings=findings)
    status = judge_status(state, windows.records.values(), policy, had_rows=measured.is_evidence)

    return Update(
        state=replace(state, status=status),
        outbox=outbox,
        records=windows.records,
        summaries={step: windows.summary(step) for step in sorted({*windows.changed, *windows.marked})},
        points=tuple(windows.points),
        settled=tuple(windows.settled),
        before=past.state,
        steps=placed.steps,
        new=frozenset(placed.steps.values()).difference(known),
        untaken=windows.untaken(),
        alarm_changes=tuple(windows.alarm_changes),
    )


def _has_same_windows(superseded: SeriesStore, policy: WindowPolicy) -> bool:
    old = superseded.state
    return bool(
        old and old.origin is not None and old.definition == policy.definition and superseded.counts.windows
    )


def _drift_metrics(record: WindowRecord | None) -> dict[str, float]:
    """Drift is measured on rows, so a window that is restated without them keeps what it had."""
    metrics = record.window.metrics if record else {}
    return {name: value for name, value in metrics.items() if name.startswith(names.DRIFT_PREFIXES)}


def _with_activity(
    state: State, measured: Measurements, known: Mapping[int, WindowRecord], windows: Settling, now: datetime
) -> State:
    """Return the state with the times at which rows and labels last came."""
    grown = [
        each.last or now
        for step, each in windows.changed.items()
        if step not in known or each.rows > known[step].rows
    ]
    seen = [state.newest_row, measured.left_out.newest_of_other_version, *grown]
    # Rows that fill no window yet still show that rows are coming.
    if measured.cutting and measured.held_back not in (0, state.held_back):
        seen.append(measured.cutting.newest_row or now)
        state = replace(state, changed_at=now, only_labels_since=None, held_back=measured.held_back)
    if windows.changed:
        state = replace(
            state, changed_at=now, only_labels_since=None if grown else state.only_labels_since or now
        )
    return replace(state, newest_row=max(filter(None, seen), default=None))
