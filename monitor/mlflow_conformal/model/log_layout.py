"""Which columns of a prediction log hold what, and whether they fit the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd

from mlflow_conformal import limits, spellings
from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.labels import version_numbers
from mlflow_conformal.columns.values import TableError, find_columns
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.tabular.libraries import as_labels
from mlflow_conformal.model.thresholds import Localized
from mlflow_conformal.stats.conformal.quantile import check_alpha, require_rows
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Histogram, Moments, width_keys
from mlflow_conformal.stats.outcomes import COVERAGE, Floats, Task

_FORMS = {"features": "the model's features", "outputs": "raw outputs", "served": "served answers"}
# Outputs of ours that follow from the others, or are not assessed.
_DERIVED = ("prediction", "width", "set_size", "reliable", "probability_lower", "probability_upper")
# Several probabilities in one column: those of all classes, or of the likeliest.
VECTOR, TOP, TOP_CLASSES = "probabilities", "top_probabilities", "top_classes"
_VERSION_COLUMNS = ("model version", "modelversion", "model uri", "served by", "version")
# Fewer rows than this may contradict their probabilities by rounding or by a rule of the user's.
_ROWS_TO_SHOW = 10


@dataclass(frozen=True)
class Reading:
    """``columns`` maps our name for each output to the input's."""

    form: Literal["features", "outputs", "served"]
    columns: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """Return it in words.

        >>> str(Reading("served", {"lower": "lo", "upper": "hi"}))
        "served answers, from 'lo' and 'hi'"
        """
        names = [repr(each) for each in dict.fromkeys(self.columns.values())]
        listed = (
            " and ".join(names) if len(names) < 5 else f"{', '.join(names[:3])} and {len(names) - 3} more"
        )
        return f"{_FORMS[self.form]}, from {listed}" if names else _FORMS[self.form]


def foreign_classes(
    classes: Sequence[Any] | None, available: Sequence[str], mapping: Mapping[str, str]
) -> Vocabulary:
    """Return the classes of another library's log: as given, or as its columns show; none for intervals."""
    headers = [*mapping, *(each.strip() for each in available if each not in mapping.values())]
    folded = set(map(spellings.fold, headers))
    # Columns that the user named are the ones that count.
    shown = set(mapping) if {"lower", "upper"} <= set(mapping) else folded
    suffixes = next(
        (found for prefix in ("probability_", "set_") if len(found := _suffixes(headers, prefix)) > 1), []
    )
    if classes:
        labels = as_labels(classes)
    elif suffixes and any(each.startswith(("probability_", "set_")) for each in shown):
        labels = tuple(suffixes)
    elif {VECTOR, TOP} & set(mapping) or (VECTOR in shown and not {"probability", "lower"} & shown):
        raise InputError(
            "A column of several probabilities needs classes (--classes). List them all, in its order."
        )
    elif "probability" in shown:
        labels = (0, 1)
    elif "set" in shown:
        raise InputError(
            "Sets made by another library need classes (--classes). List them, the positive one last."
        )
    else:
        return Vocabulary(())
    limits.enforce(len(labels), limits.CLASSES, "classes", "Merge the rare ones.")
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise InputError(f"classes must name two or more distinct classes, got {list(labels[:12])}.")
    return Vocabulary(labels)


def _suffixes(headers: Sequence[str], prefix: str) -> list[str]:
    named = (each for each in headers if each.lower().startswith(prefix) and each.lower() not in _DERIVED)
    return list(dict.fromkeys(each[len(prefix) :] for each in named))


