"""The life of windows: they grow, close and settle, and the alarms take them in."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from mlflow_conformal import names
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.series import correction
from mlflow_conformal.series.alert_records import AlertRecords, follow_alarms
from mlflow_conformal.series.calendar import in_zone
from mlflow_conformal.series.fingerprint import Difference, compare
from mlflow_conformal.series.placement import Placement
from mlflow_conformal.series.state import (
    AlertChange,
    Correction,
    Point,
    Untaken,
    Window,
    WindowRecord,
    WindowState,
    changes,
)
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, WindowPolicy
from mlflow_conformal.series.window_summary import Arrival, WindowSummary, extend
from mlflow_conformal.stats.alarms.alarm_state import AlarmState, firing_alarms, watch_labels, watch_width
from mlflow_conformal.stats.metrics.evaluation import (
    Report,
    label_free_metrics,
    label_metrics,
    with_worst_classes,
)


@dataclass
class Settling:
    """One pass of ``update_series`` over the windows, in the order of their steps.

    It starts from the past's ``records``, ``alarm_state``, ``alerts`` and ``correction``, and renews them.
    Backfilled windows get their state from alarms of their own, which are not kept. ``marked`` are the
    pending windows that a change of the excluded days has reached.
    """

    past: SeriesStore
    policy: WindowPolicy
    placed: Placement
    records: dict[int, WindowRecord]
    alarm_state: AlarmState
    alerts: AlertRecords
    correction: Correction | None
    changed: dict[int, WindowSummary] = field(default_factory=dict)
    marked: set[int] = field(default_factory=set)
    alarm_changes: list[AlertChange] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)
    _excluded_alarm_state: AlarmState = field(default_factory=AlarmState)
    _late: dict[int, Difference] = field(default_factory=dict)
    _unmerged: Counter[str] = field(default_factory=Counter)
    _skewed: list[int] = field(default_factory=list)

    def take_in(
        self,
        arrivals: Mapping[int, Arrival],
        more_metrics: Callable[[int], Mapping[str, float]],
        broken_inputs: Callable[[int], tuple[BrokenInput, ...] | None],
    ) -> None:
        """Take in each step's rows. ``more_metrics`` gives a step further label-free figures as it closes."""
        policy = self.policy
        for step, known in self.records.items():
            if not known.window.settled and (marked := self._with_mark(known)) is not known:
                self.records[step] = marked
                self.marked.add(step)
        waiting = (step for step, record in self.records.items() if policy.changes_unseen(record))
        for step in sorted({*arrivals, *waiting}):
            before, arrival = self.records.get(step), arrivals.get(step)
            if before and before.window.settled:
                self._note_late(before, arrivals[step].whole)
                continue
            rows = self._extended(step, arrival)
            record = before or self._with_mark(self._new_record(step, rows))
            if not _holds(record, rows):
                broken = broken_inputs(step)
                record = replace(
                    _observed(record, rows, policy), broken=record.broken if broken is None else broken
                )
            if not record.closed and policy.has_closed(record.window):
                record = self._close(record, rows, more_metrics(step))
            ready = policy.settles(
                record.window,
                rows.rows,
                rows.labelled,
                in_input=bool(arrival) and step not in self.placed.kept,
            )
            # An odd day may well lack a class.
            may_wait = record.closed and ready and not record.window.excluded
            if may_wait and policy.awaits_a_class(record.window, rows.summary):
                self._skewed.append(step)
            elif record.closed and ready:
                record = self._settle(record, rows)
            if record != before:
                self.records[step], self.changed[step] = record, rows
        self._correct()

    def summary(self, step: int) -> WindowSummary:
        return self.changed.get(step) or self.past.summary(step)

    def untaken(self) -> Untaken:
        return Untaken(self._late, self._unmerged["rows"], self._unmerged["labels"], tuple(self._skewed))

    def _with_mark(self, record: WindowRecord) -> WindowRecord:
        window = record.window
        if (excluded := self.policy.excludes(window.start, window.end)) == window.excluded:
            return record
        return replace(record, window=replace(window, excluded=excluded), excluded_from_alarms=excluded)

    def _note_late(self, record: WindowRecord, rows: WindowSummary) -> None:
        if not _holds(record, rows) and not rows.agrees_with(seen := self.past.summary(record.window.step)):
            difference = compare(seen.fingerprint, rows.fingerprint)
            if difference.new or difference.relabelled or difference.unchecked:
                self._late[record.window.step] = difference

    def _extended(self, step: int, arrival: Arrival | None) -> WindowSummary:
        if arrival is None:
            return self.past.summary(step)
        if (before := self.records.get(step)) is None or _holds(before, arrival.whole):
            return arrival.whole
        extension = extend(self.past.summary(step), arrival)
        self._unmerged.update(rows=extension.unmerged_rows, labels=extension.withdrawn_labels)
        return extension.rows

    def _new_record(self, step: int, rows: WindowSummary) -> WindowRecord:
        calendar, zone = self.policy.calendar, self.policy.timezone
        if calendar and self.placed.origin is not None:
            start, end = (calendar.start(self.placed.origin + step + after) for after in (0, 1))
            window, key = Window(step, start, end, end, "pending", {}), f"{calendar} {start.isoformat()}"
        else:
            first, last = (time and in_zone(time, zone) for time in (rows.first, rows.last))
            window = Window(step, first, last, last or in_zone(self.policy.as_of, zone), "pending", {})
            key = self.placed.keys[step]
        # Every earlier step has had its turn, so all that can bear on this one's threshold is known.
        self._correct()
        published = self.past.state.correction if self.past.state else None
        thresholds = correction.thresholds_of(self.correction, window)
        replayed = self.policy.has_closed(window) and thresholds != correction.thresholds_of(
            published, window
        )
        earlier = self.placed.restated.get(step)
        if earlier and (earlier.thresholds or step in self.placed.kept):
            # A restatement corrects the figures, and cannot change what was served.
            thresholds, replayed = earlier.thresholds, earlier.replayed
        return WindowRecord(
            key,
            window,
            False,
            "",
            0,
            None,
            (),
            step in self.placed.excluded,
            thresholds,
            replayed,
            earlier.broken if earlier else (),
        )

    def _correct(self) -> None:
        """Let the settled windows that are next in turn move the thresholds."""
        if self.correction is None or not self.policy.adapt:
            return
        for step in (ready := correction.ready_steps(self.correction, self.records, self.policy)):
            record, scores = (
                self.records.get(step) or self.past.records([step])[step],
                self.summary(step).scores,
            )
            if scores:
                newest = self.records[max(self.records)].window
                self.correction = correction.learn(self.correction, record, scores, newest, self.policy)
        waiting = tuple(step for step in self.correction.waiting if step not in ready)
        self.correction = replace(self.correction, waiting=waiting)

    def _close(self, record: WindowRecord, rows: WindowSummary, more: Mapping[str, float]) -> WindowRecord:
        window, reference = record.window, self.policy.reference
        logged = {**_label_free_metrics(record, rows, self.policy), **more}
        self.points.append(Point(window.step, window.at, logged))
        window = replace(window, metrics={**window.metrics, **logged})
        record = replace(record, window=window, closed=True, logged=tuple(logged))
        if not record.excluded_from_alarms:
            after = watch_width(
                self.alarm_state,
                rows.frozen,
                reference,
                self.policy.alarms,
                step=window.step,
                days=self._days(window),
            )
            self._follow(after, record, window.at)
        return record

    def _settle(self, record: WindowRecord, rows: WindowSummary) -> WindowRecord:
        window, policy = record.window, self.policy
        logged = {name: value for name, value in window.metrics.items() if name not in record.logged}
        self.points.append(Point(window.step, window.at, logged))
        self.settled.append(window.step)
        if window.excluded:
            return replace(record, window=replace(window, state="excluded"), logged=())
        days = self._days(window)
        after = watch_labels(
            self._excluded_alarm_state if record.excluded_from_alarms else self.alarm_state,
            rows.summary,
            policy.reference,
            policy.alarms,
            step=window.step,
            days=days,
            watch_classes=policy.watch_classes,
        )
        if record.excluded_from_alarms:
            self._excluded_alarm_state = after
        else:
            if self.correction and rows.scores and not correction.held_by(record, self.records):
                self.correction = correction.settled(self.correction, record, rows.scores, days, policy)
            self._follow(after, record, window.at + (policy.label_delay or timedelta()))
        return replace(record, window=replace(window, state=_state_of(after, rows, policy)), logged=())

    def _days(self, window: Window) -> float | None:
        previous = self.records.get(window.step - 1)
        return self.policy.days(window, previous.window if previous else None)

    def _follow(self, alarm_state: AlarmState, record: WindowRecord, due: datetime) -> None:
        reference = self.policy.reference
        firing = (
            *firing_alarms(alarm_state, reference, self.policy.alarms),
            *correction.firing_model_drift(self.correction, reference.alpha),
        )
        self.alarm_state = alarm_state
        before, self.alerts = (
            self.alerts,
            follow_alarms(self.alerts, firing, record, self.records, self.policy),
        )
        self.alarm_changes += changes(before, self.alerts, min(due, self.policy.as_of))


