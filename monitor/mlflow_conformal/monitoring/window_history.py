"""The public ``history``."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.series.state import BEGINNING, Window
from mlflow_conformal.spellings import suggestion
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_history import AliasHistory, follows_tag
from mlflow_conformal.store.alias_timeline import AliasTimeline
from mlflow_conformal.store.aliases import find_version
from mlflow_conformal.store.catalog import find_catalog
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.lost_history import require_not_purged
from mlflow_conformal.store.registry import alias_in, registered_at
from mlflow_conformal.store.snapshot import take_snapshot


def history(model_uri: str, *, stream: str = "default") -> pd.DataFrame:
    """Return the recorded windows of a version, or of all the versions that have held an alias.

    There is a row for each window, in time order. The columns are ``version``, ``start``, ``end``, ``state``
    and then each metric. The figures of a ``pending`` window are provisional.

    Example:
        coverage = mc.history("models:/churn@champion")["coverage/empirical"]

    Args:
        model_uri: Such as ``models:/churn@champion`` or ``models:/churn/3``.
        stream: The stream that the jobs were given.
    """
    with store_errors():
        alias = AliasHistory.of(model_uri, stream)
        catalog, name = find_catalog(alias.ref.name), alias_in(model_uri) or ""
        timeline = take_snapshot(catalog).timeline if catalog and name else AliasTimeline({})
        terms = timeline.terms.get(name, ())
        if not (series := _holders_series(alias, {each.version for each in terms})):
            _require_known_stream(alias)
        if not alias.generations():
            require_not_purged(alias.ref, stream)
        logs = [CommitLog(each) for each in series]
        # No other version is known to have served before the first holder.
        first = find_version(alias.ref.name, str(terms[0].version)) if terms else None
        since = registered_at(first) if first else None
        served = [
            (_version(each), window)
            for each in logs
            for window in _windows(each)
            # While it was a shadow, a version's windows are not the alias's.
            if not (window.start and window.end)
            or not timeline.was_anothers(name, each.series.version, window.start, window.end, since)
        ]
    zone = next((each.state.definition.timezone for each in reversed(logs) if each.state), "UTC")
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


def _holders_series(alias: AliasHistory, holders: Collection[str | None]) -> list[Series]:
    """Return the series that a URI means, the present holder's last. A version's URI means one at most."""
    own, catalog = alias.generations()[-1:], find_catalog(alias.ref.name)
    if catalog is None or not alias_in(alias.uri):
        return own
    tag = follows_tag(alias.uri, alias.ref.key, alias.stream)

    def was_followed(generations: Sequence[Series]) -> bool:
        return any((run := runs.series_run(each)) and tag in run.data.tags for each in generations)

    earlier = [
        series
        for generations in runs.all_series(catalog).values()
        if (series := generations[-1]).stream == alias.stream and series not in own
        if series.version in holders or was_followed(generations)
    ]
    return [*sorted(earlier, key=lambda each: (len(each.model), each.model)), *own]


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
    rates = tuple(name.removesuffix("target") for name in names.TARGETS)
    order = sorted(metrics.columns, key=lambda name: (not name.startswith(rates), name))
    return pd.concat([front, metrics[order]], axis=1)
