"""Labels, segment values, weights and the key that tells rows apart, as people spell them."""

import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal import limits, spellings
from mlflow_conformal.columns import categories
from mlflow_conformal.columns.cells import Kind, holds, mask, single
from mlflow_conformal.columns.values import add_column, as_numbers, find_column, refuse_rows
from mlflow_conformal.errors import InputError
from mlflow_conformal.names import UNWEIGHTED
from mlflow_conformal.spellings import fold
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.outcomes import UNKNOWN_CLASS, Floats, Groups, Hashes, Ints, Outcomes, Task
from mlflow_conformal.text import listed

_MOST_NUMBERED_CLASSES = 20
ALL_ZERO = "Some row's weight must be above 0, got only zeros. Check the weights."
# Beyond this, and its inverse, sums of squares leave the range of a float.
_LARGEST = 1e100
_WORDS = pa.array(sorted(spellings.MISSING | {"true", "false"}))
_BETWEEN_COLUMNS = "\x1f"
_UUID = r"^\{?[[:xdigit:]]{8}(-?[[:xdigit:]]{4}){3}-?[[:xdigit:]]{12}\}?$"
_UUID_EDGES = (0, 8, 12, 16, 20, 32)
_ISO_TIME = r"^(\d{4}-\d\d-\d\d)(?:[T ]00:00:00|[T ](\d\d:\d\d:\d\d))(?:\.0+)?(?:Z|\+00:00)?$"
_FLOAT_IN_TEXT = r"^-?(\d(\.\d+)?[eE]\+\d\d|(9\d{15}|[1-9]\d{16,})\.0)$"


def as_groups(values: pd.Series, known: Iterable[str] = (), *, compose: bool = True) -> Groups:
    """Name each row by its value's canonical text, or by the one of ``known`` that it respells.

    Row hashes are stored, so they are made without ``compose``, from the text as it was written.

    >>> groups = as_groups(pd.Series([1, "1", 1.0, " TRUE", None], dtype=object))
    >>> groups.codes.tolist(), groups.names
    ([0, 0, 0, 1, -1], ('1', 'True'))
    """
    codes, uniques = categories.distinct(values)
    if values.dtype.kind in "iu" and not known:
        return Groups(codes, tuple(map(str, uniques)))
    if compose:
        uniques = [categories.composed(each) if isinstance(each, str) else each for each in uniques]
    texts = map(categories.canonical, uniques)
    names = [None if text.lower() in spellings.NEVER_NAMES else text for text in texts]
    if (vocabulary := categories.Vocabulary(tuple(known))).values:
        found = map(vocabulary.find, uniques)
        names = [
            str(vocabulary.values[at]) if at >= 0 else name for name, at in zip(names, found, strict=True)
        ]
    return categories.regroup(codes, names)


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


def read_truth(y: Any, rows: int, classes: categories.Vocabulary) -> tuple[Floats, Groups | None]:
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
    hashes = categories.hash_columns([truth], len(truth))
    if unknown is not None:
        hashes = np.where(unknown.codes >= 0, categories.text_words(unknown), hashes)
    hashes[np.isnan(truth)] = 0
    return hashes


def check_labels_match(summary: Summary, reference: Reference) -> None:
    """Refuse labels of which not one is a class of the model: they are from the wrong column or coding."""
    if 0 < summary.labels.labelled == summary.counts.get("unknown_label"):
        got, known = (listed(list(map(repr, each))) for each in (summary.unknown_labels, reference.classes))
        raise InputError(
            f"No label matches any class of the model: got {got}, but its classes are {known}. "
            "Check the target column, or recode the labels."
        )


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
    codes, uniques = categories.distinct(y)
    texts = [categories.canonical(each) for each in uniques]
    present = [text for text in texts if spellings.fold(text) not in spellings.MISSING]
    if task is None and _is_quantity(present):
        return parse_target(y, "regression")
    merged = _merge_spellings(texts, present, codes)
    classes = {label for label in merged if label is not None}
    remedy = f"If {y.name!r} is a quantity, pass task='regression' (--task regression)."
    limits.enforce(len(classes), limits.CLASSES, "classes", remedy)
    if len(classes) < 2 or (task == "binary" and len(classes) > 2):
        found = listed(sorted(repr(str(each)) for each in classes))
        raise InputError(
            f"The target {y.name!r} must have {'exactly' if task == 'binary' else 'at least'} two classes, "
            f"got {len(classes)}: {found or 'every label is missing'}."
        )
    labels = pd.Series(pd.array([*merged, None]).take(codes), index=y.index, name=y.name)
    return "binary" if len(classes) == 2 else "multiclass", labels


def _is_quantity(texts: list[str]) -> bool:
    words = {text for text in texts if not categories.is_number(text) or categories.is_padded(text)}
    numbers = {float(text) for text in texts if text not in words}
    # A few stray words among many numbers are faults to be named, not classes.
    if words:
        has_codes = any(map(categories.is_padded, words))
        return len(numbers) > _MOST_NUMBERED_CLASSES * len(words) and not has_codes
    return len(numbers) > (_MOST_NUMBERED_CLASSES if all(each.is_integer() for each in numbers) else 2)


