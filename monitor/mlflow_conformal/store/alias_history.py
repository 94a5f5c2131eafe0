"""Which versions a job's alias has meant, from the gate's moves and from the series that its jobs wrote."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal

from mlflow_conformal import names
from mlflow_conformal.series.absences import Handovers, Takeover
from mlflow_conformal.series.state import State
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import AliasTimeline
from mlflow_conformal.store.aliases import find_version
from mlflow_conformal.store.catalog import find_catalog, known_params
from mlflow_conformal.store.commit_log import undamaged
from mlflow_conformal.store.connection import is_active
from mlflow_conformal.store.entries import Series, digest
from mlflow_conformal.store.listings import registered_model
from mlflow_conformal.store.registry import ModelRef, alias_in, alias_uris, resolve, under_name


@dataclass(frozen=True)
class AliasHistory:
    """The jobs of one ``stream`` that were given ``uri``. ``ref`` is the version that it means now.

    A series run that such a job wrote to has a tag: ``yes`` while the job follows it, ``leaving`` once the
    alias has moved on, ``settling`` when its alerts have been ended, and ``no`` when no window waits either.
    """

    uri: str
    ref: ModelRef
    stream: str

    @classmethod
    def of(cls, uri: str, stream: str) -> "AliasHistory":
        return cls(uri, resolve(uri), stream)

    def generations(self) -> list[Series]:
        """Return the present holder's series, and before it those that restatements superseded."""
        return runs.generations(self.ref, self.stream)

    def mark(self, series: Series, following: Literal["yes", "leaving", "settling", "no"]) -> None:
        tag = self._tag(self.uri)
        if self.uri == self.ref.uri or not is_active(run := runs.series_run(series)):
            return
        if run.data.tags.get(tag) != following:
            runs.set_run_tags(series, {tag: following})

    def replaced(self) -> list[Series]:
        """Return the series of earlier holders whose alerts have yet to be ended."""
        return self._earlier("yes", "leaving")

    def settling(self) -> list[Series]:
        """Return the series of earlier holders whose windows may still wait for labels."""
        return [each for each in self._earlier("settling") if is_active(runs.series_run(each))]

    def is_followed(self, series: Series) -> bool:
        """Whether jobs still write to an earlier holder's series, through another alias that it holds."""
        tags = runs.run_tags(series) or {}
        if (heartbeat := runs.read_heartbeat(tags)) is None or heartbeat.has_stopped(datetime.now(UTC)):
            return False
        return any(tags.get(self._tag(uri)) == "yes" for uri in alias_uris(series.model))

    def handovers(self, *, is_new: bool) -> Handovers:
        """Return all that shows when other versions served. A new series also asks this version's others."""
        own = runs.version_series(self.ref, superseded=True) if is_new else []
        alike = (
            each
            for each in own
            if each.stream == self.stream or self._tag(self.uri, each.stream) in (runs.run_tags(each) or {})
        )
        return Handovers(
            takeovers=tuple(self._takeovers()),
            last_rows=_newest_rows(self._earlier("yes")),
            absences=tuple(span for state in _states(alike) for span in state.absences),
        )

    def _tag(self, uri: str, stream: str | None = None) -> str:
        return follows_tag(uri, self.ref.key, stream or self.stream)

    def _earlier(self, *states: str) -> list[Series]:
        if self.uri == self.ref.uri or (catalog := find_catalog(self.ref.name)) is None:
            return []
        tag, own = self._tag(self.uri), runs.series_key(self.ref, self.stream)
        index = runs.series_runs_in(catalog.experiment_id)
        current = (each[-1] for key, each in runs.all_series(catalog).items() if key != own)
        return [
            each for each in current if (run := index.get(each.run_id)) and run.data.tags.get(tag) in states
        ]

    def _takeovers(self) -> Iterator[Takeover]:
        """Yield each time that the gate gave this version the alias, in place of another."""
        name, alias = self.ref.name, alias_in(self.uri)
        if not (alias and (catalog := find_catalog(name))):
            return
        terms = AliasTimeline.of(registered_model(name), known_params(catalog)).terms.get(alias, ())
        ended, has_held = None, False
        for before, term in pairwise(terms):
            took_over = before.version and term.version == self.ref.version
            if before.version == self.ref.version:
                ended, has_held = term.decided, True
            # If it was taken away by hand, when its last term ended is not known.
            elif took_over and term.decided and (ended or not has_held):
                monitored = (find_version(name, str(before.version)), self.ref if ended else None)
                series = (each for ref in monitored if ref for each in runs.version_series(ref))
                yield Takeover(term.decided, ended, max(_newest_rows(series), default=None))


def follows_tag(uri: str, key: str, stream: str) -> str:
    """Return the tag that says whether the jobs given ``uri`` follow a series. ``key`` is its catalog's."""
    return f"{names.TAG_FOLLOWS}.{digest(under_name(uri, key), stream)}"


def _states(series: Iterable[Series]) -> list[State]:
    return [log.state for log in undamaged(series) if log.state]


def _newest_rows(series: Iterable[Series]) -> tuple[datetime, ...]:
    return tuple(each.newest_row for each in _states(series) if each.newest_row and each.definition.timed)
