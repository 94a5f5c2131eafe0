"""The drift of inputs, measured and drawn by Evidently. It explains an alert, and never raises one.

Left to itself Evidently gives a p-value or a distance depending on the reference's size, flags small
windows and many-valued categories that have not drifted, raises on an empty column and ignores blanks.
So it is handed binned columns, with a bin for blanks, one method, and a threshold above sampling noise.
"""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import chdtri

from mlflow_conformal import names
from mlflow_conformal.diagnosis.sample import CodedColumn, cut_points, paired_columns, quotable
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.outcomes import Ints

_LEAST_ROWS = 100
_METHOD = "Jensen-Shannon distance"
_DISTANCE_THAT_MATTERS = 0.1
_FALSE_ALARM = 0.01
_COLUMNS_DRAWN = 50
_MOST_RANGES = 10
_MOST_LEVELS = 20
_ROWS_PER_BIN = 5
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "EVIDENTLY_DISABLE_TELEMETRY": "1"}
# Evidently writes names into a script element unescaped, and its charts read tags in them.
_INERT = str.maketrans("<>", "\u2039\u203a")


@dataclass(frozen=True)
class ColumnDrift:
    """One input's distance from the reference sample: 0 is none, and more is always further.

    ``missing_change`` is the share of missing values now, less the share at calibration.
    """

    name: str
    method: str
    score: float
    drifted: bool
    missing_change: float


@dataclass(frozen=True)
class Drift:
    """The drift of a sample of ``rows``. One that is ``too_small`` to judge has no ``columns``."""

    rows: int
    too_small: bool
    columns: tuple[ColumnDrift, ...] = ()

    @property
    def share(self) -> float | None:
        """The share of columns that drifted; None if none was judged."""
        return sum(column.drifted for column in self.columns) / len(self.columns) if self.columns else None

    def metrics(self) -> dict[str, float]:
        if self.share is None:
            return {}
        return {
            names.DRIFT_SHARE: self.share,
            **{names.drift_score(column.name): column.score for column in self.columns},
            **{names.missing_change(column.name): column.missing_change for column in self.columns},
        }


@dataclass(frozen=True)
class _Bins:
    """The bin of each row, now and before, as positions in ``labels``. The last bin is for blanks.

    A distance past the ``threshold`` is drift.
    """

    labels: tuple[str, ...]
    now: Ints
    before: Ints
    threshold: float


def require_drift() -> None:
    """Refuse to go on if Evidently cannot be imported."""
    try:
        with _quiet_evidently():
            importlib.import_module("evidently")
    # Beside a pandas that is too new, the import fails with other errors than ImportError.
    except Exception as error:
        raise InputError(
            f"Drift needs Evidently, which could not be imported ({type(error).__name__}: {error}). "
            "Install the drift extra: pip install '.[drift]' in a checkout of mlflow-conformal."
        ) from error


def measure_drift(sample: pd.DataFrame, reference_sample: pd.DataFrame) -> Drift:
    """Return each input's distance from the reference sample, and whether it is more than noise.

    With independent rows and no drift, about 1% of samples have any column flagged.
    """
    if min(len(sample), len(reference_sample)) < _LEAST_ROWS:
        return Drift(len(sample), too_small=True)
    pairs = paired_columns(sample, reference_sample)
    with _quiet_evidently():
        return Drift(len(sample), False, tuple(_measure(now, before, len(pairs)) for now, before in pairs))


def _measure(now: CodedColumn, before: CodedColumn, columns: int) -> ColumnDrift:
    from evidently import ColumnType
    from evidently.legacy.calculations.stattests import jensenshannon_stat_test

    bins = _bin_column(now, before, columns)
    # A Report runs this same test, but spends a hundred times as long drawing it.
    result = jensenshannon_stat_test(
        pd.Series(bins.before), pd.Series(bins.now), ColumnType.Categorical, bins.threshold
    )
    # Rounding can take the root of a tiny negative number when the two samples agree.
    score = float(np.nan_to_num(result.drift_score))
    missing_change = now.missing_share - before.missing_share
    return ColumnDrift(now.name, _METHOD, score, bool(result.drifted), missing_change)


def drift_page(sample: pd.DataFrame, reference_sample: pd.DataFrame) -> str:
    """Return Evidently's self-contained page for the 50 columns that moved most."""
    drift = measure_drift(sample, reference_sample)
    if not drift.columns:
        return (
            "<!DOCTYPE html><title>Drift</title><p>Too small to judge: drift needs "
            f"{_LEAST_ROWS} rows on each side, got {len(sample):,} and {len(reference_sample):,}.</p>"
        )
    pairs = paired_columns(sample, reference_sample)
    furthest = sorted(range(len(pairs)), key=lambda index: -drift.columns[index].score)[:_COLUMNS_DRAWN]
    now, before, thresholds = {}, {}, {}
    for rank, index in enumerate(furthest, 1):
        bins = _bin_column(*pairs[index], len(pairs))
        title = f"{rank:02d}: {quotable(drift.columns[index].name).translate(_INERT)}"
        # Numbered, because Evidently sorts categories as text.
        numbered = [f"{place:02d}: {label.translate(_INERT)}" for place, label in enumerate(bins.labels, 1)]
        labels = np.array(numbered, dtype=object)
        now[title], before[title], thresholds[title] = labels[bins.now], labels[bins.before], bins.threshold
    with _quiet_evidently():
        from evidently import DataDefinition, Dataset, Report
        from evidently.presets import DataDriftPreset

        definition = DataDefinition(categorical_columns=list(now))
        sides = [Dataset.from_pandas(pd.DataFrame(x), data_definition=definition) for x in (now, before)]
        preset = DataDriftPreset(method="jensenshannon", per_column_threshold=thresholds)
        return str(Report([preset]).run(*sides).get_html_str(as_iframe=False))


@contextmanager
def _quiet_evidently() -> Iterator[None]:
    """Turn Evidently's telemetry and warnings off, and leave the caller's settings as they were."""
    with patch.dict(os.environ, _NO_TELEMETRY), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _bin_column(now: CodedColumn, before: CodedColumn, columns: int) -> _Bins:
    """Cut numbers at the deciles of both samples together; keep common categories and pool the rest."""
    pooled = np.concatenate([now.values, before.values])
    ordered = np.sort(pooled[~np.isnan(pooled)])
    distinct, counts = np.unique(ordered, return_counts=True)
    if before.levels is None and len(distinct) > _MOST_RANGES:
        cuts = cut_points(ordered, _MOST_RANGES)
        shown, codes = [before.show(cut) for cut in cuts], cuts.searchsorted(pooled)
        labels = [f"up to {shown[0]}", *map(" to ".join, pairwise(shown)), f"over {shown[-1]}"]
    else:
        commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        least = _ROWS_PER_BIN * len(pooled) / min(len(now.values), len(before.values))
        kept = np.sort(distinct[commonest[counts[commonest] >= least]])
        labels = [*map(before.show, kept), "(other)"]
        codes = np.where(np.isin(pooled, kept), kept.searchsorted(pooled), len(kept))
    codes[np.isnan(pooled)] = len(labels)
    # The distance that two samples of one distribution seldom pass, in any of so many columns.
    chi_square = chdtri(max(len(np.unique(codes)) - 1, 1), _FALSE_ALARM / columns)
    noise = float(np.sqrt(chi_square * (1 / len(now.values) + 1 / len(before.values)) / 8))
    ours, theirs = np.split(codes, [len(now.values)])
    return _Bins((*labels, "(missing)"), ours, theirs, max(_DISTANCE_THAT_MATTERS, noise))
