"""``monitor --repair``: answer an alert on coverage with new scores, if the gate passes them.

Of the rows since the change, the earlier calibrate and the later gate. A candidate is tried in memory first,
so a refusal changes nothing. Its version is tagged with the alert, by which a retry or a racing job finds it
and makes no other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import accumulate

import numpy as np
import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.diagnosis.advice import lost_skill
from mlflow_conformal.diagnosis.inputs import broken_inputs
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_model, load_spec
from mlflow_conformal.flavor.loading import Logged, open_logged
from mlflow_conformal.gating.checks import for_candidate
from mlflow_conformal.gating.decision import Examination
from mlflow_conformal.gating.moves import decide
from mlflow_conformal.gating.rows import examine_rows
from mlflow_conformal.gating.rules import with_improvement
from mlflow_conformal.ledger.kept_rows import read_log
from mlflow_conformal.ledger.ledger_input import LedgerInput
from mlflow_conformal.measure.chunks import LabelledRows, open_data, reduce_chunks
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.measure.reducer import WindowReducer, with_times
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_refresh import FromSharedLog, Log
from mlflow_conformal.model.rows import FromRows, RowLayout, as_tick
from mlflow_conformal.model.thresholds import in_force
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.monitoring.result import Repair
from mlflow_conformal.options.rows import ReadOptions, RowOptions
from mlflow_conformal.options.versions import ColumnOptions, Policy
from mlflow_conformal.series.findings import OFF_TARGET, repairable
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import AlertRecord, SeriesStore, State, Window
from mlflow_conformal.series.status import alarming
from mlflow_conformal.stats.alarms.budget import steps_in
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.store.alias_timeline import Term
from mlflow_conformal.store.aliases import AliasState, find_version, may_move, read_alias
from mlflow_conformal.store.decisions import read_record
from mlflow_conformal.store.registry import (
    ModelRef,
    alias_in,
    refreshed_from,
    resolve,
    tagged_versions,
    version_ref,
)
from mlflow_conformal.text import counted, number, percent, time_span, when
from mlflow_conformal.training.recalibrate import refreshed
from mlflow_conformal.training.registering import register_calibration
from mlflow_conformal.validation import parse_options

# A shorter spell may be an incident or a weekend, whose scores would not fit the days after it.
_LEAST_SPELL = timedelta(days=3)
# Rows older than the first are used only while the labels are few, and none older than the second.
_RECENT, _OLDEST = timedelta(days=28), timedelta(days=90)
_LABELS_ENOUGH = 600
_SHARE_TO_CALIBRATE = 0.5
# Each part must expect so many misses, which at alpha 0.1 is the gate's own 100 rows.
_LEAST_MISSES = 10
# More rows would cost memory, and move no threshold.
_MOST_ROWS = 100_000
_LABEL = "label to repair by"


@dataclass(frozen=True, eq=False)
class RepairRows:
    """Rows as a ``layout`` names them, all from before ``until``. Without a ``log`` they hold features."""

    earlier: pd.DataFrame
    later: pd.DataFrame
    layout: RowLayout
    log: Log | None
    until: datetime
    later_days: str


def rows_since_change(job: Job, past: SeriesStore, alarm: AlertRecord, spec: Calibration) -> RepairRows:
    """Raise ``InputError`` unless the input or the ledger has enough rows of the settled windows."""
    assert past.state is not None
    windows, zone = _recent(_since_change(job, past, alarm)), job.policy.timezone
    # Off the calendar, a window ends with its last row.
    past_end = timedelta(microseconds=0 if job.policy.calendar else 1)
    spans = [(each.start, each.end + past_end) for each in windows if each.start and each.end]
    labels, needed = sum(each.counted for each in windows), round(2 * _LEAST_MISSES / spec.alpha)
    since, until = min(spans)[0], max(spans)[1]
    if labels < needed:
        raise InputError(
            f"There are too few rows yet: {counted(labels, spec.promise.row)} since {when(since, zone)}, "
            f"and a repair needs {needed:,}."
        )
    rows = _kept(job, spec, since, until) if isinstance(job.input, LedgerInput) else job.input
    reducer = replace(rows.reducer, plan=ReadPlan(past.state.others_served), slots=None)
    layout, share = reducer.layout, _MOST_ROWS / sum(each.metrics[names.ROWS] for each in windows)
    assert layout.time and layout.target
    pick = partial(_pick, reducer, spans, share)
    parts = reduce_chunks(rows.source, layout.columns, pick, since=(layout.time, since), labels=rows.labels)
    frame = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    if layout.target in frame and reducer.source.has_features:
        frame = _without_broken_days(frame, _days(frame[layout.time], zone), spec)
    times = frame[layout.time][frame[layout.target].notna()] if layout.target in frame else pd.Series()
    if len(times) < needed or times.nunique() < 2:
        raise InputError(
            f"The input has too few rows: {len(times):,} sound ones with labels since {when(since, zone)}, "
            f"and a repair needs {needed:,}, of more than one time. Give those rows too, or use --ledger."
        )
    is_later = frame[layout.time] >= _cut(times, zone)
    first, last = _days(frame[layout.time][is_later], zone).dt.tz_localize("UTC").agg(["min", "max"])
    later_days = time_span(first, last, "UTC", inclusive=True)
    # A log may give its prediction the target's name, from which a job tells it by a trailing space.
    frame, layout = frame.rename(columns={layout.target: _LABEL}), replace(layout, target=_LABEL)
    log = None if type(reducer.source) is FromModel else reducer.source
    return RepairRows(frame[~is_later], frame[is_later], layout, log, until, later_days)  # type: ignore[arg-type]


def _since_change(job: Job, past: SeriesStore, alarm: AlertRecord) -> list[Window]:
    """Return the sound windows after the one that the change came in, which holds rows of both kinds."""
    records = past.records(latest=steps_in(_OLDEST.days, job.policy.step_days))
    windows = [
        each.window
        for step, each in records.items()
        if step >= (alarm.onset_step or 0) and each.window.settled and each.window.counted
        if not (each.excluded_from_alarms or each.broken)
    ]
    if windows and not alarm.alert.segment:
        windows = windows[_change_among(windows, job.policy.reference.target) :]
    if not (windows and windows[0].start and windows[-1].at - windows[0].start >= _LEAST_SPELL):
        raise InputError(
            f"There are too few rows yet: a repair waits for {counted(_LEAST_SPELL.days, 'settled day')} "
            "after a change, in case it passes."
        )
    return windows[1:] or windows


def _change_among(windows: Sequence[Window], target: float) -> int:
    """Return from which window on coverage is nearer to its latest level than to the target.

    An alarm's own estimate is often early, and healthy rows among the scores would leave a repair short.
    """
    coverage = np.array([each.figures[names.COVERAGE] for each in windows])
    labels, latest = np.array([each.counted for each in windows]), slice(2 * len(windows) // 3, None)
    level = np.average(coverage[latest], weights=labels[latest])
    nearer = labels * ((coverage - target) ** 2 - (coverage - level) ** 2)
    return int(np.cumsum(nearer[::-1])[::-1].argmax())


def _recent(windows: list[Window]) -> list[Window]:
    newer = accumulate((each.counted for each in reversed(windows)), initial=0)
    return [
        window
        for window, labels in zip(reversed(windows), newer, strict=False)
        if (age := windows[-1].at - window.at) < _RECENT or (age < _OLDEST and labels < _LABELS_ENOUGH)
    ]


def _kept(job: Job, spec: Calibration, since: datetime, until: datetime) -> JobInput:
    """Return the ledger's labelled rows of a period as a job's input."""
    assert isinstance(job.input, LedgerInput)
    layout, period = job.input.reducer.layout, RowOptions(since=since, until=until)
    named = {"target": None, "time": None, "weight": layout.weight or names.UNWEIGHTED}
    kept = read_log(job.input.ledger, job.ref, spec, job.policy.stream, period, **named)
    source = open_data(kept.table, ReadOptions())
    log, segments = FromRows.found(spec, source.columns), tuple(filter(source.find, layout.segments))
    assert log is not None
    columns = {**dict.fromkeys(segments, "text"), **log.inputs, kept.time: "time"}
    columns[kept.target] = "number" if spec.task == "regression" else "text"
    columns |= {layout.weight: "number"} if layout.weight else {}
    layout = RowLayout(columns, kept.target, kept.time, segments, layout.weight)  # type: ignore[arg-type]
    reducer = replace(job.input.reducer, source=log, layout=layout)
    return JobInput(source, None, reducer, None, since, job.input.progress)


def _pick(
    reducer: WindowReducer, spans: Sequence[tuple[datetime, datetime]], share: float, chunk: pd.DataFrame
) -> list[pd.DataFrame]:
    """Return a ``share`` of the rows in the spans that the job itself would judge, whatever the chunks."""
    clock = reducer.layout.clock(chunk)
    assert clock is not None
    starts, ends = (np.sort([as_tick(each) for each in edges]) for edges in zip(*spans, strict=True))
    wanted = starts.searchsorted(clock, "right") > ends.searchsorted(clock, "right")
    if share < 1:
        wanted &= with_times(reducer.source.row_hashes(chunk), clock) < share * 2.0**64
    return [reducer.predict(chunk[wanted]).chunk] if wanted.any() else []


def _days(times: pd.Series, zone: str) -> pd.Series:
    return times.dt.tz_convert(zone).dt.tz_localize(None).dt.normalize()


def _without_broken_days(frame: pd.DataFrame, days: pd.Series, spec: Calibration) -> pd.DataFrame:
    """A job checks the inputs of its newest windows only, so its records may not know of a fault."""
    broken = [
        day
        for day, rows in frame[list(spec.inputs)].groupby(days)
        if spec.sample is not None and broken_inputs(spec.comparable(rows), spec.sample, beyond_growth=True)
    ]
    return frame[~days.isin(broken)]


def _cut(times: pd.Series, zone: str) -> datetime:
    """Return when the gate's rows begin: with a day if there are several, as a day's rows err together."""
    days = _days(times, zone)
    groups = times.groupby(days if days.nunique() > 1 else times).agg(["min", "size"])
    before = groups["size"].cumsum().to_numpy()[:-1]
    cut: datetime = groups["min"].iloc[1 + np.abs(before - _SHARE_TO_CALIBRATE * len(times)).argmin()]
    return cut


def repair(job: Job, past: SeriesStore, before_moving: Callable[[Alert], object] | None = None) -> Repair:
    """Repair the version whose series, with this job's windows, is ``past``; or say why not.

    Without ``before_moving``, which is given the alert just before the alias moves, this is a dry run.
    """
    try:
        return _repair(job, past, before_moving)
    except InputError as refusal:
        return Repair(None, False, str(refusal))


def _repair(job: Job, past: SeriesStore, before_moving: Callable[[Alert], object] | None) -> Repair:
    assert past.state is not None
    ref, spec = job.ref, job.policy.calibration
    if spec is None or spec.served_alpha:
        raise InputError(f"A repair needs a series that judges {ref.title} by its own scores and alpha.")
    if (alias := alias_in(job.uri)) is None:
        raise InputError(f"A repair moves an alias, so monitor one, such as models:/{ref.name}@champion.")
    if not job.policy.definition.timed:
        raise InputError("A repair is gated on later rows, so it needs their times. Name them with --time.")
    if (stream := job.policy.stream) != names.DEFAULT_STREAM:
        raise InputError(f"Only the default stream may move an alias, got {stream!r}. Repair on that one.")
    alarm = alarm_to_repair(past.state, spec)
    state = read_alias(ref.name, alias)
    earlier = [version_ref(each) for each in tagged_versions(ref.name, names.TAG_REPAIRS, alarm.alert.id)]
    _require_untouched(state, ref, alarm.alert, earlier)
    rows = rows_since_change(job, past, alarm, spec)
    job.input.progress("Trying a repair")
    trial = Trial(job, past.state, alarm.alert, rows, open_logged(ref.uri), _policy(state))
    made, tried = _resumed(trial, earlier) or (None, trial.of(trial.candidate()))
    if before_moving is None:
        return Repair(None, False, f"A real job would move the alias {alias} to a new version. {tried.gain}")
    if not may_move(state):
        raise InputError(f"This account may not move the alias {alias}. Ask for EDIT on {ref.name}.")
    if made is None:
        made, is_own = _register(trial, tried.model, attempt=len(earlier))
        tried = tried if is_own else trial.of(load_model(made.uri))

    def examine(incumbent: ModelRef | None) -> Examination:
        if incumbent not in (ref, None):
            raise InputError(f"Another job is moving the alias {alias}, so this one leaves it alone.")
        return tried.examination

    before_moving(alarm.alert)
    decision = decide(made, alias, examine, trial.policy, None, dry_run=False)
    if not decision.passed:
        return Repair(made.uri, False, f"The gate refused {made.title}. {decision.why}")
    return Repair(made.uri, decision.promoted, f"{made.title} now holds the alias {alias}. {tried.gain}")


def alarm_to_repair(state: State, spec: Calibration) -> AlertRecord:
    """Return the alert that new scores may mend, or raise ``InputError`` with the reason that none is."""
    firing, advice = alarming(state.alert_records), state.findings.advice
    if not any(each.alert.kind in OFF_TARGET for each in firing):
        raise InputError(f"{spec.promise.rate.capitalize()} is not alerting, so there is nothing to repair.")
    if advice and advice.cause in ("retrain", "fix_pipeline"):
        raise InputError(advice.sentence)
    if (alarm := repairable(firing, spec)) is None:
        raise InputError(
            "The alert is about a group that shares its threshold, which a repair cannot change."
        )
    # Wider sets are safe whatever the cause. Narrower ones are not, if these rows flatter the model.
    if alarm.alert.kind == "coverage_over" and advice and advice.cause != "recalibrate":
        raise InputError(advice.sentence)
    return alarm


@dataclass(frozen=True)
class Tried:
    """A candidate that the gate would pass. ``gain`` says in a sentence what it does for coverage."""

    model: ConformalModel
    examination: Examination
    gain: str


@dataclass(frozen=True)
class Trial:
    """A repair in memory. ``logged`` is the version that alerts, and ``rules`` the alias's own policy."""

    job: Job
    state: State
    alert: Alert
    rows: RepairRows
    logged: Logged
    rules: Policy

    @property
    def policy(self) -> Policy:
        """Whatever shortfall raises an alert is also one that an improvement may mend."""
        job, rules = self.job.policy, for_candidate(self.rules, self.job.policy.reference)
        margin = min(filter(None, (rules.coverage_margin, self._tolerance)))
        share = job.min_label_share
        return replace(
            rules, coverage_margin=margin, min_label_share=share, compare=True, accept_improvement=True
        )

    @property
    def _tolerance(self) -> float:
        return self.state.alarm_settings.coverage_tolerance(self.job.policy.reference.alpha)

    def candidate(self) -> ConformalModel:
        rows, layout = self.rows, self.rows.layout
        columns = ColumnOptions(layout.time, (), layout.segments, layout.weight)
        labels = rows.earlier[layout.target].rename(self.job.policy.target)
        return refreshed(self.logged, rows.log, rows.earlier.drop(columns=layout.target), labels, columns)

    def of(self, candidate: ConformalModel) -> Tried:
        """Raise ``InputError`` unless a candidate mends the alert on the later rows, and passes the gate."""
        rows, layout, job, incumbent = self.rows, self.rows.layout, self.job.policy, self.logged.conformal
        assert incumbent and layout.target
        period, rate = rows.later_days, job.reference.promise.rate
        before, after = self._summary(incumbent), self._summary(candidate)
        if lost := lost_skill(after, _before_repairs(self.job.ref, job.reference.summary)):
            raise InputError(
                f"On the rows of {period}, {lost}, which new scores would only hide. Check the labels, the "
                "inputs and their units, and if they are right, retrain."
            )
        old, new = (self._tally(each).coverage or 0.0 for each in (before, after))
        which = f" with {'='.join(self.alert.segment)}" if self.alert.segment else ""
        gain = f"On the rows{which} of {period}, new scores give {new:.1%} {rate} and the old {old:.1%}."
        spell = percent if job.reference.promise.decides else number
        costs = f"from {spell(before.width.mean)} to {spell(after.width.mean)}"
        gain += f" The {job.reference.promise.cost} goes {costs}."
        upward = -1 if self.alert.kind == "coverage_over" else 1
        if upward * (job.reference.target - old) <= self._tolerance or upward * (new - old) <= 0:
            raise InputError(f"New scores would not help. {gain}")
        source = open_data(rows.later, ReadOptions())
        source.name = f"the monitored rows of {period}"
        schedule = self.state.correction.schedule if self.state.correction else ()
        examination = examine_rows(
            LabelledRows(source, source),
            candidate,
            incumbent,
            target=layout.target,
            policy=self.policy,
            log=rows.log,
            served=in_force(schedule, job.as_of),
            weight=layout.weight,
            time=layout.time,
        )
        checks = [
            each
            for each in with_improvement(examination.checks, job.reference, self.policy)
            if each.decision != "pass"
        ]
        if check := min(checks, key=lambda each: each.decision != "fail", default=None):
            # The rest of a check's message names options of the gate's command.
            found = "" if check.name == "coverage" else f" {check.message.split('. ')[0].rstrip('.')}."
            ruling = "fails" if check.decision == "fail" else "is undecided so far"
            raise InputError(f"The gate's check {check.name} {ruling}.{found} {gain}")
        return Tried(candidate, examination, gain)

    def _summary(self, model: ConformalModel) -> Summary:
        log, frame = self.rows.log, self.rows.later
        source = FromModel(model) if log is None else FromSharedLog(log, model.spec)
        rows = self.rows.layout.rows(source, frame, source.predict(frame[list(source.inputs)]))
        return summarise(rows.outcomes(), rows.segments)

    def _tally(self, summary: Summary) -> Tally:
        """Return how a model does on the later rows that the alert is about."""
        if self.alert.segment is None:
            return summary.total
        column, value = self.alert.segment
        return summary.by_segment.get(column, summary.by_class).get(value, Tally())