def locate_columns(
    classes: Vocabulary, available: Sequence[str], mapping: Mapping[str, str], spec: Calibration | None = None
) -> dict[str, str]:
    """Return the log's column for each of our output names that it has and that can be assessed."""
    task, by = task_of(classes), spec.by if spec else ()
    probabilities = [f"probability_{name}" for name in classes.names]
    members = [f"set_{name}" for name in classes.names]
    families = {
        "regression": [["prediction"], ["lower", "upper"]],
        "binary": [["probability"], ["lower", "upper"], ["set"], members],
        "multiclass": [probabilities, ["set"], members],
    }[task]
    if spec and spec.promise != COVERAGE:
        families = [families[0], [spec.promise.side or "act"]]
    packed = [VECTOR, TOP, TOP_CLASSES] if classes.values else []
    known = [*(name for family in families for name in family), *packed]
    for name, column in mapping.items():
        if name not in (*known, *probabilities, *_DERIVED, "threshold", "threshold_since", *by):
            raise InputError(f"A {task} model has no output {name!r}. {spellings.suggestion(name, known)}")
        find_columns([column], available, "The prediction log")

    folded = set(map(spellings.fold, available))
    wanted = {name: mapping.get(name, name) for name in (*known, *probabilities)}
    is_unmapped = task == "binary" and "probability" not in mapping
    if is_unmapped and (probabilities[1] in mapping or "probability" not in folded):
        wanted["probability"] = wanted[probabilities[1]]
    if task == "binary" and spellings.fold(wanted["probability"]) == spellings.fold(probabilities[0]):
        raise InputError(
            f"probability must be that of {classes.names[1]!r}, got the column {wanted['probability']!r}. "
            f"Log that one, or calibrate with --positive {classes.names[0]}."
        )
    columns: dict[str, str] = {}
    for family in families:
        present = any(name in mapping or spellings.fold(wanted[name]) in folded for name in family)
        if present and not (family is members and "set" in columns):
            places = find_columns([wanted[name] for name in family], available, "The prediction log")
            columns |= {name: available[place] for name, place in zip(family, places, strict=True)}
    # Unless they are asked for, these are read only where nothing else can be, since their order is a guess.
    if packed and (not columns or {VECTOR, TOP} & set(mapping)):
        columns = _with_packed(columns, available, mapping)
    return columns


def _with_packed(
    columns: Mapping[str, str], available: Sequence[str], mapping: Mapping[str, str]
) -> dict[str, str]:
    """Return the columns, with one that holds several probabilities in place of one for each class."""
    served = {ours: theirs for ours, theirs in columns.items() if not ours.startswith("probability")}
    found = {
        name: each for name in (VECTOR, TOP, TOP_CLASSES) if (each := find_optional(name, available, mapping))
    }
    if VECTOR in found and (VECTOR in mapping or TOP not in mapping):
        found.pop(TOP, None)
        return found | served
    found.pop(VECTOR, None)
    # The top classes can only stand in for the sets.
    return served or (found if TOP in found else {})


def refuse_unused(mapping: Mapping[str, str], used: Collection[str]) -> None:
    """A mapping that is passed over would leave its user believing that the column was read."""
    if unused := [name for name in mapping if name not in used]:
        raise InputError(
            f"Each mapped column must be one that is read, got {unused[0]}={mapping[unused[0]]}. These are "
            f"read instead: {', '.join(list(used)[:8])}. Leave out one mapping or the other."
        )


def refuse_other_bounds(available: Sequence[str]) -> None:
    """Bounds that are worked out from the prediction could be healthy while those served are not."""
    for lower in (name for name in available if "lower" in name.lower()):
        if upper := find_optional(lower.lower().replace("lower", "upper"), available, {}):
            raise InputError(
                f"A log's bounds must be named, got {lower!r} and {upper!r}. Give --column lower={lower} "
                f"--column upper={upper}, or if they are not its bounds, --column prediction=prediction."
            )


def has_probabilities(columns: Mapping[str, str]) -> bool:
    """Whether a log's ``columns`` give the probability of every class."""
    return any(name == VECTOR or name.startswith("probability") for name in columns)


def check_enough(
    reference: Reference, columns: Mapping[str, str], available: Sequence[str], *, rebuilds: bool
) -> None:
    """``rebuilds`` says that the model can work out its sets or bounds again from the prediction alone."""
    task, promise = reference.task, reference.promise
    is_served = any(name in ("lower", "upper", "act") or name.startswith("set") for name in columns)
    # A bound's cost is its distance from the prediction.
    if (is_served or (rebuilds and columns)) and (not promise.side or "prediction" in columns):
        return
    served, estimate = {
        "regression": ("lower and upper", "prediction"),
        "binary": ("set, or lower and upper", "probability"),
        "multiclass": ("set", "probabilities, or probability_<class> for each class"),
    }[task]
    served = f"prediction and {promise.side}" if promise.side else "act" if promise.decides else served
    raise InputError(
        f"The prediction log must have the columns {served}{f', or {estimate}' if rebuilds else ''}, got "
        f"{list(available[:12])}. If they have other names, map them."
    )


def find_optional(name: str, available: Sequence[str], mapping: Mapping[str, str]) -> str | None:
    wanted = spellings.fold(mapping.get(name, name))
    return next((each for each in available if spellings.fold(each) == wanted), None)


