"""Read the rows that ``train`` fits on, choose its features, and find those that give the target away."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits, spellings
from mlflow_conformal.columns.labels import (
    as_groups,
    check_own_column,
    parse_target,
    weight_column,
    without_weightless,
)
from mlflow_conformal.errors import InputError
from mlflow_conformal.measure.chunks import LabelledRows
from mlflow_conformal.model.baseline import ROWS_TO_JUDGE, is_id, is_personal
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.versions import ColumnOptions, TrainOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.outcomes import Floats, Task

_MOST_ROWS = 20_000
_MOST_LINEAR_COLUMNS = 200
_BINS = 64
_EXPLAINED = 0.98


@dataclass(frozen=True)
class TrainingRows:
    """The labelled rows. ``table`` holds the features, and the time, segment and weight columns."""

    table: pd.DataFrame
    labels: pd.Series
    task: Task
    features: list[str]
    notes: list[str]

    @cached_property
    def truth(self) -> Any:
        """The quantities, or each class's place in sorted order."""
        if self.task == "regression":
            return self.labels.to_numpy(float)
        return pd.factorize(self.labels, sort=True)[0]


def column_of(source: Source, name: str, setting: str) -> str:
    """Return a column's name as the source spells it."""
    found = source.find(name)
    if found is None:
        apart = " If the labels are kept apart, give --labels and --id." if setting == "target" else ""
        raise InputError(
            f"{setting} must be a column of {source.name}, got {name!r}. "
            f"{spellings.suggestion(name, source.columns)}{apart}"
        )
    return found


def as_spelled(source: Source, columns: ColumnOptions, *, was_weighted: bool = False) -> ColumnOptions:
    weight = weight_column(columns.weight, calibrated_with=was_weighted)
    return ColumnOptions(
        time=column_of(source, columns.time, "time") if columns.time else None,
        drop=tuple(column_of(source, each, "drop") for each in columns.drop),
        segment=tuple(column_of(source, each, "segment") for each in columns.segment),
        weight=column_of(source, weight, "weight") if weight else None,
    )


def never_features(rows: LabelledRows, columns: ColumnOptions, target: str) -> set[str | None]:
    return {*map(rows.source.find, (target, *rows.options.id)), columns.time, columns.weight, *columns.drop}


def read_training_rows(rows: LabelledRows, options: TrainOptions, only: Mapping[str, Kind]) -> TrainingRows:
    """Read a source whose columns are named as it spells them. Groups are read even if dropped.

    ``only``, unless empty, names the columns that may be features, with their kinds.
    """
    source, columns, target = rows.source, options.columns, options.target
    time, groups = columns.time, [*columns.segment, *options.calibration.by]
    if target in (time, *groups):
        raise InputError(f"The target {target!r} cannot also be the time, a segment or the by column.")
    check_own_column(columns.weight, (target, time, *groups))
    others = never_features(rows, columns, target)
    known = {column_of(source, name, "each of the model's features"): kind for name, kind in only.items()}
    candidates = [name for name in known or source.columns if name not in others]
    kinds: dict[str, Kind] = dict.fromkeys(groups, "text")
    kinds |= known or source.infer_kinds(candidates)
    notes = [
        f"Column {name!r} holds times and is left out, as trees cannot follow them past the training rows."
        + ("" if time else " To date the rows by it, pass it as --time.")
        for name in candidates
        if kinds[name] == "time"
    ]
    candidates = [name for name in candidates if kinds[name] != "time"]
    kinds = {name: kinds[name] for name in (*candidates, *groups)}
    if time is not None:
        kinds[time] = "time"
    if columns.weight:
        kinds[columns.weight] = "number"
    table = rows.read({**kinds, target: label_kind(rows.labels, target, options.task)}, target)
    table = without_weightless(table, columns.weight)
    task, labels = parse_target(table.pop(target), options.task)
    labelled = labels.notna()
    if not labelled.all():
        notes.append(f"{int((~labelled).sum()):,} of {len(labels):,} rows have no label and are left out.")
    kept = {name: table[name][labelled] for name in kinds}
    kept |= {name: _as_category(kept[name]) for name in kinds if kinds[name] == "text"}
    table = pd.DataFrame(kept, index=labels.index[labelled])
    features, left_out = _screen(table, candidates)
    if not features:
        raise InputError(
            " ".join([f"{source.name} has no column left to predict {target!r} from.", *notes, *left_out])
        )
    return TrainingRows(table, labels[labelled], task, features, [*rows.notes, *notes, *left_out])


def label_kind(source: Source, target: str, task: Task | None) -> Kind:
    """Return ``number`` for a quantity, so that the source's decimal commas and separators apply."""
    if task is not None:
        return "number" if task == "regression" else "text"
    if source.infer_kinds([target])[target] != "number":
        return "text"
    return "number" if parse_target(source.read({target: "number"})[target])[0] == "regression" else "text"


