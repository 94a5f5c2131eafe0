"""Looking into the latest windows: where coverage is worst, what drifted, and what to do."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import add

from mlflow_conformal.diagnosis.advice import Advice, advise
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.diagnosis.inputs import BrokenInput, broken_inputs
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.diagnosis.slices import Slice, worst_slice
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.series.alert_records import AlertRecords
from mlflow_conformal.series.period import alarming, recent_steps
from mlflow_conformal.series.state import AlertRecord, Findings, WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary
from mlflow_conformal.stats.metrics.summary import Summary

_OWN_ROWS = "The model has seen these rows before, so they flatter it. Monitor later rows, with --since."


@dataclass(frozen=True)
class Diagnoser:
    """What is needed to look into samples of rows. The names of the model and columns go in advice."""

    model: str
    calibration: Calibration | None = None
    target: str | None = None
    time: str | None = None
    segments: tuple[str, ...] = ()
    measure_drift: Callable[[Sample], Drift] | None = None
    weighted: bool = False
    _checked: dict[Sample, tuple[BrokenInput, ...]] = field(default_factory=dict)

    def drift(self, sample: Sample | None) -> Drift | None:
        return self.measure_drift(sample) if self.measure_drift and sample else None

    def metrics(self, sample: Sample | None) -> dict[str, float]:
        return found.metrics() if (found := self.drift(sample)) else {}

    def worst_slice(self, sample: Sample | None) -> Slice | None:
        # The search counts rows, so its coverage would be that of the sample and not of the population.
        if self.weighted or not (self.calibration and sample):
            return None
        labelled = sample.labelled
        return worst_slice(self.calibration.comparable(sample.rows[labelled]), sample.covered[labelled])

    def broken_inputs(self, sample: Sample | None, *, beyond_growth: bool = False) -> tuple[BrokenInput, ...]:
        if not (self.calibration and sample) or self.calibration.sample is None:
            return ()
        return broken_inputs(
            self.calibration.comparable(sample.rows), self.calibration.sample, beyond_growth=beyond_growth
        )

    def surely_broken(self, sample: Sample) -> tuple[BrokenInput, ...]:
        """Return the inputs that no growth explains, and whose rows must not move the threshold."""
        if sample not in self._checked:
            self._checked[sample] = self.broken_inputs(sample, beyond_growth=True)
        return self._checked[sample]


def investigate(
    records: Mapping[int, WindowRecord],
    summary_of: Callable[[int], WindowSummary],
    samples: Mapping[int, Sample],
    alerts: AlertRecords,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
) -> Findings:
    """Return what the latest windows show."""

    def sample_of(steps: list[int]) -> Sample | None:
        found = [samples[step] for step in steps if step in samples]
        return reduce(add, found) if found else None

    firing = alarming(alerts)
    closed = [step for step, each in sorted(records.items()) if each.closed and not each.excluded_from_alarms]
    latest = recent_steps(closed, alerts, policy)
    judged = recent_steps([step for step in closed if records[step].window.settled], alerts, policy)
    sample = sample_of(judged)
    broken = diagnoser.broken_inputs(sample if latest == judged else sample_of(latest))
    if firing and not broken and latest != judged:
        # With late labels a fault may be mended before it alerts.
        broken = diagnoser.broken_inputs(sample)
    if firing and not broken:
        # A ledger has no features, so only the job that brought a window's rows could check them.
        broken = next((records[step].broken for step in reversed(judged) if records[step].broken), ())
    drift, advice = diagnoser.drift(samples.get(closed[-1])), None
    if firing and _is_flattered(firing, map(summary_of, judged), diagnoser.calibration) and not broken:
        advice = Advice("undecided", _OWN_ROWS, ())
    elif firing:
        fallen = (each.alert.segment for each in firing if each.alert.kind == "coverage_under")
        by = next((each[0] for each in fallen if each and each[0] in diagnoser.segments), None)
        named = {"target": diagnoser.target, "time": diagnoser.time, "by": by}
        frozen = sum((summary_of(step).frozen for step in judged), Summary())
        advice = advise(frozen, policy.reference, broken, drift, model=diagnoser.model, **named)
    return Findings(tuple(judged), advice, diagnoser.worst_slice(sample), broken, drift)


def _is_flattered(
    firing: Iterable[AlertRecord], windows: Iterable[WindowSummary], calibration: Calibration | None
) -> bool:
    """Calibration rows mostly come among the fitted ones, and a refresh on those would lose coverage."""
    if calibration is None or any(each.alert.kind == "coverage_under" for each in firing):
        return False
    return any(each.reuses(calibration.rare_rows) for each in windows)