def threshold_column(spec: Calibration, available: Sequence[str], mapping: Mapping[str, str]) -> str | None:
    needed = spec.task == "regression" and (
        spec.score != "absolute" or isinstance(spec.thresholds, Localized) or "threshold" in mapping
    )
    # A feature or the target may go by that name too.
    own_names = map(spellings.fold, (*spec.inputs, spec.target or ""))
    taken = "threshold" not in mapping and "threshold" in own_names
    return find_optional("threshold", available, mapping) if needed and not taken else None


def foreign_reference(classes: Vocabulary, alpha: float | None, n_calibration: int | None) -> Reference:
    if alpha is None or n_calibration is None:
        raise InputError(
            "Intervals made by another library need alpha (--alpha) and n_calibration (--n-calibration), "
            f"got {alpha} and {n_calibration}. Give the values that they were made with."
        )
    if not isinstance(n_calibration, Integral):
        raise InputError(f"n_calibration must be a whole number, got {n_calibration!r}.")
    require_rows(n_calibration, alpha := check_alpha(alpha))
    return Reference(task_of(classes), alpha, int(n_calibration), Summary(), classes.names)


def task_of(classes: Vocabulary) -> Task:
    count = len(classes.values)
    return "regression" if not count else "binary" if count == 2 else "multiclass"


def check_agreement(
    spec: Calibration, alpha: float | None, rows: int | None, classes: Sequence[Any] | None
) -> None:
    listed = None if not classes else [spec.vocabulary.find(each) for each in classes]
    for name, given, differs, own in (
        ("alpha", alpha, alpha not in (None, spec.alpha), spec.alpha),
        ("n_calibration", rows, rows not in (None, len(spec.scores)), len(spec.scores)),
        ("classes", classes, listed not in (None, list(range(len(spec.classes)))), list(spec.classes)),
    ):
        if differs:
            raise InputError(f"{name} must be the model's own, {own}, got {given}. Leave it out.")


def with_set_size_as_width(summary: Summary) -> Summary:
    """A log without bounds has set size for its width, so the yardstick must have it too."""
    width, widths = Moments(), Histogram()
    for name, tally in summary.by_set_size.items():
        size = float(name)
        (rows, labelled, covered), sizes = tally.weighed.sums, tally.all_at(size)
        sums = np.array([[rows, size * rows, labelled, covered]]) / sizes.unit
        width, widths = (width + sizes, widths + Histogram(width_keys(np.array([size])), sums, sizes.unit))
    return replace(summary, width=width, widths=widths)


def check_version(cells: pd.Series) -> None:
    if len(named := sorted(filter(str.isdecimal, version_numbers(cells).names))) > 1:
        raise TableError(
            f"A log must be of one version, but its column {cells.name!r} names {' and '.join(named[:4])}. "
            f"Give monitor --version-column {cells.name}; give other commands the rows of one version."
        )


def check_prediction(cells: pd.Series, classes: Vocabulary, probabilities: Floats, column: str) -> None:
    """``column`` is the first of those that the ``probabilities`` were read from."""
    if _contradicts(classes.match(cells)[0], probabilities):
        what = f"of {classes.names[1]!r}" if len(classes.values) == 2 else f"in the order {classes.names[:8]}"
        raise TableError(
            f"Column {column!r} must hold probabilities {what}, but the classes in {cells.name!r} "
            "contradict that. If it is the score of the predicted class, log that of each class instead."
        )


def _contradicts(predicted: np.ndarray, probabilities: Floats) -> bool:
    if probabilities.shape[1] > 2:
        likeliest, named = probabilities.argmax(axis=1), predicted >= 0
        others = np.count_nonzero(named & (predicted != likeliest))
        # Where each row's probabilities are sorted, the first class is always the likeliest.
        return bool(others >= _ROWS_TO_SHOW and (others > named.sum() / 2 or not likeliest.any()))
    # A binary model may decide at any cut-off, but its negatives lie below its positives.
    negatives, positives = (probabilities[predicted == each, 1] for each in (0, 1))
    return bool(
        len(negatives) >= _ROWS_TO_SHOW
        and negatives.min() >= 0.5
        and (not len(positives) or negatives.max() > positives.min())
    )


def version_column(available: Sequence[str]) -> str | None:
    """Return the column that by its name may say which version served each row."""
    named = {spellings.loose(each): each for each in available}
    return next((named[each] for each in _VERSION_COLUMNS if each in named), None)
