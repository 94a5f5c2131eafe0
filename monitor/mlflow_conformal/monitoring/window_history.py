"""The public ``history``."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.series.state import BEGINNING, Window
from mlflow_conformal.spellings import suggestion
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_history import AliasHistory
from mlflow_conformal.store.alias_spans import Span, held_spans, holder_series
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.lost_history import require_not_purged


def history(model_uri: str, *, stream: str = "default") -> pd.DataFrame:
    """Return the recorded windows of a version, or of all the versions that have held an alias.

    There is a row for each window, in time order. The columns are ``version``, ``start``, ``end``, ``state``
    and then each metric. The figures of a ``pending`` window are provisional.

    Args:
        model_uri: Such as ``models:/churn@champion`` or ``models:/churn/3``.
        stream: The stream that the jobs were given.
    """
    with store_errors():
        alias = AliasHistory.of(model_uri, stream)
        if not (series := holder_series(alias)):
            _require_known_stream(alias)
        if not alias.generations():
            require_not_purged(alias.ref, stream)
        spans, logs = held_spans(alias), [CommitLog(each) for each in series]
        found = [(_version(each), window) for each in logs for window in _windows(each)]
    zone = next((each.state.definition.timezone for each in reversed(logs) if each.state), "UTC")
    served = [(version, window) for version, window in found if not _was_anothers(version, window, spans)]
    # The sort is stable, so windows without times keep the order of their steps.
    return _frame(sorted(served, key=lambda each: _place(each[1])), zone)


def _require_known_stream(alias: AliasHistory) -> None:
    catalog = find_catalog(alias.ref.name)
    known = sorted({each[-1].stream for each in runs.all_series(catalog).values()}) if catalog else []
    if alias.stream not in (known or [names.DEFAULT_STREAM]):
        hint = suggestion(str(alias.stream), known) if known else "No job has monitored it."
        raise InputError(f"{alias.ref.name} has no stream {alias.stream!r}. {hint}")


def _version(commits: CommitLog) -> int | None:
    model = commits.series.model
    return int(model.rpartition("/")[2]) if model.startswith("models:/") else None


def _windows(commits: CommitLog) -> Iterator[Window]:
    return (each.window for each in commits.records(latest=commits.counts.windows).values())


def _was_anothers(version: int | None, window: Window, spans: Sequence[Span]) -> bool:
    """Whether the alias is known to have meant other versions throughout, as while this one was a shadow."""
    start, end = window.start, window.end
    if start is None or end is None:
        return False
    for span in spans:
        if span.version != str(version) and span.start <= start < span.end:
            if end <= span.end:
                return True
            start = span.end
    return False


def _place(window: Window) -> datetime:
    return window.start or BEGINNING


def _frame(found: Sequence[tuple[int | None, Window]], zone: str) -> pd.DataFrame:
    windows = [window for _, window in found]

    def times(values: Sequence[datetime | None]) -> pd.Series:
        return pd.Series(pd.to_datetime(values, utc=True)).dt.tz_convert(zone)

    front = pd.DataFrame(
        {
            "version": pd.array([version for version, _ in found], dtype="Int64"),
            "start": times([each.start for each in windows]),
            "end": times([each.end for each in windows]),
            "state": pd.Series([each.state for each in windows], dtype=str),
        }
    )
    metrics = pd.DataFrame([each.metrics for each in windows], dtype=float)
    order = sorted(metrics.columns, key=lambda name: (not name.startswith("coverage/"), name))
    return pd.concat([front, metrics[order]], axis=1)
