"""Merging a day's small files, so that a job reads a few of them however often labels came.

A merged file is whole before any of its parts is deleted, and only its own writer deletes them. So a kill or
a race leaves some rows in two files, never in none, and the next job merges those.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import pyarrow as pa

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


def plan_merges(ledger: Ledger, files: Sequence[File]) -> Iterator[Origins]:
    """Yield the sets of one folder's files that are each to become one."""
    if len(files) < 2:
        return
    origins = _origins(ledger, files)
    groups = _overlapping(origins)
    small = [group[0] for group in groups if len(group) == 1 and group[0].is_small]
    # Jobs that race on a very large day can tangle more files than a task has room for.
    batches = [group for group in groups if sum(each.size for each in group) <= 4 * folder.TASK_BYTES]
    if len(small) > MOST_SMALL_FILES:
        batches += _batched(small)
    yield from ({each: origins[each] for each in batch} for batch in batches if len(batch) > 1)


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
        names = ledger.schema(file).metadata[_ORIGINS].decode().split() if file.is_merged else [file.name]
        return file, frozenset(names)

    return dict(ledger.read_each(files, of))


def _overlapping(origins: Origins) -> list[list[File]]:
    """Return the files in groups, of which no two hold the rows of one origin."""
    groups: dict[File, list[File]] = {}
    holders: dict[str, File] = {}
    for file, names in origins.items():
        earlier = {holders[name] for name in names if name in holders}
        group = [*(each for last in earlier for each in groups.pop(last)), file]
        groups[file] = sorted(group, key=lambda each: each.path)
        holders |= {name: file for each in group for name in origins[each]}
    return list(groups.values())


def _batched(files: Iterable[File]) -> list[list[File]]:
    batches: list[list[File]] = []
    room = 0
    for file in files:
        if file.size > room:
            batches.append([])
            room = folder.TASK_BYTES
        batches[-1].append(file)
        room -= file.size
    return batches


def _each_once(table: pa.Table) -> pa.Table:
    """Keep the first of equal rows, as a reader of the separate files does."""
    same = _SAME_LABEL if "given" in table.column_names else _SAME_ROW
    return table.filter(~table.select(same).to_pandas().duplicated().to_numpy())
