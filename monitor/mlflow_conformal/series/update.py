"""What one input makes of a series: its windows are placed, checked, taken in and diagnosed."""

from mlflow_conformal.series.advance import advance
from mlflow_conformal.series.advising import Diagnoser
from mlflow_conformal.series.findings import diagnose, faulty_inputs
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.placement import place
from mlflow_conformal.series.state import Update
from mlflow_conformal.series.stores import SeriesStore
from mlflow_conformal.series.window_policy import WindowPolicy


def update_series(
    past: SeriesStore,
    measured: Measurements,
    policy: WindowPolicy,
    diagnoser: Diagnoser,
    superseded: SeriesStore | None = None,
) -> Update:
    placed = place(past, measured, policy, superseded)
    update = advance(
        past, measured, placed, policy, faulty_inputs(past, measured, placed, diagnoser), superseded
    )
    return diagnose(update, past, measured, placed, policy, diagnoser)
