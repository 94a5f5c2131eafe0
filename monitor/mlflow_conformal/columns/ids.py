"""Ids as text, so that 7, 7.0 and "7" join. There may be millions, so only odd ones pass through Python."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_conformal import spellings
from mlflow_conformal.columns.cells import holds, mask, single
from mlflow_conformal.columns.labels import as_groups

_WORDS = pa.array(sorted(spellings.MISSING | {"true", "false"}))


def id_texts(ids: pd.Series) -> pa.Array:
    """Return each id by the name that ``as_groups`` gives it. A missing id is null, and joins nothing.

    >>> id_texts(pd.Series([" 7", "7.0", "07", "n/a"])).to_pylist()
    ['7', '7', '07', None]
    """
    if ids.dtype.kind in "iu":
        return single(pa.array(ids)).cast(pa.string())
    if ids.dtype == np.float64:
        numbers = ids.to_numpy()
        odd = ~((numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63))
        texts = pa.array(np.where(odd, 0, numbers).astype(np.int64)).cast(pa.string())
    elif pd.api.types.infer_dtype(ids) == "string":
        texts = pc.ascii_trim(single(pa.array(ids, from_pandas=True)).cast(pa.string()), " ")
        odd = mask(pc.or_(pc.invert(pc.ascii_is_printable(texts)), pc.is_in(pc.ascii_lower(texts), _WORDS)))
        if holds(texts, b"."):
            texts = pc.replace_substring_regex(texts, r"^(-?(?:0|[1-9][0-9]*))\.0+$", r"\1")
    else:
        return _named(ids)
    return pc.replace_with_mask(texts, pa.array(odd), _named(ids[odd])) if odd.any() else texts


def _named(ids: pd.Series) -> pa.Array:
    groups = as_groups(ids)
    return pa.array(groups.names, pa.string()).take(pa.array(groups.codes, mask=groups.codes < 0))
