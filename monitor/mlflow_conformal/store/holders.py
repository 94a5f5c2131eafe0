"""Which version held each alias, in order: the gate's moves, and those by hand that a job has noticed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, takewhile
from typing import Any, Literal, TypeAlias

from mlflow_conformal import names
from mlflow_conformal.store import schema
from mlflow_conformal.store.aliases import AliasState, gated_aliases, read_alias
from mlflow_conformal.store.catalog import Catalog, add_once, read_params
from mlflow_conformal.store.connection import known_run
from mlflow_conformal.store.entries import HandMove


@dataclass(frozen=True)
class Holding:
    """An alias came to ``version``, or with None was removed.

    A move of the gate's has a record, ``run_id``. MLflow dates none by hand, so at best it was ``noticed``.
    """

    version: str | None
    how: Literal["promote", "rollback", "hand"]
    run_id: str | None = None
    noticed: datetime | None = None


Holdings: TypeAlias = Mapping[str, Sequence[Holding]]


def holdings(model: Any, params: Mapping[str, str]) -> Holdings:
    """Return the holders of each alias of a registered model, oldest first, from its catalog's params."""
    gated = {state.alias: state for state in gated_aliases(model, params)}
    prefix = f"hand.{model.creation_timestamp}."
    by_hand = (_read(text).alias for key, text in params.items() if key.startswith(prefix))
    found = {}
    for alias in sorted({*gated, *by_hand, *model.aliases}):
        holder = str(model.aliases[alias]) if alias in model.aliases else None
        state = gated.get(alias) or AliasState(model.name, alias, "", holder, ())
        held = found[alias] = list(_recorded(model, state, params))
        if _last(held) != holder:
            held.append(Holding(holder, "hand"))
    # An alias that a gate began to give, and never did, has had no holder.
    return {alias: held for alias, held in found.items() if held}


def notice_hand_moves(catalog: Catalog, model: Any, held: Holdings) -> bool:
    """Record that aliases were found moved by hand, as the next move would hide it. True if any was."""
    unrecorded = [alias for alias, each in held.items() if each[-1:] == [Holding(_last(each), "hand")]]
    for alias in unrecorded:
        # Read afresh, or a gate's move during this job would pass for one by hand.
        state, params = read_alias(model.name, alias), read_params(catalog.run_id)
        if not state.pending and _last(list(_recorded(model, state, params))) != state.holder:
            place = _place(model, alias, len(state.moves))
            move = schema.HAND_MOVE.write(HandMove(alias, state.holder, datetime.now(UTC)))
            add_once(catalog.run_id, f"{place}.{len(_hand_moves(params, place))}", move)
    return bool(unrecorded)


def first_served(held: Holdings, version: str) -> datetime | None:
    """Return when the gate first gave a version an alias; None if it may have had one by hand before."""
    own = ([each for each in holders if each.version == version] for holders in held.values())
    runs = [each[0].run_id and known_run(each[0].run_id) for each in own if each]
    return min(map(decided_at, runs)) if runs and all(runs) else None


def decided_at(run: Any) -> datetime:
    return datetime.fromtimestamp(run.info.start_time / 1000, UTC)


def _recorded(model: Any, state: AliasState, params: Mapping[str, str]) -> Iterator[Holding]:
    last = None
    for number in range(len(state.moves) + 1):
        for seen in _hand_moves(params, _place(model, state.alias, number)):
            if seen.version != last:
                yield Holding(last := seen.version, "hand", noticed=seen.noticed_at)
        if number == len(state.moves):
            return
        move, later = state.moves[number], state.moves[number + 1 : number + 2]
        if move.holder != last:
            yield Holding(last := move.holder, "hand")
        # A gate that stopped before it set the alias has moved nothing.
        if move.done or (later[0].holder == move.version if later else not state.pending):
            yield Holding(last := move.version, move.action, move.run_id)


def _last(held: Sequence[Holding]) -> str | None:
    return held[-1].version if held else None


def _place(model: Any, alias: str, moves_before: int) -> str:
    return f"hand.{model.creation_timestamp}.{names.slug(alias)}.{moves_before}"


def _hand_moves(params: Mapping[str, str], place: str) -> list[HandMove]:
    keys = takewhile(params.__contains__, (f"{place}.{number}" for number in count()))
    return [_read(params[key]) for key in keys]


def _read(text: str) -> HandMove:
    return schema.HAND_MOVE.read(text, "The record of an alias's move by hand")