def _as_category(column: pd.Series) -> pd.Series:
    groups = as_groups(column)
    values = pd.Categorical.from_codes(groups.codes, pd.Index(groups.names, dtype=object))
    return pd.Series(values.reorder_categories(sorted(groups.names)), index=column.index, name=column.name)


def _screen(table: pd.DataFrame, candidates: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the columns to fit on, and a note on each that is left out or suspect."""
    features, notes = [], []
    for name in candidates:
        column, text = table[name], isinstance(table[name].dtype, pd.CategoricalDtype)
        if column.isna().all():
            notes.append(f"Column {name!r} is empty and is left out.")
        elif text and is_id(column):
            notes.append(
                f"Column {name!r} looks like an id or free text, as most values occur once, and is left out."
            )
        else:
            features.append(name)
            if text:
                levels, remedy = column.cat.categories, "Leave it out with --drop."
                limits.enforce(len(levels), limits.CATEGORY_LEVELS, f"values in {name!r}", remedy)
                notes += _respelling_notes(name, levels)
            elif is_id(column):
                notes.append(
                    f"Column {name!r} looks like an id, which says nothing of new rows. Leave it out with "
                    f"--drop."
                )
    return features, notes


def _respelling_notes(name: str, values: Sequence[str]) -> list[str]:
    """Name values that are likely one, typed two ways. They are not merged, as codes may differ only so."""
    first: dict[str, str] = {}
    for value in (each for each in values if not is_personal(name, each)):
        if (other := first.setdefault(spellings.fold(value).rstrip("."), value)) != value:
            return [
                f"Column {name!r} has both {other!r} and {value!r}, which count as two categories. "
                "If they are one, spell them alike."
            ]
    return []


def giveaway_notes(X: pd.DataFrame, target: Floats, *, regression: bool) -> list[str]:
    """Return a warning for each column, or sum of columns, that all but fixes the target.

    ``target`` holds a classifier's class codes.
    """
    if len(X) < ROWS_TO_JUDGE:
        return []
    rows = np.random.default_rng(0).permutation(len(X))[:_MOST_ROWS]
    X, target = X.iloc[rows], target[rows]
    remedy = "known when predicting, leave {} out with --drop."
    alone = [name for name in X if _explained(X[name], target, regression) >= _EXPLAINED]
    notes = [
        f"Column {name!r} gives away the target: alone it predicts it almost perfectly. "
        f"If it is not {remedy.format('it')}"
        for name in alone
    ]
    if regression and (terms := _linear_terms(X.drop(columns=alone).select_dtypes("float"), target)):
        notes.append(
            f"Columns {', '.join(map(repr, terms))} give away the target: it is a weighted sum of them. "
            f"If they are not {remedy.format('them')}"
        )
    return notes


def _explained(column: pd.Series, target: Floats, regression: bool) -> float:
    """Return the share of a constant guess's error that a guess from one column removes, on other rows."""
    if regression:
        target = pd.Series(target).rank().to_numpy()
    half = len(target) // 2
    guess = _guess(column.iloc[:half], target[:half], column.iloc[half:], regression)
    truth = target[half:]
    if regression:
        error, baseline = np.mean((truth - guess) ** 2), np.var(truth)
    else:
        error, baseline = np.mean(truth != guess), 1 - np.bincount(truth.astype(np.int64)).max() / len(truth)
    return float(1 - error / baseline) if baseline > 0 else 0.0


def _guess(known: pd.Series, target: Floats, asked: pd.Series, regression: bool) -> Floats:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    both = pd.concat([known, asked])
    codes = pd.factorize(both, sort=True)[0].reshape(-1, 1)
    leaves = _BINS if pd.api.types.is_float_dtype(both) else None
    tree = (DecisionTreeRegressor if regression else DecisionTreeClassifier)(
        max_leaf_nodes=leaves, random_state=0
    )
    return np.asarray(tree.fit(codes[: len(known)], target).predict(codes[len(known) :]))


def _linear_terms(numbers: pd.DataFrame, target: Floats) -> list[str]:
    """Return the columns of which the target is an exact linear function, if there are any."""
    numbers = numbers.loc[:, np.isfinite(numbers).all() & (numbers.nunique() > 1)]
    if not 2 <= numbers.shape[1] <= min(_MOST_LINEAR_COLUMNS, len(numbers) // 4) or not np.ptp(target):
        return []
    standard = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
    wanted = (target - target.mean()) / target.std()
    weights = np.linalg.lstsq(standard, wanted)[0]
    if np.mean((standard @ weights - wanted) ** 2) > 1e-6:
        return []
    return list(numbers.columns[np.abs(weights) > 1e-3])
