"""The key that tells rows apart, as text, so that 7, 7.0 and "7" join. Only odd ids pass through Python."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal import spellings
from mlflow_conformal.columns.categories import regroup
from mlflow_conformal.columns.cells import Kind, holds, mask, single
from mlflow_conformal.columns.labels import as_groups
from mlflow_conformal.columns.lookup import add_column
from mlflow_conformal.columns.values import refuse_rows
from mlflow_conformal.stats.outcomes import Groups

_WORDS = pa.array(sorted(spellings.MISSING | {"true", "false"}))
_BETWEEN_COLUMNS = "\x1f"
_UUID = r"^\{?[[:xdigit:]]{8}(-?[[:xdigit:]]{4}){3}-?[[:xdigit:]]{12}\}?$"
_UUID_EDGES = (0, 8, 12, 16, 20, 32)
_ISO_TIME = r"^(\d{4}-\d\d-\d\d)(?:[T ]00:00:00|[T ](\d\d:\d\d:\d\d))(?:\.0+)?(?:Z|\+00:00)?$"
_FLOAT_IN_TEXT = r"^-?(\d(\.\d+)?[eE]\+\d\d|(9\d{15}|[1-9]\d{16,})\.0)$"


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
        return _named(ids)
    return pc.replace_with_mask(texts, pa.array(odd), _named(ids[odd])) if odd.any() else texts


def _refuse_rounded(rounded: np.ndarray, ids: pd.Series) -> None:
    remedy = "A float cannot tell so long an id from its neighbours. Store the ids as integers or as text."
    refuse_rows(rounded, ids, "ids with all their digits", remedy)


def _named(ids: pd.Series) -> pa.Array:
    groups = as_groups(ids)
    return pa.array(groups.names, pa.string()).take(pa.array(groups.codes, mask=groups.codes < 0))


def version_numbers(cells: pd.Series) -> Groups:
    """Name each row by its model's version, which may be logged as 3, as v3 or as models:/churn/3."""
    named = as_groups(cells)
    return regroup(named.codes, [name.rpartition("/")[2].lower().removeprefix("v") for name in named.names])
