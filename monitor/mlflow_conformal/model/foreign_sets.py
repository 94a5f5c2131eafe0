"""Another library's prediction sets, as all that is known of a version. They give no scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlflow_conformal.columns.categories import Label
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.log_layout import foreign_classes, locate_columns, refuse_unused, task_of
from mlflow_conformal.model.served import FromLog, served_columns
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.stored import Document, Stored


@dataclass(frozen=True)
class ForeignSets:
    """``columns`` maps our names for the sets to the log's. ``reference`` is of the rows first given."""

    reference: Reference
    classes: tuple[Label, ...]
    columns: Mapping[str, str]
    target: str

    def log(self, available: Sequence[str], mapping: Mapping[str, str]) -> FromLog:
        """Return how to read a later log, whose own ``mapping`` of the sets comes first."""
        reference = self.reference
        found = sets_log(
            available, mapping or self.columns, self.classes, reference.alpha, reference.n_calibration
        )
        return replace(found, reference=reference, registered_target=self.target)


class _ForeignSets(Stored, of=ForeignSets):
    reference: model_schema.Reference
    classes: tuple[Any, ...]
    columns: dict[str, str]
    target: str


FOREIGN_SETS: Document[ForeignSets] = Document(_ForeignSets)


def sets_log(
    available: Sequence[str],
    mapping: Mapping[str, str],
    classes: Sequence[Any] | None,
    alpha: float | None,
    n_calibration: int,
) -> FromLog:
    """Return how to read a log's sets, and nothing else of it."""
    vocabulary = foreign_classes(classes, available, mapping)
    found = locate_columns(task_of(vocabulary), vocabulary, available, mapping, by=())
    if not (columns := {ours: theirs for ours, theirs in found.items() if _holds_sets(ours)}):
        raise InputError(
            "n_calibration is for another library's sets, so the table must have the column set, or "
            f"set_<class> for each class; got {list(available[:12])}. Map it, as in --column set=labels, or "
            "leave out --n-calibration."
        )
    refuse_unused(mapping, columns)
    return served_columns(
        None,
        list(columns.values()),
        columns,
        alpha=alpha,
        n_calibration=n_calibration,
        classes=vocabulary.values,
    )


def _holds_sets(name: str) -> bool:
    return name == "set" or (name.startswith("set_") and name != "set_size")
