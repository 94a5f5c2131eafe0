"""Self-correcting coverage in a series: when a settled window moves the threshold, and from when that serves.

A new threshold starts at a window's edge, once the labels behind it were due. That time follows from the
windows alone and not from when a job ran, so daily jobs and one backfill arrive at the same thresholds.
"""

from dataclasses import replace
from datetime import timedelta

from mlflow_conformal import names
from mlflow_conformal.model.thresholds import Schedule, Threshold, in_force
from mlflow_conformal.series.state import Correction, Records, Window, WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import Scores, WindowSummary
from mlflow_conformal.stats.alarms.coverage import FiringAlarm, watch_model_drift

# A fault is easily missed in a small window, so it is taken to last this many more.
_WINDOWS_IN_DOUBT = 2


def thresholds_of(correction: Correction | None, window: Window) -> tuple[float, ...]:
    """Return the thresholds that a new window was served with; none stand for calibration's."""
    return in_force(correction.schedule, window.start or window.at).values if correction else ()


def served_schedule(correction: Correction | None, records: Records) -> Schedule:
    """Return what is known before a job of the thresholds that its input's windows were served with."""
    recorded = [Threshold(each.window.start or each.window.at, each.thresholds) for each in records.values()]
    end = max((each.window.at for each in records.values()), default=None)
    coming = correction.schedule if correction else ()
    if end is not None:
        coming = Threshold(end, in_force(coming, end).values), *(each for each in coming if each.since > end)
    return (*sorted(recorded, key=lambda each: each.since), *coming)


def held_by(record: WindowRecord, records: Records) -> tuple[str, ...]:
    """Name the broken inputs that keep a window from moving the thresholds."""
    step = record.window.step
    earlier = (records[each] for each in range(step - _WINDOWS_IN_DOUBT, step) if each in records)
    counted = (each for each in (record, *earlier) if not each.window.excluded)
    return tuple(dict.fromkeys(fault.column for each in counted for fault in each.broken))


def ready_steps(correction: Correction, records: Records, policy: WindowPolicy) -> list[int]:
    """Return the settled steps to learn from now. Each waits for earlier ones that are not yet due."""
    if not correction.waiting or policy.label_delay is None:
        return sorted(correction.waiting)
    awaited = (
        step
        for step, each in records.items()
        if not (each.window.settled or policy.is_due(each.window) or each.excluded_from_alarms)
    )
    first = min(awaited, default=None)
    return sorted(step for step in correction.waiting if first is None or step < first)


def learn(
    correction: Correction, record: WindowRecord, scores: Scores, newest: Window, policy: WindowPolicy
) -> Correction:
    """Move the thresholds by one settled window. ``newest`` is the last window whose threshold is fixed."""
    assert policy.calibration is not None
    adapter, calendar, window = policy.calibration.adapter, policy.calendar, record.window
    due = window.at + (policy.label_delay or timedelta())
    since = max(due, newest.at, *(each.since for each in correction.schedule[-1:]))
    if calendar:
        number = calendar.number(since)
        number += calendar.start(number) < since
        since, delay = calendar.start(number), number - calendar.number(window.at) + 1
    else:
        span = window.at - window.start if window.start else None
        delay = 1 + max(newest.step - window.step, round((due - window.at) / span) if span else 0)
    pools = adapter.learn(correction.pools, scores.histogram, record.thresholds, delay)
    earlier = (each for each in correction.schedule if each.since < since)
    values = tuple(adapter.thresholds(pools).tolist())
    return replace(correction, pools=pools, schedule=(*earlier, Threshold(since, values)))


def carried_on(correction: Correction | None, records: Records, policy: WindowPolicy) -> Correction | None:
    """Return what the next job starts from: without thresholds that can serve no more, or reset."""
    if correction is None or policy.reset_threshold:
        return Correction() if policy.adapt else None
    newest = max((each.window.at for each in records.values()), default=policy.as_of)
    current = in_force(correction.schedule, min(newest, policy.as_of))
    schedule = tuple(each for each in correction.schedule if each.since >= current.since)
    return replace(correction, schedule=schedule)


def settled(
    correction: Correction, record: WindowRecord, scores: Scores, days: float | None, policy: WindowPolicy
) -> Correction:
    """Put a window that has settled in line, and judge the model by its misses at calibration's threshold."""
    window, reference = record.window, policy.reference
    frozen = scores.frozen.total.counted(reference.summary.total.clumping)
    model_drift = watch_model_drift(
        correction.model_drift,
        frozen.labelled - frozen.covered,
        frozen.labelled,
        step=window.step,
        alpha=reference.alpha,
        expected=1 - (reference.summary.total.coverage or 1 - reference.alpha),
        days=days or 1.0,
    )
    waiting = (*correction.waiting, window.step) if policy.adapt else correction.waiting
    return replace(correction, model_drift=model_drift, waiting=waiting)


def firing_model_drift(correction: Correction | None, alpha: float) -> list[FiringAlarm]:
    if correction is None or (drift := correction.model_drift).fired_step is None:
        return []
    facts = drift.fired_step, drift.onset_step or 0, drift.frozen_coverage, 1 - alpha, drift.rows
    return [FiringAlarm("model_drift", "warning", drift.direction, None, "frozen_coverage", *facts)]


def closing_metrics(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> dict[str, float]:
    """Return the figures of correction that need no labels."""
    if rows.scores is None or policy.calibration is None:
        return {}
    metrics, frozen = {}, rows.scores.frozen
    if not rows.served_otherwise:
        thresholds = record.thresholds or (policy.calibration.threshold(),)
        metrics[names.ADAPT_THRESHOLD] = thresholds[-1]
    if frozen.width.mean > 0 and rows.summary.width.count == frozen.width.count:
        metrics[names.ADAPT_WIDTH_RATIO] = rows.summary.width.mean / frozen.width.mean
    return metrics
