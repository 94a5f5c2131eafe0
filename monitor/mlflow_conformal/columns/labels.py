"""Labels, ids and segment values, as people spell them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, get_args

import numpy as np
import pandas as pd

from mlflow_conformal import limits, spellings
from mlflow_conformal.columns.categories import (
    Label,
    Vocabulary,
    canonical,
    composed,
    distinct,
    is_number,
    is_padded,
    regroup,
    truth_value,
)
from mlflow_conformal.columns.hashes import hash_columns, text_words
from mlflow_conformal.columns.values import as_numbers, refuse_rows
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.arrays import Floats, Hashes, Ints, Task
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.outcomes import UNKNOWN_CLASS, Groups, Outcomes
from mlflow_conformal.stats.reference import Reference

_MOST_NUMBERED_CLASSES = 20


def as_groups(values: pd.Series, known: Iterable[str] = (), *, compose: bool = True) -> Groups:
    """Name each row by its value's canonical text, or by the one of ``known`` that it respells.

    Row hashes are stored, so they are made without ``compose``, from the text as it was written.

    >>> groups = as_groups(pd.Series([1, "1", 1.0, " TRUE", None], dtype=object))
    >>> groups.codes.tolist(), groups.names
    ([0, 0, 0, 1, -1], ('1', 'True'))
    """
    codes, uniques = distinct(values)
    if values.dtype.kind in "iu" and not known:
        return Groups(codes, tuple(map(str, uniques)))
    if compose:
        uniques = [composed(each) if isinstance(each, str) else each for each in uniques]
    names = [None if text.lower() in spellings.NEVER_NAMES else text for text in map(canonical, uniques)]
    if (vocabulary := Vocabulary(tuple(known))).values:
        found = map(vocabulary.find, uniques)
        names = [
            str(vocabulary.values[at]) if at >= 0 else name for name, at in zip(names, found, strict=True)
        ]
    return regroup(codes, names)


def as_series(values: Any, rows: int, what: str) -> pd.Series:
    """Return one value for each of ``rows`` rows, paired by position."""
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if not isinstance(values, pd.Series):
        array = np.array(values, dtype=object) if isinstance(values, list | tuple) else np.asarray(values)
        if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
            raise InputError(f"{what} must be one column of values, got the shape {array.shape}.")
        values = pd.Series(array.ravel(), name=getattr(values, "name", None) or None).infer_objects()
    if len(values) != rows:
        raise InputError(f"X and {what} must have the same number of rows, got {rows:,} and {len(values):,}.")
    return values


def read_truth(y: Any, rows: int, classes: Vocabulary) -> tuple[Floats, Groups | None]:
    """Return labels as ``Outcomes.truth`` and ``Outcomes.unknown``. A regressor has no classes."""
    if y is None:
        return np.full(rows, np.nan), None
    labels = as_series(y, rows, "y")
    if not classes.values:
        return finite_numbers(labels), None
    positions, strangers = classes.match(labels)
    truth = np.append(np.arange(len(classes.values)), np.nan)[positions]
    if not strangers.names:
        return truth, None
    truth[strangers.codes >= 0] = UNKNOWN_CLASS
    return truth, strangers


def finite_numbers(labels: pd.Series) -> Floats:
    numbers = as_numbers(labels)
    refuse_rows(np.isinf(numbers), labels, "finite numbers", "Correct the label, or leave it blank.")
    return numbers


def label_hashes(outcomes: Outcomes) -> Hashes:
    """Return a hash of each row's label that ignores its spelling; 0 where there is none."""
    return truth_hashes(outcomes.truth, outcomes.unknown)


def truth_hashes(truth: Floats, unknown: Groups | None) -> Hashes:
    hashes = hash_columns([truth], len(truth))
    if unknown is not None:
        hashes = np.where(unknown.codes >= 0, text_words(unknown), hashes)
    hashes[np.isnan(truth)] = 0
    return hashes


