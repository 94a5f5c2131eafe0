"""Labels in a ledger, and the keys by which they find their rows. Keys are stored, so none may change.

Labels come into the inbox, and are then filed under the day of their row.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal.columns.cells import Kind, mask
from mlflow_conformal.columns.labels import Key, finite_numbers
from mlflow_conformal.ledger.folder import INBOX, LABELS, File, KeyRange, Ledger, Listing
from mlflow_conformal.measure import label_join
from mlflow_conformal.measure.reducer import with_times
from mlflow_conformal.model.rows import TIME, as_clock
from mlflow_conformal.stats.outcomes import Bools, Hashes, Ints

NO_ROW, SEVERAL_ROWS = -1, -2
_LOW_BITS = np.uint64(2**48 - 1)
_WORD = 8
_FIRST_BYTES = np.array([256**count - 1 for count in range(_WORD + 1)], np.uint64)
# In the names of the inbox's files: their labels have been looked for among all rows; or none is left.
_SEARCHED = "-searched"
NONE_WAITS = f"{_SEARCHED}-none"
_SAME_LABEL = ["key", "label", "time"]
_COLUMNS = [*_SAME_LABEL, "given"]
_NO_PAIRS = pd.DataFrame(columns=["label", "key", "clock", "day", "version"], dtype=np.int64)
# An id that comes back after more days of rows than this is not seen to belong to two rows.
_DAYS_SEARCHED = 31
# Two versions may each stamp one request with a time of their own.
_ONE_REQUEST = timedelta(hours=12) // timedelta(microseconds=1)


@dataclass(frozen=True, eq=False)
class RowKeys:
    """The ``keys`` of some rows' ids, and their times. A ledger knows a row by the two together."""

    keys: Hashes
    clock: Ints

    @classmethod
    def of(cls, tables: Sequence[pa.Table]) -> "RowKeys":
        table = pa.concat_tables(each.select(["key", TIME]) for each in tables)
        return cls(table["key"].to_numpy(), table[TIME].cast(pa.int64()).to_numpy())

    @cached_property
    def own(self) -> Hashes:
        """The key of an id with its time. It keeps the id's highest bits, and so its range of keys."""
        return self.keys & ~_LOW_BITS | with_times(self.keys, self.clock) & _LOW_BITS

    def each_once(self) -> "RowKeys":
        if self._own.is_unique:
            return self
        is_first = ~self._own.duplicated()
        return RowKeys(self.keys[is_first], self.clock[is_first])

    def owners(self, labels: Hashes) -> Ints:
        """Return the row of each label's key, which is a row's ``own`` or that of its id alone."""
        owners: Ints = self._own.get_indexer(labels)
        if len(by_id := np.flatnonzero(owners == NO_ROW)):
            ids, rows = pd.Index(self.keys), np.arange(len(self.keys))
            if not ids.is_unique:
                rows = np.where(ids.duplicated(keep=False), SEVERAL_ROWS, rows)[~ids.duplicated()]
                ids = ids.drop_duplicates()
            owners[by_id] = np.append(rows, NO_ROW)[ids.get_indexer(labels[by_id])]
        return owners

    @cached_property
    def _own(self) -> pd.Index:
        return pd.Index(self.own, copy=False)


def label_keys(key: Key, labels: pd.DataFrame) -> Hashes:
    """Return the key of each label. With the time among its columns, that is its row's ``own``."""
    keys = keys_of(key.ids(labels))
    if key.time is None:
        return keys
    own = RowKeys(keys, as_clock(labels[key.time])).own
    return np.where((keys != 0) & labels[key.time].notna(), own, np.uint64(0))


def keys_of(texts: pa.Array) -> Hashes:
    """Return a hash of each id's text. It is 0 where there is none.

    It mixes in the length of the id's text, and then each eight of its bytes, for all the ids at once.
    """
    filled = texts.fill_null("").cast(pa.large_binary())
    _, edges, data = filled.buffers()
    offsets = np.frombuffer(edges, np.int64)[filled.offset :][: len(texts) + 1]
    padded = bytes(data or b"") + bytes(_WORD)
    word_at: Hashes = np.ndarray(len(padded) - _WORD + 1, "<u8", padded, strides=(1,))
    rows, at, left = np.arange(len(texts)), offsets[:-1], np.diff(offsets)
    keys = _mixed(left.astype(np.uint64) + np.uint64(1))
    while len(rows):
        keys[rows] = _mixed(keys[rows] ^ (word_at[at] & _FIRST_BYTES[np.minimum(left, _WORD)]))
        more = left > _WORD
        rows, at, left = rows[more], at[more] + _WORD, left[more] - _WORD
    return np.where(mask(texts.is_valid()), keys, np.uint64(0))


