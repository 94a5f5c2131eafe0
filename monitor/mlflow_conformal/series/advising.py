"""Which rows advice rests on, and what is needed to look into them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime

import pandas as pd

from mlflow_conformal.alerts import UNDER
from mlflow_conformal.diagnosis.advice import REPAIR, Advice, advise, is_miscalibrated
from mlflow_conformal.diagnosis.columns import quotable
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.diagnosis.inputs import BrokenInput, broken_inputs
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.diagnosis.slices import Slice, worst_slice
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions, score_truth
from mlflow_conformal.series.period import alarming
from mlflow_conformal.series.state import AlertRecord, Update
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.text import counted, when

OFF_TARGET = (*UNDER, "coverage_over")
_OWN_ROWS = "The model has seen these rows before, which flatters it, so monitor later ones with --since."


@dataclass(frozen=True)
class Diagnoser:
    """What is needed to look into samples of rows. ``predict`` is the model's own, where the job runs it."""

    calibration: Calibration | None = None
    segments: tuple[str, ...] = ()
    measure_drift: Callable[[Sample], Drift] | None = None
    weighted: bool = False
    zone: str = "UTC"
    predict: Callable[[pd.DataFrame], Predictions] | None = None
    _checked: dict[Sample, tuple[BrokenInput, ...]] = field(default_factory=dict)

    def drift(self, sample: Sample | None) -> Drift | None:
        return self.measure_drift(sample) if self.measure_drift and sample else None

    def worst_slice(self, sample: Sample | None) -> Slice | None:
        # The search counts rows, so its coverage would be that of the sample and not of the population.
        if self.weighted or not (self.calibration and sample):
            return None
        labelled = sample.labelled
        return worst_slice(self.calibration.comparable(sample.rows[labelled]), sample.covered[labelled])

    def broken_inputs(self, sample: Sample | None, *, beyond_growth: bool = False) -> tuple[BrokenInput, ...]:
        if not (self.calibration and sample) or self.calibration.sample is None:
            return ()
        ordered = sample.in_order()

        def dates(*places: int) -> str:
            times = filter(None, map(ordered.time_of, places))
            return f"from {' to '.join(when(each, self.zone, clock=True) for each in times)}"

        return broken_inputs(
            self.calibration.comparable(ordered.rows),
            self.calibration.sample,
            beyond_growth=beyond_growth,
            dates=None if ordered.clock is None else dates,
        )

    def surely_broken(self, sample: Sample) -> tuple[BrokenInput, ...]:
        """Return the inputs that no growth explains, and whose rows must not move the threshold."""
        if sample not in self._checked:
            self._checked[sample] = self.broken_inputs(sample, beyond_growth=True)
        return self._checked[sample]


def advice_on(
    update: Update,
    summary_of: Callable[[int], WindowSummary],
    samples: Mapping[int, Sample],
    drift: Drift | None,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
) -> Advice:
    """Judge the latest rows that are enough to decide on. ``samples`` are of the steps in the job's input."""
    spec, steps = diagnoser.calibration, update.state.findings.steps
    firing = alarming(update.state.alert_records)
    # Calibration rows mostly come among the fitted ones, and a refresh on those would lose coverage.
    is_short = any(each.alert.kind in UNDER for each in firing)
    if spec and not is_short and any(summary_of(step).reuses(spec.rare_rows) for step in steps):
        return Advice("undecided", _OWN_ROWS, ())
    fallen = (each.alert.segment for each in firing if each.alert.kind in UNDER)
    by = next((each[0] for each in fallen if each and each[0] in diagnoser.segments), None)
    by = by if policy.reference.promise.is_quantile else None
    changed = None
    # A sample has no weights, and only the labels of the rows that count.
    is_fair = not (diagnoser.weighted or policy.reference.promise.decides)
    if len(steps) in (1, 2) and steps[-1] in samples and is_fair:
        changed = samples[steps[-1]].after_change(policy.reference.alpha)
    spells = _latest_windows(update, summary_of, firing[0].onset_step or 0)
    if changed and diagnoser.predict:
        later_part = summarise(score_truth(diagnoser.predict(changed.rows), changed.truth))
        spells = iter([(later_part, "the later part of the last settled window", changed.time_of(0))])
    for recent, rows, start in spells:
        advice = advise(
            recent,
            policy.reference,
            drift,
            rows=f"{rows}, from {when(start, policy.timezone)} on" if start else rows,
            segment=firing[0].alert.segment,
            segment_fell=by is not None,
            step=_step(firing, by, recent, spec),
        )
        if advice.cause != "undecided":
            break
    return advice


def repairable(firing: Iterable[AlertRecord], spec: Calibration) -> AlertRecord | None:
    """Return an alert on the coverage of all rows, or else of a group with a threshold of its own."""

    def has_threshold(column: str, value: str) -> bool:
        return column in spec.by or (spec.reference.owed_by_class and value in spec.reference.classes)

    found = (each for each in firing if each.alert.kind in OFF_TARGET)
    own = (each for each in found if each.alert.segment is None or has_threshold(*each.alert.segment))
    return min(own, key=lambda each: each.alert.segment is not None, default=None)


def _step(firing: Iterable[AlertRecord], by: str | None, recent: Summary, spec: Calibration | None) -> str:
    """Say how to recalibrate. ``by`` is the column of a segment that has fallen."""
    if spec and by and by not in spec.by:
        # One threshold for all would cover the fallen segment at the others' expense, and leave it short.
        return f"with calibrate --method mondrian --by {quotable(by)}"
    if spec and repairable(firing, spec):
        return REPAIR
    refits = spec and is_miscalibrated(recent, spec.reference.summary)
    return f"on recent rows{', with --recalibration auto' if refits else ''}"


def _latest_windows(
    update: Update, summary_of: Callable[[int], WindowSummary], onset: int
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
