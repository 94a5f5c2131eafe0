"""An input cut into a few well-filled bins, so that one distance suits every kind of column."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import chdtri

from mlflow_conformal.diagnosis.columns import CodedColumn, cut_points
from mlflow_conformal.stats.arrays import Floats, Ints

_MOST_RANGES = 10
_MOST_LEVELS = 20
_ROWS_PER_BIN = 5


@dataclass(frozen=True)
class Bins:
    """The bin of each row, now and before, as positions in ``labels``. The last bin is for blanks."""

    labels: tuple[str, ...]
    now: Ints
    before: Ints

    def noise(self, false_alarm: float) -> float:
        """Return the Jensen-Shannon distance that two samples of one distribution pass this rarely."""
        freedom = max(len(np.union1d(self.now, self.before)) - 1, 1)
        return float(np.sqrt(chdtri(freedom, false_alarm) * (1 / len(self.now) + 1 / len(self.before)) / 8))


def bin_column(now: CodedColumn, before: CodedColumn) -> Bins:
    """Cut numbers at the deciles of both samples together; keep common categories and pool the rest."""
    pooled = np.concatenate([now.values, before.values])
    ordered = np.sort(pooled[~np.isnan(pooled)])
    distinct, counts = np.unique(ordered, return_counts=True)
    if before.levels is None and len(distinct) > _MOST_RANGES:
        labels, codes = _ranges(pooled, cut_points(ordered, _MOST_RANGES), before)
    else:
        commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        least = _ROWS_PER_BIN * len(pooled) / min(len(now.values), len(before.values))
        kept = np.sort(distinct[commonest[counts[commonest] >= least]])
        labels = [*map(before.show, kept), "(other)"]
        codes = np.where(np.isin(pooled, kept), kept.searchsorted(pooled), len(kept))
    codes[np.isnan(pooled)] = len(labels)
    return Bins((*labels, "(missing)"), codes[: len(now.values)], codes[len(now.values) :])


def _ranges(values: Floats, cuts: Floats, column: CodedColumn) -> tuple[list[str], Ints]:
    shown = [column.show(cut) for cut in cuts]
    between = [f"{low} to {high}" for low, high in pairwise(shown)]
    return [f"up to {shown[0]}", *between, f"over {shown[-1]}"], cuts.searchsorted(values)
