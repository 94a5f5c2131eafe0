"""The series of all the versions that have held an alias, and when each is known to have held it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_history import AliasHistory, follows_tag
from mlflow_conformal.store.aliases import find_version
from mlflow_conformal.store.catalog import find_catalog, known_params
from mlflow_conformal.store.connection import active_run
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.holders import Holding, decided_at, holdings
from mlflow_conformal.store.listings import registered_model
from mlflow_conformal.store.registry import alias_in, registered_at


@dataclass(frozen=True)
class Span:
    version: str | None
    start: datetime
    end: datetime


def holder_series(alias: AliasHistory) -> list[Series]:
    """Return the series that a URI means, the present holder's last. A version's URI means one at most."""
    own, catalog = alias.generations()[-1:], find_catalog(alias.ref.name)
    if catalog is None or not alias_in(alias.uri):
        return own
    held = {f"models:/{catalog.name}/{each.version}" for each in _holdings(alias)}
    tag = follows_tag(alias.uri, alias.ref.key, alias.stream)
    earlier = [
        series
        for *superseded, series in runs.all_series(catalog).values()
        if series.stream == alias.stream
        and series not in own
        and (series.model in held or any(_has_tag(each, tag) for each in (*superseded, series)))
    ]
    return [*sorted(earlier, key=lambda each: (len(each.model), each.model)), *own]


def held_spans(alias: AliasHistory) -> list[Span]:
    """Return in order the spans whose ends are known. MLflow dates no move by hand."""
    held = _holdings(alias)
    moved = [_moved_at(each) for each in held]
    starts = [at or each.noticed for at, each in zip(moved, held, strict=True)]
    if held and moved[0] is None and (first := find_version(alias.ref.name, str(held[0].version))):
        # No other version is known to have served before it.
        starts[0] = registered_at(first)
    ends = [*moved[1:], datetime.now(UTC)]
    return [
        Span(each.version, start, end)
        for each, start, end in zip(held, starts, ends, strict=False)
        if start and end
    ]


def _holdings(alias: AliasHistory) -> list[Holding]:
    name, catalog = alias_in(alias.uri), find_catalog(alias.ref.name)
    if not (name and catalog):
        return []
    return list(holdings(registered_model(catalog.name), known_params(catalog)).get(name, ()))


def _moved_at(holding: Holding) -> datetime | None:
    return decided_at(run) if holding.run_id and (run := active_run(holding.run_id)) else None


def _has_tag(series: Series, tag: str) -> bool:
    return (run := runs.series_run(series)) is not None and tag in run.data.tags
