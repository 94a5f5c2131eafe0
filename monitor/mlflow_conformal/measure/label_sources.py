"""Labels that arrive apart from their rows, joined by id."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from mlflow_conformal import spellings
from mlflow_conformal.columns.ids import id_texts
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.arrays import Bools, Ints

# "NA" may be a class, but beside another label for the same id and time it stands for none.
PLACEHOLDERS = spellings.MISSING - {"none"}


@dataclass(frozen=True)
class LabelRules:
    """How labels are read. With a ``time`` column, the latest one up to ``as_of`` counts for each id."""

    id: str
    target: str
    kind: Kind
    time: str | None
    as_of: datetime

    @property
    def columns(self) -> dict[str, Kind]:
        columns: dict[str, Kind] = {self.id: "text", self.target: self.kind}
        return columns if self.time is None else {**columns, self.time: "time"}

    @property
    def dtype(self) -> type:
        return float if self.kind == "number" else object


@dataclass(frozen=True)
class LabelSource:
    source: Source
    rules: LabelRules


def id_index(ids: pd.Series) -> pd.Index:
    """Return ``id_texts`` as an index. It keeps its hash table between searches, which Arrow does not."""
    return pd.Index(id_texts(ids).to_numpy(zero_copy_only=False), dtype=object, copy=False)


def stream_labels(where: LabelSource, wanted: pd.Index) -> pd.Series:
    """Return the labels of some distinct ids, by id. Those of other ids are dropped as they are read."""
    rules, places, kept = where.rules, [], []
    for chunk in where.source.chunks(rules.columns):
        found = wanted.get_indexer(id_index(chunk[rules.id]))
        if (needed := found >= 0).any():
            places.append(found[needed])
            kept.append(chunk.drop(columns=rules.id)[needed].astype({rules.target: rules.dtype}))
    if not kept:
        return pd.Series([], wanted[:0], rules.dtype)
    return _chosen(pd.concat(kept), np.concatenate(places), wanted, rules)


def one_label_per_id(rows: pd.DataFrame, rules: LabelRules) -> pd.Series:
    """Return the label that counts for each id of some rows, by id."""
    codes, ids = id_index(rows[rules.id]).factorize()
    return _chosen(rows, codes, ids, rules)


def _chosen(rows: pd.DataFrame, places: Ints, ids: pd.Index, rules: LabelRules) -> pd.Series:
    """Count a repeated label once, and refuse different labels for one id unless a time orders them."""
    given, table = rows[rules.target], pd.DataFrame({"id": places})
    table = table[given.notna().to_numpy() & (places >= 0)]
    if rules.time is not None:
        # A label with no time is taken to be the oldest.
        table["time"] = rows[rules.time].fillna(pd.Timestamp("1678-01-01", tz="UTC")).array[table.index]
        table = table[table["time"] <= rules.as_of]
        if given.dtype.kind != "f":
            is_label = pd.Series(~spelled_as(given.iloc[table.index], spellings.NEVER_NAMES), table.index)
            table = table[is_label == is_label.groupby(table["id"]).transform("max")]
        table = table[table["time"] == table.groupby("id")["time"].transform("max")]
    is_repeated = np.bincount(table["id"], minlength=1)[table["id"]] > 1
    repeats = table[is_repeated]
    repeats = repeats.assign(meaning=meanings(given.iloc[repeats.index])).drop_duplicates(["id", "meaning"])
    is_placeholder = repeats["meaning"].isin(PLACEHOLDERS)
    repeats = repeats[~(repeats["id"].duplicated(keep=False) & is_placeholder)]

    def labels_at(numbers: Ints) -> pd.Series:
        return pd.Series(given.iloc[numbers].to_numpy(rules.dtype), ids[places[numbers]], rules.dtype)

    if (clashing := repeats["id"].duplicated(keep=False)).any():
        raise _conflict(labels_at(repeats.index[clashing].to_numpy()), rules)
    return labels_at(np.concatenate([table.index[~is_repeated], repeats.index]))


def _conflict(labels: pd.Series, rules: LabelRules) -> InputError:
    first = labels.index.min()
    found = " and ".join(sorted(map(repr, labels[first]))[:2])
    remedy = (
        "Give them different times." if rules.time else "Name a column that orders them with --label-time."
    )
    return InputError(f"An id must have one label, but {rules.id} {first!r} has {found}. {remedy}")


def spelled_as(labels: pd.Series, words: frozenset[str]) -> Bools:
    """Return which labels are one of some words, in any case."""
    if labels.dtype.kind == "f":
        return np.zeros(len(labels), bool)
    codes, distinct = pd.factorize(labels)
    marks: Bools = np.array([spellings.fold(str(each)) in words for each in distinct], bool)[codes]
    return marks


def meanings(labels: pd.Series) -> np.ndarray:
    """Return text that is equal for respellings of one label."""
    if labels.dtype.kind == "f":
        return np.asarray(labels)
    codes, distinct = pd.factorize(labels)
    folded = [spellings.fold(str(each)).removesuffix(".0") for each in distinct]
    truths = {"true": "1", "false": "0"}
    texts: np.ndarray = np.array([truths.get(each, each) for each in folded], dtype=object)[codes]
    return texts
