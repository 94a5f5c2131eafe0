"""Which version held each alias, when and how, and the series that a job's alias has left behind."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, pairwise, takewhile
from typing import Any, Literal

from mlflow_conformal import names
from mlflow_conformal.series.read_plan import Handovers, Takeover
from mlflow_conformal.series.state import State
from mlflow_conformal.store import schema
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.aliases import AliasState, find_version, gated_aliases, read_alias
from mlflow_conformal.store.catalog import Catalog, add_once, find_catalog, known_params, read_params
from mlflow_conformal.store.commit_log import undamaged
from mlflow_conformal.store.connection import client, is_active, known_run
from mlflow_conformal.store.entries import HandMove, Series, digest
from mlflow_conformal.store.ownership import registered_model
from mlflow_conformal.store.registry import ModelRef, alias_in, under_name


@dataclass(frozen=True)
class Term:
    """An alias came to ``version``, or with None was removed. It lasts until the next term.

    A move of the gate's has a run, ``run_id``. MLflow dates none by hand, so at best it was ``noticed``.
    """

    version: str | None
    how: Literal["promote", "rollback", "hand"]
    run_id: str | None = None
    noticed: datetime | None = None

    @property
    def record(self) -> Any:
        """The run of the gate's decision, unless it has been deleted."""
        return run if self.run_id and is_active(run := known_run(self.run_id)) else None

    @property
    def decided(self) -> datetime | None:
        run = self.run_id and known_run(self.run_id)
        return datetime.fromtimestamp(run.info.start_time / 1000, UTC) if run else None

    @property
    def began_by(self) -> datetime | None:
        """When it began, or for a move by hand, a time by which it had."""
        return self.decided or self.noticed


@dataclass(frozen=True)
class AliasTimeline:
    """The ``terms`` of each alias of one model, oldest first."""

    terms: Mapping[str, Sequence[Term]]

    @classmethod
    def of(cls, model: Any, params: Mapping[str, str]) -> "AliasTimeline":
        """Take a registered model, or None outside the registry, and its catalog's params."""
        if model is None:
            return cls({})
        gated = {state.alias: state for state in gated_aliases(model, params)}
        prefix = f"hand.{model.creation_timestamp}."
        by_hand = (_read(text).alias for key, text in params.items() if key.startswith(prefix))
        found = {}
        for alias in sorted({*gated, *by_hand, *model.aliases}):
            holder = str(model.aliases[alias]) if alias in model.aliases else None
            state = gated.get(alias) or AliasState(model.name, alias, "", holder, ())
            terms = found[alias] = list(_recorded(model, state, params))
            if _last(terms) != holder:
                terms.append(Term(holder, "hand"))
        # An alias that a gate began to give, and never did, has had no holder.
        return cls({alias: terms for alias, terms in found.items() if terms})

    @property
    def holders(self) -> dict[str, str]:
        return {alias: holder for alias, terms in self.terms.items() if (holder := _last(terms))}

    def aliases_of(self, version: str | None) -> tuple[str, ...]:
        return tuple(alias for alias, holder in self.holders.items() if holder == version)

    def successors(self, version: str | None) -> dict[str, Term]:
        """Return what took each alias that a version has held, and does not hold now."""
        return {
            alias: following
            for alias, terms in self.terms.items()
            for term, following in pairwise(terms)
            if term.version == version != _last(terms)
        }

    def was_anothers(
        self, alias: str, version: str, start: datetime, end: datetime, since: datetime | None
    ) -> bool:
        """Whether an alias is known to have meant other versions throughout. It began ``since`` a time."""
        terms = self.terms.get(alias, ())
        begins = (
            [terms[0].decided or since or terms[0].noticed, *(each.began_by for each in terms[1:])]
            if terms
            else []
        )
        ends = [*(each.decided for each in terms[1:]), datetime.now(UTC)]
        for term, began, ended in zip(terms, begins, ends, strict=False):
            if began and ended and term.version != version and began <= start < ended:
                if end <= ended:
                    return True
                start = ended
        return False


def notice_hand_moves(catalog: Catalog, model: Any, timeline: AliasTimeline) -> bool:
    """Record that aliases were found moved by hand, as the next move would hide it. True if any was."""
    unrecorded = [alias for alias, terms in timeline.terms.items() if terms[-1] == Term(_last(terms), "hand")]
    for alias in unrecorded:
        # Read afresh, or a gate's move during this job would pass for one by hand.
        state, params = read_alias(model.name, alias), read_params(catalog.run_id)
        if not state.pending and _last(list(_recorded(model, state, params))) != state.holder:
            place = _place(model, alias, len(state.moves))
            move = schema.HAND_MOVE.write(HandMove(alias, state.holder, datetime.now(UTC)))
            add_once(catalog.run_id, f"{place}.{len(_hand_moves(params, place))}", move)
    return bool(unrecorded)


