"""The moves of an alias, in one order that racing jobs agree on.

MLflow keeps no history of an alias and cannot compare and set one. So move number n is a write-once param
of the model's catalog: whoever writes it has seen the n moves before it, and only then sets the alias.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import requests
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.store import schema
from mlflow_conformal.store.catalog import add_once, find_catalog, known_params, open_catalog, read_params
from mlflow_conformal.store.connection import client, is_refusal, store_errors, unless_absent
from mlflow_conformal.store.entries import Move
from mlflow_conformal.store.ownership import registered_model
from mlflow_conformal.store.registry import ModelRef, alias_holder, version_ref, what_exists

_ALIAS = re.compile(r"(?!latest$|v\d+$)[\w-]{1,255}", re.IGNORECASE)
# As many as fit well inside one param.
_EARLIER_KEPT = 400
_NO_VERSION = str(2**31 - 1)


@dataclass(frozen=True)
class AliasState:
    """An alias's holder in the registry, and its recorded moves. ``key`` starts the names of their params."""

    name: str
    alias: str
    key: str
    holder: str | None
    moves: tuple[Move, ...]

    @property
    def last(self) -> Move | None:
        return self.moves[-1] if self.moves else None

    @property
    def pending(self) -> Move | None:
        """The last move, if it is recorded but has yet to reach the registry."""
        if not (last := self.last) or last.done or self.holder == last.version:
            return None
        unfinished = [move.version for move in self.moves[-2:-1] if not move.done]
        return last if self.holder in (last.holder, *unfinished) else None

    @property
    def earlier(self) -> tuple[str, ...]:
        """The versions that held the alias before its present holder, oldest first."""
        if not (last := self.last):
            return ()
        if self.pending:
            return replace(self, moves=self.moves[:-1]).earlier
        return last.earlier if self.holder == last.version else (*last.earlier, last.version)


def check_alias(alias: str) -> None:
    if not (isinstance(alias, str) and _ALIAS.fullmatch(alias)):
        raise InputError(
            f"An alias takes letters, digits, '_' and '-', and is not 'latest' or like 'v3'; got {alias!r}. "
            "Use a name such as champion."
        )


def find_version(name: str, version: str) -> ModelRef | None:
    """Return a version, unless it was deleted."""
    found = unless_absent(client().get_model_version, name, version)
    return version_ref(found) if found else None


def read_alias(name: str, alias: str) -> AliasState:
    if (model := unless_absent(client().get_registered_model, name)) is None:
        raise InputError(f"No model is registered as {name!r}. {what_exists(name)}")
    # A model does not share its time with a deleted one of the same name.
    key = f"move.{model.creation_timestamp}.{names.slug(alias)}"
    moves = _moves(_params(name), key)
    while True:
        holder = alias_holder(name, alias)
        # A move between the two readings would make the holder look as if it had come by hand.
        if (latest := _moves(_params(name), key)) == moves:
            return AliasState(name, alias, key, holder, moves)
        moves = latest


def may_move(state: AliasState) -> bool:
    """Ask for a version that cannot exist, since a server checks the account's rights first."""
    try:
        client().set_registered_model_alias(state.name, state.alias, _NO_VERSION)
    except MlflowException as error:
        return not is_refusal(error)
    return True


def claim_move(state: AliasState, move: Move) -> bool:
    """Record the move that follows ``state``, unless another job has, or the alias has changed."""
    expected = {state.holder, state.pending.version} if state.pending else {state.holder}
    if alias_holder(state.name, state.alias) not in expected:
        return False
    text = schema.MOVE.write(replace(move, earlier=move.earlier[-_EARLIER_KEPT:]))
    return add_once(open_catalog(state.name).run_id, f"{state.key}.{len(state.moves)}", text) == text


def finish_move(state: AliasState) -> None:
    """Point the alias at the last recorded move, unless that has been done."""
    catalog = open_catalog(state.name)
    moves = _moves(read_params(catalog.run_id), state.key)
    if moves[-1].done:
        return
    _point(state, moves[-1])
    # The alias has moved, so the job must not now report that it failed.
    with contextlib.suppress(MlflowException, requests.RequestException):
        # This job may have been slow, and have overwritten the winner of a later move.
        while len(latest := _moves(read_params(catalog.run_id), state.key)) > len(moves):
            moves = latest
            _point(state, moves[-1])
        add_once(catalog.run_id, f"{state.key}.{len(moves) - 1}.done", "true")


def gated_aliases(model: Any, params: Mapping[str, str]) -> list[AliasState]:
    """Return the aliases that the gate has moved, from a registered model and its catalog's params."""
    prefix, holders = f"move.{model.creation_timestamp}.", model.aliases
    keys = [key.removesuffix(".0") for key in params if key.startswith(prefix) and key.endswith(".0")]
    return [
        AliasState(
            model.name, alias, key, str(holders[alias]) if alias in holders else None, _moves(params, key)
        )
        for alias, key in sorted((_read_move(params[f"{key}.0"]).alias, key) for key in keys)
    ]


def bypassed_aliases(name: str) -> list[str]:
    """Return a sentence for each gated alias that is not where the gate left it."""
    with store_errors():
        if (model := registered_model(name)) is None or (catalog := find_catalog(name)) is None:
            return []
        params = known_params(catalog)
        if not (found := set(_bypasses(model, params))):
            return []
        # A gate between the readings of the model and of its moves would look like a hand.
        return [each for each in _bypasses(client().get_registered_model(name), params) if each in found]


def _bypasses(model: Any, params: Mapping[str, str]) -> Iterator[str]:
    for state in gated_aliases(model, params):
        last, where = state.moves[-1], f"{state.name}@{state.alias}"
        if state.pending:
            job = "gate" if last.action == "promote" else "rollback"
            yield f"{where} was to move to v{last.version}, but the {job} stopped first. Run it again."
        elif state.holder != last.version:
            moved = "removed" if state.holder is None else f"moved to v{state.holder}"
            yield f"{where} was {moved} around the gate, which had left it on v{last.version}."


def _point(state: AliasState, move: Move) -> None:
    if alias_holder(state.name, state.alias) != move.version:
        client().set_registered_model_alias(state.name, state.alias, move.version)


def _params(name: str) -> Mapping[str, str]:
    catalog = find_catalog(name)
    return read_params(catalog.run_id) if catalog else {}


def _moves(params: Mapping[str, str], key: str) -> tuple[Move, ...]:
    moves: list[Move] = []
    while (text := params.get(place := f"{key}.{len(moves)}")) is not None:
        moves.append(replace(_read_move(text), done=f"{place}.done" in params))
    return tuple(moves)


def _read_move(text: str) -> Move:
    return schema.MOVE.read(text, "The record of an alias's move")
