"""The one label join: a key names one row, and of the labels under it, one counts.

The join on one machine, the join on Spark and the ledger all leave that choice to ``choose``.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import canonical
from mlflow_conformal.columns.cells import Kind
from mlflow_conformal.columns.labels import Key
from mlflow_conformal.errors import InputError
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.outcomes import Ints

# A label with no time is taken to be the oldest of those that come with it.
NO_TIME = pd.Timestamp("1678-01-01", tz=UTC)
END_OF_TIME = datetime.max.replace(tzinfo=UTC)
# "NA" may be a class, but beside another label for the same key and time it stands for none.
_PLACEHOLDERS = spellings.MISSING - {"none"}
MORE_COLUMNS = "Name every column that it takes to tell rows apart, the time too, as in --id store --id date."


class SharedKeyError(InputError):
    """A key does not tell rows apart."""


@dataclass(frozen=True)
class LabelRules:
    """How labels are read. With a ``time`` column, the latest one up to ``as_of`` counts for each key.

    A log of several versions has each key once for each value of its ``version`` column.
    """

    key: Key
    target: str
    kind: Kind
    time: str | None
    as_of: datetime
    version: str | None = None

    @property
    def columns(self) -> dict[str, Kind]:
        columns = {**self.key.columns, self.target: self.kind}
        return columns if self.time is None else {**columns, self.time: "time"}

    @property
    def dtype(self) -> type:
        return float if self.kind == "number" else object

    def labels(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the ``label`` and ``time`` of some rows of the source, as ``choose`` takes them."""
        time = rows[self.time].fillna(NO_TIME) if self.time else NO_TIME
        return pd.DataFrame({"label": rows[self.target].astype(self.dtype), "time": time})


@dataclass(frozen=True)
class LabelSource:
    source: Source
    rules: LabelRules


def choose(keys: NDArray[Any], labels: pd.DataFrame, as_of: datetime) -> tuple[Ints, Ints]:
    """Return the place of the label that counts for each key, and the places of labels that tie for that.

    The latest ``time`` counts, and then the latest ``given``, if the labels have that column. A label that
    is repeated counts from when it was first given, so a retry undoes no correction. A new label
    without a time is as late as those given before it. A blank or a placeholder replaces no label.
    """
    places = np.flatnonzero((labels["label"].notna() & (labels["time"] <= as_of)).to_numpy())
    # Ranking is slow, and only the few keys with several labels need it.
    if not (is_repeated := pd.Index(keys[places]).duplicated(keep=False)).any():
        return places, places[:0]
    rivals = labels.iloc[(repeated := places[is_repeated])]
    meaning = meanings(rivals["label"]).reset_index(drop=True)
    order = ["is_label", "time", "is_name", "given"]
    ranked = pd.DataFrame(
        {
            "key": keys[repeated],
            "place": repeated,
            "meaning": meaning,
            "is_label": ~meaning.isin(spellings.NEVER_NAMES),
            "time": rivals["time"].array,
            "is_name": ~meaning.isin(_PLACEHOLDERS),
            "given": rivals["given"].array if "given" in rivals else 0,
        }
    ).sort_values(["given", "time"])
    is_new = (ranked["time"] == NO_TIME) & ~ranked.duplicated(["key", "meaning"])
    ranked["time"] = ranked["time"].mask(is_new, ranked.groupby("key")["time"].cummax())
    ranked = ranked.sort_values(order).drop_duplicates(["key", "time", "meaning"])
    is_best = ~ranked.duplicated("key", keep="last")
    tied = ranked[ranked.duplicated(["key", *order], keep=False) & ranked["is_name"]]
    tied = tied[tied["key"].isin(tied["key"][is_best[tied.index]])]
    return np.concatenate([places[~is_repeated], ranked["place"][is_best]]), tied["place"].to_numpy()


def meanings(labels: pd.Series) -> pd.Series:
    """Return values that are equal for respellings of one label."""
    if labels.dtype.kind == "f":
        return labels
    codes, distinct = pd.factorize(labels)
    folded = [spellings.fold(str(each)).removesuffix(".0") for each in distinct]
    texts = np.array([{"true": "1", "false": "0"}.get(each, each) for each in folded], object)
    return pd.Series(texts[codes], labels.index, object)


def as_texts(labels: pd.Series) -> pd.Categorical:
    """Return class labels in one type. A class is found by this text as surely as by its value."""
    codes, distinct = pd.factorize(labels)
    texts = [each if isinstance(each, str) else canonical(each) for each in distinct]
    return pd.Categorical(np.array(texts, object)).take(codes, allow_fill=True)


