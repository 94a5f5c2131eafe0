"""Labels in a ledger. They come into its inbox, and are then filed under the day of their row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import canonical
from mlflow_conformal.columns.labels import finite_numbers
from mlflow_conformal.ledger.folder import INBOX, LABELS, KeyRange, Ledger
from mlflow_conformal.ledger.keys import keys_of
from mlflow_conformal.ledger.listing import File, Listing
from mlflow_conformal.measure.label_sources import (
    PLACEHOLDERS,
    LabelRules,
    meanings,
    one_label_per_id,
    spelled_as,
)
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.stats.arrays import Floats, Hashes, Ints

# Marks a file of the inbox whose labels have been looked for among all rows.
_SEARCHED = "-searched"
_NO_TIME = pd.Timestamp("1678-01-01", tz=UTC)
_SAME_LABEL = ["key", "label", "time"]


def as_kept(
    keys: Hashes, labels: pd.Series, times: pd.Series | None, kind: Kind, today: date
) -> pd.DataFrame:
    """Return labels as a ledger holds them. ``given`` orders those without a time of their own."""
    values: Floats | ExtensionArray
    if kind == "number":
        values = finite_numbers(labels)
    else:
        codes, distinct = pd.factorize(labels)
        texts = [each if isinstance(each, str) else canonical(each) for each in distinct]
        values = pd.Categorical(np.array(texts, object)).take(codes, allow_fill=True)
    time = _NO_TIME if times is None else times.fillna(_NO_TIME).array
    written = pd.Categorical([str(today)]).repeat(len(keys))
    kept = pd.DataFrame(
        {"key": keys, "label": values, "time": time, "given": datetime.now(UTC), "written": written}
    )
    return kept[kept["label"].notna() & (keys != 0)].astype(
        dict.fromkeys(("time", "given"), "datetime64[us, UTC]")
    )


def receive(ledger: Ledger, rules: LabelRules, chunks: Callable[[], Iterable[pd.DataFrame]]) -> int:
    """Put labels into the inbox, unless one is bad or two contradict each other. Return their number.

    Only hashes of the ids are held. The ``chunks`` are read again if some id may have two labels.
    """

    def as_table(rows: pd.DataFrame) -> pa.Table:
        times = rows[rules.time] if rules.time else None
        return _as_table(
            as_kept(keys_of(rows[rules.id]), rows[rules.target], times, rules.kind, ledger.today)
        )

    if not (tables := [as_table(each) for each in chunks()]):
        return 0
    labels = pa.concat_tables(tables)
    if len(suspects := _with_two_labels(labels)):
        rows = pd.concat(each[np.isin(keys_of(each[rules.id]), suspects)] for each in chunks())
        one_label_per_id(rows, replace(rules, as_of=pd.Timestamp.max.tz_localize(UTC)))
    ledger.write(INBOX, labels)
    return len(labels)


def _with_two_labels(labels: pa.Table) -> Hashes:
    """Return the keys that have different labels for one time."""
    keys = np.sort(labels["key"].to_numpy())
    repeated = pc.is_in(labels["key"], pa.array(keys[1:][keys[1:] == keys[:-1]]))
    different = labels.select(_SAME_LABEL).filter(repeated).to_pandas().drop_duplicates()
    suspects: Hashes = different["key"][different.duplicated(["key", "time"])].unique()
    return suspects


def file_under(
    ledger: Ledger, day: str, labels: pd.DataFrame, filed: Sequence[File], keys: KeyRange | None = None
) -> None:
    """Write the labels that a day does not have yet."""
    if not len(labels):
        return
    if filed or not labels["key"].is_unique:
        known = read_labels(ledger, filed, keys, _SAME_LABEL)
        known = known[known["key"].isin(labels["key"])] if len(known) else known
        both = pd.concat([each for each in (known, labels[_SAME_LABEL]) if len(each)], ignore_index=True)
        labels = labels[~both.duplicated().to_numpy()[len(known) :]]
    if len(labels):
        ledger.write(f"{LABELS}/{day}", _as_table(labels))


def read_labels(
    ledger: Ledger, files: Sequence[File], keys: KeyRange | None, columns: Sequence[str] | None = None
) -> pd.DataFrame:
    tables = ledger.read_all(files, keys, columns)
    return pa.concat_tables(tables, promote_options="permissive").to_pandas() if tables else pd.DataFrame()


def labels_of(labels: pd.DataFrame, row_keys: Sequence[Hashes], as_of: datetime) -> ExtensionArray | Floats:
    """Return each row's latest label up to ``as_of``, under any of its keys; NaN if it has none."""
    if not len(labels):
        return np.full(len(row_keys[0]), np.nan)
    if labels["label"].dtype.kind != "f":
        labels = labels.astype({"label": "category"})
    labels = labels[labels["time"] <= as_of]
    index = pd.Index(labels["key"])
    is_repeat, distinct = index.duplicated(), index.drop_duplicates()
    matches = np.array([distinct.get_indexer(each) for each in row_keys])
    places = np.append(np.flatnonzero(~is_repeat), -1)[matches.max(axis=0)]
    # Ranking is slow, and only the few rows with several labels need it.
    is_repeated = np.append(distinct.isin(index[is_repeat]), False)
    if (several := (matches.min(axis=0) >= 0) | is_repeated[matches].any(axis=0)).any():
        keys = [each[several] for each in row_keys]
        theirs = np.flatnonzero(index.isin(np.concatenate(keys)))
        places[several] = theirs[_latest(labels.iloc[theirs], keys)]
    found: ExtensionArray | Floats = pd.api.extensions.take(labels["label"].values, places, allow_fill=True)
    return found


