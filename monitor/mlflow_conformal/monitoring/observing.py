"""From a job's rows to the next state of its series. Nothing is written, so a retry gives the same."""

from dataclasses import dataclass

from mlflow_conformal.monitoring.notes import job_notes
from mlflow_conformal.monitoring.preparing import Job
from mlflow_conformal.series.advance import advance
from mlflow_conformal.series.findings import diagnose, faulty_inputs
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.placement import place
from mlflow_conformal.series.read_plan import ReadPlan
from mlflow_conformal.series.state import Update
from mlflow_conformal.series.stores import SeriesStore


@dataclass(frozen=True)
class Observed:
    """An input by window, what it makes of its series, and what the user should know of it."""

    measured: Measurements
    update: Update
    notes: tuple[str, ...]


def observe(job: Job, past: SeriesStore, plan: ReadPlan, superseded: SeriesStore | None = None) -> Observed:
    """Summarise, advance and diagnose. ``superseded`` is the series that a new one restates."""
    rows, policy = job.rows, job.policy
    measured = rows.measure(plan)
    placed = place(past, measured, policy, superseded)
    broken = faulty_inputs(past, measured, placed, policy)
    while True:
        update = advance(past, measured, placed, policy, broken, superseded)
        # Under correction, a backfill learns only here at which thresholds its later windows were served.
        served = {slot: update.records[update.steps[slot]].thresholds for slot in measured.thresholds}
        if served == measured.thresholds:
            break
        measured = rows.measure_at(measured, served)
    update = diagnose(update, past, measured, placed, policy, rows.reducer.source, job.drift)
    notes = job_notes(rows, measured, update, policy, is_served=job.publishes_thresholds)
    return Observed(measured, update, notes)
