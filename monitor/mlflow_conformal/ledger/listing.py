"""What the names and sizes of a ledger's files say, with none of them opened."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from mlflow_conformal.series.state import LedgerDay

SMALL_BYTES = 2 * 2**20
_STAMP = re.compile(r".{10}-([0-7][0-9a-f]{15})")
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
    def is_whole(self) -> bool:
        """A killed job leaves its file under a name aside, or on Azure with no bytes."""
        return bool(self.size) and not self.name.startswith("_")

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
    def version(self) -> str:
        return self.folder.rpartition("/")[0]

    @property
    def stamp(self) -> int:
        """When it was written, in nanoseconds. Earlier releases put a replay's day before that."""
        return int(found[1], 16) if (found := _STAMP.match(self.name.removeprefix("_"))) else 0

    @property
    def written(self) -> str:
        return str(datetime.fromtimestamp(self.stamp // 10**9, UTC).date())


@dataclass(frozen=True)
class Listing:
    """The files by day, of this version's ``rows``, of ``all_rows`` of any version, and of ``labels``.

    The ``inbox`` holds labels whose row has yet to be found, and ``unfinished`` files are of killed jobs.
    """

    rows: dict[str, list[File]]
    all_rows: dict[str, list[File]]
    labels: dict[str, list[File]]
    inbox: list[File]
    unfinished: list[File]

    @property
    def files(self) -> list[File]:
        by_day = (*self.all_rows.values(), *self.labels.values())
        return [each for together in (*by_day, self.inbox) for each in together]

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
