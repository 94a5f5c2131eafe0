"""The methods, which turn calibration scores into thresholds, and the corrected ones that replace those."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular.input_schema import Axes, Schema, embed
from mlflow_conformal.stats.conformal.kernel import Kernel
from mlflow_conformal.stats.conformal.quantile import GroupScores, are_enough, score_levels, sorted_quantile
from mlflow_conformal.stats.outcomes import Floats, Ints, Rows, taken

_CELLS_AT_A_TIME = 4_000_000
# A neighbourhood whose scores are all zero must not give a scale of zero.
_SCALE_FLOOR = 0.05


@dataclass(frozen=True, eq=False)
class Cutoffs:
    """The thresholds of some rows: ``offset + value * scale``, for one of ``values``.

    There is one value for each group of calibration scores, and the pooled one is last. Under ``mondrian``,
    ``by_row`` or ``by_class`` gives the place in ``values`` of each row or class.
    """

    method: "Split | Mondrian | Localized"
    alpha: float
    calibrated: Floats
    by_row: Ints | None = None
    by_class: Ints | None = None
    offset: Floats | float = 0.0
    scale: Floats | float = 1.0
    corrected: Floats | None = None

    @property
    def values(self) -> Floats:
        return self.calibrated if self.corrected is None else self.corrected

    @property
    def pooled(self) -> int:
        return len(self.values) - 1

    @property
    def row_values(self) -> Floats:
        """Each row's value, or one for all of them."""
        return self.values[-1:] if self.by_row is None else self.values[self.by_row]

    def at(self, values: Sequence[float]) -> "Cutoffs":
        """Return these with other values, or with calibration's if there are none."""
        if len(values) not in (0, len(self.calibrated)):
            raise InputError(
                f"The model has {len(self.calibrated):,} thresholds, got {len(values):,}. "
                "Those were worked out for another model."
            )
        return replace(self, corrected=np.array(values, np.float64) if len(values) else None)

    def places(self, labels: Ints) -> Ints:
        """Return the place in ``values`` that judges each row, given its class or else -1."""
        if self.by_class is not None:
            return np.append(self.by_class, self.pooled)[labels]
        return np.full(len(labels), self.pooled) if self.by_row is None else self.by_row

    def take(self, rows: Rows) -> "Cutoffs":
        offset, scale = (x[rows] if isinstance(x, np.ndarray) else x for x in (self.offset, self.scale))
        by_row = None if self.by_row is None else self.by_row[rows]
        return replace(self, by_row=by_row, offset=offset, scale=scale)

    def resolve(self, own: Floats | None = None) -> tuple[Floats, Floats | None]:
        """Return thresholds that broadcast to (rows, classes), and the ``levels`` of the rows' own scores."""
        if self.by_class is not None:
            return self.values[None, self.by_class], None
        thresholds = np.reshape(self.offset + self.row_values * self.scale, (-1, 1))
        if own is None:
            return thresholds, None
        if np.ndim(self.offset) or np.ndim(self.scale):
            own = (own - self.offset) / self.scale
        if isinstance(self.method, Mondrian) and self.by_row is not None:
            pooled, weights = self.method.scores, self.method.weights
            return thresholds, self.method.groups.levels(pooled, self.alpha, own, self.by_row, weights)
        return thresholds, score_levels(self.method.scores, own, self.method.weights)


@dataclass(frozen=True, eq=False)
class KernelCutoffs:
    """The rows whose thresholds the kernel is yet to find. It waits, to rank their scores in the same pass.

    ``left_out`` gives each row a calibration row that it must not weigh.
    """

    method: "Weighted"
    alpha: float
    schema: Schema
    inputs: pd.DataFrame
    left_out: Ints | None = None

    def take(self, rows: Rows) -> "KernelCutoffs":
        return replace(self, **taken(self, rows), inputs=self.inputs.iloc[rows])

    def resolve(self, own: Floats | None = None) -> tuple[Floats, Floats | None]:
        thresholds, levels = np.empty(len(self.inputs)), np.empty(len(self.inputs))
        step = _CELLS_AT_A_TIME // max(len(self.method.axes), 16)
        for part in (slice(start, start + step) for start in range(0, len(self.inputs), step)):
            thresholds[part], levels[part] = self.method.kernel.quantiles(
                embed(self.schema, self.method.axes, self.inputs.iloc[part]),
                self.alpha,
                own=None if own is None else own[part],
                left_out=None if self.left_out is None else self.left_out[part],
                workers=_cores(),
            )
        return thresholds[:, None], None if own is None else levels


