"""Looking into samples of an input's rows: where coverage is worst, what drifted, and what to do."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from operator import add

from mlflow_conformal import names
from mlflow_conformal.diagnosis.advice import pipeline_advice
from mlflow_conformal.diagnosis.inputs import BrokenInput
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.series.advising import Diagnoser, advice_on
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.period import Period, alarming, recent_steps
from mlflow_conformal.series.placement import Placement
from mlflow_conformal.series.state import Findings, Point, Update
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.series.verdict import explained
from mlflow_conformal.series.window_figures import holds
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary

_ROWS_FOR_DRIFT = 1_000


def faulty_inputs(
    past: SeriesStore, measured: Measurements, placed: Placement, diagnoser: Diagnoser
) -> dict[int, tuple[BrokenInput, ...]]:
    """Check the inputs of each step that gains rows or labels, since broken ones must move no threshold."""
    samples, known = {**measured.samples, **measured.input_checks}, past.records(placed.steps.values())
    return {
        step: diagnoser.surely_broken(samples[slot])
        for slot, step in placed.steps.items()
        if slot in samples
        if not (
            (record := known.get(step))
            and (record.window.settled or holds(record, measured.arrivals[slot].whole))
        )
    }


def diagnose(
    update: Update,
    past: SeriesStore,
    measured: Measurements,
    placed: Placement,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
) -> Update:
    """Return an update with its windows' drift, and with what its latest windows show of where and why."""
    samples = {placed.steps[slot]: sample for slot, sample in measured.samples.items()}
    update = _with_drift(update, samples, placed, diagnoser)
    if not update.has_news:
        return update

    def summary_of(step: int) -> WindowSummary:
        return update.summaries.get(step) or past.summary(step)

    findings = _investigate(update, summary_of, samples, policy, diagnoser)
    state = replace(update.state, findings=findings)
    alerts = explained(state, update.records, summary_of, policy)
    return replace(update, state=replace(state, alert_records=alerts))


def _with_drift(
    update: Update, samples: Mapping[int, Sample], placed: Placement, diagnoser: Diagnoser
) -> Update:
    records, points = dict(update.records), list(update.points)
    for step in update.closed:
        record, window = records[step], records[step].window
        # Drift is measured on rows, so a window that is restated without them keeps what it had.
        before = placed.restated[step].window.metrics if step in placed.restated else {}
        kept = {name: value for name, value in before.items() if name.startswith(names.DRIFT_PREFIXES)}
        if drift := ((found := diagnoser.drift(samples.get(step))) and found.metrics()) or kept:
            points.append(Point(step, window.at, drift))
            logged = () if window.settled else (*record.logged, *drift)
            records[step] = replace(
                record, window=replace(window, metrics=window.metrics | drift), logged=logged
            )
    return replace(update, records=records, points=tuple(points))


def _investigate(
    update: Update,
    summary_of: Callable[[int], WindowSummary],
    samples: Mapping[int, Sample],
    policy: WindowPolicy,
    diagnoser: Diagnoser,
) -> Findings:
    records, alerts = update.records, update.state.alert_records

    def sample_of(steps: list[int]) -> Sample | None:
        found = [samples[step] for step in steps if step in samples]
        return reduce(add, found) if found else None

    firing = alarming(alerts)
    closed = [step for step, each in sorted(records.items()) if each.closed and not each.excluded_from_alarms]
    latest = recent_steps(closed, alerts, policy)
    judged = list(update.state.findings.steps)
    sample = sample_of(judged)
    broken = diagnoser.broken_inputs(sample if latest == judged else sample_of(latest))
    if firing and not broken and latest != judged:
        # With late labels a fault may be mended before it alerts.
        broken = diagnoser.broken_inputs(sample)
    if firing and not broken:
        # Only the job that brought a window's rows could check them.
        broken = next((records[step].broken for step in reversed(judged) if records[step].broken), ())
    sampled = _enough_for_drift(latest, samples)
    drift = diagnoser.drift(sample_of(sampled)) if diagnoser.measure_drift else None
    drift_period = Period.of(sampled, records, summary_of).dates(policy) if drift else None
    # A job can search only the windows whose rows it was given.
    searched, worst = [step for step in judged if step in samples], diagnoser.worst_slice(sample)
    slice_period = Period.of(searched, records, summary_of).dates(policy) if worst else None
    advice = pipeline_advice(broken) if firing and broken else None
    if firing and not broken:
        advice = advice_on(update, summary_of, samples, drift, policy, diagnoser)
    return Findings(tuple(judged), advice, worst, broken, drift, drift_period, slice_period)


def _enough_for_drift(steps: list[int], samples: Mapping[int, Sample]) -> list[int]:
    """Return the fewest of the latest steps whose samples hold enough rows, or all that have one."""
    sampled = [step for step in steps if step in samples]
    rows = accumulate(len(samples[step].rows) for step in reversed(sampled))
    return sampled[-1 - sum(count < _ROWS_FOR_DRIFT for count in rows) :]
