"""Merging a day's small files, so that a job reads a few of them however often labels came.

A merged file is whole before any of its parts is deleted, and only its own writer deletes them. So a kill or
a race leaves some rows in two files, never in none, and the next job merges those.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_conformal.ledger import folder
from mlflow_conformal.ledger.folder import File, Ledger

# The names of the files, as jobs first wrote them, whose rows each file holds.
Origins: TypeAlias = Mapping[File, frozenset[str]]

MOST_SMALL_FILES = 4
_ORIGINS = b"merged_from"
_SAME_ROW = ("key", "time")
_SAME_LABEL = ("key", "time", "label", "given")


def count_origins(ledger: Ledger, files: Sequence[File]) -> int:
    """Return how many files were written to a folder, which merging does not change."""
    if len(files) == 1:
        return files[0].parts
    return len(frozenset().union(*_origins(ledger, files).values()))


def plan_merge(ledger: Ledger, files: Sequence[File]) -> Origins:
    """Return those of one folder's files that are to become one, as far as a task has room for them.

    They are those that share rows, after a kill or a race, and the small ones if there are many.
    """
    origins = _origins(ledger, files) if len(files) > 1 else {}
    copies = Counter(name for names in origins.values() for name in names)
    chosen = [file for file, names in origins.items() if any(copies[name] > 1 for name in names)]
    if len(small := [x for x in origins if x.is_small and x not in chosen]) > MOST_SMALL_FILES:
        chosen += small
    fitting = sum(size <= 4 * folder.TASK_BYTES for size in accumulate(each.size for each in chosen))
    return {file: names for file, names in origins.items() if file in chosen[:fitting] and fitting > 1}


def merge(ledger: Ledger, origins: Origins) -> int:
    """Replace some files of one folder by one for each set of columns. Return how many there were."""
    alike: dict[str, dict[File, pa.Table]] = {}
    # Another job may be merging the same files.
    with suppress(FileNotFoundError):
        for file, table in [(each, ledger.read(each)) for each in origins]:
            alike.setdefault(str(table.schema.remove_metadata()), {})[file] = table
    for tables in alike.values():
        if len(tables) > 1:
            names = sorted(frozenset().union(*(origins[each] for each in tables)))
            merged = _each_once(pa.concat_tables(tables.values()))
            ledger.replace(list(tables), merged, len(names), {_ORIGINS: " ".join(names).encode()})
    return len(origins)


def _origins(ledger: Ledger, files: Sequence[File]) -> Origins:
    def of(file: File) -> tuple[File, frozenset[str]]:
        if not file.is_merged:
            return file, frozenset([file.name])
        with ledger.opened(file) as opened:
            return file, frozenset(pq.read_schema(opened).metadata[_ORIGINS].decode().split())

    return dict(ledger.read_each(files, of))


def _each_once(table: pa.Table) -> pa.Table:
    """Keep the first of equal rows, as a reader of the separate files does."""
    same = _SAME_LABEL if "given" in table.column_names else _SAME_ROW
    return table.filter(~table.select(same).to_pandas().duplicated().to_numpy())
