"""A bounded sample of a window's rows, the same however they were chunked."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mlflow_conformal.stats.arrays import Bools, Hashes, Ints

ROWS = 4_000


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of lowest ``priority``, a hash. They serve diagnosis, and are never stored.

    ``clock`` holds their times, in microseconds since 1970.
    """

    rows: pd.DataFrame
    priority: Hashes
    labelled: Bools
    covered: Bools
    size: int = ROWS
    clock: Ints | None = None

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            pd.concat([_plain(self.rows), _plain(other.rows)]),
            np.concatenate([self.priority, other.priority]),
            np.concatenate([self.labelled, other.labelled]),
            np.concatenate([self.covered, other.covered]),
            self.size,
            None if self.clock is None or other.clock is None else np.concatenate([self.clock, other.clock]),
        ).bounded()

    def bounded(self) -> "Sample":
        kept, rows = np.arange(len(self.priority)), self.size
        if len(kept) > rows:
            kept = np.argpartition(self.priority, rows - 1)[:rows]
        kept = kept[np.argsort(self.priority[kept], kind="stable")]
        return self._take(kept)

    def in_order(self) -> "Sample":
        """Return the rows by time, or without times as the input had them."""
        order = self.rows.index.to_numpy() if self.clock is None else self.clock
        return self._take(np.argsort(order, kind="stable"))

    def _take(self, kept: Ints) -> "Sample":
        return Sample(
            self.rows.take(kept),
            self.priority[kept],
            self.labelled[kept],
            self.covered[kept],
            self.size,
            None if self.clock is None else self.clock[kept],
        )


def _plain(rows: pd.DataFrame) -> pd.DataFrame:
    """Chunks may differ in their categories, which pandas cannot always join."""
    types = {name: object for name, dtype in rows.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
    return rows.astype(types) if types else rows