def _holds(record: WindowRecord, rows: WindowSummary) -> bool:
    return (rows.rows, rows.fingerprint.digest) == (record.rows, record.digest)


def _label_free_metrics(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> dict[str, float]:
    return label_free_metrics(rows.summary, policy.reference) | correction.closing_metrics(
        record, rows, policy
    )


def _observed(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> WindowRecord:
    """Bring an unsettled window's provisional figures up to date."""
    metrics = _label_free_metrics(record, rows, policy)
    if record.closed:
        # These were logged at closing and cannot be taken back, so rows since then are counted apart.
        metrics = {name: value for name, value in record.window.metrics.items() if name in record.logged}
        if (late := rows.rows - metrics[names.ROWS]) > 0:
            metrics[names.ROWS_LATE] = late
    labelled = label_metrics(rows.summary, policy.reference)
    metrics |= with_worst_classes(labelled, rows.summary, policy.reference) | correction.settling_metrics(
        rows
    )
    verdict = Report(rows.summary, policy.reference).verdict if rows.labelled else None
    window = replace(record.window, metrics=metrics, verdict=verdict)
    return replace(record, window=window, digest=rows.fingerprint.digest, rows=rows.rows, last_row=rows.last)


def _state_of(alarm_state: AlarmState, rows: WindowSummary, policy: WindowPolicy) -> WindowState:
    for alarm in firing_alarms(alarm_state, policy.reference, policy.alarms) if rows.labelled else ():
        if alarm.measure == "coverage" and alarm.segment is None:
            return alarm.direction
    unusable = rows.summary.counts.get("unpredictable", 0)
    is_whole = unusable <= max(MOST_UNUSABLE * (rows.rows + unusable), 1)
    return "ok" if is_whole and rows.labelled >= policy.min_labels else "insufficient"