def _merge_spellings(texts: list[str], present: list[str], codes: Ints) -> list[categories.Label | None]:
    """Return the class of each distinct text, or None where it means that the label is missing."""
    numbered = all(categories.is_number(text) and not categories.is_padded(text) for text in present)
    truths = {categories.truth_value(text) for text in present}
    if numbered:
        parse = int if all(text.lstrip("+-").isdigit() for text in present) else float
        return [parse(text) if categories.is_number(text) else None for text in texts]
    if truths == {True, False} and {"True", "False"} & set(present):
        return [categories.truth_value(text) for text in texts]
    key = categories.truth_value if truths == {True, False} else spellings.fold
    blanks = spellings.MISSING if key is categories.truth_value else _blank_spellings(present)
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[text] += count
    commonest = {key(text): text for text in sorted(counts, key=lambda text: (counts[text], text))}
    return [None if spellings.fold(text) in blanks else commonest[key(text)] for text in texts]


def _blank_spellings(names: list[str]) -> frozenset[str]:
    among_codes = all(name.isupper() and len(name) <= 5 for name in names)
    return spellings.NEVER_NAMES if among_codes else spellings.NEVER_NAMES | {"na"}


def read_weights(values: pd.Series) -> Floats:
    weights = as_numbers(values)
    sound = (weights == 0) | ((weights >= 1 / _LARGEST) & (weights <= _LARGEST))
    remedy = (
        "Give 10 to a row that was sampled 1 in 10, 1 to one that was always kept, and 0 to leave one out."
    )
    refuse_rows(~sound, values, f"weights (0, or {1 / _LARGEST:g} to {_LARGEST:g}) in every row", remedy)
    return weights


def sample_weights(frame: pd.DataFrame, given: Any) -> Floats | None:
    """Return the weights in a column of ``frame``, or paired with its rows by position."""
    if given is None:
        return None
    if isinstance(given, str):
        weights = read_weights(find_column(frame, given))
    else:
        values = as_series(given, len(frame), "sample_weight")
        weights = read_weights(values.rename("sample_weight") if values.name is None else values)
    if not weights.any():
        raise InputError(ALL_ZERO)
    return weights


def unless_equal(weights: Floats | None) -> Floats | None:
    """Return None for equal weights, so that they change nothing to the last bit."""
    return None if weights is None or (weights == weights[:1]).all() else weights


def weight_column(given: str | None, *, calibrated_with: bool) -> str | None:
    """Return the column of a job's weights. A model that was ``calibrated_with`` weights must be told."""
    if given is None and calibrated_with:
        raise InputError(
            "The model was calibrated with weights, so it must know how these rows were sampled. Name their "
            f"column with weight (--weight), or give --weight {UNWEIGHTED} if each row stands for itself."
        )
    return None if given == UNWEIGHTED else given


def check_own_column(weight: str | None, others: Iterable[str | None]) -> None:
    if weight is not None and fold(weight) in map(fold, filter(None, others)):
        raise InputError(
            f"weight must be a column of its own, got {weight!r}, which is also a feature, the target, the "
            "time or a group. Copy it under another name."
        )


def without_weightless(table: pd.DataFrame, column: str | None) -> pd.DataFrame:
    weights = sample_weights(table, column)
    return table if weights is None or weights.all() else table[weights > 0]


@dataclass(frozen=True)
class Key:
    """The ``names`` of the columns that tell rows apart, and the ``time`` column if it is one of them.

    Rows and labels are read by the same names. With ``as_written``, ids are not ``respelled``.
    """

    names: tuple[str, ...]
    time: str | None = None
    as_written: bool = False

    @classmethod
    def of(cls, given: Iterable[str], time: str | None) -> "Key":
        """Return the key of the columns ``given`` in any order. ``time`` names the rows' times."""
        names = dict(sorted((spellings.loose(name), name) for name in given))
        own_time = names.pop(spellings.loose(time), None) if time else None
        return cls(tuple(names.values()), own_time)

    def __str__(self) -> str:
        return " and ".join(repr(name.strip()) for name in self.columns)

    @property
    def columns(self) -> dict[str, Kind]:
        columns: dict[str, Kind] = dict.fromkeys(self.names, "text")
        return {**columns, self.time: "time"} if self.time else columns

    def added_to(self, columns: dict[str, Kind]) -> "Key":
        """Add its columns to those that a job reads, and return it under the names that they get."""
        names = tuple(add_column(columns, name, "text") for name in self.names)
        return replace(self, names=names, time=self.time and add_column(columns, self.time, "time"))

    def ids(self, rows: pd.DataFrame) -> pa.Array:
        """Return each row's id without its time, unless that is all of it. It is null if a part is blank."""
        spell = id_texts if self.as_written else respelled
        return _joined([spell(rows[name]) for name in self.names or self.columns])

    def texts(self, rows: pd.DataFrame) -> pa.Array:
        """Return each row's whole key."""
        if not (self.names and self.time):
            return self.ids(rows)
        return _joined([self.ids(rows), respelled(rows[self.time])])

    def shown(self, text: str) -> str:
        """Return one of the ``texts`` as a message shows it."""
        parts = zip(self.columns, text.split(_BETWEEN_COLUMNS), strict=False)
        return " and ".join(f"{name.strip()} {part!r}" for name, part in parts)