def _mixed(words: Hashes) -> Hashes:
    """SplitMix64's last step, by which each bit changes about half of the others."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def as_kept(
    keys: Hashes, labels: pd.Series, times: pd.Series | None, kind: Kind, given: datetime
) -> pd.DataFrame:
    """Return labels as a ledger holds them. ``given`` orders those without a time of their own."""
    values = pd.Series(finite_numbers(labels) if kind == "number" else label_join.as_texts(labels))
    time = label_join.NO_TIME if times is None else times.fillna(label_join.NO_TIME).array
    kept = pd.DataFrame({"key": keys, "label": values, "time": time, "given": given})
    kept = kept.astype(dict.fromkeys(("time", "given"), "datetime64[us, UTC]"))
    return kept if (is_label := values.notna() & (keys != 0)).all() else kept[is_label]


def receive(
    ledger: Ledger, rules: label_join.LabelRules, chunks: Callable[[], Iterable[pd.DataFrame]]
) -> int:
    """Put labels into the inbox, unless one is bad or two contradict each other. Return their number.

    Only hashes of the ids are held, so the ``chunks`` are read again to name one that has two labels.
    """

    def kept(rows: pd.DataFrame) -> pa.Table:
        times = rows[rules.time] if rules.time else None
        keys = label_keys(rules.key, rows)
        return _as_table(as_kept(keys, rows[rules.target], times, rules.kind, ledger.now))

    if not (tables := [kept(each) for each in chunks()]):
        return 0
    labels = pa.concat_tables(tables)
    if len(suspects := with_two_labels(labels)):
        rows = pd.concat(each[np.isin(label_keys(rules.key, each), suspects)] for each in chunks())
        label_join.one_label_per_key(rows, replace(rules, as_of=label_join.END_OF_TIME))
    ledger.write(INBOX, labels)
    return len(labels)


def with_two_labels(labels: pa.Table) -> Hashes:
    """Return the keys under which the labels of one job contradict each other."""
    keys = np.sort(labels["key"].to_numpy())
    repeats = labels.filter(pc.is_in(labels["key"], pa.array(keys[1:][keys[1:] == keys[:-1]]))).to_pandas()
    keys = repeats["key"].to_numpy()
    suspects: Hashes = keys[label_join.choose(keys, repeats, label_join.END_OF_TIME)[1]]
    return suspects


def counting(labels: pd.DataFrame, rows: RowKeys, as_of: datetime) -> Ints:
    """Return the place among the labels of the one that counts for each row, or -1."""
    places = np.full(len(rows.keys), -1)
    if len(labels):
        owners = rows.owners(labels["key"].to_numpy())
        owned = np.flatnonzero(owners >= 0)
        candidates = labels.iloc[owned] if owners.min() < 0 else labels
        chosen = owned[label_join.choose(owners[owned], candidates, as_of)[0]]
        places[owners[chosen]] = chosen
    return places


def file_under(
    ledger: Ledger, listing: Listing, day: str, labels: pd.DataFrame, rows: RowKeys, keys: KeyRange | None
) -> Counter[str]:
    """Write the labels of some ``rows`` that a day does not have yet, and count those that are outdated."""
    outdated = 0
    if len(labels) and len(known := read_labels(ledger, listing.labels.get(day, ()), keys)):
        both = pd.concat([known, labels], ignore_index=True)
        rows = rows.each_once()
        owners = rows.owners(labels["key"].to_numpy())
        winners = np.append(counting(both, rows, label_join.END_OF_TIME), -1)[owners.clip(-1)]
        meaning, time = label_join.meanings(both["label"]).to_numpy(), both["time"].array
        new = slice(len(known), None)
        is_unordered = (time[winners] == time[new]) | (time[new] == label_join.NO_TIME)
        lost = (winners >= 0) & (meaning[winners] != meaning[new]) & is_unordered
        outdated = int((lost & (both["given"].array[winners] < labels["given"].array)).sum())
        labels = labels[~both.duplicated(_SAME_LABEL).to_numpy()[new]]
    if len(labels):
        ledger.write(f"{LABELS}/{day}", _as_table(labels))
    return Counter(outdated=outdated)


def read_labels(ledger: Ledger, files: Sequence[File], keys: KeyRange | None) -> pd.DataFrame:
    if not (tables := ledger.read_all(files, keys, _COLUMNS)):
        return pd.DataFrame({name: [] for name in _COLUMNS})
    return pa.concat_tables(tables, promote_options="permissive").to_pandas(strings_to_categorical=True)


@dataclass(frozen=True)
class Filing:
    """Moves the inbox's labels to the days of their rows, and puts back those whose row has yet to come.

    A label that fits several rows is dropped and counted as ``shared``, so that the job can refuse it.
    """

    ledger: Ledger
    listing: Listing
    open_days: frozenset[str]
    expired_before: date

    def __call__(self, keys: KeyRange) -> Counter[str]:
        ledger, inbox = self.ledger, self.listing.inbox
        parts = [
            read_labels(ledger, [each], keys).assign(is_new=_SEARCHED not in each.name) for each in inbox
        ]
        labels = pd.concat([each for each in parts if len(each)] or parts[:1], ignore_index=True)
        labels = labels.sort_values("given", kind="stable")
        found = self._search(labels["key"].to_numpy(), labels.pop("is_new").to_numpy(), keys)
        several = found[found.duplicated("label", keep=False)]
        times = several.groupby("label")["clock"]
        is_apart = times.transform("max") - times.transform("min") > _ONE_REQUEST
        shared = several["label"][is_apart | several.duplicated(["label", "version"])].unique()
        counts = Counter(shared=len(shared))
        for number, own in found[~found["label"].isin(shared)].groupby("day"):
            day = str(np.datetime64(int(number), "D"))
            rows = RowKeys(own["key"].to_numpy(), own["clock"].to_numpy())
            counts += file_under(ledger, self.listing, day, labels.iloc[own["label"].unique()], rows, keys)
        waits = np.bincount(found["label"], minlength=len(labels)) == 0
        waiting = labels[waits & (labels["given"] >= str(self.expired_before))].drop_duplicates(_SAME_LABEL)
        # An inbox that labels have waited in is never left empty, so that its loss shows.
        if len(waiting) or any(_SEARCHED in each.name for each in inbox):
            ledger.write(INBOX, _as_table(waiting), _SEARCHED if len(waiting) else NONE_WAITS)
        return counts

    def _search(self, wanted: Hashes, is_new: Bools, keys: KeyRange) -> pd.DataFrame:
        """Return each pair of a label's place and a row. Only a new label is looked for in settled days."""
        days = sorted(self.listing.all_rows, key=lambda each: (each in self.open_days, each), reverse=True)
        unfound, pairs = is_new.copy(), []
        for number, day in enumerate(days, -len(self.open_days)):
            if day not in self.open_days and not (is_new if number < _DAYS_SEARCHED else unfound).any():
                break
            for version, files in groupby(self.listing.all_rows[day], lambda each: each.version):
                rows = RowKeys.of(self.ledger.read_all(list(files), keys, ["key", "time"])).each_once()
                owners = rows.owners(wanted)
                unfound &= owners == NO_ROW
                # A label of several rows stands twice, as it does where they are on two days.
                places = np.append(np.flatnonzero(owners != NO_ROW), np.flatnonzero(owners == SEVERAL_ROWS))
                own = owners[places].clip(0)
                pair = {"label": places, "key": rows.keys[own], "clock": rows.clock[own]}
                where = {"day": int(np.datetime64(day).view(int)), "version": hash(version)}
                pairs.append(pd.DataFrame({**pair, **where}))
        return pd.concat(pairs, ignore_index=True) if pairs else _NO_PAIRS


def _as_table(labels: pd.DataFrame) -> pa.Table:
    table = pa.Table.from_pandas(labels, preserve_index=False)
    is_text = pa.types.is_large_string, pa.types.is_dictionary, pa.types.is_null
    texts = [x.with_type(pa.string()) if any(test(x.type) for test in is_text) else x for x in table.schema]
    return table.cast(pa.schema(texts))