def key_index(key: Key, rows: pd.DataFrame) -> pd.Index:
    """Return the rows' keys as an index. It keeps its hash table between searches, which Arrow does not."""
    return pd.Index(key.texts(rows).to_numpy(zero_copy_only=False), dtype=object, copy=False)


def one_label_per_key(rows: pd.DataFrame, rules: LabelRules) -> pd.Series:
    """Return the label that counts for each key of some rows of a source, by key."""
    keys = key_index(rules.key, rows)
    codes, distinct = keys.factorize()
    return _chosen(codes[codes >= 0], rules.labels(rows)[codes >= 0], distinct, rules)


def stream_labels(where: LabelSource, wanted: pd.Index) -> pd.Series:
    """Return the labels of some distinct keys, by key. Those of other keys are dropped as they are read."""
    rules, places, kept = where.rules, [], []
    for chunk in where.source.chunks(rules.columns):
        found = wanted.get_indexer(key_index(rules.key, chunk))
        if (needed := found >= 0).any():
            places.append(found[needed])
            kept.append(rules.labels(chunk[needed]))
    if not kept:
        refuse_other_spellings(where, wanted)
        return pd.Series([], wanted[:0], rules.dtype)
    return _chosen(np.concatenate(places), pd.concat(kept), wanted, rules)


def _chosen(codes: Ints, labels: pd.DataFrame, keys: pd.Index, rules: LabelRules) -> pd.Series:
    counting, tied = choose(codes, labels, rules.as_of)
    values = labels["label"].to_numpy(rules.dtype)
    if len(tied):
        first = keys[codes[tied]].min()
        found = " and ".join(sorted(map(repr, values[tied][keys[codes[tied]] == first].tolist()))[:2])
        order = (
            "give them different times" if rules.time else "name a column that orders them with --label-time"
        )
        raise SharedKeyError(
            f"An id must have one label, but {rules.key.shown(first)} has {found}. {MORE_COLUMNS} If one "
            f"label corrects the other, {order}."
        )
    return pd.Series(values[counting], keys[codes[counting]], rules.dtype)


def refuse_other_spellings(where: LabelSource, wanted: pd.Index) -> None:
    """Labels that match no row may be those of other days. If they match but for their spelling, say so."""

    def bare(keys: pd.Index) -> pa.Array:
        texts = pc.utf8_lower(pa.array(keys, pa.string()))
        return pc.replace_substring_regex(texts, r"^0+|[^\pL\pN\x1f]", "")

    key, ours = where.rules.key, bare(wanted)
    for chunk in where.source.chunks(key.columns):
        theirs = key_index(key, chunk)
        alike = pc.index_in(bare(theirs), ours, skip_nulls=True).fill_null(-1).to_numpy()
        # A few may be alike by chance, as 1-23 and 12-3 are.
        found = np.flatnonzero(alike >= 0)
        found = found[theirs[found] != wanted[alike[found]]]
        if 2 * len(found) > min(len(ours), len(theirs)):
            raise InputError(
                f"Rows and labels must spell their ids alike, and they share none: a row has "
                f"{key.shown(wanted[alike[found[0]]])}, and a label {key.shown(theirs[found[0]])}. Write "
                "the labels' ids as the rows have them."
            )


def refuse_series(where: LabelSource, rows: pd.DataFrame, time: str) -> None:
    """Refuse labels that belong to each id's rows of other times.

    That shows where the labels have a ``time`` a day or more before that of some ``rows``, or mostly both
    the rows' own and others. A later one alone may be when the label came, and a date may lack its hour.
    """
    key, whole = where.rules.key, replace(where.rules.key, time=time)
    first = rows[time].groupby(key_index(key, rows)).min()
    has_own, has_other, has_earlier = np.zeros((3, len(first)), bool)
    for chunk in where.source.chunks(whole.columns):
        places = first.index.get_indexer(key_index(key, chunk))
        lag = chunk[time].array - first.array.take(places, allow_fill=True)
        has_own[places[lag == timedelta()]] = True
        has_other[places[abs(lag) > timedelta()]] = True
        has_earlier[places[lag <= -timedelta(days=1)]] = True
    is_series = 2 * (has_own & has_other).sum() > len(first)
    if is_series or 4 * has_earlier.sum() > (has_own | has_other).sum():
        found = "most ids are of several values of" if is_series else "many ids are before their rows by"
        raise SharedKeyError(
            f"An id must belong to one row, but the labels of {found} {time.strip()!r}, which is "
            f"the rows' time. {MORE_COLUMNS} If they do belong to these rows, give the labels' column "
            "another name."
        )


def shared_key(key: Key, text: str) -> SharedKeyError:
    return SharedKeyError(
        f"An id must belong to one row, but different rows have {key.shown(text)}. {MORE_COLUMNS} If they "
        "are tries of one request, keep one."
    )
