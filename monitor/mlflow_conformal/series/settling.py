"""The life of windows: they grow, close, settle and are revised, and the alarms take them in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from mlflow_conformal import names
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.errors import InputError
from mlflow_conformal.series import correction
from mlflow_conformal.series.alerting import AlertRecords, follow_alarms
from mlflow_conformal.series.measurements import Placement
from mlflow_conformal.series.state import (
    AlertChange,
    Correction,
    Point,
    SeriesStore,
    Window,
    WindowRecord,
    WindowState,
    changes,
)
from mlflow_conformal.series.status import dates
from mlflow_conformal.series.window_policy import MOST_UNUSABLE, NEARLY_ALL, WindowPolicy, in_zone
from mlflow_conformal.series.window_summary import Difference, InputWindow, WindowSummary, compare, extend
from mlflow_conformal.stats.alarms.alarm_state import AlarmState, firing_alarms, watch_labels, watch_width
from mlflow_conformal.stats.alarms.coverage import CoverageWatch, RecentCoverage
from mlflow_conformal.stats.metrics import evaluation
from mlflow_conformal.stats.metrics.summary import Summary, late_groups
from mlflow_conformal.stats.metrics.tally import Moments

# These do not follow from a window's summary.
_KEPT = (*names.DRIFT_PREFIXES, names.BUDGET_COVERAGE, names.BUDGET_LIMIT)


def holds(record: WindowRecord, rows: WindowSummary) -> bool:
    return (rows.rows, rows.fingerprint.digest) == (record.rows, record.digest)


def closing_figures(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> dict[str, float]:
    """Return the figures that need no labels."""
    corrected = correction.closing_metrics(record, rows, policy)
    return evaluation.label_free_metrics(rows.summary, policy.reference) | corrected


def observed(record: WindowRecord, rows: WindowSummary, policy: WindowPolicy) -> WindowRecord:
    """Return a record with the figures of these rows."""
    before, reference = record.window.metrics, policy.reference
    metrics = closing_figures(record, rows, policy)
    labelled = evaluation.label_metrics(rows.summary, reference)
    metrics |= evaluation.with_worst_classes(labelled, rows.summary, reference)
    if rows.scores and (frozen := rows.scores.frozen.total.coverage) is not None:
        metrics[names.ADAPT_FROZEN_COVERAGE] = frozen
    metrics |= {name: value for name, value in before.items() if name.startswith(_KEPT)}
    if record.closed and (late := before.get(names.ROWS_LATE, 0) + rows.rows - before[names.ROWS]) > 0:
        metrics[names.ROWS_LATE] = late
    verdict = evaluation.Report(rows.summary, reference).verdict if rows.labelled else None
    actions = None if reference.promise.is_quantile else rows.summary.awaited(reference.promise).rows
    record = replace(record, window=replace(record.window, metrics=metrics, verdict=verdict), actions=actions)
    return replace(record, digest=rows.fingerprint.digest, rows=rows.rows, last_row=rows.last)


def with_state(record: WindowRecord, watch: CoverageWatch, policy: WindowPolicy) -> WindowRecord:
    """Return a settled record, given the alarm on coverage after it."""
    metrics, budget = record.window.metrics, watch.budget
    unusable = metrics.get(names.ROWS_UNPREDICTABLE, 0)
    is_whole = unusable <= max(MOST_UNUSABLE * (record.rows + unusable), 1)
    state: WindowState = "ok" if is_whole and record.window.counted >= policy.min_labels else "insufficient"
    if record.window.counted and budget.windows:
        state = watch.direction or state
        metrics = metrics | {names.BUDGET_COVERAGE: budget.coverage, names.BUDGET_LIMIT: budget.limit}
    return replace(record, window=replace(record.window, state=state, metrics=metrics))


@dataclass
class Settling:
    """One pass over the windows, in the order of their steps.

    It starts from the past's ``records``, ``alarm_state``, ``recent``, ``alerts`` and ``correction``, and
    renews them. The alarm on coverage has yet to judge again the steps from ``outdated`` on. Backfilled
    windows get their state from alarms of their own, which are not kept.
    """

    past: SeriesStore
    policy: WindowPolicy
    placed: Placement
    records: dict[int, WindowRecord]
    alarm_state: AlarmState
    recent: RecentCoverage
    alerts: AlertRecords
    correction: Correction | None
    outdated: int | None = None
    changed: dict[int, WindowSummary] = field(default_factory=dict)
    alarm_changes: list[AlertChange] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    closed: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)
    revised: list[int] = field(default_factory=list)
    skewed: list[int] = field(default_factory=list)
    late: dict[int, Difference] = field(default_factory=dict)
    _backfill_alarms: AlarmState = field(default_factory=AlarmState)

    def take_in(
        self, inputs: Mapping[int, InputWindow], broken: Mapping[int, tuple[BrokenInput, ...]]
    ) -> None:
        """Take in each step's rows. ``broken`` has the faulty inputs of the steps that were checked."""
        policy, newest = self.policy, max(self.records, default=0)
        for step, known in self.records.items():
            if not known.window.settled:
                self.records[step] = self._with_mark(known)
        waiting = (step for step, record in self.records.items() if policy.changes_unseen(record))
        for step in sorted({*inputs, *waiting}):
            before, given = self.records.get(step), inputs.get(step)
            if before and before.window.settled:
                self._revise(before, inputs[step], is_final=step < newest - policy.revisable_steps)
                continue
            rows = self._extended(before, given) if before else inputs[step].whole
            record = before or self._with_mark(self._new_record(step, rows))
            if not (self.correction or record.thresholds):
                rows = replace(rows, scores=None)
            if not holds(record, rows):
                record = replace(observed(record, rows, policy), broken=broken.get(step, record.broken))
                record = self._logged_anew(before, record) if before else record
            if not record.closed and policy.has_closed(record.window):
                record = self._close(record, rows)
            in_input = bool(given) and step not in self.placed.kept
            if record.closed and policy.settles(record, in_input=in_input):
                # An odd day may well lack a class.
                if not record.window.excluded and policy.awaits_a_class(record.window, rows.summary):
                    self.skewed.append(step)
                else:
                    record = self._settle(record, rows)
            if record != before:
                self.records[step], self.changed[step] = record, rows
        self._judge_again()
        self._correct()

    def summary(self, step: int) -> WindowSummary:
        return self.changed.get(step) or self.past.summary(step)

    def _with_mark(self, record: WindowRecord) -> WindowRecord:
        window = record.window
        if (excluded := self.policy.excludes(window.start, window.end)) == window.excluded:
            return record
        return replace(record, window=replace(window, excluded=excluded), excluded_from_alarms=excluded)

    def _extended(self, record: WindowRecord, given: InputWindow | None) -> WindowSummary:
        if given and holds(record, given.whole):
            return given.whole
        stored = self.past.summary(record.window.step)
        if given is None:
            return stored
        if self.policy.waits_out_delay and given.whole.rows >= stored.rows:
            return given.whole if given.whole.labelled >= stored.labelled else stored
        if rows := extend(stored, given):
            return rows
        raise InputError(
            f"An input must hold all that earlier jobs saw of a window, or none of it. For "
            f"{dates([record.window], self.policy)} they saw {stored.rows:,} rows with {stored.labelled:,} "
            f"labels, and this one has {given.whole.rows:,} with {given.whole.labelled:,}, of which some "
            "may be new. Give all of that window's rows and labels, with their --id, or keep them with "
            "--ledger, so that each need come only once. If this input is the whole truth, add --restate."
        )

    def _revise(self, before: WindowRecord, given: InputWindow, *, is_final: bool) -> None:
        """Take late rows and labels into a window that has settled, or only count them if it is final."""
        step, state = before.window.step, self.past.state
        if holds(before, given.whole) or given.whole.agrees_with(stored := self.past.summary(step)):
            return
        # A job that replays an earlier time would undo the corrections since.
        if is_final or (
            state and self.policy.as_of < state.changed_at and given.whole.labelled <= stored.labelled
        ):
            difference = compare(stored.fingerprint, given.whole.fingerprint)
            if is_final and (difference.new or difference.relabelled or difference.unchecked):
                self.late[step] = difference
            return
        if holds(before, rows := self._extended(before, given)):
            return
        record = observed(before, rows, self.policy)
        self.records[step], self.changed[step] = self._logged_anew(before, record), rows
        self.revised.append(step)
        if not record.excluded_from_alarms:
            self._count_late(step, stored, rows)
            self._watch_late_groups(record, late_groups(stored.summary, rows.summary))

    def _logged_anew(self, before: WindowRecord, record: WindowRecord) -> WindowRecord:
        """MLflow cannot replace a point, so a changed figure is logged again, a millisecond later."""
        window = record.window
        changed = {
            name: value
            for name, value in window.metrics.items()
            if window.settled or name in before.logged
            if not math.isclose(value, before.window.metrics.get(name, math.nan), rel_tol=1e-9)
        }
        if not changed:
            return record
        revisions = before.revisions + 1
        self.points.append(Point(window.step, window.at + timedelta(milliseconds=revisions), changed))
        return replace(record, revisions=revisions)

    def _count_late(self, step: int, before: WindowSummary, now: WindowSummary) -> None:
        clumping = self.policy.reference.summary.total.clumping
        old, new = (each.summary.total.counted(clumping) for each in (before, now))
        change = step, new.labelled - old.labelled, new.covered - old.covered
        self.recent = self.policy.coverage_judge.corrected(self.recent, change)
        self.outdated = step if self.outdated is None else min(self.outdated, step)

    def _watch_late_groups(self, record: WindowRecord, late: Summary) -> None:
        """Show the alarms on segments and classes each group that has only now got most of its labels."""
        after, pool = self._watched(self.alarm_state, record.window, late), self.alarm_state.label_pool
        pool = replace(pool, segments=after.label_pool.segments) if pool and after.label_pool else pool
        alarm_state = replace(self.alarm_state, segments=after.segments, label_pool=pool)
        self._follow(alarm_state, record, self.policy.as_of)

    def _judge_again(self) -> None:
        """Give the alarm on coverage, and the windows since a change, what one job would have given them."""
        if self.outdated is None:
            return
        first, self.outdated = self.outdated, None
        watches = dict(self.policy.coverage_judge.replay(self.recent))
        stored = self.past.records(each for each in watches if each >= first)
        self.records = dict(sorted((stored | self.records).items()))
        for step, watch in watches.items():
            if step >= first:
                before = self.records[step]
                self.records[step] = self._logged_anew(before, with_state(before, watch, self.policy))
        if watches:
            alarm_state = replace(self.alarm_state, coverage=watches[max(watches)])
            self._follow(alarm_state, self.records[max(watches)], self.policy.as_of)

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
        published = correction.thresholds_of(self.past.state.correction if self.past.state else None, window)
        thresholds = correction.thresholds_of(self.correction, window)
        replayed = self.policy.has_closed(window) and thresholds != published
        earlier = self.placed.restated.get(step)
        if earlier and (earlier.thresholds or step in self.placed.kept):
            # A restatement corrects the figures, and cannot change what was served.
            thresholds, replayed = earlier.thresholds, earlier.replayed
        excluded, broken = step in self.placed.excluded, earlier.broken if earlier else ()
        empty = WindowRecord(key, window, closed=False, digest="", rows=0, last_row=None, broken=broken)
        return replace(empty, excluded_from_alarms=excluded, thresholds=thresholds, replayed=replayed)

    def _correct(self) -> None:
        """Let the settled windows that are next in turn move the thresholds."""
        if self.correction is None or not self.policy.adapt:
            return
        for step in (ready := correction.ready_steps(self.correction, self.records, self.policy)):
            record = self.records.get(step) or self.past.records([step])[step]
            if scores := self.summary(step).scores:
                newest = self.records[max(self.records)].window
                self.correction = correction.learn(self.correction, record, scores, newest, self.policy)
        waiting = tuple(step for step in self.correction.waiting if step not in ready)
        self.correction = replace(self.correction, waiting=waiting)

    def _close(self, record: WindowRecord, rows: WindowSummary) -> WindowRecord:
        window, policy = record.window, self.policy
        logged = closing_figures(record, rows, policy)
        self.points.append(Point(window.step, window.at, logged))
        self.closed.append(window.step)
        record = replace(record, closed=True, logged=tuple(logged))
        if not (record.excluded_from_alarms or window.step in self.placed.behind):
            days = self._days(window)
            after = watch_width(
                self.alarm_state, rows.frozen, policy.reference, policy.alarms, step=window.step, days=days
            )
            self._follow(after, record, window.at)
        return record

    def _settle(self, record: WindowRecord, rows: WindowSummary) -> WindowRecord:
        window, policy = record.window, self.policy
        if window.excluded:
            record = replace(record, window=replace(window, state="excluded"))
        elif record.excluded_from_alarms:
            self._backfill_alarms = self._watched(self._backfill_alarms, window, rows.summary)
            record = with_state(record, self._backfill_alarms.coverage, policy)
        else:
            record = self._through_alarms(record, rows)
        figures = {name: value for name, value in record.window.metrics.items() if name not in record.logged}
        self.points.append(Point(window.step, window.at, figures))
        self.settled.append(window.step)
        return replace(record, logged=())

    def _through_alarms(self, record: WindowRecord, rows: WindowSummary) -> WindowRecord:
        window, policy = record.window, self.policy
        is_newest = self.recent.newest is None or window.step > self.recent.newest
        if is_newest:
            self._judge_again()
        before, after = self.alarm_state, self._watched(self.alarm_state, window, rows.summary)
        if not is_newest:
            # The alarm on coverage takes windows in the order of time, whenever they settle.
            after = before if window.step in self.placed.behind else replace(after, coverage=before.coverage)
            self._count_late(window.step, WindowSummary(), rows)
        elif after.coverage is not before.coverage:
            self.recent = policy.coverage_judge.after(self.recent, after.coverage.budget.windows[-1])
        is_held = window.step in self.placed.behind or correction.held_by(record, self.records)
        if self.correction and rows.scores and not is_held:
            days = self._days(window)
            self.correction = correction.settled(self.correction, record, rows.scores, days, policy)
        self._follow(after, record, window.at + (policy.label_delay or timedelta()))
        # One that is not the newest gets its budget when the alarm judges again.
        return with_state(record, after.coverage if is_newest else CoverageWatch(), policy)

    def _watched(self, alarms: AlarmState, window: Window, summary: Summary) -> AlarmState:
        policy = self.policy
        if summary.labels.label_share < NEARLY_ALL * summary.awaited(policy.reference.promise).label_share:
            # The labels of actions alone are no fair test of the probabilities.
            summary = replace(summary, brier=Moments())
        return watch_labels(
            alarms,
            summary,
            policy.reference,
            policy.alarms,
            step=window.step,
            days=self._days(window),
            length=policy.step_days,
            watch_classes=policy.watch_classes,
        )

    def _days(self, window: Window) -> float | None:
        previous = self.records.get(window.step - 1)
        return self.policy.days(window, previous.window if previous else None)

    def _follow(self, alarm_state: AlarmState, record: WindowRecord, due: datetime) -> None:
        reference = self.policy.reference
        firing = (
            *firing_alarms(alarm_state, reference, self.policy.alarms),
            *correction.firing_model_drift(self.correction, reference.alpha),
        )
        alerts = follow_alarms(self.alerts, firing, record, self.records, self.policy)
        self.alarm_changes += changes(self.alerts, alerts, min(due, self.policy.as_of))
        self.alarm_state, self.alerts = alarm_state, alerts