def check_labels_match(summary: Summary, reference: Reference) -> None:
    """Refuse labels of which not one is a class of the model: they are from the wrong column or coding."""
    if 0 < summary.labels.labelled == summary.counts.get("unknown_label"):
        raise InputError(
            f"No label matches any class of the model: got {_some(summary.unknown_labels)}, but its classes "
            f"are {_some(reference.classes)}. Check the target column, or recode the labels."
        )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(map(repr, listed[:8])) + (", ..." if len(listed) > 8 else "")


def parse_target(y: pd.Series, task: Task | None = None) -> tuple[Task, pd.Series]:
    """Return the task and clean labels for training: respellings merged, and missing ones NA.

    Numbers are a regression target, unless they are two values or a few whole ones.

    >>> task, labels = parse_target(pd.Series(["Yes", "no", " yes", "Yes", "n/a"]))
    >>> task, labels.dropna().tolist()
    ('binary', ['Yes', 'no', 'Yes', 'Yes'])
    """
    if task not in (None, *get_args(Task)):
        raise InputError(f"task must be binary, multiclass or regression, got {task!r}.")
    if task == "regression":
        return task, pd.Series(finite_numbers(y), index=y.index, name=y.name)
    codes, uniques = distinct(y)
    texts = [canonical(each) for each in uniques]
    present = [text for text in texts if spellings.fold(text) not in spellings.MISSING]
    if task is None and _is_quantity(present):
        return parse_target(y, "regression")
    merged = _merge_spellings(texts, present, codes)
    classes = {label for label in merged if label is not None}
    remedy = f"If {y.name!r} is a quantity, pass task='regression' (--task regression)."
    limits.enforce(len(classes), limits.CLASSES, "classes", remedy)
    if len(classes) < 2 or (task == "binary" and len(classes) > 2):
        raise InputError(
            f"The target {y.name!r} must have {'exactly' if task == 'binary' else 'at least'} two classes, "
            f"got {len(classes)}: {_some(sorted(map(str, classes))) or 'every label is missing'}."
        )
    labels = pd.Series(pd.array([*merged, None]).take(codes), index=y.index, name=y.name)
    return "binary" if len(classes) == 2 else "multiclass", labels


def _is_quantity(texts: list[str]) -> bool:
    numbers = {float(text) for text in texts if is_number(text) and not is_padded(text)}
    words = {text for text in texts if not is_number(text) or is_padded(text)}
    # A few stray words among many numbers are faults to be named, not classes.
    if words:
        return len(numbers) > _MOST_NUMBERED_CLASSES * len(words) and not any(map(is_padded, words))
    return len(numbers) > (_MOST_NUMBERED_CLASSES if all(each.is_integer() for each in numbers) else 2)


def _merge_spellings(texts: list[str], present: list[str], codes: Ints) -> list[Label | None]:
    """Return the class of each distinct text, or None where it means that the label is missing."""
    numbered = all(is_number(text) and not is_padded(text) for text in present)
    truths = {truth_value(text) for text in present}
    if numbered:
        parse = int if all(text.lstrip("+-").isdigit() for text in present) else float
        return [parse(text) if is_number(text) else None for text in texts]
    if truths == {True, False} and {"True", "False"} & set(present):
        return [truth_value(text) for text in texts]
    key = truth_value if truths == {True, False} else spellings.fold
    blanks = spellings.MISSING if key is truth_value else _blank_spellings(present)
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[text] += count
    commonest = {key(text): text for text in sorted(counts, key=lambda text: (counts[text], text))}
    return [None if spellings.fold(text) in blanks else commonest[key(text)] for text in texts]


def _blank_spellings(names: list[str]) -> frozenset[str]:
    among_codes = all(name.isupper() and len(name) <= 5 for name in names)
    return spellings.NEVER_NAMES if among_codes else spellings.NEVER_NAMES | {"na"}
