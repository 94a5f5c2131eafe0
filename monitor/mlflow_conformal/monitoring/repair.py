"""``monitor --repair``: answer an alert on coverage with new scores, if the gate passes them.

A candidate is tried in memory first, so a refusal changes nothing. Its version is tagged with the alert, by
which a retry or a racing job finds it and makes no other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_model
from mlflow_conformal.flavor.foreign import Logged, open_logged
from mlflow_conformal.gating.deciding import decide
from mlflow_conformal.gating.decision import Examination
from mlflow_conformal.gating.policy import for_candidate
from mlflow_conformal.gating.relative import with_improvement
from mlflow_conformal.gating.rows import examine_rows
from mlflow_conformal.measure.chunks import open_data
from mlflow_conformal.measure.labelled_rows import LabelledRows
from mlflow_conformal.model.adaptation import in_force
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.log_refresh import FromSharedLog
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.monitoring.repair_rows import RepairRows, rows_since_change
from mlflow_conformal.monitoring.result import Repair
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.options.training import ColumnOptions
from mlflow_conformal.series.findings import OFF_TARGET, repairable
from mlflow_conformal.series.period import alarming
from mlflow_conformal.series.state import AlertRecord, State
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.stats.metrics.summary import summarise
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.store.aliases import AliasState, may_move, read_alias
from mlflow_conformal.store.decisions import read_record
from mlflow_conformal.store.registry import ModelRef, alias_in, resolve, tagged_versions, version_ref
from mlflow_conformal.training.recalibrate import refreshed
from mlflow_conformal.training.register_calibration import register_calibration
from mlflow_conformal.validation import parse_options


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
    alarm = alarm_to_repair(past.state, spec)
    state = read_alias(ref.name, alias)
    earlier = [version_ref(each) for each in tagged_versions(ref.name, names.TAG_REPAIRS, alarm.alert.id)]
    _require_untouched(state, ref, earlier)
    rows = rows_since_change(job, past, alarm, spec)
    job.rows.progress("Trying a repair")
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
        old, new = (self._tally(each).coverage or 0.0 for each in (incumbent, candidate))
        which = f" with {'='.join(self.alert.segment)}" if self.alert.segment else ""
        gain = f"On the rows{which} of {period}, new scores give {new:.1%} {rate} and the old {old:.1%}."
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

    def _tally(self, model: ConformalModel) -> Tally:
        """Return how a model does on the later rows that the alert is about."""
        log, frame = self.rows.log, self.rows.later
        source = FromModel(model) if log is None else FromSharedLog(log, model.spec)
        rows = self.rows.layout.rows(source, frame, source.predict(frame[list(source.inputs)]))
        summary = summarise(rows.outcomes(), rows.segments)
        if self.alert.segment is None:
            return summary.total
        column, value = self.alert.segment
        return summary.by_segment.get(column, summary.by_class).get(value, Tally())


def _require_untouched(state: AliasState, ref: ModelRef, earlier: list[ModelRef]) -> None:
    """A repair must undo neither another job's move, nor a person's rollback."""
    if state.holder != ref.version:
        raise InputError(f"The alias {state.alias} has left {ref.title} since this job began.")
    served = {move.version for move in state.moves if move is not state.pending}
    if undone := next((each for each in earlier if each.version in served), None):
        raise InputError(
            f"{undone.title} was made for this alert, and the alias {state.alias} was taken back from it. "
            "No other is made until the alert has ended."
        )


def _policy(state: AliasState) -> Policy:
    """Return the policy of the alias's last promotion, so that a repair keeps to the limits set there."""
    last = next((move for move in reversed(state.moves) if move.action == "promote"), None)
    record = read_record(last.run_id) if last else None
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
