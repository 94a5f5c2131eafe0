"""A commit of an earlier format, brought to the keys of today before it is checked against its schema."""

from typing import Any

from mlflow_conformal.series.state import BEGINNING


def upgrade_commit(commit: dict[str, Any]) -> None:
    state = commit["state"]
    # A state could give its one absence by its end alone.
    if end := state.pop("served_from", None):
        state["absences"] = [[BEGINNING.isoformat(), end], *state.get("absences", ())]