def _latest(labels: pd.DataFrame, row_keys: Sequence[Hashes]) -> Ints:
    """Return the place of the label that counts for each row. Each counts from when it first came."""
    values, rows = labels["label"], len(row_keys[0])
    order = [~spelled_as(values, spellings.NEVER_NAMES), labels["time"], ~spelled_as(values, PLACEHOLDERS)]
    ranked = labels[["key", "given"]].assign(
        rank=labels.groupby(order).ngroup(), meaning=meanings(values), place=np.arange(len(labels))
    )
    ranked = ranked[ranked["rank"] == ranked.groupby("key")["rank"].transform("max")]
    pairs = pd.DataFrame({"key": np.concatenate(row_keys), "row": np.tile(np.arange(rows), len(row_keys))})
    pairs = pairs.merge(ranked, on="key").sort_values(["rank", "given", "place"])
    chosen = pairs.drop_duplicates(["row", "rank", "meaning"]).drop_duplicates("row", keep="last")
    places: Ints = chosen.sort_values("row")["place"].to_numpy()
    return places


@dataclass(frozen=True)
class Filing:
    """Moves the inbox's labels to the days of their rows, and puts back those whose row has yet to come.

    The ``open_days`` are searched first. Only a label that is new is looked for in the others too.
    """

    ledger: Ledger
    listing: Listing
    open_days: frozenset[str]
    expired_before: date

    def __call__(self, keys: KeyRange) -> int:
        ledger, listing = self.ledger, self.listing
        parts = [
            read_labels(ledger, [each], keys).assign(is_new=_SEARCHED not in each.name)
            for each in listing.inbox
        ]
        labels = pd.concat(parts, ignore_index=True).sort_values("given", kind="stable")
        is_new = labels.pop("is_new").to_numpy()
        waiting = np.ones(len(labels), bool)
        for day in sorted(listing.all_rows, key=lambda each: (each in self.open_days, each), reverse=True):
            if day not in self.open_days and not (waiting & is_new).any():
                break
            rows = np.concatenate(
                [each["key"].to_numpy() for each in ledger.read_all(listing.all_rows[day], keys, ["key"])]
            )
            found = labels["key"].isin(rows).to_numpy()
            file_under(ledger, day, labels[found], listing.labels.get(day, ()), keys)
            waiting &= ~found
        kept = labels[waiting & (labels["written"] >= str(self.expired_before))].drop_duplicates(_SAME_LABEL)
        ledger.write(INBOX, _as_table(kept), _SEARCHED)
        return len(kept)


def _as_table(labels: pd.DataFrame) -> pa.Table:
    table = pa.Table.from_pandas(labels, preserve_index=False)
    is_text = pa.types.is_large_string, pa.types.is_dictionary
    texts = [x.with_type(pa.string()) if any(test(x.type) for test in is_text) else x for x in table.schema]
    return table.cast(pa.schema(texts))