def _joined(parts: list[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _BETWEEN_COLUMNS) if parts[1:] else parts[0]


def respelled(ids: pd.Series) -> pa.Array:
    """Return ``id_texts``, with one spelling for bytes and text, for a UUID, and for a date or a time.

    >>> respelled(pd.Series([b"7", "2025-06-01T00:00:00Z", "ABCDEF12" + "-0000" * 4 + "0" * 8])).to_pylist()
    ['7', '2025-06-01', 'abcdef12-0000-0000-0000-000000000000']
    """
    if ids.dtype.kind in "iu":
        return id_texts(ids)
    if ids.dtype.kind == "M":
        codes, times = pd.factorize(ids.dt.tz_convert(None) if ids.dt.tz else ids)
        texts = pa.array(times.as_unit("us")).cast(pa.string()).take(pa.array(codes, mask=codes < 0))
    elif ids.dtype == object and pd.api.types.infer_dtype(ids) in ("bytes", "mixed"):
        texts = id_texts(ids.map(lambda each: _decoded(each) if isinstance(each, bytes) else each))
    else:
        texts = id_texts(ids)
    if holds(texts, b":"):
        texts = pc.ascii_rtrim(pc.replace_substring_regex(texts, _ISO_TIME, r"\1 \2"), " ")
    if holds(texts, b"'"):
        # pandas writes bytes to a text file as Python prints them.
        texts = pc.replace_substring_regex(texts, r"^b'([^'\\]+)'$", r"\1")
    if (is_uuid := pc.match_substring_regex(texts, _UUID)).true_count:
        digits = pc.replace_substring(pc.ascii_trim(pc.ascii_lower(texts), "{}"), "-", "")
        groups = (pc.utf8_slice_codeunits(digits, *span) for span in pairwise(_UUID_EDGES))
        texts = pc.if_else(is_uuid, pc.binary_join_element_wise(*groups, "-"), texts)
    return texts


def _decoded(data: bytes) -> str:
    text = data.decode(errors="replace")
    if text.isprintable() and "\N{REPLACEMENT CHARACTER}" not in text:
        return text
    return str(uuid.UUID(bytes=data)) if len(data) == 16 else data.hex()


def id_texts(ids: pd.Series) -> pa.Array:
    """Return each id by the name that ``as_groups`` gives it. A missing id is null, and joins nothing.

    >>> id_texts(pd.Series([" 7", "7.0", "07", "n/a"])).to_pylist()
    ['7', '7', '07', None]
    """
    if ids.dtype.kind in "iu":
        return single(pa.array(ids)).cast(pa.string())
    if ids.dtype in (np.float32, np.float64):
        numbers = ids.to_numpy()
        _refuse_rounded(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1), ids)
        odd = numbers != np.floor(numbers)
        texts = pa.array(np.where(odd, 0, numbers).astype(np.int64)).cast(pa.string())
    elif pd.api.types.infer_dtype(ids) == "string":
        texts = pc.ascii_trim(single(pa.array(ids, from_pandas=True)).cast(pa.string()), " ")
        odd = mask(pc.or_(pc.invert(pc.ascii_is_printable(texts)), pc.is_in(pc.ascii_lower(texts), _WORDS)))
        if holds(texts, b"+."):
            _refuse_rounded(mask(pc.match_substring_regex(texts, _FLOAT_IN_TEXT)), ids)
        if holds(texts, b"."):
            texts = pc.replace_substring_regex(texts, r"^(-?(?:0|[1-9][0-9]*))\.0+$", r"\1")
    else:
        return as_texts(as_groups(ids))
    return pc.replace_with_mask(texts, pa.array(odd), as_texts(as_groups(ids[odd]))) if odd.any() else texts


def _refuse_rounded(rounded: np.ndarray, ids: pd.Series) -> None:
    remedy = "A float cannot tell so long an id from its neighbours. Store the ids as integers or as text."
    refuse_rows(rounded, ids, "ids with all their digits", remedy)


def as_texts(groups: Groups) -> pa.Array:
    return pa.array(groups.names, pa.string()).take(pa.array(groups.codes, mask=groups.codes < 0))


def version_numbers(cells: pd.Series) -> Groups:
    """Name each row by its model's version, which may be logged as 3, as v3 or as models:/churn/3."""
    named = as_groups(cells)
    numbers = (name.rpartition("/")[2].lower().removeprefix("v") for name in named.names)
    return categories.regroup(named.codes, list(numbers))
