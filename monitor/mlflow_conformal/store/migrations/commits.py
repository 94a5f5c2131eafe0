"""A commit of an earlier format, brought to the keys of today before it is checked against its schema."""

from typing import Any

from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.series.state import BEGINNING
from mlflow_conformal.stats.alarms import baselines, calm, coverage, segments, settings

# What earlier releases stored of each class, and is now passed over.
RETIRED_KEYS: dict[type, tuple[str, ...]] = {
    Advice: ("command", "gate_command", "note"),
    settings.AlarmSettings: ("alarm",),
    baselines.Baseline: ("worth",),
    calm.Detector: ("age", "wealth"),
    coverage.CoverageWatch: ("lasting",),
    segments.Segment: ("lasting",),
}


def upgrade_commit(commit: dict[str, Any]) -> None:
    state = commit["state"]
    # A state could give its one absence by its end alone.
    if end := state.pop("served_from", None):
        state["absences"] = [[BEGINNING.isoformat(), end], *state.get("absences", ())]
    # When rows and labels last came was not kept, and it was no later than these times.
    if "only_labels_since" in state:
        state["rows_came_at"] = state.pop("only_labels_since") or state["changed_at"]
        if state["watch"]["coverage"]["under"]["seen"]["count"] or state["watch"]["coverage"].get("calm"):
            state["labels_came_at"] = state["changed_at"]