def _before_repairs(ref: ModelRef, own: Summary) -> Summary:
    """Return the last calibration that no repair made, as skill can be lost a little with each."""
    if ref.repairs and (source := refreshed_from(ref)) and (spec := load_spec(source.uri)):
        return _before_repairs(source, spec.reference.summary)
    return own


def _require_untouched(state: AliasState, ref: ModelRef, alert: Alert, earlier: list[ModelRef]) -> None:
    """A repair must undo neither another job's move, nor a person's rollback."""
    if state.holder != ref.version:
        raise InputError(f"The alias {state.alias} has left {ref.title} since this job began.")
    made, since = {each.version for each in earlier}, datetime.fromisoformat(alert.since)
    for move in (each for each in state.moves if each.holder == ref.version and each is not state.pending):
        # A deleted version has lost its tags, so any that took over during the alert counts as its repair.
        in_spell = (Term(move.version, move.action, move.run_id).decided or since) > since
        if move.version in made or (in_spell and not find_version(ref.name, move.version)):
            raise InputError(
                f"{ref.name} v{move.version} took over during this alert, and the alias {state.alias} was "
                "taken back from it. No repair is made until the alert has ended, so calibrate by hand."
            )


def _policy(state: AliasState) -> Policy:
    """Return the policy of the last promotion that stands, so that a repair keeps to its limits."""
    standing = (*state.earlier, state.holder)
    promotions = [move for move in state.moves if move.action == "promote" and move.version in standing]
    record = read_record(promotions[-1].run_id) if promotions else None
    return parse_options(Policy, record.get("policy", {}) if record else {})


def _resumed(trial: Trial, earlier: list[ModelRef]) -> tuple[ModelRef, Tried] | None:
    """Return the version of a job that stopped before it moved the alias, unless it has gone stale."""
    try:
        return (earlier[-1], trial.of(load_model(earlier[-1].uri))) if earlier else None
    except InputError:
        return None


def _register(trial: Trial, candidate: ConformalModel, attempt: int) -> tuple[ModelRef, bool]:
    """Return the alert's version, and whether it is this candidate and not a racing job's."""
    ref, rows, alert = trial.job.ref, trial.rows, trial.alert
    tags = {
        names.TAG_CALIBRATION: f"{alert.id}-{attempt}",
        names.TAG_REPAIRS: alert.id,
        names.TAG_JUDGED_FROM: rows.until.isoformat(),
    }
    given = rows.log, rows.earlier, rows.earlier[rows.layout.target]
    notes = [f"monitor --repair made this version from {ref.title}. {alert.message}"]
    made = register_calibration(
        candidate, trial.logged, ref, *given, name=ref.name, notes=notes, allow_pickle=False, marks=tags
    )
    return resolve(made.model), made.created
