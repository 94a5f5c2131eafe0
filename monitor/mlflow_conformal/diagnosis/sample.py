"""A bounded sample of a window's rows, the same however they were chunked."""

import math
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from mlflow_conformal.model.rows import as_time
from mlflow_conformal.stats.arrays import Bools, Floats, Hashes, Ints

# Kolmogorov's bound at 1%, for the largest excursion of a sum from its trend.
_SURE_CHANGE = 1.63


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of lowest ``priority``, a hash. They serve diagnosis, and are never stored.

    ``truth`` is as in ``Outcomes``, and ``clock`` holds their times, in microseconds since 1970.
    """

    rows: pd.DataFrame
    priority: Hashes
    truth: Floats
    covered: Bools
    size: int = 4_000
    clock: Ints | None = None

    @property
    def labelled(self) -> Bools:
        return ~np.isnan(self.truth)

    def time_of(self, place: int) -> datetime | None:
        return None if self.clock is None else as_time(self.clock[place])

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            pd.concat([_plain(self.rows), _plain(other.rows)]),
            np.concatenate([self.priority, other.priority]),
            np.concatenate([self.truth, other.truth]),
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

    def after_change(self, alpha: float) -> "Sample | None":
        """Return the later labelled rows, if coverage began at its target and surely changed among them."""
        rows = self._take(np.flatnonzero(self.labelled)).in_order()
        if not len(missed := ~rows.covered):
            return None
        excess = np.abs(np.cumsum(missed - missed.mean()))
        before = int(excess.argmax()) + 1
        is_sure = excess.max() > _SURE_CHANGE * math.sqrt(len(missed) * missed.var())
        was_sound = abs(missed[:before].mean() - alpha) <= alpha / 2 + 3 * math.sqrt(alpha / before)
        got_worse = is_sure and abs(missed[before:].mean() - alpha) > abs(missed[:before].mean() - alpha)
        return rows._take(np.arange(before, len(missed))) if was_sound and got_worse else None

    def _take(self, kept: Ints) -> "Sample":
        return Sample(
            self.rows.take(kept),
            self.priority[kept],
            self.truth[kept],
            self.covered[kept],
            self.size,
            None if self.clock is None else self.clock[kept],
        )


def _plain(rows: pd.DataFrame) -> pd.DataFrame:
    """Chunks may differ in their categories, which pandas cannot always join."""
    types = {name: object for name, dtype in rows.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
    return rows.astype(types) if types else rows