@dataclass(frozen=True, eq=False)
class Split:
    """One threshold for all rows. ``scores`` ascend, here and in every method. ``weights`` pair with them."""

    scores: Floats
    weights: Floats | None = None

    def threshold(self, alpha: float) -> float:
        return sorted_quantile(self.scores, alpha, self.weights)

    def cutoffs(self, schema: Schema, inputs: pd.DataFrame, alpha: float) -> Cutoffs:
        return Cutoffs(self, alpha, np.array([self.threshold(alpha)]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Controlled(Split):
    """The threshold of a promise that is no quantile. ``ladder`` is as ``threshold_ladder`` gives it."""

    ladder: Floats

    def threshold(self, alpha: float) -> float:
        """An alpha between two steps of the ladder gets the stricter one."""
        alphas, values = self.ladder
        if alpha >= alphas[0] and (value := values[alphas <= alpha][-1]) >= 0:
            return float(value)
        shown = alphas[values >= 0]
        best = f"The best that they can is {1 - shown[0]:.1%}, at alpha={shown[0]:g}. " if len(shown) else ""
        raise InputError(
            f"These {len(self.scores):,} calibration rows cannot support a promise of {1 - alpha:.1%}. "
            f"{best}Raise alpha, or use more rows or a better model."
        )


@dataclass(frozen=True, eq=False)
class Mondrian:
    """One threshold for each class, or for each group of rows.

    ``columns`` holds each group's value in each of the columns that make the groups. With ``rare_apart``,
    classes that are too small for a threshold of their own share one from their own rows.
    """

    scores: Floats
    groups: GroupScores
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rare_apart: bool = False
    weights: Floats | None = None

    def threshold(self, alpha: float) -> float:
        scores, weights = self.pool(alpha)
        return sorted_quantile(scores, alpha, weights)

    def pool(self, alpha: float) -> tuple[Floats, Floats | None]:
        """Return the scores and weights behind the threshold of groups that are too small for their own."""
        if self.rare_apart:
            rare, weights = self.groups.of_small_groups(alpha)
            if are_enough(len(rare), alpha, weights):
                return rare, weights
        return self.scores, self.weights

    def cutoffs(self, schema: Schema, inputs: pd.DataFrame, alpha: float) -> Cutoffs:
        pooled, weights = self.pool(alpha)
        values, small = self.groups.quantiles(pooled, alpha, weights), self.groups.too_small(alpha)
        places = np.where(small, len(values) - 1, np.arange(len(values)))
        if not self.columns:
            return Cutoffs(self, alpha, values, by_class=places[:-1])
        known, keys = self._lookup
        codes = [(each.match(inputs[name])[0], len(each.values)) for name, each in known.items()]
        return Cutoffs(self, alpha, values, by_row=places[keys.get_indexer(group_keys(codes))])

    @cached_property
    def _lookup(self) -> tuple[dict[str, Vocabulary], pd.Index]:
        """The values of each column, and the key of each group."""
        found = {name: pd.factorize(np.array(values, object)) for name, values in self.columns.items()}
        keys = group_keys([(codes, len(values)) for codes, values in found.values()])
        return {name: Vocabulary(tuple(values)) for name, (_, values) in found.items()}, pd.Index(keys)


def group_keys(columns: Sequence[tuple[Ints, int]]) -> Ints:
    """Return one number for each row's combination of codes, given with their counts; -1 if any is -1."""
    keys = columns[0][0]
    for codes, count in columns[1:]:
        keys = np.where((keys < 0) | (codes < 0), -1, keys * count + codes)
    return keys


@dataclass(frozen=True, eq=False)
class Weighted:
    """The kernel method: each row's own quantile of the scores, weighted by nearness."""

    kernel: Kernel
    axes: Axes

    weights = None

    @property
    def scores(self) -> Floats:
        return self.kernel.scores

    def cutoffs(self, schema: Schema, inputs: pd.DataFrame, alpha: float) -> KernelCutoffs:
        return KernelCutoffs(self, alpha, schema, inputs)


@dataclass(frozen=True, eq=False)
class Localized:
    """Split conformal on scores that are measured against a kernel's quantile at ``alpha``.

    The kernel holds other rows than ``scores``. Its quantile divides a score or, where scores can be
    negative (``shifts``), is subtracted from it.
    """

    scores: Floats
    local: Weighted
    alpha: float
    shifts: bool

    weights = None

    def baseline(self, schema: Schema, inputs: pd.DataFrame) -> tuple[Floats | float, Floats | float]:
        """Return the offset and scale at which each row's threshold is ``offset + q * scale``."""
        local = self.local.cutoffs(schema, inputs, self.alpha).resolve()[0][:, 0]
        if self.shifts:
            return local, 1.0
        return 0.0, local + (_SCALE_FLOOR * float(self.local.scores.mean()) or 1.0)

    def cutoffs(self, schema: Schema, inputs: pd.DataFrame, alpha: float) -> Cutoffs:
        offset, scale = self.baseline(schema, inputs)
        values = np.array([sorted_quantile(self.scores, alpha)])
        return Cutoffs(self, alpha, values, offset=offset, scale=scale)


Thresholds: TypeAlias = Split | Mondrian | Weighted | Localized


def _cores() -> int:
    # Spark sets this to a task's share of the machine.
    if (allowed := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(allowed):
        return int(allowed)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Threshold:
    """One value for each of ``Calibration.score_groups``; none at all stands for calibration's own."""

    since: datetime
    values: tuple[float, ...]


# In time order. The last may start in the future.
Schedule: TypeAlias = tuple[Threshold, ...]

CALIBRATED = Threshold(datetime.min.replace(tzinfo=UTC), ())


def in_force(schedule: Schedule, time: datetime) -> Threshold:
    """Return the threshold that serves at ``time``, which is ``CALIBRATED`` before the first."""
    return next((each for each in reversed(schedule) if each.since <= time), CALIBRATED)