def _recorded(model: Any, state: AliasState, params: Mapping[str, str]) -> Iterator[Term]:
    last = None
    for number in range(len(state.moves) + 1):
        for seen in _hand_moves(params, _place(model, state.alias, number)):
            if seen.version != last:
                yield Term(last := seen.version, "hand", noticed=seen.noticed_at)
        if number == len(state.moves):
            return
        move, later = state.moves[number], state.moves[number + 1 : number + 2]
        if move.holder != last:
            yield Term(last := move.holder, "hand")
        # A gate that stopped before it set the alias has moved nothing.
        if move.done or (later[0].holder == move.version if later else not state.pending):
            yield Term(last := move.version, move.action, move.run_id)


def _last(terms: Sequence[Term]) -> str | None:
    return terms[-1].version if terms else None


def _place(model: Any, alias: str, moves_before: int) -> str:
    return f"hand.{model.creation_timestamp}.{names.slug(alias)}.{moves_before}"


def _hand_moves(params: Mapping[str, str], place: str) -> list[HandMove]:
    keys = takewhile(params.__contains__, (f"{place}.{number}" for number in count()))
    return [_read(params[key]) for key in keys]


def _read(text: str) -> HandMove:
    return schema.HAND_MOVE.read(text, "The record of an alias's move by hand")


@dataclass(frozen=True)
class AliasHistory:
    """The jobs of one ``stream`` that were given ``uri``. ``ref`` is the version that it means now.

    A series run that such a job wrote to has a tag: ``yes`` while the job follows it, ``leaving`` once the
    alias has moved on, ``settling`` when its alerts have been ended, and ``no`` when no window waits either.
    """

    uri: str
    ref: ModelRef
    stream: str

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
        aliases = client().get_registered_model(self.ref.name).aliases
        held = (alias for alias, version in aliases.items() if str(version) == series.version)
        return any(tags.get(self._tag(f"models:/{self.ref.name}@{alias}")) == "yes" for alias in held)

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
            others_served=tuple(span for state in _states(alike) for span in state.others_served),
        )

    def regained(self, as_of: datetime) -> datetime | None:
        """Return when this version got the alias back, if it had lost it and that was by ``as_of``."""
        own = [each for each in self._terms() if each.version == self.ref.version]
        return back if own[1:] and (back := own[-1].began_by or as_of) <= as_of else None

    def _tag(self, uri: str, stream: str | None = None) -> str:
        return follows_tag(uri, self.ref.key, stream or self.stream)

    def _earlier(self, *states: str) -> list[Series]:
        if self.uri == self.ref.uri or (catalog := find_catalog(self.ref.name)) is None:
            return []
        tag, own = self._tag(self.uri), runs.series_key(self.ref, self.stream)
        index = runs.series_runs_in(catalog.experiment_id)
        current = (each for each in runs.current_series(catalog) if each.key != own)
        return [
            each for each in current if (run := index.get(each.run_id)) and run.data.tags.get(tag) in states
        ]

    def _terms(self) -> Sequence[Term]:
        name, alias = self.ref.name, alias_in(self.uri)
        if not (alias and (catalog := find_catalog(name))):
            return ()
        return AliasTimeline.of(registered_model(name), known_params(catalog)).terms.get(alias, ())

    def _takeovers(self) -> Iterator[Takeover]:
        """Yield each time that the gate gave this version the alias, in place of another."""
        ended, has_held = None, False
        for before, term in pairwise(self._terms()):
            took_over = before.version and term.version == self.ref.version
            if before.version == self.ref.version:
                ended, has_held = term.decided, True
            # If it was taken away by hand, when its last term ended is not known.
            elif took_over and term.decided and (ended or not has_held):
                monitored = (find_version(self.ref.name, str(before.version)), self.ref if ended else None)
                series = (each for ref in monitored if ref for each in runs.version_series(ref))
                yield Takeover(term.decided, ended, max(_newest_rows(series), default=None))


def follows_tag(uri: str, key: str, stream: str) -> str:
    """Return the tag that says whether the jobs given ``uri`` follow a series. ``key`` is its catalog's."""
    return f"{names.TAG_FOLLOWS}.{digest(under_name(uri, key), stream)}"


def _states(series: Iterable[Series]) -> list[State]:
    return [log.state for log in undamaged(series) if log.state]


def _newest_rows(series: Iterable[Series]) -> tuple[datetime, ...]:
    return tuple(each.newest_row for each in _states(series) if each.newest_row and each.definition.timed)
