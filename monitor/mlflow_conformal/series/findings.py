"""Looking into the latest windows: where coverage is worst, what drifted, and what to do."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import add

from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.series.advising import Diagnoser, Trouble, advice_on
from mlflow_conformal.series.alert_records import AlertRecords
from mlflow_conformal.series.period import alarming, dates, recent_steps
from mlflow_conformal.series.state import Absence, Findings, WindowRecord
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.series.window_summary import WindowSummary

_ROWS_FOR_DRIFT = 1_000


def investigate(
    records: Mapping[int, WindowRecord],
    summary_of: Callable[[int], WindowSummary],
    samples: Mapping[int, Sample],
    given: Mapping[int, WindowSummary],
    alerts: AlertRecords,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
    absences: Sequence[Absence],
) -> Findings:
    """Return what the latest windows show. ``given`` holds the rows of each step in this job's input."""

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
        # Only the job that brought a window's rows could check them.
        broken = next((records[step].broken for step in reversed(judged) if records[step].broken), ())
    sampled = _enough_for_drift(latest, samples)
    drift = diagnoser.drift(sample_of(sampled)) if diagnoser.measure_drift else None
    drift_period = dates([records[step].window for step in sampled], policy) if drift else None
    trouble = Trouble(firing, judged, records, summary_of, given, samples, absences)
    advice = advice_on(trouble, broken, drift, policy, diagnoser) if firing else None
    return Findings(tuple(judged), advice, diagnoser.worst_slice(sample), broken, drift, drift_period)


def _enough_for_drift(steps: list[int], samples: Mapping[int, Sample]) -> list[int]:
    """Return the fewest of the latest steps whose samples hold enough rows, or all that have one."""
    sampled = [step for step in steps if step in samples]
    rows = accumulate(len(samples[step].rows) for step in reversed(sampled))
    return sampled[-1 - sum(count < _ROWS_FOR_DRIFT for count in rows) :]
