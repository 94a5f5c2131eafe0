"""Looking into samples of an input's rows: where coverage is worst, what drifted, and what to do."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import reduce
from itertools import accumulate
from operator import add
from typing import TypeAlias

from mlflow_conformal import names
from mlflow_conformal.alerts import UNDER
from mlflow_conformal.diagnosis.advice import REPAIR, Advice, advise, pipeline_advice
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.diagnosis.inputs import BrokenInput, broken_inputs
from mlflow_conformal.diagnosis.sample import Sample, quotable, worst_slice
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.predictions import PredictionSource, score_truth
from mlflow_conformal.series.measurements import Measurements, Placement
from mlflow_conformal.series.settling import holds
from mlflow_conformal.series.state import AlertRecord, Findings, Point, SeriesStore, SummaryOf, Update
from mlflow_conformal.series.status import Period, alarming, recent_steps
from mlflow_conformal.series.verdict import with_explanations
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.text import counted, when

MeasureDrift: TypeAlias = Callable[[Sample], Drift]
Samples: TypeAlias = Mapping[int, Sample]

OFF_TARGET = (*UNDER, "coverage_over")
_OWN_ROWS = "The model has seen these rows before, which flatters it, so monitor later ones with --since."
_ROWS_FOR_DRIFT = 1_000


def faulty_inputs(
    past: SeriesStore, measured: Measurements, placed: Placement, policy: WindowPolicy
) -> dict[int, tuple[BrokenInput, ...]]:
    """Check the inputs of each step that gains rows or labels, since broken ones must move no threshold."""
    samples, known = {**measured.samples, **measured.input_checks}, past.records(placed.steps.values())
    return {
        step: _broken(samples[slot], policy, beyond_growth=True)
        for slot, step in placed.steps.items()
        if slot in samples
        if not (
            (record := known.get(step))
            and (record.window.settled or holds(record, measured.windows[slot].whole))
        )
    }


def _broken(
    sample: Sample | None, policy: WindowPolicy, *, beyond_growth: bool = False
) -> tuple[BrokenInput, ...]:
    if not (sample and (spec := policy.calibration)) or spec.sample is None:
        return ()
    ordered = sample.in_order()

    def dates(*places: int) -> str:
        times = filter(None, map(ordered.time_of, places))
        return f"from {' to '.join(when(each, policy.timezone, clock=True) for each in times)}"

    dated = None if ordered.clock is None else dates
    return broken_inputs(spec.comparable(ordered.rows), spec.sample, beyond_growth=beyond_growth, dates=dated)


def diagnose(
    update: Update,
    past: SeriesStore,
    measured: Measurements,
    placed: Placement,
    policy: WindowPolicy,
    source: PredictionSource,
    measure_drift: MeasureDrift | None,
) -> Update:
    """Return an update with its windows' drift, and with what its latest windows show of where and why."""
    samples = {placed.steps[slot]: sample for slot, sample in measured.samples.items()}
    update = _with_drift(update, samples, placed, measure_drift)
    if not update.has_news:
        return update

    def summary_of(step: int) -> WindowSummary:
        return update.summaries.get(step) or past.summary(step)

    findings = _investigate(update, summary_of, samples, policy, measure_drift)
    if alarming(update.state.alert_records):
        advice = pipeline_advice(findings.broken) or _advice(update, summary_of, samples, policy, source)
        findings = replace(findings, advice=advice)
    state = replace(update.state, findings=findings)
    alerts = with_explanations(state, update.records, summary_of, policy)
    return replace(update, state=replace(state, alert_records=alerts))


def _with_drift(update: Update, samples: Samples, placed: Placement, measure: MeasureDrift | None) -> Update:
    records, points = dict(update.records), list(update.points)
    for step in update.closed:
        record, window = records[step], records[step].window
        # Drift is measured on rows, so a window that is restated without them keeps what it had.
        before = placed.restated[step].window.metrics if step in placed.restated else {}
        kept = {name: value for name, value in before.items() if name.startswith(names.DRIFT_PREFIXES)}
        if drift := (measure and step in samples and measure(samples[step]).metrics()) or kept:
            points.append(Point(step, window.at, drift))
            logged = () if window.settled else (*record.logged, *drift)
            window = replace(window, metrics=window.metrics | drift)
            records[step] = replace(record, window=window, logged=logged)
    return replace(update, records=records, points=tuple(points))


