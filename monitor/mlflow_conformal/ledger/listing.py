"""What the names and sizes of a ledger's files say, with none of them opened."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from mlflow_conformal.series.state import LedgerDay

SMALL_BYTES = 2 * 2**20
_MERGED = re.compile(r"-of([0-9]+)\.parquet$")


@dataclass(frozen=True)
class File:
    path: str
    size: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_small(self) -> bool:
        return self.size < SMALL_BYTES

    @property
    def is_merged(self) -> bool:
        return _MERGED.search(self.path) is not None

    @property
    def parts(self) -> int:
        """How many files, as jobs first wrote them, it stands for."""
        return int(found[1]) if (found := _MERGED.search(self.path)) else 1

    @property
    def written(self) -> str:
        return self.name.removeprefix("_")[:10]


@dataclass(frozen=True)
class Listing:
    """The files by day, of this version's ``rows``, of ``all_rows`` of any version, and of ``labels``.

    The ``inbox`` holds labels whose row has yet to be found, and ``unfinished`` files are of killed jobs.
    """

    rows: Mapping[str, list[File]]
    all_rows: Mapping[str, list[File]]
    labels: Mapping[str, list[File]]
    inbox: list[File]
    unfinished: list[File]

    @property
    def days(self) -> dict[str, LedgerDay]:
        """A day's count is too high while a merged file and its parts are both there, and never too low."""
        return {
            day: LedgerDay(
                sum(each.parts for each in (*files, *self.labels.get(day, ()))),
                max(each.written for each in files),
            )
            for day, files in sorted(self.rows.items())
        }
