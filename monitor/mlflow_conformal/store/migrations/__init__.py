"""Readers of what earlier releases stored. Nothing here writes in an old form."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.series.state import BEGINNING
from mlflow_conformal.stats.alarms import budget, calm, coverage, segments
from mlflow_conformal.store.entries import digest, version_identity

# What earlier releases stored of each class, and is now passed over.
RETIRED_KEYS: dict[type, tuple[str, ...]] = {
    Advice: ("command", "gate_command", "note"),
    budget.AlarmSettings: ("alarm",),
    segments.Baseline: ("worth",),
    calm.Detector: ("age", "wealth"),
    coverage.CoverageWatch: ("lasting",),
    segments.Segment: ("lasting",),
}
_UNMARKED_NOTE = re.compile(
    r"^\*\*[^*\n]+\*\* · \[Open the report\]\(\S+\)(?: · \[Model version: .*?\]\(\S+\))?(?:\n\n.*)?"
    r"|^\*\*Superseded:\*\* this series was restated\. \[Open the current report\]\(\S+\)",
    re.MULTILINE,
)


def upgrade_commit(commit: dict[str, Any]) -> None:
    state = commit["state"]
    # A state could give the one span in which others served by its end alone.
    if end := state.pop("served_from", None):
        state["absences"] = [[BEGINNING.isoformat(), end], *state.get("absences", ())]
    # When rows and labels last came was not kept, and it was no later than these times.
    if "only_labels_since" in state:
        state["rows_came_at"] = state.pop("only_labels_since") or state["changed_at"]
        if state["watch"]["coverage"]["under"]["seen"]["count"] or state["watch"]["coverage"].get("calm"):
            state["labels_came_at"] = state["changed_at"]


def without_unmarked_note(description: str) -> str:
    """Return people's part of a series run's description, in which ours had no markers yet."""
    return _UNMARKED_NOTE.sub("", description, count=1).strip()


def same_version(first: str | None, second: str | None) -> bool:
    """Whether two identities are of one version. They began with the model's name of the day."""
    return (first or "").rsplit("/", 2)[-2:] == (second or "").rsplit("/", 2)[-2:]


def unmarked_prefix(title: str, ending: str) -> str | None:
    """Return the prefix of an experiment that did not note it; None if the experiment has been renamed."""
    return title.removesuffix(ending) if title.endswith(ending) else None


def have_a_past(versions: Iterable[Any]) -> bool:
    """Whether a model was monitored or gated, and so may have been renamed away from an unmarked catalog."""
    marks = (names.TAG_SERIES_RUN, names.TAG_GATE_RUN)
    return any(key.startswith(marks) for version in versions for key in version.tags)


def has_records_of(
    params: Iterable[str], key: str, model: Any, versions: Callable[[], Iterable[Any]]
) -> bool:
    """Whether an unmarked catalog has a move of a model's aliases, or a series of one of its versions."""
    starts = {".".join(param.partition("-")[0].split(".")[:2]) for param in params}
    return f"move.{model.creation_timestamp}" in starts or any(
        f"series.{digest(version_identity(key, each))}" in starts for each in versions()
    )