def _investigate(
    update: Update,
    summary_of: SummaryOf,
    samples: Samples,
    policy: WindowPolicy,
    measure_drift: MeasureDrift | None,
) -> Findings:
    records, alerts = update.records, update.state.alert_records

    def sample_of(steps: list[int]) -> Sample | None:
        found = [samples[step] for step in steps if step in samples]
        return reduce(add, found) if found else None

    def dates(steps: list[int]) -> str:
        """A job can look only into the windows whose rows it was given."""
        return Period.of([step for step in steps if step in samples], records, summary_of).dates(policy)

    firing = alarming(alerts)
    closed = [step for step, each in sorted(records.items()) if each.closed and not each.excluded_from_alarms]
    latest = recent_steps(closed, alerts, policy)
    judged = list(update.state.findings.steps)
    sample = sample_of(judged)
    broken = _broken(sample if latest == judged else sample_of(latest), policy)
    if firing and not broken and latest != judged:
        # With late labels a fault may be mended before it alerts.
        broken = _broken(sample, policy)
    if firing and not broken:
        # Only the job that brought a window's rows could check them.
        broken = next((records[step].broken for step in reversed(judged) if records[step].broken), ())
    found, spec = Findings(tuple(judged), broken=broken), policy.calibration
    if measure_drift and (sampled := [step for step in latest if step in samples]):
        rows = accumulate(len(samples[step].rows) for step in reversed(sampled))
        enough = sampled[-1 - sum(count < _ROWS_FOR_DRIFT for count in rows) :]
        drift = measure_drift(reduce(add, (samples[step] for step in enough)))
        found = replace(found, drift=drift, drift_period=dates(enough))
    # The search counts rows, so under weights its coverage would be the sample's and not the population's.
    if spec and sample and not policy.definition.weighted:
        worst = worst_slice(spec.comparable(sample.rows[sample.labelled]), sample.covered[sample.labelled])
        found = replace(found, worst_slice=worst, slice_period=dates(judged) if worst else None)
    return found


def _advice(
    update: Update, summary_of: SummaryOf, samples: Samples, policy: WindowPolicy, source: PredictionSource
) -> Advice:
    """Judge the latest rows that are enough to decide on."""
    spec, steps, promise = policy.calibration, update.state.findings.steps, policy.reference.promise
    firing = alarming(update.state.alert_records)
    fallen = [each.alert.segment for each in firing if each.alert.kind in UNDER]
    # Calibration rows mostly come among the fitted ones, and a refresh on those would lose coverage.
    if spec and not fallen and any(summary_of(step).reuses(spec.rare_rows) for step in steps):
        return Advice("undecided", _OWN_ROWS, ())
    by = next((each[0] for each in fallen if each and each[0] != policy.target and promise.is_quantile), None)
    step = REPAIR if spec and repairable(firing, spec) else None
    if spec and by and by not in spec.by:
        # One threshold for all would cover the fallen segment at the others' expense, and leave it short.
        step = f"with calibrate --method mondrian --by {quotable(by)}"
    spells = _latest_windows(update, summary_of, firing[0].onset_step or 0)
    # A sample has no weights, and only the labels of the rows that count.
    is_fair = type(source) is FromModel and not (policy.definition.weighted or promise.decides)
    last = samples.get(steps[-1]) if is_fair and len(steps) in (1, 2) else None
    if changed := last and last.after_change(policy.reference.alpha):
        later_part = summarise(score_truth(source.predict(changed.rows), changed.truth))
        spells = iter([(later_part, "the later part of the last settled window", changed.time_of(0))])
    for recent, rows, start in spells:
        dated = f"{rows}, from {when(start, policy.timezone)} on" if start else rows
        segment = firing[0].alert.segment
        advice = advise(
            recent, policy.reference, rows=dated, segment=segment, segment_fell=bool(by), step=step
        )
        if advice.cause != "undecided":
            break
    return advice


def _latest_windows(
    update: Update, summary_of: SummaryOf, onset: int
) -> Iterator[tuple[Summary, str, datetime | None]]:
    """Yield ever more of the latest windows, with words for them and their start.

    Rows from before a change, mixed with rows from after it, make a shifted level look like lost ranking, and
    lost ranking like a shifted level. The first window may hold both, and the onset is only an estimate.
    """
    steps = update.state.findings.steps
    later_half, after_onset = steps[(len(steps) + 1) // 2 :], tuple(step for step in steps if step > onset)
    for judged in dict.fromkeys((later_half or steps, after_onset or steps)):
        windows = "settled window" if len(judged) == 1 else counted(len(judged), "settled window")
        recent = sum((summary_of(step).frozen for step in judged), Summary())
        yield recent, f"the last {windows}", update.records[judged[0]].window.start if judged else None


def repairable(firing: Iterable[AlertRecord], spec: Calibration) -> AlertRecord | None:
    """Return an alert on the coverage of all rows, or else of a group with a threshold of its own."""

    def has_threshold(column: str, value: str) -> bool:
        return column in spec.by or (spec.reference.owed_by_class and value in spec.reference.classes)

    found = (each for each in firing if each.alert.kind in OFF_TARGET)
    own = (each for each in found if each.alert.segment is None or has_threshold(*each.alert.segment))
    return min(own, key=lambda each: each.alert.segment is not None, default=None)
